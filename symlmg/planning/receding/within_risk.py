"""A step's descent where regions are to be avoided: a few rounds of gains, path and the weight of the risk."""

import numpy as np

from symlmg.codegen.kernel import run_routine
from symlmg.fields import Array, Field
from symlmg.fields.staging import staged
from symlmg.planning.risk.averaged import Averaged
from symlmg.planning.risk.rounds import BLEND, assess, forget_covariances, renew, reweigh
from symlmg.planning.trajectories.descent import BAD_START, CONVERGED, RUNNING, STALLED, Ending
from symlmg.planning.trajectories.passes import Work, copy_path, try_step
from symlmg.planning.trajectories.stages import inputs_at

from .memory import PlanMemory, plan_arrays
from .warm_descent import Budget, refine

MOST_ROUNDS = 6
#: The weight is steered to this share of the risk. A round need not descend further than the second share of the stake.
AIM, ENOUGH = 0.7, 1e-5
#: A last step is pressed against a region if it has this much of an even share of the risk. A second plan must gain
#: the second share of the stake.
PRESSED, GAIN = 0.1, 1e-3


@staged
def refine_within_risk(field: Field, memory: PlanMemory, budget: Budget, is_new: bool, model: Averaged) -> Ending:
    """As ``refine``. It is unfinished for as long as the plan's hazards are above the risk.

    A plan that ends against a region has no slope that leads round it. So the iterations that are left then go to a
    second plan, which starts straight through the regions and is pushed out of them.
    """
    work, found, spent = memory.work, Ending(RUNNING, np.inf, 0, 0.0, 0.0, 0.0), 0
    for way in field.range(2 if model.seen else 1):
        left = Budget(budget.iterations - spent, *budget[1:])
        ending = _rounds(field, memory, left, is_new or way == 1, way == 1, model)
        spent = spent + ending.iterations
        if way == 0 or (ending.status == CONVERGED and ending.cost < found.cost - GAIN * found.stake):
            found = ending
        else:
            _copy_plan(field, memory.aside, _plan_in(memory))
        if way == 1 or found.status != CONVERGED or spent >= budget.iterations or not _is_blocked(field, work, model):
            break
        _copy_plan(field, _plan_in(memory), memory.aside)
    return Ending(found.status, found.cost, spent, found.stake, 0.0, 0.0)


def _plan_in(memory: PlanMemory) -> tuple[Array, ...]:
    return plan_arrays(memory.work, memory.gaps, memory.notes)


@staged
def _copy_plan(field: Field, source: tuple[Array, ...], target: tuple[Array, ...]) -> None:
    for given, kept in zip(source, target):
        for row in field.range(len(kept)):
            kept[row] = given[row]


@staged
def _is_blocked(field: Field, work: Work, model: Averaged) -> bool:
    """Whether the last step takes its share of the risk."""
    (states, controls), last = work.path, len(work.gains) - 1
    hazard = run_routine(field, model.assessment, states[last], controls[last], *inputs_at(work.numbers, last))[0]
    return hazard * len(work.gains) > PRESSED * model.columns(work.numbers.data[0]).target[0]


@staged
def _rounds(field: Field, memory: PlanMemory, budget: Budget, is_new: bool, through: bool, model: Averaged) -> Ending:
    """If it starts ``through`` the regions, its first round is without them."""
    work = memory.work
    if is_new:
        forget_covariances(field, work, model)
    cost = try_step(field, work, 0.0, 0.0, model=model)
    if not abs(cost) < np.inf:
        return Ending(BAD_START, cost, 0, 0.0, 0.0, 0.0)
    copy_path(field, work.trial, work.path)
    status, spent, stake, risk = RUNNING, 0, abs(cost), model.columns(work.numbers.data[0]).target[0]
    for turn in field.range(MOST_ROUNDS):
        is_free, is_first = through and turn == 0, is_new and turn == int(through)
        if not is_free:
            renew(field, work, 1.0 if is_first else BLEND, model=model)
        if model.seen and is_first:
            reweigh(field, work, 1.0, stake, model=model)
        tolerance = max(budget.tolerance, ENOUGH) if model.seen else budget.tolerance
        iterations = min(budget.iterations - spent, 1 + budget.iterations // 2)
        ending = refine(field, memory, Budget(iterations, tolerance, *budget[2:]), model)
        status, spent, stake = ending.status, spent + ending.iterations, ending.stake
        if status != CONVERGED and status != RUNNING and status != STALLED:
            return Ending(status, ending.cost, spent, stake, 0.0, 0.0)
        if is_free:
            status = RUNNING
            continue
        hazards, cost = assess(field, work, model=model)
        if model.seen:
            reweigh(field, work, hazards / (AIM * risk), stake, model=model)
        status = status if hazards <= risk else RUNNING
        if spent >= budget.iterations or (status != RUNNING and not is_first):
            break
    return Ending(status, cost, spent, stake, 0.0, 0.0)
