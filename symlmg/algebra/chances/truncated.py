"""Moments of a normal variable on a half-line, and of one that is clipped. Every field is served, traces too."""

from collections.abc import Sequence
from typing import Any

from symlmg.fields import Field

from . import normal


def _beyond(gap: Any, variance: Any, field: Field) -> tuple[Any, Any]:
    """``P(e > gap)`` for ``e ~ N(0, variance)``, and the variance times the density there."""
    if not field.exact:
        deviation = normal.deviation_of(variance, field)
        z = normal.standardised(gap, deviation, field)
        return normal.tail(z, field), deviation * normal.density(z, field)
    import sympy

    from .formulas import cdf, pdf

    gap, deviation = field.result(gap), sympy.sqrt(field.result(variance))
    if deviation == 0:
        return field.element(sympy.Heaviside(-gap)), field.zero
    return field.element(cdf(-gap / deviation)), field.element(deviation * pdf(gap / deviation))


def hinge_moments(mean: Any, variance: Any, degree: int, field: Field) -> list[Any]:
    """``E[y^r; y > 0]`` for ``y ~ N(mean, variance)`` and ``r`` from zero to ``degree``. The variance may be zero."""
    chance, flux = _beyond(-mean, variance, field)
    moments = [chance, mean * chance + flux]
    for r in range(1, degree):
        moments.append(mean * moments[r] + r * variance * moments[r - 1])
    return moments[: degree + 1]


def clipped_moments(mean: Any, variance: Any, limits: Sequence[Any], degree: int, field: Field) -> list[Any]:
    """``E clip(y, *limits)^r`` for ``r`` from zero to ``degree``. A limit may be None.

    Close limits cancel digits, about as many for each degree as their distance has zeros, in deviations.
    """
    ends = [(end, side) for end, side in zip(limits, (1, -1)) if end is not None]
    tails = [(end, side, *_beyond(side * (mean - end), variance, field)) for end, side in ends]
    inside = [1 - sum(chance for _, _, chance, _ in tails)]
    clipped, powers = [field.one], [field.one] * len(tails)
    for r in range(degree):
        flux = sum(side * power * edge for power, (_, side, _, edge) in zip(powers, tails))
        inside.append(mean * inside[r] + r * variance * inside[r - 1] + flux)
        powers = [power * end for power, (end, *_) in zip(powers, tails)]
        clipped.append(inside[-1] + sum(power * chance for power, (_, _, chance, _) in zip(powers, tails)))
    return clipped
