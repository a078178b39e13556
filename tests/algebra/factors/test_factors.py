"""Waves and growing exponents, against quadrature and against SymPy's own derivatives."""

import mpmath
import numpy as np
import pytest
import sympy
from sympy import Rational, cos, cosh, exp, sin, sinh, sqrt

import symlmg as sl
from symlmg.testing import same_function

x, y, m, a = sympy.symbols("x y m a")
s, theta = sympy.symbols("s theta", positive=True)
read = sl.GaussPoly.from_sympy

COSTS = [
    x**3 * y * sin(x - 2 * y + 1) * exp(-(x**2) / 2),
    sin(x) ** 3 * cos(y) ** 2 + cosh(x / 2) * sinh(y) * cos(x),
    (x + y**2) * exp((x - y - 1) ** 2 / 8 + y / 3) * cos(x + 1),
    x * exp(x * y / 4),
    exp(x**2 / 5 + x * y / 7 - y**2 + x),
    exp(x**2 / 4 + y**2 / 6 + (x + y - 1) ** 2 / 20),
]


def averaged(expr, mean, cov):
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)
    points = np.stack(np.meshgrid(nodes, nodes), axis=-1) @ np.linalg.cholesky(cov).T + mean
    return weights @ sympy.lambdify([x, y], expr)(*points.T) @ weights / (2 * np.pi)


@pytest.mark.parametrize("expr", COSTS, ids=str)
def test_expectations_and_derivatives_in_every_field(expr):
    f, mean, cov = read(expr, [x, y]), [0.3, -0.4], [[0.8, 0.3], [0.3, 0.5]]
    truth = averaged(expr, mean, cov)
    for field in ("float64", "exact", 30):
        assert float(f.expect(mean, cov, field=field)) == pytest.approx(truth, rel=1e-10)
    at = dict(zip((x, y), mean))
    hessian = np.array(sympy.hessian(expr, [x, y]).subs(at), float)
    assert f.hessian(mean) == pytest.approx(hessian, rel=1e-11)
    assert f.diff(x, y)(mean) == pytest.approx(hessian[0, 1], rel=1e-11)
    assert float(f.to_sympy([x, y]).subs(at)) == pytest.approx(float(expr.subs(at)))
    module = {}
    exec(f.lambdify().source, module)
    assert module["hessian"](np.array(mean)) == pytest.approx(hessian, rel=1e-11)


@pytest.mark.parametrize("weight", [1, 1.0])
def test_products_of_squares_that_grow_and_decay(weight):
    parts = [exp(x**2 / 2), exp(-((x - 1) ** 2) / 2), exp((x + 2) ** 2 / 8), exp(-((x - y) ** 2) - y**2), sin(x) + y]
    for first in parts:
        for second in parts:
            product = (weight * read(first, [x, y])) * read(second, [x, y])
            assert product([0.3, -0.7]) == pytest.approx(float((first * second).subs({x: 0.3, y: -0.7})), rel=1e-13)
    assert not any(block.grows for block in (1.0 * read(parts[2], [x, y]) * sl.gaussian([1, 0], cov=1)).blocks())


def test_formulas_read_like_the_textbook():
    assert read(sin(a * x), x).expect(m, s) == exp(-(a**2) * s / 2) * sin(a * m)
    assert read(sin(x) ** 2 + cos(x) ** 2, x).to_sympy() == 1
    assert read(cos(a * x) * exp(-(x**2) / 2), x).integrate() == sqrt(2 * sympy.pi) * exp(-(a**2) / 2)
    ((formula, condition),) = read(exp(theta * x**2 / 2), x).expect(m, s).args
    assert condition == (s * theta < 1) and not formula.has(sympy.I)
    truth = exp(theta * m**2 / (2 * (1 - s * theta))) / sqrt(1 - s * theta)
    assert sympy.N((formula - truth).subs({m: 2, s: 3, theta: Rational(1, 7)}), chop=True) == 0
    assert same_function(read(sin(a * x) * exp(a * x**2), x).diff(a), (sin(a * x) * exp(a * x**2)).diff(a), [x])


