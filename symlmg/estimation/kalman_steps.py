"""The steps of the Kalman filter and smoother.

A belief is ``x = mean + U e`` with independent ``e_i ~ N(0, d_i)``, kept as a factor. The noises come as roots.

The smoother stays in the variables ``e``. Each step of the filter also writes the last step's variables in terms of
its own, which is a contraction, and the smoother follows those links backwards. It inverts no covariance, so noise of
any rank and noise-free sensors need no care there.

A reading with no variance is *redundant*. It adds nothing in exact arithmetic, but rounding errors may grow unless it
corrects them. So where there is such a reading, the filter also carries the covariance of its own rounding errors, in
units of one rounding. That gives the reading its gain, and says by how much it may miss its prediction.
"""

from typing import NamedTuple

import numpy as np

from symlmg.fields import Array, Field
from symlmg.fields.covariances import propagated
from symlmg.fields.staging import staged

from .covariance_factors import (
    Arithmetic,
    conditioned,
    covariance_of,
    forward_substitute,
    packed,
    triangularised,
    unpack,
)

#: The relative error of a move of the mean, by a gain or by the dynamics, in roundings.
MOVE_ERROR = 256
#: The share of a coefficient by which rounding may move it over many steps, where an unstable mode is known exactly.
DRIFT = 2.0**-14


class FactorUpdate(NamedTuple):
    """What readings do to a factor, whatever their values."""

    forms: Array
    weights: Array
    gain: Array
    #: Turns an innovation into independent surprises, which have these variances.
    whiten: Array
    variances: Array


class Errors(NamedTuple):
    """In units of one rounding: the covariance of the predicted mean's errors, and each reading's own variance."""

    state: Array
    readings: Array


@staged
def predicted_factor(arithmetic: Arithmetic, A: Array, W: Array, factor: Array, *, linked: bool = False) -> Array:
    """If ``linked``, it is the joint factor of the next state and this state's own variables."""
    n = len(A)
    U, d = unpack(factor, arithmetic.field)
    forms = arithmetic.zeros(2 * n if linked else n, 2 * n)
    forms[:n, n:] = W[:n]
    if linked:
        units = arithmetic.held(arithmetic.reciprocal(arithmetic.deviations(d)))
        for i in arithmetic.rows(n):
            forms[n + i, i] = units[i]
    sizes = arithmetic.held(arithmetic.size(forms))
    forms[:n, :n], sizes[:n, :n] = arithmetic.product(A, U)
    joint = triangularised(arithmetic, forms, np.concatenate([d, W[n]]), sizes)
    if arithmetic.wide is not None:
        joint[:n, :n] = _without_faint_shares(arithmetic, joint[:n, :n])
    return joint


def _without_faint_shares(arithmetic: Arithmetic, factor: Array) -> Array:
    """Drop each coefficient on a wide variable that is of the order of one over its variance.

    Those that come from cancelling are lost anyway. The rest then no longer agree with them, and grow at every step.
    """
    field, weights = arithmetic.field, factor.diagonal()
    is_faint = field.less(arithmetic.wide, weights) & field.less(abs(factor) * weights, arithmetic.wide)
    return field.where(is_faint, field.zero, factor)


