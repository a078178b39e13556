"""What the Kalman filters return for matrices of symbolic size. Only the covariance of a reading is inverted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy import Identity, ZeroMatrix

from symlmg.errors import InputError
from symlmg.estimation.belief import Belief, kalman_belief
from symlmg.estimation.kalman import Estimates, kalman_filter, kalman_smoother
from symlmg.estimation.kalman_steady import SteadyFilter, steady_kalman
from symlmg.inputs.types import Numbers

from .arithmetic import Matrix, congruent, inverse, known_of, minus, plain, plus, times, transposed
from .declarations import AssumedSemidefinite, Known
from .matrix_models import MatrixSystem, matrix_system, read_system
from .matrix_scalars import MatrixDeterminant, inner
from .matrix_values import MatrixRecord, Origin, shown
from .operands import fresh, read_operand, read_weight
from .requirements import IsStable, Requirements, required, together


class MatrixUpdate(NamedTuple):
    """A belief after a reading. ``spread`` is the covariance of the ``innovation``."""

    mean: Matrix
    cov: Matrix
    gain: Matrix
    innovation: Matrix
    spread: Matrix
    conditions: Requirements

    @property
    def log_likelihood(self) -> Any:
        misfit = inner(self.innovation, inverse(self.spread), self.innovation)
        return -(misfit + sympy.log(MatrixDeterminant(self.spread)) + self.spread.rows * sympy.log(2 * sympy.pi)) / 2


def _read_observed(system: Any) -> MatrixSystem:
    if (system := read_system(system)).C is None:
        raise InputError("system has no C; say what the sensors measure.")
    return system


def _sensor_noise(system: MatrixSystem) -> Matrix:
    return read_weight(system.sensor_noise, "sensor_noise", system.C.rows, Known.SEMIDEFINITE)[0]


def _updated(system: MatrixSystem, mean: Matrix, cov: Matrix, y: Matrix) -> MatrixUpdate:
    C, V = system.C, _sensor_noise(system)
    innovation, spread = minus(y, times(C, mean)), plus(congruent(C, cov), V)
    gain = times(cov, transposed(C), inverse(spread))
    mean, cov = plus(mean, times(gain, innovation)), minus(cov, times(gain, C, cov))
    shown(mean)
    conditions = () if known_of(V) == Known.DEFINITE else required(spread, Known.DEFINITE)
    return MatrixUpdate(mean, cov, gain, innovation, spread, conditions)


def _predicted(system: MatrixSystem, mean: Matrix, cov: Matrix, u: Any) -> tuple[Matrix, Matrix]:
    return system.step(mean, u), plus(congruent(system.A, cov), system.plant.W)


def _read_prior(system: MatrixSystem, mean: Any, cov: Any) -> tuple[Matrix, Matrix, Requirements]:
    if mean is None or cov is None:
        raise InputError("The prior is missing; give mean and cov.")
    cov, conditions = read_weight(cov, "cov", system.dim, Known.SEMIDEFINITE)
    return read_operand(mean, "mean", system.dim, 1), cov, together(system.conditions, conditions)


def _read_columns(values: Any, name: str, size: Any) -> list[Matrix | None]:
    """One column, or a list of them in which None and NaN are gaps."""
    if isinstance(values, sympy.MatrixExpr):
        values = [values]
    if not isinstance(values, Sequence | np.ndarray) or isinstance(values, str) or not len(values):
        raise InputError(f"{name} is {values!r}; give a list with one column of shape ({size}, 1) for each step.")
    gaps = [value is None or (isinstance(value, float) and np.isnan(value)) for value in values]
    return [None if gaps[t] else read_operand(value, f"{name}[{t}]", size, 1) for t, value in enumerate(values)]


@dataclass(frozen=True, eq=False, repr=False)
class MatrixEstimates(MatrixRecord):
    """``mean[t]`` and ``cov[t]`` of the state at each reading, and the ``log_likelihood`` of all readings."""

    mean: tuple[Matrix, ...]
    cov: tuple[Matrix, ...]
    log_likelihood: sympy.Expr
    #: Each reading less its prediction, the covariance of that, and the gain on it. They are None in a gap.
    innovations: tuple[Matrix | None, ...]
    innovation_cov: tuple[Matrix | None, ...]
    filter_gain: tuple[Matrix | None, ...]

    usual = Estimates

    def _shown(self) -> list[tuple[str, Any]]:
        steps = range(len(self.mean))
        pairs = [(f"{name}[{t}]", getattr(self, name)[t]) for t in steps for name in ("mean", "cov")]
        return [*pairs, ("log_likelihood", self.log_likelihood)]


def _smoothed(system: MatrixSystem, beliefs: list[Any], updates: list[MatrixUpdate | None]) -> list[Any]:
    """Bryson and Frazier's backward pass, which inverts no covariance of a state."""
    (A, *_), C, n = system.plant, system.C, system.dim
    pull, stiffness, found = ZeroMatrix(n, 1), ZeroMatrix(n, n), []
    for (mean, cov), update in zip(reversed(beliefs), reversed(updates)):
        found.append((plus(mean, times(cov, pull)), minus(cov, times(cov, stiffness, cov))))
        if update is not None:
            kept = transposed(minus(Identity(n), times(update.gain, C)))
            seen = times(transposed(C), inverse(update.spread))
            pull = plus(times(seen, update.innovation), times(kept, pull))
            stiffness = plus(times(seen, C), congruent(kept, stiffness))
        pull, stiffness = times(transposed(A), pull), congruent(transposed(A), stiffness)
    return found[::-1]


