"""Fits against statsmodels, and against differences of the filter's own likelihood."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import sympy

import symlmg as sl
from symlmg.estimation.fitting.log_likelihood import LogLikelihood

from ...helpers import close

a, b, c, d = sympy.symbols("a b c d")
q, r, w = sympy.symbols("q r w", positive=True)
LEVEL, FLAT = sl.LinearSystem(1, noise=q, C=1, sensor_noise=r), {"mean": 0, "cov": np.inf}
STATIONARY = {"mean": "stationary", "cov": "stationary"}
WALK = np.random.default_rng(0).normal(size=(2, 80)).cumsum(axis=1)[0] + np.random.default_rng(1).normal(size=80)


@pytest.fixture(scope="module")
def statsmodels():
    return pytest.importorskip("statsmodels.api")


def test_the_nile(statsmodels):
    y = statsmodels.datasets.nile.load_pandas().data.set_index("year").volume
    fit = pickle.loads(pickle.dumps(sl.fit_system(LEVEL, y, **FLAT)))
    assert [fit.values[r], fit.values["q"]] == pytest.approx([15099, 1469.1], rel=1e-4)
    peer = statsmodels.tsa.UnobservedComponents(y.to_numpy(), "llevel", use_exact_diffuse=True)
    expected = peer.smooth([fit.values[r], fit.values[q]], cov_type="approx")
    close([fit.standard_errors[r], fit.standard_errors[q]], expected.bse, 1e-4)
    close(fit.log_likelihood, expected.llf)
    close(fit.system.noise, np.array(LEVEL.subs(fit.values).noise, float))
    close(fit.smoothed.to_frame(), expected.smoothed_state.T)
    close(fit.filtered.forecast(2).readings[:, 0], expected.forecast(2))
    assert fit.smoothed.to_frame().index.equals(pd.Index(y.index)) and "1469.18" in repr(fit) + fit._repr_latex_()


@pytest.mark.parametrize("typed", [False, True])
def test_an_arma_model_with_gaps(statsmodels, typed):
    rng = np.random.default_rng(2)
    y = statsmodels.tsa.arma_generate_sample([1, -0.5, 0.3], [1, 0.4], 300, distrvs=rng.standard_normal) + 3
    y[rng.random(300) < 0.1] = np.nan
    system = sl.LinearSystem([[a, 1], [b, 0]], noise=q * np.outer([1, c], [1, c]), drift=[d, 0], C=[1, 0])
    fit = sl.fit_system(system, y, mean="stationary", cov=sl.dlyap(system.A, system.noise) if typed else "stationary")
    peer, order = statsmodels.tsa.SARIMAX(y, order=(2, 0, 1), trend="c"), (d, a, b, c, q)
    expected, found = peer.fit(disp=False), [fit.values[symbol] for symbol in order]
    close(found, expected.params, 1e-3)
    assert fit.log_likelihood >= expected.llf - 1e-7
    close([fit.standard_errors[symbol] for symbol in order], peer.smooth(found, cov_type="approx").bse, 1e-4)
    close(sl.kalman_filter(fit.system, y, **STATIONARY).log_likelihood, peer.loglike(found), 1e-8)


def differenced(function, at, step):
    return np.array([(function(at + move) - function(at - move)) / (2 * step) for move in step * np.eye(len(at))])


RNG = np.random.default_rng(3)
SENSED = {"C": [[1, c], [b, 1]], "sensor_noise": [[r, r / 3], [r / 3, 1]]}
MODELS = {
    "all parts": sl.LinearSystem([[a, 0.3], [b, 0.5]], [d, 1], noise=[[q, 0.1], [0.1, 1]], drift=[a * d, 0], **SENSED),
    "correlated": sl.LinearSystem([[a, 1], [0, 0.2]], [0, d], noise=[q, 1], cross_noise=np.eye(2) * b / 4, **SENSED),
    "varying": sl.LinearSystem(RNG.normal(size=(59, 2, 2)) * a, RNG.normal(size=(60, 2, 1)) * d, noise=q, **SENSED),
    "sampled": sl.LinearSystem.from_continuous([[0, 1], [-w, -a]], [0, d], RNG.poisson(2, 59) / 4, noise=q, **SENSED),
    "twins": sl.LinearSystem([[1, 1], [0, a]], [0, d], noise=[q, r], C=[[1, 0], [1, 0]]),
}


@pytest.mark.parametrize("cov", [np.inf, [np.inf, 2], 1e17, 0.5, [q, 1], "stationary"], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_is_that_of_the_filter(name, cov):
    system, rng = MODELS[name], np.random.default_rng(0)
    y, controls = rng.normal(size=(60, 2, 2)), rng.normal(size=(59, 2, 1))
    y = y[..., [0, 0]] if name == "twins" else y
    y[0, 0, 0] = y[1, 1] = y[50, :, 1] = np.nan
    y = np.where(np.isnan(y).any(axis=1, keepdims=True), np.nan, y) if cov == 0.5 else y
    likelihood = LogLikelihood(system, y, [[0, q], [1, 0]], cov, controls)
    symbols = [each.symbol for each in likelihood.family.parameters]

    def filtered(at):
        values = dict(zip(symbols, at))
        prior = {"mean": [[0, values[q]], [1, 0]], "cov": [values[q], 1] if cov == [q, 1] else cov}
        return sl.kalman_filter(system.subs(values), y, **prior, controls=controls).log_likelihood.sum()

    at, direction = rng.uniform(0.3, 0.6, len(symbols)), rng.normal(size=len(symbols))
    likelihood.prepare(likelihood.parts(at))
    close(likelihood(at).value, filtered(at))
    close(likelihood(at).gradient @ direction, differenced(lambda t: filtered(at + t * direction), [0], 1e-5)[0], 1e-6)


@pytest.mark.parametrize("variance", [q, a, a**2, w**2, sympy.exp(a), -sympy.Symbol("n", nonpositive=True)], ids=str)
def test_a_variance_whose_optimum_is_zero(variance):
    y, system = np.tile([1.0, -1, 2, -2], 10), sl.LinearSystem(1, noise=variance, C=1, sensor_noise=r)
    fit, (symbol,) = sl.fit_system(system, y, **FLAT), variance.free_symbols
    assert fit.at_bounds == (symbol,) and not fit.unidentified and fit.system.noise[0, 0] == 0
    assert 0 <= system.subs(fit.values).noise[0, 0] < 1e-290
    close([fit.values[r], fit.standard_errors[r]], y.var(ddof=1) * np.array([1, np.sqrt(2 / 39)]), 1e-6)


def test_a_symbol_keeps_its_sign():
    y, negative = np.tile([1.0, -1, 2, -3], 10), sympy.Symbol("n", negative=True)
    held, free = (sl.fit_system(sl.LinearSystem(k, noise=q, C=1), y, mean=0, cov=np.inf) for k in (w, negative))
    assert held.at_bounds == (w,) and 0 < held.values[w] < 1e-290
    close(free.values[negative], y[1:] @ y[:-1] / (y[:-1] @ y[:-1]), 1e-7)


def test_a_covariance_that_turns_singular():
    """Both series follow one walk, so the best correlation is one, and the Cholesky factor's corner is zero."""
    y = WALK[:, None] + np.random.default_rng(4).normal(size=(80, 2))
    entries, factor = (
        sl.fit_system(sl.LinearSystem(np.eye(2), noise=W, C=np.eye(2), sensor_noise=r), y, mean=[0, 0], cov=np.inf)
        for W in ([[a, b], [b, c]], [[a**2, a * b], [a * b, b**2 + c**2]])
    )
    assert factor.at_bounds == (c,)
    close(entries.system.noise, factor.system.noise, 1e-4)
    close(
        [entries.log_likelihood, entries.standard_errors[r]], [factor.log_likelihood, factor.standard_errors[r]], 1e-6
    )


