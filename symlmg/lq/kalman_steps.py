"""The steps of the Kalman filter and smoother, and the loops around them.

A belief is ``x = mean + U e`` with independent ``e_i ~ N(0, d_i)``. The Gaussian step's Gram-Schmidt writes the
readings and the state jointly in that form, which holds the gain and the new belief at once. No covariance is
ever subtracted from another, so a prior of 1e17 costs no digits.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from ..algebra.step import block_diagonal, orthogonalise
from ..codegen import compiler
from ..codegen.compiler import copy
from ..codegen.threads import in_pieces
from ..fields import FLOAT, Array, Field
from ..fields.linalg import back_substitute, symmetrised

# Bound for each size by `compiler.Loop`, or for each field by `compiler.interpreted`.
covariance_step: Any = None
mean_step: Any = None
smoothing_step: Any = None


def _joint_factor(noise: Array, weights: Array, field: Field) -> Array:
    """Forms as a unit lower triangle times independent variables, whose variances take the diagonal's place."""
    count = len(noise)
    found = orthogonalise(noise, field.zeros((count, 0)), field.zeros(count), weights, field)
    np.fill_diagonal(found.multipliers, found.variances)
    return found.multipliers


def unpack(factor: Array, field: Field) -> tuple[Array, Array]:
    """``U`` and ``diag(d)``."""
    identity = field.eye(len(factor))
    return np.where(np.tri(len(factor), k=-1, dtype=bool), factor, identity), identity * np.diagonal(factor)


def covariance_of(factor: Array, field: Field) -> Array:
    U, d = unpack(factor, field)
    return symmetrised(U @ d @ U.T)


def _forward_substitute(lower: Array, right: Array) -> Array:
    return back_substitute(lower[::-1, ::-1], right[::-1])[::-1]


def advance_covariance(
    field: Field, A: Array, W: Array, C: Array, V: Array, seen: Array, factor: Array
) -> tuple[Array, ...]:
    """Predict, then condition on the sensors that are ``seen`` (one or zero).

    Returns the new factor, its covariance, the gain stacked on the matrix that whitens the innovation, and the
    variances of the whitened innovation.
    """
    p, n = C.shape
    U, d = unpack(factor, field)
    state = np.hstack([field.zeros((n, p)), field.eye(n), A @ U])
    readings = (np.eye(p, p + 2 * n, dtype=int).astype(field.dtype) + C @ state) * seen[:, None]
    weights = block_diagonal(block_diagonal(symmetrised(V), symmetrised(W), field), d, field)
    joint = _joint_factor(np.vstack([readings, state]), weights, field)
    whiten = _forward_substitute(joint[:p, :p], field.eye(p))
    factor = field.label(joint[p:, p:], "factor")
    return (factor, covariance_of(factor, field), np.vstack([joint[p:, :p] @ whiten, whiten]), np.diagonal(joint)[:p])


def advance_mean(
    field: Field, A: Array, shift: Array, C: Array, y: Array, seen: Array, gains: Array, mean: Array
) -> tuple[Array, ...]:
    """The new mean and the whitened innovation. Readings that are not seen must be finite."""
    predicted = field.label(A @ mean + shift, "predicted")
    both = gains @ field.label((y - C @ predicted) * seen, "innovation")
    return predicted + both[: len(mean)], both[len(mean) :]


def smooth(
    field: Field, A: Array, W: Array, shift: Array, mean: Array, factor: Array, later_mean: Array, later_cov: Array
) -> tuple[Array, ...]:
    """Condition a filtered belief on the next state, and average over that state's smoothed law."""
    n = len(mean)
    U, d = unpack(factor, field)
    noise = np.block([[field.eye(n), A @ U], [field.zeros((n, n)), U]])
    joint = _joint_factor(noise, block_diagonal(symmetrised(W), d, field), field)
    gain = joint[n:, :n] @ _forward_substitute(joint[:n, :n], field.eye(n))
    cov = covariance_of(joint[n:, n:], field) + symmetrised(gain @ later_cov @ gain.T)
    return mean + gain @ (later_mean - (A @ mean + shift)), cov


def _at(stack: Array, t: int) -> Array:
    return stack[min(t, len(stack) - 1)]


