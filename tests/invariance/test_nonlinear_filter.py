"""Nonlinear filters, against a textbook assumed-density filter whose moments come from product quadrature."""

import itertools
import pickle

import numpy as np
import pytest
import sympy
from scipy import stats
from sympy import atan2, cos, pi, sin, sqrt

import symlmg as sl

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
