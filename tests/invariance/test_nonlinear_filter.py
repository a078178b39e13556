"""Nonlinear filters, against a textbook assumed-density filter whose moments come from product quadrature."""

import itertools
import pickle
import subprocess

import numpy as np
import pytest
import sympy
from scipy import stats
from sympy import atan2, cos, pi, sin, sqrt

import symlmg as sl

from ..exporting.targets import build
from ..helpers import close

STATE, CONTROL = sympy.symbols("x y heading speed", real=True), sympy.symbols("push turn", real=True)
(X, Y, HEADING, SPEED), (PUSH, TURN) = STATE, CONTROL
RATE = [SPEED * cos(HEADING), SPEED * sin(HEADING), TURN, PUSH]
EAST = sympy.Symbol("east")
START, PRIOR = np.array([1, -2, 3.0, 1.5]), np.diag([0.1, 0.1, 0.5, 0.05]) + 0.01
STEPS = 25
CONTROLS = np.random.default_rng(0).normal(size=(STEPS - 1, 2))


def car(sensors, sensor_noise, **options):
    noise = np.diag([2e-3, 2e-3, 2e-2, 2e-2])
    return sl.NonlinearSystem.from_continuous(
        RATE, STATE, CONTROL, 0.1, method="euler", noise=noise, sensors=sensors, sensor_noise=sensor_noise, **options
    )


#: In the closed class, with a compass; and seen from a beacon, across the bearing's jump.
EXACT = car([X + 0.1 * sin(Y), Y * SPEED, HEADING], np.diag([0.05, 0.1, 0.02]) + 0.005)
BEACON = car([sqrt((X - EAST) ** 2 + (Y + 2) ** 2), atan2(Y + 2, X - EAST)], np.diag([0.01, 1e-3]))
STEERING = sl.GaussianPolicy(0, K=[[0, 0, 0, 1], [0.1, 0, 0.5, 0]], k=[-1, -1.5])


def wrapped(angle):
    return np.angle(np.exp(1j * angle))


def recorded(system, angles, seed=1):
    rng = np.random.default_rng(seed)
    states = sl.simulate(system, lambda x, t: CONTROLS[t], START, STEPS - 1, rng=rng).states
    y = system.readings(states, rng=rng)
    y[:, angles] = wrapped(y[:, angles])
    y[3], y[7, 0], y[8, 1] = np.nan, np.nan, np.nan
    return y


def textbook(system, y, angles, count=9):
    """Filtered and smoothed means and covariances, and the log-likelihood."""
    line, weights = np.polynomial.hermite_e.hermegauss(count)
    picks = np.array(list(itertools.product(range(count), repeat=4)))
    nodes, weights = line[picks], (weights / weights.sum())[picks].prod(axis=1)
    move = sympy.lambdify([STATE, CONTROL], list(system.next_state))
    read = sympy.lambdify([STATE], list(sympy.Matrix(system.sensors).subs(dict(system.values or ()))))

    def moments(function, mean, cov, angles=()):
        offsets = nodes @ np.linalg.cholesky(cov).T
        centre = np.array(function(mean))
        values = np.array(function((mean + offsets).T)).T - centre
        values[:, angles] = wrapped(values[:, angles])
        gaps = values - weights @ values
        return centre + weights @ values, (gaps.T * weights) @ gaps, (offsets.T * weights) @ gaps

    mean, cov, total, filtered, links = START, PRIOR, 0, [], []
    for t, reading in enumerate(y):
        if t:
            mean, cov, cross = moments(lambda x, t=t: move(x, CONTROLS[t - 1]), mean, cov, [])
            cov = cov + system.noise
            links.append((mean, cov, cross @ np.linalg.inv(cov)))
        if (seen := reading == reading).any():
            expected, spread, cross = moments(read, mean, cov, [i for i in angles if system.sensors[i] != HEADING])
            miss = reading - expected
            miss[angles] = wrapped(miss[angles])
            spread = (spread + system.sensor_noise)[np.ix_(seen, seen)]
            gain = cross[:, seen] @ np.linalg.inv(spread)
            mean, cov = mean + gain @ miss[seen], cov - gain @ spread @ gain.T
            total += stats.multivariate_normal.logpdf(miss[seen], cov=spread)
        filtered.append((mean, cov))
    smoothed = [filtered[-1]]
    for (mean, cov), (ahead, ahead_cov, gain) in zip(filtered[-2::-1], links[::-1]):
        later, later_cov = smoothed[0]
        smoothed.insert(0, (mean + gain @ (later - ahead), cov + gain @ (later_cov - ahead_cov) @ gain.T))
    return *map(np.array, zip(*filtered)), *map(np.array, zip(*smoothed)), total


