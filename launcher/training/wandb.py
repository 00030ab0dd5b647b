"""Sending a run's metrics to Weights & Biases."""

import hashlib

from launcher.experiment.folder import Experiment
from launcher.experiment.metrics import Line
from launcher.experiment.run import RunWriter


class WeightsAndBiases:
    """One tracked run for all of a run's attempts, in a group named after its experiment."""

    def __init__(self, project: str, writer: RunWriter) -> None:
        import wandb

        folder, config = writer.folder, writer.folder.config()
        experiment = Experiment(folder.path.parents[1])
        self._run = wandb.init(
            project=project,
            group=config.name or str(experiment.path.relative_to(experiment.path.parents[1])),
            name=folder.path.name,
            id=hashlib.sha256(f"{experiment.created} {folder.path}".encode()).hexdigest()[:16],
            resume="allow",
            dir=folder.path,
            config=config.to_values(),
            settings=wandb.Settings(silent=True, console="off"),
        )
        # Its own step counter cannot go back, as a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def __call__(self, line: Line) -> None:
        self._run.log(line)

    def close(self) -> None:
        self._run.finish()
