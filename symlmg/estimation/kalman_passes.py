"""Setting up a pass of the Kalman filter or smoother, and choosing how much care it takes over rounding."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.errors import IllPosedError
from symlmg.fields import FLOAT, Array, Field
from symlmg.models.linear import LinearSystem

from .covariance_factors import Arithmetic, covariance_of, precision, roots, unpack
from .diffuse import Width
from .gating import Gated, gated_step
from .kalman_loops import (
    FILTER,
    FILTER_EACH,
    MOST_UNROLLED,
    SMOOTHER,
    Beliefs,
    History,
    PassSettings,
    Readings,
    Rounding,
    step_with_errors,
)
from .readings import Stacks, model_stacks, read_observed

TINY = float(np.finfo(float).tiny)
#: A redundant reading is possible if it misses its prediction by at most this many deviations of rounding error.
ROUNDINGS = 32
#: Up to this ratio of a signal's variance to its sensor's, no residue matters, and none is looked for.
TAME = 1e12

Kept = Literal["", "factors", "gains", "links"]


class Start(NamedTuple):
    """The first prediction, and the beliefs before it. They share a factor, and ``mean`` has a row for each or all."""

    A: Array
    W: Array
    shift: Array
    mean: Array
    factor: Array
    width: Width
    #: The covariance of the mean's rounding errors, if it has been carried so far.
    errors: Array | None = None

    @classmethod
    def prior(cls, mean: Array, cov: Array, field: Field) -> "Start":
        """A prior is a prediction from a known state, with the prior's covariance as its noise."""
        n = len(cov)
        mean, known = field.array(mean).reshape(-1, n), field.zeros((n, n))
        return cls(field.eye(n), field.array(cov), field.zeros(n), mean, known, Width.unused(field))


class Pass(NamedTuple):
    """A finished pass. The arrays of ``history`` have the leading axes ``(steps, series)`` or ``(steps, groups)``."""

    history: History
    last: Beliefs
    #: Its noises are roots, and its entry ``t`` leads to reading ``t``.
    model: Stacks
    start: Start
    arithmetic: Arithmetic
    #: Zero, except for the surprises of readings that had no variance and missed by more than rounding.
    contradictions: Array | None
    errors: Array | None

    def log_likelihoods(self) -> list[Any] | Array:
        """One for each series. A reading that is missing, or was certain and came true, adds nothing."""
        field, width = self.arithmetic.field, self.start.width
        if not field.exact:
            impossible = False if self.contradictions is None else (self.contradictions != 0).any(axis=(0, 2))
            return np.where(impossible, -np.inf, field.restore(0 - self.last.deviances / 2))
        import sympy

        found, variances = [], width.leading(self.history.variances, field)[0]
        for series, misfit in enumerate(field.restore(width.limit(self.last.deviances, field))):
            own = variances[:, min(series, variances.shape[1] - 1)]
            logs = sum(sympy.log(2 * sympy.pi * variance) for variance in field.restore(own[own != 0]))
            misses = field.zeros(0) if self.contradictions is None else self.contradictions[:, series]
            possible = sympy.And(*(sympy.Eq(miss, 0) for miss in field.restore(width.limit(misses, field)).flat))
            found.append(sympy.Piecewise((-(logs + misfit) / 2, possible), (-sympy.oo, True)))
        return found


def sensor_roots(field: Field, V: Array, *model: Array, strict: bool = False) -> tuple[Arithmetic, Array]:
    """The arithmetic for a model with these sensor noises, and their roots.

    It is ``strict`` with residue where a sensor is noise-free, and otherwise on request.
    """
    tiny = TINY if field is FLOAT else 0
    careful = Arithmetic.of(field, precision(field, V, *model), noise_free=True, tiny=tiny)
    found = roots(careful, V)
    if not strict and careful.has_variance(found[:, -1]).all():
        return Arithmetic.of(field, field.epsilon, noise_free=False, tiny=tiny), found
    return careful, found


def _largest(stack: Array) -> Array:
    return stack[0] if len(stack) == 1 else stack.max(axis=0)


