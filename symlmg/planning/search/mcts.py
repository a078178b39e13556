"""Monte Carlo tree search with upper confidence bounds (UCT), here for costs."""

import itertools
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.reading import is_function, read_count, read_float, read_floats, read_rng
from symlmg.inputs.types import Numbers, Seed
from symlmg.models.criteria import AverageCost, Criterion, Discounted, read_criterion
from symlmg.models.finite import FiniteSystem
from symlmg.models.records import Record
from symlmg.planning.functions import StageCost
from symlmg.planning.job_size import within_memory
from symlmg.planning.simulators import Actions, Simulated, Simulator, read_cost, read_index, steps_that_matter
from symlmg.progress import progress
from symlmg.tabular.finite_problem import final_costs, read_table, tabulated, terminal_mask
from symlmg.tabular.mdp import read_action_costs, require_choices

from .outliers import Ceiling, ceilings, without_hopeless
from .tree import GROW, Chance, Settings, TableRules, Tree, TreePath, grow, planted

MOST_EDGES = 200_000_000
#: The default depth where the criterion gives none.
DEPTH = 200
#: Room in each node, when a function lists the actions.
LISTED_ACTIONS = 64
#: Random numbers that are drawn at a time.
DRAWS = 8192


@dataclass(frozen=True, eq=False, repr=False)
class SearchResult(Record):
    """The most visited ``action`` and its mean ``cost`` to go; and each first action's ``visits`` and ``costs``.

    An action that was never tried has an infinite cost.
    """

    action: Any
    cost: float
    visits: Array
    costs: Array


class _FiniteWorld:
    """Results list all the system's actions, forbidden ones too."""

    dtype = np.int64

    def __init__(
        self, system: FiniteSystem, cost: Any, criterion: Criterion, state: Any, value: Any, *, depth: int
    ) -> None:
        criterion = tabulated(system, criterion)
        terminal, final = terminal_mask(system, criterion), final_costs(system, criterion)
        table = FLOAT.array(read_action_costs(system, cost, terminal))
        if table.ndim > 2:
            raise InputError("cost varies in time; give mcts one table cost[state, action], or use solve_mdp.")
        require_choices(table, terminal)
        finals = final[terminal] if terminal.any() else final
        # With no estimate, a run that is cut short must not escape a constant in the final cost.
        estimate = FLOAT.array(read_table(system, finals.min() if value is None else value, "value"))
        self.closing = np.concatenate([finals, estimate[~terminal]])
        table = without_hopeless(table, ~terminal, self.closing, depth)
        counts = np.isfinite(table).sum(axis=1)
        allowed = np.argsort(np.isinf(table), axis=1, kind="stable")
        tables = table, counts, allowed, terminal, final, estimate
        self.model = TableRules(*system.sampler, *(np.array(part, order="C") for part in tables))
        self.state, self.width = read_index(state, "state", system.size), system.actions
        self.actions, self.order = range(system.actions), np.argsort(allowed[self.state])
        self.is_over, self.system = terminal[self.state], system
        running = table[np.isfinite(table) & ~terminal[:, None]]
        self.levels = ceilings(running, self.closing, may_end=bool(terminal.any()))

    def grow(self, *arguments: Any) -> int:
        return GROW(FLOAT, self.model, *arguments)

    def ceilings(self) -> list[Ceiling]:
        return self.levels

    def sight(self, depth: int, discount: float) -> int:
        """The steps after which outlying costs are discounted as far as ordinary ones are after ``depth``."""
        costs = self.model.cost[np.isfinite(self.model.cost)]
        ordinary = self.levels[0].running - costs.min()
        if not 0 < ordinary < np.ptp(costs) or not 0 < discount < 1:
            return depth
        steps = depth + int((np.log(ordinary) - np.log(np.ptp(costs))) / np.log(discount))
        return min(steps, self.system.time_limit or steps)

    def expectations(self, depth: int, discount: float, *, ends_at_depth: bool) -> tuple[Array, float]:
        """Where there are outlying costs, each first choice's expected cost, and the most that ordinary ones explain.

        A search could miss a wall that is met rarely or late, so this takes the expectation over the table.
        """
        model, ceiling = self.model, self.levels[0]
        if ceiling.running == np.inf:
            return np.zeros(0), np.inf
        value = np.where(model.terminal | ends_at_depth, model.final, model.estimate)
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in range(depth):
                totals = model.cost + discount * self.system.action_values(value)
                value = np.where(model.terminal, model.final, totals.min(axis=1))
            first = totals[self.state, model.allowed[self.state, : model.counts[self.state]]]
            margin = depth * (ceiling.running - model.cost[~model.terminal].min()) + 1e-9 * abs(first.min())
            return first, margin


