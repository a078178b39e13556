"""The global mode of the policy, and its rivals.

A first descent bounds the region that can hold anything better. A lattice fine enough for the narrowest term
covers that region; wells too narrow for an affordable lattice are visited directly. Newton's method then starts
from each of the lowest local minima.
"""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

from ..algebra.terms import Blocks, derivatives
from ..errors import ConvergenceError, IllPosedError
from ..fields import FLOAT, Array
from .landscape import Bumps, Landscape

STARTS = 8
#: The most lattice points on each axis, by the number of controls. With more controls, points are scattered.
LATTICE = {1: 2049, 2: 65, 3: 13, 4: 7}
SCATTERED = 1024
#: Candidate points handled at a time.
CHUNK = 400_000


class Modes(NamedTuple):
    """Points (states, count, m) and their values, best first. Unused places have an infinite value."""

    points: Array
    values: Array


def improper() -> IllPosedError:
    return IllPosedError(
        "The policy is improper: the next value falls faster with the control than the passive policy's penalty rises. "
        "Remove negative or odd-degree costs, shrink the passive covariance, or give limits."
    )


def find_modes(land: Landscape, margin: float = 0.0) -> Modes:
    """The global minimum of ``J``, and the rivals found on the way. Those within ``margin`` of it are sought too."""
    bumps, bowl = land.bumps(), _Bowl(land)
    sharpness = np.zeros(len(land.scale))
    for group in bumps:
        sharpness = np.maximum(sharpness, group.sharpness.max(axis=0))
    stride = 1 / max(sharpness.max(), 0.1)
    point, value, converged = land.descend(bowl.center, stride)
    plain = all(group.plain for group in bumps)
    if plain and sum(group.bend.sum() for group in bumps) < bowl.least_curvature and converged.all():
        return Modes(point[:, None], value[:, None])  # J is convex.

    headroom = margin + sum(group.depth.sum() for group in bumps)
    if bowl.least_curvature:
        reach = bowl.reach(value + headroom, least=0 if plain else 6)
    else:
        # Where the smooth part may fall for ever, the first descent can have run far down it.
        level = land.value(land.within(bowl.center)[:, None])[:, 0]
        reach = _reach_along_rays(land, bowl.blocks, level + headroom)[:, None]
        sharpness = np.maximum(sharpness, 32 / reach.max())
    starts, promise = _starts(land, bumps, bowl, reach, sharpness)

    states, places = np.nonzero(promise < np.inf)
    points = np.concatenate([point[:, None], starts], axis=1)
    values, settled = np.full(points.shape[:2], np.inf), np.zeros(points.shape[:2], bool)
    values[:, 0], settled[:, 0], used = value, converged, (states, 1 + places)
    points[used], values[used], settled[used] = land[states].descend(starts[states, places], stride)
    best = _ranking(values)
    if not settled[best][:, 0].all():
        raise ConvergenceError(
            "The search for the policy's mode did not converge; rescale the cost.", land.controls(points[best][:, 0])
        )
    return Modes(points[best], values[best])


def _smooth_part(land: Landscape, blocks: Blocks, v: Array, order: int) -> list[Array]:
    """The passive penalty and the terms with no Gaussian, at one point ``v`` for each state, with derivatives."""
    pull = v @ land.precision
    parts = [(pull * v).sum(axis=1) / 2, pull, land.precision[None]][: order + 1]
    for block in blocks:
        with np.errstate(all="ignore"):
            found = derivatives(block, np.hstack([land.x, land.controls(v)]), order, FLOAT, land.x.shape[1])
        parts[0] = parts[0] + found[0].sum(axis=0)
        if order:
            parts[1] = parts[1] + found[1].sum(axis=0) @ land.scale
            parts[2] = parts[2] + land.scale.T @ found[2].sum(axis=0) @ land.scale
    return parts


class _Bowl:
    """The smooth part of ``J``. Unless it is a convex quadratic, ``least_curvature`` and ``center`` are zero."""

    def __init__(self, land: Landscape) -> None:
        self.blocks, self.center = land.smooth_blocks(), np.zeros(land.mean.shape)
        self.least_curvature, self.hessian = 0.0, land.precision
        if all(block.is_polynomial and block.basis.degree <= 2 for block in self.blocks):
            value, gradient, (hessian, *_) = _smooth_part(land, self.blocks, self.center, 2)
            curvatures, axes = np.linalg.eigh(hessian)
            if curvatures[0] > 0:
                self.least_curvature, self.hessian, self.inverse = curvatures[0], hessian, axes / curvatures @ axes.T
                self.center = -gradient @ self.inverse
                self.bottom = value + (gradient * self.center).sum(axis=1) / 2

    def reach(self, ceiling: Array, least: float) -> Array:
        """How far along each axis a convex quadratic stays below the ceiling, but at ``least`` so many widths."""
        radius = np.sqrt(np.maximum(2 * (ceiling - self.bottom), least**2))
        return radius[:, None] * np.sqrt(self.inverse.diagonal())


