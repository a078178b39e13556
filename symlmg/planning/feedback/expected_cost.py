"""The exact expected cost of an affine policy, as a model for the descent loop.

Under ``u = mean control - K (x - mean)`` the state is Gaussian, so a "state" here is its mean and covariance, and a
"control" is the mean control and the gain. The derivative of ``E l`` in the mean is ``E grad l``, and in the
covariance ``E hess l / 2``. So one Riccati sweep on those expectations improves means and gains together.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from symlmg.algebra.numeric.term_tables import Layout, flat_derivatives, flat_size
from symlmg.algebra.step import Transition, step
from symlmg.codegen.ir.routine import Pattern
from symlmg.fields import Array
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import TRACE, call, less, maximum, where
from symlmg.planning.trajectories.stages import Stage, StageModel, with_constant


class Moments(StageModel):
    """A stage of the planning problem in the state's mean and covariance.

    A data row holds the limits, the varying entries of ``[drift, A, B]``, ``W`` and ``R``, the weights of the penalty
    on controls past their limits, and the extra covariance under which the cost is averaged: the estimate's error,
    and any smoothing.
    """

    curves = False

    def __init__(
        self, n: int, m: int, pattern: Pattern, layouts: tuple[Layout, ...], limited: bool, noisy: bool
    ) -> None:
        self.n, self.m, self.pattern, self.layouts, self.limited, self.noisy = n, m, pattern, layouts, limited, noisy
        self.state_size, self.control_size = (n + n * n, m + m * n) if noisy else (n, m)
        self.width = 3 * m + int(pattern.varying.sum()) + n * n

    def _numbers(self, stage: Stage) -> tuple[Array, ...]:
        n, m = self.n, self.m
        varying, penalty, smoothing = np.split(stage.data, [-m - n * n, -n * n])
        matrix, W, R = np.split(self.pattern.fill(varying), np.cumsum([n * (1 + n + m), n * n]))
        return (matrix.reshape(n, -1), W.reshape(n, n), symmetrised(R.reshape(m, m)), penalty, smoothing.reshape(n, n))

    def _cov(self, state: Array) -> Array:
        return symmetrised(state[self.n :].reshape(self.n, self.n)) if self.noisy else TRACE.zeros((self.n, self.n))

    def _gain(self, control: Array) -> Array:
        return control[self.m :].reshape(self.m, self.n) if self.noisy else TRACE.zeros((self.m, self.n))

    def _expected(self, stage: Stage, state: Array, orders: tuple[int, ...]) -> Array:
        n, cov = self.n, symmetrised(self._cov(state) + self._numbers(stage)[-1])
        law = Transition(np.block([[TRACE.eye(1 + n)[:1]], [state[:n, None], TRACE.eye(n)]]), TRACE.eye(n), cov)
        return stage.sum(
            lambda term: sum(flat_derivatives(piece, TRACE.zeros(n), orders) for piece in step(term, law, TRACE)),
            flat_size(n, orders),
        )

    def _excess(self, stage: Stage, u: Array, variances: Array) -> tuple[Any, Array, Array]:
        """The expected penalty ``weight * excess^2 / 2`` past the limits, with its slopes and curvatures."""
        cost, slopes, curvatures = 0.0, TRACE.zeros(self.m), TRACE.zeros(self.m)
        for i, weight in enumerate(self._numbers(stage)[3] if self.limited and self.noisy else ()):
            deviation = call("sqrt", maximum(variances[i], 1e-200))
            for side, bound in ((-1, stage.lower[i]), (1, stage.upper[i])):
                z = maximum(side * (u[i] - bound) / deviation, -30.0)
                tail = call("erfc", -z / math.sqrt(2)) / 2
                density = call("exp", -z * z / 2) / math.sqrt(2 * math.pi)
                cost = cost + weight * deviation * deviation * ((z * z + 1) * tail + z * density) / 2
                slopes[i] += side * weight * deviation * (z * tail + density)
                curvatures[i] += where(less(1e-99, deviation), weight * tail, 0.0)
        return cost, slopes, curvatures

    def advance(
        self, stage: Stage, state: Array, u: Array, old_control: Array, gain: Array, blend: Any
    ) -> tuple[Array, Array, Any]:
        (matrix, W, R, _, _), n, cov = self._numbers(stage), self.n, self._cov(state)
        mean = matrix @ np.concatenate([[1.0], state[:n], u])
        cost = self._expected(stage, state, (0,))[0] + u @ R @ u / 2
        if not self.noisy:
            return u, mean, cost
        K = self._gain(old_control) + blend * (gain[:, 1:] - self._gain(old_control))
        closed, spread = matrix[:, 1 : 1 + n] - matrix[:, 1 + n :] @ K, symmetrised(K @ cov @ K.T)
        following = symmetrised(closed @ cov @ closed.T + W)
        cost += (R * spread).sum() / 2 + self._excess(stage, u, np.diagonal(spread))[0]
        return np.concatenate([u, K.ravel()]), np.concatenate([mean, following.ravel()]), cost

    def expand(self, stage: Stage, state: Array, control: Array, slope: Array | None) -> tuple[Array, Array]:
        matrix, _, R, _, _ = self._numbers(stage)
        n, u, K = self.n, control[: self.m], self._gain(control)
        _, slopes, curvatures = self._excess(stage, u, np.diagonal(K @ self._cov(state) @ K.T))
        H = TRACE.zeros((1 + n + self.m,) * 2)
        H[: 1 + n, : 1 + n] = self.expand_final(stage, state)
        H[1 + n :, 1 + n :] = R + TRACE.eye(self.m) * curvatures
        H[0, 1 + n :] = H[1 + n :, 0] = R @ u + slopes
        return matrix[:, 1:], H

    def expand_final(self, stage: Stage, state: Array) -> Array:
        found, n = self._expected(stage, state, (0, 1, 2)), self.n
        return with_constant(found[0], found[1 : 1 + n], found[1 + n :].reshape(n, n))

    def proximal(self, control: Array) -> Array:
        return np.hstack([TRACE.zeros((self.m, 1)), self._gain(control), TRACE.eye(self.m)])

    def extra_stake(self, state: Array, control: Array | None, form: Array) -> Any:
        """The spread costs something even where the mean is at rest."""
        cov = self._cov(state)
        variances = list(np.diagonal(cov))
        if control is not None:
            variances += list(np.diagonal(self._gain(control) @ cov @ self._gain(control).T))
        return sum(call("fabs", form[i, i]) * variance for i, variance in enumerate(variances, 1)) / 2

    def extra_change(self, state: Array, control: Array, gain: Array, curvature: Array) -> Any:
        change = gain[:, 1:] - self._gain(control)
        return -(curvature * (change @ self._cov(state) @ change.T)).sum() / 2


moments_of = lru_cache(maxsize=64)(Moments)
