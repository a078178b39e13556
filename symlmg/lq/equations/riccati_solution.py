"""The solution of an algebraic Riccati equation, in either kind of time, and its derivatives."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError, InputError, LimitError
from symlmg.fields import FLOAT, Array, Field, symbols_in
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.matrices import read_matrix
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import Numbers, Values
from symlmg.lq.conditions import Conditions, field_for, knowing, remaining, stated_by, still_open
from symlmg.lq.results import Matrix
from symlmg.lq.riccati import active_columns, without_idle_controls
from symlmg.lq.tracking import read_outputs, reference_gain
from symlmg.models.records import Record

from .lyapunov import stein
from .seen_subspace import neutral_view
from .stabilising import ACCEPTED_ERROR, FloatRoot, quickly, stabilising_solution
from .time_domains import DISCRETE, Time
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

    S: Matrix
    K: Matrix


@dataclass(frozen=True, eq=False, repr=False)
class RiccatiSolution(Record):
    """A stationary solution: ``S``, the gain ``K`` of ``u = -K x``, and the relative ``error_estimate`` of ``S``."""

    S: Matrix
    K: Matrix
    error_estimate: float
    #: ``[A, B]``, ``[[Q, N], [N', R]]`` and the discount, as the user's kind of number.
    problem: tuple[Array, Array, Any] = dataclasses.field(repr=False)
    field: Field = dataclasses.field(repr=False)
    #: Inequalities on the parameters under which ``S`` is the stabilising solution.
    conditions: Conditions = dataclasses.field(default=(), repr=False)
    time: Time = dataclasses.field(default=DISCRETE, repr=False)

    @classmethod
    def of_floats(cls, found: FloatRoot, F: Array, H: Array, time: Time) -> "RiccatiSolution":
        """Built directly, since the usual checks take longer than a small solve."""
        solution, (S, K, error) = object.__new__(cls), found
        S.setflags(write=False)
        K.setflags(write=False)
        vars(solution).update(S=S, K=K, error_estimate=float(error), problem=(F, H, 1), field=FLOAT, time=time)
        return solution

    @property
    def free_symbols(self) -> frozenset[Any]:
        return symbols_in(self.problem)

    def subs(self, values: Values) -> "RiccatiSolution":
        """The solution with ``values`` for its parameters. The equation is solved again, on those numbers."""
        if not (matched := read_values(values, self.free_symbols)):
            return self
        F, H, discount = substitute(tuple(map(np.asarray, self.problem)), matched)
        field = field_for(None, remaining(stated_by(self.field), matched, F, H), F, H, discount)
        if discount == 1:
            return solve_equation(field.array(F), field.array(H), field, self.time)
        return solve_stationary(field.array(F), field.array(H), field, field.array(discount))

    @cached_property
    def poles(self) -> Array:
        """The eigenvalues of ``A - B K``."""
        F = self.problem[0]
        closed = F[:, : len(F)] - F[:, len(F) :] @ np.asarray(self.K)
        if self.field.exact and len(closed) == 1:
            return np.array(self.field.result(self.field.array(closed)))[0]
        if symbols_in(closed):
            from .exact_structure import eigenvalues

            return np.array(eigenvalues(self.field.array(closed), knowing(self.field)))
        return np.linalg.eigvals(closed.astype(float))

    def reference_gain(self, outputs: Numbers) -> Matrix:
        """The matrix ``G`` (m, p) with which ``u = -K x + G r`` brings ``outputs @ x`` to rest at ``r``.

        ``outputs`` is (p, n). With spare controls, ``G`` is the least such matrix.

        >>> import symlmg as sl
        >>> sl.care(-3, 1, 16, 1).reference_gain(1)
        array([[5.]])
        """
        field, n = self.field, len(self.problem[0])
        F, K, C = map(field.array, (self.problem[0], self.K, read_outputs(outputs, "outputs", n)))
        rates = self.time.residual(F[:, :n], field.eye(n)) - F[:, n:] @ K
        return field.result(reference_gain(rates, F[:, n:], C, field))

    def derivative(
        self,
        *,
        A: Numbers | None = None,
        B: Numbers | None = None,
        Q: Numbers | None = None,
        R: Numbers | None = None,
        N: Numbers | None = None,
    ) -> Derivative:
        """The change of ``S`` and ``K`` per unit move of the model along the directions ``A``, ..., ``N``."""
        shapes, given = self._shapes(), {"A": A, "B": B, "Q": Q, "R": R, "N": N}
        moves = {name: read_matrix(move, name, *shapes[name]) for name, move in given.items() if move is not None}
        if not self.field.exact:
            require_numbers("The derivative of a solution in numbers", *moves.values())
        return Derivative(*map(self.field.result, self._changes(moves, ())))

    def jacobian(self, name: str) -> Derivative:
        """All derivatives in the matrix of this ``name``: "A", "B", "Q", "R" or "N".

        ``.S[i, j, k, l]`` is that of ``S[i, j]`` in entry (k, l). A move of ``Q`` or ``R`` counts through its
        symmetric part.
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
        field, time = self.field, self.time
        F, H, discount, S, K = map(field.array, (*self.problem, self.S, self.K))
        d = {name: field.zeros((*lead, *shape)) for name, shape in self._shapes().items()}
        d |= {name: field.array(move) for name, move in moves.items()}
        n, loop = len(S), np.vstack([field.eye(len(S)), -K])
        weights = np.concatenate([S, field.zeros(K.shape)]) if time.continuous else F.T @ (S * discount)
        half = joined_cost(d["Q"], d["R"], d["N"], field) / 2 + weights @ np.concatenate([d["A"], d["B"]], -1)
        dM = half + half.mT
        dS = stein(F @ loop * field.sqrt(discount), loop.T @ dM @ loop, field, "The closed loop", time)
        try:
            inverse = solve_refined(time.form(F, H, S * discount, field)[n:, n:], field.eye(len(K)), field)
        except np.linalg.LinAlgError:
            raise IllPosedError(
                "Some controls change nothing, so K is not unique and has no derivative; remove the redundant ones."
            ) from None
        return dS, inverse @ (time.form(F, dM, dS * discount, field) @ loop)[..., n:, :]


