"""Programs for affine policies, regulators, estimators and the Riccati update."""

from typing import Any

import numpy as np

from ..algebra.programs import Emitter
from ..codegen.descent import clipped
from ..codegen.program import Function, Program
from ..errors import InputError
from ..fields import Array, exact_field
from ..fields.linalg import symmetrised
from ..fields.trace import equal
from ..games.policy import GamePolicy
from ..lq.dare import joined_cost
from ..lq.kalman_steps import advance_covariance, advance_mean
from ..lq.lqg import OutputFeedback
from ..lq.radicals import RiccatiFormula
from ..lq.readings import read_observed
from ..lq.recursion import noisy_form
from ..lq.regulator import LQSolution
from ..lq.riccati import minimise, stage_form
from ..models.linear import LinearSystem
from ..models.policies import GaussianPolicy, read_limits
from .games import STATUS, traced_mode, typical_states
from .options import Options, at_time, normal_samples

FEEDBACK = "Feedback is u = -K x - k."


def _within(u: Array, limits: Any) -> Array:
    return u if limits is None else clipped(u, *read_limits(limits, len(u)).astype(object))


def _affine(emitter: Emitter, policy: GaussianPolicy, x: Array, t: Any, options: Options) -> Array:
    if policy.K is None:
        raise InputError("The policy has no gain K, so its number of states is unknown; give it one, even of zeros.")
    u = -at_time(emitter, "GAINS", policy.K, 2, t) @ x
    u = u if policy.k is None or not (policy.k != 0).any() else u - at_time(emitter, "OFFSETS", policy.k, 1, t)
    return _within(u, policy.limits if options.limits is None else options.limits)


def policy_program(policy: GaussianPolicy, options: Options) -> Program:
    n = 1 if policy.K is None else policy.K.shape[-1]
    program = options.program(f"An affine controller. {FEEDBACK}", x=normal_samples(n))
    emitter, t, (x,) = options.begin(program, "control", policy.steps, x=(n,))
    routine = emitter.routine.returns(u=_affine(emitter, policy, x, t, options))
    program.functions.append(Function(routine, "The control for the state x.", policy.steps or 0))
    return program


def _riccati_at(emitter: Emitter, solution: LQSolution, t: Any, *, wants_gain: bool) -> Array:
    """The gain or the value's form at a step. With parameters, the recursion runs in the exported code."""
    problem, field = solution.problem, solution.field
    if problem.free_symbols and problem.steps:
        stages = problem.stages(exact := exact_field())
        if len(stages.F) == len(stages.H) == len(stages.W) == 1:
            F, H, W, discount, final = (
                emitter.array(exact.restore(a)) for a in (*stages.at(0), stages.discount, problem.final_form(exact))
            )

            def back(gain: Array, V: Array) -> tuple[tuple[Array, Array], bool]:
                return minimise(noisy_form(F, H, W, symmetrised(V) * discount, emitter), len(gain), emitter), False

            state = emitter.zeros((len(H) - len(final), len(final))), final
            return emitter.iterate("step", problem.steps, state, back, start=t, names=("gain", "form"), near=[t])[
                not wants_gain
            ]
    stack = field.restore(solution.gains if wants_gain else solution.values)
    return at_time(emitter, "GAINS" if wants_gain else "FORMS", stack if problem.steps is not None else stack[0], 2, t)


def regulator_program(solution: LQSolution, options: Options) -> Program:
    problem, n, field = solution.problem, solution.system.dim, solution.field
    heading = (
        "A linear-quadratic regulator. With X = [1, x - reference], the control is reference - gain X and the value "
        "X' form X / 2."
    )
    program = options.program(heading, x=normal_samples(n))
    for name in ("control", "value", "gradient"):
        steps = 0 if problem.steps is None else problem.steps + (name != "control")
        emitter, t, (x,) = options.begin(program, name, steps, x=(n,))
        states, controls = (field.restore(r if len(r) > 1 else r[0]) for r in problem.references(field))
        X = np.concatenate([[1.0], x - at_time(emitter, "REFERENCES", states, 1, t)])
        matrix = _riccati_at(emitter, solution, t, wants_gain=name == "control")
        if name == "control":
            u = at_time(emitter, "CONTROL_REFERENCES", controls, 1, t) - matrix[problem.adversaries :] @ X
            emitter.routine.returns(u=_within(u, options.limits))
        else:
            emitter.routine.returns(out=X @ matrix @ X / 2 if name == "value" else matrix[1:] @ X)
        program.functions.append(Function(emitter.routine, f"The {name} at the state x.", steps))
    return program


def _model_at(emitter: Emitter, system: LinearSystem, t: Any, *names: str) -> list[Array]:
    n, p = system.dim, system.C.shape[-2]
    shapes = {"A": (n, n), "B": (n, 0), "drift": (n,), "noise": (n, n), "C": (p, n), "sensor_noise": (p, p)}
    parts = [(name, getattr(system, name)) for name in names]
    return [
        emitter.zeros(shapes[name])
        if part is None
        else at_time(emitter, f"MODEL_{name.upper()}", part, len(shapes[name]), t)
        for name, part in parts
    ]


