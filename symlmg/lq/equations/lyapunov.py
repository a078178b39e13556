"""``dlyap`` and ``lyap``: the sum of a matrix series or its integral, exact or to full accuracy."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError, LimitError
from symlmg.fields import FLOAT, Array, Field, exact_field, symbols_in
from symlmg.inputs.any_size import in_any_size
from symlmg.inputs.matrices import read_square, read_symmetric
from symlmg.inputs.types import FieldChoice, Numbers
from symlmg.lq.conditions import Conditions, components, field_for, stability
from symlmg.lq.results import Matrix
from symlmg.models.protocols import ForeignSystem

from .bad_modes import MARGINAL, is_stable, seen_states, split_modes, worst_mode
from .doubling import lyapunov_sum
from .plants import plant_of
from .polishing import polished
from .seen_subspace import narrow_view
from .time_domains import CONTINUOUS, DISCRETE, Time
from .units import balancing_units, finer, units_of

MOST_EXACT_STATES = 20
MOST_SYMBOLIC_STATES = 8
#: With more states, conditions are costly enough to be derived only when they are asked for.
FEW_STATES = 3


@in_any_size
def dlyap(A: Numbers | ForeignSystem, Q: Numbers, *, field: FieldChoice = None) -> Matrix:
    """The matrix ``X = A X A' + Q``, as in SciPy: the sum of ``A^k Q A'^k``.

    ``A`` (n, n), or a discrete system's own, and the symmetric ``Q`` (n, n) are worked in ``field``. A series that
    diverges is refused, even where the equation has a solution. With symbols in ``A``, the matrix has ``conditions``
    under which the series converges, and its ``subs`` refuses values that break one.

    >>> import sympy, symlmg as sl
    >>> sl.dlyap(sympy.Symbol("a"), 1)
    Matrix([[1/(1 - a**2)]]) where 1 - a > 0, a + 1 > 0
    """
    return _solved(A, Q, field, DISCRETE)


@in_any_size
def lyap(A: Numbers | ForeignSystem, Q: Numbers, *, field: FieldChoice = None) -> Matrix:
    """The matrix with ``A X + X A' + Q = 0``, as in python-control: the integral of ``exp(A t) Q exp(A t)'``.

    ``A`` (n, n), or a continuous system's own, and the symmetric ``Q`` (n, n) are worked in ``field``. An integral
    that diverges is refused, and with symbols the matrix has ``conditions``, as for ``dlyap``.

    >>> import sympy, symlmg as sl
    >>> sl.lyap(sympy.Symbol("a"), 1)
    Matrix([[-1/(2*a)]]) where -a > 0
    """
    return _solved(A, Q, field, CONTINUOUS)


def _solved(A: Any, Q: Any, choice: FieldChoice, time: Time) -> Matrix:
    A = read_square(plant.A if (plant := plant_of(A, time)) else A, "A")
    Q = read_symmetric(Q, "Q", len(A))
    field = field_for(choice, (), A, Q)
    X = field.result(stein(field.array(A).T, field.array(Q), field, time=time))
    if symbols_in(A):
        from symlmg.lq.conditional_matrix import ConditionalMatrix

        X = ConditionalMatrix.of(X, partial(_convergence, A.T, Q, time))
        if len(A) <= FEW_STATES and False in X.conditions:
            raise IllPosedError(
                f"The {_total(time)} diverges, whatever values the symbols of A take. Stabilise the dynamics."
            )
    return X.copy() if isinstance(X, np.ndarray) else X


def _convergence(A: Array, Q: Array, time: Time) -> Conditions:
    A, Q = map(exact_field().array, (A, Q))
    if view := narrow_view(Q, [A], exact_field()):
        return stability(view.into @ A @ view.back, continuous=time.continuous)
    seen = _seen(A, Q)
    return stability(A[np.ix_(seen, seen)], continuous=time.continuous) if seen.any() else ()


def stein(A: Array, Q: Array, field: Field, name: str = "A", time: Time = DISCRETE) -> Array:
    """``X = A' X A + Q``, or ``A' X + X A + Q = 0``. Leading axes of ``Q`` are batched."""
    seen = _seen(A, Q)
    if not seen.all():
        whole = field.zeros(Q.shape)
        if len(index := np.flatnonzero(seen)):
            rows = index[:, None]
            whole[..., rows, index] = stein(A[rows, index], Q[..., rows, index], field, name, time)
        return whole
    X = lyapunov_sum(A, Q, field, time) if field is FLOAT else None
    if X is not None and _accurate(A, Q, X, time):
        return X
    if field is FLOAT and (reduced := _beside_unpriced_modes(A, Q, name, time)) is not None:
        return reduced
    doubtful = field.exact or (field is not FLOAT and not is_stable(A, field, time))
    if doubtful and (view := narrow_view(Q.reshape(-1, len(A)), [A], field)):
        into, back = view
        return into.T @ stein(into @ A @ back, back.T @ Q @ back, field, name, time) @ into
    require_convergence(A, field, name, time)
    if field.exact:
        return _exactly(A, Q, field, time)
    X = _refined(A, Q, X, field, time)
    if (X is None and field is FLOAT) or (X is not None and not field.largest(X) < np.inf):
        raise IllPosedError(f"The {_total(time)} overflows float64; rescale Q, or pass field='multiprecision'.")
    if X is None:
        raise diverges(name, worst_mode(A, time)[1], time)
    return X


def _beside_unpriced_modes(A: Array, Q: Array, name: str, time: Time) -> Array | None:
    """The sum, if ``Q`` cancels on the modes that never settle, as a cost on differences does."""
    units = balancing_units(A, abs(Q).reshape(-1, *A.shape).max(axis=0))
    A, Q = units.dynamics(A), units.form(Q)
    with suppress(np.linalg.LinAlgError):
        lasting, rest = split_modes(A, MARGINAL, time)
        tolerance = 8 * len(A) * FLOAT.epsilon
        if lasting.size and rest.size and (abs(Q @ lasting) <= tolerance * (abs(Q) @ abs(lasting))).all():
            return units.inverse.form(rest @ stein(rest.T @ A @ rest, rest.T @ Q @ rest, FLOAT, name, time) @ rest.T)
    return None


def require_convergence(A: Array, field: Field, name: str, time: Time) -> None:
    """With symbols, refuse the modes that no values can change."""
    for part in components(A) if field.exact else [np.arange(len(A))]:
        block = A[np.ix_(part, part)]
        if not symbols_in(numbers := field.restore(block)) and not is_stable(block, field, time):
            raise diverges(name, worst_mode(numbers, time)[1], time)


def _total(time: Time) -> str:
    return "integral" if time.continuous else "series"


def diverges(name: str, eigenvalue: str, time: Time) -> IllPosedError:
    return IllPosedError(
        f"The {_total(time)} diverges: {name} has the eigenvalue {eigenvalue}, {time.lasting}. "
        "Stabilise the dynamics, or discount more."
    )


def _seen(A: Array, Q: Array) -> Array:
    """The states that can ever reach the cost, by the zeros of the matrices."""
    return seen_states(A, (Q != 0).reshape(-1, len(A)).any(axis=0))


def _accurate(A: Array, Q: Array, X: Array, time: Time) -> bool:
    """Whether the residual, with its own rounding, could move the sum by no more than 1e-12, state by state."""
    units = units_of(abs(np.diagonal(X, axis1=-2, axis2=-1)).reshape(-1, len(A)).max(axis=0))
    A, Q, X = units.dynamics(A), units.form(Q), units.form(X)
    sizes = abs(np.diagonal(X, axis1=-2, axis2=-1))
    rounding = FLOAT.epsilon * time.rounding(sizes, sizes @ A**2, 0 * sizes, FLOAT)
    bound = np.linalg.norm(time.residual(time.form(A, Q, X, FLOAT), X), axis=-1) + rounding
    spread = lyapunov_sum(A, np.diag(bound.reshape(-1, len(A)).max(axis=0)), FLOAT, time)
    return spread is not None and bool(abs(spread).max() <= 1e-12 * abs(X).max())


def _refined(A: Array, Q: Array, X: Array | None, field: Field, time: Time) -> Array | None:
    """Slow modes beside fast ones cost digits, so the sum is taken with more."""
    if X is not None and Q.ndim > 2:
        return X
    if X is not None and (better := polished(A, Q, X, time)):
        return better[0]
    fine = finer(field)
    precise = lyapunov_sum(fine.array(A), fine.array(Q), fine, time)
    return None if precise is None else field.array(precise)


def _exactly(A: Array, Q: Array, field: Field, time: Time) -> Array:
    n = len(A)
    most = MOST_SYMBOLIC_STATES if symbols_in(field.restore(A)) else MOST_EXACT_STATES
    if n > most:
        raise LimitError(f"A is {n} x {n}, past the limit of {most} for this exact solve; pass field='multiprecision'.")
    i, j = np.triu_indices(n)

    def product(left: Array, right: Array) -> Array:
        """The entry (i, j) of ``left' X right``, in the unknowns ``X[k, l]`` with ``k <= l``."""
        mirrored = np.where((i != j)[:, None], left[j][:, i] * right[i][:, j], field.zero)
        return (left[i][:, i] * right[j][:, j] + mirrored).T

    identity = field.eye(n)
    change = product(A, identity) + product(identity, A) if time.continuous else product(A, A) - field.eye(len(i))
    try:
        entries = field.solve(-change, Q[..., i, j].reshape(-1, len(i)).T)
    except np.linalg.LinAlgError:
        pair = "0 or a pair whose sum is 0" if time.continuous else "1 or a pair whose product is 1"
        raise diverges("A", pair, time) from None
    X = field.zeros(Q.shape)
    X[..., i, j] = X[..., j, i] = entries.T.reshape(*Q.shape[:-2], -1)
    return X
