"""A step's descent where regions are to be avoided: a few rounds of gains, path and the weight of the risk."""

import numpy as np

from symlmg.fields import Field
from symlmg.fields.staging import staged
from symlmg.planning.risk.averaged import Averaged
from symlmg.planning.risk.rounds import BLEND, assess, forget_covariances, renew, reweigh
from symlmg.planning.trajectories.descent import BAD_START, CONVERGED, RUNNING, STALLED, Ending
from symlmg.planning.trajectories.passes import copy_path, try_step

from .memory import PlanMemory
from .warm_descent import Budget, refine

MOST_ROUNDS = 6
#: The weight is steered to this share of the risk. A round need not descend further than the second share of the stake.
AIM, ENOUGH = 0.7, 1e-5


@staged
def refine_within_risk(field: Field, memory: PlanMemory, budget: Budget, is_new: bool, model: Averaged) -> Ending:
    """As ``refine``. It is unfinished for as long as the plan's hazards are above the risk."""
    work = memory.work
    if is_new:
        forget_covariances(field, work, model)
    cost = try_step(field, work, 0.0, 0.0, model=model)
    if not abs(cost) < np.inf:
        return Ending(BAD_START, cost, 0, 0.0, 0.0, 0.0)
    copy_path(field, work.trial, work.path)
    status, spent, stake, risk = RUNNING, 0, abs(cost), model.columns(work.numbers.data[0]).target[0]
    for turn in field.range(MOST_ROUNDS):
        is_first = is_new and turn == 0
        renew(field, work, 1.0 if is_first else BLEND, model=model)
        if model.seen and is_first:
            reweigh(field, work, 1.0, stake, model=model)
        tolerance = max(budget.tolerance, ENOUGH) if model.seen else budget.tolerance
        iterations = min(budget.iterations - spent, 1 + budget.iterations // 2)
        ending = refine(field, memory, Budget(iterations, tolerance, *budget[2:]), model)
        status, spent, stake = ending.status, spent + ending.iterations, ending.stake
        if status != CONVERGED and status != RUNNING and status != STALLED:
            return Ending(status, ending.cost, spent, stake, 0.0, 0.0)
        hazards, cost = assess(field, work, model=model)
        if model.seen:
            reweigh(field, work, hazards / (AIM * risk), stake, model=model)
        status = status if hazards <= risk else RUNNING
        if spent >= budget.iterations or (status != RUNNING and not is_first):
            break
    return Ending(status, cost, spent, stake, 0.0, 0.0)
