"""The one loop behind iLQR, DDP and ``plan``. It is plain Python that Numba also compiles.

The loop sees a state and a control only as rows of numbers, and leaves their meaning to five traced routines.
Each returns its results in its last arguments, and takes a row of ``data`` and the model's ``tables``::

    forward(state, old state, old control, gain, [length, blend], ...) -> control, next state, cost
    final(state, first state, ...) -> the form of the final cost, with twice the cost in its corner, and its sizes
    backward(state, control, next form, settings, next report, ...) -> gain, form, report
    curved: the same with the dynamics' curvature, which is what tells a minimum from a saddle
    measure(state, control, first state, ...) -> the sizes of a running cost

The sizes are the *stake*, which is the part of the cost that depends on the trajectory, and the size of what gets
rounded. Progress is judged against these and never against the cost itself, which may hold any constant. Damping is a
proximal term on the controls, as in Levenberg-Marquardt, in proportion to each control's own curvature.
"""

from typing import Any

import numpy as np

from symlmg.codegen.compiler import copy
from symlmg.fields import Array

# Bound for each model by `compiler.Loop`.
forward: Any = None
final: Any = None
backward: Any = None
curved: Any = None
measure: Any = None
SIZE: Any = None

#: Entries of a sweep's report: the first pivot that is not positive, the curvature of its control, and the expected
#: change of the cost. Each control's curvature follows, and then the direction that has that pivot. A negative
#: entry stands in for a curvature of zero.
PIVOT, SCALE, CHANGE, SCALES = range(4)
#: Entries of a sweep's settings. The ridge is a share of each step's own curvature. Each control's damping follows.
DISCOUNT, RIDGE, DAMPINGS = range(3)
#: Entries of what a search carries from one call to the next. Failures are line searches that failed in a row.
COST, FIRST_COST, FIRST_FALL, EXPECTED, STAKE, NOISE, ITERATIONS, FAILURES, CARRIED = range(9)
RUNNING, CONVERGED, STALLED, UNBOUNDED, BAD_START, BAD_DERIVATIVES = range(6)
#: The relative error of a sum of costs, or of a pivot.
ROUNDING = 2e-15
#: The ridge that keeps controls still where they change nothing, alone or together.
SLIGHT = 1e-9


def _expand_final(model: Any, states: Array, form: Array) -> Array:
    """Fill in the form of the final cost, and return its sizes."""
    data, tables, _ = model
    steps, sizes = len(states) - 1, np.empty(2)
    given = (states[steps], states[0], data[min(steps, len(data) - 1)], steps)
    final(*(given + tables + (form, sizes)))
    return sizes


def _rollout(model: Any, old: Any, gains: Array, length: float, blend: float, new: Any) -> float:
    """The cost of following the gains from the old trajectory's first state, or infinity."""
    data, tables, discount = model
    (old_states, old_controls), (states, controls) = old, new
    steps, total, weight = len(controls), 0.0, 1.0
    moves, cost, form = np.array([length, blend]), np.empty(1), np.empty((SIZE, SIZE))
    for i in range(states.shape[1]):
        states[0, i] = old_states[0, i]
    for t in range(steps):
        given = (states[t], old_states[t], old_controls[t], gains[t], moves, data[min(t, len(data) - 1)], t)
        forward(*(given + tables + (controls[t], states[t + 1], cost)))
        total, weight = total + weight * cost[0], weight * discount
        if not total < np.inf:
            return np.inf
    _expand_final(model, states, form)
    total += weight * form[0, 0] / 2
    return np.inf if np.isnan(total) else total


def _take_sizes(model: Any, path: Any, carried: Array) -> None:
    data, tables, discount = model
    states, controls = path
    sizes = _expand_final(model, states, np.empty((SIZE, SIZE)))
    stake, rounded = sizes[0], sizes[1]
    for t in range(len(controls) - 1, -1, -1):
        given = (states[t], controls[t], states[0], data[min(t, len(data) - 1)], t)
        measure(*(given + tables + (sizes,)))
        stake, rounded = sizes[0] + discount * stake, sizes[1] + discount * rounded
    carried[STAKE] = stake if stake < np.inf else 0.0
    carried[NOISE] = ROUNDING * rounded if rounded < np.inf else 0.0


def _sweep(model: Any, path: Any, settings: Array, second_order: bool, gains: Array, report: Array) -> int:
    """Fill in the gains and the expected change. Returns the step whose model has no minimum, or -1."""
    data, tables, discount = model
    states, controls = path
    form, extra = np.empty((SIZE, SIZE)), 0.0
    _expand_final(model, states, form)
    form[0, 0] = 0.0
    for t in range(len(controls) - 1, -1, -1):
        given = (states[t], controls[t], form, settings, report, data[min(t, len(data) - 1)], t)
        arguments = given + tables + (gains[t], form, report)
        if second_order:
            curved(*arguments)
        else:
            backward(*arguments)
        if not report[PIVOT] > 0:
            return t
        if not abs(form[0, 0]) < np.inf:
            report[PIVOT] = np.nan
            return t
        extra = report[CHANGE] + discount * extra
    report[CHANGE] = form[0, 0] / 2 + extra
    return -1


