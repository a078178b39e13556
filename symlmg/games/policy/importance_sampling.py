"""Sampling the density ``exp(-J)``: points are drawn from heavy-tailed bumps on its peaks, and weighted."""

from collections.abc import Callable, Iterator

import numpy as np

from symlmg.errors import ConvergenceError, InputError, LimitError
from symlmg.fields import Array

from .global_mode import find_modes
from .objective_batches import ObjectiveBatch
from .peak_cover import (
    BEAM,
    CHUNK,
    LOST,
    NEGLIGIBLE,
    Peaks,
    Wells,
    at_modes,
    broad,
    in_chunks,
    joined,
    local_modes,
    where_wells_meet,
)
from .student_mixtures import mixture_density, student_quantiles

#: The effective number of weighted points behind each sample.
SAMPLE_POINTS = 40
MOST_POINTS = 2**22
#: The most points times bumps for one state.
MOST_WORK = 2**32
#: The share of mass that may lie in peaks with no bump, once the most sets of wells have been kept.
LAST_LOST = 1e-2
#: The part of the points that goes to bumps that are kept whatever their mass.
RESERVE = 0.15

#: Minus a log-density, for some states of a batch and points ``v`` (states, count, m).
Energy = Callable[[ObjectiveBatch, Array], Array]


def truncated(batch: ObjectiveBatch, v: Array) -> Array:
    return np.where(batch.excess(v) > 0, np.inf, batch.value(v))


def require_free_controls(batch: ObjectiveBatch) -> None:
    if (batch.lower >= batch.upper).any():
        raise InputError("limits leave a control no room, so it has no density; widen them, or use mode.")


def proposals(batch: ObjectiveBatch, states: Array, energy: Energy = truncated) -> Iterator[tuple[Array, "Proposal"]]:
    """Groups of these states, with their proposals."""
    wells = Wells.of(batch)
    for some in in_chunks(states, 4 * wells.most_sets(len(batch.scale))):
        proposal = Proposal(batch[some], wells, energy, BEAM)
        if proposal.lost.max() <= LOST:
            yield some, proposal
        else:
            yield from ((state, _with_all_peaks(batch[state], wells, energy)) for state in some[:, None])


def _with_all_peaks(batch: ObjectiveBatch, wells: Wells, energy: Energy) -> "Proposal":
    for beam in (BEAM, 4 * BEAM, 16 * BEAM):
        proposal = Proposal(batch, wells, energy, beam)
        if proposal.lost[0] <= LOST:
            break
    if proposal.lost[0] > LAST_LOST:
        raise LimitError(
            f"The policy's probability is spread over more than {beam:,} separate peaks, which is too many to add up; "
            "widen the narrowest wells, or use its mode."
        )
    return proposal


def _evenly(rng: np.random.Generator, states: int, count: int, dim: int) -> Array:
    """For each state, points that are each uniform in the unit cube, and that fill it evenly together."""
    root = 1.5
    for _ in range(40):
        root = (1 + root) ** (1 / dim)
    strides = np.append(1 / count, root ** -np.arange(1.0, dim))
    return (rng.random((states, 1, dim)) + np.arange(count)[:, None] * strides) % 1


