"""What a descent judges its progress by. That is never the cost itself, which may hold any constant."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.kernel import run_routine
from symlmg.fields import Array, Field
from symlmg.fields.staging import staged, subroutine

from .backward_step import ROUNDING
from .passes import Work
from .stages import StageModel, inputs_at

#: A coordinate that moves by less than this share of itself has only been rounded anew.
STILL = 1e-13


class Sizes(NamedTuple):
    #: The part of the cost that depends on the trajectory.
    stake: float
    #: The rounding error of the cost.
    noise: float
    #: About what it costs to move each coordinate by one.
    unit_moves: float
    #: What the final cost would be at the first state, by its curvature, in stakes of the running costs.
    stiffness: float


@staged
def _measured(field: Field, work: Work, state: Array, control: Array | None, t: int, model: StageModel) -> Any:
    if control is None:
        return run_routine(field, model.final_measure, state, work.path.states[0], *inputs_at(work.numbers, t))
    return run_routine(field, model.measure, state, control, work.path.states[0], *inputs_at(work.numbers, t))


@subroutine
def take_sizes(field: Field, work: Work, *, model: StageModel) -> Sizes:
    (states, controls), steps = work.path, len(work.gains)
    final, running = _measured(field, work, states[steps], None, steps, model)[1].copy(), field.zeros(4)
    weight = 1.0
    for t in range(steps):
        running = running + _measured(field, work, states[t], controls[t], t, model)[1] * weight
        weight = weight * work.numbers.discount
    final = final * (weight * work.numbers.final_weight)
    stake, rounded, unit_moves, _ = field.where(field.is_finite(running + final), running + final, 0.0)
    return Sizes(stake, ROUNDING * rounded, unit_moves, final[3] / running[0] if running[0] > 0 else 0.0)


@staged
def _along_slope(field: Field, slope: Array, old: Array, new: Array) -> tuple[float, float]:
    """The fall of a cost with this slope, and its rounding error, over the coordinates that move."""
    fall, error, slopes = 0.0, 0.0, field.buffer(len(slope))
    slopes[...] = slope
    for i in field.range(len(slope)):
        if abs(old[i] - new[i]) > STILL * abs(old[i]):
            fall = fall + slopes[i] * (old[i] - new[i])
            error = error + ROUNDING * abs(slopes[i] * old[i])
    return fall, error


@subroutine
def fall_by_slopes(field: Field, work: Work, *, model: StageModel) -> tuple[float, float]:
    """How far the trial's cost is below the path's, by Simpson's rule on the slopes; and the error of that.

    A heavy part of the problem that stays still adds nothing to either, while it rounds the total cost.
    """
    n, old, new, steps = model.n, work.path, work.trial, len(work.gains)
    fall, error = 0.0, 0.0
    for node in field.range(3):
        share, weight = node / 2, 2 / 3 if node == 1 else 1 / 6
        for t in range(steps + 1):
            state = old.states[t] + (new.states[t] - old.states[t]) * share
            slope = field.buffer(n + model.m)
            if t < steps:
                control = old.controls[t] + (new.controls[t] - old.controls[t]) * share
                slope[...] = _measured(field, work, state, control, t, model)[0]
                part, doubt = _along_slope(field, slope[n:], old.controls[t], new.controls[t])
                fall, error = fall + weight * part, error + weight * doubt
            else:
                slope[:n] = _measured(field, work, state, None, t, model)[0] * work.numbers.final_weight
            part, doubt = _along_slope(field, slope[:n], old.states[t], new.states[t])
            fall, error = fall + weight * part, error + weight * doubt
            weight = weight * work.numbers.discount
    return fall, error


@subroutine
def moves_far(field: Field, work: Work, share: Any) -> bool:
    """Whether the next step changes a control by more than this share of the range that it covers."""
    for i in field.range(work.gains.shape[1]):
        low, high, step = np.inf, -np.inf, 0.0
        for t in range(len(work.gains)):
            low, high = min(low, work.path.controls[t, i]), max(high, work.path.controls[t, i])
            step = max(step, abs(work.gains[t, i, 0]))
        if step > share * (high - low if high > low else abs(high)):
            return True
    return False
