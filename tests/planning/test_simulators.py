"""Tree search, Monte Carlo evaluation and fitted value iteration, against exact solves."""

import gymnasium
import numpy as np
import pytest
from scipy import sparse

import symlmg as sl

from ..helpers import close

rng = np.random.default_rng(1)
SYSTEM, COST = sl.FiniteSystem(rng.dirichlet(np.full(6, 0.3), (3, 6))), rng.uniform(0, 1, (6, 3))
COST[0] = 0.9, np.inf, 0.1
CRITERIA = [
    sl.FiniteHorizon(3, final=np.arange(6) / 5),
    sl.FirstExit([4, 5], final=[0, 1]),
    sl.Discounted(0.6),
    sl.AverageCost(),
]


@pytest.mark.parametrize("criterion", CRITERIA[:3], ids=lambda c: type(c).__name__)
def test_search_finds_the_best_action(criterion, stage):
    exact = sl.solve_mdp(SYSTEM, COST, criterion)
    result = sl.mcts(SYSTEM, COST, criterion, 0, simulations=3000, exploration=0.3, rng=0)
    assert result.action == exact.policy(0, 0) and result.visits[1] == 0 and result.visits.sum() == 3000
    assert -0.05 < result.cost - exact.values[0, 0] < 0.4


class Corridor:
    """A cheap prize is near on the left, and a better one far on the right."""

    actions = (-1, 1)

    def step(self, state, action):
        state += action
        return state, {-1: -1, 4: -10}.get(state, 0.1), state in (-1, 4)


def test_any_object_with_a_step():
    assert sl.mcts(Corridor(), None, sl.FiniteHorizon(6), 0, rng=0).action == 1
    assert sl.mcts(Corridor(), None, sl.FiniteHorizon(3), 0, rng=0).action == -1
    assert (
        sl.mcts(
            sl.LinearSystem(1, 1), lambda x, u: x**2, sl.FiniteHorizon(3), np.ones(1), actions=[-1, 0, 1], rng=0
        ).action
        == -1
    )
    close(sl.evaluate_policy(Corridor(), None, sl.Discounted(0.5), lambda x: 1, 0, episodes=2).value, 0.175 - 1.25)
    with pytest.raises(sl.InputError, match="NaN"):
        sl.mcts(lambda x, u: (x, np.nan), None, sl.FiniteHorizon(3), 0, actions=2)


def test_the_real_frozen_lake():
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    env.reset(seed=0)
    for step in range(12):
        _, reward, ended, _, _ = env.step(
            sl.mcts(env, None, sl.Discounted(0.9), None, simulations=1500, depth=12, rng=step).action
        )
        if ended:
            break
    assert reward == 1
    slippery = gymnasium.make("FrozenLake-v1")
    slippery.reset(seed=0)
    exact = sl.solve_mdp(*sl.FiniteSystem.from_gymnasium(slippery)[:2], sl.Discounted(0.95))
    found = sl.evaluate_policy(slippery, None, sl.Discounted(0.95), exact.actions, 0, episodes=500, rng=0)
    assert abs(found.value - exact.value[0]) < 4 * found.standard_error


@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda c: type(c).__name__)
def test_monte_carlo_and_complete_features_give_exact_values(criterion):
    exact = sl.solve_mdp(SYSTEM, COST, criterion)
    found = sl.evaluate_policy(SYSTEM, COST, criterion, exact.policy, 0, episodes=500, rng=0)
    assert abs(found.value - (exact.average_cost or exact.values[0, 0])) < 4 * found.standard_error
    fitted = sl.fitted_value_iteration(SYSTEM, COST, criterion, np.eye(6))
    close(fitted.value, exact.value, 1e-7)
    close(fitted.policy(np.arange(4), 0), exact.policy(np.arange(4), 0))


def test_near_greedy_exploration_tries_every_allowed_action():
    exact, allowed = sl.solve_mdp(SYSTEM, COST, sl.Discounted(0.6)), np.isfinite(COST)
    mixed = 0.7 * exact.policy.probabilities() + 0.3 * allowed / allowed.sum(axis=1, keepdims=True)
    value = sl.solve_lmg(
        SYSTEM, (mixed * np.where(allowed, COST, 0)).sum(axis=1), sl.Discounted(0.6), passive=mixed
    ).value
    found = sl.evaluate_policy(SYSTEM, COST, sl.Discounted(0.6), exact.actions, 0, epsilon=0.3, episodes=4000, rng=0)
    assert (abs(found.action_values - (COST[0] + 0.6 * SYSTEM.P[:, 0] @ value)) < 4 * found.action_errors).tolist() == [
        True,
        False,
        True,
    ]


def test_fitted_value_iteration_on_a_continuous_system():
    system, (x,) = sl.LinearSystem(0.9, 1, noise=0.1), sl.coordinates(1)
    fitted = sl.fitted_value_iteration(
        system,
        lambda x, u: (x**2 + u**2) / 2,
        sl.Discounted(0.9),
        [x**0, x**2],
        states=np.linspace(-2, 2, 21),
        controls=np.linspace(-2, 2, 401),
    )
    exact = sl.lqr(system, 1, 1, sl.Discounted(0.9))
    close(fitted.value([0, 1.5]), exact.value([0, 1.5]), 1e-3)
    close(fitted.policy(1.5), exact.policy(1.5), 0.01)


def test_divergence_is_detected():
    with pytest.raises(sl.ConvergenceError, match="diverges"):
        sl.fitted_value_iteration(sl.FiniteSystem([[0, 1], [0, 1]]), [1, 1], sl.Discounted(0.9), [1, 2])


def test_features_for_many_states():
    system = sl.FiniteSystem([sparse.eye_array(6000)])
    close(sl.fitted_value_iteration(system, 1, sl.Discounted(0.5), np.ones((6000, 1))).weights, [2], 1e-8)
