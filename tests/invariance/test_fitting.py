"""``fit_cost`` gives one answer however the same recording is held."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats

import symlmg as sl

from ..helpers import close

WALK = np.random.default_rng(0).normal(size=300)
KEPT = np.arange(300) % 10 < 6
DATES = pd.date_range("2025-03-30", periods=300, freq="30s")


def weight(trajectories, **options):
    passive, features = sl.GaussianPolicy(4), [sl.quadratic(1)]
    return sl.fit_cost(sl.LinearSystem(1, 1), trajectories, features=features, passive=passive, **options).weights[0]


FRAMES = {
    "dates": pd.DataFrame({"time": DATES, "x": WALK}),
    "a zone whose clocks change": pd.DataFrame({"time": DATES.tz_localize("UTC").tz_convert("CET"), "x": WALK}),
    "dates under another name": pd.DataFrame({"stamp": DATES, "x": WALK}),
    "an index of dates": pd.DataFrame({"x": WALK}, index=DATES),
    "a named index": pd.DataFrame({"x": WALK}, index=DATES.rename("stamp")),
    "an index and a column": pd.DataFrame({"time": DATES, "x": WALK}).set_index("time", drop=False),
    "durations": pd.DataFrame({"x": WALK}, index=DATES - DATES[0]),
    "periods": pd.DataFrame({"x": WALK}, index=pd.period_range("2000-01", periods=300, freq="M")),
    "nanoseconds": pd.DataFrame({"t": 2**60 + np.arange(300), "x": WALK}),
    "row numbers": pd.DataFrame({"x": WALK}),
}


@pytest.mark.parametrize("form", FRAMES)
def test_lost_rows_are_gaps(form):
    close(weight(FRAMES[form][KEPT]), weight(np.where(KEPT, WALK, np.nan)))


def test_the_step_is_that_of_all_trials():
    frame = pd.DataFrame({"trial": np.arange(300) // 100, "time": np.arange(300.0), "x": WALK})
    sparse_last_trial = frame[(frame.trial < 2) | (frame.time % 2 == 0)]
    close(weight(sparse_last_trial, held_out=0), weight([WALK[:100], WALK[100:200]], held_out=0))


def test_arguments_for_frames_are_honoured_or_refused():
    with pytest.raises(sl.InputError, match="not a data frame"):
        weight(WALK, time="t")
    with pytest.raises(sl.InputError, match="empty cell"):
        weight(pd.DataFrame({"trial": np.where(KEPT, 1, np.nan), "x": WALK}))


@pytest.mark.parametrize("seed", range(3))
def test_other_units_and_origins(seed, stage):
    rng = np.random.default_rng(seed)
    B = rng.normal(size=(2, 2)) + 2 * np.eye(2)
    states = rng.normal(size=(120, 2)) @ B.T / 2

    def fitted(units, origin, sizes):
        system = sl.LinearSystem(np.eye(2), units[:, None] * B)
        features = [sl.quadratic(sizes[i] / units[i] ** 2, center=origin[i], on=[i], dim=2) for i in range(2)]
        fit = sl.fit_cost(system, states * units + origin, features=features)
        return np.r_[fit.weights * sizes, fit.standard_errors * sizes]

    units = np.array([1e9, 1e-9])[:: 1 if seed % 2 else -1]
    expected = fitted(np.ones(2), np.zeros(2), np.ones(2))
    close(fitted(units, 1e4 * units, np.array([1e12, 1e-12])), expected, 1e-7)


@pytest.mark.parametrize(("m", "noise"), [(1, 1e-6), (1, 0.3), (1, 2), (2, 0.3), (3, 0.3)])
def test_noise_in_the_plant_is_not_taken_for_control(m, noise):
    """Under the value ``theta |x|^2 / 2`` the next state is ``N(x / (1 + theta), 1 / (1 + theta) + noise)``."""
    rng, states = np.random.default_rng(m), [np.ones((20, m))]
    for _ in range(30):
        states.append(states[-1] / 2 + np.sqrt(0.5 + noise) * rng.normal(size=(20, m)))
    x, following = np.array(states[:-1]), np.array(states[1:])

    def minus_log_likelihood(theta):
        return -scipy.stats.norm.logpdf(following, x / (1 + theta), np.sqrt(1 / (1 + theta) + noise)).sum()

    best = scipy.optimize.minimize_scalar(minus_log_likelihood, bounds=(0, 9), options={"xatol": 1e-8}).x
    curvature = np.dot([1, -2, 1], [minus_log_likelihood(best + h) for h in (-1e-3, 0, 1e-3)]) / 1e-6
    system = sl.LinearSystem(np.eye(m), np.eye(m), noise=noise)
    fit = sl.fit_cost(system, list(np.swapaxes(states, 0, 1)), features=sl.quadratic(np.eye(m)), held_out=0)
    close([fit.weights[0], fit.standard_errors[0]], [best, curvature**-0.5], 1e-3 if m < 3 else 0.03)


def test_placed_features_on_a_noisy_plant():
    system = sl.LinearSystem(1, 1, noise=0.5)
    runs = sl.simulate(system, sl.GaussianPolicy(0.5, K=0.5), 2, 20, rollouts=30, sample=True, rng=0)
    fit = sl.fit_cost(system, list(runs.states.swapaxes(0, 1)), features=3)
    close(fit.policy.mean([-1, 0, 1])[:, 0], [0.5, 0, -0.5], 0.15)
