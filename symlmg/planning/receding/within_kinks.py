"""A step's descent where the model has kinks or jumps: those that the plan comes near are rounded, ever more finely."""

import numpy as np

from symlmg.codegen.kernel import run_routine
from symlmg.fields import Field
from symlmg.fields.staging import staged, subroutine
from symlmg.planning.trajectories.descent import CONVERGED, RUNNING, STALLED, Ending
from symlmg.planning.trajectories.kinks import RAMPS
from symlmg.planning.trajectories.multipliers import judge
from symlmg.planning.trajectories.passes import copy_path, try_step
from symlmg.planning.trajectories.rounded_kinks import Rounded

from .memory import VIOLATION, PlanMemory
from .warm_descent import Budget, refine

#: The widths, as shares of the largest size that a gap has had: the first for a new plan, the factor between two, and
#: what the last is below. A step that has a plan skips the first.
WIDEST, SHRINKING, FINEST = 0.1, 0.1, 2e-5
#: About how far the finest ramp holds a path from its jump, in the same unit.
HELD_OFF = 2e-3
MOST_ROUNDS = 16


@subroutine
def _set_widths(field: Field, memory: PlanMemory, share: float, crossing: bool, *, model: Rounded) -> bool:
    """Round each kink that the path comes near, or with ``crossing`` passes over, and return whether there is one."""
    work, count = memory.work, len(model.widths)
    (states, controls), (low, high, least) = work.path, field.buffer((3, count))
    low[...], high[...], least[...] = np.inf, -np.inf, np.inf
    for t in range(len(states)):
        row = work.numbers.data[min(t, len(work.numbers.data) - 1)]
        gaps = field.buffer(count)
        gaps[...] = run_routine(field, model.gaps_of_step, states[t], controls[min(t, len(controls) - 1)], row)[0]
        for i in field.range(count):
            if abs(gaps[i]) < np.inf and (t < len(controls)) == (i < len(model.running.widths)):
                low[i], high[i], least[i] = min(low[i], gaps[i]), max(high[i], gaps[i]), min(least[i], abs(gaps[i]))
                memory.extents[i] = max(memory.extents[i], abs(gaps[i]))
    is_near = False
    for i in field.range(count):
        width = share * (memory.extents[i] if memory.extents[i] > 0 else 1.0)
        # A jump's ramp holds the path many widths away, so it stays for the rest of the step.
        stays = model.has_jumps and work.numbers.data[0, model.width - 1 - count + i] > 0
        width = width if stays or least[i] <= 3 * width or (crossing and low[i] < 0 and high[i] > 0) else 0.0
        is_near = is_near or width > 0
        for t in range(len(work.numbers.data)):
            work.numbers.data[t, model.width - 1 - count + i] = width
    return is_near


@staged
def _may_rest_on_a_kink(field: Field, memory: PlanMemory, model: Rounded) -> bool:
    """If not, no kink is left rounded. A path that crosses a jump may lie on a plateau."""
    return _set_widths(field, memory, HELD_OFF if model.has_jumps else 2 * FINEST, model.has_jumps, model=model)


@staged
def _sharp_cost(field: Field, memory: PlanMemory, model: Rounded) -> float:
    """It also notes the true violation."""
    work = memory.work
    for t in range(len(work.numbers.data)):
        work.numbers.data[t, model.width - 1 - len(model.widths) : model.width - 1] = 0.0
    if model.constraint_count:
        survey = judge(field, work, 1.0, 1.0, False, None, model=model)
        memory.notes[VIOLATION] = survey.breach.violation
        return survey.cost
    return try_step(field, work, 0.0, 0.0, model=model)


@staged
def refine_within_kinks(field: Field, memory: PlanMemory, budget: Budget, is_new: bool, model: Rounded) -> Ending:
    """As ``refine``."""
    work = memory.work
    try_step(field, work, 0.0, 0.0, model=model)
    copy_path(field, work.trial, work.path)
    status, spent, share = RUNNING, 0, WIDEST if is_new else SHRINKING * WIDEST
    if model.has_jumps and is_new:
        share = RAMPS[-1]
    is_near, patience = False, max(budget.iterations // 8, 8)
    if _may_rest_on_a_kink(field, memory, model):
        is_near = _set_widths(field, memory, share, True, model=model)
    for _ in field.range(MOST_ROUNDS):
        is_last = not is_near or share < FINEST
        tolerance = budget.tolerance if is_last else max(budget.tolerance, 1e-3 * share)
        iterations = min(patience, budget.iterations - spent)
        ending = refine(field, memory, Budget(iterations, tolerance, *budget[2:]), model)
        status, spent, was_near = ending.status, spent + ending.iterations, is_near
        has_rested = status != RUNNING and status <= STALLED
        if not (has_rested or status == RUNNING) or (has_rested and share < FINEST):
            break
        if status == CONVERGED and not (was_near or _may_rest_on_a_kink(field, memory, model)):
            break
        share = SHRINKING * share if has_rested and was_near else share
        is_near = _set_widths(field, memory, share, True, model=model)
        if has_rested and not (is_near or was_near):
            break
        status = RUNNING
        if spent >= budget.iterations:
            break
    return Ending(status, _sharp_cost(field, memory, model), spent, 0.0, 0.0, 0.0)
