"""The information filter, which can start from no information at all.

While the readings leave some directions open, the state is ``mean + N a + U e`` with nothing known of ``a``. A reading
that depends on ``a`` serves only to eliminate one of its entries. Once none is left, the Kalman filter takes over. The
information comes from the factors, so it may be zero in one direction and infinite in another.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.gausspoly import FieldName
from symlmg.errors import IllPosedError
from symlmg.fields import Array, Field, choose_field, symbols_in
from symlmg.inputs.matrices import read_covariance
from symlmg.inputs.reading import read_vector

from .covariance_factors import (
    Arithmetic,
    conditioned,
    covariance_of,
    forward_substitute,
    precision,
    roots,
    triangularised,
    unpack,
)
from .estimates import Call, Solved, conditions_for
from .kalman_passes import TINY, Start, run_filter
from .kalman_steps import joint_forms, predicted_factor
from .readings import Stacks, given, model_stacks, read_controls, read_observed, read_series, split_missing


@dataclass(frozen=True, eq=False, repr=False)
class InformationEstimates(Solved):
    """``information[t]`` is the inverse covariance, and ``information_vector[t]`` that times the mean.

    Their entries are infinite where the state is known exactly. ``mean`` and ``cov`` are NaN for as long as the
    readings leave some direction open, and are floats unless they hold symbols.
    """

    information: Any
    information_vector: Any
    mean: Any
    cov: Any

    def _shown(self) -> list[tuple[str, Any]]:
        return super()._shown()[:2]


class Open(NamedTuple):
    """A belief in which the columns of ``flat`` are open directions."""

    flat: Array
    mean: Array
    factor: Array
    #: Takes a state to the point that stands for all those that differ from it in open directions.
    projection: Array


def information_filter(
    system: Any, y: Any, *, information: Any = None, mean: Any = None, controls: Any = None, field: FieldName = None
) -> InformationEstimates:
    """Filter in terms of inverse covariances. The prior's ``information`` may be singular, and is zero by default.

    >>> import symlmg as sl
    >>> sl.information_filter(sl.LinearSystem(1, C=1, sensor_noise=2), [3, 5]).information.ravel()
    array([0.5, 1. ])
    """
    return _solve(system, y, information, mean, controls, field)


def _solve(system: Any, y: Any, information: Any, mean: Any, controls: Any, choice: FieldName) -> InformationEstimates:
    system = read_observed(system)
    n, p = system.dim, system.C.shape[-2]
    y, controls = read_series(y, "y", p, allow="nan"), read_controls(controls, system)
    information = read_covariance(np.zeros((n, n), int) if information is None else information, "information", n)
    mean = read_vector(np.zeros(n, int) if mean is None else mean, "mean", n)
    field = choose_field(system, given(y), information, mean, controls, field=choice)
    stacks, inverse = model_stacks(system, len(y), controls, field), field.array(information)
    epsilon = precision(field, stacks.A, stacks.W, stacks.C, stacks.V, inverse) if field.exact else field.epsilon
    arithmetic = Arithmetic.of(field, epsilon, noise_free=True, tiny=TINY if field.dtype is not object else 0)
    with np.errstate(all="ignore"):
        beliefs = _while_open(arithmetic, stacks, y, _prior(arithmetic, inverse, field.array(mean)))
        means, covs, factors = _filtered(stacks, y, beliefs, field)
        matrices, vectors = _information(arithmetic, means, factors, [belief.projection for belief in beliefs])
    symbolic = field.exact and bool(symbols_in(system, y, information, mean, controls))
    means, covs = (np.array(field.restore(part), dtype=object if symbolic else float) for part in (means, covs))
    still_open = sum(belief.flat.size > 0 for belief in beliefs)
    means[:still_open] = covs[:still_open] = np.nan
    return InformationEstimates(
        _result(matrices, field),
        _result(vectors, field),
        *(_result(part, field) if symbolic else part for part in (means, covs)),
        conditions=conditions_for(system, information, np.diagonal(factors, axis1=1, axis2=2), field),
        call=Call.of(field, _solve, system, y, information, mean, controls),
    )


def _result(stack: Array, field: Field) -> Any:
    """``stack`` holds the user's kind of number already, and infinities."""
    if not field.exact:
        return stack
    import sympy

    return tuple(map(sympy.ImmutableMatrix, stack))


def _prior(arithmetic: Arithmetic, information: Array, mean: Array) -> Open:
    """The prior's information is that of some readings of the state."""
    field, n = arithmetic.field, len(mean)
    nothing = Open(field.eye(n), mean, field.zeros((n, n)), field.zeros((n, n)))
    root = roots(arithmetic, information[None])[0]
    if not (seen := arithmetic.has_variance(root[n])).any():
        return nothing
    C, V = root[:n].T, np.vstack([field.eye(n), arithmetic.reciprocal(root[n])])
    return _updated(arithmetic, nothing, C, V, C @ mean, seen)


def _while_open(arithmetic: Arithmetic, stacks: Stacks, y: Array, belief: Open) -> list[Open]:
    """The beliefs up to the first that leaves no direction open."""
    values, present = split_missing(y, arithmetic.field)
    model = stacks._replace(W=roots(arithmetic, stacks.W), V=roots(arithmetic, stacks.V))
    beliefs = []
    for t in range(len(y)):
        if t:
            A, W, shift = (stack[0] for stack in model.since(t - 1)[:3])
            flat, factor = arithmetic.product(A, belief.flat)[0], predicted_factor(arithmetic, A, W, belief.factor)
            belief = belief._replace(flat=flat, mean=A @ belief.mean + shift, factor=factor)
        C, V = (stack[0] for stack in model.since(t)[3:])
        beliefs.append(belief := _updated(arithmetic, belief, C, V, values[t], present[t]))
        if not belief.flat.size:
            break
    return beliefs


