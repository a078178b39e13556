"""A stationary Riccati equation in symbols, taken apart into the pieces that radicals can solve.

States that no control reaches add only linear equations, and uncoupled blocks solve apart.
"""

import numpy as np
import sympy

from symlmg.algebra.symbolic.assuming import Assuming
from symlmg.errors import InputError
from symlmg.fields import Array, symbols_in
from symlmg.fields.linalg import independent_columns, symmetrised
from symlmg.lq.conditions import Conditions, components, determinant, joined, nonzero, stability
from symlmg.lq.riccati import without_idle_controls

from .bad_modes import is_stable, require_stabilisable, seen_states
from .closed_forms import DIGITS, ExactEquation, continuous_scalar_solution, scalar_solution, unsolvable
from .two_states import two_state_solution

Solution = tuple[Array, Array, Conditions]


class BeyondRadicals(InputError):
    """The equation has a solution, but no formula."""


def exact_solution(equation: ExactEquation) -> Solution:
    """The stabilising ``S``, its gain, and the conditions on symbols under which it is that."""
    F, H = without_idle_controls(equation.F, equation.H, equation.field)
    n, equation = len(F), equation._replace(F=F, H=H)
    if n == 1:
        return (continuous_scalar_solution if equation.time.continuous else scalar_solution)(equation)
    if equation.discount == 0:
        return exact_solution(equation._replace(F=F * 0, discount=equation.field.array(1)))
    if not (reached := controlled_states(F)).all():
        return _with_exogenous(equation, np.flatnonzero(reached), np.flatnonzero(~reached))
    if len(blocks := uncoupled_blocks(F, H)) > 1:
        return _side_by_side(equation, blocks)
    if (axes := _reached_axes(F, equation.field)) is not None:
        return _on_axes(equation, axes)
    if n > 2:
        raise BeyondRadicals(
            f"The controls, or in a filter the sensors, reach {n} coupled states, and radicals solve the stationary "
            f"Riccati equation only for two, beside any that they do not reach. {DIGITS}"
        )
    return two_state_solution(equation)


def controlled_states(F: Array) -> Array:
    """The mask of the states that the controls reach, by the zeros of ``F``."""
    return seen_states(F[:, : len(F)].T, (F[:, len(F) :] != 0).any(axis=1))


def uncoupled_blocks(F: Array, H: Array) -> list[Array]:
    """Indices into ``[x, u]``."""
    links = np.array(H != 0)
    links[: len(F)] |= F != 0
    return components(links | links.T)


def _side_by_side(equation: ExactEquation, blocks: list[Array]) -> Solution:
    n, field, conditions = len(equation.F), equation.field, ()
    S, K = field.zeros((n, n)), field.zeros((len(equation.H) - n, n))
    for block in blocks:
        if len(states := block[block < n]):
            own, gain, needed = exact_solution(equation.among(block))
            S[np.ix_(states, states)], K[np.ix_(block[block >= n] - n, states)] = own, gain
            conditions = joined(conditions, needed)
    return S, K, conditions


def _with_exogenous(equation: ExactEquation, own: Array, other: Array) -> Solution:
    F, H, discount, _, time, field = equation
    n, u = len(F), np.arange(len(F), len(H))
    S, K, conditions = field.zeros((n, n)), field.zeros((len(u), n)), ()
    drift = F[np.ix_(other, other)]
    settling, named = _settling(drift, equation), field.all_named
    if len(own):
        found, gain, conditions = exact_solution(equation.among(np.r_[own, u]))
        S[np.ix_(own, own)], K[:, own] = named(found), named(gain)
        loop = np.vstack([field.eye(n), -K])[:, own]
        source = loop.T @ time.form(F, H, S * discount, field)[:, other]
        S[np.ix_(own, other)] = named(_summed(named((F @ loop)[own]), source, drift, equation))
        S[np.ix_(other, own)] = S[np.ix_(own, other)].T
    M = time.form(F, H, S * discount, field)
    try:
        K[:, other] = named(field.solve(named(M[n:, n:]), named(M[n:, other])))
    except np.linalg.LinAlgError:
        raise unsolvable(equation.adversaries) from None
    source = symmetrised(M[np.ix_(other, other)] - M[other, n:] @ K[:, other])
    S[np.ix_(other, other)] = _summed(drift, named(source), drift, equation)
    return S, K, joined(conditions, settling)