def test_symbols_that_the_readings_do_not_identify():
    plain = sl.fit_system(LEVEL, WALK, **FLAT)
    with pytest.warns(UserWarning, match="identify q, w"):
        fit = sl.fit_system(sl.LinearSystem(1, noise=q + w, C=1, sensor_noise=r), WALK, **FLAT)
    assert fit.unidentified == (q, w) and fit.standard_errors[q] == np.inf and "unidentified" in repr(fit)
    close([fit.values[q] + fit.values[w], fit.standard_errors[r]], [plain.values[q], plain.standard_errors[r]], 1e-5)
    with pytest.warns(UserWarning, match="identify c, q:"):
        sl.fit_system(sl.LinearSystem(a, noise=q, C=c, sensor_noise=r), WALK, **STATIONARY)
    with pytest.warns(UserWarning, match="identify b:"):
        sl.fit_system(sl.LinearSystem(1, b, noise=q, C=1, sensor_noise=r), WALK, **FLAT)
    with pytest.raises(sl.ConvergenceError, match="identify c, q"):
        sl.fit_system(sl.LinearSystem(1, noise=q, C=c, sensor_noise=r), WALK, **FLAT)


def test_a_moving_average_comes_out_invertible():
    system = sl.LinearSystem([[0, 1], [0, 0]], noise=q * np.outer([1, c], [1, c]), C=[1, 0])
    for seed in range(20):
        y = np.convolve(np.random.default_rng(seed).normal(size=60), [1, 0.9], "valid")
        assert 0.5 < sl.fit_system(system, y, **STATIONARY).values[c] < 1.001


