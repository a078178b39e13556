"""The normaliser, the mean and samples of the density ``exp(-J)``.

With one or two controls the first two come from one even lattice if the density is gentle and fades before any limit.
If not, they come from Gauss-Legendre rules on boxes, which are cut along sharp edges, and halved until no term can hide
between their nodes. With more controls, or where that takes too many boxes, they come from weighted points. So do
samples, but beside sharp edges they are drawn from those boxes.
"""

from functools import cache, reduce

import numpy as np

from symlmg.fields import Array

from .global_mode import find_modes
from .importance_sampling import Energy, Proposal, proposals, sampled, truncated
from .objective_batches import ObjectiveBatch
from .peak_cover import at_modes, in_chunks
from .trapezoids import Trapezoids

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
#: In a box that the rule resolves, the density is nowhere more than this many times its largest value at a node.
HEADROOM = 2.0
#: The points that are tried at once for one sample.
TRIES = 32


def integrals(batch: ObjectiveBatch, energy: Energy = truncated) -> tuple[Array, Array]:
    """The log of the integral of ``exp(-energy)`` over ``v``, and the mean of the controls held to their limits."""
    logs = np.zeros(len(batch))
    means = np.zeros(batch.mean.shape)
    rest = np.ones(len(batch), bool)
    if len(batch.scale) <= 2 and energy is truncated:
        for some in in_chunks(np.arange(len(batch)), 2000):
            part = batch[some]
            logs[some], means[some], rest[some] = _Boxes(part, *find_modes(part)).integrals()
    for some, proposal in proposals(batch, np.flatnonzero(rest), energy):
        logs[some], means[some] = _from_points(proposal)
    return logs, means


def samples(batch: ObjectiveBatch, rng: np.random.Generator, energy: Energy = truncated) -> Array:
    """One point ``v`` for each state."""
    points, rest = np.zeros(batch.mean.shape), np.ones(len(batch), bool)
    if len(batch.scale) <= 2 and energy is truncated and len(batch.setting.sharp_edges):
        _, firsts, owners = np.unique(batch.x, axis=0, return_index=True, return_inverse=True)
        for some in in_chunks(np.arange(len(firsts)), 2000):
            part, rows = batch[firsts[some]], np.flatnonzero(np.isin(owners, some))
            boxes, states = _Boxes(part, *find_modes(part)), owners.ravel()[rows] - some[0]
            rest[rows] = boxes.integrals(lattices=False)[2][states]
            if (drawn := ~rest[rows]).any():
                points[rows[drawn]] = boxes.sample(states[drawn], rng)
    if rest.any():
        points[rest] = sampled(batch[rest], rng, energy)
    return points


def _from_points(proposal: Proposal) -> tuple[Array, Array]:
    batch, rng = proposal.batch, np.random.default_rng(0)
    totals, moments = np.zeros(len(batch)), np.zeros(batch.mean.shape)

    def absorb(states: Array, points: Array, weights: Array) -> None:
        moves = (points @ batch.scale.T).clip(*(batch.limits[:, None, None] - batch.mean[states, None]))
        totals[states] += weights.sum(axis=1)
        moments[states] += (weights[:, None] @ moves)[:, 0]

    proposal.adapt(rng)
    drawn = proposal.until_effective(np.arange(len(batch)), MEAN_POINTS, rng, absorb)
    return np.log(totals / drawn) - proposal.best, batch.mean + moments / totals[:, None]


