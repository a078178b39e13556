"""Tabular solvers are right state by state, whatever else the table holds."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import logsumexp

import symlmg as sl

from ..helpers import seeds
from .tables import KINDS, best_values, criterion_of, random_table, tilted_values

SEEDS = seeds(2)
METHODS = ("policy_iteration", "value_iteration")
#: Methods of solve_mdp, values of alpha, and fitted values on one feature for each state.
SOLVERS = (*METHODS, 1, 0, -2, "fitted")
PASSIVE = np.array([0.5, 0.25, 0.25])


def solve(solver, P, cost, criterion):
    """The first value, the average cost or zero, and the solution."""
    system = P if isinstance(P, sl.FiniteSystem | sl.Grid) else sl.FiniteSystem(P)
    if solver in METHODS:
        solution = sl.solve_mdp(system, cost, criterion, method=solver)
    elif solver == "fitted":
        solution = sl.fitted_value_iteration(system, cost, criterion, np.eye(system.size)[::-1])
    else:
        passive = PASSIVE if system.actions == 3 else np.ones(system.actions) / system.actions
        solution = sl.solve_lmdp(
            system, cost[:, 0] if cost.ndim > 1 else cost, criterion, passive=passive, alpha=solver
        )
        assert sl.check(solution).ok
    value = solution.value[0] if hasattr(criterion, "steps") else solution.value
    return np.ravel(value), solution.average_cost or 0, solution


def choices(solution, size):
    if hasattr(solution.policy, "probabilities"):
        return solution.policy.probabilities(t=0)
    return solution.policy(np.arange(size), 0)


def assert_same(found, expected, kind, tolerance=1e-7):
    """Relative to each state's own value. Under an average cost, values are taken from the least reachable one."""
    (value, average), (right, right_average) = found[:2], expected[:2]
    if kind == "average":
        anchor = right[:-1].argmin()
        value, right = value - value[anchor], right - right[anchor]
        np.testing.assert_allclose(average, right_average, rtol=tolerance)
    np.testing.assert_allclose(value, right, rtol=tolerance, atol=tolerance * abs(right_average or 0))


def problem(seed):
    rng = np.random.default_rng(seed)
    return rng, random_table(rng), rng.uniform(0.1, 1, (9, 3)), rng.uniform(0, 1, 9)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("huge", [1e7, 1e15, 1e300])
@pytest.mark.parametrize("kind", KINDS)
def test_huge_costs_anywhere_match_many_digits(kind, huge, seed):
    rng, P, cost, final = problem(seed)
    cost[rng.choice(9, 2)] *= huge
    cost[rng.choice(9, 4), rng.integers(1, 3, 4)] *= huge**0.5 if huge < 1e300 else 1e7
    form = list(map(sparse.csr_array, P)) if seed % 2 else P
    *expected, regret = best_values(P, cost, final, kind)
    for method in METHODS:
        found = solve(method, form, cost, criterion_of(kind, final))
        assert_same(found, expected, kind)
        taken = choices(found[2], 9).argmax(axis=1)[1:], np.arange(1, 9)
        assert (regret.T[taken] <= 1e-9 * (1 + P[taken] @ abs(expected[0]))).all()
        assert kind != "discounted" or abs(found[0] - expected[0]).max() <= found[2].error_bound
    for alpha in (1, 0, -2) + (1.5,) * (kind in ("horizon", "discounted")):
        expected = tilted_values(np.tensordot(PASSIVE, P, 1), cost[:, 0], final, kind, alpha)
        assert_same(solve(alpha, form, cost, criterion_of(kind, final)), expected, kind)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
