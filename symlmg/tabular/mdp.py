"""Markov decision processes: ``v + c = min_a cost(x, a) + discount * E v(next)``."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic, Literal, TypeAlias, overload

import numpy as np

from symlmg.errors import IllPosedError, InputError, LimitError
from symlmg.fields import FLOAT, Array, Field, choose_field
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.reading import is_function, read_array, read_choice, read_count, read_float
from symlmg.inputs.types import FieldChoice, Numbers
from symlmg.models.costs import required_arguments
from symlmg.models.criteria import (
    AverageCost,
    Criterion,
    Discounted,
    FiniteHorizon,
    FirstExit,
    at_step,
    check_steps,
    varying,
)
from symlmg.models.finite import FiniteSystem, Tabular
from symlmg.models.records import Record
from symlmg.progress import progress

from .exact_mdp import beyond_doubt, exact_backward, exact_iterates
from .finite_games import Value, presented
from .finite_problem import MOST_EXACT_STATES, final_costs, read_table, read_tabular, tabulated, terminal_mask
from .grid import Grid
from .infinite_costs import Copied, process_walls, safe_actions, stand_ins
from .interpolation import GridFunction
from .iteration import METHODS, Optimum, optimum, settled
from .linear_equations import SLOWEST_MIXING, SlowChainError
from .policy_tables import GreedyPolicy
from .process import Process
from .scales import CostUnits, largest_finite, shared_and_rest
from .time_limits import require_within_time_limit

#: A table by state and action, or by state, or a function of batches.
ActionCost: TypeAlias = Numbers | Callable[..., Numbers]
Method: TypeAlias = Literal["policy_iteration", "value_iteration"]


def pair_costs(cost: Any, x: Array, controls: Array) -> Array:
    """A function of ``(x, u)``, or of ``x`` alone, for each state and each control."""
    if (arguments := required_arguments(cost)) > 2:
        raise InputError(f"cost takes {arguments} arguments; give a function of (x, u), or a table for each step.")
    if arguments == 1:
        found, count = cost(x), len(x)
    else:
        found = cost(np.repeat(x, len(controls), axis=0), np.concatenate([controls] * len(x)))
        count = len(x) * len(controls)
    found = read_array(found, "What cost returned", allow="inf")
    require_numbers("A cost function", found)
    if found.shape not in ((), (count,), (count, 1)):
        raise InputError(f"cost returned shape {found.shape}; return one number for each row of its arguments.")
    rows = np.broadcast_to(FLOAT.array(found).ravel(), count).reshape(len(x), -1)
    return np.repeat(rows, len(controls), axis=1) if arguments == 1 else rows


def read_action_costs(system: Tabular, cost: Any, terminal: Array | None = None) -> Array:
    """``cost[state, action]``, perhaps with a leading axis for time. ``terminal`` states take no action."""
    actions = np.arange(system.actions)
    if is_function(cost):
        if isinstance(system, Grid):
            cost = pair_costs(cost, system.points, system.controls)
        else:
            cost = pair_costs(cost, np.arange(system.size), actions)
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
    if system.unavailable is not None:
        used = cost != np.inf if terminal is None else (cost != np.inf) & ~terminal[:, None]
        system.require_available(used, "forbid it by a cost of inf")
    return cost


@dataclass(frozen=True, eq=False, repr=False)
class MDPSolution(Record, Generic[Value]):
    """``value`` and the best ``actions``, both indexed by ``t`` for a finite horizon.

    Under a discount, no value is off by more than ``error_bound``, which counts the rounding of the largest.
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
    #: The values less an offset, where that rounds away digits that the policy needs.
    reduced: Array | None = dataclasses.field(default=None, repr=False)

    @cached_property
    def value(self) -> Value:
        return presented(self.system, self.values, isinstance(self.criterion, FiniteHorizon), self.field)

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


def _backward(system: Tabular, cost: Array, final: Array, criterion: Any) -> tuple[Array, Array]:
    values, states = np.empty((criterion.steps + 1, system.size)), np.arange(system.size)
    actions = np.empty((criterion.steps, system.size), int)
    discount = float(criterion.discount)
    values[-1], (shared, rest) = final, shared_and_rest(cost, axis=-1)
    for t in progress(reversed(range(criterion.steps)), "backups", criterion.steps):
        paid, following = at_step(rest, t), values[t + 1]
        if (walls := following == np.inf).any():
            paid = np.where(safe_actions(system, True, walls), paid, np.inf)
            following = np.where(walls, 0, following)
        Q = paid + system.action_values(discount * following)
        actions[t] = Q.argmin(axis=1)
        values[t] = at_step(shared, t, 1) + Q[states, actions[t]]
    return values, actions


