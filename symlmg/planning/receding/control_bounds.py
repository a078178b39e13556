"""Constraints that bound one control act as its limits, so that they hold even in a step that breaks others."""

from functools import lru_cache
from typing import Any

import numpy as np
import sympy

from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.codegen.kernel import run_routine
from symlmg.fields import Array, Field
from symlmg.fields.staging import staged
from symlmg.fields.trace import TRACE, maximum, minimum
from symlmg.inputs.limits import read_limits
from symlmg.planning.problem_structure import Bound
from symlmg.planning.trajectories.differentiable import Differentiable

LOWER, UPPER = 0, 1


@lru_cache(maxsize=64)
def _bounds(model: Differentiable) -> list[tuple[int, int, Any]]:
    """For each: its side, its control, and its formula in the parameters."""
    structure, found = model.structure, []
    for excess, is_equality, _ in structure.constraints:
        for i, control in enumerate(structure.u):
            rest, term = excess.as_independent(*structure.x, *structure.u, as_Add=True)
            if (slope := term / control).is_number and slope.is_nonzero:
                sides = (LOWER, UPPER) if is_equality else (UPPER if slope > 0 else LOWER,)
                found += [(side, i, sympy.sympify(-rest / slope)) for side in sides]
    return found


def with_bounds_as_limits(problem: Bound) -> Bound:
    """With the bounds that are numbers. Those that contradict the limits remain constraints, and are reported so."""
    if not (bounds := _bounds(problem.model)):
        return problem
    own = read_limits(problem.limits, problem.model.m)
    limits = own.copy()
    for side, i, bound in bounds:
        if bound.is_number:
            limits[side, i] = (max, min)[side](limits[side, i], float(bound))
    limits = np.where(limits[LOWER] <= limits[UPPER], limits, own)
    limits.flags.writeable = False
    return problem.within(limits)


@lru_cache(maxsize=64)
def _limits_of_row(model: Differentiable) -> Routine:
    routine = Routine("limits")
    row, own = routine.array("row", model.width), routine.array("own", 2, model.m)
    tracer, limits = Tracer(dict(zip(model.symbols, row[2 * model.m :])), "constraints"), own.copy()
    for side, i, bound in _bounds(model):
        limits[side, i] = (maximum, minimum)[side](limits[side, i], tracer.number(bound))
    return routine.returns(limits=TRACE.where(TRACE.less(limits[UPPER], limits[LOWER]), own, limits).ravel())


@staged
def set_limits(field: Field, data: Array, own: Array, model: Differentiable) -> None:
    """Narrow the controller's ``own`` limits by the bounds at each time."""
    if _bounds(model):
        for t in range(len(data)):
            data[t, : 2 * model.m] = run_routine(field, _limits_of_row(model), data[t], own)[0]
