"""Monte Carlo tree search with upper confidence bounds (UCT), here for costs.

The search is plain Python over arrays. Numba compiles it for finite systems; for other simulators it runs as it is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..codegen import compiler
from ..errors import InputError
from ..fields import FLOAT, Array
from ..fields.reading import read_count, read_float
from ..models.criteria import AverageCost, Criterion, FiniteHorizon, check_steps, read_criterion, varying
from ..models.finite import FiniteSystem, read_indices
from ..models.records import Record
from ..progress import progress
from ..tabular.mdp import read_action_costs
from ..tabular.problem import read_table, tabulated
from .simulators import Simulator

MOST_EDGES = 200_000_000
#: The default depth where the criterion gives none.
DEPTH = 200


@dataclass(frozen=True, eq=False, repr=False)
class SearchResult(Record):
    """The most visited ``action``, its mean ``cost`` to go, and the ``visits`` and mean ``costs`` of all first
    actions.
    """

    action: Any
    cost: float
    visits: Array
    costs: Array


def _choices(model: Any, state: Any) -> int:
    return model[4][state]


def _move(model: Any, state: Any, choice: int, rng: Any) -> tuple[Any, float, bool]:
    starts, targets, running, cost, _, allowed, terminal, _, _ = model
    action = allowed[state, choice]
    low, high = starts[action * len(cost) + state], starts[action * len(cost) + state + 1] - 1
    draw = running[low] + (running[high + 1] - running[low]) * rng.random() if high > low else 0.0
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if draw < running[middle + 1] else (middle + 1, high)
    return targets[low], cost[state, action], terminal[targets[low]]


def _closing(model: Any, state: Any, final: bool) -> float:
    """The final cost, or else the estimate of a state's value."""
    return model[7][state] if final else model[8][state]


def _same(first: Any, second: Any) -> bool:
    return first == second


def _search(model: Any, tree: Any, scale: Array, settings: Any, simulations: int, rng: Any) -> None:
    """``scale`` holds the number of nodes, and the least and the greatest mean cost seen, which set the bonus's
    size.
    """
    states, visits, means, children, siblings = tree
    depth, discount, exploration, rolls_out, ends_at_depth = settings
    nodes, picks, paid = np.empty(depth, np.int64), np.empty(depth, np.int64), np.empty(depth)
    for _ in range(simulations):
        node, state, length, ended = 0, states[0], 0, False
        while node >= 0 and length < depth and not ended:
            count, total, pick, best = _choices(model, state), 0.0, 0, np.inf
            for choice in range(count):
                total += visits[node, choice]
            bonus = exploration * max(scale[2] - scale[1], 1e-300) * math.sqrt(math.log(total + 1))
            first = int(rng.random() * count)
            for offset in range(count):
                choice = (first + offset) % count
                tried = visits[node, choice]
                score = means[node, choice] - bonus / math.sqrt(tried) if tried else -np.inf
                if score < best:
                    pick, best = choice, score
            nodes[length], picks[length] = node, pick
            state, paid[length], ended = _move(model, state, pick, rng)
            ended, length = ended or not _choices(model, state), length + 1
            child = children[node, pick]
            while child and not _same(states[child], state):
                child = siblings[child]
            if not child:
                new = int(scale[0])
                states[new], siblings[new], children[node, pick], scale[0] = (state, children[node, pick], new, new + 1)
            node = child if child else -1
        tail, weight, reached = 0.0, 1.0, length
        while rolls_out and reached < depth and not ended:
            state, cost, ended = _move(model, state, int(rng.random() * _choices(model, state)), rng)
            tail = tail + weight * cost
            weight = weight * discount
            reached = reached + 1
            ended = ended or not _choices(model, state)
        tail += weight * _closing(model, state, ended or (ends_at_depth and reached == depth))
        for i in range(length - 1, -1, -1):
            node, pick, tail = nodes[i], picks[i], paid[i] + discount * tail
            visits[node, pick] += 1
            means[node, pick] += (tail - means[node, pick]) / visits[node, pick]
        scale[1], scale[2] = min(scale[1], tail), max(scale[2], tail)


@cache
def _compiled() -> Any:
    return compiler.Loop(_search).compiled


def horizon_of(criterion: Criterion, depth: int | None, negligible: float) -> int:
    """How many steps matter: the horizon, or until the discount leaves only a negligible share."""
    if depth is not None:
        return min(read_count(depth, "depth", least=1, most=10**7), getattr(criterion, "steps", 10**7))
    if isinstance(criterion, FiniteHorizon):
        return criterion.steps
    discount = float(criterion.discount)
    return DEPTH if discount == 1 else max(1, math.ceil(math.log(negligible) / math.log(max(discount, 1e-300))))


