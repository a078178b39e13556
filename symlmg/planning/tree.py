"""The loop of Monte Carlo tree search, as plain Python over arrays.

Numba compiles it for finite systems. For other simulators it runs as it is, with their own four functions in place of
those that read a ``Chain``.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..fields import Array


class Chain(NamedTuple):
    """A finite system. Choice ``i`` in a state is the action ``allowed[state, i]``, for ``i < counts[state]``."""

    #: As in ``FiniteSystem.sampler``.
    starts: Array
    targets: Array
    running: Array
    cost: Array
    counts: Array
    allowed: Array
    terminal: Array
    final: Array
    estimate: Array


class Tree(NamedTuple):
    """Arrays by node, or by node and choice. The outcomes of a choice are a linked list, which zero ends."""

    states: Array
    visits: Array
    means: Array
    children: Array
    siblings: Array
    #: The number of nodes in use.
    size: Array
    #: The least and the greatest cost of a simulation, which set the size of the bonus.
    extremes: Array


class Settings(NamedTuple):
    depth: int
    discount: float
    exploration: float
    rolls_out: bool
    ends_at_depth: bool


def planted(state: Any, nodes: int, width: int, dtype: Any) -> Tree:
    states = np.zeros(nodes, dtype)
    states[0] = state
    visits, means = np.zeros((2, nodes, width))
    links = np.zeros((nodes, width), np.int32), np.zeros(nodes, np.int32)
    return Tree(states, visits, means, *links, np.ones(1, np.int64), np.array([np.inf, -np.inf]))


def choices(model: Any, state: Any) -> int:
    return model.counts[state]


def move(model: Any, state: Any, choice: int, rng: Any) -> tuple[Any, float, bool]:
    """The next state, the cost, and whether the episode has ended."""
    # Numba counts a reference for each attribute read after a branch.
    starts, targets, running, cost, terminal = model.starts, model.targets, model.running, model.cost, model.terminal
    action = model.allowed[state, choice]
    row = action * len(cost) + state
    low, high = starts[row], starts[row + 1] - 1
    draw = running[low] + (running[high + 1] - running[low]) * rng.random() if high > low else 0.0
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if draw < running[middle + 1] else (middle + 1, high)
    return targets[low], cost[state, action], terminal[targets[low]]


def closing(model: Any, state: Any, ended: bool) -> float:
    """The final cost, or else the estimate of a state's value."""
    return model.final[state] if ended else model.estimate[state]


def same(first: Any, second: Any) -> bool:
    return first == second


def _most_promising(visits: Array, means: Array, node: int, count: int, weight: float, first: int) -> int:
    """The choice with the least lower confidence bound. Ties go to the earliest from ``first`` on."""
    total, pick, best = 0.0, 0, np.inf
    for choice in range(count):
        total += visits[node, choice]
    bonus = weight * math.sqrt(math.log(total + 1))
    for offset in range(count):
        choice = (first + offset) % count
        tries = visits[node, choice]
        score = means[node, choice] - bonus / math.sqrt(tries) if tries else -np.inf
        if score < best:
            pick, best = choice, score
    return pick


def grow(model: Any, tree: Tree, settings: Settings, simulations: int, rng: Any) -> None:
    """Each simulation goes down the tree, adds one node, goes on at random, and reports its cost to its path."""
    states, visits, means, children, siblings, size, extremes = tree
    depth, discount, exploration, rolls_out, ends_at_depth = settings
    nodes, picks, paid = np.empty(depth, np.int64), np.empty(depth, np.int64), np.empty(depth)
    for _ in range(simulations):
        node, state, length, ended = 0, states[0], 0, False
        weight = exploration * max(extremes[1] - extremes[0], 1e-300)
        while node >= 0 and length < depth and not ended:
            count = choices(model, state)
            pick = _most_promising(visits, means, node, count, weight, int(rng.random() * count))
            nodes[length], picks[length] = node, pick
            state, paid[length], ended = move(model, state, pick, rng)
            ended, length = ended or not choices(model, state), length + 1
            child = children[node, pick]
            while child and not same(states[child], state):
                child = siblings[child]
            if not child:
                new, size[0] = size[0], size[0] + 1
                states[new], siblings[new] = state, children[node, pick]
                children[node, pick] = new
            node = child if child else -1

        tail, factor, reached = 0.0, 1.0, length
        while rolls_out and reached < depth and not ended:
            state, cost, ended = move(model, state, int(rng.random() * choices(model, state)), rng)
            tail, factor, reached = tail + factor * cost, factor * discount, reached + 1
            ended = ended or not choices(model, state)
        tail += factor * closing(model, state, ended or (ends_at_depth and reached == depth))

        for i in range(length - 1, -1, -1):
            node, pick, tail = nodes[i], picks[i], paid[i] + discount * tail
            visits[node, pick] += 1
            means[node, pick] += (tail - means[node, pick]) / visits[node, pick]
        extremes[0], extremes[1] = min(extremes[0], tail), max(extremes[1], tail)
