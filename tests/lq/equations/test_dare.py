"""Stationary Riccati and Lyapunov equations."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
import sympy

import symlmg as sl
from symlmg.codegen import compiler
from symlmg.fields import FLOAT
from symlmg.lq.equations.doubling import doubled_riccati

from ...helpers import close, outside, report


def relative(found, expected):
    return np.linalg.norm(np.asarray(found, float) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("case", outside("darex.json"), ids=lambda case: case["name"])
def test_darex(case):
    solution = sl.dare(*(case[name] for name in "ABQR"), N=case["N"])
    error = relative(solution.S, case["X_ref"])
    assert error <= (1e-7 if case["closed_loop_radius"] == 1 else 1e-12)
    assert error <= 10 * solution.error_estimate
    close(solution.K, case["K_ref"], 1e-9)


@pytest.mark.parametrize("r", [3.0, 7e5, 2e9, 3e13, 1e16])
def test_a_pole_near_the_unit_circle_has_a_known_solution(r):
    Q = np.array([[9.0, 6], [6, 4]])
    solution = sl.dare([[4, 3], [-4.5, -3.5]], [1, -1], Q, r)
    assert relative(solution.S, (1 + np.sqrt(1 + 4 * r)) / 2 * Q) < 1e-12


@pytest.mark.parametrize(("n", "m"), [(1, 1), (4, 2), (7, 1), (30, 8)])
@pytest.mark.parametrize("patience", [0, np.inf])
def test_random_problems_match_scipy(n, m, patience, monkeypatch):
    monkeypatch.setattr(compiler, "PATIENCE", patience)
    rng = np.random.default_rng(n)
    A = rng.normal(size=(n, n)) / np.sqrt(n)
    B = rng.normal(size=(n, m))
    root = rng.normal(size=(n + m, n + m))
    H = root @ root.T
    solution = sl.dare(A, B, H[:n, :n], H[n:, n:], N=H[:n, n:])
    assert relative(solution.S, scipy.linalg.solve_discrete_are(A, B, H[:n, :n], H[n:, n:], s=H[:n, n:])) < 1e-10
    assert abs(solution.poles).max() < 1 and solution.error_estimate < 1e-12
    assert (
        relative(sl.dare(A, B, np.eye(n), np.eye(m)).S, scipy.linalg.solve_discrete_are(A, B, np.eye(n), np.eye(m)))
        < 1e-10
    )


def test_the_stabilising_branch_and_the_boundary():
    close(sl.dare(2, 1, 0, 1).S, [[3]], 1e-14)
    close(sl.dare([[1, 0.1], [0, 1]], [0, 0.1], np.diag([0, 1]), 1).S, np.diag([0, (1 + np.sqrt(401)) / 2]), 1e-13)
    close(sl.dare([[2, -1], [1, 0]], [1, 0], np.diag([0, 1]), 0).S, np.eye(2), 1e-14)
    close(sl.dare(2, [1, 1], 1, np.zeros((2, 2))).S, [[1]], 1e-14)


def test_radicals_and_multiprecision():
    a, b, q, r = sympy.symbols("a b q r", positive=True)
    solution = sl.dare(a, b, q, r)
    numbers = {a: 1.5, b: 0.5, q: 2, r: 3}
    close(solution.S.subs(numbers), scipy.linalg.solve_discrete_are(1.5, 0.5, 2, 3))
    close(solution.K.subs(numbers), sl.dare(1.5, 0.5, 2, 3).K)
    with mpmath.workdps(80):
        assert abs(sl.dare(1, 1, 1, 1, field=80).S[0, 0] - mpmath.phi) < 1e-78
    with pytest.raises(sl.InputError, match="multiprecision"):
        sl.dare([[a, 1, 0], [0, 1, 1], [0, 0, 1]], [0, 0, 1], np.eye(3), 1)


@pytest.mark.parametrize("name", list("ABQRN"))
def test_jacobians_match_differences(name):
    rng = np.random.default_rng(3)
    model = {
        "A": rng.normal(size=(3, 3)),
        "B": rng.normal(size=(3, 2)),
        "Q": np.eye(3),
        "R": np.eye(2),
        "N": 0.1 * np.ones((3, 2)),
    }
    move = rng.normal(size=model[name].shape)
    move = move + move.T if name in "QR" else move
    above, below = (sl.dare(**(model | {name: model[name] + h * move})) for h in (1e-6, -1e-6))
    solution = sl.dare(**model)
    for part in "SK":
        expected = (getattr(above, part) - getattr(below, part)) / 2e-6
        close(getattr(solution.derivative(**{name: move}), part), expected, 1e-6)
        close(np.tensordot(getattr(solution.jacobian(name), part), move), expected, 1e-6)


def test_dlyap():
    rng = np.random.default_rng(0)
    A, Q = rng.normal(size=(5, 5)) / 4, np.diag([1.0, 2, 0, -1, 3])
    close(sl.dlyap(A, Q), scipy.linalg.solve_discrete_lyapunov(A, Q), 1e-13)
    slow = 1 - 2.0**-40
    close(sl.dlyap(slow, 1) * 2.0**-40 * (1 + slow), [[1]], 1e-14)
    close(sl.dlyap(np.diag([2, 0.5]), np.diag([0, 3])), np.diag([0, 4]))
    a, b = sympy.symbols("a b")
    M = sympy.Matrix([[a, 1], [b, 0]])
    X = sl.dlyap(M, sympy.eye(2))
    assert (M * X * M.T + sympy.eye(2) - X).applyfunc(sympy.cancel).is_zero_matrix


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sl.dare(np.diag([2, 0.5]), [0, 1], np.eye(2), 1), "not stabilisable.*eigenvalue 2"),
        (lambda: sl.dare([[1.25, 0.75], [0.75, 1.25]], [1, -1], np.eye(2), 1), "eigenvalue 2"),
        (lambda: sl.dare(np.diag([1, 0.5]), [0, 1], np.eye(2), 1), "eigenvalue 1"),
        (lambda: sl.dare(np.eye(2), np.eye(2), np.array([[1.0, 1], [0, 1]]), np.eye(2)), "Q is not symmetric"),
        (lambda: sl.dare(np.full((1, 1), np.nan), *np.ones((3, 1, 1))), "A holds nan"),
        (lambda: sl.dare(0.5, 1, -1, 1), "no stabilising solution"),
        (lambda: sl.dlyap(2, 1), "diverges.*eigenvalue 2"),
        (lambda: sl.dlyap(2, 1, field="exact"), "diverges"),
        (lambda: sl.dlyap([[1, 1], [0, 1]], np.eye(2)), "unit circle"),
        (lambda: sl.dlyap([[0.6, 0.8], [-0.8, 0.6]], np.eye(2)), "unit circle"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(sl.SymlmgError, match=words):
        call()


@pytest.mark.parametrize(
    "name",
    [
        "wrong-branch",
        "undetectable-scalar",
        "random-3x3",
        "singular-R",
        "singular-A-delay",
        "roundoff-asymmetry",
        "gradient",
    ],
)
def test_reported_solutions(name):
    given, expected = report(f"dare-{name}")
    solution = sl.dare(*(given[key] for key in "ABQR"), N=given["N"])
    close(solution.S, expected["X"], 1e-12)
    for key in given.get("differentiate", []):
        close(solution.jacobian(key).S.item(), expected[f"dX/d{key}"], 1e-13)


def test_reported_lyapunov_equations():
    given, expected = report("dlyap-transpose")
    value, covariance = expected.values()
    close(sl.dlyap(np.transpose(given["A"]), given["Q"]), value, 1e-13)
    close(sl.dlyap(given["A"], given["Q"]), covariance, 1e-13)
    given, expected = report("dlyap-double-integrator")
    close(sl.dlyap(0.9**0.5 * np.transpose(given["A"]), given["Q"]), list(expected.values())[1], 1e-13)


@pytest.mark.parametrize("m", [1, 7, 20])
def test_doubling_with_few_controls_needs_no_refinement(m):
    """``dare`` would refine a wrong guess, and so hide it."""
    n, rng = 40, np.random.default_rng(m)
    F, root = rng.normal(size=(n, n + m)) / 7, rng.normal(size=(n + m, 2 * (n + m)))
    H = root @ root.T
    expected = scipy.linalg.solve_discrete_are(F[:, :n], F[:, n:], H[:n, :n], H[n:, n:], s=H[:n, n:])
    close(doubled_riccati(F, H, FLOAT), expected)
