"""The exact expected cost of an affine policy, as a model for the descent loop.

Under ``u = mean control - K (x - mean)`` the state is Gaussian, so a "state" here is its mean and covariance, and a
"control" is the mean control and the gain. The derivative of ``E l`` in the mean is ``E grad l``, and in the
covariance ``E hess l / 2``. So one Riccati sweep on those expectations improves means and gains together.
"""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from symlmg.algebra.chances.truncated import hinge_moments
from symlmg.algebra.numeric.term_tables import Layout, flat_derivatives, flat_size
from symlmg.algebra.step import Transition, step
from symlmg.algebra.terms import Block
from symlmg.codegen.cache import digest
from symlmg.codegen.ir.routine import Pattern
from symlmg.codegen.kernel import spelled
from symlmg.fields import Array
from symlmg.fields.covariances import propagated
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import TRACE, less, maximum, where
from symlmg.planning.trajectories.backward_step import Spread, Taylor
from symlmg.planning.trajectories.stages import StageModel, StageTrace


def expected_derivatives(term: Block, mean: Array, cov: Array, orders: tuple[int, ...]) -> Array:
    """The means of a traced term's derivatives of these orders, laid end to end."""
    n = len(mean)
    law = Transition(np.block([[TRACE.eye(1 + n)[:1]], [mean[:, None], TRACE.eye(n)]]), TRACE.eye(n), cov)
    found = (flat_derivatives(piece, TRACE.zeros(n), orders) for piece in step(term, law, TRACE))
    return sum(found, TRACE.zeros(flat_size(n, orders)))


class MomentStages(StageModel):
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

    @cached_property
    def fingerprint(self) -> str:
        return digest("moments", self.n, self.m, self.pattern.key, spelled(self.layouts), self.limited, self.noisy)

    def _numbers(self, stage: StageTrace) -> tuple[Array, ...]:
        n, m = self.n, self.m
        varying, penalty, smoothing = np.split(stage.data, [-m - n * n, -n * n])
        matrix, W, R = np.split(self.pattern.fill(varying), np.cumsum([n * (1 + n + m), n * n]))
        return (matrix.reshape(n, -1), W.reshape(n, n), symmetrised(R.reshape(m, m)), penalty, smoothing.reshape(n, n))

    def _cov(self, state: Array) -> Array:
        return symmetrised(state[self.n :].reshape(self.n, self.n)) if self.noisy else TRACE.zeros((self.n, self.n))

    def _gain(self, control: Array) -> Array:
        return control[self.m :].reshape(self.m, self.n) if self.noisy else TRACE.zeros((self.m, self.n))

    def _expected(self, stage: StageTrace, state: Array, orders: tuple[int, ...]) -> Array:
        cov = symmetrised(self._cov(state) + self._numbers(stage)[-1])
        return stage.sum(
            lambda term: expected_derivatives(term, state[: self.n], cov, orders), flat_size(self.n, orders)
        )

    def _excess(self, stage: StageTrace, u: Array, variances: Any) -> tuple[Any, Array, Array]:
        """The expected penalty ``weight * excess^2 / 2`` past the limits, with its slopes and curvatures."""
        cost, slopes, curvatures = 0.0, TRACE.zeros(self.m), TRACE.zeros(self.m)
        for i, weight in enumerate(self._numbers(stage)[3] if self.limited and self.noisy else ()):
            for side, bound in ((-1, stage.lower[i]), (1, stage.upper[i])):
                # No limit is a limit at infinity, where the moments would be NaN.
                past = maximum(side * (u[i] - bound), -1e150)
                chance, mean, square = hinge_moments(past, maximum(variances[i], 0.0), 2, TRACE)
                cost = cost + weight * square / 2
                slopes[i] += side * weight * mean
                curvatures[i] += where(less(1e-198, variances[i]), weight * chance, 0.0)
        return cost, slopes, curvatures

    def moved(self, stage: StageTrace, state: Array, control: Array) -> Array:
        return self._numbers(stage)[0] @ np.concatenate([[1.0], state[: self.n], control[: self.m]])

    def following(self, stage: StageTrace, state: Array, control: Array) -> Array:
        mean, (matrix, W, *_) = self.moved(stage, state, control), self._numbers(stage)
        if not self.noisy:
            return mean
        A, B = matrix[:, 1 : 1 + self.n], matrix[:, 1 + self.n :]
        return np.concatenate([mean, propagated(A - B @ self._gain(control), self._cov(state), W).ravel()])

    def cost(self, stage: StageTrace, state: Array, control: Array | None) -> Any:
        cost = self._expected(stage, state, (0,))[0]
        if control is None:
            return cost
        R, u, cov = self._numbers(stage)[2], control[: self.m], propagated(self._gain(control), self._cov(state))
        return cost + (u @ R @ u + (R * cov).sum()) / 2 + self._excess(stage, u, np.diagonal(cov))[0]

    def expand(self, stage: StageTrace, state: Array, control: Array | None) -> Taylor:
        found, n = self._expected(stage, state, (1, 2)), self.n
        if control is None:
            return Taylor(found[:n], found[n:].reshape(n, n))
        R, u = self._numbers(stage)[2], control[: self.m]
        _, slopes, curvatures = self._excess(stage, u, self.variances(state, control)[n:])
        curvature = TRACE.zeros((n + self.m,) * 2)
        curvature[:n, :n] = found[n:].reshape(n, n)
        curvature[n:, n:] = R + TRACE.eye(self.m) * curvatures
        return Taylor(np.concatenate([found[:n], R @ u + slopes]), curvature)

    def spread(self, state: Array, control: Array) -> Spread | None:
        return Spread(self._cov(state), self._gain(control)) if self.noisy else None

    def variances(self, state: Array, control: Array | None) -> list[Any]:
        cov = self._cov(state)
        return [*np.diagonal(cov), *(() if control is None else np.diagonal(propagated(self._gain(control), cov)))]


moments_of = lru_cache(maxsize=64)(MomentStages)
