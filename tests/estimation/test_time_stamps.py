"""Readings at irregular, repeated and jittered times."""

from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.linalg
import sympy

import symlmg as sl

from ..helpers import close


def test_resampling_names_what_is_wrong_with_a_column():
    with pytest.raises(sl.InputError, match="times holds the text '#N/A'"):
        sl.resampled(np.array(["0.1", "#N/A"], object), [1, 2], 0.1)
    with pytest.raises(sl.InputError, match="to_numeric"):
        sl.resampled(np.array(["0.1", "0.2"], object), [1, 2], 0.1)
    with pytest.raises(sl.InputError, match="no readings"):
        sl.resampled([0, 0.1], [np.nan, np.nan], 0.1)


def test_resampling_moves_no_reading_by_more_than_jitter():
    close(sl.resampled(1_700_000_000_000_000_001 + np.array([0, 100, 300]), [1, 2, 3], 100)[[0, 1, 3]], [1, 2, 3])
    close(sl.resampled([0, 0.102, 0.197, 0.305], [1, 2, 3, 4], 0.1), [1, 2, 3, 4])
    with pytest.raises(sl.InputError, match=r"multiples of 0\.104"):
        sl.resampled(0.104 * np.arange(5), np.arange(5), 0.1)
    with pytest.raises(sl.InputError, match="fall on one step"):
        sl.resampled([0, 0.01, 0.1], [1, 2, 3], 0.1)
    with pytest.raises(sl.LimitError, match="larger dt"):
        sl.resampled([0, 1e300], [1, 2], 1e-300)


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_readings_with_dates(zone):
    times = pd.date_range("2020", periods=4, freq="100ms", tz=zone)[[3, 0, 1]]
    for stamps in (times, pd.Series(times), times.to_numpy("datetime64[ns]"), times - times[1]):
        for dt in (0.1, pd.Timedelta("100ms"), np.timedelta64(100, "ms")):
            np.testing.assert_array_equal(sl.resampled(stamps, [7, 5, 6], dt), [5, 6, np.nan, 7])


def test_rows_on_one_step_are_joined_only_where_nothing_is_lost():
    np.testing.assert_array_equal(
        sl.resampled([0, 0, 1, 1, 1.1], [[1, np.nan], [np.nan, 2], [3, np.nan], [3, np.nan], [np.nan, 4]], 1),
        [[1, 2], [3, 4]],
    )
    times, values = [1.4, 0, 0, 0.7], [8, 1, 2, 4]
    for repeats, expected in (("mean", [1.5, 6]), ("first", [1, 4]), ("last", [2, 8])):
        close(sl.resampled(times, values, 1, jitter=0.5, repeats=repeats), expected)
    with pytest.raises(sl.InputError, match=r"more than once.*time_steps"):
        sl.resampled(times, values, 1, jitter=0.5)
    with pytest.raises(sl.InputError, match=r"jitter=0\.5"):
        sl.resampled(times, values, 1, repeats="mean")


def test_steps_between_dates_of_every_kind():
    """The clocks go forward between the last two."""
    zoned = pd.DatetimeIndex(["2021-03-28 00:30"] * 2 + ["2021-03-28 01:30", "2021-03-28 03:30"], tz="Europe/Paris")
    naive, mixed = zoned.tz_convert(None), [*zoned[:3], zoned[3].tz_convert("Asia/Tokyo")]
    forms = [zoned, pd.Series(zoned), list(zoned), zoned.to_pydatetime(), mixed, naive, list(naive.to_numpy())]
    for times in (
        *forms,
        list(naive.to_pydatetime()),
        naive - naive[0],
        list(naive - naive[0]),
        naive.to_period("min"),
    ):
        np.testing.assert_array_equal(sl.time_steps(times), [0, 3600, 3600])
    close(sl.time_steps([date(2020, 2, 28), date(2020, 3, 1)]), [2 * 86400])
    close(sl.time_steps([zoned[0], zoned[0] + pd.Timedelta(3, "ns")]) * 1e9, [3])
    close(sl.time_steps(1_700_000_000_000_000_001 + np.array([0, 3])), [3])


@pytest.mark.parametrize(
    ("times", "words"),
    [
        ([0, 2, 1], "goes back"),
        ([datetime(2020, 1, 1), pd.Timestamp("2020-01-02", tz="UTC")], "time zone"),
        ([datetime(2020, 1, 1), 3], "mixes"),
        (pd.to_datetime(["2020", None]), "NaT"),
    ],
)
def test_bad_stamps(times, words):
    with pytest.raises(sl.InputError, match=words):
        sl.time_steps(times)


def test_one_length_for_each_step():
    A, B, W, lengths = (
        np.array([[0, 1], [-2, -30.0]]),
        np.array([[0], [1.0]]),
        np.diag([0.1, 2]),
        [0.3, 0, 1e-9, 5, 0.3],
    )
    for dt in (lengths, pd.to_timedelta(lengths, unit="s")):
        system = sl.LinearSystem.from_continuous(A, B, dt, noise=W, drift=[0, 2])
        for t, h in enumerate(lengths):
            flow = scipy.linalg.expm(np.block([[A, B], [np.zeros((1, 3))]]) * h)
            noise = scipy.integrate.quad_vec(lambda s: (E := scipy.linalg.expm(A * s)) @ W @ E.T, 0, h)[0]
            close(np.hstack([system.A[t], system.B[t]]), flow[:2])
            close(system.drift[t], 2 * flow[:2, 2])
            np.testing.assert_allclose(system.noise[t], noise, rtol=1e-7)
    close(sl.LinearSystem.from_continuous(0, 1, timedelta(milliseconds=20)).B, [[0.02]])
    with pytest.raises(sl.InputError, match="sort the readings"):
        sl.LinearSystem.from_continuous(A, B, [1, -1])


def test_lengths_may_be_symbols():
    a, h = sympy.symbols("a h", positive=True)
    system = sl.LinearSystem.from_continuous(-a, 1, [h, 0, 2], noise=1)
    assert list(system.A.ravel()) == [sympy.exp(-a * h), 1, sympy.exp(-2 * a)]
    close(system.subs({a: 0.5, h: 1}).noise.ravel(), 1 - np.exp([-1, 0, -2]))
