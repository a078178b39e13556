"""Tracing SymPy expressions.

Arithmetic is real and is rounded as it is written, in every stage and target. A value that is not real is NaN, and so
is all that depends on it, through a condition too.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.base import elementwise
from symlmg.fields.trace import (
    FUNCTIONS,
    Node,
    call,
    equal,
    is_nan,
    keep_unfused,
    less,
    maximum,
    minimum,
    negate,
    where,
)

from .from_matrices import determinant, reads_computed, traced_matrix
from .rewriting import rewritten


class _Truth(NamedTuple):
    """A condition. One that hangs on NaN is not ``decided``, and then ``holds`` means nothing."""

    holds: Any
    decided: Any = True

    def __invert__(self) -> "_Truth":
        return _Truth(negate(self.holds), self.decided)

    def __and__(self, other: "_Truth") -> "_Truth":
        holds = self.holds & other.holds
        if self.decided is other.decided:
            return _Truth(holds, self.decided)
        one_fails = self.decided & negate(self.holds) | other.decided & negate(other.holds)
        return _Truth(holds, self.decided & other.decided | one_fails)

    def __or__(self, other: "_Truth") -> "_Truth":
        return _Truth(self.holds | other.holds, (~self & ~other).decided)


def _compared(test: Callable[[Any, Any], Any]) -> Callable[[Any, Any], _Truth]:
    return lambda a, b: _Truth(test(a, b), negate(is_nan(a)) & negate(is_nan(b)))


def _as_number(value: Any) -> Any:
    return where(value.decided, where(value.holds, 1.0, 0.0), math.nan) if isinstance(value, _Truth) else value


def _as_truth(value: Any) -> _Truth:
    return value if isinstance(value, _Truth) else ~_compared(equal)(value, 0.0)


def _piecewise(values: Sequence[Any], conditions: Sequence[_Truth]) -> Any:
    first_tested = {condition.decided: i for i, condition in reversed(list(enumerate(conditions)))}
    result = math.nan
    for i, (value, condition) in reversed(list(enumerate(zip(values, conditions)))):
        result = where(condition.holds, value, result)
        if first_tested[condition.decided] == i:
            result = where(condition.decided, result, math.nan)
    return result


def _times(a: Any, b: Any) -> Any:
    """Zero times NaN or infinity stays NaN."""
    if Node in (type(a), type(b)) and 0 in (a, b):
        node = a if type(a) is Node else b
        return node.graph.node("mul", 0.0, node)
    return a * b


def _over(a: Any, b: Any) -> Any:
    if type(b) is Node:
        return b.graph.node("div", a if type(a) is Node else float(a), b)
    with np.errstate(all="ignore"):
        return a / b if type(a) is Node else float(np.divide(a, b))


def _product(factors: Sequence[Any], divisor: float) -> Any:
    """With one true division, as 49 * (1 / 49) is less than one."""
    above, below = 1.0, divisor
    for factor in factors:
        if type(factor) is Node and factor.op == "div" and factor.args[0] == 1:
            below = _times(below, factor.args[1])
        else:
            above = _times(above, factor)
    return _over(above, below)


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, float) or (2 * exponent) % 1 or abs(exponent) > 64:
        return call("pow", base, exponent)
    if exponent < 0:
        return _over(1.0, _power(base, -exponent))
    if exponent % 1:
        return call("sqrt", base) * _power(base, exponent - 0.5)
    if exponent < 2:
        return base if exponent else 1.0
    half = _power(base, exponent // 2)
    return half * half * _power(base, exponent % 2)


def _stepped(x: Any, below: Any, at_zero: Any) -> Any:
    return where(less(0, x), 1.0, where(less(x, 0), below, where(is_nan(x), math.nan, at_zero)))


def _modulo(x: Any, y: Any) -> Any:
    """Exact, with the sign of ``y``."""
    rest = call("fmod", x, y)
    return where(less(rest, 0) & less(0, y) | less(0, rest) & less(y, 0), rest + y, rest)


def _angle(y: Any, x: Any) -> Any:
    """On the negative axis the angle is pi, whichever sign the zero has."""
    angle = call("atan2", y, x)
    return where(equal(y, 0) & less(angle, -3), angle + 2 * math.pi, angle)


def _sinc(x: Any) -> Any:
    """A series near zero, where the derivatives of ``sin(x) / x`` lose their digits."""
    square, series = x * x, 0.0
    for k in reversed(range(6)):
        series = series * square + (-1) ** k / math.factorial(2 * k + 1)
    near = less(square, 0.01)
    return where(near, series, _over(call("sin", x), where(near, 1.0, x)))


#: For each of SymPy's classes whose arguments are numbers, how it is traced.
_RULES: dict[str, Any] = {
    "Abs": lambda x: call("fabs", x),
    "ceiling": lambda x: call("ceil", x),
    "log": lambda x, base=None: call("log", x) if base is None else _over(call("log", x), call("log", base)),
    "sign": lambda x: _stepped(x, -1.0, 0.0),
    "Heaviside": lambda x, half=0.5: _stepped(x, 0.0, half),
    "Min": lambda *xs: reduce(lambda a, b: where(equal(b, b), minimum(a, b), b), xs),
    "Max": lambda *xs: reduce(lambda a, b: where(equal(b, b), maximum(a, b), b), xs),
    "Mod": _modulo,
    "atan2": _angle,
    "cot": lambda x: _over(1.0, call("tan", x)),
    "sec": lambda x: _over(1.0, call("cos", x)),
    "csc": lambda x: _over(1.0, call("sin", x)),
    "coth": lambda x: _over(1.0, call("tanh", x)),
    "sech": lambda x: _over(1.0, call("cosh", x)),
    "sinc": _sinc,
    "re": lambda x: x,
    "im": lambda x: where(is_nan(x), math.nan, 0.0),
    "conjugate": lambda x: x,
    "UnevaluatedExpr": lambda x: x,
    "StrictLessThan": _compared(less),
    "StrictGreaterThan": _compared(lambda a, b: less(b, a)),
    "LessThan": _compared(lambda a, b: less(a, b) | equal(a, b)),
    "GreaterThan": _compared(lambda a, b: less(b, a) | equal(a, b)),
    "Equality": _compared(equal),
    "Unequality": _compared(lambda a, b: negate(equal(a, b))),
}
#: The same for those whose arguments are conditions.
_LOGIC: dict[str, Callable[..., _Truth]] = {
    "And": lambda *xs: reduce(operator.and_, xs),
    "Or": lambda *xs: reduce(operator.or_, xs),
    "Not": operator.invert,
    "ITE": lambda c, a, b: c & a | ~c & b,
}
_OWN_FUNCTIONS = ("fabs", "fmod", "pow", "ceil", "decay")


class TraceableFunction(sympy.Function):
    """A function of the library's own, which says how it is traced."""

    def traced(self, *numbers: Any) -> Any:
        raise NotImplementedError


