"""Exact elements whose atoms include square roots, of which the exact field itself knows no squares."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import mpmath
import sympy

from symlmg.fields import symbols_in
from symlmg.fields.exact import EXACT, Exact, factored_parts
from symlmg.fields.ratio import Ratio, generator, in_ring

MOST_TERMS = 3000


class Rooted(Exact):
    """Reads ``x**(3/2)`` and ``1 / sqrt(x)`` as powers of the one atom ``sqrt(x)``."""

    def __reduce__(self) -> Any:
        return "ROOTED"

    def _read(self, expr: Any) -> Any:
        if expr.is_Pow and expr.exp.is_Rational and expr.exp.q == 2 and not expr.has(sympy.Float):
            return generator(sympy.Pow(expr.base, sympy.S.Half, evaluate=False)) ** int(expr.exp.p)
        return super()._read(expr)


ROOTED = Rooted()


@lru_cache(maxsize=1 << 14)
def _terms(expr: Any) -> tuple[float, float]:
    """Bounds on the numbers of terms above and below, once multiplied out."""
    if expr.is_Add or expr.is_Mul:
        parts = list(map(_terms, expr.args))
        below = math.prod(part[1] for part in parts)
        above = sum(top * below / bottom for top, bottom in parts) if expr.is_Add else math.prod(p[0] for p in parts)
        return (above, below) if above + below < 1e9 else (1e9, 1e9)
    if expr.is_Pow and expr.exp.is_Rational and expr.exp.q <= 2:
        if (power := abs(expr.exp.p) // expr.exp.q) > 64:
            return 1e9, 1e9
        above, below = (float(min(math.comb(int(count) + power - 1, power), 10**9)) for count in _terms(expr.base))
        return (above, below) if expr.exp > 0 else (below, above)
    return 1.0, 1.0


def is_tractable(expr: Any) -> bool:
    """Whether an expression is finite, and can be multiplied out at once."""
    return sum(_terms(expr)) <= MOST_TERMS and not expr.has(sympy.oo, -sympy.oo, sympy.zoo, sympy.nan, sympy.I)


def atoms_of(value: Any) -> list[Any]:
    return value.atoms() if isinstance(value, Ratio) else []


def length(value: Any) -> int:
    """The number of terms above and below."""
    return len(value.top) + len(value.bottom) - 1 if isinstance(value, Ratio) else 1


def fraction(value: Any) -> tuple[Any, Any]:
    if not isinstance(value, Ratio):
        return value, EXACT.one
    return in_ring(value.ring, value.top, value.ring.one), in_ring(value.ring, value.bottom, value.ring.one)


def factorised(value: Any) -> tuple[Any, list[tuple[Ratio, int]]]:
    """A rational, and polynomials with their powers, whose product is ``value``."""
    if not isinstance(value, Ratio):
        return EXACT.element(value), []
    constant, powers = EXACT.one, []
    for polynomial, side in ((value.top, 1), (value.bottom, -1)):
        content, parts = factored_parts(polynomial, value.ring)
        constant *= (EXACT.one * content) ** side
        powers += [(Ratio(value.ring, part, value.ring.one), side * int(power)) for part, power in parts]
    return constant, powers


def coefficients_in(polynomial: Any, atom: Any) -> list[Any]:
    """From the constant up. A denominator must be free of the atom."""
    if atom not in atoms_of(polynomial):
        return [polynomial]
    ring, index = polynomial.ring, polynomial.ring.atoms.index(atom)
    parts: dict[int, dict[Any, Any]] = defaultdict(dict)
    for powers, coefficient in polynomial.top.terms():
        parts[int(powers[index])][(*powers[:index], 0, *powers[index + 1 :])] = coefficient
    below = fraction(polynomial)[1]
    return [in_ring(ring, ring.context.from_dict(parts[k]), ring.one) / below for k in range(max(parts) + 1)]


def polynomial_at(coefficients: list[Any], point: Any) -> Any:
    total = EXACT.zero
    for coefficient in reversed(coefficients):
        total = total * point + coefficient
    return total


def replaced(value: Any, atom: Any, by: Any) -> Any:
    if atom not in atoms_of(value):
        return value
    top, bottom = (polynomial_at(coefficients_in(part, atom), by) for part in fraction(value))
    return top / bottom


def is_root(atom: Any) -> bool:
    return isinstance(atom, sympy.Abs) or (atom.is_Pow and atom.exp == sympy.S.Half)


def has_roots(expr: Any) -> bool:
    return any(map(_is_radical, expr.atoms(sympy.Pow, sympy.Abs)))


def square_of(root: Any) -> Any:
    inside = ROOTED.element(root.args[0])
    return inside * inside if isinstance(root, sympy.Abs) else inside


def roots_in(value: Any) -> Iterator[Any]:
    """From the outermost in, with those that are only inside others."""
    found = {part for atom in atoms_of(value) if is_root(atom) for part in atom.atoms(sympy.Pow, sympy.Abs)}
    roots = {
        part if not part.is_Pow else sympy.Pow(part.base, sympy.S.Half, evaluate=False)
        for part in found
        if _is_radical(part)
    }
    return iter(sorted(roots, key=lambda root: (-len(root.atoms(sympy.Pow, sympy.Abs)), sympy.default_sort_key(root))))


def _is_radical(part: Any) -> bool:
    return not part.is_Pow or (part.exp.is_Rational and part.exp.q == 2)


def split_at(polynomial: Any, root: Any) -> tuple[Any, Any]:
    """``a`` and ``b`` of ``a + b root``."""
    coefficients = coefficients_in(polynomial, root)
    square = square_of(root) if len(coefficients) > 2 else EXACT.zero
    return polynomial_at(coefficients[::2], square), polynomial_at(coefficients[1::2], square)


def reduced(value: Any) -> Any:
    """The same with no power of a root above the first. Raises ``ZeroDivisionError`` if the denominator vanishes."""
    for root in roots_in(value):
        if root in atoms_of(value):
            (a, b), (c, d) = (split_at(part, root) for part in fraction(value))
            value = (a + b * generator(root)) / (c + d * generator(root))
    return value


def rationalised_below(value: Any, longest: int) -> Any:
    """With roots moved out of the denominator, while it has few terms. This may add a 0 / 0 at some values."""
    for root in roots_in(value):
        top, bottom = fraction(value)
        if root in atoms_of(bottom) and length(value) <= longest:
            a, b = split_at(bottom, root)
            value = reduced(top * (a - b * generator(root)) / (a * a - b * b * square_of(root)))
    return value


def at_samples(*exprs: Any) -> Iterator[list[Any]]:
    """Values to many digits at a few points of no special kind. They may be complex."""
    context = mpmath.mp.clone()
    context.dps = 100
    symbols = sorted(symbols_in(*exprs), key=sympy.default_sort_key)
    for turn in range(3):
        point = {}
        for i, symbol in enumerate(symbols):
            is_negative = symbol.is_nonpositive or (turn and (i + turn) % 2 and not symbol.is_nonnegative)
            scale = (5 if (i + turn) % 3 == 0 else 1) * (-1 if is_negative else 1)
            point[symbol] = sympy.Float((0.3 + math.sin(3 * i + turn) ** 2) * scale, context.dps)
        known: dict[Any, Any] = {}
        yield [_evaluated(expr, point, known, context) for expr in exprs]


def _evaluated(expr: Any, point: dict[Any, Any], known: dict[Any, Any], context: Any) -> Any:
    """Each repeated part is worked once, which ``evalf`` does not do."""
    if expr not in known:
        if expr.is_Add or expr.is_Mul or expr.is_Pow or isinstance(expr, sympy.Abs):
            parts = [_evaluated(part, point, known, context) for part in expr.args]
            combine = sum if expr.is_Add else math.prod if expr.is_Mul else None
            known[expr] = combine(parts) if combine else parts[0] ** parts[1] if expr.is_Pow else abs(parts[0])
        else:
            number = expr.xreplace(point).evalf(context.dps)
            known[expr] = context.mpc(*number.as_real_imag()) if number.is_number else context.nan
    return known[expr]


def vanishes(expr: Any) -> bool:
    """Whether a formula is zero all over some region, as can happen unseen when its roots depend on each other."""
    bases = (factor.base if factor.is_Pow else factor for factor in sympy.Mul.make_args(expr))
    samples = (terms for base in bases if base.is_Add for terms in at_samples(*base.args))
    return expr == 0 or any(abs(sum(terms)) < 1e-70 * max(map(abs, terms)) for terms in samples)


@lru_cache(maxsize=1 << 12)
def over_and_under(expr: Any) -> tuple[Any, Any]:
    """A numerator and a denominator with no division in them, even under a root. Nothing is multiplied out."""
    if expr.is_Add or expr.is_Mul:
        tops, bottoms = zip(*map(over_and_under, expr.args))
        if expr.is_Mul:
            return sympy.Mul(*tops), sympy.Mul(*bottoms)
        distinct = list(dict.fromkeys(bottoms))
        shares = (top * sympy.Mul(*(other for other in distinct if other != own)) for top, own in zip(tops, bottoms))
        return sympy.Add(*shares), sympy.Mul(*distinct)
    if expr.is_Pow and expr.exp.is_Rational and expr.exp.q <= 2:
        top, bottom = over_and_under(expr.base)
        if expr.exp.q == 2 and bottom != 1:
            top, bottom = sympy.sqrt(top * bottom), sympy.Abs(bottom, evaluate=False)
        elif expr.exp.q == 2:
            top = sympy.sqrt(top)
        return (top**expr.exp.p, bottom**expr.exp.p) if expr.exp > 0 else (bottom**-expr.exp.p, top**-expr.exp.p)
    return expr, sympy.S.One
