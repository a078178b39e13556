"""Iterative refinement of ``v + c = cost + discount P v``, until each state's residual is small in its own terms.

A correction is accurate only next to the largest residual that it removes. So where values differ widely in size,
residuals are removed from the largest down, and those already within their state's tolerance are left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array

from .graphs import steps_to
from .scales import NEGLIGIBLE, SPREAD

ROUNDING = 64 * FLOAT.epsilon
#: Corrections by one method: enough to cross the range of float64, and how many may fail to halve the residual.
MOST_ROUNDS, MOST_SETBACKS = 300, 4
MOST_POLISHES = 30

#: Takes a residual and the share of it that may stay, and gives changes of ``v`` and ``c`` that remove it.
Corrector = Callable[[Array, float], tuple[Array, float]]


def polished(
    value: Array, offset: float, correction: Callable[[Array, float], tuple[Array, float]], scale: Any, most: float
) -> tuple[Array, float]:
    """Add ``correction(v, c)`` to ``v`` and ``c`` while it shrinks, from at ``most`` this share of ``scale``."""
    for _ in range(MOST_POLISHES):
        change, shift = correction(value, offset)
        if not (size := (abs(change) / scale).max()) < most:
            break
        value = value + change
        offset = offset + shift
        most = size / 1.5
        if size <= 1e-15:
            break
    return value, offset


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
    def _largest_cost(self) -> float:
        return float(self._cost_size.max())

    @cached_property
    def largest_slack(self) -> float:
        return self.slack if isinstance(self.slack, float) else float(self.slack.max())

    @cached_property
    def _free(self) -> Array:
        """The states that never meet a cost. Their value is zero, which no relative tolerance would reach."""
        paying = self.cost != 0
        return ~paying if paying.all() or not paying.any() else np.isinf(steps_to(self.chain, paying))

    def _allowed(self, value: Array, offset: float, tolerance: float) -> Array:
        """The residual that each state may keep."""
        size, paid = abs(value), self._cost_size + abs(offset)
        share = np.minimum(SPREAD * (paid + (1 - self.discount) * size), self._largest_cost)
        return tolerance * share + ROUNDING * (size + paid) + (self.slack + NEGLIGIBLE)

    def _excess(self, residual: Array, value: Array, offset: float, tolerance: float) -> tuple[Array, float, float]:
        """The part of the residual to remove next, its largest entry or zero, and how much of it may stay."""
        size = abs(residual)
        lowest = value.min()
        highest = value.max()
        largest, rounding = float(size.max()), ROUNDING * max(-lowest, highest)
        overall = self.tolerance * self._largest_cost
        if not largest <= overall + rounding + self.largest_slack:
            return residual, largest, overall
        # Values of like size share one tolerance.
        if largest <= tolerance * min(
            self._largest_cost, SPREAD * (abs(offset) + (1 - self.discount) * max(lowest, -highest, 0))
        ):
            return residual, 0.0, overall
        allowed = self._allowed(value, offset, tolerance)
        if lowest < 0 < highest and 0 < size.max(initial=0, where=size > allowed) <= rounding:
            # Next values of both signs cancel, and leave their rounding.
            allowed += ROUNDING * (self.chain @ abs(value))
        if not (is_over := size > allowed).any():
            return residual, 0.0, overall
        largest = float(size[is_over].max())
        return np.where(size <= largest, residual, 0.0), largest, float(allowed[is_over].min())

    def refined(self, correct: Corrector, start: Array | None) -> tuple[Array, float, float]:
        """``v``, ``c``, and the largest residual that is beyond its state's tolerance, or zero."""
        value, offset = np.zeros(len(self.cost)) if start is None else start.copy(), 0.0
        anchor = self._cost_size.argmin() if self.anchor is None and self.average else self.anchor
        previous, setbacks = np.inf, 0
        for count in range(MOST_ROUNDS):
            if self.average:
                value -= value[anchor]
            if count > 2 and self._free.any() and (not self.average or self._free[anchor]):
                value[self._free], offset = 0.0, 0.0
            if start is None and not count and self._largest_cost > self.largest_slack + NEGLIGIBLE:
                residual, error, wanted = self.cost, self._largest_cost, self.tolerance * self._largest_cost
            else:
                residual = self.cost - offset - value + self.discount * (self.chain @ value)
                # A start is corrected at least once, unless only rounding is left.
                residual, error, wanted = self._excess(residual, value, offset, self.tolerance if count else 0.0)
            setbacks = 0 if error < previous / 2 else setbacks + 1
            if not 0 < error < np.inf or setbacks == MOST_SETBACKS:
                break
            change, shift = correct(residual, wanted / error)
            value += change
            if self.average:
                offset += shift
            elif not self.leaky:
                # Under discounting, a constant in the equation is a constant in the value.
                value += shift / (1 - self.discount)
            previous = error if count else np.inf
        return value, offset, error
