"""The four kernels on small dense inputs with no special structure, where any wrong sign, index or factor shows."""

import itertools
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import sympy
from scipy import sparse

import symlmg as sl
from symlmg.algebra.step import orthogonalise
from symlmg.fields import FLOAT
from symlmg.games.values import horizon
from symlmg.lq.riccati import Unbounded, riccati_step
from symlmg.tabular import linear_equations as linear

from .helpers import close, gauss_hermite

A, B = np.array([[0.7, 0.3], [-0.2, 0.5]]), np.array([[0.3, -0.1], [0.2, 0.4]])
DRIFT, NOISE = np.array([0.2, -0.3]), np.array([[0.06, 0.02], [0.02, 0.05]])
POINT = np.array([0.4, -0.7])


def dense_cost():
    x, y = sl.coordinates(2)
    bump = sl.gaussian([0.3, -0.2], cov=[[1.5, 0.4], [0.4, 2]]) * (1 + x**4 * y**2 - 2 * x**3 * y + y)
    return bump + sl.gaussian(0.5, cov=2, on=[1], dim=2) + 0.5 * sl.gaussian(-1, cov=3, on=[0], dim=2) + x**2 * y - y


def test_the_gaussian_step():
    x, y = variables = sympy.symbols("x y")
    growing = [sl.GaussPoly.from_sympy(sympy.exp(e) * (x**2 * y + y + 1), variables) for e in (y / 2 - x**2, x - y / 3)]
    for function in (dense_cost(), *growing):
        close(function.propagate(A, DRIFT, NOISE)(POINT), gauss_hermite(function, A @ POINT + DRIFT, NOISE))


def test_the_gaussian_step_factors_the_covariance():
    forms, variances = np.vstack([A, B]), np.array([0.5, 2, 1])
    found = orthogonalise(forms, np.eye(4), variances, NOISE, FLOAT)
    joint, L = forms @ NOISE @ forms.T + np.diag([*variances, 0]), found.multipliers
    close(L * found.variances @ L.T + np.diag([0, 0, 0, found.covariance.item()]), joint)


def test_the_gaussian_step_in_symbols():
    (x,), s = sl.coordinates(1), sympy.Symbol("s", positive=True)
    once = (sl.gaussian(0, cov=1) * x**2).propagate(cov=s)
    assert sympy.simplify(once.expect(0, s) - 2 * s / (1 + 2 * s) ** sympy.Rational(3, 2)) == 0


def test_finite_horizon_values():
    cost, final = dense_cost(), dense_cost() * sl.coordinates(2)[0]
    system, W = sl.LinearSystem(A, B, noise=NOISE, drift=DRIFT), NOISE + B @ B.T
    for steps, discount, costs in [
        (3, 0.8, cost),
        (3, 1, [cost, 2 * cost, -cost]),
        (2, 0.8, [cost, final]),
        (0, 1, cost),
        (1, 1, 0 * cost),
    ]:
        solution = sl.solve_lmg(system, costs, sl.FiniteHorizon(steps, final=final, discount=discount))
        each = [*(costs if isinstance(costs, list) else [costs] * steps), final]
        for t in reversed(range(steps + 1)):
            mean, cov, total = POINT, np.zeros((2, 2)), 0
            for delay, function in enumerate(each[t:]):
                total += discount**delay * gauss_hermite(function, mean, cov)
                mean, cov = A @ mean + DRIFT, A @ cov @ A.T + W
            close(solution.value[t](POINT), total)


def test_exact_values_asked_for_in_any_order():
    half = sympy.Rational(1, 2)
    cost = sl.gaussian(0, cov=1) + sl.coordinates(1)[0] ** 2
    solution = sl.solve_lmg(sl.LinearSystem(1, 1), cost, sl.FiniteHorizon(3, final=3 * cost, discount=half))
    for t in (3, 2, 0, 1):
        terms = [half**k * (1 / sympy.sqrt(1 + k) + k) for k in range(4 - t)]
        assert sympy.simplify(solution.value[t].expect(0, 0) - sum(terms) - 2 * terms[-1]) == 0


def test_equal_terms_of_values_merge():
    for field in ("float64", "exact"):
        still = sl.solve_lmg(sl.LinearSystem(1, 0), sl.gaussian(0, cov=1), sl.FiniteHorizon(5), field=field)
        assert still.value[0].term_count == 1


