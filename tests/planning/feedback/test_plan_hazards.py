"""Runs that are too rare for plain sampling can decide a clipped policy's cost."""

import numpy as np
import pytest

import symlmg as sl

BOWL = sl.quadratic(1)


def true_cost(a, deviation, cost, policy, steps, limit, far=7.0):
    """For ``x+ = a x + u + w`` from zero, by its density on a grid. What leaves the grid goes on by its moments."""
    grid, width = np.linspace(-far, far, 701, retstep=True)
    points, mass, total, escaped = np.zeros(1), np.ones(1), 0.0, np.zeros(3)
    onward = np.array([[1, 0, 0], [-limit, a, 0], [limit**2 + deviation**2, -2 * a * limit, a * a]])
    for t in range(steps):
        u = policy(points, t)
        total += mass @ (cost(points) + u * u / 2) + (escaped[2] + limit**2 * escaped[0]) / 2
        means = a * points + u
        out = abs(means) > far - 8 * deviation
        escaped = onward @ escaped + [(mass * out) @ part for part in (means**0, abs(means), means**2 + deviation**2)]
        kernel = np.exp(-(((grid[:, None] - means) / deviation) ** 2) / 2) * width / deviation / np.sqrt(2 * np.pi)
        points, mass = grid, kernel @ (mass * ~out)
    return total + mass @ cost(points) + escaped[2] / 2


def check(result, a, deviation, cost, steps, limit):
    K, k = result.policy.K.ravel(), result.policy.k.ravel()
    own = true_cost(a, deviation, cost, lambda x, t: np.clip(-K[t] * x - k[t], -limit, limit), steps, limit)
    assert abs(result.cost - own) < 4.5 * result.standard_error < 0.2 * own
    for gain in (0.7 * a, a):
        assert own < 1.03 * true_cost(
            a, deviation, cost, lambda x, t, K=gain: np.clip(-K * x, -limit, limit), steps, limit
        )


@pytest.mark.parametrize(("a", "deviation", "steps"), [(1.5, 0.25, 45), (1.5, 0.3, 25), (2, 0.15, 30)])
def test_a_rare_escape_counts(a, deviation, steps):
    system, horizon = sl.LinearSystem(a, 1, noise=deviation**2), sl.FiniteHorizon(steps, final=BOWL)
    check(sl.plan(system, BOWL, horizon, 0, R=1, limits=(-1, 1)), a, deviation, lambda x: x * x / 2, steps, 1)


@pytest.mark.parametrize(("height", "center", "limit"), [(1e8, 2, 0.2), (1e30, 3, 0.3)])
def test_a_wall_that_noise_rarely_reaches_counts(height, center, limit):
    cost = sl.quadratic(1, center=1) + height * sl.gaussian(center, cov=0.01)
    system, horizon = sl.LinearSystem(0.9, 1, noise=0.04), sl.FiniteHorizon(12, final=cost)
    result = sl.plan(system, cost, horizon, 0, R=1, limits=(-limit, limit), starts=4)
    check(result, 0.9, 0.2, lambda x: (x - 1) ** 2 / 2 + height * np.exp(-((x - center) ** 2) / 0.02), 12, limit)


def test_the_slower_of_two_mixed_modes_escapes():
    mixing, origin = np.array([[1e3, 2e3], [-1e-2, 1e-2]]), np.array([5e3, -7.0])
    back = np.linalg.inv(mixing)
    A, cost = mixing @ np.diag([1.5, 1.8]) @ back, sl.quadratic(back.T @ back, center=origin)
    system = sl.LinearSystem(A, mixing, noise=mixing @ np.diag([0.25**2, 1e-6]) @ mixing.T, drift=origin - A @ origin)
    result = sl.plan(system, cost, sl.FiniteHorizon(45, final=cost), origin, R=np.eye(2), limits=(-1, 1))
    best = true_cost(1.5, 0.25, lambda x: x * x / 2, lambda x, t: np.clip(-1.5 * x, -1, 1), 45, 1)
    assert best > 1e4
    assert result.cost == pytest.approx(best, rel=0.12)
    assert np.trace(back @ result.covariances[-1] @ back.T) / 2 == pytest.approx(best * (1 - 1 / 1.5**2), rel=0.15)


def test_an_escape_beyond_all_experience_leaves_the_cost_exact():
    system, horizon = sl.LinearSystem(1.5, 1, noise=0.005), sl.FiniteHorizon(400, final=BOWL)
    result = sl.plan(system, BOWL, horizon, 0, R=1, limits=(-1, 1))
    assert (result.cost, result.standard_error) == (pytest.approx(sl.lqr(system, 1, 1, horizon).value[0](0)), 0)
