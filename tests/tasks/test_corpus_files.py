import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from launcher.errors import InputError
from launcher.tasks.bert_pretraining.documents import read_documents
from launcher.tasks.corpus_files import detect_format, read_texts
from tests.helpers import column, data_problems, prepared_task, problems, train

DOCUMENTS = [
    [f'"Café {n}," she said; it sold {n} cakes, or\tso.', f"It rained | on day {n}."]
    for n in range(40)
]
TEXTS = ["\n".join(document) for document in DOCUMENTS]
ROWS = [{"id": n, "url": f"https://example.org/{n}", "text": x} for n, x in enumerate(TEXTS)]
NULLS = [{"id": 0, "url": "", "text": None}, *ROWS, {"id": 0, "url": "", "text": ""}]
SMALL = ("task.sequence_length=16", "task.model.hidden_size=16", "task.model.vocab_size=128")


def as_lines(rows=ROWS):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_table(rows=ROWS, **options):
    writer = csv.DictWriter(stream := io.StringIO(), list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue().encode()


def as_parquet(rows=ROWS):
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, stream := io.BytesIO(), row_group_size=7)
    return stream.getvalue()


def as_archive(kind):
    stream = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr("c.txt", PLAIN)
    else:
        with tarfile.open(fileobj=stream, mode="w:gz") as archive:
            archive.addfile(tarfile.TarInfo("c.txt"))
    return stream.getvalue()


PLAIN, BOM = "\n\n".join(TEXTS).encode(), b"\xef\xbb\xbf"
FORMS = {
    "c.txt": PLAIN,
    "c.txt.gz": gzip.compress(PLAIN),
    "c.txt.zst": zstandard.compress(PLAIN),
    "frames.zst": zstandard.compress(PLAIN[:999]) + zstandard.compress(PLAIN[999:]),
    "skippable.zst": b"\x50\x2a\x4d\x18\x01\0\0\0x" + zstandard.compress(PLAIN),
    "c.txt.bz2": bz2.compress(PLAIN),
    "c.jsonl.xz": lzma.compress(as_lines()),
    "c.jsonl": as_lines(),
    "c4-train.00000-of-01024.json.gz": gzip.compress(as_lines()),
    "C.NDJSON.ZST": zstandard.compress(as_lines()),
    "windows.jsonl": BOM + b"\r\n" + as_lines().replace(b"\n", b"\r\n\r\n"),
    "joined.jsonl": BOM + as_lines(ROWS[:9]) + BOM + as_lines(ROWS[9:]),
    "nulls.jsonl": as_lines([*NULLS, {"text": float("nan")}]),
    "sentences.jsonl": as_lines({"text": document} for document in DOCUMENTS),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "lines.txt": as_lines(),
    "lines.csv": as_lines(),
    "packed.txt": gzip.compress(as_lines()),
    "unpacked.jsonl.gz": as_lines(),
    "c.csv": as_table(),
    "c.csv.gz": gzip.compress(as_table()),
    "c.tsv": as_table(delimiter="\t"),
    "SEMICOLONS.CSV": BOM + as_table(delimiter=";").replace(b"text", b" Text ", 1),
    "title.csv": b"My corpus,,\r\n,,\r\n" + as_table(NULLS, quoting=csv.QUOTE_ALL) + b",,\r\n\r\n",
    "named.csv": b"Text\r\n" + as_table(),
    "dated.csv": b"Exported,2024-01-31,by Ada\r\n" + as_table(),
    "joined.csv": as_table(ROWS[:9]) + BOM + as_table(ROWS[9:]),
    "column.csv": as_table([{"text": text} for text in TEXTS]),
    "table.txt": as_table(),
    "spaces.txt": as_table().replace(b"id,url", b"Row no.,Source page", 1),
    "column.txt": as_table([{"text": text} for text in TEXTS]),
    "c.parquet": as_parquet(NULLS),
    "part-00000": as_parquet(),
}


def documents_in(name, content, field="text"):
    Path(name).write_bytes(content)
    return list(read_documents([Path(name)], field))


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(name):
    assert documents_in(name, FORMS[name]) == DOCUMENTS


@pytest.mark.slow
def test_one_corpus_gives_the_same_losses_in_each_format():
    Path("mixed").mkdir()
    parts = {
        "mixed/1.txt.zst": zstandard.compress("\n\n".join(TEXTS[:10]).encode()),
        "mixed/2.jsonl.gz": gzip.compress(as_lines(ROWS[10:20])),
        "mixed/3.csv": as_table(ROWS[20:30]),
        "mixed/4.parquet": as_parquet(ROWS[30:]),
    }
    for name, content in {"c.txt": PLAIN, **parts}.items():
        Path(name).write_bytes(content)
    plain, mixed = (
        train(*SMALL, f"task.train_files={name}", "train.steps=3") for name in ("c.txt", "mixed")
    )
    assert len(column(plain, "loss")) == 3
    for name in ("loss", "eval_loss"):
        assert column(mixed, name) == column(plain, name)


@pytest.mark.parametrize("name", ["c.jsonl", "c.csv", "title.csv", "table.txt", "c.parquet"])
def test_a_missing_field_names_those_that_exist(name):
    with pytest.raises(InputError, match="has no field 'body'; its fields are 'id', 'url', 'text'"):
        documents_in(name, FORMS[name], "body")


