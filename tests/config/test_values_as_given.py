"""What is typed or written reaches the program with its text and its meaning."""

import json
import math
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from launcher.apps.script.command import command_to_run, script_command
from launcher.config.context import PlanContext
from launcher.config.overrides import lines_as_typed
from launcher.config.sweep import read_sweep
from launcher.config.validate import parse_config
from launcher.errors import InputError
from launcher.experiment.naming import config_hash, hash_in
from launcher.experiment.results import read_results
from tests.config.own_files import SCRIPT, points, script_recipe, write
from tests.helpers import asked, composer, frozen_run, launcher, plan, problems, runs_of, script

TEXTS = [
    *("1.10", "0123", "2024_01_15", "123e4567", "1234e56", "1e-3", "1E5", "0.10", "1.", ".5"),
    *("+5", "-0", "1_000", "inf", "-inf", "nan", "no", "on", "12:30", "0x1F", "1e-999"),
    "3.14159265358979323846",
]
ALL = "{" + ",".join(f"a{n}:{text}" for n, text in enumerate(TEXTS)) + "}"
FLAGS = [f"--a{n}={text}" for n, text in enumerate(TEXTS)]


def words(*overrides):
    return script_command(plan(*SCRIPT, *overrides).config.task)[1:]


def amended(frozen, *lines, interpolations={}, context=None):  # noqa: B006
    found = []
    values = composer().amend(frozen.to_values(), lines, found, interpolations, context)
    if found:
        raise InputError(*found)
    return parse_config(values)


def test_typed_arguments_keep_their_text():
    assert words(*(f"task.args.a{n}={text}" for n, text in enumerate(TEXTS))) == FLAGS
    assert words(f"task.args={ALL}") == FLAGS
    assert words(f"task.args.all=[{','.join(TEXTS)}]") == ["--all", *TEXTS]
    assert words(f"task.command=[echo,{','.join(TEXTS)},true]") == [*TEXTS, "true"]


def test_arguments_in_yaml_keep_their_text_and_other_keys_their_meaning():
    args = "".join(f"\n    a{n}: {text}" for n, text in enumerate(TEXTS))
    more = "\n    on: true\n    off: false\n    none: null\n    sizes: [010, 1e-3]\n    big: .inf"
    script_recipe(
        "e", f"args:{args}{more}", "log: {tensorboard: no}\nschedule: {learning_rate: 1e-2}"
    )
    (point,) = points("experiment=e")
    expected = [*FLAGS, "--on", "--sizes", "010", "1e-3", "--big=inf"]
    assert script_command(point.config.task)[1:] == expected
    assert (point.config.log.tensorboard, point.config.schedule.learning_rate) == (False, 0.01)


def test_a_hydra_program_reads_what_it_would_if_they_were_typed_to_it():
    texts = [*TEXTS, "'1.10'", "'no'", "[1.10,'1.10',0123]", "true", "null"]
    given = words("task.arg_style=hydra", *(f"task.args.a{n}={x}" for n, x in enumerate(texts)))
    read = OverridesParser.create().parse_override
    assert [repr(read(word).value()) for word in given[:-1]] == [
        repr(read(f"a={text}").value()) for text in texts
    ]
    assert given[0] == "a0=1.10"


def test_text_survives_freezing_and_amending():
    run = frozen_run(*SCRIPT, f"task.args={ALL}")
    assert script_command(run.config().task)[1:] == FLAGS
    stored = json.loads(run.plan_file.read_text())["config"]["task"]["args"]
    assert (stored["a0"], stored["a5"], stored["a13"]) == ("1.10", 0.001, "inf")
    changed = amended(run.config(), "task.args.a0=2.50", "task.args.a5=0.001")
    expected = ["--a0=2.50", *FLAGS[1:5], "--a5=0.001", *FLAGS[6:]]
    assert script_command(changed.task)[1:] == expected
    assert amended(run.config(), "log.window=2").task == run.config().task


def test_values_that_only_look_alike_are_points_of_their_own():
    swept = asked(*SCRIPT, "task.args.v=3.1,3.10,inf,null,1e-3,0.001").planned
    given = [script_command(point.config.task)[1:] for point in swept.points]
    assert given == [["--v=3.1"], ["--v=3.10"], ["--v=inf"], [], ["--v=1e-3"]]
    assert swept.duplicates == 1
    assert (
        len(asked(*SCRIPT, "task.arg_style=hydra", "task.args.v=1.10,'1.10'").planned.points) == 2
    )


def test_stock_hydras_spelling_is_undone():
    assert lines_as_typed(["-m", "+task.args.v=1.10,2", "seed=1"])["+task.args.v=1.1"].endswith(
        "10"
    )
    with pytest.raises(InputError, match="reads two of these as one"):
        lines_as_typed(["+task.args.v=3.1,3.10"])