def _present(emitter: Emitter, y: Array) -> tuple[Array, Array]:
    there = np.array([equal(reading, reading) for reading in y], dtype=object)
    return emitter.where(there, y, 0.0), emitter.where(there, 1.0, 0.0)


def feedback_program(controller: OutputFeedback, options: Options) -> Program:
    system, policy = read_observed(controller.system), controller.policy
    (p, n), steps, game = system.C.shape[-2:], controller.steps, isinstance(policy, GamePolicy)
    states = typical_states(policy.solver) if game else normal_samples(n)
    readings = normal_samples(p, seed=1) / 10 + (
        0 if system.free_symbols else states @ system.C.reshape(-1, p, n)[0].T.astype(float)
    )
    heading = (
        "A controller behind a Kalman estimator: estimate = predicted + filter_gain (y - C predicted). A NaN "
        "reading is skipped."
    )
    program = options.program(heading, predicted=states, y=readings)
    emitter, t, (predicted, y) = options.begin(program, "step", steps, predicted=(n,), y=(p,))
    A, B, drift, C = _model_at(emitter, system, t, "A", "B", "drift", "C")
    gain = at_time(emitter, "FILTER_GAINS", controller.filter_gain, 2, t)
    estimate = emitter.label(
        advance_mean(emitter, emitter.eye(n), emitter.zeros(n), C, *_present(emitter, y), gain, predicted)[0],
        "estimate",
    )
    u, status = (
        traced_mode(emitter, policy, estimate, t, options)
        if game
        else (_affine(emitter, policy, estimate, t, options), None)
    )
    emitter.routine.returns(u=u, following=A @ estimate + B @ u + drift, **({"status": status} if game else {}))
    summary = (
        "The control u for the reading y, and the following prediction. Start from the prior mean."
        + f" {STATUS}" * game
    )
    program.functions.append(Function(emitter.routine, summary, steps or 0))
    return program


def filter_program(system: LinearSystem, options: Options) -> Program:
    system = read_observed(system)
    p, n = system.C.shape[-2:]
    m = system.control_dim
    roots = normal_samples(system.dim, system.dim)
    samples = {
        "mean": normal_samples(n),
        "cov": roots @ roots.mT + np.eye(n),
        "y": normal_samples(p, seed=1),
        "u": normal_samples(m, seed=2),
    }
    program = options.program(
        "A Kalman filter for x+ = A x + B u + drift + w and y = C x + v. Call update and predict in turn.", **samples
    )
    steps = min((len(part) for part in (system.C, system.sensor_noise) if np.ndim(part) == 3), default=0)
    emitter, t, (mean, cov, y) = options.begin(program, "update", steps, mean=(n,), cov=(n, n), y=(p,))
    C, V = _model_at(emitter, system, t, "C", "sensor_noise")
    y, seen = _present(emitter, y)
    identity = emitter.eye(n)
    _, cov, gains, _ = advance_covariance(emitter, identity, cov, C, V, seen, 0 * identity)
    emitter.routine.returns(
        new_mean=advance_mean(emitter, identity, emitter.zeros(n), C, y, seen, gains, mean)[0], new_cov=cov
    )
    program.functions.append(
        Function(emitter.routine, "The belief after the reading y, in which NaN marks a silent sensor.", steps)
    )

    steps = min(system.lengths.values(), default=0)
    emitter, t, (mean, cov, *u) = options.begin(
        program, "predict", steps, mean=(n,), cov=(n, n), **({"u": (m,)} if m else {})
    )
    A, B, drift, W = _model_at(emitter, system, t, "A", "B", "drift", "noise")
    emitter.routine.returns(
        new_mean=A @ mean + drift + (B @ u[0] if m else 0), new_cov=stage_form(A.T, W, symmetrised(cov), emitter)
    )
    program.functions.append(Function(emitter.routine, "The belief one step later.", steps))
    return program


def riccati_program(formula: RiccatiFormula, options: Options) -> Program:
    if not all(size.is_Integer for size in formula.B.shape):
        raise InputError("Code needs fixed sizes; export riccati_formula(n, m) with two whole numbers.")
    n, m = map(int, formula.B.shape)
    shapes = {"A": (n, n), "B": (n, m), "Q": (n, n), "R": (m, m), "S": (n, n)} | (
        {"N": (n, m)} if formula.N.is_symbol else {}
    )
    samples = {
        name: normal_samples(*shape, seed=i) / 4 + np.eye(*shape) for i, (name, shape) in enumerate(shapes.items())
    }
    samples |= {name: samples[name] @ samples[name].mT for name in "QRS"}
    program = options.program(
        "One Riccati update, for u = -K x:", "", f"    K = {formula.K}", f"    previous = {formula.S}", **samples
    )
    emitter, _, (A, B, Q, R, S, *N) = options.begin(program, "update", None, **shapes)
    H = joined_cost(Q, R, N[0] if N else None, emitter)
    K, previous = minimise(stage_form(np.hstack([A, B]), H, symmetrised(S), emitter), m, emitter)
    program.functions.append(
        Function(
            emitter.routine.returns(K=K, previous=previous),
            "The gain, and S one step earlier. R + B'SB must be definite.",
        )
    )
    return program
