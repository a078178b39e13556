"""The normaliser and the mean of the density ``exp(-J)``.

With one or two controls they come from Gauss-Legendre panels, refined until they agree. Otherwise, or where panels
cannot resolve the density, they come from weighted samples.
"""

from functools import cache

import numpy as np

from ..fields import Array
from .landscape import Landscape
from .sampling import Proposal, in_chunks

#: Nodes in a panel along each axis, and the most panels there for one and two controls.
ORDER, MOST_PANELS = 12, {1: 4096, 2: 128}
AGREEMENT = 1e-8
#: The effective number of weighted points behind each sampled mean.
MEAN_POINTS = 20_000


def integrals(land: Landscape) -> tuple[Array, Array]:
    """The log of the integral of ``exp(-J)``, and the mean."""
    proposal = Proposal(land)
    panels = _Panels(proposal)
    rest, logs, means = panels.refine(), panels.logs, panels.means
    totals, moments = np.zeros(len(logs)), np.zeros(means.shape)

    def absorb(states: Array, points: Array, weights: Array) -> None:
        totals[states] += weights.sum(axis=1)
        moments[states] += (weights[:, None] @ points)[:, 0]

    drawn = proposal.until_effective(rest, MEAN_POINTS, np.random.default_rng(0), absorb)
    logs[rest] = np.log(totals[rest] / drawn[rest]) - proposal.best[rest]
    means[rest] = moments[rest] / totals[rest, None]
    return logs, means


class _Panels:
    """For each state, a box around its modes and the latest integrals over it; a NaN log means none yet."""

    def __init__(self, proposal: Proposal) -> None:
        self.land, self.finest = proposal.land, proposal.finest
        self.low, self.high = self.land.within(proposal.low), self.land.within(proposal.high)
        self.logs, self.means = np.full(len(self.land), np.nan), np.zeros(self.low.shape)

    def refine(self) -> Array:
        """Returns the states that panels cannot resolve."""
        states, count, m = np.arange(len(self.land)), 2, self.low.shape[1]
        for _ in range(60):
            if not len(states) or count > MOST_PANELS.get(m, 0):
                break
            fine_enough = ((self.high - self.low)[states] <= 8 * count * self.finest[states]).all(axis=1)
            agreed, widened = np.zeros((2, len(self.land)), bool)
            for some in in_chunks(states[fine_enough], (ORDER * count) ** m):
                agreed[some], widened[some] = self._integrate(some, count)
            finished = ~np.isnan(self.logs) & (agreed | (count == MOST_PANELS[m]))
            states, count = states[~finished[states]], count if widened.any() else 2 * count
        return states

    def _integrate(self, states: Array, count: int) -> tuple[Array, Array]:
        """Whether each result agrees with the last, and whether its box had to be widened."""
        size = self.high[states] - self.low[states]
        nodes, weights = _rule(count, size.shape[1])
        points = self.low[states, None] + size[:, None] * nodes
        values = self.land[states].value(points)
        least = values.min(axis=1)
        heights = least[:, None] - values
        masses = np.exp(heights) * weights
        total = masses.sum(axis=1)
        logs = np.log(total) + np.log(size).sum(axis=1) - least
        means = (masses[:, None] @ points)[:, 0] / total[:, None]
        slack = AGREEMENT ** (1 / size.shape[1]) + 1e-14 * abs(logs)
        agree = abs(logs - self.logs[states]) <= slack
        agree &= (abs(means - self.means[states]) <= slack[:, None] * size).all(axis=1)
        widened = self._widen(states, heights, nodes)
        self.logs[states], self.means[states] = np.where(widened, np.nan, logs), means
        return agree, widened

    def _widen(self, states: Array, heights: Array, nodes: Array) -> Array:
        """Move each face that still has weight on it outwards, by half the box. Returns where any has moved."""
        land, low, high = self.land[states], self.low[states], self.high[states]
        for ends, old, edge, side in ((self.low, low, nodes.min(), -1), (self.high, high, nodes.max(), 1)):
            spills = np.column_stack([heights[:, on_face].max(axis=1) > -20 for on_face in edge == nodes.T])
            ends[states] = land.within(old + side * spills * (high - low) / 2)
        return ((self.low[states] != low) | (self.high[states] != high)).any(axis=1)


@cache
def _rule(count: int, dim: int) -> tuple[Array, Array]:
    """Nodes and weights on the unit cube."""
    nodes, weights = np.polynomial.legendre.leggauss(ORDER)
    line = (np.arange(count)[:, None] + (nodes + 1) / 2).ravel() / count
    weights = np.tile(weights, count) / 2 / count
    index = np.indices((len(line),) * dim).reshape(dim, -1).T
    return line[index], weights[index].prod(axis=1)
