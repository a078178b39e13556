"""Exported filters match dense conditioning, and no exported linear controller is spoilt by a bad number."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
import sympy
from flint import fmpq

import symlmg as sl

from ..exporting.targets import TARGETS, build
from ..helpers import close
from .observed import floats, identity, plant, posterior

N, P = 3, 2
BAD = [np.nan, np.inf, -np.inf]
CART = sl.LinearSystem([[1, 0.1], [0, 0.9]], [0, 0.1], noise=0.01 * np.eye(2), C=[1, 0.3], sensor_noise=0.1)


def check_filter(made, call, tolerance, units=1):
    mean, cov = made.prior().values()
    for reading, right_mean, right_cov in zip(made.readings(), *posterior(made, smooth=False)[:2]):
        mean, cov = np.split(call("update", mean, cov.reshape(N, N), reading), [N])
        scale = units + np.sqrt(np.diagonal(right_cov))
        assert (abs(mean - right_mean) <= tolerance * (scale + abs(right_mean))).all()
        found = call("covariance", cov.reshape(N, N)).reshape(N, N)
        assert (abs(found - right_cov) <= tolerance * np.outer(scale, scale)).all()
        mean, cov = np.split(call("predict", mean, cov.reshape(N, N)), [N])


def test_exported_filters_of_every_rank(tmp_path):
    for seed in range(12):
        made = plant(seed, N, P, 30, gaps=0.1)
        check_filter(made, build(made.system(), tmp_path, "numpy"), 1e-6)


def test_ranks_may_vary_in_time_and_with_parameters(tmp_path):
    rng, w = np.random.default_rng(0), sympy.Symbol("w", nonnegative=True)
    G, H = (rng.normal(size=(6, size, size)) * (rng.random((6, 1, size)) < 0.5) for size in (N, P))
    A, C, prior = rng.normal(size=(N, N)) / 2, rng.normal(size=(P, N)), {"mean": np.zeros(N), "cov": np.eye(N)}
    varying = sl.LinearSystem(A, noise=G @ G.mT, C=C, sensor_noise=H @ H.mT)
    tunable = sl.LinearSystem(A, noise=np.eye(N), C=[C[0], 3 * C[0]], sensor_noise=w * np.array([[1, 3], [3, 9]]))
    x, y = rng.normal(size=N), []
    for noise, misreading in zip(G, H):
        y.append(C @ x + misreading @ rng.normal(size=P))
        x = A @ x + noise @ rng.normal(size=N)
    twins = np.outer(np.array(y)[:, 0], [1, 3])
    for system, readings, value in ((varying, y, None), (tunable, twins, 0.0), (tunable, twins, 0.7)):
        expected = sl.kalman_filter(system if value is None else system.subs({w: value}), readings, **prior)
        assert np.isfinite(expected.log_likelihood)
        call, (mean, cov) = build(system, tmp_path, "numpy"), prior.values()
        for t, reading in enumerate(readings):
            last = t if value is None else value
            mean, cov = np.split(call("update", mean, cov.reshape(N, N), reading, last), [N])
            np.testing.assert_allclose(mean, expected.mean[t], atol=1e-9)
            mean, cov = np.split(call("predict", mean, cov.reshape(N, N), last), [N])


@pytest.mark.parametrize("target", TARGETS)
def test_a_wide_prior_in_any_units(target, tmp_path):
    single = target == "c32"
    made = plant(1, N, P, 6, gaps=0)
    made = replace(made, P=identity(N) * (10**5 if single else 316_227_766), H=identity(P))
    units = np.array([fmpq(10) ** k for k in (-5, 0, 4)])
    made = made.in_basis(identity(N) * units)
    check_filter(made, build(made.system(), tmp_path, target), 3e-3 if single else 1e-6, floats(units))


@pytest.mark.parametrize("target", TARGETS)
def test_a_filter_recovers_from_anything(target, tmp_path):
    call, mean, cov = build(CART, tmp_path, target), np.array([1.0, 2]), np.array([[2, 0.5], [0.5, 1]])
    for bad in [*BAD, 3e38 if target == "c32" else 1e308]:
        np.testing.assert_allclose(call("update", mean, cov, [bad]), [*mean, *cov.flat], rtol=1e-6)
        np.testing.assert_array_equal(call("predict", mean, cov, [bad]), call("predict", mean, cov, [0]))
    for bad in BAD:
        for spoilt in ((mean * [bad, 1], cov), (mean, cov * [[1, 1], [1, bad]])):
            assert np.isfinite(call("predict", *spoilt, [0])).all()
            assert call("update", *spoilt, [5])[:2] @ [1, 0.3] == pytest.approx(5, rel=1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_a_bad_state_gives_the_safe_control(target, tmp_path):
    options, state = {"limits": (-1, 1), "safe": 0.25}, np.array([0.1, 0.2])
    solution = sl.lqg(CART, np.eye(2), 1, sl.AverageCost())
    for controller in (solution.regulator, solution.policy):
        call = build(controller, tmp_path, target, **options)
        assert [call("control", np.array([0, bad]))[0] for bad in BAD] == [0.25] * 3
    call = build(solution, tmp_path, target, **options)
    for bad in BAD:
        np.testing.assert_allclose(call("step", state, [bad]), call("step", state, CART.C @ state), rtol=1e-5)
        u, *following = call("step", state * [bad, 1], [0.3])
        assert u == 0.25 and np.isfinite(following).all()


def test_the_safe_control_obeys_the_limits(tmp_path):
    policy = sl.GaussianPolicy(0, K=[[1, 2]], limits=(2, 3))
    assert build(policy, tmp_path, "numpy")("control", np.array([np.nan, 0])) == 2
    with pytest.raises(sl.InputError, match="outside the limits"):
        sl.export(policy, tmp_path / "made.py", safe=0)
    with pytest.raises(sl.InputError, match="no formula"):
        sl.export(sl.OutputFeedback(CART, lambda x, t: x[:, :1]), tmp_path / "made.py")


def test_the_librarys_controller_does_as_its_export(tmp_path):
    controller = sl.OutputFeedback(CART, sl.GaussianPolicy(0, K=[[1, 2]], limits=(0.5, 3)))
    call = build(controller, tmp_path, "numpy")
    for value in [*BAD, 1e308, -0.7]:
        for arguments in ((np.array([value, -1]), [0.2]), (np.array([-1.0, 0]), [value])):
            found = np.hstack(controller.step(*arguments))
            assert np.isfinite(found).all()
            np.testing.assert_allclose(found, call("step", *arguments))


def test_jax_differentiates_through_bad_numbers_and_zero_variances(tmp_path):
    import jax

    def module(obj, **options):
        return runpy.run_path(str(sl.export(obj, tmp_path / "made.py", backend="jax", **options).files[0]))

    def gradients(function, *arguments):
        def total(*values):
            return sum(part.sum() for part in jax.tree.leaves(function(*values)))

        return np.hstack([np.ravel(part) for part in jax.grad(total, range(len(arguments)))(*arguments)])

    w = sympy.Symbol("w", nonnegative=True)
    twins = module(sl.LinearSystem(CART.A, noise=[[0, 0], [0, w]], C=[[1, 0], [2, 0]]))
    step = module(sl.lqg(CART, np.eye(2), 1, sl.AverageCost()), limits=(-1, 1))["step"]
    for value in (np.nan, np.inf, 1.0):
        state, y = np.array([value, 0.5]), np.array([value, 2.0])
        assert np.isfinite(gradients(step, state, y[:1])).all()
        for cov in (np.zeros((2, 2)), np.ones((2, 2)), 1e17 * np.eye(2)):
            assert np.isfinite(gradients(twins["update"], np.ones(2), cov, y, 0.0)).all()
            assert np.isfinite(gradients(twins["predict"], state, cov, 0.0)).all()
    # The updated mean is P y / (P + 1), whose slope in P is y / (P + 1)**2.
    update = module(sl.LinearSystem(1, C=1, sensor_noise=1))["update"]
    slope = jax.grad(lambda cov: update(np.zeros(1), cov, np.array([8.0]))[0][0])(np.array([[3.0]]))
    assert slope.item() == pytest.approx(0.5)


@pytest.mark.parametrize("noise", [[[1, 1.9, 0], [1.9, 4, 0], [0, 0, 1]], np.diag([0, 0, 1])], ids=["shared", "twins"])
@pytest.mark.parametrize("maker", ["steady", "lqg", "plan"])
def test_a_silent_sensor_hands_its_share_to_the_others(noise, maker, tmp_path):
    C, noise, prior = np.array([[1.0, 0], [1, 0], [1, 1]]), np.array(noise, float), np.array([[2, 0.5], [0.5, 1]])
    system = sl.LinearSystem(np.eye(2), np.eye(2), noise=prior, C=C, sensor_noise=noise)
    if maker == "steady":
        controller, step = sl.OutputFeedback(system, sl.GaussianPolicy(0, K=np.eye(2))), []
        prior = sl.steady_kalman(system).predicted_cov
    elif maker == "lqg":
        controller, step = sl.lqg(system, np.eye(2), np.eye(2), sl.FiniteHorizon(3), cov=prior).controller, [0]
    else:
        route = sl.plan(system, sl.quadratic(np.eye(2)), sl.FiniteHorizon(3), [0, 0], R=np.eye(2), cov=prior)
        controller, step = route.controller, [0]
    exported = [build(controller, tmp_path, target) for target in ("numpy", "c", "c32")]
    for seen in ([1], [0, 2], [1, 2], [0, 1], [2]):
        y = np.full(3, np.nan)
        y[seen] = np.array([1.0, 1, -2])[seen]
        estimate = prior @ C[seen].T @ np.linalg.pinv((C @ prior @ C.T + noise)[np.ix_(seen, seen)]) @ y[seen]
        u = controller.policy(estimate, *step)
        close(controller.step([0, 0], y, *step), [u, estimate + u])
        for call in exported:
            close(call("step", [0, 0], y, *step), [*u, *(estimate + u)], 1e-5)
