"""Laws of the algebra, on generated functions with waves, gates and growing exponents."""

import pickle
from fractions import Fraction

import numpy as np
import sympy
from hypothesis import given, settings, strategies as st

import symlmg as sl
from symlmg.testing import covariances, gauss_polys, matrices, regions, same_function

from ..helpers import close

POINTS = np.random.default_rng(0).uniform(-1.5, 1.5, (5, 2))
X = sympy.symbols("x y")
FEW = settings(max_examples=settings().max_examples // 3)


def wider(exact):
    return gauss_polys(2, exact=exact, terms=2, growth=True, waves=True, gates=True, rising=True)


functions = st.booleans().flatmap(wider)


@FEW
@given(functions, functions)
def test_sums_and_products_act_pointwise(f, g):
    close((1 - f - g)(POINTS), 1 - f(POINTS) - g(POINTS))
    close(sympy.lambdify(X, (f * g).to_sympy(X), "scipy")(*POINTS.T) + np.zeros(5), f(POINTS) * g(POINTS))


@FEW
@given(wider(True), covariances(2, exact=True), covariances(2, exact=True), matrices(2, 2, exact=True))
def test_averages_compose_and_commute_with_slopes(f, first, second, A):
    once = f.propagate(A, cov=first + A @ second @ A.T)
    close(f.propagate(A, cov=first).propagate(cov=second)(POINTS), once(POINTS), 1e-8)
    assert same_function(f.propagate(cov=first).propagate(cov=second), f.propagate(cov=first + second))
    close(
        f.partial(0).propagate(cov=first + np.eye(2))(POINTS), f.propagate(cov=first + np.eye(2)).gradient(POINTS)[:, 0]
    )


@FEW
@given(wider(True), covariances(2, exact=True))
def test_all_fields_agree(f, cov):
    mean = [Fraction(1, 7), Fraction(-3, 11)]
    exact = f.expect(mean, cov).evalf(20)
    assert abs(f.expect(mean, cov, field=20) - exact) <= 1e-16 * (1 + abs(exact))
    assert abs(f.expect(mean, cov, field="float64") - exact) <= 1e-10 * (1 + abs(exact))


@FEW
@given(wider(True), covariances(2, exact=True))
def test_round_trips(f, cov):
    smooth = f.propagate(cov=cov)
    assert same_function(smooth, smooth.to_sympy(X), X)
    close(pickle.loads(pickle.dumps(smooth))(POINTS), smooth(POINTS), 0)


@FEW
@given(regions(2), covariances(2))
def test_a_region_and_its_outside_share_the_chance(region, cov):
    inside, outside = region.expect(POINTS, cov), (1 - region).expect(POINTS, cov)
    assert (inside >= 0).all() and (outside >= 0).all()
    close(inside + outside, np.ones(5))


@FEW
@given(wider(False))
def test_an_integral_against_a_density_is_an_expectation(f):
    cov = np.array([[2, 0.5], [0.5, 1]])
    close((f * sl.gaussian([1, 0], cov=cov)).integrate() / (2 * np.pi * np.sqrt(1.75)), f.expect([1, 0], cov))
