"""The traced model of dynamics, costs and constraints that are given as SymPy expressions and ``GaussPoly``s."""

from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.algebra.chances.formulas import Phi2, Phi3
from symlmg.algebra.numeric.term_tables import flat_derivatives, flat_size
from symlmg.algebra.symbolic.parsing import check_namesakes
from symlmg.codegen.cache import digest
from symlmg.codegen.ir.differentiation import gradient, jacobian, moved_by
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine, needed
from symlmg.codegen.kernel import Kernel, run_routine, spelled
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, symbols_in
from symlmg.fields.linalg import symmetrised
from symlmg.fields.staging import staged
from symlmg.fields.symbols import names_of
from symlmg.fields.trace import TRACE, Node, call, detached, equal, less, vector, where
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.models.other_symbols import other_symbols, sorted_symbols

from .backward_step import Taylor
from .guarded_divisions import with_slopes
from .overflow import without_overflow
from .stages import StageModel, StageTrace
from .structure import Structure, placeholder, summary


class Formulas(NamedTuple):
    """The user's formulas, traced once in a state, a control and a row of data. Each routine replays what it needs."""

    routine: Routine
    x: Array
    u: Array
    data: Array
    #: The next state; the running cost, without its constant and its Gaussian terms; and each constraint's excess.
    step: Array
    #: The same at the end, where there is no next state.
    end: Array
    #: The inner operations of smooth functions. Their branches are no kinks.
    smooth: frozenset[Node] = frozenset()


def replayed(outputs: Array, inputs: dict[Node, Any]) -> Array:
    """The same operations on the nodes of another trace."""
    new, graph = dict(inputs), next(iter(inputs.values())).graph
    for node in needed(outputs):
        if node not in new:
            new[node] = graph.node(node.op, *(new.get(arg, arg) for arg in node.args), data=node.data)
            if node in node.graph.unfused:
                graph.unfused.add(new[node])
    return vector(new.get(output, output) for output in outputs)


