"""The stationary Riccati equations in which noise changes the gain: under risk aversion, and under scaled noise."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, symbols_in
from symlmg.fields.linalg import definiteness
from symlmg.lq.conditions import determinant, joined, knowing, positive
from symlmg.lq.equations.bad_modes import Unstabilisable, require_stabilisable
from symlmg.lq.equations.doubling import lyapunov_sum
from symlmg.lq.equations.riccati_solution import exact_root
from symlmg.lq.equations.stabilising import NoSolution, stabilising_solution
from symlmg.lq.equations.time_domains import DISCRETE
from symlmg.lq.equations.units import balancing_units, finer, units_of
from symlmg.lq.riccati import Unbounded, minimise, riccati_step

from .lq_stages import Neurosis, Root, Stage
from .saddles import has_saddle, lasting_saddle

if TYPE_CHECKING:
    from symlmg.algebra.symbolic.assuming import Assuming

SEARCHED_STEPS = 512


def noisy_root(stage: Stage, discount: Array, field: Field) -> Root:
    if field.exact and len(stage.W) > 1 and stage.scaled is None:
        return _risk_sensitive_formula(stage, field)
    if field.exact:
        return _scalar_root(stage, discount, knowing(field))
    F, H = stage.F[1:, 1:] * field.sqrt(discount), stage.H[1:, 1:]
    require_stabilisable(F[:, : len(F)].astype(float), F[:, len(F) :].astype(float))
    if stage.scaled is None:
        return _risk_sensitive_root(F, H, stage.W * stage.risk, field)
    return _mean_square_root(np.array([F, *(stage.scaled[:, 1:, 1:] * field.sqrt(discount))]), H, field)


def _broken_down() -> Neurosis:
    return Neurosis("the controls cannot keep I - risk_aversion noise S positive definite")


def _unstabilisable() -> Unstabilisable:
    return Unstabilisable(
        "The system is not stabilisable: under its scaled_noise, no gain keeps the state's variance bounded. "
        "Reduce that noise, discount the cost more, or use a FiniteHorizon."
    )


def _risk_sensitive_root(F: Array, H: Array, spread: Array, field: Field) -> Root:
    """The noise acts as one more player, who opposes the controller if ``spread`` is positive and else helps."""
    n, sign = len(F), field.sign(np.trace(spread)) or 1
    rest, columns = spread * sign, []
    for i in range(n):
        if rest[i, i] > 0:
            columns.append(rest[:, i] / field.sqrt(rest[i, i]))
            rest = field.cancel(rest, np.outer(columns[-1], columns[-1]))
    count = len(columns)
    game = np.column_stack([F[:, :n], *columns, F[:, n:]])
    own = np.r_[:n, n + count : game.shape[1]]
    cost = field.eye(game.shape[1]) * -sign
    cost[np.ix_(own, own)] = H
    if sign > 0 and count and not has_saddle(game.astype(float), cost.astype(float), count):
        stabilising_solution(F, H, field, DISCRETE)  # A fault that is there without any risk is named first.
        raise _broken_down()
    S, _, error = stabilising_solution(game, cost, field, DISCRETE)
    return Root(S, error)


def _mean_square_root(moves: Array, H: Array, field: Field) -> Root:
    """Newton's method, with residuals in multiprecision. ``moves`` holds ``F``, and then each scaled noise."""
    fine, n = finer(field), moves.shape[1]
    units = balancing_units(abs(moves.astype(float)).sum(axis=0), H.astype(float))
    moves, H = np.array([units.dynamics(F) for F in moves]), units.form(H)
    floats, costs = moves.astype(float), H.astype(float)
    loop = _stabilising_loop(floats)
    start = _mean_square_sum(floats @ loop, loop.T @ costs @ loop)
    S, error = _descended(floats, costs, start, FLOAT, 1e-6)
    S, error = _descended(fine.array(moves), fine.array(H), fine.array(S), fine, field.epsilon / 16)
    S = field.array(units.inverse.form(S))
    if not error < 1e-7:
        raise NoSolution(
            f"The Riccati equation of these {n} states has no solution that keeps the variance bounded. This happens "
            "when the cost is unbounded below; make [[Q, N], [N', R]] positive semidefinite.",
            field.result(S),
        )
    return Root(S, float(max(2 * error, field.epsilon)))


def _step(moves: Array, H: Array, S: Array, field: Field) -> tuple[Array, Array]:
    """The closed loop's ``[x, u]`` for each ``x``, and the value."""
    gain, value = riccati_step(moves[0], H + sum(field.matmul(G.T, field.matmul(S, G)) for G in moves[1:]), S, field)
    return np.vstack([field.eye(len(S)), -gain]), value


