"""A solution's values and action values over all its steps, as traces.

With numbers, the terms go into tables that the steps share. With free parameters, the recursion itself is
traced: a loop carries the state's Gaussian law forward, and takes each cost term through it.
"""

from typing import Any

import numpy as np

from ..algebra.programs import Emitter
from ..algebra.step import Transition, step
from ..algebra.tables import flat_derivatives, flat_size
from ..algebra.terms import Block
from ..errors import InputError
from ..fields import FLOAT, Array
from ..fields.linalg import symmetrised
from ..fields.trace import Node, less
from .dynamics import Dynamics
from .horizon import Segment, concatenated
from .problem import Game
from .values import Solver


def value_segments(solver: Solver) -> list[Segment]:
    if solver.shares_terms:
        return solver.engine(FLOAT).segments()
    return concatenated([solver.value(t).blocks(FLOAT) for t in range((solver.game.steps or 0) + 1)])


def action_segments(solver: Solver, times: range) -> list[Segment]:
    """``discount * E v(x+)`` as terms in ``[x, u]``, for some steps; when terms are shared, for all."""
    game = solver.game
    dynamics, discount = Dynamics(game.system, game.passive, FLOAT), float(game.criterion.discount)
    if solver.shares_terms:
        return [
            (dynamics.action_terms((block,), 0)[0].scaled(discount), starts, stops)
            for block, starts, stops in solver.engine(FLOAT).segments(1)
        ]
    functions = (dynamics.action_terms(solver.following(t).blocks(FLOAT), t) for t in times)
    return concatenated([tuple(block.scaled(discount) for block in blocks) for blocks in functions])


def traced_segments(
    emitter: Emitter, segments: list[Segment], t: Any, point: Array, orders: tuple[int, ...], first: int = 0
) -> Array:
    def evaluate(term: Block) -> Array:
        return flat_derivatives(term, point, orders, first)

    total = emitter.zeros(flat_size(len(point) - first, orders))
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


def has_recursion(solver: Solver) -> bool:
    return bool(solver.free_symbols) and solver.game.steps is not None and solver.game.system.is_gaussian


def traced_recursion(emitter: Emitter, game: Game, t: Any, point: Array, orders: tuple[int, ...]) -> Array:
    """Derivatives of the value at step ``t``, a number or a traced index.

    If ``point`` is ``[x, u]``, they are those of the action value, in ``u``. Time-varying problems are unrolled.
    """
    assert game.steps is not None
    n, steps, dynamics = game.system.dim, game.steps, Dynamics(game.system, game.passive, emitter)
    acting, discount = len(point) > n, emitter.array(game.criterion.discount)
    delay = int(acting)
    inputs = emitter.zeros(len(point) - n if acting else n)
    size = flat_size(len(inputs), orders)

    def expected(s: int, matrix: Array, cov: Array) -> Array:
        law = Transition(np.vstack([emitter.eye(matrix.shape[1])[:1], matrix]), emitter.eye(n), symmetrised(cov))

        def evaluate(term: Block) -> Array:
            return flat_derivatives(step(term, law, emitter), inputs, orders)

        return emitter.sum(game.cost_at(s).recipe, evaluate, size)

    def moved(s: int, matrix: Array, cov: Array) -> tuple[Array, Array]:
        (passive,) = dynamics.passive(s)
        A = passive.matrix[1:, 1:]
        following = A @ matrix
        following[:, 0] += passive.matrix[1:, 0]
        return following, symmetrised(A @ symmetrised(cov) @ A.T + passive.weights)

    def begun(s: int) -> tuple[Array, Array]:
        """The law of the first state whose cost counts, as a function of the displacement from ``point``."""
        if not acting:
            return np.column_stack([point, emitter.eye(n)]), emitter.zeros((n, n))
        (plant,) = dynamics.plant(s)
        mean = plant.matrix[1:] @ np.concatenate([[1], point])
        return np.column_stack([mean, plant.matrix[1:, 1 + n :]]), plant.weights

    weight, total = emitter.ones(1) * (discount if acting else 1), emitter.zeros(size)
    if not game.dynamics_vary and not isinstance(game.cost, tuple):

        def advance(matrix: Array, cov: Array, weight: Array, total: Array) -> tuple[tuple[Array, ...], bool]:
            return (*moved(0, matrix, cov), weight * discount, total + weight * expected(0, matrix, cov)), False

        state = (*begun(0), weight, total)
        if steps > delay:
            names = ("mean", "spread", "discount", "total")
            state = emitter.iterate("step", steps - delay, state, advance, start=t, names=names)
        matrix, cov, weight, total = state
        return total + weight * expected(steps, matrix, cov)

    now = emitter.step_number(t, steps + 1) if type(t) is Node else t
    matrix, cov = begun(0)
    for s in range(delay, steps + 1):
        # Until its step comes, the law is held at its start.
        waiting = less(s - delay - 0.5, now)
        matrix, cov = (emitter.where(waiting, new, old) for new, old in zip(begun(s - delay), (matrix, cov)))
        if (counts := less(now, s - delay + 0.5)) is not False:
            total = total + emitter.where(counts, weight * expected(s, matrix, cov), 0.0)
            weight = emitter.where(counts, weight * discount, weight)
        if s < steps:
            matrix, cov = moved(s, matrix, cov)
    return total


def require_traceable(solver: Solver) -> None:
    if solver.free_symbols and not has_recursion(solver) and (solver.game.steps is not None or solver.is_series):
        raise InputError(
            "With this noise or criterion, parameters cannot stay free in code; give them values with subs."
        )