CASES = {"exact": (EXACT, [2], 1e-8), "cubature": (BEACON.subs({EAST: 9}), [1], 1e-4)}


@pytest.mark.parametrize("case", CASES)
def test_filter_smoother_and_belief_match_the_textbook(case):
    system, angles, tolerance = CASES[case]
    y = recorded(system, angles)
    assert np.nanmin(y[:, angles]) < -3 and np.nanmax(y[:, angles]) > 3
    expected = textbook(system, y, angles)
    filtered, smoothed = (
        run(system, y, mean=START, cov=PRIOR, controls=CONTROLS) for run in (sl.kalman_filter, sl.kalman_smoother)
    )
    for found, truth in zip(
        (filtered.mean, filtered.cov, smoothed.mean, smoothed.cov, filtered.log_likelihood), expected
    ):
        close(found, truth, tolerance)
    assert np.nanmax(abs(filtered.innovations[:, angles])) < 2.5
    belief = sl.kalman_belief(system, mean=START, cov=PRIOR).update(y[0])
    for u, reading in zip(CONTROLS, y[1:]):
        belief = belief.predict(u).update(reading)
    belief = pickle.loads(pickle.dumps(belief))
    for name in ("mean", "cov"):
        close(getattr(belief, name), getattr(filtered, name)[-1])
    close(belief.log_likelihood, filtered.log_likelihood)
    ahead = filtered.forecast(1, controls=[[0.3, 0.1]])
    close(ahead.cov[0], system.moments(belief.mean, belief.cov, [0.3, 0.1]).cov)


def test_batches_and_a_far_origin_change_nothing():
    system = BEACON.subs({EAST: 9})
    y = np.stack([recorded(system, [1], seed) for seed in (1, 2, 3)], axis=1)
    y[12, 1], controls = np.nan, CONTROLS[:, None] * np.array([1, 0.9, 1.1])[:, None]
    batch = sl.kalman_smoother(system, y, mean=START, cov=PRIOR, controls=controls)
    shift = np.array([5e6, 0, 2000 * np.pi, 0])
    for i in range(3):
        far = BEACON.subs({EAST: 9 + shift[0]})
        one = sl.kalman_smoother(far, y[:, i], mean=START + shift, cov=PRIOR, controls=controls[:, i])
        close(one.mean - shift, batch.mean[:, i], 1e-7)
        close(one.cov, batch.cov[:, i], 1e-7)
        close(one.log_likelihood, batch.log_likelihood[i], 1e-7)


def test_a_state_that_wraps_itself_and_readings_in_degrees():
    w = sympy.Symbol("w")
    options = {"noise": np.diag([1e-3, 1e-3]), "x": [X, w], "u": []}
    plain = sl.LinearSystem([[1, 1], [0, 1]], noise=options["noise"], C=[1, 0], sensor_noise=0.01)
    wrapping = sl.NonlinearSystem(
        [sympy.Mod(X + w, 2 * pi), w], sensors=[180 * X / pi], sensor_noise=0.01 * (180 / np.pi) ** 2, **options
    )
    y = 0.7 * np.arange(40) + 0.1 * np.random.default_rng(0).normal(size=40)
    expected = sl.kalman_smoother(plain, y, mean=[0, 0.5], cov=0.1)
    found = sl.kalman_smoother(wrapping, np.degrees(y) % 360, mean=[0, 0.5], cov=0.1)
    close(wrapped(found.mean - expected.mean), np.zeros((40, 2)))
    close(found.cov, expected.cov)


