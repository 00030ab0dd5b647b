import pytest

from launcher.apps.program.ranks import rank_environments
from launcher.workers.allocation import allocate
from launcher.workers.process_group import ProcessGroup
from tests.helpers import frozen_run, launcher, plan, problems, run_script, script

TRUE = ("task=script", "task.command=true")


def test_each_process_finds_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b,c,d")
    spec = plan(*TRUE, "hardware=gpu", "hardware.hosts=2", "hardware.processes_per_host=2")
    ranks = rank_environments(spec.resources, ProcessGroup())
    gpus = [x["CUDA_VISIBLE_DEVICES"].split(",")[int(x["LOCAL_RANK"])] for x in ranks.values()]
    assert gpus == ["a", "b", "c", "d"]
    assert [(x["RANK"], x["WORLD_SIZE"]) for x in ranks.values()] == [(n, "4") for n in "0123"]


def test_a_rank_that_fails_ends_the_others():
    code = "sys.exit(3) if os.environ['RANK'] == '2' else time.sleep(600)"
    words = ("hardware.devices_per_host=3", "hardware.processes_per_host=per_device")
    status = run_script(frozen_run(*script(code, *words)))
    assert status.reason == "rank 2 of the script exited with status 3"


@pytest.mark.parametrize(
    ("code", "words", "has_local_rank"),
    [
        ("", (), True),
        ("if False: import lightning", (), False),
        ("if False: import lightning; os.environ['LOCAL_RANK']", (), True),
        ("if False: import lightning", ("hardware.processes_per_host=1",), True),
    ],
)
def test_lightning_is_left_to_start_its_own_ranks(code, words, has_local_rank):
    code += "\nreport(found='LOCAL_RANK' in os.environ)"
    assert run_script(frozen_run(*script(code, *words))).metrics["found"] == has_local_rank


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("hardware.processes_per_host=2", "from one process"),
        ("{} hardware.processes_per_host=all", "a whole number from 1 to 1,024, or per_device"),
        ("{} hardware=gpu hardware.processes_per_host=per_device", "needs the number of devices"),
        (
            "{} hardware=gpu hardware.devices_per_host=1 hardware.processes_per_host=2",
            "a host has 1",
        ),
        ("{} cluster.workers=2 cluster.runs_per_gpu=2", "without hardware=gpu"),
        ("{} cluster=slurm cluster.workers=2 hardware.hosts=2", "only runs on one host"),
    ],
)
def test_what_cannot_be_started_is_refused(words, expected):
    (problem,) = problems(*words.format(" ".join(TRUE)).split())
    assert expected in problem


def test_runs_share_gpus_on_request(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b")
    shares = [each.environment for each in allocate(4, 1, sharing=2)]
    assert [x["CUDA_VISIBLE_DEVICES"] for x in shares] == ["a", "b", "a", "b"]
    assert {x["XLA_PYTHON_CLIENT_MEM_FRACTION"] for x in shares} == {"0.375"}
    words = ("cluster=slurm", "hardware=gpu", "cluster.workers=4", "cluster.runs_per_gpu=2")
    shown = launcher("plan", "-m", *TRUE, *words, "seed=range(8)").stdout
    for line in ("--array=0-1", "--gres=gpu:2", "--cpus-per-task=4"):
        assert f"#SBATCH {line}\n" in shown
