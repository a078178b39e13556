"""Derivatives of a chance in the means of its forms. Each is a density times the chance of one form fewer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from symlmg.fields import Array, Field

from . import normal
from .chance import chance
from .normal import Span

Orders = tuple[int, ...]

#: In proportion, how far each form is moved to break a tie. No simple sum of these is zero.
TIE_BREAKS = (1.0, 2.718281828, 7.389056099)
#: In deviations. A million roundings would be too far in float32.
LARGEST_LEAST_NUDGE = 3e-5


def raised(orders: Orders, i: int, count: int = 1) -> Orders:
    return (*orders[:i], orders[i] + count, *orders[i + 1 :])


def without(items: Sequence[Any], i: int) -> tuple[Any, ...]:
    return (*items[:i], *items[i + 1 :])


def is_positive(variances: Array, field: Field) -> Array:
    """Whether variances are above zero. One that holds symbols is taken to be."""
    return variances != 0 if field.exact else field.less(0, variances)


def given_one(covariance: Array, i: int, field: Field) -> tuple[Array, Array, Array]:
    """Once form ``i`` is known: the share of it in each other form, their covariance, and which of them still vary."""
    others = np.delete(np.arange(covariance.shape[-1]), i)
    variance, cross = covariance[..., i, i, None], covariance[..., others, i]
    varies = is_positive(variance, field)
    shares = field.where(varies, cross / field.where(varies, variance, field.one), field.zero)
    before = covariance[..., others[:, None], others]
    after = before - shares[..., :, None] * cross[..., None, :]
    left = after.diagonal(0, -2, -1)
    kept = field.where(is_positive(left, field), field.one, field.zero)
    if field.exact or not len(others):
        return shares, after * kept[..., :, None] * kept[..., None, :], kept
    # Whether two forms are parallel must not depend on which of them is known, down to the last bit.
    rounding = 8 * normal.epsilon_of(field)
    inverses = field.reciprocal(normal.deviation_of(covariance.diagonal(0, -2, -1), field))
    rhos = cross * (inverses[..., others] * inverses[..., i, None])
    kept = field.where(field.less(1 - normal.size(rhos, field), rounding), field.zero, kept)
    after = after * kept[..., :, None] * kept[..., None, :]
    if len(others) == 2:
        losses = (before.diagonal(0, -2, -1) * field.reciprocal(left * kept)).sum(axis=-1)
        both, shared = normal.deviation_of(left * kept, field).prod(axis=-1), after[..., 0, 1]
        is_parallel = field.less(both - normal.size(shared, field), both * losses * (2 * rounding))
        after[..., 0, 1] = after[..., 1, 0] = field.where(is_parallel, normal.side(shared, field) * both, shared)
    return shares, after, kept


def nudges_of(covariance: Array, field: Field, epsilon: Any, offsets: Any = 0) -> Array:
    """Moves of the forms that are tiny, but well above the rounding of their values and of their ``offsets``.

    Where the noise meets two edges at once, each face asks which comes first. Either answer gives the same result, but
    all faces must give the same one, so they ask it of the moved edges.
    """
    if field.exact:
        return field.zeros(covariance.shape[:-1])
    deviations = normal.deviation_of(covariance.diagonal(0, -2, -1), field)
    sizes = field.where(field.less(field.zero, deviations), deviations + offsets * 2e-5, field.zero)
    least = min(10**6 * epsilon, LARGEST_LEAST_NUDGE)
    return sizes * (field.array(TIE_BREAKS[: covariance.shape[-1]]) * least)


def nudges_given(nudges: Array, i: int, shares: Array, kept: Array) -> tuple[Array, Array]:
    """Once form ``i`` is known: the moves of the other forms that are now hard, and of those that still vary."""
    left = np.delete(nudges, i, axis=-1) - shares * nudges[..., i, None]
    return left * (1 - kept), left * kept


class Partials:
    """``partials[orders]`` is that derivative of ``chance(spans, covariance)``. Across a hard edge it is zero."""

    def __init__(
        self,
        spans: Sequence[Span],
        covariance: Array,
        field: Field,
        *,
        triangle: bool = False,
        nudges: Array | None = None,
    ) -> None:
        self.nudges = nudges
        self.spans, self.covariance, self.field, self.triangle = spans, covariance, field, triangle
        self.known: dict[Orders, Array] = {}
        self.faces: dict[int, list[tuple[int, _Face]]] = {}

    def __getitem__(self, orders: Orders) -> Array:
        if orders not in self.known:
            self.known[orders] = self._derived(orders)
        return self.known[orders]

    def _derived(self, orders: Orders) -> Any:
        if not any(orders):
            return chance(self.spans, self.covariance, self.field, triangle=self.triangle)
        i = int(np.flatnonzero(orders)[0])
        if i not in self.faces:
            self.faces[i] = [(sign, _Face(self, i, end)) for sign, end in self.spans[i].ends]
        return sum(sign * face.derivative(orders) for sign, face in self.faces[i])


class _Face:
    """The part of the derivatives that comes from one end of one span."""

    def __init__(self, whole: Partials, i: int, end: Array) -> None:
        field, self.i = whole.field, i
        deviation = normal.deviation_of(whole.covariance[..., i, i], field)
        self.inverse, self.z = field.reciprocal(deviation), normal.standardised(end, deviation, field)
        self.height = normal.density(self.z, field) * self.inverse
        self.shares, covariance, kept = given_one(whole.covariance, i, field)
        if whole.nudges is None:
            whole.nudges = nudges_of(whole.covariance, field, normal.epsilon_of(field))
        moves, nudges = nudges_given(whole.nudges, i, self.shares, kept)
        # An infinite end has no density, and must not make the other spans undefined.
        end = field.where(field.less(normal.size(self.z, field), normal.furthest(field)), end, field.zero)
        shifts = np.moveaxis(self.shares * end[..., None] + moves, -1, 0)
        spans = [
            Span(low - shift, None if high is None else high - shift, width)
            for (low, high, width), shift in zip(without(whole.spans, i), shifts)
        ]
        self.rest = Partials(spans, covariance, field, nudges=nudges)

    def derivative(self, orders: Orders) -> Any:
        """Along the covariance with form ``i`` only the density changes, which gives Hermite's recurrence."""
        i, lower = self.i, raised(orders, self.i, -1)
        if orders[i] == 1:
            return self.height * self.rest[without(orders, i)]
        found = self.z * self.inverse * self.derivative(lower)
        if orders[i] > 2:
            found = found - (orders[i] - 2) * self.inverse * self.inverse * self.derivative(raised(lower, i, -1))
        for place, j in enumerate(without(range(len(orders)), i)):
            found = found - self.shares[..., place] * self.derivative(raised(lower, j))
        return found
