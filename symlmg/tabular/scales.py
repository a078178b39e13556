"""Keeping small numbers apart from large ones: offsets, units, and the constant in an average-cost value."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import Array
from symlmg.models.criteria import AverageCost, Criterion, FiniteHorizon

#: Numbers within this factor of the largest may share its tolerance.
SPREAD = 100.0
#: A residual this close to underflow counts as none.
NEGLIGIBLE = 1e-305
#: A constant may round away this factor of the precision of the values that it is added to.
MOST_ROUNDED = 1e6


def nearest_zero(array: Array) -> float:
    """The entry of least magnitude, or zero if none is finite. Taking it from the others costs each at most a bit."""
    entry = array.flat[abs(array).argmin()] if array.size else 0.0
    return float(entry) if math.isfinite(entry) else 0.0


def largest_finite(array: Array) -> float:
    """The largest magnitude, leaving out walls."""
    highest = array.max()
    return float(max(highest, -array.min()) if highest < np.inf else abs(array[array < np.inf]).max(initial=0))


def shared_and_rest(cost: Array, axis: int) -> tuple[Array, Array]:
    """What every action along this axis costs, and what each costs beyond that. Only the latter bears on a choice."""
    shared = np.take_along_axis(cost, np.expand_dims(abs(cost).argmin(axis=axis), axis), axis)
    shared = np.where(np.isfinite(shared), shared, 0.0)
    return shared.squeeze(axis), cost - shared


def typical(sizes: Array) -> float:
    """A size that nine in ten of the positive ones reach, so that walls do not set it."""
    positive = sizes[(sizes > 0) & (sizes < np.inf)]
    return float(np.partition(positive, len(positive) // 10)[len(positive) // 10]) if len(positive) else 0.0


def centred(value: Array, average: float) -> Array:
    """A value that sums to zero, leaving out any states so far from the rest that they would round it away."""
    if abs(value).max() / MOST_ROUNDED <= abs(average):
        return value - value.mean()
    usual, counted = typical(abs(value) + abs(average)), np.isfinite(value)
    if abs((value[counted] / counted.sum()).sum()) / MOST_ROUNDED > usual > 0:
        counted &= abs(value) / SPREAD <= usual
    return value - (value[counted] / counted.sum()).sum()


def require_in_range(value: Array, walls: Any = False) -> Array:
    if not (np.isfinite(value) | walls).all():
        raise IllPosedError("The value overflows float64; measure the cost in larger units.")
    return value


def discounted(value: Array, discount: Any) -> Array:
    """A wall stays one under any discount."""
    if value.dtype == float and discount == 0:
        return np.where(value == np.inf, np.inf, 0.0)
    return value * discount


@dataclass(frozen=True)
class CostUnits:
    """A problem is solved without the offsets of its costs, and in units that are clear of overflow and underflow."""

    running: float
    final: float
    factor: float

    @classmethod
    def of(cls, cost: Array, terminal: Array, final: Array) -> "CostUnits":
        """Where the time until an exit varies, a constant in the running cost is no mere offset."""
        size = max(largest_finite(cost), largest_finite(final) if (has_final := final.any()) else 0.0)
        factor = 2.0**-100 if size > 1e270 else 2.0**300 if 0 < size < 1e-200 else 1.0
        if terminal.any():
            return cls(0.0, nearest_zero(final[terminal]), factor)
        return cls(nearest_zero(cost), nearest_zero(final) if has_final else 0.0, factor)

    def cost(self, cost: Array) -> Array:
        return cost - self.running if self.factor == 1 else cost * self.factor - self.running * self.factor

    def final_cost(self, final: Array) -> Array:
        return final - self.final if self.factor == 1 else final * self.factor - self.final * self.factor

    def average(self, average: float) -> float:
        return float(average / self.factor + self.running)

    def offsets(self, criterion: Criterion) -> Array:
        """What the offsets of the costs add to the value at each time, as a column."""
        discount = float(criterion.discount)
        if isinstance(criterion, FiniteHorizon):
            weights = discount ** np.arange(criterion.steps + 1)
            return (self.running * (weights.cumsum() - weights) + self.final * weights)[::-1, None]
        return np.array([[self.running / (1 - discount) if discount < 1 else self.final]])

    def values(self, reduced: Array, criterion: Criterion, average: float = 0.0) -> tuple[Array, Array | None]:
        """The values (times, states); and the same without their offsets, if those round digits away."""
        walls = reduced == np.inf
        with np.errstate(over="ignore", invalid="ignore"):
            if isinstance(criterion, AverageCost):
                return require_in_range(centred(reduced[0], average)[None] / self.factor, walls), None
            offsets = self.offsets(criterion)
            reduced = reduced if self.factor == 1 else reduced / self.factor
            sizes, least = abs(reduced[0]), abs(offsets).max() / SPREAD
            if least > sizes.min() and least > typical(sizes):
                return require_in_range(reduced + offsets, walls), reduced
            return require_in_range(np.add(reduced, offsets, out=reduced), walls), None
