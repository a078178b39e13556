"""Constraints, by an augmented Lagrangian: descend a penalised cost, move the multipliers, and descend again."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.kernel import run_routine
from symlmg.fields import Array, Field
from symlmg.fields.staging import staged, subroutine
from symlmg.inputs.types import MaybeNone

from .descent import (
    BAD_START,
    CONVERGED,
    INFEASIBLE,
    ROLLOUT,
    RUNNING,
    STALLED,
    UNBOUNDED,
    DescentOptions,
    Ending,
    descend,
)
from .differentiable import Differentiable
from .line_search import line_search
from .passes import Course, Work, copy_path, no_damping, sweep, try_step
from .sizes import take_sizes
from .stages import inputs_at

#: At first, a constraint that is broken by its own size costs this many stakes.
FIRST_PENALTY = 1.0
#: The penalties grow unless a round leaves less than this share of the residual. They grow faster above the second.
FAST, NO_PROGRESS = 0.05, 0.9
#: A residual that stays under penalties this many times the first is there for good.
MOST_GROWTH = 1e14
#: The most iterations between two moves of the multipliers.
ROUND = 150
#: A constraint cannot be held closer than this share of the terms that are rounded in it.
RESOLUTION = 1e-14


class Spare(NamedTuple):
    """Room for a second set of gains, and under constraints for the path at the start of a round."""

    gains: Array
    path: Course | MaybeNone


class Breach(NamedTuple):
    """The most by which any constraint is broken; and the one that is broken most for its size, and by how much."""

    violation: float
    t: int
    which: int
    amount: float


class Survey(NamedTuple):
    #: Without penalties.
    cost: float
    #: The largest distance from a constraint that is broken or has a multiplier: in its sizes, and in its tolerances.
    residual: float
    tolerances: float
    breach: Breach


@staged
def _look(field: Field, work: Work, t: int, model: Differentiable) -> tuple[Any, Array]:
    """A step's true cost; and each constraint's excess, lowest multiplier, size, rounded terms and slope."""
    states, controls = work.path
    found = field.buffer((model.constraint_count, 5))
    if t < len(controls):
        cost, found[...] = run_routine(
            field, model.survey, states[t], controls[t], states[0], *inputs_at(work.numbers, t)
        )
    else:
        cost, found[...] = run_routine(field, model.final_survey, states[t], states[0], *inputs_at(work.numbers, t))
    return cost, found


@subroutine
def judge(
    field: Field,
    work: Work,
    tolerance: float,
    resolution: float,
    moves: bool,
    gaps: Array | None,
    *,
    model: Differentiable,
) -> Survey:
    """If it ``moves``, each multiplier takes on its force. A constraint is waived where its penalty is zero."""
    cost, weight, residual, tolerances, worst = 0.0, 1.0, 0.0, 0.0, 0.0
    violation, worst_t, worst_index, amount = 0.0, 0, 0, 0.0
    for t in range(len(work.path.states)):
        paid, found = _look(field, work, t, model)
        cost, weight = cost + weight * paid, weight * work.numbers.discount
        multipliers, penalties, sizes = work.numbers.duals[t]
        for i in field.range(model.constraint_count):
            excess, lowest, _, rounded, _ = found[i]
            if gaps is not None:
                gaps[t, 0, i] = 0.0
            if penalties[i] == 0 or (lowest == 0 and excess <= 0 and multipliers[i] == 0):
                continue
            broken = abs(excess) if lowest < 0 else max(excess, 0.0)
            force = max(multipliers[i] + penalties[i] * excess, lowest)
            distance = abs(excess) if force > 0 else broken
            if distance > 0:
                residual = max(residual, distance / sizes[i])
                allowed = max(tolerance * min(sizes[i], 1.0), resolution * rounded)
                tolerances = max(tolerances, distance / allowed)
                if gaps is not None and distance > allowed:
                    gaps[t, 0, i] = distance
            violation = max(violation, broken)
            if broken > worst * sizes[i]:
                worst, worst_t, worst_index, amount = broken / sizes[i], t, i, broken
            if moves:
                multipliers[i] = force
    return Survey(cost, residual, tolerances, Breach(violation, worst_t, worst_index, amount))


@subroutine
def _widen(field: Field, work: Work, largest: Array, *, model: Differentiable) -> None:
    """Raise each constraint's size, slope and violation to the largest on the path."""
    for t in range(len(work.path.states)):
        found = _look(field, work, t, model)[1]
        for i in field.range(model.constraint_count):
            excess, lowest, size, _, slope = found[i]
            largest[0, i], largest[1, i] = max(largest[0, i], size), max(largest[1, i], slope)
            largest[2, i] = max(largest[2, i], abs(excess) if lowest < 0 else excess)


