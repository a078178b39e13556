"""Monte Carlo evaluation of a policy."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ConvergenceError, InputError
from ..fields import FLOAT, Array
from ..fields.reading import read_array, read_count, read_float
from ..models.criteria import AverageCost, Criterion, FirstExit, at_step, check_steps, read_criterion, varying
from ..models.finite import FiniteSystem, read_distributions, read_indices
from ..models.records import Record
from ..progress import progress
from ..tabular.mdp import read_action_costs
from ..tabular.policies import draw_actions
from ..tabular.problem import final_costs, tabulated, terminal_mask
from .simulators import Endings, Simulator, steps_that_matter

#: The default length of a run under ``AverageCost``, whose first half is discarded.
AVERAGE_STEPS = 2000
#: By default, the longest run under ``FirstExit``.
EXIT_STEPS = 100_000
MOST_EPISODES = 100_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Record):
    """The mean cost ``value`` and its ``standard_error``.

    On a finite system the same are given for each first action, with NaN for those that were not tried.
    """

    value: float
    standard_error: float
    action_values: Array | None = None
    action_errors: Array | None = None


def _mean_and_error(costs: Array) -> tuple[float, float]:
    if len(costs) < 2:
        return np.nan, np.nan
    return float(costs.mean()), float(costs.std(ddof=1) / np.sqrt(len(costs)))


def _as_function(policy: Any, rng: np.random.Generator, sample: bool) -> Callable[[Any, int], Any]:
    policy = getattr(policy, "policy", policy)
    if hasattr(policy, "sample") and sample:
        return lambda x, t: policy.sample(x, t, rng)
    if callable(policy):
        return policy if len(inspect.signature(policy).parameters) > 1 else lambda x, t: policy(x)
    table = read_array(policy, "policy")
    if table.ndim == 1:
        return lambda x, t: table[x].astype(int)
    chances = FLOAT.array(read_distributions(table, "policy"))
    return lambda x, t: draw_actions(chances[np.atleast_1d(x)], rng).reshape(np.shape(x))[()]


class _FiniteEpisodes:
    """All episodes take each step together."""

    def __init__(self, system: FiniteSystem, cost: Any, criterion: Criterion, x0: Any, count: int, rng: Any) -> None:
        self.system, self.rng, self.table = system, rng, FLOAT.array(read_action_costs(system, cost))
        check_steps(criterion, varying(cost=(self.table, 2)))
        criterion = tabulated(system, criterion)
        self.terminal, self.final = terminal_mask(system, criterion), final_costs(system, criterion)
        self.states, self.first_actions = np.full(count, read_indices(x0, "x0", system.size)), np.full(count, -1)
        self.ended = self.terminal[self.states]

    def step(self, live: Array, explores: Array, act: Callable[[Any, int], Any], t: int) -> Array:
        """Move these episodes on, and return their costs."""
        x, table = self.states[live], at_step(self.table, t)
        chosen = np.full(len(x), read_indices(act(x, t), "What policy returned", self.system.actions))
        chosen[explores] = draw_actions(np.isfinite(table[x[explores]]), self.rng)
        paid = table[x, chosen]
        if np.isinf(paid).any():
            raise InputError(f"policy takes a forbidden action in state {x[np.isinf(paid).argmax()]}; correct it.")
        self.states[live] = self.system.step(x, chosen, rng=self.rng)
        self.ended[live] = self.terminal[self.states[live]]
        if t == 0:
            self.first_actions[live] = chosen
        return paid

    def final_costs(self) -> Array:
        return self.final[self.states]

    def result(self, totals: Array) -> Evaluation:
        by_action = [_mean_and_error(totals[self.first_actions == action]) for action in range(self.system.actions)]
        return Evaluation(*_mean_and_error(totals), *np.transpose(by_action))


class _SimulatedEpisodes:
    def __init__(self, simulator: Simulator, criterion: Criterion, x0: Any, count: int, rng: Any) -> None:
        self.simulator, self.endings, self.rng = simulator, Endings(criterion), rng
        self.states = [simulator.start(x0)] * count
        self.ended = np.full(count, self.endings.is_terminal(self.states[0]))

    def step(self, live: Array, explores: Array, act: Callable[[Any, int], Any], t: int) -> Array:
        paid = np.empty(len(live))
        for i, episode in enumerate(live):
            state = self.states[episode]
            if explores[i]:
                listed = self.simulator.actions(state)
                action = listed[self.rng.integers(len(listed))]
            else:
                action = act(state, t)
            self.states[episode], paid[i], done = self.simulator.step(state, action)
            self.ended[episode] = done or self.endings.is_terminal(self.states[episode])
        return paid

    def final_costs(self) -> Array:
        return np.array(list(map(self.endings.final_cost, self.states)))

    def result(self, totals: Array) -> Evaluation:
        return Evaluation(*_mean_and_error(totals))


def evaluate_policy(
    system: Any,
    cost: Any,
    criterion: Criterion,
    policy: Any,
    x0: Any,
    *,
    episodes: int = 1000,
    epsilon: float = 0.0,
    sample: bool = True,
    actions: Any = None,
    steps: int | None = None,
    rng: Any = None,
) -> Evaluation:
    """Estimate a policy's cost from the state ``x0``, by running it.

    Parameters
    ----------
    system, cost, actions : as for ``mcts``. The library's continuous systems are simulators with a ``cost(x, u)``
    policy : a solution or its policy, a function ``(x, t)``, one action for each state, or probabilities (states,
        actions)
    epsilon : the chance of a uniformly random action in place of the policy's, which makes it near-greedy
    sample : whether a random policy is sampled, or its mode is taken
    steps : where to cut runs; by default the horizon, or where the discount reaches 1e-6
    """
    criterion, generator = read_criterion(criterion), np.random.default_rng(rng)
    episodes = read_count(episodes, "episodes", least=2, most=MOST_EPISODES)
    if not 0 <= (epsilon := read_float(epsilon, "epsilon")) <= 1:
        raise InputError(f"epsilon is {epsilon}; give a probability.")
    average = isinstance(criterion, AverageCost)
    longest = AVERAGE_STEPS if average else EXIT_STEPS
    steps = steps_that_matter(criterion, steps, "steps", negligible=1e-6, otherwise=longest)
    runs: _FiniteEpisodes | _SimulatedEpisodes
    if isinstance(system, FiniteSystem):
        runs = _FiniteEpisodes(system, cost, criterion, x0, episodes, generator)
    else:
        runs = _SimulatedEpisodes(Simulator(system, cost, actions, generator), criterion, x0, episodes, generator)

    act, totals, weights = _as_function(policy, generator, sample), np.zeros(episodes), np.ones(episodes)
    for t in progress(range(steps), "steps"):
        if not len(live := np.flatnonzero(~runs.ended)):
            break
        paid = runs.step(live, generator.random(len(live)) < epsilon, act, t)
        if not average:
            totals[live] += paid * weights[live]
            weights[live] *= float(criterion.discount)
        elif t >= steps // 2:
            totals[live] += paid / (steps - steps // 2)
    if isinstance(criterion, FirstExit) and (going := (~runs.ended).sum()):
        raise ConvergenceError(
            f"{going} runs had not exited after {steps:,} steps; raise steps or epsilon, or use Discounted.", totals
        )
    if isinstance(criterion, FirstExit) or steps == getattr(criterion, "steps", None):
        totals += weights * runs.final_costs()
    return runs.result(totals)
