"""Results that take a time which is a symbol."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from symlmg.errors import InputError
from symlmg.fields import symbols_in
from symlmg.inputs.reading import read_count
from symlmg.models.criteria import MOST_STEPS, read_whole_formula
from symlmg.models.records import Timeline

Item = TypeVar("Item")


class StepFormulas(Timeline[Item]):
    """A result for each step. Index it by a whole number, or by an expression such as ``t`` or ``T - 1``."""

    def __init__(self, known: Timeline[Item] | None, formula: Callable[[Any], Item], last: Any) -> None:
        self._known, self._formula, self._last = known, formula, last

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._known, self._formula, self._last)

    def _each(self) -> Timeline[Item]:
        if self._known is None:
            raise InputError(f"These run from t = 0 to {self._last}; index them by t, or call subs on the solution.")
        return self._known

    def __len__(self) -> int:
        return len(self._each())

    def __iter__(self) -> Iterator[Item]:
        return iter(self._each())

    def __repr__(self) -> str:
        return f"<formulas for t = 0 to {self._last}>" if self._known is None else repr(self._known)

    def _steps_in_print(self) -> Timeline[Item] | dict[str, Item]:
        if self._known is not None:
            return self._known
        t = time_symbol(frozenset())
        t = time_symbol(symbols_in(self[t]) - {t})
        return {f"[{t}]": self[t]}

    def _repr_latex_(self) -> str:
        import sympy

        return rf"$\text{{formulas for }} t = 0, \dots, {sympy.latex(self._last)}$"

    def __getitem__(self, t: Any) -> Any:
        if isinstance(t, slice) or (self._known is not None and not symbols_in(t)):
            return self._each()[t]
        if symbols_in(t):
            t = read_whole_formula(t, "t")
        elif (t := read_count(t, "t", least=-MOST_STEPS)) < 0:
            t += self._last + 1
        if (self._last - t).is_negative:
            raise IndexError(f"t is {t}; there are formulas for t = 0 to {self._last}.")
        return self._formula(t)


def time_symbol(taken: frozenset[Any]) -> Any:
    """``t``, unless the problem has a symbol of that name."""
    import sympy

    names = set(map(str, taken))
    return sympy.Symbol(
        next(name for count in range(len(names) + 1) if (name := "t" + "'" * count) not in names), integer=True
    )
