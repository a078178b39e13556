"""Programs for a game's value over all steps, and for its policy's mode."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..algebra.bounds import heights
from ..algebra.programs import TERM_FORM, Emitter, add_derivatives, function_program, typical_points
from ..algebra.tables import flat_derivatives, flat_size
from ..codegen.descent import clipped, descend
from ..codegen.program import Program
from ..fields import FLOAT, Array, symbols_in
from ..fields.reading import read_vector
from ..fields.trace import Node, call, less, where
from ..games.landscape import scaled_objective, whitening
from ..games.policy import GamePolicy
from ..games.solution import GameSolution
from ..games.tracing import (
    action_segments,
    has_recursion,
    require_traceable,
    traced_recursion,
    traced_segments,
    value_segments,
)
from ..games.values import Solver
from ..models.policies import GaussianPolicy, read_limits
from .options import SAMPLES, Options, at_time, feedback_at

STATUS = (
    "The status is 0 if the search converged, 1 if it ran out of iterations (the control is then the best one "
    "found), and 2 if an input or a result was not finite (the control is then the safe one)."
)


def typical_states(solver: Solver) -> Array:
    game = solver.game
    return typical_points([cost.recipe for cost in (*game.costs[:20], game.final)], SAMPLES)


def solution_program(solution: GameSolution, options: Options) -> Program:
    solver, game = solution.solver, solution.solver.game
    require_traceable(solver)
    if game.steps is None:
        return function_program(solution.value.recipe, options.parameters)
    program = options.program(
        f"The value of a linearly solvable Markov game with {game.system.dim} states and {game.steps} steps:",
        "",
        "    v_t(x) = cost_t(x) + discount * E v_{t+1}(x+), with the control drawn from the passive policy",
        "",
        TERM_FORM,
        x=typical_states(solver),
    )
    segments = [] if has_recursion(solver) else value_segments(solver)

    def trace(emitter: Emitter, x: Array, orders: tuple[int, ...], t: Node) -> Array:
        if has_recursion(solver):
            return traced_recursion(emitter, game, t, x, orders)
        return traced_segments(emitter, segments, t, x, orders)

    add_derivatives(program, game.system.dim, options.parameters, trace, game.steps + 1)
    return program


def _offsets(policy: GamePolicy, count: int | None) -> Array:
    """Where the searches start, in passive deviations from the first one's result. They fill a cube evenly."""
    m = policy.control_dim
    count = count or (1 if policy.is_gaussian else 1 + 8 * m)
    reach = 6.0
    if not policy.free_symbols:
        depth = sum(heights(block)[0].sum() for block in policy.solver.following(0).blocks(FLOAT) if block.rank)
        reach = float(np.clip(np.sqrt(depth), 2, 30))
    strides = np.sqrt(np.resize([2, 3, 5, 7, 11, 13, 17, 19], m)) + np.arange(m) // 8 / 7
    half = 2 * ((0.5 + np.outer(np.arange(1, count), strides)) % 1) - 1
    return np.vstack([np.zeros(m), reach * np.stack([half, -half], axis=1).reshape(-1, m)])[:count]


def _traced_action(emitter: Emitter, policy: GamePolicy, t: Any) -> Callable[[Array, tuple[int, ...]], Array]:
    """The action value's derivatives in ``u``, as a function of ``[x, u]`` and their orders."""
    solver, n, m = policy.solver, policy.dim, policy.control_dim
    segments = [] if policy.free_symbols else action_segments(solver, range(policy.steps or 1))

    def action(point: Array, orders: tuple[int, ...]) -> Array:
        if has_recursion(solver):
            return traced_recursion(emitter, solver.game, t, point, orders)
        if policy.free_symbols:
            recipe = policy.action_value().recipe
            return emitter.sum(recipe, lambda term: flat_derivatives(term, point, orders, n), flat_size(m, orders))
        return traced_segments(emitter, segments, t, point, orders, n)

    return action


