"""A fit finds the same model from its default start, in any units and however its symbols are written."""

import pickle

import numpy as np
import pytest
import sympy

import symlmg as sl

from ..helpers import close

a, b, c = sympy.symbols("a b c")
k, q, r, w = sympy.symbols("k q r w", positive=True)
RNG = np.random.default_rng(0)
U, DT = RNG.normal(size=120), RNG.exponential(size=119) * (RNG.random(119) < 0.9)
Y = np.convolve(np.append(0, U) + RNG.normal(size=121), 0.8 ** np.arange(30))[:120] + RNG.normal(size=120)
STATIONARY = {"mean": "stationary", "cov": "stationary"}


def both(fit, units):
    return [[part[symbol] / unit for symbol, unit in units.items()] for part in (fit.values, fit.standard_errors)]


@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_the_units_of_readings_and_controls(unit):
    system = sl.LinearSystem(a, b, noise=q, drift=c, C=1, sensor_noise=r)
    plain, scaled = (sl.fit_system(system, (Y + 50) * s, controls=U / s, **STATIONARY) for s in (1, unit))
    units = {a: 1, b: unit**2, c: unit, q: unit**2, r: unit**2}
    close(both(scaled, units), both(plain, dict.fromkeys(units, 1)), 1e-5)


@pytest.mark.parametrize("unit", [1e-7, 86400])
def test_the_unit_of_time(unit):
    plain, scaled = (
        sl.fit_system(sl.LinearSystem.from_continuous(-k, None, DT * s, noise=q, C=1, sensor_noise=r), Y, **STATIONARY)
        for s in (1, unit)
    )
    close(both(scaled, {k: 1 / unit, q: 1 / unit, r: 1}), both(plain, {k: 1, q: 1, r: 1}), 1e-5)


def test_formulas_for_each_step_fit_as_the_sampled_model_does():
    sampled = pickle.loads(
        pickle.dumps(sl.LinearSystem.from_continuous(-k, None, DT[:29], noise=q, C=1, sensor_noise=r))
    )
    typed = sl.LinearSystem(sampled.A, noise=sampled.noise, C=1, sensor_noise=r)
    fits = [sl.fit_system(system, Y[:30], **STATIONARY) for system in (sampled, typed)]
    close(*(both(fit, {k: 1, q: 1, r: 1}) for fit in fits), 1e-5)


@pytest.mark.parametrize(
    ("noise", "sensor_noise", "offset", "cov"),
    [
        (a, b, 1e9, np.inf),
        (a**2, w**2, 0, 1e17),
        (sympy.exp(a), 10**b, 0, 1e60),
        (q * r, r, 0, np.inf),
        (1 / k, r, 0, 1e9),
    ],
    ids=str,
)
def test_spellings_offsets_and_wide_priors(noise, sensor_noise, offset, cov):
    plain = sl.fit_system(sl.LinearSystem(1, noise=q, C=1, sensor_noise=r), Y, mean=0, cov=np.inf).system
    found = sl.fit_system(sl.LinearSystem(1, noise=noise, C=1, sensor_noise=sensor_noise), Y + offset, mean=0, cov=cov)
    close([found.system.noise, found.system.sensor_noise], [plain.noise, plain.sensor_noise], 1e-5)


def test_a_batch_of_copies_has_smaller_errors():
    system = sl.LinearSystem(a, noise=q, C=1, sensor_noise=r)
    one, four = (sl.fit_system(system, y, **STATIONARY) for y in (Y, np.tile(Y[:, None, None], (1, 4, 1))))
    close(both(one, {a: 1, q: 1, r: 1}), both(four, {a: 1, q: 1, r: 1}) * np.array([[1], [2]]), 1e-5)
    close(four.log_likelihood, 4 * one.log_likelihood)


@pytest.mark.parametrize("field", ["float64", "exact", 30])
def test_a_stationary_prior_is_infinite_only_where_a_state_wanders(field):
    system = sl.LinearSystem([[1, 1], [0, 0.5]], noise=[1, 3], drift=[0, 1], C=[1, 1], sensor_noise=1)
    belief = sl.kalman_belief(system, **STATIONARY, field=field)
    assert np.array(belief.cov, float).tolist() == [[np.inf, 0], [0, 4]]
    assert np.array(belief.mean, float).ravel().tolist() == [0, 2]
