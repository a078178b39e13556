"""Kalman filtering and smoothing. The prior is for the state at the first reading; NaN is a missing reading."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..algebra.gausspoly import FieldName
from ..errors import IllPosedError, InputError
from ..fields import FLOAT, Array, Field, choose_field
from ..fields.matrices import read_covariance
from ..fields.reading import read_vector
from ..models.criteria import at_step
from ..models.linear import LinearSystem
from ..models.records import Record
from .dare import dare
from .kalman_steps import covariance_of, filter_loop, smoother_loop
from .modes import Unstabilisable
from .readings import Stacks, model_stacks, read_controls, read_observed, read_series, split_missing


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(Record):
    """``mean[t]`` and ``cov[t]`` of the state at each reading, and the ``log_likelihood`` of all readings."""

    mean: Any
    cov: Any
    log_likelihood: Any


class Pass(NamedTuple):
    """What one run of the filter leaves, in field elements. Factors and gains are kept only on request."""

    means: Array
    covs: Array
    factors: Array
    gains: Array
    variances: Array
    whitened: Array

    def log_likelihood(self, field: Field) -> Any:
        """A reading with no variance, missing or perfectly predicted, adds nothing."""
        used = self.variances > 0 if field is FLOAT else self.variances != 0
        variances, errors = (part.ravel() if used.all() else part[used] for part in (self.variances, self.whitened))
        if field.exact:
            import sympy

            logs = sum(sympy.log(2 * sympy.pi * variance) for variance in field.restore(variances))
            return -(logs + field.result((errors * errors / variances).sum())) / 2
        logs = field.log(variances).sum() + len(variances) * field.log(2 * field.pi)
        return field.result(-(logs + (errors * errors / variances).sum()) / 2)


def run_filter(stacks: Stacks, y: Array, start: tuple[Array, ...], field: Field, keep: str = "") -> Pass:
    """``start`` holds ``A``, ``W`` and the shift of the first prediction, then the mean and factor before it."""
    (steps, p), n = y.shape, stacks.A.shape[1]
    values, present = split_missing(y, field)
    repeats = np.ones(steps, dtype=bool)
    if not present.all():
        repeats[1:] = (present[1:] == present[:-1]).all(axis=1)
    shapes = (n,), (n, n), (n, n), (n + p, p), (p,), (p,)
    counts = [1 if name in ("factors", "gains") and name != keep else steps for name in Pass._fields]
    results = tuple(np.empty((count, *shape), field.dtype) for count, shape in zip(counts, shapes))
    start = tuple(np.array(part, order="C") for part in start)
    constant = all(len(stack) == 1 for stack in (stacks.A, stacks.W, stacks.C, stacks.V))
    seen = np.where(present, field.one, field.zero)
    loop = filter_loop(n, p, steps, field)
    with np.errstate(all="ignore"):
        loop(tuple(stacks), (values, seen, repeats), start, results, constant and field is FLOAT)
    found = Pass(*results)
    found.factors[-1:] = start[-1]
    if field is FLOAT and not (np.isfinite(found.covs[-1:]).all() and np.isfinite(found.means[-1:]).all()):
        raise IllPosedError("The estimate overflows float64: an unstable mode goes unseen for too long. Add a sensor.")
    return found


def prior(mean: Array, cov: Array, field: Field) -> tuple[Array, ...]:
    """A prior is a prediction from a known state, with the prior's covariance as its noise."""
    n = len(mean)
    return field.eye(n), field.array(cov), field.zeros(n), field.array(mean), field.zeros((n, n))