def _settling(A: Array, equation: ExactEquation) -> Conditions:
    """Modes that no control reaches must decay by themselves."""
    field, time, discount = equation.field, equation.time, equation.discount
    for part in components(A):
        block = A[np.ix_(part, part)]
        squared = block if time.continuous else block @ block * discount
        if not symbols_in(field.restore(squared)) and not is_stable(squared, field, time):
            scaled = field.restore(block * field.sqrt(discount)).astype(float)
            require_stabilisable(scaled, np.zeros((len(part), 1)), time)
    conditions = stability(A, continuous=time.continuous, discount=discount.item(), field=field)
    if sympy.false in conditions:
        raise unsolvable(None)
    return conditions


def _summed(left: Array, source: Array, right: Array, equation: ExactEquation) -> Array:
    """``X = source + discount left' X right``, or ``source + left' X + X right = 0``, one pair of blocks at a time."""
    field, X = equation.field, equation.field.zeros(source.shape)
    for rows in _upstream_last(left):
        for columns in _upstream_last(right):
            L, R = left[np.ix_(rows, rows)].T, right[np.ix_(columns, columns)].T
            if equation.time.continuous:
                known = left[:, rows].T @ X[:, columns] + X[rows] @ right[:, columns]
                operator = -np.kron(L, field.eye(len(R))) - np.kron(field.eye(len(L)), R)
            else:
                known = left[:, rows].T @ (X @ right[:, columns]) * equation.discount
                operator = field.eye(len(L) * len(R)) - np.kron(L, R) * equation.discount
            if (known := known + source[np.ix_(rows, columns)]).any():
                X[np.ix_(rows, columns)] = field.solve(operator, known.reshape(-1, 1)).reshape(known.shape)
    return X


def _upstream_last(A: Array) -> list[Array]:
    """The diagonal blocks, each after all those that it drives."""
    return sorted(components(A), key=lambda part: seen_states(A.T, np.isin(np.arange(len(A)), part)).sum())


def _reached_axes(F: Array, field: Assuming) -> Array | None:
    """Axes of which the first span all that the controls reach, if that is one or two dimensions and not all."""
    n = len(F)
    spanned = F[:, n:]
    for _ in range(3):
        spanned = np.hstack([spanned, F[:, :n] @ spanned])
        spanned = spanned[:, independent_columns(spanned, field)]
        if spanned.shape[1] >= min(n, 3):
            return None
    return np.hstack([spanned, np.delete(field.eye(n), independent_columns(spanned.T, field), axis=1)])


def _on_axes(equation: ExactEquation, axes: Array) -> Solution:
    F, H, field, n = equation.F, equation.H, equation.field, len(axes)
    inverse, both = field.solve(axes, field.eye(n)), field.eye(len(H))
    both[:n, :n] = axes
    S, K, conditions = exact_solution(equation._replace(F=inverse @ F @ both, H=both.T @ H @ both))
    S, K = field.all_named(S), field.all_named(K)
    return inverse.T @ S @ inverse, K @ inverse, joined(conditions, nonzero(field.result(determinant(axes)), field))


def eigenvalues(matrix: Array, field: Assuming) -> list[sympy.Expr]:
    """StepFormulas, which may be complex, from the diagonal blocks' polynomials."""
    found = []
    for part in components(matrix):
        block = matrix[np.ix_(part, part)]
        if len(part) > 2:
            raise BeyondRadicals(f"The poles of {len(part)} coupled states have no short formula. {DIGITS}")
        mean = field.result(np.trace(block) / len(part))
        spread = sympy.sqrt(mean**2 - field.result(determinant(block))) if len(part) == 2 else 0
        found += [mean + spread, mean - spread][: len(part)]
    return found
