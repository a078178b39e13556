"""Moments through dynamics, against product quadrature on the formulas as SymPy evaluates them."""

import itertools
import pickle

import mpmath
import numpy as np
import pytest
import sympy
from sympy import cos, exp, sin

import symlmg as sl

from ..helpers import close

STATE, CONTROL = sympy.symbols("x y heading speed", real=True), sympy.symbols("push turn", real=True)
(X, Y, HEADING, SPEED), (PUSH, TURN) = STATE, CONTROL
RATE = [SPEED * cos(HEADING), SPEED * sin(HEADING), TURN, PUSH]
NOISE = np.diag([2e-4, 2e-4, 2e-3, 2e-3])
ROOT = 0.3 * np.random.default_rng(0).normal(size=(4, 4))
MEAN, COV, U = np.array([1, -2, 0.7, 1.5]), ROOT @ ROOT.T, np.array([0.4, -0.8])


def by_quadrature(system, mean, root, u, count=12):
    line, weights = np.polynomial.hermite_e.hermegauss(count)
    picks = np.array(list(itertools.product(range(count), repeat=root.shape[1])))
    weights, points = (weights / weights.sum())[picks].prod(axis=1), mean + line[picks] @ root.T
    formula = sympy.lambdify([system.x, system.u], list(system.next_state))
    values = np.array(np.broadcast_arrays(*formula(points.T, u))).T
    gaps = values - weights @ values
    return weights @ values, (gaps.T * weights) @ gaps + (0 if system.noise is None else system.noise)


@pytest.mark.parametrize("method", ["euler", "rk4"])
@pytest.mark.parametrize("rank", [1, 4])
def test_a_unicycle_is_exact(method, rank, stage):
    system = sl.NonlinearSystem.from_continuous(RATE, STATE, CONTROL, 0.5, method=method, noise=NOISE)
    root = ROOT[:, :rank]
    mean, cov = found = system.moments(MEAN, root @ root.T, U)
    assert found.method == "exact"
    for part, expected in zip((mean, cov), by_quadrature(system, MEAN, root, U)):
        close(part, expected, 1e-10)


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_other_dynamics_take_cubature(axes):
    curved = sympy.sqrt(9 + sum(v**2 for v in STATE[:axes]))
    system = sl.NonlinearSystem([X + curved, Y + PUSH * sympy.tanh(X / 2), HEADING, SPEED + TURN], STATE, CONTROL)
    for root in (ROOT / 2, ROOT[:, :1] / 2, 0 * ROOT[:, :1]):
        found = system.moments(MEAN, root @ root.T, U)
        assert found.method == "cubature" and np.linalg.eigvalsh(found.cov).min() > -1e-15
        for part, expected in zip(found, by_quadrature(system, MEAN, root, U)):
            close(part, expected, 1e-4)  # A rule of degree five; linearising misses by 1e-2.
    with pytest.raises(sl.InputError, match="cubature"):
        system.moments(STATE, COV, U)


def test_symbols_match_numbers():
    length, variance = sympy.symbols("length variance", positive=True)
    system = sl.NonlinearSystem([X + Y, Y - sin(X) / length + PUSH * exp(-(Y**2))], [X, Y], [PUSH])
    cov = sympy.Matrix([[variance, variance / 4], [variance / 4, variance]])
    numbers = {X: 0.3, Y: -1.2, PUSH: 0.6, length: 2, variance: 0.2}
    expected = by_quadrature(
        system.subs({length: 2}), [0.3, -1.2], np.linalg.cholesky([[0.2, 0.05], [0.05, 0.2]]), [0.6], 40
    )
    numeric = system.subs({length: 2}).moments([0.3, -1.2], [[0.2, 0.05], [0.05, 0.2]], 0.6)
    for formula, number, truth in zip(system.moments([X, Y], cov, [PUSH]), numeric, expected):
        close(np.array(formula.subs(numbers), float).reshape(truth.shape), truth, 1e-10)
        close(number, truth, 1e-10)


