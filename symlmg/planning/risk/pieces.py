"""A region as a union of convex pieces, read from the gates in its terms."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.factors.gates.gate import Gate
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.terms import Block
from symlmg.errors import InputError, LimitError
from symlmg.fields import FLOAT, Array, Field

#: Pieces are joined up to this many faces. The code for one grows with the square of that.
MOST_FACES = 6
MOST_CELLS = 500
#: Two unit forms that differ by less than this share are the same.
SAME = 1e-11
REGIONS = "give a halfspace, a box or a polygon, their sums and products, or 1 - region for its outside"


class Piece(NamedTuple):
    #: (faces, 1 + n). A point is inside unless one of ``gaps @ [1, x]`` is positive.
    gaps: Array
    #: The covariance of the noise in those, if the region's place is uncertain.
    blur: Array


def _piece(term: Block, field: Field) -> Piece:
    rows, blurs = [], []
    for gate in term.factors:
        assert isinstance(gate, Gate)
        edges = [(i, sign, edge[0]) for i in range(gate.count) for sign, edge in gate.steps(i)]
        rows += [-sign * edge for _, sign, edge in edges]
        blurs.append([[a * b * gate.blur[0, i, j] for j, b, _ in edges] for i, a, _ in edges])
    blur, first = field.zeros((len(rows),) * 2), 0
    for own in blurs:
        blur[first : first + len(own), first : first + len(own)] = own
        first += len(own)
    return Piece(np.array(rows, dtype=field.dtype), blur)


def weighted_pieces(region: GaussPoly, name: str, field: Field) -> tuple[Any, list[tuple[Any, Piece]]]:
    """The region's constant, and each of its other terms with its weight."""
    constant, terms = field.zero, []
    for block in region.blocks(field):
        are_gates = all(isinstance(gate, Gate) and not any(gate.orders) for gate in block.factors)
        weights = block.coefficients[:, 0]
        is_whole = all(float(weight).is_integer() for weight in weights) if field is FLOAT else True
        if block.rank or block.growth.shape[1] or block.basis.degree or not (are_gates and is_whole):
            raise InputError(f"{name} is no region, as it has terms that are not zero or one; {REGIONS}.")
        if block.factors:
            terms += [(weight, _piece(block[i : i + 1], field)) for i, weight in enumerate(weights)]
        else:
            constant = constant + weights.sum()
    return constant, terms


class Convex(NamedTuple):
    """A piece in numbers. Its faces have unit normals, and it is shifted by noise with the covariance ``shift``."""

    gaps: Array
    shift: Array


def _shifted(piece: Piece, name: str) -> Convex:
    normals = piece.gaps[:, 1:]
    shift = np.zeros((normals.shape[1],) * 2)
    if piece.blur.any():
        inverse = np.linalg.pinv(normals)
        shift = inverse @ piece.blur @ inverse.T
        if abs(normals @ shift @ normals.T - piece.blur).max() > 1e-6 * piece.blur.max():
            raise InputError(
                f"{name} multiplies soft regions whose edges no one shift can move; write it as one box or polygon."
            )
    return Convex(piece.gaps / np.linalg.norm(normals, axis=1, keepdims=True), shift)


def _are_alike(first: Array, second: Array) -> Array:
    return (abs(first - second) - SAME * abs(first)).max(axis=-1) <= SAME


def corners_of(gaps: Array) -> tuple[Array, Array] | None:
    """Of a closed polygon in two of the coordinates: its faces in turn, and the corner ``[1, x]`` after each."""
    plane = 1 + np.flatnonzero(gaps[:, 1:].any(axis=0))
    if len(plane) != 2:
        return None
    angles = np.arctan2(*gaps[:, plane].T)
    order = np.argsort(angles)
    turns = np.diff(angles[order], append=angles.min() + 2 * np.pi)
    if turns.max() > np.pi - 1e-9 or turns.min() < 1e-9:
        return None
    pairs, corners = np.stack([gaps[order], gaps[np.roll(order, -1)]], axis=1), np.zeros(gaps.shape)
    corners[:, 0], corners[:, plane] = 1, -np.linalg.solve(pairs[..., plane], pairs[..., :1])[..., 0]
    return order, corners


