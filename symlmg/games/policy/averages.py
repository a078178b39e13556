"""The normaliser and the mean of the density ``exp(-J)``.

With one or two controls they come from one even lattice if the density is gentle and fades before any limit. If not,
they come from Gauss-Legendre rules on boxes, which are halved until no term can hide between their nodes. With more
controls, or where that takes too many boxes, they come from weighted points.
"""

from functools import cache

import numpy as np

from symlmg.fields import Array

from .global_mode import find_modes
from .importance_sampling import Energy, Proposal, proposals, truncated
from .landscapes import Landscape
from .peak_cover import at_modes, in_chunks

#: Nodes in a box along each axis.
ORDER = 20
#: Half a box spans at most this many widths of a term, and of the quadratic part.
TERM_WIDTHS, BOWL_WIDTHS = 4.0, 6.5
#: Nodes of the lattices along each axis, and how many widths of a term, or of the quadratic part, may lie between two.
LATTICES, SPACING = (24, 36, 54), 0.7
#: The error allowed in one box, as a share of the whole.
ERROR = 1e-9
MOST_BOXES = 40_000
#: The effective number of weighted points behind each sampled mean.
MEAN_POINTS = 30_000


def integrals(land: Landscape, energy: Energy = truncated) -> tuple[Array, Array]:
    """The log of the integral of ``exp(-energy)`` over ``v``, and the mean of the controls held to their limits."""
    logs, means, rest = np.zeros(len(land)), np.zeros(land.mean.shape), np.ones(len(land), bool)
    if len(land.scale) <= 2 and energy is truncated:
        for some in in_chunks(np.arange(len(land)), 2000):
            logs[some], means[some], rest[some] = _Boxes(land[some]).integrals()
    for some, proposal in proposals(land, np.flatnonzero(rest), energy):
        logs[some], means[some] = _from_points(proposal)
    return logs, means


def _from_points(proposal: Proposal) -> tuple[Array, Array]:
    land, rng = proposal.land, np.random.default_rng(0)
    totals, moments = np.zeros(len(land)), np.zeros(land.mean.shape)

    def absorb(states: Array, points: Array, weights: Array) -> None:
        moves = (points @ land.scale.T).clip(*(land.limits[:, None, None] - land.mean[states, None]))
        totals[states] += weights.sum(axis=1)
        moments[states] += (weights[:, None] @ moves)[:, 0]

    proposal.adapt(rng)
    drawn = proposal.until_effective(np.arange(len(land)), MEAN_POINTS, rng, absorb)
    return np.log(totals / drawn) - proposal.best, land.mean + moments / totals[:, None]


