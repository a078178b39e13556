"""A horizon that is a symbol, and the solvers that need a number."""

import numpy as np
import pytest
import sympy

import symlmg as sl

T = sympy.Symbol("T", integer=True, positive=True)
HORIZON = sl.FiniteHorizon(T)
PLANT = sl.LinearSystem(0.9, 1, noise=1, C=1, sensor_noise=1)
BOWL = sl.quadratic(1.0)


def test_subs_gives_a_plain_count():
    assert sl.FiniteHorizon(T + 1).subs({T: 4}).steps == 5
    assert HORIZON.subs({"T": 1e2}).steps == 100
    with pytest.raises(sl.InputError, match="cannot count steps"):
        sl.FiniteHorizon(sympy.Symbol("n", negative=True))
    with pytest.raises(sl.InputError, match="whole number"):
        sl.FiniteHorizon(sympy.Symbol("n")).subs({"n": 2.5})


@pytest.mark.parametrize(
    "call",
    [
        lambda: sl.ilqr(PLANT, BOWL, HORIZON, [1], R=1),
        lambda: sl.plan(PLANT, BOWL, HORIZON, [1], R=1),
        lambda: sl.cem(PLANT, BOWL, HORIZON, [1], R=1),
        lambda: sl.lqg(PLANT, 1, 1, HORIZON, cov=1),
        lambda: sl.smallest_gamma(PLANT, 1, 1, HORIZON, D=1),
        lambda: sl.lqr(PLANT, np.ones((3, 1, 1)), 1, HORIZON),
        lambda: sl.solve_mdp(sl.FiniteSystem(np.full((2, 2, 2), 0.5)), np.eye(2), HORIZON),
        lambda: sl.solve_lmdp(sl.FiniteSystem(np.full((2, 2), 0.5)), [0, 1], HORIZON),
    ],
)
def test_solvers_in_numbers_refuse_it(call):
    with pytest.raises(sl.InputError, match="needs a number of steps"):
        call()