def _union(first: Convex, second: Convex) -> Convex | None:
    """Of polygons on the two sides of one line, if it is convex."""
    shared = _are_alike(first.gaps[:, None], -second.gaps)
    if not shared.any() or not np.allclose(first.shift, second.shift, atol=1e-9 * first.shift.max(), rtol=0):
        return None
    own, other = first.gaps[~shared.any(axis=1)], second.gaps[~shared.any(axis=0)]
    gaps = np.vstack([own, other[~_are_alike(other[:, None], own).any(axis=1)]])
    near, far = corners_of(first.gaps), corners_of(second.gaps)
    if near is None or far is None or len(gaps) > MOST_FACES:
        return None
    corners = np.vstack([near[1], far[1]])
    return first._replace(gaps=gaps) if (gaps @ corners.T <= SAME * abs(corners).max()).all() else None


def _joined(pieces: list[Convex]) -> list[Convex]:
    """A polygon's triangles would count a near miss several times."""
    done: list[Convex] = []
    for piece in pieces:
        for i in reversed(range(len(done))):
            if union := _union(done[i], piece):
                piece = union
                del done[i]
        done.append(piece)
    return done


def _has_room(gaps: Array) -> bool:
    from scipy.optimize import linprog

    n = gaps.shape[1] - 1
    rows = np.column_stack([gaps[:, 1:], np.ones(len(gaps))])
    ball = linprog(-np.eye(n + 1)[n], rows, -gaps[:, 0], bounds=[(None, None)] * n + [(None, 1)])
    return ball.status != 0 or ball.x[n] > 1e-9 * np.ptp(abs(gaps[:, 0])) + SAME * abs(gaps[:, 0]).max()


def _needed_faces(gaps: Array) -> Array:
    for i in reversed(range(len(gaps))):
        others = np.delete(gaps, i, axis=0)
        if len(others) and not _has_room(np.vstack([others, -gaps[i]])):
            gaps = others
    return gaps


def _positive_cells(constant: float, terms: list[tuple[float, Convex]], name: str) -> list[Convex]:
    """Where terms are subtracted, each piece cuts all space into cells, and those with a positive sum are kept."""
    cells, shift = [(constant, terms[0][1].gaps[:0])], max((piece.shift for _, piece in terms), key=np.trace)
    for weight, (gaps, own) in terms:
        if abs(gaps[:, 1:] @ (shift - own) @ gaps[:, 1:].T).max() > 1e-6 * shift.max():
            raise InputError(f"{name} subtracts regions of different softness; give them the same.")
        cut = []
        for total, cell in cells:
            if not _has_room(inside := np.vstack([cell, gaps])):
                cut.append((total, cell))
                continue
            outsides = (np.vstack([cell, gaps[:i], -gaps[i]]) for i in range(len(gaps)))
            cut += [(total + weight, inside), *((total, outside) for outside in outsides if _has_room(outside))]
        if len(cells := cut) > MOST_CELLS:
            raise LimitError(f"{name} subtracts too many regions; write it as a sum of polygons.")
    return [Convex(_needed_faces(cell), shift) for total, cell in cells if total > 0]


def convex_pieces(region: GaussPoly, name: str) -> list[Convex]:
    """For a region in numbers, which is where its value is positive."""
    constant, pieces = weighted_pieces(region, name, FLOAT)
    terms = [(weight, _shifted(piece, name)) for weight, piece in pieces]
    if constant > 0 and all(weight > 0 for weight, _ in terms):
        raise InputError(f"{name} covers every state; {REGIONS}.")
    if terms and (constant or any(weight < 0 for weight, _ in terms)):
        return _joined(_positive_cells(constant, terms, name))
    return _joined([piece for _, piece in terms])


def outline(gaps: Array, window: Array) -> Array:
    """The corners of what a piece in the plane leaves of a window, which has a range for each coordinate."""
    corners = window[[0, 1], [[0, 0], [1, 0], [1, 1], [0, 1]]]
    for face in gaps:
        heights, kept = face[0] + corners @ face[1:], []
        for here, there, first, last in zip(corners, np.roll(corners, -1, axis=0), heights, np.roll(heights, -1)):
            kept += [here] * bool(first <= 0)
            kept += [here + (there - here) * first / (first - last)] if first * last < 0 else []
        corners = np.reshape(kept, (-1, 2))
    return corners
