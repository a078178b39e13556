"""Infinite priors, correlated noises, batches, frames and forecasts, against dense conditioning."""

import pickle
import runpy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import sympy
from flint import fmpq

import symlmg as sl

from ..helpers import close
from .observed import floats, identity, plant, posterior

N, P, STEPS = 3, 2, 6
TRACK = sl.LinearSystem([[1, 1], [0, 1]], [0, 1], noise=np.diag([0.3, 0.1]), C=[1, 0], sensor_noise=0.5)
FLAT = {"mean": [0, 0], "cov": np.inf}


@pytest.mark.parametrize("smooth", [False, True])
def test_an_infinite_prior_is_the_limit_of_wide_ones(smooth, stage):
    for seed in [*range(8 if stage == "numpy" else 50), 165, 175]:
        rng, estimate = np.random.default_rng(seed), sl.kalman_smoother if smooth else sl.kalman_filter
        is_open, units = rng.random(N) < 0.7, np.array([fmpq(10) ** int(k) for k in rng.integers(-6, 6, N)])
        made = replace(plant(seed, N, P, STEPS), H=identity(P) / 3).in_basis(identity(N) * units)
        wide, wider = (
            posterior(replace(made, P=identity(N) * np.where(is_open, fmpq(10**k), units)), smooth=smooth)
            for k in (40, 41)
        )
        units = floats(units)
        found = estimate(
            made.system(), made.readings(), mean=floats(made.mean), cov=np.where(is_open, np.inf, units**2)
        )
        closed = np.diagonal(wide[1], axis1=1, axis2=2) < 1e40
        assert (np.isfinite(np.diagonal(found.cov, axis1=1, axis2=2)) == closed).all()
        both = closed[:, None] & closed[..., None]
        close((found.mean / units)[closed], (wide[0] / units)[closed], 1e-8)
        close((found.cov / np.outer(units, units))[both], (wide[1] / np.outer(units, units))[both], 1e-8)
        # Each direction that the readings close costs the logarithm of the prior's deviation.
        close(found.log_likelihood, wide[2] + 40 * (wide[2] - wider[2]), 1e-8)


def test_the_diffuse_likelihood_is_that_of_statsmodels():
    y = np.random.default_rng(0).normal(size=60).cumsum()
    y[[0, 3, 20]] = np.nan
    model = pytest.importorskip("statsmodels.tsa.api").UnobservedComponents(
        y, "lltrend", seasonal=12, use_exact_diffuse=True
    )
    expected, G = model.smooth([1, 0.3, 0.02, 0.1], cov_type="none"), model["selection"]
    system = sl.LinearSystem(model["transition"], noise=G @ model["state_cov"] @ G.T, C=model["design"], sensor_noise=1)
    found = sl.kalman_smoother(system, y, mean=np.zeros(13), cov=np.inf)
    close(found.mean, expected.smoothed_state.T, 1e-8)
    close(found.cov, expected.smoothed_state_cov.T, 1e-8)
    close(found.log_likelihood, expected.llf)
    close(found.innovations[30:, 0], expected.forecasts_error[0, 30:], 1e-8)
    close(found.innovation_cov[30:], expected.forecasts_error_cov.T[30:], 1e-8)
    ahead, theirs = found.forecast(5), expected.get_forecast(5)
    close([ahead.readings[:, 0], ahead.readings_cov[:, 0, 0]], [theirs.predicted_mean, theirs.var_pred_mean])


@pytest.mark.parametrize("field", ["float64", "exact", 30])
def test_an_infinite_prior_in_every_field_and_form(field):
    for cov in (np.inf, [sympy.oo] * 2, [[np.inf, np.nan], [np.nan, np.inf]]):
        found = sl.kalman_filter(TRACK, [1, 4], mean=[7, 7], cov=cov, field=field)
        np.testing.assert_allclose(floats(found.cov), [[[0.5, 0], [0, np.inf]], [[0.5, 0.5], [0.5, 1.4]]], atol=1e-15)
        close(floats(found.mean).reshape(2, 2), [[1, 7], [4, 3]])
        close(float(found.log_likelihood), -np.log(2 * np.pi))
    belief = sl.kalman_belief(TRACK, **FLAT, field=field).update(1)
    assert floats(belief.cov)[1, 1] == np.inf
    belief = pickle.loads(pickle.dumps(belief)).predict().update(4)
    close([*floats(belief.cov).flat, float(belief.log_likelihood)], [0.5, 0.5, 0.5, 1.4, -np.log(2 * np.pi)])
    with pytest.raises(sl.InputError, match="diagonal only"):
        sl.kalman_filter(TRACK, [1], mean=[0, 0], cov=np.full((2, 2), np.inf))


