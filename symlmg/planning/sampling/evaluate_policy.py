"""Monte Carlo evaluation of a policy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from symlmg.errors import ConvergenceError, InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.reading import read_count, read_flag, read_float, read_rng
from symlmg.inputs.types import Numbers, Seed
from symlmg.models.criteria import (
    Criterion,
    at_step,
    check_steps,
    read_criterion,
    varying,
)
from symlmg.models.finite import FiniteSystem
from symlmg.models.protocols import Controller
from symlmg.models.records import Record
from symlmg.planning.actors import Actor, chosen_by, known_chances, read_policy
from symlmg.planning.functions import StageCost
from symlmg.planning.job_size import require_room, within_memory
from symlmg.planning.simulators import Actions, Simulated, Simulator, private, read_index
from symlmg.progress import progress
from symlmg.tabular.finite_problem import final_costs, tabulated, terminal_mask
from symlmg.tabular.mdp import read_action_costs
from symlmg.tabular.policy_tables import draw_actions

from .expectation import Chances, Task, expected_costs, forbidden_action, widest_miss
from .run_weights import RunWeights, no_long_run

MOST_EPISODES = 100_000_000
#: Runs whose mean is this many standard errors from the expectation have missed an outcome.
MISLEADING = 3
#: Expectations that are averaged where a function draws its own actions.
REPEATS = 8
#: The half of a run that an average counts is cut into this many stretches, to tell a trend from a ripple.
STRETCHES = 20
#: Runs that have not settled grow by this factor, up to this many steps, and are thinned to no fewer than this.
LENGTHENING, LONGEST_AVERAGE, FEWEST_EPISODES = 4, 128_000, 16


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


def _totals(task: Task, act: Actor, episodes: int, epsilon: float, rng: np.random.Generator) -> tuple[Array, Array]:
    """Each episode's cost and first action. All episodes take each step together."""
    system, weights, terminal = task.system, task.weights, task.terminal
    states = np.full(episodes, task.start)
    first_actions = np.full(episodes, -1)
    totals = np.zeros(episodes)
    for t in progress(range(weights.steps), "steps"):
        if not len(live := np.flatnonzero(~terminal[states])):
            break
        x = states[live]
        table = at_step(task.cost, t)
        explores = rng.random(len(live)) < epsilon
        chosen = chosen_by(act, x, t, system)
        chosen[explores] = draw_actions(np.isfinite(table[x[explores]]), rng) % system.actions
        paid = table[x, chosen]
        if np.isinf(paid).any():
            raise forbidden_action(x[np.isinf(paid).argmax()])
        states[live] = system.step(x, chosen, rng=rng)
        totals[live] += paid * weights.running(t, False)
        if t == 0:
            first_actions[live] = chosen
    weights.require_exits(not terminal[states].all(), totals)
    return totals + weights.final(weights.steps, terminal[states]) * task.final[states], first_actions


def _expectations(task: Task, chances: Chances, epsilon: float, *, may_draw: bool) -> Array:
    """Rows of the expected cost, overall and after each first action. There are several if the policy draws."""

    def exploring(x: Array, t: int) -> Array:
        allowed = np.isfinite(at_step(task.cost, t)[x])
        return (1 - epsilon) * chances(x, t) + epsilon * allowed / np.maximum(allowed.sum(axis=1, keepdims=True), 1)

    def row() -> Array:
        first, costs = expected_costs(task, exploring if epsilon else chances)
        return np.append(first[first > 0] @ costs[first > 0], costs)

    rows = [row(), row()] if may_draw else [row()]
    if not np.array_equal(rows[0], rows[-1], equal_nan=True):
        rows += [row() for _ in range(REPEATS - 2)]
    return np.array(rows)


def _mended(sampled: Array, expected: Array) -> tuple[float, float]:
    """The mean of the runs and its error; or the expectation, where the runs mislead."""
    mean, error = _mean_and_error(sampled)
    expected = expected[~np.isnan(expected)]
    if not len(expected):
        return mean, error
    truth, doubt = _mean_and_error(np.repeat(expected, 2) if len(expected) == 1 else expected)
    rounding = 1e-9 * abs(truth)
    if abs(mean - truth) > MISLEADING * np.hypot(error, doubt) + rounding:
        return truth, doubt + rounding
    return mean, error