def solve_equation(F: Array, H: Array, field: Field, time: Time) -> RiccatiSolution:
    """Modes that neither grow nor decay are left alone if the cost never sees them."""
    quick = quickly(F, H, time) if field is FLOAT else None
    if quick and quick.error <= ACCEPTED_ERROR:
        return RiccatiSolution.of_floats(quick, F, H, time)
    n = len(F)
    if not (view := neutral_view(F[:, :n], H[:, :n], field, time)):
        return solve_stationary(F, H, field, time=time, quick=quick)
    problem = field.restore(F), field.restore(H), 1
    if not len(view.into):
        S, K = field.zeros((n, n)), field.zeros((len(H) - n, n))
        return RiccatiSolution(field.result(S), field.result(K), 0.0, problem, field, (), time)
    back = view.beside(len(H) - n, field)[1:, 1:]
    seen = solve_stationary(view.into @ F @ back, back.T @ H @ back, field, time=time)
    S, K = view.into.T @ field.array(seen.S) @ view.into, field.array(seen.K) @ view.into
    return dataclasses.replace(seen, S=field.result(S), K=field.result(K), problem=problem)


def solve_stationary(
    F: Array,
    H: Array,
    field: Field,
    discount: Any = None,
    adversaries: int | None = None,
    *,
    time: Time = DISCRETE,
    quick: FloatRoot | None = None,
) -> RiccatiSolution:
    """With a count of ``adversaries``, even zero, the conditions on symbols are those of a saddle point."""
    conditions: Conditions = ()
    error = 0.0
    if time.continuous:
        _require_prices(F, H, field)
    if field.exact:
        S, gain, conditions = exact_root(F, H, field, discount, adversaries, time)
        conditions = still_open(conditions, field)
    else:
        discounted = F if discount is None else F * field.sqrt(discount)
        S, gain, error = stabilising_solution(discounted, H, field, time, quick)
    problem = (field.restore(F), field.restore(H), 1 if discount is None else field.restore(discount))
    return RiccatiSolution(field.result(S), field.result(gain), error, problem, field, conditions, time)


def exact_root(
    F: Array, H: Array, field: Field, discount: Any, adversaries: int | None, time: Time = DISCRETE
) -> tuple[Array, Array, Conditions]:
    """``S`` and the gain as elements, and their conditions. Only exact work loads SymPy."""
    from .closed_forms import ExactEquation
    from .exact_structure import exact_solution

    discount = field.array(1 if discount is None else discount)
    return exact_solution(ExactEquation(F, H, discount, adversaries, time, knowing(field)))


def _require_prices(F: Array, H: Array, field: Field) -> None:
    R = without_idle_controls(F, H, field)[1][len(F) :, len(F) :]
    if len(active_columns(R, field)) < len(R):
        raise IllPosedError(
            "R is singular, so in continuous time a free control would act without bound; give every control a price."
        )
