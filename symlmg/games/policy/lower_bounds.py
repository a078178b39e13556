"""Traced quadratics that lie below a term throughout the cube ``|y| <= 1``, and their least value there.

A term is ``p exp(-s)`` with ``s`` a convex quadratic. A tangent of ``exp(-s)`` in ``s`` lies below it, and a secant
above it, and both are quadratic in ``y``. So an obstacle takes a tangent and a well takes a secant, at any rank and
any slant. A quadratic is a symmetric ``V``, standing for ``[1, y]' V [1, y] / 2``.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.terms import Block
from symlmg.fields import Array
from symlmg.fields.base import elementwise
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import TRACE, call, less, maximum, minimum, negate, vector, where

TINY = 1e-30
SWEEPS = 3


def sizes(values: Array) -> Array:
    return elementwise(lambda value: call("fabs", value), values)


def _is_square(monomial: tuple[int, ...]) -> bool:
    """Whether its sorted axes come in pairs."""
    return monomial[::2] == monomial[1::2]


def _fourth_root(value: Any) -> Any:
    return call("sqrt", call("sqrt", value))


class PlainOnCube:
    """One traced plain term on the cube. ``largest`` caps the exponent of a growing term."""

    def __init__(self, term: Block, largest: float = 300.0) -> None:
        self.term, self.largest, self.grows = term, largest, term.grows
        self.rows = term.rows[0]
        self.weights = term.weights[0]
        self.growth = term.growth[0].sum(axis=0) + 0.0
        self.spans = sizes(self.rows[:, 1:])
        distances, radii = sizes(self.rows[:, 0]), self.spans.sum(axis=1)
        nearest = vector(maximum(gap, 0.0) for gap in distances - radii)
        self.farthest = distances + radii
        rise = sizes(self.growth[1:]).sum()
        self.least = self._half_square(nearest) - self.growth[0] - rise
        self.most = self._half_square(self.farthest) - self.growth[0] + rise
        self.high, self.low = self._bell(self.least), self._bell(self.most)

    @cached_property
    def _polynomial(self) -> dict[tuple[int, ...], Any]:
        basis, coefficients = self.term.basis, self.term.coefficients
        if basis.degree:
            basis, coefficients = polynomials.compose(basis, coefficients, self.term.features, TRACE)
        return dict(zip(basis.monomials, coefficients[0]))

    @property
    def constant(self) -> Any:
        return self._polynomial.get((), 0.0)

    @property
    def coefficients(self) -> dict[tuple[int, ...], Any]:
        """Of the other monomials in ``y``."""
        return {monomial: c for monomial, c in self._polynomial.items() if monomial}

    def _half_square(self, residuals: Array) -> Any:
        return (residuals * self.weights) @ residuals / 2 if len(residuals) else 0.0

    def _bell(self, s: Any) -> Any:
        return call("exp", minimum(-s, self.largest)) if self.grows else call("decay", -s)

    def fall(self, degree: int) -> Any:
        """The most that the monomials of this degree and above take from the polynomial."""
        return sum(
            maximum(-c, 0.0) if _is_square(monomial) else call("fabs", c)
            for monomial, c in self.coefficients.items()
            if len(monomial) >= degree
        )

    @property
    def variation(self) -> Any:
        return sum(call("fabs", c) for c in self.coefficients.values())

    @property
    def size(self) -> Any:
        return (call("fabs", self.constant) + self.variation) * self.high

    def squared_widths(self) -> Array:
        """How many widths of the Gaussian each axis spans, squared, if the term shows."""
        squares = self.weights @ (self.spans * self.spans) + TRACE.zeros(self.term.dim)
        return squares * where(less(1e-10, self.size), 1.0, 0.0)

    @property
    def depth(self) -> Any:
        """The most that the term falls below zero."""
        return maximum(self.fall(1) - self.constant, 0.0) * self.high

    def below(self, best: Array, near: Any) -> Array:
        """The quadratic. If the point ``best`` is ``near``, it touches the term there where it can."""
        size = 1 + len(best)
        form, peak, widened = TRACE.zeros((size, size)), self.constant, False
        if self.coefficients:
            # Where the Gaussian is nearly level, the polynomial keeps its shape; elsewhere it takes its least value.
            level = less(self.most - self.least, 1.0)
            middle, swing = (where(level, (self.high + side * self.low) / 2, 0.0) for side in (1, -1))
            for monomial, c in self.coefficients.items():
                if len(monomial) <= 2:
                    # A linear monomial pairs with the constant, which is entry zero.
                    i = 1 + monomial[0]
                    j = 1 + monomial[1] if len(monomial) == 2 else 0
                    form[i, j] = form[j, i] = middle * c * (1 + (i == j))
            form[0, 0] = -2 * (middle * self.fall(3) + swing * self.variation)
            peak = where(level, peak, peak - self.fall(1))
            if len(self.rows) == 1 and not self.grows:
                depth = self._envelope()
                widened = negate(level) & less(peak * self.high, -depth * _fourth_root(self.high))
                peak = where(widened, -depth, peak)
        if self.term.is_polynomial:
            form[0, 0] += 2 * peak
            return form
        return form + self._below_bell(peak, best, near, widened)

    def _envelope(self) -> Any:
        """A multiple of ``exp(-s / 4)`` that bounds a ridge's size, however far across it the cube reaches."""
        row, features, basis = self.rows[0], self.term.features[0], self.term.basis
        across = features[:, 1:] @ row[1:] * (1 / (row[1:] @ row[1:] + TINY))
        along = sizes(features - np.outer(across, row)).sum(axis=1)
        per_width = sizes(across) * (1 / call("sqrt", self.weights[0]))
        coefficients = sizes(self.term.coefficients[0])
        heights = [
            polynomials.evaluate(basis, coefficients, along + per_width * y, TRACE)[()] * math.exp(-3 / 8 * y * y)
            for y in np.arange(0, math.sqrt(basis.degree / 0.75) + 0.5, 0.5).tolist()
        ]
        # Between points half a width apart, the peak is at most this much higher.
        return 1.06 * TRACE.largest(vector(heights))

    def _below_bell(self, peak: Any, best: Array, near: Any, widened: Any) -> Array:
        """Below ``peak exp(-s)``, or below ``peak exp(-s / 4)`` if it is ``widened``."""
        rows, weights, growth = self.rows, self.weights, self.growth
        there = rows[:, 0] + rows[:, 1:] @ best
        at_best = self._half_square(there) - growth[0] - growth[1:] @ best
        mean = self._half_square(rows[:, 0]) + sum(map(self._half_square, rows[:, 1:].T)) / 3 - growth[0]
        touch = where(near, at_best, mean)
        touch = maximum(touch, -self.largest) if self.grows else touch
        height = self._bell(touch)
        # A tall obstacle's tangent would dive far below zero, so it moves out to where it cannot.
        dives = less(where(near, 1e4, 1.0), peak * height * (self.most - touch - 1))
        dives = dives & less(-self.largest, self.most) if self.grows else dives
        touch = where(dives, self.most - 1, touch)
        height = where(dives, math.e * self.low, height)

        # A well lies above its tangent less a multiple of the squared distance from the point of contact.
        bend = maximum(self.high, height) * (self._half_square(self.farthest) + self._half_square(there)) / 2
        mild = False if self.grows else near & less(bend, 4.0) & negate(widened)
        well = less(peak, 0.0)
        tangent = less(0.0, peak) | mild
        high, low = (where(widened, _fourth_root(end), end) for end in (self.high, self.low))
        secant = (high - low) / (self.most - self.least + TINY)
        slope = -peak * where(tangent, height, secant)
        offset = peak * where(tangent, height, high) - slope * where(tangent, touch, self.least)
        bend = where(well & mild, 2 * peak * bend, 0.0)

        moves = np.column_stack([rows[:, 0] - there, rows[:, 1:]])
        form = (rows.T * weights) @ (rows * slope + moves * bend) if len(rows) else TRACE.zeros((len(growth),) * 2)
        if len(rows):
            form[0] -= (there * weights) @ moves * bend
        form[0] -= growth * slope
        form[0, 0] += 2 * offset - growth[0] * slope
        return symmetrised(form)

    @property
    def widths(self) -> Array:
        """How much the exponent can change along each axis."""
        return (self.farthest * self.weights) @ self.spans + sizes(self.growth[1:]) + 0.0

    def blame(self) -> Array:
        """Each axis's share in the gap between the term and its quadratic."""
        widths = self.widths
        change = (call("fabs", self.constant) + self.variation) * (self.high - self.low)
        if not self.coefficients:
            return widths * (1 / (widths.sum() + TINY))
        parts = widths * (change / (widths.sum() + TINY))
        for monomial, c in self.coefficients.items():
            if len(monomial) > 2 or not self.term.is_polynomial:
                for axis in monomial:
                    parts[axis] += call("fabs", c) * self.high / len(monomial)
        return parts * (1 / (parts.sum() + TINY))


