"""The shortest of a few equal forms of a formula, in bounded work.

Every step is an identity of polynomials and square roots, so nothing calls SymPy's ``simplify``.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import combinations
from typing import Any, TypeVar

import numpy as np
import sympy

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import symbols_in
from symlmg.fields.ratio import Ratio, generator, in_ring
from symlmg.inputs.types import Inequalities

from .facts import Facts, read_inequalities
from .root_arithmetic import (
    ROOTED,
    at_samples,
    atoms_of,
    coefficients_in,
    factorised,
    fraction,
    is_root,
    is_tractable,
    length,
    rationalised_below,
    reduced,
)

#: A polynomial with more terms is left multiplied out.
LONGEST_REGROUPED = 100
Formula = TypeVar("Formula")


class Name(sympy.Dummy):
    """Stands for a long part of a formula. It is called by that part's size."""


@lru_cache(maxsize=1 << 16)
def size(expr: Any) -> float:
    """About how much ink an expression takes."""
    if isinstance(expr, Name):
        return float(expr.name)
    if expr.is_Rational:
        return 1 + (expr.q > 1) + (abs(expr.p).bit_length() + expr.q.bit_length()) // 10
    if expr.is_Mul and expr.args[0] == -1:
        return 0.5 + sum(map(size, expr.args[1:]))
    if expr.is_Pow and expr.exp.is_Rational:
        if expr.exp < 0 and expr.base.is_Add and expr.is_number:
            return size(expr.base) + 4
        return size(expr.base) + (0.25 if expr.exp == -1 else 0.5 if expr.exp.is_Integer else 1)
    return sum(map(size, expr.args)) + (0.5 * len(expr.args) if expr.is_Add else 0 if expr.is_Mul else 1)


def groupings_in(*inputs: Any) -> tuple[Any, ...]:
    """The sums that a user wrote, in arrays, expressions and models."""
    found: set[Any] = set()
    for given in inputs:
        if isinstance(given, sympy.Basic):
            found |= {
                part
                for part in given.atoms(sympy.Add)
                if len(part.args) <= 4 and size(part) < 16 and is_tractable(part)
            }
        elif isinstance(given, np.ndarray) and given.dtype == object:
            found.update(groupings_in(*given.flat))
        elif isinstance(given, tuple | list):
            found.update(groupings_in(*given))
        elif dataclasses.is_dataclass(given):
            found.update(groupings_in(*(getattr(given, field.name) for field in dataclasses.fields(given))))
    return tuple(sorted(found, key=sympy.default_sort_key)[:12])


