"""Covariances through linear maps, in any field."""

from .base import Array
from .linalg import symmetrised


def propagated(matrix: Array, cov: Array, noise: Array | None = None) -> Array:
    """The covariance of ``matrix @ x + w``, where ``w`` is independent of ``x``. Leading axes are batched.

    It is exactly symmetric, and a trace computes each pair of entries once.
    """
    moved = matrix @ cov @ matrix.mT
    return symmetrised(moved if noise is None else moved + noise)