def _descended(moves: Array, H: Array, S: Array, field: Field, tolerance: Any) -> tuple[Array, Any]:
    """The last iterate whose gain keeps the variance bounded, and its error, state by state."""
    floats, error, floor = moves.astype(float), np.inf, field.largest(S) * 1e-24 + 1e-300
    for _ in range(60 + field.bits // 4):
        loop, value = _step(moves, H, S, field)
        closed, scale = floats @ loop.astype(float), field.largest(value - S) or field.one
        if error > 1e-12 and not _is_bounded(closed):
            break
        correction = field.array(_mean_square_sum(closed, ((value - S) / scale).astype(float))) * scale
        roots = field.sqrt(abs(np.diagonal(S)) + floor)
        S, error = S + correction, field.largest(correction / roots / roots[:, None])
        if error < tolerance:
            break
    return S, error


def _stabilising_loop(moves: Array) -> Array:
    """With a cost that counts for less and less, the recursion tends to the gain under which variance grows least."""
    identity, S = np.eye(moves.shape[2]), np.eye(moves.shape[1])
    for count in range(1, SEARCHED_STEPS + 1):
        loop, S = _step(moves, identity, S, FLOAT)
        if count.bit_count() == 1 and _is_bounded(moves @ loop):
            return loop
        S = S * min(1.2, 1e12 / S.max())
    raise _unstabilisable()


def _is_bounded(closed: Array) -> bool:
    """Whether the variance decays, by a definite form that each step lowers."""
    X = _mean_square_sum(closed, np.eye(closed.shape[1]))
    with suppress(np.linalg.LinAlgError):
        units = units_of(abs(np.diagonal(X)))
        np.linalg.cholesky(units.form(np.array([X, X - (closed.mT @ X @ closed).sum(axis=0)])))
        return bool(X.max() < 1e30)
    return False


def _mean_square_sum(closed: Array, Q: Array) -> Array:
    """About the ``X = Q + sum(C' X C)`` over the stack ``closed``. Its first matrix is summed by doubling."""
    from scipy.sparse.linalg import LinearOperator, gmres

    if (plain := lyapunov_sum(closed[0], Q, FLOAT)) is None:
        return Q * np.nan

    def without_noise(flat: Array) -> Array:
        X = flat.reshape(Q.shape)
        added = lyapunov_sum(closed[0], (closed[1:].mT @ X @ closed[1:]).sum(axis=0), FLOAT)
        return flat * np.nan if added is None else (X - added).ravel()

    operator = LinearOperator((Q.size, Q.size), without_noise, dtype=float)
    X = gmres(operator, plain.ravel(), rtol=1e-13, restart=200, maxiter=2)[0].reshape(Q.shape)
    return (X + X.T) / 2


def _risk_sensitive_formula(stage: Stage, field: Field) -> Root:
    """The curvature of the game has one negative direction for each noise, if the noise opposes the controller."""
    game, count = stage.as_game(field)
    side = knowing(field).facts.side(stage.risk)
    if side is None:
        raise InputError(
            f"With several states, the formula depends on the sign of risk_aversion, {field.result(stage.risk)}; "
            "declare it positive or negative, or state that in assume."
        )
    F, H = game.F[1:, 1:], game.H[1:, 1:]
    S, gain, conditions = exact_root(F, H, field, None, count if side > 0 else 0)
    S, gain = map(knowing(field).all_named, (S, gain))
    return Root(S, 0.0, joined(conditions, lasting_saddle(F, H, S, gain, count, 1, field) if side > 0 else ()))


def _scalar_root(stage: Stage, discount: Array, field: "Assuming") -> Root:
    """Times the controls' curvature, the residual is a quadratic, which rises through the root that stabilises."""
    import sympy

    from symlmg.lq.equations import closed_forms

    if len(stage.W) > 1:
        raise InputError(f"Under scaled_noise, only one state has a stationary formula. {closed_forms.DIGITS}")
    unknown = sympy.Dummy("S")
    V = field.array([[0, 0], [0, unknown]])
    M, pivots = stage.form(V * discount, field)
    curvature = determinant(M[2:, 2:]) * (pivots[0] if pivots else 1)
    parts = None
    if curvature != 0:
        parts = closed_forms.coefficients((V - minimise(M, len(M) - 2, field)[1])[1:, 1:] * curvature, unknown)
    if parts is None or unknown in symbols_in(field.restore(np.array(parts))):
        raise InputError(
            f"With these controls the stationary equation is not a quadratic, and has no formula. {closed_forms.DIGITS}"
        )
    a, b, c = parts
    definite = definiteness(stage.H[1:, 1:], field) == (1, [])
    failure = _unstabilisable() if stage.risk is None else _broken_down()
    if field.sign(b * b - 4 * a * c) == -1 or a == b == 0:
        raise failure if definite else Unbounded("the Riccati equation has no real solution")
    S, defined = closed_forms.rising_root(a, b, c, field)
    needed = [b] if a == 0 else closed_forms.open_discriminant(a, b, c)
    if definite and a != 0:
        needed = [a] if stage.risk is None and field.sign(b) != 1 else [*needed, S.item()]
    elif not definite and stage.risk is not None and field.sign(stage.risk) != -1:
        # Past a breakdown the equation has solutions again, but their control does not stabilise the plant.
        V[1:, 1:] = S
        pole = stage.F[1, 1] - stage.F[1, 2:] @ minimise(stage.form(V, field)[0], len(M) - 2, field)[0][:, 1]
        needed.append(1 - pole * pole)
    if sympy.false in (conditions := positive(needed, field)):
        raise failure
    return Root(S, 0.0, joined(conditions, defined))
