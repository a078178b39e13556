"""The global minimum of ``J`` by branch and bound, as one trace for the library and for exported code.

A first descent bounds the region that can hold anything better. That region is halved again and again, depth first,
and a box is dropped once a quadratic below ``J`` shows that it holds nothing better. Wherever such a quadratic points
to a lower value, a new descent starts. In ordinary problems the first box is dropped whole.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.algebra.numeric.term_tables import flat_derivatives
from symlmg.algebra.terms import Block
from symlmg.fields import Array
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import TRACE, call, equal, is_finite, less, maximum, minimum, negate, vector, where
from symlmg.optimise.box_newton import descend

from .box_paths import Path
from .lower_bounds import Relaxed, definite_inverse, least_value, sizes
from .objective import Objective, is_quadratic, is_smooth, mapped
from .search_region import DOUBLINGS, reach

#: The most boxes between one descent and the next.
BOXES_PER_START = 256
#: How much lower than the answer ``J`` may be elsewhere: at first, and when the last box has been used.
TOLERANCE, LAST_TOLERANCE = 1e-7, 0.02
MOST_MONOMIALS, MOST_CONTROLS = 220, 12


def usual_starts(controls: int) -> int:
    return {1: 17, 2: 129, 3: 1025, 4: 4097}.get(controls, 33 if controls <= 8 else 2)


class Found(NamedTuple):
    point: Array
    value: Any
    #: One or zero: whether the descent converged, whether all else is ruled out, and whether ``J`` has a minimum.
    converged: Any
    proven: Any
    proper: Any


def _is_too_long(term: Block) -> bool:
    """Whether the term has too many controls, or too many monomials in them, for its bound to be written out."""
    controls = int((term.features[0, :, 1:] != 0).any(axis=0).sum())
    long = controls > 4 and math.comb(controls + term.basis.degree, controls) > MOST_MONOMIALS
    return not is_quadratic(term) and (long or term.dim > MOST_CONTROLS)


def on_cube(objective: Objective, term: Block, edges: Array) -> Relaxed:
    """A term of the move in ``u``, on the box whose half edges in ``v`` are these columns."""
    matrix = objective.scale @ edges
    local = mapped(term, lambda forms: np.concatenate([forms[..., :1], forms[..., 1:] @ matrix], axis=-1))
    return Relaxed(local, 300.0 if objective.epsilon < 1e-10 else 40.0)


def _depth(objective: Objective, term: Block) -> Any:
    """How far a Gaussian term can fall below zero; with a polynomial or growth, a generous estimate."""
    if not term.basis.degree and not term.growth.shape[1]:
        return maximum(-term.coefficients[0, 0], 0.0)
    m = len(objective.mean)
    local = on_cube(objective, term, TRACE.eye(m) * 4.0)
    rows, features = local.rows, local.term.features[0]
    moments = symmetrised((rows.T * local.weights) @ rows)
    # The spread is the Gaussian's own, however wide, and that of the cube along directions in which it is level.
    level = minimum(np.trace(moments[1:, 1:]) * objective.epsilon**0.5 + 1e-12, 1.0)
    inverse = definite_inverse(moments[1:, 1:] + TRACE.eye(m) * level, TRACE.ones(m) * level)
    spread = inverse - inverse @ inverse * (level * (1 - level))
    peak = spread @ (local.growth[1:] - moments[0, 1:])
    variances = sizes(((features[:, 1:] @ spread) * features[:, 1:]).sum(axis=1))
    extents = sizes(features[:, 0] + features[:, 1:] @ peak) + TRACE.sqrt(variances * term.basis.degree)
    size = polynomials.evaluate(term.basis, sizes(term.coefficients[0]), extents, TRACE)[()]
    return size * call("exp", minimum(local.growth[0] + local.growth[1:] @ peak, local.largest))


def region(emitter: Emitter, objective: Objective, best: Array, value: Any, margin: Any) -> tuple[Array, Array, Any]:
    """The corners of a box outside which ``J`` is above ``value + margin``, and whether there is such a box."""
    bowl, has_smooth = objective.bowl, objective.has(is_smooth)
    gaussian, start = (lambda term: bool(term.rank)), objective.clipped(bowl.center)
    (depth,) = objective.total(start, lambda term: vector([_depth(objective, term)]), 1, gaussian)
    offset = best - bowl.center
    rise = offset @ bowl.hessian @ offset / 2 + value - bowl.at(best)[0] + margin
    rounding = 1e-3 + 64 * objective.epsilon * call("fabs", value)
    quadratic, radius = bowl.convex & (not has_smooth), 1.0
    if quadratic is not True:
        radius = reach(emitter, objective, best, value + depth + margin + rounding, quadratic)

    def corners(depth: Any) -> tuple[Array, Array]:
        radii = TRACE.sqrt(sizes(np.diagonal(bowl.inverse) * (2 * (rise + depth + rounding))))
        center, radii = TRACE.where(quadratic, bowl.center, best), TRACE.where(quadratic, radii, radius)
        return objective.clipped(center - radii), objective.clipped(center + radii)

    # Wells that cannot be reached from inside that box do not count.
    low, high = corners(depth)
    edges = TRACE.eye(len(best)) * ((high - low) / 2)

    def depth_within(term: Block) -> Array:
        return vector([minimum(_depth(objective, term), on_cube(objective, term, edges).depth)])

    if not objective.has(_is_too_long):
        (depth,) = objective.total((low + high) / 2, depth_within, 1, gaussian)
    return *corners(depth), (quadratic | less(radius + TRACE.largest(best - start), 2.0**DOUBLINGS)) & is_finite(value)


def floor_of(
    objective: Objective, center: Array, edges: Array, best: Array, near: Any, slanted: bool
) -> tuple[Any, Array, Array, Any]:
    """For the box ``center + edges @ y``: a lower bound on ``J``, the ``y`` that gives it, the bound's slack on each
    axis, and whether the box lies outside the limits. ``best`` is the best point so far, as a ``y``."""
    m, bowl = len(center), objective.bowl
    upper, form = np.triu_indices(1 + m), TRACE.zeros((1 + m, 1 + m))
    form[upper] = objective.total(
        center, lambda term: on_cube(objective, term, edges).below(best, near)[upper], len(upper[0])
    )
    value, gradient = bowl.at(center)
    form[0] += np.concatenate([[2 * value], gradient @ edges])
    form[1:, 1:] += edges.T @ bowl.hessian @ edges
    limits = list(zip(TRACE.eye(m), objective.lower, objective.upper)) if slanted else []
    slabs, outside = [], False
    for normal, low, high in (*limits, *objective.slabs):
        if (low, high) != (-np.inf, np.inf):
            radius, middle = sizes(normal @ edges).sum(), normal @ center
            low, high = maximum(-radius, low - middle), minimum(radius, high - middle)
            outside = outside | less(high + 4 * objective.epsilon * call("fabs", middle), low)
            slabs.append((normal @ edges, (low + high) / 2, maximum((high - low) / 2, 1e-3 * radius + 1e-30)))
    floor, lowest, slack = least_value(symmetrised(form), slabs)
    return floor - 8 * objective.epsilon * call("fabs", value), lowest, slack, outside


def widths_in(objective: Objective, center: Array, edges: Array) -> Array:
    """For each edge of a box, the eighth powers of how many widths it spans of the terms that show there, summed."""

    def evaluate(term: Block) -> Array:
        relaxed = on_cube(objective, term, edges)
        squares = relaxed.weights @ (relaxed.spans * relaxed.spans) + TRACE.zeros(len(edges))
        size = (call("fabs", relaxed.constant) + relaxed.variation) * relaxed.high
        return squares * squares * squares * squares * where(less(1e-10, size), 1.0, 0.0)

    return objective.total(center, evaluate, len(edges), lambda term: bool(term.rank))


def _descent(emitter: Emitter, objective: Objective, iterations: int, start: Array, radius: Any) -> tuple[Any, ...]:
    near, limits = (next(iter(emitter.routine.graph.nodes.values())),), (objective.lower, objective.upper)
    return descend(
        objective.derivatives, start, radius, *limits, iterations, objective.epsilon, near=near, searches=True
    )


def _target(objective: Objective, point: Array, value: Any, tolerance: Any) -> Any:
    """The value below which another point is better than this one."""
    size = 1 + call("fabs", value) + call("fabs", objective.bowl.at(point)[0])
    return value - tolerance - 64 * objective.epsilon * size


def first_look(emitter: Emitter, objective: Objective, normals: Any, iterations: int) -> Found:
    """The search as far as its first box, where ordinary states end. It is far shorter to trace."""
    point, value, converged = _descent(emitter, objective, iterations, objective.bowl.center, 1.0)
    low, high, proper = region(emitter, objective, point, value, 0.0)
    proven = False
    if not objective.has(_is_too_long):
        faces, axes = (TRACE.eye(len(point)),) * 2 if normals is None else normals
        center, half = (low + high) / 2, sizes(faces) @ ((high - low) / 2) + 1e-18
        best = faces @ (point - center) / half
        close = less(TRACE.largest(best), 2.0)
        floor = floor_of(objective, center, axes * half, TRACE.where(close, best, 0.0), close, normals is not None)[0]
        proven = proper & objective.bowl.resolved & less(_target(objective, point, value, TOLERANCE), floor)
    return Found(point, value, converged, where(proven, 1.0, 0.0), where(proper, 1.0, 0.0))


def search(emitter: Emitter, objective: Objective, normals: Any, iterations: int, starts: int) -> Found:
    """At most ``starts`` descents of so many ``iterations``.

    ``normals`` is None or holds two matrices: the normals of the boxes' faces as rows, and its inverse.
    """
    m, bowl = len(objective.mean), objective.bowl
    point, value, converged = _descent(emitter, objective, iterations, bowl.center, 1.0)
    if starts == 1:
        return Found(point, value, converged, 1.0, 1.0)
    low, high, proper = region(emitter, objective, point, value, 0.0)
    if objective.has(_is_too_long):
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
            floor, lowest, slack, outside = floor_of(objective, center, edges, best, close, normals is not None)
            trial = objective.clipped(center + edges @ lowest)
            found, gaps = _gaps(objective, center, edges, best, close, faces @ (trial - center) / half)
            found = found + bowl.at(trial)[0] + objective.penalty(trial)[0]

            target = _target(objective, point, value, TOLERANCE + LAST_TOLERANCE * (used / most) * (used / most))
            improves = active & less(found, target)
            axis, widest = _worst_axis(gaps + slack, half, width)
            dropped = outside | less(target, floor)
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
        result = _descent(emitter, objective, iterations, lead, where(improved, radius, 1e-3))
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


def _gaps(objective: Objective, center: Array, edges: Array, best: Array, near: Any, y: Array) -> tuple[Any, Array]:
    """The terms' sum at ``y``, and each axis's share in how far their quadratics lie below it."""
    point = vector([1.0, *y])

    def evaluate(term: Block) -> Array:
        relaxed = on_cube(objective, term, edges)
        (value,) = flat_derivatives(relaxed.term, y, (0,))
        return vector([value, *relaxed.blame() * (value - point @ relaxed.below(best, near) @ point / 2)])

    found = objective.total(center, evaluate, 1 + len(y))
    return found[0], found[1:]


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