class Differentiable(StageModel):
    """After the limits, a data row holds the symbols' values, which form the cost takes, ``[drift, A, B]`` and ``R``.

    Parts that the structure does not need are empty.
    """

    def __init__(self, structure: Structure) -> None:
        self.structure, self.layouts, self.limited = structure, structure.layouts, structure.limited
        n = self.n = self.state_size = len(structure.x)
        m = self.m = self.control_size = len(structure.u)
        self.constraints = structure.constraints + structure.final_constraints
        self.constraint_count = len(self.constraints)
        self.law, self.method = (), None
        if structure.formulas is not None:
            rate, _, _, self.method, dt = structure.formulas
            self.law = tuple(sympy.sympify(entry, strict=True) for entry in (*rate, 0 if dt is None else dt))
        self._check_final()
        variables, holders = structure.x + structure.u, [placeholder(i) for i in range(structure.placeholders)]
        self.expressions = [*self.law, *structure.running, structure.final, *(c.excess for c in self.constraints)]
        self.expressions += structure.others
        check_namesakes(symbols_in(self.expressions), variables)
        self.parameters = sorted_symbols(other_symbols(self.expressions, variables).difference(holders))
        self.symbols = (*self.parameters, *holders)
        choice = 1 if len(structure.running) > 1 else 0
        matrix = 0 if self.law else n * (1 + n + m)
        self.ends = np.cumsum([len(self.symbols), choice, matrix, m * m if structure.has_effort else 0])
        self.width = 2 * m + int(self.ends[-1])
        costs = (*structure.running, structure.final)
        self.constants, self.varying = zip(*(_constant_apart(cost, variables) for cost in costs))

    def _check_final(self) -> None:
        excesses = [constraint.excess for constraint in self.structure.final_constraints]
        for name, given in (("final", self.structure.final), ("final_constraints", excesses)):
            if used := symbols_in(given).intersection(self.structure.u):
                raise InputError(f"{name} depends on the control {names_of(used)}; write it in the state alone.")

    @cached_property
    def final_excesses(self) -> list[Any]:
        """Constraints on the state alone hold for the last state too."""
        return [sympy.S.Zero if c.excess.has(*self.structure.u) else c.excess for c in self.constraints]

    @cached_property
    def _summary(self) -> tuple[str, bool]:
        return summary(self.expressions, self.structure.x + self.structure.u + self.symbols)

    @property
    def is_smooth(self) -> bool:
        """If not, it may have kinks."""
        return self._summary[1]

    @cached_property
    def curves(self) -> bool:  # type: ignore[override]
        formulas = self.formulas
        outputs = [*formulas.step[: self.n], *formulas.step[self.n + 1 :], *formulas.end[1:]]
        return not _is_affine(outputs, [*formulas.x, *formulas.u])

    @cached_property
    def fingerprint(self) -> str:
        structure, kinds = self.structure, [constraint.is_equality for constraint in self.constraints]
        counts = self.n, self.m, self.width, len(self.law), len(structure.running), len(structure.constraints)
        options = self.method, structure.has_effort, self.limited, kinds
        return digest(type(self).__name__, self._summary[0], counts, options, spelled(self.layouts))

    def _chosen(self, data: Array, costs: Array) -> Any:
        """This step's running cost, among one for each form."""
        cost = costs[0]
        for i, other in enumerate(costs[1:], 1):
            cost = where(equal(data[self.ends[0]], i), other, cost)
        return cost

    @cached_property
    def formulas(self) -> Formulas:
        routine, structure = Routine("formulas"), self.structure
        x, u = routine.array("x", self.n), routine.array("u", self.m)
        data = routine.array("data", int(self.ends[-1]))
        _, _, matrix, R, _ = np.split(data, self.ends)
        variables, known = structure.x + structure.u, dict(zip(self.symbols, data))

        smooth: set[Node] = set()

        def traced(expressions: Any, name: str) -> Array:
            tracer = Tracer(known | dict(zip(variables, [*x, *u])), name)
            for chance in sympy.ordered(sympy.Tuple(*expressions).atoms(Phi2, Phi3)):
                smooth.update(set(needed([tracer.number(chance)])).difference(needed(map(tracer.number, chance.args))))
            return vector(tracer.number(with_slopes(expression, variables)) for expression in expressions)

        if self.law:
            rate, dt = [with_slopes(row, variables) for row in self.law[:-1]], structure.formulas[-1]
            following = NonlinearSystem(rate, structure.x, structure.u, method=self.method, dt=dt).traced(x, u, known)
        else:
            following = matrix.reshape(self.n, -1) @ np.concatenate([[1.0], x, u])
        cost = self._chosen(data, traced(self.varying[:-1], "cost"))
        if structure.has_effort:
            cost = cost + u @ R.reshape(self.m, -1) @ u / 2
        excesses = traced([constraint.excess for constraint in structure.constraints], "constraints")
        step = vector([*following, cost, *excesses, *[0.0] * len(structure.final_constraints)])
        end = vector([*traced(self.varying[-1:], "final"), *traced(self.final_excesses, "final_constraints")])
        return Formulas(routine, x, u, data, step, end, frozenset(smooth))

    @cached_property
    def _safe_formulas(self) -> Formulas:
        plain = self.formulas
        point = np.concatenate([plain.x, plain.u])
        return plain._replace(step=without_overflow(plain.step, point), end=without_overflow(plain.end, point))

    def _values(self, stage: StageTrace, state: Array, control: Array | None, part: slice) -> Array:
        formulas = self._safe_formulas
        inputs = dict(zip([*formulas.x, *formulas.data, *formulas.u], [*state, *stage.data]))
        if control is None:
            return replayed(formulas.end[part], inputs)
        return replayed(formulas.step[part], inputs | dict(zip(formulas.u, control)))

    def following(self, stage: StageTrace, state: Array, control: Array) -> Array:
        return self._values(stage, state, control, slice(self.n))

    def _paid(self, stage: StageTrace, state: Array, control: Array | None) -> tuple[Any, Array]:
        """The formula of the cost, and the excesses."""
        values = self._values(stage, state, control, slice(0 if control is None else self.n, None))
        return values[0], values[1:]

    def _terms(self, stage: StageTrace, state: Array, control: Array | None, orders: tuple[int, ...]) -> Array:
        point = np.concatenate([state, TRACE.zeros(self.m) if control is None else control])
        return stage.sum(lambda term: flat_derivatives(term, point, orders), flat_size(len(point), orders))

    def _penalties(self, stage: StageTrace, excesses: Array) -> list[tuple[Any, Any, Any, Any]]:
        """For each constraint at this step: its excess, and the augmented Lagrangian's value, slope and curvature."""
        found = []
        for constraint, excess, multiplier, penalty in zip(
            self.constraints, excesses, stage.multipliers, stage.penalties
        ):
            if type(excess) is Node:
                force = multiplier + penalty * excess
                slack = not constraint.is_equality and less(force, 0)
                value = where(slack, -multiplier * multiplier / penalty, excess * (multiplier + force)) / 2
                found.append((excess, value, where(slack, 0.0, force), where(slack, 0.0, penalty)))
        return found

    def cost(self, stage: StageTrace, state: Array, control: Array | None) -> Any:
        cost, excesses = self._paid(stage, state, control)
        penalties = sum(value for _, value, _, _ in self._penalties(stage, excesses))
        return cost + self._terms(stage, state, control, (0,))[0] + penalties

    def expand(self, stage: StageTrace, state: Array, control: Array | None) -> Taylor:
        (cost, excesses), point = self._paid(stage, state, control), self.point(state, control)
        size, own = self.n + self.m, len(point)
        terms, slope = self._terms(stage, state, control, (1, 2)), gradient(cost, point)
        curvature = jacobian(slope, point) + terms[size:].reshape(size, size)[:own, :own]
        slope = slope + terms[:own]
        for excess, _, force, stiffness in self._penalties(stage, excesses):
            normal = gradient(excess, point)
            slope, curvature = slope + normal * force, curvature + np.outer(normal * stiffness, normal)
        return Taylor(slope, symmetrised(curvature))

    def bending(self, stage: StageTrace, state: Array, control: Array | None, costate: Array | None) -> Any:
        penalties = self._penalties(stage, self._paid(stage, state, control)[1])
        held = sum(detached(force) * excess for excess, _, force, _ in penalties)
        return held if control is None else held + costate @ self.following(stage, state, control)

    def _survey(self, stage: StageTrace, state: Array, control: Array | None, first_state: Array) -> Routine:
        """The true cost; and each constraint's excess, lowest multiplier, size, rounded terms and slope."""
        (cost, excesses), point, rows = self._paid(stage, state, control), self.point(state, control), []
        gone = point - self.point(first_state, None if control is None else TRACE.zeros(self.m))
        for constraint, excess in zip(self.constraints, excesses):
            normal, lowest = gradient(excess, point), -np.inf if constraint.is_equality else 0.0
            size = call("fabs", excess) + _total_size(normal * gone)
            rows.append([excess, lowest, size, _total_size(normal * point), _total_size(normal)])
        return stage.routine.returns(cost=cost + self._terms(stage, state, control, (0,))[0], rows=rows)

    @cached_property
    def survey(self) -> Routine:
        stage = self.stage("survey", first_state=(self.n,))
        return self._survey(stage, *stage.given)

    @cached_property
    def final_survey(self) -> Routine:
        stage = StageTrace("final_survey", self, state=(self.n,), first_state=(self.n,))
        return self._survey(stage, stage.given[0], None, stage.given[1])

    @cached_property
    def constants_of_row(self) -> Routine:
        routine = Routine("constants")
        data = routine.array("data", self.width)[2 * self.m :]
        *running, final = Tracer(dict(zip(self.symbols, data)), "cost").array(self.constants)
        return routine.returns(running=self._chosen(data, vector(running)), final=final)

    def constant_cost(self, data: Array, steps: int, discount: float) -> float:
        """The discounted sum of the costs' constants, which a search leaves out so as to lose no digits to them."""
        if all(constant is sympy.S.Zero for constant in self.constants):
            return 0.0
        return float(_CONSTANT_COST(FLOAT, data, steps, discount, model=self))

    def with_limits(self) -> "Differentiable":
        return model_of(self.structure._replace(limited=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return model_of, (self.structure,)


@staged
def _constant_cost(field: Field, data: Array, steps: int, discount: float, *, model: Differentiable) -> float:
    total, weight = 0.0, 1.0
    for t in range(steps + 1):
        running, final = run_routine(field, model.constants_of_row, data[min(t, len(data) - 1)])
        total, weight = total + weight * (running if t < steps else final), weight * discount
    return total


_CONSTANT_COST = Kernel(_constant_cost, lengths=["data"])


def _is_affine(outputs: list[Any], point: list[Any]) -> bool:
    """For certain, by the form of its operations."""
    moving = set(point)
    for node in moved_by(point, outputs):
        first, last = node.args[0] in moving, node.args[-1] in moving
        if not {"add": True, "sub": True, "neg": True, "mul": not (first and last), "div": not last}.get(node.op):
            return False
        moving.add(node)
    return True


def _total_size(values: Array) -> Any:
    return sum(call("fabs", value) for value in values)


def _constant_apart(cost: Any, variables: tuple[Any, ...]) -> tuple[Any, Any]:
    terms = sympy.Add.make_args(cost)
    constants = [term for term in terms if not term.has(*variables)]
    if not constants:
        return sympy.S.Zero, cost
    return sympy.Add(*constants), sympy.Add(*(term for term in terms if term not in constants))


@lru_cache(maxsize=64)
def model_of(structure: Structure) -> Differentiable:
    return Differentiable(structure)
