"""Decision processes in an exact or multiprecision field."""

from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array, Field, exact_field
from symlmg.models.criteria import Criterion, FirstExit, at_step
from symlmg.models.finite import FiniteSystem, Tabular
from symlmg.progress import progress

from .finite_problem import final_costs, terminal_mask
from .iteration import Iterates, Optimum, settled
from .linear_equations import policy_value
from .process import Process

#: Rationals are quick on this many states.
FEW_STATES = 30


def _best(system: Tabular, cost: Array, value: Array, field: Field) -> tuple[Array, Array]:
    allowed = cost != np.inf
    Q = field.array(np.where(allowed, cost, 0)) + system.action_values(value, field)
    actions = np.where(allowed, field.restore(Q), np.inf).argmin(axis=1)
    return Q, actions


def exact_backward(system: Tabular, cost: Array, criterion: Any, field: Field) -> tuple[Array, Array]:
    values = field.zeros((criterion.steps + 1, system.size))
    actions = np.empty((criterion.steps, system.size), int)
    values[-1] = field.array(criterion.final)
    for t in progress(reversed(range(criterion.steps)), "backups", criterion.steps):
        Q, actions[t] = _best(system, at_step(cost, t), values[t + 1] * field.array(criterion.discount), field)
        values[t] = Q[np.arange(system.size), actions[t]]
    return values, actions


def exact_iterates(system: Tabular, cost: Array, criterion: Criterion, policy: Array, field: Field) -> Iterates:
    """Policy iteration from the float optimum, which leaves it little to do."""
    states, terminal = np.arange(system.size), terminal_mask(system, criterion)
    discount = field.array(criterion.discount)
    final = final_costs(system, criterion, field)
    while True:
        chain = system.chain(field.eye(system.actions)[policy], field)
        paid = field.array(np.where(terminal, 0, cost[states, policy]))
        value, average = policy_value(chain, paid, discount, terminal, final, field=field)
        Q, best = _best(system, cost, value * discount, field)
        gains = field.cancel(Q[states, policy], Q[states, best])
        changed = np.array([field.sign(gain) == 1 for gain in gains]) & ~terminal
        yield Optimum(value, policy, average), not changed.any()
        policy = np.where(changed, best, policy)


def beyond_doubt(process: Process, found: Optimum, limit: int) -> Optimum:
    """A small process settles in rationals what floats leave in doubt."""
    system = process.system
    if not found.is_doubtful or system.size > FEW_STATES or not isinstance(system, FiniteSystem):
        return found
    field, criterion = exact_field(), FirstExit(process.terminal, final=process.final)
    exact = settled(exact_iterates(system, process.cost.T, criterion, found.policy, field), limit)
    return found._replace(value=FLOAT.array(field.restore(exact.value)), policy=exact.policy)