def _damp(settings: Array, report: Array, factor: float, share: float) -> None:
    """Multiply each control's damping by ``factor``, and raise it to this ``share`` of the control's curvature."""
    for i in range(len(settings) - DAMPINGS):
        least = share * abs(report[SCALES + i])
        damping = factor * settings[DAMPINGS + i]
        settings[DAMPINGS + i] = least if damping < least < np.inf else damping


def _is_damped(settings: Array, report: Array, share: float) -> bool:
    """Whether any control's damping is above this share of its curvature."""
    count = 0
    for i in range(len(settings) - DAMPINGS):
        count += settings[DAMPINGS + i] > (share * report[SCALES + i] if report[SCALES + i] > 0 else 0.0)
    return count > 0


def _regularise(settings: Array, report: Array) -> bool:
    """Answer a pivot that is not positive: with the ridge if it is flat, or else with damping, which returns true."""
    depth = -report[PIVOT] / abs(report[SCALE]) if report[PIVOT] else 0.0
    if depth < SLIGHT and not settings[RIDGE]:
        settings[RIDGE] = SLIGHT
        return False
    # A pivot shows the damping that its own step needs; earlier steps usually need much less.
    _damp(settings, report, 3.0, min(1.5 * depth, 0.1) if depth > 1e-6 else 1e-6)
    return True


def _damped_sweep(model: Any, path: Any, settings: Array, second_order: bool, gains: Array, report: Array) -> int:
    """Raise the damping until every step has a minimum. Returns how often that was, or -1 if none is enough."""
    raised = 0
    for _ in range(100):
        if _sweep(model, path, settings, second_order, gains, report) < 0:
            return raised
        raised += _regularise(settings, report)
    return -1


def _line_search(
    model: Any, path: Any, gains: Array, cost: float, expected: float, floor: float, trial: Any
) -> tuple[float, float]:
    """The cost of a trajectory below ``cost``, or infinity; and the length of the step."""
    length = 1.0
    for _ in range(10):
        found = _rollout(model, path, gains, length, length, trial)
        if found <= cost - 1e-3 * expected * length * (2 - length):
            return found, length
        length *= 0.5 if found < np.inf else 0.1
    # A limit zeroes its row of the gain however strong the damping, so try the step with the old gains.
    found = _rollout(model, path, gains, 1.0, 0.0, trial)
    return found if found < cost - floor else np.inf, length


