"""Policies, against the density written out on a fine lattice."""

import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import symlmg as sl

from ...helpers import close

LINE = np.linspace(-12, 12, 240_001)
(Y,) = sl.coordinates(1)


def one_step(final, dim=1, passive=None):
    return sl.solve_lmg(
        sl.LinearSystem(np.eye(dim), np.eye(dim)), 0, sl.FiniteHorizon(1, final=final), passive=passive
    ).policy


def wells(seed, dim):
    rng = np.random.default_rng(seed)
    return sum(
        rng.uniform(-9, 6) * sl.gaussian(rng.uniform(-4, 4, dim), cov=rng.uniform(0.05, 0.8) ** 2) for _ in range(8)
    )


@pytest.mark.parametrize("limits", [None, (-0.5, 2)])
@pytest.mark.parametrize(
    "final",
    [wells(0, 1), wells(1, 1) * Y, Y**4 / 20 - Y**2 + Y / 5, 3 * (Y - 2) ** 2],
    ids=["wells", "odd", "quartic", "quadratic"],
)
def test_one_control(final, limits, stage):
    policy, x = one_step(final, passive=sl.GaussianPolicy(1.5, K=0.3, k=0.2)), 0.4
    u = LINE if limits is None else np.linspace(*limits, 100_001)
    logs = -((u + 0.32) ** 2) / 3 - final(x + u)
    density = np.exp(logs) / np.trapezoid(np.exp(logs), u)
    close(policy.mode(x, 0, limits=limits), [u[logs.argmax()]], 1e-4)
    close(policy.mean(x, 0, limits=limits), [np.trapezoid(u * density, u)], 1e-6)
    close(policy.log_density(x, u[40_000:60_000:5000], 0, limits=limits), np.log(density[40_000:60_000:5000]), 1e-6)
    samples = policy.sample(np.full(4000, x), 0, rng=0, limits=limits)[:, 0]
    assert scipy.stats.kstest(samples, lambda at: np.interp(at, u, density.cumsum() / density.sum())).pvalue > 1e-3


@pytest.mark.parametrize("seed", range(6))
def test_the_mode_is_global_with_two_controls(seed):
    final, cov = wells(seed, 2), np.array([[2, 0.8], [0.8, 1]])
    policy = one_step(final, 2, sl.GaussianPolicy(cov))
    u = np.stack(np.meshgrid(*[LINE[::300]] * 2), axis=-1).reshape(-1, 2)
    states = np.random.default_rng(seed).normal(size=(4, 2))

    def objective(x, u):
        return ((u @ np.linalg.inv(cov)) * u).sum(axis=-1) / 2 + final(x + u)

    for x, mode in zip(states, policy(states, 0)):
        assert objective(x, mode) <= objective(x, u).min() + 1e-9
    u = np.stack(np.meshgrid(*[LINE[30_000:-30_000:100]] * 2), axis=-1).reshape(-1, 2)
    weights = np.exp(-objective(states[0], u))
    close(policy.mean(states[0], 0), weights @ u / weights.sum(), 2e-4)


@pytest.mark.parametrize("dim", [1, 2, 3, 6])
def test_dead_ahead_of_an_obstacle_and_a_far_needle(dim):
    policy = one_step(4 * sl.gaussian(np.zeros(dim), cov=1), dim)
    close(np.linalg.norm(policy(np.zeros(dim), 0)), np.sqrt(2 * np.log(4)), 1e-6)
    close(policy.mean(np.zeros(dim), 0), np.zeros(dim), 0.04)
    needle = np.full(dim, 5 / np.sqrt(dim))
    close(one_step(-20 * sl.gaussian(needle, cov=1e-6), dim)(np.zeros(dim), 0), needle, 1e-5)


def test_derivatives_of_the_log_density():
    policy = one_step(wells(2, 2), 2, sl.GaussianPolicy([[2, 0.8], [0.8, 1]], k=[1, 0]))
    x = [0.1, 0.2]
    u = np.array([0.5, -1])
    close(
        policy.log_density_gradient(x, u, 0),
        scipy.optimize.approx_fprime(u, lambda v: policy.log_density(x, v, 0)),
        1e-5,
    )
    close(
        policy.log_density_hessian(x, u, 0),
        scipy.optimize.approx_fprime(u, lambda v: policy.log_density_gradient(x, v, 0)),
        1e-5,
    )


