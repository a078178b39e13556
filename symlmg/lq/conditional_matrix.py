"""A SymPy matrix that knows where it is valid."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import sympy

from symlmg.errors import InputError

from .conditions import Conditions


class ConditionalMatrix(sympy.ImmutableMatrix):
    """A matrix of formulas that hold under ``conditions``. Arithmetic on it gives plain matrices."""

    derive: Callable[[], Conditions]

    @classmethod
    def of(cls, matrix: Any, derive: Callable[[], Conditions]) -> "ConditionalMatrix":
        """The conditions can cost more than the matrix, so ``derive`` is called only when they are needed."""
        made = sympy.Basic.__new__(cls, *matrix.args)
        vars(made).update(vars(matrix), derive=derive)
        return made

    @classmethod
    def _fromrep(cls, rep: Any) -> Any:
        return sympy.ImmutableMatrix._fromrep(rep)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.of, (self.plain, self.derive)

    def __hash__(self) -> int:
        return hash(self.plain)

    @cached_property
    def plain(self) -> Any:
        return sympy.ImmutableMatrix(self.tolist())

    @cached_property
    def conditions(self) -> Conditions:
        return self.derive()

    @property
    def guarded(self) -> list[list[sympy.Expr]]:
        """The entries, each made NaN where a condition on their symbols fails."""
        holds = sympy.And(*(part for part in self.conditions if part.free_symbols <= self.free_symbols))
        return [[sympy.Piecewise((entry, holds), (sympy.nan, True)) for entry in row] for row in self.tolist()]

    def subs(self, *args: Any, **settings: Any) -> Any:
        """As in SymPy, but values that break a condition are refused."""
        args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
        remaining = tuple(condition.subs(*args, **settings) for condition in self.conditions)
        for condition, holds in zip(self.conditions, remaining):
            if holds is sympy.false:
                raise InputError(f"These values break the condition {condition}; choose values that meet it.")
        matrix = self.plain.subs(*args, **settings)
        remaining = tuple(condition for condition in remaining if condition.free_symbols)
        return self.of(matrix, partial(tuple, remaining)) if remaining else matrix

    def __repr__(self) -> str:
        return repr(self.plain) + (f" where {', '.join(map(str, self.conditions))}" if self.conditions else "")

    __str__ = __repr__

    def _latex(self, printer: Any) -> str:
        """Within a larger formula, it is only its entries."""
        where = r",\ ".join(map(sympy.latex, self.conditions)) if printer._print_level == 1 else ""
        return printer._print(self.plain) + (rf"\quad \text{{where }} {where}" if where else "")

    def _repr_latex_(self) -> str:
        return rf"$\displaystyle {sympy.latex(self)}$"
