"""What people type, and what they read back."""

from fractions import Fraction

import mpmath
import numpy as np
import pytest
import sympy
from sympy import Rational, exp, pi, sqrt

import symlmg as sl

from ...helpers import close, report

x, y, mu, s, a = sympy.symbols("x y mu s a")
read = sl.GaussPoly.from_sympy


@pytest.mark.parametrize(
    "expr",
    [
        exp(-(x**2)) ** 3 * exp(2 * x * y - 2 * y**2),
        exp(x**2) * exp(-2 * x**2),
        sqrt(exp(-(x**2))) / exp(y),
        2 ** (-(x**2)) * sympy.cosh(y),
        (1 - exp(-((x - 0.1) ** 2) / 0.3)) ** 3,
        (x + y) ** 2.0 * sqrt(2) + pi,
        exp(-(x - 1) * (x - 2)) * (x * y + 1) ** 2,
        exp(-(x**2) / 10**12 + x),
        exp(-(x**2) / 2 + y),
        sympy.Poly(x**2 + y, x, y).as_expr(),
        sympy.Integer(0),
    ],
    ids=str,
)
def test_from_sympy_reads(expr):
    close(read(expr, [x, y])([0.3, -0.7]), expr.subs({x: 0.3, y: -0.7}), 1e-13)


@pytest.mark.parametrize(
    "part",
    [sympy.cos(x**2), sympy.tan(x), 1 / x, sqrt(x), exp(-(x**4)), abs(x**2 - 1), sympy.erf(x**2)],
    ids=str,
)
def test_other_expressions_are_refused_by_name(part):
    with pytest.raises(sl.InputError) as error:
        read(1 + y * part, [x, y])
    assert str(part) in str(error.value)


def test_text_is_never_evaluated():
    for call in (lambda: read("x", [x]), lambda: read(x, ["x"]), lambda: (a * sl.quadratic(1)).subs({a: "1+1"})):
        with pytest.raises(sl.InputError):
            call()


def test_namesakes_are_refused_as_variables_and_accepted_as_keys():
    with pytest.raises(sl.InputError, match="both named x"):
        read(sympy.Symbol("x", real=True) ** 2, [x])
    f = sympy.Symbol("a", positive=True) * sl.quadratic(2)
    assert f.subs({a: 3})(2.0) == f.subs({"a": 3})(2.0) == 12


def test_formulas_are_factored_centred_and_exact():
    found = read(exp(-((x - 0.1) ** 2) / 2), x).expect([mu], s**2)
    assert str(found) == "sqrt(1/(s**2 + 1))*exp(-(mu - 1/10)**2/(2*(s**2 + 1)))"
    width = sympy.Symbol("w", real=True)
    assert not sl.gaussian(0, cov=width**2).expect([mu], 1).has(sympy.Abs, sympy.Float)
    assert (a * sl.gaussian(0, cov=0.3)).to_sympy(x) == a * exp(-5 * x**2 / 3)


def test_the_field_follows_the_input():
    f = read(exp(-(x**2) / 2), x)
    assert f.expect(0, 1) == sqrt(2) / 2 == sl.gaussian(0, cov=Fraction(1)).expect(0, 1)
    assert isinstance(f.expect(0.0, 1), float) and isinstance(sl.gaussian(0, cov=1).expect(0, 1), float)
    assert isinstance(f.expect(mpmath.mpf(0), 1), mpmath.mpf)
    assert f(Rational(1)) == exp(-Rational(1, 2))
    with mpmath.workdps(100):
        assert abs(f.expect(0, 1, field=100) ** 2 - 0.5) < 1e-95


def test_products_do_not_grow_without_need():
    bumps = sum(sl.gaussian([0.3 * i, 0.1 * i * i], cov=[[1 + i / 3, 0.1], [0.1, 0.7]]) for i in range(3))
    product = bumps
    for _ in range(7):
        product = product * bumps
    assert product.term_count == 45 and max(block.rank for block in product.blocks()) == 2
    (u,) = sl.coordinates(1)
    (block,) = np.prod([u - i for i in range(12)]).__add__(u**3).blocks()
    assert len(block.basis) <= 13


def test_far_and_narrow_features_keep_their_digits():
    (u,) = sl.coordinates(1)
    close(sl.gaussian(5e6, cov=0.01)(5000000.1), 0.6065306619721362, 1e-12)
    bump = sl.gaussian(1e6, cov=1e-6) * (1 + ((u - 1e6) / 1e-3) ** 2)
    moved = bump.propagate(0.999, 0, 1e-6)
    point = 1e6 / 0.999 + 1e-3
    close(moved(point), bump.expect(mpmath.mpf(0.999) * point, 1e-6, field=60), 1e-6)
    close((sl.quadratic(2, center=5e6) + sl.quadratic(2, center=5e6 + 1))(5e6 + 0.5), 0.5, 1e-12)


