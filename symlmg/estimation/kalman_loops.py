"""The loops of the Kalman filter and smoother over a batch of series. They run in any field, and compile whole.

Series with the same gaps form a *group*, and share their covariances: a batch is one group, or one for each series.
Arrays have one row for each step and series, or for each step and group.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from symlmg.codegen.kernel import Kernel
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.staging import staged
from symlmg.fields.trace import TRACE

from .covariance_factors import Arithmetic
from .diffuse import Width
from .kalman_steps import advance_covariance, advance_mean, advance_with_errors, smooth_covariance
from .readings import Stacks

#: Rounding can keep a settled factor trembling, so its drift is also judged over this many steps.
LAG = 256
#: With more states and sensors, machine code holds loops over their rows.
MOST_UNROLLED = 8


class Readings(NamedTuple):
    #: With zero for each that is missing.
    values: Array
    #: One or zero, by group.
    seen: Array
    #: Whether a group sees the same sensors as one step before.
    repeats: Array


class Beliefs(NamedTuple):
    """What a pass carries from one step to the next: by series, and from ``factors`` on by group."""

    means: Array
    #: Minus twice the log-likelihood. Exact work leaves out the logarithms.
    deviances: Array
    #: The size of each sensor's largest surprise, in float64.
    misses: Array
    factors: Array
    gains: Array
    inverse_variances: Array
    log_variances: Array
    lagged_factors: Array
    settled: Array


class History(NamedTuple):
    """What a pass records at each step: by series, and from ``covs`` on by group."""

    means: Array
    #: Each reading's surprise, given those before it. In a smoother, the shifts of the links come first. Empty
    #: where neither a smoother nor a check of redundant readings needs them.
    surprises: Array
    covs: Array
    variances: Array
    #: These two are empty unless they are asked for.
    factors: Array
    gains: Array


class PassSettings(NamedTuple):
    series: int
    groups: int
    #: How many series have a shift of their own: one or all.
    shifts: int
    may_settle: bool
    log_two_pi: Any
    width: Width
    #: Variables of a larger variance are kept apart from the others; zero for none.
    wide: Any


def arithmetic_for(field: Field, rules: tuple[Any, ...], size: int, wide: Any = None) -> Arithmetic:
    """Machine code is made for each set of rules, and takes the size of a wide variance as data."""
    epsilon, tolerance, tiny, has_wide = rules
    looped = field is TRACE and size > MOST_UNROLLED
    return Arithmetic(field, epsilon, tolerance, tiny, looped, wide if has_wide else None)


@staged
def _at(stack: Array, t: int) -> Array:
    return stack[min(t, len(stack) - 1)]


@staged
def _shift_at(shift: Array, t: int, series: int, shifts: int) -> Array:
    return shift[min(t * shifts, len(shift) - shifts) + min(series, shifts - 1)]


@staged
def _has_stayed(arithmetic: Arithmetic, new: Array, old: Array, steps: int) -> bool:
    """Whether a factor has moved by no more than the rounding of so many steps."""
    field, rounding = arithmetic.field, abs(new) * (4 * steps * (arithmetic.epsilon or FLOAT.epsilon))
    return field.where(field.less(rounding, abs(new - old)), 1.0, 0.0).sum() == 0


@staged
def weigh(arithmetic: Arithmetic, width: Width, log_two_pi: Any, variances: Array) -> tuple[Array, Any]:
    """The reciprocals of the surprises' variances, and the part of the deviance that the readings do not change."""
    field, there = arithmetic.field, arithmetic.has_variance(variances)
    if field.exact:
        return arithmetic.reciprocal(variances), field.zero
    # Durbin and Koopman's diffuse likelihood leaves out the logarithm of the width.
    shown = field.where(field.less(width.threshold, variances), variances * (1 / width.variance), variances)
    logs = field.log(field.where(there, shown, field.one)) + field.where(there, log_two_pi, field.zero)
    return arithmetic.reciprocal(variances), logs.sum()