def _in_rows(solver: Any, system: Any, y: list[Any], controls: list[Any] | None, **prior: Any) -> Any:
    """The usual call, which takes readings and controls as rows."""
    rows = [[np.nan] * system.C.shape[-2] if column is None else list(column) for column in y]
    return solver(system, rows, controls=controls and [list(column) for column in controls], **prior)


def matrix_filter(
    system: Any, y: Any, mean: Any, cov: Any, controls: Any = None, smooth: bool = False
) -> MatrixEstimates:
    system = _read_observed(system)
    mean, cov, conditions = _read_prior(system, mean, cov)
    y = _read_columns(y, "y", system.C.rows)
    if controls is not None:
        if system.B is None:
            raise InputError("controls are given, but system has no B; leave them out.")
        controls = _read_columns(controls, "controls", system.B.cols)
        if len(controls) not in (len(y) - 1, len(y)) or None in controls:
            raise InputError(f"controls has {len(controls)} steps; give a column for each of {len(y) - 1} or {len(y)}.")
    arguments = {"system": system, "y": y, "mean": mean, "cov": plain(cov), "controls": controls}
    beliefs, updates = [], []
    for t, reading in enumerate(y):
        if t:
            mean, cov = _predicted(system, mean, cov, controls and controls[t - 1])
        updates.append(update := None if reading is None else _updated(system, mean, cov, reading))
        mean, cov = (mean, cov) if update is None else update[:2]
        beliefs.append((mean, cov))
    means, covs = zip(*(map(shown, belief) for belief in (_smoothed(system, beliefs, updates) if smooth else beliefs)))
    taken = [update for update in updates if update is not None]
    usual = partial(_in_rows, kalman_smoother if smooth else kalman_filter)
    return MatrixEstimates(
        means,
        covs,
        plain(sympy.Add(*(update.log_likelihood for update in taken))),
        *(tuple(u and shown(getattr(u, name)) for u in updates) for name in ("innovation", "spread", "gain")),
        origin=Origin(partial(matrix_filter, smooth=smooth), usual, arguments),
        conditions=together(conditions, *(update.conditions for update in taken)),
    )


def matrix_smoother(system: Any, y: Any, mean: Any, cov: Any, controls: Any = None) -> MatrixEstimates:
    return matrix_filter(system, y, mean, cov, controls, smooth=True)


