"""A solution's values and action values over all its steps, as traces.

With numbers, the terms go into tables that the steps share. With free parameters, the recursion itself is
traced: a loop carries the state's Gaussian law forward, and takes each cost term through it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.algebra.numeric.term_tables import flat_derivatives, flat_size
from symlmg.algebra.step import Transition, step
from symlmg.algebra.terms import Block, Blocks
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.covariances import propagated
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import Node, less
from symlmg.games.game_problem import Game
from symlmg.games.policy.objective import Terms
from symlmg.models.criteria import require_known_horizon

from .horizon import Segment, concatenated
from .transitions import Dynamics

if TYPE_CHECKING:
    from .lazy_values import Solver


def value_segments(solver: "Solver") -> list[Segment]:
    if solver.shares_terms:
        return solver.engine(FLOAT).segments()
    return concatenated([solver.value(t).blocks(FLOAT) for t in range((solver.game.steps or 0) + 1)])


def varying_in_control(block: Block, n: int) -> Block:
    """Terms in ``[x, u]``, with zero in place of what does not vary with ``u``."""
    return block.without_constant().scaled(block.forms[..., 1 + n :].any(axis=(1, 2)))


def action_segments(solver: "Solver", times: range) -> list[Segment]:
    """What varies with ``u`` in ``discount * E v(x+)``, as terms in ``[x, u]``, for some steps; when terms are shared,
    for all."""
    game = solver.game
    dynamics, discount = Dynamics(game.system, game.passive, FLOAT), float(game.criterion.discount)

    def acting(blocks: Blocks, t: int) -> Blocks:
        return tuple(varying_in_control(b.scaled(discount), game.system.dim) for b in dynamics.action_terms(blocks, t))

    if solver.shares_terms:
        segments = solver.engine(FLOAT).segments(1)
        return [(piece, starts, stops) for block, starts, stops in segments for piece in acting((block,), 0)]
    return concatenated([acting(solver.following(t).blocks(FLOAT), t) for t in times])


def seen_from(term: Block, point: Array, first: int) -> Block:
    """A traced term as a function of the move from ``point``, in the coordinates from ``first`` on."""

    def moved(forms: Array) -> Array:
        return np.concatenate([(forms @ np.concatenate([[1.0], point]))[..., None], forms[..., 1 + first :]], axis=-1)

    return term.map_forms(moved)


def segment_terms(emitter: Emitter, segments: list[Segment], t: Any, x: Array) -> Terms:
    def terms(u: Array, evaluate: Callable[[Block], Array], size: int) -> Array:
        point = np.concatenate([x, u])
        return segment_sum(emitter, segments, t, lambda term: evaluate(seen_from(term, point, len(x))), size)

    return terms


def segment_sum(
    emitter: Emitter, segments: list[Segment], t: Any, evaluate: Callable[[Block], Array], size: int
) -> Array:
    total = emitter.zeros(size)
    for block, starts, stops in segments:
        bounds: list[Any] = []
        for name, ends in (("FIRST_TERM", starts), ("END_TERM", stops)):
            if t is None or (name == "FIRST_TERM" and not ends.any() and len(ends) > 1):
                bounds.append(int(ends[0]))
            else:
                summary = "For each step, one end of its range of rows in a table of terms."
                bounds.append(emitter.routine.lookup(emitter.program.table(name, ends, summary), t))
        if most := int((stops - starts).max()):
            total = total + emitter.table_sum(block, evaluate, (*bounds, most))
    return total


def has_recursion(solver: "Solver") -> bool:
    game = solver.game
    gaussian = game.system.is_gaussian and game.passive.limits is None
    return bool(solver.free_symbols) and game.steps is not None and gaussian


def traced_recursion(emitter: Emitter, game: Game, t: Any, point: Array, orders: tuple[int, ...]) -> Array:
    """Derivatives of the value at step ``t``, a number or a traced index."""
    origin, size = emitter.zeros(len(point)), flat_size(len(point), orders)
    return recursion_sum(emitter, game, t, point, lambda term: flat_derivatives(term, origin, orders), size)


def recursion_sum(
    emitter: Emitter, game: Game, t: Any, point: Array, evaluate: Callable[[Block], Array], size: int
) -> Array:
    """The sum of ``evaluate`` over the terms of the value at step ``t``, each a function of the move from ``point``.

    If ``point`` is ``[x, u]``, they are those of the action value, and ``u`` moves. Time-varying problems are unrolled.
    """
    assert game.steps is not None
    n, steps, dynamics = game.system.dim, game.steps, Dynamics(game.system, game.passive, emitter)
    acting, discount = len(point) > n, emitter.array(game.criterion.discount)
    delay = int(acting)

    def expected(s: int, matrix: Array, cov: Array, weight: Array) -> Array:
        law = Transition(np.vstack([emitter.eye(matrix.shape[1])[:1], matrix]), emitter.eye(n), symmetrised(cov))

        def averaged(term: Block) -> Array:
            return sum((evaluate(piece.scaled(weight)) for piece in step(term, law, emitter)), emitter.zeros(size))

        return emitter.sum(game.cost_at(s).recipe, averaged, size)

    def moved(s: int, matrix: Array, cov: Array) -> tuple[Array, Array]:
        (passive,) = dynamics.passive(s)
        A = passive.matrix[1:, 1:]
        following = A @ matrix
        following[:, 0] += passive.matrix[1:, 0]
        return following, propagated(A, symmetrised(cov), passive.weights)

    def begun(s: int) -> tuple[Array, Array]:
        """The law of the first state whose cost counts, as a function of the displacement from ``point``."""
        if not acting:
            return np.column_stack([point, emitter.eye(n)]), emitter.zeros((n, n))
        (plant,) = dynamics.plant(s)
        mean = plant.matrix[1:] @ np.concatenate([[1], point])
        return np.column_stack([mean, plant.matrix[1:, 1 + n :]]), plant.weights

    weight, total = emitter.ones(1) * (discount if acting else 1), emitter.zeros(size)
    if game.is_constant:

        def advance(matrix: Array, cov: Array, weight: Array, total: Array) -> tuple[tuple[Array, ...], bool]:
            return (*moved(0, matrix, cov), weight * discount, total + expected(0, matrix, cov, weight)), False

        state = (*begun(0), weight, total)
        if steps > delay:
            names = ("mean", "spread", "discount", "total")
            state = emitter.iterate("step", steps - delay, state, advance, start=t, names=names)
        matrix, cov, weight, total = state
        return total + expected(steps, matrix, cov, weight)

    now = emitter.step_number(t, steps + 1) if type(t) is Node else t
    matrix, cov = begun(0)
    for s in range(delay, steps + 1):
        # Until its step comes, the law is held at its start.
        waiting = less(s - delay - 0.5, now)
        matrix, cov = (emitter.where(waiting, new, old) for new, old in zip(begun(s - delay), (matrix, cov)))
        if (counts := less(now, s - delay + 0.5)) is not False:
            total = total + emitter.where(counts, expected(s, matrix, cov, weight), 0.0)
            weight = emitter.where(counts, weight * discount, weight)
        if s < steps:
            matrix, cov = moved(s, matrix, cov)
    return total


def require_traceable(solver: "Solver") -> None:
    require_known_horizon(solver.game.criterion, "Printed code")
    if solver.free_symbols and not has_recursion(solver) and (solver.game.steps is not None or solver.is_series):
        raise InputError(
            "With this noise or criterion, parameters cannot stay free in code; give them values with subs."
        )
