"""Traced bounds on ``J`` over boxes: the region that holds all its low points, and a floor under it in one box."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.algebra.numeric.term_tables import flat_derivatives
from symlmg.algebra.terms import Block
from symlmg.fields import Array
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import TRACE, call, is_finite, less, maximum, minimum, negate, vector, where

from .factor_bounds import FactoredOnCube, term_on_cube
from .lower_bounds import TINY, PlainOnCube, definite_inverse, least_value, sizes
from .objective import Objective, is_local, is_unbounded
from .search_region import DOUBLINGS, reach
from .walls import Crossings, Slab, held

MOST_MONOMIALS, MOST_CONTROLS = 220, 12
#: How often a region shrinks to what its terms allow, if they have factors.
SHRINKINGS = 4


def is_too_long(term: Block) -> bool:
    """Whether the term has too many controls, or too many monomials in them, for its bound to be written out."""
    controls = int((term.features[0, :, 1:] != 0).any(axis=0).sum())
    long = controls > 4 and math.comb(controls + term.basis.degree, controls) > MOST_MONOMIALS
    return not term.is_quadratic and (long or term.dim > MOST_CONTROLS)


def _on_cube(objective: Objective, term: Block, sides: Array) -> PlainOnCube | FactoredOnCube:
    """A term of the move in ``u``, on the box whose half sides in ``v`` are these columns."""
    matrix = objective.scale @ sides
    local = term.map_forms(lambda forms: np.concatenate([forms[..., :1], forms[..., 1:] @ matrix], axis=-1))
    return term_on_cube(local, 300.0 if objective.epsilon < 1e-10 else 40.0)


def _depth(objective: Objective, term: Block) -> Any:
    """How far a local term can fall below zero; with a polynomial or growth, a generous estimate."""
    if not term.basis.degree and not term.bare.grows:
        peak = term.coefficients[0, 0]
        return call("fabs", peak) if term.is_signed else maximum(-peak, 0.0)
    m = len(objective.mean)
    whole = _on_cube(objective, term, TRACE.eye(m) * 4.0)
    local = whole.bare if isinstance(whole, FactoredOnCube) else whole
    moments = symmetrised((local.rows.T * local.weights) @ local.rows) + TRACE.zeros((1 + m, 1 + m))
    # With no Gaussian, a term is judged about its edges.
    for factor in () if term.rank else whole.term.without_waves().factors:
        for form in factor.edges(TRACE)[0][0] if factor.is_bounded else ():
            moments = moments + np.outer(form, form) * TRACE.reciprocal(vector([form[1:] @ form[1:]]))
    # The spread is the Gaussian's own, however wide, and that of the cube along directions in which it is level.
    level = minimum(np.trace(moments[1:, 1:]) * objective.epsilon**0.5 + 1e-12, 1.0)
    inverse = definite_inverse(moments[1:, 1:] + TRACE.eye(m) * level, TRACE.ones(m) * level)
    spread = inverse - inverse @ inverse * (level * (1 - level))
    peak = spread @ (local.growth[1:] - moments[0, 1:])
    features = local.term.features[0]
    variances = sizes(((features[:, 1:] @ spread) * features[:, 1:]).sum(axis=1))
    extents = sizes(features[:, 0] + features[:, 1:] @ peak) + TRACE.sqrt(variances * term.basis.degree)
    size = polynomials.evaluate(term.basis, sizes(term.coefficients[0]), extents, TRACE)[()]
    return size * call("exp", minimum(local.growth[0] + local.growth[1:] @ peak, local.largest))


def region(emitter: Emitter, objective: Objective, best: Array, value: Any, margin: Any) -> tuple[Array, Array, Any]:
    """The corners of a box outside which ``J`` is above ``value + margin``, and whether there is such a box."""
    bowl, start = objective.bowl, objective.clipped(objective.bowl.center)
    (depth,) = objective.total(start, lambda term: vector([_depth(objective, term)]), 1, is_local)
    offset = best - bowl.center
    rise = offset @ bowl.hessian @ offset / 2 + value - bowl.at(best)[0] + margin
    rounding = 1e-3 + 64 * objective.epsilon * (call("fabs", value) + depth)
    quadratic, radius = bowl.convex & (not objective.has(is_unbounded)), 1.0
    if quadratic is not True:
        radius = reach(emitter, objective, best, value + depth + margin + rounding, quadratic)

    def corners(depth: Any) -> tuple[Array, Array]:
        radii = TRACE.sqrt(sizes(np.diagonal(bowl.inverse) * (2 * (rise + depth + rounding))))
        center = TRACE.where(quadratic, bowl.center, best)
        radii = TRACE.where(quadratic, radii, radius)
        return objective.clipped(center - radii), objective.clipped(center + radii)

    def shrunk(depth: Any) -> tuple[tuple[Any], bool]:
        """Wells that cannot be reached from inside the box do not count."""
        low, high = corners(depth)
        sides = TRACE.eye(len(best)) * ((high - low) / 2)

        def within(term: Block) -> Array:
            return vector([minimum(_depth(objective, term), _on_cube(objective, term, sides).depth)])

        return (minimum(depth, objective.total((low + high) / 2, within, 1, is_local)[0]),), False

    if quadratic is not False and objective.has(is_local) and not objective.has(is_too_long):
        if objective.has(lambda term: not term.is_plain):
            (depth,) = TRACE.iterate("shrinking", SHRINKINGS, (depth,), shrunk, names=["depth"], searches=True)
        else:
            (depth,), _ = shrunk(depth)
    bounded = quadratic | less(radius + TRACE.largest(best - start), 2.0**DOUBLINGS)
    return *corners(depth), bounded & is_finite(value)


class Box(NamedTuple):
    """The points ``center + sides @ y`` with ``|y| <= 1``; ``inverse`` is that of the ``sides``."""

    center: Array
    sides: Array
    inverse: Array
    #: The best point so far as a ``y``, if it is ``near``, and otherwise zero.
    best: Array
    near: Any
    #: Whether it may reach past the limits.
    slanted: bool


class Floor(NamedTuple):
    """A lower bound on ``J`` in a box, which is infinite if the box lies outside the limits."""

    value: Any
    #: The ``y`` that gives it, and the bound's slack on each axis.
    lowest: Array
    slack: Array
    #: The sides of the crossing hard edges on which it lies.
    signs: Array


def _in_cell(objective: Objective, box: Box, signs: Array) -> tuple[Objective, list[Slab]]:
    """The objective in one of the cells into which hard edges cut a box, and that cell's walls."""
    if not objective.edges:
        return objective, []
    crossings = Crossings.of(objective.edges, box.center, box.sides)
    level = partial(crossings.level, signs, box.center, objective.scale)
    cell = objective.altered(lambda term, v: held(term, objective.scale, level, crossings.are_few))
    return cell, crossings.slabs(signs)


