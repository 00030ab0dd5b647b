"""The subcommands that measure nothing, on SQLite and on PostgreSQL."""

from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from launcher.tuning import golden, tables
from launcher.tuning.database import VERSION_TABLE
from launcher.tuning.jobs import JobQueue
from launcher.tuning.sessions import find_session
from launcher.tuning.trials import Measurer, Outcome
from tests.helpers import LINE
from tests.tuning.common import SMALL, query, records

AWKWARD = "it's \"; DROP TABLE config; -- 100%_ü"


def rows(database, table, *names):
    with database.reading() as connection:
        return sorted(map(tuple, connection.execute(sa.select(*(table.c[x] for x in names)))))


def timed_session(tune, database, label, **times):
    """One whose solvers are said to have taken these times."""
    tune("import-configs", "-d", f"{SMALL} -F 1", "-t", "small")
    number = int(tune("session", "-l", label))
    tune("load-job", "--session_id", number, "--all_configs", "-s", ",".join(times))
    queue = JobQueue(database, number, None, 60)
    while claim := queue.claim():
        queue.finish(claim, {}, Outcome("done", None, times[claim.solver], 7))
    return number


def test_the_migrations_give_todays_tables(database):
    with database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []


def test_imports_tags_and_benchmarks(tune, database):
    model = ("-m", "My net", "--md_version", "1.10", "-F", "JAX", "--fw_version", "0.10")
    line = ("import-configs", "-d", f"{SMALL} -F 5")
    assert "not registered" in tune(*line, "-t", "first", *model, status=2)
    assert rows(database, tables.config, "id") == []
    tune("import-configs", "--add_model", "My net", "--md_version", "1.10")
    tune("import_configs", "--add-framework", "JAX", "--fw_version", "0.10")
    assert "added: 4" in tune(*line, "-t", AWKWARD, "-b", "1,8", "-c", "convfp16", *model)
    assert "never imported: 2" in tune(*line, "-t", "other", "-T")
    tune(*line, "-t", AWKWARD, "-b", "8", "-c", "convfp16", "-T", "--mark_recurrent")
    tune(*line, "-t", AWKWARD, "-b", "8", "-c", "convfp16")
    assert records(tune("status", "--json")) == [{"tag": AWKWARD, "configs": 4, "recurrent": 2}]
    tune(
        *line,
        "--add_benchmark",
        *model,
        "-g",
        "8",
        "--batchsize",
        "64",
        "-b",
        "1",
        "-c",
        "convfp16",
    )
    sizes = rows(database, tables.benchmark, "gpu_count", "batchsize")
    assert sizes == sorted([(1, 1), (1, 8), (8, 64)] * 2)
    assert "My net   1.10      6" in tune("import-configs", "--print_models")
    Path("flags.yaml").write_text(f"driver: {SMALL}\nTag: 1.10\nbatches: [2, 3]\ntag_only: false\n")
    assert "added: 3" in tune("import-configs", "--yaml", "flags.yaml", "-b", "5")
    assert ("1.10",) in rows(database, tables.tag, "name")


def test_jobs_are_loaded_through_every_filter(tune, database):
    tune("import-configs", "-d", f"{SMALL} -F 1", "-t", AWKWARD)
    tune("import-configs", "-d", "MIOpenDriver bnormfp16", "-t", "norm")
    tune("import-configs", "-d", "task=mrpc batch.global_size=8", "-t", "run", "-b", "4,16")
    assert [tune("session", "-l", label) for label in ("a", "a", "b")] == ["1", "1", "2"]
    loading = ("load-job", "--session_id", "1")
    for flags, added in [
        (["-t", AWKWARD, "-A", "miopenConvolutionAlgoDirect"], 2),
        (["-t", AWKWARD, "--tunable", "--fin_steps", "find_eval, find_compile"], 1),
        (["--all_configs", "-c", "convfp16", "-l", "half"], 2),
        (["--all_configs", "-s", "fft,Replicated"], 3),
        (["--all_configs", "-C", "convolution"], 2),
        (["-t", AWKWARD], 0),
    ]:
        assert tune(*loading, *flags).partition("\n")[0] == f"New jobs added: {added}"
    for flags, words in [
        (["-t", "nrom"], "did you mean norm?"),
        (["--all_configs", "-s", "Fast,Fft"], "Fast: is no solver"),
        (["--all_configs", "-d"], "only on AMD hardware"),
        (["--all_configs", "--session_id", "9"], "there are: 1, 2"),
    ]:
        assert words in tune(*loading, *flags, status=2)


