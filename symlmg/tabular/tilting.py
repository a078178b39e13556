"""Expectations of exponentials, in logarithms. Each row is shifted by its own peak, so nothing underflows."""

from typing import Any

import numpy as np
from scipy import sparse

from ..fields import FLOAT, Array

#: Entries handled at a time.
CHUNK = 50_000


def soft_expectation(rows: Any, value: Array, tilt: float) -> Array:
    """``log(E exp(tilt * value)) / tilt`` under each row's distribution; the plain mean if ``tilt`` is zero."""
    return tilted(rows, value, tilt)[0] if tilt else rows @ value


def tilted(rows: Any, value: Array, tilt: float) -> tuple[Array, Any]:
    """That expectation, and the rows reweighted by ``exp(tilt * value)``."""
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
    return logs / tilt, sparse.csr_array((weights, rows.indices, rows.indptr), shape=rows.shape)
