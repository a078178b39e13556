"""``dlyap``: the sum of a matrix series, exact or to full accuracy."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from symlmg.algebra.gausspoly import FieldName
from symlmg.errors import IllPosedError, LimitError
from symlmg.fields import FLOAT, Array, Field, choose_field, exact_field, symbols_in
from symlmg.inputs.matrices import read_square, read_symmetric
from symlmg.lq.conditions import Conditions, components, stability

from .bad_modes import MARGINAL, is_stable, seen_states, worst_mode
from .doubling import lyapunov_sum
from .polishing import polished
from .seen_subspace import narrow_view
from .units import balancing_units, units_of

MOST_EXACT_STATES = 20
MOST_SYMBOLIC_STATES = 8
#: With more states, conditions are costly enough to be derived only when they are asked for.
FEW_STATES = 3


def dlyap(A: Any, Q: Any, *, field: FieldName = None) -> Any:
    """The matrix ``X = A X A' + Q``, as in SciPy: the sum of ``A^k Q A'^k``.

    A series that diverges is refused, even where the equation has a solution. With symbols in ``A``, the matrix
    has ``conditions`` under which the series converges, and its ``subs`` refuses values that break one.

    >>> import sympy, symlmg as sl
    >>> sl.dlyap(sympy.Symbol("a"), 1)
    Matrix([[-1/((a - 1)*(a + 1))]]) where 1 - a > 0, a + 1 > 0
    """
    A = read_square(A, "A")
    Q = read_symmetric(Q, "Q", len(A))
    chosen = choose_field(A, Q, field=field)
    X = chosen.result(stein(chosen.array(A).T, chosen.array(Q), chosen))
    if symbols_in(A):
        from symlmg.lq.conditional_matrix import ConditionalMatrix

        X = ConditionalMatrix.of(X, partial(_convergence, A.T, Q))
        if len(A) <= FEW_STATES and False in X.conditions:
            raise IllPosedError("The series diverges, whatever values the symbols of A take. Stabilise the dynamics.")
    return X.copy() if isinstance(X, np.ndarray) else X


def _convergence(A: Array, Q: Array) -> Conditions:
    A, Q = map(exact_field().array, (A, Q))
    if view := narrow_view(Q, [A], exact_field()):
        return stability(view.into @ A @ view.back)
    seen = _seen(A, Q)
    return stability(A[np.ix_(seen, seen)]) if seen.any() else ()


def stein(A: Array, Q: Array, field: Field, name: str = "A") -> Array:
    """``X = A' X A + Q``. Leading axes of ``Q`` are batched."""
    seen = _seen(A, Q)
    if not seen.all():
        whole = field.zeros(Q.shape)
        if len(index := np.flatnonzero(seen)):
            rows = index[:, None]
            whole[..., rows, index] = stein(A[rows, index], Q[..., rows, index], field, name)
        return whole
    X = None if field.exact else lyapunov_sum(A, Q, field)
    if field is FLOAT and X is not None and _accurate(A, Q, X):
        return X
    if field is FLOAT and (reduced := _beside_unpriced_modes(A, Q, name)) is not None:
        return reduced
    doubtful = field.exact or (field is not FLOAT and not is_stable(A, field))
    if doubtful and (view := narrow_view(Q.reshape(-1, len(A)), [A], field)):
        into, back = view
        return into.T @ stein(into @ A @ back, back.T @ Q @ back, field, name) @ into
    require_convergence(A, field, name)
    if field.exact:
        return _exactly(A, Q, field)
    if field is FLOAT:
        X = _refined(A, Q, X)
    if (X is None and field is FLOAT) or (X is not None and not field.largest(X) < np.inf):
        raise IllPosedError("The sum of the series overflows float64; rescale Q, or pass field='multiprecision'.")
    if X is None:
        raise diverges(name, worst_mode(A)[1])
    return X


