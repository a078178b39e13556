"""The one loop behind iLQR, DDP and ``plan``. It is plain Python that Numba also compiles.

The loop sees a state and a control only as rows of numbers, and leaves their meaning to four traced routines.
Each returns its results in its last arguments, and takes a row of ``data`` and the model's ``tables``::

    forward(state, old state, old control, gain, [length, blend], ...) -> control, next state, cost
    final(state, ...) -> the form of the final cost about the state, with twice the cost in its corner
    backward(state, control, next form, [damping, discount], ...) -> gain, form, [pivot, scale, extra, direction...]
    curved: the same with the dynamics' curvature, which is what tells a minimum from a saddle

Damping is a proximal term on the controls, as in Levenberg-Marquardt.
"""

from typing import Any

import numpy as np

from ..fields import Array

# Bound for each model by `compiled` or `interpreted`.
forward: Any = None
final: Any = None
backward: Any = None
curved: Any = None
SIZE: Any = None
CURVES: Any = None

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
    return total if total == total else np.inf


def _sweep(model: Any, path: Any, damping: float, second_order: bool, gains: Array, report: Array) -> int:
    """Fill in the gains. Returns the step whose model has no minimum, or -1; then ``report[2]`` is the expected
    change.
    """
    data, tables, discount = model
    states, controls = path
    steps, extra = len(controls), 0.0
    form, settings = np.empty((SIZE, SIZE)), np.array([damping, discount])
    final(*((states[steps], data[min(steps, len(data) - 1)], steps) + tables + (form,)))  # noqa: RUF005
    form[0, 0] = 0.0
    for t in range(steps - 1, -1, -1):
        given = (
            states[t],
            controls[t],
            form,
            settings,
            data[min(t, len(data) - 1)],
            t,
            *tables,
            gains[t],
            form,
            report,
        )
        if CURVES and second_order:
            curved(*given)
        else:
            backward(*given)
        if not report[0] > 0:
            return t
        extra = report[2] + discount * extra
    report[2] = form[0, 0] / 2 + extra
    return -1


def _escape(model: Any, path: Any, cost: float, shape: Any, trial: Any) -> float:
    """From a stationary point, the cost of a lower trajectory along negative curvature; infinity if it is a minimum."""
    gains, report, damping = np.zeros(shape), np.empty(3 + shape[1]), 0.0
    for _ in range(8):
        failed = _sweep(model, path, damping, True, gains, report)
        if failed < 0 or report[0] != report[0]:
            break
        for t in range(len(gains)):
            for i in range(gains.shape[1]):
                gains[t, i, 0] = report[3 + i] if t == failed else 0.0
                for j in range(1, SIZE if t <= failed else 1):
                    gains[t, i, j] = 0.0
        length = np.sqrt((abs(cost) + 1e-12) / -report[0]) if report[0] < -1e-20 else 1.0
        for count in range(48):
            side = length * 0.5 ** (count // 2) * (1 - 2 * (count % 2))
            found = _rollout(model, path, gains, side, 0.0, trial)
            if found < cost - 1e-12 * abs(cost):
                return found
        # That direction is flat. Damping it lets the sweep look at the earlier steps.
        damping = max(100 * damping, 1e-9 * report[1], -2 * report[0], 1e-30)
    return np.inf


def _accept(trial: Any, path: Any) -> None:
    for part in range(2):
        for t in range(len(path[part])):
            for i in range(path[part].shape[1]):
                path[part][t, i] = trial[part][t, i]


def improve(
    model: Any, path: Any, gains: Array, progress: Array, iterations: int, tolerance: float, second_order: bool
) -> int:
    """Improve ``path`` in place, for at most this many iterations, and return a status.

    ``progress`` holds the cost (NaN at first), the damping, the first cost, the count of iterations, and how many
    line searches in a row have failed.
    """
    candidate = (np.empty(path[0].shape), np.empty(path[1].shape))
    report = np.empty(3 + gains.shape[1])
    if progress[0] != progress[0]:
        progress[0] = progress[2] = _rollout(model, path, gains, 0.0, 0.0, candidate)
        if not abs(progress[0]) < np.inf:
            return BAD_START
        _accept(candidate, path)
    for _ in range(iterations):
        cost, damping, found, length, stationary = progress[0], progress[1], np.inf, 1.0, False
        progress[3] += 1
        failures = 0
        while _sweep(model, path, damping, second_order, gains, report) >= 0:
            failures += 1
            if failures > 100:
                return BAD_DERIVATIVES
            # A pivot shows the damping that its own step needs; earlier steps usually need much less.
            needed = min(-1.5 * report[0], 0.1 * report[1])
            damping = max(3 * damping, 1e-6 * report[1], 1e-12, needed)
        expected, floor = report[2], tolerance * max(abs(cost), 1e-12 * abs(progress[2]), 1e-300)
        if -expected > floor:
            for _ in range(10):
                found = _rollout(model, path, gains, length, length, candidate)
                if found <= cost + 1e-3 * expected * length * (2 - length):
                    break
                found, length = np.inf, length * (0.5 if found < np.inf else 0.1)
            if found == np.inf:
                # A limit zeroes its row of the gain however strong the damping, so try the step with the old gains.
                found = _rollout(model, path, gains, 1.0, 0.0, candidate)
                found = found if found < cost - floor else np.inf
                if found == np.inf and progress[4] >= 24:
                    return STALLED
        elif damping == 0 or failures:
            stationary, found = True, _escape(model, path, cost, gains.shape, candidate)
            if not found < cost - floor:
                # The last step is too small to matter to the cost, but not to the controls.
                found = _rollout(model, path, gains, 1.0, 1.0, candidate)
                if found <= cost + 1e-14 * abs(cost):
                    progress[0] = found
                    _accept(candidate, path)
                return CONVERGED
        elif progress[4]:
            return STALLED
        if found < np.inf:
            _accept(candidate, path)
            progress[0] = found
            damping = damping / 3 if length == 1 and not stationary else damping
            damping = damping if damping > 1e-7 * report[1] else 0.0
        else:
            damping = max(10 * damping, 1e-3 * report[1], 1e-9) if -expected > floor else 0.0
        progress[1], progress[4] = damping, progress[4] + 1 if found == np.inf and -expected > floor else 0
        if found < -1e18 * (1 + abs(progress[2])):
            return UNBOUNDED
    return RUNNING
