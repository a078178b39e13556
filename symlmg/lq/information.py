"""The information filter, which is the Riccati recursion run forwards in time.

Minus the log of the belief is a quadratic in the state. Its next value is the reading's misfit, plus the least
cost of a previous state and a noise that explain the new state. It can start from no information at all.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..algebra.gausspoly import FieldName
from ..errors import IllPosedError
from ..fields import FLOAT, Array, Field, choose_field
from ..fields.linalg import independent_columns
from ..fields.matrices import float_definiteness, read_covariance
from ..fields.reading import read_vector
from ..models.records import Record
from .readings import model_stacks, read_controls, read_observed, read_series, split_missing
from .recursion import Stages, backward


@dataclass(frozen=True, eq=False, repr=False)
class InformationEstimates(Record):
    """``information[t]`` is the inverse covariance, and ``information_vector[t]`` that times the mean.

    ``mean`` and ``cov`` are floats, and NaN for as long as the readings leave some direction open.
    """

    information: Any
    information_vector: Any

    @cached_property
    def cov(self) -> Array:
        matrices = np.array(self.information, dtype=float)
        known = np.array([float_definiteness(matrix) > 0 for matrix in matrices], dtype=bool)
        cov = np.full(matrices.shape, np.nan)
        cov[known] = np.linalg.inv(matrices[known])
        return cov

    @cached_property
    def mean(self) -> Array:
        return (self.cov @ np.array(self.information_vector, dtype=float).reshape(len(self.cov), -1, 1))[..., 0]


def information_filter(
    system: Any, y: Any, *, information: Any = None, mean: Any = None, controls: Any = None, field: FieldName = None
) -> InformationEstimates:
    """Filter in terms of inverse covariances. The prior's ``information`` may be singular, and is zero by default."""
    system = read_observed(system)
    n, p = system.dim, system.C.shape[-2]
    sensor_noise = np.zeros((p, p)) if system.sensor_noise is None else system.sensor_noise
    read_covariance(sensor_noise, "sensor_noise", varying=True, definite=True)
    y, controls = read_series(y, "y", p, allow="nan"), read_controls(controls, system)
    information = read_covariance(np.zeros((n, n), int) if information is None else information, "information", n)
    mean = read_vector(np.zeros(n, int) if mean is None else mean, "mean", n)
    chosen = choose_field(system, y if y.dtype != object else y[y == y], information, mean, controls, field=field)
    steps, stacks = len(y), model_stacks(system, len(y), controls, chosen)
    misfits = _misfits(stacks.C, stacks.V, y, chosen)
    offsets = np.hstack([-chosen.array(mean)[:, None], chosen.eye(n)])
    first = misfits[0] + offsets.T @ chosen.array(information) @ offsets

    count = 1 if len(stacks.A) == len(stacks.W) == 1 else steps - 1
    A, W = (stack[np.minimum(np.arange(max(count, 1)), len(stack) - 1)] for stack in (stacks.A, stacks.W))
    parts = [_explanations(dynamics, noise, chosen) for dynamics, noise in zip(A, W)]
    previous, effort = (np.stack(stack) for stack in zip(*parts))
    moved = chosen.zeros((max(steps - 1, 1), 2 * n, 1 + 2 * n))
    moved[:, :n, 0], moved[:, :, 1:] = -stacks.shift[: len(moved)], chosen.eye(2 * n)
    F = np.concatenate([np.tile(chosen.eye(1 + 2 * n)[:1], (len(moved), 1, 1)), previous @ moved], axis=1)
    H = moved.mT @ effort @ moved
    H[: steps - 1, : 1 + n, : 1 + n] += misfits[1:]
    stages = Stages(F[::-1].copy(), H[::-1].copy(), chosen.zeros((1, n, n)), chosen.array(1))
    forms = backward(stages, first, steps - 1, chosen)[1][::-1]
    vectors = -forms[:, 1:, 0]
    results = tuple(map(chosen.result, vectors)) if chosen.exact else chosen.result(vectors)
    return InformationEstimates(chosen.result(forms[:, 1:, 1:]), results)


def _misfits(C: Array, V: Array, y: Array, field: Field) -> Array:
    """Each reading's ``(y - C x)' V^-1 (y - C x)`` as a form in ``[1, x]``, over the sensors that gave one."""
    values, present = split_missing(y, field)
    rows = np.concatenate([-values[..., None], np.broadcast_to(C, (len(y), *C.shape[1:]))], axis=-1)
    rows = np.where(present[..., None], rows, field.zero)
    V = np.where(present[:, None] & present[..., None], V, field.eye(V.shape[1]))
    return rows.mT @ (np.linalg.solve(V, rows) if field is FLOAT else np.stack(list(map(field.solve, V, rows))))


def _explanations(A: Array, W: Array, field: Field) -> tuple[Array, Array]:
    """Solve ``x+ = A x + W z`` for ``x`` and ``z``, in terms of ``x+`` and as many free variables.

    Returns the matrix that gives ``x``, and the form of the noise's cost ``z' W z``. ``A`` may be singular.
    """
    n = len(A)
    sizes = field.ones(n) if field.exact else field.array(np.maximum(abs(W).max(axis=0).astype(float), 1e-300))
    both = np.hstack([A, W / sizes])
    bound = independent_columns(A, field)
    bound = bound if len(bound) == n else independent_columns(both, field)
    if len(bound) < n:
        raise IllPosedError(
            "Some combination of next states is known exactly, so its information is infinite; use kalman_filter."
        )
    free = field.eye(2 * n)[[j for j in range(2 * n) if j not in bound]]
    solved = field.solve(np.vstack([both, free]), field.eye(2 * n))
    z = solved[n:] / sizes[:, None]
    return solved[:n], z.T @ W @ z
