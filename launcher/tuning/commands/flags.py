"""The flags of `launcher tune`. Those of MITuna's four subcommands are spelled as it does."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.config.secrets import without_password
from launcher.config.sources import read_flat_yaml
from launcher.errors import InputError, nearest

KINDS = ["training", "convolution", "batch_norm"]
COMMANDS = ["conv", "convfp16", "convbfp16"]


class Flags(argparse.ArgumentParser):
    def add(self, *names: str, help: str, **options: Any) -> None:
        """Add a flag, which may be written with hyphens or underscores."""
        hyphened = (name.replace("_", "-") for name in names)
        if "type" in options and "choices" not in options:
            options.setdefault("metavar", "N" if options["type"] in (number, positive) else "TEXT")
        self.add_argument(*dict.fromkeys([*names, *hyphened]), help=help, **options)

    def switch(self, *names: str, help: str) -> None:
        self.add(*names, action="store_true", help=help)

    def config_type(self) -> None:
        self.add("-C", "--config_type", choices=KINDS, help="only configs of this kind")

    def config_dirs(self) -> None:
        options = {"action": "append", "default": [], "type": Path, "metavar": "DIR"}
        self.add("-cd", "--config_dir", **options, help="a folder of your own options")
        self.add(
            "-cn", "--config_name", default="config", type=text, help="another top-level config"
        )

    def overrides(self, help: str) -> None:
        self.add_argument("overrides", nargs="*", help=help)
        self.config_dirs()

    def leases(self) -> None:
        self.add("--lease_seconds", type=positive, default=60, help="until a silent job is retaken")
        self.add("--job_seconds", type=positive, default=3600, help="until a job is given up")


def number(word: str) -> int:
    if not (word.strip().isdecimal() and len(word) < 10):
        raise argparse.ArgumentTypeError(f"{word} should be a whole number below a billion")
    return int(word)


def positive(word: str) -> int:
    if not number(word):
        raise argparse.ArgumentTypeError("should be 1 or more")
    return int(word)


def text(word: str) -> str:
    if not (word.strip() and word.isprintable() and len(word) <= 128):
        raise argparse.ArgumentTypeError("should be 1 to 128 characters, on one line")
    return word


def _auto(flags: Flags) -> None:
    """find the fastest layout of a run, and put it into a new golden version"""
    flags.overrides("those of the run; with a cluster, the tuning is done there")
    flags.switch("-m", "--multirun", help="as in a launch; here a sweep is understood without it")
    flags.add("-l", "--label", type=text, default="auto", help="another one measures anew")
    flags.leases()


def _import_configs(flags: Flags) -> None:
    """read overrides, MIOpenDriver commands or database keys, a line each"""
    flags.config_type()
    flags.add("-f", "--file_name", type=Path, metavar="FILE", help="the lines to read")
    flags.add("-d", "--driver", metavar="LINE", help="one line, in place of a file")
    flags.add("-t", "--tag", type=text, help="a name for these configs")
    flags.switch("-T", "--tag_only", help="tag the known configs, and add none")
    flags.switch("--mark_recurrent", help="mark them as ones to tune again after every upgrade")
    flags.add(
        "-b",
        "--batches",
        metavar="1,8",
        help="each line at each of these batch sizes",
        type=lambda words: [positive(word) for word in words.strip(" ,").split(",")],
    )
    flags.add("-c", "--command", choices=COMMANDS, help="each line at this precision")
    flags.add("--add_framework", type=text, help="register a framework, with --fw_version")
    flags.add("--add_model", type=text, help="register a model, with --md_version")
    flags.switch("--add_benchmark", help="record that known configs occur in a model")
    flags.switch("--print_models", help="list the models")
    flags.add("-F", "--framework", type=text, help="the framework that the configs occur in")
    flags.add("--fw_version", type=text, help="its version")
    flags.add("-m", "--model", type=text, help="the model that the configs occur in")
    flags.add("--md_version", type=text, help="its version")
    flags.add("-g", "--gpu_count", type=positive, help="the devices that the model ran on")
    flags.add("--batchsize", type=positive, help="the model's batch size, if not each config's")
    flags.config_dirs()


def _session(flags: Flags) -> None:
    """record this machine and its versions, and print the session's id"""
    flags.overrides("hardware, and a cluster whose machines are meant")
    flags.add("-l", "--label", type=text, default="default", help="sets campaigns apart")


def _load_job(flags: Flags) -> None:
    """add a job for each solver that applies to each config"""
    flags.config_type()
    flags.add("--session_id", type=number, required=True, help="the session that they belong to")
    flags.add("-t", "--tag", type=text, help="the configs with this tag")
    flags.switch("--all_configs", help="every config")
    flags.add("-A", "--algo", metavar="FAMILY", help="only the solvers of this algorithm")
    flags.add("-s", "--solvers", metavar="A,B", help="only these solvers")
    flags.switch("--tunable", help="only solvers that have parameters")
    flags.switch("-d", "--only_dynamic", help="for AMD hardware only")
    flags.add("-c", "--cmd", choices=COMMANDS, help="only configs of this precision")
    flags.add("-l", "--label", type=text, default="new", help="run --label takes only these jobs")
    flags.add("--fin_steps", metavar="A,B", default="not_fin", help="compile, find or search")