def test_values_past_the_limits_are_refused():
    mixed = sl.LinearSystem(0.9, 1, noise=sl.GaussianMixture([0.5, 0.5], [[-1], [1]], [[[1]], [[2]]]))
    with mock.patch.object(horizon, "MOST_MIXED_TERMS", 7), pytest.raises(sl.LimitError):
        sl.solve_lmg(mixed, 0, sl.FiniteHorizon(3, final=sl.gaussian(0, cov=1)))
    cost = sum(sl.gaussian(i, cov=1) for i in range(30))
    with mock.patch.object(horizon.Dynamics, "jumps", side_effect=AssertionError), pytest.raises(sl.LimitError):
        sl.solve_lmg(sl.LinearSystem(1, 1), cost, sl.FiniteHorizon(10_000_000))


def test_the_riccati_step_in_any_units():
    for state, first, second in itertools.product([1e-9, 1.0, 1e9], repeat=3):
        # Both controls move the one state, and only a difference in their linear costs is unbounded.
        F = np.array([[2 * state, first, second]])
        H = np.diag([state**2, 0, 0])
        V = np.array([[5.0]])
        gain, value = riccati_step(F, H, V, FLOAT)
        close([value[0, 0] / state**2, (F[0, 1:] @ gain)[0] / state], [1, 2])
        H[0, 1:] = H[1:, 0] = state * np.array([first, second * (1 + 1e-12)])
        riccati_step(F, H, V, FLOAT)
        H[0, 2] = H[2, 0] = state * second * 1.001
        with pytest.raises(Unbounded):
            riccati_step(F, H, V, FLOAT)
        gain, value = riccati_step(F, np.diag([0, first**2, second**2]), V, FLOAT)
        close(value / state**2, [[20 / 11]])


def test_the_riccati_step():
    Q = np.diag([1.0, 2])
    R = np.array([[2, 0.3], [0.3, 1]])
    N = np.array([[0.1, 0.2], [0, -0.3]])
    S = 10 * NOISE
    gain = np.linalg.solve(R + B.T @ S @ B, B.T @ S @ A + N.T)
    for field in ("float64", "exact", 30):
        found = sl.lqr(sl.LinearSystem(A, B), Q, R, sl.FiniteHorizon(1, final=S), N=N, field=field)
        close(np.array(found.K[0], float), gain)
        close(np.array(found.S[0], float), Q + A.T @ S @ A - (A.T @ S @ B + N) @ gain)


def test_the_riccati_step_with_idle_controls():
    system, horizon = sl.LinearSystem(2, [[0, 1, 3]]), sl.FiniteHorizon(1, final=5)
    for field in ("float64", "exact", 30):
        found = sl.lqr(system, 1, np.zeros((3, 3)), horizon, field=field)
        gain = np.array(found.K[0], float).ravel()
        close([gain[0], gain @ [0, 1, 3], float(found.S[0][0, 0])], [0, 2, 1])
        with pytest.raises(sl.IllPosedError):
            sl.lqr(system, 1, np.zeros((3, 3)), horizon, r=[0, 1, 1], field=field)


def test_the_riccati_step_with_an_adversary():
    D, S, gamma = np.array([[0.5], [0.2]]), 10 * NOISE, 0.6
    threshold = np.sqrt(D.T @ S @ D).item()
    for field in ("float64", "exact"):

        def solve(gamma, R=1, field=field):
            horizon = sl.FiniteHorizon(1, final=S)
            return sl.lq_game(sl.LinearSystem(A, B), np.eye(2), R * np.eye(2), horizon, D=D, gamma=gamma, field=field)

        inner = S @ np.linalg.inv(np.eye(2) + (B @ B.T - D @ D.T / gamma**2) @ S)
        close(np.array(solve(gamma).S[0], float), np.eye(2) + A.T @ inner @ A)
        # The adversary's response adds curvature, so the controller's cost may be somewhat negative.
        worst = S + S @ D @ D.T @ S / (gamma**2 - threshold**2)
        least = np.linalg.eigvalsh(B.T @ worst @ B)[0]
        solve(1.001 * threshold), solve(gamma, -0.99 * least)
        for refused in ((0.999 * threshold,), (gamma, -1.01 * least)):
            with pytest.raises(sl.IllPosedError):
                solve(*refused)


