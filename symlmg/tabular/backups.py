"""Backups under one policy after another.

Picking a policy's rows out of a sparse matrix costs as much as several backups. So where the system's rows can be
padded to one length, only those that change are replaced.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from symlmg.fields import Array

from .process import Process


class PolicyBackups:
    def __init__(self, process: Process) -> None:
        self.process, self.padded = process, getattr(process.system, "padded", None)
        if self.padded:
            columns, size = self.padded[0], len(process.states)
            self.policy, self.cost = np.full(size, -1), np.zeros(size)
            starts = np.arange(size + 1, dtype=columns.dtype) * columns.shape[1]
            entries = np.zeros(starts[-1]), np.zeros(starts[-1], columns.dtype), starts
            self.chain = sparse.csr_array(entries, shape=(size, size))

    def under(self, policy: Array) -> Callable[[Array], Array]:
        """The backup of a value. It holds until the next call."""
        process = self.process
        if not self.padded:
            chain, cost = process.system.chosen(policy), process.under(policy, process.cost)
            return lambda value: cost + chain @ (process.discount * value)
        states = np.flatnonzero(policy != self.policy)
        self.policy, rows = policy, policy[states] * len(policy) + states
        columns, chances = (part.take(rows, axis=0) for part in self.padded)
        self.chain.indices.reshape(len(policy), -1)[states] = columns
        self.chain.data.reshape(len(policy), -1)[states] = process.discount * chances
        self.cost[states] = process.cost.take(rows)
        return lambda value: self.cost + self.chain @ value
