"""One damped Riccati step, within limits on the controls. It serves small traced matrices and large buffers alike."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import eliminate, symmetrised
from symlmg.fields.trace import TRACE, Node, call, equal, less, maximum, minimum, negate, vector, where
from symlmg.optimise.box_newton import descend, held_by_limits

#: The relative error of a sum of costs, or of a pivot.
ROUNDING = 2e-15


class Taylor(NamedTuple):
    """The derivatives of a cost or of a value."""

    slope: Array
    curvature: Array


class Damping(NamedTuple):
    """A proximal term on the controls, as in Levenberg-Marquardt."""

    #: One number: a share of each step's own curvature.
    ridge: Array
    weights: Array
    #: The size of each control's curvature at the latest step. A negative entry stands in for a curvature of zero.
    scales: Array


class Spread(NamedTuple):
    """Where the state is random: its covariance, and the gain that acts on it so far."""

    cov: Array
    K: Array


class Step(NamedTuple):
    """The change of the control is ``-k - K dx``."""

    k: Array
    K: Array
    slope: Array
    curvature: Array
    #: The change of the cost that this is expected to make.
    change: Any
    scales: Array
    #: The curvature among the free controls is ``upper' diag(pivots) upper``.
    pivots: Array
    upper: Array


def backward_step(
    field: Field,
    jacobian: Array,
    cost: Taylor,
    value: Taylor,
    damping: Damping,
    room: tuple[Array, Array] | None,
    spread: Spread | None,
) -> Step:
    """``value`` is the next one, discounted. ``room`` holds the limits less the present control."""
    n = len(value.slope)
    q = cost.slope + jacobian.T @ value.slope
    Q = symmetrised(cost.curvature + jacobian.T @ (value.curvature @ jacobian))
    Qxx, Qux = Q[:n, :n], Q[n:, :n]
    scales, weights = _scales_and_weights(q[n:], Q[n:], cost.curvature[n:, n:], damping)
    Quu = Q[n:, n:] + np.diag(weights)
    if spread is not None:
        # Damping holds the whole feedback law still, not only its mean.
        pull = spread.K * weights[:, None]
        Qxx, Qux = Qxx + spread.K.T @ pull, Qux + pull
    if room is None:
        inner = Quu
        k, K = field.solve(Quu, q[n:]), field.solve(Quu, Qux)
        change = -(q[n:] @ k) / 2
    else:
        k, free, inner = _within_limits(np.asarray(q[n:]), np.asarray(Quu), *room)
        K = field.solve(inner, Qux * TRACE.where(free, 1.0, 0.0)[:, None])
        change = k @ (Quu @ k / 2 - q[n:])
    if spread is not None:
        moved = K - spread.K
        change = change - (Quu * (moved @ spread.cov @ moved.T)).sum() / 2
    pivots, upper, _ = eliminate(inner, inner[:, :0])
    pivots = vector(pivots[i] - (ROUNDING * inner[i, i] if i else 0.0) for i in range(len(weights)))
    return Step(k, K, q[:n] - Qux.T @ k, symmetrised(Qxx - Qux.T @ K), change, scales, pivots, upper)


def _scales_and_weights(slope: Array, rows: Array, own: Array, damping: Damping) -> tuple[Array, Array]:
    """For each control, the size of its curvature and its whole damping. ``own`` is the running cost's curvature."""
    scales, weights, m = [], [], len(slope)
    for i in range(m):
        size = call("fabs", rows[i, rows.shape[1] - m + i])
        scale = base = size
        if type(own[i, i]) is Node or own[i, i] == 0:
            rest = sum(call("fabs", entry) for entry in (slope[i], *rows[i]))
            # A control that changes nothing at this step may need damping at others. Any ridge holds it still.
            scale = where(equal(rest, 0), damping.scales[i], where(equal(size, 0), -rest, size))
            base = where(equal(rest, 0), 1.0, size)
        scales.append(scale)
        weights.append(damping.weights[i] + damping.ridge[0] * base)
    return vector(scales), vector(weights)


def _box_minimum(slope: Array, curvature: Array, lower: Array, upper: Array) -> Array:
    m = len(lower)

    def best(i: int, own_slope: Any, own_curvature: Any) -> Any:
        return minimum(maximum(where(less(0, own_curvature), -own_slope / own_curvature, 0.0), lower[i]), upper[i])

    if m == 1:
        return vector([best(0, slope[0], curvature[0, 0])])
    if m == 2:
        # The least over the first control is convex in the second, so the second's limits can be applied last.
        (a, b), (_, c) = curvature
        share = where(less(0, c), b / c, 0.0)
        second = best(1, slope[1] + b * best(0, slope[0] - share * slope[1], a - share * b), c)
        return vector([best(0, slope[0] + b * second, a), second])
    units = 1 / TRACE.sqrt(
        vector(where(equal(entry, 0), 1e-30, call("fabs", entry)) for entry in np.diagonal(curvature))
    )
    g, G = slope * units, curvature * units * units[:, None]
    size = where(equal(TRACE.largest(g), 0), 1.0, TRACE.largest(g))
    g, units = g / size, units * size
    low, high = lower / units, upper / units

    def objective(v: Array) -> tuple[Any, Array, Array]:
        return v @ (g + G @ v / 2), g + G @ v, G

    found = descend(objective, TRACE.zeros(m), 1e12, low, high, 10 + 10 * m, FLOAT.epsilon, escapes=False)[0]
    # Scaling back must not move a control off its limit.
    return TRACE.where(TRACE.less(low, found), TRACE.where(TRACE.less(found, high), found * units, upper), lower)


def _within_limits(slope: Array, curvature: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """The best ``k``, which controls it leaves free, and the curvature among those. The others get no feedback."""
    step = _box_minimum(slope, curvature, lower, upper)
    free = vector(map(negate, held_by_limits(step, slope + curvature @ step, lower, upper)))
    return -step, free, TRACE.where(free[:, None] & free, curvature, TRACE.eye(len(step)))
