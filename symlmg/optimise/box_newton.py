"""Newton's method in a box, with no branches, so that it runs in vector lanes and in exported code alike.

Variables are scaled so that one is a typical move. Where the curvature is negative the step goes down that
direction, so the search never stops at a maximum or a saddle.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symlmg.fields import Array
from symlmg.fields.linalg import back_substitute
from symlmg.fields.trace import TRACE, call, less, maximum, minimum, negate, where

#: Traced value, gradient and Hessian at a point.
Objective = Callable[[Array], tuple[Any, Array, Array]]


def clipped(point: Array, lower: Array, upper: Array) -> Array:
    return np.array([minimum(maximum(x, low), high) for x, low, high in zip(point, lower, upper)], dtype=object)


def held_by_limits(point: Array, gradient: Array, lower: Array, upper: Array) -> list[Any]:
    """For each variable, whether it lies on a limit that its slope presses it against."""
    return [
        negate(less(low, x)) & less(0, g) | negate(less(x, high)) & less(g, 0) | negate(less(low, high))
        for x, g, low, high in zip(point, gradient, lower, upper)
    ]


def _direction(gradient: Array, hessian: Array, free: list[Any], radius: Any, escapes: bool) -> Array:
    size = len(gradient)
    work = hessian.copy()
    slopes = np.array([where(f, g, 0.0) for f, g in zip(free, gradient)], dtype=object)
    moves = TRACE.zeros(size)
    for i, j in np.ndindex(size, size):
        work[i, j] = where(free[i] & free[j], hessian[i, j], float(i == j))
    for i in range(size):
        flat = less(work[i, i], 1e-9)
        inverse = 1 / where(flat, maximum(-work[i, i], 0.1), work[i, i])
        escape = where(less(0, slopes[i]), -radius, radius)
        moves[i] = where(escapes and less(work[i, i], -1e-9), escape, 0.0) - slopes[i] * inverse
        row = work[i, i + 1 :] * inverse
        work[i + 1 :, i + 1 :] -= np.outer(row, work[i, i + 1 :])
        slopes[i + 1 :] -= row * slopes[i]
        work[i, i + 1 :] = row
    step = back_substitute(work, moves[:, None])[:, 0]
    return step * (radius / maximum(TRACE.largest(step), radius))


def descend(
    objective: Objective,
    start: Array,
    radius: Any,
    lower: Array,
    upper: Array,
    iterations: int,
    epsilon: float,
    escapes: bool = True,
    *,
    near: Sequence[Any] = (),
    searches: bool = False,
    share: Callable[[Array, Array], Any] = lambda point, step: 1.0,
) -> tuple[Array, Any, Any]:
    """A local minimum, its value, and one if the search converged. ``radius`` bounds the first step.

    ``near`` and ``searches`` are as for ``TRACE.iterate``. ``share`` gives the part of a step that may be taken.
    """
    tolerance = epsilon**0.5

    def body(point: Array, value: Any, step: Array, gain: Any, radius: Any, done: Any) -> tuple[tuple[Any, ...], Any]:
        trial = TRACE.label(clipped(point + step * share(point, step), lower, upper), "trial")
        found, gradient, hessian = objective(trial)
        running = less(done, 0.5)
        better = running & less(found - 8 * epsilon * call("fabs", found), value)
        size = TRACE.largest(step)
        radius = where(running, where(better, maximum(radius, 3 * size), size / 4), radius)
        free = [negate(held) for held in held_by_limits(trial, gradient, lower, upper)]
        newton = _direction(gradient, hessian, free, radius, escapes)
        step = TRACE.where(running, TRACE.where(better, newton, step / 4), step)
        gain = where(running, where(better, -(gradient @ newton), gain / 4), gain)
        point, value = TRACE.where(better, trial, point), where(better, found, value)
        size, extent = TRACE.largest(step), TRACE.largest(point)
        # In a narrow well, even a short step can still gain much.
        settled = less(gain, 16 * epsilon * (1 + call("fabs", value))) | less(size, 2 * epsilon * extent)
        finished = less(size, tolerance * (1 + extent * epsilon**0.25)) & (settled | (not searches))
        return (point, value, step, gain, radius, where(finished, 1.0, 0.0)), finished

    state = (clipped(start, lower, upper), np.inf, TRACE.zeros(len(start)), 0.0, radius, 0.0)
    names = ("best", "best_value", "move", "gain", "radius", "done")
    point, value, step, _, _, done = TRACE.iterate(
        "iteration", iterations, state, body, names=names, near=(*lower, radius, *near), searches=searches
    )
    # The last step is too small to show in the value, but it squares the error.
    return clipped(point + step * done, lower, upper), value, done
