"""Filters on degenerate plants: right against dense conditioning, and unmoved by how a plant is described."""

from dataclasses import replace

import numpy as np
import pytest
import sympy
from flint import fmpq

import symlmg as sl

from .observed import floats, fractions, identity, inverse, plant, posterior

N, P, STEPS = 3, 2, 6


def online(system, y, **prior):
    beliefs = [sl.kalman_belief(system, **prior).update(y[0])]
    for reading in y[1:]:
        beliefs.append(beliefs[-1].predict().update(reading))
    return [b.mean for b in beliefs], [b.cov for b in beliefs], beliefs[-1].log_likelihood


def parts(found):
    mean, cov, likelihood = found if isinstance(found, tuple) else (found.mean, found.cov, found.log_likelihood)
    return floats(mean).reshape(len(cov), -1), floats(cov), float(likelihood)


def agree(found, expected, units=1, origin=0, tolerance=1e-8):
    """Errors count against each state's own unit, and its deviation where that is larger."""
    (mean, cov, likelihood), (right_mean, right_cov, right_likelihood) = parts(found), expected
    scale = units + np.sqrt(np.diagonal(right_cov, axis1=1, axis2=2))
    assert (abs(mean - right_mean) <= tolerance * (scale + abs(right_mean - origin))).all()
    assert (abs(cov - right_cov) <= 1e-8 * scale[:, None] * scale[..., None]).all()
    assert (np.diagonal(cov, axis1=1, axis2=2) >= 0).all()
    assert likelihood == pytest.approx(right_likelihood, rel=tolerance, abs=tolerance)


def check_all(made, **scales):
    filtered = posterior(made, smooth=False)
    agree(made.run(sl.kalman_filter), filtered, **scales)
    agree(made.run(online), filtered, **scales)
    agree(made.run(sl.kalman_smoother), posterior(made, smooth=True), **scales)


def test_every_rank_matches_dense_conditioning(stage):
    for seed in range(12 if stage == "numpy" else 100):
        check_all(plant(seed, N, P, STEPS))


def test_units_origin_order_and_width_change_nothing(stage):
    for seed in range(100, 104 if stage == "numpy" else 130):
        made, rng = plant(seed, N, P, STEPS), np.random.default_rng(seed)
        units, readings = (np.array([fmpq(10) ** int(k) for k in rng.integers(-40, 40, size)]) for size in (N, P))
        order = rng.permutation(N)
        moved = made.in_basis((identity(N) * units)[order]).with_sensors([1, 0], readings)
        check_all(moved, units=floats(units)[order])
        origin = fractions(rng, N) * 10**7
        check_all(made.shifted(origin), origin=floats(origin), tolerance=1e-4)
        check_all(replace(made, P=identity(N) * 316_227_766), tolerance=1e-6)


def test_a_repeated_sensor_adds_nothing_unless_it_disagrees(stage):
    for seed in range(4 if stage == "numpy" else 30):
        single = plant(seed, N, 1, STEPS, gaps=0)
        twins = single.with_sensors([0, 0], [fmpq(1), fmpq(10, 3)])
        agree(twins.run(sl.kalman_smoother), posterior(single, smooth=True))
        wrong = twins.y.copy()
        wrong[4, 1] += fmpq(1, 10**7)
        for estimate in (sl.kalman_filter, sl.kalman_smoother, online):
            assert parts(replace(twins, y=wrong).run(estimate))[2] == -np.inf
        with pytest.raises(sl.IllPosedError, match="impossible"):
            sl.information_filter(twins.system(), replace(twins, y=wrong).readings())


def test_redundant_readings_keep_rounding_from_growing(stage):
    """With fewer noises than sensors, one sensor alone often gives an unstable recursion."""
    for seed in range(2 if stage == "numpy" else 16):
        made = plant(seed, N, P, 70)
        agree(made.run(sl.kalman_filter), posterior(made, smooth=False), tolerance=1e-7)


@pytest.mark.parametrize("seed", [138, 286])
def test_a_fading_variance_leaves_no_false_one(seed):
    made = plant(seed, 4, 3, 32)
    agree(made.run(sl.kalman_filter), posterior(made, smooth=False))


