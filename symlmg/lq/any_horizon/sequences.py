"""Sequences that are sums of polynomials times powers, with their products and their running sums in closed form.

The basic sequence ``(base, d)`` is ``binomial(k, d) base^(k - d)``, the divided difference of ``z^k`` at ``d + 1``
copies of the base. A base of zero needs no special case, and a convolution is just a longer divided difference.
"""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import mpmath
import numpy as np
import sympy

from symlmg.algebra.symbolic.assuming import Assuming
from symlmg.algebra.symbolic.root_arithmetic import (
    at_samples,
    atoms_of,
    coefficients_in,
    factorised,
    fraction,
    length,
    reduced,
    replaced,
)
from symlmg.fields import Array
from symlmg.fields.exact import EXACT
from symlmg.fields.ratio import generator
from symlmg.lq.conditions import characteristic, components
from symlmg.lq.equations.bad_modes import seen_states

#: The number of a base, and the degree.
Mode = tuple[int, int]
#: In terms of polynomials.
MOST_WORK = 200_000


class NotClosed(Exception):
    """These formulas do not reach the problem in hand."""


class Modes:
    """A sequence, as the coefficients of its basic sequences. ``*`` multiplies step by step."""

    def __init__(self, family: "Sequences", terms: Iterable[tuple[Mode, Any]]) -> None:
        summed: dict[Mode, Any] = {}
        for mode, coefficient in terms:
            summed[mode] = summed.get(mode, 0) + coefficient
            family.spend(length(summed[mode]))
        self.family, self.terms = family, {mode: c for mode, c in summed.items() if c != 0}

    def __add__(self, other: "Modes") -> "Modes":
        return Modes(self.family, [*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Modes") -> "Modes":
        return self + other * -1

    def __mul__(self, other: Any) -> "Modes":
        if isinstance(other, Modes):
            return self._combined(other, self.family.product)
        return Modes(self.family, ((mode, c * other) for mode, c in self.terms.items()))

    def convolved(self, other: "Modes") -> "Modes":
        """The sum of ``self[i] other[j]`` over ``i + j = k - 1``."""
        return self._combined(other, self.family.convolution)

    def _combined(self, other: "Modes", rule: Any) -> "Modes":
        pairs = ((rule(one, two), a * b) for one, a in self.terms.items() for two, b in other.terms.items())
        return Modes(self.family, ((mode, c * weight) for terms, weight in pairs for mode, c in terms))


class Sequences:
    """The sequences in the step ``k`` whose coefficients are elements of one ``field``, in some ``symbols``."""

    def __init__(self, field: Assuming, k: sympy.Symbol, symbols: Iterable[Any]) -> None:
        self.field, self.k, self._symbols = field, k, tuple(symbols)
        self._bases: list[Any] = []
        self._numbers: dict[Any, int] = {}
        #: Differences of bases that other conditions already keep from zero.
        self.safe: list[Any] = []
        self._gaps: list[Any] = []
        self._factors: dict[Any, Any] = {}
        self._work = 0
        #: The sequence that each atom is, for those that vary with the step.
        self._varying: dict[Any, Modes] = {k: self.basic(field.one, 1)}

    def spend(self, terms: int) -> None:
        """A closed form that takes this much work would be too long to read."""
        self._work += terms
        if self._work > MOST_WORK:
            raise NotClosed

    def _number(self, base: Any) -> int:
        """Bases are told apart by their values, since equal ones may be spelled with different roots."""
        if (number := next((i for i, known in enumerate(self._bases) if known == base), None)) is not None:
            return number
        samples = at_samples(self.field.to_sympy(base), *self._symbols)
        key = tuple(mpmath.nstr(values[0], 70) for values in samples)
        if key not in self._numbers:
            self._numbers[key] = len(self._bases)
            self._bases.append(base)
        return self._numbers[key]

    def basic(self, base: Any, degree: int = 0) -> Modes:
        return Modes(self, [((self._number(base), degree), self.field.one)])

    def product(self, one: Mode, two: Mode) -> list[tuple[Mode, Any]]:
        (first, a), (second, b) = ((self._bases[number], degree) for number, degree in (one, two))
        number, terms = self._number(first * second), []
        for c in range(max(a, b), a + b + 1):
            terms.append(((number, c), math.comb(c, a) * math.comb(a, c - b) * first ** (c - a) * second ** (c - b)))
        return terms

    def convolution(self, one: Mode, two: Mode) -> list[tuple[Mode, Any]]:
        if one[0] == two[0]:
            return [((one[0], one[1] + two[1] + 1), self.field.one)]
        if (gap := self._bases[one[0]] - self._bases[two[0]]) not in self._gaps:
            self._gaps.append(gap)
        terms = []
        for (own, a), (other, b) in ((one, two), (two, one)):
            gap = self._bases[own] - self._bases[other]
            terms += [((own, a - i), (-1) ** i * math.comb(b + i, i) / gap ** (b + i + 1)) for i in range(a + 1)]
        return terms

    def powers(self, A: Array) -> Array:
        """``A^k``, by Newton's interpolation at the eigenvalues that each column meets."""
        found = np.full(A.shape, Modes(self, []), dtype=object)
        spectra = [(part, self._eigenvalues(A[np.ix_(part, part)])) for part in components(A)]
        for j in range(len(A)):
            met, column = seen_states(A.T, np.arange(len(A)) == j), self.field.eye(len(A))[:, j]
            difference = None
            for value in (value for part, values in spectra if met[part[0]] for value in values):
                difference = self.basic(value) if difference is None else difference.convolved(self.basic(value))
                found[:, j] += [difference * entry for entry in column]
                column = A @ column - column * value
        return found

    def _eigenvalues(self, block: Array) -> list[Any]:
        """Real ones only, so that the formulas can be evaluated in real numbers."""
        z, found = sympy.Dummy("z"), []
        polynomial = reduce(lambda total, c: total * generator(z) + c, characteristic(block))
        for factor, power in factorised(fraction(polynomial)[0])[1]:
            c, *others = coefficients_in(factor, z)
            if len(others) == 2 and self.field.facts.side(square := others[0] ** 2 - 4 * c * others[1]) == 1:
                found += [(side * self.field.root(square) - others[0]) / (2 * others[1]) for side in (1, -1)] * power
            elif len(others) > 1:
                raise NotClosed
            else:
                found += [-c / slope for slope in others] * power
        return [self.field.named(value) for value in found]

    def element(self, sequence: Modes) -> Any:
        """The term at step ``k``."""
        total = self.field.zero
        for (number, degree), coefficient in sequence.terms.items():
            self.spend(length(total))
            coefficient = min(coefficient, reduced(coefficient), key=length)
            if (base := self._bases[number]) == 0:
                total += coefficient * self._impulse(degree)
            else:
                count = math.prod((generator(self.k) - i) / (i + 1) for i in range(degree))
                total += coefficient * count * self._power(base) / base**degree
        return total

    def _impulse(self, step: int) -> Any:
        atom = self.field.name_for(sympy.KroneckerDelta(self.k, step))
        self._varying[atom.atoms()[0]] = self.basic(self.field.zero, step)
        return atom

    def _power(self, base: Any) -> Any:
        """Factor by factor, so that the powers of related bases can cancel."""
        constant, factors = factorised(base)
        # A factor such as 100 + r would overflow long before the base does.
        scales = [
            (self.field.shortened.orientation(f) or 1) * EXACT.one * max(map(abs, f.top.coeffs())) for f, _ in factors
        ]
        constant *= math.prod(scale**power for scale, (_, power) in zip(scales, factors))
        total = self.field.one
        for factor, power in [_as_power(constant), *((f / scale, power) for scale, (f, power) in zip(scales, factors))]:
            if factor != 1:
                atom = self._power_of(factor, self.k)
                self._varying[atom.atoms()[0]], self._factors[atom.atoms()[0]] = self.basic(factor), factor
                total *= atom**power
        return total

    def linear_in_impulses(self, value: Any) -> Any:
        """An impulse is zero or one, and no two are one together."""
        impulses = [atom for atom in atoms_of(value) if isinstance(self.field.spelled(atom), sympy.KroneckerDelta)]

        def with_only(own: Any) -> Any:
            return reduce(lambda rest, atom: replaced(rest, atom, EXACT.one * int(atom == own)), impulses, value)

        try:
            usual = with_only(None)
            return usual + sum((with_only(atom) - usual) * generator(atom) for atom in impulses)
        except ZeroDivisionError:
            return value

    def in_next_step(self, value: Any, following: sympy.Symbol) -> Any:
        """The same element in ``following = k + 1``, as far as that divides by nothing that can vanish."""
        value = replaced(value, self.k, generator(following) - 1)
        for atom in atoms_of(value):
            if (factor := self._factors.get(atom)) is not None and 0 not in self.field.facts.signs(factor):
                value = replaced(value, atom, self._power_of(factor, following) / factor)
        return value

    def divisors(self) -> list[Any]:
        """The factors that the formulas divide by, and that are not known to be ``safe``."""
        safe = [factor for value in self.safe for factor, _ in factorised(value)[1]]
        factors = (factor for gap in self._gaps for factor, power in factorised(gap)[1] if power > 0)
        return [factor for factor in factors if factor not in safe and -factor not in safe]

    def _power_of(self, factor: Any, step: sympy.Symbol) -> Any:
        return self.field.name_for(self.field.result(factor) ** step, self.field.sign(factor) == 1 or None)

    def of_element(self, value: Any) -> Modes:
        """The sequence whose term this is."""
        varying = [atom for atom in atoms_of(value) if self.field.spelled(atom).has(self.k)]
        if not varying:
            return self.basic(self.field.one) * value
        if (atom := varying[0]) not in self._varying:
            raise NotClosed
        sequence, (top, bottom) = self._varying[atom], fraction(value)
        *lower, bottom = coefficients_in(bottom, atom)
        total = Modes(self, [])
        for coefficient in reversed(coefficients_in(top, atom)):
            total = total * sequence + self.of_element(coefficient / bottom)
        if not lower:
            return total
        ((number, degree),) = sequence.terms
        if degree or self._bases[number] == 0 or any(part != 0 for part in lower):
            raise NotClosed
        return total * self.basic(self._bases[number] ** -len(lower))


def _as_power(rational: Any) -> tuple[Any, int]:
    """The base and the exponent, so that ``0.81^k`` is seen to be the square of ``0.9^k``."""
    found = rational > 0 and rational != 1 and sympy.perfect_power(EXACT.to_sympy(rational))
    return (EXACT.element(sympy.S(found[0])), int(found[1])) if found else (rational, 1)
