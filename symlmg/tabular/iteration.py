"""Value and policy iteration over an infinite horizon.

With a discount, each backup brackets the optimal value, and both methods stop when the bracket is tight. Without one
there is no cheap bound, so they stop when the exact value of a policy shows that it cannot be improved.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..errors import ConvergenceError
from ..fields import FLOAT, Array
from ..models.criteria import AverageCost, Discounted
from ..progress import progress
from .backups import PolicyBackups
from .process import Process

METHODS = ("policy_iteration", "value_iteration")
#: Sweeps go on while they promise to reach their goal within this many more: for a changing policy, for a settled one.
SWEEPS, MOST_SWEEPS = 40, 150
#: At first, a linear solve follows this many runs of sweeps that fell short.
FIRST_INTERVAL = 12.0
SLIGHT_DISCOUNT = 1e-7


class Optimum(NamedTuple):
    value: Array
    policy: Array
    average: Any = 0.0
    error_bound: float | None = None
    iterations: int = 0


#: After each backup, the result so far and whether it is final.
Iterates = Iterator[tuple[Optimum, bool]]


def optimum(process: Process, method: str, tolerance: float, limit: int) -> Optimum:
    by_values = method == "value_iteration"
    if isinstance(process.criterion, Discounted):
        iterates = _discounted_values(process, tolerance) if by_values else _discounted_policies(process, tolerance)
    else:
        start = _undiscounted_start(process, limit)
        iterates = _undiscounted_values(process, start) if by_values else _undiscounted_policies(process, start)
    for count, (found, done) in progress(zip(range(1, limit + 1), iterates), "backups"):
        if done:
            return found._replace(iterations=count)
    raise ConvergenceError(
        f"solve_mdp did not converge in {limit} iterations; raise max_iterations, or use policy iteration.", found.value
    )


def _bracket(value: Array, backed: Array, discount: float) -> tuple[Array, float]:
    """The middle and the half-width of the range in which the fixed point of a backup lies."""
    change, lever = backed - value, discount / (1 - discount)
    high, low = change.max(), change.min()
    return backed + lever * (high + low) / 2, float(lever * (high - low) / 2)


def _allowed_error(value: Array, discount: float, tolerance: float) -> float:
    return float((tolerance + 8 * FLOAT.epsilon / (1 - discount)) * abs(value).max())


def _discounted_values(process: Process, tolerance: float) -> Iterates:
    policy, value = process.cost.argmin(axis=0), np.zeros(len(process.states))
    while True:
        Q = process.backup(value)
        backed = Q.min(axis=0)
        middle, bound = _bracket(value, backed, process.discount)
        done = bound <= _allowed_error(middle, process.discount, tolerance)
        if done:
            policy = process.improved(policy, Q, value)[0]
        yield Optimum(middle, policy, error_bound=bound), done
        value = backed


def _discounted_policies(process: Process, tolerance: float) -> Iterates:
    """A policy that is still changing is only a way to a better one, so a few sweeps stand in for its value.

    Where sweeps fall short, a linear solve takes over now and then: more often if it changes the policy in many more
    states than sweeps did, and less often if not, as in a maze, where news travels one state for each backup.
    """
    policy, discount = process.cost.argmin(axis=0), process.discount
    value, wanted, changes = process.under(policy, process.cost), np.inf, len(policy)
    backups, shortfalls, interval = PolicyBackups(process), 0, FIRST_INTERVAL
    while True:
        value, reached = _swept(backups.under(policy), value, discount, wanted, SWEEPS if changes else MOST_SWEEPS)
        shortfalls += not reached
        if solved := not reached and (not changes or shortfalls >= interval):
            value, shortfalls = process.evaluate(policy, value)[0], 0
        Q = process.backup(value)
        policy, changed = process.improved(policy, Q, value)
        before, changes = changes, int(changed.sum())
        if solved:
            interval = interval / 2 if changes > 2 * before else 2 * interval
        value, bound = _bracket(value, Q.min(axis=0), discount)
        allowed = _allowed_error(value, discount, tolerance)
        yield Optimum(value, policy, error_bound=bound), bound <= allowed or (solved and not changes)
        wanted = max(allowed, bound * min(changes / len(policy), 0.5) ** 0.5)


def _swept(
    backup: Callable[[Array], Array], value: Array, discount: float, wanted: float, most: int
) -> tuple[Array, bool]:
    """A policy's value, and whether it is within ``wanted``. It stops once ``most`` more sweeps would not do."""
    previous = np.inf
    while True:
        for _ in range(3):
            before, value = value, backup(value)
        middle, bound = _bracket(before, value, discount)
        if bound <= wanted or not bound * min(bound / previous, 1) ** (most / 3) <= wanted:
            return middle, bound <= wanted
        previous = bound


def _undiscounted_start(process: Process, limit: int) -> Array:
    """A policy with a finite value.

    On the way from a poor policy to the least average cost lie chains that almost never mix, whose values float64
    cannot resolve. So the way is gone under a slight discount, which bounds them.
    """
    if not isinstance(process.criterion, AverageCost):
        return process.exiting_policy()
    common = process.common_class()
    discounted = Process(process.system, process.cost.T, Discounted(1 - SLIGHT_DISCOUNT))
    return process.with_one_class(optimum(discounted, "policy_iteration", 1e-10, limit).policy, common)


def _undiscounted_policies(process: Process, policy: Array) -> Iterates:
    value = None
    while True:
        value, average = process.evaluate(policy, value)
        policy, changed = process.improved(policy, process.backup(value), value)
        yield Optimum(value, policy, average), not changed.any()
        if isinstance(process.criterion, AverageCost):
            policy = process.with_one_class(policy, changed)


def _undiscounted_values(process: Process, policy: Array) -> Iterates:
    """Runs of backups, each four times as long as the last. A run starts from the exact value of the greedy policy."""
    value, length = None, 7
    is_average = isinstance(process.criterion, AverageCost)
    while True:
        if is_average:
            policy = process.with_one_class(policy)
        value, average = process.evaluate(policy, value)
        for count in range(length):
            Q = process.backup(value)
            policy, changed = process.improved(policy, Q, value)
            yield Optimum(value, policy, average), count == 0 and not changed.any()
            backed = np.where(process.terminal, process.final, process.under(policy, Q))
            # Half steps keep a periodic chain from oscillating.
            value = (value + backed) / 2 - (value[0] + backed[0]) / 2 if is_average else backed
        length *= 4
