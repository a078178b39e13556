"""A game's policy: its mode, mean, normaliser, density and samples."""

import itertools

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
import sympy

import symlmg as sl

from ..helpers import close
from .wells import LINE, Separable, Y, one_step

METHODS = ("mode", "mean", "log_normaliser")


def answers(policy, x, **options):
    return [getattr(policy, method)(x, 0, **options) for method in METHODS]


def agree(found, expected, tolerance):
    for mine, right in zip(found, expected, strict=True):
        assert abs(mine - right).max() < tolerance, (mine, right)


@pytest.mark.parametrize(
    ("dim", "count", "kind", "rotated"),
    [
        (1, 12, "plain", False),
        (2, 2, "tilted", True),
        (2, 2, "guarded", True),
        (3, 2, "guarded", True),
        (4, 3, "plain", True),
    ],
)
def test_wells_combine(dim, count, kind, rotated):
    wells, x = Separable.random(dim, dim, count, kind, rotated), np.linspace(-0.4, 0.3, dim)
    policy = one_step(wells.cost, dim)
    (mode, *found), (right, *expected) = answers(policy, x), wells.answers(x)
    agree([mode], [right], 3e-4)
    agree(found, expected, 1e-8 if dim < 3 else 6e-3)
    samples = policy.sample(np.tile(x, (1000, 1)), 0, rng=0) @ wells.axes[0]
    density = np.exp(-wells.energy(0, x, LINE))
    assert scipy.stats.kstest(samples, lambda u: np.interp(u, LINE, density.cumsum() / density.sum())).pvalue > 1e-3


