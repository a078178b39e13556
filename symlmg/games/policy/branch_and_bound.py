"""The global minimum of ``J`` by branch and bound, as one trace for the library and for exported code.

A first descent bounds the region that can hold anything better. That region is halved again and again, depth first,
and a box is dropped once a quadratic below ``J`` shows that it holds nothing better. Wherever such a quadratic points
to a lower value, a new descent starts. In ordinary problems the first box is dropped whole.
"""

import math
from typing import Any, NamedTuple

from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.codegen.ir.predication import predicated
from symlmg.fields import Array
from symlmg.fields.staging import staged
from symlmg.fields.trace import TRACE, call, less, maximum, vector, where

from .box_bounds import Box, floor_of, is_too_long, region, trial_in
from .box_paths import BoxTree, Path
from .lower_bounds import sizes
from .objective import Minimum, Objective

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


class _Region(NamedTuple):
    """The first box. ``faces`` holds the normals of its faces as rows, and ``axes`` is their inverse."""

    center: Array
    extent: Array
    faces: Array
    axes: Array
    slanted: bool

    @classmethod
    def between(cls, low: Array, high: Array, normals: Array | None) -> "_Region":
        faces, axes = (TRACE.eye(len(low)),) * 2 if normals is None else normals
        return cls((low + high) / 2, sizes(faces) @ ((high - low) / 2) + 1e-18, faces, axes, normals is not None)

    def box(self, path: Path, best: Array) -> Box:
        half = TRACE.label(self.extent * path.width, "half_width")
        middle = self.extent * ((2 * path.piece + 1) * path.width - 1)
        center = TRACE.label(self.center + self.axes @ middle, "box_center")
        inverse = self.faces / half[:, None]
        near = less(TRACE.largest(inverse @ (best - center)), 2.0)
        return Box(
            center, self.axes * half, inverse, TRACE.where(near, inverse @ (best - center), 0.0), near, self.slanted
        )


def _target(objective: Objective, best: Minimum, tolerance: Any) -> Any:
    """The value below which another point is better than this one."""
    size = 1 + call("fabs", best.value) + call("fabs", objective.bowl.at(best.point)[0])
    return best.value - tolerance - 64 * objective.epsilon * size


def first_look(emitter: Emitter, objective: Objective, normals: Array | None, iterations: int) -> Found:
    """The search as far as its first box, where ordinary states end. It is far shorter to trace."""
    best = objective.descend(objective.bowl.center, 1.0, iterations)
    low, high, proper = region(emitter, objective, best.point, best.value, 0.0)
    proven = False
    if not objective.has(is_too_long):
        box = _Region.between(low, high, normals).box(BoxTree(len(low), objective.epsilon).root, best.point)
        proven = (
            proper & objective.bowl.resolved & less(_target(objective, best, TOLERANCE), floor_of(objective, box).value)
        )
    return Found(*best, where(proven, 1.0, 0.0), where(proper, 1.0, 0.0))


def search(emitter: Emitter, objective: Objective, normals: Array | None, iterations: int, starts: int) -> Found:
    """At most ``starts`` descents of so many ``iterations``.

    ``normals`` is None or holds two matrices: the normals of the boxes' faces as rows, and its inverse.
    """
    best = objective.descend(objective.bowl.center, 1.0, iterations)
    if starts == 1:
        return Found(*best, 1.0, 1.0)
    low, high, proper = region(emitter, objective, best.point, best.value, 0.0)
    if objective.has(is_too_long):
        return Found(*best, 0.0, where(proper, 1.0, 0.0))
    whole = _Region.between(low, high, normals)
    *point, value, converged, proven = predicated(
        emitter.routine, lambda: _branch_and_bound(objective, whole, best, proper, iterations, starts - 1)
    )
    return Found(
        vector(point), value, converged, where(proven & objective.bowl.resolved, 1.0, 0.0), where(proper, 1.0, 0.0)
    )


@staged
def _branch_and_bound(
    objective: Objective, whole: _Region, best: Minimum, proper: Any, iterations: int, starts: int
) -> tuple[Any, ...]:
    """The parts of the best minimum, and whether every box was ruled out."""
    tree = BoxTree(len(best.point), objective.epsilon)
    path = tree.root
    used = 0.0  # The share of all boxes.
    doubtful = False
    for _restart in TRACE.range(starts):
        if path.depth < 0 or not proper:
            break
        lead = best
        radius = 1e-3
        for _box in TRACE.range(BOXES_PER_START):
            box = whole.box(path, best.point)
            floor = floor_of(objective, box)
            trial = trial_in(objective, box, floor)
            target = _target(objective, best, TOLERANCE + LAST_TOLERANCE * used * used)
            half = whole.extent * path.width
            if trial.value < target:
                lead = Minimum(trial.point, trial.value, 0.0)
                radius = min(TRACE.largest(half), 1.0)
                break
            used = used + 1 / (BOXES_PER_START * starts)
            if not (floor.value > target or objective.is_within_margins(half)):
                axis = _worst_axis(trial.gaps, half)
                if tree.can_halve(path, axis):
                    path = tree.down(path, axis, TRACE.where(TRACE.less(0.0, floor.lowest), 1.0, 0.0))
                    continue
                doubtful = True
            path = tree.onward(path)
            if path.depth < 0:
                break
        if lead.converged < 0.5:
            best = objective.descend(lead.point, radius, iterations)
            if _target(objective, best, TOLERANCE) > lead.value:  # It has ended on the far side of a hard edge.
                best = Minimum(lead.point, lead.value, best.converged)
    return *best.point, best.value, best.converged, path.depth < 0 and not doubtful


def _worst_axis(gaps: Array, half: Array) -> Any:
    """The axis with the largest gap. Where gaps say little, it is the longest."""
    total = sizes(gaps).sum()
    known = less(total, math.inf)
    scores = TRACE.where(known, gaps, 0.0) + half * (where(known, 1e-3 * total + 1e-20, 1.0) / TRACE.largest(half))
    axis, worst = 0.0, scores[0]
    for j, score in enumerate(scores[1:], 1):
        axis = where(less(worst, score), float(j), axis)
        worst = maximum(worst, score)
    return axis
