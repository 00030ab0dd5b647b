from pathlib import Path

import pytest

from launcher.experiment import fingerprints
from launcher.experiment.fingerprints import Fingerprints
from launcher.experiment.used_code import UsedCode
from tests.helpers import plan, write_files

BYSTANDERS = {"plot.py": "", "other/config.yaml": "", "wandb/run-1/code/x.py": ""}


@pytest.mark.parametrize(
    ("main", "others", "read_in_place"),
    [
        ("import wandb, model as m", {"model.py": "from parts.a import x", "parts/a.py": ""}, ()),
        ("from src import net", {"src/__init__.py": "", "src/deep/net.py": ""}, ()),
        (
            "from ns.a import x",
            {"ns/a.py": "from . import b\nfrom ..c import y", "ns/b.py": "", "c.py": ""},
            (),
        ),
        ("import sys\nsys.path.insert(0, 'lib')\nimport util", {"lib/util.py": ""}, ()),
        (
            "@hydra.main(\n  config_path='conf', config_name='config')",
            {"conf/config.yaml": "_target_: nets.Net", "conf/logs/a.yaml": "", "nets.py": ""},
            (),
        ),
        ("open(Path(__file__).parent / 'a.toml')", {"a.toml": ""}, ()),
        (
            "def f(p='a.yaml') -> dict: ...",
            {"a.yaml": "base: b.yml", "b.yml": ""},
            ("a.yaml", "b.yml"),
        ),
        ("open(f'configs/{name}.json')", {"configs/a.json": ""}, ("configs/a.json",)),
        ("open('other/config.yaml', 'w')", {}, ()),
    ],
)
def test_a_program_leads_to_the_files_that_it_uses_and_no_others(main, others, read_in_place):
    write_files(BYSTANDERS | others | {"train.py": main})
    used = UsedCode(here := Path.cwd())
    used.add_command([here / "train.py"], [])
    assert used.files == {here / name for name in ("train.py", *others)}
    assert used.read_in_place == {here / name for name in read_in_place}


def test_a_module_or_a_shell_script_is_followed_and_a_computed_import_may_be_any():
    write_files({"run.sh": "python -m pkg.fit > plot.py", "pkg/fit.py": "", "plot.py": ""})
    for files, words in ([Path.cwd() / "run.sh"], []), ([], ["pkg.fit"]):
        (used := UsedCode(Path.cwd())).add_command(files, words)
        assert {file.name for file in used.files} - {"run.sh"} == {"fit.py"}
    write_files({"pkg/fit.py": "importlib.import_module(name)"})
    (used := UsedCode(Path.cwd())).add_command([], ["pkg.fit"])
    assert Path.cwd() / "plot.py" in used.files


def used_by(*command):
    spec = plan("task=script", f"task.command={list(command)}")
    inputs, used = spec.inputs(str(Path.cwd())), UsedCode(Path.cwd())
    used.add_command(inputs.code, inputs.words, inputs.command)
    return used


def names(paths):
    return {str(path.relative_to(Path.cwd())) for path in paths}


@pytest.mark.parametrize(
    ("command", "own_files"),
    [
        (["bash", "-c", "cd . && python fit.py --lr=1"], {"fit.py"}),
        (["python", "-c", "import model"], set()),
        (["bin/train"], {"bin/train", "fit.py"}),
        (["venv/bin/entry"], set()),
    ],
)
def test_inline_code_wrappers_and_entry_points_lead_to_the_code(command, own_files):
    write_files({"fit.py": "import model", "model.py": "", ".git/HEAD": "", "plot.py": ""})
    write_files({"bin/train": "#!/bin/sh\npython $ROOT/fit.py"})
    write_files({"venv/bin/entry": "#!/venv/bin/python\nfrom model import main"})
    Path("venv/bin/entry").chmod(0o755)
    assert names(used_by(*command).files) == {"model.py", *own_files}


