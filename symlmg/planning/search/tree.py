"""The loop of Monte Carlo tree search. It is compiled for finite systems, and runs as it is on other simulators."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.fields import Array, Field
from symlmg.fields.staging import staged

from .outliers import Ceiling


class Chance(NamedTuple):
    """Uniform random numbers, and a count of those ``used``."""

    numbers: Array
    used: Array

    @staged
    def draw(self) -> float:
        self.used[0] += 1
        return self.numbers[self.used[0] - 1]


class Rules(Protocol):
    def choices(self, state: Any) -> int: ...

    def move(self, state: Any, choice: int, t: int, chance: Chance) -> tuple[Any, float, bool]:
        """The next state, the cost, and whether the episode has ended."""

    def closing(self, state: Any, ended: bool) -> float:
        """The final cost, or else the estimate of a state's value."""

    def same(self, first: Any, second: Any) -> bool: ...


class TableRules(NamedTuple):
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

    def choices(self, state: int) -> int:
        return self.counts[state]

    @staged
    def move(self, state: int, choice: int, t: int, chance: Chance) -> tuple[int, float, bool]:
        action = self.allowed[state, choice]
        row = action * len(self.cost) + state
        low, high = self.starts[row], self.starts[row + 1] - 1
        if low < high:
            point = self.running[low] + (self.running[high + 1] - self.running[low]) * chance.draw()
            while low < high:
                middle = (low + high) // 2
                is_below = point < self.running[middle + 1]
                low = low if is_below else middle + 1
                high = middle if is_below else high
        return self.targets[low], self.cost[state, action], self.terminal[self.targets[low]]

    @staged
    def closing(self, state: int, ended: bool) -> float:
        return self.final[state] if ended else self.estimate[state]

    @staged
    def same(self, first: int, second: int) -> bool:
        return first == second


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
    span: Array
    risky_span: Array


class TreePath(NamedTuple):
    """For each step of one simulation down the tree: its node, its choice out of how many, and its cost."""

    nodes: Array
    picks: Array
    counts: Array
    paid: Array


class Settings(NamedTuple):
    depth: int
    discount: float
    exploration: float
    rolls_out: bool
    ends_at_depth: bool
    ceiling: Ceiling


def planted(state: Any, nodes: int, width: int, dtype: Any) -> Tree:
    states = np.zeros(nodes, dtype)
    states[0] = state
    visits, means = np.zeros((2, nodes, width))
    risky, children = np.zeros((nodes, width), bool), np.zeros((nodes, width), np.int32)
    spans = np.array([[np.inf, -np.inf]] * 2)
    return Tree(states, visits, means, risky, children, np.zeros(nodes, np.int64), np.ones(1, np.int64), *spans)


@staged
def _most_promising(field: Field, tree: Tree, node: int, count: int, exploration: float, first: int) -> int:
    """The choice with the least lower confidence bound. Ties go to the earliest from ``first`` on."""
    weight = exploration * max(tree.span[1] - tree.span[0], 1e-300)
    risky_weight = exploration * max(tree.risky_span[1] - tree.risky_span[0], 1e-300)
    total, base = 0.0, math.inf
    for choice in range(count):
        total += tree.visits[node, choice]
        base = min(base, tree.means[node, choice])
    doubt = field.sqrt(field.log(total + 1))
    pick, best = 0, math.inf
    for turn in range(first, first + count):
        choice = turn if turn < count else turn - count
        tries = tree.visits[node, choice]
        if tries == 0:
            return choice
        bonus = doubt * (risky_weight if tree.risky[node, choice] else weight)
        # Without the base, rounding would swallow the bonus that decides among equal means.
        score = tree.means[node, choice] - base - bonus / field.sqrt(tries)
        pick = choice if score < best else pick
        best = min(best, score)
    return pick


@staged
def _child(rules: Rules, tree: Tree, node: int, pick: int, state: Any) -> int:
    """The node of this outcome; or -1 if it had none, and has just been given one."""
    child = tree.children[node, pick]
    while child != 0:
        if rules.same(tree.states[child], state):
            return child
        child = tree.siblings[child]
    new = tree.size[0]
    tree.size[0] = new + 1
    tree.states[new] = state
    tree.siblings[new] = tree.children[node, pick]
    tree.children[node, pick] = new
    return -1


