"""When rounding has spoilt a pass, so that it must be run again."""

from typing import Any

import numpy as np

from symlmg.errors import LimitError
from symlmg.fields import FLOAT, Array

from .kalman_passes import Pass, Start
from .readings import Stacks

#: A prediction this many times the readings' size leaves them too few digits.
SWAMPING = 2.0**30
#: The most steps, times the cube of the states and sensors, that are done again with more digits.
MOST_WORK = 2e6
#: The same where float64 is already right to a small share of each deviation.
LITTLE_WORK = 5e4


def digits_needed(found: Pass, stacks: Stacks, y: Array) -> int:
    """Zero, unless float64 has lost a reading or cannot tell which variances are infinite."""
    if found.arithmetic.field is not FLOAT or not len(y):
        return 0
    width, history = found.start.width, found.history
    if (ratio := _swamping(found, stacks, y)) > SWAMPING:
        digits = 30 + 2 * int(min(np.log10(ratio), 620))
        cause = f"A prediction is {ratio:.0e} times the size of the readings, so float64 loses them"
        remedy = "Start afresh after a long gap or from a nearer mean"
    elif width.is_used and any(map(width.is_unclear, (history.variances, history.covs.diagonal(0, -2, -1)))):
        digits, cause = 30, "An infinite variance shrinks unseen until float64 cannot tell it from a finite one"
        remedy = "Give the stable states a finite variance"
    else:
        return 0
    if _work(stacks, y) > MOST_WORK:
        raise LimitError(f"{cause}, and y is too long to filter again at once. {remedy}, or pass field={digits}.")
    return digits


def _work(stacks: Stacks, y: Array) -> int:
    return y.shape[0] * y.shape[1] * sum(stacks.C.shape[1:]) ** 3


def is_quick_to_redo(stacks: Stacks, y: Array) -> bool:
    return _work(stacks, y) <= LITTLE_WORK


def balanced_start(found: Pass) -> Start | None:
    """An infinite prior in the states' own units, if those are far apart, since the smoother's links then lose digits.

    Where the readings close every open direction, the smoothed states do not depend on the prior's shape.
    """
    start, history = found.start, found.history
    if found.arithmetic.field is not FLOAT or not start.width.is_used:
        return None
    is_open = start.factor.diagonal() > start.width.threshold
    if ((history.variances > start.width.threshold).sum(axis=(0, 2)) != is_open.sum()).any():
        return None
    variances = history.covs.diagonal(0, -2, -1)
    units = np.where(variances < start.width.threshold, variances, 0).max(axis=(0, 1)) * is_open
    if not units.any() or units.max() < 1e4 * units[units > 0].min():
        return None
    shares = np.clip(np.where(units > 0, units / units.max(), 1), 2.0**-90, 1)
    return start._replace(factor=start.factor * shares)


def _swamping(found: Pass, stacks: Stacks, y: Array) -> float:
    """How far a prediction was off, where an unstable mode runs through a long gap or a wide prior has a far mean."""
    if found.contradictions is not None:
        return 0
    misses = found.last.misses
    W, V = (np.sqrt(abs(stack.diagonal(0, 1, 2))).max(axis=0) for stack in (stacks.W, stacks.V))
    scales = V + abs(stacks.C).max(axis=0) @ W
    if misses.max() <= SWAMPING * scales.min():
        return 0
    scales = scales + np.fmax.reduce(abs(FLOAT.array(y)), initial=0)
    return (misses / np.where(scales > 0, scales, np.inf)).max()


def unseen_width(found: Pass) -> Any:
    """Zero, or a variance between those of what the sensors see and of a very wide direction that they never see.

    With a ``ratio`` between those deviations, rounding costs the tolerance times that ratio. To keep the two apart, as
    for an infinite prior, costs one part in the ratio.
    """
    arithmetic, history = found.arithmetic, found.history
    if not arithmetic.epsilon or arithmetic.field.exact or found.start.width.is_used or not len(history.covs):
        return 0
    n, field = history.covs.shape[-1], arithmetic.field
    variances = history.covs[: 2 * n][-1].diagonal(0, 1, 2)
    terms, seen = variances @ (found.model.C[-1] ** 2).T, history.variances[n:]
    with np.errstate(over="ignore"):
        squared_ratio = (terms / np.where(seen > 0, seen, np.inf).min(axis=0, initial=np.inf)).max()
    if not squared_ratio * arithmetic.tolerance > 1:
        return 0
    return field.element(variances.max() * squared_ratio ** (-2 / 3))


def starts_alike(first: Pass, second: Pass) -> bool:
    """Rounding takes some steps to grow, so until then two passes that are both sound agree."""
    steps = first.history.covs.shape[-1] + 2
    ours, theirs = first.history.variances[:steps], second.history.variances[:steps]
    return bool((abs(ours - theirs) <= 1e-9 * ours).all())
