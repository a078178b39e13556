"""Kalman filtering and smoothing. The prior is for the state at the first reading; NaN is a missing reading."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from symlmg.algebra.gausspoly import FieldName
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, choose_field, symbols_in
from symlmg.inputs.matrices import read_covariance
from symlmg.inputs.reading import Values, read_values, read_vector, substitute
from symlmg.models.criteria import at_step
from symlmg.models.linear import LinearSystem
from symlmg.models.records import Record

from .covariance_factors import covariance_of, unpack
from .estimates import Call, Solved, conditions_for, positive
from .kalman_passes import Start, prior, run_filter, run_smoother, wider_field
from .kalman_steady import steady_state
from .readings import Stacks, given, model_stacks, read_controls, read_observed, read_series


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(Solved):
    """``mean[t]`` and ``cov[t]`` of the state at each reading, and the ``log_likelihood`` of all readings.

    A reading that the earlier ones determine adds nothing to the likelihood if it agrees with them up to rounding,
    and otherwise makes it minus infinity.
    """

    mean: Any
    cov: Any
    log_likelihood: Any


def _estimate(system: Any, y: Any, mean: Any, cov: Any, controls: Any, choice: FieldName, smooth: bool) -> Estimates:
    system = read_observed(system)
    y = read_series(y, "y", system.C.shape[-2], allow="nan")
    controls = read_controls(controls, system)
    mean, cov = read_vector(mean, "mean", system.dim), read_covariance(cov, "cov", system.dim)
    field = choose_field(system, given(y), mean, cov, controls, field=choice)
    stacks = model_stacks(system, len(y), controls, field)
    found = run_filter(stacks, y, prior(mean, cov, field), field, "links" if smooth else "")
    if wider := wider_field(found, stacks, y):
        again = _estimate(system, y, mean, cov, controls, wider, smooth)
        return Estimates(FLOAT.array(again.mean), FLOAT.array(again.cov), float(again.log_likelihood))
    if smooth:
        run_smoother(found)
    means = tuple(map(field.result, found.means)) if field.exact else field.result(found.means)
    return Estimates(
        means,
        field.result(found.covs),
        found.log_likelihood(field),
        conditions=conditions_for(system, cov, found.variances, field),
        call=Call.of(field, partial(_estimate, smooth=smooth), system, y, mean, cov, controls),
    )


def kalman_filter(
    system: Any, y: Any, *, mean: Any, cov: Any, controls: Any = None, field: FieldName = None
) -> Estimates:
    """The state at each step, given the readings so far.

    Parameters
    ----------
    y : (steps, p) readings, with NaN for each one that is missing
    mean, cov : the prior for the state at the first reading
    controls : (steps - 1, m) or (steps, m); ``controls[t]`` acts between readings ``t`` and ``t + 1``

    Examples
    --------
    >>> import symlmg as sl
    >>> system = sl.LinearSystem(1, noise=1, C=1, sensor_noise=1)
    >>> sl.kalman_filter(system, [5, float("nan"), 9], mean=0, cov=1e17).mean.ravel()
    array([5., 5., 8.])
    """
    return _estimate(system, y, mean, cov, controls, field, smooth=False)


def kalman_smoother(
    system: Any, y: Any, *, mean: Any, cov: Any, controls: Any = None, field: FieldName = None
) -> Estimates:
    """The state at each step, given all readings. The arguments are those of ``kalman_filter``."""
    return _estimate(system, y, mean, cov, controls, field, smooth=True)


@dataclass(frozen=True, eq=False, repr=False)
class Belief(Record):
    """A Kalman filter for online use: ``belief = belief.update(y).predict(u)``. Make one with ``kalman_belief``."""

    system: LinearSystem
    field: Field
    #: The mean and the factored covariance, as the user's kind of number.
    center: Array
    factor: Array
    t: int = 0
    log_likelihood: Any = 0
    #: The covariance of the mean's rounding errors, once a reading has been redundant.
    errors: Array | None = None
    conditions: tuple[Any, ...] = ()

    def _shown(self) -> list[tuple[str, Any]]:
        return [("t", self.t), ("mean", self.mean), ("cov", self.cov)]

    @cached_property
    def mean(self) -> Any:
        return self.field.result(self.field.array(self.center))

    @cached_property
    def cov(self) -> Any:
        return self.field.result(covariance_of(*unpack(self.field.array(self.factor), self.field)))

    def _now(self, name: str, array: Array, axes: int = 2) -> Array:
        if array.ndim > axes and self.t >= len(array):
            raise InputError(f"{name} has {len(array)} time steps, and the filter is at step {self.t}; extend it.")
        return at_step(self.field.array(array), self.t, axes)

    def _advance(self, A: Array, W: Array, shift: Array, y: Array | None, steps: int) -> "Belief":
        field, system = self.field, self.system
        p, n = system.C.shape[-2:]
        # Even with no reading, the sensors' noise says how much rounding may be left in the factor.
        V = field.zeros((p, p)) if system.sensor_noise is None else system.sensor_noise
        reads = y is not None
        if y is None:
            C, V, y = field.zeros((p, n)), field.array(at_step(V, min(self.t, len(V) - 1))), np.full((1, p), np.nan)
        else:
            C, V = self._now("C", system.C), self._now("sensor_noise", V)
        errors = None if self.errors is None else field.array(self.errors)
        start = Start(A, W, shift, field.array(self.center), field.array(self.factor), errors)
        stacks = Stacks.constant(A, W, shift, C, V)
        found = run_filter(stacks, y, start, field, continued=True)
        if reads and (wider := wider_field(found, stacks, y)):
            return replace(self, field=wider).update(y)._rounded()
        return Belief(
            system,
            field,
            center=field.restore(found.means[0]),
            factor=field.restore(found.factors[0]),
            t=self.t + steps,
            log_likelihood=self.log_likelihood + found.log_likelihood(field) if reads else self.log_likelihood,
            errors=None if found.errors is None else field.restore(found.errors),
            conditions=tuple(dict.fromkeys(self.conditions + positive(found.variances, field))),
        )

    def _rounded(self) -> "Belief":
        center, factor = FLOAT.array(self.center), FLOAT.array(self.factor)
        errors = None if self.errors is None else FLOAT.array(self.errors)
        return Belief(self.system, FLOAT, center, factor, self.t, float(self.log_likelihood), errors)

    def _read(self, values: Array, name: str) -> Array:
        if not self.field.exact and symbols_in(values):
            raise InputError(
                f"{name} holds symbols, but this belief is in {self.field.name}; make it with field='exact'."
            )
        return values

    @property
    def free_symbols(self) -> frozenset[Any]:
        return symbols_in(self.system, self.center, self.factor, self.log_likelihood)

    def subs(self, values: Values) -> "Belief":
        """The belief with values for its symbols."""
        matched = read_values(values, self.free_symbols)
        conditions = tuple(condition.xreplace(matched) for condition in self.conditions)
        if broken := [old for old, new in zip(self.conditions, conditions) if new == False]:  # noqa: E712 (SymPy's)
            raise InputError(f"This belief needs {broken[0]}; put these values into the system, and filter again.")
        system, mean, cov = substitute((self.system, self.center, np.array(self.cov)), matched)
        total = self.log_likelihood.xreplace(matched) if symbols_in(self.log_likelihood) else self.log_likelihood
        conditions = tuple(condition for condition in conditions if symbols_in(condition))
        return replace(kalman_belief(system, mean=mean, cov=cov), t=self.t, log_likelihood=total, conditions=conditions)

    def update(self, y: Any) -> "Belief":
        """The belief after one reading, in which NaN marks a silent sensor."""
        y = self._read(read_series(y, "y", self.system.C.shape[-2], allow="nan"), "y")
        if len(y) != 1:
            raise InputError(f"y has {len(y)} rows; update takes one reading, and kalman_filter many.")
        n, field = self.system.dim, self.field
        return self._advance(field.eye(n), field.zeros((n, n)), field.zeros(n), y, 0)

    def predict(self, u: Any = None) -> "Belief":
        """The belief one step later, under the control ``u``."""
        A, B, drift = self.system.matrices(self.field)
        shift = self._now("drift", drift, 1)
        if u is not None:
            if not self.system.control_dim:
                raise InputError("u is given, but system has no B; call predict().")
            u = self._read(read_vector(u, "u", self.system.control_dim), "u")
            shift = shift + self._now("B", B) @ self.field.array(u)
        _, W = self.system.noise_moments(self.field)
        return self._advance(self._now("A", A), self._now("noise", W), shift, None, 1)


def kalman_belief(system: Any, *, mean: Any, cov: Any, field: FieldName = None) -> Belief:
    """The prior of a step-by-step filter.

    >>> import symlmg as sl
    >>> belief = sl.kalman_belief(sl.LinearSystem(1, 1, noise=1, C=1, sensor_noise=1), mean=0, cov=1)
    >>> belief.update(4).predict(1)
    Belief(t=1, mean=[3.], cov=[[1.5]])
    """
    system = read_observed(system)
    mean, cov = read_vector(mean, "mean", system.dim), read_covariance(cov, "cov", system.dim)
    chosen = choose_field(system, mean, cov, field=field)
    A, W, shift, center, factor, _ = prior(mean, cov, chosen)
    conditions = conditions_for(system, cov, chosen.zeros(0), chosen)
    known = Belief(system, chosen, chosen.restore(center), chosen.restore(factor), conditions=conditions)
    return known._advance(A, W, shift, None, 0)


def kalman_dual(system: Any) -> tuple[LinearSystem, Array, Array]:
    """The system, ``Q`` and ``R`` of the LQR problem whose ``S`` is this filter's predicted covariance.

    Its gain ``K`` is the predictor gain transposed, and its time runs backwards.
    """
    system = read_observed(system)
    A, B, Q, R = (part[::-1] if part.ndim == 3 else part for part in (system.A.mT, system.C.mT, *_noises(system)))
    return LinearSystem(A, B), Q, R


def _noises(system: LinearSystem) -> tuple[Array, Array]:
    p, n = system.C.shape[-2:]
    W = np.zeros((n, n), int) if system.noise is None else system.noise
    return W, np.zeros((p, p), int) if system.sensor_noise is None else system.sensor_noise


@dataclass(frozen=True, eq=False, repr=False)
class SteadyFilter(Solved):
    """The filter's limit. With the innovation ``e = y - C predicted``:

    the estimate is ``predicted + filter_gain e``, with covariance ``cov``, and the next prediction is
    ``A predicted + B u + drift + predictor_gain e``, with covariance ``predicted_cov``.
    """

    filter_gain: Any
    predictor_gain: Any
    cov: Any
    predicted_cov: Any


def steady_kalman(system: Any, *, field: FieldName = None) -> SteadyFilter:
    """The steady-state Kalman filter of a constant system."""
    system = read_observed(system)
    W, V = _noises(system)
    if max(system.A.ndim, system.C.ndim, W.ndim, V.ndim) > 2:
        raise InputError("system varies in time, so it has no steady state; use kalman_filter.")
    chosen = choose_field(system.A, system.C, W, V, field=field)
    predicted, found, conditions = steady_state(system.A, W, system.C, V, chosen)
    gain = found.gains[-1, : system.dim]
    return SteadyFilter(
        chosen.result(gain),
        chosen.result(chosen.array(system.A) @ gain),
        chosen.result(found.covs[-1]),
        predicted,
        conditions=tuple(dict.fromkeys(conditions_for(system, None, found.variances, chosen) + conditions)),
        call=Call.of(chosen, _steady, system),
    )


def _steady(system: LinearSystem, field: FieldName) -> SteadyFilter:
    return steady_kalman(system, field=field)
