"""Newton steps on a Riccati or Lyapunov solution, with residuals that carry about six more digits than float64.

The leading bits of two matrices multiply without rounding, so three ordinary products give one accurate one.
"""

import numpy as np

from symlmg.fields import FLOAT, Array
from symlmg.lq.riccati import minimise

from .doubling import lyapunov_sum
from .time_domains import Time
from .units import units_of

#: A matrix as the unevaluated sum of a large part and a small one.
Pair = tuple[Array, Array]


def _leading(matrix: Array, axis: int) -> Array:
    bits = (52 - matrix.shape[axis].bit_length()) // 2
    shift = np.ldexp(1.5, np.frexp(abs(matrix).max(axis=axis, keepdims=True))[1] + 52 - bits)
    return (matrix + shift) - shift


def _product(left: Pair, right: Pair) -> Pair:
    a, b = _leading(left[0], 1), _leading(right[0], 0)
    return a @ b, a @ ((right[0] - b) + right[1]) + ((left[0] - a) + left[1]) @ (right[0] + right[1])


def _sum(first: Pair, second: Pair) -> Pair:
    total = first[0] + second[0]
    rounded = total - first[0]
    return total, (first[0] - (total - rounded)) + (second[0] - rounded) + first[1] + second[1]


def _transposed(pair: Pair) -> Pair:
    return pair[0].T, pair[1].T


def polished(F: Array, H: Array, S: Array, time: Time) -> tuple[Array, Array, float] | None:
    """The solution, its gain and its relative error; None unless the corrections fall to rounding level."""
    curvatures = np.diagonal(time.form(F, H, S, FLOAT))[len(S) :]
    units = units_of(np.concatenate([np.diagonal(S), curvatures]))
    if found := _polished(units.dynamics(F), units.form(H), units.form(S), time):
        return units.inverse.form(found[0]), units.inverse.gain(found[1]), found[2]
    return None


def _polished(F: Array, H: Array, S: Array, time: Time) -> tuple[Array, Array, float] | None:
    """The residual is that of the float gain's own cost, so an error in the gain enters only squared."""
    n, size = len(S), abs(S).max()
    for _ in range(4):
        gain = minimise(time.form(F, H, S, FLOAT), F.shape[1] - n, FLOAT)[0]
        loop = (np.vstack([np.eye(n), -gain]), np.zeros((F.shape[1], n)))
        value = (S, 0 * S)
        closed = _product((F, 0 * F), loop)
        moved = _product(value, closed)
        if time.continuous:
            change = _sum(moved, _transposed(moved))
        else:
            change = _sum(_product(_transposed(closed), moved), (-S, 0 * S))
        residual = _sum(change, _product(_transposed(loop), _product((H, 0 * H), loop)))
        correction = lyapunov_sum(closed[0] + closed[1], residual[0] + residual[1], FLOAT, time)
        if correction is None or not size:
            break
        if (error := abs(correction).max() / size) < 1e-14:
            return S, gain, 2 * error + FLOAT.epsilon
        S = S + correction
    return None
