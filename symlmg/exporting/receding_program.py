"""A receding-horizon controller as C: the trace of its own step, on a state that the caller holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.algebra.numeric.function_programs import TAKEN, describe_parameters, parameter_names
from symlmg.algebra.numeric.lambdified import read_parameters
from symlmg.codegen.ir.program import Program, Table
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.trace import TRACE
from symlmg.inputs.limits import read_limits, read_safe
from symlmg.inputs.reading import read_count
from symlmg.planning.problem_structure import Bound
from symlmg.planning.receding.control_bounds import with_bounds_as_limits
from symlmg.planning.receding.control_step import STEP, Fixed
from symlmg.planning.receding.controller import RecedingController
from symlmg.planning.receding.memory import PlanMemory, new_memory
from symlmg.planning.receding.warm_descent import Budget
from symlmg.planning.trajectories.multipliers import Spare
from symlmg.planning.trajectories.passes import Course, Work

STATUSES = (
    "It returns 0 if the plan is locally optimal and meets the constraints; 1 if the iterations ran out, and the next "
    "step goes on from there; 2 if no nearby plan meets the constraints, and this one breaks them least; 3 if the step "
    "failed, as when an input is not finite, and u is from the last plan; and 4 if no plan is left, and u is the safe "
    "control. In every case u is finite and within the limits."
)
NAMES = (*TAKEN, "state")
SUMMARIES = {
    "states": "The latest plan's states",
    "controls": "Its controls",
    "gains": "At each step, the last change of the control, and then the feedback gain",
    "data": "The limits, the parameters and other numbers of the problem",
    "duals": "The constraints' multipliers, penalties and sizes",
    "notes": "Controls left in the plan, two scales, cost without constants, violation, iterations, status",
}


def _arrays(memory: PlanMemory) -> dict[str, Any]:
    work, spare = memory.work, memory.spare
    paths = {"": work.path, "trial_": work.trial, "held_": memory.held, "spare_": spare.path}
    named = {stem + name: part for stem, path in paths.items() if path for name, part in path._asdict().items()}
    named |= {"gains": work.gains, "spare_gains": spare.gains, "data": work.numbers.data, "duals": work.numbers.duals}
    named |= {"gaps": memory.gaps, "extents": memory.extents, "notes": memory.notes}
    named |= {f"aside{i}": array for i, array in enumerate(memory.aside)}
    return {name: array for name, array in named.items() if array is not None}


def _in_float32(budget: Budget) -> Budget:
    return budget._replace(
        tolerance=max(budget.tolerance, 1e-8),
        constraint_tolerance=max(budget.constraint_tolerance, 1e-5),
        coarseness=2.0**29,
        most_level=1e5,
    )


@dataclass
class Receding:
    """A controller as it is exported."""

    problem: Bound
    fixed: Fixed
    dtype: str
    #: The parameters in the order of the arguments, each with its value: a number, or one for each time.
    values: dict[Any, Array]

    @classmethod
    def of(cls, controller: RecedingController, dtype: str, parameters: Any, given: dict[str, Any]) -> "Receding":
        problem, fixed, symbols = controller.problem, controller.fixed, controller.parameters
        if given["limits"] is not None:
            problem = with_bounds_as_limits(problem.within(read_limits(given["limits"], problem.model.m)))
        limits = read_limits(problem.limits, problem.model.m)
        safe = np.clip(fixed.safe, *limits) if given["safe"] is None else read_safe(given["safe"], limits)
        budget = fixed.budget
        if given["iterations"] is not None:
            budget = budget._replace(iterations=read_count(given["iterations"], "iterations", least=1, most=10_000))
        known = dict(zip(symbols, controller.references.typical()))
        order = symbols if parameters is None else read_parameters(parameters, frozenset(symbols))
        values = {symbol: known.get(symbol, np.ones(())) for symbol in order}
        if any(value.ndim > 1 for value in values.values()):
            raise InputError("obj has parameters for a batch of states, and C steps one; give values for one first.")
        return cls(problem, fixed._replace(safe=safe, budget=budget, limits=limits), dtype, values)

    def fixed_in(self, dtype: str) -> Fixed:
        return self.fixed if dtype == "float64" else self.fixed._replace(budget=_in_float32(self.fixed.budget))

    def new_memory(self) -> PlanMemory:
        """With one row of data, where that serves all times."""
        numbers = self.problem.numbers
        varies = any(value.ndim for value in self.values.values()) or (numbers.data != numbers.data[0]).any()
        rows = numbers.data if varies or self.problem.model.writes_data else numbers.data[:1]
        return new_memory(self.problem._replace(numbers=numbers._replace(data=rows)))

    def write(self, data: Array, values: list[Any]) -> None:
        """Put the parameters in their columns."""
        model = self.problem.model
        for symbol, value in zip(self.values, values):
            if symbol in model.parameters:
                data[:, 2 * model.m + model.parameters.index(symbol)] = value

    @cached_property
    def program(self) -> Program:
        model, steps, memory = self.problem.model, self.problem.steps, self.new_memory()
        program = Program(
            [
                f"A receding-horizon controller for {model.n} states and {model.m} controls, which plans {steps} steps "
                f"ahead in at most {self.fixed.budget.iterations} iterations.",
                *describe_parameters(tuple(self.values), NAMES),
            ],
            state={name: Table(array, SUMMARIES.get(name, "Work space")) for name, array in _arrays(memory).items()},
        )
        program.add(self._init(program), "Call this before the first step, and to forget the plan.")
        program.add(self._step(program, memory), f"The control u for the state x. {STATUSES}")
        return program

    def _init(self, program: Program) -> Routine:
        routine, data = Routine("init"), program.state["data"].values
        with routine.graph.tracing():
            first = routine.table(program.table("DATA", data.ravel(), "The problem's numbers."), data.ravel())
            for name, table in program.state.items():
                routine.kept(name, (table.values.size,))[...] = first if name == "data" else 0.0
        return routine.returns()

    def _step(self, program: Program, memory: PlanMemory) -> Routine:
        routine, model, fixed = Routine("step"), self.problem.model, self.fixed_in(self.dtype)
        x = routine.array("x", model.n)
        names = parameter_names(tuple(self.values), NAMES)
        values = [routine.array(name, *value.shape)[()] for name, value in zip(names, self.values.values())]
        kept = {name: routine.kept(name, table.values.shape) for name, table in program.state.items()}

        def table(stem: str, numbers: Array, summary: str) -> Any:
            flat = routine.table(program.table(stem, numbers.ravel(), summary), numbers.ravel())
            return flat.reshape(numbers.shape)

        def path(stem: str) -> Any:
            return Course(kept[stem + "states"], kept[stem + "controls"]) if stem + "states" in kept else None

        with routine.graph.tracing():
            tables = tuple(table("TERMS", part, "The cost's terms.") for part in memory.work.numbers.tables)
            numbers = memory.work.numbers._replace(data=kept["data"], tables=tables, duals=kept.get("duals"))
            work, spare = (
                Work(numbers, path(""), kept["gains"], path("trial_")),
                Spare(kept["spare_gains"], path("spare_")),
            )
            fixed = fixed._replace(
                safe=table("SAFE", fixed.safe, "The safe control."),
                guess=table("GUESS", fixed.guess, "The controls to start from when there is no plan."),
                ranges=table("RANGES", fixed.ranges, "The least and the greatest value of each parameter."),
                limits=table("LIMITS", fixed.limits, "The lower and the upper limits of the controls."),
            )
            self.write(kept["data"], values)
            u, aside = TRACE.buffer(model.m), tuple(kept[f"aside{i}"] for i in range(len(memory.aside)))
            traced = PlanMemory(work, spare, path("held_"), kept.get("gaps"), kept.get("extents"), kept["notes"], aside)
            status = STEP(TRACE, traced, x, u, fixed, model=model)
            return routine.returns(u=np.asarray(u), status=status)