def _unchanged(new: Array, old: Array) -> bool:
    for i in range(len(new)):
        for j in range(i + 1):
            if not abs(new[i, j] - old[i, j]) <= 4.5e-16 * abs(new[i, j]):
                return False
    return True


def _filter(model: Any, data: Any, start: Any, results: Any, may_settle: bool, first: int, end: int) -> None:
    """The first step uses the transition in ``start``. Once a constant model's factor has settled, it is reused."""
    A, W, shift, C, V = model
    y, seen, repeats = data
    first_A, first_W, first_shift, mean, factor = start
    means, covs, factors, gains, variances, whitened = results
    now_A, now_W, now_shift, previous = first_A, first_W, first_shift, factor.copy()
    computed, settled = 0, False
    for t in range(first, end):
        if t:
            now_A, now_W, now_shift, mean = _at(A, t - 1), _at(W, t - 1), _at(shift, t - 1), means[t - 1]
        if settled and repeats[t]:
            copy(covs[computed], covs[t])
            copy(variances[computed], variances[t])
        else:
            copy(factor, previous)
            covariance_step(
                now_A, now_W, _at(C, t), _at(V, t), seen[t], previous, factor, covs[t], _at(gains, t), variances[t]
            )
            computed, settled = t, may_settle and t > 0 and _unchanged(factor, previous)
        if len(factors) > 1:
            copy(factor, factors[t])
        if len(gains) > 1 and computed != t:
            copy(gains[computed], gains[t])
        mean_step(now_A, now_shift, _at(C, t), y[t], seen[t], _at(gains, t), mean, means[t], whitened[t])


def _smoother(model: Any, factors: Array, means: Array, covs: Array, first: int, end: int) -> None:
    """``first`` and ``end`` count back from the last step."""
    A, W, shift = model
    for back in range(max(first, 1), end):
        t = len(means) - 1 - back
        smoothing_step(
            _at(A, t), _at(W, t), _at(shift, t), means[t], factors[t], means[t + 1], covs[t + 1], means[t], covs[t]
        )


def _operations(n: int, p: int) -> int:
    return 4 * (n + p) ** 2 * (2 * n + p)


def _compiles(name: str, n: int, p: int, steps: int, field: Field) -> bool:
    return field is FLOAT and compiler.repays((name, n, p), steps * 3e-5 * (2 + n + p), _operations(n, p))


def _interruptible(loop: Callable[..., None], n: int, p: int, steps: int) -> Callable[..., None]:
    seconds = steps * (1e-7 + 1e-10 * _operations(n, p))
    return lambda *arguments: in_pieces(partial(loop, *arguments), steps, seconds, threaded=False)


def filter_loop(n: int, p: int, steps: int, field: Field) -> Callable[..., None]:
    if _compiles("filter", n, p, steps, field):
        loop = _compiled_filter(n, p).suited_to(steps * 6e-6)
    else:
        covariance, mean = compiler.in_place(advance_covariance, field, 6), compiler.in_place(advance_mean, field, 7)
        loop = compiler.interpreted(_filter, covariance_step=covariance, mean_step=mean)
    return _interruptible(loop, n, p, steps)


@cache
def _compiled_filter(n: int, p: int) -> compiler.Loop:
    covariance = compiler.traced(advance_covariance, [(n, n), (n, n), (p, n), (p, p), (p,), (n, n)])
    mean = compiler.traced(advance_mean, [(n, n), (n,), (p, n), (p,), (p,), (n + p, p), (n,)])
    return compiler.Loop(_filter, covariance_step=compiler.step(covariance), mean_step=compiler.step(mean))


def smoother_loop(n: int, steps: int, field: Field) -> Callable[..., None]:
    if _compiles("smoother", n, n, steps, field):
        loop = _compiled_smoother(n).suited_to(3e-6 * steps)
    else:
        loop = compiler.interpreted(_smoother, smoothing_step=compiler.in_place(smooth, field, 7))
    return _interruptible(loop, n, n, steps)


@cache
def _compiled_smoother(n: int) -> compiler.Loop:
    shapes = [(n, n), (n, n), (n,), (n,), (n, n), (n,), (n, n)]
    return compiler.Loop(_smoother, smoothing_step=compiler.step(compiler.traced(smooth, shapes)))
