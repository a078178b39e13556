"""A descent for a plan that is nearly right already, as the last step's is.

It takes Newton's steps, moves the multipliers after each one that its model foretold, and carries the penalties from
one step in time to the next. So it settles in a few sweeps, and goes on where it stopped if it is given fewer.
"""

from typing import NamedTuple

import numpy as np

from symlmg.fields import Field
from symlmg.fields.staging import staged, subroutine
from symlmg.planning.trajectories.backward_step import Damping
from symlmg.planning.trajectories.descent import (
    BAD_DERIVATIVES,
    BAD_START,
    CONVERGED,
    INFEASIBLE,
    RUNNING,
    STALLED,
    UNBOUNDED,
    Ending,
    damped_sweep,
)
from symlmg.planning.trajectories.differentiable import Differentiable
from symlmg.planning.trajectories.line_search import escape, line_search
from symlmg.planning.trajectories.multipliers import NO_PROGRESS, RESOLUTION, calibrate, judge
from symlmg.planning.trajectories.passes import Work, copy_path, damp, is_damped, no_damping, sweep, try_step
from symlmg.planning.trajectories.sizes import take_sizes

from .memory import SCALE, STAKE, STATUS, VIOLATION, PlanMemory, Status, forget_feedback
from .penalties import GROWTH, MOST_FORCE, even_out, rescale, stiffen

MOST_FAILURES = 6
#: A step is foretold if its fall is within this share of the expected one.
FORETOLD = 0.1
#: A step this short has run into a penalty that is too stiff.
BLOCKED = 0.01
#: A cost is steady if it changes by less than this share of itself.
STEADY = 0.1
#: Penalties are chosen anew when the stakes have grown by the first factor, or shrunk by the second.
OUTGROWN, SHRUNK = 100.0, 1e-6
#: Where constraints contradict each other, uneven penalties only chase the gap from one to the next. So after this many
#: iterations that do not halve it, all penalties take the first level, and grow by that factor at each minimum.
PATIENCE, EVEN = 16, 100.0
#: A gap below this many resolutions may be the work of rounding, and proves no infeasibility.
CLEAR = 100.0
#: The share of the highest level that a penalty may keep for the next step.
CARRIED = 3e-3


class Budget(NamedTuple):
    iterations: int
    tolerance: float
    constraint_tolerance: float
    #: The rounding error of the numbers in use, as a multiple of float64's.
    coarseness: float = 1.0
    #: A gap that stays open under a penalty of this level is there for good.
    most_level: float = 1e8


@subroutine
def _rolled_out(field: Field, work: Work, *, model: Differentiable) -> float:
    cost = try_step(field, work, 0.0, 0.0, model=model)
    copy_path(field, work.trial, work.path)
    return cost


@subroutine
def _begin(field: Field, memory: PlanMemory, *, model: Differentiable) -> float:
    """Roll the plan out, choose its penalties if it has none, and return its cost."""
    work, duals = memory.work, memory.work.numbers.duals
    if model.constraint_count:
        if memory.notes[SCALE] == 0:
            cost = _rolled_out(field, work, model=model)
            if not abs(cost) < np.inf:
                return cost
            calibrate(field, work, memory.spare, model=model)
            memory.notes[SCALE] = duals[0, 1, 0] * duals[0, 2, 0] * duals[0, 2, 0]
            memory.gaps[...] = 0.0
        for i, constraint in enumerate(model.constraints):
            if not constraint.excess.has(*model.structure.u):
                # The first state is measured, and no plan can mend it.
                duals[0, :2, i] = 0.0
    cost = _rolled_out(field, work, model=model)
    if model.constraint_count and memory.notes[STATUS] == Status.UNFINISHED.value:
        # The repeated last control may break a constraint anew at every step, and so use up the few iterations.
        last = work.path.controls[len(work.gains) - 1]
        repeated = last.copy()
        last[...] = 0.0
        if try_step(field, work, 0.0, 0.0, model=model) < cost:
            return _rolled_out(field, work, model=model)
        last[...] = repeated
    return cost


@staged
def _swept(field: Field, work: Work, damping: Damping, curved: bool, model: Differentiable) -> tuple[int, float, bool]:
    """As ``damped_sweep``, and whether the step is Newton's."""
    if model.curves and curved:
        report = sweep(field, work, damping, field.buffer((model.m, model.m)), True, model=model)
        if report.failed < 0:
            return 0, report.expected, True
    raised, expected = damped_sweep(field, work, damping, False, model)
    return raised, expected, not model.curves


@subroutine
def _escaped(
    field: Field, memory: PlanMemory, cost: float, floor: float, noise: float, damped: bool, *, model: Differentiable
) -> float:
    aside = Work(memory.work.numbers, memory.work.path, memory.spare.gains, memory.work.trial)
    return escape(field, aside, cost, floor, noise, damped, model=model)