def _beside_unpriced_modes(A: Array, Q: Array, name: str) -> Array | None:
    """The sum, if ``Q`` cancels on the modes that never settle, as a cost on differences does."""
    import scipy.linalg

    units = balancing_units(A, abs(Q).reshape(-1, *A.shape).max(axis=0))
    A, Q = units.dynamics(A), units.form(Q)
    with suppress(np.linalg.LinAlgError):
        _, axes, count = scipy.linalg.schur(A, sort=lambda real, imaginary: np.hypot(real, imaginary) >= MARGINAL)
        lasting = axes[:, :count]
        if 0 < count < len(A) and (abs(Q @ lasting) <= 8 * len(A) * FLOAT.epsilon * (abs(Q) @ abs(lasting))).all():
            rest = axes[:, count:]
            return units.inverse.form(rest @ stein(rest.T @ A @ rest, rest.T @ Q @ rest, FLOAT, name) @ rest.T)
    return None


def require_convergence(A: Array, field: Field, name: str) -> None:
    """With symbols, refuse the modes that no values can change."""
    for part in components(A) if field.exact else [np.arange(len(A))]:
        block = A[np.ix_(part, part)]
        if not symbols_in(numbers := field.restore(block)) and not is_stable(block, field):
            raise diverges(name, worst_mode(numbers)[1])


def diverges(name: str, eigenvalue: str) -> IllPosedError:
    return IllPosedError(
        f"The series diverges: {name} has the eigenvalue {eigenvalue}, on or outside the unit circle. "
        "Stabilise the dynamics, or discount more."
    )


def _seen(A: Array, Q: Array) -> Array:
    """The states that can ever reach the cost, by the zeros of the matrices."""
    return seen_states(A, (Q != 0).reshape(-1, len(A)).any(axis=0))


def _accurate(A: Array, Q: Array, X: Array) -> bool:
    """Whether the residual, with its own rounding, could move the sum by no more than 1e-12, state by state."""
    units = units_of(abs(np.diagonal(X, axis1=-2, axis2=-1)).reshape(-1, len(A)).max(axis=0))
    A, Q, X = units.dynamics(A), units.form(Q), units.form(X)
    sizes = abs(np.diagonal(X, axis1=-2, axis2=-1))
    bound = np.linalg.norm(Q + A.T @ X @ A - X, axis=-1) + FLOAT.epsilon * (sizes + sizes @ A**2)
    spread = lyapunov_sum(A, np.diag(bound.reshape(-1, len(A)).max(axis=0)), FLOAT)
    return spread is not None and bool(abs(spread).max() <= 1e-12 * abs(X).max())


def _refined(A: Array, Q: Array, X: Array | None) -> Array | None:
    if Q.ndim > 2:
        return X
    if X is not None and (better := polished(A, Q, X)):
        return better[0]
    fine = choose_field(field=50)
    exact = lyapunov_sum(fine.array(A), fine.array(Q), fine)
    return None if exact is None else exact.astype(float)


def _exactly(A: Array, Q: Array, field: Field) -> Array:
    n = len(A)
    most = MOST_SYMBOLIC_STATES if symbols_in(field.restore(A)) else MOST_EXACT_STATES
    if n > most:
        raise LimitError(f"A is {n} x {n}, past the limit of {most} for this exact solve; pass field='multiprecision'.")
    i, j = np.triu_indices(n)
    # The entry (i, j) of A' X A, in the unknowns X[k, l] with k <= l.
    operator = A[i][:, i] * A[j][:, j] + np.where((i != j)[:, None], A[j][:, i] * A[i][:, j], field.zero)
    try:
        entries = field.solve(field.eye(len(i)) - operator.T, Q[..., i, j].reshape(-1, len(i)).T)
    except np.linalg.LinAlgError:
        raise diverges("A", "1 or a pair whose product is 1") from None
    X = field.zeros(Q.shape)
    X[..., i, j] = X[..., j, i] = entries.T.reshape(*Q.shape[:-2], -1)
    return X
