"""Real workers, with real measurements."""

import contextlib
import json
import os
import signal
from pathlib import Path

import pytest

from launcher.tuning import tables
from launcher.tuning.address import address_of
from launcher.tuning.database import Database
from tests.helpers import (
    LINE,
    STACK,
    asked,
    assert_same_losses,
    launcher,
    plan,
    problems,
    snapshot,
    started,
    train,
    wait_for,
)
from tests.tuning.common import SMALL, query, records

pytestmark = pytest.mark.slow


def test_four_workers_of_which_one_is_killed_finish_every_job_once(tune, postgresql):
    db, sizes = ("--db", postgresql), ",".join(map(str, range(1, 101)))
    tune(
        "import-configs",
        *db,
        "-d",
        "MIOpenDriver conv -c 1 -k 1 -H 2 -W 2 -y 1 -x 1 -F 1",
        "-b",
        sizes,
        "-t",
        "many",
    )
    own = (*db, "--session_id", tune("session", *db))
    assert tune("load-job", *own, "-t", "many", "-s", "DirectNHWC,ShiftedMatmuls").endswith(" 200")

    def jobs():
        return records(tune("status", *own, "--json"))

    def is_busy(worker):
        worker.send_signal(signal.SIGSTOP)
        if any(x["state"] == "running" and x["worker"].endswith(f":{worker.pid}") for x in jobs()):
            return True
        worker.send_signal(signal.SIGCONT)

    with contextlib.ExitStack() as stack:
        command = ("tune", "run", *own, "--lease_seconds=6")
        victim, *others = (stack.enter_context(started(*command)) for _ in range(4))
        wait_for(lambda: is_busy(victim), pause=0.5)
        os.killpg(victim.pid, signal.SIGKILL)
        printed = [worker.communicate(timeout=240)[0] for worker in others]
    assert [worker.returncode for worker in others] == [0] * 3, printed
    assert all(" ms" in text for text in printed)
    assert {each["state"] for each in jobs()} == {"evaluated"}
    assert max(each["attempts"] for each in jobs()) == 2
    with Database(address_of(postgresql)).reading() as connection:
        results = connection.execute(tables.result.select()).all()
    assert len(results) == len({(x.config, x.solver) for x in results if x.time > 0}) == 200


def test_a_cluster_works_without_the_password_being_written_down(tune, postgresql):
    db = ("--db", postgresql)
    tune("import-configs", *db, "-d", "MIOpenDriver bnorm -n 2", "-t", "one")
    own = (*db, "--session_id", tune("session", *db))
    tune("load-job", *own, "--all_configs")
    done = launcher("tune", "run", *own, "--workers=2", "cluster=local", "name=it")
    assert [x["state"] for x in records(tune("status", *own, "--json"))] == ["evaluated"] * 2
    written = [*snapshot(Path("outputs/it")).values(), (done.stdout + done.stderr).encode()]
    assert len(written) > 9 and not any(b"s3cret" in each for each in written)


def test_exports_read_back_and_programs_load_only_where_they_were_made(tune, monkeypatch):
    tune("import-configs", "-d", f"{SMALL} -F 2 -u 2", "-t", "small")
    tune("import-configs", "-d", f"{SMALL} -F 1 -n 2 -H 900000 -W 900000", "-t", "huge")
    tune("load-job", "--session_id", tune("session"), "--all_configs", "-s", "Im2col")
    tune("run", "--session_id", 1)
    small, huge = records(tune("status", "--session_id", 1, "--json"))
    assert (small["state"], huge["state"]) == ("evaluated", "out_of_memory")
    perf = tune("export-db", "--session_id", 1, "-p")
    joined = "SELECT in_h, direction, solver, params FROM perf_db JOIN config ON config.id = config"
    assert query(joined, file=perf) == [(2, "B", "Im2col", small["params"])]

    query("UPDATE result SET params = '{\"images\": 4}'")  # where the next session starts
    kern = tune("export-db", "--session_id", 1, "-k", "--filename", "mine")
    again = ("--session_id", tune("session", "-l", "again"))
    tune("load-job", *again, "-t", "small", "-s", "Im2col", "--fin_steps", "find_eval")
    assert "ms (from the kernel database)" in tune("run", *again, "--kern_db", kern)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert "does not describe this machine" in tune("run", *again, status=2)
    other = ("run", "--session_id", tune("session"), "--kern_db", kern)
    assert "is for another session" in tune(*other, status=2)