def test_a_wide_prior_hides_no_precise_sensor(stage):
    for seed in range(4):
        made, small = plant(seed, N, P, STEPS), fmpq(1, 10**12)
        zeros = {name: 0 * getattr(made, name) for name in ("y", "mean", "drift")}
        check_all(replace(made, P=identity(N) * 10**9, H=identity(P) * small, G=made.G * small, **zeros), units=1e-12)


def rationals(array):
    return np.vectorize(lambda value: sympy.Rational(int(value.p), int(value.q)), [object])(array + fmpq(0))


@pytest.mark.parametrize("field", ["exact", 30])
@pytest.mark.parametrize("convert", [rationals, floats])
def test_every_field_finds_the_same_ranks(field, convert):
    for seed in range(5):
        made = plant(seed, N, P, 4)
        agree(made.run(sl.kalman_smoother, convert, field=field), posterior(made, smooth=True))
        agree(made.run(online, convert, field=field), posterior(made, smooth=False))


def test_the_information_filter_is_the_limit_of_a_wide_prior(stage):
    for seed in range(8 if stage == "numpy" else 40):
        made, rng = plant(seed, N, P, STEPS), np.random.default_rng(seed)
        units = np.array([fmpq(10) ** int(k) for k in rng.integers(-20, 20, N)])
        axes = identity(N) + fractions(rng, N, N, over=33)
        known = np.arange(N) < rng.integers(N + 1)
        made = replace(made, P=axes * np.where(known, fmpq(1), fmpq(10**40))).in_basis(identity(N) * units)
        rows, units = inverse(made.P)[known], floats(units)
        information = floats(rows.T @ rows) if known.any() else None
        found = sl.information_filter(made.system(), made.readings(), information=information, mean=floats(made.mean))
        mean, cov, _ = posterior(made, smooth=False)
        closed = (np.diagonal(cov, axis1=1, axis2=2) < 1e30 * units**2).all(axis=1)
        assert (np.isnan(found.mean).all(axis=1) == ~closed).all()
        if closed.any():
            agree((found.mean[closed], found.cov[closed], 0), (mean[closed], cov[closed], 0), units)


def test_information_may_be_zero_and_infinite_at_once():
    system = sl.LinearSystem(np.eye(3), C=np.eye(2, 3), sensor_noise=np.diag([0, 4]))
    found = sl.information_filter(system, [[1, 2], [1, 6]])
    assert (found.information[1] == np.diag([np.inf, 0.5, 0])).all()
    assert (found.information_vector[1] == [np.inf, 2, 0]).all()
    exact = sl.information_filter(system, [[1, 2], [1, 6]], field="exact")
    assert exact.information[1] == sympy.diag(sympy.oo, sympy.Rational(1, 2), 0)


@pytest.mark.parametrize("tiny", [1e-20, 1e-100, 1e-290])
def test_a_tiny_variance_counts(tiny, stage):
    system = sl.LinearSystem(np.eye(N), C=np.eye(P, N))
    found = sl.kalman_filter(system, [[0, 2 * tiny**0.5]], mean=np.zeros(N), cov=np.diag([1e17, tiny, 0]))
    assert found.log_likelihood == pytest.approx(-np.log(2 * np.pi) - np.log(1e17 * tiny) / 2 - 2)


def test_variances_may_underflow(stage):
    """With no noise, the first state is a regression on the readings."""
    A, C = np.diag([0.01, 1, -0.3]), np.array([[1.0, 1, 1], [0, 2, 1]])
    y = np.random.default_rng(0).normal(size=(350, P))
    design = np.vstack([np.eye(N), *(C @ np.linalg.matrix_power(A, t) for t in range(len(y)))])
    cov = np.linalg.inv(design.T @ design)
    found = sl.kalman_smoother(sl.LinearSystem(A, C=C, sensor_noise=np.eye(P)), y, mean=np.zeros(N), cov=np.eye(N))
    np.testing.assert_allclose(found.mean[0], cov @ design[N:].T @ y.ravel(), rtol=1e-10)
    np.testing.assert_allclose(found.cov[0], cov, rtol=1e-10)


