"""Expectations of terms by quadrature, with the nodes moved to where each integrand lies."""

import itertools
from collections.abc import Callable

import numpy as np

from symlmg.algebra.terms import Block, Blocks
from symlmg.fields import Array

from .plant import Law, Plant

MOST_NODES = 4096


class QuadratureCheck:
    """Two instances with different random rotations of the nodes show the resolution by their difference."""

    def __init__(self, plant: Plant, rng: np.random.Generator) -> None:
        self.plant, self.rng = plant, rng
        self.rules: dict[tuple[int, int], tuple[Array, Array]] = {}
        self.sampled = False

    def values(self, start: int, probes: Array) -> Array:
        """The sum of the expected costs, when the state is Gaussian at every time."""
        plant, total = self.plant, np.zeros(len(probes))
        for t, law in enumerate(plant.moments(start), start):
            cost = self.expectation(plant.terms(t), law, probes) - (plant.offset if t < plant.steps else 0)
            total += plant.discount ** (t - start) * cost
        return total

    def backup(self, t: int, probes: Array, following: Callable[[int], Blocks]) -> Array:
        """One Bellman backup of the claimed next value."""
        plant = self.plant
        if t == plant.steps:
            return plant.costs[t](probes)
        expected = sum(law.probability * self.expectation(following(t + 1), law, probes) for law in plant.laws[t])
        return plant.costs[t](probes) - plant.offset + plant.discount * expected

    def expectation(self, blocks: Blocks, law: Law, probes: Array) -> Array:
        variances, axes = np.linalg.eigh(law.W)
        root, means = axes * np.sqrt(np.maximum(variances, 0)), probes @ law.A.T + law.b
        total = np.zeros(len(probes))
        for block in blocks:
            forms = block.rank + block.growth.shape[1] + block.basis.count
            rule = self.rule(min(forms, len(root)), block.basis.degree)
            size = 1 + 500_000 // (len(probes) * len(rule[1]) * (1 + forms))
            for start in range(0, len(block), size):
                total += _integrate(block[start : start + size], means, root, *rule)
        return total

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


def _integrate(block: Block, means: Array, root: Array, nodes: Array, weights: Array) -> Array:
    """The sum over terms of ``E term(mean + root e)``. Arrays have axes (terms, means, nodes, ...)."""
    k, g, dim = block.rank, block.growth.shape[1], nodes.shape[1]
    forms = np.concatenate([block.rows * np.sqrt(block.weights)[..., None], block.growth, block.features], axis=1)
    at_mean = forms[:, None, :, 0] + means @ forms[..., 1:].mT
    # A term sees only `dim` combinations of the noise.
    reach = np.asarray(np.linalg.qr((forms[..., 1:] @ root).mT, mode="r"))[:, :dim]
    identity = np.broadcast_to(np.eye(dim), (len(block), dim, dim))
    narrowing = np.linalg.inv(np.linalg.qr(np.concatenate([reach[..., :k].mT, identity], axis=1), mode="r"))
    slope = reach[:, None, :, k : k + g].sum(axis=-1) - at_mean[..., :k] @ reach[..., :k].mT
    e = (slope @ narrowing @ narrowing.mT)[:, :, None] + (nodes @ narrowing.mT)[:, None]
    y = at_mean[:, :, None] + e @ reach[:, None]
    log_ratio = ((nodes**2).sum(axis=-1) - (e**2).sum(axis=-1)) / 2
    bell = np.exp(y[..., k : k + g].sum(axis=-1) - (y[..., :k] ** 2).sum(axis=-1) / 2 + log_ratio)
    polynomial = np.zeros(bell.shape)
    for monomial, coefficient in zip(block.basis.monomials, block.coefficients.T):
        polynomial += coefficient[:, None, None] * y[..., [k + g + v for v in monomial]].prod(axis=-1)
    return abs(np.linalg.det(narrowing)) @ ((bell * polynomial) @ weights)
