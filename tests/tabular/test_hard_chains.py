"""Slow chains, ties, uneven controls and exact input, against values worked by hand or in rationals."""

from fractions import Fraction

import mpmath
import numpy as np
import pytest
import sympy
from scipy import sparse

import symlmg as sl

METHODS = ("policy_iteration", "value_iteration")
#: State 2 can stay where it is for free.
P = np.array([[[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]], [[0, 0, 1], [1, 0, 0], [0, 0.25, 0.75]]])
COST = np.array([[1, 4], [2, 1], [0, 3.0]])
PLANT = sl.LinearSystem(0.9, 0.5, noise=1.0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("gap", [1e-4, 1e-6, 1e-7, 1e-9, 1e-13])
def test_a_discount_near_one_leaves_small_values_within_the_bound(method, gap):
    solution = sl.solve_mdp(sl.FiniteSystem(P), COST, sl.Discounted(1 - gap), method=method)
    error = abs(solution.value - [4, 4 / (1 + gap), 0]).max()
    assert error <= min(solution.error_bound, 1e-7)


@pytest.mark.parametrize("store", [np.array, sparse.csr_array])
@pytest.mark.parametrize("rare", [1e-8, 1e-10])
def test_a_slow_chain_keeps_its_digits(store, rare):
    leaking = sl.FiniteSystem(store([[0.3, 0.7 - rare, rare], [0.6, 0.4 - rare, rare], [0, 0, 1]]))
    for solve in (sl.solve_lmg, sl.solve_mdp):
        assert solve(leaking, [1, 1, 0], sl.FirstExit([2])).value == pytest.approx([1 / rare, 1 / rare, 0], rel=1e-12)
    swapping = sl.FiniteSystem(store([[1 - rare, rare], [3 * rare, 1 - 3 * rare]]))
    assert sl.solve_lmg(swapping, [0, 1], sl.AverageCost()).average_cost == pytest.approx(0.25, rel=1e-12)
    gap = 1 - (1 - rare)
    total = (1 - gap) * rare / (gap * (gap + 4 * (1 - gap) * rare))
    assert sl.solve_lmg(swapping, [0, 1], sl.Discounted(1 - gap)).value[0] == pytest.approx(total, rel=1e-12)


@pytest.mark.parametrize("rare", [1e-25, 1e-60, 1e-250])
def test_the_lmdp_pays_for_a_very_rare_exit(rare):
    solution = sl.solve_lmdp(sl.FiniteSystem([[1, rare], [0, 1]]), [1, 0], sl.FirstExit([1]))
    assert solution.value[0] == pytest.approx(np.log((np.e - 1) / rare), rel=1e-12)


def test_a_tiny_cost_until_a_rare_exit_is_finite():
    solution = sl.solve_lmdp(sl.FiniteSystem([[1 - 5e-11, 5e-11], [0, 1]]), [5e-13, 0], sl.FirstExit([1]))
    assert solution.value[0] == pytest.approx(-np.log1p(-np.expm1(5e-13) / (5e-11 + np.expm1(5e-13))), rel=1e-11)


@pytest.mark.parametrize("alpha", [-1, 0, 0.5])
@pytest.mark.parametrize("gap", [1e-8, 1e-10])
def test_the_lmdp_keeps_its_digits_under_a_discount_near_one(alpha, gap):
    chain, cost, discount = [[0.25, 0.75], [0.5, 0.5]], [1, 2], 1 - gap
    found = sl.solve_lmdp(sl.FiniteSystem(chain), cost, sl.Discounted(discount), alpha=alpha).value

    def residuals(*value):
        weights = [mpmath.exp((alpha - 1) * mpmath.mpf(discount) * v) for v in value]
        return [c + mpmath.log(mpmath.fdot(row, weights)) / (alpha - 1) - v for c, row, v in zip(cost, chain, value)]

    with mpmath.workdps(60):
        assert found == pytest.approx([float(v) for v in mpmath.findroot(residuals, list(found))], rel=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_a_small_gain_counts_when_it_is_made_for_very_long(method):
    system = sl.FiniteSystem([[[1 - 1e-9, 1e-9], [0, 1]]] * 2)
    solution = sl.solve_mdp(system, [[1.00002, 1], [0, 0]], sl.FirstExit([1]), method=method)
    assert solution.value[0] == pytest.approx(1e9, rel=1e-12)


def test_rationals_solve_a_chain_too_slow_for_floats():
    rare = Fraction(1, 10**20)
    system, cost = sl.FiniteSystem([[[1 - rare, rare], [0, 1]], [[1 - 2 * rare, 2 * rare], [0, 1]]]), [[1, 3], [0, 0]]
    assert list(sl.solve_mdp(system, cost, sl.FirstExit([1])).value) == [10**20, 0]
    assert sl.solve_mdp(system, cost, sl.Discounted(1 - rare)).value[0] == 1 / (1 - (1 - rare) ** 2)


@pytest.mark.parametrize("infinity", [np.inf, sympy.oo])
def test_a_forbidden_action_leaves_whole_costs_exact(infinity):
    system = sl.FiniteSystem([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    solution = sl.solve_mdp(system, [[1, infinity], [5, 2]], sl.Discounted(Fraction(1, 7)))
    assert solution.value == sympy.Matrix([7, 13]) / 6


def test_a_table_in_symbols_states_its_conditions():
    p, gamma = sympy.symbols("p gamma")
    chain = sl.FiniteSystem([[1 - p, p], [0, 1]])
    leaving = sl.solve_lmg(chain, [1, 0], sl.FirstExit([1]))
    assert set(leaving.conditions) == {p > 0, 1 - p >= 0}
    assert "p > 0" in repr(leaving)
    discounted = sl.solve_lmg(chain, [1, 0], sl.Discounted(gamma))
    assert set(discounted.conditions) == {p >= 0, 1 - p >= 0, gamma >= 0, gamma < 1}
    assert not discounted.subs({p: 0.5, gamma: 0.5}).conditions


def test_a_greedy_policy_on_a_grid_exits_when_every_action_ties():
    grid = sl.Grid(lambda x, u: x + u, [(0, 1, 11)], controls=[-0.1, 0, 0.1])
    policy = sl.solve_mdp(grid, 0, sl.FirstExit([10], final=-1)).policy
    assert (policy(grid.points[:-1]) == 0.1).all()
    assert policy(0.42) == 0.1


@pytest.mark.parametrize("limits", [None, (-2.5, 2.5)])
def test_the_mode_on_a_grid_ignores_the_spacing_of_the_controls(limits):
    even, well = np.linspace(-3, 3, 121), -sl.gaussian(0, cov=1)
    exact = sl.solve_lmg(PLANT, well, sl.Discounted(0.9)).policy(1.0)
    for controls in (even, np.r_[even, even[40:]], np.r_[-3, -2, -1.5, even[40:]]):
        grid, passive = sl.Grid(PLANT, [(-6, 6, 121)], controls), sl.GaussianPolicy(1, limits=limits)
        assert sl.solve_lmg(grid, well, sl.Discounted(0.9), passive=passive).policy(1.0) == pytest.approx(
            exact, abs=0.04
        )


def test_a_grid_without_controls_is_refused():
    with pytest.raises(sl.InputError, match="no controls"):
        sl.solve_mdp(sl.Grid(PLANT, [(-1, 1, 5)]), lambda x, u: x[:, 0], sl.Discounted(0.9))


@pytest.mark.parametrize(
    "extra",
    [
        {"noise": 1.0},
        {"noise": sl.GaussianMixture([0.3, 0.7], [[-1.0], [2.0]], [0.1, 0.5])},
        {"noise": 0.2, "scaled_noise": sl.ScaledNoise(state=0.3)},
    ],
)
def test_fitted_values_average_plain_features_over_the_noise(extra):
    plant, (x,) = sl.LinearSystem(0.5, 0, **extra), sl.coordinates(1)
    states, criterion = np.linspace(-2, 2, 9)[:, None], sl.Discounted(0.9)
    fit = sl.fitted_value_iteration(plant, x**4, criterion, lambda x: x ** np.arange(5), states=states, controls=[0])
    assert fit.value(states) == pytest.approx(sl.solve_lmg(plant, x**4, criterion).value(states), rel=1e-7)


@pytest.mark.parametrize("dim", [3, 9])
def test_fitted_values_average_noise_of_any_rank(dim):
    plant, states = sl.LinearSystem(np.eye(dim) / 2, np.zeros(dim), noise=np.eye(dim) + 1), np.tri(dim)

    def features(x):
        return np.column_stack([np.ones(len(x)), (x**2).sum(axis=1)])

    fit = sl.fitted_value_iteration(
        plant, lambda x: features(x)[:, 1], sl.Discounted(0.5), features, states=states, controls=[0]
    )
    assert fit.weights == pytest.approx([16 * dim / 7, 8 / 7], rel=1e-7)


def test_fitted_values_settle_far_from_the_origin():
    (x,), states = sl.coordinates(1), 1e4 + np.linspace(-2, 2, 21)[:, None]
    plant = sl.LinearSystem(0.5, 0, drift=5e3)
    fit = sl.fitted_value_iteration(
        plant, lambda x: (x - 1e4) ** 2, sl.Discounted(0.8), [x**0, x, x**2], states=states, controls=[0]
    )
    assert fit.value(1e4 + 1) == pytest.approx(1.25, rel=1e-5)


@pytest.mark.parametrize("alpha", [1, 0])
@pytest.mark.parametrize("criterion", [sl.FirstExit([1]), sl.Discounted(1 - 1e-10), sl.AverageCost()])
def test_check_sums_small_residuals_along_a_slow_chain(alpha, criterion):
    solution = sl.solve_lmdp(sl.FiniteSystem([[1 - 1e-10, 1e-10], [0, 1]]), [1e-12, 0], criterion, alpha=alpha)
    assert sl.check(solution).ok
    assert not sl.check(solution, value=solution.value * 1.01).ok


def test_the_average_cost_lmdp_settles_on_a_chain_that_mixes_slowly():
    solution = sl.solve_lmdp(sl.FiniteSystem([[1 - 1e-10, 1e-10], [0, 1]]), [1e-12, 0], sl.AverageCost())
    assert solution.value[0] - solution.value[1] == pytest.approx(np.log(1.01), rel=1e-5)


@pytest.mark.parametrize("dim", [1, 4])
@pytest.mark.parametrize("criterion", [sl.Discounted(0.5), sl.FiniteHorizon(3)])
def test_check_finds_a_stray_term_far_from_the_costs(dim, criterion):
    plant = sl.LinearSystem(0.8 * np.eye(dim), np.eye(dim), noise=0.1)
    solution = sl.solve_lmg(plant, sl.gaussian(np.ones(dim), cov=1), criterion)
    right = solution.value[0] if isinstance(criterion, sl.FiniteHorizon) else solution.value
    assert sl.check(solution, value=right).ok
    assert "differs" in sl.check(solution, value=right + 0.01 * sl.gaussian(np.full(dim, -30), cov=0.1)).verdict
    with pytest.raises(sl.InputError, match="coordinates"):
        sl.check(solution, value=sl.quadratic(np.eye(2)))


def test_check_puts_values_into_a_claimed_table():
    c = sympy.Symbol("c")
    solution = sl.solve_lmg(sl.FiniteSystem([[0, 1], [0, 1]]), [c, 0], sl.FirstExit([1]))
    assert sl.check(solution, {c: 3}, value=[c, 0]).ok
    assert not sl.check(solution, {c: 3}, value=[c**2, 0]).ok


def ladder(rungs, up, gamble):
    """Action 1 climbs for free, and mostly slips. The top leads to the goal; the last state is a pit."""
    P, rung = np.zeros((2, rungs + 2, rungs + 2)), np.arange(rungs)
    P[0, rung, -2:] = (0.5, 0.5) if gamble else (1, 0)
    P[1, rung, rung + 1] = up
    P[1, rung, np.maximum(rung - 1, 0)] += 1 - up
    P[:, -2, -2] = P[:, -1, -1] = 1
    return sl.FiniteSystem(P)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("rungs", "up"), [(1, 1e-17), (3, 1e-7), (40, 0.1)])
def test_a_better_policy_counts_however_long_it_takes(method, rungs, up):
    cost, ends = np.tile([1.0, 0], (rungs + 2, 1)), [rungs, rungs + 1]
    paying = sl.solve_mdp(ladder(rungs, up, gamble=False), cost, sl.FirstExit(ends), method=method)
    assert paying.value == pytest.approx(0, abs=1e-12)
    gambling = sl.solve_mdp(ladder(rungs, up, gamble=True), 0, sl.FirstExit(ends, final=[-1, 0]), method=method)
    assert gambling.value[:rungs] == pytest.approx(-1, rel=1e-12)
    assert gambling.actions[:rungs].all()


@pytest.mark.parametrize("wall", [1e12, 1e250])
def test_the_average_cost_is_found_beyond_huge_walls(wall):
    states = np.arange(1000)
    places = np.repeat(states, 2), np.clip(states[:, None] + [-1, 1], 0, 999).ravel()
    system = sl.FiniteSystem([sparse.csr_array((np.tile(p, 1000), places)) for p in ([0.9, 0.1], [0.1, 0.9])])
    cost = np.where(states < 900, 2.0, 1.0)
    cost[[100, 400]] = wall
    solution = sl.solve_mdp(system, cost, sl.AverageCost())
    assert solution.average_cost == pytest.approx(1, rel=1e-12)
    assert solution.actions[:900].all()


def test_two_states_must_both_wait_for_a_rare_exit():
    hurried = [[0, 1, 1e-9, 0], [0.5, 0, 0.5, 1e-19], [0, 0, 1, 0], [0, 0, 0, 1]]
    patient = [[0, 1, 0, 1e-18], [0.5, 0.5, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    solution = sl.solve_mdp(sl.FiniteSystem([hurried, patient]), 0, sl.FirstExit([2, 3], final=[3, 0]))
    assert solution.value == pytest.approx([0, 0, 3, 0])
