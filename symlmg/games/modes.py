"""The global mode of the policy, and its rivals.

A first descent bounds the region that can hold anything better. A lattice fine enough for the narrowest term
covers that region; wells too narrow for an affordable lattice are visited directly. Newton's method then starts
from each of the lowest local minima.
"""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

from ..algebra.bounds import heights, whitened
from ..algebra.terms import Block, Blocks, derivatives
from ..errors import ConvergenceError, IllPosedError
from ..fields import FLOAT, Array
from .landscape import Landscape

STARTS = 8
#: The most lattice points on each axis, by the number of controls. With more controls, points are scattered.
LATTICE = {1: 2049, 2: 65, 3: 13, 4: 7}
SCATTERED = 1024
#: Candidate points handled at a time.
CHUNK = 400_000


class Modes(NamedTuple):
    """Local minima (states, count, m) and their values, best first. Unused places have an infinite value."""

    points: Array
    values: Array


def improper() -> IllPosedError:
    return IllPosedError(
        "The policy is improper: the next value falls faster with the control than the passive policy's penalty rises. "
        "Remove negative or odd-degree costs, shrink the passive covariance, or give limits."
    )


class _Terms(NamedTuple):
    """Gaussian terms: whitened rows, their slopes in ``v``, a bound on their size, and whether they can be negative."""

    block: Block
    rows: Array
    slopes: Array
    height: Array
    wells: Array


def _gaussians(land: Landscape) -> list[_Terms]:
    found, n = [], land.x.shape[1]
    for block in land.blocks:
        if block.rank:
            rows = whitened(block)
            height = heights(block)[0] if block.basis.degree else abs(block.coefficients[:, 0])
            wells = (block.coefficients[:, 0] < 0) | (block.basis.degree > 0)
            found.append(_Terms(block, rows, rows[..., 1 + n :] @ land.scale, height, wells))
    return found


def _smooth_part(land: Landscape, blocks: Blocks, v: Array, order: int) -> list[Array]:
    """The passive penalty and the terms with no Gaussian, at one point ``v`` for each state."""
    points, n = np.hstack([land.x, land.controls(v)]), land.x.shape[1]
    parts = [((v @ land.precision) * v).sum(axis=1) / 2, v @ land.precision, land.precision + 0 * v[..., None]][
        : order + 1
    ]
    for block in blocks:
        with np.errstate(all="ignore"):
            found = [part.sum(axis=0) for part in derivatives(block, points, order, FLOAT, n)]
        scaled = [found[0], *([found[1] @ land.scale, land.scale.T @ found[2] @ land.scale] if order else [])]
        parts = [a + b for a, b in zip(parts, scaled)]
    return parts


def find_modes(land: Landscape, margin: float = 0.0) -> Modes:
    """The global minimum of ``J``, and the rivals found on the way. Those within ``margin`` of it are sought too."""
    m, terms = len(land.scale), _gaussians(land)
    smooth = tuple(block for block in land.blocks if not block.rank)
    quadratic = all(block.is_polynomial and block.basis.degree <= 2 for block in smooth)
    _, gradient, hessians = _smooth_part(land, smooth, np.zeros((len(land), m)), 2)
    least = np.linalg.eigvalsh(hessians[0])[0] if quadratic else 0
    center = -np.linalg.solve(hessians[0], gradient.T).T if least > 0 else np.zeros((len(land), m))
    sharpness = np.sqrt(
        np.max(
            [np.zeros(m), *((t.slopes**2).sum(axis=1).max(axis=0) * (1 + t.block.basis.degree) for t in terms)], axis=0
        )
    )
    stride = np.full(len(land), 1 / max(sharpness.max(), 0.1))
    point, value, converged = land.descend(center, stride)

    plain = all(not t.block.basis.degree and not t.block.growth.shape[1] for t in terms)
    if plain and sum(t.height @ (t.slopes**2).sum(axis=(1, 2)) for t in terms) < least and converged.all():
        return Modes(point[:, None], value[:, None])  # J is convex.

    # Where the smooth part may fall for ever, the first descent can have run far down it.
    level = value if least > 0 else land.value(np.clip(center, land.lower, land.upper)[:, None])[:, 0]
    ceiling = level + margin + sum(t.height[t.wells].sum() for t in terms)
    if least > 0:
        radius = np.sqrt(2 * np.maximum(ceiling - _smooth_part(land, smooth, center, 0)[0], 0 if plain else 18))
        reach = radius[:, None] * np.sqrt(np.diagonal(np.linalg.inv(hessians[0])))
    else:
        reach = _reach(land, smooth, ceiling)[:, None] * np.ones(m)
        sharpness = np.maximum(sharpness, 32 / reach.max())
    low, high = (np.clip(center + side * reach, land.lower, land.upper) for side in (-1, 1))
    needed = np.maximum(((high - low) * sharpness * (3 if m == 1 else 1.4)).max(axis=0), 7).astype(int)
    unit, shape = _design(tuple(np.minimum(needed, LATTICE.get(m, 0))))
    resolved = bool((needed <= LATTICE.get(m, 0)).all())

    size = 1 + CHUNK // (len(unit) + (0 if resolved else sum(len(t.block) for t in terms)))
    pieces = []
    for at in range(0, len(land), size):
        some = slice(at, at + size)
        found = _lowest(land[some], low[some, None] + (high - low)[some, None] * unit, shape)
        if not resolved:
            found += _wells(land[some], terms, center[some], hessians[0] if least > 0 else land.precision)
        pieces.append(Modes(*(np.concatenate(parts, axis=1) for parts in zip(*found))))
    starts, promise = (np.concatenate(parts) for parts in zip(*pieces))
    states, places = np.nonzero(promise < np.inf)
    values, settled = np.full(promise.shape, np.inf), np.zeros(promise.shape, bool)
    starts[states, places], values[states, places], settled[states, places] = land[states].descend(
        starts[states, places], stride[states]
    )
    points = np.concatenate([point[:, None], starts], axis=1)
    values = np.column_stack([value, values])
    order = np.argsort(np.where(np.isnan(values), np.inf, values), axis=1, kind="stable")[:, :STARTS]
    modes = Modes(np.take_along_axis(points, order[..., None], 1), np.take_along_axis(values, order, 1))
    if not np.take_along_axis(np.column_stack([converged, settled]), order[:, :1], 1).all():
        raise ConvergenceError(
            "The search for the policy's mode did not converge; rescale the cost.", land.controls(modes.points[:, 0])
        )
    return modes


