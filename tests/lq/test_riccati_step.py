"""One Riccati step against the plain matrix formulas."""

import itertools

import numpy as np
import pytest

import symlmg as sl
from symlmg.fields import FLOAT
from symlmg.lq.riccati import Unbounded, riccati_step

from ..helpers import close

A, B = np.array([[0.7, 0.3], [-0.2, 0.5]]), np.array([[0.3, -0.1], [0.2, 0.4]])
NOISE = np.array([[0.06, 0.02], [0.02, 0.05]])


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
