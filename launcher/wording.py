"""Small turns of phrase that many messages share."""


def counted(number: int, noun: str) -> str:
    """As in 1 pass, or 1,024 steps."""
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


def first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0]


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
