"""A planning problem's structure, as the routines that its solvers call at each step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.numeric.term_tables import Layout, traced_sum
from symlmg.algebra.terms import Block
from symlmg.codegen.ir.differentiation import along, gradient, jacobian, jacobian_work
from symlmg.codegen.ir.routine import Routine, needed
from symlmg.fields import Array
from symlmg.fields.linalg import symmetrised
from symlmg.fields.staging import staged
from symlmg.fields.trace import TRACE, call, minimum, vector
from symlmg.inputs.types import MaybeNone

from .backward_step import Damping, Spread, Taylor, backward_step

#: With more states and controls than this, a sweep's matrices stay in loops.
MOST_UNROLLED = 16
#: There, a Jacobian is found column by column if written out it would be this many times as long as its function.
DENSE = 3


class StageData(NamedTuple):
    """What a compiled model runs on: one row of ``data`` for all times or one for each, and its tables of terms."""

    data: Array
    tables: tuple[Array, ...]
    discount: float
    #: Under constraints, their multipliers, penalties and sizes at each time, with the shape (steps + 1, 3, count).
    duals: Array | MaybeNone = None
    final_weight: float = 1.0


@staged
def inputs_at(numbers: StageData, t: int) -> tuple[Any, ...]:
    """The last inputs of each routine."""
    row = numbers.data[min(t, len(numbers.data) - 1)]
    if numbers.duals is None:
        return row, t, *numbers.tables
    return row, t, *numbers.tables, numbers.duals[t]


class StageTrace:
    """A routine in the making. Its inputs are the arrays named here, and then those of ``inputs_at``."""

    def __init__(self, name: str, model: "RolloutModel", **shapes: tuple[int, ...]) -> None:
        self.routine, self.layouts, m = Routine(name), model.layouts, model.m
        self.given = [self.routine.array(port, *shape) for port, shape in shapes.items()]
        row, self.t = self.routine.array("data", model.width), self.routine.index("t")
        self.lower, self.upper, self.data = row[:m], row[m : 2 * m], row[2 * m :]
        self.ranges = []
        for i, layout in enumerate(self.layouts):
            self.routine.row(f"TERMS{i}", layout.width, self.t)
            self.ranges.append((self.routine.lookup(f"FIRST{i}", self.t), self.routine.lookup(f"END{i}", self.t), 10))
        count = model.constraint_count
        duals: Array = self.routine.array("duals", 3, count) if count else np.empty((3, 0))
        self.multipliers, self.penalties = duals[0], duals[1]

    def sum(self, evaluate: Callable[[Block], Array], size: int) -> Array:
        """The sum of ``evaluate(term)`` over this step's terms."""
        sums = (
            traced_sum(self.routine, f"TERMS{i}", layout, rows, evaluate)
            for i, (layout, rows) in enumerate(zip(self.layouts, self.ranges))
        )
        return sum(sums, TRACE.zeros(size))


class RolloutModel(ABC):
    """What a rollout needs. A data row starts with the limits of the ``m`` controls."""

    m: int
    state_size: int
    control_size: int
    width: int
    layouts: tuple[Layout, ...]
    constraint_count = 0
    #: Whether its solver changes the data, which then has a row for each time.
    writes_data = False

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """What finds this structure's kernels on disk. It takes no tracing."""

    @abstractmethod
    def following(self, stage: StageTrace, state: Array, control: Array) -> Array: ...

    @abstractmethod
    def cost(self, stage: StageTrace, state: Array, control: Array | None) -> Any:
        """With no control, the final cost."""

    def stage(self, name: str, **others: tuple[int, ...]) -> StageTrace:
        return StageTrace(name, self, state=(self.state_size,), control=(self.control_size,), **others)

    @cached_property
    def step(self) -> Routine:
        stage = self.stage("step")
        return stage.routine.returns(following=self.following(stage, *stage.given), cost=self.cost(stage, *stage.given))

    @cached_property
    def finish(self) -> Routine:
        stage = StageTrace("finish", self, state=(self.state_size,))
        return stage.routine.returns(cost=self.cost(stage, stage.given[0], None))


class Jacobian(NamedTuple):
    """A routine for a whole matrix, or for its product with a direction, which is then the fourth input."""

    routine: Routine
    by_columns: bool


