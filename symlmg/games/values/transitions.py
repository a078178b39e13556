"""Expectations over one step of a plant, under a given control or under the passive policy."""

from copy import copy
from dataclasses import replace

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.canonical import merge
from symlmg.algebra.step import Transition, block_diagonal, overflow, propagate
from symlmg.algebra.terms import Block, Blocks
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.covariances import propagated
from symlmg.lq.equations.seen_subspace import View
from symlmg.models.criteria import at_step
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy

from .limited_passive import Clipped, clipped_controls, no_closed_form, with_higher_moments


class Dynamics:
    def __init__(self, system: LinearSystem, passive: GaussianPolicy, field: Field) -> None:
        self.field, self.n, self.m = field, system.dim, system.control_dim
        self.A, self.B, self.drift = system.matrices(field)
        self.components, self.scaled = system.noise_components(field), system.scaled_forms(field)
        self.cov, self.K, self.k = passive.matrices(field, self.n)
        self.policy = passive
        self.varies = bool(system.lengths or passive.lengths)
        self._passive: dict[int, list[Transition]] = {}
        self._jumps = [self.stay()]

    def stay(self) -> Transition:
        return Transition.affine(self.field.eye(1 + self.n), self.field)

    def plant(self, t: int) -> list[Transition]:
        """From ``[x, u]`` to the next state, for each Gaussian of the additive noise."""
        matrix, field = np.hstack([at_step(self.A, t), at_step(self.B, t)]), self.field
        return [
            Transition.of(matrix, at_step(self.drift, t, 1) + mean, field.eye(self.n), at_step(cov, t), field)
            for _, mean, cov in self.components
        ]

    def clipped(self, t: int) -> list[Clipped]:
        return clipped_controls(self.policy, t, getattr(self.field, "bits", FLOAT.bits))

    def choice(self, t: int) -> Transition:
        """From ``x`` to ``[x, u]`` with a passive ``u``. A clipped control keeps only its mean and its variance."""
        field, n = self.field, self.n
        matrix = np.vstack([field.eye(n), -at_step(self.K, t)])
        offset = np.concatenate([field.zeros(n), -at_step(self.k, t, 1)])
        cov = block_diagonal(field.zeros((n, n)), at_step(self.cov, t), field)
        for control in self.clipped(t):
            axis = n + control.position
            offset[axis], cov[axis, axis] = control.moments(2, field)
        return Transition.of(matrix, offset, field.eye(n + self.m), cov, field)

    def passive(self, t: int) -> list[Transition]:
        """From ``x`` to the next state under the passive policy, for each Gaussian of the additive noise."""
        t *= self.varies
        if t not in self._passive:
            self._passive[t] = [self.choice(t).then(plant, self.field) for plant in self.plant(t)]
        return self._passive[t]

    def jumps(self, start: int, count: int) -> list[Transition]:
        """From time ``start`` to each of ``count`` times from ``start`` on, for one additive Gaussian noise."""
        jumps = [self.stay()] if self.varies else list(self._jumps)
        with np.errstate(over="ignore", invalid="ignore"):
            while len(jumps) < count:
                jumps.append(jumps[-1].then(self._gaussian_step(start + len(jumps) - 1), self.field))
                if self.field is FLOAT and not np.isfinite(jumps[-1].matrix.sum() + jumps[-1].columns.sum()):
                    raise overflow()
        if not self.varies:
            self._jumps = jumps
        return jumps[:count]

    def _gaussian_step(self, t: int) -> Transition:
        if any(control.is_random for control in self.clipped(t)):
            raise no_closed_form("the cost has Gaussian terms")
        return self.passive(t)[0]

    def measured_in(self, units: Array) -> "Dynamics":
        """Constant dynamics of the states times ``units``. States with no unit must not reach the others."""
        field, kept, measured = self.field, np.flatnonzero(units), copy(self)
        into = field.array(np.diag(units)[kept])
        back = field.array(np.eye(self.n)[:, kept] / units[kept])
        step = self._gaussian_step(0)
        matrix, offset = into @ step.matrix[1:, 1:] @ back, into @ step.matrix[1:, 0]
        measured.n = len(kept)
        measured._passive = {0: [Transition.of(matrix, offset, field.matmul(into, step.columns), step.weights, field)]}
        measured._jumps = [measured.stay()]
        return measured

    def seen_through(self, view: View) -> "Dynamics":
        """Constant dynamics of a view of the state, which the passive policy must keep to itself."""
        (into, back), seen = view, copy(self)
        seen.n, seen.K = len(into), self.K @ back
        seen.A, seen.B, seen.drift = into @ self.A @ back, into @ self.B, into @ self.drift
        seen.components = [(weight, into @ mean, propagated(into, cov)) for weight, mean, cov in self.components]
        seen.scaled = [into @ form @ view.beside(self.m, self.field) for form in self.scaled]
        seen._passive, seen._jumps = {}, [seen.stay()]
        return seen

    def mixed(self, blocks: Blocks, transitions: list[Transition]) -> list[Block]:
        pieces = [piece for block in blocks for piece in propagate(block, transitions, self.field)]
        if len(transitions) == 1:
            return pieces
        weights = np.array([weight for weight, _, _ in self.components], dtype=self.field.dtype)
        return [piece.scaled(np.repeat(weights, len(piece) // len(weights))) for piece in pieces]

    def action_terms(self, blocks: Blocks, t: int) -> list[Block]:
        """``E f(x+)`` as terms in ``[x, u]``, with the terms of each block in their order."""
        plants = self.plant(t)
        if not self.scaled:
            return self.mixed(blocks, plants)
        if not all(block.is_polynomial for block in blocks):
            raise InputError(
                "scaled_noise has a closed form only for polynomial costs; drop the Gaussian terms, or use a Grid."
            )
        copies = len(plants)
        return [
            _with_scaled_noise(smoothed, np.tile(block.features[..., 1:], (copies, 1, 1)), self.scaled, self.field)
            for block, smoothed in zip(blocks, self.mixed(blocks, plants))
        ]

    def expected_terms(self, blocks: Blocks, t: int) -> list[Block]:
        """``E f(x+)`` under the passive policy, as terms in ``x``."""
        clipped = self.clipped(t)
        if not self.scaled and not clipped:
            return self.mixed(blocks, self.passive(t))
        terms = self.action_terms(blocks, t)
        for control in clipped:
            terms = [with_higher_moments(block, self.n + control.position, control, self.field) for block in terms]
        return [piece for block in terms for piece in propagate(block, [self.choice(t)], self.field)]

    def backup(self, cost: Blocks, following: Blocks, discount: Array, t: int) -> Blocks:
        return merge([*cost, *(block.scaled(discount) for block in self.expected_terms(following, t))], self.field)


def _with_scaled_noise(block: Block, slopes: Array, forms: list[Array], field: Field) -> Block:
    """Average each polynomial ``p(z + e h)`` over ``e ~ N(0, 1)``, for the direction ``h`` of each scaled noise.

    The entries of ``h`` are affine in ``[x, u]`` and become features too: ``E p = sum_j (h . d/dz)^(2j) p / (2^j j!)``.
    """
    count, degree = block.basis.count, block.basis.degree
    if degree < 2:
        return block
    total = count * (1 + len(forms))
    polynomial = polynomials.basis_of(total, block.basis.monomials), block.coefficients
    for i in range(len(forms)):
        series, (basis, coefficients) = [polynomial], polynomial
        for order in range(1, degree + 1):
            lower, partials = polynomials.differentiate(basis, coefficients, field)
            monomials = [tuple(sorted((*m, (1 + i) * count + a))) for a in range(count) for m in lower.monomials]
            basis = polynomials.basis_of(total, monomials)
            coefficients = basis.collect(monomials)(partials[:, :count].reshape(len(block), -1), field)
            basis, coefficients = polynomials.prune(basis, coefficients / (1 if order % 2 else order))
            if order % 2 == 0:
                series.append((basis, coefficients))
        polynomial = polynomials.add(series, field)
    features = np.concatenate([block.features, *(slopes @ form for form in forms)], axis=1)
    return replace(block, features=features, basis=polynomial[0], coefficients=polynomial[1])


def composed(blocks: Blocks, matrix: Array) -> Blocks:
    """The terms as functions of ``y``, where ``[1, x] = matrix [1, y]``."""
    return tuple(block.map_forms(lambda forms: forms @ matrix) for block in blocks)


def discount_powers(discount: Array, last: int, field: Field) -> Array:
    """``discount^k`` from ``k = 0`` to ``last``."""
    return np.cumprod(np.concatenate([field.ones(1), np.tile(discount, last)]))
