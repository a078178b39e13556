"""The recursion through the steps that are plainly well posed, which in float64 are nearly all."""

from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import back_substitute, eliminate, symmetrised
from symlmg.fields.staging import staged
from symlmg.lq.riccati import CANCELLED

from .lq_stages import Stage, Stages
from .mending import STIFF

#: With more variables, BLAS does the work of a step faster than machine code of our own.
WIDEST_COMPILED = 64
#: Up to this many, the elimination is faster entry by entry than as loops.
WIDEST_UNROLLED = 18


class _Plan(NamedTuple):
    """What the code of a sweep is made for. It leaves out the work on parts that a problem does not have."""

    adversaries: int
    watchful: bool
    affine: bool
    noisy: bool
    discounted: bool


def plain_sweep(stages: Stages, last: int, gains: Array, values: Array, *, watchful: bool) -> int:
    """Go back from step ``last``. Returns the first step that needs more care, or -1.

    With ``watchful``, so does any step that may lose digits.
    """
    seconds = 1.5e-4 * (last + 1) if stages.F.shape[2] <= WIDEST_COMPILED else 0.0
    affine = (
        stages.scaled is not None or stages.F[:, 1:, 0].any() or stages.H[:, 0].any() or values[last + 1, 0, 1:].any()
    )
    plan = _Plan(stages.adversaries, watchful, bool(affine), bool(stages.W.any()), bool(stages.discount != 1))
    return int(_SWEEP(FLOAT, stages, last, gains, values, seconds=seconds, plan=plan))


@staged
def _at(stack: Any, t: int) -> Any:
    return None if stack is None else stack[min(t, len(stack) - 1)]


@staged
def _sweep(field: Field, stages: Stages, last: int, gains: Array, values: Array, *, plan: _Plan) -> int:
    first = 0 if plan.affine else 1
    size, mul = values.shape[1] - first, field.matmul
    for t in range(last, -1, -1):
        F, H = _at(stages.F, t), _at(stages.H, t)
        V = values[t + 1] * stages.discount if plan.discounted else values[t + 1]
        W: Any = _at(stages.W, t) if plan.noisy else None
        stage = Stage(F, H, W, _at(stages.scaled, t), _at(stages.risks, t))
        H, V, constant, risk_pivots = stage.without_noise(V, field)
        if not plan.affine:
            gains[t, :, 0] = 0.0
            values[t, 0] = 0.0
            values[t, :, 0] = 0.0
            constant = constant + V[0, 0]
        F, H, V = F[first:, first:], H[first:, first:], V[first:, first:]
        M = H + mul(F.T, mul(V, F))
        M = np.asarray(M) if len(M) <= WIDEST_UNROLLED else M
        pivots, upper, pulls = eliminate(M[size:, size:], M[size:, :size])
        steps = pulls * (1 / pivots)[:, None]
        gains[t, :, first:] = back_substitute(upper, steps)
        value = M[:size, :size] - mul(pulls.T, steps)
        values[t, first:, first:] = symmetrised(value)
        values[t, 0, 0] += constant
        doubts = _doubts(field, F, H, V, M, value, pivots, plan) + _failed(field, field.is_finite(values[t, 0, 0]))
        for pivot in risk_pivots:
            doubts = doubts + _failed(field, field.less(CANCELLED, pivot) & field.less(pivot, 1 / CANCELLED))
        if doubts != 0:
            return t
    return -1


def _doubts(field: Field, F: Array, H: Array, V: Array, M: Array, value: Array, pivots: Array, plan: _Plan) -> Any:
    """How many signs there are that a step is ill posed or has lost digits."""
    size = len(V)
    x = slice(int(plan.affine), size)
    prices, moves = abs(np.diagonal(H)[size:]), F[x, size:]
    parts = prices + abs(np.diagonal(V)[x]) @ (moves * moves)
    signs = np.where(np.arange(len(pivots)) < plan.adversaries, -1, 1)
    least = (CANCELLED if plan.watchful else 1e-10) * (parts + abs(np.diagonal(M)[size:]))
    left = abs(np.diagonal(value)[x])
    doubts = _failed(field, field.less(least, pivots * signs)) + _failed(field, field.is_finite(left.sum()))
    if plan.watchful:
        lost = field.less(left, CANCELLED * abs(np.diagonal(M)[x]))
        cheap = field.less(0, prices) & field.less(STIFF * prices, parts)
        doubts = doubts + field.where(lost, 1.0, 0.0).sum() + field.where(cheap, 1.0, 0.0).sum()
    return doubts


def _failed(field: Field, checks: Any) -> Any:
    return np.sum(field.where(checks, 0.0, 1.0))


_SWEEP = Kernel(_sweep, lengths=["stages", "gains", "values"])