class TestDescriptions:
    def test_a_cost_that_is_never_paid(self, kind, solver, seed):
        _, P, cost, final = problem(seed)
        before = solve(solver, P, cost, criterion_of(kind, final))
        for huge in (1e13, 1e300):
            changed, wider = cost.copy(), P
            changed[-1] = huge
            if isinstance(solver, str):
                changed, wider = np.column_stack([changed, np.full(9, 2 * huge)]), [*P, np.eye(9)[[0] * 9]]
            after = solve(solver, wider, changed, criterion_of(kind, final))
            assert_same((after[0][:-1], after[1]), (before[0][:-1], before[1]), kind)
            assert after[0][-1] == pytest.approx(huge, rel=1e-7)

    def test_an_offset(self, kind, solver, seed):
        """Costs in 64ths survive the offset exactly, so the policy must too."""
        _, P, cost, final = problem(seed)
        cost, final, offset = (
            np.ceil(64 * cost) / 64,
            np.ceil(64 * final) / 64,
            2.0 ** (20 if solver == "fitted" else 44),
        )
        before = solve(solver, P, cost, criterion_of(kind, final))
        after = solve(solver, P, cost + offset * (kind != "exit"), criterion_of(kind, final + offset))
        added = offset * {"horizon": 7, "discounted": 1 / (1 - 0.9), "average": 0, "exit": 1}[kind]
        np.testing.assert_allclose(after[0], before[0] + added, rtol=1e-14, atol=1e-7)
        assert after[1] == pytest.approx(before[1] + offset * (kind == "average"), rel=1e-14, abs=1e-7)
        if solver != "fitted":
            np.testing.assert_allclose(choices(after[2], 9), choices(before[2], 9), atol=1e-7)

    def test_other_units(self, kind, solver, seed):
        """The divergence sets a unit of its own, and in costs far below that it makes the game."""
        _, P, cost, final = problem(seed)
        is_linear = isinstance(solver, str) or solver == 1
        before = solve(solver if is_linear else 1, P, cost, criterion_of(kind, final))
        for unit in (1e-280, 1e-20, *(1e20, 1e290) * is_linear):
            after = solve(solver, P, cost * unit, criterion_of(kind, final * unit))
            assert_same((after[0] / unit, after[1] / unit), before, kind)

    def test_other_orders_and_a_redundant_action(self, kind, solver, seed):
        rng, P, cost, final = problem(seed)
        before = solve(solver, P, cost, criterion_of(kind, final))
        states, actions = np.r_[0, 1 + rng.permutation(8)], [2, 0, 1, 0]
        cost = cost[states][:, actions] if isinstance(solver, str) else cost[states]
        after = solve(solver, P[actions][:, states][..., states], cost, criterion_of(kind, final[states]))
        assert_same((after[0][np.argsort(states)], after[1]), before, kind)


SIDE = 20
ROW, COLUMN = np.divmod(np.arange(SIDE**2), SIDE)
FOLLOWING = np.array(
    [
        np.clip(ROW + down, 0, SIDE - 1) * SIDE + np.clip(COLUMN + right, 0, SIDE - 1)
        for down, right in ((0, 1), (1, 0), (0, -1), (-1, 0))
    ]
)
BOARD = [sparse.csr_array(np.eye(SIDE**2)[targets]) for targets in FOLLOWING]
GROUND = np.random.default_rng(0).uniform(0.2, 0.5, SIDE**2)
GROUND[0] = 0


def backed_up(solver, cost, value, criterion):
    ahead = float(criterion.discount) * value[FOLLOWING]
    if solver in METHODS:
        return cost + ahead.min(axis=0)
    return cost + (
        ahead.mean(axis=0) if solver == 1 else logsumexp((solver - 1) * ahead, axis=0, b=0.25) / (solver - 1)
    )


@pytest.mark.parametrize(("gap", "huge"), [(2, 1e12), (2, 1e300), (0, 1e12), (0, 1e300), (2, np.inf)])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_large_board_with_a_wall_meets_its_equation_at_every_state(kind, gap, huge, stage):
    wall = (ROW == 10) & (gap <= COLUMN)
    cost, criterion = np.where(wall, huge, GROUND), criterion_of(kind, 0)
    for solver in (*METHODS, 0) + (1,) * (huge < np.inf):
        value, average, _ = solve(solver, BOARD, cost, criterion)
        backed = backed_up(solver, cost, value, criterion) - average
        np.testing.assert_allclose(backed[1:], value[1:], rtol=1e-8, atol=1e-8 * average)
        if solver != 1:
            assert np.ptp(value[ROW < 10 if not gap else ~wall]) < 200 and average < 1


