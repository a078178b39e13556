"""``cem`` where independent samples cannot settle, against the Riccati recursion."""

import numpy as np
import pytest

import symlmg as sl


@pytest.mark.parametrize(("pole", "steps", "limits"), [(1.3, 60, None), (1.3, 60, (-2, 2)), (1.0, 70, None)])
def test_cem_finds_the_optimum_on_unstable_and_long_problems(pole, steps, limits):
    def cost(x, u):
        return (x**2 + u**2) / 2

    found = sl.cem(lambda x, u: pole * x + u, cost, sl.FiniteHorizon(steps), 1, limits=limits, rng=0)
    value = 0.0
    for _ in range(steps):
        value = 1 + pole**2 * value / (1 + value)
    assert found.cost == pytest.approx(value / 2, rel=1e-3)
    assert found.states[1:] == pytest.approx(pole * found.states[:-1] + found.controls)
    assert found.cost == pytest.approx(np.sum(cost(found.states[:-1], found.controls)))
