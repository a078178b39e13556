"""What fixes the compiled code of a problem in SymPy expressions. All its other numbers are data."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import sympy

from symlmg.algebra.numeric.term_tables import Layout
from symlmg.codegen.cache import digest

from .constraints import Constraint

SMOOTH = (sympy.Add, sympy.Mul, sympy.exp, sympy.log, sympy.sin, sympy.cos, sympy.tan, sympy.tanh, sympy.atan)


class Structure(NamedTuple):
    x: tuple[Any, ...]
    u: tuple[Any, ...]
    #: ``NonlinearSystem.formulas``, or None when ``[drift, A, B]`` is data.
    formulas: Any
    #: The forms that the running cost takes, with placeholders for the numbers that differ between steps.
    running: tuple[Any, ...]
    final: Any
    placeholders: int
    has_effort: bool
    limited: bool
    layouts: tuple[Layout, ...]
    constraints: tuple[Constraint, ...] = ()
    final_constraints: tuple[Constraint, ...] = ()
    #: More expressions whose symbols are parameters, for a model that builds on this one.
    others: tuple[Any, ...] = ()

    def without_constraints(self) -> "Structure":
        """Their parameters keep their columns."""
        excesses = (constraint.excess for constraint in self.constraints + self.final_constraints)
        return self._replace(constraints=(), final_constraints=(), others=(*self.others, *excesses))


@cache
def placeholder(index: int) -> Any:
    return sympy.Dummy(f"c{index}", dummy_index=index)


def summary(expressions: Sequence[Any], symbols: Sequence[Any]) -> tuple[str, bool]:
    """A digest that is the same in every process, and whether the expressions are smooth for certain.

    Symbols go by their place in ``symbols``. Shared parts are visited once.
    """
    places = {symbol: i for i, symbol in enumerate(symbols)}
    lines: list[Any] = [sorted(symbol.assumptions0.items()) for symbol in symbols]
    pending, is_smooth = list(expressions), True
    while pending:
        if (top := pending[-1]) in places:
            pending.pop()
        elif missing := [arg for arg in top.args if arg not in places]:
            pending += missing
        else:
            places[pending.pop()] = len(lines)
            if top.is_Float:
                lines.append(top._mpf_)
            elif top.args:
                lines.append((type(top).__module__, type(top).__name__, [places[arg] for arg in top.args]))
                is_smooth &= isinstance(top, SMOOTH) or (top.is_Pow and top.exp.is_Integer)
            else:
                lines.append(sympy.srepr(top))
    return digest(lines, [places[expression] for expression in expressions]), is_smooth
