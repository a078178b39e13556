"""The Kalman filter, one reading at a time."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from symlmg.errors import InputError, LimitError
from symlmg.fields import FLOAT, Array, Field, choose_field, symbols_in
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.any_size import in_any_size
from symlmg.inputs.reading import read_vector
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import FieldChoice, MaybeOther, Numbers, Values
from symlmg.models.criteria import at_step
from symlmg.models.linear import LinearSystem
from symlmg.models.protocols import ForeignSystem, FormulaSystem
from symlmg.models.records import Record

from .covariance_factors import covariance_of, unpack
from .diffuse import Width, read_prior_cov
from .estimates import as_matrices, conditions_for, positive
from .filter_problem import Prior
from .gating import is_within_gate, read_gate
from .kalman_passes import Start, run_filter
from .plain_steps import PlainSteps, plain_steps
from .readings import Stacks, read_observed, read_series
from .reruns import digits_needed
from .sensor_states import with_sensor_states
from .stationary import PriorPart, with_stationary

if TYPE_CHECKING:
    from .nonlinear_belief import NonlinearBelief


@dataclass(frozen=True, eq=False, repr=False)
class Belief(Record):
    """A Kalman filter for online use: ``belief = belief.update(y).predict(u)``. Make one with ``kalman_belief``."""

    system: LinearSystem
    #: The system that is filtered, whose state holds the sensors' noise if that is correlated with the plant's.
    filtered: LinearSystem
    field: Field
    #: Its mean, its factored covariance and what stands for an infinite variance, as the user's kind of number.
    center: Array
    factor: Array
    width: Array | None
    t: int = 0
    log_likelihood: float | MaybeOther = 0
    #: The covariance of the mean's rounding errors, once a reading has been redundant.
    errors: Array | None = None
    conditions: tuple[Any, ...] = ()
    #: The sensors that have been read at this step.
    read: Array | bool = False
    #: In deviations; and which sensors of the last reading were beyond it.
    gate: float = np.inf
    rejected: Array | None = None

    def _shown(self) -> list[tuple[str, Any]]:
        return [("t", self.t), ("mean", self.mean), ("cov", self.cov)]

    @property
    def _width(self) -> Width:
        return Width.unused(self.field) if self.width is None else Width(*self.field.array(self.width).tolist())

    @cached_property
    def mean(self) -> Array:
        return self.field.result(self._width.limit(self.field.array(self.center[: self.system.dim]), self.field))

    @cached_property
    def cov(self) -> Array:
        field, n = self.field, self.system.dim
        cov = self._width.covariances(covariance_of(*unpack(field.array(self.factor[:n, :n]), field))[None], field)[0]
        return as_matrices(cov, 2) if field.exact else field.result(cov)

    def _now(self, name: str, array: Array, axes: int = 2) -> Array:
        if array.ndim > axes and self.t >= len(array):
            raise InputError(f"{name} has {len(array)} time steps, and the filter is at step {self.t}; extend it.")
        return at_step(self.field.array(array), self.t, axes)

    @property
    def _plain(self) -> PlainSteps | None:
        return plain_steps(self.system) if self.field is FLOAT and self.width is None and self.errors is None else None

    def _advance(self, A: Array, W: Array, shift: Array, y: Array | None, steps: int) -> "Belief":
        field, system, width = self.field, self.filtered, self._width
        p, n = system.C.shape[-2:]
        # Even with no reading, the sensors' noise says how much rounding may be left in the factor.
        V = field.zeros((p, p)) if system.sensor_noise is None else system.sensor_noise
        if y is None:
            C, V = field.zeros((p, n)), field.array(at_step(V, min(self.t, len(V) - 1)))
        else:
            C, V = self._now("C", system.C), self._now("sensor_noise", V)
        errors = None if self.errors is None else field.array(self.errors)
        start = Start(A, W, shift, field.array(self.center)[None], field.array(self.factor), width, errors)
        stacks, readings = Stacks.constant(A, W, shift, C, V), np.full((1, 1, p), np.nan) if y is None else y[None]
        found = run_filter(stacks, readings, start, field, continued=True)
        if field is FLOAT and width.is_used and width.is_unclear(found.history.covs.diagonal(0, -2, -1)):
            raise LimitError(
                "An infinite variance has shrunk unseen until float64 cannot tell it from a finite one; give the "
                "stable states a finite variance, or make the belief with field=30."
            )
        if y is not None and (digits := digits_needed(found, stacks, readings)):
            return replace(self, field=choose_field(field=digits)).update(y)._rounded()
        variances = width.leading(found.history.variances, field)[0]
        return replace(
            self,
            center=field.restore(found.last.means[0]),
            factor=field.restore(found.last.factors[0]),
            t=self.t + steps,
            log_likelihood=self.log_likelihood if y is None else self.log_likelihood + found.log_likelihoods()[0],
            errors=None if found.errors is None else field.restore(found.errors),
            conditions=tuple(dict.fromkeys(self.conditions + positive(variances, field))),
            read=False if y is None else self.read | (y == y),
        )

    def _rounded(self) -> "Belief":
        center, factor = FLOAT.array(self.center), FLOAT.array(self.factor)
        errors, total = None if self.errors is None else FLOAT.array(self.errors), float(self.log_likelihood)
        return replace(self, field=FLOAT, center=center, factor=factor, log_likelihood=total, errors=errors)

    def _read(self, values: Array, name: str) -> Array:
        if not self.field.exact and symbols_in(values):
            raise InputError(
                f"{name} holds symbols, but this belief is in {self.field.name}; make it with field='exact'."
            )
        return values

    @property
    def free_symbols(self) -> frozenset[Any]:
        return symbols_in(self.system, self.center, self.factor, self.log_likelihood) - symbols_in(self.width)

    def subs(self, values: Values) -> "Belief":
        """The belief with ``values`` for its symbols."""
        matched = read_values(values, self.free_symbols)
        if not matched:
            return self
        conditions = tuple(condition.xreplace(matched) for condition in self.conditions)
        if broken := [old for old, new in zip(self.conditions, conditions) if new == False]:  # noqa: E712 (SymPy's)
            raise InputError(f"This belief needs {broken[0]}; put these values into the system, and filter again.")
        cov = self.field.restore(covariance_of(*unpack(self.field.array(self.factor), self.field)))
        system, mean, cov = substitute((self.system, self.center, cov), matched)
        field = choose_field(system, mean, cov, self.width)
        total = substitute(self.log_likelihood, matched)
        conditions = tuple(condition for condition in conditions if symbols_in(condition))
        started = _started(system, Start.prior(mean, cov, field), self.width, field)
        return replace(started, t=self.t, log_likelihood=total, conditions=conditions, read=self.read, gate=self.gate)

    def update(self, y: Numbers) -> "Belief":
        """The belief after one ``(p,)`` reading ``y``, in which NaN marks a silent sensor."""
        reading = self._read(read_series(y, "y", self.system.C.shape[-2]), "y")
        if len(reading) != 1:
            raise InputError(f"y has {len(reading)} rows; update takes one reading, and kalman_filter many.")
        if self.system.cross_noise is not None and np.any(self.read & (reading == reading)):
            raise InputError("With cross_noise, each sensor gives one reading in a step; call predict first.")
        n, field = self.filtered.dim, self.field
        rejected = self._beyond_gate(reading[0])
        reading = np.where(rejected, np.nan, reading) if rejected.any() else reading
        if (plain := self._plain) and (
            found := plain.taken(plain.still, FLOAT.array(reading[0]), self.center, self.factor)
        ):
            center, factor, gained = found
            total = self.log_likelihood + gained
            return replace(self, center=center, factor=factor, log_likelihood=total, rejected=rejected)
        return replace(self._advance(field.eye(n), field.zeros((n, n)), field.zeros(n), reading, 0), rejected=rejected)

    def _beyond_gate(self, y: Array) -> Array:
        if self.gate == np.inf:
            return np.zeros(len(y), bool)
        require_numbers("gate", self, y)
        system, (U, d) = self.filtered, unpack(FLOAT.array(self.factor), FLOAT)
        C = FLOAT.array(at_step(system.C, min(self.t, len(system.C) - 1)))
        V = 0 * np.eye(len(y)) if system.sensor_noise is None else system.sensor_noise
        variances = (C @ U) ** 2 @ d + FLOAT.array(at_step(V, min(self.t, len(V) - 1))).diagonal()
        return ~is_within_gate(FLOAT, FLOAT.array(y) - C @ FLOAT.array(self.center), variances, self.gate)

    def predict(self, u: Numbers | None = None) -> "Belief":
        """The belief one step later, under the ``(m,)`` control ``u``."""
        if u is not None:
            if not self.system.control_dim:
                raise InputError("u is given, but system has no B; call predict().")
            u = self.field.array(self._read(read_vector(u, "u", self.system.control_dim), "u"))
        if plain := self._plain:
            moving = plain.moving if u is None else plain.moving._replace(shift=plain.moving.shift + plain.B @ u)
            if found := plain.taken(moving, plain.silence, self.center, self.factor):
                return replace(self, center=found[0], factor=found[1], t=self.t + 1)
        A, B, drift = self.filtered.matrices(self.field)
        shift = self._now("drift", drift, 1)
        if u is not None:
            shift = shift + self._now("B", B) @ u
        _, W = self.filtered.noise_moments(self.field)
        return self._advance(self._now("A", A), self._now("noise", W), shift, None, 1)


def _started(system: LinearSystem, start: Start, width: Array | None, field: Field) -> Belief:
    center, factor = field.restore(start.mean[0]), field.restore(start.factor)
    known = Belief(system, with_sensor_states(system, field), field, center, factor, width)
    return known._advance(start.A, start.W, start.shift, None, 0)


@overload
def kalman_belief(
    system: FormulaSystem, *, mean: PriorPart, cov: PriorPart, gate: float | None = None, field: FieldChoice = None
) -> "NonlinearBelief": ...


@overload
def kalman_belief(
    system: LinearSystem | ForeignSystem,
    *,
    mean: PriorPart,
    cov: PriorPart,
    gate: float | None = None,
    field: FieldChoice = None,
) -> Belief: ...


@in_any_size
def kalman_belief(
    system: LinearSystem | FormulaSystem | ForeignSystem,
    *,
    mean: PriorPart,
    cov: PriorPart,
    gate: float | None = None,
    field: FieldChoice = None,
) -> "Belief | NonlinearBelief":
    """The prior of a step-by-step filter.

    ``system``, the ``(n,)`` ``mean``, the ``(n, n)`` ``cov``, ``gate`` and ``field`` are as in ``kalman_filter``.

    >>> import symlmg as sl
    >>> belief = sl.kalman_belief(sl.LinearSystem(1, 1, noise=1, C=1, sensor_noise=1), mean=0, cov=1)
    >>> belief.update(4).predict(1)
    Belief(t=1, mean=[3.], cov=[[1.5]])
    """
    if isinstance(system, FormulaSystem):
        from .nonlinear_belief import NonlinearBelief
        from .nonlinear_steps import require_float

        require_float(field)
        return NonlinearBelief.start(system, mean, cov, read_gate(gate))
    system = read_observed(system, correlated=True)
    mean, cov = with_stationary(system, mean, cov, field)
    prior = Prior(read_vector(mean, "mean", system.dim)[None], *read_prior_cov(cov, system.dim))
    chosen = choose_field(system, prior.mean, prior.cov, field=field)
    start = prior.start(system, chosen)
    width = chosen.restore(np.array(start.width, chosen.dtype)) if start.width.is_used else None
    conditions = conditions_for(system, prior.cov, chosen.zeros(0), chosen)
    return replace(_started(system, start, width, chosen), conditions=conditions, gate=read_gate(gate))
