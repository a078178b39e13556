"""Programs for a game's value over all steps, and for its policy's mode."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from symlmg.algebra.numeric.function_programs import (
    TERM_FORM,
    Emitter,
    add_derivatives,
    function_program,
    typical_points,
)
from symlmg.algebra.numeric.term_tables import flat_derivatives, flat_size
from symlmg.algebra.terms import Block
from symlmg.codegen.ir.program import Program
from symlmg.errors import ConvergenceError, IllPosedError, SymlmgError
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.fields.base import elementwise
from symlmg.fields.trace import TRACE, Node, call, detached, is_finite, is_nan, less, negate, vector, where
from symlmg.games.policy.branch_and_bound import search, usual_starts
from symlmg.games.policy.lower_bounds import definite_inverse, sizes
from symlmg.games.policy.objective import Objective, Terms, has_convex_quadratics, whitening
from symlmg.games.policy.objective_batches import Setting
from symlmg.games.policy.tilted import GamePolicy
from symlmg.games.policy.walls import edges_at, scaled_box, slabs_of
from symlmg.games.solution import GameSolution
from symlmg.games.values.lazy_values import Solver
from symlmg.games.values.value_traces import (
    action_segments,
    has_recursion,
    recursion_sum,
    require_traceable,
    seen_from,
    segment_sum,
    segment_terms,
    traced_recursion,
    value_segments,
)
from symlmg.inputs.substitution import Matched
from symlmg.optimise.box_newton import held_by_limits

from .options import SAMPLES, Options, at_time, feedback_at
from .output_guards import all_of, finite_state, guarded

STATUS = (
    "The status is 0 if the search finished, 1 if it ran out of starts or iterations (the control is then the best "
    "one found), and 2 if an input or a result was not finite or no minimum exists (it is then the safe one)."
)


def typical_states(solver: Solver) -> Array:
    game = solver.game
    return typical_points([cost.recipe for cost in (*game.costs[:20], game.final)], SAMPLES)


def solution_program(solution: GameSolution, options: Options) -> Program:
    solver, game = solution.solver, solution.solver.game
    require_traceable(solver)
    if game.steps is None:
        return function_program(solution.value.recipe, options.parameters, dtype=options.dtype)
    program = options.program(
        f"The value of a linearly solvable Markov game with {game.system.dim} states and {game.steps} steps:",
        "",
        "    v_t(x) = cost_t(x) + discount * E v_{t+1}(x+), with the control drawn from the passive policy",
        "",
        TERM_FORM,
        x=typical_states(solver),
    )
    program.single_values = options.dtype == "float32" and not has_recursion(solver)
    segments = [] if has_recursion(solver) else value_segments(solver)

    def trace(emitter: Emitter, x: Array, orders: tuple[int, ...], t: Node) -> Array:
        if has_recursion(solver):
            return traced_recursion(emitter, game, t, x, orders)
        size = flat_size(len(x), orders)
        return segment_sum(emitter, segments, t, lambda term: flat_derivatives(term, x, orders), size)

    add_derivatives(program, game.system.dim, options.parameters, trace, game.steps + 1)
    return program


def _traced_terms(emitter: Emitter, policy: GamePolicy, x: Array, t: Any) -> tuple[Terms, bool]:
    """The terms, and whether the quadratic ones are known to be convex."""
    solver = policy.solver
    if not policy.free_symbols:
        segments = action_segments(solver, range(policy.steps or 1))
        convex = has_convex_quadratics((block for block, _, _ in segments), policy.control_dim)
        return segment_terms(emitter, segments, t, x), convex

    def terms(u: Array, evaluate: Callable[[Block], Array], size: int) -> Array:
        point = np.concatenate([x, u])
        if has_recursion(solver):
            return recursion_sum(emitter, solver.game, t, point, evaluate, size)
        return emitter.sum(policy.action_value().recipe, lambda term: evaluate(seen_from(term, point, len(x))), size)

    return terms, False


def _traced_objective(emitter: Emitter, policy: GamePolicy, x: Array, t: Any, options: Options) -> Objective:
    passive, m, limits = policy.solver.game.passive, policy.control_dim, policy.bounds(options.limits)
    mean = emitter.label(feedback_at(emitter, passive, x, t), "passive_mean")
    if symbols_in(passive.cov):
        cov = at_time(emitter, "COVARIANCES", passive.cov, 2, t)
        deviations = emitter.sqrt(np.diagonal(cov))
        inverse = emitter.reciprocal(deviations)
        correlation = np.where(np.eye(m), 1.0, cov * inverse * inverse[:, None])
        scale, precision = emitter.eye(m) * deviations, emitter.solve(correlation, emitter.eye(m))
        signs = np.diag([float(deviation != 0) for deviation in deviations])
    else:
        parts = np.array([whitening(cov) for cov in FLOAT.array(passive.cov).reshape(-1, m, m)])
        scale, precision = at_time(emitter, "SCALES", parts if passive.cov.ndim == 3 else parts[0], 3, t)
        signs = np.sign(parts[:, 0])
        signs = np.where((signs == signs[0]).all(axis=0), signs[0], np.nan)
    limits = limits.astype(object)
    lower, upper, tied = scaled_box(emitter, limits, np.isfinite(limits.astype(float)), mean, scale, signs)
    terms, convex = _traced_terms(emitter, policy, x, t)
    epsilon = float(np.finfo(options.dtype).eps)
    edges = edges_at(_traced_edges(emitter, policy, t), x, mean, scale, epsilon)
    slabs = slabs_of(limits, mean, scale, tied)
    return Objective(terms, x, mean, scale, precision, lower, upper, slabs, edges, epsilon, convex)


def _settings(policy: GamePolicy) -> list[Setting]:
    return [policy.setting(step, policy.bounds()) for step in range(policy.steps or 1)]


def _traced_edges(emitter: Emitter, policy: GamePolicy, t: Any) -> Array:
    """The hard edges. With free parameters they are not known, and the status says if that matters."""
    found = [] if policy.free_symbols else [setting.edges for setting in _settings(policy)]
    if not (most := max(map(len, found), default=0)):
        return TRACE.zeros(0)
    forms = np.array([np.pad(edges, [(0, most - len(edges)), (0, 0)]) for edges in found])
    return at_time(emitter, "HARD_EDGES", forms[0] if (forms == forms[0]).all() else forms, 2, t)


def _traced_normals(emitter: Emitter, policy: GamePolicy, t: Any) -> Array | None:
    """The faces of the library's boxes, with parameters at typical values. They affect only the search's speed."""
    guesses = Matched({symbol: -0.7 if symbol.is_nonpositive else 0.7 for symbol in policy.free_symbols})
    try:
        typical = GamePolicy(policy.solver.subs(guesses)) if guesses else policy
        normals = [setting.normals for setting in _settings(typical)]
    except SymlmgError:
        return None
    if all(pair is None for pair in normals):
        return None
    upright = np.stack([np.eye(policy.control_dim)] * 2)
    pairs = np.array([upright if pair is None else pair for pair in normals])
    return at_time(emitter, "FACE_NORMALS", pairs[0] if (pairs == pairs[0]).all() else pairs, 3, t)


def _is_convex_quadratic(policy: GamePolicy) -> bool:
    try:
        return not policy.free_symbols and policy.is_gaussian and policy.gaussian is not None
    except IllPosedError:
        return False


def _following_inputs(objective: Objective, best: Array) -> Array:
    """The minimum as it is, but with the derivative that the implicit function theorem gives it."""
    best = vector(map(detached, best))
    cell, walls = objective.cell_of(best)
    # A wall that the minimum rests on pulls it back from either side, and so carries it along.
    _, gradient, hessian = cell.smooth_derivatives(best)
    for normal, lower, upper in walls:
        place = normal @ best
        gap = where(less(place - lower, upper - place), place - lower, place - upper)
        stiffness = where(less(call("fabs", gap), objective.epsilon**0.5), objective.epsilon**-0.5, 0.0)
        gradient = gradient + normal * (stiffness * where(less(0.0, stiffness), gap, 0.0))
        hessian = hessian + np.outer(normal, normal) * stiffness
    held = held_by_limits(best, gradient, objective.lower, objective.upper)
    limit = TRACE.where(TRACE.less(objective.lower, best), objective.upper, objective.lower)
    shifts = vector(where(h, end - detached(end), 0.0) if h is not False else 0.0 for h, end in zip(held, limit))
    hessian = elementwise(detached, hessian)
    slopes = gradient - vector(map(detached, gradient)) + hessian @ shifts
    free = np.array([[negate(a | b) for a in held] for b in held], dtype=object)
    inverse = definite_inverse(TRACE.where(free, hessian, TRACE.eye(len(best))), TRACE.zeros(len(best)) + 1e-9)
    return best + shifts - inverse @ TRACE.where(np.diagonal(free), slopes, 0.0)


def _onto_limits(objective: Objective, u: Array, limits: Array) -> Array:
    """A control within rounding of a limit becomes that constant, so its derivative is exactly zero."""
    rounding = (sizes(u) + sizes(objective.mean)) * (4 * objective.epsilon)
    for side, i in zip(*np.nonzero(np.isfinite(limits))):
        limit = float(limits[side, i])
        u[i] = where(less(rounding[i], call("fabs", u[i] - limit)) | is_nan(u[i]), u[i], limit)
    return u


def traced_mode(emitter: Emitter, policy: GamePolicy, x: Array, t: Any, options: Options) -> tuple[Array, Any]:
    """The result of the library's search, and its status."""
    m, limits = policy.control_dim, policy.bounds(options.limits)
    require_traceable(policy.solver)
    if not policy.free_symbols:
        with suppress(ConvergenceError):  # An improper policy is refused here.
            policy.mode(typical_states(policy.solver)[:4], 0, limits=options.limits)
    x, sound = finite_state(emitter, x)
    objective = _traced_objective(emitter, policy, x, t, options)
    starts = 1 if _is_convex_quadratic(policy) else options.starts or usual_starts(m)
    found = search(emitter, objective, _traced_normals(emitter, policy, t), options.iterations, starts)
    u = objective.mean + objective.scale @ found.point
    if options.differentiable:
        u = _onto_limits(
            objective, objective.mean + objective.scale @ _following_inputs(objective, found.point), limits
        )
    sound = sound & is_finite(found.value) & less(0.5, found.proper)
    sound = sound & all_of(map(is_finite, u))
    status = where(sound, 1 - found.converged * found.proven, 2.0)
    return guarded(emitter, u, sound, limits if np.isfinite(limits).any() else None, options), status


def mode_program(policy: GamePolicy, options: Options) -> Program:
    lower, upper = policy.bounds(options.limits).tolist()
    program = options.program(
        "The most probable control of a linearly solvable Markov game's policy:",
        "",
        "    u = argmin (u - passive mean)' cov^-1 (u - passive mean) / 2 + discount * E v_{t+1}(x+)",
        "",
        f"It is sought between {lower} and {upper}, by branch and bound, with Newton's method from each start that "
        f"promises better. That takes at most {options.iterations} iterations each time.",
        TERM_FORM.replace("affine in x", "affine in [x, u]"),
        x=typical_states(policy.solver),
    )
    emitter, t, (x,) = options.begin(program, "mode", policy.steps, x=(policy.dim,))
    u, status = traced_mode(emitter, policy, x, t, options)
    program.add(emitter.routine.returns(u=u, status=status), f"The control u and a status. {STATUS}", policy.steps)
    return program
