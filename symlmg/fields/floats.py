"""Native float64 arrays."""

from typing import Any

import numpy as np

from symlmg.errors import InputError

from .base import Array, Field
from .symbols import require_numbers


class Float64(Field):
    name = "float64"
    dtype = np.float64
    zero = 0.0
    one = 1.0
    epsilon = float(np.finfo(float).eps)
    bits = 53
    pi = np.pi

    def __reduce__(self) -> str:
        return "FLOAT"

    def element(self, value: Any) -> float:
        return float(self.array(value))

    def array(self, values: Any) -> Array:
        try:
            return np.asarray(values, dtype=np.float64)
        except OverflowError:
            raise InputError(
                "An integer or a fraction is too large for float64; rescale it, or work exactly."
            ) from None
        except TypeError as error:
            require_numbers("Work in float64", np.asarray(values, dtype=object))
            raise InputError(f"A value is not a real number ({error}); give real numbers.") from None

    def zeros(self, shape: int | tuple[int, ...]) -> Array:
        return np.zeros(shape)

    def exp(self, values: Any) -> Array:
        # Subnormal results cost up to fifty times as much, so they are flushed to zero.
        return np.exp(np.maximum(values, -708.0)) * (values >= -708.0)

    def log(self, values: Any) -> Array:
        return np.log(values)

    def sqrt(self, values: Any) -> Array:
        return np.sqrt(values)

    def apply(self, name: str, values: Any) -> Array:
        return getattr(np, name)(values)

    def solve(self, matrix: Array, right: Array) -> Array:
        # LAPACK's triangular solves run far below the speed of its matrix products.
        if len(matrix) > 24 and right.ndim == 2 and right.shape[1] > len(matrix):
            return np.linalg.inv(matrix) @ right
        return np.linalg.solve(matrix, right)

    def factor_covariance(self, columns: Array, weights: Array) -> tuple[Array, Array]:
        # Staying with square roots keeps a thin covariance thin, however large it is.
        root = columns @ square_root(weights)
        if root.shape[1] > root.shape[0]:
            root = np.transpose(np.linalg.qr(root.T, mode="r"))
        return root, np.eye(root.shape[1])


def square_root(covariance: Array) -> Array:
    """``C`` with ``C C' = covariance`` and one column for each direction that has any variance."""
    deviations = np.sqrt(np.maximum(np.diagonal(covariance), 0))
    if np.count_nonzero(covariance) == np.count_nonzero(deviations):
        return np.diag(deviations)[:, deviations > 0]
    scale = np.where(deviations > 0, deviations, 1)
    variances, axes = np.linalg.eigh(covariance / scale / scale[:, None])
    kept = variances > 2 * len(scale) * FLOAT.epsilon * variances[-1]
    return deviations[:, None] * axes[:, kept] * np.sqrt(variances[kept])


FLOAT = Float64()
