"""Markov decision processes: ``v + c = min_a cost(x, a) + discount * E v(next)``."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..errors import IllPosedError, InputError
from ..fields import FLOAT, Array, Field, choose_field
from ..fields.choice import require_numbers
from ..fields.reading import read_array, read_count, read_float
from ..models.costs import required_arguments
from ..models.criteria import AverageCost, Criterion, FirstExit, at_step, check_steps, varying
from ..models.finite import Tabular
from ..models.records import Record
from ..progress import progress
from .games import presented
from .grid import Grid
from .iteration import METHODS, Optimum, optimum
from .linear import solve_chain, solve_until_exit
from .policies import GreedyPolicy
from .problem import MOST_EXACT_STATES, read_table, read_tabular, tabulated, terminal_mask
from .process import Process


def pair_costs(cost: Any, x: Array, controls: Array) -> Array:
    """A function of ``(x, u)``, or of ``x`` alone, for each state and each control."""
    if required_arguments(cost) == 1:
        found = np.repeat(cost(x), len(controls))
    else:
        found = cost(np.repeat(x, len(controls), axis=0), np.concatenate([controls] * len(x)))
    found = FLOAT.array(read_array(found, "What cost returned", allow="inf"))
    if found.size != len(x) * len(controls):
        raise InputError(f"cost returned shape {found.shape}; return one number for each row of its arguments.")
    return found.reshape(len(x), -1)


def read_action_costs(system: Tabular, cost: Any) -> Array:
    """``cost[state, action]``, perhaps with a leading axis for time."""
    if callable(cost):
        if isinstance(system, Grid):
            cost = pair_costs(cost, system.points, system.controls)
        else:
            cost = pair_costs(cost, np.arange(system.size), np.arange(system.actions))
    cost = read_array(cost, "cost", allow="inf")
    if cost.shape[-2:] != (system.size, system.actions) or cost.ndim > 3:
        if cost.ndim > 1 and cost.size != system.size:
            raise InputError(
                f"cost has shape {cost.shape}; give cost[state, action] of shape ({system.size}, {system.actions})."
            )
        cost = np.repeat(read_table(system, cost, "cost", allow="inf")[:, None], system.actions, axis=1)
    require_numbers("solve_mdp, which compares costs,", cost)
    if (cost == -np.inf).any():
        raise InputError("cost holds -inf. Costs are minimised, so forbid an action by +inf, and negate rewards.")
    return cost


@dataclass(frozen=True, eq=False, repr=False)
class MDPSolution(Record):
    """``value`` and the best ``actions``, both indexed by ``t`` for a finite horizon.

    No value is off by more than ``error_bound``.
    """

    system: Tabular = dataclasses.field(repr=False)
    cost: Any = dataclasses.field(repr=False)
    criterion: Criterion = dataclasses.field(repr=False)
    field: Field = dataclasses.field(repr=False)
    values: Array
    actions: Array
    average_cost: Any = None
    error_bound: float | None = None
    iterations: int = 0

    @cached_property
    def value(self) -> Any:
        return presented(self.system, self.values, hasattr(self.criterion, "steps"), self.field)

    @cached_property
    def policy(self) -> GreedyPolicy:
        return GreedyPolicy(self)

    def stage_cost(self, x: Array, t: int) -> Array:
        """The cost of each action at these states. Between a grid's nodes, a table is interpolated."""
        if not isinstance(self.system, Grid):
            return FLOAT.array(at_step(self.cost, t))[x]
        if callable(self.cost):
            return pair_costs(self.cost, x, self.system.controls)
        return self.system.mesh.interpolate(at_step(self.cost, t), x)


def _exact_best(system: Tabular, cost: Array, value: Array, field: Field) -> tuple[Array, Array]:
    allowed = cost != np.inf
    Q = field.array(np.where(allowed, cost, 0)) + system.action_values(value, field)
    numbers = Q if field is FLOAT else field.restore(Q)
    actions = np.where(allowed, numbers, np.inf).argmin(axis=1)
    return Q, actions