@staged
def refine(field: Field, memory: PlanMemory, budget: Budget, model: Differentiable) -> Ending:
    """Improve the path in place, from its first state. The cost is that without penalties."""
    work, notes, damping = memory.work, memory.notes, no_damping(field, model.m)
    tolerance, resolution, is_fresh = budget.tolerance, RESOLUTION * budget.coarseness, notes[SCALE] == 0
    cost = first_cost = paid = paid_before = _begin(field, memory, model=model)
    status, iterations, failures = RUNNING if abs(cost) < np.inf else BAD_START, 0, 0
    stake, noise, expected_before = notes[STAKE], 0.0, np.inf
    even_level, residual_before, halved_at, may_be_tied = 0.0, np.inf, 0, is_fresh
    for _ in field.range(budget.iterations):
        if status != RUNNING:
            break
        iterations = iterations + 1
        raised, expected, is_newton = _swept(field, work, damping, failures == 0, model)
        if raised < 0:
            return Ending(BAD_DERIVATIVES, cost, iterations, stake, noise, 0.0)
        damped, small = is_damped(field, damping, 0.0), False
        if expected <= 16 * max(tolerance, resolution) * max(abs(cost), stake) or failures > 0:
            sizes = take_sizes(field, work, model=model)
            stake, noise = sizes.stake, sizes.noise * budget.coarseness
            # Where rounding hides the fall, steps are taken for as long as they shrink.
            small = expected <= tolerance * stake or (expected <= noise and 4 * expected >= expected_before)
        expected_before, found, length = expected, np.inf, 1.0

        if model.constraint_count and model.curves and may_be_tied and iterations > 2 and not is_newton:
            # Aimed exactly at an obstacle, no slope says which way to pass it.
            may_be_tied = False
            found = _escaped(field, memory, cost, tolerance * notes[SCALE], noise, False, model=model)
            small, length = False, 0.5
        elif not small:
            found, length = line_search(field, work, cost + noise, expected, 0.0, model=model)
            failures = 0 if found < np.inf else failures + 1
            damp(field, damping, 1.0 if failures == 0 else 10.0, 0.0 if failures == 0 else 1e-3)
        elif damped and raised == 0:
            # The damping may be what keeps the step small.
            small, failures = False, failures + 1
            damp(field, damping, 0.0, 0.0)
        else:
            if damped or not is_newton:
                found = _escaped(field, memory, cost, tolerance * stake, noise, damped, model=model)
            small = found == np.inf
            if small:
                found = try_step(field, work, 1.0, 1.0, model=model)
                found = found if found <= cost + noise + expected else np.inf
        foretold = length == 1 and abs(cost - found - expected) <= FORETOLD * expected + noise
        if found < np.inf:
            copy_path(field, work.trial, work.path)
            damp(field, damping, 0.0 if foretold and raised == 0 else 1 / 3 if length == 1 else 1.0, 0.0)
            cost = paid = found

        status = CONVERGED if small else STALLED if failures >= MOST_FAILURES else RUNNING
        if cost < -1e18 * (1 + abs(first_cost)):
            status = UNBOUNDED
        elif model.constraint_count:
            moves, is_blocked = (
                (foretold and even_level == 0) or status != RUNNING,
                length < BLOCKED and even_level == 0,
            )
            changed = is_blocked
            if moves or iterations == budget.iterations:
                survey = judge(field, work, budget.constraint_tolerance, resolution, moves, memory.gaps, model=model)
                paid, notes[VIOLATION], changed = survey.cost, survey.breach.violation, changed or survey.residual > 0
                if even_level == 0 and survey.residual < residual_before / 2:
                    residual_before, halved_at = survey.residual, iterations
                if moves and survey.tolerances > 1 and (even_level > 0 or iterations > halved_at + PATIENCE):
                    is_forced = status == CONVERGED and even_level * survey.residual > MOST_FORCE
                    is_stuck = is_forced and survey.residual > NO_PROGRESS * residual_before
                    kept_share, even_level = float(even_level > 0), min(EVEN * max(even_level, 1.0), budget.most_level)
                    even_out(field, memory, even_level, kept_share)
                    status, failures, residual_before = INFEASIBLE if is_stuck else RUNNING, 0, survey.residual
                elif moves and survey.tolerances > 1:
                    # While the cost leaps, the penalties have not yet found its scale.
                    is_steady = abs(paid - paid_before) <= STEADY * abs(paid)
                    at_stake = max(notes[SCALE], abs(paid)) if is_steady else np.inf
                    is_stuck, paid_before = stiffen(field, memory, budget.most_level, at_stake), paid
                    verdict = INFEASIBLE if survey.residual > CLEAR * resolution else STALLED
                    status, failures = verdict if is_stuck and status != RUNNING else RUNNING, 0
                    has_shrunk = abs(paid) < SHRUNK * notes[SCALE]
                    has_grown = abs(paid) > OUTGROWN * notes[SCALE]
                    if not is_fresh and (has_grown or has_shrunk) and iterations < budget.iterations:
                        is_fresh = True
                        if has_shrunk or take_sizes(field, work, model=model).stake > OUTGROWN * notes[SCALE]:
                            forget_feedback(field, work, notes)
                            _begin(field, memory, model=model)
                            status = RUNNING
            if is_blocked:
                rescale(field, memory, 0.1, budget.most_level, np.inf)
            if changed and status == RUNNING:
                cost, expected_before = try_step(field, work, 0.0, 0.0, model=model), np.inf
    notes[STAKE] = stake
    if model.constraint_count and status == RUNNING:
        rescale(field, memory, 1.0, budget.most_level, np.inf)
    elif model.constraint_count and status != BAD_START:
        kept_level = CARRIED * budget.most_level if status == INFEASIBLE else np.inf
        rescale(field, memory, GROWTH, CARRIED * budget.most_level, kept_level)
    return Ending(status, paid, iterations, stake, noise, 0.0)
