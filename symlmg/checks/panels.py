"""Quadrature for a standard normal variable, in panels that end wherever the integrand jumps or bends."""

import itertools

import numpy as np

from symlmg.fields import Array

#: Even panels reach this many deviations.
REACH = 6.5
#: The outermost go on until the density, times a polynomial, is rounding: two rules that stop early would agree.
FURTHEST, FURTHER_PER_DEGREE = 7.8, 0.25
#: The nodes of each panel, and the fewest even panels on each axis, for one to three axes.
NODES, PANELS = {1: 8, 2: 6, 3: 5}, {1: 10, 2: 8, 3: 5}
#: A panel spans at most this much phase of a wave.
PHASE_PER_PANEL = 4.0
#: Further cuts beside a narrow blurred edge, in units of its blur.
BESIDE = (-4.0, -1.5, 1.5, 4.0)


def node_count(axes: int, edges: int, frequency: float) -> int:
    """About how many nodes ``rule`` makes for each integrand."""
    cuts = [len(list(itertools.combinations(range(edges), meeting))) for meeting in range(1, 1 + axes)]
    return int(np.prod([NODES[axes] * (_even_panels(axes, frequency) + count) for count in cuts]))


def _even_panels(axes: int, frequency: float) -> int:
    return int(np.clip(2 * REACH * frequency / PHASE_PER_PANEL, PANELS[axes], 20_000 ** (1 / axes)))


def rule(
    offsets: Array,
    slopes: Array,
    blurs: Array,
    frequency: float,
    rng: np.random.Generator,
    degree: int = 0,
    finer: bool = False,
) -> tuple[Array, ...]:
    """Nodes (count, axes), their weights, and which integrand each belongs to.

    Integrand ``i`` jumps where ``offsets[i] + slopes[i] @ node`` is within ``blurs[i]`` of zero. Integrating over the
    last axes leaves a function that bends only where edges meet, so each axis in turn is cut at those places.
    """
    axes, furthest = slopes.shape[-1], FURTHEST + FURTHER_PER_DEGREE * degree
    line, line_weights = np.polynomial.legendre.leggauss(NODES[axes] + finer)
    owners, nodes, weights = np.arange(len(offsets)), np.zeros((len(offsets), 0)), np.ones(len(offsets))
    for axis in range(axes):
        count = _even_panels(axes, frequency)
        even = np.linspace(-REACH, REACH, count + 1)
        even = np.concatenate([[-furthest], even[1:-1] + rng.uniform(-0.3, 0.3) * REACH / count, [furthest]])
        left = offsets[owners] + np.einsum("nea,na->ne", slopes[owners, :, :axis], nodes)
        cuts = np.einsum("nce,ne->nc", _meetings(slopes[..., axis:])[owners], left)
        if axis == axes - 1 and blurs.any():
            widths = blurs[owners] / abs(slopes[owners, :, axis])
            cuts = np.hstack([cuts, *(np.where(widths < 0.5, cuts + side * widths, np.nan) for side in BESIDE)])
        cuts = np.where(abs(cuts) < furthest, cuts, furthest)
        ends = np.sort(np.hstack([np.tile(even, (len(cuts), 1)), cuts]), axis=1)
        parent, panel = np.nonzero(np.diff(ends, axis=1))
        low, high = ends[parent, panel, None], ends[parent, panel + 1, None]
        places = (low + high) / 2 + (high - low) / 2 * line
        shares = (high - low) / 2 * line_weights * np.exp(-(places**2) / 2) / np.sqrt(2 * np.pi)
        parent = np.repeat(parent, len(line))
        nodes, weights = np.column_stack([nodes[parent], places.ravel()]), weights[parent] * shares.ravel()
        kept = (nodes**2).sum(axis=1) < (furthest + 0.3) ** 2
        owners, nodes, weights = owners[parent][kept], nodes[kept], weights[kept]
    return nodes, weights / np.bincount(owners, weights)[owners], owners


def _meetings(slopes: Array) -> Array:
    """Maps (integrands, meetings, edges) from edges' offsets to the first coordinate of the points where they meet."""
    count, edges, axes = slopes.shape
    groups = list(itertools.combinations(range(edges), axes))
    maps = np.zeros((count, len(groups), edges))
    for meeting, group in enumerate(map(list, groups)):
        maps[:, meeting, group] = -np.linalg.pinv(slopes[:, group], rcond=1e-12)[:, 0]
    return maps
