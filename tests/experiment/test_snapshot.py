import os
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.config.cluster import SnapshotSettings
from launcher.errors import InputError
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin
from launcher.experiment.snapshot import FileUsage, Selection
from launcher.experiment.used_code import UsedCode

CODE = {"train.py", "pkg/data/load.py", "conf/a b.yaml", "conf/local/mine.yaml", "lib/inner.py"}
NOT_CODE = {
    *(".env", "pkg/prod.env", ".aws/credentials", "logs/a.txt", "corpus.txt", "model.ckpt"),
    *("venv/pyvenv.cfg", "venv/bin/python", "old/.lease/1", "old/a.json", "logs/0/hparams.yaml"),
    *("conf/credentials.yaml", "conf/site.yaml"),
}


def git(*words):
    subprocess.run(["git", *words], check=True, capture_output=True)


@pytest.fixture(params=["repository", "plain folder"])
def project(request, in_scratch_folder, monkeypatch):
    for name in CODE | NOT_CODE:
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text("old")
    monkeypatch.chdir("project")
    Path(".gitignore").write_bytes(b"\xef\xbb\xbflogs/\r\nlocal/\r\n")
    Path("conf/site.yaml").write_text("wandb:\n  api_key: made-up\n")
    Path("conf/a b.yaml").write_text("token: ${oc.env:TOKEN}\nmax_tokens: 3\neos_token: x")
    Path("out [1]/x").mkdir(parents=True)
    git("init", "lib")
    if request.param == "repository":
        git("init")
        Path("deleted.py").touch()
        git("add", "train.py", "deleted.py", ".env", "model.ckpt", "corpus.txt", "pkg")
        Path("deleted.py").unlink()
    Path("train.py").write_text("edited")
    return Path.cwd()


def take(code=(), words=(), is_local=False, **settings):
    here, used = Path.cwd(), UsedCode(Path.cwd())
    used.add_modules(here / each for each in code)
    uses, origin = (
        FileUsage(used.files, [here / "corpus.txt", here / "out [1]"], words),
        Origin(str(here)),
    )
    if is_local:
        selection = Selection.for_this_machine(origin, uses)
    else:
        selection = Selection.for_a_queue(origin, SnapshotSettings(**settings), uses)
    with Experiment(here / "out [1]" / "x").editing() as writer:
        return origin.with_snapshot(selection.copy(writer))


def copy_of(origin):
    return Path(origin.in_snapshot(origin.working_dir))


def copied(origin):
    files = (file for file in copy_of(origin).rglob("*") if not file.is_symlink())
    return {str(file.relative_to(copy_of(origin))) for file in files if file.is_file()}


@pytest.mark.parametrize("is_local", [True, False])
def test_code_and_config_files_are_copied_and_all_else_is_linked(project, is_local):
    first = take(is_local=is_local)
    assert copied(first) == CODE
    for name in NOT_CODE:
        assert (copy_of(first) / name).resolve() == project / name
    assert Path(first.start_dir) == (project if is_local else copy_of(first))
    assert take(is_local=is_local) == first
    Path("train.py").write_text("again")
    texts = [(copy_of(x) / "train.py").read_text() for x in (first, take(is_local=is_local))]
    assert texts == ["edited", "again"]


def test_a_local_sweep_needs_no_git_and_copies_only_what_it_uses_of_a_huge_folder(
    project, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("launcher.experiment.snapshot.MAX_LOCAL_FILES", 2)
    origin = take(code=["train.py"], is_local=True)
    assert copied(origin) == {"train.py"}
    assert (copy_of(origin) / "conf/local/mine.yaml").exists()


def test_what_is_left_out_can_be_included_linked_or_added_to(project):
    origin = take(
        words=["venv/bin/python", "0.1"], include=["model.ckpt"], link=["logs"], exclude=["conf/"]
    )
    assert copied(origin) == CODE - {"conf/a b.yaml", "conf/local/mine.yaml"} | {"model.ckpt"}
    for name in ("venv", "logs"):
        assert Path(origin.start_dir, name).readlink() == project / name


def test_too_much_is_refused(project):
    Path("pkg/big.csv").write_bytes(bytes(2_000_000))
    with pytest.raises(InputError, match=r"max_megabytes=1: .* most of it in pkg \("):
        take(max_megabytes=1)
    assert not Path("out [1]/x/code").exists()


def test_code_on_the_python_path_is_imported_from_the_copy(project, monkeypatch):
    (outside := project.parent / "library").mkdir()
    (outside / "helper.py").write_text("print('frozen')")
    monkeypatch.setenv("PYTHONPATH", str(outside))
    origin = take(code=[outside / "helper.py"])
    (outside / "helper.py").write_text("print('live')")
    command = [sys.executable, "-c", "import helper"]
    assert subprocess.check_output(command, env=os.environ | origin.environment) == b"frozen\n"


@pytest.mark.parametrize("word", ["sets", "sets/", "sets/**/*.npy", "./sets/../sets"])
def test_a_named_folder_is_whole_although_only_part_of_it_is_code(project, word):
    data = {"sets/README.md", "sets/a.npy", "sets/more/b.npy"}
    Path("sets/more").mkdir(parents=True)
    for name in (*data, "sets/prod.env"):
        Path(name).write_text(name)
    copy = Path(take(words=[word, ".", ".*"]).start_dir)
    assert {(copy / name).read_text() for name in data} == data
    assert (copy / "sets/prod.env").is_symlink()
    assert not (copy / "out [1]").exists()


@pytest.mark.parametrize("word", ["../sets", "../sets/*.npy"])
def test_a_relative_path_out_of_the_project_is_refused(project, word):
    Path("../sets").mkdir()
    Path("../sets/a.npy").touch()
    with pytest.raises(InputError, match=f"write it as {project.parent}/sets"):
        take(words=[word])


def test_the_libraries_that_a_script_imports_are_copied_too(project, monkeypatch):
    sources = {
        "project/train.py": "\ufeffimport os, beside as b\r\n",
        "project/beside.py": "import sys; from first.part import x\nimport compiled",
        "one/first/__init__.py": "",
        "one/first/part.py": "if True: from second import x",
        "two/second.py": "x = print('frozen')",
        "three/compiled/__init__.py": "",
        "three/compiled/fast.so": "",
        "four/unused.py": "",
    }
    for name, text in sources.items():
        (project.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (project.parent / name).write_text(text, encoding="utf-8")
    folders = [str(project.parent / name) for name in ("one", "two", "three", "four")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders))
    origin = take(code=["train.py"])
    assert [original for original, _ in origin.snapshot.trees[1:]] == folders[:2]
    Path("../two/second.py").write_text("x = print('live')")
    command = [sys.executable, f"{origin.start_dir}/train.py"]
    assert subprocess.check_output(command, env=os.environ | origin.environment) == b"frozen\n"
