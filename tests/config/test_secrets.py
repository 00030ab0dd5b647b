"""A secret reaches the user's code, and nothing that is written or printed."""

import json
import os
import stat
import subprocess
import time
from pathlib import Path

import pytest

from launcher.apps.script.command import command_to_run, script_command
from launcher.cli.main import run
from launcher.config.compose import Composer
from launcher.config.secrets import OWN_PREFIX, is_secret_name
from launcher.config.sources import text_without_secrets, yaml_holds_secrets
from launcher.config.targets import instantiate
from launcher.errors import InputError
from launcher.experiment.run import frozen_files
from launcher.workers.logs import masking
from tests.config.own_files import SCRIPT, points, script_recipe, write
from tests.helpers import asked, composer, launcher, needs, only_run, plan, problems, script

RUN = Path("/out/x/runs/r")
SEES = "open('seen', 'a').write(' '.join(sys.argv[1:])); print(sys.argv); report(loss=1)\n"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_MADEUP")
    monkeypatch.setenv("HARMLESS", "MADEUP1")


def written(point):
    return point.name + "".join(frozen_files(point.spec, point.provenance).values())


def files_with_a_secret():
    files = filter(Path.is_file, Path("outputs").rglob("*"))
    return [x for x in files if not x.is_symlink() and b"MADEUP" in bytes(x) + x.read_bytes()]


def forget():
    """As in a new shell."""
    for name in [name for name in os.environ if name.startswith(OWN_PREFIX)]:
        del os.environ[name]


def test_which_names_are_secrets():
    secrets = """token hf_token apiKey --api-key WANDB_API_KEY AWS_SECRET_ACCESS_KEY PGPASSWORD key
        client_secret SECRET_KEY_BASE openai_key HF_TOKEN_READ db.password db_pass GITHUBTOKEN
        MYSQL_PWD GH_PAT"""
    others = """max_tokens tokenizer eos_token pad_token_id sort_key key_dim token_dropout keys PWD
        password_file monkey monitor_key rng_key bypass secretary api_key_env"""
    assert [name for name in secrets.split() if not is_secret_name(name)] == []
    assert [name for name in others.split() if is_secret_name(name)] == []


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["task.args.api_key=sk-MADEUP"], ["--api_key=sk-MADEUP"]),
        (["task.args.password=MADEUP=(a'b"], ["--password=MADEUP=(a'b"]),
        (["task.args.password='MADEUP a,b'"], ["--password=MADEUP a,b"]),
        (["task.args.a=${oc.env:HF_TOKEN}"], ["--a=hf_MADEUP"]),
        (["task.args.a='x ${oc.env:HF_TOKEN}/y'"], ["--a=x hf_MADEUP/y"]),
        (["task.args.token=${oc.env:HARMLESS}"], ["--token=MADEUP1"]),
        (["task.args.a=${oc.env:NO_SUCH_TOKEN,null}", "task.args.b=1"], ["--b=1"]),
        (["task.args.a=${oc.env:NO_SUCH_TOKEN,MADEUP}"], ["--a=MADEUP"]),
        (["task.args.token=${oc.env:NO_SUCH,MADEUP}"], ["--token=MADEUP"]),
        (["task.args.token=${oc.env:HF_TOKEN,MADEUP}"], ["--token=hf_MADEUP"]),
        (["task.args.token=MADEUP", "task.args.a=${.token}"], ["--token=MADEUP", "--a=MADEUP"]),
        (["task.args={db:{password:MADEUP},v:1.10}"], ["--db.password=MADEUP", "--v=1.10"]),
        (["task.args.credentials={me:MADEUP}"], ["--credentials.me=MADEUP"]),
        (["task.args.api_keys=[MADEUP1,MADEUP2]"], ["--api_keys", "MADEUP1", "MADEUP2"]),
        (["task.args.url='pg://me:MADEUP@host/a'"], ["--url=pg://me:MADEUP@host/a"]),
        (["task.args.url='https://a/?token=MADEUP&b=1'"], ["--url=https://a/?token=MADEUP&b=1"]),
        (["task.command='echo --api-key=MADEUP -v'"], ["--api-key=MADEUP", "-v"]),
        (["task.command=\"echo --token 'MADEUP x' 'a b'\""], ["--token", "MADEUP x", "a b"]),
        (
            ["task.command=[echo,--token,MADEUP1,--token,MADEUP2]"],
            "--token MADEUP1 --token MADEUP2",
        ),
        (["task.command='env MY_KEY=MADEUP echo'"], ["MY_KEY=MADEUP", "echo"]),
        (["task.command=[sh,-c,'A_KEY=MADEUP ./go']"], ["-c", "A_KEY=MADEUP ./go"]),
        (["task.command='echo --token ${oc.env:HARMLESS}'"], ["--token", "MADEUP1"]),
    ],
)
def test_a_script_gets_the_secret_and_no_file_does(overrides, expected):
    (point,) = asked(*SCRIPT, *overrides).planned.points
    assert "MADEUP" not in written(point).upper()
    given = command_to_run(point.config.task, RUN)[1:]
    assert given == (expected.split() if isinstance(expected, str) else expected)
    assert plan(*point.provenance.overrides).config == point.config