def _traced_passive(emitter: Emitter, passive: GaussianPolicy, x: Array, t: Any) -> tuple[Array, Array, Array]:
    """The passive mean, the diagonal matrix of its deviations, and its precision in those units."""
    m, mean = passive.control_dim, feedback_at(emitter, passive, x, t)
    if symbols_in(passive.cov):
        cov = at_time(emitter, "COVARIANCES", passive.cov, 2, t)
        scale = emitter.eye(m) * emitter.sqrt(np.diagonal(cov))
        precision = scale @ emitter.solve(cov, scale)
    else:
        parts = np.array([whitening(cov) for cov in FLOAT.array(passive.cov).reshape(-1, m, m)])
        scale, precision = at_time(emitter, "SCALES", parts if passive.cov.ndim == 3 else parts[0], 3, t)
    return emitter.label(mean, "passive_mean"), scale, precision


def traced_mode(emitter: Emitter, policy: GamePolicy, x: Array, t: Any, options: Options) -> tuple[Array, Any]:
    """The best of a fixed number of bounded searches, and its status."""
    solver, m = policy.solver, policy.control_dim
    require_traceable(solver)
    limits = policy.bounds(options.limits)
    if not policy.free_symbols:
        policy.mode(typical_states(solver)[:4], 0, limits=options.limits)  # An improper policy is refused here.
    mean, scale, precision = _traced_passive(emitter, solver.game.passive, x, t)
    inverse = emitter.reciprocal(np.diagonal(scale))
    lower, upper = (
        np.array([b if np.isinf(b) else (b - c) * i for b, c, i in zip(side.tolist(), mean, inverse)], dtype=object)
        for side in limits
    )
    objective = scaled_objective(_traced_action(emitter, policy, t), x, mean, scale, precision)
    offsets = _offsets(policy, options.starts)
    summary = "Where each search starts, in passive deviations from the best control so far."
    table = emitter.program.table("STARTS", offsets, summary)
    epsilon = float(np.finfo(options.dtype).eps)

    def search(index: Node, state: Array) -> tuple[Array, bool]:
        champion = emitter.label(state[:m], "champion")
        (least,) = emitter.label(state[m : m + 1], "champion_value")
        (converged,) = emitter.label(state[m + 1 :], "converged")
        start = champion + emitter.routine.row(table, m, index)
        point, value, done = descend(objective, start, 1.0, lower, upper, options.iterations, epsilon)
        # Within rounding, a search that converged beats one that did not.
        margin = 16 * epsilon * call("fabs", value) * (converged - done)
        challenger = np.array([*point, value, done], dtype=object)
        return emitter.where(less(value + margin, least), challenger, state), False

    initial = np.array([*[0.0] * m, np.inf, 0.0], dtype=object)
    *best, value, done = emitter.routine.graph.iterate("search", len(offsets), initial, search)
    u = clipped(mean + scale @ np.array(best, dtype=object), *limits.astype(object))
    finite = less(call("fabs", value + u.sum() + x.sum()), np.inf)
    safe = np.clip(np.zeros(m) if options.safe is None else FLOAT.array(read_vector(options.safe, "safe", m)), *limits)
    return emitter.where(finite, u, safe.astype(object)), where(finite, 1 - done, 2.0)


def mode_program(policy: GamePolicy, options: Options) -> Program:
    lower, upper = read_limits(policy.bounds(options.limits), policy.control_dim).tolist()
    program = options.program(
        "The most probable control of a linearly solvable Markov game's policy:",
        "",
        "    u = argmin (u - passive mean)' cov^-1 (u - passive mean) / 2 + discount * E v_{t+1}(x+)",
        "",
        f"It is sought between {lower} and {upper}, by Newton's method from several starts, with at most "
        f"{options.iterations} iterations each.",
        TERM_FORM.replace("affine in x", "affine in [x, u]"),
        x=typical_states(policy.solver),
    )
    emitter, t, (x,) = options.begin(program, "mode", policy.steps, x=(policy.dim,))
    u, status = traced_mode(emitter, policy, x, t, options)
    program.add(emitter.routine.returns(u=u, status=status), f"The control u and a status. {STATUS}", policy.steps)
    return program
