"""Discounted and average-cost values: ``v + c = l + discount * E v(x+)``.

The expectation maps polynomials to polynomials of no higher degree, so their value is one linear solve.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.cancellation import cancellation
from symlmg.algebra.canonical import (
    common_center,
    coordinates_of,
    in_coordinates,
    merge,
    quadratic_form,
    separate_parts,
    tidy,
)
from symlmg.algebra.constructors import quadratic_terms
from symlmg.algebra.polynomials import Monomial
from symlmg.algebra.terms import Block, Blocks, centred, derivatives, term
from symlmg.errors import IllPosedError, LimitError
from symlmg.fields import FLOAT, Array, Field, symbols_in
from symlmg.games.game_problem import Game
from symlmg.lq.conditions import components
from symlmg.lq.equations.bad_modes import is_stable, seen_states, spectral_radius
from symlmg.lq.equations.lyapunov import stein
from symlmg.lq.equations.seen_subspace import View
from symlmg.lq.equations.units import solve_refined

from .seen_states import Narrowed
from .series import Series
from .transitions import Dynamics

MOST_MONOMIALS = 2000
MOST_SUMMED_STEPS = 100_000


class MonomialStep:
    """One passive step as a matrix on the coefficients of a polynomial in ``x - center``, and the cost's coefficients.

    Only the monomials that the cost leads to take part, so modes that it never sees may be unstable.
    """

    def __init__(self, cost: Blocks, center: Array, dynamics: Dynamics) -> None:
        self.center, self.field = center, dynamics.field
        field, n = self.field, len(center)
        self.shape = term(n, field, features=centred(center, field))
        given = list(map(self._coefficients, cost))
        images: dict[Monomial, dict[Monomial, Any]] = {}
        pending = {(), *(m for monomials, _ in given for m in monomials)}
        while pending:
            if len(images) + len(pending) > MOST_MONOMIALS:
                raise LimitError(
                    f"The value has over {MOST_MONOMIALS:,} monomials, past the limit; use a FiniteHorizon."
                )
            basis = polynomials.basis_of(n, sorted(pending)[:200])
            units = replace(self.shape[np.zeros(len(basis), int)], coefficients=field.eye(len(basis)), basis=basis)
            monomials, rows = self._coefficients(dynamics.expected_terms((units,), 0)[0])
            for source, row in zip(basis.monomials, rows.reshape(-1, len(basis), len(monomials)).sum(axis=0)):
                images[source] = {monomials[i]: row[i] for i in np.flatnonzero(row != 0)}
            pending = pending.union(*(images[source] for source in basis.monomials)).difference(images)
        self.basis = basis = polynomials.basis_of(n, images)
        self.matrix, self.cost = field.zeros((len(basis),) * 2), field.zeros(len(basis))
        for source, image in images.items():
            self.matrix[[basis.index[m] for m in image], basis.index[source]] = list(image.values())
        for monomials, rows in given:
            self.cost[[basis.index[m] for m in monomials]] += rows.sum(axis=0)

    def _coefficients(self, block: Block) -> tuple[tuple[Monomial, ...], Array]:
        centers = np.tile(self.center, (len(block), 1))
        plain = in_coordinates(block, centers, np.arange(len(self.center)), self.field)
        return plain.basis.monomials, plain.coefficients * self.field.sqrt(plain.radicand)[:, None]


def stationary_engine(game: Game, field: Field, tolerance: float) -> "Stationary":
    """The search for a view can cost more than a plain solve in floats, so it waits for a sign that there is one."""
    whole = Narrowed.whole(game, field)
    if field.exact or whole.has_mixed_terms:
        return Stationary(game, whole.narrowest(), tolerance)
    try:
        return Stationary(game, whole, tolerance)
    except IllPosedError:
        if (narrowed := whole.narrowest()) is whole:
            raise
    return Stationary(game, narrowed, tolerance)


class Stationary:
    """The value of one game in one field. Under ``AverageCost`` its polynomial is zero at the passive rest point."""

    def __init__(self, game: Game, narrowed: Narrowed, tolerance: float) -> None:
        self.dynamics, cost, self.view = narrowed
        self.field = field = self.dynamics.field
        self.discount = field.array(game.criterion.discount)
        self.blocks, self.average = self._with_its_digits(tuple(block for block in cost if block.is_polynomial))
        self.series = None
        if gaussians := tuple(block for block in cost if not block.is_polynomial):
            rough = narrowed if field is FLOAT else Narrowed.whole(game, FLOAT)
            if self.view and field is not FLOAT:
                rough = rough.through(View(*(part.astype(float) for part in self.view)))
            floats = tuple(block for block in rough.cost if not block.is_polynomial)
            self.series = series = Series(gaussians, floats, self.dynamics, rough.dynamics, self.discount, tolerance)
            parts = self.blocks + series.blocks
            polynomial = merge([block for block in parts if block.is_polynomial], field)
            self.blocks = (*(block for block in parts if not block.is_polynomial), *polynomial)
            self.average = self.average + series.average
        self.blocks = narrowed.widened(self.blocks)

    def value(self, t: int) -> Blocks:
        return self.blocks

    def error_bound(self, points: Array) -> Array:
        seen = points @ self.view.into.T if self.view else points
        return self.series.error_bound(seen) if self.series else np.zeros(len(points))

    def _with_its_digits(self, cost: Blocks) -> tuple[Blocks, Any]:
        """A linear solve multiplies the cost out, which a cost that is still in factored form may not survive."""
        field = self.field
        factored = [block for block in cost if block.basis.count > len(coordinates_of(block.features))]
        if not factored or not field.rounds or (field.exact and self.discount == 1):
            return self._polynomial(cost)
        if field.exact:
            parts = [part for block in cost for i in range(len(block)) for part in separate_parts(block[i : i + 1])]
            return tuple(block for part in parts for block in self._polynomial((part,))[0]), field.zero
        rest, average = self._polynomial(cost)
        if field is not FLOAT or (lost := cancellation(cost, rest, common_center(cost, field))) < 1e5:
            return rest, average
        # The first steps are summed as they stand, until the discount or the dynamics hide the errors of the rest.
        first: Blocks = ()
        rate = self.discount if self.discount < 1 else self._mixing_rate(cost)
        count = np.log(min(lost, 1e32)) / -np.log(rate) if rate > 1e-3 else self.dynamics.n + 11
        if count > MOST_SUMMED_STEPS:
            raise LimitError(
                f"The cost's terms differ so much in size or place that its value takes {count:,.0f} steps to resolve, "
                f"past the limit of {MOST_SUMMED_STEPS:,}; discount more, or make its stiff direction a coordinate."
            )
        for _ in range(int(np.ceil(count))):
            first = self.dynamics.backup(cost, first, self.discount, 0)
            rest = self.dynamics.backup((), rest, self.discount, 0)
        if self.discount < 1:
            return merge(first + rest, field), average
        return self._normalised(cost, merge(first + rest, field))

    def _mixing_rate(self, cost: Blocks) -> float:
        """The factor by which a step shrinks the slowest monomial of the value."""
        return spectral_radius(MonomialStep(cost, self._rest_point(cost), self.dynamics).matrix[1:, 1:])

    def _normalised(self, cost: Blocks, value: Blocks) -> tuple[Blocks, Any]:
        """An average-cost value that is zero at the rest point, and the average, which a step adds to it there."""
        field, center = self.field, self._rest_point(cost)[None]

        def at_rest(blocks: Blocks) -> Any:
            return sum(derivatives(block, center, 0, field)[0].sum() for block in blocks)

        for _ in range(2):  # The second pass sees what a huge constant hid from the first.
            value = merge([*value, term(self.dynamics.n, field, coefficients=-field.ones(1) * at_rest(value))], field)
        return value, at_rest(self.dynamics.backup(cost, value, self.discount, 0)) - at_rest(value)

    def _polynomial(self, cost: Blocks) -> tuple[Blocks, Any]:
        field = self.field
        if not cost:
            return (), field.zero
        center = self._rest_point(cost) if self.discount == 1 else common_center(cost, field)
        form = quadratic_form(cost, center, field)
        if form is None or self.dynamics.scaled or field.exact:
            return self._by_monomials(cost, center)
        try:
            return self._by_lyapunov(form, center)
        except IllPosedError as error:
            # A product of two states can settle though one of them does not.
            with suppress(IllPosedError, LimitError):
                return self._by_monomials(cost, center)
            raise error

    def _rest_point(self, cost: Blocks) -> Array:
        """Where the mean settles. Under additive noise, only the states that the cost sees need to."""
        field, n = self.field, self.dynamics.n
        steps = zip(self.dynamics.passive(0), self.dynamics.components)
        mean = np.sum([step.matrix * chance for step, (chance, _, _) in steps], axis=0)
        priced = np.isin(np.arange(n), np.concatenate([coordinates_of(block.features) for block in cost]))
        seen = np.flatnonzero(seen_states(mean[1:, 1:], priced | bool(self.dynamics.scaled)))
        center, moves = field.zeros(n), mean[np.ix_(1 + seen, 1 + seen)]
        if len(seen):
            with suppress(np.linalg.LinAlgError):
                center[seen] = solve_refined(field.eye(len(seen)) - moves, mean[1 + seen, 0], field)
        return center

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

    def _by_monomials(self, cost: Blocks, center: Array) -> tuple[Blocks, Any]:
        monomials = MonomialStep(cost, center, self.dynamics)
        step, right, basis = monomials.matrix * self.discount, monomials.cost, monomials.basis
        solved = self._solve(step[1:, 1:], right[1:], basis)
        constant = right[:1] + self.field.matmul(step[:1, 1:], solved)
        average = self.discount == 1
        coefficients = np.concatenate([0 * constant if average else constant / (1 - self.discount), solved])
        return tuple(tidy(replace(monomials.shape, coefficients=coefficients[None], basis=basis))), constant[0]

    def _solve(self, step: Array, right: Array, basis: polynomials.Basis) -> Array:
        """The step is block triangular by degree, so each degree's block must contract on its own."""
        field, degrees = self.field, np.array(list(map(len, basis.monomials[1:])))
        solved = field.zeros(len(step))
        for degree in np.unique(degrees)[::-1]:
            own = degrees == degree
            block, driven = step[np.ix_(own, own)], right[own] + field.matmul(step[own], solved)
            for part in components(block) if field.exact else [np.arange(len(block))]:
                numbers = field.restore(group := block[np.ix_(part, part)])
                if not symbols_in(numbers) and not is_stable(group, field):
                    raise _infinite(degree, f"grow by a factor of {spectral_radius(numbers):.6g} a step")
            try:
                solved[own] = solve_refined(field.eye(len(block)) - block, driven, field)
            except np.linalg.LinAlgError:
                raise _infinite(degree, "never die out") from None
        return solved


def _infinite(degree: int, how: str) -> IllPosedError:
    return IllPosedError(
        f"The value is infinite: under the passive policy, the discounted cost's terms of degree {degree} {how}. "
        "Put a stabilising gain K in the passive policy, or discount more."
    )
