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


class Update(NamedTuple):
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


def predicted_factor(arithmetic: Arithmetic, A: Array, W: Array, factor: Array, *, linked: bool = False) -> Array:
    """If ``linked``, it is the joint factor of the next state and this state's own variables."""
    field, n = arithmetic.field, len(A)
    U, d = unpack(factor, field)
    moved, sizes = arithmetic.product(A, U)
    forms, sizes = np.hstack([moved, W[:n]]), np.hstack([sizes, arithmetic.size(W[:n])])
    if linked:
        own = np.hstack([field.eye(n) * arithmetic.reciprocal(arithmetic.deviations(d)), field.zeros((n, n))])
        forms, sizes = np.vstack([forms, own]), np.vstack([sizes, arithmetic.size(own)])
    return triangularised(arithmetic, forms, np.concatenate([d, W[n]]), sizes)


def joint_forms(arithmetic: Arithmetic, C: Array, V: Array, U: Array, d: Array) -> tuple[Array, Array, Array]:
    """The readings' forms above ``U``, with the sensors' noises as the last variables; their sizes and weights."""
    (p, n), field = C.shape, arithmetic.field
    forms = field.zeros((p + len(U), len(d) + p))
    forms[:p, len(d) :], forms[p:, : len(d)] = V[:p], U
    sizes = arithmetic.size(forms)
    forms[:p, : len(d)], sizes[:p, : len(d)] = arithmetic.product(C, U[:n])
    return forms, sizes, np.concatenate([d, V[p]])


def updated(
    arithmetic: Arithmetic, C: Array, V: Array, seen: Array, U: Array, d: Array, errors: Errors | None = None
) -> Update:
    """Condition on the sensors that are ``seen`` (one or zero), one after another."""
    field, p = arithmetic.field, len(C)
    forms, sizes, weights = joint_forms(arithmetic, C, V, U, d)
    multipliers, variances = field.zeros((len(forms), p)), field.zeros(p)
    for i in range(p):
        counts = seen[i : i + 1]
        if errors is not None:
            # A variance that has all but cancelled, and is lost in the mean's rounding too, is a drifted zero.
            variance, uncancelled = ((part[:1] * weights) @ part[0] for part in (forms, sizes))
            rounding = (errors.readings[i] + C[i : i + 1] @ errors.state @ C[i]) * (4 * arithmetic.epsilon) ** 2
            drifted = field.less(variance, uncancelled * field.element(DRIFT**2)) & field.less(variance, rounding)
            counts = field.where(drifted, field.zero, counts)
        forms, sizes, weights, multipliers[i + 1 :, i], variances[i : i + 1] = conditioned(
            arithmetic, forms[0] * counts, forms[1:], sizes[1:], weights
        )
    whiten = forward_substitute(multipliers[:p], field.eye(p))
    return Update(forms[:, : len(d)], weights[: len(d)], multipliers[p:] @ whiten, whiten, variances)


def repaired(arithmetic: Arithmetic, C: Array, seen: Array, update: Update, errors: Array) -> Update:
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
    U, d = update.forms, update.weights
    factor = field.label(packed(U[:n], d, field), "factor")
    factor = np.hstack([factor, U[n:], joint[n:, n:]]) if linked else factor
    return factor, covariance_of(U[:n], d), np.vstack([update.gain, update.whiten]), update.variances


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


def smooth(
    arithmetic: Arithmetic, factor: Array, moved: Array, mean: Array, center: Array, spread: Array
) -> tuple[Array, ...]:
    """Given all readings, this step's variables have the mean ``center`` and the factor ``spread``.

    Returns the state's mean and covariance, then the same pair for the step before. ``moved`` starts with what this
    step's readings said of those earlier variables.
    """
    field, n = arithmetic.field, len(mean)
    (U, d), (R, r), (S, s) = (unpack(part, field) for part in (factor[:, :n], factor[:, 2 * n :], spread))
    forms = np.vstack([U, factor[:, n : 2 * n]]) * arithmetic.deviations(d)
    shifts, (forms, sizes) = forms @ center, arithmetic.product(forms, S)
    earlier, sizes = np.hstack([forms[n:], R]), np.hstack([sizes[n:], arithmetic.size(R)])
    spread = triangularised(arithmetic, earlier, np.concatenate([s, r]), sizes)
    return mean + shifts[:n], covariance_of(forms[:n], s), moved[:n] + shifts[n:], spread
