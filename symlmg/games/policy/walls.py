"""Flat walls among the scaled controls ``v``: the limits, and the hard edges at which ``J`` jumps or has a kink.

The edges cut the controls into cells, in each of which ``J`` is smooth. A descent or a bound works in one cell: every
hard edge is *held* on one side, and the cell's walls become slabs. They stand a small margin inside the edges, so that
rounding cannot carry a control across one.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.terms import Block
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.trace import TRACE, call, equal, less, maximum, minimum, vector, where

from .lower_bounds import sizes

#: An edge is hard if its blur is at most this many of the passive policy's deviations.
HARD = 1e-11
#: The least margin, in the same units.
MARGIN = 1e-9


class Slab(NamedTuple):
    """``lower <= normal @ v <= upper``."""

    normal: Array
    lower: Any
    upper: Any

    def excess(self, v: Array) -> Any:
        place = self.normal @ v
        return place - minimum(maximum(place, self.lower), self.upper)


def scaled_box(
    field: Field, limits: Array, finite: Array, mean: Array, scale: Array, signs: Array
) -> tuple[Array, Array, tuple[int, ...]]:
    """Limits on ``u`` as lower and upper limits on ``v``, and the limited controls that follow several entries of it.

    ``finite`` says which limits are, and ``signs`` has the signs of ``scale``, with NaN where they are not known.
    """
    lower = np.full(mean.shape, -np.inf, dtype=field.dtype)
    upper = np.full(mean.shape, np.inf, dtype=field.dtype)
    tied = []
    for i in np.flatnonzero(finite.any(axis=0) & signs.any(axis=1)):
        j, *others = np.flatnonzero(signs[i])
        if others or np.isnan(signs[i, j]):
            tied.append(int(i))
            continue
        for end in np.flatnonzero(finite[:, i]):
            box, side = (lower, 1) if (end == 0) == (signs[i, j] > 0) else (upper, -1)
            old = box[..., j : j + 1]
            new = (limits[end, i : i + 1] - mean[..., i : i + 1]) / scale[i, j]
            unset = np.all(old == -side * np.inf)
            box[..., j : j + 1] = new if unset else field.where(field.less(side * old, side * new), new, old)
    return lower, upper, tuple(tied)


def _inverse_length(direction: Array) -> Any:
    """Zero for a direction of no length."""
    return TRACE.reciprocal(TRACE.sqrt(vector([direction @ direction])))[0]


def slabs_of(limits: Array, mean: Array, scale: Array, tied: tuple[int, ...]) -> tuple[Slab, ...]:
    """The limits of the ``tied`` controls, each with a normal of unit length."""
    slabs = []
    for i in tied:
        shrink = _inverse_length(scale[i])
        lower = where(less(0, shrink), (limits[0, i] - mean[i]) * shrink, -np.inf)
        upper = where(less(0, shrink), (limits[1, i] - mean[i]) * shrink, np.inf)
        slabs.append(Slab(scale[i] * shrink, lower, upper))
    return tuple(slabs)


def pushed_into(slabs: Sequence[Slab], v: Array) -> Array:
    """The point after one move straight onto each slab in turn."""
    for slab in slabs:
        v = v - slab.normal * slab.excess(v)
    return v


def penalty(slabs: Sequence[Slab], v: Array, stiffness: float) -> tuple[Any, Array, Array]:
    """For leaving the slabs: a value, its gradient and its Hessian."""
    value, gradient, hessian = 0.0, TRACE.zeros(len(v)), TRACE.zeros((len(v), len(v)))
    for slab in slabs:
        excess = slab.excess(v)
        value = value + stiffness / 2 * excess * excess
        gradient = gradient + slab.normal * (stiffness * excess)
        hessian = hessian + np.outer(slab.normal, slab.normal) * where(equal(excess, 0.0), 0.0, stiffness)
    return value, gradient, hessian


def share_of_step(slabs: Sequence[Slab], epsilon: float, v: Array, step: Array) -> Any:
    """The part of a step that ends just beyond the first wall in its way, where the penalty takes over."""
    share = 1.0
    for slab in slabs:
        beyond, speed = sizes(slab.excess(v + step))[()], sizes(slab.normal @ step)[()]
        allowed = 16 * epsilon * (1 + TRACE.largest(v) + speed)
        meets = equal(slab.excess(v), 0.0) & less(allowed, beyond)
        share = where(meets, minimum(share, 1 - (beyond - allowed) / speed), share)
    return share


def hard_edges(blocks: Iterable[Block], n: int, scale: Array, blur: float = HARD) -> Array:
    """The distinct edges with at most this ``blur`` that the controls can cross, as forms in ``[1, x, u]``.

    Forms that are zero fill the array up, so that similar steps share their code.
    """
    found = []
    for block in blocks:
        present = block.coefficients.any(axis=1, keepdims=True)
        for forms, widths in block.edges(FLOAT):
            lengths = abs(forms[..., 1 + n :] @ scale).sum(axis=-1)
            hard = present & (lengths > 0) & (widths <= blur * lengths)
            found += list(forms[hard] / lengths[hard, None])
    distinct = np.zeros((0, 1 + n + len(scale)))
    for form in found:
        rounding = 64 * FLOAT.epsilon * abs(form) + MARGIN * 1e-6
        if not any((abs(distinct - sign * form) <= rounding).all(axis=1).any() for sign in (1, -1)):
            distinct = np.vstack([distinct, form])
    return np.pad(distinct, [(0, -len(distinct) % 4 if len(distinct) > 2 else 0), (0, 0)])


class Edge(NamedTuple):
    """``offset + normal @ v = 0``, with a normal of unit length. One with no normal is never crossed."""

    normal: Array
    offset: Any
    margin: Any

    def side(self, v: Array) -> Any:
        return where(less(self.offset + self.normal @ v, 0.0), -1.0, 1.0)

    def slab(self, side: Any) -> Slab:
        """The controls on the side where the form has this sign."""
        return Slab(self.normal * side, self.margin - side * self.offset, np.inf)


def edges_at(forms: Array, x: Array, mean: Array, scale: Array, epsilon: float = FLOAT.epsilon) -> tuple[Edge, ...]:
    """The traced ``hard_edges`` at one state."""
    point, edges = vector([1.0, *x, *mean]), []
    for form in forms:
        slopes = form[1 + len(x) :] @ scale
        shrink = _inverse_length(slopes)
        offset = where(less(0, shrink), form @ point * shrink, 1.0)
        rounding = 16 * epsilon * (1 + sizes(form * point).sum() * shrink)
        edges.append(Edge(slopes * shrink, offset, MARGIN + rounding))
    return tuple(edges)


def held(term: Block, scale: Array, level: Callable[[Array], Any], wanted: Any = True) -> Block:
    """A traced term in ``u``, with each hard form replaced by the constant ``level(form)`` where that is ``wanted``."""
    factors = []
    for factor in term.factors:
        forms, intervals = factor.forms.copy(), factor.intervals()
        for i, (form, width) in enumerate(zip(forms[0], factor.widths(TRACE)[0])):
            hard = wanted & less(width, HARD * sizes(form[1:] @ scale).sum())
            if hard is not False:
                constant = _held_between(form, level, *intervals[i][0]) if i in intervals else level(form)
                form[:] = TRACE.where(hard, vector([constant, *TRACE.zeros(len(scale))]), form)
        factors.append(replace(factor, forms=forms))
    return replace(term, factors=tuple(factors))


def _held_between(form: Array, level: Callable[[Array], Any], low: Any, high: Any) -> Any:
    """A constant below, between or above two edges, as the form is."""
    past_low, past_high = (level(vector([form[0] - end, *form[1:]])) for end in (low, high))
    return (low + high) / 2 + (high - low) * where(less(past_low, 0.0), -1.0, where(less(0.0, past_high), 1.0, 0.0))


class Crossings(NamedTuple):
    """The first few ``edges`` that cross a box, and the ``count`` of all that do."""

    edges: tuple[Edge, ...]
    count: Any
    #: How far each side of the box reaches across them all.
    spans: Array

    @classmethod
    def of(cls, edges: Sequence[Edge], center: Array, sides: Array) -> "Crossings":
        """For the box ``center + sides @ y``."""
        kept = np.array([[*TRACE.zeros(len(center)), 1.0, 0.0]] * min(len(center), len(edges), 3), dtype=object)
        count, spans = 0.0, TRACE.zeros(len(center))
        for edge in edges:
            distance = call("fabs", edge.offset + edge.normal @ center)
            crosses = less(distance, sizes(edge.normal @ sides).sum() + edge.margin)
            for k, row in enumerate(kept):
                row[:] = TRACE.where(crosses & equal(count, k), vector([*edge.normal, edge.offset, edge.margin]), row)
            count = count + where(crosses, 1.0, 0.0)
            spans = spans + TRACE.where(crosses, sizes(edge.normal @ sides), 0.0)
        return cls(tuple(Edge(row[:-2], *row[-2:]) for row in kept), count, spans)

    @property
    def are_few(self) -> Any:
        """Whether all that cross are among the ``edges``."""
        return less(self.count, len(self.edges) + 0.5)

    def slabs(self, signs: Array) -> list[Slab]:
        """The walls of the cell with these signs. Where the edges are too many, they leave the whole box open."""
        slabs = [edge.slab(sign) for edge, sign in zip(self.edges, signs)]
        return [
            slab._replace(lower=where(self.are_few & less(k + 0.5, self.count), slab.lower, -np.inf))
            for k, slab in enumerate(slabs)
        ]

    def level(self, signs: Array, center: Array, scale: Array, form: Array) -> Any:
        """For a hard form of the move in ``u`` from the ``center``: a value with its sign throughout that cell."""
        slopes = form[1:] @ scale
        shrink = _inverse_length(slopes)
        level, nearest = form[0], np.inf
        for edge, sign in zip(self.edges, signs):
            turn = where(less(slopes @ edge.normal, 0.0), -shrink, shrink)
            distance = edge.offset + edge.normal @ center
            miss = call("fabs", turn * form[0] - distance) + sizes(slopes * turn - edge.normal).sum()
            same = less(miss, minimum(nearest, 8 * edge.margin))
            level, nearest = where(same, sign / turn, level), where(same, miss, nearest)
        return level