def test_a_job_is_tried_three_times_and_a_late_worker_stores_nothing(tune, database):
    tune("import-configs", "-d", f"{SMALL} -F 1", "-t", "small")
    tune("load-job", "--session_id", tune("session"), "--all_configs", "-s", "Fft")
    queue = JobQueue(database, 1, None, 60)
    late = JobQueue(database, 1, None, -2).claim()
    queue.release(queue.claim())
    second = queue.claim()
    assert (second.attempts, queue.claim(), queue.renew(late)) == (2, None, False)
    queue.finish(late, {}, Outcome("done", None, 1.0, 0))
    queue.fail(second, "it broke", may_retry=True)
    queue.fail(queue.claim(), "it broke", may_retry=True)
    assert rows(database, tables.job, "state", "attempts") == [("errored", 3)]
    assert rows(database, tables.result, "time") == []


def test_golden_versions(tune, database, monkeypatch):
    first = timed_session(tune, database, "first", Fft=2.0, Winograd=3.0)
    second = timed_session(tune, database, "second", Fft=4.0, DirectNCHW=5.0)
    tune("update-golden", "--golden_v", 0, "--session_id", first)
    assert "has rows already" in tune(
        "update-golden", "--golden_v", 0, "--session_id", second, status=2
    )
    both = ("--base_golden_v", 0, "--session_id", second)
    assert "1 rows added, 1 shadowed" in tune("update-golden", "--golden_v", 1, *both)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(golden, "create_perf_table", lambda *_: 1 / 0)
        tune("update-golden", "--golden_v", 2, *both, "--create_perf_table")
    printed = tune("update-golden", "--golden_v", 2, *both, "-o", "--create_perf_table")
    assert f"session {second}: 1 rows added, 1 replaced, of which 1 got slower" in printed
    found = rows(database, tables.golden, "solver", "version", "time")
    assert [x[1:] for x in found if x[0] == "Fft"] == [(0, 2.0), (1, 2.0), (2, 4.0)]
    with database.reading() as connection:
        assert connection.exec_driver_sql("SELECT * FROM conv_gv012").one()[3:] == (2, 2, 3, 0, 1)


def test_the_find_database_has_the_fastest_four(tune, database):
    times = {"Fft": 2.5, "Winograd": 0.1, "Im2col": 2.5, "DirectNCHW": 9.0, "DirectNHWC": 3.0}
    number = timed_session(tune, database, "only", **times)
    tune("update-golden", "--golden_v", 1, "--session_id", number)
    arch = records(tune("status", "--json"))[0]["arch"]
    file = Path(tune("export-db", "--golden_v", 1, "-a", arch, "-f", "--config_tag", "small"))
    assert file == Path(f"tuna_1.0.0/{arch}.HIP.fdb.txt")
    assert file.read_text() == (
        "4-6-6-3x3-4-4-4-4-0x0-1x1-1x1-0-NCHW-FP32-F=Winograd:0.1,7,miopenConvolutionFwdAlgoWinograd;"
        "Fft:2.5,7,miopenConvolutionFwdAlgoFFT;Im2col:2.5,7,miopenConvolutionFwdAlgoGEMM;"
        "DirectNHWC:3.0,7,miopenConvolutionFwdAlgoDirect\n"
    )
    assert (
        tune("import-configs", "-f", file, "-t", "back")
        == "New configs added: 0\nTagged configs: 1"
    )
    assert "AMD hardware" in tune("export-db", "--golden_v", 1, "-a", "gfx90a", "-f", status=2)


