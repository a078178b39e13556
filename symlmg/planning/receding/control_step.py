"""One step of a receding-horizon controller. Machine code and exported C are both printed from this."""

from typing import NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.fields import Array, Field
from symlmg.fields.staging import staged, subroutine
from symlmg.planning.risk.averaged import Averaged
from symlmg.planning.trajectories.descent import BAD_START, CONVERGED, INFEASIBLE, RUNNING, STALLED, damped_sweep
from symlmg.planning.trajectories.differentiable import Differentiable
from symlmg.planning.trajectories.passes import Work, copy_path, no_damping, try_step
from symlmg.planning.trajectories.rounded_kinks import Rounded

from .control_bounds import set_limits
from .memory import COST, ITERATIONS, LEFT, STATUS, PlanMemory, Status, forget_feedback, shift
from .warm_descent import Budget, refine
from .within_kinks import refine_within_kinks
from .within_risk import refine_within_risk

#: Any other ending of a descent is a failure.
MEANINGS = (
    (CONVERGED, Status.SOLVED),
    (RUNNING, Status.UNFINISHED),
    (STALLED, Status.UNFINISHED),
    (INFEASIBLE, Status.INFEASIBLE),
)


#: The guess has let the plant run away if it costs this many times as much as a regulator.
RUNAWAY = 1e3


class Fixed(NamedTuple):
    """The numbers that no step changes."""

    budget: Budget
    safe: Array
    #: The controls to start from when there is no plan: one row for all steps, or one for each.
    guess: Array
    #: The least and the greatest value of each parameter.
    ranges: Array
    limits: Array


@staged
def _is_sound(field: Field, x: Array, data: Array, ranges: Array, model: Differentiable) -> bool:
    sound = True
    for i in field.range(model.n):
        sound = sound and abs(x[i]) < np.inf
    if model.parameters:
        for t in range(len(data)):
            for i in field.range(len(model.parameters)):
                value = data[t, 2 * model.m + i]
                sound = sound and abs(value) < np.inf and ranges[i, 0] <= value and value <= ranges[i, 1]
    return sound


@staged
def _start_at(field: Field, work: Work, x: Array) -> None:
    work.path.controls[0] = work.path.controls[0] - work.gains[0, :, 1:] @ (x - work.path.states[0])
    work.path.states[0] = x


@subroutine
def _guessed(field: Field, memory: PlanMemory, guess: Array) -> None:
    work = memory.work
    forget_feedback(field, work, memory.notes)
    work.path.states[...] = 0.0
    for t in range(len(work.gains)):
        work.path.controls[t] = guess[min(t, len(guess) - 1)]


@staged
def _first_plan(field: Field, memory: PlanMemory, x: Array, guess: Array, model: Differentiable) -> None:
    """The guess; or if an unstable plant runs away under that, what the regulator about the origin does."""
    work, regulated = memory.work, np.inf
    _guessed(field, memory, guess)
    work.path.states[0] = x
    plain = try_step(field, work, 0.0, 0.0, model=model)
    work.path.states[0] = 0.0
    if damped_sweep(field, work, no_damping(field, model.m), False, model)[0] >= 0:
        _start_at(field, work, x)
        regulated = try_step(field, work, 1.0, 1.0, model=model)
    if RUNAWAY * abs(regulated) < plain:
        copy_path(field, work.trial, work.path)
    else:
        _guessed(field, memory, guess)
        work.path.states[0] = x


@staged
def _planned(field: Field, memory: PlanMemory, x: Array, fixed: Fixed, model: Differentiable) -> int:
    """From the last plan under its feedback, or if the plant runs away under that, from the guess."""
    work, notes = memory.work, memory.notes
    status, states, last = BAD_START, work.path.states, len(work.gains)
    has_run_away = field.largest(states[last]) > RUNAWAY * RUNAWAY * field.largest(states[last // 2])
    for attempt in field.range(2):
        if attempt == 0 and (notes[LEFT] == 0 or has_run_away):
            continue
        if attempt == 0:
            _start_at(field, work, x)
        else:
            _first_plan(field, memory, x, fixed.guess, model)
        if isinstance(model, Averaged):
            ending = refine_within_risk(field, memory, fixed.budget, attempt == 1, model)
        elif isinstance(model, Rounded):
            ending = refine_within_kinks(field, memory, fixed.budget, attempt == 1, model)
        else:
            ending = refine(field, memory, fixed.budget, model)
        status, notes[COST], notes[ITERATIONS] = ending.status, ending.cost, ending.iterations
        if status != BAD_START:
            break
    found = -1
    for ended, meaning in MEANINGS:
        found = meaning.value if status == ended else found
    return found


@staged
def step(field: Field, memory: PlanMemory, x: Array, u: Array, fixed: Fixed, *, model: Differentiable) -> int:
    """Put the control in ``u``, and return its status."""
    work, notes = memory.work, memory.notes
    shift(field, memory, model)
    copy_path(field, work.path, memory.held)
    status = -1
    if _is_sound(field, x, work.numbers.data, fixed.ranges, model):
        set_limits(field, work.numbers.data, fixed.limits, model)
        status = _planned(field, memory, x, fixed, model)
    if status >= 0:
        notes[LEFT] = len(work.gains)
    else:
        copy_path(field, memory.held, work.path)
        forget_feedback(field, work, notes)
        status = Status.SHIFTED.value if notes[LEFT] > 0 else Status.SAFE.value
        notes[COST], notes[ITERATIONS] = np.nan, 0
    u[...] = work.path.controls[0] if notes[LEFT] > 0 else fixed.safe
    notes[LEFT], notes[STATUS] = max(notes[LEFT] - 1, 0.0), status
    return status


LENGTHS = "memory.work", "memory.spare", "memory.held", "memory.gaps", "memory.aside", "fixed.guess"
STEP = Kernel(step, lengths=LENGTHS)
