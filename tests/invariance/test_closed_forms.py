"""The closed-form values of ``solve_lmg`` under changes of description, and under a passive policy with limits."""

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import sympy

import symlmg as sl

from ..helpers import close, seeds

SEEDS = seeds(2)
CRITERIA = {"finite": sl.FiniteHorizon(6), "discounted": sl.Discounted(0.9), "average": sl.AverageCost()}
COSTS = ("quadratic", "quartic", "bumps", "weighted wall")


def solved(seed, cost, name, *, units=(1, 1, 1), control=1, order=(0, 1, 2), shift=0, spare=0.5, huge=0, offset=0):
    """A game in the states ``(units * x + shift)[order]``, and its values above the last at some points.

    Only a huge cost, if there is one, sees the third state, which has the eigenvalue ``spare`` and stays at zero.
    """
    rng, into = np.random.default_rng(seed), np.diag(units)[list(order)].astype(float)
    back, shift = np.diag(1 / np.array(units))[:, list(order)], shift * np.array([1, 0, 0])[list(order)]
    A, B, K = np.diag([0, 0, spare]), np.array([[rng.normal()], [1], [0]]), np.array([[0.125, 0, 0]])
    A[:2, :2] = np.round(np.triu(rng.uniform(-0.7, 0.7, (2, 2))) * 16) / 16
    A = into @ (A + B @ K) @ back
    system = sl.LinearSystem(
        A, into @ B / control, noise=into @ np.diag([0.1, 0.2, 0]) @ into.T, drift=shift - A @ shift + into[:, 1]
    )
    passive = sl.GaussianPolicy(0.3 * control**2, K=control * K @ back, k=-control * K @ back @ shift)
    x, v, z = sl.coordinates(3)
    bumps = sl.gaussian([1, 0], cov=0.2, on=[0, 1], dim=3) - sl.gaussian([0, 1], cov=2, on=[0, 1], dim=3)
    wall = v**2 * sl.gaussian(0.5, cov=0.3, on=[0], dim=3)
    function = dict(zip(COSTS, (x * x + x * v + v * v, x**4 + x * v**2, bumps, wall)))[cost]
    function = (function + huge * z**2 + offset).affine(back, -back @ shift)
    solution = sl.solve_lmg(system, function, CRITERIA[name], passive=passive)
    value = solution.value[0] if name == "finite" else solution.value
    points = np.array([[1, 0.5, 0], [-2, 1, 0], [0, 0, 0]]) @ into.T + shift
    values = value(points)
    if offset:
        return value.gradient(points) @ into
    return np.r_[values[:-1] - values[-1], solution.average_cost or values[-1]], value.gradient(points) @ into


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("name", CRITERIA)
def test_only_the_description_changes(name, cost, seed, stage):
    rng, (values, gradients) = np.random.default_rng(seed), solved(seed, cost, name)
    units = 10 ** rng.uniform(-8, 8, 4)
    changes = (
        {"units": units[:3], "control": units[3], "order": rng.permutation(3)},
        {"shift": 2.0**20},
        {"spare": 1.0},
        {"spare": 30.0},
        {"huge": 1e25},
    )
    for change in changes:
        found = solved(seed, cost, name, **change)
        close(found[0], values, 1e-8)
        close(found[1], gradients, 1e-8)
    close(solved(seed, cost, name, offset=1e20), gradients, 1e-8)


@pytest.mark.parametrize("criterion", [sl.Discounted(0.9), sl.AverageCost()])
def test_the_tail_bound_follows_neither_units_nor_a_huge_term(criterion):
    def solve(unit, height):
        system = sl.LinearSystem(np.diag([0.8, 0.5]), [unit, 1 / unit])
        well = sl.gaussian([0, 0], cov=[unit**2, unit**-2])
        return sl.solve_lmg(system, well + height * well.affine(np.eye(2), [-40 * unit, 0]), criterion)

    plain = solve(1, 0)
    assert solve(2.0**27, 0).value.term_count == plain.value.term_count
    for unit, height in ((1e8, 0), (1, 1e15), (1e-8, 1e15)):
        solution, point = solve(unit, height), [unit, 1 / unit]
        assert solution.error_bound(point) < 1e-7
        close(solution.value(point), plain.value([1.0, 1]), 1e-9)


@pytest.mark.parametrize("name", ["discounted", "average"])
def test_a_huge_cost_on_a_direction_that_nothing_excites(name):
    (p, q), system = sl.coordinates(2), sl.LinearSystem(np.eye(2) / 2, [1, 1], drift=[1, 1])
    stiff, soft = (sl.solve_lmg(system, weight * (p - q) ** 2 + p**2 + q**2, CRITERIA[name]) for weight in (1e18, 0))
    close(stiff.value([3.0, 3.0]), soft.value([3.0, 3.0]))
    close(stiff.average_cost or 0, soft.average_cost or 0)
    excited = sl.LinearSystem(np.eye(2) / 2, [1, 0], drift=[1, 1])
    close(sl.solve_lmg(excited, stiff.cost, sl.AverageCost()).value([3.0, 3.0]), 56 / 3)


