"""``care``, ``lyap``, the continuous filter, and tracking in both kinds of time."""

import control
import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import sympy

import symlmg as sl

from ...helpers import close


def drawn(seed, n=3, m=2):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(n + m, n + m + 2))
    H = root @ root.T
    return rng.normal(size=(n, n)), rng.normal(size=(n, m)), H[:n, :n], H[n:, n:], H[:n, n:]


def by_eigenvectors(A, B, Q, R, digits=90):
    """From the stable subspace of the Hamiltonian matrix."""
    with mpmath.workdps(digits):
        A, B, Q, R = (np.array(mpmath.matrix(np.atleast_2d(M).tolist()).tolist()) for M in (A, B, Q, R))
        G, n = B @ np.array((mpmath.matrix(R.tolist()) ** -1).tolist()) @ B.T, len(A)
        values, vectors = mpmath.eig(mpmath.matrix(np.block([[A, -G], [-Q, -A.T]]).tolist()))
        stable = mpmath.matrix(np.array(vectors.tolist())[:, [value.real < 0 for value in values]].tolist())
        return (stable[n:, :] * stable[:n, :] ** -1).apply(mpmath.re)


HARD = {
    "barely reached": (np.diag([1.0, -2]), [[1e-6], [0]], np.ones((2, 2)), 1),
    "cheap": ([[-0.1, 0], [0, -0.02]], [[0.1, 0], [0.001, 0.01]], [[100, 1e3], [1e3, 1e4]], [[1 + 1e-8, 1], [1, 1]]),
    "badly scaled": ([[0, 1e9], [0, 0]], [[0], [1]], np.eye(2), 1),
    "near the axis": ([[1 + 1e-7, 1], [1, 1 + 1e-7]], np.eye(2), 1e-14 * np.eye(2), np.eye(2)),
    "indefinite": ([[3 - 1e-6, 1], [4, 2 - 1e-6]], [[1], [1]], [[4e-6 - 11, 2e-6 - 5], [2e-6 - 5, 2e-6 - 2]], 1),
    "stiff": ([[-1e8, 1, 0], [1, -1, 1], [0, 1e-9, 1e-8]], [[1], [0], [1e-8]], np.eye(3), 1),
    "unseen and unstable": (np.diag([1e-9, -1]), [[1], [1]], np.diag([0, 1]), 1),
    "lightly damped": ([[0, 1], [-1e6, -1e-9]], [[0], [1]], 1e-12 * np.eye(2), 1),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_problems_match_multiprecision(name):
    found, exact = sl.care(*HARD[name]), np.array(by_eigenvectors(*HARD[name]).tolist(), float)
    roots = np.sqrt(abs(np.diagonal(exact)))
    error = abs((found.S - exact) / roots / roots[:, None]).max()
    assert error <= 4 * found.error_estimate + 1e-15 < 1e-11


@pytest.mark.parametrize("n", [3, 40])
def test_care_and_lyap_match_scipy(n):
    A, B, Q, R, N = drawn(n, n, 2 + n // 4)
    found, S = sl.care(A, B, Q, R, N=N), scipy.linalg.solve_continuous_are(A, B, Q, R, s=N)
    close(found.S, S, 1e-8)
    close(found.K, np.linalg.solve(R, B.T @ S + N.T), 1e-8)
    assert found.poles.real.max() < 0
    close(sl.lyap(A - B @ found.K, Q), scipy.linalg.solve_continuous_lyapunov(A - B @ found.K, -Q), 1e-8)


def test_digits_are_all_right():
    A, B, Q, R, _ = drawn(1)
    with mpmath.workdps(90):
        assert (
            mpmath.norm(mpmath.matrix(sl.care(A, B, Q, R, field=60).S.tolist()) - by_eigenvectors(A, B, Q, R)) < 1e-57
        )
    stiff = sympy.Matrix([[-(2**40), 1], [1, -sympy.Rational(1, 2**30)]])
    X = sl.lyap(stiff, sympy.eye(2))
    assert stiff * X + X * stiff.T == -sympy.eye(2)
    close(sl.lyap(stiff, np.eye(2)) / np.array(X, float), np.ones((2, 2)), 1e-12)
    assert abs(sympy.Float(sl.lyap(stiff, sympy.eye(2), field=40)[1, 1], 60) / X[1, 1] - 1) < 1e-39


@pytest.mark.parametrize("name", "ABQRN")
def test_derivatives_match_differences(name):
    given = dict(zip("ABQRN", drawn(2)))
    move = dict(zip("ABQRN", drawn(3)))[name]
    found = sl.care(**given)
    above, below = (sl.care(**given | {name: given[name] + h * move}) for h in (1e-6, -1e-6))
    close(found.derivative(**{name: move}).S, (above.S - below.S) / 2e-6, 1e-6)
    close(np.tensordot(found.jacobian(name).K, move), (above.K - below.K) / 2e-6, 1e-6)


def test_formulas_hold_wherever_their_conditions_do():
    symbols = a, b, q, r, n = sympy.symbols("a b q r n")
    formula, held = sl.care(a, b, q, r, N=n), 0
    for values in np.random.default_rng(0).normal(size=(25, 5)):
        numbers = dict(zip(symbols, values))
        if all(condition.subs(numbers) for condition in formula.conditions):
            held += 1
            close(float(formula.S[0].subs(numbers)), formula.subs(numbers).S[0, 0])
            assert formula.poles[0].subs(numbers) < 0
        else:
            with pytest.raises(sl.IllPosedError):
                formula.subs(numbers)
    assert 5 < held < 25
    spring = sl.lyap([[0, 1], [-a, -b]], sympy.diag(0, q))
    assert spring.plain == sympy.diag(q / (2 * a * b), q / (2 * b))
    assert np.isnan(sl.lambdify([a, b, q], spring)(1, [1, -1], 1)[:, 0, 0]).tolist() == [False, True]
    assert np.isnan(sl.lambdify(a, sl.dlyap(a, 1))([0.5, 2]).ravel()).tolist() == [False, True]


def test_refusals_name_the_cause():
    turn = np.linalg.qr(drawn(0)[0])[0]
    with pytest.raises(sl.IllPosedError, match=r"not stabilisable.*eigenvalue 0\."):
        sl.care(turn @ np.diag([0, -1, -2]) @ turn.T, turn @ [0, 1, 1], np.eye(3), 1)
    with pytest.raises(sl.IllPosedError, match="R is singular"):
        sl.care(1, 1, 1, 0)
    with pytest.raises(sl.IllPosedError, match="no stabilising solution"):
        sl.care(1, 1, -2, 1)
    with pytest.raises(sl.IllPosedError, match="integral diverges"):
        sl.lyap([[0, 1], [-1, 0]], np.eye(2))
    with pytest.raises(sl.IllPosedError, match="not detectable"):
        sl.kalman_bucy(np.diag([0, -1]), [0, 1], noise=[0, 1], sensor_noise=1)
    with pytest.raises(sl.InputError, match="discrete time"):
        sl.care(control.ss(1, 1, 1, 0, dt=0.1), 1, 1)


@pytest.mark.parametrize("field", [None, 30, "exact"])
def test_unseen_neutral_modes_are_left_alone(field):
    differences = np.array([[1, -1], [-1, 1]])
    for solve, rest in ((sl.care, 0), (sl.dare, 1)):
        found = solve(rest * np.eye(2), [1, -1], differences, 1, field=field)
        close(np.array(found.S, float), solve(rest, 2, 1, 1).S * differences)
        assert not np.array(solve(rest, 0, 0, 1, field=field).S, float).any()
    close(np.array(sl.lyap(-differences, differences, field=field), float), differences / 4)


def test_an_unseen_mode_that_grows_is_still_stabilised():
    found = sl.dare(np.diag([1, 2, 0.5]), [0, 1, 1], np.diag([0, 0, 1]), 1)
    close(found.S[1:, 1:], scipy.linalg.solve_discrete_are(np.diag([2, 0.5]), np.ones((2, 1)), np.diag([0, 1]), 1))


def test_other_libraries_systems_and_their_results():
    A, B, Q, R, _ = drawn(4)
    C, larger = B.T, scipy.linalg.block_diag(Q, R)
    plant, sampled = control.ss(A, B, C, 0), control.ss(A, B, C, 0, dt=1)
    close(sl.care(scipy.signal.StateSpace(A, B, C, 0 * R), Q, R).K, control.lqr(plant, Q, R)[0])
    close(sl.care(plant, Q=larger, R=R, integral_action=C).K, control.lqr(plant, larger, R, integral_action=C)[0])
    close(
        sl.dare(sampled, larger, R, integral_action=C).K, control.dlqr(sampled, larger, R, integral_action=C)[0], 1e-8
    )
    gain, cov, _ = control.lqe(A, np.eye(3), C, Q, R)
    found = sl.kalman_bucy(plant, noise=Q, sensor_noise=R)
    close(found.gain, gain)
    close(found.cov, cov)
    w = sympy.Symbol("w", positive=True)
    assert sl.kalman_bucy(0, 1, noise=w, sensor_noise=1).subs({w: 4}).gain[0] == 2


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_reference_is_tracked_with_no_steady_error(outputs):
    A, B, Q, R, N = drawn(5)
    C = N.T[:outputs]
    for found, dt in ((sl.care(A, B, Q, R), 0), (sl.dare(A, B, Q, R), 1)):
        loop = control.ss(A - B @ found.K, B @ found.reference_gain(C), C, 0, dt=dt)
        close(np.atleast_2d(loop.dcgain()), np.eye(outputs))
    with pytest.raises(sl.IllPosedError, match="only 0 of the 1 outputs"):
        sl.care([[0, 1], [0, 0]], [0, 1], np.eye(2), 1).reference_gain([0, 1])
