"""Programs for affine policies, regulators and the Riccati update."""

from typing import Any

import numpy as np

from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.codegen.ir.program import Program
from symlmg.errors import InputError
from symlmg.fields import Array, exact_field
from symlmg.fields.linalg import symmetrised
from symlmg.lq.equations.closed_forms import RiccatiFormula
from symlmg.lq.equations.riccati_solution import joined_cost
from symlmg.lq.regulators.lqr import LQSolution
from symlmg.lq.regulators.recursion import noisy_form
from symlmg.lq.riccati import minimise, stage_form
from symlmg.models.policies import GaussianPolicy

from .condition_guards import with_saddle
from .options import Options, at_time, normal_samples
from .output_guards import SAFE, affine_control, finite_state, guarded

FEEDBACK = "Feedback is u = -K x - k."


def policy_program(policy: GaussianPolicy, options: Options) -> Program:
    n = 1 if policy.K is None else policy.K.shape[-1]
    program = options.program(f"An affine controller. {FEEDBACK} {SAFE}", x=normal_samples(n))
    emitter, t, (x,) = options.begin(program, "control", policy.steps, x=(n,))
    x, sound = finite_state(emitter, x)
    routine = emitter.routine.returns(u=affine_control(emitter, policy, x, t, options, sound))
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
                form = noisy_form(F, H, W, symmetrised(V) * discount, emitter)
                return minimise(with_saddle(form, len(gain), problem.adversaries), len(gain), emitter), False

            state = emitter.zeros((len(H) - len(final), len(final))), final
            gain, form = emitter.iterate("step", problem.steps, state, back, start=t, names=("gain", "form"), near=[t])
            return gain if wants_gain else form
    stack = field.restore(solution.gains if wants_gain else solution.centred.forms)
    return at_time(emitter, "GAINS" if wants_gain else "FORMS", stack if problem.steps is not None else stack[0], 2, t)


def regulator_program(solution: LQSolution, options: Options) -> Program:
    problem, n, field = solution.problem, solution.system.dim, solution.field
    heading = (
        "A linear-quadratic regulator. With X = [1, x - reference], the control is reference - gain X and the value "
        "X' form X / 2. For the value, a table of centres may take the reference's place."
    )
    program = options.program(heading, SAFE, x=normal_samples(n))
    for name in ("control", "value", "gradient"):
        steps = 0 if problem.steps is None else problem.steps + (name != "control")
        emitter, t, (x,) = options.begin(program, name, steps, x=(n,))
        x, sound = finite_state(emitter, x) if name == "control" else (x, True)
        states, controls = (field.restore(r if len(r) > 1 else r[0]) for r in problem.references(field))
        table = "REFERENCES"
        if name != "control" and not problem.free_symbols:
            centres = solution.centred.centres
            table, states = "CENTRES", field.restore(centres if len(centres) > 1 else centres[0])
        X = np.concatenate([[1.0], x - at_time(emitter, table, states, 1, t)])
        matrix = _riccati_at(emitter, solution, t, wants_gain=name == "control")
        if name == "control":
            u = at_time(emitter, "CONTROL_REFERENCES", controls, 1, t) - matrix[problem.adversaries :] @ X
            emitter.routine.returns(u=guarded(emitter, u, sound, options.limits, options))
        else:
            emitter.routine.returns(out=X @ matrix @ X / 2 if name == "value" else matrix[1:] @ X)
        program.add(emitter.routine, f"The {name} at the state x.", steps)
    return program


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
