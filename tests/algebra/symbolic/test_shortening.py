"""Signs from inequalities, and short equal forms."""

import itertools
import random

import pytest
import sympy
from sympy import Abs, Max, Piecewise, Rational, sqrt

import symlmg as sl
from symlmg.algebra.symbolic.facts import Facts

a, b, c = sympy.symbols("a b c", real=True)
beta, r, q = sympy.symbols("beta r q", positive=True)
x = sympy.Symbol("x")


@pytest.mark.parametrize(
    ("expr", "assume", "short"),
    [
        (Abs(1 - beta), beta < 1, 1 - beta),
        (Abs(1 - beta * a**2), [beta < 1, Abs(a) < 1], 1 - beta * a**2),
        (Abs(1 - beta * a), [beta < 1, a**2 <= 1], 1 - beta * a),
        (Abs(a - c), [a < b, b < c], c - a),
        (sqrt(x**2), x < 0, -x),
        (sympy.Sum(Abs(a) * x, (x, 0, c)), a > 0, sympy.Sum(a * x, (x, 0, c))),
        (sympy.Sum(Abs(a), (a, -1, c)), a > 0, sympy.Sum(Abs(a), (a, -1, c))),
        (sqrt(a**2), None, Abs(a)),
        (Max(a, b) + Piecewise((1, a > b), (2, True)), a > b + 1, a + 1),
        (Abs(sqrt(q**2 + 4 * q * r) - q), None, sqrt(q) * sqrt(q + 4 * r) - q),
        (sympy.expand(beta * (1 + r) ** 3 - q), None, beta * (1 + r) ** 3 - q),
        (1 / (sqrt(5) + 2), None, sqrt(5) - 2),
    ],
)
def test_short_forms(expr, assume, short):
    assert sl.shorten(expr, assume=assume) == short


def test_no_hole_is_made():
    """Its conjugate form is shorter, but is 0 / 0 at a = 0."""
    assert sl.shorten((a + a**3) / (sqrt(1 + a + a**3) + 1) / (1 + a**2)).subs(a, 0) == 0


def test_huge_formulas_come_back():
    huge = (a + b + c + r + 1) ** 400 + Abs(beta - 1)
    assert sl.shorten(huge, assume=beta > 1) == (a + b + c + r + 1) ** 400 + beta - 1


@pytest.mark.parametrize("assume", ["a > 0", sympy.Eq(a, 1), beta < 0, [a > 1, a < 0], sympy.Symbol("a") > 0, a])
def test_bad_assumptions_are_refused(assume):
    with pytest.raises(sl.InputError, match="assume"):
        sl.shorten(Abs(a), assume=assume)


def test_random_signs_and_values_hold_on_a_grid(rounds=15, seed=0):
    rng = random.Random(seed)
    grid = [
        dict(zip((a, b, r), p))
        for p in itertools.product(*[[-2, -1, 0, Rational(1, 2), 1, 3]] * 2, [Rational(1, 2), 1, 2])
    ]
    grid = [{symbol: sympy.S(value) for symbol, value in point.items()} for point in grid]

    def polynomial(terms):
        return sum(
            rng.choice([-2, -1, 1, 1]) * rng.choice([1, a, b, r]) * rng.choice([1, 1, a, b, r]) for _ in range(terms)
        )

    for _ in range(rounds):
        stated = [rng.choice([sympy.Gt, sympy.Ge, sympy.Le])(polynomial(2), 0) for _ in range(3)]
        stated = [inequality for inequality in stated if inequality.free_symbols]
        if not (inside := [point for point in grid if all(given.xreplace(point) for given in stated)]):
            continue
        expr = polynomial(2) + polynomial(1) * rng.choice([1, sqrt(r + a**2), Abs(polynomial(2))])
        signs, whole = Facts(stated).signs(expr), sqrt(expr**2) / (sqrt(r + b**2) + 1) + Abs(polynomial(2))
        short = sl.shorten(whole, assume=stated)
        for point in rng.sample(inside, min(len(inside), 12)):
            assert sympy.sign(expr.xreplace(point)) in signs, (stated, expr, point)
            assert float(short.xreplace(point)) == pytest.approx(float(whole.xreplace(point))), (stated, whole, point)
