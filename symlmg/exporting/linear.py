"""Programs for affine policies, regulators, estimators and the Riccati update."""

from typing import Any

import numpy as np

from ..algebra.programs import Emitter
from ..codegen.descent import clipped
from ..codegen.program import Program
from ..errors import InputError
from ..fields import FLOAT, Array, exact_field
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
from ..models.criteria import at_step
from ..models.linear import LinearSystem
from ..models.policies import GaussianPolicy, read_limits
from .games import STATUS, traced_mode, typical_states
from .options import Options, at_time, feedback_at, normal_samples

FEEDBACK = "Feedback is u = -K x - k."


def _within(u: Array, limits: Any) -> Array:
    return u if limits is None else clipped(u, *read_limits(limits, len(u)).astype(object))


def _affine(emitter: Emitter, policy: GaussianPolicy, x: Array, t: Any, options: Options) -> Array:
    if policy.K is None:
        raise InputError("The policy has no gain K, so its number of states is unknown; give it one, even of zeros.")
    return _within(feedback_at(emitter, policy, x, t), policy.limits if options.limits is None else options.limits)


def policy_program(policy: GaussianPolicy, options: Options) -> Program:
    n = 1 if policy.K is None else policy.K.shape[-1]
    program = options.program(f"An affine controller. {FEEDBACK}", x=normal_samples(n))
    emitter, t, (x,) = options.begin(program, "control", policy.steps, x=(n,))
    routine = emitter.routine.returns(u=_affine(emitter, policy, x, t, options))
    program.add(routine, "The control for the state x.", policy.steps)
    return program


def _riccati_at(emitter: Emitter, solution: LQSolution, t: Any, *, wants_gain: bool) -> Array:
    """The gain or the value's form at a step. With parameters, the recursion runs in the exported code."""
    problem, field = solution.problem, solution.field
    if problem.free_symbols and problem.steps:
        stages = problem.stages(exact := exact_field())
        if len(stages.F) == len(stages.H) == len(stages.W) == 1:
            parts = (*stages.at(0), stages.discount, problem.final_form(exact))
            F, H, W, discount, final = (emitter.array(exact.restore(part)) for part in parts)

            def back(gain: Array, V: Array) -> tuple[tuple[Array, Array], bool]:
                return minimise(noisy_form(F, H, W, symmetrised(V) * discount, emitter), len(gain), emitter), False

            state = emitter.zeros((len(H) - len(final), len(final))), final
            gain, form = emitter.iterate("step", problem.steps, state, back, start=t, names=("gain", "form"), near=[t])
            return gain if wants_gain else form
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
        program.add(emitter.routine, f"The {name} at the state x.", steps)
    return program


def _model_at(emitter: Emitter, system: LinearSystem, t: Any, *names: str) -> list[Array]:
    n, p = system.dim, system.C.shape[-2]
    shapes = {"A": (n, n), "B": (n, 0), "drift": (n,), "noise": (n, n), "C": (p, n), "sensor_noise": (p, p)}

    def part(name: str) -> Array:
        if (array := getattr(system, name)) is None:
            return emitter.zeros(shapes[name])
        return at_time(emitter, f"MODEL_{name.upper()}", array, len(shapes[name]), t)

    return list(map(part, names))


def _present(emitter: Emitter, y: Array) -> tuple[Array, Array]:
    there = np.array([equal(reading, reading) for reading in y], dtype=object)
    return emitter.where(there, y, 0.0), emitter.where(there, 1.0, 0.0)


def _corrected(emitter: Emitter, mean: Array, gain: Array, C: Array, y: Array, seen: Array) -> Array:
    """The mean after a reading, with no motion before it."""
    return advance_mean(emitter, emitter.eye(len(mean)), emitter.zeros(len(mean)), C, y, seen, gain, mean)[0]


