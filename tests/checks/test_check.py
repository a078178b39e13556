"""The check accepts right values, rejects wrong ones, and admits what it cannot resolve."""

import numpy as np
import pytest
import sympy
from scipy.special import ndtr

import symlmg as sl
from symlmg.checks import panels


def problem(dim):
    A = 0.9 * np.eye(dim) + 0.1 * np.eye(dim, k=1)
    system = sl.LinearSystem(A, 0.3 * np.eye(dim)[:, -1], noise=0.01 * np.eye(dim), drift=0.1 * np.ones(dim))
    return system, sl.gaussian(np.ones(dim), cov=0.5), 1e6 * sl.quadratic(np.eye(dim))


@pytest.mark.parametrize(("dim", "method"), [(1, "grid"), (2, "grid"), (3, "grid"), (6, "quadrature")])
def test_one_coefficient_off_by_one_percent_is_rejected(dim, method):
    system, bump, bowl = problem(dim)
    solution = sl.solve_lmg(system, bump + bowl, sl.FiniteHorizon(3))
    report = sl.check(solution)
    assert report.ok and report.method == method and report.max_error < 3 * report.resolution
    one_term = sl.solve_lmg(system, 0, sl.FiniteHorizon(2, final=bump)).value[0]
    wrong = sl.check(solution, value=solution.value[0] + 0.01 * one_term)
    assert not wrong.ok and "differs" in wrong.verdict


def test_a_far_narrow_bump_is_found():
    solution = sl.solve_lmg(
        sl.LinearSystem(1, 1e-3, drift=5e-3), 0, sl.FiniteHorizon(20, final=sl.gaussian(116000, cov=1e-6))
    )
    assert sl.check(solution).ok
    assert not sl.check(solution, value=1.01 * solution.value[0]).ok


def test_what_no_grid_resolves_is_not_ok_on_a_grid():
    solution = sl.solve_lmg(
        sl.LinearSystem(1, 1e-3), sl.gaussian(0, cov=1e-6) + sl.gaussian(1e5, cov=1e-6), sl.FiniteHorizon(5)
    )
    assert "unresolved" in sl.check(solution, method="grid").verdict and not sl.check(solution, method="grid")
    assert sl.check(solution).ok and sl.check(solution).method == "quadrature"


def test_random_nodes_say_so():
    x = sl.coordinates(10)
    solution = sl.solve_lmg(sl.LinearSystem(np.eye(10), np.eye(10)), sum(v**4 for v in x), sl.FiniteHorizon(2))
    assert sl.check(solution).method == "monte carlo" and not sl.check(solution).ok
    assert sl.check(solution, tolerance=0.2).ok


def test_parameters_take_values():
    a = sympy.Symbol("a")
    solution = sl.solve_lmg(sl.LinearSystem(a, 1), sl.gaussian(a, cov=1), sl.FiniteHorizon(4))
    assert sl.check(solution, {a: 0.8}).ok
    with pytest.raises(sl.InputError, match="values="):
        sl.check(solution)


def test_singular_dynamics_that_turn_a_gaussian_into_a_constant():
    assert sl.check(sl.solve_lmg(sl.LinearSystem(0, 0), sl.gaussian(0, cov=1) + 1, sl.FiniteHorizon(2))).ok


def test_a_series_without_noise_is_probed_near_its_cost():
    system, still = sl.LinearSystem(0.5, 0), sl.GaussianPolicy(0)
    assert sl.check(sl.solve_lmg(system, sl.gaussian(0, cov=1), sl.Discounted(0.9), passive=still)).ok


@pytest.mark.parametrize("criterion", [sl.FiniteHorizon(4), sl.Discounted(0.5)], ids=["horizon", "discounted"])
@pytest.mark.parametrize("dim", [1, 4])
@pytest.mark.parametrize("spoiler", ["wall", "offset"])
def test_a_huge_cost_elsewhere_hides_no_error(spoiler, dim, criterion):
    system = sl.LinearSystem(0.9 * np.eye(dim), 0.3 * np.eye(dim))
    bump = sl.gaussian(np.zeros(dim), cov=0.5)
    cost = bump + (1e11 if spoiler == "offset" else 1e11 * sl.gaussian(np.full(dim, 30), cov=0.5))
    solution = sl.solve_lmg(system, cost, criterion)
    value = solution.value[0] if hasattr(criterion, "steps") else solution.value
    assert sl.check(solution).ok
    assert not sl.check(solution, value=value + 0.05 * bump).ok