@pytest.mark.parametrize(
    ("line", "read_in_place"),
    [
        ("export PYTHONPATH=src:$PYTHONPATH; python -u fit.py -I", set()),
        ('. "$DIR/common.sh"; python fit.py', {"sh/common.sh"}),
        ("PYTHONPATH=. python fit.py", {"sh/run.sh", "fit.py"}),
        ("python -I fit.py", {"sh/run.sh", "fit.py"}),
    ],
)
def test_what_a_wrapper_takes_past_the_snapshot_is_known(line, read_in_place):
    write_files({"sh/run.sh": line, "sh/common.sh": "", "fit.py": ""})
    assert names(used_by("bash", "sh/run.sh").read_in_place) == read_in_place


def test_config_files_and_wrappers_name_data():
    inputs = ["data/raw/a.txt", "sets/a.csv", "sets/b.csv", "sets/c.csv", "sets/d.csv"]
    write_files(dict.fromkeys([*inputs, "data/out/a", "data/cache/a", "model.pt", "tests/a"], "x"))
    config = """
    root: ${paths.root}/data/raw  # not data/out
    train_files: [sets/a.csv, "sets/b.csv"]
    cache_dir: data/cache
    data_root: .
    model_path: model.pt
    """
    run = "python t.py a.yaml --dataset sets/c.csv --out data/out vocab=sets/d.csv"
    write_files({"a.yaml": config, "run.sh": run})
    assert names(used_by("bash", "run.sh").data) == {"data/raw", *inputs[1:]}


def test_a_scripts_arguments_are_told_apart_as_code_data_and_outputs():
    write_files(dict.fromkeys(["t.py", "a.yaml", "sets/a.csv", "ckpt/1.pt", "r.csv"], "x"))
    spec = plan(
        *("task=script", 'task.command="python t.py --config a.yaml -o r.csv --scratch=/tmp"'),
        *("task.args.data=[sets,sets/*.csv]", "task.args.ckpt_dir=ckpt", "task.args.lr=0.1"),
        "task.args.checkpoint=ckpt/1.pt",
    )
    inputs = spec.inputs(here := str(Path.cwd()))
    assert [file.name for file in inputs.code] == ["t.py", "a.yaml"]
    assert inputs.data == [f"{here}/{name}" for name in ("sets", "sets/*.csv", "ckpt/1.pt")]
    assert inputs.outputs == [f"{here}/r.csv", "/tmp", f"{here}/ckpt"]


@pytest.mark.parametrize(
    ("edit", "is_a_change"),
    [
        ({"data/a.csv": "1"}, False),
        ({"data/.hidden": "", "data/x.lock": "", "data/__pycache__/a.pyc": ""}, False),
        ({"data/a.csv": "2"}, True),
        ({"data/more/c.csv": "1"}, True),
    ],
)
def test_a_folder_changes_with_its_content(edit, is_a_change):
    write_files({"data/a.csv": "1", "data/more/b.csv": "1"})
    recorded = {"data": Fingerprints().of("data")}
    write_files(edit)
    assert Fingerprints().changes(recorded) == ["data"] * is_a_change


def test_a_large_input_is_read_again_only_when_its_size_or_time_changes(monkeypatch):
    reads, digest = [], fingerprints.hashlib.file_digest
    monkeypatch.setattr(fingerprints, "LARGE_FILE_BYTES", 3)
    monkeypatch.setattr("hashlib.file_digest", lambda f, name: reads.append(1) or digest(f, name))
    write_files({"data/large": "large", "data/small": "s"})
    first = Fingerprints(Path("cache")).of("data/large")
    assert Fingerprints(Path("cache")).of("data/large") == first  # as in a new experiment
    assert Fingerprints().changes({"data/large": first}) == []
    assert len(reads) == 1
    write_files({"data/large": "LARGE"})
    assert Fingerprints(Path("cache")).changes({"data/large": first}) == ["data/large"]
    assert len(reads) == 2
