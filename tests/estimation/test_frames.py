"""Frames and stamps as people keep them: each is read as it is meant, or refused."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sympy

import symlmg as sl

WALK = sl.LinearSystem(1, noise=1, C=1, sensor_noise=1)
Y = pd.DataFrame({"level": [1.0, 2, 4]})
X, RATE = sympy.symbols("x rate")


def filtered(y, system=WALK, **options):
    return sl.kalman_filter(system, y, mean=0, cov=np.inf, **options)


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        ([Y, Y], "list of data frames"),
        (pd.concat({"north": Y, "south": Y}), "2 levels"),
        (Y.set_axis(["2024-01-03", "2024-01-02", "2024-01-01"]), "goes back"),
        (Y.set_axis(pd.to_datetime(["2024-01-01", "2024-01-02", "2024-03-01"]).date), "one length"),
        (Y.set_axis([0, 0.1, 0.5]), "one length"),
        (Y.set_axis(pd.Index([1990, 1991, 1995], name="year")), "one length"),
    ],
)
def test_rows_that_are_not_successive_steps_are_refused(y, cause):
    with pytest.raises(sl.InputError, match=cause):
        filtered(y)


def test_labels_that_say_nothing_against_the_steps():
    for y in (Y.set_axis([7, 2, 30]), pd.concat({"north": Y}), Y.set_axis(["2024-01-05", "2024-01-08", "2024-01-09"])):
        assert filtered(y).to_frame().iloc[-1, 0] == pytest.approx(25 / 8)


def test_stamps_as_text():
    assert sl.time_steps(["2024-03-31T01:30+01:00", "2024-03-31 03:30:00.5+02:00"]).tolist() == [3600.5]
    for text in ("01/02/2024", "2024-13-01", "2024-01-01 00:00:00.000000001"):
        with pytest.raises(sl.InputError, match="to_datetime"):
            sl.time_steps([text, text])


def test_a_forecast_continues_the_index():
    for index in (
        pd.date_range("2024-01-31", periods=5, freq="ME", tz="Europe/Berlin"),
        pd.period_range("2024-01", periods=5, freq="Q"),
        pd.to_timedelta(range(5), unit="s"),
        pd.RangeIndex(5),
    ):
        frame = filtered(Y.set_axis(index[:3])).forecast(2).to_frame("readings_std")
        assert frame.index.equals(index[3:])
        assert frame["level"].tolist() == pytest.approx(np.sqrt([21 / 8, 29 / 8]))
    assert filtered(np.ones((3, 2, 1))).forecast(1).to_frame().index.tolist() == [(1, 0), (1, 1)]


def test_lengths_that_lead_up_to_each_reading_are_refused():
    dt = pd.Series([0, 1, 100]).diff().fillna(0)
    for system in (
        sl.LinearSystem.from_continuous(0, None, dt, noise=1, C=1, sensor_noise=1),
        sl.NonlinearSystem.from_continuous([0], [X], [], dt, noise=1, sensors=[X], sensor_noise=1),
    ):
        with pytest.raises(sl.InputError, match="first of length zero"):
            filtered(Y, system)


def test_a_nonlinear_system_takes_one_length_for_each_step():
    times = pd.to_datetime([0, 300, 300, 1000], unit="ms", utc=True)
    y, dt = pd.Series([0.4, 0.1, 0.3, -0.5], times), sl.time_steps(times)
    system = sl.NonlinearSystem.from_continuous(
        [RATE * sympy.sin(X)], [X], [], dt, method="euler", noise=2, sensors=[X], sensor_noise=0.5, angles=[]
    )
    system = pickle.loads(pickle.dumps(system.subs({RATE: -3})))
    found, belief = sl.kalman_filter(system, y, mean=1, cov=1), sl.kalman_belief(system, mean=1, cov=1)
    (nodes, weights), mean, cov = np.polynomial.hermite_e.hermegauss(40), 1, 1
    for t, reading in enumerate(y):
        if t:
            x, belief = mean + cov**0.5 * nodes, belief.predict()
            x = x - 3 * dt[t - 1] * np.sin(x)
            mean = np.average(x, weights=weights)
            cov = np.average((x - mean) ** 2, weights=weights) + 2 * dt[t - 1]
        mean, cov, belief = mean + cov / (cov + 0.5) * (reading - mean), cov / (2 * cov + 1), belief.update(reading)
        assert [found.mean[t, 0], belief.mean[0], found.cov[t, 0, 0]] == pytest.approx([mean, mean, cov])
    with pytest.raises(sl.InputError, match="all are taken"):
        belief.predict()


def test_a_gate_that_shuts_a_sensor_out_says_so():
    with pytest.warns(UserWarning, match="sensor 0 from step 1 on") as caught:
        filtered([99, *[0] * 25], gate=4)
    assert caught[0].filename == __file__
    assert filtered([0, *[99] * 25, 0], gate=4).rejected.sum() == 25
