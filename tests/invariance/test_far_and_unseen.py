"""Values whose minima lie far from the reference, and costs that see only differences of states."""

from functools import partial

import mpmath
import numpy as np
import pytest
import scipy.linalg
import sympy
from numpy.testing import assert_allclose

import symlmg as sl

FAR = 2.0**30
CART = sl.LinearSystem([[1, 0.125], [0, 1]], [0, 0.125], noise=0.25)
#: The first state follows the second, which the control moves.
LAG = sl.LinearSystem([[0, 1], [0, 1]], [0, 1], noise=0.25)
DIFFERENCE = np.array([[1, -1], [-1, 1]])
CRITERIA = [sl.FiniteHorizon(5), sl.Discounted(0.875), sl.AverageCost()]
SOLVERS = [sl.lqr, partial(sl.lq_game, D=[0, 1], gamma=9)]


def first_value(solution):
    return solution.value if isinstance(solution.value, sl.GaussPoly) else solution.value[0]


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize("on", [[0, 1], [0]])
def test_a_far_final_cost_keeps_the_value(solve, on):
    def value(shift):
        final = sl.quadratic(np.eye(len(on)), center=[shift, 0][: len(on)], on=on, dim=2)
        solution = solve(CART, np.zeros((2, 2)), 1, sl.FiniteHorizon(5, final=final))
        return [solution.value[t]([shift + 1, 0.5]) for t in range(6)]

    assert_allclose(value(FAR), value(0), rtol=1e-6)


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize("criterion", CRITERIA)
def test_a_far_output_needs_no_reference_for_the_other_states(solve, criterion):
    near, far = (solve(LAG, np.diag([1, 0]), 1, criterion, reference=[shift, 0]) for shift in (0, FAR))
    if isinstance(criterion, sl.AverageCost):
        assert_allclose(far.average_cost, near.average_cost, rtol=1e-9)
    else:
        assert_allclose(first_value(far)([FAR + 1, FAR + 2]), first_value(near)([1, 2]), rtol=1e-6)
    assert_allclose(first_value(far)([FAR, 0]), np.ravel(far.constant)[0], rtol=1e-12, atol=1e3)


def test_a_cheap_control_against_a_huge_drift_has_its_price():
    value = sl.lqr(sl.LinearSystem(1, 1, drift=FAR), 1, FAR**-2, sl.FiniteHorizon(5)).value[0]
    assert_allclose(value(1), (1 + 4) / 2, rtol=1e-8)


@pytest.mark.parametrize("criterion", CRITERIA[:2])
def test_a_regulator_on_differences_ignores_a_far_common_mode(criterion):
    value = first_value(sl.lqr(sl.LinearSystem(np.eye(2), np.eye(2)), DIFFERENCE, np.eye(2), criterion))
    alone = first_value(sl.lqr(sl.LinearSystem(1, 1), 1, 0.5, criterion))
    assert_allclose(value([FAR + 1, FAR]), alone(1), rtol=1e-9)


def test_a_regulator_pays_to_stabilise_a_common_mode():
    solution = sl.lqr(sl.LinearSystem(2 * np.eye(2), np.eye(2)), DIFFERENCE, np.eye(2), sl.AverageCost())
    assert_allclose(solution.value([1, 1]), 3)


@pytest.mark.parametrize("field", [None, 30])
def test_a_target_that_no_control_moves_may_be_a_state(field):
    system = sl.LinearSystem(np.eye(2), [1, 0], noise=[1, 2])
    solution, golden = sl.lqr(system, DIFFERENCE, 1, sl.AverageCost(), field=field), (1 + 5**0.5) / 2
    assert_allclose(solution.S.astype(float), golden * DIFFERENCE)
    assert_allclose(solution.K.astype(float), [[1 / golden, -1 / golden]])
    assert_allclose(float(solution.average_cost), 3 * golden / 2)
    with pytest.raises(sl.IllPosedError, match="not stabilisable"):
        sl.lqr(system, DIFFERENCE + 1e-9 * np.eye(2), 1, sl.AverageCost(), field=field)


@pytest.mark.parametrize("n", [6, 20])
@pytest.mark.parametrize("seed", range(3))
def test_a_conserved_total_that_rounding_alone_moves_is_left_alone(n, seed):
    links = np.random.default_rng(seed).random((n, n))
    laplacian = np.diag((links + links.T).sum(axis=1)) - links - links.T
    transfer = np.eye(n)[0] - np.eye(n)[1]
    problem = sl.LinearSystem(scipy.linalg.expm(-laplacian / 10), transfer), laplacian, 1
    for solve in (sl.lqr, partial(sl.lq_game, D=np.eye(n)[2], gamma=30)):
        assert_allclose(solve(*problem, sl.AverageCost()).K, solve(*problem, sl.FiniteHorizon(200)).K[0], atol=1e-10)


def consensus(common, rate):
    """Two states whose mean grows by ``common`` a step, and whose difference by ``rate``."""
    return [[(common + rate) / 2, (common - rate) / 2], [(common - rate) / 2, (common + rate) / 2]]


