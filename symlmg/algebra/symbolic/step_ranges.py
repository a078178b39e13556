"""A sum, and a condition, over a number of steps that is a symbol. Each writes itself out once that number is known.

SymPy's own numerical value of a ``Sum`` stops at the first tiny term, which under a discount may be the very first.
"""

from typing import Any

import sympy
from sympy.logic.boolalg import Boolean

from symlmg.errors import LimitError

MOST_STEPS = 100_000


def _each(expr: Any, index: Any, first: Any, last: Any) -> list[Any]:
    if last - first >= MOST_STEPS:
        raise LimitError(
            f"{int(last - first + 1):,} steps pass the limit of {MOST_STEPS:,} for a formula; use subs on the result."
        )
    return [expr.xreplace({index: first + step}) for step in range(int(last - first + 1))]


def is_whole(number: Any) -> bool:
    return bool(number.is_Integer or (number.is_Float and float(number).is_integer()))


class StepSum(sympy.Sum):
    """A ``Sum``, whose outermost range is the last."""

    def __new__(cls, term: Any, *limits: Any) -> Any:
        index, first, last = map(sympy.sympify, limits[-1])
        if is_whole(last - first):
            return sympy.Add(*_each(cls(term, *limits[:-1]) if limits[1:] else term, index, first, last))
        return super().__new__(cls, term, *limits)


class AtEachStep(Boolean):
    """The condition holds for each whole index from the first to the last."""

    def __new__(cls, condition: Any, limits: Any) -> Any:
        index, first, last = map(sympy.sympify, limits)
        if is_whole(last - first):
            try:
                return sympy.And(*_each(condition, index, first, last))
            except TypeError:  # Some step has no real value.
                return sympy.false
        return super().__new__(cls, sympy.sympify(condition), sympy.Tuple(index, first, last))

    @property
    def bound_symbols(self) -> list[Any]:
        return [self.args[1][0]]

    @property
    def free_symbols(self) -> set[Any]:
        return (self.args[0].free_symbols | self.args[1].free_symbols) - {self.args[1][0]}

    def _sympystr(self, printer: Any) -> str:
        return "{} for {} = {} to {}".format(*map(printer._print, (self.args[0], *self.args[1])))

    def _latex(self, printer: Any) -> str:
        return r"{} \text{{ for }} {} = {}, \dots, {}".format(*map(printer._print, (self.args[0], *self.args[1])))