@staged
def _filter(
    field: Field,
    model: Stacks,
    y: Readings,
    now: Beliefs,
    history: History,
    settings: PassSettings,
    *,
    rules: Any,
    in_lanes: bool,
) -> None:
    """Once a constant model's factor has settled, it is reused for as long as the same sensors are seen."""
    arithmetic = arithmetic_for(field, rules, sum(model.C.shape[1:]), settings.wide)
    groups, members = settings.groups, settings.series // settings.groups
    p, n = model.C.shape[1:]
    for t in range(len(y.values) // settings.series):
        A, C = _at(model.A, t), _at(model.C, t)
        for group in range(groups):
            place = t * groups + group
            if now.settled[group] and y.repeats[place]:
                history.covs[place] = history.covs[place - groups]
                history.variances[place] = history.variances[place - groups]
            else:
                factor, cov, gains, variances = advance_covariance(
                    arithmetic, A, _at(model.W, t), C, _at(model.V, t), y.seen[place], now.factors[group], None
                )
                if not field.exact and settings.may_settle and t > 0:
                    now.settled[group] = _has_stayed(arithmetic, factor[:, :n], now.factors[group, :, :n], 1)
                    if t % LAG == 0:
                        is_steady = _has_stayed(arithmetic, factor[:, :n], now.lagged_factors[group], LAG)
                        if is_steady and _has_stayed(arithmetic, factor[:, :n], now.factors[group, :, :n], LAG):
                            now.settled[group] = True
                        now.lagged_factors[group] = factor[:, :n]
                history.covs[place], history.variances[place] = cov, variances
                now.factors[group], now.gains[group] = factor, gains
                now.inverse_variances[group], now.log_variances[group] = weigh(
                    arithmetic, settings.width, settings.log_two_pi, variances
                )
            _keep(history, now, place, group)
            for member in field.lanes(members) if in_lanes else range(members):
                series = group * members + member
                row, shift = t * settings.series + series, _shift_at(model.shift, t, series, settings.shifts)
                mean, surprises = advance_mean(
                    field, A, shift, C, y.values[row], y.seen[place], now.gains[group], now.means[series]
                )
                misfit = surprises[-p:] * now.inverse_variances[group] @ surprises[-p:]
                now.deviances[series] += now.log_variances[group] + misfit
                _keep_mean(field, history, now, row, series, mean, surprises)


@staged
def _keep_mean(field: Field, history: History, now: Beliefs, row: int, series: int, mean: Array, news: Array) -> None:
    history.means[row], now.means[series] = mean, mean
    if field.overflows:
        now.misses[series] = field.maximum(now.misses[series], abs(news[-now.misses.shape[1] :]))
    if len(history.surprises) > 0:
        history.surprises[row] = news


@staged
def _keep(history: History, now: Beliefs, place: int, group: int) -> None:
    if len(history.factors) > 0:
        history.factors[place] = now.factors[group]
    if len(history.gains) > 0:
        history.gains[place] = now.gains[group]


@staged
def _filter_each(
    field: Field,
    model: Stacks,
    y: Readings,
    now: Beliefs,
    history: History,
    settings: PassSettings,
    carried: Any,
    *,
    rules: Any,
    step: Callable[..., tuple[Array, ...]],
) -> None:
    """For a ``step`` whose covariances depend on the mean, so that each series is a group of its own."""
    p, n = model.C.shape[1:]
    arithmetic = arithmetic_for(field, rules, p + n, settings.wide)
    for t in range(len(y.values) // settings.series):
        for series in range(settings.series):
            row, shift = t * settings.series + series, _shift_at(model.shift, t, series, settings.shifts)
            parts = Stacks(_at(model.A, t), _at(model.W, t), shift, _at(model.C, t), _at(model.V, t))
            factor, cov, gains, variances, mean, surprises = step(
                arithmetic, parts, y.values[row], y.seen[row], now.means[series], now.factors[series], carried, row
            )
            inverses, logs = weigh(arithmetic, settings.width, settings.log_two_pi, variances)
            now.deviances[series] += logs + surprises[-p:] * inverses @ surprises[-p:]
            _keep_mean(field, history, now, row, series, mean, surprises)
            history.covs[row], history.variances[row] = cov, variances
            now.factors[series], now.gains[series] = factor, gains
            _keep(history, now, row, series)


class Rounding(NamedTuple):
    """In units of one rounding: the covariance of each series' errors, and the variance of each surprise's."""

    errors: Array
    spreads: Array
    floor: Array


@staged
def step_with_errors(
    arithmetic: Arithmetic, parts: Stacks, y: Array, seen: Array, mean: Array, factor: Array, kept: Rounding, row: int
) -> tuple[Array, ...]:
    series = row % len(kept.errors)
    found = advance_with_errors(arithmetic, *parts, y, seen, kept.floor[0], mean, factor, kept.errors[series])
    kept.errors[series], kept.spreads[row] = found[-2:]
    return found[:-2]


@staged
def _smoother(field: Field, history: History, centers: Array, spreads: Array, *, rules: Any) -> None:
    """Given all readings, a step's variables have the mean ``centers[series]`` and the factor ``spreads[group]``."""
    arithmetic, n = arithmetic_for(field, rules, centers.shape[1] + 1), centers.shape[1]
    groups, members = len(spreads), len(centers) // len(spreads)
    for t in range(len(history.covs) // groups - 1, -1, -1):
        for group in range(groups):
            place = t * groups + group
            forms, cov, spread = smooth_covariance(arithmetic, history.factors[place], spreads[group])
            history.covs[place], spreads[group] = cov, spread
            for series in range(group * members, (group + 1) * members):
                row, shifts = t * len(centers) + series, forms @ centers[series]
                history.means[row] += shifts[:n]
                centers[series] = history.surprises[row, :n] + shifts[n:]


FILTER = Kernel(_filter, lengths=["model", "y", "now", "history"])
FILTER_EACH = Kernel(_filter_each, lengths=["model", "y", "now", "history", "carried"])
SMOOTHER = Kernel(_smoother, lengths=["history", "centers", "spreads"])
