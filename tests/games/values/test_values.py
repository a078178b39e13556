"""Finite-horizon values, one step at a time."""

from unittest import mock

import numpy as np
import pytest
import sympy

import symlmg as sl
from symlmg.games.values import horizon

from ...algebra.test_step import DRIFT, NOISE, POINT, A, B, dense_cost
from ...helpers import close, gauss_hermite


def test_finite_horizon_values():
    cost, final = dense_cost(), dense_cost() * sl.coordinates(2)[0]
    system, W = sl.LinearSystem(A, B, noise=NOISE, drift=DRIFT), NOISE + B @ B.T
    for steps, discount, costs in [
        (3, 0.8, cost),
        (3, 1, [cost, 2 * cost, -cost]),
        (2, 0.8, [cost, final]),
        (0, 1, cost),
        (1, 1, 0 * cost),
    ]:
        solution = sl.solve_lmg(system, costs, sl.FiniteHorizon(steps, final=final, discount=discount))
        each = [*(costs if isinstance(costs, list) else [costs] * steps), final]
        for t in reversed(range(steps + 1)):
            mean, cov, total = POINT, np.zeros((2, 2)), 0
            for delay, function in enumerate(each[t:]):
                total += discount**delay * gauss_hermite(function, mean, cov)
                mean, cov = A @ mean + DRIFT, A @ cov @ A.T + W
            close(solution.value[t](POINT), total)


def test_exact_values_asked_for_in_any_order():
    half = sympy.Rational(1, 2)
    cost = sl.gaussian(0, cov=1) + sl.coordinates(1)[0] ** 2
    solution = sl.solve_lmg(sl.LinearSystem(1, 1), cost, sl.FiniteHorizon(3, final=3 * cost, discount=half))
    for t in (3, 2, 0, 1):
        terms = [half**k * (1 / sympy.sqrt(1 + k) + k) for k in range(4 - t)]
        assert sympy.simplify(solution.value[t].expect(0, 0) - sum(terms) - 2 * terms[-1]) == 0


def test_equal_terms_of_values_merge():
    for field in ("float64", "exact"):
        still = sl.solve_lmg(sl.LinearSystem(1, 0), sl.gaussian(0, cov=1), sl.FiniteHorizon(5), field=field)
        assert still.value[0].term_count == 1


def test_values_past_the_limits_are_refused():
    mixed = sl.LinearSystem(0.9, 1, noise=sl.GaussianMixture([0.5, 0.5], [[-1], [1]], [[[1]], [[2]]]))
    with mock.patch.object(horizon, "MOST_MIXED_TERMS", 7), pytest.raises(sl.LimitError):
        sl.solve_lmg(mixed, 0, sl.FiniteHorizon(3, final=sl.gaussian(0, cov=1)))
    cost = sum(sl.gaussian(i, cov=1) for i in range(30))
    with mock.patch.object(horizon.Dynamics, "jumps", side_effect=AssertionError), pytest.raises(sl.LimitError):
        sl.solve_lmg(sl.LinearSystem(1, 1), cost, sl.FiniteHorizon(10_000_000))