def test_what_is_no_secret_stays():
    args = (
        "{max_tokens:5,tokenizer:bpe,key:42,use_auth_token:true,token:'<s>',sort_key:a,b_key:null}"
    )
    command = "task.command=[sh,-c,'sorted(key=len) --token $MY_TOKEN']"
    config = plan("task=script", command, f"task.args={args}", "task.args.a_key=${plain:x}").config
    assert "secret" not in repr(config.task)
    assert config.task.args["key"] == 42
    nested = "+task.credentials={_target_:a.B,port:5432,ratio:0.5}"
    assert "secret" not in repr(plan("task=line", nested).config.task)
    assert "0123" not in repr(plan(*SCRIPT, "task.args.password=0123").config.task)


def test_a_users_class_gets_the_secret_and_its_errors_do_not_show_it():
    config = plan("task=line", "+task.hub={token:MADEUP}", "+task.a=${oc.env:HF_TOKEN}").config
    arguments = {name: config.task.arguments[name] for name in ("hub", "a")}
    assert "MADEUP" not in repr(config)
    made = instantiate("task", "argparse.Namespace", arguments)
    assert (made.hub, made.a) == ({"token": "MADEUP"}, "hf_MADEUP")
    with pytest.raises(InputError, match=r"\*\*\*") as caught:
        instantiate("task", "ipaddress.ip_address", {"address": arguments["a"]})
    assert "MADEUP" not in str(caught.value)
    forget()
    with pytest.raises(InputError, match=r"export LAUNCHER_SECRET_\w+, or add task\.hub\.token="):
        instantiate("task", "argparse.Namespace", arguments)


@pytest.mark.parametrize("start", ["python a.py", "bash a.sh", "python -m a", "train"])
def test_a_hydra_program_reads_the_variable_itself(start):
    task = plan(
        *("task=script", f"task.command='{start} +b_token=MADEUP'", "task.arg_style=hydra"),
        "task.args.a=x${oc.env:HF_TOKEN}",
    ).config.task
    assert command_to_run(task, RUN)[-3:-1] == [
        "+b_token=${oc.env:LAUNCHER_SECRET_TASK__COMMAND__B_TOKEN}",
        "a='x${oc.env:HF_TOKEN}'",
    ]


def test_a_changed_secret_is_the_same_run_and_swept_ones_are_not():
    names = {asked(*SCRIPT, f"task.args.token={x}").planned.points[0].name for x in "ab"}
    assert len(names) == 1
    swept = asked(*SCRIPT, "task.args.token=MADEUP1,MADEUP2", "cluster=slurm").planned.points
    given = [command_to_run(point.config.task, RUN)[1] for point in swept]
    assert given == ["--token=MADEUP1", "--token=MADEUP2"]
    assert "MADEUP" not in "".join(map(written, swept)).upper()
    assert [{os.environ[x] for x in point.config.cluster.env} for point in swept] == [
        {"MADEUP1", "MADEUP2"}
    ] * 2


def test_a_secret_that_an_interpolation_makes_is_each_points_own(monkeypatch):
    monkeypatch.setenv("OTHER", "MADEUP2")
    sources = "task.args.a=${oc.env:HARMLESS},${oc.env:OTHER}"
    swept = asked(*SCRIPT, sources, "task.args.token=${.a}").planned.points
    assert [command_to_run(point.config.task, RUN)[1:] for point in swept] == [
        [f"--a=MADEUP{n}", f"--token=MADEUP{n}"] for n in (1, 2)
    ]
    assert "MADEUP" not in "".join(map(written, swept))
    assert "is stored" in problems(*SCRIPT, "task.args.a=word", "task.args.password=${.a}")[0]
    assert plan(*SCRIPT, "task.args.run_key=r${seed}").config.task.args == {"run_key": "r0"}