def _on_finite_system(
    task: Task, policy: Any, *, episodes: int, epsilon: float, sample: bool, rng: np.random.Generator
) -> Evaluation:
    system = task.system
    require_room(episodes * system.actions, "episodes times actions")
    act = read_policy(policy, system, rng, sample=sample)
    totals, first_actions = _totals(task, act, episodes, epsilon, rng)
    groups = [totals, *(totals[first_actions == action] for action in range(system.actions))]
    expected = np.full((1, len(groups)), np.nan)
    # An outcome that the runs miss has a chance of about one in their number, at most.
    may_miss = widest_miss(task) / episodes > 2 * _mean_and_error(totals)[1]
    if first_actions[0] >= 0 and may_miss:
        known = known_chances(policy, system, sample=sample)
        chances = known or (lambda x, t: chosen_by(act, x, t, system)[:, None] == np.arange(system.actions))
        expected = _expectations(task, chances, epsilon, may_draw=known is None)
    overall, *by_action = map(_mended, groups, expected.T)
    return Evaluation(*overall, *np.transpose(by_action))


def _task(system: FiniteSystem, cost: Any, criterion: Criterion, x0: Any, steps: int | None) -> Task:
    weights = RunWeights(criterion, steps, system.time_limit)
    criterion = tabulated(system, criterion)
    terminal = terminal_mask(system, criterion)
    tables = FLOAT.array(read_action_costs(system, cost, terminal))
    check_steps(criterion, varying(cost=(tables, 2)))
    return Task(system, tables, terminal, final_costs(system, criterion), weights, read_index(x0, "x0", system.size))


def _runs(
    simulator: Simulator, weights: RunWeights, act: Actor, episodes: int, *, epsilon: float, rng: np.random.Generator
) -> Iterator[tuple[float, list[float]]]:
    """Each episode's total, and the cost of each of its steps."""
    totals, environment = np.zeros(episodes), simulator.environment
    first_seen = None if environment is None else environment.first_observation(simulator.start)
    for episode in progress(range(episodes), "episodes"):
        state, t, ended = simulator.start, 0, simulator.is_terminal(simulator.start)
        costs: list[float] = []
        while not ended and weights.goes_on(costs):
            if epsilon and rng.random() < epsilon:
                listed = simulator.actions(state)
                action = listed[rng.integers(len(listed))]
            elif environment is None or first_seen is None:
                action = act(private(state), t)
            else:
                action = act(environment.observation if t else private(first_seen), t)
            state, paid, ended = simulator.step(state, action, t)
            ended = ended or (callable(simulator.listed) and not len(simulator.actions(state)))
            costs.append(paid)
            t += 1
        if weights.is_average and environment is not None and environment.truncated and t < weights.steps:
            raise no_long_run(t)
        weights.require_exits(not ended, totals[:episode])
        share = weights.final(t, ended)
        totals[episode] = weights.total(costs, ended) + (share * simulator.final_cost(state) if share else 0.0)
        yield totals[episode], costs


