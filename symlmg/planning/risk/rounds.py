"""The path, the gains and the weight of the risk, each improved in turn until all three agree.

The mean path descends with the covariances held still. The gains come from a Riccati sweep on the slopes in those
covariances, so they are stiff where a region is near, and know nothing of the penalties that hold constraints.
"""

import numpy as np

from symlmg.codegen.kernel import Kernel, run_routine
from symlmg.fields import Field
from symlmg.fields.staging import staged, subroutine
from symlmg.planning.trajectories.descent import BAD_START, DescentOptions, Ending
from symlmg.planning.trajectories.multipliers import Breach, Spare, solve
from symlmg.planning.trajectories.passes import Work
from symlmg.planning.trajectories.stages import inputs_at

from .averaged import Averaged

#: The share of its way that a gain goes in one round. The whole way would overshoot in a narrow passage.
BLEND = 0.6
#: The weight changes by at most this factor in a round, and stays within this range of its scale.
FASTEST, LIGHTEST, HEAVIEST = 8.0, 1e-4, 1e6
#: The weight's scale is that at which the allowed risk costs this share of what is at stake.
SHARE = 0.05


@staged
def _renew_gains(field: Field, work: Work, blend: float, model: Averaged) -> None:
    (states, controls), numbers, slope = work.path, work.numbers, field.buffer((model.n, model.n))
    steps = len(controls)
    slope[...] = run_routine(field, model.final_slope, states[steps], *inputs_at(numbers, steps))[0]
    for t in range(steps - 1, -1, -1):
        held, row = field.zeros(model.m), np.asarray(numbers.data[t, : 2 * model.m]).reshape(2, -1)
        if model.limited:
            held = field.where(field.less(0, field.minimum(controls[t] - row[0], row[1] - controls[t])), 0.0, 1.0)
        own, given = model.columns(numbers.data[t]), (states[t], controls[t], slope * numbers.discount, blend, held)
        gain, later, stiffness, earlier = run_routine(field, model.gain_step, *given, *inputs_at(numbers, t))
        own.gain[...], own.later[...], own.stiffness[...], slope[...] = gain, later, stiffness, earlier


@staged
def _renew_spreads(field: Field, work: Work, model: Averaged) -> None:
    """Some blur keeps each deviation above zero, and above a share of the path's extent."""
    states, data, seen, k = work.path.states, work.numbers.data, model.seen, len(model.seen)
    variances, extents = field.buffer(k), field.buffer(k)
    for t in range(len(states)):
        joint = model.columns(data[t]).joint
        for i in range(k):
            variances[i] = max(variances[i], joint[seen[i], seen[i]])
            extents[i] = max(extents[i], abs(states[t, seen[i]] - states[0, seen[i]]))
    widest, share = 0.0, model.columns(data[0]).blur[0]
    for i in range(k):
        widest = max(widest, extents[i])
    for i in range(k):
        least = share * (extents[i] if variances[i] > 0 else widest if widest > 0 else 1.0)
        variances[i] = max((1e-4 + model.columns(data[0]).widening[0]) * variances[i], least * least - variances[i])
    for t in range(len(states) - 1):
        own, following = model.columns(data[t]), model.columns(data[t + 1])
        # The first state may be known exactly, and the mean of the two would then hide half of the next one's variance.
        earlier = 0.5 if t > 0 else 0.0
        for i in range(k):
            for j in range(k):
                first, last = own.joint[seen[i], seen[j]], following.joint[seen[i], seen[j]]
                own.spread[i, j] = last + earlier * (first - last)
            own.spread[i, i] = own.spread[i, i] + variances[i]
        if model.scene.symbolic:
            own.coming[...] = data[t + 1, 2 * model.m : 2 * model.m + len(model.parameters)]
    start, doubt = model.columns(data[0]), 0.0
    for i in range(k):
        doubt = max(doubt, start.joint[seen[i], seen[i]] / start.spread[i, i])
    start.certainty[0] = max(1 - doubt, 0.0)


