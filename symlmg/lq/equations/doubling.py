"""Doubling: each pass squares the horizon that a Lyapunov sum or a Riccati recursion has covered."""

from contextlib import suppress
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import eliminate, symmetrised
from symlmg.fields.staging import staged
from symlmg.lq.riccati import CANCELLED, diagonal_matrix, minimise, side_by_side

from .time_domains import DISCRETE, Time

FEWEST_THIN_STATES = 32


def passes(field: Field) -> int:
    """Enough passes for any mode that the field can tell from the unit circle."""
    return 52 if field.overflows else 5 * field.bits // 6


def lyapunov_sum(A: Array, Q: Array, field: Field, time: Time = DISCRETE) -> Array | None:
    """``sum_k A'^k Q A^k`` or the like integral; None if it does not converge. Leading axes of ``Q`` are batched.

    Modes that ``Q`` structurally never sees may be unstable.
    """
    small = field.epsilon**0.5 / len(A) / 4
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        power, (X,) = time.discrete_sum(A, (Q,), field)
        for _ in range(passes(field)):
            X = X + field.matmul(power.T, field.matmul(X, power))
            power = field.matmul(power, power)
            seen = (X != 0).reshape(-1, len(A)).any(axis=0)
            size = field.largest(power[seen]) if seen.any() else 0
            if size <= small and (size <= small**16 or _shrinks(power, X, small)):
                X = X + field.matmul(power.T, field.matmul(X, power)) if field.largest(power) < 1e150 else X
                return (X + X.mT) / 2 if field.largest(X) < np.inf else None
            if not size < 1e150:
                break
    return None


def _shrinks(power: Array, X: Array, factor: Any) -> bool:
    """Whether ``power`` is below ``factor`` in the units that the diagonal of ``X`` sets too."""
    sizes = abs(np.diagonal(X, axis1=-2, axis2=-1)).reshape(-1, len(power)).max(axis=0)
    return bool((sizes @ (power * power) <= len(power) * factor * factor * sizes).all())


def _doubled_while_thin(A: Array, G: Array, X: Array, B: Array, R: Array) -> tuple[Array, Array, Array]:
    """The first passes, while ``G = B R^-1 B'`` has low rank. Each doubles the controls, and inverts only those."""
    n = len(A)
    while 0 < 2 * len(R) <= n:
        weighted, moved = X @ B, A @ B
        curvature = R + B.T @ weighted
        solved = FLOAT.solve(curvature, np.hstack([weighted.T @ A, moved.T]))
        closed = A - B @ solved[:, :n]
        A, G, X = A @ closed, G + moved @ solved[:, n:], X + A.T @ (X @ closed)
        B, R = np.hstack([B, moved]), np.block([[R, 0 * R], [0 * R, curvature]])
    return A, G, X


@staged
def doubled_riccati(F: Array, H: Array, field: Field) -> Array:
    """The limit of the Riccati recursion from zero, by structure-preserving doubling. It needs ``R^-1``."""
    n, mul = len(F), field.matmul
    B, identity = F[:, n:], diagonal_matrix(field.ones(n), field)
    solved = field.solve(H[n:, n:], side_by_side(H[n:, :n], B.T, field))
    A = F[:, :n] - mul(B, solved[:, :n])
    G = symmetrised(mul(B, solved[:, n:]))
    X = H[:n, :n] - mul(H[:n, n:], solved[:, :n])
    if field is FLOAT and n >= FEWEST_THIN_STATES:
        A, G, X = _doubled_while_thin(A, G, X, B, H[n:, n:])
    for _ in field.range(passes(field)):
        both = field.solve(identity + mul(G, X), side_by_side(A, G, field))
        change = mul(A.T, mul(X, both[:, :n]))
        X = X + change
        # Convergence is quadratic, so the next change would be below rounding.
        if not field.largest(np.diagonal(change) * field.reciprocal(np.diagonal(X))) >= 1e-8:
            break
        ahead = mul(A, both)
        G = G + mul(ahead[:, n:], A.T)
        A = ahead[:, :n]
    return (X + X.T) / 2


@staged
def appraise(F: Array, H: Array, S: Array, field: Field, time: Time) -> tuple[Array, Any]:
    """The gain, and an estimate of the relative Frobenius error of ``S``; infinite unless the closed loop is stable.

    The error solves the closed loop's Lyapunov equation with the true residual on the right. A diagonal matrix
    covers the rounding in that residual, and the solution is monotone in that matrix.
    All is measured in the units that make the diagonal of ``S`` one, so that no large entry hides an error in another.
    """
    n, mul = len(S), field.matmul
    M = time.form(F, H, S, field)
    gain, least = minimise(M, len(M) - n, field)
    sizes, costs = abs(np.diagonal(S)), abs(np.diagonal(H))
    roots = field.sqrt(field.where(field.less(0, sizes), sizes, field.one))
    units = 1 / roots
    scaled = S * units * units[:, None]
    residual = time.residual(least, S) * units * units[:, None]
    moved, squares = sizes @ (F * F), gain * gain
    future, present = (part[:n] + part[n:] @ squares for part in (moved, costs))
    rounding = 2.3e-16 * time.rounding(sizes, future, present, field) * units * units
    sources = time.error_sources(residual, rounding, field)
    closed = (F[:, :n] - mul(F[:, n:], gain)) * units * roots[:, None]
    power, totals = time.discrete_sum(closed, sources, field)
    size = field.one
    for _ in field.range(40):
        totals = tuple([total + mul(power.T, mul(total, power)) for total in totals])
        power = mul(power, power)
        size = (power * power).sum()
        if not 0.25 <= size < np.inf:
            break
    error = sum([field.sqrt((total * total).sum()) for total in totals])
    estimate = error / field.sqrt((scaled * scaled).sum() + 1e-300) / (1 - size)
    # The gain loses the digits that cancel in the controls' curvature, even where S keeps its own.
    curvatures = abs(eliminate(M[n:, n:], M[n:, :0])[0])
    summed = costs[n:] if time.continuous else costs[n:] + moved[n:]
    lost = field.where(field.less(CANCELLED * summed, curvatures), 0.0, 1.0).sum()
    return gain, estimate if size + lost < 0.25 else np.inf