def test_an_infinite_prior_with_symbols():
    w, v = sympy.symbols("w v", positive=True)
    system = sl.LinearSystem(1, noise=w, C=1, sensor_noise=v)
    found = sl.kalman_filter(system, [1, 4], mean=0, cov=sympy.oo)
    belief = sl.kalman_belief(system, mean=0, cov=np.inf).update(1).predict().update(4)
    assert found.cov[1][0] == belief.cov[0] == v * (v + w) / (2 * v + w)
    assert found.free_symbols == belief.free_symbols == {w, v}
    close([floats(found.subs({w: 1, v: 1}).mean).flat[1], floats(belief.subs({w: 1, v: 1}).mean).item()], [3, 3])


def test_an_infinite_variance_does_not_decay():
    found = sl.kalman_filter(
        sl.LinearSystem(0.1, noise=1, C=1, sensor_noise=2), [np.nan] * 90 + [5], mean=0, cov=np.inf
    )
    assert np.isinf(found.cov[:-1]).all()
    close(
        [found.mean[-1, 0], found.cov[-1, 0, 0], found.log_likelihood], [5, 2, 90 * np.log(10) - np.log(2 * np.pi) / 2]
    )


@pytest.mark.parametrize("sensor_noise", [0, 1e-3])
@pytest.mark.parametrize("cov", [1e17, 1e40, np.inf])
def test_a_direction_that_no_sensor_sees(cov, sensor_noise):
    """A cycle has the frequency of the seasons, so the two are never told apart. The trend is still known."""
    A = scipy.linalg.block_diag([[1, 1], [0, 1]], [[-1, -1, -1], [1, 0, 0], [0, 1, 0]], [[0, 1], [-1, 0]])
    W, C = np.diag([0, 200, 2, 0, 0, 2, 2]), np.array([1, 0, 1, 0, 0, 1, 0])
    system, y = sl.LinearSystem(A, noise=W / 1e4, C=C, sensor_noise=sensor_noise), np.arange(200) ** 2 % 7
    found = sl.kalman_filter(system, y, mean=np.zeros(7), cov=cov)
    mean, exact = np.zeros(7, int), identity(7) * int(min(cov, 1e60))
    for t in range(40):
        gain = exact @ C / (C @ exact @ C + fmpq(int(sensor_noise * 1000), 1000))
        mean, exact = mean + gain * (int(y[t]) - C @ mean), exact - np.outer(gain, C @ exact)
        if t > 4:
            known = slice(2 if np.isinf(cov) else 7)
            deviations = np.sqrt(floats(exact).diagonal())
            assert (abs(found.mean[t] - floats(mean)) <= 1e-7 * deviations).all()
            assert (abs(found.cov[t] - floats(exact)) <= 1e-8 * np.outer(deviations, deviations))[known, known].all()
        mean, exact = A @ mean, A @ exact @ A.T + W * identity(7) / 10**4
    assert (found.cov[-1].diagonal()[2:] >= cov / 4).all()


def test_the_information_filter_keeps_a_reading_beside_a_huge_prediction():
    system = sl.LinearSystem(2, noise=1, C=1, sensor_noise=1)
    close(sl.information_filter(system, [1] + [np.nan] * 100 + [5, 16]).mean[-2:, 0], [5, 15])


def test_a_wide_prior_leaves_an_unseen_difference_alone():
    system, y = sl.LinearSystem(np.eye(2), noise=1, C=[1, 1], sensor_noise=1), np.arange(30) % 7
    for estimate in (sl.kalman_filter, sl.kalman_smoother):
        close(*estimate(system, y, mean=[0, 0], cov=1e17).mean.T)


