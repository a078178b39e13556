"""Leaving out readings that are too far from their prediction."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array, Field
from symlmg.fields.staging import staged
from symlmg.inputs.reading import read_floats

from .covariance_factors import Arithmetic, unpack
from .kalman_steps import advance_covariance, advance_mean
from .readings import Stacks

#: A sensor whose last so many readings are all beyond the gate is no longer seeing outliers.
SHUT_OUT = 20


def read_gate(gate: Any) -> float:
    """Infinite for no gate."""
    if gate is None:
        return np.inf
    value = read_floats(gate, "gate", allow="inf")
    if value.size != 1 or not value.item() > 1:
        raise InputError(f"gate is {gate!r}; give one number of standard deviations above 1, such as 4.")
    return value.item()


def is_within_gate(field: Field, misses: Array, variances: Array, gate: Any) -> Array:
    """A reading with no variance is left to the filter, which knows by how much rounding may move it."""
    is_beyond = field.less(variances * (gate * gate), misses * misses) & field.less(0.0, variances)
    return field.less(field.where(is_beyond, 1.0, 0.0), 0.5)


def warn_if_shut_out(rejected: Array, y: Array) -> None:
    """An estimate that has gone astray rejects the very readings that would correct it."""
    if np.count_nonzero(rejected) < SHUT_OUT:
        return
    is_late = ~np.logical_or.accumulate(((y == y) & ~rejected)[::-1])[::-1]
    if (counts := (rejected & is_late).sum(axis=0)).max() >= SHUT_OUT:
        series, sensor = np.unravel_index(counts.argmax(), counts.shape)
        first = (rejected & is_late)[:, series, sensor].argmax()
        warnings.warn(
            f"The gate rejects every reading of sensor {sensor}{f' in series {series}' * (len(counts) > 1)} from step "
            f"{first} on. Unless that sensor has failed, the estimate is lost: look for an outlier that was let in "
            "before that step, or give the system more noise.",
            stacklevel=5,
        )


class Gated(NamedTuple):
    #: One or zero for each reading.
    used: Array
    gate: Array


@staged
def gated_step(
    arithmetic: Arithmetic, parts: Stacks, y: Array, seen: Array, mean: Array, factor: Array, kept: Gated, row: int
) -> tuple[Array, ...]:
    """A step of the linear filter that uses only the readings within the gate."""
    field, (A, W, shift, C, V) = arithmetic.field, parts
    U, d = unpack(factor, field)
    variances = (C @ A @ U) ** 2 @ d + (C @ W[:-1]) ** 2 @ W[-1] + V[:-1] ** 2 @ V[-1]
    kept.used[row] = field.where(is_within_gate(field, y - C @ (A @ mean + shift), variances, kept.gate[0]), seen, 0.0)
    factor, cov, gains, variances = advance_covariance(arithmetic, A, W, C, V, kept.used[row], factor, None)
    return factor, cov, gains, variances, *advance_mean(field, A, shift, C, y, kept.used[row], gains, mean)