@pytest.mark.parametrize(("mean", "variance"), [(0.0, 1e-12), (1e-3, 1e-14), (1.0, 1e-20), (1e6, 1e-6)])
def test_tiny_variances_and_far_means_keep_their_digits(mean, variance):
    found = sl.NonlinearSystem([cos(X), X**2], [X, Y], []).moments([mean, 0], variance).cov
    with mpmath.workdps(80):
        m, s = mpmath.mpf(mean), mpmath.mpf(variance)
        wave = (1 + mpmath.exp(-2 * s) * mpmath.cos(2 * m)) / 2 - mpmath.exp(-s) * mpmath.cos(m) ** 2
        np.testing.assert_allclose(np.diagonal(found), [float(wave), float(4 * m * m * s + 2 * s * s)], rtol=1e-9)


def test_batches_units_and_pickles():
    system = sl.NonlinearSystem.from_continuous(RATE, STATE, CONTROL, 0.5, method="euler")
    batch = pickle.loads(pickle.dumps(system.moments([MEAN, MEAN + np.array([5e6, 0, 0, 0])], [COV, COV], U)))
    assert batch.method == "exact" and batch.cov.shape == (2, 4, 4)
    close(batch.cov[1], system.moments(MEAN, COV, U).cov, 1e-14)
    with pytest.raises(sl.InputError, match="cov holds 3"):
        system.moments([MEAN, MEAN], [COV] * 3, U)


def test_linear_moments_count_every_noise():
    gusts = sl.GaussianMixture([0.5, 0.5], [-1, 3], [1, 2])
    system = sl.LinearSystem(2, 1, noise=gusts, drift=1, scaled_noise=sl.ScaledNoise(state=0.5, control=1))
    mean, cov = system.moments(2, 3, 1)
    close([mean[0], cov[0, 0]], [4 + 1 + 1 + 1, 12 + (1.5 + 4) + (0.25 * 3 + 4)])


def test_linearize_agrees_to_first_order():
    system = sl.NonlinearSystem.from_continuous(RATE, STATE, CONTROL, 0.5, noise=NOISE)
    linear, nudge = system.linearize(MEAN, U), 1e-6 * np.arange(1, 7)
    close(linear.step(MEAN + nudge[:4], U + nudge[4:]), system.step(MEAN + nudge[:4], U + nudge[4:]), 1e-10)
    close(linear.noise, system.noise)
    close(system.linearize([0 * MEAN, MEAN], U).A[1], linear.A)
    in_symbols = system.linearize(STATE, CONTROL).subs(dict(zip(STATE + CONTROL, [*MEAN, *U])))
    close(in_symbols.B, linear.B)


def test_a_saturated_control_is_exact():
    from scipy import integrate, stats

    clipped = sympy.Min(sympy.Max(PUSH - 2 * X, -1), 1)
    found = sl.NonlinearSystem([X + clipped], [X], [PUSH]).moments(0.2, 0.5, 0.3)

    def average(f):
        weighted = lambda x: f(x + np.clip(0.3 - 2 * x, -1, 1)) * stats.norm.pdf(x, 0.2, 0.5**0.5)  # noqa: E731
        return integrate.quad(weighted, -9, 9, points=[-0.35, 0.65], epsabs=1e-13)[0]

    assert found.method == "exact"
    close([found.mean[0], found.cov[0, 0]], [average(float), average(np.square) - average(float) ** 2])


def test_sensors_that_read_angles_are_recognised():
    bearing, pi = sympy.atan2(Y, X - 1), sympy.pi
    periods = {
        bearing - HEADING: 2 * pi,
        180 * bearing / pi: 360,
        HEADING + 0.3: 2 * pi,
        sympy.Mod(X + 5, 24) - 5: 24,
        sympy.atan2(sin(X - Y), cos(X - Y)): 2 * pi,
        sin(HEADING): 0,
        X: 0,
    }
    car = sl.NonlinearSystem.from_continuous(RATE, STATE, CONTROL, 0.1, sensors=list(periods))
    assert car.sensing.periods == tuple(periods.values())
    spring = sl.NonlinearSystem([X + Y, Y - sin(X) - X], [X, Y], [], sensors=[X, Y], angles=None)
    assert spring.sensing.periods == (0, 0)
    assert sl.NonlinearSystem([X, Y], [X, Y], [], sensors=[bearing, Y], angles=[1]).sensing.periods == (0, 2 * pi)
    close(car.readings(MEAN)[:3], [-np.pi / 2 - 0.7, -90, 1])
    close(car.linearize(MEAN, U).C[0], [0.5, 0, -1, 0])
