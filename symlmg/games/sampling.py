"""Sampling the density ``exp(-J)``: points are drawn from heavy-tailed bumps on its peaks, and weighted."""

from collections.abc import Callable, Iterator

import numpy as np

from ..errors import ConvergenceError, InputError
from ..fields import Array
from .landscape import Landscape
from .modes import find_modes
from .peaks import CHUNK, NEGLIGIBLE, Peaks, Wells, at_modes, broad, in_chunks, joined, local_modes

#: The effective number of weighted points behind each sample.
SAMPLE_POINTS = 40
MOST_POINTS = 2**22
MOST_PEAKS = 512
#: The part of the points that goes to bumps that are kept whatever their mass.
RESERVE = 0.15

#: Minus a log-density, for some states of a landscape and points ``v`` (states, count, m).
Energy = Callable[[Landscape, Array], Array]


def truncated(land: Landscape, v: Array) -> Array:
    return np.where(land.excess(v) > 0, np.inf, land.value(v))


def require_room(land: Landscape) -> None:
    if (land.lower >= land.upper).any():
        raise InputError("limits leave a control no room, so it has no density; widen them, or use mode.")


def proposals(land: Landscape, states: Array, energy: Energy = truncated) -> Iterator[tuple[Array, "Proposal"]]:
    """Groups of these states, with their proposals."""
    wells = Wells.of(land)
    for some in in_chunks(states, 4 * wells.most_sets(len(land.scale))):
        yield some, Proposal(land[some], wells, energy)


def _evenly(rng: np.random.Generator, states: int, count: int, dim: int) -> Array:
    """For each state, points that are each uniform in the unit cube, and that fill it evenly together."""
    root = 1.5
    for _ in range(40):
        root = (1 + root) ** (1 / dim)
    strides = np.append(1 / count, root ** -np.arange(1.0, dim))
    return (rng.random((states, 1, dim)) + np.arange(count)[:, None] * strides) % 1


def _student(uniform: Array) -> Array:
    """Quantiles of Student's t with four degrees of freedom."""
    root = np.sqrt(np.maximum(4 * uniform * (1 - uniform), 1e-30))
    return np.copysign(2 * np.sqrt(np.maximum(np.cos(np.arccos(root) / 3) / root - 1, 0)), uniform - 0.5)


