"""Costs that come after the step where a run would be cut."""

import numpy as np
import pytest
from scipy import sparse

import symlmg as sl

#: A corridor of 200 states, whose last one is never left.
CORRIDOR = np.eye(200)[np.minimum(np.arange(200) + 1, 199)]
WALL = 1e12 * np.eye(200)[-1]


@pytest.mark.parametrize("stored", [np.array, sparse.csr_array])
@pytest.mark.parametrize("policy", [[0] * 200, lambda x: 0 * x])
def test_a_late_wall_counts_in_a_policy_s_cost(stored, policy):
    found = sl.evaluate_policy(sl.FiniteSystem([stored(CORRIDOR)]), WALL + 1, sl.Discounted(0.9), policy, 0, episodes=2)
    assert found.value == pytest.approx(10 + 1e13 * 0.9**199)


def test_a_search_keeps_clear_of_a_late_wall():
    first = np.eye(201)[[1, 200]]
    P = np.zeros((2, 201, 201))
    P[:, :200, :200], P[:, 200, 200], P[:, 0] = CORRIDOR, 1, first
    cost = np.repeat(np.append(1e8 * WALL, 1)[:, None], 2, axis=1)
    assert sl.mcts(sl.FiniteSystem(P), cost, sl.Discounted(0.9), 0, simulations=50, rng=0).action == 1


@pytest.mark.parametrize(
    ("P", "cost", "average"),
    [
        ([[1 - 1e-5, 1e-5], [0, 1]], [0, 1], 1),
        ([[1 - 1e-6, 1e-6], [3e-6, 1 - 3e-6]], [0, 8], 2),
        ([[0, 1, 0], [0, 0, 1], [1, 0, 0]], [1000, 0, 0], 1000 / 3),
        ([[1 - 4e-6, 1e-6, 3e-6, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]], [0, 4, 6, 10], 7),
    ],
)
def test_an_average_is_over_all_time_on_slow_periodic_and_split_chains(P, cost, average):
    found = sl.evaluate_policy(sl.FiniteSystem(P), cost, sl.AverageCost(), [0] * len(P), 0, episodes=5, rng=0)
    assert found.value == pytest.approx(average)


def test_a_policy_that_varies_in_time_is_not_frozen():
    system = sl.FiniteSystem([[[1]], [[1]]])
    found = sl.evaluate_policy(system, [[0, 2]], sl.AverageCost(), lambda x, t: 0 * x + t % 2, 0, episodes=2)
    assert found.value == pytest.approx(1)


def drifting(pole, criterion, offset=0):
    def cost(x, u):
        return offset + x[..., 0] ** 2

    return sl.evaluate_policy(sl.LinearSystem(pole, 1), cost, criterion, lambda x, t: 0 * x, 1, episodes=2)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_growing_costs_are_summed_to_their_end(offset):
    found = drifting(1.04, sl.Discounted(0.9), offset)
    assert found.value - 10 * offset == pytest.approx(1 / (1 - 0.9 * 1.04**2), rel=1e-4)


def test_a_sum_that_diverges_is_refused():
    with pytest.raises(sl.ConvergenceError, match="may be infinite"):
        drifting(1.06, sl.Discounted(0.9))


def average(move, cost, x0=0.0, episodes=2):
    def simulator(x, u, rng):
        return move(x, rng), cost(x)

    return sl.evaluate_policy(simulator, None, sl.AverageCost(), lambda x, t: 0, x0, episodes=episodes, rng=0)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_an_average_waits_for_a_slow_plant_to_settle(offset):
    found = average(lambda x, rng: 0.999 * x, lambda x: offset + x * x, 10.0)
    assert found.value - offset == pytest.approx(0, abs=1e-4)


def test_an_average_waits_under_noise():
    found = average(lambda x, rng: 0.998 * x + 0.01 * rng.normal(), lambda x: x, 100.0, episodes=4)
    assert abs(found.value) < 3 * found.standard_error < 0.2


@pytest.mark.parametrize(
    ("move", "mean"), [(lambda x, rng: (x + 1) % 7, 3.3), (lambda x, rng: 4 * x * (1 - x), 0.5)], ids=["cycle", "chaos"]
)
def test_a_ripple_is_no_drift(move, mean):
    assert average(move, lambda x: x, 0.3).value == pytest.approx(mean, abs=0.03)


def test_an_average_that_never_settles_is_refused():
    with pytest.raises(sl.ConvergenceError, match="still moves"):
        average(lambda x, rng: x + 1, lambda x: x)
