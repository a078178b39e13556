"""How a region's convex pieces get from one time to the next: which becomes which, and where they are in between."""

import math
from typing import NamedTuple

import numpy as np

from symlmg.fields import Array

from .pieces import Convex, corners_of

#: Unless its piece keeps its shape, a face that turns by more than the angle with this cosine is another face.
ALIGNED = 0.7
#: Sides and angles that differ by less than this share are equal.
CONGRUENT = 1e-6
#: A turning piece is followed in at least this many parts of a step, each of at most this angle.
FEWEST_PARTS, PART_ANGLE = 4, 0.05


class Move(NamedTuple):
    """A piece at the ends of a step, or of every step if that is -1."""

    step: int
    region: int
    first: Convex
    last: Convex


def _outlined(piece: Convex) -> tuple[Array, Array, Array] | None:
    """A polygon's faces in turn, as their indices, their lengths and the cosines between neighbours."""
    if (found := corners_of(piece.gaps)) is None:
        return None
    order, corners = found
    normals = piece.gaps[order, 1:]
    lengths = np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1)
    return order, lengths, (normals * np.roll(normals, 1, axis=0)).sum(axis=1)


def _rigid_orders(first: Convex, last: Convex) -> list[Array]:
    """Each way in which the second polygon is the first one turned, as the faces that the first's become."""
    if not ((before := _outlined(first)) and (after := _outlined(last))):
        return []
    orders = []
    for shift in range(len(first.gaps)):
        order, lengths, cosines = (np.roll(part, shift) for part in after)
        if max(abs(lengths - before[1]).max() / lengths.max(), abs(cosines - before[2]).max()) < CONGRUENT:
            orders.append(order[np.argsort(before[0])])
    return orders


def _matched(first: Convex, last: Convex) -> Convex | None:
    """The second piece with its faces in the order of the first, if the one can become the other."""
    if len(first.gaps) != len(last.gaps):
        return None
    cosines, faces = first.gaps[:, 1:] @ last.gaps[:, 1:].T, np.arange(len(first.gaps))
    orders = _rigid_orders(first, last) if cosines.max(axis=1).min() < 1 - CONGRUENT else []
    rigid = [order for order in orders if cosines[faces, order].min() > CONGRUENT - 1]
    order = max(rigid, key=lambda own: cosines[faces, own].sum(), default=cosines.argmax(axis=1))
    if not rigid and (len(set(order)) < len(faces) or cosines[faces, order].min() < ALIGNED):
        return None
    return last._replace(gaps=last.gaps[order])


def moves_between(step: int, region: int, before: list[Convex], after: list[Convex]) -> list[Move]:
    """Pieces are paired so that they turn least, and then go least far. One left over stands throughout the step."""
    from scipy.optimize import linear_sum_assignment

    ends = {(i, j): end for i, a in enumerate(before) for j, b in enumerate(after) if (end := _matched(a, b))}
    misfits, turns, ways = np.zeros((3, len(before), len(after))) + np.array([1, 0, 0])[:, None, None]
    for (i, j), end in ends.items():
        squares = ((end.gaps - before[i].gaps) ** 2).sum(axis=0)
        misfits[i, j], turns[i, j], ways[i, j] = 0, squares[1:].sum(), squares[0]
    pairs = zip(*linear_sum_assignment(1e6 * misfits + 1e3 * turns + ways / (ways.max(initial=0) or 1)))
    paired = {i: j for i, j in pairs if (i, j) in ends}
    standing = [piece for j, piece in enumerate(after) if j not in paired.values()]
    moves = [Move(step, region, piece, ends[i, paired[i]] if i in paired else piece) for i, piece in enumerate(before)]
    return moves + [Move(step, region, piece, piece) for piece in standing]


def in_parts(gaps: Array) -> Array:
    """From a piece's faces (2, faces, 1 + n) at the ends of a step, those at even times between which it hardly turns.

    It turns about the point whose gaps change least, which for a rigid piece is its pivot.
    """
    change = gaps[1] - gaps[0]
    angles = 2 * np.arcsin((np.linalg.norm(change[:, 1:], axis=1, keepdims=True) / 2).clip(max=1))
    if angles.max() < CONGRUENT:
        return gaps
    pivot = np.linalg.lstsq(change[:, 1:], -change[:, 0], rcond=CONGRUENT)[0]
    later = np.linspace(0, 1, max(FEWEST_PARTS, math.ceil(angles.max() / PART_ANGLE)) + 1)
    shares = np.stack([1 - later, later], axis=1)[..., None, None]
    normals = (shares * np.sinc(shares * angles / np.pi) / np.sinc(angles / np.pi) * gaps[..., 1:]).sum(axis=1)
    at_pivot = (shares * (gaps @ np.append(1, pivot))[..., None]).sum(axis=1)
    return np.concatenate([at_pivot - normals @ pivot[:, None], normals], axis=2)
