"""Sending a run's metrics to Weights & Biases."""

import hashlib
from collections.abc import Iterable
from typing import Any

from launcher.experiment.folder import Experiment
from launcher.experiment.metrics import Line
from launcher.experiment.run import RunWriter
from launcher.trackers.tensorboard import Tracker


class WeightsAndBiases(Tracker):
    """One tracked run for all of a run's attempts, in a group named after its experiment."""

    writes_only_to_the_run = False  # also to the home folder, which may be read-only or full

    def __init__(self, project: str, writer: RunWriter) -> None:
        super().__init__("W&B", writer)
        self._run: Any = None
        with self.noting_errors():
            self._start(project)

    def close(self) -> None:
        super().close()
        if self.has_failed:
            # Or this worker's next run would be given the broken one, or its dead helper process.
            with self.noting_errors():
                import wandb

                wandb.teardown()

    def _start(self, project: str) -> None:
        import wandb

        folder = self._writer.folder
        config, experiment = folder.config(), Experiment(folder.path.parents[1])
        identity = f"{experiment.created} {folder.path}"
        if launch := folder.provenance().launch:  # --restart makes another run in the same folder
            identity += f" {launch}"
        self._run = wandb.init(
            project=project,
            group=config.name or str(experiment.path.relative_to(experiment.path.parents[1])),
            name=folder.path.name,
            id=hashlib.sha256(identity.encode()).hexdigest()[:16],
            resume="allow",
            dir=folder.path,
            config=config.to_values(),
            settings=wandb.Settings(silent=True, console="off"),
        )
        # Its own step counter cannot go back, as a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def _add_lines(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._run.log(line)

    def _close(self) -> None:
        if self._run is not None:
            self._run.finish()