def test_the_steady_filter_is_the_limit_and_is_stable():
    for seed in range(40):
        made = plant(seed, N, P, 1)
        made = replace(made, A=made.A * fmpq(4, 5))
        system = made.system()
        steady = sl.steady_kalman(system)
        zeros = replace(made, drift=0 * made.drift).system(), np.zeros((3000, P))
        limit = sl.kalman_filter(*zeros, mean=np.zeros(N), cov=np.eye(N)).cov[-1]
        np.testing.assert_allclose(steady.cov, limit, atol=1e-7)
        np.testing.assert_allclose(steady.predicted_cov, system.A @ limit @ system.A.T + system.noise, atol=1e-7)
        kept, gain = np.eye(N) - steady.filter_gain @ system.C, steady.filter_gain
        reached = kept @ steady.predicted_cov @ kept.T + gain @ system.sensor_noise @ gain.T
        np.testing.assert_allclose(reached, limit, atol=1e-7)
        assert abs(np.linalg.eigvals(system.A @ kept)).max() < 1 + 1e-6


def test_lqg_ignores_units_and_a_repeated_sensor():
    for seed in range(8):
        made, rng = plant(seed, N, 1, 1), np.random.default_rng(seed)
        made, B = replace(made, A=made.A * fmpq(4, 5)), rng.normal(size=(N, 1))
        units = np.array([fmpq(10) ** int(k) for k in rng.integers(-6, 6, N)])
        moved, units = made.in_basis(identity(N) * units).with_sensors([0, 0], [fmpq(1), fmpq(1000, 3)]), floats(units)
        for criterion in (sl.FiniteHorizon(STEPS), sl.Discounted(0.9)):
            costs = [
                sl.lqg(one.system(B=B * u[:, None]), np.diag(u**-2.0), 1, criterion, cov=np.diag(u**2)).expected_cost()
                for one, u in ((made, np.ones(N)), (moved, units))
            ]
            if hasattr(criterion, "steps") or made.H.any():
                assert costs[1] == pytest.approx(costs[0], rel=1e-7)


@pytest.mark.parametrize("sign", [1, -1])
def test_symbols_agree_with_numbers(sign):
    symbols = sympy.symbols("a c w v reading", real=True)
    values = dict(zip(symbols, (sign * 1.3, -sign * 0.7, 0.4, 2.0, sign * 3.0)))

    def solved(a, c, w, v, reading):
        system, y = sl.LinearSystem(a, 1, noise=w, C=c, sensor_noise=v), [1, np.nan, reading]
        return [
            (sl.kalman_filter(system, y, mean=1, cov=2), ("mean", "cov", "log_likelihood")),
            (sl.kalman_smoother(system, y, mean=1, cov=2), ("mean", "cov")),
            (sl.information_filter(system, y), ("information", "information_vector", "mean")),
            (sl.kalman_belief(system, mean=1, cov=2).update(reading).predict(1), ("mean", "cov", "log_likelihood")),
            (sl.steady_kalman(system), ("filter_gain", "cov", "predicted_cov")),
            (sl.lqg(system, 1, 1, sl.FiniteHorizon(2), cov=1), ("filter_gain", "extensive_term")),
        ]

    for (formula, names), (numbers, _) in zip(solved(*symbols), solved(*values.values())):
        assert all(condition.subs(values) for condition in formula.conditions)
        assert not all(condition.subs(values | {symbols[3]: -2}) for condition in formula.conditions)
        assert "conditions" in repr(formula)
        for name in names:
            expected, entries = np.ravel(getattr(numbers, name)), np.array(getattr(formula, name), object).ravel()
            np.testing.assert_allclose([float(sympy.S(entry).subs(values)) for entry in entries], expected)
            np.testing.assert_allclose(floats(getattr(formula.subs(values), name)).ravel(), expected)


def test_a_symbolic_reading_that_is_certain_must_come_true():
    first, second, v = sympy.symbols("first second v", real=True)
    found = sl.kalman_filter(sl.LinearSystem(1, C=1), [first, second], mean=0, cov=1).log_likelihood
    assert found.subs({first: 1, second: 2}) == -sympy.oo
    assert float(found.subs({first: 1, second: 1})) == pytest.approx(-np.log(2 * np.pi) / 2 - 0.5)
    noisy = sl.kalman_filter(sl.LinearSystem(1, C=1, sensor_noise=v), [1, 2], mean=0, cov=1)
    assert noisy.subs({v: 0}).log_likelihood == -sympy.oo
