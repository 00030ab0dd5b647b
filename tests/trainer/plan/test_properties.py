"""What holds for every schedule, placement and infeed that the planner accepts."""

import itertools

from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from launcher.errors import InputError
from launcher.trainer.plan.schedules import Length
from tests.helpers import plan

quickly = settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def accepted(*overrides):
    try:
        return plan(*overrides)
    except InputError:
        reject()


@quickly
@given(
    st.sampled_from(["cosine", "constant", "exponential", "polynomial"]),
    st.integers(1, 300),
    st.integers(0, 300),
    st.floats(1e-6, 10),
)
def test_a_rate_rises_to_its_peak_and_never_again(kind, steps, warmup, peak):
    found = accepted(
        f"schedule={kind}",
        f"train.steps={steps}",
        f"schedule.warmup_steps={warmup % steps}",
        f"schedule.learning_rate={peak}",
    )
    curve = found.schedules(Length.for_data(found.config.train, 160, 16)).learning_rate
    rates, top = [curve(step) for step in range(steps)], warmup % steps
    assert rates[:top] == sorted(rates[:top]) and rates[top:] == sorted(rates[top:], reverse=True)
    assert min(rates) >= 0 and max(rates) == rates[top] and abs(rates[top] / peak - 1) < 1e-9


@quickly
@given(st.dictionaries(st.integers(1, 99), st.floats(0, 1), max_size=6), st.floats(0, 1))
def test_a_table_holds_each_value_until_the_next(table, first):
    table = {**table, 0: first}
    found = accepted("schedule=piecewise", f"schedule.table={table}".replace(" ", ""))
    curve = found.schedules(Length.for_data(found.config.train, 160, 16)).learning_rate
    assert [curve(n) for n in range(120)] == [
        table[max(k for k in table if k <= n)] for n in range(120)
    ]


@quickly
@given(
    st.sampled_from(["pipeline", "sharded"]),
    st.integers(1, 30),
    st.integers(1, 8),
    st.integers(1, 3),
)
def test_layers_are_placed_in_order_and_evenly(mode, layers, stages, replicas):
    found = accepted(
        f"execution_mode={mode}",
        f"task.model.num_layers={layers}",
        f"execution_mode.stages={stages}",
        f"batch.replicas={replicas}",
    ).to_json()
    devices = found["layer_devices"]
    counts = [devices.count(device) for device in range(stages)]
    assert devices == sorted(devices) and sum(counts) == layers and max(counts) - min(counts) <= 1
    cores = [tuple(core) for replica in found["assignment"] for core in replica]
    assert len(set(cores)) == len(cores) == found["devices_needed"] == stages * replicas


@quickly
@given(
    st.sampled_from(["per_host", "single_host", "per_core"]),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 5),
    st.randoms(),
)
def test_every_row_reaches_one_replica_in_any_assignment(kind, hosts, each, micro, random):
    cores = [[[host, n]] for host, n in itertools.product(range(hosts), range(each))]
    random.shuffle(cores)
    layout = accepted(
        f"infeed={kind}",
        f"hardware.hosts={hosts}",
        f"hardware.assignment={cores}".replace(" ", ""),
        f"batch.micro={micro}",
    ).layout
    for infeed in (layout.infeed, layout.evaluation_infeed):
        places = infeed.places_by_replica(layout.machine.assignment)
        assert sorted(places) == list(range(hosts * each * micro))
        assert sorted([[x.host, x.ordinal]] for x in infeed.enqueues) == sorted(cores)