class _SimulatedWorld:
    dtype = object

    def __init__(self, simulator: Simulator, value: Any) -> None:
        self.model, self.state = simulator, simulator.start
        self.actions = simulator.actions(self.state)
        self.order = np.arange(len(self.actions))
        self.width = max(len(self.actions), LISTED_ACTIONS if callable(simulator.listed) else 0)
        self.is_over = simulator.is_terminal(self.state) or not len(self.actions)
        self.value = value if value is None or is_function(value) else read_floats(value, "value")
        #: The costs met so far, and whether an episode has ended early.
        self.running, self.final, self.has_ended = array("d"), array("d"), False
        self.least_final = np.inf

    def _estimate(self, state: Any) -> float:
        if callable(self.value):
            return read_cost(self.value(state), "value", state)
        return read_cost(
            self.model.entry(self.value, state, "value") if self.value.ndim else self.value, "value", state
        )

    def choices(self, state: Any) -> int:
        return read_count(len(self.model.actions(state)), "The number of actions in a state", most=self.width)

    def move(self, state: Any, choice: int, t: int, chance: Chance) -> tuple[Any, float, bool]:
        following, paid, ended = self.model.step(state, self.model.actions(state)[choice], t)
        self.running.append(paid)
        self.has_ended |= ended
        return following, paid, ended

    def closing(self, state: Any, ended: bool) -> float:
        if not ended and self.value is None:
            return self.least_final if self.final else 0.0
        self.final.append(self.model.final_cost(state) if ended else self._estimate(state))
        self.least_final = min(self.least_final, self.final[-1])
        return self.final[-1]

    def same(self, first: Any, second: Any) -> bool:
        return _same(first, second)

    def grow(self, *arguments: Any) -> int:
        with np.errstate(all="ignore"):
            return grow(FLOAT, self, *arguments)

    def ceilings(self) -> list[Ceiling]:
        return ceilings(np.array(self.running), np.array(self.final), may_end=self.has_ended)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return _same(list(first.items()), list(second.items()))
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(_same, first, second))
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else bool(first == second)


def _grow(world: _FiniteWorld | _SimulatedWorld, tree: Tree, settings: Settings, rng: np.random.Generator) -> None:
    """Make one simulation for each node that the tree has room for."""
    nodes, picks, counts = np.empty((3, settings.depth), np.int64)
    path = TreePath(nodes, picks, counts, np.empty(settings.depth))
    left, unused = len(tree.states) - 1, np.zeros(0)
    for _ in progress(itertools.count(), "batches of simulations"):
        chance = Chance(np.append(unused, rng.random(max(DRAWS, 2 * settings.depth))), np.zeros(1, np.int64))
        left -= world.grow(tree, path, settings, chance, left)
        if not left:
            return
        unused = chance.numbers[chance.used[0] :]