def _reach_along_rays(land: Landscape, smooth: Blocks, ceiling: Array) -> Array:
    """How far out the smooth part stays below the ceiling. If it does for ever, there is no minimum."""
    m = len(land.scale)
    rays = np.vstack([np.eye(m), np.random.default_rng(0).standard_normal((0 if m == 1 else 12 * m, m))])
    rays = np.vstack([rays, -rays]) / np.tile(abs(rays).max(axis=1), 2)[:, None]
    reach, repeated = np.ones(len(land)), land[np.repeat(np.arange(len(land)), len(rays))]
    for radius in [*2.0 ** np.arange(12), 2.0**16, 2.0**22, 2.0**30]:
        v = repeated.within(np.tile(radius * rays, (len(land), 1)))
        below = _smooth_part(repeated, smooth, v, 0)[0] <= np.repeat(ceiling, len(rays))
        distances = np.where(below, abs(v).max(axis=1), 0).reshape(len(land), -1)
        reach = np.maximum(reach, 2 * distances.max(axis=1))
    if reach.max() > 2**30 or not np.isfinite(ceiling).all():
        raise improper()
    return reach


def _starts(land: Landscape, bumps: list[Bumps], bowl: _Bowl, reach: Array, sharpness: Array) -> Modes:
    """Promising points within reach of the bowl's centre."""
    m, low = len(land.scale), land.within(bowl.center - reach)
    sides = land.within(bowl.center + reach) - low
    needed = [max(7, int(widths * (3 if m == 1 else 1.4))) for widths in sides.max(axis=0) * sharpness]
    unit, shape = _design(tuple(min(count, LATTICE.get(m, 0)) for count in needed))
    wells = [] if max(needed) <= LATTICE.get(m, 0) else [group for group in bumps if group.depth.any()]

    def candidates(some: slice) -> Modes:
        part = land[some]
        found = [_lowest(part, low[some, None] + sides[some, None] * unit, shape)]
        found += [_in_wells(part, group[group.depth > 0], bowl.center[some], bowl.hessian) for group in wells]
        return _joined(found, axis=1)

    size = 1 + CHUNK // (len(unit) + sum(len(group.depth) for group in wells))
    return _joined([candidates(slice(first, first + size)) for first in range(0, len(land), size)], axis=0)


def _joined(parts: list[Modes], axis: int) -> Modes:
    return parts[0] if len(parts) == 1 else Modes(*(np.concatenate(arrays, axis=axis) for arrays in zip(*parts)))


@cache
def _design(counts: tuple[int, ...]) -> tuple[Array, tuple[int, ...]]:
    """Points in the unit cube, and their shape if they form a lattice."""
    if not all(counts):
        return np.random.default_rng(0).beta(2, 2, (SCATTERED, len(counts))), ()
    return np.array(list(itertools.product(*(np.linspace(0, 1, count) for count in counts)))), counts


def _ranking(scores: Array, count: int = STARTS) -> tuple[Array, Array]:
    """An index of each row's lowest scores, in order."""
    return np.arange(len(scores))[:, None], scores.argsort(axis=1, kind="stable")[:, :count]


def _best(points: Array, scores: Array) -> Modes:
    best = _ranking(scores)
    return Modes(points[best], scores[best])


def _lowest(land: Landscape, points: Array, shape: tuple[int, ...]) -> Modes:
    """The lowest points that no neighbour on the lattice undercuts."""
    cube = land.value(points).reshape(len(land), *(shape or (-1,)))
    undercut = np.zeros(cube.shape, bool)
    for axis in range(1, 1 + len(shape)):
        line, flags = cube.swapaxes(0, axis), undercut.swapaxes(0, axis)
        rises = line[:-1] <= line[1:]
        flags[1:] |= rises
        flags[:-1] |= ~rises
    cube[undercut] = np.inf
    return _best(points, cube.reshape(len(land), -1))


def _in_wells(land: Landscape, wells: Bumps, center: Array, hessian: Array) -> Modes:
    """For the most promising wells, the control that trades reaching the well against the smooth penalty."""
    slopes, depth = wells.slopes, wells.depth[:, None]
    residuals = np.column_stack([np.ones(len(land)), land.x, land.controls(center)]) @ wells.rows.mT
    spread = np.linalg.inv(slopes.mT @ slopes + hessian / (1 + depth[..., None]))
    moves = land.within(center - residuals @ slopes @ spread) - center
    misses = ((residuals + moves @ slopes.mT) ** 2).sum(axis=-1)
    scores = ((moves @ hessian) * moves).sum(axis=-1) / 2 - depth * np.exp(-misses / 2)
    states, chosen = _ranking(scores.T, 2 * STARTS)
    points = (center + moves)[chosen, states]
    if wells.degree:
        # A polynomial moves a term's lowest point off its centre, by about its width.
        offsets = np.linalg.cholesky(spread).mT[chosen] * np.sqrt(wells.degree)
        points = points[:, :, None] + np.concatenate([0 * offsets[:, :, :1], offsets, -offsets], axis=2)
        points = np.clip(points.reshape(len(land), -1, len(hessian)), land.lower[:, None], land.upper[:, None])
    return _best(points, land.value(points))
