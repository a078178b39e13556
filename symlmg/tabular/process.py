"""A stationary decision process in floats, and the steps that value and policy iteration share.

A policy is a vector of actions. Action values ``Q`` have a row for each action, which makes minima over them fast.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.errors import ConvergenceError, IllPosedError
from symlmg.fields import Array

from .elimination import eliminated
from .factored import restricted
from .graphs import least_next, mean_change, recurrent_classes, require_exit, require_one_class, steps_to
from .linear_equations import SlowChainError, solve_chain, solve_until_exit
from .scales import NEGLIGIBLE, SPREAD, shared_and_rest
from .tilting import soft_rise

#: A policy changes only for a gain of this share of the numbers compared.
LEAST_GAIN = 1e-13
#: A gain of this share of the numbers compared is not rounding.
CLEAR_GAIN = 1e-9


class Process:
    def __init__(self, system: Any, cost: Array, discount: float, terminal: Array, final: Array) -> None:
        """``cost`` has a row for each action. With no discount and no terminal state, it is averaged."""
        self.system, self.discount, self.terminal, self.final = system, discount, terminal, final
        self.cost, self.states = np.ascontiguousarray(cost), np.arange(system.size)
        self.exits = bool(terminal.any())
        self.is_average = discount == 1 and not self.exits

    def under(self, policy: Array, table: Array) -> Array:
        """Each state's entry for its action."""
        return table.take(policy * len(policy) + self.states)

    @cached_property
    def split_cost(self) -> tuple[Array, Array]:
        return shared_and_rest(self.cost, axis=0)

    def choices(self, value: Array) -> Array:
        """The action values, less the cost that all of a state's actions share and that might round them away."""
        return self.split_cost[1] + self.system.action_values(self.discount * value).T

    def improved(self, policy: Array, Q: Array, size: Any) -> tuple[Array, Array]:
        """The greedy policy, and where it differs.

        It switches only for a gain beyond the rounding of numbers of this ``size``, so that ties cause no cycling.
        """
        changed = (self.under(policy, Q) > Q.min(axis=0) + LEAST_GAIN * size) & ~self.terminal
        policy = policy.copy()
        policy[changed] = Q[:, changed].argmin(axis=0)
        return policy, changed

    def evaluate(self, policy: Array, start: Array | None = None, slack: float = 0.0) -> tuple[Array, float]:
        """The policy's value, and its average cost or zero."""
        return self._value(self.system.chosen(policy), self.under(policy, self.cost), self.final, start, slack)

    def _value(
        self, chain: Any, cost: Array, final: Array, start: Array | None = None, slack: float = 0.0
    ) -> tuple[Array, float]:
        if not self.exits:
            return solve_chain(chain, cost, self.discount, start=start, tolerance=1e-14, slack=slack)
        try:
            return solve_until_exit(chain, cost, self.terminal, final, tolerance=1e-14), 0.0
        except (SlowChainError, ConvergenceError):
            value = eliminated(chain, cost, self.terminal, final)
            if not np.isfinite(value).all():
                raise
            return value, 0.0

    def cancelled(self, policy: Array, value: Array, average: float) -> Array:
        """How much cancels in each state's expected next value, and so leaves rounding that its size does not show."""
        cost = np.where(self.terminal, self.final, self.under(policy, self.cost))
        if not self.is_average and not cost.min() < 0 < cost.max():
            return np.zeros(len(value))
        chain = self.system.chosen(policy)
        if self.is_average:
            gross = abs(value) + min(SPREAD * abs(average), abs(value).max())
        else:
            gross = self._value(chain, abs(cost), abs(self.final))[0]
        return np.maximum(chain @ gross - abs(chain @ value), 0) + NEGLIGIBLE

    def still_exiting(self, policy: Array, old: Array, is_clear: Array) -> Array:
        """The policy, less any switches that rounding made and that close a cycle. Some switches are clear gains."""
        for doubtful in (~is_clear, None):
            stuck = np.isinf(steps_to(self.system.chosen(policy), self.terminal))
            if not stuck.any():
                return policy
            if doubtful is not None:
                policy = np.where(doubtful, old, policy)
        raise IllPosedError(
            "The cost is unbounded below: a cycle of negative cost never needs to exit. Use Discounted."
        )

    @cached_property
    def _allowed(self) -> Array:
        return np.isfinite(self.cost)

    def _mixture(self, actions: Array) -> Any:
        """A chain with every transition of the actions in this mask."""
        return self.system.operator((actions / np.maximum(actions.sum(axis=0), 1)).T)

    @cached_property
    def _reach(self) -> Any:
        return self._mixture(self._allowed)

    def _for_each_action(self, function: Callable[[Any], Array]) -> Array:
        chains = (self.system.chosen(np.full(self.system.size, action)) for action in range(self.system.actions))
        return np.array([function(chain) for chain in chains])

    def _towards(self, distances: Array, allowed: Array) -> Array:
        """For each state, among the allowed actions that can bring it closer, the one that does so most on average.

        Any such policy gets there in the end, but one that mostly drifts away may take longer than float64 can count.
        """
        closer = self._for_each_action(lambda chain: least_next(chain, distances) < distances)
        expected = self.system.action_values(np.minimum(distances, 1e300)).T
        return np.where(allowed, np.where(closer, expected, 1e308), np.inf).argmin(axis=0)

    def exiting_policy(self) -> Array:
        return self._towards(require_exit(self._reach, self.terminal, "by any allowed actions"), self._allowed)

    def more_patient(self, policy: Array, value: Array, Q: Array, size: Array) -> Array | None:
        """The policy, with any clear gains that take so many free steps that each step's share is below rounding.

        Such steps tie with the best, and stay on a plateau of the value. The policy that takes them towards the
        plateau's lower edges is valued, and followed wherever it is the better one. None if there is no such edge.
        """
        margin = CLEAR_GAIN * (size + abs(value))
        is_free = (self.cost <= margin) & (self.under(policy, Q) + margin >= Q) & ~self.terminal
        if not (is_free & (np.arange(len(Q))[:, None] != policy)).any():
            return None
        is_level = is_free & (self._for_each_action(lambda chain: mean_change(chain, value)) <= margin)
        falls = self._for_each_action(lambda chain: least_next(chain, value) < value - LEAST_GAIN * abs(value))
        if not (edges := (is_level & falls).any(axis=0)).any():
            return None
        distances = steps_to(self._mixture(is_level), edges)
        gains = self.cost + self._for_each_action(lambda chain: soft_rise(chain, value))
        descending = np.where(is_level & falls, gains, np.inf).argmin(axis=0)
        trial = np.where(edges, descending, self._towards(distances, is_level))
        trial = self._exiting(np.where(np.isfinite(distances), trial, policy), policy)
        if (trial == policy).all():
            return policy
        return self._exiting(np.where(self.evaluate(trial)[0] < value - margin, trial, policy), policy)

    def _exiting(self, policy: Array, old: Array) -> Array:
        return np.where(np.isinf(steps_to(self.system.chosen(policy), self.terminal)), old, policy)

    def common_class(self) -> Array:
        """The mask of the states that can be reached from everywhere."""
        return require_one_class(self._reach, "under every policy")

    def with_one_class(self, policy: Array, preferred: Array | None = None) -> Array:
        """Keep one recurrent class, and steer all other states to it.

        It is the one with the least average cost, among those that hold a ``preferred`` state if any does.
        """
        chain = self.system.chosen(policy)
        labels, closed = recurrent_classes(chain)
        if len(closed) == 1:
            return policy
        if preferred is not None and len(favoured := np.intersect1d(closed, labels[preferred])):
            closed = favoured
        recurrent = np.flatnonzero(np.isin(labels, closed))
        totals = solve_chain(restricted(chain, recurrent), self.under(policy, self.cost)[recurrent], 1 - 1e-7)[0]
        kept = labels == labels[recurrent[totals.argmin()]]
        return self.steered(policy, kept)

    def steered(self, policy: Array, kept: Array) -> Array:
        """The policy in the ``kept`` states, and elsewhere the quickest way to them."""
        distances = steps_to(self._reach, kept)
        if (cut_off := np.isinf(distances)).any():
            raise IllPosedError(
                f"The best policy has several recurrent classes: state {cut_off.argmax()} cannot reach "
                f"the cheaper state {kept.argmax()}, so the average cost depends on the start. Use Discounted."
            )
        return np.where(kept, policy, self._towards(distances, self._allowed))
