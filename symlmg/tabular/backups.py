"""The backups of a discounted process: with the best action, and with the policy that the last of those chose.

Both kinds keep lower bounds on the action values, and skip the actions that a change of value cannot have brought to
the front.
"""

import math
from typing import NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.staging import staged
from symlmg.models.finite import FiniteSystem

from .linear_equations import MANY_ENTRIES
from .process import LEAST_GAIN, Process

#: Entries of dense transition matrices that are copied at a time.
CHUNK = 64_000
#: A bound is loosened by this share of the values, which covers its rounding.
LOOSENING = 1e-9
#: Longer rows are summed by a loop.
MOST_UNROLLED = 16


class Backed(NamedTuple):
    """A value after a backup, the least and the greatest of its changes, and the same of its entries."""

    value: Array
    least_change: float
    greatest_change: float
    least: float
    greatest: float

    @classmethod
    def of(cls, before: Array, value: Array) -> "Backed":
        change = value - before
        return cls(value, change.min(), change.max(), value.min(), value.max())

    def bracket(self, discount: float) -> tuple[float, float]:
        """The shift to the middle of the range in which the backup's fixed point lies, and that range's half-width."""
        lever = discount / (1 - discount) / 2
        return lever * (self.greatest_change + self.least_change), lever * (self.greatest_change - self.least_change)

    def size(self, shift: float = 0.0) -> float:
        """The largest magnitude, after a shift."""
        return max(self.greatest + shift, -self.least - shift)


class Backups:
    """For any system, by its own products."""

    def __init__(self, process: Process) -> None:
        self.process, self.policy = process, process.cost.argmin(axis=0)
        self._value, self._Q = np.zeros(len(self.policy)), process.cost
        self._chain = None

    def _action_values(self, value: Array) -> Array:
        """Those that provably are not a state's best may be mere lower bounds above the best."""
        process, system, Q = self.process, self.process.system, self._Q
        change = process.discount * (value - self._value)
        if not change.any():
            return Q
        if isinstance(system, FiniteSystem) and isinstance(system.P, np.ndarray):
            close = np.flatnonzero(Q.min(axis=0) + np.ptp(change) + LOOSENING * abs(value).max() >= Q)
            if len(close) < 0.4 * Q.size:
                Q = Q + change.min()
                for rows in np.array_split(close, 1 + len(close) * len(value) // CHUNK):
                    Q.put(rows, process.cost.take(rows) + process.discount * (system.stacked[rows] @ value))
                return Q
        return process.cost + system.action_values(process.discount * value).T

    def best(self, value: Array, size: float, *, improves: bool) -> tuple[Backed, int]:
        """The backup of a value of about this size; and if it ``improves`` the policy, how many actions changed."""
        self._Q, self._value = self._action_values(value), value
        changes = 0
        if improves:
            self.policy, changed = self.process.improved(self.policy, self._Q, size)
            changes, self._chain = int(changed.sum()), None
        return Backed.of(value, self._Q.min(axis=0)), changes

    def following(self, value: Array) -> Backed:
        """Three backups under the policy. The changes are those of the last."""
        process = self.process
        if self._chain is None:
            self._chain = process.system.chosen(self.policy)
        cost = process.under(self.policy, process.cost)
        for _ in range(3):
            before, value = value, cost + self._chain @ (process.discount * value)
        return Backed.of(before, value)


class Rows(NamedTuple):
    """Sparse rows of one length, and the cost of each."""

    columns: Array
    chances: Array
    cost: Array

    @staged
    def backup(self, field: Field, row: int, value: Array, discount: float) -> float:
        total, width = 0.0, self.columns.shape[1]
        for k in range(width) if width <= MOST_UNROLLED else field.range(width):
            total += self.chances[row, k] * value[self.columns[row, k]]
        return self.cost[row] + discount * total


@staged
def _widened(ranges: tuple[float, ...], before: float, after: float) -> tuple[float, float, float, float]:
    change = after - before
    return min(ranges[0], change), max(ranges[1], change), min(ranges[2], after), max(ranges[3], after)


@staged
def _best(
    field: Field, rows: Rows, chosen: Rows, vectors: tuple[Array, ...], numbers: tuple[float, ...], actions: int
) -> tuple[float, ...]:
    """``rows`` has one for each state and then each action. ``bounds`` are kept less the ``rise`` since the start."""
    value, backed, policy, bounds = vectors
    discount, rise, least_gain, loosening = numbers
    changes, ranges = 0, (math.inf, -math.inf, math.inf, -math.inf)
    for state in range(len(value)):
        first = state * actions
        held = first + policy[state]
        present = chosen.backup(field, state, value, discount)
        best, lowest = held, present
        for row in range(first, first + actions):
            if bounds[row] + rise <= present:
                found = rows.backup(field, row, value, discount)
                bounds[row] = found - rise - loosening
                best = row if found < lowest else best
                lowest = min(lowest, found)
        if lowest + least_gain < present:
            changes += 1
            policy[state] = best - first
            chosen.columns[state] = rows.columns[best]
            chosen.chances[state] = rows.chances[best]
            chosen.cost[state] = rows.cost[best]
            bounds[held] = -math.inf
            bounds[best] = math.inf
        backed[state] = lowest
        ranges = _widened(ranges, value[state], lowest)
    return changes, *ranges


@staged
def _following(field: Field, chosen: Rows, value: Array, backed: Array, discount: float) -> tuple[float, ...]:
    ranges = math.inf, -math.inf, math.inf, -math.inf
    for state in range(len(value)):
        found = chosen.backup(field, state, value, discount)
        backed[state] = found
        ranges = _widened(ranges, value[state], found)
    return ranges


_BEST = Kernel(_best, lengths=["rows", "chosen", "vectors"])
_FOLLOWING = Kernel(_following, lengths=["chosen", "value", "backed"])


class SparseBackups(Backups):
    """For a system whose rows can be padded to one length. The policy's rows are kept together, and always current."""

    def __init__(self, process: Process, padded: tuple[Array, Array]) -> None:
        super().__init__(process)
        self.rows = Rows(*padded, process.cost.T.ravel())
        held = process.states * len(process.cost) + self.policy
        self.chosen = Rows(*(part.take(held, axis=0) for part in self.rows))
        self.bounds, self.rise = self.rows.cost.copy(), 0.0
        self.bounds[held] = np.inf

    def best(self, value: Array, size: float, *, improves: bool) -> tuple[Backed, int]:
        discount, backed = self.process.discount, np.empty(len(value))
        self.rise += discount * float((value - self._value).min())
        self._value = value
        vectors = value, backed, self.policy, self.bounds
        numbers = discount, self.rise, LEAST_GAIN * float(size), LOOSENING * float(size + abs(self.rise))
        changes, *ranges = _BEST(FLOAT, self.rows, self.chosen, vectors, numbers, len(self.process.cost))
        return Backed(backed, *ranges), changes

    def following(self, value: Array) -> Backed:
        for _ in range(3):
            before, value = value, np.empty(len(value))
            ranges = _FOLLOWING(FLOAT, self.chosen, before, value, self.process.discount)
        return Backed(value, *ranges)


def backups_of(process: Process) -> Backups:
    system = process.system
    if isinstance(system, FiniteSystem) and isinstance(system.P, tuple) and system.stacked.nnz >= MANY_ENTRIES:
        return Backups(process) if system.padded is None else SparseBackups(process, system.padded)
    return Backups(process)