@staged
def _probe(field: Field, work: Work, spare: Spare, largest: Array, model: Differentiable) -> float:
    """Widen the sizes by one step under the present penalties, and return its stake. Both are then undone."""
    cost, stake = try_step(field, work, 0.0, 0.0, model=model), 0.0
    report = sweep(field, work, no_damping(field, model.m), field.buffer((model.m, model.m)), False, model=model)
    has_moved = report.failed < 0 and line_search(field, work, cost, report.expected, 0.0, model=model)[0] < np.inf
    work.numbers.duals[...] = 0.0
    if has_moved:
        copy_path(field, work.trial, work.path)
        _widen(field, work, largest, model=model)
        stake = take_sizes(field, work, model=model).stake
        copy_path(field, spare.path, work.path)
    work.gains[...] = 0.0
    return stake


@subroutine
def calibrate(field: Field, work: Work, spare: Spare, *, model: Differentiable) -> None:
    """Set the sizes and the penalties, from how far the constraints move, and for what.

    A step that ignores them shows that; and so does a step towards each broken one, since on the first path the others
    may be zero but for rounding.
    """
    duals, count = work.numbers.duals, model.constraint_count
    largest, broken = field.buffer((3, count)), field.buffer(count)
    copy_path(field, work.path, spare.path)
    first = take_sizes(field, work, model=model)
    _widen(field, work, largest, model=model)
    stake, broken[...] = first.stake, largest[2]
    for i in field.range(-1, count):
        if i >= 0:
            if not broken[i] > 0:
                continue
            for t in range(len(duals)):
                duals[t, 1, i] = max(stake, first.unit_moves) / largest[0, i] / largest[0, i]
        stake = max(stake, _probe(field, work, spare, largest, model))
        stake = stake if stake > 0 else first.unit_moves if first.unit_moves > 0 else 1.0
    for i in field.range(count):
        size = largest[0, i] if largest[0, i] > 0 else largest[1, i] if largest[1, i] > 0 else 1.0
        for t in range(len(duals)):
            duals[t, 1, i], duals[t, 2, i] = FIRST_PENALTY * stake / size / size, size


@staged
def _constrained(
    field: Field, work: Work, spare: Spare, settings: DescentOptions, tolerance: float, model: Differentiable
) -> tuple[Ending, Breach]:
    duals = work.numbers.duals
    ending = descend(field, work, spare.gains, ROLLOUT, model=model)
    if ending.status == BAD_START:
        return ending, Breach(np.nan, 0, 0, np.nan)
    accuracy = settings.tolerance
    if duals[0, 2, 0] == 0:
        calibrate(field, work, spare, model=model)
        accuracy = max(accuracy, 1e-4)
    survey = judge(field, work, tolerance, RESOLUTION, False, None, model=model)
    status, spent, growth, before = RUNNING, 0, 1.0, np.inf
    while status == RUNNING and spent < settings.iterations:
        copy_path(field, work.path, spare.path)
        inner = DescentOptions(min(ROUND, settings.iterations - spent), accuracy, settings.second_order)
        ending = descend(field, work, spare.gains, inner, model=model)
        spent = spent + max(ending.iterations, 1)
        survey = judge(field, work, tolerance, RESOLUTION, ending.status != UNBOUNDED, None, model=model)
        holds, factor = survey.tolerances <= 1, 1.0
        if holds and ending.status == STALLED and growth > 1 / MOST_GROWTH:
            # The penalties have done their work, and now only hamper the steps.
            factor = 1e-3
        elif holds and (accuracy <= settings.tolerance or ending.status == UNBOUNDED):
            status = ending.status
        elif not holds and survey.residual > NO_PROGRESS * before and growth >= MOST_GROWTH:
            status = UNBOUNDED if ending.status == UNBOUNDED else INFEASIBLE
        elif ending.status == UNBOUNDED:
            # The penalties are too weak to hold the cost back, so the round is run again.
            copy_path(field, spare.path, work.path)
            work.gains[...] = 0.0
            survey = survey._replace(residual=1.0)
            factor = 100.0
        elif not holds and survey.residual > FAST * before:
            factor = 100.0 if survey.residual > NO_PROGRESS * before and ending.status == CONVERGED else 10.0
        for t in range(len(duals)):
            duals[t, 1] = duals[t, 1] * factor
        growth, before = growth * factor, survey.residual
        accuracy = max(settings.tolerance, 0.0 if holds else min(accuracy, 0.1 * survey.residual * survey.residual))
    return Ending(status, survey.cost, spent, ending.stake, ending.noise, 0.0), survey.breach


@staged
def solve(
    field: Field, work: Work, spare: Spare, settings: DescentOptions, constraint_tolerance: float, *, model: Any
) -> tuple[Ending, Breach]:
    """The whole solver. Its work is bounded by the settings, and it starts from the path, gains and duals it finds."""
    if model.constraint_count:
        return _constrained(field, work, spare, settings, constraint_tolerance, model)
    return descend(field, work, spare.gains, settings, model=model), Breach(0.0, 0, 0, 0.0)
