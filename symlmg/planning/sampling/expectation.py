"""A policy's expected cost on a finite system, from the chance of each state at each step.

Runs miss any outcome that is much rarer than one in their number, however costly. This sum misses none.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.models.criteria import at_step
from symlmg.models.finite import FiniteSystem

from .run_weights import EXIT_STEPS, RunWeights

#: Runs are trapped if none exits in this many steps.
TRAPPED_STEPS = 5000

#: The probabilities (states, actions) of a policy, for some states at a step.
Chances = Callable[[Array, int], Array]


class Task(NamedTuple):
    """``cost[state, action]`` may have a leading axis for time."""

    system: FiniteSystem
    cost: Array
    terminal: Array
    final: Array
    weights: RunWeights
    start: int


def forbidden_action(state: int) -> InputError:
    return InputError(f"policy takes a forbidden action in state {state}; correct it.")


def _step(task: Task, chances: Array, states: Array, t: int) -> tuple[Array, sparse.csr_array]:
    """The expected cost at each of these states, and the chances (next, states) of their moves."""
    rows, actions = np.nonzero(chances)
    paid, taken = at_step(task.cost, t)[states[rows], actions], chances[rows, actions]
    if np.isinf(paid).any():
        raise forbidden_action(states[rows[np.isinf(paid).argmax()]])
    mixing = sparse.csr_array((taken, (rows, np.arange(len(rows)))), shape=(len(states), len(rows)))
    return mixing @ paid, (mixing @ task.system.chosen(actions, states[rows])).T


def expected_costs(task: Task, chances: Chances) -> tuple[Array, Array]:
    """The chance of each first action, and the expected cost of a run that starts with it."""
    system, weights, start = task.system, task.weights, np.array([task.start])
    first = chances(start, 0)[0]
    tried = np.flatnonzero(first)
    paid, moves = _step(task, np.eye(system.actions)[tried], np.repeat(start, len(tried)), 0)
    totals = paid * weights.running(0, False)
    # For each state and each first action, the chance of being there.
    mass = moves @ np.eye(len(tried))
    largest = abs(task.cost[np.isfinite(task.cost)]).max() + abs(task.final).max()
    until_exit = task.terminal.any() and not weights.is_truncated
    steps = max(weights.steps, EXIT_STEPS) if until_exit else weights.steps
    known, earlier = None, np.inf
    for t in range(1, steps):
        totals += task.final[task.terminal] @ mass[task.terminal]
        mass[task.terminal] = 0
        if mass.sum() * largest * (steps - t) <= FLOAT.epsilon * abs(totals).min():
            mass[:] = 0
            break
        if until_exit and t % TRAPPED_STEPS == 0:
            weights.require_exits(t > system.size and mass.sum() > (1 - 1e-9) * earlier, totals)
            earlier = mass.sum()
        states = np.flatnonzero(mass.any(axis=1))
        now = states, chances(states, t)
        if known is None or task.cost.ndim > 2 or not all(map(np.array_equal, now, known)):
            known, (paid, moves) = now, _step(task, now[1], states, t)
        totals += weights.running(t, False) * (paid @ mass[states])
        mass = moves @ mass[states]
    weights.require_exits(mass[~task.terminal].sum() * largest * steps > 1e-3 * abs(totals).max(), totals)
    totals += (weights.final(weights.steps, task.terminal) * task.final) @ mass
    costs = np.full(system.actions, np.nan)
    costs[tried] = totals
    return first, costs
