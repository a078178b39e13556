"""Markov decision processes: ``v + c = min_a cost(x, a) + discount * E v(next)``."""

import dataclasses
import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import ConvergenceError, IllPosedError, InputError
from ..fields import FLOAT, Array, Field, choose_field
from ..fields.choice import require_numbers
from ..fields.reading import read_array, read_count, read_float
from ..models.criteria import AverageCost, Criterion, Discounted, FirstExit, at_step, check_steps, varying
from ..models.finite import Tabular
from ..models.records import Record
from ..progress import progress
from .games import presented
from .graphs import links, recurrent_classes, require_exit, require_one_class, steps_to
from .grid import Grid
from .linear import solve_chain, solve_until_exit
from .policies import GreedyPolicy
from .problem import MOST_EXACT_STATES, read_table, read_tabular, tabulated

METHODS = ("policy_iteration", "value_iteration")


def pair_costs(cost: Any, x: Array, controls: Array) -> Array:
    """A function of ``(x, u)``, or of ``x`` alone, for each state and each control."""
    if len(inspect.signature(cost).parameters) == 1:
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
    """``value`` and the best ``actions``, both indexed by ``t`` for a finite horizon. No value is off by more
    than ``error_bound``.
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
        indices, weights = self.system.mesh.stencil(x)
        return (np.where(weights[..., None] > 0, at_step(self.cost, t)[indices], 0) * weights[..., None]).sum(axis=1)


class _Process:
    """A stationary problem in floats. Policies are vectors of actions."""

    def __init__(self, system: Any, cost: Array, criterion: Criterion) -> None:
        self.system, self.cost, self.criterion = system, FLOAT.array(cost), criterion
        self.discount, self.states = float(criterion.discount), np.arange(system.size)
        self.terminal = getattr(criterion, "terminal", np.zeros(system.size, bool))
        self.final = FLOAT.array(getattr(criterion, "final", 0))
        self.allowed = np.isfinite(self.cost) | self.terminal[:, None]
        self.last = np.zeros(system.size), self.cost
        self.size = float(abs(self.cost[np.isfinite(self.cost)]).max(initial=0))

    def backup(self, value: Array) -> Array:
        """The action values. Those that provably are not a state's best may be mere lower bounds above the best."""
        (old, Q), rows = self.last, getattr(self.system, "P", None)
        change = self.discount * (value - old)
        if not change.any():
            return Q
        # Dense rows are long, so it pays to pick out those that the change could have brought to the front.
        close = (
            Q.min(axis=1, keepdims=True) + np.ptp(change) + 1e-9 * abs(value).max() >= Q
            if isinstance(rows, np.ndarray)
            else None
        )
        if close is None or close.mean() > 0.4:
            Q = self.cost + self.system.action_values(self.discount * value)
        else:
            Q, (states, actions) = Q + change.min(), np.nonzero(close)
            for at in range(0, len(states), 128):
                s, a = states[at : at + 128], actions[at : at + 128]
                Q[s, a] = self.cost[s, a] + self.discount * (self.system.stacked[a * len(value) + s] @ value)
        self.last = value, Q
        return Q

    @cached_property
    def reach(self) -> Any:
        return self.system.chain(self.allowed / self.allowed.sum(axis=1, keepdims=True))

    def towards(self, steps: Array) -> Array:
        """For each state, an allowed action that can bring it closer, by these distances."""
        closer = np.empty(self.cost.shape, bool)
        for action in range(self.system.actions):
            rows = links(self.system.chosen(np.full(len(steps), action)))
            closer[:, action] = np.minimum.reduceat(steps[rows.indices], rows.indptr[:-1]) < steps
        return np.where(closer & self.allowed, self.cost, np.where(self.allowed, 1e308, np.inf)).argmin(axis=1)

    def first_policy(self) -> Array:
        if isinstance(self.criterion, FirstExit):
            return self.towards(require_exit(self.reach, self.terminal, "by any allowed actions"))
        greedy = self.cost.argmin(axis=1)
        if isinstance(self.criterion, AverageCost):
            return self.with_one_class(greedy, require_one_class(self.reach, "under every policy"))
        return greedy

    def with_one_class(self, policy: Array, preferred: Array) -> Array:
        """Keep one recurrent class that holds a ``preferred`` state, and steer all other states to it."""
        labels, closed = recurrent_classes(self.system.chosen(policy))
        if len(closed) == 1:
            return policy
        kept = labels == next(iter(np.intersect1d(closed, labels[preferred])), closed[0])
        if np.isinf(steps := steps_to(self.reach, kept)).any():
            raise IllPosedError(
                f"The best policy has several recurrent classes: state {int(np.isinf(steps).argmax())} cannot reach "
                f"the cheaper state {int(kept.argmax())}, so the average cost depends on the start. Use Discounted."
            )
        return np.where(kept, policy, self.towards(steps))

    def evaluate(self, policy: Array, start: Array | None = None, tolerance: float = 1e-13) -> tuple[Array, float]:
        chain, cost = self.system.chosen(policy), self.cost[self.states, policy]
        if not isinstance(self.criterion, FirstExit):
            return solve_chain(chain, cost, self.discount, start=start, tolerance=tolerance)
        if np.isinf(steps_to(chain, self.terminal)).any():
            raise IllPosedError(
                "The cost is unbounded below: a cycle of negative cost never needs to exit. Use Discounted."
            )
        return solve_until_exit(chain, cost, self.terminal, self.final), 0.0

    def improved(self, policy: Array, Q: Array, value: Array) -> tuple[Array, Array]:
        """Switch only for a gain beyond rounding, so that ties cause no cycling and no policy stops exiting."""
        best = Q.argmin(axis=1)
        with np.errstate(invalid="ignore"):
            gains = Q[self.states, policy] - Q[self.states, best]
        changed = (gains > 1e-12 * abs(value).max() + 1e-14 * self.size) & ~self.terminal
        return np.where(changed, best, policy), changed

    def sharpened(self, value: Array, Q: Array) -> tuple[Array, float]:
        """With a discount, one backup brackets the optimal value: its middle, and the error bound."""
        backed = Q.min(axis=1)
        change, lever = backed - value, self.discount / (1 - self.discount)
        return backed + lever * (change.max() + change.min()) / 2, lever * float(np.ptp(change)) / 2