def test_rank_one_noise_far_wider_than_the_bump():
    f = sl.gaussian([0, 0], cov=1)
    close(f.expect([1, -1], 1e16 * np.ones((2, 2))) * np.sqrt(1 + 2e16), np.exp(-1), 1e-12)


def test_parameter_derivatives():
    expr = sqrt(a) * (x - a) ** 2 * exp(-((a * x - 1) ** 2) / (1 + a**2) + a * y) + a**3 * y
    values = {x: 0.3, y: 0.4, a: 1.2}
    close(read(expr, [x, y]).diff(a).subs({a: 1.2})([0.3, 0.4]), expr.diff(a).subs(values))
    smoothed = read(expr, [x, y]).propagate(cov=[[a, 0], [0, 1]])
    close(smoothed.diff(a).to_sympy([x, y]).subs(values), smoothed.to_sympy([x, y]).diff(a).subs(values))


def test_conditions_are_stated_and_enforced():
    f = read(exp(-a * x**2), x)
    assert f.conditions == (2 * a >= 0,)
    assert f.subs({a: 0})(3.0) == 1
    with pytest.raises(sl.InputError, match="condition"):
        f.subs({a: -1})


def test_long_results_print_short():
    f = sum(sl.gaussian([i, 0], cov=1) for i in range(500))
    assert len(repr(f)) < 400 and "496 more terms" in repr(f) and "496 more terms" in f._repr_latex_()


def test_long_chains_of_operations():
    f = sl.gaussian(0, cov=1.0)
    for _ in range(1200):
        f = f.propagate(cov=0.01)
    close(f(0.0), 13**-0.5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sl.gaussian([0, 0], cov=[[1, 2], [2, 1]]), "cov is not a covariance"),
        (lambda: sl.gaussian([0, 0], cov=[[1, 1], [1, 1]]), "cov is singular"),
        (lambda: sl.gaussian([0, np.nan], cov=1), "center holds nan"),
        (lambda: sl.gaussian([0, 0], cov=np.eye(3)), "cov has shape"),
        (lambda: sl.gaussian([0], cov=1, on=[3], dim=2), "on is"),
        (lambda: sl.gaussian([0], cov=1, dim=2), "on="),
        (lambda: sl.quadratic([[1, 1], [0, 1]]), "Q is not symmetric"),
        (lambda: sl.quadratic([[1, 1], [1]]), "rectangular"),
        (lambda: sl.quadratic(1) + sl.quadratic(np.eye(2)), "same dimension"),
        (lambda: sl.quadratic(np.eye(2))(np.zeros((2, 5))), "Transpose"),
        (lambda: (a * sl.quadratic(1))(1.0), "symbols are free: a"),
        (lambda: sl.quadratic(1).integrate(), "infinite"),
        (lambda: sl.quadratic(1) ** 0.5, "whole number"),
        (lambda: sl.quadratic(1) ** 500, "limit"),
        (lambda: sl.quadratic(np.ones((60, 60)) + np.eye(60)) ** 5, "limit"),
        (lambda: sl.coordinates(10**6), "limit"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(sl.SymlmgError, match=words):
        call()


NAMES = {name: sympy.Symbol(name) for name in ("x", "x0", "x1", "mu", "sigma")} | {
    "a": sympy.Symbol("a", negative=True)
}


@pytest.mark.parametrize(
    "name",
    ["negative-coefficient", "shifted", "lognormal", "piecewise", "singular-covariance", "core-2d", "far-narrow"],
)
def test_reported_expectations(name):
    given, expected = report(f"expect-{name}")
    variables = [NAMES["x0"], NAMES["x1"]] if "x0" in given["f"] else [x]
    f = read(sympy.parse_expr(given["f"], NAMES), variables)
    if given["mean"] is None:
        found = f.integrate()
    else:
        found = f.expect(*(np.array(sympy.sympify(given[key], NAMES, rational=True)) for key in ("mean", "cov")))
    close(
        sympy.sympify(found).subs({NAMES[key]: value for key, value in given.get("at", {}).items()}),
        expected["value"],
        1e-14,
    )
    assert not sympy.sympify(found).has(sympy.Piecewise, sympy.Abs)