def _scan(model: Any, path: Any, gains: Array, bar: float, length: float, count: int, trial: Any) -> float:
    """Shorten a step, to both sides, until its cost is below ``bar``; then lengthen it for as long as that pays."""
    for index in range(2 * count):
        side = length * 0.2 ** (index // 2) * (1 - 2 * (index % 2))
        if _rollout(model, path, gains, side, 0.0, trial) < bar:
            for _ in range(400):
                found = _rollout(model, path, gains, side, 0.0, trial)
                if not found < bar:
                    break
                bar, side = found, 4 * side
            return _rollout(model, path, gains, side / 4, 0.0, trial)
    return np.inf


def _escape(model: Any, path: Any, cost: float, floor: float, damped: bool, shape: Any, trial: Any) -> float:
    """From a stationary point, the cost of a trajectory lower by ``floor``; infinity if it is a minimum."""
    m = shape[1]
    gains, report, settings = np.zeros(shape), np.zeros(SCALES + 2 * m), np.zeros(DAMPINGS + m)
    settings[DISCOUNT] = model[2]
    for _ in range(8):
        failed = _sweep(model, path, settings, True, gains, report)
        if failed < 0 and damped and -report[CHANGE] > floor:
            # The damping that one step needed has hidden the slope at another.
            return _line_search(model, path, gains, cost - floor, -report[CHANGE], 0.0, trial)[0]
        if failed < 0 or np.isnan(report[PIVOT]):
            break
        for t in range(len(gains)):
            for i in range(m):
                gains[t, i, 0] = report[SCALES + m + i] if t == failed else 0.0
                for j in range(1, SIZE if t <= failed else 1):
                    gains[t, i, j] = 0.0
        found, bar = np.inf, cost - floor
        if report[PIVOT] < -SLIGHT * abs(report[SCALE]):
            found = _scan(model, path, gains, bar, np.sqrt(1e6 * floor / -report[PIVOT]), 5, trial)
        if found == np.inf:
            # Without curvature nothing suggests a length.
            found = _scan(model, path, gains, bar, 1e8, 24, trial)
        if found < np.inf:
            return found
        # That direction is flat. Holding it still lets the sweep look at the earlier steps.
        if _regularise(settings, report):
            _damp(settings, report, 30.0, -2 * report[PIVOT] / abs(report[SCALE]))
    return np.inf


def _accept(trial: Any, path: Any) -> None:
    copy(trial[0], path[0])
    copy(trial[1], path[1])


def _least_fall(model: Any, path: Any, carried: Array, expected: float, tolerance: float) -> float:
    """The fall of the cost that is worth a step. The sizes are taken anew only when they may decide that."""
    rough = max(tolerance * max(abs(carried[COST]), carried[STAKE]), ROUNDING * abs(carried[COST]), carried[NOISE])
    if expected <= 16 * rough or carried[FAILURES] == 1:
        _take_sizes(model, path, carried)
    # A cost such as u^4 takes its stake to zero with it.
    return tolerance * max(carried[STAKE], 1e-12 * min(carried[FIRST_FALL], 1.0), 1e-290)


def _moves_far(controls: Array, gains: Array, share: float) -> bool:
    """Whether the next step changes a control by more than this share of the range that it covers."""
    for i in range(gains.shape[1]):
        low, high, step = np.inf, -np.inf, 0.0
        for t in range(len(gains)):
            low, high, step = min(low, controls[t, i]), max(high, controls[t, i]), max(step, abs(gains[t, i, 0]))
        if step > share * (high - low or abs(high)):
            return True
    return False


def improve(
    model: Any,
    path: Any,
    gains: Array,
    carried: Array,
    settings: Array,
    iterations: int,
    tolerance: float,
    second_order: bool,
) -> int:
    """Improve ``path`` in place, for at most this many iterations, and return a status. The first cost is NaN."""
    trial = (np.empty(path[0].shape), np.empty(path[1].shape))
    report = np.zeros(SCALES + 2 * gains.shape[1])
    if np.isnan(carried[COST]):
        carried[COST] = carried[FIRST_COST] = _rollout(model, path, gains, 0.0, 0.0, trial)
        carried[EXPECTED], settings[DISCOUNT] = np.inf, model[2]
        if not abs(carried[COST]) < np.inf:
            return BAD_START
        _accept(trial, path)
    for _ in range(iterations):
        carried[ITERATIONS] += 1
        cost, found, length = carried[COST], np.inf, 0.0
        raised = _damped_sweep(model, path, settings, second_order, gains, report)
        if raised < 0:
            return BAD_DERIVATIVES
        expected, damped = -report[CHANGE], _is_damped(settings, report, 0.0)
        floor, noise = _least_fall(model, path, carried, expected, tolerance), carried[NOISE]
        # Most of the stake may belong to other controls, or to none, so a long step is tried though it gains little.
        far = tolerance * floor < expected <= floor and _moves_far(path[1], gains, 30 * np.sqrt(tolerance))
        # Where rounding hides the fall of the cost, steps are taken for as long as they shrink.
        hidden = expected <= 4 * noise
        promising = expected > floor or (far and not carried[FAILURES])
        promising = promising and not (hidden and expected >= carried[EXPECTED])
        carried[EXPECTED] = expected
        if promising:
            found, length = _line_search(model, path, gains, cost + hidden * noise, expected, floor + noise, trial)
            if found == np.inf and carried[FAILURES] >= 24:
                return STALLED
            # Cancellation inside a cost, as in 1 - cos(x), hides more than the sizes show.
            doubt = max(1e3 * floor, 1e-13 * min(carried[FIRST_FALL], 1.0))
            promising = found < np.inf or (damped and not far) or expected > doubt
        if not promising and (raised or not damped):
            # The damping is no more than the curvature needs, so it is not what keeps the step small.
            found = _escape(model, path, cost, floor + noise, damped, gains.shape, trial)
            if found == np.inf:
                # The last step is too small to matter to the cost, but not to the controls.
                found = _rollout(model, path, gains, 1.0, 1.0, trial)
                if found <= cost + noise:
                    carried[COST] = found
                    _accept(trial, path)
                return CONVERGED
        elif not promising and carried[FAILURES]:
            return STALLED

        if found < np.inf:
            _accept(trial, path)
            carried[COST], carried[FAILURES] = found, 0
            carried[FIRST_FALL] = carried[FIRST_FALL] or max(cost - found, 0.0)
            _damp(settings, report, 1 / 3 if length == 1 else 1.0, 0.0)
            _damp(settings, report, 1.0 if _is_damped(settings, report, 1e-7) else 0.0, 0.0)
        elif promising:
            _damp(settings, report, 10.0, 1e-3)
            carried[FAILURES] += 1
        else:
            _damp(settings, report, 0.0, 0.0)
        if found == -np.inf or found < -1e18 * (1 + abs(carried[FIRST_COST]) + carried[FIRST_FALL]):
            return UNBOUNDED
    return RUNNING
