"""``lqr`` under risk aversion, scaled noise, a forced final state and stiff weights, against dense oracles."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
import sympy

import symlmg as sl

from ..exporting.targets import TOLERANCE, build
from ..helpers import close

A, B = np.array([[0.9, 0.4, 0], [0, 1.05, 0.3], [0.2, 0, 0.7]]), np.array([[0, 0.25], [0.5, 0], [1, 0.5]])
Q, R, W = np.diag([1.0, 2, 0.5]), np.diag([1.0, 3]), np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 40
DRIFT, TARGET, X0 = np.array([0.1, 0, -0.2]), np.array([1.0, -1, 2]), np.array([0.5, 1, -1])
SCALED = [
    sl.ScaledNoise(state=0.2 * A.T, control=0.3 * B[::-1], offset=DRIFT),
    sl.ScaledNoise(control=0.4 * B),
]


def risky_cost(K, k, theta, discount):
    """``log E exp(theta cost) / theta`` of a policy, as one Gaussian integral over all of its noise."""
    steps, (variances, axes) = len(K), np.linalg.eigh(W)
    x = np.zeros((3, 1 + 3 * steps))
    x[:, 0], one, form = X0, np.eye(1, 1 + 3 * steps), 0
    for t in range(steps):
        u, e = -K[t] @ x - k[t][:, None] * one, x - TARGET[:, None] * one
        form = form + discount**t * (e.T @ Q @ e + u.T @ R @ u)
        x = A @ x + B @ u + DRIFT[:, None] * one
        x[:, 1 + 3 * t : 4 + 3 * t] += axes * np.sqrt(abs(variances))
    e = x - TARGET[:, None] * one
    form = form + discount**steps * e.T @ Q @ e
    inner, slope = np.eye(3 * steps) - theta * form[1:, 1:], form[0, 1:]
    return (form[0, 0] + theta * slope @ np.linalg.solve(inner, slope) - np.linalg.slogdet(inner)[1] / theta) / 2


@pytest.mark.parametrize("theta", [0.5, -4])
def test_risk_sensitive_control_minimises_its_objective(theta):
    system = sl.LinearSystem(A, B, noise=W, drift=DRIFT)
    found = sl.lqr(system, Q, R, sl.FiniteHorizon(5, final=Q, discount=0.9), reference=TARGET, risk_aversion=theta)
    least, rng = risky_cost(found.K, found.k, theta, 0.9), np.random.default_rng(0)
    close(found.value[0](X0), least)
    dK, dk = 1e-4 * rng.normal(size=found.K.shape), 1e-4 * rng.normal(size=found.k.shape)
    above, below = (risky_cost(found.K + s * dK, found.k + s * dk, theta, 0.9) - least for s in (1, -1))
    assert above > 0
    assert abs(above - below) < 0.01 * above


@pytest.mark.parametrize("field", [None, 30])
@pytest.mark.parametrize(("theta", "scaled"), [(0.5, None), (-4, None), (1e-13, None), (None, SCALED)])
def test_the_stationary_solution_is_the_limit(theta, scaled, field):
    system = sl.LinearSystem(A, B, noise=W, drift=DRIFT, scaled_noise=scaled)
    long = sl.lqr(system, Q, R, sl.FiniteHorizon(150), reference=TARGET, risk_aversion=theta)
    found = sl.lqr(system, Q, R, sl.AverageCost(), reference=TARGET, risk_aversion=theta, field=field)
    close(found.S, long.S[0])
    close(found.policy(X0), long.policy(X0, 0))
    close(found.average_cost, long.constant[0] - long.constant[1])
    assert found.error_estimate < (1e-29 if field else 1e-12)


def test_breakdown_is_refused_at_the_threshold_of_the_game():
    system, root = sl.LinearSystem(A, B, noise=W), np.array([[2, 0], [1, 1], [0, 2]]) / 80**0.5
    for criterion in (sl.FiniteHorizon(6), sl.AverageCost()):
        threshold = sl.smallest_gamma(system, Q, R, criterion, D=root) ** -2
        sl.lqr(system, Q, R, criterion, risk_aversion=0.999 * threshold)
        for factor in (1.001, 50):
            with pytest.raises(sl.IllPosedError, match=r"breaks down.*risk_aversion"):
                sl.lqr(system, Q, R, criterion, risk_aversion=factor * threshold)
    with pytest.raises(sl.InputError, match="no stationary optimum"):
        sl.lqr(system, Q, R, sl.Discounted(0.9), risk_aversion=1)


def expected_cost(system, K, k, references):
    """From the second moments of ``[1, x]``."""
    moments, total = np.outer(np.r_[1, X0], np.r_[1, X0]), 0
    for t, reference in enumerate(references[:-1]):
        z, e = np.vstack([np.eye(4), -np.column_stack([k[t], K[t]])]), np.column_stack([-reference, np.eye(3)])
        total += 0.9**t * ((e.T @ Q @ e + z[4:].T @ R @ z[4:]) * moments).sum() / 2
        moves = [np.vstack([np.eye(1, 6), np.column_stack([DRIFT, A, B])]) @ z]
        moves += [
            np.vstack([np.zeros(6), np.column_stack([p.offset, p.state, p.control])]) @ z for p in system.scaled_noise
        ]
        moments = sum(move @ moments @ move.T for move in moves) + scipy.linalg.block_diag(0, W)
    return total


def test_scaled_noise_is_priced_about_a_moving_reference():
    system, rng = sl.LinearSystem(A, B, noise=W, drift=DRIFT, scaled_noise=SCALED), np.random.default_rng(0)
    references = rng.normal(size=(7, 3))
    found = sl.lqr(system, Q, R, sl.FiniteHorizon(6, discount=0.9), reference=references)
    least = expected_cost(system, found.K, found.k, references)
    close(found.value[0](X0), least)
    dK, dk = 1e-4 * rng.normal(size=found.K.shape), 1e-4 * rng.normal(size=found.k.shape)
    above, below = (expected_cost(system, found.K + s * dK, found.k + s * dk, references) - least for s in (1, -1))
    assert abs(above - below) < 0.01 * above
    endless = sl.lqr(system, Q, R, sl.Discounted(0.9), reference=TARGET)
    close(endless.value(X0), expected_cost(system, [endless.K] * 300, [endless.k] * 300, [TARGET] * 301))


def test_the_threshold_of_uncertainty():
    """One state can be stabilised just when ``a^2 d^2 / (b^2 + d^2) < 1``."""
    for field in (None, "exact"):
        below, above = (sl.LinearSystem(a, 3, scaled_noise=sl.ScaledNoise(control=4)) for a in (1.24999, 1.25001))
        close(sl.lqr(below, 1, 0, sl.AverageCost(), field=field).S[0, 0], 1 / (1 - 0.64 * 1.24999**2))
        with pytest.raises(sl.IllPosedError, match="variance bounded"):
            sl.lqr(above, 1, 1, sl.AverageCost(), field=field)


@pytest.mark.parametrize("criterion", [sl.FiniteHorizon(2, final=1), sl.AverageCost()])
@pytest.mark.parametrize("kind", ["risk", "scaled"])
def test_formulas_hold_just_where_their_conditions_do(kind, criterion):
    (a, b, s), (q, w) = sympy.symbols("a b s", real=True), sympy.symbols("q w", positive=True)
    scaled = sl.ScaledNoise(state=s, control=w) if kind == "scaled" else None
    system = sl.LinearSystem(a, b, noise=w, scaled_noise=scaled)
    formula, held = sl.lqr(system, q, 1, criterion, risk_aversion=s if kind == "risk" else None), 0
    finite = isinstance(criterion, sl.FiniteHorizon)
    for values in np.random.default_rng(1).normal(size=(10, 5)):
        numbers = dict(zip((a, b, s, q, w), (*values[:3], *abs(values[3:]))))
        if all(condition.subs(numbers) for condition in formula.conditions):
            held, found = held + 1, formula.subs(numbers)
            for name in ("S", "K", "constant" if finite else "average_cost"):
                expression, expected = (getattr(s, name)[0] if finite else getattr(s, name) for s in (formula, found))
                close(expression.subs(numbers), expected)
        else:
            with pytest.raises(sl.IllPosedError):
                formula.subs(numbers)
    assert held > 3


@pytest.mark.parametrize("forced", [[1, 1, 1], [1, 0, 0]])
@pytest.mark.parametrize("controls", [1, 2])
def test_a_forced_final_state_is_the_limit_of_a_huge_cost(forced, controls):
    system = sl.LinearSystem(A, B[:, :controls], drift=DRIFT)
    found, limit = (
        sl.lqr(system, Q, R[:controls, :controls], sl.FiniteHorizon(6, final=final), reference=TARGET, field=field)
        for final, field in ((np.diag(np.where(forced, np.inf, 1)), None), (np.diag(np.where(forced, 1e30, 1)), 90))
    )
    close(found.K, limit.K)
    close(found.k, limit.k)
    close(found.value[0](X0), limit.value[0](X0))
    assert (np.isinf(found.S) == (abs(limit.S.astype(float)) > 1e20)).all()
    close((sl.simulate(system, found, x0=X0, steps=6).states[-1].ravel() - TARGET) * forced, np.zeros(3))


def test_a_forced_final_state_in_symbols_and_its_refusals():
    q = sympy.Symbol("q", positive=True)
    selling = sl.lqr(sl.LinearSystem(1, -1), q, 1, sl.FiniteHorizon(2, final=sympy.oo))
    assert [S[0] for S in selling.S] == [(q**2 + 3 * q + 1) / (q + 2), q + 1, sympy.oo]
    assert sl.lqr(sl.LinearSystem(sympy.S.Half, 1), 0, 1, sl.FiniteHorizon(1, final=np.inf)).S[0][0] == sympy.S(1) / 4
    with pytest.raises(sl.IllPosedError, match="value is infinite"):
        selling.value[2]
    for system, steps, cause in (
        (sl.LinearSystem(A, B[:, 0]), 2, "cannot bring every state"),
        (sl.LinearSystem(np.eye(3) / 3, B[:, 0] / 7), 1000, "cannot bring every state"),
        (sl.LinearSystem(A, B[:, 0], noise=W), 9, "undo the noise"),
    ):
        with pytest.raises(sl.IllPosedError, match=cause):
            sl.lqr(system, Q, 1, sl.FiniteHorizon(steps, final=np.inf))


@pytest.mark.parametrize("target", ["numpy", "c"])
def test_each_exports(target, tmp_path):
    theta = sympy.Symbol("theta", real=True)
    plant, horizon = sl.LinearSystem(A, B, noise=W, drift=DRIFT), sl.FiniteHorizon(6)
    risky = sl.lqr(plant, Q, R, horizon, risk_aversion=theta)
    call = build(risky, tmp_path, target)
    for number in (0.5, 0, -4):
        found = risky.subs({theta: number})
        close(call("control", X0, 1, number), found.policy(X0, 1), TOLERANCE[target])
        close(call("value", X0, 1, number), found.value[1](X0), TOLERANCE[target])
    assert np.isnan(call("value", X0, 1, 40.0)).all()
    for found in (
        sl.lqr(sl.LinearSystem(A, B, scaled_noise=SCALED), Q, R, horizon),
        sl.lqr(sl.LinearSystem(A, B), Q, R, sl.FiniteHorizon(6, final=np.inf), reference=TARGET),
    ):
        call = build(found, tmp_path, target)
        close(call("control", X0, 5), found.policy(X0, 5), TOLERANCE[target])
        close(call("gradient", X0, 4), found.value[4].gradient(X0), TOLERANCE[target])
    assert np.isnan(call("value", X0, 5)).all()


DIFFERENCES = np.array([[1.0, -1], [-1, 1]])


@pytest.mark.parametrize("controls", [[1, 1], [1, 0], np.eye(2)])
@pytest.mark.parametrize("weight", [1e15 * DIFFERENCES + np.eye(2), 1e17 * DIFFERENCES])
def test_soft_directions_survive_stiff_weights(weight, controls, stage):
    system = sl.LinearSystem([[0.75, 0.25], [0.125, 0.625]], controls, drift=[0.5, 0.5])
    price = np.eye(system.control_dim)
    for criterion in (sl.FiniteHorizon(6, final=weight), sl.Discounted(0.875)):
        found, exact = (sl.lqr(system, weight, price, criterion, field=field) for field in (None, 70))
        close(found.K, exact.K)
        for x in ([1, 1], [1, -2], [-3, -3]):
            with mpmath.workdps(70):
                expected = exact.value_at(0)([mpmath.mpf(entry) for entry in x])
            close(found.value_at(0)(x) / float(expected), 1)
    close(*(sl.dare(system.A, controls, weight, price, field=field).K for field in (None, 70)))


@pytest.mark.parametrize("weight", [DIFFERENCES, 1e15 * DIFFERENCES + np.eye(2)])
def test_exported_values_keep_their_digits_along_a_common_mode(weight, tmp_path):
    found = sl.lqr(sl.LinearSystem(np.eye(2), np.eye(2)), weight, np.eye(2), sl.Discounted(0.9))
    call = build(found, tmp_path, "numpy")
    for x in ([1e9 + 1, 1e9], [1.0, 1.0]):
        close(call("value", np.array(x)), found.value(x))


def test_a_forced_state_whose_scaled_noise_a_control_can_cancel():
    system = sl.LinearSystem(1.2, [[1, 0.5]], scaled_noise=sl.ScaledNoise(state=0.3, control=[[0, 0.4]], offset=0.1))
    forced, stiff = (sl.lqr(system, 1, np.eye(2), sl.FiniteHorizon(3, final=final)) for final in (np.inf, 1e11))
    for name in ("K", "k", "S"):
        assert getattr(forced, name)[:3] == pytest.approx(getattr(stiff, name)[:3], abs=1e-6)
