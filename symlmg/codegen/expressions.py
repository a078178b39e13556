"""Tracing SymPy expressions."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import sympy

from ..errors import InputError
from ..fields import Array
from ..fields.base import elementwise
from ..fields.trace import FUNCTIONS, call, equal, less, maximum, minimum, negate, where

_RULES: dict[str, Any] = {
    "Abs": lambda x: call("fabs", x),
    "ceiling": lambda x: call("ceil", x),
    "sign": lambda x: where(less(0, x), 1.0, where(less(x, 0), -1.0, x)),
    "Heaviside": lambda x, half=0.5: where(less(0, x), 1.0, where(less(x, 0), 0.0, half + x)),
    "Min": lambda *xs: reduce(lambda a, b: where(equal(b, b), minimum(a, b), b), xs),
    "Max": lambda *xs: reduce(lambda a, b: where(equal(b, b), maximum(a, b), b), xs),
    "Mod": lambda x, y: x - y * call("floor", x / y),
    "cot": lambda x: 1 / call("tan", x),
    "sec": lambda x: 1 / call("cos", x),
    "csc": lambda x: 1 / call("sin", x),
    "coth": lambda x: 1 / call("tanh", x),
    "sech": lambda x: 1 / call("cosh", x),
    "sinc": lambda x: where(equal(x, 0), 1.0, call("sin", x) / where(equal(x, 0), 1.0, x)),
    "re": lambda x: x,
    "im": lambda x: 0.0,
    "conjugate": lambda x: x,
    "StrictLessThan": less,
    "StrictGreaterThan": lambda a, b: less(b, a),
    "LessThan": lambda a, b: less(a, b) | equal(a, b),
    "GreaterThan": lambda a, b: less(b, a) | equal(a, b),
    "Equality": equal,
    "Unequality": lambda a, b: negate(equal(a, b)),
    "And": lambda *xs: reduce(lambda a, b: a & b, xs),
    "Or": lambda *xs: reduce(lambda a, b: a | b, xs),
    "Not": negate,
    "ITE": lambda c, a, b: (c & a) | (negate(c) & b),
}


class Tracer:
    """Turns expressions into traced numbers, given those of their symbols. Shared parts are traced once."""

    def __init__(self, symbols: Mapping[Any, Any], name: str = "expr") -> None:
        self.known, self.name = dict(symbols), name

    def array(self, expressions: Any) -> Array:
        return elementwise(self.number, np.asarray(expressions, dtype=object))

    def number(self, expr: Any) -> Any:
        expr = sympy.sympify(expr, strict=True)
        # A stack of our own, as a model composed with itself many times is deeper than Python's.
        pending = [expr]
        while pending:
            top = pending[-1]
            if top in self.known:
                pending.pop()
            elif missing := [part for part in self._parts(top) if part not in self.known]:
                pending += reversed(missing)
            else:
                self.known[top] = self._combine(pending.pop())
        result = self.known[expr]
        return result if isinstance(expr, sympy.Expr) else where(result, 1.0, 0.0)

    def _parts(self, expr: Any) -> Sequence[Any]:
        if expr.is_Piecewise:
            return [part for pair in expr.args for part in pair.args]
        if expr.is_Add or expr.is_Mul or expr.is_Pow:
            return () if expr.is_number else expr.args
        name = type(expr).__name__
        supported = str(type(expr).__module__).startswith("sympy.") and (name in FUNCTIONS or name in _RULES)
        if supported and not isinstance(expr, sympy.core.function.AppliedUndef):
            return () if expr.is_number else expr.args
        if expr.is_number or expr in (sympy.true, sympy.false):
            return ()
        if expr.is_Symbol:
            raise InputError(f"{self.name} contains the unknown symbol {expr}; list it, or give it a value with subs.")
        raise InputError(
            f"{self.name} contains {expr}, which cannot be turned into code. Rewrite it with arithmetic, Piecewise, "
            "Min, Max, Abs and these functions: "
            f"{', '.join(sorted(set(FUNCTIONS) - {'fabs', 'pow', 'ceil', 'decay'}))}."
        )

    def _combine(self, expr: Any) -> Any:
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr.is_number:
            return self._constant(expr)
        args = [self.known[part] for part in self._parts(expr)]
        if expr.is_Add:
            return sum(args)
        if expr.is_Mul:
            return math.prod(args)
        if expr.is_Pow:
            return _power(args[0], args[1])
        if expr.is_Piecewise:
            result = math.nan
            for value, condition in reversed(list(zip(args[::2], args[1::2]))):
                result = where(condition, value, result)
            return result
        name = type(expr).__name__
        return _RULES[name](*args) if name in _RULES else call(name, *args)

    def _constant(self, expr: Any) -> float:
        try:
            value = float(expr if expr.is_Number else expr.evalf(30))
        except (TypeError, OverflowError):
            value = math.nan
        if math.isnan(value) or (expr.is_finite and (math.isinf(value) or (value == 0 and expr.is_nonzero))):
            raise InputError(
                f"{self.name} contains the constant {sympy.N(expr, 6)}, which is not a real number that float64 can "
                "hold. Rescale it; if expand split an exponential, pass the expression unexpanded."
            )
        return value


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, float) or (2 * exponent) % 1 or abs(exponent) > 64:
        return call("pow", base, exponent)
    if exponent < 0:
        return 1 / _power(base, -exponent)
    if exponent % 1:
        return call("sqrt", base) * _power(base, exponent - 0.5)
    if exponent < 2:
        return base if exponent else 1.0
    half = _power(base, exponent // 2)
    return half * half * _power(base, exponent % 2)
