"""Rational functions with integer coefficients, kept in lowest terms by FLINT's gcd.

Each value knows its own generators (SymPy symbols, or atoms such as ``sqrt(2)``), and values over
different generators combine freely. A result that is constant comes back as a plain ``fmpq``.
"""

import math
from functools import lru_cache
from typing import Any

import sympy
from flint import fmpq, fmpz, fmpz_mpoly_ctx

_CONSTANTS = (int, fmpq, fmpz)


def _spelling(atom: Any) -> tuple[str, str]:
    """What atoms are ordered by. Python does not print very long integers, so their hashes stand in."""
    long = {n: sympy.Symbol(f"n{hash((n.p, n.q))}") for n in atom.atoms(sympy.Rational) if max(abs(n.p), n.q) >> 2000}
    shown = atom.xreplace(long)
    return str(shown), sympy.srepr(shown)


class Ring:
    """Integer polynomials in some SymPy atoms."""

    def __init__(self, atoms: frozenset[Any]) -> None:
        self.atoms = tuple(sorted(atoms, key=_spelling))
        self.context = fmpz_mpoly_ctx.get(("v", len(atoms)))
        self.has_roots = any(atom.is_Pow or isinstance(atom, sympy.Abs) for atom in atoms)
        self.one = self.context.constant(1)


@lru_cache(maxsize=4096)
def ring_of(atoms: frozenset[Any]) -> Ring:
    return Ring(atoms)


@lru_cache(maxsize=4096)
def join(first: Ring, second: Ring) -> Ring:
    return ring_of(frozenset(first.atoms + second.atoms))


@lru_cache(maxsize=4096)
def _embedding(small: Ring, large: Ring) -> dict[int, int]:
    return {index: large.atoms.index(atom) for index, atom in enumerate(small.atoms)}


def generator(atom: Any) -> "Ratio":
    ring = ring_of(frozenset([atom]))
    return Ratio(ring, ring.context.gen(0), ring.one)


def in_ring(ring: Ring, top: Any, bottom: Any) -> Any:
    if top.is_zero():
        return fmpq(0)
    if top.is_constant() and bottom.is_constant():
        return fmpq(top.leading_coefficient(), bottom.leading_coefficient())
    return Ratio(ring, top, bottom)


def _unpickled(atoms: tuple[Any, ...], *parts: dict[tuple[int, ...], int]) -> Any:
    """Another process may order the atoms differently, so the value is built up from them."""
    generators = list(map(generator, atoms))
    top, bottom = (
        sum((c * math.prod(map(pow, generators, powers)) for powers, c in part.items()), fmpq(0)) for part in parts
    )
    return top / bottom


def _reduced(top: Any, bottom: Any) -> tuple[Any, Any]:
    if bottom.is_one():
        return top, bottom
    common = top.gcd(bottom)
    return (top, bottom) if common.is_one() else (top / common, bottom / common)


class Ratio:
    """``top / bottom``: coprime, not constant, and with a positive leading coefficient below."""

    __slots__ = ("bottom", "ring", "top")

    def __init__(self, ring: Ring, top: Any, bottom: Any) -> None:
        self.ring, self.top, self.bottom = ring, top, bottom

    def __reduce__(self) -> tuple[Any, ...]:
        parts = ({tuple(map(int, powers)): int(c) for powers, c in part.terms()} for part in (self.top, self.bottom))
        return _unpickled, (self.ring.atoms, *parts)

    def __repr__(self) -> str:
        return f"({self.top})/({self.bottom}) over {self.ring.atoms}"

    def over(self, ring: Ring) -> tuple[Any, Any]:
        """Numerator and denominator in a ring that has at least this value's generators."""
        if ring is self.ring:
            return self.top, self.bottom
        mapping = _embedding(self.ring, ring)
        return (
            self.top.project_to_context(ring.context, mapping),
            self.bottom.project_to_context(ring.context, mapping),
        )

    def _align(self, other: Any) -> tuple[Ring, Any, Any, Any, Any]:
        if isinstance(other, Ratio):
            ring = self.ring if other.ring is self.ring else join(self.ring, other.ring)
            return ring, *self.over(ring), *other.over(ring)
        other, constant = fmpq(other), self.ring.context.constant
        return self.ring, self.top, self.bottom, constant(other.p), constant(other.q)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Ratio):
            if not isinstance(other, _CONSTANTS):
                return NotImplemented
            if not other:
                return self
        ring, a, b, c, d = self._align(other)
        if b == d:
            return in_ring(ring, *_reduced(a + c, b))
        # Only a factor that both denominators share can cancel in the sum.
        shared = b.gcd(d)
        b, d = b / shared, d / shared
        top, shared = _reduced(a * d + c * b, shared)
        return in_ring(ring, top, b * d * shared)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Ratio):
            if not isinstance(other, _CONSTANTS):
                return NotImplemented
            if other == 0 or other == 1:
                return self if other else fmpq(0)
        ring, a, b, c, d = self._align(other)
        (a, d), (c, b) = _reduced(a, d), _reduced(c, b)
        return in_ring(ring, a * c, b * d)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Ratio":
        return Ratio(self.ring, -self.top, self.bottom)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __truediv__(self, other: Any) -> Any:
        return self * (fmpq(1) / other)

    def __rtruediv__(self, other: Any) -> Any:
        sign = 1 if self.top.leading_coefficient() > 0 else -1
        return Ratio(self.ring, sign * self.bottom, sign * self.top) * other

    def __pow__(self, power: int) -> Any:
        if power < 0:
            return 1 / self**-power
        return in_ring(self.ring, self.top**power, self.bottom**power)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ratio):
            return False
        _, a, b, c, d = self._align(other)
        return bool(a == c and b == d)

    def atoms(self) -> list[Any]:
        """The generators that really occur."""
        degrees = zip(self.ring.atoms, self.top.degrees(), self.bottom.degrees())
        return [atom for atom, above, below in degrees if above or below]

    def partial(self, atom: Any) -> Any:
        """The derivative in one generator, with the others held fixed."""
        index = self.ring.atoms.index(atom)
        top = self.top.derivative(index) * self.bottom - self.top * self.bottom.derivative(index)
        return in_ring(self.ring, *_reduced(top, self.bottom**2))
