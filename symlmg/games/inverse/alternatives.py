"""The controls that an observed one competes with, in units where the passive policy is ``N(0, I)``.

The likelihood is exactly that of the choice among the alternatives, so their number affects precision but causes no
bias. A control that noise hides is integrated over.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from symlmg.fields import Array

from .inverse_dynamics import Seen

#: Alternatives on each axis for one and two controls, and random ones for more.
LATTICE, SCATTERED = {1: 181, 2: 21}, 400
#: The share of a few random alternatives that comes from the passive policy. The rest imitate the data.
PASSIVE_SHARE = 0.35


class Nodes(NamedTuple):
    """Controls (pairs, count, m), and their log-weights up to a constant."""

    v: Array
    log_weights: Array


def _product(line: Array, axes: int) -> Array:
    return line[np.indices((len(line),) * axes).reshape(axes, -1).T]


class ManyAlternatives:
    """A lattice through the observed control, or for more than two controls draws from the passive policy."""

    def __init__(self, seen: Seen, seed: int) -> None:
        self.seen, self.seed = seen, seed
        m = seen.v.shape[1]
        self.count = (LATTICE[m] ** m if m in LATTICE else SCATTERED) * (2 if seen.doubt.size else 1)

    def offered(self, pairs: Array) -> Nodes:
        observed, m = self.seen.v[pairs], self.seen.v.shape[1]
        if m not in LATTICE:
            v = np.random.default_rng([self.seed, pairs[0]]).standard_normal((len(pairs), SCATTERED, m))
            v[:, 0] = observed
            return Nodes(v, np.zeros(v.shape[:2]))
        margin = 1 + 5 * np.linalg.norm(self.seen.doubt, axis=1)
        low = np.minimum(self.seen.v.min(axis=0) - margin, -4)
        high = np.maximum(self.seen.v.max(axis=0) + margin, 4)
        spacing = (high - low) / LATTICE[m]
        v = (low + (observed - low) % spacing)[:, None] + spacing * _product(np.arange(LATTICE[m]), m)
        return Nodes(v, -(v**2).sum(axis=-1) / 2)

    def causes(self, pairs: Array) -> Nodes:
        """Nodes for the passive policy's Gaussian, given the next state."""
        rank = self.seen.doubt.shape[1]
        if rank in LATTICE:
            nodes = _product(np.linspace(-5, 5, LATTICE[rank]), rank)
            log_weights = np.tile(-(nodes**2).sum(axis=-1) / 2, (len(pairs), 1))
        else:
            nodes = np.random.default_rng([self.seed, pairs[0], 1]).standard_normal((len(pairs), SCATTERED, rank))
            log_weights = np.zeros(nodes.shape[:2])
        return Nodes(self.seen.v[pairs, None] + nodes @ self.seen.doubt.T, log_weights)


class FewAlternatives:
    """For large fits: the observation, and ``draws - 1`` others from where a regression on the state expects it.

    Each stands for the few nodes over which its hidden part is integrated.
    """

    def __init__(self, seen: Seen, x: Array, draws: int, seed: int) -> None:
        self.seen, self.draws, self.seed = seen, draws, seed
        variances, axes = np.linalg.eigh(np.eye(len(seen.doubt)) - seen.doubt @ seen.doubt.T)
        visible = variances > 1e-9
        #: Passively, ``seen.v`` is ``z @ root.T`` for a standard normal ``z``.
        self.root = axes[:, visible] * np.sqrt(variances[visible])
        self.z = seen.v @ (self.root / variances[visible])
        spread = x.std(axis=0)
        design = np.column_stack([np.ones(len(x)), (x - x.mean(axis=0)) / np.where(spread > 0, spread, 1)])
        self.expected = design @ np.linalg.lstsq(design, self.z)[0]
        misses = self.z - self.expected
        self.scatter = np.linalg.cholesky(1.5 * misses.T @ misses / len(x) + 1e-6 * np.eye(misses.shape[1]))
        self.hidden = _small_rule(seen.doubt)
        self.count = (draws + bool(seen.doubt.size)) * len(self.hidden.v)

    def offered(self, pairs: Array) -> Nodes:
        rng = np.random.default_rng([self.seed, pairs[0]])
        expected = self.expected[pairs, None]
        noise = rng.standard_normal((len(pairs), self.draws, self.z.shape[1]))
        is_passive = rng.random((len(pairs), self.draws, 1)) < PASSIVE_SHARE
        z = np.where(is_passive, noise, expected + noise @ self.scatter.T)
        z[:, 0] = self.z[pairs]
        log_passive = -(z**2).sum(axis=-1) / 2
        misses = (z - expected) @ np.linalg.inv(self.scatter).T
        log_imitating = -(misses**2).sum(axis=-1) / 2 - np.log(np.diagonal(self.scatter)).sum()
        log_drawn = np.logaddexp(np.log(PASSIVE_SHARE) + log_passive, np.log1p(-PASSIVE_SHARE) + log_imitating)
        v = (z @ self.root.T)[:, :, None] + self.hidden.v
        log_weights = (log_passive - log_drawn)[..., None] + self.hidden.log_weights
        return Nodes(v.reshape(len(pairs), -1, len(self.root)), log_weights.reshape(len(pairs), -1))

    def causes(self, pairs: Array) -> Nodes:
        return Nodes(self.seen.v[pairs, None] + self.hidden.v, np.tile(self.hidden.log_weights, (len(pairs), 1)))


def _small_rule(root: Array) -> Nodes:
    """Nodes (count, m) for ``N(0, root root')``: exact for cubics, and on one axis for more."""
    m, rank = root.shape
    if rank == 0:
        return Nodes(np.zeros((1, m)), np.zeros(1))
    if rank == 1:
        nodes, weights = hermegauss(5)
        return Nodes(nodes[:, None] * root.T, np.log(weights))
    return Nodes(np.sqrt(rank) * np.vstack([root.T, -root.T]), np.zeros(2 * rank))
