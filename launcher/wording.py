"""Small turns of phrase that many messages share."""

SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def counted(number: int, noun: str) -> str:
    """As in 1 pass, or 1,024 steps."""
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


def first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0]


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def short_duration(seconds: float) -> str:
    """As in 40s, 5m, 3h or 12d, rounded down."""
    unit = next((unit for unit in "dhm" if seconds >= SECONDS_IN[unit]), "s")
    return f"{max(int(seconds // SECONDS_IN[unit]), 0)}{unit}"
