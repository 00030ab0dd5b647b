"""Weights & Biases as a tracker."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from launcher.experiment.metrics import Line
from launcher.experiment.run import Status
from launcher.trackers.tracker import Tracker


class WeightsAndBiases(Tracker):
    """One W&B run for all of a run's attempts, in a group named after its experiment."""

    title = "W&B"
    key_help = "A Weights & Biases project to send the metrics to; needs the wandb extra."
    requires, extra = ("wandb",), "wandb"
    busy_folders = ("wandb",)

    _tracked: Any = None

    def start(self, first_step: int) -> None:
        """Not sooner, or a script would inherit the variables of W&B's helper process."""
        with self._client() as wandb:
            self._tracked = wandb.init(
                project=self.value,
                group=self.run.experiment,
                name=self.run.name,
                id=self.run.id,
                resume="allow",
                dir=self.run.folder,
                config=self.run.config,
                settings=wandb.Settings(silent=True, console="off"),
            )
            # W&B's own step counter cannot go back, as a resumed run's does.
            self._tracked.define_metric("*", step_metric="step")

    def add_lines(self, lines: Sequence[Line]) -> None:
        with self._client():
            for line in lines:
                self._tracked.log(line)

    def close(self, status: Status) -> None:
        if self._tracked is not None:
            with self._client():
                self._tracked.finish(exit_code=int(status.state == "failed"))

    @contextmanager
    def _client(self) -> Iterator[Any]:
        """Resets W&B after an error, or the worker's next run would be given the broken one."""
        import wandb

        try:
            yield wandb
        except Exception:
            self._tracked = None
            wandb.teardown()
            raise
