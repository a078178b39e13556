"""Single steps of a constant model with noisy sensors, in float64, without the setting up of a whole pass."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.staging import staged
from symlmg.models.linear import LinearSystem

from .covariance_factors import roots
from .diffuse import Width
from .kalman_loops import arithmetic_for, weigh
from .kalman_passes import sensor_roots
from .kalman_steps import advance_covariance, advance_mean
from .readings import Stacks
from .reruns import SWAMPING


class PlainSteps(NamedTuple):
    """The model of a prediction and that of an update. Their noises are roots."""

    moving: Stacks
    still: Stacks
    B: Array
    silence: Array
    rules: tuple[Any, ...]
    #: A surprise beyond this may have lost the reading, so it is left to a whole pass.
    largest_miss: float

    def taken(self, parts: Stacks, y: Array, mean: Array, factor: Array) -> tuple[Array, Array, float] | None:
        """The new mean and factor, and the reading's log-likelihood. None if the step needs more care."""
        new_mean, new_factor = np.empty(mean.shape), np.empty(factor.shape)
        seconds = 4e-5 * (len(mean) + len(y))
        deviance, miss, total = _STEP(
            FLOAT, parts, y, mean, factor, new_mean, new_factor, rules=self.rules, seconds=seconds
        )
        return (new_mean, new_factor, -deviance / 2) if miss <= self.largest_miss and abs(total) < np.inf else None


@lru_cache(maxsize=32)
def plain_steps(system: LinearSystem) -> PlainSteps | None:
    """None for a system that needs more care at any step."""
    if system.sensor_noise is None or system.cross_noise is not None or system.lengths:
        return None
    if 3 in (system.C.ndim, system.sensor_noise.ndim):
        return None
    noise = FLOAT.array(system.sensor_noise)
    arithmetic, (V,) = sensor_roots(FLOAT, noise[None])
    if not arithmetic.has_variance(V[-1]).all():
        return None
    n, (A, B, drift), C = system.dim, system.matrices(FLOAT), FLOAT.array(system.C)
    W, nothing = roots(arithmetic, np.stack([system.noise_moments(FLOAT)[1], np.zeros((n, n))]))
    moving, still = (
        Stacks(*(np.array(part, order="C") for part in parts))
        for parts in [(A, W, drift, 0 * C, V), (np.eye(n), nothing, np.zeros(n), C, V)]
    )
    largest_miss = SWAMPING * np.sqrt(noise.diagonal().min())
    return PlainSteps(moving, still, B, np.full(len(C), np.nan), (*arithmetic.rules, False), largest_miss)


@staged
def _step(
    field: Field, parts: Stacks, y: Array, mean: Array, factor: Array, new_mean: Array, new_factor: Array, *, rules: Any
) -> tuple[Any, Any, Any]:
    """Returns minus twice the log-likelihood, the largest surprise, and a sum that is finite if the belief is."""
    (A, W, shift, C, V), is_missing = parts, field.is_nan(y)
    arithmetic, seen = arithmetic_for(field, rules, sum(C.shape)), field.where(is_missing, 0.0, 1.0)
    new_factor[...], cov, gains, variances = advance_covariance(arithmetic, A, W, C, V, seen, factor, None)
    new_mean[...], surprises = advance_mean(field, A, shift, C, field.where(is_missing, 0.0, y), seen, gains, mean)
    inverses, logs = weigh(arithmetic, Width.unused(field), np.log(2 * np.pi), variances)
    total = np.sum(np.asarray(new_mean)) + np.sum(np.asarray(cov.diagonal()))
    return logs + surprises * inverses @ surprises, field.largest(np.asarray(surprises)), total


_STEP = Kernel(_step)
