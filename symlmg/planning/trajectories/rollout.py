"""The one compiled rollout: of a line search, of ``cem``'s samples, and of ``plan``'s runs."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from symlmg.codegen.kernel import run_routine
from symlmg.fields import Array, Field
from symlmg.fields.staging import staged

from .stages import RolloutModel, StageData, inputs_at


class Samples(NamedTuple):
    """An array with the axes (time, coordinate, run), laid flat so that one kernel serves any count of runs."""

    flat: Array
    runs: int

    @classmethod
    def of(cls, array: Array) -> "Samples":
        """A view, if the array is contiguous."""
        return cls(np.ascontiguousarray(array, dtype=float).reshape(-1), array.shape[-1])

    def get(self, t: int, run: int, size: int) -> Array:
        return np.array([self.flat[(t * size + i) * self.runs + run] for i in range(size)])

    def put(self, t: int, run: int, values: Array) -> None:
        for i, value in enumerate(values):
            self.flat[(t * len(values) + i) * self.runs + run] = value


class Pilot(Protocol):
    """What chooses the controls of a rollout, and keeps what it wants of the result."""

    def control(self, field: Field, state: Array, t: int) -> Array: ...

    def arrive(self, field: Field, state: Array, t: int) -> Array:
        """The state at time ``t``, from the one that the plant has moved to."""


@staged
def compiled_rollout(
    field: Field, numbers: StageData, start: Array, steps: int, pilot: Pilot, *, model: RolloutModel
) -> Any:
    """The discounted cost of one run. It has no branch, so runs may share vector lanes."""
    state = pilot.arrive(field, start, 0).copy()
    total, weight = 0.0, 1.0
    for t in range(steps):
        control = pilot.control(field, state, t)
        following, cost = run_routine(field, model.step, state, control, *inputs_at(numbers, t))
        state = pilot.arrive(field, following, t + 1)
        total = total + weight * cost
        weight = weight * numbers.discount
    (cost,) = run_routine(field, model.finish, state, *inputs_at(numbers, steps))
    return total + weight * numbers.final_weight * cost
