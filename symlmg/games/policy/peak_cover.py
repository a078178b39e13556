"""Gaussians that between them cover the density ``exp(-J)``.

The density is a broad Gaussian times ``1 + (exp(well) - 1)`` for each well, and each bracket's second part is nearly a
Gaussian. Multiplied out, that gives one Gaussian for each set of wells that meet. The sets are grown a well at a time,
and the heaviest are kept. Descents from their centres, and from scattered points, add the local modes.
"""

from typing import NamedTuple

import numpy as np

from symlmg.fields import Array

from .objective_batches import ObjectiveBatch
from .term_peaks import Bumps

#: The most sets of wells of one size that are kept at first.
BEAM = 256
#: A Gaussian this far below the heaviest in log mass is dropped.
NEGLIGIBLE = 16.0
#: The share of mass that may lie in dropped Gaussians.
LOST = 1e-3
#: The quantiles, by mass, at which dropped Gaussians are compared with those that are kept.
PROBES = (np.arange(32) + 0.5) / 32
#: The most edges whose sides count as wells.
MOST_EDGES = 64
#: Points handled at a time.
CHUNK = 400_000


def in_chunks(states: Array, points: int) -> list[Array]:
    """Groups of states, each of which has this many points."""
    size = 1 + CHUNK // points
    return [states[first : first + size] for first in range(0, len(states), size)]


class Peaks(NamedTuple):
    """Arrays with leading axes (states, count). Unused places have a log mass of minus infinity."""

    centers: Array
    precisions: Array
    masses: Array

    def chosen(self, places: Array) -> "Peaks":
        return Peaks(*(part[np.arange(len(places))[:, None], places] for part in self))

    @property
    def heights(self) -> Array:
        return self.masses + np.linalg.slogdet(self.precisions)[1] / 2

    def lost(self, places: Array, others: list["Peaks"]) -> Array:
        """The share of mass that is neither at these places, nor under the heavy tails of them or of the ``others``."""
        dropped, m = self.masses.copy(), self.centers.shape[-1]
        np.put_along_axis(dropped, places, -np.inf, axis=1)
        if (dropped == -np.inf).all():
            return np.zeros(len(places))
        kept = joined([self.chosen(places), *others])
        top = kept.masses.max(axis=1, keepdims=True).clip(-1e300)
        running = np.exp(dropped - top).cumsum(axis=1)
        probes = self.chosen(np.array([np.searchsorted(row, row[-1] * PROBES) for row in running]))
        moves = probes.centers[:, None] - kept.centers[:, :, None]
        squares = ((moves @ kept.precisions) * moves).sum(axis=-1)
        cover = (kept.heights[..., None] - (4 + m) / 2 * np.log1p(abs(squares) / 4)).max(axis=1)
        whole = running[:, -1] + np.exp(kept.masses - top).sum(axis=1) + 1e-300
        return (cover < probes.heights - 5).mean(axis=1) * running[:, -1] / whole

    def heaviest(self, most: int, margin: float = np.inf) -> Array:
        """The places of the heaviest distinct ones, and of at least one. Repeats lose their mass."""
        m = self.centers.shape[-1]
        keys = self.centers @ np.sqrt(np.arange(2, 2 + m)) + np.log(np.trace(self.precisions, axis1=2, axis2=3))
        order = np.where(self.masses > -np.inf, keys, 1e300).argsort(axis=1)
        states, places = np.nonzero(abs(np.diff(np.take_along_axis(keys, order, axis=1))) < 1e-7)
        self.masses[states, order[states, places + 1]] = -np.inf
        counts = (self.masses > self.masses.max(axis=1, keepdims=True) - margin).sum(axis=1)
        return np.argsort(-self.masses, axis=1, kind="stable")[:, : np.clip(counts.max(), 1, most)]


def joined(parts: list[Peaks]) -> Peaks:
    return Peaks(*(np.concatenate(arrays, axis=1) for arrays in zip(*parts)))