def exits(criterion: Criterion) -> tuple[Callable[[Any], bool], Callable[[Any], float]]:
    """For a simulator: whether a state is terminal, and its final cost."""
    terminal, final = getattr(criterion, "terminal", None), getattr(criterion, "final", None)
    if isinstance(terminal, np.ndarray):
        listed = set((np.flatnonzero(terminal) if terminal.dtype == bool else terminal).tolist())
        terminal = lambda state: bool(listed) and state in listed  # noqa: E731
    if not callable(final):
        table = FLOAT.array(0 if final is None else final)
        final = lambda state: table[state] if table.ndim else table  # noqa: E731
    return terminal or (lambda state: False), lambda state: float(final(state))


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
    simulations = read_count(simulations, "simulations", least=1)
    depth = horizon_of(criterion, depth, 1e-3)
    generator, estimated = np.random.default_rng(rng), value is not None
    if isinstance(system, FiniteSystem):
        table = FLOAT.array(read_action_costs(system, cost))
        criterion = tabulated(system, criterion)
        check_steps(AverageCost(), varying(cost=(table, 2)))
        allowed = np.argsort(np.isinf(table), axis=1, kind="stable")
        terminal = getattr(criterion, "terminal", np.zeros(system.size, bool))
        counts = np.isfinite(table).sum(axis=1)
        state = int(read_indices(state, "state", system.size))
        if (stuck := (counts == 0) & ~terminal).any():
            raise InputError(
                f"cost forbids every action in state {stuck.argmax()}; allow one, or make the state terminal."
            )
        closings = (
            np.array(part, dtype=float)
            for part in (getattr(criterion, "final", np.zeros(system.size)), read_table(system, value, "value"))
        )
        model: Any = (*system.sampler, np.array(table, order="C"), counts, allowed, np.array(terminal), *closings)
        first = allowed[state, : counts[state]].tolist()
        width = system.actions
        over = terminal[state]
        search = (
            _compiled()
            if compiler.repays_loop("mcts", 3e-6 * simulations * (20 + depth * (not estimated)))
            else _search
        )
    else:
        model, (is_terminal, final) = Simulator(system, cost, actions, generator), exits(criterion)
        state = model.start(state)
        first = model.actions(state)
        width, over = max(len(first), 64 * callable(model.listed)), is_terminal(state)

        def choices(model: Simulator, state: Any) -> int:
            return read_count(len(model.actions(state)), "The number of actions in a state", most=width)

        def move(model: Simulator, state: Any, choice: int, rng: Any) -> tuple[Any, float, bool]:
            following, paid, ended = model.step(state, model.actions(state)[choice])
            return following, paid, ended or is_terminal(following)

        def closing(model: Simulator, state: Any, ends: bool) -> float:
            return final(state) if ends else float(value(state)) if estimated else 0.0

        search = compiler.interpreted(
            _search, _choices=choices, _move=move, _closing=closing, _same=lambda a, b: bool(np.all(a == b))
        )
    if over or not depth or not len(first):
        raise InputError("state is terminal, or no steps are left, so there is no action to choose.")
    size = read_count((simulations + 1) * width, "simulations times actions", most=MOST_EDGES) // width
    states = np.zeros(size, np.int64 if isinstance(system, FiniteSystem) else object)
    states[0] = state
    tree = (
        states,
        np.zeros((size, width)),
        np.zeros((size, width)),
        np.zeros((size, width), np.int32),
        np.zeros(size, np.int32),
    )
    settings = (
        depth,
        float(criterion.discount),
        read_float(exploration, "exploration", above=0),
        not estimated,
        depth == getattr(criterion, "steps", None),
    )
    scale = np.array([1, np.inf, -np.inf])
    piece = 1 + (2_000_000 if isinstance(system, FiniteSystem) else 10_000) // depth
    for done in progress(range(0, simulations, piece), "simulations", -(-simulations // piece)):
        search(model, tree, scale, settings, min(piece, simulations - done), generator)
    visits = tree[1][0, : len(first)].astype(int)
    costs = np.where(tree[1][0] > 0, tree[2][0], np.inf)[: len(first)]
    best = np.lexsort((costs, -visits))[0]
    action, least = first[best], float(costs[best])
    if isinstance(system, FiniteSystem):
        places = np.argsort(allowed[state])
        visits = np.pad(visits, (0, width - len(first)))[places]
        costs = np.pad(costs, (0, width - len(first)), constant_values=np.inf)[places]
    return SearchResult(action, least, visits, costs)