def test_a_cost_on_differences_ignores_the_common_mode():
    (p, q), mixing, gap = sl.coordinates(2), np.array([[0.7, 0.3], [0.1, 0.9]]), np.array([[1, -1], [-1, 1]])
    for d in (np.ones(2), np.array([1e8, 1e-8])):
        close(sl.dlyap(mixing.T * d[:, None] / d, gap * np.outer(d, d)) / np.outer(d, d), gap / (1 - 0.6**2))
    solution = sl.solve_lmg(sl.LinearSystem(mixing, np.eye(2)), (p - q) ** 2, sl.AverageCost())
    close([solution.value([5.0, 4]), solution.average_cost], np.array([1, 2]) / (1 - 0.6**2))
    with pytest.raises(sl.IllPosedError, match="diverges"):
        sl.dlyap(mixing.T, gap + 1e-9 * np.eye(2))


def clipped_mean(function, mean, deviation, lower, upper):
    law = scipy.stats.norm(mean, deviation)
    inside = scipy.integrate.quad(lambda u: function(u) * law.pdf(u), lower, min(upper, 50), epsabs=1e-13)[0]
    return inside + function(lower) * law.cdf(lower) + (function(upper) * law.sf(upper) if upper < np.inf else 0)


@pytest.mark.parametrize("limits", [(-0.1, 0.1), (-1, 2), (0.5, np.inf), (6, 7), (0.3, 0.3)])
def test_a_clipped_passive_policy_has_its_own_value(limits):
    (x,), passive = sl.coordinates(1), sl.GaussianPolicy(0.49, k=-0.2, limits=limits)
    system = sl.LinearSystem(0.5, 2, drift=0.1)
    for criterion in (sl.FiniteHorizon(3), sl.Discounted(0.9), sl.AverageCost()):
        for cost in (x**2, x**5 - x**4):
            solution = sl.solve_lmg(system, cost, criterion, passive=passive)
            now, following = solution.value[:2] if hasattr(criterion, "steps") else [solution.value] * 2
            ahead = clipped_mean(lambda u, v=following: v(0.6 + 2 * u), 0.2, 0.7, *limits)
            close(now(1.0) + (solution.average_cost or 0), cost(1.0) + float(criterion.discount) * ahead)


def test_clipping_agrees_with_sampling_and_survives_symbols():
    a, (x, v) = sympy.Symbol("a"), sl.coordinates(2)
    system = sl.LinearSystem([[a, 0.1], [0, 0.5]], np.eye(2), scaled_noise=sl.ScaledNoise(control=[[0, 0.5], [0, 0]]))
    passive = sl.GaussianPolicy(np.eye(2), K=[[0.2, 0], [0, 0]], limits=([-np.inf, -0.5], [np.inf, 1]))
    solution = sl.solve_lmg(system, x**2 * v + v**4, sl.FiniteHorizon(3), passive=passive)
    numbers, rng = solution.subs({a: 0.6}), np.random.default_rng(0)
    states, totals = np.ones((200_000, 2)), 0
    for _ in range(3):
        totals, states = (
            totals + numbers.cost(states),
            numbers.system.step(states, passive.sample(states, rng=rng), rng=rng),
        )
    assert abs(numbers.value[0]([1.0, 1]) - totals.mean()) < 4 * totals.std() / len(totals) ** 0.5
    close(solution.value[0].lambdify([a])([1.0, 1], 0.6), numbers.value[0]([1.0, 1]))
    plain = sl.solve_lmg(sl.LinearSystem(a, 1), sl.coordinates(1)[0] ** 4, sl.FiniteHorizon(3), passive=NARROW)
    close(plain.value[0].lambdify([a])(1.0, 0.6), plain.subs({a: 0.6}).value[0](1.0))


NARROW = sl.GaussianPolicy(1, limits=(-0.1, 0.1))


@pytest.mark.parametrize("criterion", CRITERIA.values(), ids=CRITERIA)
def test_limits_with_no_closed_form_point_to_a_grid(criterion):
    system, bump = sl.LinearSystem(0.5, 1), sl.gaussian(0, cov=1)
    correlated = sl.GaussianPolicy([[1, 0.5], [0.5, 1]], limits=(-1, 1))
    for problem, passive in (
        ((system, bump), NARROW),
        ((system, sl.quadratic(1)), sl.GaussianPolicy(1, K=0.1, limits=(-1, 1))),
        ((sl.LinearSystem(0.5, [[1, 1]]), sl.quadratic(1)), correlated),
    ):
        with pytest.raises(sl.InputError, match=r"Grid.*policy\(x, limits"):
            sl.solve_lmg(*problem, criterion, passive=passive)
    wide, free = (
        sl.solve_lmg(system, bump, criterion, passive=sl.GaussianPolicy(1, limits=limits))
        for limits in ((-10, 10), None)
    )
    close(wide.policy(1.0, 0), free.policy(1.0, 0))
