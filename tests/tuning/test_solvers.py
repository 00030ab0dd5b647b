"""Every kernel solver against the NumPy reference, and that against SciPy."""

import numpy as np
import pytest
import scipy.signal

from launcher.errors import InputError
from launcher.tuning.catalog import LineReader
from launcher.tuning.environment import here
from launcher.tuning.measuring import convolutions, kernels
from launcher.tuning.solvers import SOLVERS, Space, climb
from launcher.tuning.spaces import space_of
from launcher.tuning.trials import Trial

SIZES = "-n 4 -c 4 -H 7 -W 6"


def read(command, flags):
    return LineReader(plan=None).read(f"MIOpenDriver {command} {SIZES} {flags}")


@pytest.mark.parametrize(
    ("command", "flags", "solvers"),
    [
        ("conv", "-k 6 -g 2 -p 1 -I NHWC", 6),
        ("conv", "-k 2 -y 2 -x 1 -u 2 -v 3 -l 2 -q 1", 4),
        ("conv", "-k 2 -_ 3 -! 3 -@ 2 -y 1 -x 1 -z same -F 4", 5),
        ("convbfp16", "-k 2 -m trans -y 2 -x 1 -u 2 -Y 1 -F 1", 4),
        ("convfp16", "-k 2 -F 2", 5),
        ("convint8", "-k 2 -y 1", 4),
        ("bnorm", "-m 1", 2),
        ("bnormfp16", "-m 1 -F 0 -b 1", 2),
        ("bnorm", "-F 2", 1),
    ],
)
def test_every_solver_agrees_with_the_reference(command, flags, solvers, monkeypatch):
    monkeypatch.setattr(kernels, "SECONDS", 0)
    measured = set()
    for problem in read(command, flags):
        for solver in SOLVERS.values():
            if space_of(problem, solver, here()):
                trial = Trial(
                    "cpu", problem, solver.name, {"images": 2} if solver.is_tunable else {}
                )
                assert kernels.measure_kernel(trial, problem).milliseconds > 0
                measured.add(solver.name)
    assert len(measured) == solvers


def test_the_reference_is_a_correlation_and_its_gradients_are_its_adjoints():
    problems = read("conv", "-k 2 -p 1 -u 2 -x 2")
    rng = np.random.default_rng(0)
    x, w, dy = tensors = [rng.normal(size=each) for each in convolutions.shapes(problems[0])]
    y, dx, dw = (convolutions.reference(problem, *tensors)[0] for problem in problems)
    padded = np.pad(x[3], [(0, 0), (1, 1), (0, 0)])
    np.testing.assert_allclose(y[3, 1], scipy.signal.correlate(padded, w[1], "valid")[0, ::2])
    assert [np.vdot(x, dx), np.vdot(w, dw)] == pytest.approx([np.vdot(y, dy)] * 2)


def test_a_wrong_answer_gets_no_time(monkeypatch):
    right = convolutions.METHODS["DirectNHWC"]
    monkeypatch.setitem(convolutions.METHODS, "Fft", lambda p, x, w: right(p, x, w[:, ::-1]))
    (problem,) = read("conv", "-k 2 -F 1")
    with pytest.raises(InputError, match="it is wrong"):
        kernels.measure_kernel(Trial("cpu", problem, "Fft", {}), problem)


@pytest.mark.parametrize("start", [1, 6, 16, 64])
def test_a_search_finds_the_valley_even_from_where_nothing_fits(start):
    times = {1: 9, 2: 7, 4: 5, 6: 4.5, 8: 4, 16: np.inf, 32: np.inf, 64: np.inf}
    space = Space(
        {"micro": start, "calls": 1}, {"micro": [1, 2, 4, 8, 16, 32, 64], "calls": [1, 4]}
    )
    found = climb(space, lambda params: times[params["micro"]] / params["calls"])
    assert found == {"micro": 8, "calls": 4}