def _forbids_all(table: Array) -> Array:
    forbidden = table == np.inf
    return forbidden.all(axis=-1) if forbidden.any() else forbidden[..., 0]


def _stationary(
    system: Tabular, cost: Array, final: Array, criterion: Criterion, solve: Callable[[Process], Optimum]
) -> Optimum:
    terminal, discount = terminal_mask(system, criterion), float(criterion.discount)
    walls = np.where(terminal, final == np.inf, _forbids_all(cost))
    if not walls.any():
        return solve(Process(system, cost.T, discount, terminal, final))
    allowed = cost < np.inf
    walls = process_walls(system, allowed, walls, terminal)
    source = stand_ins(walls)
    open_cost = np.where(safe_actions(system, allowed, walls), cost, np.inf)
    open_cost[terminal] = cost[terminal]
    found = solve(Process(Copied(system, source), open_cost[source].T, discount, terminal[source], final[source]))
    value = np.where(walls, np.inf, found.value)
    policy = np.where(walls, cost.argmin(axis=1), found.policy)
    return found._replace(value=value, policy=policy)


def _solve_in_floats(
    system: Tabular, table: Array, criterion: Criterion, solve: Callable[[Process], Optimum]
) -> dict[str, Any]:
    """The fields of an ``MDPSolution`` that hold the result."""
    cost = FLOAT.array(table)
    terminal = terminal_mask(system, criterion)
    final = final_costs(system, criterion)
    if terminal.any():
        # A terminal state pays nothing. Its action is one that it has, so that a simulation can run on.
        lacking = np.zeros(cost.shape, bool) if system.unavailable is None else system.unavailable
        cost = np.where(terminal[:, None], np.where(lacking & ~lacking.all(axis=1, keepdims=True), np.inf, 0), cost)
    units = CostUnits.of(cost, terminal, final)
    cost, final = units.cost(cost), units.final_cost(final)
    if isinstance(criterion, FiniteHorizon):
        values, actions = _backward(system, cost, final, criterion)
        values, reduced = units.values(values, criterion)
        return {"values": values, "reduced": reduced, "actions": actions}
    found = _stationary(system, cost, final, criterion, solve)
    values, reduced = units.values(found.value[None], criterion, found.average)
    result: dict[str, Any] = {
        "values": values,
        "reduced": reduced,
        "actions": found.policy,
        "iterations": found.iterations,
    }
    if found.error_bound is not None:
        rounding = 4 * FLOAT.epsilon * largest_finite(values)
        result["error_bound"] = float(found.error_bound / units.factor + rounding)
    if isinstance(criterion, AverageCost):
        result["average_cost"] = units.average(found.average)
    return result


def _first_policy(
    system: Tabular, table: Array, criterion: Criterion, solve: Callable[[Process], Optimum]
) -> tuple[Array, int]:
    """The float optimum and its iterations; or any policy of finite value, where floats cannot resolve the chain."""
    if isinstance(criterion, Discounted) and float(criterion.discount) > 1 - 1 / SLOWEST_MIXING:
        criterion = Discounted(1 - 1 / SLOWEST_MIXING)
    try:
        rough = _solve_in_floats(system, table, criterion, solve)
    except SlowChainError:
        if not isinstance(criterion, FirstExit):
            raise
        cost = np.where(table == np.inf, np.inf, 0.0)
        return Process(system, cost.T, 1.0, criterion.terminal, np.zeros(system.size)).exiting_policy(), 0
    return rough["actions"], rough["iterations"]


def _deciding_costs(system: Tabular, table: Array, criterion: Criterion) -> Array:
    """The costs that choose the field. A forbidden action's infinity makes floats of the whole numbers beside it."""
    if (table.dtype != object and system.size > MOST_EXACT_STATES) or (allowed := table != np.inf).all():
        return table
    costs = table[allowed]
    has_walls = _forbids_all(table).any() or np.any(getattr(criterion, "final", 0) == np.inf)
    is_whole = costs.dtype == float and not (costs % 1).any()
    return np.zeros(0, int) if is_whole and not has_walls else costs


def require_choices(table: Array, terminal: Array) -> None:
    if (stuck := _forbids_all(table) & ~terminal).any():
        raise IllPosedError(
            f"cost forbids every action in state {int(np.argwhere(stuck)[0, -1])}, so its value is infinite. Allow "
            "one, or make the state terminal."
        )


def _require_walls_that_bar(system: Tabular, table: Array, terminal: Array) -> None:
    """A state with no allowed action is a wall. If nothing leads to any such state, it is a slip in the table."""
    stuck = _forbids_all(table) & ~terminal
    if table.ndim == 2 and stuck.any() and (safe_actions(system, True, stuck) | stuck[:, None]).all():
        require_choices(table, terminal)