def test_the_entries_of_a_matrix_symbol():
    """With exact sensors and an infinite prior, they are those of least squares."""
    M, y = sympy.MatrixSymbol("M", 2, 2), np.column_stack([WALK[1:], np.diff(WALK[::-1])])
    fit = sl.fit_system(sl.LinearSystem(M, noise=q, C=np.eye(2)), y, mean=[0, 0], cov=np.inf, guess={M[0, 0]: 1})
    close(fit.system.A, np.linalg.lstsq(y[:-1], y[1:])[0].T, 1e-7)
    assert fit.values[M[0, 1]] == fit.values["M[0, 1]"] == fit.system.A[0, 1]


def test_a_guess_chooses_among_maxima_and_a_saddle_is_left():
    system = sl.LinearSystem(0.9, noise=1, C=c, sensor_noise=r)
    found = [sl.fit_system(system, WALK, **STATIONARY, guess=guess).values[c] for guess in (None, {"c": -1}, {c: 0})]
    close([found[0], -found[1], abs(found[2])], [abs(found[0])] * 3, 1e-6)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"system": LEVEL.subs({q: 1, r: 1})}, "no symbols"),
        ({"system": sl.LinearSystem(1, noise=sympy.Symbol("n", integer=True), C=1)}, "real-valued"),
        ({"system": sl.LinearSystem(1, drift=a, C=1)}, "impossible"),
        ({"y": np.ones(30)}, "exactly|still rises"),
        ({"y": [np.nan] * 3}, "no readings"),
        ({"y": [1, a, 2]}, "needs numbers"),
        ({"guess": {q: -1}}, "declared positive"),
        ({"guess": {"s": 1}}, "names s"),
        ({"cov": "steady"}, "stationary"),
        ({"system": sl.LinearSystem(a, noise=q, C=1), "cov": "stationary", "guess": {a: 2}}, "guess is no start"),
    ],
)
def test_refusals(change, words):
    with pytest.raises(sl.SymlmgError, match=words):
        sl.fit_system(**{"system": LEVEL, "y": WALK, **FLAT} | change)


@pytest.mark.parametrize("seed", [6, 103])
def test_the_highest_maximum_on_a_ridge_of_nearly_cancelling_roots(statsmodels, seed):
    """A few starts end below the peer here; for the second seed, where a root meets its reciprocal."""
    rng, order = np.random.default_rng(seed), 1 + seed % 2
    steps, _ = rng.choice([60, 300]), rng.integers(-8, 8)
    polynomials = (np.poly(rng.uniform(-0.95, 0.95, order)) for _ in "am")
    y = statsmodels.tsa.arma_generate_sample(*polynomials, steps, distrvs=rng.standard_normal, burnin=100)
    system = sl.LinearSystem([[a, 1, 0], [b, 0, 1], [0, 0, 0]], noise=q * np.outer([1, c, d], [1, c, d]), C=[1, 0, 0])
    if order == 1:
        system = sl.LinearSystem([[a, 1], [0, 0]], noise=q * np.outer([1, c], [1, c]), C=[1, 0])
    fit = sl.fit_system(system, y, **STATIONARY)
    with warnings.catch_warnings(action="ignore"):
        peer = statsmodels.tsa.SARIMAX(y, order=(order, 0, order)).fit(disp=False, cov_type="none")
    assert fit.log_likelihood > peer.llf - 1e-4 and not fit.unidentified


@pytest.mark.parametrize("power", [sympy.Rational(1, 2), -1])
def test_a_root_or_a_precision_for_a_variance(power):
    system, plain = sl.LinearSystem(1, noise=q**power, C=1, sensor_noise=r), sl.fit_system(LEVEL, WALK, **FLAT)
    fit = sl.fit_system(system, WALK, guess={q: 3}, **FLAT)
    assert fit.values[q] ** float(power) == pytest.approx(plain.values[q], rel=1e-4)
    share = plain.standard_errors[q] / plain.values[q] / abs(float(power))
    assert fit.standard_errors[q] / fit.values[q] == pytest.approx(share, rel=1e-3)
    at_zero = sl.fit_system(system, [1, -1] * 10, **FLAT)
    assert (at_zero.at_bounds, at_zero.unidentified) == ((q,), ()) and at_zero.values[r] == pytest.approx(20 / 19)
