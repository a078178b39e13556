"""All that a receding-horizon controller keeps from one step to the next, and how a plan is moved on in time."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from symlmg.fields import Array, Field
from symlmg.fields.staging import staged, subroutine
from symlmg.inputs.types import MaybeNone
from symlmg.planning.problem_structure import Bound
from symlmg.planning.risk.averaged import Averaged
from symlmg.planning.trajectories.descent_run import Search
from symlmg.planning.trajectories.differentiable import Differentiable
from symlmg.planning.trajectories.multipliers import Spare
from symlmg.planning.trajectories.passes import Course, Work
from symlmg.planning.trajectories.rounded_kinks import Rounded

#: The entries of ``PlanMemory.notes``. ``LEFT`` counts the controls of the last plan that are still to come;
#: ``SCALE`` is the cost that the penalties were chosen for, or zero if they must be chosen anew.
LEFT, SCALE, STAKE, COST, VIOLATION, ITERATIONS, STATUS = NOTES = range(7)


class Status(IntEnum):
    """Where a step's control comes from."""

    #: A plan that is locally optimal, and meets the constraints.
    SOLVED = 0
    #: The best plan when the iterations ran out. The next step goes on from it.
    UNFINISHED = 1
    #: No nearby plan meets the constraints, and this one breaks them least.
    INFEASIBLE = 2
    #: The step failed, so the last plan is followed.
    SHIFTED = 3
    #: The step failed, and no plan is left.
    SAFE = 4


class PlanMemory(NamedTuple):
    work: Work
    spare: Spare
    #: The plan that a step began with, in case that step fails.
    held: Course
    #: For each time, the constraints' gaps at the last two moves of the multipliers: (steps + 1, 2, count).
    gaps: Array | MaybeNone
    #: The largest size so far of each kink's gap, if there are kinks.
    extents: Array | MaybeNone
    notes: Array
    #: Room for a whole plan while a way round the regions is tried, if there are regions.
    aside: tuple[Array, ...]


def plan_arrays(work: Work, gaps: Array | None, notes: Array) -> tuple[Array, ...]:
    """All that a descent changes."""
    parts = *work.path, work.gains, work.numbers.data, work.numbers.duals, gaps, notes
    return tuple(part for part in parts if part is not None)


def new_memory(problem: Bound) -> PlanMemory:
    """With a row of data for each time, if anything may write there."""
    model, steps, data = problem.model, problem.steps, problem.numbers.data
    states, controls = np.zeros((steps + 1, model.n)), np.zeros((steps, model.m))
    search = Search(states, controls, np.zeros((steps, model.m, 1 + model.n)))
    work, spare = search.arguments(model, problem.numbers._replace(data=data.copy()))
    gaps = np.zeros((steps + 1, 2, model.constraint_count)) if model.constraint_count else None
    extents = np.zeros(len(model.widths)) if isinstance(model, Rounded) else None
    notes, has_regions = np.zeros(len(NOTES)), isinstance(model, Averaged) and model.seen
    aside = tuple(map(np.zeros_like, plan_arrays(work, gaps, notes))) if has_regions else ()
    return PlanMemory(work, spare, Course(states.copy(), controls.copy()), gaps, extents, notes, aside)


@staged
def shift(field: Field, memory: PlanMemory, model: Differentiable) -> None:
    """Drop the first step, and repeat the last. What belongs to the final state stays there."""
    work = memory.work
    states, controls = work.path
    for t in range(len(controls) - 1):
        states[t], controls[t], work.gains[t] = states[t + 1], controls[t + 1], work.gains[t + 1]
        if model.constraint_count:
            work.numbers.duals[t, :2], memory.gaps[t, 1] = work.numbers.duals[t + 1, :2], memory.gaps[t + 1, 1]
    states[len(controls) - 1] = states[len(controls)]


@subroutine
def forget_feedback(field: Field, work: Work, notes: Array) -> None:
    """Keep only the controls of a plan."""
    work.gains[...] = 0.0
    notes[SCALE] = 0.0
    if work.numbers.duals is not None:
        work.numbers.duals[...] = 0.0
