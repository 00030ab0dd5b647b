"""Finding the utterances that a run's files stand for, prepared or not."""

import dataclasses
import glob
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import InputError
from launcher.tasks.fastspeech2 import audio, recordings
from launcher.tasks.fastspeech2.prepared import (
    ID_LISTS,
    Files,
    Shapes,
    Stats,
    Utterances,
    load_array,
)
from launcher.tasks.preparing import InvalidItems, cached_with_notes
from launcher.tasks.protocol import Workspace

# Naming one of these stands for the folder that it is in, and keeps a config short.
INDEXES = ("metadata.csv", *ID_LISTS.values())
SUFFIXES = (".npy", ".wav", ".textgrid")


@dataclass(frozen=True)
class FoundUtterances:
    ids: list[str]
    files: Files
    stored: Stats | None


@dataclass(frozen=True)
class Corpus:
    named: Mapping[str, list[Path]]  # by split
    held_out_fraction: float
    shapes: Shapes
    skip_invalid: bool

    def prepare(self, workspace: Workspace, stats: Stats | None) -> dict[str, Utterances]:
        """Each split's utterances, standardised with `stats` or else the training data's own."""
        found = {
            split: self._find(workspace, split, named)
            for split, named in self.named.items()
            if named
        }
        if "eval" not in found:
            found = self._hold_out(workspace, found["train"])
        first = next(iter(found.values()))
        stats = stats or first.stored or recordings.measure(first.ids, first.files)
        if first.ids and stats.rows["mel"].shape != (2, self.shapes.num_mels):
            raise InputError(
                f"task.model.num_mels={self.shapes.num_mels}: the mel's statistics have shape "
                f"{list(stats.rows['mel'].shape)}; use those of data with as many bins"
            )
        return {
            split: Utterances(each.ids, each.files, each.stored, stats, self.shapes)
            for split, each in found.items()
        }

    def _hold_out(self, workspace: Workspace, whole: FoundUtterances) -> dict[str, FoundUtterances]:
        if own := whole.files.get(ID_LISTS["eval"]):
            workspace.note(f"{own.name} is held out, in place of task.held_out_fraction")
            return {
                "train": whole,
                "eval": self._checked(workspace, "eval", _listed(own), whole.files),
            }
        count = len(whole.ids)
        held = min(
            max(round(self.held_out_fraction * count), self.held_out_fraction > 0), count - 1
        )
        spread = {whole.ids[(2 * n + 1) * count // (2 * held)] for n in range(held)}
        return {
            "train": dataclasses.replace(whole, ids=[id for id in whole.ids if id not in spread]),
            "eval": dataclasses.replace(whole, ids=sorted(spread)),
        }

    def _find(self, workspace: Workspace, split: str, named: list[Path]) -> FoundUtterances:
        files = _by_name(_with_neighbours(named))
        # A list that is named by itself counts, whichever split it was made for.
        lists = [file for file in named if file.name in ID_LISTS.values()]
        if listed := (lists[0] if len(lists) == 1 else files.get(ID_LISTS[split])):
            return self._checked(workspace, split, _listed(listed), files)
        if not (ids := sorted(x.stem for x in files.values() if x.suffix.lower() == ".wav")):
            raise InputError(
                f"task.{split}_files: has neither wavs nor {ID_LISTS[split]}; name a folder of "
                "recordings with their TextGrids, or a prepared one"
            )
        return self._from_recordings(workspace, split, ids, files)

    def _from_recordings(
        self, workspace: Workspace, split: str, ids: list[str], files: Files
    ) -> FoundUtterances:
        def build(folder: Path) -> Iterator[str]:
            if not audio.has_extra():
                raise InputError(f"task.{split}_files: preparing wavs {audio.NEEDS_EXTRA}")
            invalid, num_mels = InvalidItems("recording", self.skip_invalid), self.shapes.num_mels
            written = list(recordings.prepare_recordings(folder, ids, files, num_mels, invalid))
            (folder / "ids.json").write_text(json.dumps(written))
            return invalid.report()

        settings = [recordings.FORMAT_VERSION, list(files), self.shapes.num_mels, self.skip_invalid]
        folder = cached_with_notes(
            workspace, "recordings", [*files.values()], settings, build, split
        )
        ids = json.loads((folder / "ids.json").read_bytes())
        made = _by_name(sorted(folder.iterdir()))
        return self._checked(workspace, split, ids, made, is_standardised=False)

    def _checked(
        self,
        workspace: Workspace,
        split: str,
        ids: list[str],
        files: Files,
        is_standardised: bool = True,
    ) -> FoundUtterances:
        def check(folder: Path) -> Iterator[str]:
            invalid, valid = InvalidItems("utterance", self.skip_invalid), []
            for id in ids:
                if problem := next(self.shapes.problems(id, files), None):
                    # A file in the cache would mean nothing to the user.
                    invalid.add(
                        problem if is_standardised else f"{id}.wav: {problem.split('.npy: ')[-1]}"
                    )
                else:
                    valid.append(id)
            (folder / "ids.json").write_text(json.dumps(valid))
            return invalid.report()

        stored = Stats.of_prepared(files) if is_standardised else None
        settings = [ids, list(files), vars(self.shapes), self.skip_invalid]
        folder = cached_with_notes(
            workspace, "utterances", [*files.values()], settings, check, split
        )
        return FoundUtterances(json.loads((folder / "ids.json").read_bytes()), files, stored)


def _listed(file: Path) -> list[str]:
    return load_array(file).astype(str).ravel().tolist()


def _with_neighbours(named: Sequence[Path]) -> list[Path]:
    folders = {file.parent for file in named if file.name.lower() in INDEXES}
    # Unlike Path.glob, this follows links to folders and passes over hidden files.
    searches = (f"{glob.escape(str(folder))}/**" for folder in folders)
    beside = (Path(x) for each in searches for x in glob.glob(each, recursive=True))  # noqa: PTH207
    return sorted({*named, *beside})


def _by_name(paths: Iterable[Path]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in (path for path in paths if path.suffix.lower() in SUFFIXES):
        if (other := files.setdefault(path.name.lower(), path)) != path:
            raise InputError(f"{path}: has the same name as {other}; rename one, or leave it out")
    return files