def test_the_field_decides_the_data():
    Path("c.jsonl").write_bytes(as_lines())
    words = (*SMALL, "task.train_files=c.jsonl")
    tokens = {
        field: prepared_task(*words, f"task.text_field={field}").task.vocabulary.tokens
        for field in ("text", "url", "null")
    }
    assert [":" in each for each in tokens.values()] == [False, True, True]
    assert ["{" in each for each in tokens.values()] == [False, False, True]
    assert "id is 0, which is not text" in data_problems(*words, "task.text_field=id")
    assert "does nothing" in problems("task.text_field=url")[0]


@pytest.mark.parametrize("write", [as_lines, as_parquet])
def test_a_field_may_be_nested(write):
    content = write([{"page": {"body": text}} for text in TEXTS] + [{"page": None}])
    assert documents_in("c", content, "page.body") == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("raw.tsv", b'id\ttext\n1\t"Go," he said\n2\tA 5" nail\n', ['"Go," he said', 'A 5" nail']),
        ("column.csv", b"text\nOne, two; three\n", ["One, two; three"]),
        ("typed.csv", b'id, text\n1, "One, two"\n', ["One, two"]),
        ("long.csv", b"id,text\n1," + b"word " * 200_000, ["word " * 200_000]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cells_as_people_write_them(name, content, expected):
    (file := Path(name)).write_bytes(content)
    assert list(read_texts(file, detect_format(file, "text"), "text")) == expected


@pytest.mark.parametrize(
    "text",
    ["Well, text, they said\nYes, no, maybe\n", "[1] A note\n", "{x} is a set\n", "a,b\nc\n"],
)
def test_prose_is_not_taken_for_records(text):
    assert documents_in("c.txt", text.encode()) == [text.splitlines()]


REFUSED = {
    "cut.txt.gz": (FORMS["c.txt.gz"][:-20], "damaged or cut short"),
    "cut.txt.zst": (FORMS["frames.zst"][:-20], "damaged or cut short"),
    "cut.txt.bz2": (FORMS["c.txt.bz2"][:-20], "damaged or cut short"),
    "cut.jsonl.xz": (FORMS["c.jsonl.xz"][:-20], "damaged or cut short"),
    "cut.parquet": (FORMS["c.parquet"][:-20], "damaged or cut short"),
    "cut.jsonl": (as_lines()[:-20], "line 40: is not valid JSON"),
    "cut.csv": (as_table()[:-9], "line 80: is not valid CSV"),
    "commas.csv": (b"id,text\n1,Fine\n2,One, two\n", "line 3: has 3 cells, not 2"),
    "twice.csv": (b"text,text\na,b\n", "needs one column named text"),
    "headless.csv": (b"1,Some words\n", "or add a header"),
    "types.csv": (b"id,type,body\n1,text,One.\n2,text,Two.\n", "fields are 'id', 'type', 'body'"),
    "rows.json": (b'[["https://example.org", "Words"]]', "record 1: is a list"),
    "later.jsonl": (as_lines([*ROWS, {"body": "x"}]), "line 41: has no field 'text'"),
    "half.jsonl": (b'{"text": "\\ud83d"}', "line 1: text is not valid Unicode"),
    "printed.txt": (str(ROWS[0]).encode(), "line 1: is not valid JSON"),
    "nulls.jsonl": (b'{"text": null}', "only blank lines or empty texts"),
    "wiki.xml.bz2": (bz2.compress(b"<mediawiki><page>"), "is markup"),
    "page.html": (b"<p>Words</p>", "is markup"),
    "words.parquet": (PLAIN, "damaged or cut short"),
    "pointer.txt.gz": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "c.txt.br": (b"\x0b\x02\x80Words\x03", "is compressed with Brotli"),
    "c.zip": (as_archive("zip"), "is a zip archive"),
    "c.tar.gz": (as_archive("tar"), "is a tar archive"),
    "c.lz4": (b"\x04\x22\x4d\x18 words", "is compressed with LZ4"),
    "c.parquet.gz": (gzip.compress(as_parquet()), "no compression around it"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_by_name(name):
    content, words = REFUSED[name]
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        documents_in(name, content)


@pytest.mark.parametrize(
    "write",
    [lambda rows: zstandard.compress(as_lines(rows)), as_table, as_parquet],
    ids=["jsonl.zst", "csv", "parquet"],
)
def test_a_corpus_is_never_held_in_memory(write):
    rows = [{"id": n, "text": " ".join(map(str, range(n, n + 200))) * 2} for n in range(6000)]
    (file := Path("c")).write_bytes(write(rows))
    tracemalloc.start()
    size = sum(map(len, read_texts(file, detect_format(file, "text"), "text")))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size == sum(len(row["text"]) for row in rows)
    assert peak < size / 2


def test_fine_tuning_files_may_be_compressed():
    qas = [{"id": 1, "question": "Who?", "answers": [{"text": "Ada", "answer_start": 0}]}]
    squad = json.dumps({"data": [{"paragraphs": [{"context": "Ada ran it.", "qas": qas}]}]})
    for task, text in {"squad": squad, "mrpc": "1\t1\t2\tIt rains\tIt pours\n"}.items():
        tokens = []
        for pack in (bytes, gzip.compress, zstandard.compress):
            Path("data").write_bytes(pack(text.encode()))
            examples = prepared_task(f"task={task}", "task.train_files=data").main.examples
            tokens.append(examples[0]["tokens"].tolist())
        assert tokens == [tokens[0]] * 3
