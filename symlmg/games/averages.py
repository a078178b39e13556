"""The normaliser, the mean and samples of the density ``exp(-J)``.

With one or two controls, integrals use Gauss-Legendre panels, refined until they agree. Otherwise, and for all
samples, points are drawn from heavy-tailed bumps placed on the modes, and weighted by the true density.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.special import logsumexp

from ..errors import ConvergenceError, InputError
from ..fields import Array
from .landscape import Landscape
from .modes import CHUNK, find_modes

#: Modes up to this far above the best one carry weight.
MARGIN = 25.0
FREEDOM = 5
MOST_PANELS = {1: 4096, 2: 128}
AGREEMENT = 1e-8
#: The effective number of weighted points behind each sample, and behind each mean.
SAMPLE_POINTS, MEAN_POINTS = 40, 20_000
MOST_POINTS = 2**20


class Proposal:
    """For each state, a mixture of Student's t distributions: one on each mode, and a wide one over them all."""

    def __init__(self, land: Landscape) -> None:
        if (land.lower >= land.upper).any():
            raise InputError("limits leave a control no room, so it has no density; widen them, or use mode.")
        self.land, (points, values), m = land, find_modes(land, MARGIN), len(land.scale)
        self.best, self.counts = values[:, 0], values < values[:, :1] + MARGIN
        points = np.where(self.counts[..., None], points, points[:, :1])
        gradient, hessian = land.curvature(points)
        # Against a limit the density falls like an exponential, and a narrow box cuts it short.
        extra = gradient**2 + 4 / (land.upper - land.lower)[:, None] ** 2
        curvatures, axes = np.linalg.eigh(hessian + extra[..., None] * np.eye(m))
        roots = axes / np.sqrt(np.maximum(curvatures, 0.1))[..., None, :]
        widths = np.linalg.norm(roots, axis=-1)
        self.low = (points - 7 * widths).min(axis=1)
        self.high = (points + 7 * widths).max(axis=1)
        self.finest = widths.min(axis=1)
        masses = np.where(self.counts, np.log(abs(np.linalg.det(roots))) - values + values[:, :1], -np.inf)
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
        points = self.centers[states[:, None], which] + (self.roots[states[:, None], which] * noise[..., None, :]).sum(
            axis=-1
        )
        density = np.zeros(which.shape)
        for j in np.flatnonzero(self.shares[states].any(axis=0)):
            distance = (((points - self.centers[states, j, None]) @ self.inverses[states, j].mT) ** 2).sum(axis=-1)
            density += (self.shares[states, j] / self.volumes[states, j])[:, None] * (1 + distance / FREEDOM) ** (
                -(FREEDOM + m) / 2
            )
        density *= math.gamma((FREEDOM + m) / 2) / math.gamma(FREEDOM / 2) / (FREEDOM * math.pi) ** (m / 2)
        inside = ((land.lower[:, None] <= points) & (points <= land.upper[:, None])).all(axis=-1)
        return points, np.exp(
            np.where(inside, np.minimum(self.best[states, None] - land.value(points), 300), -np.inf)
        ) / density

    def _until_effective(
        self, states: Array, wanted: int, rng: np.random.Generator, absorb: Callable[[Array, Array, Array], None]
    ) -> Array:
        """Draw until each state's weights are worth ``wanted`` equal ones. Returns how many each took."""
        sums, squares, drawn = np.zeros((3, len(self.land)))
        count = 2 * wanted
        while len(states):
            if drawn.max() >= MOST_POINTS:
                raise ConvergenceError("The policy's density is too irregular to sample; use its mode, or a Grid.")
            for some in np.array_split(states, 1 + len(states) * count // CHUNK):
                if len(some):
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
        chosen = self.centers[:, 0].copy()
        held = np.zeros(len(self.land))
        totals = np.zeros(len(self.land))

        def absorb(states: Array, points: Array, weights: Array) -> None:
            running = totals[states, None] + weights.cumsum(axis=1)
            pick = rng.random(len(states)) * running[:, -1]
            rows = np.flatnonzero(pick > totals[states])
            places = (running[rows] < pick[rows, None]).sum(axis=1)
            chosen[states[rows]], held[states[rows]], totals[states] = (
                points[rows, places],
                weights[rows, places],
                running[:, -1],
            )

        for _ in range(2):
            self._until_effective(np.arange(len(self.land)), SAMPLE_POINTS, rng, absorb)
            totals[:] = held
        return chosen

    def integrals(self) -> tuple[Array, Array]:
        """The log of the integral of ``exp(-J)``, and the mean."""
        logs, means = np.zeros(len(self.land)), np.zeros(self.finest.shape)
        if len(rest := self._by_panels(logs, means)):
            totals, moments = np.zeros(len(logs)), np.zeros(means.shape)

            def absorb(states: Array, points: Array, weights: Array) -> None:
                totals[states] += weights.sum(axis=1)
                moments[states] += (weights[:, None] @ points)[:, 0]

            drawn = self._until_effective(rest, MEAN_POINTS, np.random.default_rng(0), absorb)
            logs[rest], means[rest] = (
                np.log(totals[rest] / drawn[rest]) - self.best[rest],
                moments[rest] / totals[rest, None],
            )
        return logs, means

    def _by_panels(self, logs: Array, means: Array) -> Array:
        """Fill in what panels can resolve, and return the other states."""
        land, m = self.land, means.shape[1]
        states, panels = np.arange(len(land)), 2
        low, high = np.maximum(self.low, land.lower), np.minimum(self.high, land.upper)
        logs[:] = np.nan
        for _ in range(60):
            if not len(states) or panels > MOST_PANELS.get(m, 0):
                break
            nodes, weights = _panels(panels, m)
            ready = states[((high - low)[states] <= 8 * panels * self.finest[states]).all(axis=1)]
            finished, widened = np.zeros(len(land), bool), False
            for some in (
                np.array_split(ready, min(len(ready), 1 + len(ready) * len(nodes) // CHUNK)) if len(ready) else ()
            ):
                size = high[some] - low[some]
                points = low[some, None] + size[:, None] * nodes
                heights = self.best[some, None] - land[some].value(points)
                total = logsumexp(heights, axis=1, b=weights)
                mean = ((np.exp(heights - total[:, None]) * weights)[:, None] @ points)[:, 0]
                total += np.log(size).sum(axis=1) - self.best[some]
                slack = AGREEMENT ** (1 / m) + 1e-14 * abs(total)
                agree = (abs(total - logs[some]) <= slack) & (abs(mean - means[some]) <= slack[:, None] * size).all(
                    axis=1
                )
                logs[some], means[some] = total, mean
                for axis, (ends, bounds, side) in itertools.product(
                    range(m), ((low, land.lower, -1), (high, land.upper, 1))
                ):
                    edge = side * nodes[:, axis] == (side * nodes[:, axis]).max()
                    spills = (heights[:, edge].max(axis=1) > -20) & (ends[some, axis] != bounds[some, axis])
                    ends[some, axis] = np.clip(
                        ends[some, axis] + side * spills * size[:, axis] / 2,
                        land.lower[some, axis],
                        land.upper[some, axis],
                    )
                    agree, widened = agree & ~spills, widened or spills.any()
                    logs[some[spills]] = np.nan
                finished[some] = agree | (panels == MOST_PANELS[m]) & ~np.isnan(logs[some])
            states, panels = states[~finished[states]], panels if widened else 2 * panels
        return states


@cache
def _panels(count: int, dim: int) -> tuple[Array, Array]:
    """Nodes and weights on the unit cube."""
    nodes, weights = np.polynomial.legendre.leggauss(12)
    line = (np.arange(count)[:, None] + (nodes + 1) / 2).ravel() / count
    weights = np.tile(weights, count) / 2 / count
    index = np.indices((len(line),) * dim).reshape(dim, -1).T
    return line[index], weights[index].prod(axis=1)