LINEAR = sl.LinearSystem([[1, 0.5], [0, 0.9]], noise=np.diag([0, 0.1]), C=np.eye(2), sensor_noise=np.diag([0.2, 0.3]))
SPELLED = sl.NonlinearSystem(
    [X + 0.5 * Y, 0.9 * Y], [X, Y], [], noise=LINEAR.noise, sensors=[X, Y], sensor_noise=LINEAR.sensor_noise
)


@pytest.mark.parametrize("system", [LINEAR, SPELLED], ids=["linear", "spelled"])
@pytest.mark.parametrize("cov", [1, np.inf])
def test_a_gate_leaves_out_outliers(system, cov):
    y = np.random.default_rng(0).normal(size=(20, 2)) / 2
    spoilt, gaps = y.copy(), y.copy()
    spoilt[[5, 11], [0, 1]], gaps[[5, 11], [0, 1]] = 40, np.nan
    expected = sl.kalman_smoother(LINEAR, gaps, mean=[0, 0], cov=cov)
    found = sl.kalman_smoother(system, spoilt, mean=[0, 0], cov=cov, gate=4)
    assert (found.rejected == np.isnan(gaps)).all() and found.innovations[5, 0] > 30
    for name in ("mean", "cov", "log_likelihood"):
        close(getattr(found, name), getattr(expected, name))
    belief = sl.kalman_belief(system, mean=[0, 0], cov=cov, gate=4)
    for t, reading in enumerate(spoilt):
        belief = (belief.predict() if t else belief).update(reading)
        assert (belief.rejected == found.rejected[t]).all()
    close([*belief.mean, belief.log_likelihood], [*expected.mean[-1], expected.log_likelihood])


def test_noise_free_readings_can_be_impossible():
    system = sl.NonlinearSystem([sin(X)], [X], [], sensors=[X])
    y = np.array([0.5, np.sin(0.5), np.sin(np.sin(0.5))])
    found = sl.kalman_filter(system, y, mean=0, cov=1)
    close([*found.mean[:, 0], found.log_likelihood], [*y, stats.norm.logpdf(0.5)])
    assert sl.kalman_filter(system, y + np.array([0, 0, 1e-3]), mean=0, cov=1).log_likelihood == -np.inf
    assert sl.kalman_belief(system, mean=0, cov=1).update(0.5).predict().update(0.5).log_likelihood == -np.inf


def test_refusals():
    y, given = recorded(EXACT, [2]), {"mean": START, "cov": PRIOR, "controls": CONTROLS}
    for change, words in [({"cov": np.inf}, "not linear"), ({"controls": None}, "zeros"), ({"field": 30}, "float64")]:
        with pytest.raises(sl.InputError, match=words):
            sl.kalman_filter(EXACT, y, **given | change)
    with pytest.raises(sl.InputError, match="east"):
        sl.kalman_filter(BEACON, y[:, :2], **given)
    with pytest.raises(sl.IllPosedError, match="step 1"):
        sl.kalman_filter(sl.NonlinearSystem([X], [X], [], sensors=[sympy.log(X)]), [np.nan, 0], mean=1, cov=1)