@staged
def _rest(
    field: Field, rules: Rules, settings: Settings, chance: Chance, state: Any, length: int, ended: bool
) -> tuple[float, float, bool]:
    """The cost after a path: as it is, with stand-ins for outliers, and whether it is itself an outlier.

    Random moves blunder into outlying costs, and so always pay the stand-in.
    """
    depth, discount, ceiling = settings.depth, settings.discount, settings.ceiling
    total, factor, reached, cost = 0.0, 1.0, length, -math.inf
    while settings.rolls_out and reached < depth and not ended:
        state, cost, ended = rules.move(state, int(chance.draw() * rules.choices(state)), reached, chance)
        total += factor * (ceiling.running_stand_in if cost > ceiling.running else cost)
        factor *= discount
        reached += 1
        ended = ended or rules.choices(state) == 0
    last = rules.closing(state, ended or (settings.ends_at_depth and reached == depth))
    mild = total + factor * (ceiling.final_stand_in if last > ceiling.final else last)
    if ended and reached > length and (cost > ceiling.running or last > ceiling.final):
        # A fatal blunder must not look like a way to save the remaining steps.
        for _ in range(reached, depth):
            mild += factor * max(ceiling.running_stand_in, 0.0)
            factor *= discount
    outlying = reached == length and last > ceiling.final
    return last if outlying else mild, mild, outlying


@staged
def _safer(tree: Tree, node: int, count: int, untried: float) -> float:
    """The least mean among the choices that are not risky; ``untried`` if none has one; infinity if there are none."""
    best, waiting = math.inf, False
    for choice in range(count):
        if tree.visits[node, choice] == 0:
            waiting = True
        elif not tree.risky[node, choice]:
            best = min(best, tree.means[node, choice])
    return untried if waiting and best == math.inf else best


@staged
def _widen(span: Array, low: float, high: float) -> None:
    span[0] = min(span[0], low)
    span[1] = max(span[1], high)


@staged
def _report(tree: Tree, path: TreePath, length: int, settings: Settings, rest: tuple[float, float, bool]) -> None:
    """An outlying cost would drown all others, so it goes up the path only to the first node with a safer choice."""
    total, mild, outlying = rest
    ceiling = settings.ceiling
    for step in range(length - 1, -1, -1):
        node = path.nodes[step]
        pick = path.picks[step]
        paid = path.paid[step]
        outlying = outlying or paid > ceiling.running
        total = paid + settings.discount * total
        mild = (ceiling.running_stand_in if paid > ceiling.running else paid) + settings.discount * mild
        tree.visits[node, pick] += 1
        tree.means[node, pick] += (total - tree.means[node, pick]) / tree.visits[node, pick]
        if outlying or tree.risky[node, pick]:
            tree.risky[node, pick] = True
            _widen(tree.risky_span, mild, total)
            safer = _safer(tree, node, path.counts[step], mild)
            if safer < tree.means[node, pick]:
                total, mild, outlying = safer, safer, False
    _widen(tree.span, mild, mild)


@staged
def grow(
    field: Field, rules: Rules, tree: Tree, path: TreePath, settings: Settings, chance: Chance, wanted: int
) -> int:
    """Each simulation goes down the tree, adds one node, goes on at random, and reports its cost to its path.

    Returns the number made, which is less than ``wanted`` if the random numbers might not last.
    """
    done = 0
    while done < wanted and chance.used[0] + 2 * settings.depth <= len(chance.numbers):
        node, state, length, ended = 0, tree.states[0], 0, False
        while node >= 0 and length < settings.depth and not ended:
            count = rules.choices(state)
            pick = _most_promising(field, tree, node, count, settings.exploration, int(chance.draw() * count))
            state, paid, ended = rules.move(state, pick, length, chance)
            path.nodes[length], path.picks[length], path.counts[length] = node, pick, count
            path.paid[length] = paid
            length += 1
            ended = ended or rules.choices(state) == 0
            node = _child(rules, tree, node, pick, state)
        _report(tree, path, length, settings, _rest(field, rules, settings, chance, state, length, ended))
        done += 1
    return done


GROW = Kernel(grow, lengths=["rules", "tree", "path", "chance"], fused=False)
