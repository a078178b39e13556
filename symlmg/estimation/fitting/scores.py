"""The Kalman filter with its exact derivatives, which give the likelihood's gradient and Fisher information.

Each quantity is a *jet*: its value in row zero, then its derivative in each parameter. A step forms the joint law of
``z = [readings, next state]``, and conditions it on one reading after another. No noise is inverted, so the derivatives
hold at a variance of zero too.

The state's covariance is ``cov + wide wide'``. A prior stays in ``wide``, where its size costs no digits. If it is
infinite, a reading that meets it takes its gain from ``wide`` alone, as in Durbin and Koopman's exact diffuse filter.
"""

from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.kernel import Kernel
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.staging import staged

#: What a reading is: one if it is ordinary. One that is missing, or was certain in advance, is skipped.
SKIPPED, DIFFUSE = 0, 2
#: A covariance has settled when it moves by this share, and a wide coefficient has cancelled when this share is left.
SETTLED, CANCELLED = 1e-14, 1e-13


class Jets(NamedTuple):
    """The model. The first three have one jet in all, or one after another for each step or series."""

    #: From ``[state, 1, control]`` to ``z``.
    maps: Array
    #: The covariance of the noise in ``z``.
    noises: Array
    means: Array
    cov: Array
    wide: Array


class Data(NamedTuple):
    """By series and then by step. Series with the same gaps form a group, and the last two are by group and step."""

    y: Array
    #: A one, then the controls; for each series, or once for all.
    inputs: Array
    kinds: Array
    #: Whether the kinds and the covariances' model are those of the step before.
    repeats: Array


class Counts(NamedTuple):
    steps: int
    series: int
    groups: int
    #: One if ``wide`` is finite, and zero if it stands for an infinite prior.
    finite: float
    #: After this many steps ``wide`` is of no more use.
    wide_steps: int


class Running(NamedTuple):
    """Jets. Those from ``gains`` on have a row for each sensor."""

    means: Array
    cov: Array
    wide: Array
    joint_mean: Array
    joint_cov: Array
    joint_wide: Array
    sizes: Array
    gains: Array
    #: One over the surprise's variance, then the derivatives of that variance's logarithm.
    weights: Array
    #: The jets of the log-likelihood: all of it, and what each reading of this step adds whatever its value.
    total: Array
    constant: Array
    information: Array

    @classmethod
    def of(cls, rows: int, members: int, n: int, p: int) -> "Running":
        shapes = [(n, n), (n, n), (p + n,), (p + n, p + n), (p + n, n), (p + n,), (p, p + n), (p,), (), ()]
        return cls._make(map(np.zeros, [(members * rows, n), *((rows, *shape) for shape in shapes), (rows * rows,)]))


@staged
def _predict(field: Field, jets: Jets, work: Running, t: int, is_wide: bool) -> None:
    rows, n = len(work.total), work.cov.shape[1]
    at, noise_at = min(t * rows, len(jets.maps) - rows), min(t * rows, len(jets.noises) - rows)
    G = jets.maps[at, :, :n]
    for j in field.range(rows):
        change = jets.maps[at + j, :, :n] * (1.0 if j > 0 else 0.0)
        half = (G @ work.cov[j] * 0.5 + change @ work.cov[0]) @ G.T
        work.joint_cov[j] = half + half.T + jets.noises[noise_at + j]
        # A derivative that dies away is judged against the size that it had.
        work.sizes[j] = field.maximum(field.sqrt(abs(work.joint_cov[j].diagonal())), work.sizes[j] * min(j, 1))
        if is_wide:
            work.joint_wide[j] = G @ work.wide[j] + change @ work.wide[0]


@staged
def _condition(field: Field, work: Running, i: int, narrow: Any, wide: Any, is_wide: bool) -> None:
    """On reading ``i``, with the gain for these shares of the two parts of the covariance."""
    rows, Z, B, gains = len(work.total), work.joint_cov, work.joint_wide, work.gains
    for j in field.range(rows):
        gains[j, i] = Z[j, i] * narrow
        if is_wide:
            gains[j, i] += (B[j] @ B[0, i] + B[0] @ B[j, i]) * (wide if j > 0 else wide / 2)
    variance = gains[0, i, i]
    gains[0, i] /= variance
    gain, work.weights[0, i] = gains[0, i], narrow / variance
    work.constant[0] -= 0.5 * field.log(variance * (2 * np.pi))
    for j in field.range(1, rows):
        slope = gains[j, i, i]
        gains[j, i] = (gains[j, i] - gain * slope) / variance
        work.weights[j, i] = narrow * slope / variance
        work.constant[j] -= 0.5 * slope / variance
    for j in field.range(rows - 1, -1, -1):
        half = gain[:, None] * (Z[j, i] - gain * (0.5 * Z[j, i, i]))
        if is_wide and j > 0:
            half = half + gains[j, i][:, None] * (Z[0, i] - gain * Z[0, i, i])
            B[j] -= gain[:, None] * B[j, i] + gains[j, i][:, None] * B[0, i]
        Z[j] -= half + half.T
    if is_wide:
        left = B[0] - gain[:, None] * B[0, i]
        B[0] = field.where(field.less(abs(left), abs(B[0]) * CANCELLED), 0.0, left)


