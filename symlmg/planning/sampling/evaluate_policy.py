"""Monte Carlo evaluation of a policy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.errors import ConvergenceError, InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.choice import require_numbers
from symlmg.inputs.reading import read_count, read_flag, read_float, read_rng
from symlmg.inputs.returned import read_batch
from symlmg.models.criteria import (
    AverageCost,
    Criterion,
    Discounted,
    FirstExit,
    at_step,
    check_steps,
    read_criterion,
    varying,
)
from symlmg.models.finite import FiniteSystem, read_indices
from symlmg.models.records import Record
from symlmg.planning.actors import Actor, read_policy
from symlmg.planning.job_size import require_room, within_memory
from symlmg.planning.simulators import Simulator, private, read_index, steps_that_matter
from symlmg.progress import progress
from symlmg.tabular.finite_problem import final_costs, tabulated, terminal_mask
from symlmg.tabular.mdp import read_action_costs
from symlmg.tabular.policy_tables import draw_actions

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
    # In units of the largest deviation no square overflows or vanishes.
    deviations = costs - costs[0]
    unit = abs(deviations).max() or 1.0
    deviations /= unit
    return float(costs[0] + unit * deviations.mean()), float(unit * deviations.std(ddof=1) / np.sqrt(len(costs)))


class _Weights:
    """What each step's cost counts for in a run's total, and what the final cost does."""

    def __init__(self, criterion: Criterion, steps: Any) -> None:
        self.criterion, self.discount = criterion, float(criterion.discount)
        self.is_average = isinstance(criterion, AverageCost)
        longest = AVERAGE_STEPS if self.is_average else EXIT_STEPS
        self.steps = steps_that_matter(criterion, steps, "steps", negligible=1e-6, otherwise=longest)
        self.stands_for_rest = isinstance(criterion, Discounted) and steps is None

    def running(self, t: int, ended: Any) -> Any:
        if self.is_average:
            return (t >= self.steps // 2) / (self.steps - self.steps // 2)
        if self.stands_for_rest and t == self.steps - 1:
            # The last cost stands for all later ones, so that a constant in the cost is summed in full.
            return self.discount**t / np.where(ended, 1, 1 - self.discount)
        return self.discount**t

    def final(self, length: Any, ended: Any) -> Any:
        return (ended | (length == getattr(self.criterion, "steps", None))) * self.discount**length

    def require_exits(self, going: int, totals: Array) -> None:
        if going and isinstance(self.criterion, FirstExit):
            raise ConvergenceError(
                f"Some runs had not exited after {self.steps:,} steps; raise steps or epsilon, or use Discounted.",
                totals,
            )


def _on_finite_system(
    system: FiniteSystem,
    cost: Any,
    weights: _Weights,
    act: Actor,
    x0: Any,
    *,
    episodes: int,
    epsilon: float,
    rng: np.random.Generator,
) -> Evaluation:
    """All episodes take each step together."""
    criterion = tabulated(system, weights.criterion)
    terminal, final = terminal_mask(system, criterion), final_costs(system, criterion)
    tables = FLOAT.array(read_action_costs(system, cost, terminal))
    check_steps(criterion, varying(cost=(tables, 2)))
    require_room(episodes * system.actions, "episodes times actions")
    states, first_actions = np.full(episodes, read_index(x0, "x0", system.size)), np.full(episodes, -1)
    totals = np.zeros(episodes)
    for t in progress(range(weights.steps), "steps"):
        if not len(live := np.flatnonzero(~terminal[states])):
            break
        x, table, explores = states[live], at_step(tables, t), rng.random(len(live)) < epsilon
        chosen = read_indices(act(x.copy(), t), "What policy returned", system.actions)
        chosen = read_batch(chosen, "policy", len(x), 1)[:, 0].astype(int)
        chosen[explores] = draw_actions(np.isfinite(table[x[explores]]), rng) % system.actions
        paid = table[x, chosen]
        if np.isinf(paid).any():
            raise InputError(f"policy takes a forbidden action in state {x[np.isinf(paid).argmax()]}; correct it.")
        states[live] = system.step(x, chosen, rng=rng)
        totals[live] += paid * weights.running(t, False)
        if t == 0:
            first_actions[live] = chosen
    weights.require_exits((~terminal[states]).sum(), totals)
    totals += weights.final(weights.steps, terminal[states]) * final[states]
    by_action = [_mean_and_error(totals[first_actions == action]) for action in range(system.actions)]
    return Evaluation(*_mean_and_error(totals), *np.transpose(by_action))


def _on_simulator(
    simulator: Simulator, weights: _Weights, act: Actor, *, episodes: int, epsilon: float, rng: np.random.Generator
) -> Evaluation:
    totals, environment = np.zeros(episodes), simulator.environment
    first_seen = None if environment is None else environment.first_observation(simulator.start)
    for episode in progress(range(episodes), "episodes"):
        state, t, total, ended = simulator.start, 0, 0.0, simulator.is_terminal(simulator.start)
        while t < weights.steps and not ended:
            if epsilon and rng.random() < epsilon:
                listed = simulator.actions(state)
                action = listed[rng.integers(len(listed))]
            elif environment is None or first_seen is None:
                action = act(private(state), t)
            else:
                action = act(environment.observation if t else private(first_seen), t)
            state, paid, ended = simulator.step(state, action, t)
            ended = ended or (callable(simulator.listed) and not len(simulator.actions(state)))
            total, t = total + paid * weights.running(t, ended), t + 1
        if weights.is_average and environment is not None and environment.truncated and t < weights.steps:
            raise InputError(
                f"The environment's time limit ends a run after {t} steps, so it has no long-run average; remove "
                f"the limit, give steps={t}, or use another criterion."
            )
        weights.require_exits(not ended, totals[:episode])
        share = weights.final(t, ended)
        totals[episode] = total + (share * simulator.final_cost(state) if share else 0.0)
    return Evaluation(*_mean_and_error(totals))


@within_memory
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
    system, cost, actions : as for ``mcts``. The library's continuous systems are simulators, whose cost is a function
        ``(x, u)`` or is given as for ``ilqr``
    policy : a solution or its policy, a function ``(x, t)``, one action for each state, or probabilities (states,
        actions). It is shown an environment's state, or the observation if a wrapper changes that
    epsilon : the chance of a uniformly random action in place of the policy's, which makes it near-greedy
    sample : whether a random policy is sampled, or its mode is taken
    steps : where to cut runs; by default the horizon, or where the discount reaches 1e-6
    """
    require_numbers("evaluate_policy", read_criterion(criterion).discount)
    generator, weights, sample = read_rng(rng), _Weights(criterion, steps), read_flag(sample, "sample")
    episodes = read_count(episodes, "episodes", least=2, most=MOST_EPISODES)
    if not 0 <= (epsilon := read_float(epsilon, "epsilon")) <= 1:
        raise InputError(f"epsilon is {epsilon}; give a probability.")
    if isinstance(system, FiniteSystem):
        if actions is not None:
            raise InputError("actions is for simulators; on a FiniteSystem, bar an action by an infinite cost.")
        act = read_policy(policy, system, generator, sample=sample)
        return _on_finite_system(system, cost, weights, act, x0, episodes=episodes, epsilon=epsilon, rng=generator)
    simulator = Simulator(system, cost, criterion, x0, actions, generator)
    act = read_policy(policy, simulator, generator, sample=sample)
    return _on_simulator(simulator, weights, act, episodes=episodes, epsilon=epsilon, rng=generator)
