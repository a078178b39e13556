"""Machine code for a whole solver does what the same function does in Python."""

import copy

import numpy as np
import pytest

from symlmg.fields import FLOAT
from symlmg.fields.tracing.signatures import flattened

from . import solvers


def both(kernel, *arguments, **constants):
    """Check that the two stages leave the same arguments and results, and return the result."""
    eager = copy.deepcopy(arguments)
    with np.errstate(all="ignore"):
        expected = kernel.function(FLOAT, *eager, **constants)
    found = kernel(FLOAT, *arguments, **constants)
    for one, other in zip(flattened((found, arguments)), flattened((expected, eager)), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-12)
    return found


@pytest.mark.parametrize(
    ("steps", "iterations", "start", "status"),
    [(20, 200, 0.5, "CONVERGED"), (7, 1, 0.5, "EXHAUSTED"), (0, 5, 0.5, "STALLED"), (3, 5, np.nan, "STALLED")],
)
def test_a_descent_takes_the_same_decisions(steps, iterations, start, status):
    assert both(solvers.DESCEND, *solvers.descent_arguments(steps, iterations, start))[0] == getattr(solvers, status)


@pytest.mark.parametrize(("n", "m"), [(2, 1), (6, 3), (13, 4), (40, 11)])
def test_one_riccati_step_serves_every_size(n, m):
    assert both(solvers.SWEEP, *solvers.sweep_arguments(n, m, 5)) == -1
    F, H, gains, values = solvers.sweep_arguments(n, m, 5)
    assert both(solvers.SWEEP, F, np.concatenate([H, H, -99 * H, H]), gains, values) == 2


@pytest.mark.parametrize("samples", [0, 3, 21])
def test_lanes_take_any_count(samples):
    controls = np.random.default_rng(0).normal(size=(6, 21))
    both(solvers.SCORE, np.array([0.3, -0.2]), controls, np.zeros(samples))


@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_integers_conditions_and_jumps(dtype):
    for seed in range(24):
        both(solvers.TALLY, *solvers.tally_arguments(seed, dtype))
