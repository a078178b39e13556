"""Formulas that are indexed by a step, which may be a symbol."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy

from symlmg.errors import InputError
from symlmg.inputs.reading import read_count
from symlmg.models.criteria import Criterion, FiniteHorizon, FirstExit, read_criterion
from symlmg.models.records import typeset

from .operands import read_number

TIME = sympy.Symbol("t")


def shown_step(steps: Any) -> Any:
    """The step whose formulas stand for all."""
    return None if steps is None else sympy.S.Zero if steps == 1 else TIME


def read_horizon(criterion: Criterion) -> tuple[Any, Any]:
    """The number of steps, or None if there is no end; and the discount."""
    if isinstance(read_criterion(criterion, any_horizon=True), FirstExit):
        raise InputError("FirstExit has no matrix formula; use FiniteHorizon, Discounted or AverageCost.")
    steps = criterion.steps if isinstance(criterion, FiniteHorizon) else None
    return steps, read_number(criterion.discount, "discount")


def read_time(t: Any, steps: Any, *, final: bool = False) -> Any:
    """A step before the end or, with ``final``, the end too. An endless problem has only one."""
    if steps is None:
        return None
    if t is None:
        raise InputError("t is missing; over a finite horizon, say which step.")
    if not (isinstance(t, sympy.Expr) and t.free_symbols):
        t = read_count(t, "t", least=-(2**62))
        t += steps + int(final) if t < 0 else 0
    if sympy.S(t).is_negative or sympy.S(steps + int(final) - t).is_nonpositive:
        raise StepError(f"t is {t}; there are formulas for t = 0 to {steps + int(final) - 1}.")
    return sympy.S(t)


class StepError(InputError, IndexError):
    """A step lies outside the horizon."""


def subscripted(stem: str, t: Any) -> str:
    return stem if t is None else f"{stem}_{{{str(t).replace(' ', '')}}}"


@dataclass(frozen=True, repr=False)
class Countdown:
    """A whole number of steps from the end, a formula is written out. Elsewhere it is in terms of the next step's."""

    formula_at: Callable[[Any], Any]
    steps: Any
    final: bool = False

    def __getitem__(self, t: Any) -> Any:
        return self.formula_at(read_time(t, self.steps, final=self.final))

    def __len__(self) -> int:
        return read_count(self.steps, "The number of steps") + self.final

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _steps_in_print(self) -> list[Any] | dict[str, Any]:
        return list(self) if self.steps in (0, 1, 2) else {f"[{TIME}]": self[TIME]}

    def _latex(self, printer: object) -> str:
        return typeset(self)

    def __repr__(self) -> str:
        return f"<matrix formulas for t = 0 to {self.steps + int(self.final) - 1}>"


def over_time(formula_at: Callable[[Any], Any], steps: Any, *, final: bool = False) -> Any:
    return formula_at(None) if steps is None else Countdown(formula_at, steps, final)
