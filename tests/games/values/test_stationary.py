"""Infinite horizons, other noises, and composition, in closed form."""

import numpy as np
import pytest
import sympy

import symlmg as sl

from ...helpers import close, gauss_hermite

X, V = sl.coordinates(2)
SYSTEM = sl.LinearSystem([[0.8, 0.3], [-0.2, 0.7]], [0, 0.5], drift=[0.3, 0], noise=np.diag([0.1, 0]))
BUMP = sl.gaussian([1], cov=0.5, on=[0], dim=2)
POINTS = np.random.default_rng(0).normal(size=(6, 2))
SCALED = [sl.ScaledNoise(control=[0, 0.3]), sl.ScaledNoise(state=0.1 * np.eye(2), offset=[0.1, 0])]
MIXTURE = sl.GaussianMixture([0.3, 0.7], [[1, 0], [0, -0.2]], 0.1 * np.eye(2))
CASES = {
    "quadratic": (SYSTEM, (X - 2) ** 2 + X * V + V),
    "quartic": (SYSTEM, X**4 + V**3),
    "gaussian": (SYSTEM, BUMP * (1 + V) + X**2),
    "scaled": (sl.LinearSystem(SYSTEM.A, SYSTEM.B, scaled_noise=SCALED), X**4 + V**2),
    "mixture": (sl.LinearSystem(SYSTEM.A, SYSTEM.B, noise=MIXTURE), X**3 + V**2),
    "mixed quadratic": (sl.LinearSystem(SYSTEM.A, SYSTEM.B, noise=MIXTURE), V**2),
}


@pytest.mark.parametrize("criterion", [sl.Discounted(0.9), sl.AverageCost()], ids=["discounted", "average"])
@pytest.mark.parametrize("case", CASES)
def test_values_are_limits_and_pass_the_check(case, criterion):
    solution = sl.solve_lmg(*CASES[case], criterion)
    long = sl.solve_lmg(*CASES[case], sl.FiniteHorizon(220, discount=criterion.discount)).value
    gap = long[0](POINTS) - solution.value(POINTS)
    if solution.average_cost is not None:
        close(solution.average_cost, long[0](POINTS[0]) - long[1](POINTS[0]), 1e-8)
        gap -= gap.mean()
    close(gap, 0 * gap, 1e-6)
    assert sl.check(solution).ok and not sl.check(solution, value=1.01 * solution.value).ok


def test_scaled_noise_matches_quadrature():
    system, cost = CASES["scaled"]
    x = POINTS[0]

    def following(e):
        u = e[:, :1]
        return cost(x @ system.A.T + u * [0, 0.5] + e[:, 1:2] * u * [0, 0.3] + e[:, 2:] * (0.1 * x + [0.1, 0]))

    close(
        sl.solve_lmg(system, 0, sl.FiniteHorizon(1, final=cost)).value[0](x),
        gauss_hermite(following, np.zeros(3), np.eye(3), 6),
    )


def test_commuting_mixtures_merge():
    system = sl.LinearSystem(1, 0, noise=sl.GaussianMixture([0.5, 0.5], [0.1, -0.3], [0.1, 0.2]))
    solution = sl.solve_lmg(system, 0, sl.FiniteHorizon(6, final=sl.gaussian(0, cov=1)))
    assert solution.value[0].term_count == 7 and sl.check(solution).ok


@pytest.mark.parametrize(
    ("system", "criterion"),
    [
        (SYSTEM, sl.AverageCost()),
        (SYSTEM, sl.Discounted(0.95)),
        (sl.LinearSystem([[1, 0.1], [0, 1]], [0, 0.1]), sl.Discounted(0.8)),
    ],
)
@pytest.mark.parametrize("cost", [BUMP, BUMP * V**2])
def test_the_tail_bound_holds(system, criterion, cost):
    rough, fine = (sl.solve_lmg(system, cost, criterion, tolerance=tolerance) for tolerance in (1e-1, 1e-13))
    points = np.vstack([POINTS, 30 * POINTS])
    assert (abs(rough.value(points) - fine.value(points)) <= rough.error_bound(points)).all()
    assert rough.value.term_count < fine.value.term_count and fine.error_bound([1, 0]) < 1e-10


