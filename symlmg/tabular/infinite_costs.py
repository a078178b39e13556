"""States of infinite value: those that cost infinity, and those that cannot keep clear of them.

The solvers need finite numbers. So each such state stands in as a copy of an open one, which no policy then enters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import FLOAT, Array, Field
from symlmg.models.finite import Tabular

from .factored import with_rows
from .graphs import steps_to, support
from .tilting import tilted


def stand_ins(walls: Array) -> Array:
    """For each state, itself or the open state that it copies."""
    if walls.all():
        raise IllPosedError("No state can keep clear of infinite costs, so every value is infinite; open a way.")
    return np.where(walls, walls.argmin(), np.arange(len(walls)))


def _grown(walls: Array, trapped: Callable[[Array], Array]) -> Array:
    while ((more := trapped(walls)) & ~walls).any():
        walls = walls | more
    return walls


def chain_walls(chain: Any, walls: Array, terminal: Array) -> Array:
    """For a controller that reweights transitions, and so needs just one open state to follow."""
    if not walls.any():
        return walls
    if not terminal.any():
        return _grown(walls, lambda walls: chain @ (~walls).astype(float) == 0)

    def cut_off(walls: Array) -> Array:
        avoiding = support(tilted(chain, np.where(walls, np.inf, 0.0), -1.0)[1])
        return ~terminal & ((chain @ (~walls).astype(float) == 0) | np.isinf(steps_to(avoiding, terminal & ~walls)))

    stand_ins(walls | ~terminal)
    return _grown(walls, cut_off)


def safe_actions(system: Tabular, allowed: Array | bool, walls: Array) -> Array:
    """The allowed actions (states, actions) that cannot lead into a wall."""
    return allowed & (system.action_values(walls.astype(float)) == 0)


def process_walls(system: Tabular, allowed: Array, walls: Array, terminal: Array) -> Array:
    """For a controller that picks actions, and so needs one whose every outcome is open."""

    def trapped(walls: Array) -> Array:
        safe = safe_actions(system, allowed, walls)
        stuck = ~safe.any(axis=1) & ~terminal
        if terminal.any() and not (stuck & ~walls).any():
            stand_ins(walls | ~terminal)
            reach = system.operator(safe / np.maximum(safe.sum(axis=1, keepdims=True), 1))
            return np.isinf(steps_to(reach, terminal & ~walls))
        return stuck

    return _grown(walls, trapped)


@dataclass(frozen=True, eq=False, repr=False)
class Copied(Tabular):
    """A system in which each state moves as its ``source`` does. Copies follow their source's probabilities."""

    system: Tabular
    source: Array

    @property
    def size(self) -> int:
        return self.system.size

    @property
    def actions(self) -> int:
        return self.system.actions

    def action_values(self, value: Array, field: Field = FLOAT) -> Array:
        return self.system.action_values(value, field)[self.source]

    def chain(self, policy: Array, field: Field = FLOAT) -> Any:
        return with_rows(self.system.operator(policy, field), self.source)

    def chosen(self, actions: Array, states: Array | None = None) -> Any:
        return self.system.chosen(actions, self.source if states is None else self.source[states])
