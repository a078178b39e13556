"""Expectations of terms by quadrature: each is called at nodes that are moved to where its integrand lies."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.outlines import Outline, outlines
from symlmg.fields import Array

from . import panels
from .plant import CheckedProblem, StepLaw

MOST_NODES = 4096
#: Numbers in one batch of nodes.
BATCH = 1_000_000
#: The degree of the polynomial that stands in for soft edges.
SOFT_DEGREE = 27


@dataclass(frozen=True)
class Frame:
    """Coordinates in which each term times the law of the state is near a standard normal density.

    At ``node``, the noise is ``e = shift + narrowing @ node``, and the state is ``mean + reach @ e``.
    """

    means: Array  # (probes, dim)
    reach: Array  # (terms, dim, axes)
    shift: Array  # (terms, probes, axes)
    narrowing: Array  # (terms, axes, axes)

    @classmethod
    def of(cls, terms: Outline, means: Array, root: Array) -> "Frame":
        hints = terms.falling, terms.rising, terms.tilts, terms.variables, terms.phases, terms.edges
        # A term sees only a few combinations of the noise.
        reach = root @ np.linalg.qr((np.concatenate(hints, axis=1)[..., 1:] @ root).mT)[0]
        falling, rising, tilts = (forms[..., 1:] @ reach for forms in hints[:3])
        identity = np.broadcast_to(np.eye(reach.shape[2]), (len(terms), reach.shape[2], reach.shape[2]))
        narrowing = np.linalg.inv(np.linalg.qr(np.concatenate([falling, identity], axis=1), mode="r"))
        if rising.size:
            lifted = rising @ narrowing
            narrowing = narrowing @ np.linalg.inv(np.linalg.cholesky(identity - lifted.mT @ lifted)).mT
        slope = tilts.sum(axis=1)[:, None] + _at(terms.rising, means) @ rising - _at(terms.falling, means) @ falling
        return cls(means, reach, slope @ narrowing @ narrowing.mT, narrowing)

    def slopes(self, forms: Array) -> Array:
        return forms[..., 1:] @ self.reach @ self.narrowing

    def integrands(self, terms: Outline, probes: Array, nodes: Array) -> Array:
        """What the standard normal density multiplies, at nodes (count, axes) for these probes (count,)."""
        e = self.shift[:, probes] + nodes @ self.narrowing.mT
        log_ratio = ((nodes**2).sum(axis=-1) - (e**2).sum(axis=-1)) / 2
        values = terms(self.means[probes] + e @ self.reach.mT)
        return np.where(values == 0, 0, values * np.exp(log_ratio)) * abs(np.linalg.det(self.narrowing))[:, None]


def _at(forms: Array, points: Array) -> Array:
    return forms[:, None, :, 0] + points @ forms[..., 1:].mT


def _is_soft(terms: Outline, root: Array) -> Array:
    """Which terms have only soft edges, in few enough directions for a product rule."""
    if terms.phases.size or not terms.edges.size or len(root) > 2:
        return np.zeros(len(terms), bool)
    return (np.linalg.norm(terms.edges[..., 1:] @ root, axis=-1) < 1.1 * terms.blurs).all(axis=1)


def effort(terms: Outline) -> int:
    """About how many times the work of one smooth term these take."""
    sharp = np.concatenate([terms.phases, terms.edges], axis=1)[0, :, 1:]
    axes = min(np.linalg.matrix_rank(sharp), 3) if sharp.size else 0
    return len(terms) * (2 * panels.node_count(axes, terms.edges.shape[1], 0) if axes else 1)


class QuadratureCheck:
    """Two instances with different random nodes, one of them ``finer``, show the resolution by their difference."""

    def __init__(self, plant: CheckedProblem, rng: np.random.Generator, *, finer: bool = False) -> None:
        self.plant, self.rng, self.finer = plant, rng, finer
        self.rules: dict[tuple[int, int], tuple[Array, Array]] = {}
        self.sampled = False

    def values(self, start: int, probes: Array) -> Array:
        """The sum of the expected costs, when the state is Gaussian at every time."""
        plant, total = self.plant, np.zeros(len(probes))
        for t, law in enumerate(plant.moments(start), start):
            cost = self.expectation(plant.costs[t], law, probes) - (plant.offset if t < plant.steps else 0)
            total += plant.discount ** (t - start) * cost
        return total

    def backup(self, t: int, probes: Array, following: Callable[[int], GaussPoly]) -> Array:
        """One Bellman backup of the claimed next value."""
        plant = self.plant
        if t == plant.steps:
            return plant.costs[t](probes)
        expected = sum(law.probability * self.expectation(following(t + 1), law, probes) for law in plant.laws[t])
        return plant.costs[t](probes) - plant.offset + plant.discount * expected

    def expectation(self, function: GaussPoly, law: StepLaw, probes: Array) -> Array:
        means, total = probes @ law.A.T + law.b, np.zeros(len(probes))
        if not law.W.any():
            return function(means)
        root = law.root()
        for terms in outlines(function):
            if (soft := _is_soft(terms, root)).any():
                total += self._softly(terms[soft], means, root)
                terms = terms[~soft]
            integrate = self._in_panels if terms.phases.size or terms.edges.size else self._smooth
            size = 1 if terms.phases.size or terms.edges.size else self._terms_at_once(terms, means)
            for start in range(0, len(terms), size):
                some = terms[start : start + size]
                total += integrate(some, Frame.of(some, means, root))
        return total

    def _softly(self, terms: Outline, means: Array, root: Array) -> Array:
        """Edges that are blurred more than the noise blurs them are as good as a polynomial."""
        degree = terms.degree + SOFT_DEGREE + 4 * self.finer
        size = 1 + BATCH // (means.size * (degree // 2 + 1) ** 2)
        groups = (terms[start : start + size] for start in range(0, len(terms), size))
        return sum((self._smooth(some, Frame.of(some, means, root), degree) for some in groups), np.zeros(len(means)))

    def _terms_at_once(self, terms: Outline, means: Array) -> int:
        dim = means.shape[1]
        return 1 + BATCH // (means.size * min(MOST_NODES, max(2 * dim, (terms.degree // 2 + 1) ** dim)))

    def _smooth(self, terms: Outline, frame: Frame, degree: int = 0) -> Array:
        nodes, weights = self.rule(frame.narrowing.shape[-1], degree or terms.degree)
        count = len(frame.means)
        values = frame.integrands(terms, np.repeat(np.arange(count), len(nodes)), np.tile(nodes, (count, 1)))
        return values.sum(axis=0).reshape(count, -1) @ weights

    def _in_panels(self, term: Outline, frame: Frame) -> Array:
        """Panels cover the directions in which one term has waves or edges, and a rule for polynomials the others."""
        edges, phases = frame.slopes(term.edges)[0], frame.slopes(term.phases)[0]
        across, along = self._directions(np.vstack([edges, phases]))
        if not 0 < across.shape[1] <= 3:
            return self._smooth(term, frame) if along.size == frame.narrowing.size else self._at_random(term, frame)
        others, other_weights = self.rule(along.shape[1], term.degree)
        centers = frame.means + frame.shift[0] @ frame.reach[0].T
        offsets, frequency = _at(term.edges, centers)[0], np.linalg.norm(phases, axis=1).sum()
        size = panels.node_count(across.shape[1], len(edges), frequency) * len(others) * centers.shape[1]
        totals = np.zeros(len(centers))
        for probes in np.array_split(np.arange(len(centers)), min(len(centers), 1 + len(centers) * size // BATCH)):
            slopes, blurs = np.tile(edges @ across, (len(probes), 1, 1)), np.tile(term.blurs, (len(probes), 1))
            nodes, weights, owners = panels.rule(
                offsets[probes], slopes, blurs, frequency, self.rng, term.degree, self.finer
            )
            for other, weight in zip(others @ along.T, other_weights):
                values = frame.integrands(term, probes[owners], nodes @ across.T + other)[0]
                totals[probes] += weight * np.bincount(owners, weights * values)
        return totals

    def _directions(self, slopes: Array) -> tuple[Array, Array]:
        """Orthonormal columns across the edges, turned so that no edge runs along the last, and columns along them."""
        lengths = np.linalg.norm(slopes, axis=1, keepdims=True)
        normals = slopes / np.where(lengths > 0, lengths, 1)
        _, sizes, basis = np.linalg.svd(normals)
        rank = np.count_nonzero(sizes > 1e-9)
        turned = basis[:rank].T @ np.linalg.qr(self.rng.standard_normal((16, rank, rank)))[0]
        slants = abs(normals[lengths[:, 0] > 0] @ turned[..., -1:]).min(axis=(1, 2), initial=1)
        return turned[slants.argmax()], basis[rank:].T

    def _at_random(self, term: Outline, frame: Frame) -> Array:
        self.sampled = True
        count, axes = frame.shift.shape[1:]
        nodes = self.rng.standard_normal((count * MOST_NODES, axes))
        return frame.integrands(term, np.repeat(np.arange(count), MOST_NODES), nodes).reshape(count, -1).mean(axis=1)

    def rule(self, dim: int, degree: int) -> tuple[Array, Array]:
        """Nodes and weights for ``N(0, I)`` that are exact up to this degree, or random ones if too many."""
        if (dim, degree) not in self.rules:
            if not dim:
                nodes, weights = np.zeros((1, 0)), np.ones(1)
            elif degree <= 3:
                nodes = np.sqrt(dim) * np.vstack([np.eye(dim), -np.eye(dim)])
                weights = np.ones(2 * dim)
            elif (degree // 2 + 1) ** dim <= MOST_NODES:
                line = np.column_stack(np.polynomial.hermite_e.hermegauss(degree // 2 + 1))
                product = np.array(list(itertools.product(line, repeat=dim)))
                nodes, weights = product[..., 0], product[..., 1].prod(axis=1)
            else:
                nodes, weights = self.rng.standard_normal((MOST_NODES, dim)), np.ones(MOST_NODES)
                self.sampled = True
            rotation = np.linalg.qr(self.rng.standard_normal((dim, dim)))[0]
            self.rules[dim, degree] = nodes @ rotation, weights / weights.sum()
        return self.rules[dim, degree]
