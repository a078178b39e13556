"""A passive policy with limits, whose controls are clipped to them.

A limited control that has no gain, and is uncorrelated with the others, is one more noise with known moments. That is
all that a polynomial's expectation needs. A Gaussian with the same mean and variance stands in for it, and a
differential operator supplies the higher moments.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.chances.truncated import clipped_moments
from symlmg.algebra.terms import Block
from symlmg.errors import InputError
from symlmg.fields import Array, Field, symbols_in
from symlmg.models.criteria import at_step
from symlmg.models.policies import GaussianPolicy


class Clipped(NamedTuple):
    """The control at ``position`` is ``N(center, variance)``, clipped to ``limits``. All are the user's numbers."""

    position: int
    center: Any
    variance: Any
    limits: Array

    @property
    def is_random(self) -> bool:
        return bool(self.variance and self.limits[0] < self.limits[1])

    def is_negligible(self, bits: int) -> bool:
        """Whether the chance of reaching a limit is below rounding."""
        room = min(float(self.center) - self.limits[0], self.limits[1] - float(self.center))
        return bool(room >= math.sqrt(2 * math.log(2) * (bits + 8) * self.variance))

    def moments(self, degree: int, field: Field) -> Array:
        """The mean, the variance, and ``c_r`` from ``r = 3`` with ``E p(u) = E (p + sum_r c_r p^(r))(stand-in)``."""
        degree, lower, upper = max(degree, 2), *self.limits
        nearest = min(max(self.center, lower), upper)
        if not self.is_random:
            return field.array([nearest, *[0] * (degree - 1)])
        fine = field if field.exact else self._enough_digits(degree, field)
        origin = fine.element(nearest)
        center, variance = fine.element(self.center) - origin, fine.element(self.variance)
        ends = [fine.element(float(end)) - origin if np.isfinite(end) else None for end in (lower, upper)]
        raw = [np.asarray(moment).item() for moment in clipped_moments(center, variance, ends, degree, fine)]
        mean, spread = raw[1], raw[2] - raw[1] ** 2
        spread = spread if field.exact else max(spread, 0)
        # The moment generating function, over that of the stand-in.
        inverse = [fine.one]
        for r in range(degree):
            inverse.append(-(mean * inverse[r] + spread * (inverse[r - 1] if r else 0)) / (r + 1))
        excess = np.convolve([moment / math.factorial(r) for r, moment in enumerate(raw)], inverse)
        found = fine.restore([origin + mean, spread, *excess[3 : degree + 1]])
        return field.array(found.astype(float) if field.overflows else found)

    def _enough_digits(self, degree: int, field: Field) -> Field:
        """The recursion for moments cancels digits when the limits are close together or far in the tail."""
        from symlmg.fields.multiprecision import with_digits

        deviation = math.sqrt(self.variance)
        widths = abs(math.log10(min(self.limits[1] - self.limits[0], deviation) / deviation))
        return with_digits(50 * (2 + (getattr(field, "digits", 0) + degree * int(4 + widths)) // 50))


def no_closed_form(cause: str) -> InputError:
    return InputError(
        f"passive has limits, and the clipped policy's value has no closed form when {cause}. Solve it on a grid: "
        "solve_lmg(Grid(system, [(low, high, count), ...]), cost, criterion, passive=passive). To bound only the "
        "controller, leave the limits out of passive, and call policy(x, limits=...) or export(..., limits=...); "
        "a plan's exploring(cov, clipped=False) has none."
    )


def clipped_controls(passive: GaussianPolicy, t: int, bits: int) -> list[Clipped]:
    """The controls that the limits change at a step."""
    found = []
    for j in () if passive.limits is None else np.flatnonzero(np.isfinite(passive.limits).any(axis=0)):
        cov, offset = at_step(passive.cov, t)[j], 0 if passive.k is None else at_step(passive.k, t, 1)[j]
        if passive.K is not None and (at_step(passive.K, t)[j] != 0).any():
            raise no_closed_form("a limited control has a gain K")
        if symbols_in(cov[j], offset):
            raise no_closed_form("a limited control has symbols in cov or k")
        control = Clipped(int(j), -np.asarray(offset).item(), abs(cov.item(j)), passive.limits[:, j])
        if control.is_negligible(bits):
            continue
        if (np.delete(cov, j) != 0).any():
            raise no_closed_form("a limited control is correlated with another")
        found.append(control)
    return found


def with_higher_moments(block: Block, axis: int, control: Clipped, field: Field) -> Block:
    """Terms whose expectation under the stand-in for coordinate ``axis`` is that of these under the clipped control."""
    if not block.is_polynomial and control.is_random:
        raise no_closed_form("the cost has Gaussian terms")
    if not block.is_polynomial or block.basis.degree < 3:
        return block
    weights = [0, 0, *control.moments(block.basis.degree, field)[2:]]
    series = [(block.basis, block.coefficients)]
    basis, coefficients = series[0]
    for weight in weights:
        lower, partials = polynomials.differentiate(basis, coefficients, field)
        basis, coefficients = lower, (partials * block.features[..., 1 + axis, None]).sum(axis=1)
        series.append((basis, coefficients * np.asarray(weight)))
    basis, coefficients = polynomials.add(series, field)
    return replace(block, basis=basis, coefficients=coefficients)
