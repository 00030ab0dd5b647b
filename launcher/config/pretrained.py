"""Finding what `task.init_from` names, and reading the small files that lie with its weights."""

import functools
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from launcher.config import remote
from launcher.errors import InputError
from launcher.wording import first_line

RUN_CONFIG, MANIFEST = "config.yaml", "checkpoint.json"
# Beside the checkpoints, and of the same form: the frozen weights that they share.
FROZEN = "frozen"
# The small files that Transformers saves beside a model's weights.
HUB_CONFIGS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
VOCABULARIES = ("vocab.txt", "tokenizer.json")
SUFFIXES = (".safetensors", ".onnx", ".index")
WEIGHTS = ("model.safetensors", "model-*.safetensors")


def is_here(path: Path) -> bool:
    # A TensorFlow checkpoint is named by what its files' names start with.
    return path.exists() or Path(f"{path}.index").is_file()


def refuse_if_no_weights(path: Path) -> None:
    """Refuse a path whose file names show no weights. A run may have yet to save any."""
    if not is_here(path):
        raise InputError(f"{path}: there is no such file or folder; check the path")
    files = list(path.iterdir()) if path.is_dir() else [path] if path.exists() else None
    marks = (RUN_CONFIG, MANIFEST, "experiment.json") if path.is_dir() else ()
    if files is not None and not any(
        x.suffix.lower() in SUFFIXES or x.name in marks for x in files
    ):
        is_pickled = any(file.suffix in (".bin", ".pt", ".pth") for file in files)
        advice = "save it as safetensors" if is_pickled else "name one of those"
        raise InputError(
            f"{path}: is no run, and no safetensors, ONNX or TensorFlow checkpoint; {advice}"
        )


def is_hub_name(source: str, working_dir: str) -> bool:
    """Whether a source names a model on the hub.

    Whatever could be meant as a path is one, so that a slip in it is not sent to the hub.
    """
    has_the_form = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    has_suffix = re.search(r"\.(onnx|safetensors|ckpt(-\d+)?|index)$", source)
    return bool(has_the_form and not has_suffix) and not any(
        is_here(Path(working_dir, each)) for each in (source, source.partition("/")[0])
    )


@functools.cache
def from_hub(name: str, with_weights: bool, *other_files: str) -> Path:
    """The local snapshot of a model on Hugging Face, with its small files at least."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    patterns = [*HUB_CONFIGS, *VOCABULARIES, *other_files, *(WEIGHTS if with_weights else ())]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the client has its own, for the network, access and names
        reason = first_line(error)
        raise InputError(
            f"task.init_from={name}: is no path here, and cannot be fetched from Hugging Face "
            f"({type(error).__name__}: {reason}); check the name, or name a downloaded folder"
        ) from None


def home_of(path: Path) -> Path:
    """The folder with the vocabulary and config of these weights."""
    if not path.is_dir():
        return path.parent
    if (path / MANIFEST).is_file() and (path.parents[1] / RUN_CONFIG).is_file():
        return path.parents[1]
    if not (path / "experiment.json").is_file():
        return path
    runs = sorted(file.parent for file in path.glob(f"runs/*/{RUN_CONFIG}"))
    if len(runs) != 1:
        example = f", such as {runs[0]}" if runs else ""
        raise InputError(f"task.init_from={path}: has {len(runs)} runs; name one{example}")
    return runs[0]


def first_of(names: Sequence[str], folder: Path) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


@contextmanager
def small_files(source: str, *other_files: str) -> Iterator[Path]:
    """A folder with a source's config, its vocabulary and any other files named, but no weights."""
    if not remote.is_address(source):
        is_path = Path(source).is_absolute()
        yield home_of(Path(source)) if is_path else from_hub(source, False, *other_files)
        return
    wanted = (RUN_CONFIG, *HUB_CONFIGS, *VOCABULARIES, *other_files)
    with tempfile.TemporaryDirectory() as folder:
        for address in remote.find(source):
            if (name := address.rpartition("/")[2]) in wanted:
                remote.download(address, Path(folder, name))
        yield Path(folder)
