"""The one loop behind iLQR, DDP and ``plan``. It is plain Python that Numba also compiles.

The loop sees a state and a control only as rows of numbers, and leaves their meaning to four traced routines.
Each returns its results in its last arguments, and takes a row of ``data`` and the model's ``tables``::

    forward(state, old state, old control, gain, [length, blend], ...) -> control, next state, cost
    final(state, ...) -> the form of the final cost about the state, with twice the cost in its corner
    backward(state, control, next form, [damping, discount], ...) -> gain, form, report
    curved: the same with the dynamics' curvature, which is what tells a minimum from a saddle

Damping is a proximal term on the controls, as in Levenberg-Marquardt.
"""

from typing import Any

import numpy as np

from ..codegen.compiler import copy
from ..fields import Array

# Bound for each model by `compiler.Loop`.
forward: Any = None
final: Any = None
backward: Any = None
curved: Any = None
SIZE: Any = None

#: Entries of a sweep's report: the first pivot that is not positive, the size of the controls' curvature, the expected
#: change of the cost, and the start of the direction that has that pivot.
PIVOT, SCALE, CHANGE, DIRECTION = range(4)
#: Entries of what a search carries from one call to the next. The last counts line searches that failed in a row.
COST, DAMPING, FIRST_COST, ITERATIONS, FAILURES = range(5)
RUNNING, CONVERGED, STALLED, UNBOUNDED, BAD_START, BAD_DERIVATIVES = range(6)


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
    final(*((states[steps], data[min(steps, len(data) - 1)], steps) + tables + (form,)))  # noqa: RUF005
    total += weight * form[0, 0] / 2
    return np.inf if np.isnan(total) else total


def _sweep(model: Any, path: Any, damping: float, second_order: bool, gains: Array, report: Array) -> int:
    """Fill in the gains and the expected change. Returns the step whose model has no minimum, or -1."""
    data, tables, discount = model
    states, controls = path
    steps, extra = len(controls), 0.0
    form, settings = np.empty((SIZE, SIZE)), np.array([damping, discount])
    final(*((states[steps], data[min(steps, len(data) - 1)], steps) + tables + (form,)))  # noqa: RUF005
    form[0, 0] = 0.0
    for t in range(steps - 1, -1, -1):
        given = (states[t], controls[t], form, settings, data[min(t, len(data) - 1)], t)
        arguments = given + tables + (gains[t], form, report)
        if second_order:
            curved(*arguments)
        else:
            backward(*arguments)
        if not report[PIVOT] > 0:
            return t
        extra = report[CHANGE] + discount * extra
    report[CHANGE] = form[0, 0] / 2 + extra
    return -1


def _escape(model: Any, path: Any, cost: float, shape: Any, trial: Any) -> float:
    """From a stationary point, the cost of a lower trajectory along negative curvature; infinity if it is a minimum."""
    gains, report, damping = np.zeros(shape), np.empty(DIRECTION + shape[1]), 0.0
    for _ in range(8):
        failed = _sweep(model, path, damping, True, gains, report)
        if failed < 0 or np.isnan(report[PIVOT]):
            break
        for t in range(len(gains)):
            for i in range(gains.shape[1]):
                gains[t, i, 0] = report[DIRECTION + i] if t == failed else 0.0
                for j in range(1, SIZE if t <= failed else 1):
                    gains[t, i, j] = 0.0
        length = np.sqrt((abs(cost) + 1e-12) / -report[PIVOT]) if report[PIVOT] < -1e-20 else 1.0
        for count in range(48):
            side = length * 0.5 ** (count // 2) * (1 - 2 * (count % 2))
            found = _rollout(model, path, gains, side, 0.0, trial)
            if found < cost - 1e-12 * abs(cost):
                return found
        # That direction is flat. Damping it lets the sweep look at the earlier steps.
        damping = max(100 * damping, 1e-9 * report[SCALE], -2 * report[PIVOT], 1e-30)
    return np.inf


def _accept(trial: Any, path: Any) -> None:
    copy(trial[0], path[0])
    copy(trial[1], path[1])


def _damped_sweep(model: Any, path: Any, damping: float, second_order: bool, gains: Array, report: Array) -> float:
    """Sweep with the least damping, from this one up, under which every step has a minimum. Returns it, or NaN."""
    for _ in range(100):
        if _sweep(model, path, damping, second_order, gains, report) < 0:
            return damping
        # A pivot shows the damping that its own step needs; earlier steps usually need much less.
        needed = min(-1.5 * report[PIVOT], 0.1 * report[SCALE])
        damping = max(3 * damping, 1e-6 * report[SCALE], 1e-12, needed)
    return np.nan


def _line_search(
    model: Any, path: Any, gains: Array, cost: float, expected: float, floor: float, trial: Any
) -> tuple[float, float]:
    """The cost of a lower trajectory, or infinity; and the length of the step."""
    length = 1.0
    for _ in range(10):
        found = _rollout(model, path, gains, length, length, trial)
        if found <= cost + 1e-3 * expected * length * (2 - length):
            return found, length
        length *= 0.5 if found < np.inf else 0.1
    # A limit zeroes its row of the gain however strong the damping, so try the step with the old gains.
    found = _rollout(model, path, gains, 1.0, 0.0, trial)
    return found if found < cost - floor else np.inf, length


def improve(
    model: Any, path: Any, gains: Array, carried: Array, iterations: int, tolerance: float, second_order: bool
) -> int:
    """Improve ``path`` in place, for at most this many iterations, and return a status. The first cost is NaN."""
    trial = (np.empty(path[0].shape), np.empty(path[1].shape))
    report = np.empty(DIRECTION + gains.shape[1])
    if np.isnan(carried[COST]):
        carried[COST] = carried[FIRST_COST] = _rollout(model, path, gains, 0.0, 0.0, trial)
        if not abs(carried[COST]) < np.inf:
            return BAD_START
        _accept(trial, path)
    for _ in range(iterations):
        carried[ITERATIONS] += 1
        cost, found, length = carried[COST], np.inf, 0.0
        damping = _damped_sweep(model, path, carried[DAMPING], second_order, gains, report)
        if np.isnan(damping):
            return BAD_DERIVATIVES
        floor = tolerance * max(abs(cost), 1e-12 * abs(carried[FIRST_COST]), 1e-300)
        promising = -report[CHANGE] > floor
        if promising:
            found, length = _line_search(model, path, gains, cost, report[CHANGE], floor, trial)
            if found == np.inf and carried[FAILURES] >= 24:
                return STALLED
        elif damping == 0 or damping > carried[DAMPING]:
            # The damping is no more than the curvature needs, so it is not what keeps the step small.
            found = _escape(model, path, cost, gains.shape, trial)
            if not found < cost - floor:
                # The last step is too small to matter to the cost, but not to the controls.
                found = _rollout(model, path, gains, 1.0, 1.0, trial)
                if found <= cost + 1e-14 * abs(cost):
                    carried[COST] = found
                    _accept(trial, path)
                return CONVERGED
        elif carried[FAILURES]:
            return STALLED

        if found < np.inf:
            _accept(trial, path)
            damping = damping / 3 if length == 1 else damping
            carried[COST], carried[FAILURES] = found, 0
            carried[DAMPING] = damping if damping > 1e-7 * report[SCALE] else 0.0
        elif promising:
            carried[DAMPING] = max(10 * damping, 1e-3 * report[SCALE], 1e-9)
            carried[FAILURES] += 1
        else:
            carried[DAMPING] = 0.0
        if found < -1e18 * (1 + abs(carried[FIRST_COST])):
            return UNBOUNDED
    return RUNNING
