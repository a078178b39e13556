"""Tree search and Monte Carlo evaluation under offsets, units, permutations and costs that are never worth paying."""

import numpy as np
import pytest

import symlmg as sl

from ..helpers import close, seeds

SEEDS = seeds(2)
STEPS, SIZE = 4, 5


def problem(seed):
    """Action 2 leads to the last state, which no other action reaches. The first choice is clear by 0.3."""
    rng = np.random.default_rng(seed)
    P, cost = np.zeros((3, SIZE, SIZE)), rng.uniform(size=(SIZE, 3))
    P[:2, :, 1:-1], P[2, :, -1] = rng.dirichlet(np.ones(SIZE - 2), (2, SIZE)), 1
    value = np.zeros(SIZE)
    for _ in range(STEPS):
        choices = cost[:, :2] + (P[:2] @ value).T
        value = choices.min(axis=1)
    cost[0, 1 - seed % 2] += choices[0, seed % 2] - choices[0, 1 - seed % 2] + 0.3
    return P, cost, seed % 2, choices[0, seed % 2]


def as_simulator(P, cost):
    def step(state, action, rng):
        return int(P[action, state].cumsum().searchsorted(rng.random() * (1 - 1e-12))), cost[state, action]

    return step


def searched(P, cost, simulated, final=None):
    horizon = sl.FiniteHorizon(STEPS, final=final)
    if simulated:
        return sl.mcts(as_simulator(P, cost), None, horizon, 0, actions=len(P), simulations=500, rng=0)
    return sl.mcts(sl.FiniteSystem(P), cost, horizon, 0, simulations=500, rng=0)


def check_descriptions(seed, simulated):
    P, cost, best, value = problem(seed)
    plain = searched(P[:2], cost[:, :2], simulated)
    assert plain.action == best and searched(P[1::-1], cost[:, 1::-1], simulated).action == 1 - best
    for size, offset in ((2.0**-200, 0), (2.0**200, 0), (1, 1e6), (1, -1e6)):
        found = searched(P[:2], cost[:, :2] * size + offset, simulated, final=offset)
        assert found.action == best
        close((found.cost - (STEPS + 1) * offset) / size, plain.cost, 0.1 if offset else 1e-12)
    for wall in (1e6, 1e30):
        dear_action, dear_state = cost + np.eye(3)[2] * wall, cost + np.eye(SIZE)[-1][:, None] * wall
        for found in (
            searched(P, dear_action, simulated),
            searched(P, dear_state, simulated, final=np.eye(SIZE)[-1] * wall),
        ):
            assert found.action == best and -0.2 < found.cost - value < 1.2 and found.costs[2] > wall / 2


@pytest.mark.parametrize("seed", SEEDS)
def test_search_on_a_table(seed, stage):
    check_descriptions(seed, simulated=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_search_on_a_simulator(seed):
    check_descriptions(seed, simulated=True)


def test_a_huge_cost_that_cannot_be_avoided_still_counts(stage):
    P = np.zeros((2, 3, 3))
    P[:, :, 1:] = [[[0.9, 0.1]], [[0.3, 0.7]]]
    found = sl.mcts(sl.FiniteSystem(P), [[1, 0]] * 3, sl.FiniteHorizon(1, final=[0, 0, 1e9]), 0, rng=0)
    assert found.action == 0 and 0.5e8 < found.cost < 1.5e8


def test_a_run_that_is_cut_short_does_not_escape_the_final_cost():
    system = sl.FiniteSystem([np.eye(2), [[0, 1], [0, 1]]])
    for final in (0, 1e6):
        assert sl.mcts(system, 1, sl.FirstExit([1], final=final), 0, depth=3, simulations=100, rng=0).action == 1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("simulated", [False, True])
@pytest.mark.parametrize(
    ("criterion", "weight"), [(sl.FiniteHorizon(STEPS), STEPS), (sl.Discounted(0.5), 2), (sl.AverageCost(), 1)]
)
def test_evaluation(criterion, weight, simulated, seed):
    P, cost, _, _ = problem(seed)

    def evaluated(cost):
        given = (as_simulator(P, cost), None) if simulated else (sl.FiniteSystem(P), cost)
        steps = 20 if isinstance(criterion, sl.AverageCost) else None
        found = sl.evaluate_policy(*given, criterion, [0, 1, 0, 1, 0], 0, episodes=30, steps=steps, rng=0)
        return np.array([found.value, found.standard_error])

    plain = evaluated(cost)
    close(evaluated(cost + 1e8) - [1e8 * weight, 0], plain, 1e-6)
    close(evaluated(cost + np.eye(3)[2] * 1e300), plain)
    for size in (1e-200, 1e200):
        close(evaluated(cost * size) / size, plain)


@pytest.mark.parametrize("criterion", [sl.FiniteHorizon(5), sl.Discounted(0.8)])
@pytest.mark.parametrize(("chance", "best"), [(1e-5, 1), (1e-15, 0)])
def test_a_wall_too_rare_to_be_met_still_counts(criterion, chance, best):
    """The cheap first action leads to a ledge, where any action may fall."""
    P = np.zeros((2, 4, 4))
    P[0, 0, 1] = P[1, 0, 2] = P[:, 2:, 2] = 1
    P[:, 1, 2:] = 1 - chance, chance
    cost = [[1, 2], [1, 1], [1, 1], [1e12, 1e12]]
    assert sl.mcts(sl.FiniteSystem(P), cost, criterion, 0, simulations=200, rng=0).action == best