def test_a_controller_runs_on_its_own_estimates():
    controller, y = sl.OutputFeedback(EXACT, STEERING, gate=5), recorded(EXACT, [2])
    y[5, 0], y[6, 1] = 1e3, np.inf
    carried, belief = controller.start(START, PRIOR), sl.kalman_belief(EXACT, mean=START, cov=PRIOR, gate=5)
    for reading in y[:9]:
        u, carried = controller.step(carried, reading, limits=(-0.3, 0.3))
        belief = belief.update(np.where(np.isinf(reading), np.nan, reading))
        close(u, np.clip(STEERING(belief.mean), -0.3, 0.3))
        belief = belief.predict(u)
    runs = sl.simulate(EXACT, controller, START, 60, cov=PRIOR, rollouts=200, rng=0)
    blind = sl.simulate(EXACT, lambda x, t: 0 * x[:, :2], START, 60, cov=PRIOR, rollouts=200, rng=0)
    assert runs.states[-1, :, 3].std() < blind.states[-1, :, 3].std() / 2


@pytest.mark.parametrize("target", ["numpy", "c", "c32"])
def test_exported_filters_agree(target, tmp_path):
    system = BEACON.subs({EAST: 9})
    y = recorded(system, [1])[:12]
    y[5, 0] = 30
    expected = sl.kalman_filter(system, y, mean=START, cov=PRIOR, controls=CONTROLS[:11], gate=5)
    call, mean, cov = build(sl.kalman_belief(system, mean=START, cov=1, gate=5), tmp_path, target), START, PRIOR
    for t, reading in enumerate(y):
        mean, cov = np.split(call("update", mean, cov.reshape(4, 4), np.nan_to_num(reading, nan=np.inf)), [4])
        close([*mean, *call("covariance", cov.reshape(4, 4))], [*expected.mean[t], *expected.cov[t].flat], 1e-4)
        mean, cov = np.split(call("predict", mean, cov.reshape(4, 4), CONTROLS[t]), [4])


def test_exported_controllers_parameters_and_linear_gates(tmp_path):
    controller, y = sl.OutputFeedback(BEACON, STEERING), np.array([8.1, 3.1])
    tuned = controller.subs({EAST: 9})
    u, belief = tuned.step(tuned.start(START, PRIOR), y)
    call = build(controller, tmp_path, "numpy")
    close(call("step", START, PRIOR, y, 9.0), [*u, *belief.mean, *belief.cov.flat])
    assert np.isfinite(found := call("step", START * np.nan, PRIOR, y, 9.0)).all() and not found[:2].any()
    gated = sl.kalman_belief(LINEAR, mean=[0, 0], cov=1, gate=4)
    close(build(gated, tmp_path, "numpy")("update", [0, 0], np.eye(2), [40, 1])[:2], gated.update([np.nan, 1]).mean)


def test_fixed_gains_on_a_nonlinear_system(tmp_path):
    system, gain = BEACON.subs({EAST: 9}), np.arange(8).reshape(4, 2) / 10
    controller, y = sl.OutputFeedback(system, STEERING, filter_gain=gain), np.array([8.1, -3.1])
    estimate = START + gain @ [0.1, np.pi - 3.1]
    expected = [*STEERING(estimate), *system.step(estimate, STEERING(estimate))]
    close(np.hstack(controller.step(START, y)), expected)
    close(build(controller, tmp_path, "numpy")("step", START, y), expected)


def test_jax_matches(tmp_path):
    system = sl.NonlinearSystem([X + sin(X) / 4], [X], [], noise=0.1, sensors=[atan2(1, X)], sensor_noise=0.01)
    call, belief = build(system, tmp_path, "jax"), sl.kalman_belief(system, mean=0.3, cov=0.2)
    for found, expected in [
        (call("update", [0.3], [[0.2]], [1.0]), belief.update(1)),
        (call("predict", [0.3], [[0.2]]), belief.predict()),
    ]:
        close(found, [*expected.mean, *expected.cov.flat])