# The hashes are those of the first release.
@pytest.mark.parametrize(
    ("overrides", "digest"),
    [
        (["task.args.lr=1e-3"], "abd9e7dbdc"),
        (["task.args={a:1.0e-4,b:[5e5,.5],c:1_000,d:true}"], "4cd2bfe451"),
        (["task.args.lr=3e-4", "task.arg_style=hydra"], "b8c3e94b18"),
    ],
)
def test_a_number_that_means_the_same_keeps_its_hash(overrides, digest):
    assert config_hash(plan(*SCRIPT, *overrides).config) == digest


@pytest.mark.parametrize(
    ("override", "stored", "digest"),
    [
        ("task.args.x=inf", {"args": {"x": math.inf}}, "d82433682b"),
        ("task.args.api_key=sk-madeup", {"args": {"api_key": "sk-madeup"}}, "1572b8bad7"),
        ("task.command=[echo,1e-3]", {"command": ["echo", "0.001"]}, "a228d9668a"),
    ],
)
def test_a_run_of_the_first_release_is_found_under_its_old_hash(override, stored, digest):
    run = frozen_run(*SCRIPT)
    values = run.config().to_values()
    values["task"] |= stored
    (run.path / "config.yaml").write_text(yaml.safe_dump(values))
    (point,) = asked(*SCRIPT, override).planned.points
    assert point.run_among({digest: run}) == run


def test_infinity_does_not_find_the_run_of_null():
    run = frozen_run(*SCRIPT, "task.args.x=null")
    (point,) = asked(*SCRIPT, "task.args.x=inf").planned.points
    assert point.run_among({hash_in(run.path.name): run}) is None


def test_a_tasks_infinite_argument_survives_freezing():
    assert len(asked("task=line", "+task.cap=inf,-inf,nan,null").planned.points) == 4
    run = frozen_run("task=line", "+task.cap=[inf,nan]")
    assert repr(run.config().task.arguments["cap"]) == "[inf, nan]"
    assert read_results([run])[0].config["task"]["cap"] == ["inf", "nan"]


def test_an_option_and_its_keys_are_both_passed_in_either_order():
    both = ["task.args.model.width=4", "task.args.model=big", "task.args.model.head.p=0.10"]
    expected = ["--model.head.p=0.10", "--model.width=4", "--model=big"]
    assert sorted(words(*both)) == sorted(words(*both[::-1])) == expected
    assert words("task.args={model:{width:4}}", both[1]) == ["--model=big", "--model.width=4"]
    assert words(*both[:2], "task.args.model.width=8") == ["--model=big", "--model.width=8"]
    resumed = amended(plan(*SCRIPT, both[0]).config, both[1])
    assert script_command(resumed.task)[1:] == ["--model=big", "--model.width=4"]


@pytest.mark.parametrize(
    ("choice", "earlier", "later"),
    [
        (SCRIPT, "task.args.model.width=4", "task.args.model=null"),
        (SCRIPT, "task.args.model.width=4", "~task.args.model"),
        (SCRIPT, "task.args.model.width=4", "task.args.model=[a]"),
        (SCRIPT, "task.args.model.width=4", "task.args={model:big}"),
        (SCRIPT, "task.args.lr=1", "task.args={lr:2}"),
        (["task=line"], "+task.net.width=4", "+task.net=big"),
        (["schedule=piecewise"], "schedule.table.5=0.1", "schedule.table={0:0.2}"),
    ],
)
def test_an_override_that_would_wipe_an_earlier_one_is_refused(choice, earlier, later):
    assert f"{later}: would undo {earlier}" in problems(*choice, earlier, later)[0]


def test_each_point_has_its_number_and_folder_and_keeps_its_name():
    keys = ("task.args.out=${hydra:runtime.output_dir}/m", "task.args.tag=j${hydra:job.num}")
    first = asked(*SCRIPT, "task.args.lr=1,2", *keys).planned.points
    folder = Path("/out/x/runs/r")
    assert [command_to_run(point.config.task, folder)[2:] for point in first] == [
        ["--out=/out/x/runs/r/m", f"--tag=j{n}"] for n in (0, 1)
    ]
    longer = asked(*SCRIPT, "task.args.lr=0,1,2", *keys, "cluster.workers=2").planned.points
    assert [point.name for point in longer[1:]] == [point.name for point in first]
    assert plan(*first[1].provenance.overrides).config == first[1].config