def chains():
    rng = np.random.default_rng(0)
    for size, convert in [(4, np.asarray), (300, np.asarray), (300, sparse.csr_array)]:
        P = rng.random((size, size)) * (
            abs(np.subtract.outer(range(size), range(size))) < (3 if convert is not np.asarray else size)
        )
        P /= P.sum(axis=1, keepdims=True)
        yield P, sl.FiniteSystem([convert(P)]), rng.normal(1, 1, size), None
    P = np.array([[1, 2, 1], [0, 1, 3], [2, 1, 1]]) * Fraction(1, 4)
    yield P.astype(float), sl.FiniteSystem([P]), np.array([1, -2, 5]), "exact"


def test_the_bellman_equations_of_a_chain():
    for P, system, cost, field in chains():
        final, terminal = np.arange(len(P)) + 2, np.arange(len(P)) % 3 == 1

        def solve(criterion, system=system, cost=cost, field=field):
            solution = sl.solve_lmg(system, cost, criterion, field=field)
            return np.array(solution.value, float).squeeze(), solution.average_cost

        v, _ = solve(sl.FiniteHorizon(2, final=final, discount=0.75))
        close(v, [cost + 0.75 * P @ v[1], cost + 0.75 * P @ final, final])
        v, c = solve(sl.Discounted(0.75))
        close(v, cost + 0.75 * P @ v)
        assert c is None
        v, c = solve(sl.AverageCost())
        close(v + float(c), cost + P @ v)
        assert abs(v.mean()) < 1e-9
        v, _ = solve(sl.FirstExit(terminal, final=final))
        close(v, np.where(terminal, final, cost + P @ v))


def test_a_chain_with_a_cost_for_each_step():
    P, system, cost, _ = next(chains())
    close(sl.solve_lmg(system, [cost, 3 * cost], sl.FiniteHorizon(2)).value[0], cost + 3 * P @ cost)


def test_each_method_solves_a_chain_alone():
    for (P, system, cost, _), discount in itertools.product(list(chains())[:3], [0.9, 1]):
        change, shift = linear._direct(system.chain(np.ones((len(P), 1))), discount, False)(cost, 0)
        close(change + shift, cost + discount * P @ change)
    P, _, cost, _ = list(chains())[1]
    for scale, discount, start in itertools.product([1e-8, 1e8], [0.9, 1], [None, cost]):
        with mock.patch.object(linear, "_direct", side_effect=AssertionError):
            v, c = linear.solve_chain(P, scale * cost, discount, start=None if start is None else scale * start)
        close((v + c) / scale, cost + discount * P @ v / scale)


def test_a_chain_refines_rough_corrections_and_refuses_bad_ones():
    P, cost = np.full((2, 2), 0.5), np.array([1e9, 3e9])

    def solve(correct, start=None, cost=cost):
        with mock.patch.object(linear, "_correctors", return_value=[correct]):
            return linear.solve_chain(P, cost, 0.5, start=start)[0]

    close(solve(lambda residual, share: (0.99 * (residual + P @ residual), 0)), [3e9, 5e9], 1e-9)
    close(solve(lambda residual, share: (0.99 * (residual + P @ residual), 0), cost=cost / 1e18) * 1e9, [3, 5], 1e-9)
    exact = mock.Mock(return_value=(np.array([3e9, 5e9]), 0))
    solve(exact)
    assert exact.call_args.args[1] == pytest.approx(linear.TOLERANCE, rel=1e-9, abs=0)
    close(solve(None, start=np.array([3e9, 5e9])), [3e9, 5e9])
    for change, error in [(1e6, sl.ConvergenceError), (1e30, sl.IllPosedError), (np.nan, sl.IllPosedError)]:
        with pytest.raises(error):
            solve(lambda residual, share, change=change: (np.array([change, 0]), 0))


def test_the_bellman_equation_of_a_decision_process():
    rng = np.random.default_rng(0)
    P, cost, final = rng.dirichlet(np.ones(3), (2, 3)), rng.normal(size=(3, 2)), rng.normal(size=3)
    solution = sl.solve_mdp(sl.FiniteSystem(P), cost, sl.FiniteHorizon(2, final=final, discount=0.75))
    Q = cost + 0.75 * np.einsum("asn,tn->tsa", P, solution.value[1:])
    close(solution.value, [*Q.min(axis=2), final])
    assert (solution.actions == Q.argmin(axis=2)).all()