def test_symbols_and_unseen_modes():
    a, g, x = sympy.symbols("a g x")
    solution = sl.solve_lmg(sl.LinearSystem(a, 1), sl.quadratic(1), sl.Discounted(g))
    S = 1 / (1 - g * a**2)
    assert sympy.cancel(solution.value.to_sympy(x) - S * (x**2 + g / (1 - g)) / 2) == 0
    assert sympy.cancel(solution.policy.K[0] - g * S * a / (1 + g * S)) == 0
    close(sl.solve_lmg(sl.LinearSystem([[1, 1], [0, 0.5]], [0, 1]), V**2, sl.AverageCost()).average_cost, 4 / 3)
    series = sl.solve_lmg(SYSTEM, a * BUMP, sl.AverageCost())
    assert "Sum(" in repr(series)
    close(series.subs({a: 2}).average_cost, 2 * sl.solve_lmg(SYSTEM, BUMP, sl.AverageCost()).average_cost)


@pytest.mark.parametrize("criterion", [sl.FiniteHorizon(5), sl.Discounted(0.9), sl.AverageCost()])
def test_solutions_add_with_no_new_solve(criterion, monkeypatch):
    first, second, both = (sl.solve_lmg(SYSTEM, cost, criterion) for cost in (BUMP, X**2, 3 * BUMP - X**2 / 20))
    monkeypatch.setattr("symlmg.games.values.lazy_values.Horizon", None)
    monkeypatch.setattr("symlmg.games.values.lazy_values.stationary_engine", None)
    total = 3 * first - second / 20
    close(total.solver.value(0)(POINTS), both.solver.value(0)(POINTS), 1e-8)
    close(total.average_cost or 0, both.average_cost or 0)
    close(total.policy(POINTS, 0), both.policy(POINTS, 0), 1e-7)
    monkeypatch.undo()
    with pytest.raises(sl.InputError, match="differ in their system"):
        first + sl.solve_lmg(sl.LinearSystem(SYSTEM.A, SYSTEM.B), BUMP, criterion)


@pytest.mark.parametrize(
    ("system", "cost", "criterion", "words"),
    [
        (sl.LinearSystem(2 * np.eye(2), [0, 1]), X**2, sl.Discounted(0.5), "diverges"),
        (sl.LinearSystem(1.1 * np.eye(2), [0, 1]), X**4, sl.Discounted(0.8), "infinite"),
        (sl.LinearSystem(np.eye(2), [0, 1]), BUMP, sl.AverageCost(), "stabilising"),
        (CASES["scaled"][0], BUMP, sl.FiniteHorizon(2), "polynomial"),
        (CASES["mixture"][0], BUMP, sl.FiniteHorizon(40), "limit"),
    ],
)
def test_refusals(system, cost, criterion, words):
    with pytest.raises(sl.SymlmgError, match=words):
        sl.solve_lmg(system, cost, criterion)


def test_a_stiff_or_far_flung_cost_keeps_its_digits():
    (z,), (p, q), half = sl.coordinates(1), sl.coordinates(2), sl.Discounted(0.5)
    wells = sl.solve_lmg(sl.LinearSystem(1, 1e-7), (z - 1e6) ** 2 * (z + 1e6) ** 2 + 1, half)
    close(wells.value(1e6), 2 + 2 * 4e12 * 1e-14)
    system = sl.LinearSystem(np.eye(2) / 2, [[1], [1]])
    stiff, soft = (sl.solve_lmg(system, weight * (p - q) ** 2 + p**2 + q**2, half) for weight in (1e18, 0))
    close(stiff.value([3.0, 3.0]), soft.value([3.0, 3.0]))


def test_two_symbolic_centres_keep_their_digits_in_code():
    (z,), (c, d), scope = sl.coordinates(1), sympy.symbols("c d"), {}
    value = sl.solve_lmg(sl.LinearSystem(1, 1), (z - c) ** 4 + (z - d) ** 4, sl.Discounted(0.5)).value
    exec(value.lambdify([c, d]).source, scope)
    close(scope["value"]([1e7 + 0.5], 1e7, 1e7 + 1), value.subs({c: 0, d: 1})(0.5))
