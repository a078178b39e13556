"""Random expressions, in and out of the class: ``from_sympy`` gives the right value or a refusal."""

import random

import pytest
import sympy
from sympy import Add, Float, Mul, Pow, Rational, exp

import symlmg as sl
from symlmg.fields.exact import rationalised

from ...helpers import seeds

SEEDS = seeds(6)
x, y, a = sympy.symbols("x y a", real=True)
w = sympy.Symbol("w", positive=True)
OUTSIDE = [sympy.sin, sympy.Abs, sympy.sqrt, sympy.log, sympy.tanh, sympy.sign, lambda e: 1 / e, lambda e: exp(e**3)]


class Maker:
    def __init__(self, seed, is_wide):
        self.rng, self.is_wide = random.Random(seed), is_wide

    def pick(self, *makers):
        return self.rng.choice(makers)()

    def join(self, operation, *parts):
        return operation(*parts, evaluate=self.rng.random() < 0.8)

    def constant(self):
        n = self.rng.randint
        return self.pick(
            lambda: sympy.Integer(n(-3, 3)),
            lambda: Rational(n(-9, 9), n(1, 7)),
            lambda: Float(n(-40, 40) / 8),
            lambda: Float(n(1, 99) / 10),
            lambda: self.rng.choice([a, w, a - w, 1 / w, abs(a), sympy.sqrt(w), sympy.pi, sympy.sqrt(2), exp(a)]),
        )

    def affine(self):
        return self.join(Add, self.join(Mul, self.constant(), self.rng.choice([x, y, x - y])), self.constant())

    def exponent(self):
        def square():
            return self.join(Mul, -abs(self.constant()), self.join(Pow, self.affine(), 2))

        return self.pick(
            square,
            self.affine,
            lambda: self.join(Add, square(), self.affine()),
            lambda: self.join(Add, square(), square()),
            lambda: sympy.expand(square()),
            lambda: -self.affine() * self.affine(),
        )

    def wider(self):
        """A wave or a switch, which may hold another."""
        first = self.pick(self.affine, self.affine, self.affine, self.wider)
        single = [sympy.sin, sympy.cos, sympy.erf, sympy.erfc, sympy.Heaviside, sympy.sign, sympy.Abs]
        return self.pick(
            lambda: self.rng.choice(single)(first),
            lambda: self.rng.choice(single)(first),
            lambda: self.rng.choice([sympy.Max, sympy.Min])(first, self.pick(self.affine, self.constant)),
            lambda: sympy.Piecewise((self.expression(0), first > 0), (self.expression(0), True)),
        )

    def expression(self, depth):
        if not depth and self.is_wide and self.rng.random() < 0.5:
            return self.wider()
        if not depth:
            return self.pick(self.constant, self.affine, lambda: self.join(exp, self.exponent()))

        def part():
            return self.expression(self.rng.randrange(depth))

        return self.pick(
            *[lambda: self.join(Add, part(), part()), lambda: self.join(Mul, part(), part())] * 3,
            lambda: self.join(Pow, part(), self.rng.choice([0, 1, 2, 3, 2.0, -1, Rational(1, 2)])),
            lambda: self.join(Pow, self.constant(), self.exponent()),
            lambda: self.rng.choice([sympy.sinh, sympy.cosh])(self.affine()),
            lambda: self.rng.choice([Float("1e-400"), 10**350, Float(1e-30), exp(-800)]) * part(),
            lambda: exp(self.rng.choice([-800.0, 900]) * (x - 1)) * part(),
            lambda: self.rng.choice(OUTSIDE)(part()),
            lambda: sympy.UnevaluatedExpr(part()),
        )


def sizes(expr):
    """The expression with nothing cancelling, which is what its rounding errors scale with."""
    if isinstance(expr, sympy.sin | sympy.cos | sympy.erf):
        return 1 + abs(expr.args[0])
    if expr.is_Add or expr.is_Mul:
        return expr.func(*map(sizes, expr.args))
    return sizes(expr.base) ** expr.exp if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0 else abs(expr)


def is_right(seed, is_wide):
    """None if the expression is refused or has no value that float64 can hold."""
    maker = Maker(seed, is_wide)
    values = {a: maker.rng.choice([-1.25, 0.375]), w: 0.625}
    point = {x: 1.0078125, y: -0.71875}
    at = {symbol: Rational(value) for symbol, value in (values | point).items()}
    try:
        expr = maker.expression(3)
        plain = rationalised(expr.replace(sympy.UnevaluatedExpr, lambda inner: inner))
        expected, scale = plain.xreplace(at).evalf(40), sizes(plain).xreplace(at).evalf(20)
    except (TypeError, ValueError, ZeroDivisionError, OverflowError, RecursionError):
        return None
    try:
        f = sl.GaussPoly.from_sympy(expr, [x, y])
        rounded = f.subs(values)(list(point.values()))
        exact = f.to_sympy([x, y], field="exact").xreplace(at).evalf(40)
    except sl.SymlmgError:
        return None
    if not (expected.is_real and scale.is_real and scale < 1e300):
        return None
    assert abs(exact - expected) <= 1e-11 * scale + 1e-100, expr
    assert abs(rounded - expected) <= 1e-10 * scale + 1e-100 + 1e-13 * (scale == 0), expr
    return True


@pytest.mark.parametrize("batch", SEEDS)
@pytest.mark.parametrize("is_wide", [False, True], ids=["Gaussians", "waves and switches"])
def test_right_or_refused(batch, is_wide):
    outcomes = [is_right(100 * is_wide + 25 * batch + i, is_wide) for i in range(25)]
    assert outcomes.count(True) >= 8