class Tracer:
    """Turns expressions into traced numbers, given those of their symbols. Shared parts are traced once."""

    def __init__(self, symbols: Mapping[Any, Any], name: str = "expr") -> None:
        self.known, self.name = dict(symbols), name
        self._matrices: dict[Any, Array] = {}
        self._rewritten: dict[Any, Any] = {}

    def array(self, expressions: Any) -> Array:
        return elementwise(self.number, np.asarray(expressions, dtype=object))

    def matrix(self, expr: Any) -> Array:
        if expr not in self._matrices:
            self._matrices[expr] = traced_matrix(self, expr)
        return self._matrices[expr]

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
        result = _as_number(self.known[expr])
        keep_unfused([result])
        return result

    def holds(self, condition: Any) -> Any:
        """A traced truth, which is false where the condition hangs on NaN."""
        self.number(condition)
        truth = _as_truth(self.known[condition])
        return truth.holds & truth.decided

    def _parts(self, expr: Any) -> Sequence[Any]:
        """What must be traced first. Constants are worked out together, so that they lose no digits to each other."""
        if expr.is_Piecewise:
            return [part for pair in expr.args for part in pair.args if part is not sympy.nan]
        if expr in (sympy.true, sympy.false) or expr.is_number:
            return ()
        if reads_computed(expr) or isinstance(expr, sympy.Trace | sympy.Determinant):
            return ()
        name, is_sympys = type(expr).__name__, str(type(expr).__module__).startswith("sympy.")
        is_sympys &= not isinstance(expr, sympy.core.function.AppliedUndef)
        if is_sympys and expr not in self._rewritten:
            self._rewritten[expr] = rewritten(expr)
        if self._rewritten.get(expr, expr) != expr:
            return [self._rewritten[expr]]
        if expr.is_Add or expr.is_Mul:
            return [part for part in expr.args if not part.is_number]
        listed = name in _RULES or name in _LOGIC or (name in FUNCTIONS and name not in _OWN_FUNCTIONS)
        if expr.is_Pow or (listed and is_sympys) or isinstance(expr, TraceableFunction):
            return expr.args
        if expr.is_symbol:
            raise InputError(f"{self.name} contains the unknown symbol {expr}; list it, or give it a value with subs.")
        raise InputError(
            f"{self.name} contains {described(expr)}, which cannot be turned into code. Rewrite it with arithmetic, "
            f"Piecewise, Min, Max, Abs and these functions: {', '.join(sorted(set(FUNCTIONS) - set(_OWN_FUNCTIONS)))}."
        )

    def _combine(self, expr: Any) -> Any:
        if expr in (sympy.true, sympy.false):
            return _Truth(bool(expr))
        if expr.is_Piecewise:
            values = [math.nan if pair.expr is sympy.nan else _as_number(self.known[pair.expr]) for pair in expr.args]
            return _piecewise(values, [_as_truth(self.known[pair.cond]) for pair in expr.args])
        if expr.is_number:
            return self._constant(expr)
        if reads_computed(expr):
            return self.matrix(expr.parent)[expr.i, expr.j]
        if isinstance(expr, sympy.Trace):
            return self.matrix(expr.arg).trace()
        if isinstance(expr, sympy.Determinant):
            return determinant(self.matrix(expr.arg))
        name, parts = type(expr).__name__, [self.known[part] for part in self._parts(expr)]
        if self._rewritten.get(expr, expr) != expr:
            return parts[0]
        if name in _LOGIC:
            return _LOGIC[name](*map(_as_truth, parts))
        args = list(map(_as_number, parts))
        if expr.is_Add or expr.is_Mul:
            constants = [part for part in expr.args if part.is_number]
            return self._sum(args, constants) if expr.is_Add else self._scaled_product(args, constants)
        if isinstance(expr, TraceableFunction):
            return expr.traced(*args)
        if not expr.is_Pow:
            return _RULES[name](*args) if name in _RULES else call(name, *args)
        if expr.exp.is_Integer and expr.exp.is_odd and abs(expr.exp) > 2**24:
            size = _power(call("fabs", args[0]), args[1])  # Rounding may make the exponent even.
            return where(less(args[0], 0), -size, size)
        return call("exp", args[1]) if expr.base is sympy.E else _power(*args)

    def _sum(self, terms: list[Any], constants: list[Any]) -> Any:
        """A large constant is likely an offset, which cancels first; a small one a guard, which must not be lost."""
        constant = self._constant(sympy.Add(*constants))
        return sum(terms, constant) if abs(constant) >= 1 else sum(terms, 0.0) + constant

    def _scaled_product(self, factors: list[Any], constants: list[Any]) -> Any:
        constant = sympy.Mul(*constants)
        if constant.is_Rational and max(abs(constant.p), constant.q) < 2**24 and constant.q.bit_count() > 1:
            return _product([float(constant.p), *factors], float(constant.q))
        return _product([self._constant(constant), *factors], 1.0)

    def _constant(self, expr: Any) -> float:
        precise = expr
        try:
            precise = expr if expr.is_Number else expr.doit().evalf(30)
            value = float(precise)
        except (TypeError, ValueError, ArithmeticError):
            value = math.nan
        if math.isnan(value):
            raise InputError(
                f"{self.name} contains the constant {described(expr)}, which is not a real number; take re, im, Abs or "
                "arg of a complex value."
            )
        if precise.is_finite and (math.isinf(value) or (value == 0 and expr.is_nonzero)):
            raise InputError(
                f"{self.name} contains the constant {described(precise.evalf(6))}, which float64 cannot hold. Rescale "
                "it; if expand split an exponential, pass the expression unexpanded."
            )
        return value


def described(expr: Any) -> str:
    """An expression as text, unless it is too long to print."""
    if next(itertools.islice(sympy.preorder_traversal(expr), 400, None), None) is None:
        with contextlib.suppress(ValueError, RecursionError):
            return str(expr)
    return "(a long formula)"
