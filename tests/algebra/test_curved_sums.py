"""Powers of curved sums and high derivatives keep their digits where their monomials cancel."""

import numpy as np
import pytest
import sympy
from sympy import Rational, exp

import symlmg as sl

u, v, a, b = sympy.symbols("u v a b")
U, V = sl.coordinates(2)
(X,) = sl.coordinates(1)
RADIUS = 6378137
BUMP = exp(-(u**2 + v**2) / 2)

CASES = {
    "ring": ((U**2 + V**2 - float(RADIUS) ** 2) ** 2, (u**2 + v**2 - RADIUS**2) ** 2, [RADIUS + 1.0, 3.0]),
    "cross": (3 * (U**2 - V**2) ** 2 + 1, 3 * (u**2 - v**2) ** 2 + 1, [1e7 + 1, 1e7]),
    "cubic": ((U**3 - 1e9) ** 2 * (V**2 - 2), (u**3 - 10**9) ** 2 * (v**2 - 2), [1000 + 2.0**-10, 1.0]),
    "valley": (100 * (V - U**2) ** 2 + (1 - U) ** 2, 100 * (v - u**2) ** 2 + (1 - u) ** 2, [1e5, 1e10 + 1]),
    "hole": ((1 - sl.gaussian([0, 0], cov=1)) ** 20, (1 - BUMP) ** 20, [0.25, 0.125]),
    "typed": (None, (u**2 + v**2 - RADIUS**2) ** 3 * u / 7 + v, [RADIUS + 1.0, 3.0]),
    "waves": (None, sympy.sin(u) ** 4 * sympy.sin(v) ** 2, [2.0**-20, 2.0**-10]),
}


def at(expr, point):
    return np.array(sympy.N(expr.subs(dict(zip((u, v), map(Rational, point)))), 50), float).squeeze()


@pytest.mark.parametrize("name", CASES)
def test_values_derivatives_and_exports(name):
    f, expr, point = CASES[name]
    f = f or sl.GaussPoly.from_sympy(expr, [u, v])
    slopes = sympy.Matrix([expr]).jacobian([u, v])
    truths = [at(part, point) for part in (expr, slopes, sympy.hessian(expr, [u, v]))]
    module, compiled = {}, f.lambdify()
    exec(compiled.source, module)
    for truth, found, exported in zip(truths, f.derivatives(point, 2), ("value", "gradient", "hessian")):
        np.testing.assert_allclose(found, truth, rtol=1e-8)
        np.testing.assert_allclose(module[exported](np.array(point)), truth, rtol=1e-8)
    np.testing.assert_allclose([compiled(point), f.partial(0)(point)], [truths[0], truths[1][0]], rtol=1e-8)
    np.testing.assert_allclose(f.affine(np.eye(2), point)([0.0, 0.0]), truths[0], rtol=1e-8)


@pytest.mark.parametrize("name", ["ring", "cross", "cubic", "valley", "hole", "typed"])
def test_expectations(name):
    f, expr, point = CASES[name]
    f = f or sl.GaussPoly.from_sympy(expr, [u, v])
    exact = sl.GaussPoly.from_sympy(expr, [u, v]).expect(list(map(Rational, point)), Rational(1, 1024))
    assert f.expect(point, 2.0**-10) == pytest.approx(float(sympy.N(exact, 30, maxn=300)), rel=1e-9, abs=0)


def test_a_solved_value():
    f, expr, point = CASES["ring"]
    value = sl.solve_lmg(sl.LinearSystem(np.eye(2), np.eye(2)), f, sl.FiniteHorizon(2)).value[0]
    laplacian = sum(expr.diff(w, 2) for w in (u, v))
    assert value(point) == pytest.approx(at(2 * expr + laplacian / 2 + 8, point), rel=1e-10)


def test_exact_formulas_take_far_floats():
    x = sympy.Symbol("x")
    value = sl.solve_lmg(sl.LinearSystem(b, 0), (X - a) ** 2, sl.FiniteHorizon(3)).value[0]
    for f, truth in [
        ((X**2 - a**2) ** 2, (2e9 + 1) ** 2),
        ((X - a) ** 2 + (X - 10**9) ** 2, 2),
        (((X - a) ** 2).affine(b) + (X - a) ** 2, 2),
        (value, 3),
    ]:
        assert sympy.lambdify([x, a, b], f.to_sympy())(1e9 + 1, 1e9, 1.0) == pytest.approx(truth, rel=1e-6)


@pytest.mark.parametrize("size", [1e6, 1e12, 1e15])
def test_a_thin_direction_of_a_huge_covariance(size):
    assert ((U - V) ** 2).expect([0, 0], [[size + 1, size], [size, size + 1]]) == pytest.approx(2, rel=1e-9)


def test_high_derivatives_of_a_gaussian():
    def truth(order, point, variance):
        scaled = point / sympy.sqrt(variance)
        return float(sympy.hermite_prob(order, scaled) * exp(-(scaled**2) / 2) / sympy.sqrt(variance) ** (order + 1))

    bump = sl.gaussian(0, cov=1.0)
    assert bump.diff("x", 80)(7.0) == pytest.approx(truth(80, 7, 1), rel=1e-10)
    assert bump.diff("x", 10).expect(3.0, 1e4) == pytest.approx(truth(10, 3, 10_001), rel=1e-10, abs=0)
    assert sl.GaussPoly.from_sympy(sympy.sinh(u), u)(1e-12) == pytest.approx(1e-12, rel=1e-12, abs=0)


def test_source_checks_its_conditions():
    module = {}
    exec(sl.gaussian(0, cov=a).lambdify([a]).source, module)
    assert np.isnan(module["value"](np.array([1.0]), -1.0)) and module["value"](np.array([0.0]), 2.0) == 1