def floor_of(objective: Objective, box: Box) -> Floor:
    """The lowest of the floors of the box's cells."""
    center, sides = box.center, box.sides
    crossings = Crossings.of(objective.edges, center, sides)

    def in_cell(signs: Array) -> Floor:
        cell, walls = _in_cell(objective, box, signs)
        if box.slanted:
            walls += map(Slab, TRACE.eye(len(center)), objective.lower, objective.upper)
        return Floor(*_smooth_floor(cell, box, [*walls, *objective.slabs]), signs)

    def next_cell(signs: Array, done: Any, *lowest: Any) -> tuple[tuple[Any, ...], Any]:
        floor = in_cell(signs)
        lower = less(done, 0.5) & negate(less(lowest[0], floor.value)) & less(-math.inf, lowest[0])
        floor = floor._replace(value=maximum(-math.inf, floor.value))  # NaN bounds nothing.
        lowest = tuple(TRACE.where(lower, new, old)[()] for new, old in zip(floor, lowest))
        # The signs count in binary, over as many edges as cross.
        signs, carry = signs.copy(), True
        for k, sign in enumerate(signs):
            flips = carry & crossings.are_few & less(k + 0.5, crossings.count)
            signs[k] = where(flips, -sign, sign)
            carry = carry & (negate(flips) | less(sign, 0.0))
        finished = carry | less(0.5, done)
        return (signs, where(finished, 1.0, 0.0), *lowest), finished

    signs, zeros = TRACE.ones(len(crossings.edges)), TRACE.zeros(len(center))
    if not objective.edges:
        return in_cell(signs)
    state = (signs, 0.0, *Floor(math.inf, zeros, zeros, signs))
    names = ("sign", "done", "floor_value", "lowest", "slack", "lowest_sign")
    return Floor(
        *TRACE.iterate("cell", 2 ** len(signs), state, next_cell, names=names, near=[*center], searches=True)[2:]
    )


