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

from .long_run import long_run_costs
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


class _Moves:
    """One step from some states, with these chances of their actions."""

    def __init__(self, task: Task, states: Array, chances: Array, t: int) -> None:
        self.states, self.chances = states, chances
        self.rows, actions = np.nonzero(chances)
        self.taken, sources = chances[self.rows, actions][:, None], states[self.rows]
        self.paid = at_step(task.cost, t)[sources, actions]
        if np.isinf(self.paid).any():
            raise forbidden_action(sources[np.isinf(self.paid).argmax()])
        self.arrivals = task.system.chosen(actions, sources).T

    def __call__(self, mass: Array) -> tuple[Array, Array]:
        """For columns of chances of these states: the expected costs, and the chances of all states a step later."""
        flows = mass.take(self.rows, axis=0) * self.taken
        return self.paid @ flows, self.arrivals @ flows


def widest_miss(task: Task) -> float:
    """A bound on the difference between the costs of two runs."""
    weights = task.weights
    if task.terminal.any() or (weights.is_average and weights.is_endless):
        return np.inf
    counted = 1 if weights.is_average else min(weights.steps, 1 / max(1 - weights.discount, FLOAT.epsilon))
    return float(counted * np.ptp(task.cost[np.isfinite(task.cost)]) + np.ptp(task.final))


def _costs_ahead(task: Task, chances: Chances, mass: Array) -> Array:
    """The long-run cost from the states that ``mass`` reaches, if the policy stays as it is where the runs are cut."""
    size, last = task.system.size, task.weights.steps - 1
    reached = mass.sum(axis=1) > 0
    frontier, found = np.flatnonzero(reached), []
    while len(frontier):
        now = chances(frontier, last)
        found.append(np.column_stack([frontier, now]))
        rows, actions = np.nonzero(now)
        following = np.unique(task.system.chosen(actions, frontier[rows]).nonzero()[1])
        frontier = following[~reached[following]]
        reached[frontier] = True
    table = np.concatenate(found)
    moves = _Moves(task, table[:, 0].astype(int), table[:, 1:], last)
    shares = sparse.csr_array((moves.taken[:, 0], (moves.rows, np.arange(len(moves.rows)))))
    ahead = np.zeros(size)
    chain = (shares @ moves.arrivals.T)[:, moves.states]
    ahead[moves.states] = long_run_costs(chain, shares @ moves.paid, task.weights.discount)
    return ahead


def expected_costs(task: Task, chances: Chances) -> tuple[Array, Array]:
    """The chance of each first action, and the expected cost of a run that starts with it."""
    system, weights, start = task.system, task.weights, np.array([task.start])
    first = chances(start, 0)[0]
    tried = np.flatnonzero(first)
    # For each state and each first action, the chance of being there.
    paid, mass = _Moves(task, np.repeat(start, len(tried)), np.eye(system.actions)[tried], 0)(np.eye(len(tried)))
    totals = paid * weights.running(0, False)
    largest = abs(task.cost[np.isfinite(task.cost)]).max() + abs(task.final).max()
    until_exit = task.terminal.any() and not weights.is_truncated
    steps = max(weights.steps, EXIT_STEPS) if until_exit else weights.steps
    moves, earlier = None, np.inf
    # The chances that the policy gave in the second half of the run, which show whether it varies in time.
    given, is_steady = np.full((system.size, system.actions), np.nan), weights.is_endless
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
        now = chances(states, t)
        is_known = moves and np.array_equal(states, moves.states) and np.array_equal(now, moves.chances)
        if moves is None or not is_known or task.cost.ndim > 2:
            moves = _Moves(task, states, now, t)
        if is_steady and (t == steps // 2 or (t > steps // 2 and not is_known)):
            is_steady = not (abs(given[states] - now) > 0).any()
            given[states] = now
        paid, mass = moves(mass.take(states, axis=0))
        totals += weights.running(t, False) * paid
    weights.require_exits(mass[~task.terminal].sum() * largest * steps > 1e-3 * abs(totals).max(), totals)
    totals += (weights.final(weights.steps, task.terminal) * task.final) @ mass
    if is_steady and mass.any():
        ahead, discount = _costs_ahead(task, chances, mass) @ mass, weights.discount
        totals = ahead if weights.is_average else totals + discount**steps * (ahead - paid / (1 - discount))
    costs = np.full(system.actions, np.nan)
    costs[tried] = totals
    return first, costs