def _estimate(system: Any, y: Any, mean: Any, cov: Any, controls: Any, choice: FieldName, smooth: bool) -> Estimates:
    system = read_observed(system)
    y = read_series(y, "y", system.C.shape[-2], allow="nan")
    controls = read_controls(controls, system)
    mean, cov = read_vector(mean, "mean", system.dim), read_covariance(cov, "cov", system.dim)
    # NaN marks a gap, and does not make the work inexact.
    field = choose_field(system, y if y.dtype != object else y[y == y], mean, cov, controls, field=choice)
    stacks = model_stacks(system, len(y), controls, field)
    found = run_filter(stacks, y, prior(mean, cov, field), field, "factors" if smooth else "")
    if smooth:
        smoother_loop(system.dim, len(y), field)(tuple(stacks[:3]), found.factors, found.means, found.covs)
    means = tuple(map(field.result, found.means)) if field.exact else field.result(found.means)
    return Estimates(means, field.result(found.covs), found.log_likelihood(field))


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

    def _shown(self) -> list[tuple[str, Any]]:
        return [("t", self.t), ("mean", self.mean), ("cov", self.cov)]

    @cached_property
    def mean(self) -> Any:
        return self.field.result(self.field.array(self.center))

    @cached_property
    def cov(self) -> Any:
        return self.field.result(covariance_of(self.field.array(self.factor), self.field))

    def _now(self, name: str, array: Array, axes: int = 2) -> Array:
        if array.ndim > axes and self.t >= len(array):
            raise InputError(f"{name} has {len(array)} time steps, and the filter is at step {self.t}; extend it.")
        return at_step(self.field.array(array), self.t, axes)

    def _advance(self, A: Array, W: Array, shift: Array, y: Array | None, steps: int) -> "Belief":
        field, system = self.field, self.system
        p, n = system.C.shape[-2:]
        C, V = field.zeros((p, n)), field.zeros((p, p))
        if y is not None:
            C = self._now("C", system.C)
            V = V if system.sensor_noise is None else self._now("sensor_noise", system.sensor_noise)
        stacks = Stacks.constant(A, W, shift, C, V)
        start = A, W, shift, field.array(self.center), field.array(self.factor)
        found = run_filter(stacks, np.full((1, p), np.nan) if y is None else y, start, field)
        total = self.log_likelihood if y is None else self.log_likelihood + found.log_likelihood(field)
        center, factor = field.restore(found.means[0]), field.restore(found.factors[0])
        return replace(self, center=center, factor=factor, t=self.t + steps, log_likelihood=total)

    def update(self, y: Any) -> "Belief":
        """The belief after one reading, in which NaN marks a silent sensor."""
        y = read_series(y, "y", self.system.C.shape[-2], allow="nan")
        if len(y) != 1:
            raise InputError(f"y has {len(y)} rows; update takes one reading, and kalman_filter many.")
        n, field = self.system.dim, self.field
        return self._advance(field.eye(n), field.zeros((n, n)), field.zeros(n), y, 0)

    def predict(self, u: Any = None) -> "Belief":
        """The belief one step later, under the control ``u``."""
        A, B, drift = self.system.matrices(self.field)
        shift = self._now("drift", drift, 1)
        if u is not None:
            shift = shift + self._now("B", B) @ self.field.array(read_vector(u, "u", self.system.control_dim))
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
    A, W, shift, center, factor = prior(mean, cov, chosen)
    return Belief(system, chosen, chosen.restore(center), chosen.restore(factor))._advance(A, W, shift, None, 0)


def kalman_dual(system: Any) -> tuple[LinearSystem, Array, Array]:
    """The system, ``Q`` and ``R`` of the LQR problem whose ``S`` is this filter's predicted covariance.

    Its gain ``K`` is the predictor gain transposed, and its time runs backwards.
    """
    system = read_observed(system)
    n, p = system.dim, system.C.shape[-2]
    W = np.zeros((n, n), int) if system.noise is None else system.noise
    V = np.zeros((p, p), int) if system.sensor_noise is None else system.sensor_noise
    A, B, Q, R = (part[::-1] if part.ndim == 3 else part for part in (system.A.mT, system.C.mT, W, V))
    return LinearSystem(A, B), Q, R


@dataclass(frozen=True, eq=False, repr=False)
class SteadyFilter(Record):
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
    dual, W, V = kalman_dual(system)
    if dual.lengths or W.ndim > 2 or V.ndim > 2:
        raise InputError("system varies in time, so it has no steady state; use kalman_filter.")
    try:
        riccati = dare(dual.A, dual.B, W, V, field=field)
    except Unstabilisable as error:
        raise IllPosedError(
            f"The system is not detectable: no sensor sees its mode with eigenvalue {error.eigenvalue}. Add one to C."
        ) from None
    chosen, (n, p) = riccati.field, dual.B.shape
    A, C = chosen.array(dual.A.T), chosen.array(dual.B.T)
    stacks = Stacks.constant(A, A, chosen.zeros(n), C, chosen.array(V))
    found = run_filter(stacks, np.zeros((1, p), int), prior(np.zeros(n, int), np.asarray(riccati.S), chosen), chosen)
    gain = found.gains[0, :n]
    return SteadyFilter(chosen.result(gain), chosen.result(A @ gain), chosen.result(found.covs[0]), riccati.S)