def _eliminated(arithmetic: Arithmetic, rows: Array, sizes: Array, gain: Array, row: Array) -> tuple[Array, Array]:
    sizes = sizes + np.outer(arithmetic.size(gain), arithmetic.size(row))
    return arithmetic.cleaned(rows - np.outer(gain, row), sizes), sizes


def _updated(arithmetic: Arithmetic, belief: Open, C: Array, V: Array, y: Array, seen: Array) -> Open:
    field, size, k = arithmetic.field, arithmetic.size, belief.flat.shape[1]
    forms, sizes, weights = joint_forms(arithmetic, C, V, *unpack(belief.factor, field))
    flat, flat_sizes = arithmetic.product(C, belief.flat)
    rows = np.hstack([np.vstack([flat, belief.flat]), forms])
    sizes = np.hstack([np.vstack([flat_sizes, size(belief.flat)]), sizes])
    means = np.concatenate([C @ belief.mean - y, belief.mean])
    levels = np.concatenate([size(C) @ size(belief.mean) + size(y), size(belief.mean)])
    for there in seen:
        row, miss, level = rows[0], means[:1], levels[:1]
        rows, sizes, means, levels = rows[1:], sizes[1:], means[1:], levels[1:]
        if not there:
            continue
        if (row[:k] != 0).any():
            j = field.pivot(row[:k])
            gain = rows[:, j] / row[j : j + 1]
            rows, sizes = _eliminated(arithmetic, rows, sizes, gain, row)
            rows[:, j] = field.zero
        else:
            found = conditioned(arithmetic, row[k:], rows[:, k:], sizes[:, k:], weights)
            rows[:, k:], sizes[:, k:], weights, gain, variance = found
            if variance[0] == 0 and _contradicts(arithmetic, miss, level, y):
                raise _impossible()
        means, levels = means - gain * miss, levels + size(gain) * level
    flat, projection = _independent(arithmetic, rows[:, :k])
    forms, sizes = arithmetic.product(projection, rows[:, k:])
    return Open(flat, projection @ means, triangularised(arithmetic, forms, weights, sizes), projection)


def _contradicts(arithmetic: Arithmetic, miss: Array, level: Array, y: Array) -> bool:
    field = arithmetic.field
    if not (epsilon := precision(field, y, miss) or arithmetic.epsilon):
        return bool(miss[0] != 0)
    return bool(abs(miss[0]) > field.element(float(epsilon) ** 0.75) * (level[0] + abs(y).min()))


def _impossible() -> IllPosedError:
    return IllPosedError(
        "y is impossible under this model: a reading with no variance differs from its prediction. Give the system "
        "or its sensors some noise."
    )


def _independent(arithmetic: Arithmetic, flat: Array) -> tuple[Array, Array]:
    """Independent columns with the same span, and a projection along them."""
    field, (n, k) = arithmetic.field, flat.shape
    work = np.hstack([flat, field.eye(n)])
    sizes, kept = arithmetic.size(work), []
    for j in range(k):
        if (work[:, j] != 0).any():
            i = field.pivot(work[:, j])
            kept.append(work[:, j] / work[i, j : j + 1])
            work, sizes = _eliminated(arithmetic, work, sizes, kept[-1], work[i])
            work[i] = field.zero
    return np.array(kept, dtype=field.dtype).reshape(-1, n).T, work[:, k:]


def _filtered(stacks: Stacks, y: Array, beliefs: list[Open], field: Field) -> tuple[Array, Array, Array]:
    """The means, covariances and factors of ``beliefs``, and of the Kalman filter after them."""
    n, t = stacks.A.shape[1], len(beliefs)
    means = np.array([belief.mean for belief in beliefs], dtype=field.dtype).reshape(t, n)
    factors = np.array([belief.factor for belief in beliefs], dtype=field.dtype).reshape(t, n, n)
    covs = covariance_of(*unpack(factors, field))
    if t == len(y):
        return means, covs, factors
    A, W, shift = (stack[0] for stack in stacks.since(t - 1)[:3])
    start = Start(A, W, shift, means[-1], factors[-1])
    rest = run_filter(stacks.since(t), y[t:], start, field, "factors")
    if len(rest.contradictions):
        raise _impossible()
    return np.vstack([means, rest.means]), np.vstack([covs, rest.covs]), np.vstack([factors, rest.factors])


def _information(arithmetic: Arithmetic, means: Array, factors: Array, projections: list[Array]) -> tuple[Array, Array]:
    """The information matrices and vectors, as the user's kind of number."""
    field, n = arithmetic.field, means.shape[1]
    rows = np.tile(field.eye(n), (len(means), 1, 1))
    rows[: len(projections)] = np.reshape(projections, (-1, n, n))
    rows = forward_substitute(factors, np.concatenate([rows, means[..., None]], axis=2))
    variances = np.diagonal(factors, axis1=1, axis2=2)
    both = np.array(field.restore(rows[..., :n].mT * arithmetic.reciprocal(variances)[:, None] @ rows))
    if (certain := ~arithmetic.has_variance(variances)).any():
        infinite = np.where(certain[:, None], rows[..., :n].mT, field.zero) @ rows
        places = infinite != 0
        both[places] = [-np.inf if field.sign(entry) == -1 else np.inf for entry in infinite[places]]
    both[both != both] = np.inf
    return np.triu(both[..., :n]) + np.triu(both[..., :n], 1).mT, both[..., n]
