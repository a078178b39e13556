"""Filters against statsmodels, on its models of time series. Most have noise-free sensors and noise of low rank."""

import numpy as np
import pytest

import symlmg as sl

statespace = pytest.importorskip("statsmodels.tsa.api")

pytestmark = pytest.mark.filterwarnings("ignore:Estimation of VARMA")

MODELS = {
    "ARMA": (1, lambda y: statespace.SARIMAX(y, order=(2, 0, 1)), [0.5, -0.3, 0.4, 2]),
    "ARIMA": (1, lambda y: statespace.SARIMAX(y, order=(1, 1, 1)), [0.6, -0.2, 0.7]),
    "airline": (1, lambda y: statespace.SARIMAX(y, order=(0, 1, 1), seasonal_order=(0, 1, 1, 4)), [-0.4, -0.6, 1.5]),
    "smooth trend": (1, lambda y: statespace.UnobservedComponents(y, "random trend"), [0.3]),
    "VMA": (2, lambda y: statespace.VARMAX(y, order=(0, 1), trend="n"), [0.1, 0.02, -0.03, 0.05, 1, 0.3, 0.8]),
    "VARMA": (
        2,
        lambda y: statespace.VARMAX(y, order=(1, 1), trend="n"),
        [0.5, 0.1, -0.2, 0.3, 0.3, 0.1, 0, -0.4, 1, 0.3, 0.8],
    ),
    "factor": (3, lambda y: statespace.DynamicFactor(y, 1, 2), [1, 0.5, -0.7, 0.3, 0.2, 0.4, 0.5, 0.2]),
    "factor with lagged errors": (
        3,
        lambda y: statespace.DynamicFactor(y, 1, 1, error_order=1),
        [1, 0.5, -0.7, 0.3, 0.2, 0.4, 0.6, 0.2, -0.3, 0.1],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_statsmodels_agrees(name):
    (p, make, parameters), rng = MODELS[name], np.random.default_rng(0)
    y = rng.normal(size=(200, p))
    y[rng.random(y.shape) < 0.1] = np.nan
    model = make(y)
    prior = {"mean": np.zeros(model.k_states), "cov": 10 * np.eye(model.k_states)}
    model.ssm.initialize_known(*prior.values())
    model.ssm.tolerance = 0
    expected, G = model.smooth(parameters, cov_type="none"), model["selection"]
    system = sl.LinearSystem(
        model["transition"], noise=G @ model["state_cov"] @ G.T, C=model["design"], sensor_noise=model["obs_cov"]
    )
    filtered, smoothed = sl.kalman_filter(system, y, **prior), sl.kalman_smoother(system, y, **prior)
    informed = sl.information_filter(system, y, information=np.linalg.inv(prior["cov"]))
    for found, mean, cov in (
        (filtered, expected.filtered_state, expected.filtered_state_cov),
        (informed, expected.filtered_state, expected.filtered_state_cov),
        (smoothed, expected.smoothed_state, expected.smoothed_state_cov),
    ):
        np.testing.assert_allclose(found.mean, mean.T, atol=1e-9)
        np.testing.assert_allclose(found.cov, cov.T, atol=1e-9)
    assert filtered.log_likelihood == pytest.approx(expected.filter_results.llf_obs.sum(), rel=1e-11)
