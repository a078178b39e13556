"""What samples do not show: rare outcomes, values between the states of a fit, and the end of an episode's time."""

import gymnasium
import numpy as np
import pytest

import symlmg as sl

#: State 0 falls into state 1 once in a million steps, and state 1 leads back.
CLIFF = sl.FiniteSystem([[[1 - 1e-6, 1e-6], [1, 0]]] * 2)
COST = np.array([[1, 2], [1e12, 1e12]])


def fallen(steps):
    return sum(np.linalg.matrix_power(CLIFF.P[0], t)[0] for t in range(steps))


@pytest.mark.parametrize(
    ("policy", "share"),
    [
        ([0, 0], 0),
        ([[0.5, 0.5]] * 2, 0.5),
        (lambda x: 1 + 0 * x, 1),
        (lambda x, rng: rng.integers(2, size=len(x)), 0.5),
    ],
)
def test_a_rare_outcome_counts_in_a_policy_s_cost(policy, share):
    found = sl.evaluate_policy(CLIFF, COST, sl.FiniteHorizon(5), policy, 0, rng=0)
    assert abs(found.value - fallen(5) @ COST @ [1 - share, share]) < 4 * found.standard_error < 4
    assert np.nanmin(found.action_values) > 3.9e6


@pytest.mark.parametrize("criterion", [sl.Discounted(0.9), sl.AverageCost()])
def test_a_rare_outcome_counts_without_a_horizon(criterion):
    exact = sl.solve_mdp(CLIFF, COST, criterion)
    found = sl.evaluate_policy(CLIFF, COST, criterion, exact, 0, episodes=10, rng=0)
    assert found.value == pytest.approx(exact.average_cost or exact.value[0], rel=1e-9)


def test_a_rare_outcome_counts_before_an_exit_and_in_a_search():
    system = sl.FiniteSystem([[0.5, 0.5 - 1e-9, 1e-9], [0, 1, 0], [0, 0, 1]])
    found = sl.evaluate_policy(system, 1, sl.FirstExit([1, 2], final=[0, 1e12]), [0] * 3, 0, rng=0)
    assert found.value == pytest.approx(2002, rel=1e-9)
    with pytest.raises(sl.ConvergenceError, match="not exited"):
        sl.evaluate_policy(system, 1, sl.FirstExit([1]), [0] * 3, 0, rng=0)
    assert sl.mcts(CLIFF, COST, sl.FiniteHorizon(5), 0, rng=0).cost == pytest.approx(fallen(5) @ COST[:, 0])


def test_too_few_states_for_the_features_are_refused():
    (x,), criterion = sl.coordinates(1), sl.Discounted(0.9)

    def fit(features, states):
        return sl.fitted_value_iteration(
            sl.LinearSystem(0.5, 0), x**2, criterion, features, states=states, controls=[0]
        )

    with pytest.raises(sl.IllPosedError, match="do not determine"):
        fit([x**0, x, x**2], [1, 2])
    with pytest.raises(sl.IllPosedError, match="do not determine"):
        fit([x**0, x, x**2], [0]).value(1.0)
    assert fit([x**2, x**0, 3 * x**2], [1, 2]).value(3.0) == pytest.approx(9 / (1 - 0.9 / 4))
    table = sl.fitted_value_iteration(sl.FiniteSystem(np.eye(2)), [1, 2], criterion, np.eye(2), states=[0])
    assert table.value == pytest.approx([10, np.nan], nan_ok=True)


def test_a_time_limit_that_the_user_sets_counts():
    system, cost, terminal = sl.FiniteSystem.from_gymnasium(gymnasium.make("FrozenLake-v1", max_episode_steps=20))
    for criterion in (sl.FirstExit(terminal), sl.Discounted(0.9), sl.FiniteHorizon(21)):
        with pytest.raises(sl.InputError, match=r"FiniteHorizon\(20\)"):
            sl.solve_mdp(system, cost, criterion)
    within = sl.solve_mdp(system, cost, sl.FiniteHorizon(20))
    found = sl.evaluate_policy(system, cost, sl.FirstExit(terminal), within, 0, rng=0)
    assert abs(found.value - within.value[0][0]) < 4 * found.standard_error
    system, cost, terminal = sl.FiniteSystem.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    assert sl.solve_mdp(system, cost, sl.FirstExit(terminal)).value[0] == pytest.approx(-14 / 17)