def test_a_tuned_layout_gives_the_untuned_losses(tune):
    run = (*LINE[2:3], "batch.global_size=32", "train.steps=8")
    printed = tune("auto", *LINE[:2], *run, "batch.micro=16")
    assert "Golden version 1 has these" in printed
    assert printed.endswith("task=line train.steps=8 batch.global_size=32 tuning.golden=latest")
    jobs = {each["solver"]: each for each in records(tune("status", "--session_id", 1, "--json"))}
    assert jobs["AsGiven"]["milliseconds"] and jobs["Replicated"]["milliseconds"]
    fastest = next(iter(jobs.values()))["params"].split()
    assert plan(*run, "tuning.golden=latest").program.key == plan(*run, *fastest).program.key
    assert_same_losses(train(*run, "tuning.golden=latest"), train(*run))


def golden_with(tune, line, **layouts):
    """A version in which each solver has these parameters, and the first is the fastest."""
    tune("import-configs", *LINE[:2], "-d", " ".join(line), "-t", "run")
    tune("load-job", "--session_id", tune("session"), "--all_configs")
    for time, (solver, params) in enumerate(layouts.items(), 1):
        query(
            "INSERT INTO result VALUES (1, 1, ?, ?, ?, 0, NULL, 0)",
            solver,
            json.dumps(params),
            time,
        )
    tune("update-golden", "--golden_v", 3, "--session_id", 1)


def test_typed_keys_win_and_the_plan_says_what_changed(tune):
    run = (*STACK, "batch.global_size=32")
    assert "no tuning database" in problems(*run, "tuning.golden=latest")[0]
    pipeline = {"execution_mode": "pipeline", "execution_mode.stages": 2, "batch.micro": 2}
    golden_with(
        tune, run, Pipeline=pipeline, Replicated={"execution_mode": "replicated", "batch.micro": 8}
    )

    def tuned(*overrides):
        found = plan(*run, "tuning.golden=latest", *overrides)
        return found.layout.mode, found.layout.batch.micro, found.layout.batch.global_size

    assert tuned("seed=5", "schedule.learning_rate=1") == ("pipeline", 2, 32)
    assert tuned("execution_mode=replicated") == tuned("batch.micro=8") == ("replicated", 8, 32)
    assert tuned("batch.micro=4") == ("pipeline", 4, 32)
    assert tuned("task.model.width=8") == tuned("tuning.arch=other") == ("replicated", 16, 32)
    (point,) = asked(*run, "tuning.golden=latest").planned.points
    assert point.name == asked(*run).planned.points[0].name and point.config.tuning.golden == 3
    assert "version 3 sets execution_mode=pipeline" in point.spec.notes[0]
    assert (
        "command line's batch.global_size, batch.replicas"
        in plan(*run, "tuning.golden=3", "batch.replicas=32").notes[0]
    )
    assert "there are: 3" in problems(*run, "tuning.golden=2")[0]


def test_a_typed_tensor_size_gets_the_layout_that_was_measured_with_it(tune):
    run = (*STACK, "batch.global_size=32")
    split = {"execution_mode": "fsdp", "execution_mode.tensor": 2, "batch.micro": 4}
    golden_with(
        tune, run, Replicated={"execution_mode": "replicated", "batch.micro": 8}, Tensor=split
    )
    found = plan(*run, "tuning.golden=latest", "execution_mode.tensor=2")
    assert (found.layout.mode, found.layout.batch.micro) == ("fsdp", 4)
    assert "wins over the faster execution_mode.tensor=1" in "".join(found.context.notes)


def test_placement_is_left_alone_under_per_stage_scaling(tune):
    run = (*STACK, "execution_mode=pipeline", "execution_mode.scale_learning_rate=true")
    golden_with(tune, run, InPlace={"batch.micro": 4})
    assert {solver for (solver,) in query("SELECT solver FROM job")} == {"AsGiven", "InPlace"}
    tuned, untuned = plan(*run, "tuning.golden=3"), plan(*run)
    assert (tuned.layout.batch.micro, tuned.hyperparameters) == (4, untuned.hyperparameters)