def test_each_file_keeps_its_own_secret():
    for name in "ab":
        script_recipe(name, f"args: {{api_key: MADEUP{name}, password: 0123}}")
    script_recipe(
        "c", "args: {}", "hydra: {sweeper: {params: {task.args.token: 'MADEUP1,MADEUP2'}}}"
    )
    swept = points("-m", "experiment=a,b,c")
    assert [" ".join(command_to_run(point.config.task, RUN)[1:]) for point in swept] == [
        *("--api_key=MADEUPa --password=0123", "--api_key=MADEUPb --password=0123"),
        *("--token=MADEUP1", "--token=MADEUP2"),
    ]
    assert "MADEUP" not in "".join(map(written, swept)).upper()


@pytest.mark.parametrize("first", ["MADEUP", "${oc.env:HF_TOKEN}"])
def test_a_secret_that_is_given_again_changes_nothing(first):
    config = plan(*SCRIPT, f"task.args.token={first}").config
    forget()
    del os.environ["HF_TOKEN"]
    values = composer().amend(config.to_values(), ["task.args.token=MADEUP9"], [])
    assert values["task"] == config.to_values()["task"]
    assert command_to_run(config.task, RUN) == ["echo", "--token=MADEUP9"]


def test_a_run_that_was_frozen_with_its_secret_resumes_unchanged():
    frozen = plan(*SCRIPT).config.to_values()
    frozen["task"]["args"] = {"token": "MADEUP-and-long", "a": "${x}"}
    assert composer().amend(frozen, ["log.window=2"], [])["task"] == frozen["task"]


def test_a_jobs_setup_reads_the_variable():
    lines = ["export A_KEY=MADEUP2", "B='x${oc.env:HF_TOKEN}'", 'C="${oc.env:HF_TOKEN}y"']
    lines += ["export D_KEY=$HARMLESS"]
    write("conf/cluster/own.yaml", f"defaults: [slurm, _self_]\nsetup: {json.dumps(lines)}")
    cluster = points(*SCRIPT, "cluster=own")[0].config.cluster
    assert "MADEUP" not in repr(cluster)
    shell = "\n".join([*cluster.setup, "echo $A_KEY $B $C $D_KEY"])
    environment = {name: os.environ[name] for name in (*cluster.env, "HARMLESS")}
    printed = subprocess.check_output(["/bin/sh", "-c", shell], env=environment, text=True)
    assert printed == "MADEUP2 xhf_MADEUP hf_MADEUPy MADEUP1\n"


def test_a_secret_is_refused_where_it_would_be_written_or_is_missing():
    assert "would write a secret down" in problems("log.wandb=${oc.env:HF_TOKEN}")[0]
    assert "export NO_SUCH_TOKEN" in problems(*SCRIPT, "task.args.a=${oc.env:NO_SUCH_TOKEN}")[0]


@pytest.mark.parametrize(
    "words",
    [
        ["plan", *SCRIPT, "task.args.token=MADEUP", "task.args.a=${oc.env:HF_TOKEN}"],
        ["plan", "-m", *SCRIPT, "task.args.token=MADEUP1,MADEUP2", "cluster=slurm"],
        ["--cfg", "job", *SCRIPT, "task.args.token=MADEUP", "task.args.a=${oc.env:HF_TOKEN}"],
        ["plan", "api_key=MADEUP", "seed=${oc.env:HF_TOKEN}"],
        ["plan", "task=script", "task.command=echo --token=MADEUP"],
    ],
)
def test_the_terminal_shows_no_secret(words, capsys):
    run(words)
    printed = "".join(capsys.readouterr())
    assert "${secret:" in printed or "kept secret" in printed
    assert "MADEUP" not in printed.upper()


def test_the_log_masks_a_secret_that_comes_in_pieces():
    config = plan(*SCRIPT, "task.args.a=${oc.env:HF_TOKEN}").config
    with Path("log").open("w") as log, masking(log, config) as stream:
        for piece in ("a hf_MA", "DEUP b hf_", "x h"):
            os.write(stream.fileno(), piece.encode())
            time.sleep(0.02)
    assert Path("log").read_text() == "a *** b hf_x h"


