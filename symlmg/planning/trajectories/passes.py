"""The two passes of a descent: backwards for the gains, and forwards along them."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.kernel import run_routine
from symlmg.fields import Array, Field
from symlmg.fields.staging import staged, subroutine

from .backward_step import Damping, Step, Taylor, backward_step
from .rollout import compiled_rollout
from .stages import Jacobian, StageData, StageModel, inputs_at

#: The ridge that keeps controls still where they change nothing, alone or together.
SLIGHT = 1e-9


class Course(NamedTuple):
    states: Array
    controls: Array


class Work(NamedTuple):
    """All that a descent reads and writes. It allocates nothing whose size depends on the horizon."""

    numbers: StageData
    path: Course
    #: ``[k, K]`` at each step.
    gains: Array
    trial: Course


class SweepReport(NamedTuple):
    #: The step whose model has no minimum, or -1; the control at fault, and its pivot.
    failed: int
    control: int
    pivot: float
    #: The fall of the cost that the gains are expected to make.
    expected: float


def no_damping(field: Field, m: int) -> Damping:
    return Damping(field.buffer(1), field.buffer(m), field.buffer(m))


@staged
def _matrix(field: Field, of: Jacobian, state: Array, control: Array, costate: Array, inputs: Any) -> Array:
    size = of.routine.ports["direction"].size
    direction = field.buffer(size)
    if not of.by_columns:
        return run_routine(field, of.routine, state, control, costate, direction, *inputs)[0]
    columns = field.buffer((size, len(of.routine.outputs["out"])))
    for i in field.range(size):
        direction[i] = 1.0
        columns[i] = run_routine(field, of.routine, state, control, costate, direction, *inputs)[0]
        direction[i] = 0.0
    return columns.T.copy()


@staged
def _step(field: Field, work: Work, t: int, value: Taylor, damping: Damping, curved: bool, model: StageModel) -> Step:
    state, control, inputs = work.path.states[t], work.path.controls[t], inputs_at(work.numbers, t)
    if not model.is_large:
        given = (state, control, *value, work.numbers.discount, *damping, *inputs)
        if model.curves and curved:
            return Step(*run_routine(field, model.curved_backward, *given))
        return Step(*run_routine(field, model.backward, *given))
    later = Taylor(value.slope * work.numbers.discount, value.curvature * work.numbers.discount)
    slope, own = run_routine(field, model.running_expansion, state, control, *inputs)
    curvature = field.buffer(own.shape)
    curvature[...] = own
    if model.curves and curved:
        curvature[...] = curvature + _matrix(field, model.bends, state, control, later.slope, inputs)
    slopes = _matrix(field, model.slopes, state, control, later.slope, inputs)
    room, spread = model.room(inputs[0], control), model.spread(state, control)
    return backward_step(field, slopes, Taylor(slope, curvature), later, damping, room, spread)


@subroutine
def sweep(field: Field, work: Work, damping: Damping, upper: Array, curved: bool, *, model: StageModel) -> SweepReport:
    """Fill in the gains. At a step with no minimum it stops, and leaves that step's factor in ``upper``."""
    steps, expected = len(work.gains), 0.0
    value = Taylor(field.buffer(model.n), field.buffer((model.n, model.n)))
    final = run_routine(
        field, model.final_value, work.path.states[steps], float(curved), *inputs_at(work.numbers, steps)
    )
    value.slope[...], value.curvature[...] = [part * work.numbers.final_weight for part in final]
    for t in range(steps - 1, -1, -1):
        step = _step(field, work, t, value, damping, curved, model)
        work.gains[t, :, 0], work.gains[t, :, 1:] = step.k, step.K
        value.slope[...], value.curvature[...] = step.slope, step.curvature
        damping.scales[...] = step.scales
        expected = work.numbers.discount * expected - step.change
        control, pivot = -1, np.nan
        for i in range(model.m - 1, -1, -1):
            control, pivot = (control, pivot) if step.pivots[i] > 0 else (i, step.pivots[i])
        if control >= 0 or not abs(expected) < np.inf:
            upper[...] = step.upper
            return SweepReport(t, max(control, 0), pivot, expected)
    return SweepReport(-1, 0, 1.0, expected)


@subroutine
def damp(field: Field, damping: Damping, factor: float, share: float) -> None:
    """Multiply each control's damping by ``factor``, and raise it to this ``share`` of the control's curvature."""
    for i in field.range(len(damping.weights)):
        weight, least = factor * damping.weights[i], share * abs(damping.scales[i])
        damping.weights[i] = least if weight < least and least < np.inf else weight


@subroutine
def is_damped(field: Field, damping: Damping, share: float) -> bool:
    """Whether any control's damping is above this share of its curvature."""
    for i in field.range(len(damping.weights)):
        if damping.weights[i] > (share * damping.scales[i] if damping.scales[i] > 0 else 0.0):
            return True
    return False


@staged
def depth_of(report: SweepReport, damping: Damping) -> float:
    """How far the failed pivot is below zero, as a share of its control's curvature."""
    return 0.0 if report.pivot == 0 else -report.pivot / abs(damping.scales[report.control])


@subroutine
def regularise(field: Field, damping: Damping, depth: float) -> bool:
    """Answer a pivot that is not positive: with the ridge if it is flat, or else with damping, which returns true."""
    if depth < SLIGHT and damping.ridge[0] == 0:
        damping.ridge[0] = SLIGHT
        return False
    # A pivot shows the damping that its own step needs; earlier steps usually need much less.
    damp(field, damping, 3.0, min(1.5 * depth, 0.1) if depth > 1e-6 else 1e-6)
    return True


class _Follower(NamedTuple):
    """Takes this ``length`` of the step along the gains. A control that holds a gain moves it by ``blend``."""

    work: Work
    length: float
    blend: float
    model: StageModel

    @staged
    def control(self, field: Field, state: Array, t: int) -> Array:
        n, m, old = self.model.n, self.model.m, self.work.path
        k, K, new = self.work.gains[t, :, 0], self.work.gains[t, :, 1:], self.work.trial.controls[t]
        u = old.controls[t, :m] - (k * self.length + K @ (state[:n] - old.states[t, :n]))
        if self.model.limited:
            row = inputs_at(self.work.numbers, t)[0]
            u = field.minimum(field.maximum(u, row[:m]), row[m : 2 * m])
        new[:m] = u
        if self.model.control_size > m:
            held = old.controls[t, m:].reshape(m, n)
            new[m:].reshape(m, n)[...] = held + (K - held) * self.blend
        return new

    def arrive(self, field: Field, state: Array, t: int) -> Array:
        self.work.trial.states[t] = state
        return state


@subroutine
def try_step(field: Field, work: Work, length: float, blend: float, *, model: StageModel) -> float:
    """Fill in the trial trajectory, and return its cost, or infinity."""
    follower = _Follower(work, length, blend, model)
    cost = compiled_rollout(field, work.numbers, work.path.states[0], len(work.gains), follower, model=model)
    return cost if cost < np.inf else np.inf


@subroutine
def copy_path(field: Field, source: Course, target: Course) -> None:
    target.states[...] = source.states
    target.controls[...] = source.controls
