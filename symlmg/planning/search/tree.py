"""The loop of Monte Carlo tree search, as plain Python over arrays.

Numba compiles it for finite systems. For other simulators it runs as it is, with their own four functions in place of
those that read a ``Chain``.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from symlmg.fields import Array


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
    #: Whether a choice has met an outlying cost that no later choice could avoid.
    risky: Array
    children: Array
    siblings: Array
    #: The number of nodes in use.
    size: Array
    #: The least and the greatest cost of a simulation, which set the size of the bonus; and the same with outliers.
    extremes: Array


class Settings(NamedTuple):
    depth: int
    discount: float
    exploration: float
    rolls_out: bool
    ends_at_depth: bool
    #: As in ``outliers.Ceiling``.
    ceiling: float
    final_ceiling: float
    stand_in: float
    final_stand_in: float


def planted(state: Any, nodes: int, width: int, dtype: Any) -> Tree:
    states = np.zeros(nodes, dtype)
    states[0] = state
    visits, means = np.zeros((2, nodes, width))
    links = np.zeros((nodes, width), np.int32), np.zeros(nodes, np.int32)
    risky, extremes = np.zeros((nodes, width), bool), np.array([np.inf, -np.inf] * 2)
    return Tree(states, visits, means, risky, *links, np.ones(1, np.int64), extremes)


def choices(model: Any, state: Any) -> int:
    return model.counts[state]


def move(model: Any, state: Any, choice: int, t: int, rng: Any) -> tuple[Any, float, bool]:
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


def _most_promising(
    visits: Array, means: Array, risky: Array, node: int, count: int, weight: float, risky_weight: float, first: int
) -> int:
    """The choice with the least lower confidence bound. Ties go to the earliest from ``first`` on."""
    total, base, pick, best = 0.0, np.inf, 0, np.inf
    for choice in range(count):
        total, base = total + visits[node, choice], min(base, means[node, choice])
    doubt = math.sqrt(math.log(total + 1))
    for offset in range(count):
        choice = (first + offset) % count
        tries, bonus = visits[node, choice], doubt * (risky_weight if risky[node, choice] else weight)
        # Without the base, rounding would swallow the bonus that decides among equal means.
        score = means[node, choice] - base - bonus / math.sqrt(tries) if tries else -np.inf
        if score < best:
            pick, best = choice, score
    return pick


def _safer(visits: Array, means: Array, risky: Array, node: int, count: int, untried: float) -> float:
    """The least mean among the choices that are not risky; ``untried`` if none has one; infinity if there are none."""
    best, waiting = np.inf, False
    for choice in range(count):
        if not visits[node, choice]:
            waiting = True
        elif not risky[node, choice]:
            best = min(best, means[node, choice])
    return untried if waiting and best == np.inf else best


def grow(model: Any, tree: Tree, settings: Settings, simulations: int, rng: Any) -> None:
    """Each simulation goes down the tree, adds one node, goes on at random, and reports its cost to its path.

    An outlying cost would drown all others, so it goes up the path only as far as the first node with a safer
    choice. Random moves, which blunder into such costs, pay a stand-in.
    """
    states, visits, means, risky, children, siblings, size, extremes = tree
    depth, discount, exploration, rolls_out, ends_at_depth, ceiling, final_ceiling, stand_in, final_stand_in = settings
    nodes, picks, paid = np.empty(depth, np.int64), np.empty(depth, np.int64), np.empty(depth)
    counts = np.empty(depth, np.int64)
    for _ in range(simulations):
        node, state, length, ended = 0, states[0], 0, False
        weight = exploration * max(extremes[1] - extremes[0], 1e-300)
        risky_weight = exploration * max(extremes[3] - extremes[2], 1e-300)
        while node >= 0 and length < depth and not ended:
            count = choices(model, state)
            pick = _most_promising(visits, means, risky, node, count, weight, risky_weight, int(rng.random() * count))
            nodes[length], picks[length], counts[length] = node, pick, count
            state, paid[length], ended = move(model, state, pick, length, rng)
            ended, length = ended or not choices(model, state), length + 1
            child = children[node, pick]
            while child and not same(states[child], state):
                child = siblings[child]
            if not child:
                new, size[0] = size[0], size[0] + 1
                states[new], siblings[new] = state, children[node, pick]
                children[node, pick] = new
            node = child if child else -1

        tail, factor, reached, cost = 0.0, 1.0, length, -np.inf
        while rolls_out and reached < depth and not ended:
            state, cost, ended = move(model, state, int(rng.random() * choices(model, state)), reached, rng)
            tail += factor * (stand_in if cost > ceiling else cost)
            factor, reached = factor * discount, reached + 1
            ended = ended or not choices(model, state)
        last = closing(model, state, ended or (ends_at_depth and reached == depth))
        mild = tail + factor * (final_stand_in if last > final_ceiling else last)
        if ended and reached > length and (cost > ceiling or last > final_ceiling):
            # A fatal blunder must not look like a way to save the remaining steps.
            left = depth - reached
            mild += factor * max(stand_in, 0.0) * (left if discount == 1 else (1 - discount**left) / (1 - discount))
        outlying = reached == length and last > final_ceiling
        tail = last if outlying else mild

        for i in range(length - 1, -1, -1):
            node, pick, outlying = nodes[i], picks[i], outlying or paid[i] > ceiling
            tail, mild = paid[i] + discount * tail, (stand_in if paid[i] > ceiling else paid[i]) + discount * mild
            visits[node, pick] += 1
            means[node, pick] += (tail - means[node, pick]) / visits[node, pick]
            if outlying or risky[node, pick]:
                risky[node, pick], extremes[2], extremes[3] = True, min(extremes[2], mild), max(extremes[3], tail)
                safer = _safer(visits, means, risky, node, counts[i], mild)
                if safer < means[node, pick]:
                    tail, mild, outlying = safer, safer, False
        extremes[0], extremes[1] = min(extremes[0], mild), max(extremes[1], mild)