class Wells(NamedTuple):
    """Well ``j`` is about ``exp(-|rows[j] @ [1, x, u]|^2 / 2)``, and stands for part of term number ``terms[j]``."""

    rows: Array
    terms: Array

    @classmethod
    def of(cls, batch: ObjectiveBatch) -> "Wells":
        """The wells that bend ``J`` as much as the passive policy does."""
        groups = [g[(g.depth > 0.02) & (g.sharpness[:, 0] ** 2 * (1 + g.depth) > 2)] for g in batch.setting.bumps]
        groups = [group for group in groups if not group.is_edge] + _sharpest_edges(groups, batch.scale)
        rank = max((group.rows.shape[1] for group in groups), default=0)
        rows = [np.zeros((0, rank, 1 + batch.x.shape[1] + len(batch.scale)))]
        terms = [np.zeros(0, int)]
        count = 0
        for group in groups:
            own = group.rows.shape[1]
            # A polynomial moves a term's lowest points off its centre, by about its width.
            offsets = np.vstack([np.zeros(own), np.eye(own), -np.eye(own)]) * np.sqrt(group.degree)
            sharpening = np.full(len(group.depth), 2.0) if group.degree else np.maximum(0.8 * group.depth, 1)
            for offset in offsets[group.is_edge :] if group.degree else offsets[:1]:
                moved = group.rows - offset[:, None] * np.eye(1, group.rows.shape[2])
                rows.append(np.pad(moved * np.sqrt(sharpening)[:, None, None], [(0, 0), (0, rank - own), (0, 0)]))
                terms.append(count + np.arange(len(moved)))
            count += len(group.depth)
        return cls(np.concatenate(rows), np.concatenate(terms))

    def most_sets(self, m: int) -> int:
        """About the most sets that are tried at once for one state."""
        return 1 + len(self.terms) * min(BEAM, len(self.terms) ** m)


def _sharpest_edges(groups: list[Bumps], scale: Array) -> list[Bumps]:
    """Each distinct edge once, though many terms share it, and only the sharpest of them."""
    edges = [group[group.sharpness[:, 0] > 1] for group in groups if group.is_edge]
    if not sum(len(group.rows) for group in edges):
        return []
    rows = np.concatenate([group.rows[:, 0] for group in edges])
    sharpness = np.concatenate([group.sharpness[:, 0] for group in edges])
    order = np.argsort(-sharpness, kind="stable")
    keys = abs(rows[order] @ np.sqrt(np.arange(2, 2 + rows.shape[1]))) / sharpness[order]
    firsts = np.sort(np.unique(keys.round(8), return_index=True)[1])
    rows = rows[order[firsts[:MOST_EDGES]], None]
    return [Bumps.of(1, rows, scale, np.ones(len(rows)), np.ones(len(rows)), is_edge=True)]


def _weighed(batch: ObjectiveBatch, centers: Array, precisions: Array) -> Peaks:
    return Peaks(centers, precisions, -batch.value(centers) - np.linalg.slogdet(precisions)[1] / 2)


def _against_limits(batch: ObjectiveBatch, points: Array, gradient: Array, hessian: Array) -> Array:
    """A definite precision. Against a limit the density falls like an exponential, and a narrow box cuts it short."""
    held = (points <= batch.lower[:, None]) | (points >= batch.upper[:, None])
    extra = np.where(held, gradient, 0) ** 2 + 4 / np.maximum(batch.upper - batch.lower, 1e-100)[:, None] ** 2
    curvatures, axes = np.linalg.eigh(np.nan_to_num(hessian + extra[..., None] * np.eye(len(batch.scale))))
    return axes * np.maximum(curvatures, np.maximum(0.1, 1e-14 * curvatures[..., -1:]))[..., None, :] @ axes.mT


def at_modes(batch: ObjectiveBatch, points: Array) -> Peaks:
    gradient, hessian = batch.curvature(points)
    if batch.tied or batch.edges.size:
        hessian = hessian + gradient[..., None] * gradient[..., None, :]
    return _weighed(batch, points, _against_limits(batch, points, gradient, hessian))


def broad(batch: ObjectiveBatch) -> Peaks:
    """The Gaussian of the quadratic part of ``J``."""
    center, hessian = (part[:, None] for part in batch.bowl())
    point = batch.within(center)
    gradient = (hessian @ (point - center)[..., None])[..., 0]
    return _weighed(batch, point, _against_limits(batch, point, gradient, hessian))


