"""Traced quadratics that lie below a term with waves, gates or growing exponents, throughout the cube ``|y| <= 1``.

There are two, and the closer one is taken. The first freezes the factors at a value in their range, and suits a large
box or a level factor. The second is a tangent plane, bent down by a bound on the curvature.
"""

from collections.abc import Iterable
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.numeric.term_tables import flat_derivatives
from symlmg.algebra.terms import Block, Factor
from symlmg.fields import Array
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import TRACE, call, less, maximum, minimum, vector, where

from .lower_bounds import TINY, PlainOnCube, sizes


class SizeBounds(NamedTuple):
    """On a function's size, on its slope along each axis, and on the sum of each row of its Hessian, in size."""

    size: Any
    slopes: Array
    curvature_sums: Array

    def times(self, other: "SizeBounds") -> "SizeBounds":
        slopes = self.slopes * other.size + other.slopes * self.size
        mixed = self.slopes * other.slopes.sum() + other.slopes * self.slopes.sum()
        curvature_sums = self.curvature_sums * other.size + other.curvature_sums * self.size + mixed
        return SizeBounds(self.size * other.size, slopes, curvature_sums)


def _product_range(ranges: Iterable[tuple[Any, Any]]) -> tuple[Any, Any]:
    def times(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
        products = list(dict.fromkeys(a * b for a in first for b in second))
        return reduce(minimum, products), reduce(maximum, products)

    return reduce(times, ranges)


class _FactorOnCube:
    """One traced factor on the cube."""

    def __init__(self, factor: Factor) -> None:
        self.spans = sizes(factor.forms[0, :, 1:])
        self.radii = self.spans.sum(axis=1)
        low, high = factor.forms[..., 0] - self.radii, factor.forms[..., 0] + self.radii
        self.least, self.most = (end[0] for end in factor.extremes(low, high, TRACE))
        size, slopes, curvatures = (part[0] for part in factor.bounds(low, high, TRACE))
        # A form that does not move adds nothing, even on a hard edge.
        moves = TRACE.less(0.0, self.radii)
        self.slopes = TRACE.where(moves, slopes, 0.0)
        curvatures = TRACE.where(moves[:, None] & moves, curvatures, 0.0)
        self.bounds = SizeBounds(size, self.slopes @ self.spans, curvatures @ self.radii @ self.spans)
        self.widths = factor.widths(TRACE)[0]

    @property
    def changes(self) -> Array:
        """Each axis's share in the change of the factor."""
        parts = vector(minimum(self.most - self.least, part) for part in self.slopes * self.radii)
        return parts * TRACE.reciprocal(self.radii) @ self.spans


class FactoredOnCube:
    """One traced term with factors on the cube. It offers what ``PlainOnCube`` offers for a plain term."""

    def __init__(self, term: Block, largest: float) -> None:
        self.term, self.bare = term, PlainOnCube(term.bare, largest)
        self.factors = list(map(_FactorOnCube, term.factors))
        self.least, self.most = _product_range((factor.least, factor.most) for factor in self.factors)

    @property
    def depth(self) -> Any:
        """The most that the term falls below zero; negative if it stays above."""
        bare = self.bare
        polynomial = bare.constant - bare.fall(1), bare.constant + bare.variation
        return -_product_range([polynomial, (bare.low, bare.high), (self.least, self.most)])[0]

    @cached_property
    def _bounds(self) -> SizeBounds:
        bare, m = self.bare, self.term.dim
        slopes, curvature_sums = TRACE.zeros(m), TRACE.zeros(m)
        for monomial, c in bare.coefficients.items():
            for axis in monomial:
                slopes[axis] += call("fabs", c)
                curvature_sums[axis] += call("fabs", c) * (len(monomial) - 1)
        polynomial = SizeBounds(call("fabs", bare.constant) + bare.variation, slopes, curvature_sums)
        rates = bare.widths + TRACE.zeros(m)
        curvatures = rates * rates.sum() + (bare.spans.sum(axis=1) * bare.weights) @ bare.spans
        bell = SizeBounds(bare.high, rates * bare.high, curvatures * bare.high)
        return reduce(SizeBounds.times, [bell, *(factor.bounds for factor in self.factors)], polynomial)

    def _tangent_is_closer(self, near: Any) -> Any:
        """Whether the bent tangent is the closer. Near the best point it has the merit of touching there."""
        gap = self._bounds.curvature_sums.sum() / 2
        return less(gap, self.bare.size * (self.most - self.least) * where(near & less(gap, 1.0), 100.0, 1.0))

    def below(self, best: Array, near: Any) -> Array:
        """The quadratic. If the point ``best`` is ``near``, it touches the term there where it can."""
        return TRACE.where(self._tangent_is_closer(near), self._bent_tangent(best), self._frozen(best, near))

    def _frozen(self, best: Array, near: Any) -> Array:
        if self.term.basis.degree:
            level, swing = (self.least + self.most) / 2, (self.most - self.least) / 2
        else:
            level, swing = where(less(self.bare.constant, 0.0), self.most, self.least), 0.0
        form = PlainOnCube(self.term.bare.scaled(level), self.bare.largest).below(best, near)
        form[0, 0] -= 2 * swing * self.bare.size
        return form

    def _bent_tangent(self, best: Array) -> Array:
        touch = vector(minimum(maximum(entry, -1.0), 1.0) for entry in best)
        curvature_sums = self._bounds.curvature_sums
        value, gradient = np.split(flat_derivatives(self.term, touch, (0, 1)), [1])
        form = TRACE.eye(1 + len(touch)) * vector([0.0, *-curvature_sums])
        form[0, 1:] = gradient + curvature_sums * touch
        form[0, 0] = 2 * (value[0] - gradient @ touch) - (curvature_sums * touch) @ touch
        return symmetrised(form)

    def blame(self) -> Array:
        """Each axis's share in the gap between the term and its quadratic."""
        parts = sum(factor.changes for factor in self.factors) * self.bare.size
        if not self.term.bare.is_polynomial or self.term.basis.degree:
            change = self.bare.size - call("fabs", self.bare.constant) * self.bare.low
            parts = parts + self.bare.blame() * (change * maximum(self.most, -self.least))
        return parts * (1 / (parts.sum() + TINY))

    def squared_widths(self) -> Array:
        """How many widths of the term each axis spans, squared. Hard edges do not count."""
        size = self.bare.size * maximum(self.most, -self.least)
        squares = TRACE.where(less(1e-10, size), self.bare.squared_widths(), 0.0)
        for factor in self.factors:
            shows = TRACE.less(1e-10, factor.slopes * factor.radii * self.bare.size)
            rates = TRACE.where(shows, TRACE.reciprocal(factor.widths), 0.0)
            rates = TRACE.where(TRACE.less(rates * factor.radii, 1e11), rates, 0.0)
            squares = squares + (rates * rates) @ (factor.spans * factor.spans)
        return squares


def term_on_cube(term: Block, largest: float) -> PlainOnCube | FactoredOnCube:
    return PlainOnCube(term, largest) if term.is_plain else FactoredOnCube(term, largest)