def test_steps_noise_and_discount_reach_the_policy():
    drifts, cost = np.array([0.1, -0.3, 0.2]), wells(3, 1)
    for drift in (drifts, 0.1):
        solution = sl.solve_lmg(
            sl.LinearSystem(0.9, 0.5, noise=0.3, drift=drift), cost, sl.FiniteHorizon(3, final=cost, discount=0.8)
        )
        for t in range(3):
            Q = 0.8 * solution.value[t + 1].expect(0.9 + 0.5 * LINE + np.broadcast_to(drift, 3)[t], 0.3)
            close(pickle.loads(pickle.dumps(solution.policy))(1, t), [LINE[(LINE**2 / 2 + Q).argmin()]], 1e-4)
            close(solution.adversary.log_factor(1, LINE[::20_000], t), Q[::20_000])


def test_a_singular_passive_covariance_keeps_controls_in_its_range():
    for final in (wells(0, 2), sl.quadratic(np.eye(2), center=[1, 3])):
        policy = one_step(final, 2, sl.GaussianPolicy(np.ones((2, 2))))
        close(policy([0, 0], 0), np.full(2, LINE[(LINE**2 / 2 + final(np.column_stack([LINE, LINE]))).argmin()]), 1e-4)
        close(np.diff(policy.sample(np.zeros((5, 2)), 0, rng=0)), np.zeros((5, 1)))


@pytest.mark.parametrize(
    "final", [-(Y**2), Y**3 / 100, -(Y**2) + sl.gaussian(0, cov=1)], ids=["quadratic", "cubic", "mixed"]
)
def test_improper_policies_are_refused_unless_limited(final):
    for method in ("mode", "sample"):
        with pytest.raises(sl.IllPosedError, match="improper"):
            getattr(one_step(final), method)(0.1, 0)
    u = np.linspace(-1, 2, 30_001)
    close(one_step(final).mode(0.1, 0, limits=(-1, 2)), [u[(u**2 / 2 + final(0.1 + u)).argmin()]], 1e-4)


def test_simulation_reports_costs():
    system = sl.LinearSystem(0.9, 1, noise=0.2)
    solution = sl.solve_lmg(system, sl.gaussian(0, cov=1), sl.FiniteHorizon(4, final=Y**2))
    worst = sl.simulate(system, solution.policy, 0.5, 4, rollouts=4000, adversary=solution.adversary, rng=0)
    assert worst.states.shape == (5, 4000, 1) and abs(worst.state_cost.mean() - solution.value[0](0.5)) < 0.3
    pushed = sl.simulate(
        lambda x, u: x + u,
        lambda x, t: -x,
        [[1.0]],
        2,
        adversary=lambda x, u, t: u / 2,
        disturbance=lambda x, t: 1,
        R=2,
    )
    close(pushed.states.ravel(), [1, 1.5, 1.75])
    close(pushed.control_cost, [0.25 + 0.5625])
    regulator = sl.lqr(
        sl.LinearSystem(0.9, 1, drift=1), 1, 2, sl.FiniteHorizon(5, final=3, discount=0.9), N=0.1, q=1, r=1, reference=2
    )
    close(sl.simulate(regulator.system, regulator, 4, 5).cost, regulator.value[0](4))
    with pytest.raises(sl.IllPosedError, match="unstable"):
        sl.simulate(sl.LinearSystem(1e100, 1), lambda x, t: 0, 1, 9)


def test_lqg_cost_is_confirmed_by_simulation():
    system = sl.LinearSystem([[1, 0.1], [0, 1]], [0, 0.1], noise=0.01 * np.eye(2), C=[1, 0], sensor_noise=0.3)
    solution = sl.lqg(system, np.eye(2), 0.1, sl.FiniteHorizon(20, final=np.eye(2)), cov=np.eye(2))
    cost = sl.simulate(system, solution.controller, [1, 0], 20, rollouts=20_000, cov=np.eye(2), rng=0).cost
    assert abs(cost.mean() - solution.expected_cost([1, 0])) < 4 * cost.std() / 20_000**0.5
