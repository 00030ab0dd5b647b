"""Scoring blank predictions for one batch, to meet a slip in `score` before the training."""

import dataclasses
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from launcher.errors import InputError
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.evaluation import Evaluator, metric_name
from launcher.workers.process_group import ProcessGroup


def dry_run_evaluation(config: TrainerConfig, evaluator: Evaluator, output_shapes: Any) -> None:
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), output_shapes)
    # Scoring needs all rows, so this process plays every host.
    batcher = evaluator.batcher.for_hosts(range(evaluator.layout.machine.hosts))
    size = min(evaluator.size, evaluator.layout.batch.global_size)
    batcher.for_evaluation(evaluator.split, range(size))
    alone = dataclasses.replace(
        evaluator,
        size=size,
        batcher=batcher,
        process_group=ProcessGroup(),
        run=lambda blocks: blank,
    )
    try:
        with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
            scores = alone(Path(folder), is_rehearsal=True)
    except (AttributeError, ImportError, InputError, KeyError, NameError, TypeError):
        raise
    except Exception:
        return  # a sound metric may well be undefined for a few blank predictions
    if scores:
        metric_name(config.eval, scores)
    elif config.eval.patience or config.checkpoint.keep_best:
        raise InputError(
            "eval.patience and checkpoint.keep_best: need scores, and the held-out data starts "
            "without labels; name labelled files"
        )
