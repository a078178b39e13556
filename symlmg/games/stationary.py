"""Discounted and average-cost values: ``v + c = l + discount * E v(x+)``.

The expectation maps polynomials to polynomials of no higher degree, so their value is one linear solve.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ..algebra import polynomials
from ..algebra.canonical import common_center, in_coordinates, merge, quadratic_form, tidy
from ..algebra.polynomials import Monomial
from ..algebra.shapes import quadratic_terms
from ..algebra.terms import Blocks, centred, term
from ..errors import IllPosedError, InputError, LimitError
from ..fields import FLOAT, Array, Field, symbols_in
from ..lq.lyapunov import stein
from ..lq.modes import MARGINAL, spectral_radius
from .dynamics import Dynamics
from .problem import Game
from .series import Series

MOST_MONOMIALS = 2000


class Stationary:
    """The value of one game in one field. Under ``AverageCost`` its polynomial is zero at the passive rest point."""

    def __init__(self, game: Game, field: Field, tolerance: float) -> None:
        self.field, self.dynamics = field, Dynamics(game.system, game.passive, field)
        self.discount = field.array(game.criterion.discount)
        cost = game.cost.blocks(field)
        self.blocks, self.average = self._polynomial(tuple(block for block in cost if block.is_polynomial))
        self.tail = None
        if gaussians := tuple(block for block in cost if not block.is_polynomial):
            if field.exact:
                raise InputError(
                    "Over an infinite horizon, Gaussian terms give a series whose length depends on the numbers. "
                    "Give the symbols values with subs, or use a FiniteHorizon for a formula."
                )
            floats = tuple(block for block in game.cost.blocks(FLOAT) if not block.is_polynomial)
            rough = self.dynamics if field is FLOAT else Dynamics(game.system, game.passive, FLOAT)
            series = Series(gaussians, floats, self.dynamics, rough, self.discount, tolerance)
            parts = self.blocks + series.blocks
            polynomial = merge([block for block in parts if block.is_polynomial], field)
            self.blocks = (*(block for block in parts if not block.is_polynomial), *polynomial)
            self.average, self.tail = self.average + series.average, series.tail

    def value(self, t: int) -> Blocks:
        return self.blocks

    def _polynomial(self, cost: Blocks) -> tuple[Blocks, Any]:
        field, n = self.field, self.dynamics.n
        if not cost:
            return (), field.zero
        center = common_center(cost, field)
        if self.discount == 1:
            steps = zip(self.dynamics.passive(0), self.dynamics.components)
            mean = np.sum([step.matrix * chance for step, (chance, _, _) in steps], axis=0)
            try:
                center = field.solve(field.eye(n) - mean[1:, 1:], mean[1:, 0])
            except np.linalg.LinAlgError:
                center = field.zeros(n)
        form = quadratic_form(cost, center, field)
        if form is None or self.dynamics.scaled or field.exact:
            return self._by_monomials(cost, center)
        return self._by_lyapunov(form, center)

    def _by_lyapunov(self, form: Array, center: Array) -> tuple[Blocks, Any]:
        """The quadratic part alone is a Lyapunov equation, and what it leaves is affine."""
        field, A = self.field, self.dynamics.passive(0)[0].matrix[1:, 1:]
        V = field.zeros(form.shape)
        V[1:, 1:] = stein(A * field.sqrt(self.discount), form[1:, 1:], field, "The discounted passive A - B K")
        quadratic = quadratic_terms(field, centred(center, field), V)
        rest = form + self.discount * quadratic_form(self.dynamics.expected_terms(quadratic, 0), center, field)
        rest[1:, 1:] = field.zero
        blocks, average = self._by_monomials(quadratic_terms(field, centred(center, field), rest), center)
        return merge(quadratic + blocks, field), average

    def _coefficients(self, block: Any, center: Array) -> tuple[tuple[Monomial, ...], Array]:
        plain = in_coordinates(block, np.tile(center, (len(block), 1)), np.arange(len(center)), self.field)
        return plain.basis.monomials, plain.coefficients * self.field.sqrt(plain.radicand)[:, None]

    def _by_monomials(self, cost: Blocks, center: Array) -> tuple[Blocks, Any]:
        """Only the monomials that the cost leads to take part, so modes that it never sees may be unstable."""
        field, n = self.field, len(center)
        shape = term(n, field, features=centred(center, field))
        given = [self._coefficients(block, center) for block in cost]
        images: dict[Monomial, dict[Monomial, Any]] = {}
        pending = {(), *(m for monomials, _ in given for m in monomials)}
        while pending:
            if len(images) + len(pending) > MOST_MONOMIALS:
                raise LimitError(
                    f"The value has over {MOST_MONOMIALS:,} monomials, past the limit; use a FiniteHorizon."
                )
            basis = polynomials.basis_of(n, sorted(pending)[:200])
            units = replace(shape[np.zeros(len(basis), int)], coefficients=field.eye(len(basis)), basis=basis)
            monomials, rows = self._coefficients(self.dynamics.expected_terms((units,), 0)[0], center)
            for source, row in zip(basis.monomials, rows.reshape(-1, len(basis), len(monomials)).sum(axis=0)):
                images[source] = {monomials[i]: row[i] for i in np.flatnonzero(row != 0)}
            pending = pending.union(*(images[source] for source in basis.monomials)).difference(images)
        basis = polynomials.basis_of(n, images)
        step, right = field.zeros((len(basis),) * 2), field.zeros(len(basis))
        for source, image in images.items():
            step[[basis.index[m] for m in image], basis.index[source]] = list(image.values())
        for monomials, rows in given:
            right[[basis.index[m] for m in monomials]] += rows.sum(axis=0)
        step = step * self.discount
        solved = self._solve(step[1:, 1:], right[1:], basis)
        constant = right[:1] + field.matmul(step[:1, 1:], solved)
        average = self.discount == 1
        coefficients = np.concatenate([0 * constant if average else constant / (1 - self.discount), solved])
        return tuple(tidy(replace(shape, coefficients=coefficients[None], basis=basis))), constant[0]

    def _solve(self, step: Array, right: Array, basis: polynomials.Basis) -> Array:
        """The step is block triangular by degree, so each degree's block must contract on its own."""
        degrees = np.array(list(map(len, basis.monomials[1:])))
        for degree in np.unique(degrees):
            block = self.field.restore(step[np.ix_(degrees == degree, degrees == degree)])
            if not symbols_in(block) and (growth := spectral_radius(block)) >= MARGINAL:
                raise IllPosedError(
                    "The value is infinite: under the passive policy, the discounted cost's terms of degree "
                    f"{degree} grow by a factor of {growth:.6g} a step. Put a stabilising gain K in the passive "
                    "policy, or discount more."
                )
        return self.field.solve(self.field.eye(len(step)) - step, right) if len(step) else right