def test_new_points_of_a_continued_sweep_get_numbers_of_their_own():
    keys = (*SCRIPT, "name=x", "task.args.n=${hydra:job.num}")
    dated = frozen_run(*keys, "task.args.lr=1,2").path.parents[1]
    dated.rename("outputs/x")
    longer = asked(*keys, "task.args.lr=0,2,1").planned.points
    assert [point.config.task.args["n"] for point in longer] == [2, 1, 0]


def test_the_other_values_of_hydra_are_right_or_refused():
    paths = "sweep.dir", "sweep.subdir", "job.id", "runtime.choices.task"
    task = plan(*SCRIPT, f"task.args.a=[{','.join(f'${{hydra:{x}}}' for x in paths)}]").config.task
    assert command_to_run(task, Path("/o/x/runs/r"))[2:] == ["/o/x", "r", "0", "script"]
    assert "seed=3" in words("seed=3", "task.args.a=${hydra:job.override_dirname}")[0]
    for path in ("job.chdir", "runtime", "no.such"):
        assert "has no value here" in problems(*SCRIPT, f"task.args.a=${{hydra:{path}}}")[0]
    assert "only task.args" in problems("task=line", "+task.out=${hydra:runtime.output_dir}")[0]


def test_a_script_is_given_its_own_folder():
    code = "open(args['out'] + '/seen', 'w').write(args['v'])"
    sweep = ("task.args.v=3.1,3.10", "task.args.out=${hydra:runtime.output_dir}")
    launcher("-m", *script(code, *sweep, "name=x"))
    assert {(run.path / "seen").read_text() for run in runs_of("x")} == {"3.1", "3.10"}
    assert {result.label for result in read_results(runs_of("x"))} == {
        "task.args.v=3.1",
        "task.args.v=3.10",
    }


def test_a_resume_reaches_through_interpolations_and_leaves_the_rest_frozen(monkeypatch):
    monkeypatch.setenv("PLACE", "here")
    first = plan(
        *("task=script", "task.command='echo ${train.steps}'", "task.args.n=${train.steps}"),
        *("task.args.twice=x${task.args.n}", "task.args.place=${oc.env:PLACE}"),
    )
    monkeypatch.setenv("PLACE", "there")
    stored, context = first.context.interpolations, PlanContext()
    longer = amended(first.config, "train.steps=900", interpolations=stored, context=context)
    assert script_command(longer.task) == ["echo", "900", "--n=900", "--twice=x900", "--place=here"]
    assert context.carried == {"task.command", "task.args.n", "task.args.twice"}
    assert context.interpolations == stored
    amended(first.config, "task.args.n=7", interpolations=stored, context=context)
    assert "task.args.n" not in context.interpolations

    mixed = plan(*SCRIPT, "task.args.a=${oc.env:PLACE}${train.steps}")
    monkeypatch.setenv("PLACE", "elsewhere")
    with pytest.raises(InputError, match=r"task\.args\.a=.*give its value"):
        amended(mixed.config, "train.steps=900", interpolations=mixed.context.interpolations)


def recipes():
    write("conf/experiment/a.yaml", 'hydra: {sweeper: {params: {seed: "1,2"}}}')
    write("conf/experiment/b.yaml", 'hydra: {sweeper: {params: {seed: "3,4,5", train.steps: 9}}}')
    write("conf/experiment/c.yaml", "seed: 7")


def test_recipes_each_run_their_own_sweep():
    recipes()
    found = [(x.config.seed, x.config.train.steps) for x in points("-m", "experiment=a,b,c")]
    assert found == [(1, 500), (2, 500), (3, 9), (4, 9), (5, 9), (7, 500)]
    assert [x.config.seed for x in points("-m", "experiment=a,b", "seed=8")] == [8, 8]
    with pytest.raises(InputError, match="declare different"):
        points("-m", "experiment=a,b", "search.trials=3")


def test_a_file_may_sweep_over_recipes_that_sweep():
    recipes()
    top = "hydra: {mode: MULTIRUN, sweeper: {params: {experiment: 'a,c', seed: '8,9'}}}"
    write("conf/top.yaml", f"defaults: [_self_, config]\n{top}")
    assert [point.config.seed for point in points("-cn", "top")] == [1, 2, 8, 9]


def test_a_search_goes_on_from_trials_that_were_recorded_as_numbers():
    space = pytest.importorskip("launcher.launch.study")
    sweep = read_sweep(composer(), ["task.args.lr=1e-3,1e-2", "task.args.x=interval(1e-3,1)"])
    recorded = {"task.args.lr": "0.001", "task.args.x": 0.5}
    assert space.chosen_lines(sweep, space.as_typed_choices(sweep, recorded)) == (
        "task.args.lr=1e-3",
        "task.args.x=0.5",
    )