def _tame_variances(V: Array) -> Array:
    """For each sensor, the variance of a reading below which its noise is far above any rounding of the state's."""
    # Each of a root's variables has the coefficient one in the sensor that was its pivot.
    return TAME * np.where(V[:, :-1] == 1, V[:, -1:], np.inf).min(axis=(0, 2))


def _starts_tame(stacks: Stacks, start: Start, limits: Array) -> bool:
    A, C = _largest(stacks.A * stacks.A), _largest(stacks.C * stacks.C)
    variances = _largest(stacks.W).diagonal() + start.W.diagonal()
    if start.factor.any():
        variances += covariance_of(*unpack(start.factor, FLOAT)).diagonal()
    for _ in range(min(len(A), 4)):
        variances = np.maximum(variances, A @ variances)
    return bool((C @ variances < limits).all())


def _stayed_tame(variances: Array, limits: Array) -> bool:
    """A long gap can widen the belief after a tame start."""
    return bool(variances.max(initial=0) < limits.min() or (variances.max(axis=0, initial=0) < limits).all())


def _tame_pass(job: "Job", stacks: Stacks) -> Pass | None:
    """One that looks for no residue, unless some may matter."""
    limits = _tame_variances(job.model.V)
    if not _starts_tame(stacks, job.start, limits):
        return None
    found = job.run(Arithmetic(FLOAT, 0.0, 0.0, TINY))
    return found if _stayed_tame(found.history.variances.reshape(-1, len(limits)), limits) else None


def run_filter(
    stacks: Stacks, y: Array, start: Start, field: Field, keep: Kept = "", *, continued: bool = False, wide: Any = 0
) -> Pass:
    """Filter the readings ``y``, of shape ``(steps, series, p)``.

    ``keep`` asks for every step's factor, its gains, or its links for the smoother. A pass that will be ``continued``
    is ready for whatever readings come after its end. Variables whose variance is above ``wide`` are kept apart.
    """
    wide = wide or (field.zero if field.exact else start.width.threshold)
    # In exact work the width is a symbol, and rounding then cannot be judged.
    given = stacks.A, stacks.W, stacks.C, start.W, np.full(int(field.exact), start.width.variance)
    arithmetic, V = sensor_roots(field, stacks.V, *given, strict=bool(wide))
    job = Job.of(led_by(start, stacks, arithmetic, V), y, start, keep, field, wide)
    noise_free, errors = not arithmetic.has_variance(V[:, -1]).all(), start.errors
    if continued and errors is None and not field.exact and noise_free:
        errors = field.zeros(start.factor.shape)
    with np.errstate(all="ignore"):
        found = None
        if errors is None:
            may_be_tame = field is FLOAT and not (noise_free or continued or wide)
            found = (_tame_pass(job, stacks) if may_be_tame else None) or job.run(arithmetic)
        if found is None or (noise_free and job.redundant(found).any()):
            epsilon = field.element(precision(field, *given, stacks.shift, stacks.V, start.mean, job.y.values))
            if epsilon != 0:
                floor = _typical_variances(stacks.W, start.W) * epsilon**2
                found = job.run_with_errors(
                    replace(arithmetic, epsilon=arithmetic.epsilon or epsilon), epsilon, floor, errors
                )
            else:
                found = job.judged(found or job.run(arithmetic), None)
    if field is FLOAT and not (np.isfinite(found.last.means).all() and np.isfinite(found.history.covs[-1:]).all()):
        raise IllPosedError("The estimate overflows float64: an unstable mode goes unseen for too long. Add a sensor.")
    return found


def beyond_gate(stacks: Stacks, y: Array, start: Start, gate: float) -> Array:
    """Which readings miss their prediction by more than ``gate`` deviations, when such readings are left out."""
    arithmetic, V = sensor_roots(FLOAT, stacks.V, strict=start.width.is_used)
    job = Job.of(led_by(start, stacks, arithmetic, V), y, start, "", FLOAT, start.width.threshold).by_series()
    kept = Gated(np.empty(job.y.values.shape), np.array([gate]))
    with np.errstate(all="ignore"):
        job.run(arithmetic, FILTER_EACH, kept, step=gated_step)
    return job.present & (kept.used.reshape(y.shape) == 0)


