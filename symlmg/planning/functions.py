"""Costs and dynamics in any of their forms, as functions to call at each step."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import sympy

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.symbolic.parsing import check_namesakes
from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.inputs.reading import is_function
from symlmg.inputs.types import Numbers, Symbolic
from symlmg.models.criteria import Criterion, check_steps
from symlmg.models.linear import LinearSystem
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.models.other_symbols import other_symbols, sorted_symbols

from .parameters import Parameters
from .problem_structure import joined_rows, split_cost

#: A formula, a ``GaussPoly``, a table, or a function of the state, the action and the step; or one for each step.
StageCost: TypeAlias = Numbers | Symbolic | Callable[..., Numbers] | Sequence[Symbolic | Callable[..., Numbers]]


def is_python(cost: Any) -> bool:
    return is_function(cost) and not isinstance(cost, GaussPoly)


def adapted(
    function: Callable[..., Any], name: str, roles: str, rng: np.random.Generator | None = None
) -> Callable[..., Any]:
    """``function``, to be called with all the ``roles``, such as "x u t", of which it may take only the first few.

    An argument with a default is a setting of its own, unless it has the role's name. ``rng`` goes by name.
    """
    listed = roles.split()
    try:
        parameters = dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        count = getattr(function, "nin", len(listed) - (listed[-1] == "t"))
        return lambda *given: function(*given[:count])
    extra = {"rng": rng} if rng is not None and "rng" in parameters else {}
    parameters = {key: parameter for key, parameter in parameters.items() if key not in extra}
    positional = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = sum(p.default is p.empty or p.name in (*listed, "state", "action") for p in positional)
    if any(p.kind == p.VAR_POSITIONAL for p in parameters.values()):
        count = max(count, len(listed) - (listed[-1] == "t"))
    if count > len(listed) or any(p.kind == p.KEYWORD_ONLY and p.default is p.empty for p in parameters.values()):
        raise InputError(f"{name} takes ({', '.join(parameters)}); give a function of ({', '.join(listed)}).")
    return lambda *given: function(*given[:count], **extra)


def dynamics_of(system: Any, criterion: Criterion, rng: np.random.Generator | None) -> Callable[[Any, Any, int], Any]:
    """``f(x, u, t)``, from a function or from an object with ``step``."""
    if isinstance(system, LinearSystem):
        check_steps(criterion, system.lengths)
    if not is_function(method := getattr(system, "step", system)):
        raise InputError(
            f"system is a {type(system).__name__}; give a function (state, action), or an object with such a step."
        )
    return adapted(method, "system", "x u t", rng)


class FormulaCost:
    """A cost that ``ilqr`` would take, as a function of states and controls with any leading axes, and of the time."""

    def __init__(
        self, cost: Any, name: str, x: tuple[Any, ...], u: tuple[Any, ...], values: Parameters, steps: int
    ) -> None:
        self.name, self.n, self.variables = name, len(x), x if name == "final" else x + u
        self.expression, self.terms = split_cost(cost, x, () if name == "final" else u, values, name)
        check_namesakes(self.expression.free_symbols, self.variables)
        self.parameters = sorted_symbols(other_symbols([self.expression], self.variables))
        final = self.expression if name == "final" else sympy.S.Zero
        self.data = joined_rows([np.zeros((1, 0)), *(values.column(p, steps, final) for p in self.parameters)], steps)

    @cached_property
    def _runner(self) -> Runner:
        routine = Routine("cost")
        inputs = [*routine.array("point", len(self.variables)), *routine.array("p", len(self.parameters))]
        tracer = Tracer(dict(zip(self.variables + self.parameters, inputs)), self.name)
        return Runner(routine.returns(out=tracer.number(self.expression)))

    def __call__(self, x: Any, u: Any, t: int) -> Array:
        parts = [x] if len(self.variables) == self.n else [x, u]
        points = np.hstack([np.atleast_2d(np.asarray(part, dtype=float)) for part in parts])
        if points.shape[1] != len(self.variables):
            raise InputError(
                f"{self.name} is a formula in {len(self.variables)} numbers, but the state and the action have "
                f"{points.shape[1]}; give a function instead."
            )
        if self.terms is not None:
            return self.terms(points)
        return self._runner(points, self.data[min(t, len(self.data) - 1)])


class CostReader:
    """Reads the costs of one problem. ``x`` and ``u`` are the symbols that formulas may be written in."""

    def __init__(self, criterion: Criterion, x: tuple[Any, ...], u: tuple[Any, ...], values: Parameters) -> None:
        self.criterion, self.x, self.u, self.values = criterion, x, u, values
        self.steps = getattr(criterion, "steps", 0)

    def running(self, cost: Any) -> Callable[[Any, Any, int], Any]:
        if isinstance(cost, list | tuple):
            check_steps(self.criterion, {"cost": len(cost)})
            distinct = {id(item): item for item in cost}
            functions = {key: self.running(item) for key, item in distinct.items()}
            return lambda x, u, t: functions[id(cost[t])](x, u, t)
        if is_python(cost):
            return adapted(cost, "cost", "x u t")
        return FormulaCost(cost, "cost", self.x, self.u, self.values, self.steps)

    def final(self) -> Callable[[Any], Any]:
        if (final := getattr(self.criterion, "final", None)) is None:
            return lambda x: 0.0
        if is_python(final):
            return adapted(final, "final", "x")
        formula = FormulaCost(final, "final", self.x, self.u, self.values, self.steps)
        return lambda x: formula(x, None, self.steps)


def with_values(system: Any, values: Parameters) -> Any:
    """One of the library's systems with numbers for its parameters, and any other as it is."""
    if isinstance(system, NonlinearSystem):
        values.defaults = dict(system.values or ())
        return system.subs(values.numbers(frozenset(system.parameters) | system.free_symbols))
    return values.into(system) if isinstance(system, LinearSystem) else system