def _reach(land: Landscape, smooth: Blocks, ceiling: Array) -> Array:
    """How far out the smooth part stays below the ceiling, found along rays. If it does for ever, there is no
    minimum.
    """
    m = len(land.scale)
    rays = np.vstack([np.eye(m), np.random.default_rng(0).standard_normal((0 if m == 1 else 12 * m, m))])
    rays = np.vstack([rays, -rays]) / np.tile(abs(rays).max(axis=1), 2)[:, None]
    reach, repeated = np.ones(len(land)), land[np.repeat(np.arange(len(land)), len(rays))]
    for radius in [*2.0 ** np.arange(12), 2.0**16, 2.0**22, 2.0**30]:
        v = np.clip(np.tile(radius * rays, (len(land), 1)), repeated.lower, repeated.upper)
        below = (_smooth_part(repeated, smooth, v, 0)[0] <= np.repeat(ceiling, len(rays))) * abs(v).max(axis=1)
        reach = np.maximum(reach, 2 * below.reshape(len(land), -1).max(axis=1))
    if reach.max() > 2**30 or not np.isfinite(ceiling).all():
        raise improper()
    return reach


@cache
def _design(counts: tuple[int, ...]) -> tuple[Array, tuple[int, ...]]:
    """Points in the unit cube, and their shape if they form a lattice."""
    if not all(counts):
        return np.random.default_rng(0).beta(2, 2, (SCATTERED, len(counts))), ()
    return np.array(list(itertools.product(*(np.linspace(0, 1, count) for count in counts)))), counts


def _best(points: Array, scores: Array) -> Modes:
    order = np.argsort(scores, axis=1, kind="stable")[:, :STARTS]
    return Modes(np.take_along_axis(points, order[..., None], 1), np.take_along_axis(scores, order, 1))


def _lowest(land: Landscape, points: Array, shape: tuple[int, ...]) -> list[Modes]:
    """The lowest points that no neighbour on the lattice undercuts."""
    values = land.value(points)
    cube, undercut = values.reshape(len(land), *(shape or (-1,))), np.zeros(values.shape, bool)
    for axis in range(1, 1 + len(shape)):
        line, flags = np.moveaxis(cube, axis, 0), np.moveaxis(undercut.reshape(cube.shape), axis, 0)
        flags[1:] |= line[:-1] <= line[1:]
        flags[:-1] |= line[1:] < line[:-1]
    return [_best(points, np.where(undercut, np.inf, values))]


def _wells(land: Landscape, terms: list[_Terms], center: Array, hessian: Array) -> list[Modes]:
    """For the most promising wells, the control that trades reaching the well against the smooth penalty."""
    found, X = [], np.column_stack([np.ones(len(land)), land.x, land.controls(center)])
    for t in terms:
        if not t.wells.any():
            continue
        rows, slopes, height = t.rows[t.wells], t.slopes[t.wells], t.height[t.wells]
        residuals = X @ rows.mT
        spread = np.linalg.inv(slopes.mT @ slopes + hessian / (1 + height[:, None, None]))
        moves = -residuals @ slopes @ spread
        moves = np.clip(center + moves, land.lower, land.upper) - center
        misses = ((residuals + moves @ slopes.mT) ** 2).sum(axis=-1)
        scores = ((moves @ hessian) * moves).sum(axis=-1) / 2 - height[:, None] * np.exp(-misses / 2)
        order = np.argsort(scores.T, axis=1)[:, : 2 * STARTS]
        points = np.take_along_axis((center + moves).swapaxes(0, 1), order[..., None], 1)
        if t.block.basis.degree:
            # A polynomial moves a term's lowest point off its centre, by about its width.
            offsets = np.linalg.cholesky(spread).mT[order] * np.sqrt(t.block.basis.degree)
            points = points[:, :, None] + np.concatenate([0 * offsets[:, :, :1], offsets, -offsets], axis=2)
            points = np.clip(points.reshape(len(land), -1, len(hessian)), land.lower[:, None], land.upper[:, None])
        found.append(_best(points, land.value(points)))
    return found
