"""Programs for affine policies, regulators and the Riccati update."""

from typing import Any

import numpy as np

from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.codegen.ir.program import Program
from symlmg.errors import InputError
from symlmg.fields import Array, exact_field
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import less
from symlmg.formulas.riccati_steps import RiccatiFormula
from symlmg.lq.equations.riccati_solution import joined_cost
from symlmg.lq.regulators.lq_solution import LQSolution
from symlmg.lq.regulators.lq_stages import Stage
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


def _recursion_at(emitter: Emitter, solution: LQSolution, t: Any) -> tuple[Array, Array]:
    """The gain and the value's form at a step, by a recursion that runs in the exported code."""
    problem, exact = solution.problem, exact_field()
    stages = problem.stages(exact)
    stage = Stage._make(None if part is None else emitter.array(exact.restore(part)) for part in stages.at(0))
    discount, final = (emitter.array(exact.restore(part)) for part in (stages.discount, problem.final_form(exact)))

    def back(gain: Array, V: Array) -> tuple[tuple[Array, Array], bool]:
        form, pivots = stage.form(symmetrised(V) * discount, emitter)
        for pivot in pivots:
            form = form * emitter.where(less(0, pivot), 1.0, np.nan)[()]
        return minimise(with_saddle(form, len(gain), problem.adversaries), len(gain), emitter), False

    state = emitter.zeros((len(stage.H) - len(final), len(final))), final
    gain, form = emitter.iterate("step", problem.steps or 0, state, back, start=t, names=("gain", "form"), near=[t])
    return gain, form


def _row_at(emitter: Emitter, name: str, stack: Array, t: Any) -> Array:
    """From a stack that has one entry, or one for each step."""
    return at_time(emitter, name, stack if len(stack) > 1 else stack[0], stack.ndim - 1, t)


def _control(emitter: Emitter, solution: LQSolution, x: Array, t: Any) -> Array:
    problem, field = solution.problem, solution.field
    states, controls = map(field.restore, problem.references(field))
    X = np.concatenate([[1.0], x - _row_at(emitter, "REFERENCES", states, t)])
    if solution.recurs_in_code:
        gain = _recursion_at(emitter, solution, t)[0]
    else:
        gain = _row_at(emitter, "GAINS", field.restore(solution.gains), t)
    return _row_at(emitter, "CONTROL_REFERENCES", controls, t) - gain[problem.adversaries :] @ X


def _value_and_gradient(emitter: Emitter, solution: LQSolution, x: Array, t: Any) -> tuple[Any, Array]:
    field, into = solution.field, emitter.eye(len(x))
    if solution.recurs_in_code:
        centre = _row_at(emitter, "REFERENCES", field.restore(solution.problem.references(field)[0]), t)
        form = _recursion_at(emitter, solution, t)[1]
    else:
        views, centres, forms = solution.forms.stacked
        centre, form = _row_at(emitter, "CENTRES", centres, t), _row_at(emitter, "FORMS", forms, t)
        into = into if views is None else _row_at(emitter, "VIEWS", views, t)
    Y = np.concatenate([[1.0], into @ (x - centre)])
    if (first := solution.first_infinite) is not None:
        Y = emitter.where(less(emitter.step_number(t, len(forms)), first - 0.5), Y, np.nan)
    return Y @ form @ Y / 2, form[1:] @ Y @ into


def regulator_program(solution: LQSolution, options: Options) -> Program:
    steps, n = solution.problem.steps, solution.system.dim
    heading = (
        "A linear-quadratic regulator. With X = [1, x - reference], the control is reference - gain X and the value "
        "X' form X / 2. For the value, a table of centres may take the reference's place, and views may combine states."
    )
    program = options.program(heading, SAFE, x=normal_samples(n))
    if solution.first_infinite is not None:
        program.heading.append(f"The final state is forced, so from step {solution.first_infinite} the value is NaN.")
    for name in ("control", "value", "gradient"):
        count = 0 if steps is None else steps + (name != "control")
        emitter, t, (x,) = options.begin(program, name, count, x=(n,))
        if name == "control":
            x, sound = finite_state(emitter, x)
            emitter.routine.returns(
                u=guarded(emitter, _control(emitter, solution, x, t), sound, options.limits, options)
            )
        else:
            emitter.routine.returns(out=_value_and_gradient(emitter, solution, x, t)[name == "gradient"])
        program.add(emitter.routine, f"The {name} at the state x.", count)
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
