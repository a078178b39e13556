"""Generated code gives no answer for parameters that break the conditions of its formulas."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.numeric.function_programs import parameter_names
from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.from_sympy import Tracer, described
from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import InputError
from symlmg.fields.trace import TRACE, negate

#: The exported functions that give a control.
CONTROLLING = ("control", "mode", "step")
#: How many roundings a condition may be missed by.
SLACK = 16
CANDIDATES = 4000
SHOWN = 8


def _scaled(expr: Any) -> Any:
    """Of the same sign, with no coefficient above one: exact conditions hold integers too large for float32."""
    if expr.is_Mul:
        return sympy.Mul(*map(_scaled, expr.args))
    if expr.is_Pow and expr.exp.is_Integer:
        return _scaled(expr.base) ** expr.exp
    return expr / (max(abs(term.as_coeff_Mul()[0]) for term in sympy.Add.make_args(expr)) or 1)


def _breach(condition: Any, slack: float) -> Any:
    """Where a condition plainly fails. Rounding decides nothing, and on the boundary a formula gives its limit."""
    if isinstance(condition, sympy.And | sympy.Or):
        opposite = sympy.Or if isinstance(condition, sympy.And) else sympy.And
        return opposite(*(_breach(part, slack) for part in condition.args))
    if not isinstance(condition, sympy.Ge | sympy.Gt | sympy.Le | sympy.Lt):
        return sympy.false if isinstance(condition, sympy.Ne) else sympy.Not(condition)
    margin = _scaled(condition.gts - condition.lts)
    sizes = [sympy.Abs(term, evaluate=False) for term in margin.args] if margin.is_Add else []
    return sympy.Lt(margin, -slack * sympy.Add(*sizes), evaluate=False)


def _met(conditions: Sequence[Any], known: dict[Any, Any], dtype: str) -> Any:
    tracer, met = Tracer(known), True
    for condition in conditions:
        with suppress(InputError):  # One that cannot become code is still in the heading.
            met &= negate(tracer.holds(_breach(condition, SLACK * float(np.finfo(dtype).eps))))
    return met


def is_met(routine: Routine, conditions: Sequence[Any], parameters: Sequence[Any], dtype: str) -> Any:
    """Whether a routine's parameters meet the conditions, as a traced truth."""
    nodes = [routine.array(name)[()] for name in parameter_names(parameters)]
    return _met(conditions, dict(zip(parameters, nodes)), dtype)


def _resample(program: Program, conditions: Sequence[Any], parameters: Sequence[Any]) -> None:
    """Keep the sample values that meet the conditions, and replace the rest by the nearest in size that do."""
    names, rng = parameter_names(parameters), np.random.default_rng(0)
    usual = np.column_stack([program.samples[name] for name in names])
    shape = CANDIDATES, len(names)
    decades = np.linspace(0, 4, CANDIDATES)[:, None] * rng.standard_normal(shape)
    rows = np.vstack([usual, rng.choice([-1, 1], shape) * rng.uniform(0.5, 0.9, shape) * 10**decades])
    routine = Routine("met")
    met = _met(conditions, dict(zip(parameters, routine.array("row", len(names)))), "float64")
    runner = Runner(routine.returns(out=TRACE.where(met, 1.0, 0.0)))
    # Near a boundary the results are ill conditioned, which would say nothing about the code.
    kept = rows[np.all([runner(rows * scale) for scale in (1, 0.95, 1.05)], axis=0)]
    if len(kept):
        program.samples.update(zip(names, np.resize(kept, usual.shape).T))


def restrict(program: Program, conditions: Sequence[Any], parameters: Sequence[Any], dtype: str) -> None:
    """State the conditions, and make results NaN where one fails. A controller guards itself, in ``Options.begin``."""
    listed = "; ".join([*map(described, conditions[:SHOWN]), *["..."] * (len(conditions) > SHOWN)])
    program.heading.append(f"Conditions: {listed}. Where one fails, a control is the safe one and all else is NaN.")
    for routine in (function.routine for function in program.functions if function.routine.name not in CONTROLLING):
        met = is_met(routine, conditions, parameters, dtype)
        routine.returns(**{name: TRACE.where(met, output, np.nan) for name, output in routine.outputs.items()})
    _resample(program, conditions, parameters)


def with_signs(conditions: Sequence[Any], parameters: Sequence[Any]) -> tuple[Any, ...]:
    """The conditions, after the signs that the parameters were declared with."""
    signs = [sympy.Ge(p, 0, evaluate=False) for p in parameters if p.is_nonnegative]
    signs += [sympy.Le(p, 0, evaluate=False) for p in parameters if p.is_nonpositive]
    return tuple(dict.fromkeys([*signs, *conditions]))