class StageModel(RolloutModel):
    """What a descent needs. The first ``n`` and ``m`` entries of a state and a control are those that it moves."""

    n: int
    limited: bool
    #: Whether the dynamics or the constraints may have second derivatives.
    curves: bool

    @abstractmethod
    def expand(self, stage: StageTrace, state: Array, control: Array | None) -> Taylor:
        """Of a running cost, or with no control of the final one."""

    def moved(self, stage: StageTrace, state: Array, control: Array) -> Array:
        """The first ``n`` entries of the next state."""
        return self.following(stage, state, control)

    def bending(self, stage: StageTrace, state: Array, control: Array | None, costate: Array | None) -> Any:
        """The function whose second derivatives iLQR leaves out."""
        return 0.0

    def spread(self, state: Array, control: Array) -> Spread | None:
        return None

    def variances(self, state: Array, control: Array | None) -> list[Any]:
        """Of the entries that move, if they are random."""
        return []

    def point(self, state: Array, control: Array | None) -> Array:
        return state[: self.n] if control is None else np.concatenate([state[: self.n], control[: self.m]])

    def room(self, row: Array, control: Array) -> tuple[Array, Array] | None:
        m = self.m
        return (np.asarray(row[:m] - control[:m]), np.asarray(row[m : 2 * m] - control[:m])) if self.limited else None

    @property
    def is_large(self) -> bool:
        return self.n + self.m > MOST_UNROLLED

    def _bent(self, stage: StageTrace, state: Array, control: Array | None, costate: Array | None) -> Taylor:
        """The expansion with all second derivatives."""
        cost, point = self.expand(stage, state, control), self.point(state, control)
        bends = jacobian(gradient(self.bending(stage, state, control, costate), point), point)
        return Taylor(cost.slope, symmetrised(cost.curvature + bends))

    def _backward(self, *, second_order: bool) -> Routine:
        n, m = self.n, self.m
        stage = self.stage("backward", slope=(n,), curvature=(n, n), discount=(), ridge=(1,), weights=(m,), scales=(m,))
        state, control, slope, curvature, discount, *damping = stage.given
        value = Taylor(slope * discount, symmetrised(curvature) * discount)
        cost = self._bent(stage, state, control, value.slope) if second_order else self.expand(stage, state, control)
        slopes = jacobian(self.moved(stage, state, control), self.point(state, control))
        room = self.room(np.concatenate([stage.lower, stage.upper]), control)
        step = backward_step(TRACE, slopes, cost, value, Damping(*damping), room, self.spread(state, control))
        return stage.routine.returns(**{f"new_{name}": part for name, part in step._asdict().items()})

    @cached_property
    def backward(self) -> Routine:
        return self._backward(second_order=False)

    @cached_property
    def curved_backward(self) -> Routine:
        return self._backward(second_order=True)

    @cached_property
    def final_value(self) -> Routine:
        stage = StageTrace("final_value", self, state=(self.state_size,), second_order=())
        state, second_order = stage.given
        plain, bent = self.expand(stage, state, None), self._bent(stage, state, None, None)
        curvature = TRACE.where(TRACE.less(0, second_order), bent.curvature, plain.curvature)
        return stage.routine.returns(slope=plain.slope, curvature=curvature)

    @cached_property
    def running_expansion(self) -> Routine:
        stage = self.stage("running_expansion")
        return stage.routine.returns(**self.expand(stage, *stage.given)._asdict())

    def _jacobian(self, name: str, function: Callable[[StageTrace, Array, Array, Array], Array]) -> Jacobian:
        stage = self.stage(name, costate=(self.n,), direction=(self.n + self.m,))
        state, control, costate, direction = stage.given
        outputs, point = function(stage, state, control, costate), self.point(state, control)
        by_columns = jacobian_work(outputs, point) > DENSE * len(needed(outputs))
        found = along(outputs, point, direction) if by_columns else jacobian(outputs, point)
        return Jacobian(stage.routine.returns(out=found), by_columns)

    @cached_property
    def slopes(self) -> Jacobian:
        return self._jacobian("slopes", lambda stage, state, control, _: self.moved(stage, state, control))

    @cached_property
    def bends(self) -> Jacobian:
        def slope(stage: StageTrace, state: Array, control: Array, costate: Array) -> Array:
            return gradient(self.bending(stage, state, control, costate), self.point(state, control))

        return self._jacobian("bends", slope)

    def _measure(self, stage: StageTrace, state: Array, control: Array | None, first_state: Array) -> Routine:
        """One cost's slope; its stake, what is rounded in it, what unit moves cost, and the way gone by curvature.

        The stake is each slope times the way to the minimum along it, or the way already gone if that is shorter.
        """
        cost, point = self.expand(stage, state, control), self.point(state, control)
        origin = self.point(first_state, None if control is None else TRACE.zeros(self.m))
        curvatures = [call("fabs", entry) for entry in np.diagonal(cost.curvature)]
        stake = sum(size * variance for size, variance in zip(curvatures, self.variances(state, control))) / 2
        rounded = call("fabs", self.cost(stage, state, control))
        steepness = vector(curvatures) @ ((point - origin) * (point - origin))
        for value, start, signed, curvature in zip(point, origin, cost.slope, curvatures):
            slope, gone = call("fabs", signed), 2 * call("fabs", value - start)
            stake = stake + 2 * slope * (gone if curvature == 0 else minimum(gone, slope / curvature))
            rounded = rounded + slope * call("fabs", value)
        return stage.routine.returns(
            slope=cost.slope,
            sizes=[stake, rounded, sum(curvatures) + sum(call("fabs", entry) for entry in cost.slope), steepness],
        )

    @cached_property
    def measure(self) -> Routine:
        stage = self.stage("measure", first_state=(self.state_size,))
        return self._measure(stage, *stage.given)

    @cached_property
    def final_measure(self) -> Routine:
        stage = StageTrace("final_measure", self, state=(self.state_size,), first_state=(self.state_size,))
        return self._measure(stage, stage.given[0], None, stage.given[1])