@staged
def updated(
    arithmetic: Arithmetic, C: Array, V: Array, seen: Array, U: Array, d: Array, errors: Errors | None = None
) -> FactorUpdate:
    """Condition on the sensors that are ``seen`` (one or zero), one after another."""
    field, held, (p, n) = arithmetic.field, arithmetic.held, C.shape
    # The readings' forms stand above U, and the sensors' noises are the last variables.
    forms = arithmetic.zeros(p + len(U), n + p)
    forms[:p, n:], forms[p:, :n] = V[:p], U
    sizes = held(arithmetic.size(forms))
    forms[:p, :n], sizes[:p, :n] = arithmetic.product(C, U[:n])
    weights, seen = held(np.concatenate([d, V[p]])), held(seen)
    multipliers, variances = arithmetic.zeros(len(forms), p), arithmetic.zeros(p)
    if errors is not None:
        roundings = held((errors.readings + (C @ errors.state * C).sum(axis=1)) * (4 * arithmetic.epsilon) ** 2)
    for i in arithmetic.rows(p):
        counts, later = seen[i : i + 1], arithmetic.after(i)
        if errors is not None:
            # A variance that has all but cancelled, and is lost in the mean's rounding too, is a drifted zero.
            variance = forms[i : i + 1] * weights @ forms[i]
            uncancelled = sizes[i : i + 1] * weights @ sizes[i]
            drifted = field.less(variance, uncancelled * field.element(DRIFT**2)) & field.less(
                variance, roundings[i : i + 1]
            )
            counts = field.where(drifted, field.zero, counts)
        reading = forms[i] * counts
        if arithmetic.looped:
            forms[i] = 0.0
        found = conditioned(arithmetic, reading, forms[later], sizes[later], weights)
        forms[later], sizes[later], weights[:], multipliers[later, i], variances[i : i + 1] = found
    whiten = forward_substitute(multipliers[:p], field.eye(p))
    return FactorUpdate(forms[p:, :n], weights[:n], multipliers[p:] @ whiten, whiten, variances)


def repaired(arithmetic: Arithmetic, C: Array, seen: Array, update: FactorUpdate, errors: Array) -> FactorUpdate:
    """Give redundant readings the gain that best removes errors whose covariance, before the update, is ``errors``."""
    (p, n), field, size = C.shape, arithmetic.field, arithmetic.size
    redundant = field.where(arithmetic.has_variance(update.variances), field.zero, seen)
    whiten = update.whiten * redundant[:, None]
    checks, sizes = arithmetic.product(whiten, C)
    forms = np.vstack([checks, field.eye(n) - update.gain[:n] @ C])
    joint, multipliers = propagated(forms, errors), field.zeros((p + n, p))
    # A check whose row has nearly cancelled, as for twin sensors, shows its own rounding and not the state's.
    unclear = (sizes * sizes) @ size(np.diagonal(errors)) * field.element(2.0**-20)
    for i in range(p):
        multipliers[i + 1 :, i] = joint[i, i + 1 :] * arithmetic.reciprocal(joint[i, i : i + 1] + unclear[i])
        joint[i + 1 :, i + 1 :] -= multipliers[i + 1 :, i : i + 1] * joint[i, i + 1 :]
    repair = multipliers[p:] @ forward_substitute(multipliers[:p], field.eye(p))
    gain, U = update.gain.copy(), update.forms.copy()
    gain[:n] += repair @ whiten
    # The forms drift as the mean does. Their part of the repair goes to the states with no variable of their own.
    alive = arithmetic.has_variance(update.weights)
    own = field.where(alive[:, None], field.zero, forward_substitute(field.where(alive, U[:n], field.zero), repair))
    change = own @ (checks @ U[:n])
    slight = field.less(size(change), size(U[:n]) * field.element(DRIFT))
    U[:n] -= field.where(np.tri(n, k=-1, dtype=bool), field.where(slight, change, field.zero), field.zero)
    return update._replace(forms=U, gain=gain)


def advance_covariance(
    arithmetic: Arithmetic, A: Array, W: Array, C: Array, V: Array, seen: Array, factor: Array, errors: Errors | None
) -> tuple[Array, ...]:
    """Predict, then update. Returns the new factor, its covariance, the gains and the surprises' variances.

    A smoother's ``factor`` has two more blocks to its right: the last step's variables as forms on this step's, and
    the factor of what is left of them. Their gain follows the state's.
    """
    field, n = arithmetic.field, len(A)
    linked = factor.shape[1] > n
    joint = predicted_factor(arithmetic, A, W, factor[:, :n], linked=linked)
    U, d = unpack(joint, field)
    update = updated(arithmetic, C, V, seen, U[:, :n], d[:n], errors)
    if errors is not None:
        update = repaired(arithmetic, C, seen, update, errors.state)
    U, d, p = update.forms, update.weights, len(C)
    factor, gains = arithmetic.zeros(*factor.shape), arithmetic.zeros(len(U) + p, p)
    factor[:, :n] = packed(U[:n], d, field)
    if linked:
        factor[:, n : 2 * n], factor[:, 2 * n :] = U[n:], joint[n:, n:]
    gains[:-p], gains[-p:] = update.gain, update.whiten
    return factor, covariance_of(U[:n], d), gains, update.variances


