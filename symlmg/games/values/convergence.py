"""The conditions on symbols under which a discounted or average-cost value is finite."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from symlmg.algebra.canonical import coordinates_of
from symlmg.algebra.terms import Block
from symlmg.errors import IllPosedError
from symlmg.fields import Array, exact_field, symbols_in
from symlmg.games.game_problem import Game
from symlmg.lq.conditions import Conditions, components, joined, real_sign, stability
from symlmg.lq.equations.bad_modes import is_stable, seen_states

from .seen_states import Narrowed
from .stationary_values import MonomialStep
from .transitions import Dynamics


def convergence_conditions(game: Game) -> Conditions:
    if game.steps is not None or not game.free_symbols:
        return ()
    field = exact_field()
    dynamics, cost, _ = Narrowed.whole(game, field).narrowest()
    discount = field.array(game.criterion.discount)
    polynomial = tuple(block for block in cost if block.is_polynomial)
    A = dynamics.passive(0)[0].matrix[1:, 1:]
    matrices = [part for block in cost if not block.is_polynomial for part in _for_series(block, A, discount)]
    if polynomial:
        matrices += _for_polynomial(MonomialStep(polynomial, field.zeros(dynamics.n), dynamics), A, discount, dynamics)
    symbolic = [matrix for matrix in matrices if symbols_in(field.restore(matrix))]
    conditions = joined(*map(stability, symbolic))
    if False in conditions or not all(is_stable(m, field) for m in matrices if not symbols_in(field.restore(m))):
        raise IllPosedError(
            "The value is infinite, whatever values the remaining symbols take: the discounted cost grows under the "
            "passive policy. Put a stabilising gain K in the passive policy, or discount more."
        )
    return tuple(condition for condition in conditions if not _follows_from_sign(condition, game.criterion.discount))


def _follows_from_sign(condition: Any, discount: Array) -> bool:
    """Whether a condition holds for every discount that is not negative, which is a condition of its own."""
    import sympy

    signed = {discount.item(): sympy.Dummy(nonnegative=True)} if symbols_in(discount) else {}
    return real_sign(condition.lhs.xreplace(signed)) == 1


def _for_polynomial(step: MonomialStep, A: Array, discount: Array, dynamics: Dynamics) -> Iterator[Array]:
    """Matrices that must be stable: one for each group of monomials that lead to each other.

    Under additive noise, monomials of degree ``d`` in one group of states grow as the ``d``-th power of that group's
    matrix, which is far smaller. That bounds the growth of lower powers, and of products with other such groups.
    """
    groups = [] if dynamics.scaled else components(A)
    monomials = step.basis.monomials[1:]
    highest = np.zeros(len(A), int)
    for group in groups:
        members = set(group)
        if degree := max((len(monomial) for monomial in monomials if members.issuperset(monomial)), default=0):
            highest[group] = degree
            yield np.linalg.matrix_power(A[np.ix_(group, group)], degree) * discount
    matrix = step.matrix[1:, 1:]
    for part in components(matrix) if monomials else ():
        if highest[list(monomial := monomials[part[0]])].min() < len(monomial):
            yield matrix[np.ix_(part, part)] * discount


def _for_series(block: Block, A: Array, discount: Array) -> Iterator[Array]:
    """A bounded term needs only a discount. One whose polynomial sees more than its Gaussian grows as that does."""
    seen = np.isin(np.arange(len(A)), coordinates_of(np.concatenate([block.rows, block.features], axis=1)))
    bounded = block.rank == seen.sum() or not block.basis.degree
    if discount == 1 or not bounded:
        seen = seen_states(A, seen)
        yield np.linalg.matrix_power(A[np.ix_(seen, seen)], 1 if discount == 1 else block.basis.degree) * discount
