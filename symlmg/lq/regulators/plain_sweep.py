"""The recursion through the steps that are plainly well posed, which in float64 are nearly all."""

from typing import Any

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import back_substitute, eliminate, symmetrised
from symlmg.fields.staging import staged
from symlmg.lq.riccati import CANCELLED

from .lq_stages import Stage, Stages
from .mending import STIFF

#: With more variables, BLAS does the work of a step faster than machine code of our own.
WIDEST_COMPILED = 48


def plain_sweep(stages: Stages, last: int, gains: Array, values: Array, *, watchful: bool) -> int:
    """Go back from step ``last``. Returns the first step that needs more care, or -1.

    With ``watchful``, so does any step that may lose digits.
    """
    seconds = 1.5e-4 * (last + 1) if stages.F.shape[2] <= WIDEST_COMPILED else 0.0
    settings = {"adversaries": stages.adversaries, "watchful": watchful}
    return int(_SWEEP(FLOAT, stages, last, gains, values, seconds=seconds, **settings))


@staged
def _at(stack: Any, t: int) -> Any:
    return None if stack is None else stack[min(t, len(stack) - 1)]


@staged
def _sweep(
    field: Field, stages: Stages, last: int, gains: Array, values: Array, *, adversaries: int, watchful: bool
) -> int:
    size = values.shape[1]
    for t in range(last, -1, -1):
        F, H = _at(stages.F, t), _at(stages.H, t)
        stage = Stage(F, H, _at(stages.W, t), _at(stages.scaled, t), _at(stages.risks, t))
        V = values[t + 1] * stages.discount
        M, risk_pivots = stage.form(V, field)
        pivots, upper, pulls = eliminate(M[size:, size:], M[size:, :size])
        steps = pulls * (1 / pivots)[:, None]
        gains[t] = back_substitute(upper, steps)
        values[t] = symmetrised(M[:size, :size] - field.matmul(pulls.T, steps))
        doubts = _doubts(field, stage, V, M, values[t], pivots, adversaries, watchful)
        for pivot in risk_pivots:
            doubts = doubts + _failed(field, field.less(CANCELLED, pivot) & field.less(pivot, 1 / CANCELLED))
        if doubts != 0:
            return t
    return -1


def _doubts(
    field: Field, stage: Stage, V: Array, M: Array, value: Array, pivots: Array, adversaries: int, watchful: bool
) -> Any:
    """How many signs there are that a step is ill posed or has lost digits."""
    size = len(V)
    prices, moves = abs(np.diagonal(stage.H)[size:]), stage.F[1:, size:]
    parts = prices + abs(np.diagonal(V)[1:]) @ (moves * moves)
    signs = np.where(np.arange(len(pivots)) < adversaries, -1, 1)
    least = (CANCELLED if watchful else 1e-10) * (parts + abs(np.diagonal(M)[size:]))
    left = abs(np.diagonal(value))
    doubts = _failed(field, field.less(least, pivots * signs)) + _failed(field, field.less(left.sum(), np.inf))
    if watchful:
        lost = field.less(left[1:], CANCELLED * abs(np.diagonal(M)[1:size]))
        cheap = field.less(0, prices) & field.less(STIFF * prices, parts)
        doubts = doubts + field.where(lost, 1.0, 0.0).sum() + field.where(cheap, 1.0, 0.0).sum()
    return doubts


def _failed(field: Field, checks: Any) -> Any:
    return field.where(checks, 0.0, 1.0).sum()


_SWEEP = Kernel(_sweep, lengths=["stages", "gains", "values"])
