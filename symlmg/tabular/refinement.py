"""Iterative refinement of ``v + c = cost + discount P v``, until each state's residual is small in its own terms.

A correction is accurate only next to the largest residual that it removes. So where values differ widely in size,
residuals are removed from the largest down, and those already within their state's tolerance are left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..fields import FLOAT, Array
from .graphs import steps_to
from .scales import NEGLIGIBLE, SPREAD

ROUNDING = 64 * FLOAT.epsilon
#: Corrections by one method: enough to cross the range of float64, and how many may fail to halve the residual.
MOST_ROUNDS, MOST_SETBACKS = 300, 4

#: Takes a residual and the share of it that may stay, and gives changes of ``v`` and ``c`` that remove it.
Corrector = Callable[[Array, float], tuple[Array, float]]


@dataclass(frozen=True)
class Equation:
    chain: Any
    cost: Array
    discount: float
    leaky: bool
    tolerance: float
    #: A residual that may stay, for each state or for all.
    slack: Any = 0.0
    #: The state whose value is zero, under an average cost. By default it is the cheapest.
    anchor: int | None = None

    @property
    def average(self) -> bool:
        return self.discount == 1 and not self.leaky

    @cached_property
    def _cost_size(self) -> Array:
        return abs(self.cost)

    @cached_property
    def _free(self) -> Array:
        """The states that never meet a cost. Their value is zero, which no relative tolerance would reach."""
        paying = self.cost != 0
        return ~paying if paying.all() or not paying.any() else np.isinf(steps_to(self.chain, paying))

    def _allowed(self, value: Array, offset: float, tolerance: float) -> Array:
        """The residual that each state may keep."""
        size, paid = abs(value), self._cost_size + abs(offset)
        share = np.minimum(SPREAD * (paid + (1 - self.discount) * size), self._cost_size.max())
        return tolerance * share + ROUNDING * (size + paid) + (self.slack + NEGLIGIBLE)

    def _excess(self, residual: Array, value: Array, offset: float, tolerance: float) -> tuple[float, Array]:
        """The largest residual that may not stay, or zero; and what each state may keep."""
        size, allowed = abs(residual), self._allowed(value, offset, tolerance)
        error = size.max(initial=0, where=size > allowed)
        if 0 < error <= ROUNDING * abs(value).max() and value.min() < 0 < value.max():
            # Next values of both signs cancel, and leave their rounding.
            allowed += ROUNDING * (self.chain @ abs(value))
            error = size.max(initial=0, where=size > allowed)
        return float(error) if np.isfinite(size.max()) else np.inf, allowed

    def refined(self, correct: Corrector, start: Array | None) -> tuple[Array, float, float]:
        """``v``, ``c``, and the largest residual that is beyond its state's tolerance, or zero."""
        value, offset = np.zeros(len(self.cost)) if start is None else start.copy(), 0.0
        anchor = self._cost_size.argmin() if self.anchor is None else self.anchor
        overall, previous, setbacks = self.tolerance * self._cost_size.max(), np.inf, 0
        for count in range(MOST_ROUNDS):
            if self.average:
                value -= value[anchor]
            if count > 1 and self._free.any() and (not self.average or self._free[anchor]):
                value[self._free], offset = 0.0, 0.0
            untouched = start is None and not count
            residual = self.cost if untouched else self.cost - offset - value + self.discount * (self.chain @ value)
            # A start is corrected at least once, unless only rounding is left.
            error, allowed = self._excess(residual, value, offset, self.tolerance if count else 0.0)
            setbacks = 0 if error < previous / 2 else setbacks + 1
            if not 0 < error < np.inf or setbacks == MOST_SETBACKS:
                break
            if count or not untouched:
                residual = np.where(abs(residual) <= error, residual, 0.0)
            wanted = allowed.min(initial=np.inf, where=abs(residual) > allowed) if count else overall
            change, shift = correct(residual, wanted / error)
            value += change
            if self.average:
                offset += shift
            elif not self.leaky:
                # Under discounting, a constant in the equation is a constant in the value.
                value += shift / (1 - self.discount)
            previous = error if count else np.inf
        return value, offset, error
