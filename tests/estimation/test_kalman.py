"""Filters, against one dense joint Gaussian."""

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import sympy

import symlmg as sl

from ..helpers import close, report

pytestmark = pytest.mark.usefixtures("stage")


def joint_posterior(system, y, mean, cov, controls):
    """All states given the readings that are there, and the log-likelihood of those."""
    T, n = len(y), len(mean)
    means, paths = [mean], [np.eye(n, n * T)]
    for t in range(T - 1):
        means.append(system.A[t] @ means[-1] + system.B @ controls[t] + system.drift)
        paths.append(system.A[t] @ paths[-1] + np.eye(n, n * T, n * (t + 1)))
    m = np.concatenate(means)
    P = np.vstack(paths) @ scipy.linalg.block_diag(cov, *[system.noise] * (T - 1)) @ np.vstack(paths).T
    seen = ~np.isnan(y.ravel())
    C = scipy.linalg.block_diag(*system.C)[seen]
    V = np.kron(np.eye(T), system.sensor_noise)[np.ix_(seen, seen)]
    gain = P @ C.T @ np.linalg.inv(C @ P @ C.T + V)
    covs = (P - gain @ C @ P).reshape(T, n, T, n)[range(T), :, range(T)]
    likelihood = scipy.stats.multivariate_normal(C @ m, C @ P @ C.T + V).logpdf(y.ravel()[seen])
    return (m + gain @ (y.ravel()[seen] - C @ m)).reshape(T, n), covs, likelihood


def test_everything_at_once():
    rng, T = np.random.default_rng(0), 6
    A = rng.normal(size=(T - 1, 2, 2))
    A[2] = [[1, 1], [0, 0]]
    system = sl.LinearSystem(
        A, [1, 2], noise=np.ones((2, 2)), drift=[1, 0], C=rng.normal(size=(T, 2, 2)), sensor_noise=[[1, 0.5], [0.5, 2]]
    )
    y = rng.normal(size=(T, 2))
    prior = {"mean": np.ones(2), "cov": np.diag([2.0, 3]), "controls": rng.normal(size=(T - 1, 1))}
    y[1, 0] = y[3] = y[4, 1] = np.nan
    filtered = sl.kalman_filter(system, y, **prior)
    smoothed = sl.kalman_smoother(system, y, **prior)
    for found, expected in zip(
        (smoothed.mean, smoothed.cov, smoothed.log_likelihood), joint_posterior(system, y, **prior)
    ):
        close(found, expected)
    information = sl.information_filter(
        system, y, information=np.linalg.inv(prior["cov"]), mean=prior["mean"], controls=prior["controls"]
    )
    belief = sl.kalman_belief(system, mean=prior["mean"], cov=prior["cov"])
    for t in range(T):
        means, covs, likelihood = joint_posterior(system, np.where(np.arange(T)[:, None] <= t, y, np.nan), **prior)
        belief = (belief.predict(prior["controls"][t - 1]) if t else belief).update(y[t])
        for found in (filtered.mean[t], information.mean[t], belief.mean):
            close(found, means[t])
        for found in (filtered.cov[t], information.cov[t], belief.cov):
            close(found, covs[t])
        close(belief.log_likelihood, likelihood)


TRACK = sl.LinearSystem([[1, 0.1], [0, 1]], noise=np.diag([0.01, 0.1]), C=[1, 0.3], sensor_noise=0.5)


@pytest.mark.parametrize("estimate", [sl.kalman_filter, sl.kalman_smoother])
def test_a_prior_of_1e17_matches_exact_arithmetic(estimate):
    y, prior = [1, 3, 2, 5], {"mean": [0, 0], "cov": 1e17 * np.eye(2)}
    found, exact = estimate(TRACK, y, **prior), estimate(TRACK, y, **prior, field="exact")
    close(found.cov[1:], exact.cov[1:], 1e-12)
    close(found.mean, np.array(exact.mean, dtype=float)[..., 0], 1e-12)
    close(found.log_likelihood, exact.log_likelihood, 1e-12)
    diffuse = sl.information_filter(TRACK, y)
    assert np.isnan(diffuse.mean[0]).all()
    close(diffuse.cov[-1], found.cov[-1])


