"""The Kalman filter on long series and on batches, and fits by maximum likelihood."""

from typing import Any

import jax
import numpy as np
import statsmodels.api as sm
import sympy
from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

import symlmg as sl

from .harness import compare, ours

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)


def plant() -> sl.LinearSystem:
    A = rng.normal(size=(4, 4))
    A *= 0.945 / abs(np.linalg.eigvals(A)).max()
    return sl.LinearSystem(A, noise=np.eye(4), C=rng.normal(size=(2, 4)), sensor_noise=np.eye(2))


def filtering(gaps: bool) -> None:
    system, y = plant(), rng.normal(size=(100_000, 2))
    y[rng.random(y.shape) < 0.05 * gaps] = np.nan
    noises = {"selection": np.eye(4), "state_cov": np.eye(4), "obs_cov": np.eye(2)}
    peer = KalmanFilter(2, 4, design=system.C, transition=system.A, **noises)
    peer.bind(y)
    peer.initialize_known(np.zeros(4), np.eye(4))

    def mine() -> Any:
        found = sl.kalman_filter(system, y, mean=np.zeros(4), cov=np.eye(4))
        return found.mean, found.log_likelihood

    def theirs() -> Any:
        found = peer.filter()
        return found.filtered_state.T, found.llf

    compare("kalman_filter, n=4, T=1e5" + ", 5% missing" * gaps, ours(mine), "statsmodels", theirs, 12, 1e-7)


def batch() -> None:
    """Under ``vmap`` the series share one covariance too, and neither side is asked to copy it for each."""
    system, y = plant(), rng.normal(size=(100, 4096, 2))
    matrices = np.zeros(4), np.eye(4), system.A, system.noise, system.C, system.sensor_noise
    model, on_device = make_lgssm_params(*map(jax.numpy.asarray, matrices)), jax.numpy.asarray(y)

    def one(model: Any, series: Any) -> Any:
        found = lgssm_filter(model, series)
        return found.filtered_means, found.filtered_covariances, found.marginal_loglik

    peer = jax.jit(jax.vmap(one, in_axes=(None, 1), out_axes=(1, None, 0)))

    def mine() -> Any:
        found = sl.kalman_filter(system, y, mean=np.zeros(4), cov=np.eye(4))
        return found.mean, found.cov[:, 0], found.log_likelihood

    work = "kalman_filter, 4,096 series of 100 steps"
    compare(work, ours(mine), "dynamax, vmap", lambda: jax.block_until_ready(peer(model, on_device)), 4, 1e-7)


def fitting(work: str, system: sl.LinearSystem, y: Any, cov: Any, peer: Any, order: Any) -> None:
    """Both sides start from their own defaults, and give standard errors. The peer stops at about three digits."""

    def mine() -> Any:
        fit = sl.fit_system(system, y, mean=np.zeros(system.dim), cov=cov)
        return [fit.values[symbol] for symbol in order], fit.log_likelihood

    def theirs() -> Any:
        fit = peer.fit(disp=False)
        return fit.params, fit.llf

    compare(work, ours(mine), "statsmodels", theirs, 5, 1e-2)


def nile() -> None:
    y, (r, q) = sm.datasets.nile.load_pandas().data.volume.to_numpy(), sympy.symbols("r q", positive=True)
    peer = sm.tsa.UnobservedComponents(y, "llevel", use_exact_diffuse=True)
    fitting("fit_system, the Nile", sl.LinearSystem(1, noise=q, C=1, sensor_noise=r), y, np.inf, peer, (r, q))


def arma() -> None:
    y = sm.tsa.arma_generate_sample([1, -0.6, 0.3], [1, 0.4, 0.2], 10_000, distrvs=rng.standard_normal)
    a, b, c, d, s = order = *sympy.symbols("a b c d"), sympy.Symbol("s", positive=True)
    system = sl.LinearSystem([[a, 1, 0], [b, 0, 1], [0, 0, 0]], noise=s * np.outer([1, c, d], [1, c, d]), C=[1, 0, 0])
    fitting("fit_system, ARMA(2,2), T=1e4", system, y, "stationary", sm.tsa.SARIMAX(y, order=(2, 0, 2)), order)


def run() -> None:
    for gaps in (False, True):
        filtering(gaps)
    batch()
    nile()
    arma()
