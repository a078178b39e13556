"""Each formula that is wrong as printed fails on its smallest example, and the corrected one holds."""

import numpy as np
import pytest
import scipy.optimize
from scipy.special import logsumexp, rel_entr

import symlmg as sl
from symlmg.testing import lower_value, upper_value

from .helpers import gauss_hermite

HALVES = np.array([0.5, 0.5])
SCALAR = sl.LinearSystem(1, 1)
(X,) = sl.coordinates(1)


def settled(printed, corrected, truth):
    assert corrected == pytest.approx(truth, abs=1e-5) and abs(printed - truth) > 0.02


def least(function):
    return scipy.optimize.minimize_scalar(function, bounds=(-9, 9), method="bounded", options={"xatol": 1e-9})


def test_upper_and_lower_values_are_equal():
    assert upper_value(HALVES, [0, 1]) == pytest.approx(0.5) == lower_value(HALVES, [0, 1], [0, 1])


def test_the_sign_of_the_adversarys_divergence():
    line = np.linspace(0, 1, 2001)
    r, pi = np.array([1 - line, line])[..., None], np.array([1 - line, line])[:, None, 1:-1]
    plus = (rel_entr(0.5, pi).sum(axis=0) + rel_entr(r, pi).sum(axis=0) + r[1]).max(axis=0).min()
    assert plus == pytest.approx(1.433, abs=2e-3)
    settled(plus, upper_value(HALVES, [0, 1]), 0.5)


def test_the_policy_uses_the_expected_value():
    system = sl.FiniteSystem([[[0, 1, 0]] * 3, [[0.5, 0, 0.5]] * 3])
    weights = system.P[:, 0] @ np.exp(-np.arange(3))
    found = sl.solve_lmg(system, 0, sl.FiniteHorizon(1, final=[0, 1, 2])).policy.probabilities(0, 0)[1]
    best = least(
        lambda logit: rel_entr(HALVES, pi := np.exp([0, logit] - logsumexp([0, logit]))).sum() + logsumexp([1, 1], b=pi)
    )
    settled(weights[1] / weights.sum(), found, 1 / (1 + np.exp(-best.x)))


def test_the_transposes_in_the_lq_game():
    B, x = np.array([[0, 1], [0, 0]]), np.array([1, 0])
    game = sl.lq_game(
        sl.LinearSystem(np.eye(2), B),
        np.zeros((2, 2)),
        np.eye(2),
        sl.FiniteHorizon(1, final=np.eye(2)),
        D=[0, 0],
        gamma=1,
    )
    settled(
        x @ np.linalg.inv(np.eye(2) + B.T @ B) @ x / 2, game.value[0](x), least(lambda u: (u**2 + (1 + u) ** 2) / 2).fun
    )


def test_the_half_in_the_constant():
    found = sl.solve_lmg(SCALAR, 0, sl.FiniteHorizon(1, final=X**2 / 2)).value[0](0)
    settled(1, found, gauss_hermite(lambda y: y[:, 0] ** 2 / 2, [0], 1))


def test_the_gaussian_times_quadratic_recursion():
    M = W = 2
    printed = ((1 - 1 / M) + 1) ** 2 / W / 2 + (1 / W) / W
    found = sl.solve_lmg(SCALAR, 0, sl.FiniteHorizon(1, final=sl.gaussian(0, cov=1) * (X - 1) ** 2 / 2)).value[0](0)
    assert printed == 0.8125
    settled(printed, found, gauss_hermite(lambda y: np.exp(-(y[:, 0] ** 2) / 2) * (y[:, 0] - 1) ** 2 / 2, [0], 1))


def test_the_half_in_the_mode():
    found = sl.solve_lmg(SCALAR, 0, sl.FiniteHorizon(1, final=X**2 / 2)).policy(1, 0)[0]
    density = least(lambda u: -np.exp(-(u**2) / 2) * np.exp(-((1 + u) ** 2) / 2))
    settled(least(lambda u: u**2 + (1 + u) ** 2 / 2).x, found, density.x)


