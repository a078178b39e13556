"""Monte Carlo evaluation of a policy."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ConvergenceError, InputError
from ..fields import FLOAT, Array
from ..fields.reading import read_array, read_count, read_float
from ..models.criteria import AverageCost, Criterion, FirstExit, at_step, read_criterion
from ..models.finite import FiniteSystem, read_distributions, read_indices
from ..models.records import Record
from ..progress import progress
from ..tabular.mdp import read_action_costs
from ..tabular.policies import draw_actions
from ..tabular.problem import tabulated
from .mcts import exits, horizon_of
from .simulators import Simulator

#: The default length of a run under ``AverageCost``, whose first half is discarded, and the longest under
#: ``FirstExit``.
AVERAGE_STEPS, EXIT_STEPS = 2000, 100_000


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Record):
    """The mean cost ``value`` and its ``standard_error``; and on a finite system the same by first action, NaN if
    untried.
    """

    value: float
    standard_error: float
    action_values: Array | None = None
    action_errors: Array | None = None


def _mean_and_error(costs: Array) -> tuple[float, float]:
    return (float(costs.mean()), float(costs.std(ddof=1) / np.sqrt(len(costs)))) if len(costs) > 1 else (np.nan, np.nan)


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
    episodes = read_count(episodes, "episodes", least=2, most=10**8)
    average = isinstance(criterion, AverageCost)
    if not 0 <= (epsilon := read_float(epsilon, "epsilon")) <= 1:
        raise InputError(f"epsilon is {epsilon}; give a probability.")
    steps = horizon_of(
        criterion,
        steps or (AVERAGE_STEPS if average else EXIT_STEPS if isinstance(criterion, FirstExit) else None),
        1e-6,
    )
    act, finite = _as_function(policy, generator, sample), isinstance(system, FiniteSystem)
    if finite:
        table = FLOAT.array(read_action_costs(system, cost))
        criterion = tabulated(system, criterion)
        terminal = getattr(criterion, "terminal", np.zeros(system.size, bool))
        finals = getattr(criterion, "final", np.zeros(system.size))
        states = np.full(episodes, read_indices(x0, "x0", system.size))
        ended = terminal[states]
    else:
        simulator = Simulator(system, cost, actions, generator)
        is_terminal, final = exits(criterion)
        states = np.empty(episodes, object)
        states.fill(simulator.start(x0))
        ended = np.full(episodes, is_terminal(states[0]))
    totals, weights, first = np.zeros(episodes), np.ones(episodes), np.full(episodes, -1)
    for t in progress(range(steps), "steps"):
        if not len(live := np.flatnonzero(~ended)):
            break
        x, explores = states[live], generator.random(len(live)) < epsilon
        if finite:
            chosen = np.array(np.broadcast_to(read_indices(act(x, t), "What policy returned", system.actions), x.shape))
            chosen[explores] = draw_actions(np.isfinite(at_step(table, t)[x[explores]]), generator)
            paid, states[live] = at_step(table, t)[x, chosen], system.step(x, chosen, rng=generator)
            ended[live], first[live] = terminal[states[live]], first[live] if t else chosen
            if np.isinf(paid).any():
                raise InputError(f"policy takes a forbidden action in state {x[np.isinf(paid).argmax()]}; correct it.")
        else:
            paid = np.empty(len(live))
            for i, (episode, state) in enumerate(zip(live, x)):
                listed = simulator.actions(state) if explores[i] else None
                states[episode], paid[i], done = simulator.step(
                    state, act(state, t) if listed is None else listed[generator.integers(len(listed))]
                )
                ended[episode] = done or is_terminal(states[episode])
        totals[live] += paid * ((t >= steps // 2) / (steps - steps // 2) if average else weights[live])
        weights[live] *= float(criterion.discount)
    if isinstance(criterion, FirstExit) and not ended.all():
        raise ConvergenceError(
            f"{(~ended).sum()} runs had not exited after {steps:,} steps; raise steps or epsilon, or use Discounted.",
            totals,
        )
    if hasattr(criterion, "final") and steps == getattr(criterion, "steps", steps):
        totals += weights * (FLOAT.array(finals)[states] if finite else np.array(list(map(final, states))))
    by_action = (
        np.array([_mean_and_error(totals[first == a]) for a in range(system.actions)]).T if finite else (None, None)
    )
    return Evaluation(*_mean_and_error(totals), *by_action)
