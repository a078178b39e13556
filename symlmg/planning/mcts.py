"""Monte Carlo tree search with upper confidence bounds (UCT), here for costs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codegen import compiler
from ..errors import InputError
from ..fields import FLOAT, Array
from ..fields.reading import read_count, read_float
from ..models.criteria import AverageCost, Criterion, read_criterion
from ..models.finite import FiniteSystem, read_indices
from ..models.records import Record
from ..progress import progress
from ..tabular.mdp import read_action_costs, require_choices
from ..tabular.problem import final_costs, read_table, tabulated, terminal_mask
from .simulators import Endings, Simulator, steps_that_matter
from .tree import Chain, Settings, grow, planted

MOST_EDGES = 200_000_000
#: The default depth where the criterion gives none.
DEPTH = 200
#: Room in each node, when a function lists the actions.
LISTED_ACTIONS = 64

_LOOP = compiler.Loop(grow)


@dataclass(frozen=True, eq=False, repr=False)
class SearchResult(Record):
    """The most visited ``action`` and its mean ``cost`` to go; and each first action's ``visits`` and ``costs``."""

    action: Any
    cost: float
    visits: Array
    costs: Array


class _FiniteWorld:
    """Results list all the system's actions, forbidden ones too."""

    dtype, steps_at_a_time = np.int64, 2_000_000

    def __init__(self, system: FiniteSystem, cost: Any, criterion: Criterion, state: Any, value: Any) -> None:
        table, criterion = FLOAT.array(read_action_costs(system, cost)), tabulated(system, criterion)
        if table.ndim > 2:
            raise InputError("cost varies in time; give mcts one table cost[state, action], or use solve_mdp.")
        terminal, final = terminal_mask(system, criterion), final_costs(system, criterion)
        require_choices(table, terminal)
        counts, allowed = np.isfinite(table).sum(axis=1), np.argsort(np.isinf(table), axis=1, kind="stable")
        tables = table, counts, allowed, terminal, final, FLOAT.array(read_table(system, value, "value"))
        self.model = Chain(*system.sampler, *(np.array(part, order="C") for part in tables))
        self.state, self.width = int(read_indices(state, "state", system.size)), system.actions
        self.actions, self.order = range(system.actions), np.argsort(allowed[self.state])
        self.is_over = terminal[self.state]

    def grower(self, steps: int) -> Callable[..., None]:
        return _LOOP.suited_to(3e-6 * steps)


class _SimulatedWorld:
    dtype, steps_at_a_time = object, 10_000

    def __init__(self, simulator: Simulator, criterion: Criterion, state: Any, value: Any) -> None:
        self.model, self.endings, self.value = simulator, Endings(criterion), value
        self.state = simulator.start(state)
        self.actions = simulator.actions(self.state)
        self.order = np.arange(len(self.actions))
        self.width = max(len(self.actions), LISTED_ACTIONS if callable(simulator.listed) else 0)
        self.is_over = self.endings.is_terminal(self.state) or not len(self.actions)

    def grower(self, steps: int) -> Callable[..., None]:
        def choices(model: Simulator, state: Any) -> int:
            return read_count(len(model.actions(state)), "The number of actions in a state", most=self.width)

        def move(model: Simulator, state: Any, choice: int, rng: Any) -> tuple[Any, float, bool]:
            following, paid, ended = model.step(state, model.actions(state)[choice])
            return following, paid, ended or self.endings.is_terminal(following)

        def closing(model: Simulator, state: Any, ended: bool) -> float:
            if ended:
                return self.endings.final_cost(state)
            return 0.0 if self.value is None else float(self.value(state))

        def same(first: Any, second: Any) -> bool:
            return bool(np.all(first == second))

        return compiler.interpreted(grow, choices=choices, move=move, closing=closing, same=same)


def mcts(
    system: Any,
    cost: Any,
    criterion: Criterion,
    state: Any,
    *,
    simulations: int = 1000,
    actions: Any = None,
    exploration: float = 0.7,
    value: Any = None,
    depth: int | None = None,
    rng: Any = None,
) -> SearchResult:
    """Choose an action for one state, by growing a tree of simulated futures.

    Parameters
    ----------
    system, cost : a ``FiniteSystem`` and ``cost[state, action]``. Or any object with ``step(state, action)``, which
        may take ``rng`` too, and returns the next state if ``cost(state, action)`` is given, and otherwise
        ``(next, cost, done)``. Or a Gymnasium environment and None, where ``state=None`` means its current state
    actions : for a simulator with no ``actions`` of its own: a count, a list, or a function of the state
    exploration : the weight of the bonus, in units of the range of costs seen
    value : an estimate of each state's cost to go, as a table or a function, to use in place of random rollouts
    depth : the most steps to look ahead; by default the horizon, or until the discount reaches 0.001, or 200
    """
    if isinstance(read_criterion(criterion), AverageCost):
        raise InputError("A tree has no long run; give mcts a FiniteHorizon, Discounted or FirstExit criterion.")
    simulations, generator = read_count(simulations, "simulations", least=1), np.random.default_rng(rng)
    depth = steps_that_matter(criterion, depth, "depth", negligible=1e-3, otherwise=DEPTH)
    world: _FiniteWorld | _SimulatedWorld
    if isinstance(system, FiniteSystem):
        world = _FiniteWorld(system, cost, criterion, state, value)
    else:
        world = _SimulatedWorld(Simulator(system, cost, actions, generator), criterion, state, value)
    if world.is_over or not depth:
        raise InputError("state is terminal, or no steps are left, so there is no action to choose.")
    read_count((simulations + 1) * world.width, "simulations times actions", most=MOST_EDGES)
    tree = planted(world.state, simulations + 1, world.width, world.dtype)
    settings = Settings(
        depth,
        float(criterion.discount),
        read_float(exploration, "exploration", above=0),
        rolls_out=value is None,
        ends_at_depth=depth == getattr(criterion, "steps", None),
    )
    grower = world.grower(simulations * (20 + (depth if settings.rolls_out else 0)))
    piece = 1 + world.steps_at_a_time // depth
    for done in progress(range(0, simulations, piece), "simulations", -(-simulations // piece)):
        grower(world.model, tree, settings, min(piece, simulations - done), generator)

    visits = tree.visits[0, world.order].astype(int)
    costs = np.where(visits > 0, tree.means[0, world.order], np.inf)
    best = int(np.lexsort((costs, -visits))[0])
    return SearchResult(world.actions[best], float(costs[best]), visits, costs)