def test_an_exported_filter_keeps_a_reading_beside_a_huge_prediction(tmp_path):
    sl.export(sl.LinearSystem(2, noise=1, C=1, sensor_noise=1), tmp_path / "made.py")
    made = runpy.run_path(str(tmp_path / "made.py"))
    close(made["update"](np.array([2.0**100]), np.array([[2.0**200]]), np.array([5.0]))[0], [5])


def correlated(seed, rank):
    """A system, readings with gaps, and the smoothed means, covariances and likelihood from one dense Gaussian."""
    rng = np.random.default_rng(seed)
    A, C, G = rng.normal(size=(2, 2)) / 2, rng.normal(size=(2, 2)), rng.normal(size=(4, rank))
    joint = G @ G.T
    system = sl.LinearSystem(A, noise=joint[:2, :2], C=C, sensor_noise=joint[2:, 2:], cross_noise=joint[:2, 2:])
    states, readings = [np.eye(2, 2 + rank * STEPS)], []
    for t in range(STEPS):
        noises = G @ np.eye(rank, 2 + rank * STEPS, 2 + rank * t)
        readings.append(C @ states[-1] + noises[2:])
        states.append(A @ states[-1] + noises[:2])
    y, seen = rng.normal(size=(STEPS, 2)), rng.random((STEPS, 2)) < 0.75
    X, Y = np.array(states[:-1]), np.array(readings)[seen]
    weights, S = np.linalg.pinv(Y), Y @ Y.T
    likelihood = -(np.linalg.slogdet(2 * np.pi * S)[1] + y[seen] @ np.linalg.solve(S, y[seen])) / 2
    return system, np.where(seen, y, np.nan), X @ weights @ y[seen], (X - X @ weights @ Y) @ X.mT, likelihood


@pytest.mark.parametrize("rank", [2, 4])
def test_correlated_noises(rank):
    for seed in range(3):
        (system, y, mean, cov, likelihood), prior = correlated(seed, rank), {"mean": [0, 0], "cov": 1}
        varying = replace(system, sensor_noise=np.tile(system.sensor_noise, (STEPS, 1, 1)))
        for model in (system, varying):
            found = sl.kalman_smoother(model, y, **prior)
            for part, expected in zip((found.mean, found.cov, found.log_likelihood), (mean, cov, likelihood)):
                close(part, expected, 1e-8)
        close(sl.information_filter(system, y, information=1).mean[-1], mean[-1], 1e-8)
        belief = sl.kalman_belief(system, **prior).update(y[0])
        for reading in y[1:]:
            belief = belief.predict().update([reading[0], np.nan]).update([np.nan, reading[1]])
        close([*belief.mean, belief.log_likelihood], [*mean[-1], likelihood], 1e-8)
        A, C, V, S = system.A, system.C, system.sensor_noise, system.cross_noise
        steady, predicted = sl.steady_kalman(system), scipy.linalg.solve_discrete_are(A.T, C.T, system.noise, V, s=S)
        close(steady.predicted_cov, predicted, 1e-7)
        close(steady.predictor_gain @ (C @ predicted @ C.T + V), A @ predicted @ C.T + S, 1e-7)


def test_correlated_noises_are_refused_where_they_are_not_honoured(tmp_path):
    plain = sl.LinearSystem(1, 1, noise=1, C=1, sensor_noise=1, cross_noise=0)
    system, controller = replace(plain, cross_noise=0.5), sl.lqg(plain, 1, 1, sl.AverageCost()).controller
    for call in (
        lambda: sl.lqg(system, 1, 1, sl.AverageCost()),
        lambda: sl.plan(system, sl.quadratic(1), sl.FiniteHorizon(2), 0, R=1),
        lambda: sl.OutputFeedback(system, controller.policy),
        lambda: sl.simulate(system, controller, 0, 2),
        lambda: sl.export(system, tmp_path / "made.py"),
        lambda: sl.kalman_dual(system),
        lambda: sl.kalman_belief(system, mean=0, cov=1).update(1).update(1),
        lambda: replace(system, cross_noise=2),
    ):
        with pytest.raises(sl.InputError, match="cross_noise"):
            call()


