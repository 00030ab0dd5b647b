"""The formats of a text corpus: plain text, JSON, CSV and Parquet. It is read as a stream.

All but plain text hold records, of which one field is the text.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from launcher.errors import InputError, require_extra
from launcher.tasks.text_files import is_unicode, open_bytes, read_lines
from launcher.wording import first_line

Format = Literal["plain", "json", "csv", "parquet"]
# Each record's place in its file, as in "line 3", and the value of its text field.
FieldValues = Iterator[tuple[str, Any]]

# Of a line of JSON, a cell of CSV, or a JSON file that is not in lines.
MAX_RECORD_CHARACTERS = 1 << 27
MAX_TITLE_ROWS = 10
MIN_TABLE_ROWS = 3
MAX_FIELDS_LISTED = 30
HEAD_BYTES = 1 << 16
PARQUET_BATCH_ROWS = 256

COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson", ".jsonlines"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
}
MARKUP_SUFFIXES = (".html", ".htm", ".xml", ".warc", ".wet", ".rtf")
DELIMITERS = ",\t;|"
NO_DELIMITER = "\0"  # for a table of one column; `read_lines` lets no such character through

JSON_START = re.compile(r"""\s*\[?\s*\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
MARKUP_START = re.compile(r"\s*(<(\?xml|!doctype|html|mediawiki|doc id=)|WARC/\d|\{\\rtf)", re.I)
COLUMN_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
AS_PLAIN_TEXT = "task.text_field=null reads a file as plain text"


def detect_format(file: Path, text_field: str | None) -> Format:
    """A file's format, by its content or else its name. With no field, all is plain text."""
    if text_field is None:
        return "plain"
    with file.open("rb") as stream:
        if stream.read(5) == b"PAR1\x15":
            return "parquet"
    with open_bytes(file) as content:
        head = content.read(HEAD_BYTES).decode("utf-8-sig", "replace")
    if JSON_START.match(head):
        return "json"
    suffix = Path(COMPRESSION_SUFFIX.sub("", file.name.lower())).suffix
    if MARKUP_START.match(head) or suffix in MARKUP_SUFFIXES:
        raise InputError(
            f"{file}: is markup, which starts with {head.strip()[:20]!r}; extract its text, as "
            f"plain text or JSONL ({AS_PLAIN_TEXT}, tags and all)"
        )
    if _looks_like_a_table(head, text_field):
        return "csv"
    return SUFFIXES.get(suffix, "plain")


def read_texts(file: Path, format: Format, text_field: str) -> Iterator[str]:
    """The text of each record in a file that is not plain text. Null ones are left out."""
    reader = {"json": _json_values, "csv": _csv_values, "parquet": _parquet_values}[format]
    for place, value in reader(file, text_field):
        lines = [
            each.decode(errors="surrogateescape") if isinstance(each, bytes) else each
            for each in (value if isinstance(value, list) else [value])
            if each is not None and each == each  # pandas writes a missing text as NaN
        ]
        if not all(isinstance(line, str) for line in lines):
            raise InputError(
                f"{file}, {place}: {text_field} is {repr(value)[:60]}, which is not text; name "
                "another field in task.text_field"
            )
        if not is_unicode(text := "\n".join(lines)):
            raise InputError(f"{file}, {place}: {text_field} is not valid Unicode; mend it")
        if text:
            yield text


# Fields


def _matching(names: Sequence[str], wanted: str) -> list[str]:
    """The names that equal the wanted one, or else do but for letter case and spaces."""
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().lower() == wanted.lower()]


def _no_such_field(where: str, field: str, names: Sequence[str], hint: str = "") -> InputError:
    listed = ", ".join(repr(name[:40]) for name in names[:MAX_FIELDS_LISTED]) or "none"
    more = ", ..." if names[MAX_FIELDS_LISTED:] else ""
    return InputError(
        f"{where}: has no field {field!r}; its fields are {listed}{more}; name the one with the "
        f"text in task.text_field{hint}"
    )


def _field_of(record: Any, field: str, where: str) -> Any:
    """A record's text field. A dotted name may lead into nested records.

    A bare string is its own text.
    """
    if not isinstance(record, dict):
        return record
    if field in record:
        return record[field]
    if found := _matching(list(record), field):
        return record[found[0]]
    outer, dot, inner = field.partition(".")
    if dot and isinstance(record.get(outer, ...), dict | None):
        return _field_of(record[outer], inner, f"{where}, in {outer}")
    raise _no_such_field(where, field, list(record))


def _whole_lines(file: Path) -> Iterator[str]:
    for number, line in enumerate(read_lines(file, max_length=MAX_RECORD_CHARACTERS), 1):
        if len(line) == MAX_RECORD_CHARACTERS:
            raise _too_long(file, number)
        yield line.removeprefix("\ufeff")  # where files were joined


def _too_long(file: Path, number: int) -> InputError:
    return InputError(
        f"{file}, line {number}: starts a record past the limit of {MAX_RECORD_CHARACTERS:,} "
        "characters; give each document a line of its own, as in JSONL"
    )


# JSON


def _json_values(file: Path, field: str) -> FieldValues:
    for place, record in json_records(file, field):
        yield place, _field_of(record, field, f"{file}, {place}")


