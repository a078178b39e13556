"""Expectations of exponentials, in logarithms. Each row is shifted by its own peak, so nothing underflows."""

from typing import Any

import numpy as np
from scipy import sparse

from ..fields import FLOAT, Array
from .factored import factors_of, product_of

#: Entries handled at a time.
CHUNK = 50_000


def soft_expectation(rows: Any, value: Array, tilt: float) -> Array:
    """``log(E exp(tilt * value)) / tilt`` under each row's distribution; the plain mean if ``tilt`` is zero."""
    return tilted(rows, value, tilt)[0] if tilt else rows @ value


def tilted(rows: Any, value: Array, tilt: float) -> tuple[Array, Any]:
    """That expectation, and the rows reweighted by ``exp(tilt * value)``. Both can be taken factor by factor."""
    factors: list[Any] = []
    for factor in reversed(factors_of(rows)):
        value, reweighted = _tilted_matrix(factor, value, tilt)
        factors.insert(0, reweighted)
    return value, product_of(factors)


def _tilted_matrix(rows: Any, value: Array, tilt: float) -> tuple[Array, Any]:
    rows, scaled = sparse.csr_array(rows), tilt * value
    logs = np.empty(rows.shape[0])
    weights = np.empty(rows.nnz)
    size = 1 + CHUNK * rows.shape[0] // (1 + rows.nnz)
    for first in range(0, len(logs), size):
        ends = rows.indptr[first : first + size + 1]
        entries, starts, counts = slice(ends[0], ends[-1]), ends[:-1] - ends[0], np.diff(ends)
        chances, exponents = rows.data[entries], scaled.take(rows.indices[entries])
        peaks = np.maximum.reduceat(exponents, starts)
        exponents -= np.repeat(peaks, counts)
        shares = chances * FLOAT.exp(exponents)
        sums = np.add.reduceat(shares, starts)
        found = np.log(sums)
        if abs(tilt) < 0.01:
            # The sum is close to one, and its logarithm needs the difference.
            shortfalls = np.add.reduceat(chances * np.expm1(exponents), starts)
            found = np.where(sums > 0.5, np.log1p(np.maximum(shortfalls, -0.9)), found)
        logs[first : first + size], weights[entries] = peaks + found, shares / np.repeat(sums, counts)
    # SciPy sorts and prunes indices in place, so the two matrices must not share them.
    return logs / tilt, sparse.csr_array((weights, rows.indices.copy(), rows.indptr.copy()), shape=rows.shape)