@staged
def _count(field: Field, conditions: Array) -> Any:
    return field.where(conditions, 1.0, 0.0).sum()


@staged
def _advance_covariances(
    field: Field, jets: Jets, kinds: Array, work: Running, t: int, finite: Any, is_wide: bool
) -> Any:
    """Returns how many entries have moved."""
    rows, p = len(work.total), len(kinds)
    _predict(field, jets, work, t, is_wide)
    work.constant[...] = 0.0
    for i in field.range(p):
        if kinds[i] > SKIPPED:
            narrow = 1.0 if kinds[i] < DIFFUSE else 0.0
            _condition(field, work, i, narrow, max(1 - narrow, finite), is_wide)
    moved = 0.0
    for j in field.range(rows):
        new, sizes = work.joint_cov[j, p:, p:], work.sizes[j, p:]
        moved += _count(field, field.less((abs(new) + sizes[:, None] * sizes) * SETTLED, abs(new - work.cov[j])))
        work.cov[j] = new
        if is_wide:
            work.wide[j] = work.joint_wide[j, p:]
    return moved


@staged
def _advance_means(
    field: Field, maps: Array, y: Array, inputs: Array, kinds: Array, means: Array, work: Running
) -> None:
    rows, p, n, z = len(work.total), len(y), means.shape[1], work.joint_mean
    given = np.concatenate([means[0], inputs])
    z[0] = maps[0] @ given
    for j in field.range(1, rows):
        z[j] = maps[j] @ given + maps[0, :, :n] @ means[j]
        work.total[j] += work.constant[j]
    work.total[0] += work.constant[0]
    for i in field.range(p):
        if kinds[i] > SKIPPED:
            surprise, weight = y[i] - z[0, i], work.weights[0, i]
            work.total[0] -= 0.5 * surprise * weight * surprise
            z[0] += work.gains[0, i] * surprise
            for j in field.range(rows - 1, 0, -1):
                shift, spread = z[j, i], work.weights[j, i]
                work.total[j] += surprise * weight * (shift + 0.5 * surprise * spread)
                for k in field.range(1, j + 1):
                    work.information[j * rows + k] += shift * weight * z[k, i] + 0.5 * spread * work.weights[k, i]
                z[j] += work.gains[j, i] * surprise - work.gains[0, i] * shift
    for j in field.range(rows):
        means[j] = z[j, p:]


@staged
def _score(field: Field, jets: Jets, data: Data, work: Running, counts: Counts) -> None:
    """Fills in the total, and the information, whose row and column zero are spare. Any NaN shows in the value."""
    rows, steps, members, p = len(work.total), counts.steps, counts.series // counts.groups, data.y.shape[1]
    work.total[...] = 0.0
    work.information[...] = 0.0
    for group in range(counts.groups):
        for j in range(rows):
            work.cov[j], work.wide[j], work.sizes[j] = jets.cov[j], jets.wide[j], 0.0
            for member in range(members):
                first = min((group * members + member) * rows, len(jets.means) - rows)
                work.means[member * rows + j] = jets.means[first + j]
        is_wide, is_settled = counts.wide_steps > 0, False
        for t in range(steps):
            kinds = data.kinds[group * steps + t]
            if not (is_settled and data.repeats[group * steps + t]):
                moved = _advance_covariances(field, jets, kinds, work, t, counts.finite, is_wide)
                is_settled = moved == 0 and not is_wide
                if is_wide:
                    faint = work.sizes[0, p:][:, None] * (FLOAT.epsilon**0.75 * counts.finite)
                    is_wide = t + 1 < counts.wide_steps and _count(field, field.less(faint, abs(work.wide[0]))) > 0
            maps = jets.maps[min(t * rows, len(jets.maps) - rows) :]
            for member in range(members):
                start = (group * members + member) * steps
                inputs = data.inputs[min(start, len(data.inputs) - steps) + t]
                _advance_means(field, maps, data.y[start + t], inputs, kinds, work.means[member * rows :], work)
    for j in range(1, rows):
        if not field.is_finite(work.total[j] + work.information[j * rows + j]):
            work.total[0] = np.nan
        for k in range(1, j):
            work.information[k * rows + j] = work.information[j * rows + k]


SCORE = Kernel(_score, lengths=["jets", "data", "work"])
