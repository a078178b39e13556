"""A passive policy's limited controls, as a few values that average polynomials exactly."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from symlmg.fields import Array

#: A limit this many deviations from the mean is never met.
FAR = 9


def binding(mean: Array, cov: Array, gain: Array, limits: Array) -> Array:
    """The mask of the controls whose limits can be met."""
    reach = np.where(gain.any(axis=1), np.inf, FAR * np.sqrt(np.diagonal(cov)))
    return (limits[0] > mean - reach) | (limits[1] < mean + reach)


def clipped_draws(mean: Array, cov: Array, limits: Array, clipped: Array, count: int) -> Iterator[tuple[float, Array]]:
    """Chances and mean controls, with ``count`` values for each of the independent controls that are ``clipped``."""
    rules = [_rule(mean[j], np.sqrt(cov[j, j]), limits[0, j], limits[1, j], count) for j in np.flatnonzero(clipped)]
    for picks in itertools.product(*rules):
        controls = mean.copy()
        controls[clipped] = [node for node, _ in picks]
        yield float(np.prod([weight for _, weight in picks])), controls


def _rule(mean: float, deviation: float, low: float, high: float, count: int) -> list[tuple[float, float]]:
    """The Gauss rule of a clipped normal, by Lanczos's method on its two atoms and on nodes between them."""
    first, last = np.clip([mean - FAR * deviation, mean + FAR * deviation], low, high)
    if first == last:
        return [(first, 1.0)]
    middle, half = (first + last) / 2, (last - first) / 2
    nodes, weights = np.polynomial.legendre.leggauss(100)
    density = np.exp(-(((middle - mean + half * nodes) / deviation) ** 2) / 2) / (deviation * np.sqrt(2 * np.pi))
    atoms = ndtr(np.array([first - mean, mean - last]) / deviation)
    nodes, basis = np.append(nodes, [-1, 1]), np.sqrt(np.append(half * weights * density, atoms))[:, None]
    for _ in range(count - 1):
        basis = np.linalg.qr(np.column_stack([basis, nodes * basis[:, -1]]))[0]
    roots, vectors = np.linalg.eigh(basis.T @ (nodes[:, None] * basis))
    return list(zip(middle + half * roots, vectors[0] ** 2))
