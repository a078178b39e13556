"""Random SymPy expressions over all that the tracer accepts, and their values by mpmath in the complex plane."""

import math
import operator
import random

import mpmath
import sympy

x, y = sympy.symbols("x y")
ELEMENTARY = ["exp", "log", "sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh", "coth", "sech", "sinc"]
ELEMENTARY += ["asin", "acos", "atan", "asinh", "acosh", "atanh", "erf", "erfc", "re", "im", "sign", "floor"]
UNARY = [*ELEMENTARY, "Abs", "ceiling", "conjugate", "Heaviside", "sqrt", "cbrt"]
BINARY = ["Add", "Mul"] * 4 + ["Pow", "Mod", "atan2", "Min", "Max", "log"]
RELATIONS = {
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "Equality": operator.eq,
    "Unequality": operator.ne,
}
CONSTANTS = [0, 1, -1, 2, -3, 49, 0.5, -2.25, 1e-3, sympy.Rational(1, 3), sympy.Rational(-7, 5), sympy.pi, sympy.E]
EXPONENTS = [-1, -1, -2, 2, 3, 7, 0, 70, 0.5, -1.5, sympy.Rational(3, 2), sympy.Rational(-1, 3), sympy.pi]


def _condition(rng, depth):
    if depth < 1 or rng.random() < 0.6:
        return getattr(sympy, rng.choice(list(RELATIONS)))(_number(rng, depth), _number(rng, depth - 1))
    kind, count = rng.choice([(sympy.And, 2), (sympy.Or, 2), (sympy.Not, 1), (sympy.ITE, 3)])
    return kind(*(_condition(rng, depth - 1) for _ in range(count)))


def _number(rng, depth):
    draw, evaluate = rng.random(), rng.random() < 0.4
    if depth < 1 or draw < 0.1:
        return rng.choice([x, y]) if rng.random() < 0.75 else sympy.sympify(rng.choice(CONSTANTS))
    first = _number(rng, depth - 1)
    if draw < 0.45:
        return getattr(sympy, rng.choice(UNARY))(first, evaluate=evaluate)
    if draw < 0.55:
        return sympy.Pow(first, rng.choice(EXPONENTS), evaluate=evaluate)
    second = _number(rng, depth - 1)
    if draw < 0.9:
        name = rng.choice(BINARY)
        return getattr(sympy, name)(first, second, evaluate=evaluate and name not in ("Mod", "Min", "Max"))
    last = _condition(rng, depth - 2) if rng.random() < 0.3 else True
    return sympy.Piecewise((first, _condition(rng, depth - 1)), (second, last), evaluate=False)


def formulas(seed, count):
    rng, found = random.Random(seed), []
    while len(found) < count:
        try:
            found.append(_number(rng, rng.choice([1, 2, 3, 3])))
        except (TypeError, ValueError, ZeroDivisionError, RecursionError, NotImplementedError, AttributeError):
            continue  # SymPy itself refuses it.
    return found


class UnjudgedError(Exception):
    """The value passes through a pole or leaves the range of floats."""


def _heaviside(value, half):
    return half if value == 0 else mpmath.mpf(value > 0)


_ANYWHERE = {
    **{name: getattr(mpmath, name) for name in ELEMENTARY},
    "Add": lambda *terms: mpmath.fsum(terms),
    "Mul": lambda *factors: mpmath.fprod(factors),
    "Pow": mpmath.power,
    "Abs": abs,
    "ceiling": mpmath.ceil,
    "conjugate": mpmath.conj,
}
_REAL_ONLY = {
    **RELATIONS,
    "Mod": lambda a, b: a - b * mpmath.floor(a / b),
    "atan2": lambda a, b: mpmath.atan2(a, b) if a or b else 1 / b,
    "Min": min,
    "Max": max,
    "Heaviside": _heaviside,
}


class Reference:
    """Evaluates with each step off by up to ``jitter``. None stands for a value or a condition that is undefined."""

    def __init__(self, point, jitter, rng, largest):
        self.point, self.jitter, self.rng, self.largest = dict(zip((x, y), point)), jitter, rng, largest
        self.left_the_reals = False

    def value(self, expr):
        if expr.is_Symbol:
            return mpmath.mpf(self.point[expr])
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr.is_Piecewise:
            for branch, condition in expr.args:
                if (holds := self.value(condition)) is not False:
                    return self.value(branch) if holds else None
            return None
        try:
            result = self._apply(expr)
        except (ZeroDivisionError, ValueError, OverflowError):
            raise UnjudgedError from None
        if result is None or isinstance(result, bool):
            return result
        if not mpmath.isfinite(result) or abs(result) > self.largest or 0 < abs(result) < 1 / self.largest:
            raise UnjudgedError
        self.left_the_reals |= result.imag != 0
        result = result if result.imag else result.real
        is_exact = expr.is_Integer or type(expr).__name__ in ("floor", "ceiling", "sign")
        return result if is_exact else result * (1 + mpmath.mpf(self.jitter) * self.rng.uniform(-1, 1))

    def _apply(self, expr):
        if not expr.args:
            return None if expr is sympy.nan else expr._to_mpmath(200, allow_ints=False)
        name, args = type(expr).__name__, [self.value(arg) for arg in expr.args]
        if name in ("And", "Or"):
            settles = name == "Or"
            return settles if settles in args else None if None in args else not settles
        if name == "ITE":
            self.left_the_reals |= None in args
            return args[1] if args[0] else args[2] if args[0] is False or args[1] == args[2] else None
        if name == "Pow" and None in args and (args[0] == 1 or args[1] == 0):
            raise UnjudgedError
        if None in args or (name in _REAL_ONLY and any(isinstance(arg, mpmath.mpc) for arg in args)):
            self.left_the_reals = True
            return None
        self.left_the_reals |= name == "log" and any(arg.real < 0 for arg in args)
        return {**_ANYWHERE, **_REAL_ONLY, "Not": operator.not_}[name](*args)


def verdict(expr, point, epsilon=2.0**-52, largest=1e100):
    """``(value, tolerance, NaN allowed)``, with NaN for a value that is not real; None if rounding could decide it."""
    rng, values, detours = random.Random(0), [], []
    with mpmath.workdps(60):
        for jitter in (0, *[16 * epsilon] * 7):
            reference = Reference(point, jitter, rng, largest)
            try:
                value = reference.value(expr)
            except UnjudgedError:
                return None
            values.append(float(value) if isinstance(value, mpmath.mpf) else math.nan)
            detours.append(reference.left_the_reals)
    if all(map(math.isnan, values)) and len(set(detours)) == 1:
        return math.nan, 0, True
    spread = max(values) - min(values)
    if any(map(math.isnan, values)) or len(set(detours)) > 1 or spread > epsilon**0.5 * abs(values[0]):
        return None
    return values[0], 10 * spread + 8 * epsilon * abs(values[0]), detours[0]