class _Boxes:
    """The boxes that are still open, and each state's sums over the others."""

    def __init__(self, batch: ObjectiveBatch, mode: Array, best: Array, least: Array | None = None) -> None:
        self.batch, self.mode, self.best = batch, mode, best
        #: What the whole is taken to exceed. At first that follows from the curvature of the highest peak.
        self.least = np.exp(at_modes(batch, mode[:, None]).masses[:, 0] + best) / 10 if least is None else least
        low, high = batch.region(mode, best, 22 - np.log(self.least.clip(1e-30, 0.1)))
        self.fades = ((batch.lower < low) & (high < batch.upper)).all(axis=1) & (not batch.tied)
        self.center, self.half = (low + high) / 2, (high - low) / 2
        self.boxes = reduce(Trapezoids.cut, batch.edges.swapaxes(0, 1), Trapezoids.between(low, high))
        self.totals, self.moments = np.zeros(len(batch)), np.zeros(low.shape)
        self.hessian = batch.bowl()[1]
        #: The boxes that have been added up, with each one's mass and the most mass for each volume of its cube.
        self.closed: list[tuple[Trapezoids, Array, Array]] = []

    def integrals(self, *, lattices: bool = True, retry: bool = True) -> tuple[Array, Array, Array]:
        """The logs, the mean controls, and which states took too many boxes."""
        if lattices:
            self._try_lattices()
        used = np.zeros(len(self.batch))
        while len(self.boxes.owns):
            used += np.bincount(self.boxes.owns, minlength=len(used))
            self.boxes = self.boxes.chosen(used[self.boxes.owns] <= MOST_BOXES)
            if len(self.boxes.owns):
                self._refine()
        failed = (used > MOST_BOXES) | ~(self.totals > 0)
        totals = np.where(failed, 1, self.totals)
        logs = np.log(totals) - self.best
        means = self.batch.controls(self.mode + self.moments / totals[:, None])
        # Edges can cut a peak far shorter than its curvature says, and then too much has been neglected.
        if retry and (short := (used <= MOST_BOXES) & (self.totals < self.least / 10)).any():
            again = _Boxes(self.batch[short], self.mode[short], self.best[short], self.totals[short] + 1e-30)
            logs[short], means[short], failed[short] = again.integrals(lattices=lattices, retry=False)
            self.closed = [(boxes, masses * ~short[boxes.owns], peaks) for boxes, masses, peaks in self.closed]
            for boxes, masses, peaks in again.closed:
                self.closed.append((boxes._replace(owns=np.flatnonzero(short)[boxes.owns]), masses, peaks))
        return logs, means, failed

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        """For each of these ``states``, which may repeat, a closed box by its mass and a point in it by rejection."""
        parts, *columns = zip(*self.closed)
        boxes = Trapezoids.joined(list(parts))
        masses, peaks = (np.concatenate(column) for column in columns)
        order = np.flatnonzero(masses)
        order = order[boxes.owns[order].argsort(kind="stable")]
        owns, masses = boxes.owns[order], masses[order]
        running = (masses / np.bincount(owns, masses)[owns]).cumsum()
        first = np.searchsorted(owns, states)
        last = np.searchsorted(owns, states, side="right") - 1
        picks = order[np.searchsorted(running, running[last] - rng.random(len(states))).clip(first, last)]
        points = np.empty((len(states), len(self.batch.scale)))
        waiting = np.arange(len(states))
        while len(waiting):
            own = boxes.chosen(picks[waiting])
            tried, volumes = own.mapped(rng.uniform(-1, 1, (len(waiting), TRIES, points.shape[1])))
            heights = np.exp(self.best[own.owns, None] - self.batch[own.owns].value(tried)) * volumes
            accepted = rng.random(heights.shape) * HEADROOM * peaks[picks[waiting], None] < heights
            points[waiting] = tried[np.arange(len(waiting)), accepted.argmax(axis=1)]
            waiting = waiting[~accepted.any(axis=1)]
        return points

    def _survey(self, boxes: Trapezoids) -> tuple[Array, Array, Array]:
        """The most mass in each, and how many widths of a term and of the quadratic part each half side spans."""
        center, sides = boxes.parallelograms()
        floor, widths = self.batch[boxes.owns].box(center, sides)
        volumes = (2 * np.diagonal(sides, axis1=1, axis2=2)).prod(axis=1)
        most = np.exp(np.fmin(self.best[boxes.owns] - floor, 300)) * volumes
        return most, widths, np.sqrt(abs((self.hessian[boxes.owns] @ sides * sides).sum(axis=1)))

    def _try_lattices(self) -> None:
        """Close each state's box if it is the only one, and a lattice resolves it."""
        whole = self.fades & (np.bincount(self.boxes.owns) == 1)
        if not whole.any():
            return
        spans = np.full(len(self.batch), np.inf)
        boxes = self.boxes.chosen(whole[self.boxes.owns])
        spans[boxes.owns] = 2 * np.maximum(*self._survey(boxes)[1:]).max(axis=1)
        unfinished = np.ones(len(self.batch), bool)
        for count in LATTICES:
            if len(states := np.flatnonzero(unfinished & (spans <= SPACING * count))):
                unfinished[states] = ~self._on_lattice(states, count)
        self.boxes = self.boxes.chosen(unfinished[self.boxes.owns])

    def _on_lattice(self, states: Array, count: int) -> Array:
        """Add up the states that a lattice resolves, and return which they are."""
        half, m = self.half[states], self.half.shape[1]
        nodes, signs = _lattice(count, m)
        points = self.center[states, None] + half[:, None] * nodes
        rise = np.minimum(self.batch[states].value(points) - self.best[states, None], 1e100)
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
        most, term_widths, bowl_widths = self._survey(self.boxes)
        allowed = ERROR * np.maximum(self.totals, self.least)[self.boxes.owns]
        coarseness = np.maximum(term_widths / TERM_WIDTHS, bowl_widths / BOWL_WIDTHS)
        unfinished, axes = most > allowed, coarseness.argmax(axis=1)
        ready = np.flatnonzero(unfinished & (coarseness.max(axis=1) <= 1))
        for some in in_chunks(ready, ORDER ** coarseness.shape[1]):
            unfinished[some], axes[some] = self._integrate(self.boxes.chosen(some), allowed[some])
        self.boxes = self.boxes.chosen(unfinished).halved(axes[unfinished])

    def _integrate(self, boxes: Trapezoids, allowed: Array) -> tuple[Array, Array]:
        """Add up the boxes that the rule resolves. Returns which it does not, and each one's roughest axis."""
        owns = boxes.owns
        nodes, weights, highest = _rule(len(self.batch.scale))
        points, volumes = boxes.mapped(nodes)
        values = self.batch[owns].value(points)
        least = np.minimum(values.min(axis=1), 1e300)
        shape = np.exp(least[:, None] - values) * weights
        masses = shape * volumes * np.exp(np.minimum(self.best[owns] - least, 300))[:, None]
        # The rule is exact to twice the degree of these Legendre coefficients, so its error is about their square.
        tails = abs(shape @ highest).sum(axis=-1).T / (shape.sum(axis=1)[:, None] + 1e-300)
        tail, total = tails.max(axis=1), masses.sum(axis=1)
        rough = (tail > 0.02) | (total * tail * (tail + 1e-4) > allowed)
        np.add.at(self.totals, owns[~rough], total[~rough])
        self.closed.append((boxes.chosen(~rough), total[~rough], (masses / weights).max(axis=1)[~rough]))
        moments = (masses[:, None] @ (points - self.mode[owns, None]))[:, 0]
        np.add.at(self.moments, owns[~rough], moments[~rough])
        return rough, tails.argmax(axis=1)


@cache
def _lattice(count: int, dim: int) -> tuple[Array, Array]:
    """Even nodes for ``|y| <= 1``, and columns of signs. These alternate along each set of axes. They come again
    times each coordinate, so that no symmetry of the density cancels them all."""
    index = np.indices((count,) * dim).reshape(dim, -1).T
    nodes = (2 * index + 1) / count - 1
    sets_of_axes = np.indices((2,) * dim).reshape(dim, -1)[:, 1:]
    signs = (-1.0) ** (index @ sets_of_axes)
    return nodes, np.hstack([signs, *(signs * 4 * place[:, None] for place in nodes.T)])


@cache
def _rule(dim: int) -> tuple[Array, Array, Array]:
    """Nodes and weights for ``|y| <= 1``, and the highest Legendre polynomials of each axis at the nodes."""
    line, weights = np.polynomial.legendre.leggauss(ORDER)
    index = np.indices((ORDER,) * dim).reshape(dim, -1).T
    highest = np.polynomial.legendre.legvander(line, ORDER - 1)[:, -2:] * (2 * ORDER - 1)
    return line[index], weights[index].prod(axis=1), highest[index.T]