def _backward(system: Tabular, cost: Array, criterion: Any, field: Field) -> tuple[Array, Array]:
    values = field.zeros((criterion.steps + 1, system.size))
    actions = np.empty((criterion.steps, system.size), int)
    values[-1] = field.array(criterion.final)
    for t in progress(reversed(range(criterion.steps)), "backups", criterion.steps):
        Q, actions[t] = _exact_best(system, at_step(cost, t), values[t + 1] * field.array(criterion.discount), field)
        values[t] = Q[np.arange(system.size), actions[t]]
    return values, actions


def _polished(system: Tabular, cost: Array, criterion: Any, policy: Array, field: Field) -> Optimum:
    """Policy iteration in an exact or multiprecision field, from the float optimum."""
    states, terminal = np.arange(system.size), terminal_mask(system, criterion)
    discount = field.array(criterion.discount)
    while True:
        chain = system.chain(field.eye(system.actions)[policy], field)
        paid = field.array(np.where(terminal, 0, cost[states, policy]))
        if isinstance(criterion, FirstExit):
            value, offset = solve_until_exit(chain, paid, terminal, field.array(criterion.final), field), field.zero
        else:
            value, offset = solve_chain(chain, paid, discount, field)
        Q, best = _exact_best(system, cost, value * discount, field)
        gains = field.cancel(Q[states, policy], Q[states, best])
        changed = np.array([field.sign(gain) == 1 for gain in gains]) & ~terminal
        if not changed.any():
            return Optimum(value, policy, offset)
        policy = np.where(changed, best, policy)


def require_choices(table: Array, terminal: Array) -> None:
    forbidden = table == np.inf
    if forbidden.any() and (stuck := forbidden.all(axis=-1) & ~terminal).any():
        raise IllPosedError(
            f"cost forbids every action in state {int(np.argwhere(stuck)[0, -1])}, so its value is infinite. Allow "
            "one, or make the state terminal."
        )


def solve_mdp(
    system: Any,
    cost: Any,
    criterion: Criterion,
    *,
    method: str = "policy_iteration",
    tolerance: float = 1e-10,
    max_iterations: int = 1_000_000,
    field: Any = None,
) -> MDPSolution:
    """The optimal value and policy of a ``FiniteSystem`` or a ``Grid``.

    Parameters
    ----------
    cost : ``cost[state, action]``, where ``inf`` forbids an action; or a function of batches ``(x, u)``
    method : "policy_iteration" or "value_iteration"
    tolerance : with a discount, the bound on the *values'* error at which to stop, relative to their size.
        Without one, both methods stop only when the exact value of a policy shows that no action gains more than
        1e-12 of the largest value

    Under ``FirstExit`` the result is the best among the policies that do exit.

    Examples
    --------
    >>> import symlmg as sl
    >>> system = sl.FiniteSystem([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]])
    >>> solution = sl.solve_mdp(system, [[-5, -10], [1, float("inf")]], sl.Discounted(0.95))
    >>> solution.value.round(4), solution.actions
    (array([ 8.5714, 20.    ]), array([0, 0]))
    """
    if method not in METHODS:
        raise InputError(f"method is {method!r}; give one of {', '.join(METHODS)}.")
    system = read_tabular(system)
    table, criterion = read_action_costs(system, cost), tabulated(system, criterion)
    require_numbers("solve_mdp, which compares costs,", system, criterion)
    check_steps(criterion, varying(cost=(table, 2)))
    require_choices(table, terminal_mask(system, criterion))
    chosen = choose_field(system, criterion, table if table.dtype != object else table[table != np.inf], field=field)
    if chosen is not FLOAT:
        read_count(system.size, "The number of states of an exact solve", most=MOST_EXACT_STATES)
    kept_cost = cost if callable(cost) and isinstance(system, Grid) else table
    solution = partial(MDPSolution, system, kept_cost, criterion, chosen)
    if hasattr(criterion, "steps"):
        values, actions = _backward(system, table, criterion, chosen)
        return solution(chosen.restore(values), actions)
    tolerance = read_float(tolerance, "tolerance", above=0)
    max_iterations = read_count(max_iterations, "max_iterations", least=1)
    found = optimum(Process(system, table, criterion), method, tolerance, max_iterations)
    if chosen is not FLOAT:
        found = _polished(system, table, criterion, found.policy, chosen)._replace(iterations=found.iterations)
    average = chosen.result(found.average) if isinstance(criterion, AverageCost) else None
    return solution(chosen.restore(found.value[None]), found.policy, average, found.error_bound, found.iterations)