@dataclass(frozen=True, eq=False, repr=False)
class MatrixBelief(MatrixRecord):
    """A Kalman filter in whole matrices: ``belief.update(y).predict(u)``."""

    system: MatrixSystem
    #: The mean and the covariance, in which symmetric matrices are known as such.
    moments: tuple[Matrix, Matrix]
    t: int = 0
    log_likelihood: Any = sympy.S.Zero

    usual = Belief

    mean = property(lambda self: shown(self.moments[0]))
    cov = property(lambda self: shown(self.moments[1]))

    def _shown(self) -> list[tuple[str, Any]]:
        return [("mean", self.mean), ("cov", self.cov)]

    def _after(self, method: str, value: Matrix | None, **changes: Any) -> "MatrixBelief":
        arguments = self.origin.arguments | {"history": [*self.origin.arguments["history"], (method, value)]}
        return replace(self, origin=replace(self.origin, arguments=arguments), **changes)

    def update(self, y: Numbers) -> "MatrixBelief":
        """The belief after the reading ``y``, a column."""
        found = _updated(self.system, *self.moments, y := read_operand(y, "y", self.system.C.rows, 1))
        total = self.log_likelihood + plain(found.log_likelihood)
        conditions = together(self.conditions, found.conditions)
        return self._after("update", y, moments=found[:2], log_likelihood=total, conditions=conditions)

    def predict(self, u: Numbers | None = None) -> "MatrixBelief":
        """The belief one step later, under the control ``u``."""
        moments = _predicted(self.system, *self.moments, u)
        u = None if u is None else read_operand(u, "u", self.system.control_dim, 1)
        return self._after("predict", u, moments=moments, t=self.t + 1)


def _replayed(start: Any, history: list[Any], **prior: Any) -> Any:
    belief = start(**prior)
    for method, value in history:
        belief = getattr(belief, method)(value if value is None or start is matrix_belief else list(value))
    return belief


def matrix_belief(system: Any, mean: Any, cov: Any) -> MatrixBelief:
    system = _read_observed(system)
    mean, cov, conditions = _read_prior(system, mean, cov)
    arguments = {"system": system, "mean": mean, "cov": plain(cov), "history": []}
    origin = Origin(partial(_replayed, matrix_belief), partial(_replayed, kalman_belief), arguments)
    return MatrixBelief(system, (mean, cov), origin=origin, conditions=conditions)


@dataclass(frozen=True, eq=False, repr=False)
class MatrixSteadyFilter(MatrixRecord):
    """As ``steady_kalman`` gives. The symbol ``predicted_cov`` solves the ``equation`` and meets the ``conditions``."""

    filter_gain: Matrix
    predictor_gain: Matrix
    cov: Matrix
    predicted_cov: Matrix
    equation: sympy.Eq

    usual = SteadyFilter

    def _shown(self) -> list[tuple[str, Any]]:
        return [(str(self.predicted_cov), self.equation.rhs), *super()._shown()[:3]]


def matrix_steady_filter(system: Any) -> MatrixSteadyFilter:
    system = _read_observed(system)
    (A, _, nothing, W), n, C = system.plant, system.dim, system.C
    P = fresh("P", n, n, system.free_symbols, AssumedSemidefinite)
    found = _updated(system, nothing, P, ZeroMatrix(C.rows, 1))
    predictor = times(A, found.gain)
    equation = sympy.Eq(plain(P), plain(plus(congruent(A, found.cov), W)), evaluate=False)
    return MatrixSteadyFilter(
        *map(plain, (found.gain, predictor, found.cov, P, equation)),
        origin=Origin(matrix_steady_filter, steady_kalman, {"system": system}),
        conditions=together(system.conditions, found.conditions, [IsStable(plain(minus(A, times(predictor, C))))]),
    )


def matrix_dual(system: Any) -> tuple[MatrixSystem, Matrix, Matrix]:
    system = _read_observed(system)
    return (
        matrix_system(transposed(system.A), transposed(system.C)),
        plain(system.plant.W),
        plain(_sensor_noise(system)),
    )