def _iterate(
    process: _Process, by_values: bool, tolerance: float, limit: int
) -> tuple[Array, Array, float, float | None, int]:
    """Without a discount there is no cheap bound, so a policy is solved for exactly, and must prove unimprovable."""
    policy, discounted = process.first_policy(), isinstance(process.criterion, Discounted)
    value, offset, exact = np.zeros(len(policy)), 0.0, False
    average, verify = isinstance(process.criterion, AverageCost), 1
    for count in progress(range(1, limit + 1), "backups"):
        if not by_values or (count == verify and not discounted):
            # A first, greedy policy is only a way to a better one, and needs no exact value.
            rough = discounted and count == 1
            if average and by_values:
                policy = process.with_one_class(policy, process.states == _cheapest(process, policy))
            value, offset = process.evaluate(policy, value if count > 1 else None, 1e-4 if rough else 1e-13)
            exact = not rough
            verify = 4 * count + 4
        Q = process.backup(value)
        policy, changed = process.improved(policy, Q, value)
        if discounted:
            middle, bound = process.sharpened(value, Q)
            if bound <= tolerance * abs(middle).max() + 8 * FLOAT.epsilon * abs(value).max() / (
                1 - process.discount
            ) or (exact and not changed.any()):
                return middle, policy, 0.0, bound, count
        elif exact and not changed.any():
            return value, policy, offset, None, count
        if average and not by_values:
            policy = process.with_one_class(policy, changed)
        if by_values:
            # Half steps keep a periodic chain from oscillating.
            backed = np.where(
                process.terminal, process.final, Q[process.states, policy] if not discounted else Q.min(axis=1)
            )
            exact = False
            value = (value + backed) / 2 - (value[0] + backed[0]) / 2 if average else backed
    raise ConvergenceError(
        f"solve_mdp did not converge in {limit} iterations; raise max_iterations, or use policy iteration.", value
    )


def _cheapest(process: _Process, policy: Array) -> int:
    """A state of the policy's recurrent class with the least average cost."""
    chain, cost = process.system.chosen(policy), process.cost[process.states, policy]
    labels, closed = recurrent_classes(chain)
    recurrent = np.flatnonzero(np.isin(labels, closed))
    return (
        int(recurrent[solve_chain(chain[recurrent][:, recurrent], cost[recurrent], 1 - 1e-7)[0].argmin()])
        if len(closed) > 1
        else 0
    )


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


def _polished(system: Tabular, cost: Array, criterion: Any, policy: Array, field: Field) -> tuple[Array, Array, Any]:
    """Policy iteration in an exact or multiprecision field, from the float optimum."""
    states = np.arange(system.size)
    discount = field.array(criterion.discount)
    terminal = getattr(criterion, "terminal", None)
    while True:
        chain = system.chain(field.eye(system.actions)[policy], field)
        paid = field.array(np.where(False if terminal is None else terminal, 0, cost[states, policy]))
        if terminal is None:
            value, offset = solve_chain(chain, paid, discount, field)
        else:
            value = solve_until_exit(chain, paid, terminal, field.array(criterion.final), field)
            offset = field.zero
        Q, best = _exact_best(system, cost, value * discount, field)
        changed = np.array([field.sign(gain) == 1 for gain in field.cancel(Q[states, policy], Q[states, best])])
        if not (changed := changed & (True if terminal is None else ~terminal)).any():
            return value, policy, offset
        policy = np.where(changed, best, policy)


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
        Without one, both methods stop only when the exact value of a policy shows that it cannot be improved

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
    if (stuck := (table == np.inf).all(axis=-1) & ~getattr(criterion, "terminal", np.False_)).any():
        raise IllPosedError(
            f"cost forbids every action in state {int(np.argwhere(stuck)[0, -1])}, so its value is infinite; allow one."
        )
    chosen = choose_field(system, criterion, table if table.dtype != object else table[table != np.inf], field=field)
    if chosen is not FLOAT:
        read_count(system.size, "The number of states of an exact solve", most=MOST_EXACT_STATES)
    given = system, cost if callable(cost) and isinstance(system, Grid) else table, criterion, chosen
    if hasattr(criterion, "steps"):
        values, actions = _backward(system, table, criterion, chosen)
        return MDPSolution(*given, chosen.restore(values), actions)
    settings = (
        method == METHODS[1],
        read_float(tolerance, "tolerance", above=0),
        read_count(max_iterations, "max_iterations", least=1),
    )
    value, actions, offset, bound, count = _iterate(_Process(system, table, criterion), *settings)
    if chosen is not FLOAT:
        (value, actions, offset), bound = _polished(system, table, criterion, actions, chosen), None
    average = chosen.result(offset) if isinstance(criterion, AverageCost) else None
    return MDPSolution(*given, chosen.restore(value[None]), actions, average, bound, count)
