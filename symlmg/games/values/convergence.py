"""The conditions on symbols under which a value is finite."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from symlmg.algebra.canonical import coordinates_of
from symlmg.algebra.operations import through
from symlmg.algebra.step import Transition
from symlmg.algebra.terms import Block, Blocks
from symlmg.errors import IllPosedError
from symlmg.fields import Array, exact_field, symbols_in
from symlmg.games.game_problem import Game
from symlmg.lq.conditions import Conditions, components, joined, knowing, stability
from symlmg.lq.equations.bad_modes import is_stable, seen_states
from symlmg.models.criteria import is_any_horizon

from .horizon import Horizon
from .seen_states import Narrowed
from .series import stationary_law
from .stationary_values import MonomialStep
from .transitions import Dynamics


def convergence_conditions(game: Game) -> Conditions:
    if not game.free_symbols:
        return ()
    if game.steps is not None:
        return _over_horizon(game, game.steps)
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
    conditions = joined(conditions, _in_the_limit(cost, dynamics))
    return tuple(condition for condition in conditions if not _follows_from_sign(condition, game.criterion.discount))


def _finite(blocks: Blocks, law: Transition) -> Conditions:
    from symlmg.algebra.symbolic.new_conditions import growth_conditions

    if False in (conditions := growth_conditions(blocks, law)):  # The step says why.
        through(blocks, law, exact_field())
    return conditions


def _over_horizon(game: Game, steps: int) -> Conditions:
    """The state's covariance at a time is largest as seen from the start, and under constant dynamics it only grows."""
    if not any(cost.recipe.has_growing_exponent for cost in (*game.costs, game.final)):
        return ()
    if is_any_horizon(game.criterion):
        from .any_horizon.open_values import OpenValues

        return OpenValues(game).finite(steps)
    horizon = Horizon(game, field := exact_field())
    if not game.system.is_gaussian:
        laws = ((t, law) for t in range(steps) for law in horizon.dynamics.passive(t))
        return joined(*(_finite(horizon.value(t + 1), law) for t, law in laws))
    jumps = horizon.dynamics.jumps(0, steps + 1)
    times = range(max(steps - 1, 0) if horizon.shares else 0, steps + 1)
    return joined(*(_finite(game.cost_at(t).blocks(field), jumps[t]) for t in times))


def _in_the_limit(cost: Blocks, dynamics: Dynamics) -> Conditions:
    """Growing exponents must have a finite mean under the stationary law of the states that they ever see."""
    if not (growing := tuple(block for block in cost if not all(factor.is_bounded for factor in block.factors))):
        return ()
    field, A = dynamics.field, dynamics.passive(0)[0].matrix[1:, 1:]
    looked_at = np.isin(np.arange(len(A)), np.concatenate([coordinates_of(block.forms) for block in growing]))
    seen = np.flatnonzero(seen_states(A, looked_at))
    mean, cov = stationary_law(dynamics.measured_in(np.isin(np.arange(len(A)), seen) * 1.0))
    columns = field.eye(len(A))[:, seen]
    return _finite(growing, Transition.of(field.zeros((len(A), 0)), columns @ mean, columns, cov, field))


def _follows_from_sign(condition: Any, discount: Array) -> bool:
    """Whether a condition holds for every discount that is not negative, which is a condition of its own."""
    import sympy

    signed = {discount.item(): sympy.Dummy(nonnegative=True)} if symbols_in(discount) else {}
    return knowing(None).facts.sign(condition.lhs.xreplace(signed)) == 1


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
    seen = np.isin(np.arange(len(A)), coordinates_of(block.forms))
    if block.grows and not _only_damped(block):
        seen = seen_states(A, seen)
        yield A[np.ix_(seen, seen)]
    elif discount == 1 or not (block.rank == seen.sum() or not block.basis.degree):
        seen = seen_states(A, seen)
        yield np.linalg.matrix_power(A[np.ix_(seen, seen)], 1 if discount == 1 else block.basis.degree) * discount


def _only_damped(block: Block) -> bool:
    """Whether the growth is a constant, as exact work keeps it."""
    return all(factor.is_bounded for factor in block.factors) and not (block.growth[..., 1:] != 0).any()