def test_a_settled_filter_still_notices_gaps():
    y = np.random.default_rng(0).normal(size=700)
    y[[500, 501, 650]] = np.nan
    varying = sl.LinearSystem(np.tile(TRACK.A, (700, 1, 1)), noise=TRACK.noise, C=TRACK.C, sensor_noise=0.5)
    found, expected = (sl.kalman_smoother(system, y, mean=[0, 0], cov=np.eye(2)) for system in (TRACK, varying))
    close(found.mean, expected.mean, 1e-12)
    close(found.cov, expected.cov, 1e-12)
    close(found.log_likelihood, expected.log_likelihood, 1e-12)


def test_steady_state_and_duality():
    steady = sl.steady_kalman(TRACK)
    close(steady.predicted_cov, scipy.linalg.solve_discrete_are(TRACK.A.T, TRACK.C.T, TRACK.noise, 0.5))
    close(steady.cov, sl.kalman_filter(TRACK, np.zeros(400), mean=[0, 0], cov=np.eye(2)).cov[-1])
    close(steady.filter_gain, steady.cov @ TRACK.C.T / 0.5)
    close(sl.lqr(*sl.kalman_dual(TRACK), sl.AverageCost()).K.T, steady.predictor_gain)
    with pytest.raises(sl.IllPosedError, match=r"not detectable.*eigenvalue 2"):
        sl.steady_kalman(sl.LinearSystem(np.diag([2, 0.5]), noise=np.eye(2), C=[0, 1], sensor_noise=1))


def test_symbols_and_exact_sensors():
    p, r, y = sympy.symbols("p r y")
    found = sl.kalman_filter(sl.LinearSystem(1, C=1, sensor_noise=r), [y, np.nan], mean=0, cov=p)
    assert (found.mean[1][0], found.cov[1][0]) == (p * y / (p + r), p * r / (p + r))
    close(sl.kalman_smoother(sl.LinearSystem(1, C=1), [3, 3], mean=0, cov=1).mean, [[3], [3]])


def test_lqg_cost_by_propagating_the_joint_covariance():
    A, B, C, W, V = TRACK.A, np.array([[0], [0.1]]), TRACK.C, TRACK.noise, 0.5
    system = sl.LinearSystem(A, B, noise=W, C=C, sensor_noise=V)
    P0 = np.diag([2.0, 1])
    mean = np.array([1.0, -1])

    def costs(K, gains):
        """The second moment of the state and its prediction gives each step's expected cost."""
        moment = scipy.linalg.block_diag(P0, 0 * P0) + np.outer(np.tile(mean, 2), np.tile(mean, 2))
        for Kt, G in zip(K, gains):
            moment = scipy.linalg.block_diag(moment, V)
            x, estimate = np.eye(2, 5), np.hstack([G @ C, np.eye(2) - G @ C, G])
            u = -Kt @ estimate
            yield (np.trace(x @ moment @ x.T) + 2 * (u @ moment @ u.T).item()) / 2
            step = np.vstack([A @ x + B @ u, A @ estimate + B @ u])
            moment = step @ moment @ step.T + scipy.linalg.block_diag(W, 0 * W)

    finite = sl.lqg(system, np.eye(2), 2, sl.FiniteHorizon(15, discount=0.9), cov=P0)
    close(finite.expected_cost(mean), np.dot(list(costs(finite.K, finite.filter_gain)), 0.9 ** np.arange(15)))
    close(finite.expected_cost(), finite.extensive_term[0] + np.trace(finite.S[0] @ (P0 - finite.cov[0])) / 2)
    discounted, average = (sl.lqg(system, np.eye(2), 2, c, cov=P0) for c in (sl.Discounted(0.9), sl.AverageCost()))
    close(
        discounted.expected_cost(mean),
        np.dot(list(costs([discounted.K] * 400, [discounted.filter_gain] * 400)), 0.9 ** np.arange(400)),
    )
    close(average.average_cost, list(costs([average.K] * 600, [average.filter_gain] * 600))[-1])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"y": np.ones((3, 2))}, "y has shape"),
        ({"y": [1, np.inf]}, "y holds inf"),
        ({"cov": -np.eye(2)}, "cov is not"),
        ({"controls": [1]}, "no B"),
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises(sl.InputError, match=words):
        sl.kalman_filter(TRACK, **({"y": [1, 2], "mean": [0, 0], "cov": np.eye(2)} | arguments))


