"""The tracer gives the right value, NaN where the value is not real, or a refusal: in every stage and target."""

import math
from functools import cache

import numpy as np
import pytest
import sympy
from sympy import Max, Min, Piecewise, Rational, exp, floor, log, sqrt

import symlmg as sl

from ..exporting.targets import TARGETS, build
from ..helpers import seeds
from .formulas import formulas, verdict, x, y

SEEDS = seeds(1)
POINTS = [(0.375, 0.75), (-0.625, 1.5), (2.25, -3.5), (-1.75, -0.125), (0, 2), (1, 1), (-1, 0), (49, 7), (-300, 2**-12)]


@cache
def accepted(seed):
    kept = []
    for expr in formulas(seed, 80):
        try:
            sl.lambdify([x, y], expr)
        except sl.SymlmgError:
            continue
        kept.append(expr)
    assert len(kept) > 60
    return kept


@cache
def verdicts(seed, single):
    precision = (2.0**-23, 1e12) if single else ()
    return [[verdict(expr, point, *precision) for expr in accepted(seed)] for point in POINTS]


def assert_right(seed, rows, single=False):
    wrong, judged = [], 0
    for point, row, judgements in zip(POINTS, rows, verdicts(seed, single), strict=True):
        for expr, found, judgement in zip(accepted(seed), row, judgements, strict=True):
            if judgement:
                expected, tolerance, may_be_nan = judgement
                judged += 1
                if not (abs(found - expected) <= tolerance or (may_be_nan and math.isnan(found))):
                    wrong.append((sympy.srepr(expr), point, found, expected))
    assert not wrong and judged > 300


@pytest.mark.parametrize("seed", SEEDS)
def test_random_formulas_in_each_stage(seed, stage):
    assert_right(seed, sl.lambdify([[x, y]], accepted(seed))(POINTS))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("target", TARGETS)
def test_random_formulas_in_each_target(seed, target, tmp_path):
    call = build(sl.lambdify([x, y], accepted(seed)), tmp_path, target)
    assert_right(seed, [call("value", *point) for point in POINTS], single=target == "c32")


NAN, INF = math.nan, math.inf
#: An expression, a point and its exact value, which rounding in another order would change.
DECISIONS = [
    (sqrt(x**2 - y**2), (0.1, 0.1), 0),
    (sqrt(x**2 - y**2), (0.7, 0.7), 0),
    (sympy.sign(x * y - x**2), (0.3, 0.3), 0),
    (floor(x / y), (49, 49), 1),
    (floor(x / 49), (49, 0), 1),
    (sympy.Mod(x, y), (2.0**70, 3), 1),
    (sympy.Mod(x, y), (7, -3), -2),
    (sympy.sign(x - y + Rational(1, 10**20)), (1, 1), 1),
    (x + sqrt(10**40 + 1) - 10**20, (3, 0), 3),
    (sympy.sign(sympy.atan2(-x, y)), (0, -1), 1),
    (x ** (10**17 + 1), (-1, 0), -1),
    (sympy.Mul(0, 1 / x, evaluate=False), (0, 0), NAN),
    (sympy.Add(x, -x, evaluate=False), (INF, 0), NAN),
    (sympy.im(sympy.asin(x)), (2, 0), NAN),
    (floor(log(x, 2, evaluate=False)), (9, 0), 3),
    (Max(x, y), (NAN, 1), NAN),
    (Max(x, y), (1, NAN), NAN),
    (Min(0, y), (1, NAN), NAN),
    (Piecewise((1, x > 0), (2, True)), (NAN, 0), NAN),
    (Piecewise((1, sqrt(x) > 1), (2, True)), (-4, 0), NAN),
    (Piecewise((1, (y > 0) & (sqrt(x) > 1)), (2, True)), (-4, 0), 2),
    (Piecewise((1, (y < 1) | (sqrt(x) > 1)), (2, True)), (-4, 0), 1),
    (Piecewise((1, x), (2, True)), (0, 0), 2),
    (Piecewise((1, x > 0), (sympy.nan, True)), (-1, 0), NAN),
    (x <= y, (1, 1), 1),
    (sympy.Heaviside(x) + sympy.sign(y), (0, 0), 0.5),
    (sympy.Heaviside(x, y), (0, 0.25), 0.25),
    (exp(x), (-INF, 0), 0),
    (exp(x), (INF, 0), INF),
    (exp(x), (NAN, 0), NAN),
    (sympy.sin(x), (INF, 0), NAN),
    (sympy.cos(x), (NAN, 0), NAN),
]
DECIDER = sl.lambdify([x, y], [expr for expr, _, _ in DECISIONS])


def assert_decisions(call):
    found = [call(*point)[i] for i, (_, point, _) in enumerate(DECISIONS)]
    np.testing.assert_array_equal(found, [expected for *_, expected in DECISIONS])


def test_decisions_in_each_stage(stage):
    assert_decisions(DECIDER)


@pytest.mark.parametrize("target", TARGETS)
def test_decisions_in_each_target(target, tmp_path):
    call = build(DECIDER, tmp_path, target)
    assert_decisions(lambda *point: call("value", *point))


def test_inline_functions_over_the_whole_range(stage):
    sizes = np.concatenate([[0, 5e-324, INF, NAN], np.logspace(-300, 308, 3000), np.linspace(690, 750, 3001)])
    sizes = np.concatenate([sizes, np.pi / 2 * np.arange(1, 250_000, 97)])
    points = np.concatenate([sizes, -sizes])
    found = sl.lambdify(x, [exp(x), sympy.sin(x), sympy.cos(x), -x])(points).T
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found[:3], [np.exp(points), np.sin(points), np.cos(points)], rtol=1e-15, atol=1e-323)
    assert np.signbit(found[3, 0])


def test_lists_of_rows_and_empty_batches(stage):
    f, rows = sl.lambdify([[x, y]], x - y), np.array([[1.0, 5], [30, 20]])
    for given in (rows, rows.tolist(), list(rows), tuple(rows), [rows[0], [30, 20]]):
        assert f(given).tolist() == [-4, 10]
    assert f([np.array([1, 2, 3]), 1]).tolist() == [0, 1, 2]
    assert f(np.zeros((0, 2))).shape == f([]).shape == (0,)
    assert sl.lambdify(x, [x, 1])(np.zeros((3, 0))).shape == (3, 0, 2)
    with pytest.raises(sl.InputError, match="Transpose"):
        f([np.ones(3), np.ones(3)])
    matrix = sympy.MatrixSymbol("M", 2, 2)
    with pytest.raises(sl.InputError, match=r"last axes must be \(2, 2\)"):
        sl.lambdify(matrix, matrix[0, 1])([1, 2, 3, 4])
