"""The moments of any traced function of a Gaussian, from its values at a few nodes."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from symlmg.fields import Array
from symlmg.fields.linalg import back_substitute, symmetrised
from symlmg.fields.trace import TRACE, call

from .hermite_rule import hermite_rule

#: A pivot below this share of its variance is rounding.
RANK_FLOOR = 1e-15


class Regression(NamedTuple):
    """``f(x) = mean + slopes (x - E x) + e``, where ``e`` has the covariance ``scatter`` and none with ``x``."""

    mean: Array
    slopes: Array
    scatter: Array


def whole_turns(angles: Array, periods: Array) -> Array:
    """The multiple of its period that is nearest to each traced angle. A period that is the constant zero has none."""
    return np.array([0.0 if p == 0 else p * call("floor", a / p + 0.5) for a, p in zip(angles, periods)], object)


def normal_rule(axes: int, *, coarse: bool = False) -> tuple[Array, Array]:
    """Nodes and positive weights for ``N(0, I)``: exact to degree 5 on up to six axes, and to 3 beyond.

    On one or two axes the degree is higher, unless the rule is ``coarse``.
    """
    if axes == 2 and coarse:
        hexagon = np.array([(2, 0), (1, 3**0.5), (1, -(3**0.5))])
        return np.vstack([np.zeros(2), hexagon, -hexagon]), np.array([6, 1, 1, 1, 1, 1, 1]) / 12
    if axes <= 2:
        return hermite_rule(9 if axes == 1 and not coarse else 5, axes)
    spokes = np.vstack([np.eye(axes), -np.eye(axes)])
    if axes > 6:
        return np.sqrt(axes) * spokes, np.full(2 * axes, 1 / (2 * axes))
    corners = np.array(list(itertools.product((-1.0, 1.0), repeat=axes)))
    nodes = np.vstack([np.sqrt((axes + 2) / 2) * spokes, np.sqrt((axes + 2) / (axes - 2)) * corners])
    weights = np.repeat([4, (axes - 2) ** 2 / len(corners)], [len(spokes), len(corners)])
    return nodes, weights / (axes + 2) ** 2


def _factored(cov: Array) -> tuple[Array, Array]:
    """A unit lower triangle and deviations, with ``cov = lower diag(deviations^2) lower'``, for any rank."""
    work, lower, variances = cov.copy(), TRACE.eye(len(cov)), TRACE.zeros(len(cov))
    for i in range(len(cov)):
        variances[i] = TRACE.where(TRACE.less(work[i, i], RANK_FLOOR * cov[i, i]), 0.0, work[i, i])[()]
        lower[i + 1 :, i] = work[i + 1 :, i] * TRACE.reciprocal(variances[i : i + 1])
        work[i + 1 :, i + 1 :] -= np.outer(lower[i + 1 :, i], work[i, i + 1 :])
    return lower, TRACE.sqrt(variances)


def by_cubature(change: Callable[[Array], Array], cov: Array, *, coarse: bool = False) -> Regression:
    """The regression of ``change(d)`` on ``d ~ N(0, cov)``. The scatter is a sum of squares: never negative."""
    nodes, weights = normal_rule(len(cov), coarse=coarse)
    lower, deviations = _factored(cov)
    values = np.array([change(lower @ (deviations * node)) for node in nodes])
    mean = weights @ values
    per_node = values.T @ (nodes * weights[:, None])
    misses = values - mean - nodes @ per_node.T
    slopes = back_substitute(lower.T, (per_node * TRACE.reciprocal(deviations)).T).T
    return Regression(mean, slopes, symmetrised((misses.T * weights) @ misses))