def _settled_average(runs: Callable[[int], Iterator[Any]], weights: RunWeights, episodes: int) -> Evaluation:
    """While the mean cost drifts, the runs are made longer, and fewer by as much."""
    while True:
        totals = np.zeros(episodes)
        drifts = np.zeros(episodes)
        profile = np.zeros(STRETCHES)
        swing = 0.0
        for episode, (totals[episode], costs) in enumerate(runs(episodes)):
            paid = np.pad(costs, (0, weights.steps - len(costs)))
            stretches = paid[weights.steps // 2 :].reshape(STRETCHES, -1).mean(axis=1)
            earlier, later = stretches.reshape(2, -1).mean(axis=1)
            drifts[episode] = later - earlier
            profile += stretches / episodes
            swing = max(swing, np.ptp(paid))
        value, error = _mean_and_error(totals)
        drift, doubt = _mean_and_error(drifts)
        # Cycles and chaos that all runs share are no trend. They show as roughness, which is blind to one.
        roughness = abs(np.diff(profile, 2)).mean() / np.sqrt(STRETCHES)
        if abs(drift) <= MISLEADING * max(doubt, roughness) + 1e-12 * (swing + abs(value)):
            return Evaluation(value, float(np.hypot(error, drift)) if abs(drift) > MISLEADING * doubt else error)
        if weights.steps >= LONGEST_AVERAGE:
            raise ConvergenceError(
                f"After {weights.steps:,} steps the mean cost still moves by {drift:.3g} about {value:.3g}, so its "
                "long-run average is unknown; give a policy that settles, a settled x0, or steps to cut the runs.",
                profile,
            )
        weights.steps *= LENGTHENING
        episodes = max(episodes // LENGTHENING, min(episodes, FEWEST_EPISODES))


@within_memory
def evaluate_policy(
    system: Simulated,
    cost: StageCost | None,
    criterion: Criterion,
    policy: Controller | Numbers | Callable[..., object],
    x0: object,
    *,
    episodes: int = 1000,
    epsilon: float = 0.0,
    sample: bool = True,
    actions: Actions | None = None,
    steps: int | None = None,
    rng: Seed = None,
) -> Evaluation:
    """Estimate a policy's cost from the state ``x0``, by running it.

    On a finite system, where the runs have missed an outcome that is costly but rare or late, the expectation is given
    in place of their mean.

    Parameters
    ----------
    system, cost, actions : as for ``mcts``. The library's continuous systems are simulators, whose cost is a function
        ``(x, u)`` or is given as for ``ilqr``
    policy : a solution or its policy, a function ``(x, t)``, one action for each state, or probabilities (states,
        actions). It is shown an environment's state, or the observation if a wrapper changes that
    criterion, x0 : any criterion, and one state
    episodes : the number of runs
    epsilon : the chance of a uniformly random action in place of the policy's, which makes it near-greedy
    sample : whether a random policy is sampled, or its mode is taken
    steps : where to cut runs; by default the horizon, or where later costs no longer count. On a simulator, an
        average is over steps 1,000 to 2,000. While the cost drifts there, the runs are made longer and fewer; past
        128,000 steps it raises ``ConvergenceError``
    rng : a seed or a generator

    Returns
    -------
    The mean cost ``value`` and its ``standard_error``; on a finite system, the same for each first action.

    Examples
    --------
    >>> import symlmg as sl
    >>> cliff = sl.FiniteSystem([[1 - 1e-6, 1e-6], [1, 0]])
    >>> round(sl.evaluate_policy(cliff, [0, 1e9], sl.FiniteHorizon(2), [0, 0], 0, rng=0).value)
    1000
    """
    require_numbers("evaluate_policy", read_criterion(criterion).discount)
    generator, sample = read_rng(rng), read_flag(sample, "sample")
    episodes = read_count(episodes, "episodes", least=2, most=MOST_EPISODES)
    if not 0 <= (epsilon := read_float(epsilon, "epsilon")) <= 1:
        raise InputError(f"epsilon is {epsilon}; give a probability.")
    if isinstance(system, FiniteSystem):
        if actions is not None:
            raise InputError("actions is for simulators; on a FiniteSystem, bar an action by an infinite cost.")
        task = _task(system, cost, criterion, x0, steps)
        return _on_finite_system(task, policy, episodes=episodes, epsilon=epsilon, sample=sample, rng=generator)
    weights = RunWeights(criterion, steps)
    simulator = Simulator(system, cost, criterion, x0, actions, generator)
    act = read_policy(policy, simulator, generator, sample=sample)
    runs = partial(_runs, simulator, weights, act, epsilon=epsilon, rng=generator)
    if weights.is_average and weights.is_endless:
        return _settled_average(runs, weights, episodes)
    return Evaluation(*_mean_and_error(np.fromiter((total for total, _ in runs(episodes)), float)))
