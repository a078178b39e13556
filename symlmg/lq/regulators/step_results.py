"""A regulator's stacks of field elements, as users index them."""

from functools import partial
from typing import Any

import numpy as np

from symlmg.fields import Array, Field
from symlmg.fields.base import elementwise
from symlmg.models.records import Timeline

from .lq_problem import LQProblem


def as_indexed(problem: LQProblem, field: Field, stack: Array, infinite: dict[int, Array] | None = None) -> Any:
    """Formulas are written out only when they are asked for.

    ``infinite`` holds, for some steps, entries that are multiplied by infinity and added.
    """
    if problem.steps is None:
        return field.result(stack[0])
    if field.exact:
        return Timeline(partial(_formula_at, field, stack, infinite or {}), len(stack), "formulas")
    if infinite:
        stack = stack.copy()
        for t, part in infinite.items():
            stack[t] = np.where(part > 0, np.inf, np.where(part < 0, -np.inf, stack[t]))
    return field.result(stack)


def _formula_at(field: Field, stack: Array, infinite: dict[int, Array], t: int) -> Any:
    if t not in infinite:
        return field.result(stack[t])
    import sympy

    def entry(finite: Any, huge: Any) -> Any:
        return finite if huge == 0 else huge * sympy.oo

    entries = elementwise(entry, field.restore(stack[t]), field.restore(infinite[t]))
    return sympy.ImmutableMatrix(entries) if entries.ndim else entries[()]