@subroutine
def _renew_covariances(field: Field, work: Work, *, model: Averaged) -> None:
    (states, controls), numbers, n = work.path, work.numbers, model.n
    cov = field.buffer((n, n))
    for t in range(len(controls)):
        own = model.columns(numbers.data[t])
        given = states[t], controls[t], cov + own.noise
        own.joint[...], cov[...] = run_routine(field, model.cov_step, *given, *inputs_at(numbers, t))
    last = model.columns(numbers.data[len(controls)])
    last.joint[:n, :n] = cov + last.noise
    if model.seen:
        _renew_spreads(field, work, model)


@subroutine
def renew(field: Field, work: Work, blend: float, *, model: Averaged) -> None:
    """The covariances along the path, the gains that those call for, and the covariances under these."""
    _renew_covariances(field, work, model=model)
    _renew_gains(field, work, blend, model)
    _renew_covariances(field, work, model=model)


@staged
def forget_covariances(field: Field, work: Work, model: Averaged) -> None:
    """The costs become those without noise and without regions."""
    for t in range(len(work.numbers.data)):
        own = model.columns(work.numbers.data[t])
        for part in (own.joint, own.certainty, own.gain, own.later, own.weight, own.stiffness, own.scale):
            part[...] = 0.0
        if model.seen:
            own.spread[...] = np.eye(len(model.seen))


@subroutine
def assess(field: Field, work: Work, *, model: Averaged) -> tuple[float, float]:
    """The sum of the hazards, which would bound the risk of a Gaussian state; and the path's cost without penalties."""
    (states, controls), numbers, hazards = work.path, work.numbers, 0.0
    (cost,) = run_routine(field, model.final_assessment, states[len(controls)], *inputs_at(numbers, len(controls)))
    for t in range(len(controls) - 1, -1, -1):
        own, paid = run_routine(field, model.assessment, states[t], controls[t], *inputs_at(numbers, t))
        hazards, cost = hazards + own, paid + numbers.discount * cost
    return hazards, cost


@subroutine
def reweigh(field: Field, work: Work, excess: float, stake: float, *, model: Averaged) -> None:
    """For hazards that are ``excess`` times too large. They fall about as the weight grows, and are not discounted."""
    data = work.numbers.data
    first = model.columns(data[0])
    if first.scale[0] == 0:
        for t in range(len(data) - 1):
            stake = stake + abs((model.columns(data[t]).later * model.columns(data[t + 1]).noise).sum()) / 2
        first.scale[0] = SHARE * (stake if stake > 0 else 1.0) / first.target[0]
        first.weight[0] = first.scale[0]
    weight = first.weight[0] * min(max(1 / FASTEST, excess), FASTEST)
    weight = min(max(LIGHTEST * first.scale[0], weight), HEAVIEST * first.scale[0])
    for t in range(len(data)):
        model.columns(data[t]).weight[0] = weight
        weight = weight / work.numbers.discount if weight < 1e30 * first.scale[0] else weight


@staged
def _one_round(
    field: Field, work: Work, spare: Spare, settings: DescentOptions, tolerance: float, blend: float, *, model: Averaged
) -> tuple[Ending, Breach, float]:
    """Also gives the hazards. A negative ``blend`` renews nothing, for when there is no path yet."""
    if blend >= 0:
        renew(field, work, blend, model=model)
    ending, breach = solve(field, work, spare, settings, tolerance, model=model)
    hazards, target = 0.0, model.columns(work.numbers.data[0]).target[0]
    if model.seen:
        hazards = assess(field, work, model=model)[0]
        if target > 0 and ending.status != BAD_START:
            reweigh(field, work, hazards / target, ending.stake, model=model)
    return ending, breach, hazards


ONE_ROUND = Kernel(_one_round, lengths=["work", "spare"])
