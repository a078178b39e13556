"""How fast the mean of an exponential grows under dynamics that neither forget nor expand, such as a random walk."""

import math
from typing import NamedTuple

import numpy as np

from symlmg.algebra.step import Transition
from symlmg.algebra.terms import Blocks
from symlmg.fields import FLOAT, Array

#: The steps within which a slope must settle.
MOST_SETTLING = 2**17


class ExponentialMoments(NamedTuple):
    """After ``k`` steps from ``x``, the ``p``-norm of each ``exp(slope @ x_k)`` is at most
    ``exp(level + rate k + rise |x|)``. By Hoelder's inequality, the rest of a term then takes the ``conjugate`` norm.
    """

    level: float = 0.0
    rate: float = 0.0
    rise: float = 0.0
    conjugate: float = 1.0


def exponential_moments(cost: Blocks, step: Transition, discount: float) -> ExponentialMoments | None:
    """None unless the discount outweighs the rate. The order ``p`` uses up a tenth of what it has to spare."""
    slopes = np.unique(np.concatenate([block.growth.sum(axis=1)[:, 1:] for block in cost]), axis=0)
    if (carried := _until_settled(slopes, step.matrix[1:, 1:])) is None:
        return None
    drifts, loads = carried @ step.matrix[1:, 0], carried @ step.columns
    halves = (loads @ step.weights * loads).sum(axis=-1) / 2
    spare = -math.log(max(discount, FLOAT.epsilon)) - max((drifts + halves)[-2:].mean(axis=0).max(), 0)
    if spare <= 0:
        return None
    excess = spare / max(10 * halves[-2:].max(), spare)
    increments = drifts + (1 + excess) * halves
    rate = max(increments[-2:].mean(axis=0).max(), 0)
    level = np.cumsum(increments - rate, axis=0).max(initial=0)
    return ExponentialMoments(level, rate, np.linalg.norm(carried, axis=-1).max(), 1 + 1 / excess)


def _until_settled(slopes: Array, A: Array) -> Array | None:
    """``slopes @ A^k`` for each ``k``, until they repeat every second step."""
    carried, power = np.stack([slopes, slopes @ A]), A @ A
    with np.errstate(over="ignore", invalid="ignore"):
        while len(carried) < MOST_SETTLING and np.isfinite(carried).all():
            carried, power = np.concatenate([carried, carried @ power]), power @ power
            rounding = 64 * FLOAT.epsilon * abs(carried).max(axis=(0, 2))
            if (abs(carried[-1] - carried[-3]).max(axis=1) <= rounding).all() and np.isfinite(rounding).all():
                return carried
    return None