@pytest.mark.parametrize("field", [None, "exact", 30])
@pytest.mark.parametrize("criterion", CRITERIA[1:])
@pytest.mark.parametrize("common", [0.5, 1, 2])
@pytest.mark.parametrize("scale", [0, 0.25])
def test_a_game_on_differences_is_the_game_of_the_difference(field, criterion, common, scale):
    (x, y), (z,) = sl.coordinates(2), sl.coordinates(1)
    noises = [sl.ScaledNoise(state=scale * np.eye(n)) if scale else None for n in (2, 1)]
    pair = sl.LinearSystem(consensus(common, 0.5), [1, -1], noise=[1, 2], drift=[3, 2], scaled_noise=noises[0])
    single = sl.LinearSystem(0.5, 2, noise=3, drift=1, scaled_noise=noises[1])
    found = sl.solve_lmg(pair, (x - y) ** 4 + (x - y - 1) ** 2, criterion, field=field)
    expected = sl.solve_lmg(single, z**4 + (z - 1) ** 2, criterion)
    assert_allclose(float(found.value([FAR + 1, FAR])), expected.value(1), rtol=1e-9)


@pytest.mark.parametrize("field", [None, 30])
def test_a_bump_on_a_difference_has_an_average_cost(field):
    bump = sl.gaussian(0, cov=1).affine([[1, -1]])
    solution = sl.solve_lmg(sl.LinearSystem(consensus(1, 0.5), np.eye(2)), bump, sl.AverageCost(), field=field)
    assert_allclose(float(solution.average_cost), (1 + 8 / 3) ** -0.5)
    assert solution.error_bound([FAR + 1, FAR]) < 1e-9


def test_conditions_leave_out_a_mode_that_the_cost_never_sees():
    (a, b), (x, y) = sympy.symbols("a b"), sl.coordinates(2)
    solution = sl.solve_lmg(sl.LinearSystem(consensus(b, a), [1, 0]), (x - y) ** 2, sl.AverageCost())
    X = sl.dlyap(consensus(b, a), DIFFERENCE)
    assert sympy.cancel(solution.average_cost - 1 / (1 - a**2)) == sympy.cancel(X[0, 0] - 1 / (1 - a**2)) == 0
    for conditions in (solution.conditions, X.conditions):
        assert sympy.And(*conditions).free_symbols == {a}
        assert [bool(sympy.And(*conditions).subs(a, k)) for k in (-1, 0, 1)] == [False, True, False]


@pytest.mark.parametrize("field", ["exact", 30])
def test_a_series_on_differences_converges(field):
    assert_allclose(np.array(sl.dlyap(consensus(2, 0.5), DIFFERENCE, field=field), float), DIFFERENCE * 4 / 3)


def test_a_series_that_no_values_make_converge_is_refused():
    with pytest.raises(sl.IllPosedError, match="whatever values"):
        sl.dlyap(1 + sympy.Symbol("p", positive=True), 1)


def test_a_long_horizon_prints_the_conditions_that_it_needs():
    (a, r, w), p, horizon = sympy.symbols("a r w"), sympy.Symbol("p", positive=True), sl.FiniteHorizon(200)
    printed = repr(sl.lqr(sl.LinearSystem(a, 1, noise=w), 1, r, horizon))
    assert "w >= 0" in printed
    assert "B' S B positive definite at each step" in printed
    assert "gamma" in repr(sl.lq_game(sl.LinearSystem(a, 1), 1, 1, horizon, D=1, gamma=p))
    assert sl.lqr(sl.LinearSystem(a, 1), p, p, horizon).conditions == ()


def test_a_clipped_policy_stays_exact():
    (x,), third = sl.coordinates(1), sympy.Rational(1, 3)
    passive = sl.GaussianPolicy(1, k=-third, limits=(-1, 2))
    with mpmath.workdps(40):
        expected = mpmath.quad(lambda u: min(max(u, -1), 2) ** 4 * mpmath.npdf(3 * u, 1, 3) * 3, [-20, -1, 2, 20])
        for field in ("exact", 40):
            found = sl.solve_lmg(sl.LinearSystem(0, 1), x**4, sl.AverageCost(), passive=passive, field=field)
            assert abs(sympy.N(found.average_cost, 40) - expected) < 1e-35


@pytest.mark.parametrize(("a", "discount"), [(1.5, 0.99), (3, 0.999)])
def test_a_bump_on_an_unstable_plant_has_a_discounted_value(a, discount):
    k = np.arange(200.0)
    spreads = 1 + (a ** (2 * k) - 1) / (a**2 - 1)
    expected = (discount**k * np.exp(-(a ** (2 * k)) / spreads / 2) / np.sqrt(spreads)).sum()
    solution = sl.solve_lmg(sl.LinearSystem(a, 1), sl.gaussian(0, cov=1), sl.Discounted(discount))
    assert abs(solution.value(1) - expected) <= solution.error_bound(1) <= 1e-10
