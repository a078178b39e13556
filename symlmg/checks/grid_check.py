"""Bellman backups on a grid that follows the probes and resolves the narrowest feature.

Noise is diffusion by finite differences of high order, applied through the FFT; values between nodes come
from quintic splines. Both act locally, so what is wrong at the edge of a grid stays there.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from symlmg.algebra.outlines import outlines
from symlmg.codegen.threads import in_pieces
from symlmg.fields import Array

from .plant import CheckedProblem

#: Paths leave the grid only by this many standard deviations, which has probability 1e-10.
DEVIATIONS = 6.5
#: Cells beyond the paths, for each number of states. The edge's effect falls by 0.43 with each.
MARGINS = {1: 32, 2: 24, 3: 16}
FEWEST_CELLS = 8
#: Grid points in all steps together, for each number of states; each is some seconds of work.
BUDGET = {1: 10_000_000, 2: 20_000_000, 3: 10_000_000}
MOST_POINTS = 4_000_000
#: Points per width of the narrowest feature, to be tried in this order.
DENSITIES = (8, 5, 4, 3.2, 2.6)
COARSER = 0.75


@dataclass(frozen=True)
class CellBox:
    low: Array
    spacing: Array
    shape: tuple[int, ...]

    def points(self) -> Array:
        return self.low + self.spacing * np.indices(self.shape).reshape(len(self.shape), -1).T


class GridCheck:
    def __init__(self, plant: CheckedProblem, probes: dict[int, Array]) -> None:
        self.plant, self.probes = plant, probes
        self.low, self.high = np.full((2, plant.steps + 1, plant.dim), [[[np.inf]], [[-np.inf]]])
        # A rare, wide component of a mixture reaches further than the overall variance shows.
        reach = DEVIATIONS / math.sqrt(min((law.probability or 1 for laws in plant.laws for law in laws), default=1))
        for start, points in probes.items():
            for t, law in enumerate(plant.moments(start), start):
                means = points @ law.A.T + law.b
                slack = reach * np.sqrt(np.maximum(np.diagonal(law.W), 0))
                self.low[t] = np.minimum(self.low[t], means.min(axis=0) - slack)
                self.high[t] = np.maximum(self.high[t], means.max(axis=0) + slack)
        self.sharpness = _sharpness(plant)

    def cells(self, density: float) -> Array:
        return density * np.maximum((self.high - self.low) * self.sharpness, FEWEST_CELLS)

    def affordable_density(self) -> float | None:
        for density in DENSITIES:
            points = (self.cells(density) + 2 * MARGINS[self.plant.dim]).prod(axis=1)
            share = 0.2 if density > DENSITIES[-2] else 1
            if points.max() <= MOST_POINTS and points.sum() <= share * BUDGET[self.plant.dim]:
                return density
        return None

    def boxes(self, density: float, margin: int) -> list[CellBox]:
        cells = np.ceil(self.cells(density))
        spacing = np.maximum(self.high - self.low, 1e-9 * (1e-30 + abs(self.high))) / cells
        return [
            CellBox(low - margin * h, h, tuple(fft.next_fast_len(int(count) + 2 * margin + 1) for count in counts))
            for low, h, counts in zip(self.low, spacing, cells)
        ]

    def solve(self, density: float, fineness: float = 1) -> dict[int, Array]:
        """The values at the probes. A ``fineness`` below one makes the cells wider and the margin thinner."""
        plant, found = self.plant, {}
        boxes = self.boxes(density * fineness, int(MARGINS[plant.dim] * fineness))
        values = np.zeros(0)
        for t in reversed(range(plant.steps + 1)):
            nodes = boxes[t].points() if t else np.zeros((0, plant.dim))
            points = np.concatenate([nodes, self.probes.get(t, nodes[:0])])
            total = plant.costs[t](points)
            if t < plant.steps:
                box, spectrum = boxes[t + 1], fft.rfftn(values)
                for law in plant.laws[t]:
                    splines = fft.irfftn(spectrum * _diffusion(box, law.W), box.shape)
                    positions = (points @ law.A.T + (law.b - box.low)) / box.spacing
                    total += plant.discount * law.probability * _interpolate(splines, positions)
                total -= plant.offset
            values = total[: len(nodes)].reshape(boxes[t].shape if t else 0)
            found[t] = total[len(nodes) :].copy()
        return {t: found[t] for t in self.probes}


def _interpolate(splines: Array, positions: Array) -> Array:
    found = np.empty(len(positions))

    def piece(start: int, stop: int) -> None:
        rows = positions[start:stop].T
        found[start:stop] = ndimage.map_coordinates(splines, rows, order=5, prefilter=False, mode="nearest")

    in_pieces(piece, len(positions), 3e-7 * len(positions))
    return found


def _diffusion(box: CellBox, W: Array) -> Array:
    """The Fourier multiplier that smooths values by ``N(0, W)`` and turns them into spline coefficients."""
    W = W / box.spacing / box.spacing[:, None]
    cycles = [*(fft.fftfreq(size) for size in box.shape[:-1]), fft.rfftfreq(box.shape[-1])]
    exponent, spline, firsts = np.zeros(()), np.ones(()), []
    for i, k in enumerate(np.meshgrid(*(2 * np.pi * cycle for cycle in cycles), indexing="ij", sparse=True)):
        # Central differences of order 20 for the first and second derivative.
        s = 2 - 2 * np.cos(k)
        firsts.append(np.sin(k) * sum(s**j / ((2 * j + 1) * math.comb(2 * j, j)) for j in range(10)))
        second = sum(2 * s**j / (j * j * math.comb(2 * j, j)) for j in range(1, 11))
        exponent = exponent - W[i, i] * second / 2 - sum(W[i, j] * firsts[i] * firsts[j] for j in range(i))
        spline = spline * (66 + 52 * np.cos(k) + 2 * np.cos(2 * k)) / 120
    return np.exp(exponent) / spline


def _sharpness(plant: CheckedProblem) -> Array:
    """For each time and axis, about one over the width of the narrowest feature of the value."""
    n = plant.dim
    result, precisions = np.zeros((plant.steps + 1, n)), np.zeros((1, n, n))
    for t in reversed(range(plant.steps + 1)):
        parts = [precisions]
        if t < plant.steps:
            parts = [w.A.T @ np.linalg.solve(np.eye(n) + precisions @ w.W, precisions) @ w.A for w in plant.laws[t]]
        for terms in outlines(plant.costs[t]):
            falling = terms.falling[..., 1:] * np.sqrt(1 + terms.degree / 3)
            edges = terms.edges[..., 1:] / terms.blurs[..., None]
            others = (forms[..., 1:] for forms in (terms.rising, terms.tilts, terms.phases))
            slopes = np.concatenate([falling, edges, *others], axis=1)
            parts.append(slopes.mT @ slopes)
        precisions = np.concatenate(parts)
        diagonals = np.diagonal(precisions, axis1=1, axis2=2)
        result[t] = np.sqrt(np.maximum(diagonals.max(axis=0), 0))
        precisions = precisions[np.unique(np.argsort(-diagonals, axis=0)[:100])]
    return result
