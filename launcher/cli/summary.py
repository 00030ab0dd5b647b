"""The closing summary of a run."""

import shlex
from datetime import timedelta

from launcher.experiment.run import RunFolder

SHOWN = (
    "loss",
    "skipped_steps",
    "input_wait_share",
    "flops_utilization",
    "input_examples_per_second",
)


def print_summary(folder: RunFolder) -> None:
    status = folder.status()
    length = f" of {status.steps:,}" if status.steps not in (None, status.steps_done) else ""
    time = timedelta(seconds=round(status.seconds))
    print(f"\n{status.state} after {status.steps_done:,}{length} steps, in {time}")

    rows = {"reason": status.reason} if status.reason else {}
    for name, value in status.metrics.items():
        if name in SHOWN or name.startswith(("eval_", "best_eval_")):
            rows[name] = "not finite" if value is None else f"{value:.5g}"
    if saved := folder.saved_steps():
        rows["checkpoint"] = folder.checkpoint(saved[-1]).name
    rows["folder"] = str(folder.path)
    width = max(map(len, rows))
    for name, text in [*rows.items(), *(("note", note) for note in status.notes)]:
        print(f"  {name:<{width}}  {text}")
    if status.state in ("cancelled", "lost"):
        is_only_run = len(list(folder.path.parent.iterdir())) == 1
        target = folder.path.parents[1] if is_only_run else folder.path
        purpose = "continue" if saved else "start again"
        print(f"\nto {purpose}: {shlex.join(['launcher', 'resume', str(target)])}")
