"""Sampling the density ``exp(-J)``: points are drawn from heavy-tailed bumps on its modes, and weighted."""

import math
from collections.abc import Callable

import numpy as np

from ..errors import ConvergenceError, InputError
from ..fields import Array
from .landscape import Landscape
from .modes import CHUNK, find_modes

#: Modes up to this far above the best one carry weight.
MARGIN = 25.0
FREEDOM = 5
#: The effective number of weighted points behind each sample.
SAMPLE_POINTS = 40
MOST_POINTS = 2**20


def in_chunks(states: Array, points: int) -> list[Array]:
    """Groups of states, each of which has this many points."""
    size = 1 + CHUNK // points
    return [states[first : first + size] for first in range(0, len(states), size)]


class Proposal:
    """For each state, a mixture of Student's t distributions: one on each mode, and a wide one over them all."""

    def __init__(self, land: Landscape) -> None:
        if (land.lower >= land.upper).any():
            raise InputError("limits leave a control no room, so it has no density; widen them, or use mode.")
        self.land, (points, values), m = land, find_modes(land, MARGIN), len(land.scale)
        self.best, counts = values[:, 0], values < values[:, :1] + MARGIN
        points = np.where(counts[..., None], points, points[:, :1])
        gradient, hessian = land.curvature(points)
        # Against a limit the density falls like an exponential, and a narrow box cuts it short.
        extra = gradient**2 + 4 / (land.upper - land.lower)[:, None] ** 2
        curvatures, axes = np.linalg.eigh(hessian + extra[..., None] * np.eye(m))
        roots = axes / np.sqrt(np.maximum(curvatures, 0.1))[..., None, :]
        widths = np.linalg.norm(roots, axis=-1)
        self.low = (points - 7 * widths).min(axis=1)
        self.high = (points + 7 * widths).max(axis=1)
        self.finest = widths.min(axis=1)
        masses = np.where(counts, np.log(abs(np.linalg.det(roots))) - values + values[:, :1], -np.inf)
        shares = np.exp((masses - masses.max(axis=1, keepdims=True)) / 2)
        wide = np.minimum(np.maximum(np.ptp(points, axis=1), 1), land.upper - land.lower)
        self.centers = np.concatenate([points, points.mean(axis=1, keepdims=True)], axis=1)
        self.roots = np.concatenate([roots, (wide[..., None] * np.eye(m))[:, None]], axis=1)
        self.shares = np.column_stack([0.8 * shares / shares.sum(axis=1, keepdims=True), np.full(len(land), 0.2)])
        self.inverses, self.volumes = np.linalg.inv(self.roots), abs(np.linalg.det(self.roots))

    def weighted(self, states: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Random points (states, count, m), and their density over the proposal's, relative to the best mode's."""
        land, m = self.land[states], len(self.land.scale)
        which = (self.shares[states].cumsum(axis=1)[:, None, :-1] < rng.random((len(states), count, 1))).sum(axis=-1)
        noise = rng.standard_normal((*which.shape, m)) / np.sqrt(rng.chisquare(FREEDOM, (*which.shape, 1)) / FREEDOM)
        drawn = states[:, None], which
        points = self.centers[drawn] + (self.roots[drawn] * noise[..., None, :]).sum(axis=-1)
        density = np.zeros(which.shape)
        for j in np.flatnonzero(self.shares[states].any(axis=0)):
            distance = (((points - self.centers[states, j, None]) @ self.inverses[states, j].mT) ** 2).sum(axis=-1)
            peak = self.shares[states, j] / self.volumes[states, j]
            density += peak[:, None] * (1 + distance / FREEDOM) ** (-(FREEDOM + m) / 2)
        density *= math.gamma((FREEDOM + m) / 2) / math.gamma(FREEDOM / 2) / (FREEDOM * math.pi) ** (m / 2)
        inside = ((land.lower[:, None] <= points) & (points <= land.upper[:, None])).all(axis=-1)
        heights = np.minimum(self.best[states, None] - land.value(points), 300)
        return points, np.where(inside, np.exp(heights), 0) / density

    def until_effective(
        self, states: Array, wanted: int, rng: np.random.Generator, absorb: Callable[[Array, Array, Array], None]
    ) -> Array:
        """Draw until each state's weights are worth ``wanted`` equal ones. Returns how many each took."""
        sums, squares, drawn = np.zeros((3, len(self.land)))
        count = 2 * wanted
        while len(states):
            if drawn.max() >= MOST_POINTS:
                raise ConvergenceError("The policy's density is too irregular to sample; use its mode, or a Grid.")
            for some in in_chunks(states, count):
                points, weights = self.weighted(some, count, rng)
                absorb(some, points, weights)
                sums[some] += weights.sum(axis=1)
                squares[some] += (weights**2).sum(axis=1)
            drawn[states] += count
            states = states[sums[states] ** 2 <= wanted * squares[states]]
            count = min(2 * count, CHUNK)
        return drawn

    def sample(self, rng: np.random.Generator) -> Array:
        """Resample by weight, and then once more with the winner among fresh points, which squares the small bias."""
        chosen, (held, totals) = self.centers[:, 0].copy(), np.zeros((2, len(self.land)))

        def absorb(states: Array, points: Array, weights: Array) -> None:
            running = totals[states, None] + weights.cumsum(axis=1)
            pick = rng.random(len(states)) * running[:, -1]
            rows = np.flatnonzero(pick > totals[states])
            places = (running[rows] < pick[rows, None]).sum(axis=1)
            chosen[states[rows]], held[states[rows]] = points[rows, places], weights[rows, places]
            totals[states] = running[:, -1]

        for _ in range(2):
            self.until_effective(np.arange(len(self.land)), SAMPLE_POINTS, rng, absorb)
            totals[:] = held
        return chosen