CIRCLING = """
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include "car.h"
static double normal(void) { return sqrt(-2 * log(1 - drand48())) * cos(2 * M_PI * drand48()); }
int main(void) {
    double x[4] = {1, -2, 3, 1.5}, misses = 0, stated = 0;
    float mean[4] = {1, -2, 3, 1.5f}, cov[16] = {0}, next[4], next_cov[16], plain[16];
    for (long t = 0; t < 1000000; t++) {
        float u[2] = {1.5 - x[3], 0.5 + 0.03 * (x[0] * sin(x[2]) - x[1] * cos(x[2]))};
        double moved[4] = {x[3] * cos(x[2]), x[3] * sin(x[2]), u[1], u[0]};
        for (int i = 0; i < 4; i++) x[i] += 0.1 * moved[i] + sqrt(i < 2 ? 2e-4 : 2e-3) * normal();
        float y[2] = {hypot(x[0] - 9, x[1] + 2) + 0.1 * normal(), atan2(x[1] + 2, x[0] - 9) + sqrt(1e-3) * normal()};
        car_predict(mean, cov, u, next, next_cov);
        car_update(next, next_cov, y, mean, cov);
        car_covariance(cov, plain);
        if (t >= 900000) misses += pow(remainder(mean[2] - x[2], 2 * M_PI), 2), stated += plain[10];
    }
    printf("%g %g %g", misses / stated, stated / 100000, x[2]);
}
"""


def test_a_million_steps_in_float32_stay_consistent(tmp_path):
    source, _ = sl.export(BEACON.subs({EAST: 9}), tmp_path / "car.c", dtype="float32").files
    (tmp_path / "main.c").write_text(CIRCLING)
    subprocess.run(["gcc", "-O1", source, tmp_path / "main.c", "-o", tmp_path / "run", "-lm"], check=True)
    ratio, variance, heading = map(float, subprocess.check_output(tmp_path / "run").split())
    assert 0.9 < ratio < 1.1 and variance < 0.05 and heading > 1e4


@pytest.mark.parametrize("in_space", [False, True])
def test_a_range_and_its_angles_find_the_state_from_any_prior(in_space):
    """The first reading alone gives the point in polar coordinates, and its errors along and across the sight."""
    east, north, up = X - 3.3, Y + 0.7, HEADING * int(in_space)
    length = (east**2 + north**2 + up**2) ** 0.5
    sensors = [1000 * length, sympy.Mod(90 - atan2(north, east) * 180 / pi, 360), sympy.asin(up / length)]
    noise = [1e4, (0.18 / np.pi) ** 2, 1e-6][: 2 + in_space]
    system = sl.NonlinearSystem(STATE[:3], STATE[:3], [], sensors=sensors[: 2 + in_space], sensor_noise=noise)
    point, size = np.array([-36.7, -0.7, 30 * in_space]), 2 + in_space
    y, across = system.readings(point), [0.03**2 + 0.04**2, 0.04**2][not in_space :]
    for width in (1e4, 1e12):
        found = sl.kalman_filter(system, [y], mean=[0, 0, 0], cov=width, gate=5)
        belief = sl.kalman_belief(system, mean=[0, 0, 0], cov=width).update(y)
        assert abs(np.array([found.mean[0], belief.mean]) - point).max() < 1e-3
        assert np.linalg.eigvalsh(found.cov[0, :size, :size]) == pytest.approx(sorted([0.01, *across]), rel=1e-2)
    blind = sl.kalman_filter(system, [y * np.nan], mean=[0, 0, 0], cov=width)
    close(found.predicted.readings, blind.predicted.readings)


def test_bearings_alone_stay_honest_from_a_wide_prior():
    sensors, rng = (
        [atan2(Y - north, X - east) for east, north in ((0, 60), (50, -30), (-50, -30))],
        np.random.default_rng(0),
    )
    system = sl.NonlinearSystem([X, Y], [X, Y], [], noise=0.01, sensors=sensors, sensor_noise=1e-4)
    states = sl.simulate(system, lambda x, t: None, [0, 0], 40, cov=2500, rollouts=100, rng=rng).states
    found = sl.kalman_filter(system, system.readings(states, rng=rng), mean=[0, 0], cov=1e6)
    errors = (found.mean - states)[..., None]
    assert (errors.mT @ np.linalg.solve(found.cov, errors) > 30).mean() < 0.05 and np.median(abs(errors[-1])) < 0.5