def where_wells_meet(batch: ObjectiveBatch, base: Peaks, wells: Wells, beam: int = BEAM) -> tuple[list[Peaks], Array]:
    """The ``base``, and its heaviest products with sets of one well, of two and so on; and the share of mass lost."""
    m = len(batch.scale)
    count = len(wells.terms)
    lost = np.zeros(len(batch))
    if not count:
        return [base], lost
    slopes = wells.rows[..., -m:] @ batch.scale
    offsets = np.einsum("jrk,sk->sjr", wells.rows, np.column_stack([np.ones(len(batch)), batch.x, batch.mean]))[:, None]
    found, members = [base], np.zeros((len(batch), 1, 0), int)
    for _ in range(min(m + 1, len(set(wells.terms)))):
        centers, precisions, masses = found[-1]
        residuals = offsets + np.einsum("jrm,scm->scjr", slopes, centers)
        precisions = precisions[:, :, None] + slopes.mT @ slopes
        precisions = precisions * (1 + 1e-14 * np.eye(m))
        moves = -np.linalg.solve(precisions, slopes.mT @ residuals[..., None])
        misses = ((residuals + (slopes @ moves)[..., 0]) ** 2).sum(axis=-1)
        possible = (masses > -np.inf)[..., None] & (members[:, :, None] != wells.terms[:, None]).all(axis=-1)
        points = batch.within((centers[:, :, None] + moves[..., 0]).reshape(len(batch), -1, m))
        sets = _weighed(batch, points, precisions.reshape(len(batch), -1, m, m))
        sets.masses[~(possible & (misses < 50)).reshape(len(batch), -1)] = -np.inf
        if (sets.masses == -np.inf).all():
            break
        places = sets.heaviest(int(np.clip(CHUNK // 4 // count, 4, BEAM)) * beam // BEAM)
        lost = np.maximum(lost, sets.lost(places, found))
        parents = members[np.arange(len(batch))[:, None], places // count]
        members = np.concatenate([parents, wells.terms[places % count, None]], axis=2)
        found.append(sets.chosen(places))
    return found, lost


def peak_starts(batch: ObjectiveBatch, products: list[Peaks], low: Array, high: Array, scattered: int) -> Array:
    """The centres of the ``products``, then so many points for each control between these corners."""
    m, starts = len(batch.scale), [part.centers for part in products]
    unit = np.random.default_rng(0).beta(2, 2, (scattered * m, 8, m))
    points = low[:, None, None] + (high - low)[:, None, None] * unit
    values = batch.value(points.reshape(len(batch), -1, m)).reshape(points.shape[:3])
    starts.append(np.take_along_axis(points, values.argmin(axis=2)[..., None, None], axis=2)[:, :, 0])
    return np.concatenate(starts, axis=1)


def _bending(batch: ObjectiveBatch, low: Array, high: Array) -> Array:
    """For each state, about the most that local terms take from the curvature of ``J`` between these corners."""
    middle = np.column_stack([np.ones(len(batch)), batch.x, batch.controls((low + high) / 2)])
    total = np.zeros(len(batch))
    for group in batch.setting.bumps:
        gaps = np.maximum(abs(middle @ group.rows.mT) - (high - low) / 2 @ abs(group.slopes).mT, 0).clip(max=1e3)
        fading = (
            1.5 * np.exp(-np.einsum("jsr,jsr->js", gaps, gaps) / 4) if not group.degree else np.ones(gaps.shape[:2])
        )
        total += group.size * group.sharpness[:, 0] ** 2 @ np.minimum(fading, 1)
    return total


def local_modes(batch: ObjectiveBatch, products: list[Peaks], low: Array, high: Array) -> list[Peaks]:
    """The modes below the ``products`` and below points scattered between these corners, where there may be several."""
    states = np.flatnonzero((_bending(batch, low, high) > 0.5) | batch.has_smooth_terms | (len(products) > 1))
    if not len(states):
        return []
    part = batch[states]
    products = [Peaks(*(array[states] for array in peaks)) for peaks in products]
    modes = at_modes(part, part.descend(peak_starts(part, products, low[states], high[states], 4))[0])
    modes = modes.chosen(modes.heaviest(modes.masses.shape[1]))
    rows = np.zeros(len(batch), int)
    rows[states] = np.arange(len(states))
    modes = Peaks(*(array[rows] for array in modes))
    modes.masses[~np.isin(np.arange(len(batch)), states)] = -np.inf
    return [modes]
