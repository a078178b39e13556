"""Stepping a closed loop on a batch, and what ``simulate`` makes of it: states, controls and their costs."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from symlmg.fields import Array
from symlmg.progress import progress

from .costs import Costs
from .records import Record


def rollout(
    x: Array, steps: int, control: Callable[[Array, int], Array], following: Callable[[Array, Array, int], Array]
) -> Iterator[tuple[int, Array, Array, Array]]:
    """For each step: its number, the states, their controls and the next states."""
    for t in range(steps):
        u = control(x, t)
        next_x = following(x, u, t)
        yield t, x, u, next_x
        x = next_x


@dataclass(frozen=True, eq=False, repr=False)
class Rollouts(Record):
    """``states`` (steps + 1, ..., n) and ``controls`` (steps, ..., m); costs have the batch's shape.

    Costs are discounted totals, and None where neither the policy nor the call supplied them.
    """

    states: Array
    controls: Array
    batch: tuple[int, ...] = dataclasses.field(repr=False)
    costs: Costs = dataclasses.field(repr=False)

    def _flat(self, array: Array) -> Array:
        return array.reshape(len(array), int(np.prod(self.batch)), *array.shape[1 + len(self.batch) :])

    @cached_property
    def _going(self) -> Array:
        """Whether each rollout has not yet ended at each time."""
        states, terminal = self._flat(self.states), self.costs.terminal
        if terminal is None:
            return np.ones(states.shape[:2], bool)
        return np.logical_and.accumulate([~terminal(x) for x in states])

    def _total(self, stage: Callable[[int], Array]) -> Array:
        discount, total = float(self.costs.discount), np.zeros(self._going.shape[1])
        for t in progress(range(len(self.controls)), "costs", len(self.controls)):
            total += discount**t * np.where(self._going[t], stage(t), 0)
        return total

    @cached_property
    def state_cost(self) -> Array | None:
        """The running state costs, and the final cost if the run reached its horizon or its exit."""
        costs, states, steps = self.costs, self._flat(self.states), len(self.controls)
        if costs.state is None:
            return None
        running = costs.state
        total = self._total(lambda t: running(states[t], t))
        if costs.final and costs.terminal:
            exits = states[self._going.argmin(axis=0), np.arange(len(total))]
            total += np.where(self._going[-1], 0, costs.final(exits))
        elif costs.final and costs.steps in (None, steps):
            total += float(costs.discount) ** steps * costs.final(states[-1])
        return total.reshape(self.batch)[()]

    @cached_property
    def control_cost(self) -> Array | None:
        """For a game's policy, the sum of ``KL(passive || policy)``; otherwise the solver's own control cost."""
        if (control := self.costs.control) is None:
            return None
        states, controls = self._flat(self.states), self._flat(self.controls)
        return self._total(lambda t: control(states[t], controls[t], t)).reshape(self.batch)[()]

    @property
    def cost(self) -> Array | None:
        parts = [part for part in (self.state_cost, self.control_cost) if part is not None]
        return np.sum(parts, axis=0) if parts else None
