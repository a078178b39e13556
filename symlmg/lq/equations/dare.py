"""``dare``: the discrete algebraic Riccati equation, and the derivatives of its solution."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.algebra.gausspoly import FieldName
from symlmg.errors import IllPosedError, InputError, LimitError
from symlmg.fields import FLOAT, Array, Field, choose_field, symbols_in
from symlmg.fields.choice import require_numbers
from symlmg.inputs.matrices import read_matrix, read_square, read_symmetric
from symlmg.inputs.reading import Values, read_values, substitute
from symlmg.lq.conditions import Conditions
from symlmg.lq.riccati import stage_form
from symlmg.models.linear import read_control_matrix
from symlmg.models.records import Record

from .lyapunov import stein
from .stabilising import stabilising_solution
from .units import solve_refined

MOST_JACOBIAN_NUMBERS = 30_000_000


def joined_cost(Q: Array, R: Array, N: Array | None, field: Field) -> Array:
    """``[[Q, N], [N', R]]``; leading axes broadcast."""
    n, m = Q.shape[-1], R.shape[-1]
    lead = max((part.shape[:-2] for part in (Q, R, N) if part is not None), key=len)
    H = field.zeros((*lead, n + m, n + m))
    H[..., :n, :n], H[..., n:, n:] = field.array(Q), field.array(R)
    if N is not None:
        H[..., :n, n:] = field.array(N)
        H[..., n:, :n] = H[..., :n, n:].mT
    return H


@dataclass(frozen=True, eq=False, repr=False)
class Derivative(Record):
    """Derivatives of ``S`` and ``K``."""

    S: Any
    K: Any


@dataclass(frozen=True, eq=False, repr=False)
class RiccatiSolution(Record):
    """A stationary solution: ``S``, the gain ``K`` of ``u = -K x``, and the relative ``error_estimate`` of ``S``."""

    S: Any
    K: Any
    error_estimate: float
    #: ``[A, B]``, ``[[Q, N], [N', R]]`` and the discount, as the user's kind of number.
    problem: tuple[Array, Array, Any] = dataclasses.field(repr=False)
    field: Field = dataclasses.field(repr=False)
    #: Inequalities on the parameters under which ``S`` is the stabilising solution.
    conditions: Conditions = dataclasses.field(default=(), repr=False)

    @property
    def free_symbols(self) -> frozenset[Any]:
        return symbols_in(self.problem)

    def subs(self, values: Values) -> "RiccatiSolution":
        """The solution with values for its parameters. The equation is solved again, on those numbers."""
        if not (matched := read_values(values, self.free_symbols)):
            return self
        F, H, discount = substitute(tuple(map(np.asarray, self.problem)), matched)
        field = choose_field(F, H, discount)
        return solve_stationary(field.array(F), field.array(H), field, field.array(discount))

    @cached_property
    def poles(self) -> Array:
        """The eigenvalues of ``A - B K``."""
        F = self.problem[0]
        closed = F[:, : len(F)] - F[:, len(F) :] @ np.asarray(self.K)
        return closed[0] if self.field.exact else np.linalg.eigvals(closed.astype(float))

    def derivative(self, *, A: Any = None, B: Any = None, Q: Any = None, R: Any = None, N: Any = None) -> Derivative:
        """The change of ``S`` and ``K`` per unit move of the model along these directions."""
        shapes, given = self._shapes(), {"A": A, "B": B, "Q": Q, "R": R, "N": N}
        moves = {name: read_matrix(move, name, *shapes[name]) for name, move in given.items() if move is not None}
        if not self.field.exact:
            require_numbers("The derivative of a solution in numbers", *moves.values())
        return Derivative(*map(self.field.result, self._changes(moves, ())))

    def jacobian(self, name: str) -> Derivative:
        """All derivatives in "A", "B", "Q", "R" or "N": ``.S[i, j, k, l]`` is that of ``S[i, j]`` in entry (k, l).

        A move of ``Q`` or ``R`` counts through its symmetric part.
        """
        if name not in tuple(shapes := self._shapes()):
            raise InputError(f"name is {name!r}; give one of {', '.join(shapes)}.")
        shape = shapes[name]
        if shape[0] * shape[1] * len(self.problem[1]) ** 2 > MOST_JACOBIAN_NUMBERS:
            raise LimitError(f"This Jacobian passes the limit of {MOST_JACOBIAN_NUMBERS:,} numbers; use derivative.")
        units = np.eye(shape[0] * shape[1], dtype=int).reshape(*shape, *shape)
        return Derivative(*(self.field.restore(d.transpose(2, 3, 0, 1)) for d in self._changes({name: units}, shape)))

    def _shapes(self) -> dict[str, tuple[int, int]]:
        m, n = self.K.shape
        return {"A": (n, n), "B": (n, m), "Q": (n, n), "R": (m, m), "N": (n, m)}

    def _changes(self, moves: dict[str, Array], lead: tuple[int, ...]) -> tuple[Array, Array]:
        """At the optimal gain, ``S`` changes as the cost of that fixed gain does."""
        field = self.field
        F, H, discount, S, K = map(field.array, (*self.problem, self.S, self.K))
        d = {name: field.zeros((*lead, *shape)) for name, shape in self._shapes().items()}
        d |= {name: field.array(move) for name, move in moves.items()}
        n, loop = len(S), np.vstack([field.eye(len(S)), -K])
        half = joined_cost(d["Q"], d["R"], d["N"], field) / 2 + F.T @ (S * discount) @ np.concatenate(
            [d["A"], d["B"]], -1
        )
        dM = half + half.mT
        dS = stein(F @ loop * field.sqrt(discount), loop.T @ dM @ loop, field, "The closed loop")
        try:
            inverse = solve_refined(stage_form(F, H, S * discount, field)[n:, n:], field.eye(len(K)), field)
        except np.linalg.LinAlgError:
            raise IllPosedError(
                "R + B' S B is singular, so K is not unique and has no derivative; remove the redundant controls."
            ) from None
        return dS, inverse @ ((dM + F.T @ (dS * discount) @ F) @ loop)[..., n:, :]


def dare(A: Any, B: Any, Q: Any, R: Any, *, N: Any = None, field: FieldName = None) -> RiccatiSolution:
    """The stabilising solution of ``S = Q + A'SA - (A'SB + N)(R + B'SB)^-1 (B'SA + N')``.

    ``A`` and ``R`` may be singular, and ``Q`` and ``R`` indefinite. A closed-loop pole may lie on the unit circle
    where the cost does not care to move it. With symbols there must be one state, and the result has
    ``conditions`` and ``subs``.

    >>> import symlmg as sl
    >>> sl.dare(1, 1, 1, 1).S
    array([[1.61803399]])
    >>> (2 * sl.dare(1, 1, 1, 1, field="exact").S[0] - 1) ** 2
    5
    """
    if field is None and N is None and (plain := _plain_floats(A, B, Q, R)):
        return solve_stationary(*plain, FLOAT)
    A = read_square(A, "A")
    B = read_control_matrix(B, len(A), varying=False)
    n, m = B.shape
    Q, R = read_symmetric(Q, "Q", n), read_symmetric(R, "R", m)
    N = None if N is None else read_matrix(N, "N", n, m)
    chosen = choose_field(A, B, Q, R, N, field=field)
    return solve_stationary(np.hstack([chosen.array(A), chosen.array(B)]), joined_cost(Q, R, N, chosen), chosen)


def _plain_floats(A: Any, B: Any, Q: Any, R: Any) -> tuple[Array, Array] | None:
    """``F`` and ``H`` of clean float arrays, with fewer calls than reading them: a small solve takes a microsecond."""
    if not (type(A) is type(B) is type(Q) is type(R) is np.ndarray and B.ndim == 2 and 0 < B.size <= 400):
        return None
    n, m = B.shape
    if A.shape == Q.shape == (n, n) and R.shape == (m, m) and A.dtype == B.dtype == Q.dtype == R.dtype == float:
        both = np.zeros((2 * n + m, n + m))
        F, H = both[:n], both[n:]
        F[:, :n], F[:, n:], H[:n, :n], H[n:, n:] = A, B, Q, R
        if H.tobytes() == H.T.tobytes() and np.isfinite(both).all():
            return F, H
    return None


def solve_stationary(
    F: Array, H: Array, field: Field, discount: Any = None, adversaries: int | None = None
) -> RiccatiSolution:
    """With a count of ``adversaries``, even zero, the conditions on symbols are those of a saddle point."""
    conditions: Conditions = ()
    if field.exact:
        from .closed_forms import scalar_solution

        S, gain, conditions = scalar_solution(F, H, field.array(1 if discount is None else discount), adversaries)
        error = 0.0
    else:
        S, gain, error = stabilising_solution(F if discount is None else F * field.sqrt(discount), H, field)
    problem = (field.restore(F), field.restore(H), 1 if discount is None else field.restore(discount))
    return RiccatiSolution(field.result(S), field.result(gain), error, problem, field, conditions)
