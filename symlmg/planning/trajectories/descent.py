"""The one descent behind iLQR, DDP and ``plan``: sweep, search along the gains, and adapt the damping."""

from typing import NamedTuple

import numpy as np

from symlmg.fields import Array, Field
from symlmg.fields.staging import staged, subroutine

from .backward_step import ROUNDING, Damping
from .line_search import escape, line_search, search_by_slopes
from .passes import Work, copy_path, damp, depth_of, is_damped, no_damping, regularise, sweep, try_step
from .sizes import moves_far, take_sizes
from .stages import StageModel

RUNNING, CONVERGED, STALLED, UNBOUNDED, BAD_START, BAD_DERIVATIVES, INFEASIBLE = range(7)
#: By now DDP is creeping under the damping that concave dynamics need, and iLQR's steps do better.
SECOND_ORDER_ITERATIONS = 300
#: The most line searches that may fail in a row.
MOST_FAILURES = 24
#: In roots of the tolerance, the share of a control's range by which a step is long; and the same while polishing.
LONG, SHORT = 10.0, 1.0


class DescentOptions(NamedTuple):
    iterations: int
    tolerance: float
    second_order: bool


#: Only finds the path that the gains lead to, and its cost.
ROLLOUT = DescentOptions(0, 1.0, False)


class Ending(NamedTuple):
    status: int
    cost: float
    iterations: int
    #: As in ``Sizes``, when last measured.
    stake: float
    noise: float
    stiffness: float


@staged
def damped_sweep(field: Field, work: Work, damping: Damping, curved: bool, model: StageModel) -> tuple[int, float]:
    """Raise the damping until every step has a minimum. Returns how often that was, or -1; and the expected fall."""
    raised, upper = 0, field.buffer((model.m, model.m))
    for _ in field.range(100):
        report = sweep(field, work, damping, upper, curved, model=model)
        if report.failed < 0:
            return raised, report.expected
        raised = raised + int(regularise(field, damping, depth_of(report, damping)))
    return -1, np.nan


@subroutine
def descend(field: Field, work: Work, spare_gains: Array, settings: DescentOptions, *, model: StageModel) -> Ending:
    """Improve the path in place. It starts as what its gains make of it, and no iterations only find its cost."""
    tolerance, damping = settings.tolerance, no_damping(field, model.m)
    cost = first_cost = try_step(field, work, 0.0, 0.0, model=model)
    if not abs(cost) < np.inf:
        return Ending(BAD_START, cost, 0, 0.0, 0.0, 0.0)
    copy_path(field, work.trial, work.path)
    stake, noise, stiffness = 0.0, 0.0, 0.0
    first_fall, expected_before, polishing = 0.0, np.inf, False
    status, iterations, failures, curved_steps = RUNNING, 0, 0, 0
    while status == RUNNING and iterations < settings.iterations:
        curved = (settings.second_order or polishing) and curved_steps < SECOND_ORDER_ITERATIONS
        curved_steps = curved_steps + int(curved)
        iterations = iterations + 1
        raised, expected = damped_sweep(field, work, damping, curved, model)
        if raised < 0:
            return Ending(BAD_DERIVATIVES, cost, iterations, stake, noise, stiffness)
        damped = is_damped(field, damping, 0.0)

        # The sizes are taken anew only when they may decide something.
        rough = max(tolerance * max(abs(cost), stake), ROUNDING * abs(cost), noise)
        if expected <= 16 * rough or failures == 1 or iterations == settings.iterations:
            stake, noise, _, stiffness = take_sizes(field, work, model=model)
        # A cost such as u^4 takes its stake to zero with it.
        floor = tolerance * max(stake, 1e-12 * min(first_fall, 1.0), 1e-290)
        # Most of the stake may belong to other controls, or to none, so a long step is tried though it gains little.
        far = False
        if expected <= floor and expected > tolerance * floor * max(tolerance, 1e-10):
            far = moves_far(field, work, (SHORT if polishing else LONG) * field.sqrt(tolerance))
        if far and not polishing and expected < 1e-3 * floor:
            # Under iLQR's steps the heavy part may never come to rest.
            polishing, expected_before = True, np.inf
        promising = expected > floor or (far and failures == 0)

        found, length, hidden = np.inf, 0.0, expected <= 4 * noise
        if promising and hidden and model.state_size == model.n:
            found, length = search_by_slopes(field, work, cost + noise, expected, model=model)
        # Where rounding hides even that, steps are taken for as long as they shrink.
        promising = promising and not (hidden and found == np.inf and expected >= expected_before)
        expected_before = expected
        if promising and found == np.inf:
            bar = cost + noise if hidden else cost
            found, length = line_search(field, work, bar, expected, floor + noise, model=model)
            # Cancellation inside a cost, as in 1 - cos(x), hides more than the sizes show.
            doubt = max(1e3 * floor, 1e-13 * min(first_fall, 1.0))
            promising = found < np.inf or (damped and not far) or expected > doubt
        if not promising and (raised > 0 or not damped):
            # The damping is no more than the curvature needs, so it is not what keeps the step small.
            aside = Work(work.numbers, work.path, spare_gains, work.trial)
            found = escape(field, aside, cost, floor, noise, damped, model=model)
            if found == np.inf:
                # The last step is too small to matter to the cost, but not to the controls.
                found, status = try_step(field, work, 1.0, 1.0, model=model), CONVERGED
                found = found if found <= cost + noise else np.inf
        elif found == np.inf and failures >= (MOST_FAILURES if promising else 1):
            status = STALLED

        if found < np.inf:
            copy_path(field, work.trial, work.path)
            first_fall = first_fall if first_fall > 0 else max(cost - found, 0.0)
            cost, failures = found, 0
            damp(field, damping, 1 / 3 if length == 1 else 1.0, 0.0)
            if not is_damped(field, damping, 1e-7) or (curved and curved_steps == SECOND_ORDER_ITERATIONS):
                damp(field, damping, 0.0, 0.0)
        elif promising:
            damp(field, damping, 10.0, 1e-3)
            failures = failures + 1
        else:
            damp(field, damping, 0.0, 0.0)
        if cost == -np.inf or cost < -1e18 * (1 + abs(first_cost) + first_fall):
            status = UNBOUNDED
    return Ending(status, cost, iterations, stake, noise, stiffness)