def test_a_weight_of_unknown_sign_may_take_either():
    smoothed = read(exp(a * x**2), x).propagate(cov=1)
    for value in (-3, 0, 0.25):
        assert smoothed.subs({a: value})(0.0) == pytest.approx((1 - 2 * value) ** -0.5)
    with pytest.raises(sl.InputError, match="condition"):
        smoothed.subs({a: 1})


@pytest.mark.parametrize("cov", [3, 3.0, mpmath.mpf(3), 4.0])
def test_an_infinite_expectation_is_refused(cov):
    with pytest.raises(sl.IllPosedError, match="infinite"):
        read(exp(x**2 / 6), x).expect(0, cov)
    with pytest.raises(sl.IllPosedError, match="infinite"):
        read(exp(x**2 / 6 + y**2 / 6), [x, y]).expect([0, 0], [[cov, 0], [0, cov]])


def test_integrals_need_a_net_decay():
    assert read(exp(theta * x**2) * exp(-(x**2)), x).integrate().subs(theta, Rational(1, 2)) == sqrt(2 * sympy.pi)
    for expr in (sin(x), exp(x**2), exp(x**2 - 2 * y**2)):
        with pytest.raises(sl.IllPosedError):
            read(expr, [x, y]).integrate()


def series(expr, start, discount, steps):
    """The terms of the value of x+ = 0.8 x + 0.1 + N(0, 0.25)."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(150)
    k = np.arange(steps)[:, None]
    points = 0.5 + 0.8**k * (start - 0.5) + np.sqrt(0.25 * (1 - 0.64**k) / 0.36) * nodes
    return discount ** k[:, 0] * (sympy.lambdify(x, expr)(points) @ weights) / np.sqrt(2 * np.pi)


@pytest.mark.parametrize("expr", [x * sin(2 * x), cosh(x), x**2 * exp(x**2 / 4) * cos(x)], ids=str)
def test_values_in_the_three_criteria(expr):
    system, cost = sl.LinearSystem(0.8, 0.5, drift=0.1), read(expr, x)
    value = sl.solve_lmg(system, cost, sl.FiniteHorizon(100)).value[0]
    assert value(1.5) == pytest.approx(series(expr, 1.5, 1, 100).sum(), rel=1e-10)
    assert value.term_count <= 200
    for criterion, discount in ((sl.Discounted(0.95), 0.95), (sl.AverageCost(), 1)):
        solution = sl.solve_lmg(system, cost, criterion, tolerance=1e-5)
        for start in (-3.0, 0.0, 4.0):
            terms = series(expr, start, discount, 800)
            truth = (terms - (terms[-1] if discount == 1 else 0)).sum()
            assert abs(solution.value(start) - truth) <= solution.error_bound(start) < 1e-3


def test_a_game_states_when_its_growing_cost_is_finite():
    system, cost = sl.LinearSystem(Rational(1, 2), 1), read(exp(theta * x**2 / 2), x)
    for criterion, edge in ((sl.FiniteHorizon(3), 0.8), (sl.Discounted(Rational(9, 10)), 0.75)):
        conditions = sl.solve_lmg(system, cost, criterion).conditions
        assert [all(c.subs(theta, edge + gap) for c in conditions) for gap in (-0.01, 0.01)] == [True, False]
        with pytest.raises(sl.IllPosedError, match="infinite"):
            sl.solve_lmg(system, cost.subs({theta: edge + 0.01}), criterion).value[0](0.0)
    g = sl.solve_lmg(system, cost + read(x * sin(theta * x), x), sl.FiniteHorizon(3)).value[0].lambdify([theta])
    module = {}
    exec(g.source, module)
    assert module["value"](np.array([0.7]), 0.3) == pytest.approx(g(0.7, 0.3))


def test_identities_between_waves():
    assert same_function(sin(x + a), sin(x) * cos(a) + cos(x) * sin(a), [x])
    assert same_function(2 * sin(x + 1) * cos(x + 2), sin(2 * x) * cos(3) + cos(2 * x) * sin(3) - sin(1), [x])
    assert same_function(read(exp(x * y), [x, y]) * read(exp(-x * y), [x, y]), 1, [x, y])
    assert not same_function(sin(x), cos(x), [x]) and not same_function(exp(x**2), exp(x**2 / 2), [x])
