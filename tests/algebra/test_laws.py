"""Laws of the algebra, on generated functions."""

import pickle

import numpy as np
import sympy
from hypothesis import given, strategies as st

import symlmg as sl
from symlmg.testing import covariances, gauss_polys, matrices

from ..helpers import close, gauss_hermite

POINTS = np.random.default_rng(0).uniform(-1.5, 1.5, (5, 2))
X = sympy.symbols("x y")
functions = st.booleans().flatmap(lambda exact: gauss_polys(2, exact=exact, growth=True))


def in_own_field(f):
    """Values at POINTS of the terms as the function's own field derives them."""
    return sympy.lambdify(X, f.to_sympy(X))(*POINTS.T) + np.zeros(len(POINTS))


@given(functions, functions)
def test_sums_and_products_act_pointwise(f, g):
    close(in_own_field(f + g), f(POINTS) + g(POINTS))
    close(in_own_field(f * g), f(POINTS) * g(POINTS))
    close(in_own_field(3 - f**2 / 2), 3 - f(POINTS) ** 2 / 2)


@given(gauss_polys(2, exact=True), gauss_polys(2, exact=True))
def test_like_terms_cancel(f, g):
    assert (f + g - g - f).term_count == 0 or not in_own_field(f + g - g - f).round(12).any()
    assert (f - f).term_count == 0


@given(functions, matrices(2, 3), matrices(2))
def test_affine_substitution(f, A, b):
    points = np.random.default_rng(1).uniform(-1, 1, (4, 3))
    close(f.affine(A, b)(points), f(points @ A.T + b))


@given(functions)
def test_derivatives_match_sympy(f):
    expr, point = f.to_sympy(X), dict(zip(X, POINTS[0]))
    close(f.gradient(POINTS[0]), [expr.diff(v).subs(point) for v in X])
    close(f.hessian(POINTS[0]), sympy.hessian(expr, X).subs(point))
    close(in_own_field(f.partial(1)), f.gradient(POINTS)[:, 1])


@given(functions, matrices(2, 2, exact=True), matrices(2, exact=True), covariances(2, exact=True))
def test_the_step_matches_quadrature(f, A, b, cov):
    cov = cov / 200
    expected = [gauss_hermite(f, A @ point + b, cov, 60) for point in POINTS]
    close(in_own_field(f.propagate(A, b, cov)), expected, 1e-8)


@given(gauss_polys(2, exact=True, degree=3, growth=True), covariances(2, exact=True), covariances(2, exact=True))
def test_smoothing_twice_adds_the_covariances(f, first, second):
    once = f.expect([1, 0], first + second, field=60)
    assert abs(f.propagate(cov=first).expect([1, 0], second, field=60) - once) <= 1e-45 * (1 + abs(once))


@given(gauss_polys(2, exact=True, decades=4), covariances(2, exact=True, decades=4))
def test_all_fields_agree(f, cov):
    exact = f.expect([1, -1], cov).evalf(45)
    size = sum(abs(part.evalf()) for part in sympy.Add.make_args(f.expect([1, -1], cov))) + 1e-4
    assert abs(f.expect([1, -1], cov, field="multiprecision") - exact) <= 1e-35 * size
    assert abs(f.expect([1, -1], cov, field="float64") - exact) <= 1e-6 * size


@given(functions)
def test_round_trips(f):
    expr = f.to_sympy(X)
    close(sl.GaussPoly.from_sympy(expr, X)(POINTS), f(POINTS))
    close(pickle.loads(pickle.dumps(f))(POINTS), f(POINTS), 0)
    assert not expr.has(sympy.Piecewise, sympy.Abs)


@given(gauss_polys(2, exact=True, terms=2, growth=True))
def test_expanded_input_is_the_same_function(f):
    close(sl.GaussPoly.from_sympy(sympy.expand(f.to_sympy(X)), X)(POINTS), f(POINTS), 1e-9)


@given(gauss_polys(2, growth=True))
def test_an_integral_against_a_density_is_an_expectation(f):
    cov = np.array([[2, 0.5], [0.5, 1]])
    weighted = (f * sl.gaussian([1, 0], cov=cov)).integrate()
    close(weighted / (2 * np.pi * np.sqrt(1.75)), f.expect([1, 0], cov))