@pytest.mark.parametrize("dim", [2, 3])
def test_wells_combine_within_limits(dim):
    wells, x = Separable.random(7, dim, 3), np.full(dim, 0.2)
    found = answers(one_step(wells.cost, dim), x, limits=(-1, 2))
    agree(found, wells.answers(x, np.linspace(-1, 2, 30_001)), 2e-4 if dim < 3 else 4e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_best_crossing_of_slanted_ridges(seed):
    rng, width = np.random.default_rng(seed), 0.01
    normals, offsets, depths = rng.normal(size=(9, 3)), rng.uniform(-3, 3, 9), rng.uniform(2, 9, 9)
    ridges = (-d * sl.gaussian(0, cov=width**2).affine(n[None], [-c]) for n, c, d in zip(normals, offsets, depths))

    def energy(u):
        return u @ u / 2 - depths @ np.exp(-(((normals @ u - offsets) / width) ** 2) / 2)

    sets = (list(chosen) for size in (1, 2, 3) for chosen in itertools.combinations(range(9), size))
    crossings = sorted((np.linalg.lstsq(normals[s], offsets[s])[0] for s in sets), key=energy)
    least = min(scipy.optimize.minimize(energy, u).fun for u in crossings[:4])
    assert energy(one_step(sum(ridges), 3)(np.zeros(3), 0)) <= least + 1e-7


def test_an_ordinary_state_takes_one_box():
    target = -75 * sl.gaussian([0, 0], cov=4)
    cost = 0.02 * target + 0.8 * sum(sl.gaussian(center, cov=0.16) for center in [(2, 0.6), (-1.2, 1.8)])
    system, passive = sl.LinearSystem(np.eye(2), 0.1 * np.eye(2)), sl.GaussianPolicy(0.4 * np.eye(2))
    policy = sl.solve_lmg(system, cost, sl.FiniteHorizon(100, final=target), passive=passive).policy
    states = np.random.default_rng(0).uniform(-4, 4, (50, 2))
    assert np.isfinite(policy.setting(0, policy.bounds()).quick_search(states)).all()


def test_a_whole_sphere_of_modes():
    origin = np.zeros(4)
    policy = one_step(6 * sl.gaussian(origin, cov=0.5) - 3 * sl.gaussian(origin, cov=3), 4)
    radius = LINE[(LINE**2 / 2 + 6 * np.exp(-(LINE**2)) - 3 * np.exp(-(LINE**2) / 6)).argmin()]
    close(np.linalg.norm(policy(origin, 0)), abs(radius), 2e-4)


def test_a_far_deep_well():
    policy, u = one_step(-600 * sl.gaussian(34.5, cov=1e-4), 1), np.r_[LINE, np.linspace(34, 35, 100_001)]
    logs = -(u**2) / 2 + 600 * np.exp(-((u - 34.5) ** 2) / 2e-4)
    total = np.trapezoid(np.exp(logs), u)
    expected = u[logs.argmax()], np.trapezoid(u * np.exp(logs), u) / total, np.log(total / np.sqrt(2 * np.pi))
    agree(answers(policy, 0.0), expected, 1e-5)


WELLS, X = Separable.random(3, 2, 1, rotated=True), np.array([0.3, -0.2])


def test_stages_agree(stage):
    mode, *rest = answers(one_step(WELLS.cost, 2), X)
    agree([mode], WELLS.answers(X)[:1], 3e-4)
    agree(rest, WELLS.answers(X)[1:], 1e-8)


@pytest.mark.parametrize("offset", [1e6, -1e15])
@pytest.mark.parametrize("bowl", [0, 1])
def test_a_constant_offset(offset, bowl):
    cost = WELLS.cost + bowl * sl.quadratic(np.eye(2), center=[1, 0])
    plain, raised = one_step(cost, 2), one_step(cost + offset, 2)
    agree(answers(raised, X)[:2], answers(plain, X)[:2], 1e-8)
    close(raised.log_normaliser(X, 0), plain.log_normaliser(X, 0) - offset, 1e-13)
    close(raised.log_density(X, [0.5, 1], 0), plain.log_density(X, [0.5, 1], 0), 1e-8)
    close(raised.sample(X, 0, rng=0), plain.sample(X, 0, rng=0), 1e-6)


@pytest.mark.parametrize("size", [1e15, -1e15])
def test_a_huge_cost_out_of_reach(size):
    wells, B, x = WELLS.cost.affine(np.eye(2, 3), np.zeros(2)), np.eye(3, 2), [*X, 1.0]
    for huge in (sl.gaussian([0, 0, 500], cov=1), sl.gaussian(0, cov=1, on=[2], dim=3), sl.coordinates(3)[2] ** 2):
        policy = one_step(wells + size * huge, 3, B=B)
        agree(answers(policy, x)[:2], answers(one_step(WELLS.cost, 2), X)[:2], 1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_new_units_a_far_origin_and_a_permutation(seed):
    rng, limits = np.random.default_rng(seed), np.array([[-2.5, -1], [1, 3]])
    states, controls = 10 ** rng.uniform(-6, 6, (2, 2))
    origin, swap = 1e6 * rng.normal(size=2), np.eye(2)[::-1]
    cost = WELLS.cost.affine(np.diag(1 / states), -origin)
    policy = one_step(cost, 2, sl.GaussianPolicy(np.diag(controls**2)), states[:, None] * swap / controls)
    scaled = limits @ swap * controls
    mode, mean, log = answers(policy, (X + origin) * states, limits=(scaled[0], scaled[1]))
    expected = answers(one_step(WELLS.cost, 2), X, limits=(limits[0], limits[1]))
    agree([mode / controls @ swap, mean / controls @ swap, log], expected, 1e-6)


def test_a_redundant_control():
    B = np.array([[0.6, 0, 0.8], [0, 1, 0]])
    mode, mean, log = answers(one_step(WELLS.cost, 2, B=B), X)
    right = WELLS.answers(X)
    agree([mode, mean, log], [right[0] @ B, right[1] @ B, right[2]], 3e-3)


def test_limits_on_controls_that_move_together():
    wells, line = Separable.random(1, 1, 3), np.linspace(-0.5, 1.5, 20_001)
    policy = one_step(wells.cost, 1, sl.GaussianPolicy([[1, -2], [-2, 4]]), np.array([[1.0, 0]]))
    mode, mean, log = wells.answers(np.zeros(1), line)
    agree(answers(policy, 0.0, limits=([-3, -3], [3, 1])), [mode * [1, -2], mean * [1, -2], log], 3e-4)
    with pytest.raises(sl.InputError, match="exclude every control"):
        policy(0.0, 0, limits=(1, 2))


@pytest.mark.parametrize("seed", range(4))
def test_limits_on_a_control_that_is_the_sum_of_two(seed):
    follows, wells = np.array([[1, 0], [0, 1], [1, 1]]), Separable.random(seed, 2)
    policy = one_step(wells.cost, 2, sl.GaussianPolicy(follows @ follows.T), np.eye(2, 3))
    line = np.linspace(-2, 2, 2001)
    energies = wells.energy(0, X, line)[:, None] + wells.energy(1, X, line)
    share = np.clip((0.5 - abs(line[:, None] + line)) / 0.002 + 0.5, 0, 1)
    mode, mean, _ = answers(policy, X, limits=([-2, -2, -0.5], [2, 2, 0.5]))
    close(mode[2], mode[0] + mode[1], 1e-6)
    assert wells.energy(0, X, mode[:1]) + wells.energy(1, X, mode[1:2]) <= energies[share > 0.1].min() + 1e-6
    weights = np.exp(-energies) * share
    agree([mean[0]], [weights.sum(axis=1) @ line / weights.sum()], 6e-3)


def test_a_clipped_passive_policy_is_tilted_as_it_is():
    policy = one_step((Y - 1) ** 2, 1, sl.GaussianPolicy(1, limits=(-0.3, 0.5)))
    u = LINE.clip(-0.3, 0.5)
    weights = scipy.stats.norm.pdf(LINE) * np.exp(-((u - 1) ** 2)) * (LINE[1] - LINE[0])
    agree(answers(policy, 0.0), [0.5, weights @ u / weights.sum(), np.log(weights.sum())], 1e-3)
    share = (policy.sample(np.zeros(4000), 0, rng=0) == 0.5).mean()
    assert abs(share - weights[u == 0.5].sum() / weights.sum()) < 0.03
    close(policy.log_density(0.0, 0.0, 0), scipy.stats.norm.logpdf(0) - 1 - np.log(weights.sum()), 1e-3)


@pytest.mark.parametrize("cost", [Y**2, -sl.gaussian(0, cov=0.1)], ids=["quadratic", "well"])
@pytest.mark.parametrize("limits", [None, (-1, 1)])
def test_empty_batches(cost, limits):
    policy, none = one_step(cost, 1), np.zeros((0, 1))
    found = [*answers(policy, none, limits=limits), policy.sample(none, 0, limits=limits)]
    found += [policy.log_density(none, none, 0, limits=limits), policy.log_density_hessian(none, none, 0)]
    assert [part.shape for part in found] == [(0, 1), (0, 1), (0,), (0, 1), (0,), (0, 1, 1)]


def test_symbolic_policies():
    q = sympy.Symbol("q", real=True)
    policy = one_step(q * Y**2, 1)
    for value in (3, sympy.Rational(-1, 4), -1):
        assert all(condition.subs(q, value) for condition in policy.conditions) == (1 + 2 * value > 0)
    assert sympy.simplify(policy(1, 0)[0] + 2 * q / (1 + 2 * q)) == 0
    close(float(policy(0.5, 0)[0].subs(q, 3)), -3 / 7)
    bumpy, numeric = one_step(q * sl.gaussian(0, cov=1), 1), one_step(sl.gaussian(0, cov=1), 1)
    for call in (
        lambda: policy.sample(0.5, 0),
        lambda: policy.log_normaliser(0.5, 0),
        lambda: policy.log_density(0.5, 0.1, 0),
        lambda: policy(0.5, 0, limits=(0, 1)),
        lambda: bumpy(0.5, 0),
        lambda: bumpy.mean(0.5, 0),
        lambda: numeric(q, 0),
        lambda: numeric.log_density(0.5, q, 0),
    ):
        with pytest.raises(sl.InputError, match="q"):
            call()


@pytest.mark.parametrize(
    ("cost", "end"),
    [
        (10 * (Y - 1) ** 2 * (Y - 20) ** 2 - 15 * Y, 30),
        (Y**2 * (Y**2 - 150) ** 2 - 8 * Y, 15),
        (-1e-6 * Y**6 * sl.gaussian(1, cov=1e4), 300),
    ],
    ids=["two pits", "three pits", "a wide well"],
)
def test_a_polynomial_pit_behind_a_wall(cost, end):
    line = np.linspace(-end, end, 300_001)
    logs = scipy.stats.norm.logpdf(line) - cost(line[:, None])
    expected = line[logs.argmax()], scipy.special.softmax(logs) @ line, scipy.special.logsumexp(logs, b=end / 150_000)
    mode, *found = answers(one_step(cost, 1), [0.0])
    agree([mode], expected[:1], end / 150_000)
    agree(found, expected[1:], 1e-6)


def test_valleys_between_the_axes():
    a, b = sl.coordinates(2)
    cost = 1e3 * (a - 0.37 * b) ** 2 * (1 + a**2) + 0.05 * b**2 * (b - 20) ** 2 - 15 * b
    right = scipy.optimize.minimize(lambda u: u @ u / 2 + cost(u), [7.4, 20], method="Nelder-Mead", tol=1e-10).x
    agree([one_step(cost, 2)([0, 0], 0)], [right], 1e-5)
    with pytest.raises(sl.IllPosedError, match="improper"):
        one_step(1e3 * (a - 0.37 * b) ** 4 - b**2, 2)([0, 0], 0)


def test_more_peaks_than_are_kept_at_first():
    wells = Separable.random(1, 3, 12, rotated=True)
    wells.width, wells.wells[..., 1] = 0.01, 9 + wells.wells[..., 0] ** 2 / 2
    agree([one_step(wells.cost, 3).mean(np.zeros(3), 0)], wells.answers(np.zeros(3))[1:2], 0.02)


def test_many_broad_wells_in_six_controls():
    rng = np.random.default_rng(0)
    centers, depths = rng.uniform(-2, 2, (12, 6)), rng.uniform(10, 20, 12)

    def energy(u):
        return u @ u / 2 - depths @ np.exp(-((u - centers) ** 2).sum(axis=1) / 0.6)

    policy = one_step(sum(-depth * sl.gaussian(center, cov=0.3) for center, depth in zip(centers, depths)), 6)
    assert energy(policy(np.zeros(6), 0)) <= min(scipy.optimize.minimize(energy, u).fun for u in centers) + 1e-7


def test_six_controls():
    wells = Separable.random(1, 6, 3, rotated=True)
    wells.width = 0.01
    agree([one_step(wells.cost, 6)(np.zeros(6), 0)], wells.answers(np.zeros(6))[:1], 3e-4)


@pytest.mark.parametrize("weight", [1e8, 1e10, 1e12])
def test_a_well_in_a_stiff_valley(weight):
    a, b = sl.coordinates(2)
    well = -5 * sl.gaussian([2, -1], cov=0.01)
    line = np.linspace(1.9, 2.1, 200_001)
    right = line[(line**2 / 2 + (1 - line) ** 2 / 2 - 5 * np.exp(-100 * (line - 2) ** 2)).argmin()]
    agree([one_step(weight * (a + b - 1) ** 2 + well, 2)([0, 0], 0)], [[right, 1 - right]], 1e-5)
    with pytest.raises(sl.LimitError, match="steeper"):
        one_step(1e8 * weight * (a + b - 1) ** 2 + well, 2)([0, 0], 0)


@pytest.mark.filterwarnings("error")
def test_limits_that_pin_a_redundant_control():
    cost = 3 * sl.gaussian(0, cov=1) - 8 * sl.gaussian(2.5, cov=1e-3)
    found = one_step(cost, 1, B=np.ones((1, 2)))([0.0], 0, limits=[(0, -5), (0, 5)])
    agree([found], [[0, LINE[(LINE**2 / 2 + cost(LINE[:, None])).argmin()]]], 2e-4)
