"""Chances of spans, boxes and triangles against quadrature, in floats, in traces and to many digits."""

import itertools
import math

import mpmath
import numpy as np
import pytest
import sympy
from scipy import integrate, special

import symlmg as sl
from symlmg.algebra.chances.chance import chance
from symlmg.algebra.chances.formulas import Phi2, Phi3
from symlmg.algebra.chances.normal import Span
from symlmg.algebra.chances.truncated import clipped_moments, hinge_moments
from symlmg.fields import FLOAT, exact_field
from symlmg.fields.multiprecision import with_digits

INF = math.inf


def in_box(low, widths, cov, field=FLOAT):
    spans = [
        Span(field.array([a])) if w == INF else Span(field.array([a]), field.array([a]) + w, field.array([w]))
        for a, w in zip(low, widths)
    ]
    return chance(spans, field.array([cov]), field)[0]


def one_factor(low, widths, loads):
    """With ``x_i = load_i z + independent noise``, the chance is one integral of a product."""

    def given(z):
        value = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        for a, w, load in zip(low, widths, loads):
            a, w = (a - load * z) / math.sqrt(1 - load**2), w / math.sqrt(1 - load**2)
            a = a if w == INF or a + w / 2 > 0 else -a - w
            thin = w * math.exp(-((a + w / 2) ** 2) / 2) / math.sqrt(2 * math.pi) if w < 1e-6 else None
            value *= special.ndtr(-a) - special.ndtr(-a - w) if thin is None else thin
        return value

    return sum(integrate.quad(given, z, z + 1, epsabs=1e-200, epsrel=1e-11)[0] for z in range(-24, 24))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_boxes_keep_their_digits_when_far_or_thin(size):
    rng = np.random.default_rng(size)
    for _ in range(20):
        low, loads = rng.normal(size=size) * rng.choice([0, 1, 3], size), rng.uniform(-0.95, 0.95, size)
        widths = rng.choice([INF, INF, 2, 0.3, 1e-2, 1e-9], size)
        cov = np.outer(loads, loads) + np.diag(1 - loads**2)
        assert in_box(low, widths, cov) == pytest.approx(one_factor(low, widths, loads), rel=2e-8, abs=1e-150)


@pytest.mark.parametrize("field", [FLOAT, with_digits(20)])
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (1, -1, 1)])
def test_a_correlation_of_one_leaves_one_span(field, signs):
    for low in itertools.product([-0.5, 0.0, 6.0] if field is FLOAT else [-0.5], repeat=len(signs)):
        ends = np.sort([[sign * a, sign * (a + 1.25)] for sign, a in zip(signs, low)])
        expected = max(0, special.ndtr(-ends[:, 0].max()) - special.ndtr(-ends[:, 1].min()))
        found = in_box(low, [1.25] * len(signs), np.outer(signs, signs), field)
        assert float(found) == pytest.approx(expected, rel=1e-9, abs=1e-16 * (expected == 0))


def test_a_hard_edge_counts_half():
    cov = np.diag([0.0, 1.0, 1.0]) + 0.5 * np.array([[0, 0, 0], [0, 0, 1], [0, 1, 0]])
    found = [in_box([a, 0, 0], [INF] * 3, cov) for a in (-1e-300, 0, 1e-300)]
    assert found == pytest.approx([1 / 3, 1 / 6, 0], rel=1e-10, abs=0)


def test_the_distribution_functions_in_sympy():
    a, b, c, r = sympy.symbols("a b c r")
    half = sympy.Rational(1, 2)
    with mpmath.workdps(30):
        expected = mpmath.quad(
            lambda x: mpmath.npdf(x) * mpmath.ncdf((-2 - x / 2) / mpmath.sqrt(0.75)), [-20, -6, -3, 1]
        )
        assert abs(Phi2(1, -2, half).evalf(28) - expected) < 1e-27
    assert Phi3(0, 0, 0, half, half, half) == sympy.Rational(1, 4)
    formula, point = Phi3(a, b, c, r, half, -r), np.array([0.3, -0.2, 1.0, 0.25])
    value = sympy.lambdify([a, b, c, r], formula)
    for symbol, step in zip([a, b, c, r], 1e-4 * np.eye(4)):
        slope = formula.diff(symbol).subs(dict(zip([a, b, c, r], point)))
        assert float(slope) == pytest.approx((value(*point + step) - value(*point - step)) / 2e-4, abs=1e-8)


@pytest.mark.parametrize("field", [FLOAT, exact_field(), with_digits(20)])
def test_truncated_moments(field):
    mean, variance, low, high = map(field.element, (0.3, 0.49, -0.5, 1.0))

    def average(function):
        density = lambda y: function(y) * math.exp(-((y - 0.3) ** 2) / 0.98) / math.sqrt(0.98 * math.pi)  # noqa: E731
        return integrate.quad(density, -9, 9, points=[-0.5, 0, 1], epsabs=1e-13)[0]

    hinges, clipped = hinge_moments(mean, variance, 4, field), clipped_moments(mean, variance, (low, high), 4, field)
    for r in range(5):
        assert float(field.result(hinges[r])) == pytest.approx(average(lambda y, r=r: (y > 0) * y**r), rel=1e-10)
        assert float(field.result(clipped[r])) == pytest.approx(average(lambda y, r=r: np.clip(y, -0.5, 1) ** r))


def test_lambdify_takes_the_distribution_functions():
    a, r = sympy.symbols("a r")
    assert sl.lambdify([a, r], Phi2(a, -7, r))(1.0, -0.5) == pytest.approx(float(Phi2(1, -7, -0.5)), rel=1e-11, abs=0)
