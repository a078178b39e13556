"""Waves, soft gates and hard edges in the costs of iLQR, against a search over all controls."""

import numpy as np
import pytest
import sympy

import symlmg as sl

x = sympy.Symbol("x", real=True)
COSTS = {
    "wave": lambda: sl.GaussPoly.from_sympy(sympy.cos(2 * x) / 4, [x]),
    "soft wall": lambda: 2 * sl.box([0.6], [1.6], softness=0.2),
    "hard wall": lambda: 2 * sl.box([0.6], [1.6]),
    "hard wall among bumps": lambda: 2 * sl.box([0.6], [1.6]) + sum(sl.gaussian(-c, cov=1) for c in range(5, 210)),
    "kink": lambda: sl.GaussPoly.from_sympy(2 * abs(x - 0.7), [x]),
}


@pytest.mark.parametrize("name", COSTS)
def test_the_middle_of_two_steps_is_the_best_one(name):
    cost, middles = COSTS[name](), np.linspace(-1, 3, 400_001)
    horizon = sl.FiniteHorizon(2, final=sl.quadratic(100, center=2))
    result = sl.ilqr(sl.LinearSystem(1, 1), cost, horizon, 0, R=1)
    totals = cost(0) + cost(middles) + middles**2 / 2 + (2 - middles) ** 2 * 50 / 101
    assert result.cost == pytest.approx(totals.min(), abs=2e-5)
    assert result.states[1, 0] == pytest.approx(middles[totals.argmin()], abs=1e-4)


def test_a_controller_comes_to_rest_at_a_hard_wall():
    line, cost = sl.LinearSystem(1, 0.1), sl.quadratic(1, center=3) + 50 * sl.box([1], [1.5])
    controller = sl.mpc(line, cost, sl.FiniteHorizon(8), R=0.1, limits=(-1, 1))
    assert 0.997 < sl.simulate(line, controller, 0, 20).states.max() < 1 and controller.status == 0