def advance_mean(
    field: Field, A: Array, shift: Array, C: Array, y: Array, seen: Array, gains: Array, mean: Array
) -> tuple[Array, ...]:
    """The new mean, and what the other rows of ``gains`` make of the innovation. Unseen readings must be finite."""
    predicted = field.label(A @ mean + shift, "predicted")
    both = gains @ field.label((y - C @ predicted) * seen, "innovation")
    return predicted + both[: len(mean)], both[len(mean) :]


def advance_with_errors(arithmetic: Arithmetic, *arrays: Array) -> tuple[Array, ...]:
    """A whole step where readings are redundant.

    Returns what ``advance_covariance`` and ``advance_mean`` do, then the covariance of the mean's rounding errors and
    the variance of each surprise's. Those of each state are at least ``floor``.
    """
    A, W, shift, C, V, y, seen, floor, mean, factor, errors = arrays
    field, size, (p, n) = arithmetic.field, arithmetic.size, C.shape
    level = size(A) @ size(mean) + size(shift)
    predicted = A @ mean + shift
    added = level + size(predicted - mean) * MOVE_ERROR
    errors = propagated(A, errors, field.eye(n) * (added * added + floor))
    misread = size(y) + size(C) @ level
    rounding = Errors(errors, misread * misread)
    factor, cov, gains, variances = advance_covariance(arithmetic, A, W, C, V, seen, factor, rounding)
    new_mean, surprises = advance_mean(field, A, shift, C, y, seen, gains, mean)
    gain, whiten, C = gains[:n] * seen, gains[-p:] * seen, C * seen[:, None]
    innovation = size(y - C @ predicted)
    slack, forms = size(whiten) @ (misread + innovation * MOVE_ERROR), whiten @ C
    spreads = size((forms @ errors * forms).sum(axis=1)) + slack * slack
    kept, moved = field.eye(n) - gain @ C, size(gain) @ innovation
    errors = propagated(kept, errors + field.eye(n) * moved * moved * MOVE_ERROR**2)
    errors = errors + covariance_of(gain, rounding.readings)
    errors = errors + field.eye(n) * (moved * moved + size(np.diagonal(errors)) - np.diagonal(errors))
    if field.exact:
        errors = field.array(errors.astype(float))
    return factor, cov, gains, variances, new_mean, surprises, errors, spreads


def smooth_covariance(arithmetic: Arithmetic, factor: Array, spread: Array) -> tuple[Array, Array, Array]:
    """Given all readings, this step's variables have the factor ``spread``.

    Returns the state and the last step's variables as forms on them, the state's covariance, and the last ``spread``.
    """
    field, n = arithmetic.field, len(spread)
    U, d = unpack(factor[:, :n], field)
    R, r = unpack(factor[:, 2 * n :], field)
    S, s = unpack(spread, field)
    on_variables, deviations = arithmetic.zeros(2 * n, n), arithmetic.deviations(d)
    on_variables[:n], on_variables[n:] = U * deviations, factor[:, n : 2 * n] * deviations
    forms, sizes = arithmetic.product(on_variables, S)
    earlier = arithmetic.zeros(n, 2 * n)
    earlier[:, :n], earlier[:, n:] = forms[n:], R
    earlier_sizes = arithmetic.held(arithmetic.size(earlier))
    earlier_sizes[:, :n] = sizes[n:]
    spread = triangularised(arithmetic, earlier, np.concatenate([s, r]), earlier_sizes)
    return on_variables, covariance_of(forms[:n], s), spread
