"""The controller that ``mpc`` returns, and the plans that it reports."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.inputs.points import read_points
from symlmg.inputs.reading import read_count, read_floats
from symlmg.inputs.types import Numbers
from symlmg.models.costs import Costs
from symlmg.planning.problem_structure import Bound
from symlmg.planning.trajectory import Trajectory

from .control_step import STEP, Fixed
from .memory import COST, ITERATIONS, STATUS, VIOLATION, PlanMemory, Status, new_memory
from .references import Reference, References
from .run_costs import RunCosts


@dataclass(frozen=True, eq=False, repr=False)
class RecedingPlan(Trajectory):
    """The plan behind a controller's latest control. Its ``cost`` is NaN if that step failed.

    Attributes
    ----------
    status : as the controller's
    """

    status: Status


class RecedingController:
    """Call it with each state in turn. See ``mpc``, which makes it.

    Parameters
    ----------
    problem, fixed, references : what ``mpc`` has read: the model with its numbers, the options, and the symbols' values

    Attributes
    ----------
    status : of the latest control: ``SOLVED`` (0), ``UNFINISHED``, ``INFEASIBLE``, ``SHIFTED`` or ``SAFE`` (4)
    last : the plan behind it
    parameters : the symbols whose values each call may change

    After a call on a batch, ``status`` is an array of the batch's shape, and ``last`` is a list in its order.
    Before the first call both are None.

    Examples
    --------
    >>> import symlmg as sl
    >>> controller = sl.mpc(sl.LinearSystem(1, 1), sl.quadratic(1), sl.FiniteHorizon(5), R=1, limits=(-1, 1))
    >>> controller([[5], [float("nan")]]), controller.status
    (array([[-1.],
           [ 0.]]), array([0, 4]))
    """

    def __init__(self, problem: Bound, fixed: Fixed, references: References) -> None:
        self.problem, self.fixed, self.references = problem, fixed, references
        self._model, self._shape = problem.model, (problem.model.n,)
        #: The first state of the latest run, about which an export is checked.
        self.start: Array | None = None
        self._compile()
        self.reset()

    def _compile(self) -> None:
        unknown = np.full(self._shape, np.nan)
        STEP(FLOAT, new_memory(self.problem), unknown, np.empty(self._model.m), self.fixed, model=self._model)
        self._model.constant_cost(self.problem.numbers.data, self.problem.steps, 1.0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._compile()

    def reset(self) -> None:
        """Forget the plan, and count the steps from zero. The parameters keep their values."""
        self._memories: list[PlanMemory] = []
        self._batch: tuple[int, ...] | None = None
        self._t = 0

    def fresh(self) -> Self:
        """Another controller for the same problem and parameters, with no plan yet."""
        other = copy.copy(self)
        other.references = self.references.copy()
        other.reset()
        return other

    def __call__(
        self,
        x: Numbers,
        t: int | None = None,
        /,
        parameters: Mapping[Any, Reference] | None = None,
        **named: Reference,
    ) -> Array:
        """The control (..., m) for the state (..., n). Each state of a batch has a plan of its own.

        ``t`` is the number of the step; any but the next one starts afresh. ``parameters``, or keywords with their
        names, give new values, which last until they are changed.
        """
        if isinstance(t, Mapping) and parameters is None:
            t, parameters = None, t
        batch: tuple[int, ...] = ()
        if type(x) is not np.ndarray or x.shape != self._shape or x.dtype != np.float64:
            x, batch = read_points(read_floats(x, "x", allow="nan inf"), self._model.n, "x")
            if not len(x):
                raise InputError("x is empty; give at least one state.")
            x = x if batch else x[0]
        now = self._t if t is None else read_count(t, "t")
        if parameters is not None or named:
            self.references.update(parameters, named)
        if batch != self._batch or now != self._t:
            self._memories = [new_memory(self.problem) for _ in range(len(x) if batch else 1)]
            self.references.is_new, self.start = True, x[0].astype(float) if batch else x.astype(float)
        if self.references.is_new:
            self.references.write(self._memories, batch, now)
        self._batch, self._t = batch, now + 1
        if not batch:
            u = np.empty(self._model.m)
            STEP(FLOAT, self._memories[0], x, u, self.fixed, model=self._model)
            return u
        controls = np.empty((len(x), self._model.m))
        for memory, state, u in zip(self._memories, x, controls):
            STEP(FLOAT, memory, state, u, self.fixed, model=self._model)
        return controls.reshape(*batch, self._model.m)

    @property
    def parameters(self) -> tuple[Any, ...]:
        return self._model.parameters

    @property
    def costs(self) -> Costs:
        """What ``simulate`` reports: the running cost at each step, under the parameters as they are now."""
        return RunCosts(self.problem, self.references.copy()).costs

    @property
    def status(self) -> Status | Array | None:
        if self._batch is None:
            return None
        statuses = [int(memory.notes[STATUS]) for memory in self._memories]
        return np.reshape(statuses, self._batch) if self._batch else Status(statuses[0])

    @property
    def last(self) -> RecedingPlan | list[RecedingPlan] | None:
        if self._batch is None:
            return None
        plans = list(map(self._plan, self._memories))
        return plans if self._batch else plans[0]

    def _plan(self, memory: PlanMemory) -> RecedingPlan:
        work, notes, problem = memory.work, memory.notes, self.problem
        status, (states, controls) = Status(int(notes[STATUS])), (part.copy() for part in work.path)
        if status == Status.SAFE:
            states[:], controls[:] = np.nan, self.fixed.safe
        cost = notes[COST] + self._model.constant_cost(work.numbers.data, problem.steps, work.numbers.discount)
        cost += problem.term_constants.total
        violation = np.nan if status >= Status.SHIFTED else float(notes[VIOLATION])
        K, iterations = work.gains[:, :, 1:].copy(), int(notes[ITERATIONS])
        return RecedingPlan(states, controls, float(cost), K, iterations, problem.limits, status, violation=violation)

    def __repr__(self) -> str:
        model = self._model
        sizes = f"states={model.n}, controls={model.m}, steps={self.problem.steps}"
        return f"RecedingController({sizes}, parameters={list(self.parameters)}, status={self.status!r})"