def led_by(start: Start, stacks: Stacks, arithmetic: Arithmetic, V: Array) -> Stacks:
    """The model with the first prediction in front, and roots for its noises."""
    first_shift = np.broadcast_to(start.shift, stacks.shift.shape[1:])
    return Stacks(
        np.concatenate([start.A[None], stacks.A]),
        np.concatenate([roots(arithmetic, start.W[None]), roots(arithmetic, stacks.W)]),
        np.concatenate([first_shift[None], stacks.shift]),
        stacks.C,
        V,
    )


def _typical_variances(W: Array, first: Array) -> Array:
    """Units for the errors' covariance, for as long as the mean is zero and gives it none."""
    noise = np.diagonal(W, axis1=1, axis2=2).max(axis=0)
    return np.where(noise > 0, noise, abs(np.diagonal(first)))


class Job(NamedTuple):
    """The inputs of a pass, which may be run more than once."""

    model: Stacks
    y: Readings
    #: Which readings are there, by step and group.
    present: Array
    start: Start
    keep: Kept
    settings: PassSettings

    @classmethod
    def of(cls, model: Stacks, y: Array, start: Start, keep: Kept, field: Field, wide: Any) -> "Job":
        _, series, p = y.shape
        present = np.asarray(y == y)
        is_whole = present.all()
        values = np.ascontiguousarray(field.array(y if is_whole else np.where(present, y, 0)))
        if is_whole or series == 1 or (present == present[:, :1]).all():
            present = present[:, :1]
        repeats = np.ones(present.shape[:2], dtype=bool)
        for sensor in range(0 if is_whole else p):
            repeats[1:] &= present[1:, :, sensor] == present[:-1, :, sensor]
        seen = np.ascontiguousarray(
            field.array(present) if field is FLOAT else np.where(present, field.one, field.zero)
        )
        is_constant = len(model.A) == len(model.W) == 2 and len(model.C) == len(model.V) == 1
        log_two_pi = field.zero if field.exact else field.element(field.log(2 * field.pi + field.zeros(1))[0])
        settings = PassSettings(
            series, present.shape[1], model.shift.shape[1], is_constant, log_two_pi, start.width, field.element(wide)
        )
        return cls(
            model, Readings(values.reshape(-1, p), seen.reshape(-1, p), repeats.ravel()), present, start, keep, settings
        )

    def run(self, arithmetic: Arithmetic, kernel: Kernel = FILTER, *carried: Any, **constants: Any) -> Pass:
        field, settings, (steps, groups, p) = arithmetic.field, self.settings, self.present.shape
        n, series = len(self.start.factor), settings.series
        links, places = n * (self.keep == "links"), steps * groups
        needs_surprises = field is not FLOAT or kernel is not FILTER or self.keep == "links"
        now = Beliefs(
            means=field.zeros((series, n)) + self.start.mean,
            deviances=field.zeros(series),
            misses=field.zeros((series, p)),
            factors=field.zeros((groups, n, n + 2 * links)),
            gains=field.zeros((groups, n + links + p, p)),
            inverse_variances=field.zeros((groups, p)),
            log_variances=field.zeros(groups),
            lagged_factors=field.zeros((groups, n, n)),
            settled=np.zeros(groups, bool),
        )
        now.factors[:, :, :n] = self.start.factor
        history = History(
            means=np.empty((steps * series, n), field.dtype),
            surprises=np.empty((steps * series * needs_surprises, links + p), field.dtype),
            covs=np.empty((places, n, n), field.dtype),
            variances=np.empty((places, p), field.dtype),
            factors=np.empty((places * (self.keep in ("factors", "links")), *now.factors.shape[1:]), field.dtype),
            gains=np.empty((places * (self.keep == "gains"), *now.gains.shape[1:]), field.dtype),
        )
        model = self.model._replace(shift=self.model.shift.reshape(-1, n))
        rules = *arithmetic.rules, bool(settings.wide)
        seconds = _eager_seconds(steps, groups, series, n + links + p)
        if kernel is FILTER:
            constants["in_lanes"] = series >= 8 * groups and n + p <= MOST_UNROLLED
        kernel(field, model, self.y, now, history, settings, *carried, rules=rules, seconds=seconds, **constants)
        counts = series, series, groups, groups, groups, groups
        history = History(*(part.reshape(len(part) // k, k, *part.shape[1:]) for part, k in zip(history, counts)))
        return Pass(history, now, self.model, self.start, arithmetic, None, None)

    def by_series(self, field: Field = FLOAT) -> "Job":
        """With each series as a group of its own."""
        (steps, groups, p), series = self.present.shape, self.settings.series
        if groups == series:
            return self
        present = np.broadcast_to(self.present, (steps, series, p))
        y = self.y._replace(seen=np.where(present, field.one, field.zero).reshape(-1, p))
        return self._replace(y=y, present=present, settings=self.settings._replace(groups=series))

    def run_with_errors(self, arithmetic: Arithmetic, epsilon: Any, floor: Array, errors: Array | None) -> Pass:
        """Carry the covariance of the means' rounding errors, so that redundant readings correct them."""
        field, (steps, _, p), series = arithmetic.field, self.present.shape, self.settings.series
        job = self.by_series(field)
        kept = Rounding(field.zeros((series, len(floor), len(floor))), field.zeros((steps * series, p)), floor[None])
        if errors is not None:
            kept.errors[:] = errors
        found = job.run(arithmetic, FILTER_EACH, kept, step=step_with_errors)._replace(errors=kept.errors[0])
        return job.judged(found, kept.spreads.reshape(job.present.shape) * (ROUNDINGS * epsilon) ** 2 + arithmetic.tiny)

    def redundant(self, found: Pass) -> Array:
        return self.present & (found.history.variances == 0)

    def judged(self, found: Pass, allowed: Array | None) -> Pass:
        """With the surprises of redundant readings whose squares are more than is ``allowed``."""
        misses = found.history.surprises[..., -self.present.shape[-1] :]
        wrong = self.redundant(found) & (misses != 0 if allowed is None else misses * misses > allowed)
        return found._replace(
            contradictions=np.where(wrong, misses, found.arithmetic.field.zero) if wrong.any() else None
        )


def _eager_seconds(steps: int, groups: int, series: int, size: int) -> float:
    return steps * (groups * 4e-5 * size + series * 1e-5)


def run_smoother(found: Pass) -> None:
    """Put the smoothed means and covariances in place of the filtered ones, in a pass that has kept its links."""
    field, (steps, series, n), groups = found.arithmetic.field, found.history.means.shape, len(found.last.factors)
    variances = np.diagonal(found.last.factors, axis1=1, axis2=2) if field.exact else field.ones((groups, n))
    history = History(*(part.reshape(-1, *part.shape[2:]) for part in found.history))
    centers, spreads = field.zeros((series, n)), field.eye(n) * variances[:, None]
    seconds = _eager_seconds(steps, groups, series, n)
    SMOOTHER(field, history, centers, spreads, rules=(*found.arithmetic.rules, False), seconds=seconds)


class FilterGains(NamedTuple):
    """For each step: the filter's gain, its covariance, and the variances of the readings' surprises."""

    gains: Array
    covs: Array
    variances: Array


def filter_gains(system: LinearSystem, steps: int, cov: Array, field: Field) -> FilterGains:
    """They do not depend on the readings, so the filter runs on zeros, with no drift."""
    n, stacks = system.dim, model_stacks(read_observed(system), steps, None, field)
    y, start = np.zeros((steps, 1, system.C.shape[-2]), int), Start.prior(np.zeros(n, int), cov, field)
    history = run_filter(stacks._replace(shift=field.zeros((1, 1, n))), y, start, field, "gains").history
    return FilterGains(history.gains[:, 0, :n], history.covs[:, 0], history.variances[:, 0])
