"""Dynamics given as SymPy expressions."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import sympy

from symlmg.algebra.symbolic.parsing import check_namesakes, read_variables
from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, symbols_in
from symlmg.fields.base import elementwise
from symlmg.fields.choice import names_of, require_numbers
from symlmg.inputs.matrices import covariance_conditions, read_covariance
from symlmg.inputs.reading import Values, read_array, read_choice, read_rng, read_values, read_vector, substitute
from symlmg.inputs.types import Numbers, Scalar, Seed, Symbolic, Variables

from .criteria import read_duration, read_step
from .linear import draw, read_pairs
from .records import Model

METHODS = ("euler", "rk4")


@dataclass(frozen=True, eq=False, repr=False, init=False)
class NonlinearSystem(Model):
    """``x+ = next_state(x, u) + w``, where ``w`` has the covariance ``noise``.

    ``x`` and ``u`` list the symbols of the state and the control; any other symbol is a parameter. For a
    differential equation, see ``from_continuous``, which sets ``method`` and ``dt``.

    >>> import sympy, symlmg as sl
    >>> x, u = sympy.symbols("x u")
    >>> sl.NonlinearSystem([x**2 + u], [x], [u]).step(3, 1)
    array([10.])
    """

    #: The formulas as typed: the next state, or the rate of change that ``method`` follows for the time ``dt``.
    law: Array
    x: tuple[Any, ...]
    u: tuple[Any, ...]
    noise: Array | None
    method: str | None
    dt: Array | None
    #: Values given to parameters so far. They stay apart from the formulas, so that compiled code is reused.
    values: tuple[tuple[Any, Any], ...] | None
    #: The noise before those values, since later ones may replace them.
    noise_law: Array | None = field(repr=False)

    def __init__(
        self,
        next_state: Numbers,
        x: Variables,
        u: Variables,
        *,
        noise: Numbers | None = None,
        method: str | None = None,
        dt: Numbers | None = None,
    ) -> None:
        x, u = read_variables(x, "x"), read_variables(u, "u")
        read_variables(x + u, "x and u together")
        law = read_vector(next_state, "next_state", len(x))
        check_namesakes(symbols_in(law), x + u)
        if noise is not None:
            noise = read_covariance(noise, "noise", len(x))
            _require_constant(noise, "noise", x + u)
        if method is not None or dt is not None:
            method = read_choice(method, "method", METHODS)
            dt = read_duration(dt)
            _require_constant(dt, "dt", x + u)
        self._set(law=law, x=x, u=u, noise=noise, method=method, dt=dt, values=None, noise_law=noise)

    @classmethod
    def from_continuous(
        cls,
        rate: Numbers,
        x: Variables,
        u: Variables,
        dt: Scalar,
        *,
        method: Literal["rk4", "euler"] = "rk4",
        noise: Numbers | None = None,
    ) -> Self:
        """The system that follows ``dx/dt = rate`` (n,), in the symbols ``x`` and ``u``, for ``dt`` by ``method``.

        ``noise`` (n, n) is a covariance per unit time.

        >>> import sympy, symlmg as sl
        >>> x, u = sympy.symbols("x u")
        >>> sl.NonlinearSystem.from_continuous([u - x], [x], [u], 0.1).step(1, 0).round(4)
        array([0.9048])
        """
        model = cls(rate, x, u, noise=noise, method=method, dt=read_duration(dt))
        if model.noise is not None:
            per_step = read_covariance(model.noise * model.dt, "noise", model.dim)
            model._set(noise=per_step, noise_law=per_step)
        return model

    def _shown(self) -> list[tuple[str, Any]]:
        return [("rate" if self.method else "next_state", self.law), *super()._shown()[1:]]

    @property
    def conditions(self) -> tuple[Symbolic, ...]:
        """Inequalities on symbols under which the noise is a covariance."""
        return covariance_conditions(self.noise)

    @cached_property
    def next_state(self) -> Array:
        """The state after one whole step, in the symbols ``x`` and ``u``, with the values given so far."""
        return read_array(self._formulas_at(np.array(self.x), np.array(self.u)), "next_state")

    def _formulas_at(self, x: Array, u: Array) -> Array:
        given = {symbol: sympy.sympify(value) for symbol, value in self.values or ()}

        def law(at: Array) -> Array:
            known = given | {symbol: sympy.sympify(value) for symbol, value in zip(self.x + self.u, [*at, *u])}
            return elementwise(lambda entry: sympy.sympify(entry).xreplace(known), self.law)

        return self._stepped(law, x, None if self.dt is None else sympy.sympify(self.dt.item()).xreplace(given))

    def _stepped(self, law: Callable[[Array], Array], x: Array, h: Any) -> Array:
        first = law(x)
        if self.method is None:
            return first
        if self.method == "euler":
            return x + first * h
        second = law(x + first * (h / 2))
        third = law(x + second * (h / 2))
        return x + (first + 2 * (second + third) + law(x + third * h)) * (h / 6)

    @property
    def dim(self) -> int:
        return len(self.x)

    @property
    def control_dim(self) -> int:
        return len(self.u)

    @cached_property
    def parameters(self) -> tuple[Any, ...]:
        """The symbols in the formulas other than the state and the control, with or without values."""
        return sorted_symbols(other_symbols([*self.law, None if self.dt is None else self.dt.item()], self.x + self.u))

    @cached_property
    def free_symbols(self) -> frozenset[Any]:
        return frozenset(self.parameters).difference(dict(self.values or ())) | symbols_in(self.noise)

    def subs(self, values: Values) -> Self:
        """A copy with ``values`` for its parameters, which replace any given before. Numbers cause no recompiling."""
        matched = read_values(values, symbols_in(self.noise_law) | frozenset(self.parameters), self.free_symbols)
        given = dict(self.values or ()) | matched
        noise = None if self.noise is None else read_covariance(substitute(self.noise_law, given), "noise", self.dim)
        dt = None if self.dt is None else read_duration(substitute(self.dt, given))
        changed = copy.copy(self)
        if all(value.is_number for value in given.values()):
            changed._set(noise=noise, values=tuple(given.items()))
        else:
            changed._set(noise=noise, noise_law=noise, values=None, law=substitute(self.law, given), dt=dt)
            check_namesakes(symbols_in(changed.law), self.x + self.u)
        return changed

    @cached_property
    def formulas(self) -> tuple[Any, ...]:
        """What identifies the compiled code."""
        return (tuple(self.law), self.x, self.u, self.method, None if self.dt is None else self.dt.item())

    def traced(self, x: Array, u: Array, known: dict[Any, Any]) -> Array:
        """The next state without noise, on traced numbers; ``known`` holds those of the parameters."""

        def law(at: Array) -> Array:
            return Tracer({**known, **dict(zip(self.x + self.u, [*at, *u]))}, "next_state").array(self.law)

        return self._stepped(law, x, None if self.dt is None else Tracer(known, "dt").array(self.dt[None]))

    @cached_property
    def _stepper(self) -> tuple[Runner, Array]:
        require_numbers("Stepping a system", *self.free_symbols.intersection(self.parameters))
        routine, given = Routine("step"), dict(self.values or ())
        point = routine.array("point", self.dim + self.control_dim)
        parameters = routine.array("p", len(self.parameters))
        following = self.traced(point[: self.dim], point[self.dim :], dict(zip(self.parameters, parameters)))
        return Runner(routine.returns(out=following)), np.array([float(given[p]) for p in self.parameters])

    def step(self, x: Numbers, u: Numbers | None, t: int | None = None, *, rng: Seed = None) -> Array:
        """The states ``(..., n)`` that follow states ``x`` (..., n) under controls ``u`` (..., m), at any step ``t``.

        With ``rng`` noise is drawn; without, there is none, and they may be symbols.
        """
        read_step(t, None)
        rng = None if rng is None else read_rng(rng)
        x, u, shape = read_pairs(x, u, self.dim, self.control_dim, symbolic=rng is None)
        if rng is None and (object in (x.dtype, u.dtype) or not self.free_symbols.isdisjoint(self.parameters)):
            return np.array([*map(self._formulas_at, x, u)], object).reshape(*shape, self.dim)
        runner, values = self._stepper
        following = runner(np.hstack([x, u]), values)
        if rng is not None and self.noise is not None:
            require_numbers("Drawing noise", self.noise)
            following += draw(FLOAT.array(self.noise), len(x), rng)
        return following.reshape(*shape, self.dim)


def _require_constant(array: Array, name: str, variables: tuple[Any, ...]) -> None:
    if moving := symbols_in(array).intersection(variables):
        raise InputError(
            f"{name} depends on {names_of(moving)}, a state or a control; give a constant, or write the whole step "
            "as a function f(x, u)."
        )


def other_symbols(expressions: list[Any], variables: tuple[Any, ...]) -> frozenset[Any]:
    """The free symbols besides the variables, which may be such things as ``x[0]`` or ``x(t)``."""
    compound = {variable: sympy.Dummy() for variable in variables if not variable.is_Symbol}
    found = symbols_in([e.xreplace(compound) if compound and hasattr(e, "xreplace") else e for e in expressions])
    return found.difference(variables, compound.values())


def sorted_symbols(symbols: Any) -> tuple[Any, ...]:
    return tuple(sorted(symbols, key=lambda symbol: (str(symbol), sympy.srepr(symbol))))