def definite_inverse(matrix: Array, least: Array) -> Array:
    return eliminated(matrix, least, TRACE.zeros(len(matrix))).inverse


class Eliminated(NamedTuple):
    """For ``y' (matrix + diag(added)) y / 2 + slopes @ y``: that matrix's inverse, the lowest point and its value."""

    inverse: Array
    added: Array
    point: Array
    value: Any


def eliminated(matrix: Array, least: Array, slopes: Array, *, in_cube: bool = False) -> Eliminated:
    """Nothing is added to a clearly definite matrix. Pivots are at least ``least``, and may keep the point in a cube.

    The point and the value come from the elimination, as the inverse of a stiff matrix would spoil both.
    """
    m = len(matrix)
    work, added, value = np.column_stack([matrix, slopes]), TRACE.zeros(m), 0.0
    for i in range(m):
        needed = maximum(least[i], call("fabs", work[i, m]) / 8) if in_cube else least[i]
        for j in range(i + 1, m):
            coupling = call("fabs", work[i, j])
            needed = maximum(needed, coupling * (coupling / (maximum(work[j, j], 0.0) + coupling + TINY)))
        pivot = maximum(work[i, i], needed)
        added[i], row = pivot - work[i, i], work[i] * (1 / pivot)
        value = value - work[i, m] * row[m] / 2
        work = work - np.outer(work[:, i], row)
        work[i], work[:, i] = row, row[:m]
        work[i, i] = -1 / pivot
        work[:, :m] = symmetrised(work[:, :m])
    return Eliminated(-work[:, :m], added, -work[:, m], value)


