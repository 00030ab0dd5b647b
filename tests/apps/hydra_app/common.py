"""A small app with the habits of real ones, and the environments that users would have."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.helpers import ROOT, runs_of, write_files

FILES = {
    "conf/config.yaml": """
        defaults:
          - schema
          - _self_
          - model: small
          - model@teacher: null
          - extras: []
          - experiment: null
          - optional local: default
        seed: 0
        name: run-${seed}
        rate: 0.1
        twice: ${times:${rate},2}
        out: ${hydra:runtime.output_dir}
        logs: ${out}/${now:%H-%M-%S-%f}
        data: ${oc.env:PROJECT_ROOT}/data
        table: {a: 1, b: 2}
        sizes: [1, 2]
    """,
    "conf/model/small.yaml": "{_target_: nets.Net, width: 8}",
    "conf/model/big.yaml": "{_target_: nets.Net, width: 64, depth: '${seed}'}",
    "conf/extras/flip.yaml": "flip: {_target_: nets.Net, width: 1}",
    "conf/extras/crop.yaml": "crop: {_target_: nets.Net, width: 2}",
    "conf/experiment/wide.yaml": """
        # @package _global_
        defaults: [{override /model: big}]
        rate: 0.5
    """,
    "nets.py": """
        import dataclasses, enum, os, pathlib, uuid
        from hydra.core.config_store import ConfigStore
        from omegaconf import OmegaConf

        class Net:
            def __init__(self, width, depth=1): ...

        class Mode(enum.Enum):
            fast = 1
            slow = 2

        @dataclasses.dataclass
        class Training:
            steps: int = 3
            mode: Mode = Mode.fast
            home: pathlib.Path = pathlib.Path("here")

        os.environ["PROJECT_ROOT"] = os.path.dirname(os.path.abspath(__file__))
        ConfigStore.instance().store("schema", {"training": Training})
        register = OmegaConf.register_new_resolver
        register("times", lambda a, b: a * b, replace=True)
        register("uuid", lambda: uuid.uuid4().hex, replace=True, use_cache=True)
    """,
}
PROGRAM = """
import json, os, sys, time
import hydra
from omegaconf import OmegaConf
import nets
print('imported', file=open({imports!r}, "a"))
{on_import}

@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(config):
    seen = OmegaConf.to_container(config, resolve=True, enum_to_str=True)
    with open(os.path.join(config.out, "seen.jsonl"), "a") as file:
        print(json.dumps(seen | {{"pid": os.getpid()}}, default=str), file=file)
{body}

if __name__ == "__main__":
    main()
"""
APP = ("--", sys.executable, "train.py")


def write_app(body="return config.rate", on_import="", **more):
    files = {name: textwrap.dedent(text).lstrip() for name, text in (FILES | more).items()}
    body = textwrap.indent(textwrap.dedent(body), "    ")
    imports = str(Path(".imports").absolute())
    write_files(files | {"train.py": PROGRAM.format(**locals())})


def seen_by(run):
    """The config that each attempt was given."""
    return [*map(json.loads, (run.path / "hydra/seen.jsonl").read_text().splitlines())]


def by_rate(name="x"):
    return {run.config().task.app_config["rate"]: run for run in runs_of(name)}


def peer(name):
    if not (python := ROOT / ".peers" / name / "bin" / "python").exists():
        pytest.skip(f"there is no environment {name}; run .ci/install-peers")
    return python


def run(*command, status=0):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr
