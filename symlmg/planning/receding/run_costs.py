"""What a controller's closed loop costs: at each step, the running cost of the first step of its horizon."""

from dataclasses import dataclass

import numpy as np

from symlmg.codegen.kernel import Kernel, run_routine
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.staging import staged
from symlmg.models.costs import Costs
from symlmg.planning.problem_structure import Bound
from symlmg.planning.trajectories.differentiable import Differentiable, model_of
from symlmg.planning.trajectories.stages import StageData

from .references import References


@staged
def _paid(field: Field, numbers: StageData, x: Array, u: Array, costs: Array, *, model: Differentiable) -> None:
    """The data has a row for each run."""
    for i in range(len(costs)):
        varying = run_routine(field, model.step, x[i], u[i], numbers.data[i], 0, *numbers.tables)[1]
        costs[i] = varying + run_routine(field, model.constants_of_row, numbers.data[i])[0]


_PAID = Kernel(_paid, lengths=["numbers", "x", "u", "costs"])


@dataclass(frozen=True, eq=False)
class RunCosts:
    problem: Bound
    references: References

    def running(self, x: Array, u: Array, t: int) -> Array:
        model, numbers = model_of(self.problem.model.structure.without_constraints()), self.problem.numbers
        rows, costs = np.tile(numbers.data[0, : model.width], (len(x), 1)), np.empty(len(x))
        for i, value in enumerate(self.references.at(t), self.references.first):
            rows[:, i] = np.atleast_1d(value)[0].ravel()
        # Any later columns and tables are those of kinks and regions.
        numbers = numbers._replace(data=rows, tables=numbers.tables[: 3 * len(model.layouts)])
        _PAID(FLOAT, numbers, np.asarray(x, float), np.asarray(u, float), costs, model=model)
        return costs + self.problem.term_constants.first

    def of_state(self, x: Array, t: int) -> Array:
        """A formula may mix the state with the control. The state's part is what a control of zero costs, if finite."""
        idle = self.running(x, np.zeros((len(x), self.problem.model.m)), t)
        return np.where(np.isfinite(idle), idle, 0.0)

    def of_control(self, x: Array, u: Array, t: int) -> Array:
        return self.running(x, u, t) - self.of_state(x, t)

    @property
    def costs(self) -> Costs:
        return Costs(self.of_state, self.of_control, discount=self.problem.numbers.discount)