def test_values_that_fade_far_from_the_only_cost_keep_their_digits(stage):
    cost, criterion = -1.0 * (np.arange(SIDE**2) == 0), sl.Discounted(0.05)
    for method in METHODS:
        np.testing.assert_allclose(
            solve(method, BOARD, cost, criterion)[0], -(0.05 ** (ROW + COLUMN)) / 0.95, rtol=1e-9
        )
    for alpha in (1, 0):
        value = np.zeros(SIDE**2)
        for _ in range(100):
            ahead = 0.05 * value[FOLLOWING]
            value = cost + (ahead.mean(axis=0) if alpha else -np.log1p(np.expm1(-ahead).mean(axis=0)))
        np.testing.assert_allclose(solve(alpha, BOARD, cost, criterion)[0], value, rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("solver", [*METHODS, 0])
def test_infinite_walls_on_a_noisy_grid_are_the_limit_of_high_ones(solver, kind):
    """The noise spans two cells each way, so a decision process has to keep further from the wall than an LMDP."""
    system = sl.LinearSystem(0.7 * np.eye(2), np.eye(2), noise=np.diag([0.02, 0.03]))
    grid = sl.Grid(system, [(-2, 2, 17)] * 2, [[0, 0], [0.5, 0], [0, 0.5], [-0.5, -0.5]])
    x = grid.points
    wall, ground = (x[:, 0] > 1.2) & (x[:, 1] > -1), 0.1 + 0.1 * (x**2).sum(axis=1)
    criterion = sl.FirstExit(x[:, 0] < -0.9) if kind == "exit" else criterion_of(kind, 0)
    found, high = (solve(solver, grid, np.where(wall, cost, ground), criterion) for cost in (np.inf, 1e200))
    is_open = high[0] < 1e100
    assert (np.isfinite(found[0]) == is_open).all() and is_open.sum() > 100
    assert_same((found[0][is_open], found[1]), (high[0][is_open], high[1]), kind)
    np.testing.assert_allclose(found[2].policy.mean(x[is_open], 0), high[2].policy.mean(x[is_open], 0), atol=1e-6)


@pytest.mark.parametrize("alpha", [1, 0])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spoiler", ["wall", "offset"])
def test_check_finds_an_error_planted_in_any_state(spoiler, kind, alpha):
    _, P, cost, final = problem(0)
    if spoiler == "wall":
        cost[-1] = 1e200
    else:
        cost, final = cost + 1e9 * (kind != "exit"), final + 1e9
    solution = solve(alpha, P, cost, criterion_of(kind, final))[2]
    for state in range(8):
        assert not sl.check(solution, value=solution.values[0] + 1e-3 * np.eye(9)[state]).ok
    for constant in (np.inf, np.nan, 1e250):
        assert not sl.check(solution, value=solution.values + constant).ok


def test_a_wall_does_not_hide_a_chain_too_slow_to_resolve():
    system = sl.FiniteSystem([[1 - 1e-14, 1e-14, 0], [1e-14, 1 - 1e-14, 0], [1, 0, 0]])
    with pytest.raises(sl.IllPosedError, match="steps to mix"):
        sl.solve_lmg(system, [0, 1, 1e30], sl.AverageCost())


@pytest.mark.parametrize("alpha", [0, 0.999])
def test_a_slight_discount_costs_an_lmdp_few_digits(alpha):
    _, P, cost, _ = problem(3)
    cost[[2, 8]] = 1e12
    slight = solve(alpha, P, cost, sl.Discounted(1 - 2.0**-30))[0]
    assert slight.min() * 2.0**-30 == pytest.approx(solve(alpha, P, cost, sl.AverageCost())[1], rel=2e-5)


@pytest.mark.parametrize("huge", [1e9, 1e300])
def test_fitted_values_reach_a_huge_cost_that_can_only_be_put_off(huge):
    line = sl.FiniteSystem([np.eye(5)[np.clip(np.arange(5) + step, 0, 4)] for step in (-1, 1)])
    fit = sl.fitted_value_iteration(line, [0, 1, huge, 1, 1], sl.FirstExit([0]), np.eye(5), max_iterations=100)
    np.testing.assert_allclose(fit.value, [0, 1, huge + 1, huge + 2, huge + 3], rtol=1e-12)