@pytest.mark.parametrize("estimate", [sl.kalman_filter, sl.kalman_smoother])
@pytest.mark.parametrize("gaps", ["none", "shared", "own", "twins"])
def test_a_batch_is_its_series_side_by_side(estimate, gaps, stage):
    rng, made = np.random.default_rng(0), replace(plant(1, N, P, STEPS), H=identity(P))
    y, means, controls = rng.normal(size=(STEPS, 11, P)), rng.normal(size=(11, N)), rng.normal(size=(STEPS, 11, 1))
    controls[-1] = np.nan
    if gaps == "twins":
        made = replace(made, G=identity(N), H=0 * made.H).with_sensors([0, 0])
        y[:, :10, 1] = y[:, :10, 0]
    elif gaps != "none":
        y[np.broadcast_to(rng.random((STEPS, 11 if gaps == "own" else 1, P)) < 0.3, y.shape)] = np.nan
    system = made.system(B=np.ones(N))
    batch = estimate(system, y, mean=means, cov=1, controls=controls)
    for i in (0, 7, 10):
        single = estimate(system, y[:, i], mean=means[i], cov=1, controls=controls[:, i])
        for name in ("mean", "cov", "innovations", "innovation_cov"):
            np.testing.assert_allclose(getattr(batch, name)[:, i], getattr(single, name), atol=1e-12)
        assert batch.log_likelihood[i] == pytest.approx(single.log_likelihood)
    assert np.isinf(batch.log_likelihood).tolist() == [False] * 10 + [gaps == "twins"]
    close(batch.forecast(2, controls=[1, 2]).mean[:, 10], single.forecast(2, controls=[1, 2]).mean)


def test_predictions_and_forecasts():
    y, controls = [1, np.nan, 4], [1, 2]
    found = sl.kalman_filter(TRACK, y, mean=[0, 1], cov=1, controls=controls)
    A, ahead = TRACK.A, found.forecast(1, controls=[3])
    close([*found.predicted.mean, *ahead.mean], [[0, 1], *(found.mean @ A.T + [[0, 1], [0, 2], [0, 3]])])
    close([*found.predicted.cov, *ahead.cov], [np.eye(2), *(A @ found.cov @ A.T + TRACK.noise)])
    e, S = found.innovations[::2, 0], found.innovation_cov[::2, 0, 0]
    close(-(np.log(2 * np.pi * S) + e * e / S).sum() / 2, found.log_likelihood)
    assert np.isnan(found.innovations[1]).all()
    exact = sl.kalman_filter(TRACK, y, mean=[0, 1], cov=1, controls=controls, field="exact")
    np.testing.assert_allclose(floats(exact.innovations)[..., 0], found.innovations)
    close(floats(exact.forecast(1, controls=[3]).cov), ahead.cov)
    with pytest.raises(sl.InputError, match="needs them too"):
        found.forecast(1)
    with pytest.raises(sl.InputError, match="controls holds nan"):
        sl.kalman_filter(TRACK, y, **FLAT, controls=[np.nan, 1, 2])


def test_frames_keep_their_index():
    for index in (pd.date_range("2020", periods=8, freq=freq, tz="UTC") for freq in ("MS", "B")):
        y = pd.DataFrame({"range": np.arange(8.0) ** 2}, index).astype("Float64").mask(np.arange(8)[:, None] == 2)
        found, plain = (sl.kalman_smoother(TRACK, data, **FLAT) for data in (y, y.to_numpy(float, na_value=np.nan)))
        expected = pd.DataFrame(plain.mean, index, ["x", "v"])
        pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(found)).to_frame(columns=["x", "v"]), expected)
        assert list(found.to_frame("innovations")) == ["range"]
        close(found.to_frame("std") ** 2, plain.cov.diagonal(0, 1, 2))
    for rows, words in (([0, 1, 3], "resampled"), ([1, 0, 2], "goes back"), ([0, 0, 1], "time_steps")):
        with pytest.raises(sl.InputError, match=words):
            sl.kalman_filter(TRACK, y.iloc[rows], **FLAT)
    with pytest.raises(sl.InputError, match="different indexes"):
        sl.kalman_filter(TRACK, y, **FLAT, controls=y.fillna(0)[::-1])
    uneven = y.iloc[[0, 0, 1, 3]]
    walk = sl.LinearSystem.from_continuous(0, None, sl.time_steps(uneven.index), noise=1e-5, C=1, sensor_noise=1)
    assert sl.kalman_filter(walk, uneven, mean=0, cov=np.inf).to_frame().index.equals(uneven.index)
