"""The four formulations, shared by every solver."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array, symbols_in
from symlmg.inputs.any_size import is_unsized
from symlmg.inputs.reading import is_function, read_array, read_count, read_scalar
from symlmg.inputs.types import Numbers, Scalar, StateFunction

from .records import Model

MOST_STEPS = 10_000_000


def _read_final(final: Any) -> Any:
    if final is None or is_function(final) or is_unsized(final):
        return final
    return read_array(final, "final", allow="inf")


def _read_steps(steps: Any) -> int:
    """``subs`` brings a float as SymPy's own."""
    return read_count(float(steps) if getattr(steps, "is_Float", False) else steps, "steps", most=MOST_STEPS)


def read_whole_formula(value: Any, name: str) -> Any:
    """An expression in symbols that stands for a number of steps."""
    formula = read_scalar(value, name).item()
    if formula.is_integer is False or formula.is_negative:
        raise InputError(
            f"{name} is {formula}, which cannot count steps; use Symbol(..., integer=True, positive=True)."
        )
    return formula


def _read_discount(value: Any, name: str, *, one: bool) -> Array:
    discount = read_scalar(value, name)
    number = discount.item()
    if getattr(number, "free_symbols", None):
        possible = not (number.is_negative or ((number - 1).is_positive if one else (number - 1).is_nonnegative))
    else:
        possible = 0 <= number <= 1 if one else 0 <= number < 1
    if not possible:
        remedy = "from 0 to 1" if one else "from 0 to below 1; for no discounting, use AverageCost()"
        raise InputError(f"{name} is {number}; give a number {remedy}.")
    return discount


@dataclass(frozen=True, eq=False, repr=False, init=False)
class FiniteHorizon(Model):
    """The sum of ``discount**t * cost(x_t)`` over ``t < steps``, plus ``discount**steps * final(x_steps)``.

    ``final`` takes the form of the solver's running cost: a function, a matrix or a table. ``steps`` may be an integer
    symbol, for the solvers that derive formulas.

    >>> import symlmg as sl
    >>> sl.lqr(sl.LinearSystem(1, 1), 0, 1, sl.FiniteHorizon(1, final=1)).K[0]
    array([[0.5]])
    """

    #: Only a solver that asks ``read_criterion`` for ``any_horizon`` meets a SymPy expression here.
    steps: int
    final: Any
    discount: Array

    def __init__(self, steps: Scalar, *, final: StateFunction | Numbers | None = None, discount: Scalar = 1) -> None:
        self._set(
            steps=read_whole_formula(steps, "steps") if symbols_in(steps) else _read_steps(steps),
            final=_read_final(final),
            discount=_read_discount(discount, "discount", one=True),
        )


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Discounted(Model):
    """The sum of ``gamma**t * cost(x_t)`` over all ``t``, for ``gamma`` from 0 to below 1.

    >>> import symlmg as sl
    >>> sl.Discounted(0.9)
    Discounted(gamma=0.9)
    """

    gamma: Array

    def __init__(self, gamma: Scalar) -> None:
        self._set(gamma=_read_discount(gamma, "gamma", one=False))

    @property
    def discount(self) -> Array:
        return self.gamma


@dataclass(frozen=True, eq=False, repr=False)
class AverageCost(Model):
    """The long-run cost per step. The value is the cost above that average, up to a constant.

    >>> import symlmg as sl
    >>> print(sl.lqr(sl.LinearSystem(0, 1, noise=4), 1, 1, sl.AverageCost()).average_cost)
    2.0
    """

    @property
    def discount(self) -> Array:
        return np.array(1)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class FirstExit(Model):
    """The cost until the first terminal state, plus ``final`` there.

    ``terminal`` holds indices or a mask; on a grid it may be a function of the points. ``final`` is a number, one
    for each state, or such a function.

    >>> import symlmg as sl
    >>> sl.FirstExit({3, 0}).terminal
    array([0, 3])
    """

    terminal: Any
    final: Any

    def __init__(
        self, terminal: StateFunction | Numbers | Set[int], *, final: StateFunction | Numbers | None = None
    ) -> None:
        if not callable(terminal):
            terminal = sorted(terminal) if isinstance(terminal, Set) else terminal
            checked = np.atleast_1d(read_array(terminal, "terminal"))
            if checked.dtype == object or (checked % 1).any():
                raise InputError("terminal must hold whole state indices, or a mask of True and False.")
            terminal = checked.astype(bool if np.asarray(terminal).dtype == bool else int)
        self._set(terminal=terminal, final=_read_final(final))
        super().__post_init__()

    @property
    def discount(self) -> Array:
        return np.array(1)


Criterion = FiniteHorizon | Discounted | AverageCost | FirstExit


def is_any_horizon(criterion: Any) -> bool:
    """Whether the number of steps is a symbol."""
    return isinstance(criterion, FiniteHorizon) and not isinstance(criterion.steps, int)


def require_known_horizon(criterion: Any, what: str = "This solver") -> None:
    if is_any_horizon(criterion):
        raise InputError(
            f"{what} needs a number of steps, but the horizon is {criterion.steps}; give FiniteHorizon a whole number, "
            "or give the symbol one with .subs({symbol: value})."
        )


def read_criterion(criterion: Any, *, any_horizon: bool = False) -> Criterion:
    if not any_horizon:
        require_known_horizon(criterion)
    if not isinstance(criterion, Criterion):
        raise InputError(
            f"criterion is {criterion!r}; give FiniteHorizon(steps), Discounted(gamma), AverageCost() or "
            "FirstExit(terminal)."
        )
    return criterion


def check_steps(criterion: Criterion, lengths: dict[str, int]) -> None:
    """Refuse time-varying inputs, given by name and length, that do not cover the horizon exactly."""
    for name, length in lengths.items():
        if not isinstance(criterion, FiniteHorizon):
            raise InputError(f"{name} varies in time; make it constant, or use FiniteHorizon({length}).")
        require_known_horizon(criterion, f"{name}, which varies in time,")
        if length != criterion.steps:
            raise InputError(
                f"{name} has {length} time steps but the horizon has {criterion.steps}; give one for each step."
            )


def varying(**arrays: tuple[Any, int]) -> dict[str, int]:
    """The lengths of the arrays that have more axes than they would if they were constant."""
    return {name: len(a) for name, (a, axes) in arrays.items() if isinstance(a, np.ndarray) and a.ndim > axes}


def at_step(array: Array, t: int, axes: int = 2) -> Array:
    return array[t] if array.ndim > axes else array
