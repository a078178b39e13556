"""Float64 values written about their own minima, where those lie far from the references.

About a distant point, a value's constant is a small difference of huge parts. Its curvature and its gain are sound, so
the constant is summed again from what each step costs at the minimum, which cancels nothing.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.lq.equations.seen_subspace import View, narrow_view, prices_differences

from .lq_problem import LQProblem
from .lq_stages import averaged

#: How many times a bound on rounding must be beaten before the new sum replaces the old.
MARGIN = 1e3


class Centred(NamedTuple):
    """The value at step ``t`` is ``X' forms[t] X / 2`` for ``X = [1, x - centres[t]]``, or with the only centre."""

    centres: Array
    forms: Array


def recentred(problem: LQProblem, gains: Array, values: Array) -> Centred:
    """``values`` are about the references. With no discount and no end, the constant stands for the average cost."""
    references, stages = problem.references(FLOAT)[0], problem.stages(FLOAT)
    finite, discount = problem.steps is not None, float(stages.discount)
    average, hints = not finite and discount == 1, problem.final_centre() - references
    with np.errstate(all="ignore"):
        offsets = _rest_point(stages.F[0], gains[0]) if average else _minima(values, hints)
        offsets = (references + offsets) - references
        forms = _shifted(values, offsets)
        if finite:
            forms[-1] = problem.final_form(FLOAT, references[-1] + offsets[-1])
        now, following = (slice(-1), slice(1, None)) if finite else (slice(None), slice(None))
        X = np.insert(offsets[now], 0, 1, axis=1)
        z = np.hstack([X, -_applied(gains, X)])
        gap, reach = (_applied(F, point)[:, 1:] for F, point in ((stages.F, z), (abs(stages.F), abs(z))))
        gap = gap - offsets[following]
        risks = None if stages.risks is None else stages.risks[:, None, None] * discount
        bare = forms[following].copy()
        bare[:, 0, 0] = 0
        bare, noise_costs, _ = averaged(stages.W, risks, bare, FLOAT)
        S, slopes = bare[:, 1:, 1:], bare[:, 1:, 0]
        noise_costs = noise_costs + bare[:, 0, 0]
        for scaled in () if stages.scaled is None else stages.scaled.swapaxes(0, 1):
            noise_costs = noise_costs + _square(S, _applied(scaled, z)[:, 1:])
        ahead = _square(S, gap) + 2 * (slopes * gap).sum(axis=1) + noise_costs
        slope_sizes = abs(values[following, 1:, 0]) + _applied(abs(S), abs(offsets[following]) + abs(gap))
        rounding = (slope_sizes * abs(gap)).sum(axis=1) + FLOAT.epsilon * _square(abs(S), reach) + abs(ahead)
        costs, sizes = _square(stages.H, z) + discount * ahead, _square(abs(stages.H), abs(z)) + discount * rounding
        if finite:
            costs, sizes = _summed(costs, forms[-1, 0, 0], discount), _summed(sizes, abs(forms[-1, 0, 0]), discount)
        elif not average:
            costs, sizes = costs / (1 - discount), sizes / (1 - discount)
        old, depths = (values[:, 0, 0], 0) if average else (forms[:, 0, 0], _square(values[:, 1:, 1:], offsets))
        better = np.maximum(depths, abs(old - costs) / FLOAT.epsilon) > MARGIN * sizes
    forms[:, 0, 0] = costs
    if not (better := better & np.isfinite(forms).all(axis=(1, 2))).any():
        return Centred(references, values)
    return Centred(references + np.where(better[:, None], offsets, 0), np.where(better[:, None, None], forms, values))


def constants_at(centred: Centred, points: Array) -> Array:
    """Twice the value at one point for each step."""
    return _square(centred.forms, np.insert(points - centred.centres, 0, 1, axis=1))


def value_view(problem: LQProblem, gains: Array) -> View | None:
    """The differences on which alone the values depend, if any. Written in those, they keep their digits far out."""
    Q, A = FLOAT.array(problem.Q), FLOAT.array(problem.system.A)
    if Q.ndim > 2 or A.ndim > 2 or problem.forced is not None or not prices_differences(Q):
        return None
    x = slice(1, 1 + len(A))
    rows = np.vstack([*problem.stages(FLOAT).H[..., x], problem.final_form(FLOAT)[:, x]])
    view = narrow_view(rows, [A, *(form[:, x] for form in problem.system.scaled_forms(FLOAT))], FLOAT)
    if not view or not view.mixes:
        return None
    # A mode that the cost never sees may still have to be stabilised, at a price.
    K, kept = gains[..., x], view.back @ view.into
    return view if (abs(K @ kept - K) <= 1e-11 * (abs(K) @ abs(kept) + abs(K))).all() else None


def graded_form(value: Array, offset: Array, fine: Field) -> tuple[Array, Array]:
    """Combinations of the states that part a precise value's stiff directions from its soft, and its form in those.

    The form is about ``offset``. It is exact for the combinations as they are rounded, so rounding it loses nothing.
    """
    rest, into = value[1:, 1:], np.eye(len(offset))
    left = list(range(len(offset)))
    while left and rest[i := left[fine.pivot(np.diagonal(rest)[left])], i] != 0:
        left.remove(i)
        into[i, left] = rest[i, left] / rest[i, i]
        rest = fine.cancel(rest, np.outer(rest[i], rest[i] / rest[i, i]))
    change = fine.eye(len(value))
    change[1:, 0], change[1:, 1:] = fine.array(offset), fine.solve(fine.array(into), fine.eye(len(into)))
    return into, (change.T @ value @ change).astype(float)


def _minima(values: Array, hints: Array) -> Array:
    """Where a value is flat, the minimum stays at zero or at the hint, whichever costs less."""
    S, slopes = values[:, 1:, 1:], values[:, 1:, 0]
    starts = np.where((_square(S, hints) + 2 * (slopes * hints).sum(axis=1) < 0)[:, None], hints, 0)
    units = FLOAT.reciprocal(np.sqrt(abs(np.diagonal(S, axis1=1, axis2=2))))
    scaled = np.nan_to_num(S * units[:, None] * units[..., None]).clip(-1e100, 1e100)
    inverse = np.linalg.pinv(scaled, rcond=1e-12, hermitian=True)
    offsets = starts - units * _applied(inverse, units * (slopes + _applied(S, starts)))
    # A minimum far along a nearly flat valley would spoil the value at the reference.
    return np.where((_square(abs(S), abs(offsets)) <= MARGIN * abs(_square(S, offsets)))[:, None], offsets, starts)


def _rest_point(F: Array, gain: Array) -> Array:
    """Where the closed loop settles, and a step costs the average."""
    closed = (F[:, : len(F)] - F[:, len(F) :] @ gain)[1:]
    try:
        return np.linalg.solve(np.eye(len(closed)) - closed[:, 1:], closed[:, 0])[None]
    except np.linalg.LinAlgError:
        return np.zeros((1, len(closed)))


def _shifted(values: Array, offsets: Array) -> Array:
    forms, X = values.copy(), np.insert(offsets, 0, 1, axis=1)
    forms[:, 0] = forms[:, :, 0] = _applied(values, X)
    forms[:, 0, 0] = _square(values, X)
    return forms


def _summed(costs: Array, final: float, discount: float) -> Array:
    return np.array([*accumulate(costs[::-1].tolist(), lambda rest, cost: cost + discount * rest, initial=final)])[::-1]


def _applied(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


def _square(forms: Array, vectors: Array) -> Array:
    return (_applied(forms, vectors) * vectors).sum(axis=1)
