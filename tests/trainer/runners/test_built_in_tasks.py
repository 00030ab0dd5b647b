"""Each built-in task gives the same losses in every execution mode."""

import pytest

from tests.helpers import SMALL_BERT, SMALL_SPEECH, assert_same_losses, train

pytestmark = pytest.mark.slow

RUN = ("train.steps=3", "batch.global_size=4", "schedule.learning_rate=0.01")
RUN += ("task.generated_examples=24", "checkpoint.keep_last=0")
TASKS = {
    "squad": ("task=squad", *SMALL_BERT, "task.host_embedding=words"),
    "mrpc": ("task=mrpc", *SMALL_BERT),
    "fastspeech2": (*SMALL_SPEECH, "task.samples=0"),
}


# `sharded` is the pipeline's code on another timetable, and `fsdp` extends `replicated`.
@pytest.mark.parametrize(
    ("task", "mode"),
    [
        *(("squad", mode) for mode in ("pipeline", "phased")),
        *(("mrpc", mode) for mode in ("sharded", "fsdp")),
        ("fastspeech2", "pipeline"),
    ],
)
def test_the_layout_does_not_change_the_answer(task, mode, reference):
    layout = (f"execution_mode={mode}", "batch.micro=1", "batch.replicas=2")
    assert_same_losses(train(*TASKS[task], *RUN, *layout), reference(*TASKS[task], *RUN))
