"""The theorems on generated models, and the tools that check them."""

import dataclasses

import numpy as np
import pytest
import sympy
from hypothesis import given, settings, strategies as st
from sympy import E, exp, sqrt

import symlmg as sl
from symlmg import testing
from symlmg.testing import is_zero, same_function

x, y = sympy.symbols("x y")
a, s = sympy.symbols("a s", positive=True)
CRITERIA = [
    sl.FiniteHorizon(3, final=1, discount=0.9),
    sl.FirstExit([0], final=2),
    sl.Discounted(0.9),
    sl.AverageCost(),
]


@given(
    st.booleans().flatmap(lambda exact: testing.finite_games(connected=True, exact=exact, decades=1)),
    st.sampled_from(CRITERIA),
)
def test_finite_games(game, criterion):
    assert testing.verify_game(sl.solve_lmg(game.system, game.cost, criterion, passive=game.passive), states=2)


@settings(max_examples=settings().max_examples // 3)
@given(
    st.data(),
    testing.linear_systems(dim=1, stable=True),
    testing.gauss_polys(1),
    st.sampled_from([sl.FiniteHorizon(2), *CRITERIA[2:]]),
)
def test_linear_games(data, system, cost, criterion):
    passive = sl.GaussianPolicy(data.draw(testing.covariances(system.control_dim)) / 10)
    assert testing.verify_game(sl.solve_lmg(system, cost, criterion, passive=passive), states=2)


@given(testing.lq_problems(sensors=2, decades=2))
def test_lq_problems(problem):
    assert testing.verify_lq(problem.system, problem.Q, problem.R, steps=3)


@given(testing.lq_problems(stable=True, decades=4))
def test_dare_is_right_to_its_estimate(problem):
    given = problem.system.A, problem.system.B, problem.Q, problem.R
    try:
        precise = sl.dare(*given, N=problem.N, field=40).S.astype(float)
    except sl.IllPosedError:  # Rounding can make a semidefinite cost indefinite.
        return
    assert np.linalg.norm(sl.dare(*given, N=problem.N).S - precise) <= 1e-12 * np.linalg.norm(precise) + 1e-25


def test_a_wrong_solution_is_reported():
    solution = sl.solve_lmg(sl.FiniteSystem([[[1, 0]] * 2, [[0, 1]] * 2]), [0, 1], sl.Discounted(0.5))
    report = testing.verify_game(dataclasses.replace(solution, values=1.01 * solution.values))
    assert (
        not report
        and not report["theorem 1: brute-force min-max"].ok
        and report["lemma 1"].ok
        and "FAILS" in repr(report)
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (exp(-((x - 1) ** 2)), exp(-(x**2)) * exp(2 * x) / E),
        (exp(-((x + y) ** 2) - (x - y) ** 2), exp(-2 * x**2 - 2 * y**2)),
        ((x - a) ** 2 * exp(-(y**2)) + 2 * a * x * exp(-(y**2)), (x**2 + a**2) * exp(-(y**2))),
        (exp(-((sqrt(2) * x) ** 2) - (sqrt(3) * x + y) ** 2), exp(-5 * x**2 - 2 * sqrt(3) * x * y - y**2)),
        (x * sqrt(3 + 2 * sqrt(2)), x * (1 + sqrt(2))),
        (
            sl.gaussian([0, 0], cov=s).propagate(cov=[[a, 0], [0, 0]]),
            sqrt(s) / sqrt(s + a) * exp(-(x**2) / (2 * (s + a)) - y**2 / (2 * s)),
        ),
        (sl.gaussian([0, 0], cov=1).propagate(cov=3 * np.eye(2)) * 4, sl.gaussian([0, 0], cov=4)),
        (sl.gaussian([0.1, 0], cov=0.3), exp(-5 * ((x - sympy.Rational(1, 10)) ** 2 + y**2) / 3)),
    ],
)
def test_one_function_in_two_forms(first, second):
    assert same_function(first, second, [x, y])
    second = second if isinstance(second, sl.GaussPoly) else sl.GaussPoly.from_sympy(second, [x, y])
    for change in (
        sympy.Rational(1, 10**40) * sl.quadratic(np.eye(2, dtype=int)),
        (a - 1) * sl.gaussian([10**6, 0], cov=1),
    ):
        outcome = same_function(first, second + change, [x, y])
        assert not outcome
        assert abs(
            outcome.difference + change.subs(outcome.values or {})(list(map(sympy.sympify, outcome.point)))
        ) < 1e-12 * abs(outcome.difference)


@given(
    testing.gauss_polys(2, exact=True, terms=2, growth=True),
    testing.gauss_polys(2, exact=True, terms=1),
    testing.covariances(2, exact=True),
)
def test_equality_on_generated_functions(f, g, cov):
    assert same_function((f + g) * g, g**2 + g * f)
    assert same_function(f.propagate(cov=cov).propagate(cov=cov), f.propagate(cov=2 * cov))
    assert not same_function(f, f + g) or g.term_count == 0


def test_is_zero_proves_nothing_false():
    assert (
        not is_zero(sqrt(x**2) - x)
        and is_zero(sqrt(a**2) - a)
        and not is_zero(sympy.log(a + s) - sympy.log(a) - sympy.log(s))
    )
