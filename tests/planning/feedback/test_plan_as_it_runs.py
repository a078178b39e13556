"""What ``plan`` reports must be true of its controller, with clipping and the estimator's error."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.stats

import symlmg as sl

from ...exporting.targets import TARGETS, TOLERANCE, build
from ...helpers import close
from ..flights import error_of, random_task


def check_against_flights(task, result):
    costs, states, wanted = task.fly(result.policy.K, result.policy.k)
    assert abs(result.cost - costs.mean()) < 4.5 * np.hypot(result.standard_error, error_of(costs))
    assert result.standard_error < 3 * error_of(costs)
    deviations = states.std(axis=1)
    assert (abs(result.states - states.mean(axis=1)) <= 0.05 * deviations + 1e-9).all()
    gaps = (states - states.mean(axis=1, keepdims=True)).mT
    products = gaps[:, None] * gaps[:, :, None]
    assert (abs(result.covariances - products.mean(axis=-1)) <= 12 * error_of(products) + 1e-9).all()
    controls = wanted if task.limits is None else np.clip(wanted, *task.limits)
    assert (abs(result.controls - controls.mean(axis=1)) <= 0.05 * controls.std(axis=1) + 1e-3).all()
    saturated = abs(wanted - controls) > 0.01 * abs(result.controls).max(axis=0)
    assert abs(result.saturation - saturated.mean(axis=1).max()) < 0.02
    return costs


def check_no_worse(costs, rival):
    assert (costs - rival).mean() <= 3 * error_of(costs - rival) + 1e-9


@pytest.mark.parametrize("seed", range(9))
def test_no_clipped_regulator_does_better(seed):
    task = random_task(seed, m=1 if seed < 3 else 2, limits=True, sensors=seed > 5)
    costs = check_against_flights(task, task.plan())
    for effort in (0.1, 1, 10):
        check_no_worse(costs, task.fly(*task.regulator(effort))[0])


@pytest.mark.parametrize(("seed", "sensors"), [(0, False), (1, False), (2, True)])
def test_the_clipped_plan_without_limits_does_no_better(seed, sensors):
    task = random_task(seed, limits=True, sensors=sensors, bumps=True)
    free = replace(task, limits=None).plan(starts=6).policy
    check_no_worse(check_against_flights(task, task.plan(starts=6)), task.fly(free.K, free.k)[0])


def test_an_uncertain_start_alone_is_clipped_too():
    task = replace(random_task(1, limits=True), W=np.zeros((2, 2)))
    check_no_worse(check_against_flights(task, task.plan()), task.fly(*task.regulator())[0])


def test_braking_in_time_beats_a_clipped_regulator_by_far():
    A, B, W = np.array([[1, 0.5], [0, 1]]), np.array([[0], [0.5]]), np.diag([0, 1e-3])
    task = replace(random_task(0, m=1), A=A, B=B, W=W, Q=np.eye(2), R=1e-2 * np.eye(1), x0=np.array([20.0, 0]))
    task = replace(task, limits=np.array([[-1.0], [1]]), drift=np.zeros(2), steps=40)
    policy, calm = task.plan().policy, replace(task, W=0 * W, cov=0 * W).plan()
    cost = task.fly(policy.K, policy.k)[0].mean()
    assert cost < 0.9 * task.fly(*task.regulator())[0].mean() and cost < 1.05 * calm.cost


def test_headroom_makes_clipping_rare_at_a_cost_that_is_true():
    task = random_task(1, limits=True)
    careful, bold = task.plan(headroom=True), task.plan()
    check_against_flights(task, careful)
    assert careful.saturation < 0.05 < bold.saturation and bold.cost < careful.cost


def test_the_standard_error_covers_the_true_cost_without_bias():
    """One step from an uncertain start, where the best clipped policy is known and its cost is an integral."""

    def paid(x):
        u = np.clip(-x / 1.1, -0.3, 0.8)
        return (0.1 * u * u + (x + u) ** 2) / 2 * scipy.stats.norm.pdf(x)

    truth = scipy.integrate.quad(paid, -12, 12, points=[-0.88, 0.33])[0]
    system, horizon = sl.LinearSystem(1, 1), sl.FiniteHorizon(1, final=sl.quadratic(1))
    results = [sl.plan(system, 0, horizon, 0, R=0.1, cov=1, limits=(-0.3, 0.8), rng=seed) for seed in range(40)]
    scores = np.array([(result.cost - truth) / result.standard_error for result in results])
    assert abs(scores.mean()) < 0.5 and 0.7 < scores.std() < 1.4


def test_limits_that_noise_cannot_reach_leave_the_cost_exact():
    task = random_task(1)
    free, wide = task.plan(), replace(task, limits=np.array([[-1e3, -np.inf], [1e3, 1e3]])).plan()
    assert wide.cost == free.cost and wide.standard_error == free.standard_error == wide.saturation == 0
    system, horizon = sl.LinearSystem(1, 1, noise=2), sl.FiniteHorizon(1, final=sl.quadratic(1))
    one_step = sl.plan(system, 0, horizon, 3, R=1, limits=(-1, 1))
    close([one_step.cost, one_step.standard_error], [(1 + 4 + 2) / 2, 0])


def test_the_same_call_gives_the_same_plan_and_rng_another():
    task = random_task(2, limits=True)
    first, again, other = task.plan(), task.plan(), task.plan(rng=np.random.default_rng(1))
    assert first.cost == again.cost != other.cost and (first.K == again.K).all()


def test_finite_limits_bound_a_concave_cost():
    task = replace(random_task(4, limits=True), Q=-np.eye(2))
    idle = np.zeros((task.steps, 2, 2)), np.zeros((task.steps, 2))
    assert check_against_flights(task, task.plan(starts=6)).mean() < 2 * task.fly(*idle)[0].mean()


@pytest.mark.parametrize("seed", range(4))
def test_sensors_cost_what_they_do_in_lqg(seed):
    task = replace(random_task(seed, sensors=True), goal=np.zeros(2))
    task = replace(task, V=task.V * (seed != 3))
    horizon = sl.FiniteHorizon(task.steps, final=task.Q, discount=task.discount)
    result, best = task.plan(), sl.lqg(task.system, task.Q, task.R, horizon, cov=task.cov)
    close(result.cost, best.expected_cost(task.x0), 1e-9)
    close(result.controller.filter_gain, best.filter_gain)
    assert result.standard_error == 0
    check_against_flights(task, result)


def test_with_sensors_gaussian_costs_are_exact():
    """The oracle carries the joint law of the state and its prediction."""
    task = random_task(3, sensors=True, bumps=True)
    result, eye = task.plan(starts=6), np.eye(2)
    ((height, center, width),) = task.bumps

    def paid(x, cov):
        bump = scipy.stats.multivariate_normal.pdf(x, center, width + cov) * np.linalg.det(2 * np.pi * width) ** 0.5
        return height * bump + ((x - task.goal) @ task.Q @ (x - task.goal) + np.trace(task.Q @ cov)) / 2

    x, joint, total = task.x0, np.kron(np.diag([1, 0]), task.cov), 0
    for K, k, L in zip(result.policy.K, result.policy.k, result.controller.filter_gain):
        joint = scipy.linalg.block_diag(joint, task.V)
        estimate, u = np.hstack([L @ task.C, eye - L @ task.C, L]), -K @ x - k
        total += (
            paid(x, joint[:2, :2]) + (u @ task.R @ u + np.trace(task.R @ K @ estimate @ joint @ estimate.T @ K.T)) / 2
        )
        loop = np.vstack([task.A @ np.eye(2, 5) - task.B @ K @ estimate, (task.A - task.B @ K) @ estimate])
        x, joint = task.A @ x + task.B @ u + task.drift, loop @ joint @ loop.T + np.kron(np.diag([1, 0]), task.W)
    close(result.cost, total + paid(x, joint[:2, :2]))
    close(result.covariances[-1], joint[:2, :2])


def test_everything_may_vary_in_time():
    task, wobble = random_task(0, sensors=True), 1 + 0.3 * np.sin(np.arange(12))[:, None, None]
    A, B, W, C, V, Q, R = (wobble * part for part in (task.A, task.B, task.W, task.C, task.V, task.Q, task.R))
    system = sl.LinearSystem(A, B, noise=W, drift=wobble[:, 0] * task.drift, C=C, sensor_noise=V)
    horizon, costs = sl.FiniteHorizon(12, final=task.Q, discount=0.8), list(map(sl.quadratic, Q))
    result = sl.plan(system, costs, horizon, task.x0, R=R, cov=task.cov)
    close(result.cost, sl.lqg(system, Q, R, horizon, cov=task.cov).expected_cost(task.x0), 1e-9)
    result = sl.plan(system, costs, horizon, task.x0, R=R, cov=task.cov, limits=(-0.3, 0.5))
    runs = sl.simulate(system, result, task.x0, 12, cov=task.cov, rollouts=20_000, rng=0)
    assert abs(runs.cost.mean() - result.cost) < 4 * np.hypot(error_of(runs.cost), result.standard_error)


@pytest.mark.parametrize("sensors", [False, True])
def test_simulate_reports_the_planned_cost(sensors):
    task = replace(random_task(2, limits=True, sensors=sensors), constant=7.0)
    result = pickle.loads(pickle.dumps(task.plan()))
    costs = sl.simulate(task.system, result, task.x0, task.steps, cov=task.cov, rollouts=20_000, rng=0).cost
    assert abs(costs.mean() - result.cost) < 4 * np.hypot(error_of(costs), result.standard_error)


@pytest.mark.parametrize("target", TARGETS)
def test_the_exported_controller_is_the_planned_one(target, tmp_path):
    task = random_task(1, limits=True, sensors=True)
    result, predicted, y = task.plan(), np.array([3.0, -2.0]), np.array([0.4])
    estimate = predicted + result.controller.filter_gain[3] @ (y - task.C @ predicted)
    u = np.clip(-result.K[3] @ estimate - result.policy.k[3], *task.limits)
    found = build(result, tmp_path, target)("step", predicted, y, 3)
    close(found[:4], [*u, *(task.A @ estimate + task.B @ u + task.drift)], TOLERANCE[target])


def test_evaluate_policy_runs_a_plan_without_sensors():
    system, cost, horizon = sl.LinearSystem(1.1, 1, drift=0.3), sl.quadratic(1), sl.FiniteHorizon(5)
    result = sl.plan(system, cost, horizon, 1, R=1)
    found = sl.evaluate_policy(system, lambda x, u: (x @ x + u @ u) / 2, horizon, result, 1, episodes=2)
    close(found.value, result.cost)
