"""The global minimum of ``J`` by branch and bound, as one trace for the library and for exported code.

A first descent bounds the region that can hold anything better. That region is halved again and again, depth first,
and a box is dropped once a quadratic below ``J`` shows that it holds nothing better. Wherever such a quadratic points
to a lower value, a new descent starts. In ordinary problems the first box is dropped whole.
"""

import math
from typing import Any, NamedTuple

from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.fields import Array
from symlmg.fields.trace import TRACE, call, equal, less, minimum, negate, where

from .box_bounds import floor_of, is_too_long, region, trial_in
from .box_paths import Path
from .lower_bounds import sizes
from .objective import Objective

#: The most boxes between one descent and the next.
BOXES_PER_START = 256
#: How much lower than the answer ``J`` may be elsewhere: at first, and when the last box has been used.
TOLERANCE, LAST_TOLERANCE = 1e-7, 0.02


def usual_starts(controls: int) -> int:
    return {1: 17, 2: 129, 3: 1025, 4: 4097}.get(controls, 33 if controls <= 8 else 2)


class Found(NamedTuple):
    point: Array
    value: Any
    #: One or zero: whether the descent converged, whether all else is ruled out, and whether ``J`` has a minimum.
    converged: Any
    proven: Any
    proper: Any

    @classmethod
    def of(cls, rows: Array) -> "Found":
        """For many states, from rows that hold the parts end to end."""
        return cls(rows[:, :-4], *rows[:, -4:].T)


def _target(objective: Objective, point: Array, value: Any, tolerance: Any) -> Any:
    """The value below which another point is better than this one."""
    size = 1 + call("fabs", value) + call("fabs", objective.bowl.at(point)[0])
    return value - tolerance - 64 * objective.epsilon * size


def first_look(emitter: Emitter, objective: Objective, normals: Any, iterations: int) -> Found:
    """The search as far as its first box, where ordinary states end. It is far shorter to trace."""
    point, value, converged = objective.descend(objective.bowl.center, 1.0, iterations)
    low, high, proper = region(emitter, objective, point, value, 0.0)
    proven = False
    if not objective.has(is_too_long):
        faces, axes = (TRACE.eye(len(point)),) * 2 if normals is None else normals
        center, half = (low + high) / 2, sizes(faces) @ ((high - low) / 2) + 1e-18
        best = faces @ (point - center) / half
        close = less(TRACE.largest(best), 2.0)
        floor = floor_of(
            objective, center, axes * half, TRACE.where(close, best, 0.0), close, normals is not None
        ).value
        proven = proper & objective.bowl.resolved & less(_target(objective, point, value, TOLERANCE), floor)
    return Found(point, value, converged, where(proven, 1.0, 0.0), where(proper, 1.0, 0.0))


def search(emitter: Emitter, objective: Objective, normals: Any, iterations: int, starts: int) -> Found:
    """At most ``starts`` descents of so many ``iterations``.

    ``normals`` is None or holds two matrices: the normals of the boxes' faces as rows, and its inverse.
    """
    m, bowl = len(objective.mean), objective.bowl
    point, value, converged = objective.descend(bowl.center, 1.0, iterations)
    if starts == 1:
        return Found(point, value, converged, 1.0, 1.0)
    low, high, proper = region(emitter, objective, point, value, 0.0)
    if objective.has(is_too_long):
        return Found(point, value, converged, 0.0, where(proper, 1.0, 0.0))
    faces, axes = (TRACE.eye(m),) * 2 if normals is None else normals
    extent = sizes(faces) @ ((high - low) / 2) + 1e-18
    tree, most = Path(m, objective.epsilon), BOXES_PER_START * (starts - 1)

    def goes_on(path: tuple[Any, ...], used: Any) -> Any:
        return less(-0.5, path[-1]) & less(used + 0.5, float(most)) & proper

    def explore(point: Array, value: Any, converged: Any, *state: Any) -> tuple[tuple[Any, ...], Any]:
        def visit(lead: Array, radius: Any, used: Any, doubt: Any, *path: Any) -> tuple[tuple[Any, ...], Any]:
            active, (index, width, _, depth) = goes_on(path, used) & equal(radius, 0.0), path
            half = TRACE.label(extent * width, "half_width")
            center = TRACE.label((low + high) / 2 + axes @ (extent * ((2 * index + 1) * width - 1)), "box_center")
            best, edges = faces @ (point - center) / half, axes * half
            close = less(TRACE.largest(best), 2.0)
            best = TRACE.where(close, best, 0.0)
            floor, lowest, *_ = bound = floor_of(objective, center, edges, best, close, normals is not None)
            trial, found, gaps = trial_in(objective, center, edges, faces / half[:, None], best, close, bound)

            target = _target(objective, point, value, TOLERANCE + LAST_TOLERANCE * (used / most) * (used / most))
            improves = active & less(found, target)
            axis, widest = _worst_axis(gaps, half, width)
            dropped = less(target, floor)
            stuck = negate(dropped) & (less(widest, tree.narrowest) | less(tree.deepest - 0.5, depth))
            moves = active & negate(improves)
            deeper = tree.down(path, axis, TRACE.where(TRACE.less(0.0, lowest), 1.0, 0.0))
            splits = moves & negate(dropped | stuck)
            path = tree.onward(_either(splits, deeper, path), moves & (dropped | stuck))
            radius = where(improves, minimum(TRACE.largest(half), 1.0), radius)
            used, doubt = where(moves, used + 1, used), where(moves & stuck, 1.0, doubt)
            state = (TRACE.where(improves, trial, lead), radius, used, doubt, *path)
            return state, negate(goes_on(path, used) & equal(radius, 0.0))

        active = goes_on(state[2:], state[0])
        names = ("lead", "lead_radius", "boxes", "doubt", "piece", "width", "path", "level")
        lead, radius, *place = TRACE.iterate(
            "box", BOXES_PER_START, (point, 0.0, *state), visit, names=names, searches=True
        )
        improved = less(0.0, radius)
        result = objective.descend(lead, where(improved, radius, 1e-3), iterations)
        champion = _either(active & (improved | less(converged, 0.5)), result, (point, value, converged))
        return (*champion, *place), negate(goes_on(tuple(place[2:]), place[0]))

    names = ("champion", "champion_value", "converged", "boxes", "doubt", "piece", "width", "path", "level")
    state = (point, value, converged, 0.0, 0.0, *tree.start)
    point, value, converged, _, doubt, *path = TRACE.iterate(
        "start", starts - 1, state, explore, names=names, searches=True
    )
    proven = where(less(path[-1], -0.5) & bowl.resolved, 1 - doubt, 0.0)
    return Found(point, value, converged, proven, where(proper, 1.0, 0.0))


def _either(condition: Any, then: tuple[Any, ...], otherwise: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(TRACE.where(condition, new, old)[()] for new, old in zip(then, otherwise))


def _worst_axis(gaps: Array, half: Array, width: Array) -> tuple[Any, Any]:
    """The axis with the largest gap, and its width. Where gaps say little, it is the longest."""
    total = sizes(gaps).sum()
    known = less(total, math.inf)
    scores = TRACE.where(known, gaps, 0.0) + half * (where(known, 1e-3 * total + 1e-20, 1.0) / TRACE.largest(half))
    axis, worst, widest = 0.0, scores[0], width[0]
    for j in range(1, len(gaps)):
        worse = less(worst, scores[j])
        axis, worst, widest = (
            where(worse, float(j), axis),
            where(worse, scores[j], worst),
            where(worse, width[j], widest),
        )
    return axis, widest