class Shortener:
    """Call it on an expression or a matrix. The result is equal wherever the ``facts`` hold."""

    def __init__(self, facts: Facts, groupings: Iterable[Any] = ()) -> None:
        self.facts = facts
        sums = (fraction(ROOTED.element(grouping))[0] for grouping in groupings)
        self._groupings = [polynomial for polynomial in sums if length(polynomial) > 1]
        self._done: dict[Any, Any] = {}

    def __call__(self, expr: Any) -> Any:
        if isinstance(expr, sympy.MatrixBase):
            return expr.applyfunc(self)
        if expr not in self._done:
            self._done[expr] = self._shortest(expr) if expr.args else expr
        return self._done[expr]

    def _shortest(self, expr: Any) -> Any:
        expr = self._settled(expr)
        is_algebraic = isinstance(expr, sympy.Expr) and (expr.is_Add or expr.is_Mul or expr.is_Pow)
        if not is_algebraic or not expr.is_commutative:
            return expr
        if is_tractable(expr) and not expr.has(sympy.Float):
            with suppress(ZeroDivisionError, IllPosedError):
                # A form with so many more terms will not come out shorter.
                hopeful = (v for v in self._equals(ROOTED.element(expr)) if length(v) <= max(30, size(expr) / 3))
                return min([expr, *map(self.written, hopeful)], key=size)
        return expr.func(*map(self, expr.args)) if size(expr) < 1000 else expr

    def _settled(self, expr: Any) -> Any:
        """With the insides of its functions shortened, and without those functions that a known sign decides."""
        if isinstance(expr, sympy.MatMul | sympy.MatAdd):
            return _rebuilt(expr, list(map(self, expr.args)))
        if isinstance(expr, sympy.Sum) and symbols_in(self.facts.inequalities).isdisjoint(expr.variables):
            return _rebuilt(expr, [self(expr.function), *expr.limits])
        if not expr.args or expr.is_Matrix:
            return expr
        if expr.is_Add or expr.is_Mul or (expr.is_Pow and expr.exp.is_Integer):
            return self._without_bars(_rebuilt(expr, list(map(self._settled, expr.args))))
        if isinstance(expr, sympy.Piecewise):
            return sympy.Piecewise(*((self(value), self(condition)) for value, condition in expr.args))
        if not (expr.is_Function or expr.is_Pow or expr.is_Relational or isinstance(expr, sympy.Max | sympy.Min)):
            return expr
        parts = list(map(self, expr.args))
        if any(part.is_Matrix or not isinstance(part, sympy.Expr) or not is_tractable(part) for part in parts):
            return _rebuilt(expr, parts)
        decided = self._decided(expr, parts)
        return _rebuilt(expr, parts) if decided is None else decided

    def _without_bars(self, expr: Any) -> Any:
        """The sign of a product may be known though those of its factors are not."""
        bars = [part for part in sympy.Mul.make_args(expr) if isinstance(part, sympy.Abs)]
        for one, two in combinations(bars, 2):
            inside = one.args[0] * two.args[0]
            if is_tractable(inside) and _is_real(inside, self.facts) and (side := self.facts.side(inside)):
                return self._without_bars(side * inside * sympy.Mul(*(p for p in expr.args if p not in (one, two))))
        return expr

    def _decided(self, expr: Any, parts: list[Any]) -> Any:
        facts = self.facts
        if expr.is_Relational:
            return sympy.sympify(facts.settles(expr))
        if isinstance(expr, sympy.Abs) and _is_real(parts[0], facts):
            return side * parts[0] if (side := facts.side(parts[0])) else None
        if isinstance(expr, sympy.sign) and _is_real(parts[0], facts):
            return sympy.sympify(facts.sign(parts[0]))
        if isinstance(expr, sympy.Max | sympy.Min) and len(parts) == 2 and (side := facts.side(parts[0] - parts[1])):
            return parts[(side > 0) != isinstance(expr, sympy.Max)]
        if (
            expr.is_Pow
            and expr.exp.is_Rational
            and expr.exp.q == 2
            and parts[0].free_symbols
            and not expr.has(sympy.Float)
        ):
            root = facts.root(parts[0])
            root = root.xreplace({part: self(part) for part in root.atoms(sympy.Add)})
            return root**expr.exp.p if size(root) <= size(parts[0]) + 1 and _is_real(parts[0], facts) else None
        return None

    def _equals(self, value: Any) -> Iterator[Any]:
        yield value
        atoms = atoms_of(value)
        if not any(map(is_root, atoms)) or length(value) > LONGEST_REGROUPED:
            return
        yield (value := reduced(value))
        if value == 0 or not all(atom.is_Symbol or (atom.is_Pow and is_root(atom)) for atom in atoms):
            return
        for power in (1, -1):
            with suppress(ZeroDivisionError):
                moved = rationalised_below(value**power, LONGEST_REGROUPED // 2) ** power
                if length(moved) <= 3 * length(value) and self._is_as_defined(moved, value) and _agree(moved, value):
                    yield moved

    def _is_as_defined(self, new: Any, old: Any) -> bool:
        """Whether ``new`` divides by nothing that can vanish, besides what ``old`` divides by."""
        return new != old and 0 not in self.facts.signs(fraction(fraction(old)[1] / fraction(new)[1])[1])

    def written(self, value: Any, depth: int = 4) -> Any:
        """An element as a product of regrouped polynomials."""
        constant, powers = factorised(value)
        powers = _rejoined(powers)
        sides = [self.orientation(base) for base, _ in powers]
        constant *= math.prod((side or 1) ** (power % 2) for side, (_, power) in zip(sides, powers))
        for i, (base, power) in enumerate(powers):
            if constant < 0 and not sides[i] and power % 2 and len({c > 0 for c in base.top.coeffs()}) == 2:
                constant, sides[i] = -constant, -1
        parts = [self._polynomial(base * (side or 1), depth) ** power for side, (base, power) in zip(sides, powers)]
        return sympy.Mul(ROOTED.to_sympy(constant), *parts)

    def orientation(self, polynomial: Ratio) -> int | None:
        """The sign with which the user wrote a factor, or else with which it is positive."""
        if length(polynomial) == 1:
            return 1
        for side in (1, -1):
            if any(grouping == side * polynomial for grouping in self._groupings):
                return side
        signs = self.facts.signs(polynomial, int(length(polynomial) <= 6))
        return 1 if -1 not in signs else -1 if 1 not in signs else None

    def _polynomial(self, polynomial: Ratio, depth: int) -> Any:
        terms = _monomials(polynomial)
        if len(terms) > LONGEST_REGROUPED and size(heaviest := max(polynomial.atoms(), key=size)) > 8:
            parts = enumerate(coefficients_in(polynomial, heaviest))
            return sympy.Add(*(self.written(part, depth) * heaviest**power for power, part in parts))
        if depth and 2 < len(terms) <= LONGEST_REGROUPED:
            best = min(terms, *self._partitions(polynomial), key=lambda parts: sum(map(self._ink, parts)))
            if best is not terms:
                return sympy.Add(*(self.written(part, depth - 1) for part in best))
        return sympy.Add(*map(ROOTED.to_sympy, terms)) if len(terms) < 3 else _multiplied_out(polynomial)

    def _partitions(self, polynomial: Ratio) -> Iterator[list[Any]]:
        """Ways to write a polynomial as a sum: by the powers of an atom, or of one of the user's groupings."""
        atoms = polynomial.atoms()
        fitting = [grouping for grouping in self._groupings if set(grouping.atoms()) <= set(atoms)]
        for base in (*fitting, *map(generator, atoms)):
            ring, rest, _, divisor, _ = polynomial._align(base)
            parts: list[Any] = []
            power = ring.one
            while not rest.is_zero() and len(parts) < 16:
                rest, digit = divmod(rest, divisor)
                parts.append(in_ring(ring, digit * power, ring.one))
                power *= divisor
            if rest.is_zero() and len(parts := [part for part in parts if part != 0]) > 1:
                yield parts
                yield [parts[0], polynomial - parts[0]]

    def _ink(self, polynomial: Any) -> float:
        """As ``size``, for the factored polynomial. A user's grouping counts for less."""
        constant, powers = factorised(polynomial)
        total = 0.5 + (abs(constant) != 1 or not powers)
        for base, power in powers:
            weights = [size(atom) for atom in base.ring.atoms]
            ink = sum(
                (abs(coefficient) != 1 or not any(degrees))
                + sum(w + 0.5 * (d > 1) for w, d in zip(weights, degrees) if d)
                for degrees, coefficient in base.top.terms()
            )
            is_own = any(grouping in (base, -base) for grouping in self._groupings)
            total += (1.5 if is_own else ink + 0.5 * length(base) * (length(base) > 1)) + 0.5 * (power > 1)
        return total


def _rejoined(powers: list[tuple[Ratio, int]]) -> list[tuple[Ratio, int]]:
    """``x^2 - 1`` is shorter than its factors."""
    for (i, (one, power)), (j, (two, other)) in combinations(enumerate(powers), 2):
        if power == other and 2 == length(one) <= length(two) <= 4 and length(one * two) == 2:
            return _rejoined([*powers[:i], (one * two, power), *powers[i + 1 : j], *powers[j + 1 :]])
    return powers


def _rebuilt(expr: Any, parts: Sequence[Any]) -> Any:
    return expr if tuple(parts) == expr.args else expr.func(*parts)


def _is_real(expr: Any, facts: Facts) -> bool:
    """Whether every root in it is of something that is known not to be negative."""
    roots = (power for power in expr.atoms(sympy.Pow) if not power.exp.is_integer)
    return all(facts.side(power.base) == 1 for power in roots)


def _monomials(polynomial: Ratio) -> list[Any]:
    ring = polynomial.ring
    return [in_ring(ring, ring.context.from_dict({powers: c}), ring.one) for powers, c in polynomial.top.terms()]


def _multiplied_out(polynomial: Ratio) -> Any:
    atoms = polynomial.ring.atoms
    terms = polynomial.top.terms()
    return sympy.Add(*(sympy.Mul(int(c), *(a ** int(p) for a, p in zip(atoms, powers) if p)) for powers, c in terms))


def _agree(first: Any, second: Any) -> bool:
    """Roots that depend on each other can hide a zero in a conjugate."""
    parts = (part for value in (first, second) for part in fraction(value))
    samples = at_samples(*(_multiplied_out(part) if atoms_of(part) else ROOTED.to_sympy(part) for part in parts))
    return all(abs(a * d - b * c) < 1e-30 * abs(a * d) for a, b, c, d in samples)


def shorten(expr: Formula, *, assume: Inequalities = None) -> Formula:
    """An equal and no longer form of ``expr``, a SymPy expression or matrix in real symbols.

    ``assume`` is an inequality or a list of them. With the symbols' own assumptions, these settle signs, and so remove
    ``Abs``, ``sign``, ``Max``, ``Min`` and branches of a ``Piecewise``. Sums that ``expr`` has are kept as groupings.

    >>> import sympy, symlmg as sl
    >>> beta, r = sympy.symbols("beta r", positive=True)
    >>> sl.shorten(sympy.sqrt(sympy.expand((beta * (1 + r) ** 2 - 1) ** 2)), assume=beta * (1 + r) ** 2 > 1)
    beta*(r + 1)**2 - 1
    """
    if not isinstance(expr, sympy.Basic | sympy.MatrixBase):
        raise InputError(f"expr is a {type(expr).__name__}; give a SymPy expression or matrix.")
    given = expr.as_immutable() if isinstance(expr, sympy.MatrixBase) else expr
    stated = read_inequalities(assume, given.free_symbols)
    return Shortener(Facts(stated), groupings_in(given, [side for part in stated for side in part.args]))(expr)
