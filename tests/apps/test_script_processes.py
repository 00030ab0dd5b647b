"""A run owns its processes."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from launcher.apps.program import supervisor as script_supervisor
from launcher.apps.program.supervisor import IdleTimer, last_exception
from launcher.errors import RunError
from launcher.workers.keeper import Keeper, new_mark
from tests.helpers import (
    LINE,
    are_gone,
    frozen_run,
    launcher,
    only_run,
    run_script,
    script,
    started,
    wait_for,
)

# A daemon: in another session, after a double fork, with no environment, and deaf to SIGTERM.
ESCAPE = """
import subprocess
daemon = "trap '' TERM; (exec sleep 600) & echo $! > daemon.new; mv daemon.new daemon"
subprocess.run(["/bin/sh", "-c", daemon], env={}, start_new_session=True)
"""
WRITE_FOR_EVER = """
print(os.getppid(), os.getpid(), file=open("pids", "a"), flush=True)
while not os.path.exists("enough"):
    print(os.getpid(), file=open("writers", "a"), flush=True)
    time.sleep(0.02)
"""


def is_gone(pid):
    try:
        return are_gone([psutil.Process(pid)])
    except psutil.NoSuchProcess:
        return True


def daemon():
    wait_for(Path("daemon").exists)
    return int(Path("daemon").read_text())


def workers_and_scripts(count):
    wait_for(lambda: Path("pids").exists() and Path("pids").read_text().count("\n") == count)
    return [tuple(map(int, line.split())) for line in Path("pids").read_text().splitlines()]


def test_a_daemon_ends_with_the_script_that_started_it():
    with subprocess.Popen(["sleep", "600"]) as bystander:
        assert run_script(frozen_run(*script(ESCAPE))).state == "finished"
        assert (is_gone(daemon()), bystander.poll()) == (True, None)
        bystander.kill()


@pytest.mark.parametrize("killed", ["launcher", "worker", "both"])
def test_a_daemon_ends_when_the_launcher_or_the_worker_is_killed(killed):
    with started(*script(ESCAPE + WRITE_FOR_EVER)) as process:
        ((worker, program),) = workers_and_scripts(1)
        if killed == "both":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            os.kill(worker if killed == "worker" else process.pid, signal.SIGKILL)
        wait_for(lambda: is_gone(daemon()) and is_gone(program), seconds=20)


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["local", "mpi"])
def test_what_a_task_has_started_ends_with_its_worker(cluster):
    Path("spawning.py").write_text(
        "import sys\nfrom own_tasks import Line\n"
        f"if {cluster == 'local'} or 'mpi4py' in sys.modules: exec({ESCAPE!r})"
    )
    launcher(*LINE, "task._target_=spawning.Line", "train.steps=1", f"cluster={cluster}")
    wait_for(lambda: is_gone(daemon()), seconds=0 if cluster == "local" else 20)


@contextmanager
def kept_sleeper():
    token = Path("token").absolute()
    token.touch()
    with closing(Keeper(new_mark(), (token, 0.4))) as keeper:
        process = keeper.start(["setsid", "sleep", "600"], dict(os.environ), subprocess.DEVNULL)
        yield keeper, token, process
    process.wait()


def test_a_silent_workers_script_is_frozen_and_goes_on_when_the_worker_does():
    with kept_sleeper() as (keeper, _, process):
        family = psutil.Process(process.pid)
        wait_for(lambda: family.status() == psutil.STATUS_STOPPED)
        wait_for(lambda: keeper.keep_alive() or family.status() == psutil.STATUS_SLEEPING)


def test_a_silent_workers_script_is_killed_when_another_host_takes_the_lease():
    with kept_sleeper() as (_, token, process):
        token.unlink()
        assert process.wait(20) == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("has_keeper", [True, False])
def test_a_takeover_from_a_paused_worker_leaves_one_writer(has_keeper):
    words = (*script(WRITE_FOR_EVER), "name=x", "cluster.lease_seconds=3")
    with started(*words) as first:
        ((_, old),) = workers_and_scripts(1)
        os.killpg(first.pid, signal.SIGSTOP)
        if not has_keeper:
            os.kill(os.getpgid(old), signal.SIGKILL)
        wait_for(lambda: only_run("x").owner() is None)
        with started(*words) as second:
            new = workers_and_scripts(2)[1][1]
            assert is_gone(old)
            os.killpg(first.pid, signal.SIGCONT)
            assert first.wait() != 0
            Path("enough").touch()
            assert second.wait() == 0
    assert str(old) not in Path("writers").read_text().partition(f"{new}\n")[2].split()
    assert only_run("x").status().state == "finished"


def test_the_script_of_a_deleted_run_is_killed_and_nothing_is_made_anew():
    run = frozen_run(*script("report(loss=1)\n" + WRITE_FOR_EVER))

    def delete():
        wait_for(lambda: run.recorded_status().steps_done)
        shutil.rmtree(run.path.rename("deleted"), ignore_errors=True)

    threading.Thread(target=delete).start()
    with pytest.raises(RunError):
        run_script(run)
    assert is_gone(workers_and_scripts(1)[0][1])
    assert not run.path.exists()


SAVE_AT_SIGTERM = """
import signal
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), report(saved=1), sys.exit()))
report(loss=1)
time.sleep(600)
"""


@pytest.mark.parametrize("wrapper", [None, f"task.command=[sh,-c,'{sys.executable} script.py; :']"])
def test_a_stalled_script_gets_sigterm_and_time_to_save(wrapper):
    words = script(SAVE_AT_SIGTERM, "cluster.stall_seconds=1", *filter(None, [wrapper]))
    status = run_script(frozen_run(*words))
    assert (status.state, status.metrics["saved"]) == ("failed", 1)
    assert status.reason == "it hung: no progress in cluster.stall_seconds=1"


def test_writing_checkpoints_is_progress():
    code = """
    report(loss=1)
    os.mkdir(folder := os.environ["LAUNCHER_CHECKPOINT_DIR"] + "/shards")
    for _ in range(50):
        open(folder + "/last", "w").write("x")
        time.sleep(0.05)
    """
    assert run_script(frozen_run(*script(code, "cluster.stall_seconds=1"))).state == "finished"


def test_a_large_folder_is_scanned_in_parts_and_only_during_a_silence(monkeypatch):
    for number in range(10):
        Path(str(number)).touch()
    clock, scanned, hashes = [0.0], [], script_supervisor._file_hashes
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(script_supervisor, "FILES_PER_TICK", 3)
    monkeypatch.setattr(
        script_supervisor,
        "_file_hashes",
        lambda *given, **more: (scanned.append(clock[0]) or x for x in hashes(*given, **more)),
    )
    idle_timer = IdleTimer(Path.cwd(), limit_seconds=40, scan_every_seconds=10)
    while not idle_timer.is_too_long:
        clock[0] += 1
        idle_timer.tick(is_busy=clock[0] <= 100)
        if clock[0] == 130:
            Path("7").write_text("saved")
    assert min(scanned) == 110
    assert max(map(scanned.count, scanned)) == 3
    assert 130 + 40 <= clock[0] <= 130 + 40 + 20


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("try: 1 / 0\nexcept Exception: raise KeyError('lr')", "1: KeyError: 'lr'"),
        ("raise ValueError('one\\ntwo: three')", "1: ValueError: one"),
        ("def f(:", "1: SyntaxError: invalid syntax"),
        (
            "raise ExceptionGroup('some', [OSError('x')])",
            "1: ExceptionGroup: some (1 sub-exception)",
        ),
        ("print('Error: none'); sys.exit(3)", "3"),
        (
            "import argparse; argparse.ArgumentParser().parse_args(['--x'])",
            "2: script.py: error: unrecognized arguments: --x",
        ),
    ],
)
def test_a_failed_scripts_reason_quotes_its_exception(code, reason):
    run = frozen_run(*script(code))
    run.log_file.write_text('  File "a", line 1\nAnEarlierAttemptsError: no\n')
    assert run_script(run).reason == f"the script exited with status {reason}"


def test_the_exception_of_a_rank_is_quoted_and_not_torchruns_own():
    output = """\
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 3, in <module>
[rank1]:     step()
[rank1]: torch.OutOfMemoryError: CUDA out of memory.
Traceback (most recent call last):
  File "torchrun", line 8, in <module>
    sys.exit(main())
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
train.py FAILED
"""
    assert last_exception(output.splitlines()) == "torch.OutOfMemoryError: CUDA out of memory."