class _Boxes:
    """The boxes still open, each with the state that ``owns`` it, and each state's sums over the others."""

    def __init__(self, land: Landscape) -> None:
        self.land, (self.mode, self.best) = land, find_modes(land)
        #: The mass of the highest peak, which the whole cannot fall far short of.
        self.least = np.exp(at_modes(land, self.mode[:, None]).masses[:, 0] + self.best) / 10
        low, high = land.region(self.mode, self.best, 22 - np.log(self.least.clip(1e-30, 0.1)))
        self.fades = ((land.lower < low) & (high < land.upper)).all(axis=1) & (not land.tied)
        self.owns, self.center, self.half = np.arange(len(land)), (low + high) / 2, (high - low) / 2
        self.totals, self.moments = np.zeros(len(land)), np.zeros(low.shape)
        self.stiffness = np.sqrt(np.diagonal(land.bowl()[1], axis1=1, axis2=2))

    def integrals(self) -> tuple[Array, Array, Array]:
        """The logs, the mean controls, and which states took too many boxes."""
        self._try_lattices()
        used = np.zeros(len(self.land))
        while len(self.owns):
            used += np.bincount(self.owns, minlength=len(used))
            self._keep(used[self.owns] <= MOST_BOXES)
            if len(self.owns):
                self._refine()
        failed = (used > MOST_BOXES) | ~(self.totals > 0)
        totals = np.where(failed, 1, self.totals)
        return np.log(totals) - self.best, self.land.controls(self.mode + self.moments / totals[:, None]), failed

    def _keep(self, boxes: Array) -> None:
        self.owns, self.center, self.half = self.owns[boxes], self.center[boxes], self.half[boxes]

    def _try_lattices(self) -> None:
        """Close each state's only box if a lattice resolves it."""
        spans = 2 * np.maximum(self.land.box(self.center, self.half)[1], self.half * self.stiffness).max(axis=1)
        unfinished = np.ones(len(self.land), bool)
        for count in LATTICES:
            if len(states := np.flatnonzero(unfinished & self.fades & (spans <= SPACING * count))):
                unfinished[states] = ~self._on_lattice(states, count)
        self._keep(unfinished)

    def _on_lattice(self, states: Array, count: int) -> Array:
        """Add up the states that a lattice resolves, and return which they are."""
        half, m = self.half[states], self.half.shape[1]
        nodes, signs = _lattice(count, m)
        points = self.center[states, None] + half[:, None] * nodes
        rise = np.minimum(self.land[states].value(points) - self.best[states, None], 1e100)
        masses = np.exp(np.minimum(-rise, 300)) * (2 * half / count).prod(axis=1)[:, None]
        totals = masses.sum(axis=1)
        # Alternating sums give the error at twice the spacing, and the lattice's own is at most about its square.
        resolved = abs(masses @ signs).max(axis=1) < ERROR**0.5 * totals
        # No peak that counts may be too sharp for the nodes around it.
        for axis in range(1, 1 + m):
            lines = rise.reshape(-1, *(count,) * m).swapaxes(axis, -1)
            bends = np.diff(lines, 2)
            resolved &= ((bends < 4) | (lines[..., 1:-1] - bends > 20)).reshape(len(states), -1).all(axis=1)
        moments = (masses[:, None] @ (points - self.mode[states, None]))[:, 0]
        self.totals[states[resolved]], self.moments[states[resolved]] = totals[resolved], moments[resolved]
        return resolved

    def _refine(self) -> None:
        floor, widths = self.land[self.owns].box(self.center, self.half)
        allowed = ERROR * np.maximum(self.totals, self.least)[self.owns]
        most = np.exp(np.fmin(self.best[self.owns] - floor, 300)) * (2 * self.half).prod(axis=1)
        coarseness = np.maximum(widths / TERM_WIDTHS, self.half * self.stiffness[self.owns] / BOWL_WIDTHS)
        unfinished, axes = most > allowed, coarseness.argmax(axis=1)
        for some in in_chunks(np.flatnonzero(unfinished & (coarseness.max(axis=1) <= 1)), ORDER ** widths.shape[1]):
            unfinished[some], axes[some] = self._integrate(some, allowed[some])
        self._keep(unfinished)
        step = self.half / 2 * np.eye(widths.shape[1])[axes[unfinished]]
        self.owns, self.half = np.tile(self.owns, 2), np.tile(self.half - step, (2, 1))
        self.center = np.vstack([self.center - step, self.center + step])

    def _integrate(self, boxes: Array, allowed: Array) -> tuple[Array, Array]:
        """Add up the boxes that the rule resolves. Returns which it does not, and each one's roughest axis."""
        owns, half = self.owns[boxes], self.half[boxes]
        nodes, weights, highest = _rule(half.shape[1])
        points = self.center[boxes, None] + half[:, None] * nodes
        values = self.land[owns].value(points)
        least = np.minimum(values.min(axis=1), 1e300)
        shape = np.exp(least[:, None] - values) * weights
        masses = shape * (np.exp(np.minimum(self.best[owns] - least, 300)) * half.prod(axis=1))[:, None]
        # The rule is exact to twice the degree of these Legendre coefficients, so its error is about their square.
        tails = abs(shape @ highest).sum(axis=-1).T / (shape.sum(axis=1)[:, None] + 1e-300)
        tail, total = tails.max(axis=1), masses.sum(axis=1)
        rough = (tail > 0.02) | (total * tail * (tail + 1e-4) > allowed)
        np.add.at(self.totals, owns[~rough], total[~rough])
        moments = (masses[:, None] @ (points - self.mode[owns, None]))[:, 0]
        np.add.at(self.moments, owns[~rough], moments[~rough])
        return rough, tails.argmax(axis=1)


@cache
def _lattice(count: int, dim: int) -> tuple[Array, Array]:
    """Even nodes for ``|y| <= 1``, and columns of signs. These alternate along each set of axes. They come again
    times each coordinate, so that no symmetry of the density cancels them all."""
    index = np.indices((count,) * dim).reshape(dim, -1).T
    nodes, signs = (2 * index + 1) / count - 1, (-1.0) ** (index @ np.indices((2,) * dim).reshape(dim, -1)[:, 1:])
    return nodes, np.hstack([signs, *(signs * 4 * place[:, None] for place in nodes.T)])


@cache
def _rule(dim: int) -> tuple[Array, Array, Array]:
    """Nodes and weights for ``|y| <= 1``, and the highest Legendre polynomials of each axis at the nodes."""
    line, weights = np.polynomial.legendre.leggauss(ORDER)
    index = np.indices((ORDER,) * dim).reshape(dim, -1).T
    highest = np.polynomial.legendre.legvander(line, ORDER - 1)[:, -2:] * (2 * ORDER - 1)
    return line[index], weights[index].prod(axis=1), highest[index.T]