def test_a_file_that_is_not_ours_or_is_newer_is_left_alone(tune):
    Path("notes.txt").write_text("not a database, but long enough to be taken for one" * 9)
    assert "not a database" in tune("session", "--db", "notes.txt", status=2)
    query("CREATE TABLE config (mine)", file="other.db")
    assert "another program's" in tune("session", "--db", "other.db", status=2)
    tune("session")
    query(f"UPDATE {VERSION_TABLE} SET version_num = '99'")
    assert "upgrade accel-launcher" in tune("status", status=2)


def test_a_password_is_never_printed(tune, postgresql):
    wrong = postgresql.replace("s3cret", "s3cret-not")
    for words in (["status", "--db", wrong], [f"--db={wrong}", "status"]):
        assert "s3cret" not in tune(*words, status=2)
    assert tune("session", "--db", postgresql) == "1"


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://me@corp:SEC@RET@127.0.0.1:1/db",
        "postgresql://127.0.0.1:1/db?user=me@corp&password=SEC@RET",
        "postgresql://me:SEC@RET@127.0.0.1:x/db",
        "postgresql:/me:SEC@RET@127.0.0.1:1/db",
        "host=127.0.0.1 port=1 password=SEC@RET",
    ],
)
def test_no_way_of_writing_a_password_shows_it(tune, address):
    printed = tune("session", "--db", address, status=2)
    assert "SEC" not in printed and "RET" not in printed and not any(Path().iterdir())


def test_a_new_import_brings_new_paths_and_only_weights_count_for_nothing(tune):
    line = "task=line +task.init_features=8,512"
    assert "added: 2" in tune("import-configs", *LINE[:2], "-d", line, "-t", "run")
    assert "added: 0" in tune(
        "import-configs", *LINE[:2], "-d", f"{line} cache_dir=/new", "-t", "run"
    )
    assert ["cache_dir: /new" in x for (x,) in query("SELECT fields FROM config")] == [True] * 2


def test_tuning_anew_forgets_a_solver_that_has_no_time_any_more(tune, database):
    for label, times in {"old": {"Fft": 1.0, "Winograd": 3.0}, "new": {"Winograd": 2.0}}.items():
        number = int(timed_session(tune, database, label, **times))
        with database.writing() as connection:
            golden.supersede(
                connection, find_session(connection, number), sa.select(tables.config.c.id)
            )
    found = rows(database, tables.golden, "version", "solver", "time")
    assert found == [(1, "Fft", 1.0), (1, "Winograd", 3.0), (2, "Winograd", 2.0)]


def test_timing_can_follow_compiling_and_a_crash_keeps_the_best_so_far(tune, monkeypatch):
    def measure(self, trial):
        size = trial.params["images"]
        return Outcome("done", None, size, 0) if size > 1 else Outcome("died", "it was killed")

    monkeypatch.setattr(Measurer, "measure", measure)
    tune("import-configs", "-d", f"{SMALL} -F 1  # forward", "-t", "small")
    own = ("--session_id", tune("session"))
    for step, expected in [
        ("find_compile", ("compiled", None, None)),
        ("find_eval", ("evaluated", 4, None)),
        ("miopen_perf_eval", ("evaluated", 2, "cut short: it was killed")),
    ]:
        tune("load-job", *own, "-t", "small", "-s", "Im2col", "--fin_steps", step)
        tune("run", *own)
        (job,) = records(tune("status", *own, "--json"))
        assert (job["state"], job["milliseconds"], job["message"]) == expected
    assert "there are: new" in tune("run", *own, "-l", "nwe", status=2)
    assert "does nothing here" in tune("run", *own, "hardware=gpu", status=2)