def _smooth_floor(objective: Objective, box: Box, walls: list[Slab]) -> tuple[Any, Array, Array]:
    center, sides = box.center, box.sides
    m, bowl = len(center), objective.bowl
    upper, form = np.triu_indices(1 + m), TRACE.zeros((1 + m, 1 + m))
    form[upper] = objective.total(
        center, lambda term: _on_cube(objective, term, sides).below(box.best, box.near)[upper], len(upper[0])
    )
    value, gradient = bowl.at(center)
    form[0] += np.concatenate([[2 * value], gradient @ sides])
    form[1:, 1:] += sides.T @ bowl.hessian @ sides
    slabs, outside = [], False
    for normal, low, high in walls:
        if (low, high) != (-np.inf, np.inf):
            radius, middle = sizes(normal @ sides).sum(), normal @ center
            low, high = maximum(-radius, low - middle), minimum(radius, high - middle)
            outside = outside | less(high + 4 * objective.epsilon * call("fabs", middle), low)
            slabs.append((normal @ sides, (low + high) / 2, maximum((high - low) / 2, 1e-3 * radius + 1e-30)))
    floor, lowest, slack = least_value(symmetrised(form), slabs)
    return where(outside, np.inf, floor - 8 * objective.epsilon * call("fabs", value)), lowest, slack


class Trial(NamedTuple):
    """The point that a floor suggests, ``J`` there, and each axis's share in how far the floor lies below it."""

    point: Array
    value: Any
    gaps: Array


def trial_in(objective: Objective, box: Box, floor: Floor) -> Trial:
    center, sides = box.center, box.sides
    cell, walls = _in_cell(objective, box, floor.signs)
    point = objective.within(walls, center + sides @ floor.lowest)
    y = box.inverse @ (point - center)

    def evaluate(term: Block) -> Array:
        local, lifted = _on_cube(objective, term, sides), vector([1.0, *y])
        (value,) = flat_derivatives(local.term, y, (0,))
        return vector([value, *local.blame() * (value - lifted @ local.below(box.best, box.near) @ lifted / 2)])

    value, *gaps = cell.total(center, evaluate, 1 + len(y))
    value = objective.value(point) if objective.edges else value + objective.bowl.at(point)[0]
    shares = vector(gaps) + floor.slack
    if objective.edges:
        # The edges that cross the box take the blame for the rest, and for all if they are too many to tell its cells.
        crossings = Crossings.of(objective.edges, center, sides)
        rest = maximum(value - floor.value - shares.sum(), 0.0) / (crossings.spans.sum() + TINY)
        shares = TRACE.where(crossings.are_few, shares + crossings.spans * rest, crossings.spans)
    return Trial(point, value + objective.penalty(point)[0], shares)


def widths_in(objective: Objective, center: Array, sides: Array) -> Array:
    """For each side of a box, the eighth powers of how many widths it spans of the terms that show there, summed."""

    def evaluate(term: Block) -> Array:
        squares = _on_cube(objective, term, sides).squared_widths()
        return squares * squares * squares * squares

    return objective.total(center, evaluate, len(sides), is_local)
