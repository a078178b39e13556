"""Decision processes, against the best of all policies."""

import itertools
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import sparse

import symlmg as sl
from symlmg.tabular.linear_equations import solve_chain
from symlmg.testing import finite_games, matrices

from ..helpers import close, report

pytestmark = pytest.mark.parametrize("method", ["policy_iteration", "value_iteration"])


def all_policies(P, cost):
    states = np.arange(len(cost))
    for policy in itertools.product(range(len(P)), repeat=len(cost)):
        yield P[policy, states], cost[states, policy]


@given(data=st.data(), game=finite_games(connected=True))
def test_no_policy_is_better(method, data, game):
    system, n = game.system, game.system.size
    cost = data.draw(matrices(n, system.actions))
    best = np.min([np.linalg.solve(np.eye(n) - 0.9 * P, c) for P, c in all_policies(system.P, cost)], axis=0)
    close(sl.solve_mdp(system, cost, sl.Discounted(0.9), method=method).value, best, 1e-9)
    close(sl.solve_mdp(system, cost, sl.FiniteHorizon(300, discount=0.9)).value[0], best, 1e-9)

    gains = [np.linalg.solve(np.eye(n) - (1 - 1e-8) * P, c) * 1e-8 for P, c in all_policies(system.P, cost)]
    close(sl.solve_mdp(system, cost, sl.AverageCost(), method=method).average_cost, np.min(gains), 1e-5)

    inside = np.diag(np.arange(n) > 0) * (1 - 1e-10)
    until = [np.linalg.solve(np.eye(n) - inside @ P, inside @ c) for P, c in all_policies(system.P, cost + 3)]
    close(sl.solve_mdp(system, cost + 3, sl.FirstExit([0]), method=method).value, np.min(until, axis=0), 1e-6)


def test_the_error_bound_holds(method):
    rng = np.random.default_rng(0)
    problem = (
        sl.FiniteSystem(rng.dirichlet(np.full(30, 0.03), (3, 30))),
        rng.normal(size=(30, 3)),
        sl.Discounted(0.99),
    )
    rough = sl.solve_mdp(*problem, method=method, tolerance=1e-2)
    assert abs(rough.value - sl.solve_mdp(*problem).value).max() <= rough.error_bound + 1e-12


@pytest.mark.parametrize("slip", [0, 0.1])
@pytest.mark.parametrize("hub", [False, True], ids=["even rows", "one long row"])
def test_a_sparse_maze_meets_the_optimality_equation(method, slip, hub):
    side, rng = 18, np.random.default_rng(0)
    n, (row, column) = side**2, np.divmod(np.arange(side**2), side)
    walls, moves = rng.random(n) < 0.2, []
    for down, right in ((1, 0), (0, 1), (-1, 0), (0, -1)):
        target = np.clip(row + down, 0, side - 1) * side + np.clip(column + right, 0, side - 1)
        moves.append(np.eye(n)[np.where(walls[target], np.arange(n), target)])
    P = np.array([(1 - 2 * slip) * moves[a] + slip * (moves[a - 1] + moves[a - 3]) for a in range(4)])
    if hub:
        P[0, 0] = 1 / n
    cost = rng.uniform(1, 1.1, (n, 4))
    cost[np.flatnonzero(~walls)[100]] = 0
    system = sl.FiniteSystem(list(map(sparse.csr_array, P)))
    for _ in range(2):
        solution = sl.solve_mdp(system, cost, sl.Discounted(0.99), method=method)
        chosen = solution.actions, np.arange(n)
        value = np.linalg.solve(np.eye(n) - 0.99 * P[chosen], cost.T[chosen])
        close(solution.value, value, 1e-8)
        close((cost.T + 0.99 * P @ value).min(axis=0), value, 1e-9)


def test_exact_values(method):
    system = sl.FiniteSystem([[[Fraction(1, 2)] * 2, [0, 1]], [[0, 1], [0, 1]]])
    solution = sl.solve_mdp(system, [[-5, -10], [1, np.inf]], sl.Discounted(0.95), method=method, field="exact")
    assert list(solution.value) == [Fraction(60, 7), 20]


def test_a_grid_approaches_lqr(method):
    system = sl.LinearSystem(0.9, 1, noise=0.1)
    grid = sl.Grid(system, [(-4, 4, 161)], np.linspace(-3, 3, 121))
    solution = sl.solve_mdp(grid, lambda x, u: (x**2 + u**2) / 2, sl.Discounted(0.8), method=method)
    exact, x = sl.lqr(system, 1, 1, sl.Discounted(0.8)), [-1.03, 0.52]
    close(solution.value(x), exact.value(x), 0.01)
    close(solution.policy(x), exact.policy(x), 0.04)


def test_frozen_lake(method):
    env = gymnasium.make("FrozenLake-v1", max_episode_steps=10_000)
    system, cost, terminal = sl.FiniteSystem.from_gymnasium(env)
    solution = sl.solve_mdp(system, cost, sl.FirstExit(terminal), method=method)
    close(-solution.value[0], 14 / 17)
    wins = 0
    for seed in range(200):
        state, ended = env.reset(seed=seed)[0], False
        while not ended:
            state, reward, ended, _, _ = env.step(int(solution.actions[state]))
        wins += reward
    assert abs(wins / 200 - 14 / 17) < 0.1