def _run(flags: Flags) -> None:
    """work through a session's jobs"""
    flags.overrides("a cluster to work on, and its hardware")
    flags.add("--session_id", type=number, required=True, help="it has to describe the machine")
    flags.add("-l", "--label", type=text, help="only the jobs with this label")
    flags.add("--workers", type=positive, default=1, help="so many jobs of the cluster")
    flags.add("--kern_db", type=Path, metavar="FILE", help="use these programs; they run as you")
    flags.leases()


def _status(flags: Flags) -> None:
    """show the sessions, tags and golden versions"""
    flags.add("--session_id", type=number, help="show this one's jobs and times")
    flags.switch("--json", help="one object per line")


def _update_golden(flags: Flags) -> None:
    """copy results into a golden version"""
    flags.config_type()
    flags.add("--golden_v", type=number, required=True, help="the version to write")
    flags.add("--base_golden_v", type=number, help="copy this version first")
    flags.add("--session_id", type=number, help="then copy this session's results")
    flags.switch("-o", "--overwrite", help="let later rows replace earlier ones")
    flags.switch("--create_perf_table", help="compare the last three versions in a table")


def _export_db(flags: Flags) -> None:
    """write a find, performance or kernel database"""
    flags.add("--session_id", type=number, help="this session's results")
    flags.add("--golden_v", type=number, help="or this version's, with --arch")
    flags.add("-a", "--arch", type=text, help="the kind of device, as status names it")
    flags.add("-n", "--num_cu", type=positive, help="their number, or a CPU's cores")
    flags.switch("-f", "--find_db", help="the ranked times of convolutions")
    flags.switch("-p", "--perf_db", help="the best parameters and layouts")
    flags.switch("-k", "--kern_db", help="the fastest convolutions' compiled programs")
    flags.switch("-c", "--opencl", help="for AMD hardware only")
    flags.add("--config_tag", type=text, help="only the configs with this tag")
    flags.add("--filename", type=text, help="the file's stem")


SUBCOMMANDS: dict[str, Callable[[Flags], None]] = {
    each.__name__[1:]: each
    for each in (
        _auto,
        _import_configs,
        _session,
        _load_job,
        _run,
        _status,
        _update_golden,
        _export_db,
    )
}


def parse(words: Sequence[str]) -> tuple[str, argparse.Namespace]:
    spelled = {name.replace("_", "-"): each for name, each in SUBCOMMANDS.items()}
    if not words or words[0] in ("-h", "--help"):
        print("usage: launcher tune SUBCOMMAND [flags]; each has its own --help\n")
        print(*(f"  {name:<16}{each.__doc__}" for name, each in spelled.items()), sep="\n")
        raise SystemExit(0)
    if (name := words[0].replace("_", "-")) not in spelled:
        hint = f"did you mean launcher tune {nearest(name, spelled)}?"
        raise InputError(f"{words[0]}: is no subcommand, and one has to come first; {hint}")
    flags = Flags(f"launcher tune {name}", description=spelled[name].__doc__, allow_abbrev=False)
    spelled[name](flags)
    flags.add(
        "--db", help="a file or a PostgreSQL URL; else $LAUNCHER_TUNING_DB or outputs/tuning.db"
    )
    flags.add("--yaml", type=Path, metavar="FILE", help="values for these flags; typed ones win")
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--yaml", type=Path)
    file = first.parse_known_args(words[1:])[0].yaml
    from_file = _as_flags(file, flags) if file else ()
    return name.replace("-", "_"), flags.parse_intermixed_args([*from_file, *words[1:]])


def _as_flags(file: Path, flags: Flags) -> Iterator[str]:
    known = {each.dest: each for each in flags._actions if each.option_strings}
    for key, value in read_flat_yaml(file).items():
        if (name := key.lower().replace("-", "_")) not in known:
            raise InputError(f"{file}: {key}: is no flag; did you mean {nearest(name, known)}?")
        if known[name].nargs != 0:
            yield from [f"--{name}={without_password(value)}"] * (value not in ("", "null", "~"))
        elif value.lower() in ("true", "yes", "on"):
            yield f"--{name}"
        elif value.lower() not in ("false", "no", "off", "", "null"):
            raise InputError(f"{file}: {key}: {value}: should be true or false")


def given(arguments: argparse.Namespace, *names: str) -> list[str]:
    """Those of these flags that were used."""
    values = {name: getattr(arguments, name) for name in names}
    return [
        f"--{name}" for name, value in values.items() if value is not None and value is not False
    ]


def require_one(arguments: argparse.Namespace, *names: str) -> None:
    if len(given(arguments, *names)) != 1:
        raise InputError(f"give exactly one of {', '.join(f'--{name}' for name in names)}")


def require_all(arguments: argparse.Namespace, reason: str, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not given(arguments, name)]:
        raise InputError(f"{reason}: needs {', '.join(missing)} too")
