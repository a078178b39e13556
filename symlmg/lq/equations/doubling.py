"""Doubling: each pass squares the horizon that a Lyapunov sum or a Riccati recursion has covered."""

from contextlib import suppress
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import eliminate, symmetrised
from symlmg.lq.riccati import CANCELLED, minimise

from .time_domains import DISCRETE, Time
from .units import magnitudes

FEWEST_THIN_STATES = 32


def passes(field: Field) -> int:
    """Enough passes for any mode that the field can tell from the unit circle."""
    return 52 if field.dtype is not object or field.name == "trace" else 5 * field.bits // 6


def lyapunov_sum(A: Array, Q: Array, field: Field, time: Time = DISCRETE) -> Array | None:
    """``sum_k A'^k Q A^k`` or the like integral; None if it does not converge. Leading axes of ``Q`` are batched.

    Modes that ``Q`` structurally never sees may be unstable.
    """
    small = field.epsilon**0.5 / len(A) / 4
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        power, X = time.discrete_sum(A, Q, field)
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


def doubled_riccati(F: Array, H: Array, field: Field) -> Array:
    """The limit of the Riccati recursion from zero, by structure-preserving doubling. It needs ``R^-1``."""
    n, mul = len(F), field.matmul
    solved = field.solve(H[n:, n:], np.concatenate([H[n:, :n], F[:, n:].T], axis=1))
    A, G = F[:, :n] - mul(F[:, n:], solved[:, :n]), symmetrised(mul(F[:, n:], solved[:, n:]))
    X, identity = H[:n, :n] - mul(H[:n, n:], solved[:, :n]), field.eye(n)
    if field is FLOAT and n >= FEWEST_THIN_STATES:
        A, G, X = _doubled_while_thin(A, G, X, F[:, n:], H[n:, n:])

    def double(A: Array, G: Array, X: Array) -> tuple[tuple[Array, ...], Any]:
        if field.name == "trace":
            G, X = symmetrised(G), symmetrised(X)
        both = field.solve(identity + mul(G, X), np.concatenate([A, G], axis=1))
        change = mul(A.T, mul(X, both[:, :n]))
        # Convergence is quadratic, so the next change would be below rounding.
        done = field.less(
            field.largest(np.diagonal(change) * field.reciprocal(np.diagonal(X) + np.diagonal(change))), 1e-9
        )
        if done is np.True_:
            return (A, G, X + change), done
        ahead = mul(A, both)
        return (ahead[:, :n], G + mul(ahead[:, n:], A.T), X + change), done

    X = field.iterate("doubling", passes(field), (A, G, X), double)[2]
    return symmetrised(X) if field.name == "trace" else (X + X.T) / 2


def appraise(F: Array, H: Array, S: Array, field: Field, time: Time) -> tuple[Array, Any]:
    """The gain, and an estimate of the relative Frobenius error of ``S``; infinite unless the closed loop is stable.

    The error solves the closed loop's Lyapunov equation with the true residual on the right. A diagonal matrix
    covers both the computed residual and the rounding in it, and the solution is monotone in that matrix.
    All is measured in the units that make the diagonal of ``S`` one, so that no large entry hides an error in another.
    """
    n = len(S)
    M = time.form(F, H, S, field)
    gain, least = minimise(M, len(M) - n, field)
    sizes, costs = magnitudes(np.diagonal(S), field), magnitudes(np.diagonal(H), field)
    roots = field.sqrt(field.where(field.less(0, sizes), sizes, field.one))
    units = 1 / roots
    areas = units * units[:, None]
    scaled, residual = S * areas, time.residual(least, S) * areas
    controls, moved = np.concatenate([field.eye(n), gain]) * units, sizes @ (F * F)
    controls = controls * controls
    rounding = time.rounding(sizes * units * units, moved @ controls, costs @ controls, field)
    bound = 2 * field.sqrt((residual * residual).sum(axis=1)) + 2.3e-16 * rounding

    def double(power: Array, total: Array, _: Any) -> tuple[tuple[Any, ...], Any]:
        total, power = total + power.T @ (total @ power), power @ power
        size = (power * power).sum()
        return (power, total, size), field.less(size, 0.25)

    closed = (F[:, :n] - field.matmul(F[:, n:], gain)) * (roots[:, None] * units)
    start = time.discrete_sum(closed, field.eye(n) * bound, field)
    _, total, size = field.iterate("lyapunov", 40, (*start, field.one), double)
    estimate = field.sqrt((total * total).sum() / ((scaled * scaled).sum() + 1e-300)) / (1 - size)
    # The gain loses the digits that cancel in the controls' curvature, even where S keeps its own.
    curvatures = magnitudes(eliminate(M[n:, n:], M[n:, :0])[0], field)
    parts = costs[n:] if time.continuous else costs[n:] + moved[n:]
    lost = field.where(field.less(CANCELLED * parts, curvatures), field.zero, field.one).sum()
    return gain, field.where(field.less(size + lost, 0.25), estimate, np.inf)
