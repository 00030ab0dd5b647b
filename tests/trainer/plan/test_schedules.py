import optax
import pytest

from launcher.config.values import format_value
from launcher.trainer.plan.schedules import Length
from tests.helpers import column, lines, oracle, plan, problems, train

BERT_CASES = [
    "by_step",
    "by_epoch_no_zero_key",
    "lr_by_step_ls_by_epoch",
    "resume_by_step",
    "resume_by_epoch",
    "resume_before_first_key",
]


def rates(*overrides, steps_per_epoch=10):
    made = plan(*overrides)
    schedules = made.schedules(Length.of(made.config.train, steps_per_epoch))
    return [schedules.learning_rate(step) for step in range(schedules.length.steps)]


@pytest.mark.parametrize("name", BERT_CASES)
def test_logged_tables_equal_the_bert_oracle(name):
    reference = oracle("bert_synthetic_oracle.json")
    options = reference["defaults"]["values"] | reference["schedules"][name]["config"]
    expected = reference["schedules"][name]["schedule"]
    overrides = [
        "task=line",
        "batch.micro=8",
        f"task.size={8 * expected['steps_per_epoch'] + 3}",
        "schedule=piecewise",
        f"schedule.learning_rate={options['learning_rate']}",
        f"schedule.loss_scale.value={options['loss_scaling']}",
    ]
    for prefix, section in (("lr", "schedule"), ("ls", "schedule.loss_scale")):
        for unit in ("step", "epoch"):
            if table := options[f"{prefix}_schedule_by_{unit}"]:
                overrides += [f"{section}.table={format_value(table)}", f"{section}.unit={unit}"]

    start = expected["start_epoch"]
    folder = train(*overrides, f"train.epochs={start}") if start else None
    folder = train(*overrides, f"train.epochs={expected['epochs']}", folder=folder)

    keys = ("step", "epoch", "learning_rate", "loss_scale")
    logged = [[line[key] for key in keys] for line in lines(folder) if line["epoch"] >= start]
    assert logged == [row[:4] for row in expected["rows"]]


def fastspeech2_overrides(options):
    kind = options["lr_schedule"]
    return [
        f"schedule={kind}",
        "schedule.decay_from=start",
        f"schedule.learning_rate={options['base_learning_rate']}",
        f"schedule.decay_steps={options['decay_steps']}",
        f"schedule.warmup_fraction={options['warmup']}",
        f"train.epochs={options['epochs']}",
        *(["schedule.end_learning_rate=1e-6"] if kind == "polynomial" else []),
    ]


@pytest.mark.parametrize("name", ["polynomial", "cosine", "exponential", "no_warmup"])
def test_logged_decays_equal_the_fastspeech2_oracle(name):
    case = oracle("fastspeech2_oracle.json")["schedules"]["cases"][name]
    size = 8 * case["options"]["steps_per_epoch"]
    folder = train(
        "task=line", "batch.micro=8", f"task.size={size}", *fastspeech2_overrides(case["options"])
    )
    logged = column(folder, "learning_rate")
    for step, rate in case["rows"]:
        assert logged[step] == pytest.approx(rate, rel=1e-4, abs=1e-9)


def test_the_fastspeech2_preset_over_its_millions_of_steps():
    case = oracle("fastspeech2_oracle.json")["schedules"]["cases"]["preset"]
    made = plan(*fastspeech2_overrides(case["options"]))
    schedules = made.schedules(Length.of(made.config.train, case["options"]["steps_per_epoch"]))
    for step, rate in case["rows"]:
        assert schedules.learning_rate(step) == pytest.approx(rate, rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("warmup", ["warmup_steps=20", "warmup_epochs=2", "warmup_fraction=0.4"])
@pytest.mark.parametrize(
    ("overrides", "decay"),
    [
        ("schedule=cosine schedule.end_learning_rate=0.1", optax.cosine_decay_schedule(1, 30, 0.1)),
        ("schedule=polynomial schedule.power=2", optax.polynomial_schedule(1, 0, 2, 30)),
        ("schedule=exponential schedule.staircase=false", optax.exponential_decay(1, 100, 0.9)),
        ("schedule=constant", optax.constant_schedule(1)),
    ],
)
def test_decay_starts_after_warm_up_as_in_optax(overrides, decay, warmup):
    expected = optax.join_schedules([optax.linear_schedule(0, 1, 20), decay], [20])
    found = rates(
        *overrides.split(), f"schedule.{warmup}", "schedule.learning_rate=1", "train.steps=50"
    )
    assert found == pytest.approx([float(expected(step)) for step in range(50)], abs=1e-6)


def test_a_table_is_interpolated_on_request():
    table = ("schedule=piecewise", "schedule.table={2:0,1:1}", "schedule.unit=epoch")
    found = rates(
        *table,
        "schedule.learning_rate=0.5",
        "schedule.interpolate=true",
        "train.epochs=3",
        steps_per_epoch=2,
    )
    assert found == [0.5, 0.75, 1, 0.5, 0, 0]


def test_a_users_own_schedule():
    own = ("+schedule._target_=own_tasks.halving", "schedule.learning_rate=1", "train.steps=5")
    assert rates(*own, "+schedule.period=2") == [1, 1, 0.5, 0.5, 0.25]
    assert "did you mean schedule.period?" in problems(*own, "+schedule.perod=2")[0]