def json_records(file: Path, field: str) -> Iterator[tuple[str, Any]]:
    """Each record with its place. `field` is the one that the caller will look for."""
    lines, is_first = enumerate(_whole_lines(file), 1), True
    for number, line in lines:
        if not (start := line.strip()):
            continue
        if is_first and (start == "{" or start[0] == "["):  # one value, which may be indented
            size, rest = len(line), []
            for _, more in lines:
                if (size := size + len(more)) > MAX_RECORD_CHARACTERS:
                    raise _too_long(file, number)
                rest.append(more)
            line = "".join([line, *rest])
        is_first, content = False, _parse_json(file, number, line)
        if isinstance(content, list):
            for index, record in enumerate(content, 1):
                if isinstance(record, list):  # it may be a table's row, with ids and URLs
                    raise InputError(
                        f"{file}, record {index}: is a list, whose items have no names; write "
                        f'each record as {{"{field}": ...}}'
                    )
                yield f"record {index}", record
        else:
            yield f"line {number}", content


def _parse_json(file: Path, number: int, text: str) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except (ValueError, RecursionError) as error:
        line, reason = number + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise InputError(
            f"{file}, line {line}: is not valid JSON ({reason}); see that the file is whole, with "
            f"one object on each line ({AS_PLAIN_TEXT})"
        ) from None


# CSV


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _are_names(cells: list[str]) -> bool:
    # pandas leaves the name of its index blank.
    return len(cells) > 1 and all(map(COLUMN_NAME.fullmatch, [cells[0] or "index", *cells[1:]]))


def _looks_like_a_table(head: str, field: str) -> bool:
    """Whether a file's start shows two of the three signs of a table.

    They are names without spaces, the text's column, and rows that fit the header.
    """
    header, *lines = head.lstrip("\r\n").splitlines(keepends=True) or [""]
    for delimiter in DELIMITERS:
        names = next(csv.reader([header], delimiter=delimiter), [])
        if len(names) < 2:
            continue
        rows = list(filter(None, csv.reader(lines, delimiter=delimiter)))
        widths = {len(row) for row in rows[:-1]}  # the last may be cut off
        signs = (
            _are_names(names),
            bool(_matching(names, field)),
            len(rows) >= MIN_TABLE_ROWS and widths == {len(names)},
        )
        if sum(signs) > 1:
            return True
    return header.strip() in (field, f'"{field}"')


def _is_header(above: list[list[str]], row: list[str], below: list[list[str]], field: str) -> bool:
    """Whether a row is the header. The field's name may also be a title, or a cell's value."""
    if not _matching(row, field):
        return False
    if len(list(filter(None, row))) == 1:
        return not any(_are_names(each) and _matching(each, field) for each in below)
    rivals = (each for each in above if len(each) == len(row) and all(each[1:]))
    return all(_are_names(row) and not _are_names(each) for each in rivals)


def _find_header(file: Path, field: str) -> tuple[int, str, str]:
    """The header's line number, its text and its delimiter. What stands above it is a title."""
    filled = ((n, line) for n, line in enumerate(_whole_lines(file), 1) if line.strip())
    first_rows = list(itertools.islice(filled, MAX_TITLE_ROWS))
    rows = [max((_cells(line, x) for x in DELIMITERS), key=len) for _, line in first_rows]
    for index, (number, line) in enumerate(first_rows):
        for delimiter in DELIMITERS:
            names = _cells(line, delimiter)
            if _is_header(rows[:index], names, rows[index + 1 :], field):
                return number, line, delimiter if len(names) > 1 else NO_DELIMITER
    tables = (row for row in rows if len(list(filter(None, row))) > 1)
    names = next(tables, rows[0] if rows else [])
    raise _no_such_field(str(file), field, names, f", or add a header ({AS_PLAIN_TEXT})")


def _csv_values(file: Path, field: str) -> FieldValues:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    header_line, header, delimiter = _find_header(file, field)

    def reader(**options: Any) -> Any:
        lines = itertools.islice(_whole_lines(file), header_line - 1, None)
        is_spaced = f"{delimiter} " in header
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, **options)

    # Between tabs, many programs quote nothing, and then a quote is an ordinary character.
    is_unquoted = delimiter == "\t" and not _is_well_quoted(reader(strict=True))
    rows = reader(quoting=csv.QUOTE_NONE) if is_unquoted else reader(strict=True)
    number = header_line
    try:
        names = next(rows)
        if len(found := _matching(names, field)) != 1:
            raise InputError(f"{file}, line {number}: needs one column named {field}; rename one")
        column, number = names.index(found[0]), header_line + rows.line_num
        for row in rows:
            # The header comes again where two files were joined.
            if any(map(str.strip, row)) and row != names:
                if len(row) <= column or any(map(str.strip, row[len(names) :])):
                    raise InputError(
                        f"{file}, line {number}: has {len(row)} cells, not {len(names)}; put "
                        f"double quotes around a text that holds {delimiter!r} or a line break"
                    )
                yield f"line {number}", row[column]
            number = header_line + rows.line_num
    except csv.Error as error:
        raise InputError(
            f"{file}, line {number}: is not valid CSV ({error}); see that the file is whole, and "
            "that quotes are closed, and doubled inside a text"
        ) from None


def _is_well_quoted(rows: Iterator[list[str]]) -> bool:
    try:
        for _ in rows:
            pass
    except csv.Error:
        return False
    return True


# Parquet


def _parquet_values(file: Path, field: str) -> FieldValues:
    require_extra(str(file), "parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            columns = _matching(names, field) or _matching(names, field.partition(".")[0])
            if not columns:
                raise _no_such_field(str(file), field, names)
            batches = table.iter_batches(PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"row {number}", _field_of(record, field, f"{file}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{file}: is Parquet that is damaged or cut short ({first_line(error)}); fetch it again"
        ) from None
