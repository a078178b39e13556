"""SymPy's functions and operations that have no instruction of their own, in terms of those that have."""

from collections.abc import Callable
from typing import Any

import sympy
from sympy import Abs, Piecewise, exp, log, sqrt

#: A longer sum or product is not written out.
MOST_TERMS = 10_000
#: A sum whose coefficients are all larger than this has a scale that may cancel against another's.
HEAVY = 2**16


def _log1p(x: Any) -> Any:
    return Piecewise((2 * sympy.atanh(x / (x + 2)), x**2 < 0.25), (log(x + 1), True))


def _expm1(x: Any) -> Any:
    return Piecewise((2 * sympy.sinh(x / 2) * exp(x / 2), x**2 < 0.25), (exp(x) - 1, True))


def _hypot(x: Any, y: Any) -> Any:
    size = sympy.Max(Abs(x), Abs(y))
    squares = [sympy.Pow(side / size, 2, evaluate=False) for side in (x, y)]
    return Piecewise((0, sympy.Eq(size, 0)), (size * sqrt(sympy.Add(*squares, evaluate=False)), True))


#: For each class's name, its value from its arguments.
_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "acot": lambda x: Piecewise((sympy.pi / 2, sympy.Eq(x, 0)), (sympy.atan(1 / x), True)),
    "asec": lambda x: sympy.acos(1 / x),
    "acsc": lambda x: sympy.asin(1 / x),
    "csch": lambda x: 1 / sympy.sinh(x),
    "acoth": lambda x: sympy.atanh(1 / x),
    "asech": lambda x: sympy.acosh(1 / x),
    "acsch": lambda x: sympy.asinh(1 / x),
    "frac": lambda x: x - sympy.floor(x),
    "arg": lambda x: sympy.atan2(0, x, evaluate=False),
    "KroneckerDelta": lambda i, j: sympy.Eq(i, j, evaluate=False),
    "log1p": _log1p,
    "expm1": _expm1,
    "hypot": _hypot,
    "log2": lambda x: log(x, 2, evaluate=False),
    "log10": lambda x: log(x, 10, evaluate=False),
    "exp2": lambda x: 2**x,
}
#: The real functions of a complex number, from its two parts.
_OF_COMPLEX: dict[str, Callable[[Any, Any], Any]] = {
    "re": lambda real, _: real,
    "im": lambda _, imaginary: imaginary,
    "Abs": lambda real, imaginary: sqrt(real**2 + imaginary**2),
    "arg": lambda real, imaginary: sympy.atan2(imaginary, real, evaluate=False),
}


def _has_imaginary_unit(expr: Any) -> bool:
    """SymPy's ``has`` visits a shared part once for each use, which may be exponentially often."""
    pending = [expr]
    seen: set[Any] = set()
    while pending:
        fresh = set(pending.pop().args) - seen
        seen |= fresh
        pending += fresh
    return sympy.I in seen


def _for_real_symbols(change: Callable[[Any], Any], expr: Any) -> Any:
    """SymPy takes a plain symbol to be complex, but its values here are real."""
    twins = {symbol: sympy.Dummy(real=True) for symbol in expr.atoms(sympy.Symbol) if not symbol.is_real}
    return change(expr.xreplace(twins)).xreplace({twin: symbol for symbol, twin in twins.items()})


def _written_out(expr: Any) -> Any:
    """The outermost range, term by term: a closed form may lose digits, or divide by zero."""
    *inner, (index, first, last) = expr.limits
    if not ((last - first).is_Integer and 0 <= last - first + 1 <= MOST_TERMS):
        return expr
    term = expr.func(expr.function, *inner) if inner else expr.function
    combine = sympy.Add if isinstance(expr, sympy.Sum) else sympy.Mul
    return combine(*(term.subs(index, first + k) for k in range(last - first + 1)))


def _common_scale(expr: Any) -> Any:
    """A power of two, so that dividing by it changes no rounding."""
    if not expr.is_Add or not all(HEAVY < abs(term.as_coeff_Mul()[0]) < sympy.oo for term in expr.args):
        return 1
    return sympy.Integer(2) ** (min(int(term.as_coeff_Mul()[0]).bit_length() for term in expr.args) - 1)


def _balanced(product: Any) -> Any:
    """An exact quotient has huge whole coefficients above and below, which would overflow before they cancel."""
    constant, factors = sympy.S.One, []
    for factor in product.args:
        base, exponent = factor.args if factor.is_Pow and factor.exp.is_Integer else (factor, 1)
        if factor.is_Number:
            constant *= factor
        elif abs(exponent) <= 64 and (scale := _common_scale(base)) != 1:
            constant *= scale**exponent
            light = sympy.Add(*(term / scale for term in base.args), evaluate=False)
            factors.append(light if exponent == 1 else sympy.Pow(light, exponent, evaluate=False))
        else:
            factors.append(factor)
    if set(factors) <= set(product.args) or not (constant.is_finite and 1e-30 < abs(constant) < 1e30):
        return product
    return sympy.Mul(constant, *factors, evaluate=False)


def rewritten(expr: Any) -> Any:
    """An equal expression that is nearer to code, or ``expr`` itself."""
    name = type(expr).__name__
    if expr.is_Mul:
        return _balanced(expr)
    if name in _OF_COMPLEX and _has_imaginary_unit(expr):
        done = _for_real_symbols(lambda z: _OF_COMPLEX[name](*z.as_real_imag()), expr.args[0])
        return expr if _has_imaginary_unit(done) else done
    if name in _DEFINITIONS:
        return _DEFINITIONS[name](*expr.args[:2])
    if isinstance(expr, sympy.Sum | sympy.Product):
        return _written_out(expr)
    if isinstance(expr, sympy.Derivative | sympy.Subs) and not expr.has(sympy.Integral):
        done = _for_real_symbols(lambda real: real.doit(), expr)
        return expr if done.has(sympy.Derivative, sympy.Subs) else done
    if isinstance(expr, sympy.Xor | sympy.Implies | sympy.Equivalent):
        return expr.to_nnf(simplify=False)
    if isinstance(expr, sympy.Determinant) and expr.arg.rows in (1, 2, 3):
        return expr.arg.as_explicit().det("laplace")
    return expr
