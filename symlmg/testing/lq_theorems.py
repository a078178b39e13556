"""The lecture's theorems, and the paper's on the LQ game, as properties of one linear-quadratic problem."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from symlmg.algebra.constructors import quadratic
from symlmg.errors import InputError
from symlmg.estimation.kalman import kalman_filter
from symlmg.estimation.kalman_steady import kalman_dual
from symlmg.estimation.lqg import lqg
from symlmg.fields import FLOAT, Array
from symlmg.fields.floats import square_root
from symlmg.fields.symbols import require_numbers
from symlmg.games.solve import solve_lmg
from symlmg.inputs.reading import read_count, read_rng
from symlmg.inputs.types import Numbers, Seed
from symlmg.lq.regulators.lq_game import lq_game, smallest_gamma
from symlmg.lq.regulators.lqr import lqr
from symlmg.models.criteria import FiniteHorizon
from symlmg.models.linear import LinearSystem, read_linear
from symlmg.models.protocols import ForeignSystem

from .reports import Finding, Report, agreement


def verify_lq(system: LinearSystem | ForeignSystem, Q: Numbers, R: Numbers, *, steps: int = 5, rng: Seed = 0) -> Report:
    """Check the Riccati theorems on a constant ``system``; if it has sensors, those of estimation and LQG too.

    ``Q`` (n, n) and ``R`` (m, m) are the costs over ``steps`` steps, and ``rng`` draws the readings. The report has a
    finding for each theorem.

    >>> import symlmg as sl
    >>> sl.testing.verify_lq(sl.LinearSystem(0.9, 1, noise=1, C=1, sensor_noise=2), 1, 1).ok
    True
    """
    system, steps = read_linear(system), read_count(steps, "steps", least=1, most=50)
    problem = lqr(system, Q, R, FiniteHorizon(steps)).problem
    require_numbers("verify_lq", problem)
    if system.lengths or problem.Q.ndim > 2 or problem.R.ndim > 2:
        raise InputError("verify_lq takes constant matrices.")
    if system.scaled_noise:
        raise InputError("system has scaled_noise, under which these theorems do not hold; leave it out.")
    plain = replace(system, A=FLOAT.array(system.A), drift=None)
    generator = read_rng(rng)
    given = (plain, FLOAT.array(problem.Q), FLOAT.array(problem.R), FiniteHorizon(steps, final=FLOAT.array(problem.Q)))
    return Report((*_control(*given), *(() if system.C is None else _estimation(*given, generator))))


def _control(system: LinearSystem, Q: Array, R: Array, horizon: FiniteHorizon) -> Iterator[Finding]:
    (A, B, _), T, n = system.matrices(FLOAT), horizon.steps, system.dim
    regulator = lqr(system, Q, R, horizon)
    # All controls at once: states are linear in [x0, u_0, u_1, ...], so the cost is one quadratic form.
    paths = [np.eye(n, n + T * len(R))]
    for t in range(T):
        paths.append(A @ paths[-1] + B @ np.eye(len(R), n + T * len(R), n + t * len(R)))
    form = sum(path.T @ Q @ path for path in paths) + block_diag(0 * Q, *[R] * T)
    least = form[:n, :n] - form[:n, n:] @ np.linalg.lstsq(form[n:, n:], form[n:, :n], rcond=1e-15)[0]
    yield agreement("Riccati equation", regulator.S[0], least, scale=1e-4 * abs(form[:n, :n]).max())
    if np.linalg.matrix_rank(R) < len(R):
        return
    S, spread = regulator.S[1], B @ np.linalg.solve(R, B.T)

    def woodbury(S: Array, spread: Array) -> Array:
        return Q + A.T @ np.linalg.solve(np.eye(n) + S @ spread, S) @ A

    scale = float(abs(Q).max() + (abs(A).T @ abs(S) @ abs(A)).max())
    yield agreement("Woodbury form", regulator.S[0], woodbury(S, spread), scale=scale)
    D = square_root(spread) if spread.any() else np.zeros((n, 1))
    gamma = 2 * smallest_gamma(system, Q, R, horizon, D=D) + 0.5
    game = lq_game(system, Q, R, horizon, D=D, gamma=gamma)
    yield agreement("LQ game", game.S[0], woodbury(game.S[1], spread * (1 - gamma**-2)), scale=scale)
    # With D = gamma B the players cancel, as in the Markov game, if the cost is small enough for the game to exist.
    growth = max(np.linalg.norm(path[:, :n], 2) for path in paths)
    small = Q / (2 * (1 + np.trace(spread) * growth**2 * (T + 1) * np.trace(Q)))
    cancelled = lq_game(system, small, R, FiniteHorizon(T, final=small), D=3 * D, gamma=3)
    markov = solve_lmg(system, quadratic(small), FiniteHorizon(T, final=small))
    yield agreement("LQ game with D = gamma B", cancelled.S[0], markov.value[0].hessian(np.zeros(n)))


def _estimation(
    system: LinearSystem, Q: Array, R: Array, horizon: FiniteHorizon, rng: np.random.Generator
) -> Iterator[Finding]:
    (A, B, _), T, n, C = system.matrices(FLOAT), horizon.steps, system.dim, FLOAT.array(system.C)
    W, V = system.noise_moments(FLOAT)[1], FLOAT.array(kalman_dual(system)[2])
    y = rng.standard_normal((T, len(C)))
    filtered = kalman_filter(system, y, mean=np.zeros(n), cov=np.eye(n))
    paths = [np.eye(n, n * T)]
    for t in range(1, T):
        paths.append(A @ paths[-1] + np.eye(n, n * T, n * t))
    root = block_diag(np.eye(n), *[square_root(W)] * (T - 1))
    seen, last = np.vstack([C @ path @ root for path in paths]), paths[-1] @ root
    noise = np.kron(np.eye(T), square_root(V))
    # Conditioning a standard normal vector is projecting it.
    gain = last @ np.linalg.pinv(np.hstack([seen, noise]))[: root.shape[1]]
    missed = np.hstack([last - gain @ seen, gain @ noise])
    yield agreement("Kalman filter: mean", filtered.mean[-1], gain @ y.ravel(), 1e-6, 1e-3)
    yield agreement("Kalman filter: covariance", filtered.cov[-1], missed @ missed.T, 1e-6, 1e-9)
    dual = lqr(*kalman_dual(system), FiniteHorizon(T, final=np.eye(n)))
    yield agreement("duality", dual.S[0], A @ filtered.cov[-1] @ A.T + W, 1e-6, 1e-6)

    def cost(K: Array, gains: Array) -> float:
        """From the second moments of the state, its prediction and the sensor noise."""
        moment, total = block_diag(np.eye(n), np.zeros((n, n))), 0.0
        for Kt, G in zip(K, gains):
            moment = block_diag(moment, V)
            x = np.eye(n, 2 * n + len(C))
            estimate = np.hstack([G @ C, np.eye(n) - G @ C, G])
            total += np.trace((x.T @ Q @ x + estimate.T @ Kt.T @ R @ Kt @ estimate) @ moment) / 2
            step = np.vstack([A @ x, A @ estimate]) - np.vstack([B @ Kt @ estimate] * 2)
            moment = step @ moment @ step.T + block_diag(W, 0 * W)
        return float(total + np.trace(Q @ moment[:n, :n]) / 2)

    solution = lqg(system, Q, R, horizon, cov=np.eye(n))
    best = cost(solution.K, solution.filter_gain)
    yield agreement("extensive term", solution.expected_cost(), best, 1e-6, 1e-9 * abs(Q).max())
    nudged = [
        cost(*(part + size * rng.standard_normal(part.shape) for part in (solution.K, solution.filter_gain)))
        for size in (1e-3, 1e-2, 0.1) * 3
    ]
    yield Finding("separation", max(0.0, best - min(nudged)) / (abs(best) + 1e-9 * abs(Q).max() + 1e-300), 1e-6)