def test_an_offset_hides_no_error_in_a_polynomial():
    solution = sl.solve_lmg(sl.LinearSystem(0.9, 0.3), sl.quadratic(1.0) + 1e10, sl.FiniteHorizon(3))
    assert sl.check(solution).ok
    assert not sl.check(solution, value=solution.value[0] + sl.quadratic(0.05)).ok


@pytest.mark.parametrize("criterion", [sl.FiniteHorizon(3), sl.Discounted(0.5)], ids=["horizon", "discounted"])
def test_the_game_of_a_limited_passive_policy_is_checked_as_it_is_played(criterion):
    system, cost = sl.LinearSystem(0.5, 1), sl.coordinates(1)[0] ** 4
    limited, free = (
        sl.solve_lmg(system, cost, criterion, passive=sl.GaussianPolicy(1, limits=limits))
        for limits in ((-1, 0.2), None)
    )
    assert sl.check(limited).ok
    assert not sl.check(limited, value=free.value[0] if hasattr(criterion, "steps") else free.value).ok


def test_the_rounding_of_a_huge_average_cost_is_no_error():
    cost = sl.gaussian(1, cov=0.5) + sl.quadratic(0.01) + 1e10
    assert sl.check(sl.solve_lmg(sl.LinearSystem(0.8, 0.3), cost, sl.AverageCost())).ok


X, Y, Z, W = sympy.symbols("x y z w", real=True)
WIDER = {
    "a wave": (sympy.cos(3 * X + 1), [X], "grid"),
    "a fast wave in four states": (X * sympy.sin(9 * W - Y) * sympy.exp(-(Z**2)), [X, Y, Z, W], "quadrature"),
    "a jump": (sympy.Heaviside(X - 0.5), [X], "quadrature"),
    "a kink that grows": (sympy.Max(X - Y / 2 - 1, 0) ** 2 + abs(Y), [X, Y], "quadrature"),
    "a corner": (X * sympy.Heaviside(X + Y) * sympy.Heaviside(1 - Y), [X, Y], "quadrature"),
    "a soft edge": (sympy.erf(2 * X - Y), [X, Y], "grid"),
    "a growing exponent": (sympy.exp(X**2 / 20), [X], "grid"),
}


@pytest.mark.parametrize("name", WIDER)
def test_waves_and_edges_are_resolved(name):
    formula, variables, method = WIDER[name]
    system, cost = problem(len(variables))[0], sl.GaussPoly.from_sympy(formula, variables)
    solution = sl.solve_lmg(system, cost, sl.FiniteHorizon(3))
    report = sl.check(solution)
    assert report.ok and report.method == method
    late_term = sl.solve_lmg(system, 0, sl.FiniteHorizon(1, final=cost)).value[0]
    assert "differs" in sl.check(solution, value=solution.value[0] + 0.01 * late_term).verdict


def test_a_stationary_value_with_corners_is_resolved():
    system = sl.LinearSystem([[0.3, 0.1], [0, 0.2]], np.eye(2))
    solution = sl.solve_lmg(system, sl.box([0, -1], [1, 1], softness=2), sl.Discounted(0.9))
    assert sl.check(solution, method="quadrature").ok
    assert "differs" in sl.check(solution, value=1.01 * solution.value, method="quadrature").verdict


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_panels_resolve_a_turned_box(axes):
    rng = np.random.default_rng(axes)
    turn = np.linalg.qr(rng.normal(size=(axes, axes)))[0]
    low, high = rng.uniform(-1, 0, axes), rng.uniform(0.2, 2, axes)
    offsets, slopes = np.r_[-low, high], np.vstack([turn, -turn])
    nodes, weights, _ = panels.rule(offsets[None], slopes[None], np.zeros((1, 2 * axes)), 0, rng)
    inside = (offsets + nodes @ slopes.T > 0).all(axis=1)
    assert weights @ inside == pytest.approx(np.prod(ndtr(high) - ndtr(low)), rel=1e-5)