def feedback_program(controller: OutputFeedback, options: Options) -> Program:
    system, policy = read_observed(controller.system), controller.policy
    p, n = system.C.shape[-2:]
    states = typical_states(policy.solver) if isinstance(policy, GamePolicy) else normal_samples(n)
    readings = normal_samples(p, seed=1) / 10
    if not system.free_symbols:
        readings += states @ FLOAT.array(at_step(system.C, 0)).T
    heading = (
        "A controller behind a Kalman estimator: estimate = predicted + filter_gain (y - C predicted). A NaN "
        "reading is skipped."
    )
    program = options.program(heading, predicted=states, y=readings)
    emitter, t, (predicted, y) = options.begin(program, "step", controller.steps, predicted=(n,), y=(p,))
    A, B, drift, C = _model_at(emitter, system, t, "A", "B", "drift", "C")
    gain = at_time(emitter, "FILTER_GAINS", controller.filter_gain, 2, t)
    estimate = emitter.label(_corrected(emitter, predicted, gain, C, *_present(emitter, y)), "estimate")
    summary = "The control u for the reading y, and the following prediction. Start from the prior mean."
    extra = {}
    if isinstance(policy, GamePolicy):
        u, extra["status"] = traced_mode(emitter, policy, estimate, t, options)
        summary += f" {STATUS}"
    else:
        u = _affine(emitter, policy, estimate, t, options)
    routine = emitter.routine.returns(u=u, following=A @ estimate + B @ u + drift, **extra)
    program.add(routine, summary, controller.steps)
    return program


def filter_program(system: LinearSystem, options: Options) -> Program:
    system = read_observed(system)
    p, n = system.C.shape[-2:]
    roots = normal_samples(n, n)
    program = options.program(
        "A Kalman filter for x+ = A x + B u + drift + w and y = C x + v. Call update and predict in turn.",
        mean=normal_samples(n),
        cov=roots @ roots.mT + np.eye(n),
        y=normal_samples(p, seed=1),
        u=normal_samples(system.control_dim, seed=2),
    )
    _add_update(program, system, options)
    _add_predict(program, system, options)
    return program


def _add_update(program: Program, system: LinearSystem, options: Options) -> None:
    p, n = system.C.shape[-2:]
    steps = min((len(part) for part in (system.C, system.sensor_noise) if np.ndim(part) == 3), default=0)
    emitter, t, (mean, cov, y) = options.begin(program, "update", steps, mean=(n,), cov=(n, n), y=(p,))
    C, V = _model_at(emitter, system, t, "C", "sensor_noise")
    y, seen = _present(emitter, y)
    _, cov, gain, _ = advance_covariance(emitter, emitter.eye(n), cov, C, V, seen, emitter.zeros((n, n)))
    routine = emitter.routine.returns(new_mean=_corrected(emitter, mean, gain, C, y, seen), new_cov=cov)
    program.add(routine, "The belief after the reading y, in which NaN marks a silent sensor.", steps)


def _add_predict(program: Program, system: LinearSystem, options: Options) -> None:
    n, m, steps = system.dim, system.control_dim, min(system.lengths.values(), default=0)
    controls = {"u": (m,)} if m else {}
    emitter, t, (mean, cov, *u) = options.begin(program, "predict", steps, mean=(n,), cov=(n, n), **controls)
    A, B, drift, W = _model_at(emitter, system, t, "A", "B", "drift", "noise")
    new_mean = A @ mean + drift + (B @ u[0] if m else 0)
    routine = emitter.routine.returns(new_mean=new_mean, new_cov=stage_form(A.T, W, symmetrised(cov), emitter))
    program.add(routine, "The belief one step later.", steps)


def riccati_program(formula: RiccatiFormula, options: Options) -> Program:
    if not all(size.is_Integer for size in formula.B.shape):
        raise InputError("Code needs fixed sizes; export riccati_formula(n, m) with two whole numbers.")
    n, m = map(int, formula.B.shape)
    shapes = {"A": (n, n), "B": (n, m), "Q": (n, n), "R": (m, m), "S": (n, n)}
    if formula.N.is_symbol:
        shapes["N"] = (n, m)
    samples = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        sample = normal_samples(*shape, seed=seed) / 4 + np.eye(*shape)
        samples[name] = sample @ sample.mT if name in "QRS" else sample
    heading = ["One Riccati update, for u = -K x:", "", f"    K = {formula.K}", f"    previous = {formula.S}"]
    program = options.program(*heading, **samples)
    emitter, _, (A, B, Q, R, S, *N) = options.begin(program, "update", None, **shapes)
    H = joined_cost(Q, R, N[0] if N else None, emitter)
    K, previous = minimise(stage_form(np.hstack([A, B]), H, symmetrised(S), emitter), m, emitter)
    summary = "The gain, and S one step earlier. R + B'SB must be definite."
    program.add(emitter.routine.returns(K=K, previous=previous), summary)
    return program