def test_the_sign_in_the_likelihood():
    u = np.array([-0.5, 0.5])
    mean = u @ np.exp(-u) / np.exp(-u).sum()
    printed, corrected = (
        least(lambda theta, s=s: -s * theta * mean + logsumexp(-theta * u, b=HALVES)).x for s in (1, -1)
    )
    settled(printed, corrected, 1)


def test_the_converted_cost_loses_the_average():
    system = sl.FiniteSystem([[[1, 0]] * 2, [[0, 1]] * 2])
    lmdp = sl.solve_lmdp(system, [1, 2], sl.AverageCost())
    printed, corrected = (
        sl.solve_lmg(system, c, sl.AverageCost()).average_cost
        for c in (lmdp.value - lmdp.value.mean(), lmdp.equivalent_cost())
    )
    settled(printed, corrected, -np.log((np.exp(-1) + np.exp(-2)) / 2))


def test_only_a_valley_gives_swings():
    def swings(sign):
        def car(x, u):
            slope = sign * x[:, 0] * np.exp(-(x[:, 0] ** 2) / 2)
            cosine = 1 / np.sqrt(1 + slope**2)
            speed = x[:, 1] + 0.05 * (-9.8 * slope * cosine - 0.5 * x[:, 1])
            return np.clip(np.column_stack([x[:, 0] + 0.05 * speed * cosine, speed + 0.05 * u[:, 0]]), [-3, -8], [3, 8])

        cost = 0.5 * (1 - sl.gaussian([-2, 1], cov=0.25) - sl.gaussian([1, -2], cov=0.25))
        solution = sl.solve_lmg(
            sl.Grid(car, [(-3, 3, 100), (-8, 8, 100)]), cost, sl.AverageCost(), passive=sl.GaussianPolicy(80)
        )
        paths = sl.simulate(car, solution.policy, [-2, 1], 600, rollouts=20, sample=True, rng=0).states[..., 0]
        return np.mean(
            [
                (
                    np.diff(path[(path < -1.5) | (path > 0.7)] > 0, prepend=False)
                    & (path[(path < -1.5) | (path > 0.7)] > 0)
                ).sum()
                for path in paths.T
            ]
        )

    assert swings(-1) < 0.5 and swings(1) > 2


@pytest.mark.parametrize(("S", "printed"), [(2, 1 / (2 + 1)), (0, 1 / (0 + 1))], ids=["transpose", "pseudo-inverse"])
def test_the_woodbury_form(S, printed):
    settled(
        printed,
        sl.lqr(SCALAR, 0, 1, sl.FiniteHorizon(1, final=S)).S[0, 0, 0],
        least(lambda u: u**2 + S * (1 + u) ** 2).fun,
    )


def test_the_control_in_the_kalman_filter():
    system = sl.LinearSystem(1, 1, C=1, sensor_noise=1)
    settled(0, sl.kalman_belief(system, mean=0, cov=0).predict(1).update(1).mean[0], system.step(0, 1)[0])


def test_rewards_are_maximised():
    rewards = np.array([0, 1])
    fitted = sl.fitted_value_iteration(sl.FiniteSystem([[[1]], [[1]]]), [-rewards], sl.Discounted(0), [[1]])
    settled(rewards.min(), -fitted.value[0], 1)


def test_newtons_step_is_added():
    step = least(lambda d: d**2 / 2 + d).x
    settled(step, 1 + step, 0)


def test_the_mixed_hessian_is_not_the_gradient():
    def gain(N):
        return sl.lqr(SCALAR, 1, 1, sl.FiniteHorizon(1), N=N).K[0, 0, 0]

    # The cost (x^2 + u^2 + x u) / 2, expanded about zero, where its gradient vanishes.
    settled(gain(0), gain(0.5), -least(lambda u: (1 + u**2 + u) / 2).x)


def test_the_second_noise_is_the_sensors():
    def variance(sensor):
        return sl.steady_kalman(sl.LinearSystem(0, noise=1, C=1, sensor_noise=sensor)).cov[0, 0]

    settled(variance(1), variance(3), 1 / (1 + 1 / 3))
