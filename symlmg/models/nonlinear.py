"""Dynamics given as SymPy expressions."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import sympy

from ..algebra.parsing import check_namesakes, read_variables
from ..codegen.batches import Runner
from ..codegen.expressions import Tracer
from ..codegen.routine import Routine
from ..errors import InputError
from ..fields import FLOAT, Array, symbols_in
from ..fields.choice import require_numbers
from ..fields.matrices import read_covariance
from ..fields.reading import Values, read_scalar, read_values, read_vector, substitute
from .linear import draw, read_pairs
from .records import Model

METHODS = ("euler", "rk4")


@dataclass(frozen=True, eq=False, repr=False)
class NonlinearSystem(Model):
    """``x+ = next_state(x, u) + w``, where ``w`` has the covariance ``noise``.

    ``x`` and ``u`` list the symbols of the state and the control; any other symbol is a parameter. For a
    differential equation, see ``from_continuous``.
    """

    next_state: Any
    x: Any
    u: Any
    _: KW_ONLY
    noise: Any = None
    #: When these are set, ``next_state`` is the rate of change, which this method follows for the time ``dt``.
    method: str | None = None
    dt: Any = None
    #: Values given to parameters so far. They stay apart from the formulas, so that compiled code is reused.
    values: tuple[tuple[Any, Any], ...] | None = None

    def __post_init__(self) -> None:
        x, u = read_variables(self.x, "x"), read_variables(self.u, "u")
        read_variables(x + u, "x and u together")
        formulas = read_vector(self.next_state, "next_state", len(x))
        check_namesakes(symbols_in(formulas), x + u)
        if self.method not in (None, *METHODS):
            raise InputError(f"method is {self.method!r}; give one of {', '.join(METHODS)}.")
        self._set(next_state=formulas, x=x, u=u, dt=read_scalar(self.dt, "dt") if self.method else None)
        if self.noise is not None:
            self._set(noise=read_covariance(self.noise, "noise", len(x)))

    @classmethod
    def from_continuous(cls, rate: Any, x: Any, u: Any, dt: Any, *, method: str = "rk4", noise: Any = None) -> Self:
        """Follow ``dx/dt = rate`` for ``dt`` by "rk4" or "euler". ``noise`` is a covariance per unit time."""
        model = cls(rate, x, u, noise=noise, method=method or "none", dt=dt)
        return model if noise is None else replace(model, noise=model.noise * model.dt)

    @property
    def dim(self) -> int:
        return len(self.x)

    @property
    def control_dim(self) -> int:
        return len(self.u)

    @cached_property
    def parameters(self) -> tuple[Any, ...]:
        """The symbols in the formulas other than the state and the control, with or without values."""
        return sorted_symbols(other_symbols([*self.next_state, *np.ravel(self.dt)], self.x + self.u))

    @cached_property
    def free_symbols(self) -> frozenset[Any]:
        return frozenset(self.parameters).difference(dict(self.values or ())) | symbols_in(self.noise)

    def subs(self, values: Values) -> Self:
        """A copy with values for its parameters. Numbers cause no recompiling."""
        matched = read_values(values, self.free_symbols)
        numbers = {symbol: value for symbol, value in matched.items() if value.is_number}
        others = {symbol: value for symbol, value in matched.items() if symbol not in numbers}
        changed = {name: substitute(getattr(self, name), others) for name in ("next_state", "dt") if others}
        return replace(
            self, noise=substitute(self.noise, matched), values=(*(self.values or ()), *numbers.items()), **changed
        )

    @cached_property
    def formulas(self) -> tuple[Any, ...]:
        """What identifies the compiled code."""
        return (tuple(self.next_state), self.x, self.u, self.method, None if self.dt is None else self.dt.item())

    def traced(self, x: Array, u: Array, known: dict[Any, Any]) -> Array:
        """The next state without noise, on traced numbers; ``known`` holds those of the parameters."""

        def rate(at: Array) -> Array:
            return Tracer({**known, **dict(zip(self.x + self.u, [*at, *u]))}, "next_state").array(self.next_state)

        if self.method is None:
            return rate(x)
        h, first = Tracer(known, "dt").array(self.dt[None]), rate(x)
        if self.method == "euler":
            return x + h * first
        second = rate(x + h / 2 * first)
        third = rate(x + h / 2 * second)
        return x + h / 6 * (first + 2 * (second + third) + rate(x + h * third))

    @cached_property
    def _stepper(self) -> tuple[Runner, Array]:
        require_numbers("Stepping a system", self)
        routine, given = Routine("step"), dict(self.values or ())
        point = routine.array("point", self.dim + self.control_dim)
        parameters = routine.array("p", len(self.parameters))
        following = self.traced(point[: self.dim], point[self.dim :], dict(zip(self.parameters, parameters)))
        return Runner(routine.returns(out=following)), np.array([float(given[p]) for p in self.parameters])

    def step(self, x: Any, u: Any, t: int | None = None, *, rng: Any = None) -> Array:
        """Next states ``(..., n)``. With ``rng`` noise is drawn; without, there is none."""
        x, u, shape = read_pairs(x, u, self.dim, self.control_dim)
        runner, values = self._stepper
        following = runner(np.hstack([x, u]), values)
        if rng is not None and self.noise is not None:
            following += draw(FLOAT.array(self.noise), len(x), np.random.default_rng(rng))
        return following.reshape(*shape, self.dim)


def other_symbols(expressions: list[Any], variables: tuple[Any, ...]) -> frozenset[Any]:
    """The free symbols besides the variables, which may be such things as ``x[0]`` or ``x(t)``."""
    compound = {variable: sympy.Dummy() for variable in variables if not variable.is_Symbol}
    found = symbols_in([e.xreplace(compound) if compound and hasattr(e, "xreplace") else e for e in expressions])
    return found.difference(variables, compound.values())


def sorted_symbols(symbols: Any) -> tuple[Any, ...]:
    return tuple(sorted(symbols, key=lambda symbol: (str(symbol), sympy.srepr(symbol))))
