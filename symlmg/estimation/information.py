"""The information filter, which can start from no information at all.

It is the Kalman filter from an infinite prior. The information comes from that filter's factors, so it may be zero in
one direction and infinite in another.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import FLOAT, Array
from symlmg.fields.linalg import symmetrised
from symlmg.inputs.types import FieldChoice, Numbers
from symlmg.models.linear import LinearSystem
from symlmg.models.protocols import ForeignSystem

from .covariance_factors import forward_substitute
from .diffuse import infinities
from .estimates import FilterResult
from .filter_problem import FilterProblem
from .kalman_passes import Pass
from .readings import read_observed


@dataclass(frozen=True, eq=False, repr=False)
class InformationEstimates(FilterResult):
    """``information[t]`` is the inverse covariance, and ``information_vector[t]`` that times the mean.

    Their entries are infinite where the state is known exactly. ``mean`` and ``cov`` are NaN for as long as the
    readings leave some direction open, and are floats unless they hold symbols.
    """

    information: Array
    information_vector: Array
    mean: Array
    cov: Array

    def _shown(self) -> list[tuple[str, Any]]:
        return super()._shown()[:2]

    @classmethod
    def of(cls, problem: FilterProblem) -> Self:
        found, n = problem.run("factors"), problem.system.dim
        if found.contradictions is not None:
            raise IllPosedError(
                "y is impossible under this model: a reading with no variance differs from its prediction. Give the "
                "system or its sensors some noise."
            )
        field, width, history = found.arithmetic.field, found.start.width, found.history
        variances = history.factors.diagonal(0, -2, -1)[..., :n]
        is_open = width.leading(variances, field)[1]
        with np.errstate(all="ignore"):
            matrices, vectors = _information(found, n, variances, is_open)
        means, covs = field.restore(width.limit(history.means[..., :n], field)), history.covs[..., :n, :n]
        means = np.where(unknown := np.asarray(is_open.any(axis=-1, keepdims=True)), np.nan, means)
        covs = np.where(unknown[..., None], np.nan, field.restore(width.limit(covs, field)))
        rounded = problem if problem.free_symbols else replace(problem, field=FLOAT)
        return cls(
            problem.result(matrices, 2),
            problem.result(vectors, 1),
            rounded.result(means, 1),
            rounded.result(covs, 2),
            conditions=problem.conditions(found, variances),
            problem=problem,
        )


def _information(found: Pass, n: int, variances: Array, is_open: Array) -> tuple[Array, Array]:
    """The information matrices and vectors, as the user's kind of number."""
    arithmetic, width, means = found.arithmetic, found.start.width, found.history.means[..., :n]
    field = arithmetic.field
    factors = np.broadcast_to(found.history.factors[..., :n, :n], (*means.shape, n))
    rows = forward_substitute(
        factors, np.concatenate([np.broadcast_to(field.eye(n), factors.shape), means[..., None]], -1)
    )
    weights = np.where(is_open, field.zero, arithmetic.reciprocal(variances))
    both = np.array(field.restore(width.limit(rows[..., :n].mT * weights[..., None, :] @ rows, field)))
    if (certain := ~arithmetic.has_variance(variances)).any():
        infinite = width.limit(np.where(certain[..., None, :], rows[..., :n].mT, field.zero) @ rows, field)
        both[infinite != 0] = infinities(infinite[infinite != 0], field)
    both[both != both] = np.inf
    return symmetrised(both[..., :n]), both[..., n]


def information_filter(
    system: LinearSystem | ForeignSystem,
    y: Numbers,
    *,
    information: Numbers | None = None,
    mean: Numbers | None = None,
    controls: Numbers | None = None,
    field: FieldChoice = None,
) -> InformationEstimates:
    """Filter in terms of inverse covariances.

    The prior has the ``(n, n)`` ``information``, which may be singular, and the ``(n,)`` ``mean``. Both are zero by
    default. ``system``, ``y``, ``controls`` and ``field`` are as in ``kalman_filter``.

    >>> import symlmg as sl
    >>> sl.information_filter(sl.LinearSystem(1, C=1, sensor_noise=2), [3, 5]).information.ravel()
    array([0.5, 1. ])
    """
    system = read_observed(system, correlated=True)
    mean = np.zeros(system.dim, int) if mean is None else mean
    return InformationEstimates.of(FilterProblem.read(system, y, mean, np.inf, controls, field, information))