def test_a_secret_that_a_script_reads_itself_is_masked_too(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "MADEUP-and-long")
    assert run([*script("raise KeyError(os.environ['WANDB_API_KEY'])"), "name=x"]) == 1
    assert only_run("x").recorded_status().reason.endswith("KeyError: '***'")
    assert files_with_a_secret() == []


def test_a_copy_of_a_file_composes_as_the_file_does():
    args = "args: {a: 1.10, b: '1.10', c: no, d: 1e-05, e: [12:30, .inf], f: '${seed}', 3: é}"
    script_recipe("e", args, "seed: 010  # password: MADEUP")
    write("conf/task/own.yaml", "# @package _global_\nname: x")
    for name in ("experiment/e.yaml", "task/own.yaml"):
        write(f"copy/{name}", text_without_secrets(Path("conf"), name))
    for lines in (["experiment=e"], ["task=own"]):
        assert Composer(["copy"]).compose(lines, []) == Composer(["conf"]).compose(lines, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("args: {api_key: MADEUP}", True),
        ("password: 123456", True),
        ("credentials:\n  me: MADEUP", True),
        ("hydra: {sweeper: {params: {task.args.token: 'a,b'}}}", True),
        ("token: ${oc.env:HF_TOKEN}\nmax_tokens: 5", False),
        ("- a list", False),
    ],
)
def test_which_files_hold_secrets(text, expected):
    write("file.yaml", text)
    assert yaml_holds_secrets(Path("file.yaml")) == expected


def test_a_whole_run_and_its_resume_write_no_secret():
    fails_once = SEES + "sys.exit(len(open('seen').read()) < 50)"
    words = script(fails_once, "task.args.api_key=MADEUP1", "task.args.a=${oc.env:HF_TOKEN}")
    done = launcher(*words, "name=x", status=1)
    assert "MADEUP" not in done.stdout + done.stderr
    assert "add task.args.api_key=" in launcher("resume", "outputs/x", status=2).stderr
    launcher("resume", "outputs/x", "task.args.api_key=MADEUP2")
    assert (
        Path("seen").read_text() == "--api_key=MADEUP1 --a=hf_MADEUP--api_key=MADEUP2 --a=hf_MADEUP"
    )
    assert "'--a=***'" in only_run("x").log_file.read_text()
    assert files_with_a_secret() == []


@pytest.mark.slow
def test_a_search_copies_only_what_it_read_with_its_permissions():
    needs("optuna")
    script_recipe("e", "args: {api_key: MADEUP1}")
    write("conf/local/credentials.yaml", "password: MADEUP2")
    Path("conf/experiment/e.yaml").chmod(0o600)
    Path("conf/experiment").chmod(0o700)
    search = ("-m", "task.args.x=interval(0,1)", "search.trials=1", "name=x")
    launcher("-cd", "conf", "experiment=e", *script(SEES, *search))
    launcher("resume", "outputs/x", "search.trials=2")
    assert Path("seen").read_text().count("--api_key=MADEUP1") == 2
    (copy,) = Path("outputs/x/conf").rglob("*.yaml")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (copy, copy.parent)] == [0o600, 0o700]
    assert files_with_a_secret() == []


@pytest.mark.slow
def test_stock_hydras_folder_holds_no_secret():
    script_recipe("e", "args: {api_key: MADEUP1}")
    words = script(
        SEES,
        "+task.args.token=MADEUP2",
        "+task.args.v=1.10",
        "+hydra.job.env_set.A_KEY=MADEUP3",
        "hydra.sweep.subdir=${hydra.job.override_dirname}",
        "+task.args.a=${oc.env:HF_TOKEN}",
        "hydra.job.config.override_dirname.exclude_keys=[task.command]",
    )
    launcher("-m", "-cd", "conf", "experiment=e", *words)
    assert Path("seen").read_text() == "--api_key=MADEUP1 --token=MADEUP2 --v=1.10 --a=hf_MADEUP"
    assert list(Path("outputs").rglob(".hydra/overrides.yaml"))
    assert files_with_a_secret() == []


def test_the_shown_command_has_references():
    task = plan(*SCRIPT, "task.args.a=${oc.env:HF_TOKEN}").config.task
    assert script_command(task) == ["echo", "--a=${secret:HF_TOKEN}"]