@within_memory
def mcts(
    system: Simulated,
    cost: StageCost | None,
    criterion: Criterion,
    state: object,
    *,
    simulations: int = 1000,
    actions: Actions | None = None,
    exploration: float = 0.7,
    value: Numbers | Callable[..., Numbers] | None = None,
    depth: int | None = None,
    rng: Seed = None,
) -> SearchResult:
    """Choose an action for one state, by growing a tree of simulated futures.

    Parameters
    ----------
    system, cost : a ``FiniteSystem`` and ``cost[state, action]``. Or any object with ``step(state, action)``, which
        may take ``rng`` too, and returns the next state if ``cost(state, action)`` is given, and otherwise
        ``(next, cost, done)``. Or a Gymnasium environment and None, where ``state=None`` means its current state.
        Its wrappers and its time limit apply, on a copy
    criterion, state : any criterion but ``AverageCost``, and the state to choose in
    simulations : each adds one node to the tree
    actions : for a simulator with no ``actions`` of its own: a count, a list, or a function of the state
    exploration : the weight of the bonus, in units of the range of costs seen. Avoidable costs of a far larger
        order, such as a wall's, do not count in that range
    value : an estimate of each state's cost to go, as a table or a function, to use in place of random rollouts
    depth : the most steps to look ahead; by default the horizon, or until the discount reaches 0.001, or 200
    rng : a seed or a generator

    Returns
    -------
    The most visited ``action`` and its ``cost``; and each first action's ``visits`` and ``costs``.

    Examples
    --------
    >>> import symlmg as sl
    >>> machine = sl.FiniteSystem([[[0.9, 0.1], [0, 1]], [[1, 0], [1, 0]]])
    >>> sl.mcts(machine, [[0, 3], [5, 3]], sl.FiniteHorizon(3), 1, rng=0).action
    1
    """
    if isinstance(read_criterion(criterion), AverageCost):
        raise InputError("A tree has no long run; give mcts a FiniteHorizon, Discounted or FirstExit criterion.")
    require_numbers("mcts", criterion.discount)
    simulations = read_count(simulations, "simulations", least=1)
    generator = read_rng(rng)
    is_endless = depth is None and isinstance(criterion, Discounted)
    depth = steps_that_matter(criterion, depth, "depth", negligible=1e-3, otherwise=DEPTH)
    world: _FiniteWorld | _SimulatedWorld
    if isinstance(system, FiniteSystem):
        if actions is not None:
            raise InputError("actions is for simulators; on a FiniteSystem, bar an action by an infinite cost.")
        depth = min(depth, system.time_limit or depth)
        world = _FiniteWorld(system, cost, criterion, state, value, depth=depth)
    else:
        world = _SimulatedWorld(Simulator(system, cost, criterion, state, actions, generator), value)
    if world.is_over or not depth:
        raise InputError("state is terminal, or no steps are left, so there is no action to choose.")
    read_count((simulations + 1) * world.width, "simulations times actions", most=MOST_EDGES)
    exploration = read_float(exploration, "exploration", above=0)
    discount = float(criterion.discount)
    rolls_out, ends_at_depth = value is None, depth == getattr(criterion, "steps", None)
    barred, margin = np.zeros(0, int), np.inf
    if isinstance(world, _FiniteWorld):
        ends_at_depth |= depth == world.system.time_limit
        sight = world.sight(depth, discount) if is_endless else depth
        expected, margin = world.expectations(sight, discount, ends_at_depth=ends_at_depth)
        barred = np.flatnonzero(expected - expected.min() > margin) if margin < np.inf else barred

    @cache
    def search(ceiling: Ceiling) -> tuple[SearchResult, bool]:
        """The result, and whether its action avoids the costs above the ceiling."""
        tree = planted(world.state, simulations + 1, world.width, world.dtype)
        tree.visits[0, barred], tree.means[0, barred] = 1, np.inf
        _grow(world, tree, Settings(depth, discount, exploration, rolls_out, ends_at_depth, ceiling), generator)
        tree.visits[0, barred] = 0
        if margin < np.inf:
            means = tree.means[0, : len(expected)]
            np.copyto(means, expected, where=abs(expected - means) > margin)
        visits = tree.visits[0, world.order].astype(int)
        costs = np.where(visits > 0, tree.means[0, world.order], np.inf)
        best = int(np.lexsort((costs, -visits))[0])
        if not np.isfinite(costs[best]):
            raise IllPosedError("The sum of the costs overflows; give them in larger units.")
        avoids = not tree.risky[0, world.order[best]]
        return SearchResult(world.actions[best], float(costs[best]), visits, costs), avoids

    if isinstance(world, _SimulatedWorld):
        # Only a search shows what a simulator's costs are.
        search(Ceiling())
    return next(result for result, avoids in map(search, world.ceilings()) if avoids)
