"""How many deviations a step's segment keeps from a convex piece, and the penalty for that.

A *gap* is how far a point is outside one face. A segment misses a piece exactly if some positive mix of its gaps is
positive at both ends. So the chance that any one mix is negative at an end bounds the chance of touching, and a thin
wall cannot be stepped over. The best mix of one or two faces is taken, which in the plane is the best of all.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.chances import normal
from symlmg.fields import Array, Field

#: In deviations, the rounding of the choice between a segment's ends.
ROUNDED = 0.1
#: Two faces whose gaps have a squared correlation this close to one make no corner.
PARALLEL = 1e-6
#: Further inside than this, the penalty goes on as a parabola.
DEEP = -6.0
#: A segment's first end need not count as further than this many deviations.
CLEAR = 10.0


class Clearance(NamedTuple):
    #: Negative if the mean segment touches.
    deviations: Any
    #: Where on the segment it is least, from zero to one.
    share: Any
    #: Its slope in each face's gap there.
    mix: Array


def _from_face(first: Any, last: Any, variance: Any, field: Field) -> tuple[Any, Any, Any]:
    inverse = 1 / field.sqrt(variance)[()]
    half = (last - first) * inverse / 2
    root = field.sqrt(half * half + ROUNDED**2)[()]
    return first * inverse + half - root + ROUNDED, (1 - half / root) / 2, inverse


def _from_corner(first: Array, last: Array, cov: Array, field: Field) -> tuple[Any, Any, list[Any]]:
    """Minus infinity unless the corner of these two faces is what the segment is nearest to, or least far past."""
    (a, b), (_, c) = cov
    determinant, move = a * c - b * b, last - first
    inverse = 1 / field.maximum(determinant, PARALLEL * a * c)[()]

    def solved(gaps: Array) -> list[Any]:
        return [(c * gaps[0] - b * gaps[1]) * inverse, (a * gaps[1] - b * gaps[0]) * inverse]

    turn = solved(move)
    free = -(turn[0] * first[0] + turn[1] * first[1]) / (turn[0] * move[0] + turn[1] * move[1] + 1e-30)
    share = field.minimum(field.maximum(free, 0.0), 1.0)[()]
    nearest = first + move * share
    pull = solved(nearest)
    length = field.sqrt(field.maximum(pull[0] * nearest[0] + pull[1] * nearest[1], 1e-30))[()]
    outside = field.less(0, field.minimum(*pull))[()]
    inside = field.less(field.maximum(field.maximum(*pull), free * (free - 1)), 0)[()]
    signed = field.where(outside, length, -length)[()]
    counts = (outside | inside) & field.less(PARALLEL * a * c, determinant)[()]
    return field.where(counts, signed, -np.inf)[()], share, [part / signed for part in pull]


def clearance(first: Array, last: Array, cov: Array, field: Field) -> Clearance:
    """From the gaps (faces, ...) at a segment's ends, and their covariance (faces, faces, ...)."""
    faces, options = range(len(first)), []
    for i in faces:
        deviations, share, slope = _from_face(first[i], last[i], cov[i, i], field)
        options.append([deviations, share, *(slope if j == i else 0.0 for j in faces)])
    for pair in map(list, itertools.combinations(faces, 2)):
        deviations, share, slopes = _from_corner(first[pair], last[pair], cov[np.ix_(pair, pair)], field)
        options.append([deviations, share, *(slopes[pair.index(j)] if j in pair else 0.0 for j in faces)])
    best = options[0]
    for option in options[1:]:
        is_better = field.less(best[0], option[0])
        best = [field.where(is_better, new, old)[()] for new, old in zip(option, best)]
    return Clearance(best[0], best[1], np.array(best[2:]))


def head_start(first: Array, own: Any, total: Any, certainty: Any, field: Field) -> Any:
    """A factor for the gaps at a segment's first end, where the share ``certainty`` of the state's variance is absent.

    No factor changes whether it touches. ``own`` and ``total`` are the gaps' variances without and with the piece's.
    """
    furthest = field.maximum(functools.reduce(field.maximum, first), 1e-9 * field.sqrt(total))
    sharper = 1 / field.maximum(total - certainty * own, 1e-18 * total)
    return field.sqrt(field.maximum(total * field.minimum(sharper, CLEAR**2 / (furthest * furthest)), 1.0))[()]


def hazard(deviations: Any, field: Field) -> tuple[Any, Any, Any]:
    """``-log P(Z < deviations)``, its fall and its curvature. It is the chance where that is small, and is convex."""
    z = field.minimum(field.maximum(deviations, DEEP), normal.furthest(field))[()]
    small = normal.small_tail(z, field)
    clear = field.where(field.less(z, 0), -small, 1 - small)[()]
    value = field.where(field.less(4, z), small * (1 + small / 2), -field.log(clear))[()]
    fall = normal.density(z, field) / clear
    curvature, past = fall * (fall + z), field.maximum(DEEP - deviations, 0.0)[()]
    return value + past * (fall + curvature * past / 2), fall + curvature * past, curvature


def touching(first: Array, last: Array) -> Array:
    """Whether segments touch a piece, from the gaps (faces, ...) at their ends."""
    touches: Array = ~np.any(np.minimum(first, last) > 0, axis=0)
    first, last = first[:, touches], last[:, touches]
    with np.errstate(all="ignore"):
        crossings = first / (first - last)
    enters, leaves = np.where(first > 0, crossings, 0).max(axis=0), np.where(last > 0, crossings, 1).min(axis=0)
    touches[touches] = ~(enters > leaves)
    return touches
