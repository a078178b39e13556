"""How far a fitted controller strays from held-out recordings, beside a guess that has learnt nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from symlmg.fields import FLOAT, Array
from symlmg.models.linear import LinearSystem
from symlmg.models.rollouts import rollout

from .recordings import Pairs

MOST_STEPS, MOST_STARTS = 10, 100

Feedback = Callable[[Array, int], Array]


@dataclass(frozen=True, eq=False)
class Replay:
    system: LinearSystem
    policy: Feedback
    #: Stretches of consecutive states (steps + 2, stretches, n). Replay starts from the second of each.
    recorded: Array

    @classmethod
    def of(cls, system: LinearSystem, policy: Feedback, pairs: Pairs, held_out: Array) -> "Replay | None":
        """None if no two of the ``held_out`` pairs follow each other."""
        x = pairs.x[held_out]
        following = pairs.following[held_out]
        trial = pairs.trial[held_out]
        breaks = np.flatnonzero((following[:-1] != x[1:]).any(axis=1) | (trial[:-1] != trial[1:])) + 1
        runs = [run for run in np.split(np.arange(len(x)), breaks) if len(run) > 1]
        if not runs:
            return None
        length = min(MOST_STEPS + 1, int(np.median([len(run) for run in runs])))
        firsts = np.concatenate([run[: 1 + len(run) - length] for run in runs if len(run) >= length])
        firsts = firsts[:: 1 + (len(firsts) - 1) // MOST_STARTS]
        return cls(system, policy, np.concatenate([x[None, firsts], following[np.arange(length)[:, None] + firsts]]))

    @property
    def steps(self) -> int:
        return len(self.recorded) - 2

    def _error(self, policy: Feedback) -> Array:
        run = rollout(self.recorded[1], self.steps, policy, self.system.step)
        states = np.array([following for *_, following in run])
        return np.sqrt(np.mean((states - self.recorded[2:]) ** 2, axis=(0, 1)))

    @cached_property
    def error(self) -> Array:
        return self._error(self.policy)

    @cached_property
    def baseline_error(self) -> Array:
        """Constant velocity is no control where the control is a force, and the last control where it is a speed."""
        before, start = self.recorded[:2]
        nothing = np.zeros((len(start), self.system.control_dim))
        pushed = start - self.system.step(before, nothing)
        last = np.linalg.lstsq(self.system.matrices(FLOAT)[1], pushed.T)[0].T
        coasting, holding = self._error(lambda x, t: nothing), self._error(lambda x, t: last)
        return holding if (holding < coasting).sum() > (coasting < holding).sum() else coasting
