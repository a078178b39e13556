"""The traced model of dynamics and costs that are given as SymPy expressions and ``GaussPoly``s."""

from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.algebra.numeric.term_tables import Layout, flat_derivatives, flat_size
from symlmg.algebra.symbolic.parsing import check_namesakes
from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.differentiation import gradient, jacobian
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import InputError
from symlmg.fields import Array, symbols_in
from symlmg.fields.choice import names_of
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import TRACE, equal, vector, where
from symlmg.models.nonlinear import NonlinearSystem, other_symbols, sorted_symbols

from .guarded_divisions import with_slopes
from .stages import Stage, StageModel, with_constant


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


class Differentiable(StageModel):
    """After the limits, a data row holds the symbols' values, which form the cost takes, ``[drift, A, B]`` and ``R``.

    Parts that the structure does not need are empty.
    """

    def __init__(self, structure: Structure) -> None:
        self.structure, self.layouts, self.limited = structure, structure.layouts, structure.limited
        self.n, self.m = self.state_size, self.control_size = n, m = len(structure.x), len(structure.u)
        self.curves, self.system = structure.formulas is not None, None
        variables = structure.x + structure.u
        expressions = [with_slopes(cost, variables) for cost in (*structure.running, structure.final)]
        check_namesakes(symbols_in(expressions), variables)
        if used := symbols_in(structure.final).intersection(structure.u):
            raise InputError(f"final depends on the control {names_of(used)}; write it in the state alone.")
        holders = [placeholder(i) for i in range(structure.placeholders)]
        symbols = other_symbols(expressions, variables).difference(holders)
        if structure.formulas is not None:
            rate, x, u, method, dt = structure.formulas
            self.system = NonlinearSystem([with_slopes(row, variables) for row in rate], x, u, method=method, dt=dt)
            symbols |= set(self.system.parameters)
        self.parameters = sorted_symbols(symbols)
        self.symbols = (*self.parameters, *holders)
        choice = 1 if len(structure.running) > 1 else 0
        matrix, effort = 0 if self.curves else n * (1 + n + m), m * m if structure.has_effort else 0
        self.ends = np.cumsum([len(self.symbols), choice, matrix, effort])
        self.width = 2 * m + int(self.ends[-1])
        self.constants, self.varying = zip(*(_constant_apart(form, variables) for form in expressions))

    def _known(self, data: Array) -> dict[Any, Any]:
        return dict(zip(self.symbols, data))

    def _chosen(self, data: Array, costs: Array) -> Any:
        """This step's running cost, among one for each form."""
        cost = costs[0]
        for i, other in enumerate(costs[1:], 1):
            cost = where(equal(data[self.ends[0]], i), other, cost)
        return cost

    def running(self, data: Array, x: Array, u: Array) -> tuple[Array, Any]:
        """The next state, and the running cost without its constant and its Gaussian terms."""
        (_, _, matrix, R, _), known, structure = np.split(data, self.ends), self._known(data), self.structure
        if self.system is None:
            following = matrix.reshape(self.n, -1) @ np.concatenate([[1.0], x, u])
        else:
            following = self.system.traced(x, u, known)
        tracer = Tracer({**known, **dict(zip(structure.x + structure.u, [*x, *u]))}, "cost")
        cost = self._chosen(data, tracer.array(self.varying[:-1]))
        return following, cost + u @ R.reshape(self.m, -1) @ u / 2 if structure.has_effort else cost

    def final(self, data: Array, x: Array) -> Any:
        """The same part of the final cost."""
        return Tracer({**self._known(data), **dict(zip(self.structure.x, x))}, "final").number(self.varying[-1])

    @cached_property
    def _constants_of_rows(self) -> Runner:
        routine = Routine("constants")
        data = routine.array("data", self.width)[2 * self.m :]
        *running, final = Tracer(self._known(data), "cost").array(self.constants)
        return Runner(routine.returns(out=[self._chosen(data, vector(running)), final]))

    def constant_cost(self, data: Array, steps: int, discount: float) -> float:
        """The discounted sum of the costs' constants, which a search leaves out so as to lose no digits to them."""
        if all(constant is sympy.S.Zero for constant in self.constants):
            return 0.0
        running, final = np.broadcast_to(self._constants_of_rows(data), (steps + 1, 2)).T
        return float(discount ** np.arange(steps + 1) @ np.append(running[:-1], final[-1]))

    def _terms(self, stage: Stage, point: Array, orders: tuple[int, ...]) -> Array:
        return stage.sum(lambda term: flat_derivatives(term, point, orders), flat_size(len(point), orders))

    def moved(self, stage: Stage, x: Array, u: Array) -> tuple[Array, Any]:
        """The next state and the running cost."""
        following, cost = self.running(stage.data, x, u)
        return following, cost + self._terms(stage, np.concatenate([x, u]), (0,))[0]

    def final_cost(self, stage: Stage, x: Array) -> Any:
        return self.final(stage.data, x) + self._terms(stage, np.concatenate([x, TRACE.zeros(self.m)]), (0,))[0]

    def advance(
        self, stage: Stage, state: Array, u: Array, old_control: Array, gain: Array, blend: Any
    ) -> tuple[Array, Array, Any]:
        return u, *self.moved(stage, state, u)

    def _form(self, stage: Stage, point: Array, cost: Any, curving: Any = 0.0) -> Array:
        size, terms, slope = len(point), self._terms(stage, point, (0, 1, 2)), gradient(cost, point)
        hessian = symmetrised(jacobian(slope + gradient(curving, point), point)) + terms[1 + size :].reshape(size, size)
        return with_constant(cost + terms[0], slope + terms[1 : 1 + size], hessian)

    def expand(self, stage: Stage, state: Array, control: Array, slope: Array | None) -> tuple[Array, Array]:
        point = np.concatenate([state, control])
        following, cost = self.running(stage.data, state, control)
        return jacobian(following, point), self._form(stage, point, cost, 0.0 if slope is None else slope @ following)

    def expand_cost(self, stage: Stage, state: Array, control: Array) -> Array:
        return self._form(stage, np.concatenate([state, control]), self.running(stage.data, state, control)[1])

    def expand_final(self, stage: Stage, state: Array) -> Array:
        form = self._form(stage, np.concatenate([state, TRACE.zeros(self.m)]), self.final(stage.data, state))
        return form[: 1 + self.n, : 1 + self.n]


def _constant_apart(cost: Any, variables: tuple[Any, ...]) -> tuple[Any, Any]:
    terms = sympy.Add.make_args(cost)
    constants = [term for term in terms if not term.has(*variables)]
    if not constants:
        return sympy.S.Zero, cost
    return sympy.Add(*constants), sympy.Add(*(term for term in terms if term not in constants))


model_of: Callable[[Structure], Differentiable] = lru_cache(maxsize=64)(Differentiable)


@cache
def placeholder(index: int) -> Any:
    return sympy.Dummy(f"c{index}", dummy_index=index)
