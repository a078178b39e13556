"""Readings keep their digits beside a huge prediction, and recordings are matched by name."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import symlmg as sl

from ..exporting.targets import build

PRIOR = {"mean": 0, "cov": 1}


def test_an_unstable_mode_runs_through_a_long_gap():
    system, y = sl.LinearSystem(2, noise=1, C=1, sensor_noise=1), [1] + [np.nan] * 100 + [5, 16]
    mean, variance, means = Fraction(0), Fraction(1), []
    belief = sl.kalman_belief(system, **PRIOR)
    for reading in y:
        if not np.isnan(reading):
            mean, variance = (mean + variance * reading) / (variance + 1), variance / (variance + 1)
        means.append(float(mean))
        belief = belief.update(reading)
        assert belief.mean[0] == pytest.approx(means[-1], rel=1e-12)
        mean, variance, belief = 2 * mean, 4 * variance + 1, belief.predict()
    np.testing.assert_allclose(sl.kalman_filter(system, y, **PRIOR).mean[:, 0], means, rtol=1e-12)
    # So long after the first reading, each state is half the next.
    np.testing.assert_allclose(sl.kalman_smoother(system, y, **PRIOR).mean[-4:, 0], [1.75, 3.5, 7, 15], rtol=1e-12)


def test_a_wide_prior_with_a_far_mean():
    system = sl.LinearSystem(1, C=[1, 1], sensor_noise=1)
    assert sl.kalman_filter(system, [[1, 2]], mean=1e20, cov=1e60).mean[0, 0] == pytest.approx(1.5)
    with pytest.raises(sl.LimitError, match="field="):
        sl.kalman_filter(system, np.ones((100_000, 2)), mean=1e20, cov=1e60)


def test_frames_are_matched_by_column_name():
    trials = list(np.random.default_rng(0).normal(size=(4, 20, 2)) / 2)
    frames = [pd.DataFrame(trial, columns=["x", "y"]) for trial in trials]
    frames[1] = frames[1][["y", "x"]]
    system, features = sl.LinearSystem(0.9 * np.eye(2), np.eye(2)), [sl.gaussian([1, 0], cov=1)]
    by_name, plain = (sl.fit_cost(system, data, features=features).weights for data in (frames, trials))
    np.testing.assert_allclose(by_name, plain)
    with pytest.raises(sl.InputError, match="name its columns"):
        sl.fit_cost(system, frames[0].assign(time=range(20)), features=features, controls=trials)


def test_what_cannot_be_computed_is_refused(tmp_path):
    with pytest.raises(sl.InputError, match="u is None"):
        sl.LinearSystem(1, 1).step(1, None)
    with pytest.raises(sl.InputError, match="cannot hold"):
        sl.export(sl.LinearSystem(1, C=1, sensor_noise=1e-40), tmp_path / "made.c", dtype="float32")


def test_a_games_policy_behind_an_estimator():
    system = sl.LinearSystem(1, 1, noise=1, C=1, sensor_noise=1)
    policy = sl.solve_lmg(system, -sl.gaussian(0, cov=1), sl.FiniteHorizon(2)).policy
    u, _ = sl.OutputFeedback(system, policy, 0.5).step([0], [1], 0)
    np.testing.assert_allclose(u, np.ravel(policy([0.5], 0)))


def test_an_exported_value_about_a_far_reference(tmp_path):
    system, far = sl.LinearSystem([[0, 1], [0, 1]], [0, 1]), 2.0**30
    solution = sl.lqr(system, np.diag([1, 0]), 1, sl.Discounted(0.875), reference=[far, 0])
    near = sl.lqr(system, np.diag([1, 0]), 1, sl.Discounted(0.875))
    found = build(solution, tmp_path, "numpy")("value", np.array([far + 1, far + 2]))
    np.testing.assert_allclose(found, near.value([1, 2]), rtol=1e-5)
