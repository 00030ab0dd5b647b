import pytest

from tests.helpers import plan, problems


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", (16, 1, 1)),
        ("batch.micro=4 batch.accumulation=3 batch.replicas=2", (4, 3, 2)),
        ("batch.micro=4 batch.replicas=2 batch.global_size=48", (4, 6, 2)),
        ("batch.global_size=8", (8, 1, 1)),
        ("batch.global_size=60 batch.replicas=2", (15, 2, 2)),
        ("batch.global_size=64 batch.accumulation=2", (32, 2, 1)),
        ("hardware=gpu hardware.devices_per_host=4", (16, 1, 4)),
        ("hardware=gpu hardware.devices_per_host=4 batch.micro=4 batch.global_size=24", (4, 2, 3)),
    ],
)
def test_the_open_factors_follow_from_the_given_ones(overrides, expected):
    batch = plan(*overrides.split(), "train.steps=1").layout.batch  # too short to get a layout
    assert (batch.micro, batch.accumulation, batch.replicas) == expected


def test_an_indivisible_global_batch_suggests_what_works():
    (problem,) = problems("batch.micro=4", "batch.replicas=2", "batch.global_size=30")
    assert problem.endswith("use batch.micro=3 or batch.global_size=32")


def test_accumulation_must_agree_with_the_global_size():
    (problem,) = problems(
        "batch.micro=4", "batch.replicas=1", "batch.accumulation=3", "batch.global_size=8"
    )
    assert "makes it 2" in problem