class Proposal:
    """For each state, a mixture of products of Student's t distributions: one on each peak, and wide ones."""

    def __init__(self, land: Landscape, wells: Wells, energy: Energy) -> None:
        self.land, self.energy, m = land, energy, len(land.scale)
        point, value = find_modes(land)
        low, high = land.region(point, value, 12.0)
        mode = at_modes(land, point[:, None])
        peaks = joined([mode, *local_modes(land, wells, low, high)])
        peaks = peaks.chosen(peaks.heaviest(MOST_PEAKS, NEGLIGIBLE))
        spread = np.where((peaks.masses > peaks.masses[:, :1] - 8)[..., None], peaks.centers, point[:, None])
        widths = np.minimum(np.maximum(np.ptp(spread, axis=1), 1), np.maximum(high - low, 1e-100))
        wide = Peaks(spread.mean(axis=1, keepdims=True), np.eye(m) / widths[:, None, None] ** 2, mode.masses)
        kept = [mode, wide, broad(land)]
        if energy is not truncated:
            passive = np.broadcast_to(land.precision, mode.precisions.shape)
            kept += [Peaks(center, passive, mode.masses) for center in (mode.centers, 0 * mode.centers)]
        self.reserved = len(kept)
        self.centers, precisions, _ = joined([*kept, peaks])
        curvatures, axes = np.linalg.eigh(precisions)
        sharpness = np.sqrt(np.maximum(curvatures, 1e-15 * curvatures[..., -1:]))[..., None, :]
        self.roots, self.whiteners, self.heights = axes / sharpness, axes * sharpness, sharpness.prod(axis=(2, 3))
        self.best = energy(land, land.within(point[:, None]))[:, 0] if energy is not truncated else value
        self._share(np.exp((peaks.masses - peaks.masses[:, :1]) / 2), np.zeros((len(land), len(kept))))

    def _share(self, weights: Array, reserved_weights: Array) -> None:
        shares = np.column_stack([reserved_weights, weights]) + 1e-300
        self.shares = (1 - RESERVE) * shares / shares.sum(axis=1, keepdims=True)
        self.shares[:, : self.reserved] += RESERVE / self.reserved

    def _densities(self, states: Array, points: Array) -> Iterator[tuple[int, Array]]:
        """Each bump's part of the proposal's density."""
        columns = np.ascontiguousarray(points.mT)
        for j in np.flatnonzero((self.shares[states] > 1e-100).any(axis=0)):
            z = self.whiteners[states, j].mT @ (columns - self.centers[states, j, :, None])
            tails = (1 + z * z / 4).prod(axis=1)
            peak = self.shares[states, j] * self.heights[states, j] * 0.375 ** points.shape[2]
            with np.errstate(over="ignore"):
                yield int(j), peak[:, None] / (tails * tails * np.sqrt(tails))

    def _draw(self, states: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Points, the density at them relative to the best mode's, and the proposal's."""
        uniform = _evenly(rng, len(states), count, 1 + len(self.land.scale))
        rows = np.arange(len(states))[:, None]
        ends = (self.shares[states].cumsum(axis=1).clip(max=1) + rows).ravel()
        which = np.searchsorted(ends, uniform[..., 0] + rows) - rows * self.shares.shape[1]
        drawn = states[:, None], which.clip(0, self.shares.shape[1] - 1)
        points = self.centers[drawn] + (self.roots[drawn] * _student(uniform[..., None, 1:])).sum(axis=-1)
        heights = np.exp(np.minimum(self.best[states, None] - self.energy(self.land[states], points), 300))
        return points, heights, sum((part for _, part in self._densities(states, points)), np.array(1e-300))

    def adapt(self, rng: np.random.Generator) -> None:
        """Move the shares towards the mass that each bump is seen to carry."""
        count, masses = 2000 + 24 * self.shares.shape[1], np.zeros(self.shares.shape)
        for some in in_chunks(np.arange(len(self.land)), count):
            points, heights, density = self._draw(some, count, rng)
            weights = heights / density / density
            for j, part in self._densities(some, points):
                masses[some, j] = (weights * part).sum(axis=1)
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
            if drawn.max() >= MOST_POINTS:
                raise ConvergenceError("The policy's density is too irregular to sample; use its mode, or a Grid.")
            for some in in_chunks(places, count):
                points, heights, density = self._draw(states[some], count, rng)
                weights = heights / density
                absorb(some, points, weights)
                sums[some] += weights.sum(axis=1)
                squares[some] += (weights**2).sum(axis=1)
            drawn[places] += count
            places = places[sums[places] ** 2 <= wanted * squares[places]]
            count = min(2 * count, CHUNK)
        return drawn

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        """Resample by weight, and then once more with the winner among fresh points, which squares the small bias."""
        chosen, (held, totals) = self.centers[states, 0], np.zeros((2, len(states)))
        if self.shares.shape[1] > 16 and len(states) > 100 * len(self.land):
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


def sampled(land: Landscape, rng: np.random.Generator, energy: Energy = truncated) -> Array:
    """One point for each state. Equal states share a proposal."""
    _, firsts, owners = np.unique(land.x, axis=0, return_index=True, return_inverse=True)
    points, owners = np.empty(land.mean.shape), owners.ravel()
    for some, proposal in proposals(land[firsts], np.arange(len(firsts)), energy):
        rows = np.flatnonzero((some[0] <= owners) & (owners <= some[-1]))
        points[rows] = proposal.sample(owners[rows] - some[0], rng)
    return points