def reported(name):
    given, expected = report(f"kalman-{name}")
    A = given.get("A", np.eye(len(given["C"][0])))
    return (
        sl.LinearSystem(A, noise=given.get("process_cov"), C=given["C"], sensor_noise=given["obs_cov"]),
        given,
        expected,
    )


def test_reported_cases():
    for name in ("filter-vs-predictor", "two-signals"):
        system, _, expected = reported(name)
        for key, value in expected.items():
            close(getattr(sl.steady_kalman(system), key.replace("prior", "predicted")), value, 1e-14)
    for name in ("partly-missing", "huge-prior"):
        system, given, expected = reported(name)
        found = sl.kalman_filter(system, [given["y"]], mean=given["prior_mean"], cov=given["prior_cov"])
        close(found.mean[0], expected["mean"], 1e-14)
        close(found.cov[0], expected["cov"], 1e-14)
    system, given, expected = reported("nile")
    found = sl.kalman_filter(system, given["y"], mean=given["prior_mean"], cov=given["prior_cov"])
    close(found.mean.ravel(), expected["filtered_mean"], 1e-13)
    close(found.log_likelihood, expected["loglik"], 1e-13)


def test_a_steady_filter_with_no_useful_sensor():
    steady = sl.steady_kalman(sl.LinearSystem(0.5, noise=3, C=0))
    close([steady.cov, steady.predicted_cov, steady.filter_gain], [[[4]], [[4]], [[0]]])
    with pytest.raises(sl.IllPosedError, match="not detectable"):
        sl.steady_kalman(sl.LinearSystem(2, noise=3, C=0))
    twins = sl.steady_kalman(sl.LinearSystem(2, noise=3, C=[[1], [2]]), field="exact")
    assert (twins.cov[0], twins.predicted_cov[0], (twins.filter_gain @ sympy.Matrix([1, 2]))[0]) == (0, 3, 1)


def test_a_steady_filter_with_a_slow_mode_and_a_redundant_sensor():
    """The first sensor alone cannot recover the noise, for its zero is at -2. With the second, all becomes known."""
    A, noise = np.diag([0, 0, 1]) + np.diag([1, 0], -1), np.diag([1, 0, 0])
    system = sl.LinearSystem(A, noise=noise, C=[[1, 2, 0], [0, 1, 0], [0, 0, 1]], sensor_noise=np.diag([0, 0, 1]))
    np.testing.assert_allclose(sl.steady_kalman(system).predicted_cov, noise, atol=1e-7)


DRIVEN = sl.LinearSystem(1, 1, noise=1, C=1, sensor_noise=1)


@pytest.mark.parametrize(("name", "words"), [("limits", "Use plan"), ("D", "no argument D"), ("final", "no argument")])
def test_lqg_refuses_what_it_cannot_honour(name, words):
    with pytest.raises(sl.InputError, match=words):
        sl.lqg(DRIVEN, 1, 1, sl.AverageCost(), **{name: 1})


def test_a_negative_average_cost_sums_to_minus_infinity():
    assert sl.lqg(DRIVEN, 1, 1, sl.AverageCost(), q=100).extensive_term == -np.inf


def test_a_controller_checks_its_parts():
    with pytest.raises(sl.InputError, match="for 2 states"):
        sl.OutputFeedback(DRIVEN, sl.GaussianPolicy(0, K=[[1, 2]]))
    with pytest.raises(sl.InputError, match="no B"):
        sl.kalman_belief(TRACK, mean=[0, 0], cov=np.eye(2)).predict(1)