class Proposal:
    """For each state, a mixture of products of Student's t distributions: one on each peak, and wide ones."""

    def __init__(self, batch: ObjectiveBatch, wells: Wells, energy: Energy, beam: int) -> None:
        self.batch, self.energy, m = batch, energy, len(batch.scale)
        point, value = find_modes(batch)
        low, high = batch.region(point, value, 12.0)
        mode, base = at_modes(batch, point[:, None]), broad(batch)
        products, lost = where_wells_meet(batch, base, wells, beam)
        peaks = joined([mode, *products, *local_modes(batch, products, low, high)])
        places = peaks.heaviest(2 * beam, NEGLIGIBLE)
        self.lost, peaks = np.maximum(lost, peaks.lost(places, [])), peaks.chosen(places)
        spread = np.where((peaks.masses > peaks.masses[:, :1] - 8)[..., None], peaks.centers, point[:, None])
        widths = np.minimum(np.maximum(np.ptp(spread, axis=1), 1), np.maximum(high - low, 1e-100))
        wide = Peaks(spread.mean(axis=1, keepdims=True), np.eye(m) / widths[:, None, None] ** 2, mode.masses)
        kept = [mode, wide, base]
        if energy is not truncated:
            passive = np.broadcast_to(batch.precision, mode.precisions.shape)
            kept += [Peaks(center, passive, mode.masses) for center in (mode.centers, 0 * mode.centers)]
        self.reserved = len(kept)
        self.centers, precisions, _ = joined([*kept, peaks])
        curvatures, axes = np.linalg.eigh(precisions)
        sharpness = np.sqrt(np.maximum(curvatures, 1e-15 * curvatures[..., -1:]))[..., None, :]
        self.roots = axes / sharpness
        self.whiteners = axes * sharpness
        self.heights = sharpness.prod(axis=(2, 3))
        self.best = energy(batch, batch.within(point[:, None]))[:, 0] if energy is not truncated else value
        self._share(np.exp((peaks.masses - peaks.masses[:, :1]) / 2), np.zeros((len(batch), len(kept))))

    def _share(self, weights: Array, reserved_weights: Array) -> None:
        shares = np.column_stack([reserved_weights, weights]) + 1e-300
        self.shares = (1 - RESERVE) * shares / shares.sum(axis=1, keepdims=True)
        self.shares[:, : self.reserved] += RESERVE / self.reserved

    def _draw(self, states: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Points, their weights relative to the density at the best mode, and the bump that each came from."""
        uniform = _evenly(rng, len(states), count, 1 + len(self.batch.scale))
        rows = np.arange(len(states))[:, None]
        ends = (self.shares[states].cumsum(axis=1).clip(max=1) + rows).ravel()
        which = np.searchsorted(ends, uniform[..., 0] + rows) - rows * self.shares.shape[1]
        drawn = states[:, None], which.clip(0, self.shares.shape[1] - 1)
        points = self.centers[drawn] + (self.roots[drawn] * student_quantiles(uniform[..., None, 1:])).sum(axis=-1)
        heights = np.exp(np.minimum(self.best[states, None] - self.energy(self.batch[states], points), 300))
        masses = np.where(self.shares[states] > 1e-100, self.shares[states] * self.heights[states], 0)
        return points, heights / mixture_density(masses, self.centers[states], self.whiteners[states], points), drawn[1]

    def adapt(self, rng: np.random.Generator) -> None:
        """Move the shares towards the mass that each bump is seen to carry."""
        count, masses = 2000 + 24 * self.shares.shape[1], np.zeros(self.shares.shape)
        for some in in_chunks(np.arange(len(self.batch)), count):
            _, weights, bumps = self._draw(some, count, rng)
            np.add.at(masses, (some[:, None], bumps), weights)
        weights = (masses / (masses.sum(axis=1, keepdims=True) + 1e-300)) ** 0.75 + 0.1 * self.shares
        self._share(weights[:, self.reserved :], weights[:, : self.reserved])

    def until_effective(
        self, states: Array, wanted: int, rng: np.random.Generator, absorb: Callable[[Array, Array, Array], None]
    ) -> Array:
        """Draw until each of these ``states``, which may repeat, has weights worth ``wanted`` equal ones.

        ``absorb`` takes places in ``states``, their points and their weights. Returns how many points each took.
        """
        sums, squares, drawn = np.zeros((3, len(states)))
        places, count = np.arange(len(states)), 2 * wanted
        while len(places):
            if drawn.max() >= min(MOST_POINTS, MOST_WORK / self.shares.shape[1]):
                raise ConvergenceError("The policy's density is too irregular to sample; use its mode, or a Grid.")
            for some in in_chunks(places, count):
                points, weights, _ = self._draw(states[some], count, rng)
                absorb(some, points, weights)
                sums[some] += weights.sum(axis=1)
                squares[some] += (weights**2).sum(axis=1)
            drawn[places] += count
            places = places[sums[places] ** 2 <= wanted * squares[places]]
            count = min(2 * count, CHUNK)
        return drawn

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        """Resample by weight, and then once more with the winner among fresh points, which squares the small bias."""
        chosen = self.centers[states, 0]
        held, totals = np.zeros((2, len(states)))
        if self.shares.shape[1] > 16 and len(states) > 100 * len(self.batch):
            self.adapt(rng)

        def absorb(places: Array, points: Array, weights: Array) -> None:
            running = totals[places, None] + weights.cumsum(axis=1)
            pick = rng.random(len(places)) * running[:, -1]
            rows = np.flatnonzero(pick > totals[places])
            winners = (running[rows] < pick[rows, None]).sum(axis=1)
            chosen[places[rows]], held[places[rows]] = points[rows, winners], weights[rows, winners]
            totals[places] = running[:, -1]

        for _ in range(2):
            self.until_effective(states, SAMPLE_POINTS, rng, absorb)
            totals[:] = held
        return chosen


def sampled(batch: ObjectiveBatch, rng: np.random.Generator, energy: Energy = truncated) -> Array:
    """One point for each state. Equal states share a proposal."""
    _, firsts, owners = np.unique(batch.x, axis=0, return_index=True, return_inverse=True)
    points, owners = np.empty(batch.mean.shape), owners.ravel()
    for some, proposal in proposals(batch[firsts], np.arange(len(firsts)), energy):
        rows = np.flatnonzero((some[0] <= owners) & (owners <= some[-1]))
        points[rows] = proposal.sample(owners[rows] - some[0], rng)
    return points