def _in_time(solution: MDPSolution[Any]) -> MDPSolution[Any]:
    system = solution.system
    require_within_time_limit(system, solution.criterion, lambda t: system.chosen(at_step(solution.actions, t, 1)))
    return solution


@overload
def solve_mdp(
    system: Grid,
    cost: ActionCost,
    criterion: FiniteHorizon,
    *,
    method: Method = "policy_iteration",
    tolerance: float = 1e-10,
    max_iterations: int = 1_000_000,
    field: FieldChoice = None,
) -> MDPSolution[tuple[GridFunction, ...]]: ...


@overload
def solve_mdp(
    system: Grid,
    cost: ActionCost,
    criterion: Discounted | AverageCost | FirstExit,
    *,
    method: Method = "policy_iteration",
    tolerance: float = 1e-10,
    max_iterations: int = 1_000_000,
    field: FieldChoice = None,
) -> MDPSolution[GridFunction]: ...


@overload
def solve_mdp(
    system: FiniteSystem,
    cost: ActionCost,
    criterion: Criterion,
    *,
    method: Method = "policy_iteration",
    tolerance: float = 1e-10,
    max_iterations: int = 1_000_000,
    field: FieldChoice = None,
) -> MDPSolution[Array]: ...


def solve_mdp(
    system: Tabular,
    cost: ActionCost,
    criterion: Criterion,
    *,
    method: Method = "policy_iteration",
    tolerance: float = 1e-10,
    max_iterations: int = 1_000_000,
    field: FieldChoice = None,
) -> MDPSolution[Any]:
    """The optimal value and policy of a ``FiniteSystem`` or a ``Grid``.

    Parameters
    ----------
    system, criterion : any criterion serves
    cost : ``cost[state, action]``, where ``inf`` forbids an action; ``cost[state]``; or a function of batches
        ``(x, u)``. A state whose every action is forbidden is a wall, and the value is infinite where no policy keeps
        clear of walls
    method : "policy_iteration" or "value_iteration"
    tolerance : with a discount, the bound on the *values'* error at which to stop, relative to their size less any
        offset. Without one, or where values differ in size by over 100 times, both methods stop only when the exact
        value of a policy shows that no action gains more than 1e-13 of its own state's numbers
    max_iterations : the most backups
    field : as for ``solve_lmg``

    Returns
    -------
    A solution with ``value``, ``actions`` (states,), ``policy`` and ``average_cost``; over a finite horizon, time is
    their first axis. Under ``FirstExit`` the result is the best among the policies that do exit.

    Examples
    --------
    >>> import symlmg as sl
    >>> system = sl.FiniteSystem([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]])
    >>> solution = sl.solve_mdp(system, [[-5, -10], [1, float("inf")]], sl.Discounted(0.95))
    >>> solution.value.round(4), solution.actions
    (array([ 8.5714, 20.    ]), array([0, 0]))
    """
    chosen_method = read_choice(method, "method", METHODS)
    system = read_tabular(system)
    criterion = tabulated(system, criterion, allow="inf")
    terminal = terminal_mask(system, criterion)
    table = read_action_costs(system, cost, terminal)
    require_numbers("solve_mdp, which compares costs,", system, criterion)
    check_steps(criterion, varying(cost=(table, 2)))
    tolerance = read_float(tolerance, "tolerance", above=0)
    max_iterations = read_count(max_iterations, "max_iterations", least=1)

    def solve(process: Process) -> Optimum:
        return beyond_doubt(process, optimum(process, chosen_method, tolerance, max_iterations), max_iterations)

    chosen = choose_field(system, criterion, _deciding_costs(system, table, criterion), field=field)
    kept_cost = cost if is_function(cost) and isinstance(system, Grid) else table
    solution = partial(MDPSolution, system, kept_cost, criterion, chosen)
    if chosen is FLOAT:
        _require_walls_that_bar(system, table, terminal)
        return _in_time(solution(**_solve_in_floats(system, table, criterion, solve)))

    if isinstance(system, Grid):
        raise LimitError("Only a FiniteSystem is solved beyond float64; on a Grid, give floats and no field.")
    read_count(system.size, "The number of states of an exact solve", most=MOST_EXACT_STATES)
    require_choices(table, terminal)
    criterion = tabulated(system, criterion)
    if isinstance(criterion, FiniteHorizon):
        values, actions = exact_backward(system, table, criterion, chosen)
        return _in_time(solution(chosen.restore(values), actions))
    policy, iterations = _first_policy(system, table, criterion, solve)
    found = settled(exact_iterates(system, table, criterion, policy, chosen), max_iterations)
    average = chosen.result(found.average) if isinstance(criterion, AverageCost) else None
    return _in_time(solution(chosen.restore(found.value[None]), found.policy, average, found.error_bound, iterations))
