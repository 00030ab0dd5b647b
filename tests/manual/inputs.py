"""The files that the manual's commands name, as small cuts of real data."""

import json
import shutil
from pathlib import Path

from tests.helpers import ROOT, TINY_BERT, from_hub, shared
from tests.tasks.speech import write_prepared

SHORT_CLIPS = ("0002", "0004", "0008", "0011", "0013", "0016")


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


def write_inputs():
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "README.md", ".")
    Path("conf/experiment").mkdir(parents=True)
    for file in (*shared("bert_presets").iterdir(), *shared("fastspeech2_presets").iterdir()):
        write(f"configs/{file.name}", file.read_bytes())
    write("vocab.txt", Path(from_hub(TINY_BERT), "vocab.txt").read_bytes())

    book = b"".join(shared("text/origin-of-species.txt").read_bytes().splitlines(True)[:4000])
    records = shared("pretraining/sample_seq128_mask20_dup6.bin").read_bytes()
    for name in ("corpus/a.txt", "wiki/a.txt"):
        write(name, book)
    for name in ("sample.bin", "wiki/a_tokenised"):
        write(name, records)

    write("chats.jsonl", b'{"messages": [{"role": "assistant", "content": "Darwin."}]}')

    for name, source in (("train", "train-v1.1-part"), ("dev", "dev-v1.1")):
        article = json.loads(shared(f"squad/{source}.json").read_bytes())["data"][0]
        article["paragraphs"] = article["paragraphs"][:3]
        write(f"{name}-v1.1.json", json.dumps({"data": [article]}).encode())
    for name, source in (("train", "train"), ("dev", "dev"), ("test", "dev")):
        rows = shared(f"mrpc/{source}.tsv").read_bytes().splitlines(True)
        write(f"{name}.tsv", b"".join(rows[:65]))

    clips = shared("ljspeech")
    write("LJSpeech-1.1/metadata.csv", (clips / "metadata.csv").read_bytes())
    for file in (file for clip in SHORT_CLIPS for file in clips.glob(f"*/LJ001-{clip}.*")):
        write(f"LJSpeech-1.1/{file.relative_to(clips)}", file.read_bytes())
    write_prepared()