def least_value(form: Array, slabs: Sequence[tuple[Array, Any, Any]]) -> tuple[Any, Array, Array]:
    """A lower bound on a quadratic in the cube, the point that gives it, and the part of its slack on each axis.

    A slab ``(normal, middle, radius)`` confines the point further. Each slab and each pair of faces adds a multiple of
    ``(normal @ y - middle)^2 - radius^2``, which is nowhere positive, and the multiples are improved in turn.
    """
    m, slopes = len(form) - 1, form[0, 1:]
    slabs = [*((axis, 0.0, 1.0) for axis in TRACE.eye(m)), *slabs]
    inverse, added, point, value = eliminated(form[1:, 1:], TRACE.zeros(m) + 1e-15, slopes, in_cube=True)
    upper = np.triu_indices(m)

    def sweep(floor: Any, point: Array, packed: Array, multiples: Array) -> tuple[tuple[Any, ...], bool]:
        inverse, multiples = TRACE.zeros((m, m)), multiples.copy()
        inverse[upper] = packed
        for k, (normal, middle, radius) in enumerate(slabs):
            inverse = symmetrised(inverse)
            miss, response = normal @ point - middle, inverse @ normal
            give = maximum(normal @ response, TINY)
            ratio = minimum(maximum(call("fabs", miss) / radius, 0.1), 1e3)
            change = maximum((ratio - 1) / give, -multiples[k])
            share = change / (1 + change * give)
            floor = floor + (share * miss * miss - change * radius * radius) / 2
            point = point - response * (share * miss)
            inverse = inverse - np.outer(response, response * share)
            multiples[k] += change
        return (floor, point, inverse[upper], multiples), False

    multiples = np.concatenate([added, TRACE.zeros(len(slabs) - m)])
    state = ((form[0, 0] - added.sum()) / 2 + value, point, inverse[upper], multiples)
    names = ("floor_value", "lowest", "response", "multiple")
    floor, point, _, multiples = TRACE.iterate("sweep", SWEEPS if m > 1 else 2, state, sweep, names=names)
    point = vector(minimum(maximum(entry, -1.0), 1.0) for entry in point)
    return floor, point, multiples[:m] * (1 - point * point) / 2
