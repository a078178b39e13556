"""Expectations of exponentials, in logarithms. Each row is shifted by its own peak, so nothing underflows."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import rel_entr

from symlmg.fields import FLOAT, Array

from .factored import factors_of, multiplied, product_of

#: Entries handled at a time.
CHUNK = 50_000
#: A logarithm below this is taken from its argument's distance to one.
NEAR_ZERO = 0.03


def soft_expectation(rows: Any, value: Array, tilt: float) -> Array:
    """``log(E exp(tilt * value)) / tilt`` under each row's distribution; the plain mean if ``tilt`` is zero.

    Values may be infinite, unless ``tilt`` is positive.
    """
    if tilt:
        return tilted(rows, value, tilt)[0]
    if value.dtype != float or not (walls := value == np.inf).any():
        return rows @ value
    return np.where(rows @ walls.astype(float) > 0, np.inf, rows @ np.where(walls, 0, value))


def soft_rise(rows: Any, value: Array, walls: Array | bool = False, tilt: float = 0.0) -> Array:
    """That expectation less each state's own value, worked from the change along each move."""
    rows = sparse.csr_array(multiplied(rows))
    changes = np.where(walls, np.inf, value)[rows.indices] - np.repeat(value, np.diff(rows.indptr))
    moves = sparse.csr_array((rows.data, np.arange(rows.nnz), rows.indptr), shape=(len(value), rows.nnz))
    return soft_expectation(moves, changes, tilt)


def tilted(rows: Any, value: Array, tilt: float, ties: float = 0.0) -> tuple[Array, Any]:
    """That expectation, and the rows reweighted by ``exp(tilt * value)``. Both can be taken factor by factor.

    Where values are so large that their rounding would decide the weights, those within the share ``ties`` of a
    row's peak are weighted as equal.
    """
    factors: list[Any] = []
    for factor in reversed(factors_of(rows)):
        with np.errstate(over="ignore", invalid="ignore"):
            value, reweighted = _tilted_matrix(factor, value, tilt, ties)
        factors.insert(0, reweighted)
    return value, product_of(factors)


def divergence(reweighted: Any, rows: Any) -> Array:
    """Each row's Kullback-Leibler divergence from the row that ``tilted`` made it of."""
    total = np.zeros(rows.shape[1])
    for new, old in zip(reversed(factors_of(reweighted)), reversed(factors_of(rows))):
        total = new @ total + np.add.reduceat(rel_entr(new.data, sparse.csr_array(old).data), new.indptr[:-1])
    return total


def _tilted_matrix(rows: Any, value: Array, tilt: float, ties: float) -> tuple[Array, Any]:
    rows = sparse.csr_array(rows)
    signed = np.sign(tilt) * value
    steepness = abs(tilt)
    has_walls = np.isinf(value).any()
    results = np.empty(rows.shape[0])
    weights = np.empty(rows.nnz)
    size = 1 + CHUNK * rows.shape[0] // (1 + rows.nnz)
    for first in range(0, len(results), size):
        ends = rows.indptr[first : first + size + 1]
        entries = slice(ends[0], ends[-1])
        starts = ends[:-1] - ends[0]
        counts = np.diff(ends)
        chances, following = rows.data[entries], signed.take(rows.indices[entries])
        peaks = np.maximum.reduceat(following, starts)
        exponents = following - np.repeat(peaks, counts)
        if steepness != 1:
            exponents *= steepness
        if has_walls:
            # A row that meets only walls keeps its chances.
            exponents[np.isnan(exponents)] = 0
        shares = chances * FLOAT.exp(exponents)
        sums = np.add.reduceat(shares, starts)
        found = peaks + np.log(sums) / steepness
        if (near := abs(found) < NEAR_ZERO / steepness).any():
            picked = np.repeat(near, counts)
            gaps = chances[picked] * np.expm1(np.minimum(steepness * following[picked], 709))
            found[near] = np.log1p(np.add.reduceat(gaps, counts[near].cumsum() - counts[near])) / steepness
        if ties and (widths := np.where(peaks > -np.inf, ties * steepness * abs(peaks), 0)).max() > 0.01:
            widths = np.repeat(np.where(widths > 0.01, widths, 0), counts)
            shares = chances * FLOAT.exp(np.fmin(exponents + widths, 0))
            sums = np.add.reduceat(shares, starts)
        results[first : first + size], weights[entries] = found, shares / np.repeat(sums, counts)
    # SciPy sorts and prunes indices in place, so the two matrices must not share them.
    reweighted = sparse.csr_array((weights, rows.indices.copy(), rows.indptr.copy()), shape=rows.shape)
    return np.sign(tilt) * results, reweighted
