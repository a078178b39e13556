"""The Riccati step.

With the next state ``F [x, u]``, the stage cost ``[x, u]' H [x, u] / 2`` and the next value ``x' V x / 2``::

    M = H + F' V F        gain = M_uu^-1 M_ux        value = M_xx - M_xu gain        u = -gain x

A constant 1 among the states gives drift, linear costs and the value's constant. Neither ``A``, ``R`` nor ``V``
is inverted.
"""

from typing import Any

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import definiteness, independent_columns, symmetrised

#: Too many digits are lost if a difference is a smaller share than this of its parts.
CANCELLED = 1e-6


class Unbounded(IllPosedError):
    """The stage problem has no saddle point; ``player`` can move the cost without bound."""

    player = "controller"


class Breakdown(Unbounded):
    player = "adversary"


def stage_form(F: Array, H: Array, V: Array, field: Field) -> Array:
    return symmetrised(H + field.matmul(F.T, field.matmul(V, F)))


def side_by_side(left: Array, right: Array, field: Field) -> Array:
    """``np.hstack``, which a trace does not unroll."""
    both = field.buffer((len(left), left.shape[1] + right.shape[1]))
    both[:, : left.shape[1]] = left
    both[:, left.shape[1] :] = right
    return both


def diagonal_matrix(entries: Array, field: Field) -> Array:
    """``np.diag``, which a trace does not unroll."""
    matrix, index = field.buffer((len(entries), len(entries))), np.arange(len(entries))
    matrix[index, index] = entries
    return matrix


def minimise(M: Array, m: int, field: Field) -> tuple[Array, Array]:
    """The gain and the value at the stationary point in the last ``m`` variables."""
    n = len(M) - m
    gain = field.solve(M[n:, n:], M[n:, :n]) if m else M[n:, :n]
    return gain, symmetrised(M[:n, :n] - field.matmul(M[:n, n:], gain))


def riccati_step(F: Array, H: Array, V: Array, field: Field) -> tuple[Array, Array]:
    """The gain and the value. Controls that change nothing, alone or together, stay at zero."""
    return minimise_singular(stage_form(F, H, V, field), F.shape[1] - len(V), control_sizes(F, H, V, field), field)


def control_sizes(F: Array, H: Array, V: Array, field: Field) -> Array:
    """For each variable, the root of the sizes summed into its diagonal entry of ``M``: the scale of rounding."""
    if field.exact:
        return field.ones(len(H))
    F, H, V = (abs(matrix.astype(float)) for matrix in (F, H, V))
    sizes = np.sqrt(np.diagonal(H) + (F * (V @ F)).sum(axis=0))
    # A variable that moves nothing has no rounding in its row, so the least cost of it is real.
    return field.array(np.where(sizes > 0, sizes, np.where(F.any(axis=0), 1, 1e-100)))


def minimise_singular(M: Array, m: int, sizes: Array, field: Field) -> tuple[Array, Array]:
    n = len(M) - m
    scaled = M[n:] / sizes / sizes[n:, None]
    if field is FLOAT and m and abs(np.linalg.eigvalsh(scaled[:, n:])).min() > 64 * m * field.epsilon:
        # Rows of like size keep the controls' units from choosing the pivots.
        gain = field.solve(M[n:, n:] / sizes[n:, None], M[n:, :n] / sizes[n:, None])
        return gain, symmetrised(M[:n, :n] - M[:n, n:] @ gain)
    # The column of ones fixes the scale that ranks are judged against.
    padded = field.zeros((m + 1, m + 1))
    padded[:m, :m], padded[m, m] = scaled[:, n:], field.one
    used = independent_columns(padded, field)[:-1]
    kept = [*range(n), *(n + i for i in used)]
    gain = field.zeros((m, n))
    gain[used], value = minimise(M[np.ix_(kept, kept)], len(used), field)
    if len(used) < m:
        pull = (M[n:, :n] - M[n:, n:] @ gain) / sizes[:n] / sizes[n:, None]
        if any(field.sign(p) != 0 for p in pull.flat) if field.exact else field.largest(pull) > field.epsilon**0.4:
            raise Unbounded("a free control lowers the cost at a constant rate")
    return gain, value


def active_columns(matrix: Array, field: Field) -> list[int]:
    """A largest set of independent columns, in any units."""
    if not field.exact:
        for axis in (0, 1, 0):
            matrix = matrix * field.reciprocal(abs(matrix).max(axis=axis, keepdims=True))
    return independent_columns(matrix, field)


def without_idle_controls(F: Array, H: Array, field: Field) -> tuple[Array, Array]:
    """The same problem, in which controls that add nothing to the others do nothing and cost one, so stay at zero."""
    n, effects = len(F), np.vstack([F, H])[:, len(F) :]
    idle = np.setdiff1d(np.arange(n, len(H)), n + np.array(active_columns(effects, field), int))
    if len(idle):
        F, H = F.copy(), H.copy()
        F[:, idle] = H[:, idle] = H[idle] = field.zero
        H[idle, idle] = field.one
    return F, H


def check_saddle(M: Array, m: int, adversaries: int, sizes: Array, field: Field) -> list[Any]:
    """Require a maximum in the first ``adversaries`` controls, and then a minimum in the others.

    Returns the quantities that must be positive, where symbols leave that open.
    """
    inner = M[-m:, -m:] / sizes[-m:] / sizes[-m:, None]
    unknown: list[Any] = []
    if adversaries:
        sign, unknown = _curvature(-inner[:adversaries, :adversaries], field)
        if sign < 1:
            raise Breakdown("gamma^2 I - D' S D is not positive definite")
        inner = minimise(inner[::-1, ::-1], adversaries, field)[1]
        if field is FLOAT:
            # Near a breakdown the adversary's reply magnifies this matrix, and its rounding too.
            roots = np.sqrt(np.maximum(abs(np.diagonal(inner)), 1))
            inner = inner / roots / roots[:, None]
    sign, others = _curvature(inner, field)
    if sign < 0:
        raise Unbounded("R + B' S B has a direction of negative curvature")
    return unknown + others


def _curvature(matrix: Array, field: Field) -> tuple[int, list[Any]]:
    if field is not FLOAT:
        return definiteness(matrix, field)
    least, floor = np.linalg.eigvalsh(matrix)[0], 64 * len(matrix) * field.epsilon
    return int(least > floor) - int(least < -floor), []