def test_refusals(method):
    stay_or_leave = sl.FiniteSystem([np.eye(2), [[0, 1], [0, 1]]])
    for cost, criterion, words in [
        ([[-1, 0], [0, 0]], sl.FirstExit([1]), "unbounded"),
        ([[0, np.inf], [0, 0]], sl.FirstExit([1]), "reached"),
        ([[0, 0], [1, 1]], sl.AverageCost(), "recurrent classes"),
        ([[np.inf, np.inf], [0, 0]], sl.Discounted(0.5), "forbids every action"),
        ([[np.nan, 0], [0, 0]], sl.Discounted(0.5), "cost holds nan"),
    ]:
        with pytest.raises(sl.SymlmgError, match=words):
            sl.solve_mdp(stay_or_leave, cost, criterion, method=method)


@pytest.mark.parametrize(
    "name",
    [
        "stops-early",
        "sparse",
        "forest",
        "puterman",
        "inventory",
        "sutton-barto-3.5",
        "sutton-barto-4.1",
        "frozenlake-0.99",
        "frozenlake-1",
    ],
)
def test_reported_cases(method, name):
    given, expected = report(f"mdp-{name}")
    cost = np.nan_to_num(-np.array(given["R"], dtype=float), nan=np.inf)
    if "T" in given:
        criterion = sl.FiniteHorizon(given["T"])
    else:
        criterion = sl.FirstExit(given["terminal"]) if given["discount"] == 1 else sl.Discounted(given["discount"])
    for P in (given["P"], [sparse.csr_array(np.array(matrix)) for matrix in given["P"]]):
        solution = sl.solve_mdp(sl.FiniteSystem(P), cost, criterion, method=method)
        close(-solution.value, expected.get("V", expected.get("V_by_time")), 1e-9)
        assert all(
            action in best for action, best in zip(solution.actions, expected.get("optimal_actions", [])) if best
        )


def test_a_setting_with_a_default_is_not_given_the_action(method):
    system, criterion = sl.FiniteSystem([np.eye(2)] * 2), sl.Discounted(0.5)
    close(sl.solve_mdp(system, lambda x, scale=3: scale * (1 + x), criterion, method=method).value, [6, 12])


def corridor(n):
    """The cheaper action drifts away from the free state 0, and would take 9^n steps to get there."""
    left, right = (np.eye(n)[np.clip(np.arange(n) + side, 0, n - 1)] for side in (-1, 1))
    cost = np.tile([1, 1.1], (n, 1))
    cost[0] = 0
    return np.array([0.1 * left + 0.9 * right, 0.9 * left + 0.1 * right]), cost


def test_policies_that_almost_never_mix_do_not_stand_in_the_way(method):
    P, cost = corridor(200)
    system = sl.FiniteSystem(list(map(sparse.csr_array, P)))
    # Heading left, each state is a ninth as likely as the one before.
    close(sl.solve_mdp(system, cost, sl.AverageCost(), method=method).average_cost, 1.1 / 9)
    until = np.linalg.solve(np.eye(199) - P[1, 1:, 1:], cost[1:, 1])
    close(sl.solve_mdp(system, cost, sl.FirstExit([0]), method=method).value[1:], until)


def test_an_average_cost_that_float64_cannot_optimise_is_refused(method):
    system = sl.FiniteSystem([[[1 - leak, leak], [leak, 1 - leak]] for leak in (1e-14, 2e-14)])
    with pytest.raises(sl.IllPosedError, match="steps to mix or exit"):
        sl.solve_mdp(system, [[0, 0], [1, 1]], sl.AverageCost(), method=method)


def test_a_policy_that_costs_nothing(method):
    rng = np.random.default_rng(0)
    cost = np.column_stack([rng.uniform(-1e-9, 1, 20), np.zeros(20)])
    system = sl.FiniteSystem(rng.dirichlet(np.ones(20), (2, 20)))
    close(sl.solve_mdp(system, cost, sl.AverageCost(), method=method).average_cost, 0)
    close(solve_chain(system.P[0], np.zeros(20), 1, start=rng.normal(size=20))[0], np.zeros(20))


def test_max_iterations_bounds_the_start_of_an_average_cost_solve(method):
    P, cost = corridor(200)
    with pytest.raises(sl.ConvergenceError, match="raise max_iterations"):
        sl.solve_mdp(sl.FiniteSystem(P), cost, sl.AverageCost(), method=method, max_iterations=2)


def test_one_long_row_among_many(method):
    """The longest row's length times the number of rows passes 2^31."""
    n = 50_000
    P = sparse.vstack([sparse.csr_array(np.full((1, n), 1 / n)), sparse.eye_array(n, format="csr")[1:]], format="csr")
    close(sl.solve_mdp(sl.FiniteSystem([P]), 1, sl.Discounted(0.5), method=method).value, np.full(n, 2))
