"""``dare`` and ``care``: the algebraic Riccati equations, on bare matrices."""

from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.inputs.any_size import in_any_size
from symlmg.inputs.matrices import read_matrix, read_square, read_symmetric
from symlmg.inputs.types import FieldChoice, Inequalities, Numbers
from symlmg.lq.conditions import field_for, read_assumed
from symlmg.lq.tracking import integrating, read_outputs
from symlmg.models.linear import LinearSystem, read_control_matrix
from symlmg.models.protocols import ForeignSystem

from .plants import plant_of
from .riccati_solution import RiccatiSolution, joined_cost, solve_equation, solve_stationary
from .time_domains import CONTINUOUS, DISCRETE, Time


@in_any_size
def dare(
    A: Numbers | LinearSystem | ForeignSystem,
    B: Numbers | None = None,
    Q: Numbers | None = None,
    R: Numbers | None = None,
    *,
    N: Numbers | None = None,
    integral_action: Numbers | None = None,
    assume: Inequalities = None,
    field: FieldChoice = None,
) -> RiccatiSolution:
    """The stabilising solution of ``S = Q + A'SA - (A'SB + N)(R + B'SB)^-1 (B'SA + N')``.

    ``A`` is (n, n), ``B`` (n, m), ``Q`` (n, n), ``R`` (m, m) and ``N`` (n, m); a discrete system may stand for ``A``
    and ``B``. ``A`` and ``R`` may be singular, and ``Q`` and ``R`` indefinite. A closed-loop pole may lie on the unit
    circle where the cost does not care to move it. ``integral_action`` (p, n) adds ``p`` last states, which ``Q`` and
    ``N`` must cover: the sums of those outputs' errors. ``field`` names the kind of number.

    With symbols the result is in radicals, and has ``conditions`` and ``subs``. The controls may then reach up to two
    states in each uncoupled block, beside any number that they do not reach. ``assume`` holds inequalities on the
    symbols, which settle signs.

    >>> import symlmg as sl
    >>> sl.dare(1, 1, 1, 1).S
    array([[1.61803399]])
    >>> (2 * sl.dare(1, 1, 1, 1, field="exact").S[0] - 1) ** 2
    5
    """
    F, H, chosen = read_equation(A, B, Q, R, N, integral_action, assume, field, DISCRETE)
    return solve_equation(F, H, chosen, DISCRETE)


@in_any_size
def care(
    A: Numbers | ForeignSystem,
    B: Numbers | None = None,
    Q: Numbers | None = None,
    R: Numbers | None = None,
    *,
    N: Numbers | None = None,
    integral_action: Numbers | None = None,
    assume: Inequalities = None,
    field: FieldChoice = None,
) -> RiccatiSolution:
    """The stabilising solution of ``Q + A'S + SA = (SB + N) R^-1 (B'S + N')``, for ``dx/dt = A x + B u``.

    ``A`` is (n, n), ``B`` (n, m), ``Q`` (n, n), ``R`` (m, m) and ``N`` (n, m); a continuous python-control or SciPy
    system may stand for ``A`` and ``B``. ``Q`` and ``R`` may be indefinite. ``integral_action`` (p, n) adds ``p`` last
    states, which ``Q`` and ``N`` must cover: the integrals of those outputs' errors. ``assume``, ``field`` and the
    result are as for ``dare``.

    >>> import symlmg as sl
    >>> sl.care([[0, 1], [0, 0]], [0, 1], [[1, 0], [0, 2]], 1).K
    array([[1., 2.]])
    >>> sl.care(1, 1, 1, 1, field="exact").S
    Matrix([[1 + sqrt(2)]])
    """
    F, H, chosen = read_equation(A, B, Q, R, N, integral_action, assume, field, CONTINUOUS)
    return solve_equation(F, H, chosen, CONTINUOUS)


def stabilising_dare(A: Array, B: Array, Q: Array, R: Array, *, field: FieldChoice = None) -> RiccatiSolution:
    """Refuses every lasting mode that no control reaches, even one that the cost never sees, as a filter must."""
    return solve_stationary(*read_equation(A, B, Q, R, None, None, None, field, DISCRETE))


def read_equation(
    A: Any, B: Any, Q: Any, R: Any, N: Any, outputs: Any, assume: Inequalities, choice: FieldChoice, time: Time
) -> tuple[Array, Array, Field]:
    """``[A, B]`` and ``[[Q, N], [N', R]]`` in their field."""
    if choice is N is outputs is assume is None and (plain := _plain_floats(A, B, Q, R)):
        return plain
    if plant := plant_of(A, time):
        if len(weights := [weight for weight in (B, Q, R) if weight is not None]) != 2:
            raise InputError("A is a system, which has its own B; give only Q and R after it.")
        A, B = plant.A, plant.B
        Q, R = weights
    if missing := [name for name, matrix in zip("BQR", (B, Q, R)) if matrix is None]:
        raise InputError(f"{missing[0]} is missing; give A, B, Q and R, or a system with controls, Q and R.")
    A = read_square(A, "A")
    B = read_control_matrix(B, len(A), varying=False)
    if outputs is not None:
        A, B = integrating(A, B, read_outputs(outputs, "integral_action", len(A)), time.continuous)
    n, m = B.shape
    Q, R = read_symmetric(Q, "Q", n), read_symmetric(R, "R", m)
    N = None if N is None else read_matrix(N, "N", n, m)
    field = field_for(choice, read_assumed(assume, A, B, Q, R, N), A, B, Q, R, N)
    return np.hstack([field.array(A), field.array(B)]), joined_cost(Q, R, N, field), field


def _plain_floats(A: Any, B: Any, Q: Any, R: Any) -> tuple[Array, Array, Field] | None:
    """The same for clean float arrays, with fewer calls than reading them: a small solve takes a microsecond."""
    if not (type(A) is type(B) is type(Q) is type(R) is np.ndarray and B.ndim == 2 and 0 < B.size <= 40_000):
        return None
    n, m = B.shape
    if A.shape == Q.shape == (n, n) and R.shape == (m, m) and A.dtype == B.dtype == Q.dtype == R.dtype == float:
        both = np.zeros((2 * n + m, n + m))
        F, H = both[:n], both[n:]
        F[:, :n], F[:, n:], H[:n, :n], H[n:, n:] = A, B, Q, R
        if H.tobytes() == H.T.tobytes() and np.isfinite(both).all():
            return F, H, FLOAT
    return None
