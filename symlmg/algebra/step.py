"""The Gaussian step: ``E term(A x + b + w)`` is again one term, of the same shape.

Every affine form of a term has a noise part and an affine part. Each row of the exponent also gets a
noise of its own, with the variance ``d = 1 / weight``. Weighted Gram-Schmidt on the noise parts makes the
rows independent and conditions the features on them::

    noise parts  [ I  L C ]  with weights (d, W)        affine parts  [ L A   L b - r ]
                 [ 0  F C ]                                           [ F A   F b - f ]

New variances are at least the old ones, so no pivot is zero, and ``A``, ``L`` and ``W`` may have any rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import symmetrised

from . import polynomials
from .terms import Block, check_count

#: Numbers in the work arrays of one batch of terms.
BATCH = 200_000


@dataclass(frozen=True, eq=False)
class Transition:
    """``[1, y] = matrix [1, x] + [0, columns e]`` with ``e ~ N(0, weights)``. Leading axes are batched."""

    matrix: Array
    columns: Array
    weights: Array

    @classmethod
    def of(cls, A: Array, b: Array, columns: Array, weights: Array, field: Field) -> "Transition":
        matrix = field.zeros((1 + A.shape[0], 1 + A.shape[1]))
        matrix[0, 0], matrix[1:, 0], matrix[1:, 1:] = field.one, b, A
        return cls(matrix, *field.factor_covariance(columns, weights))

    @classmethod
    def affine(cls, matrix: Array, field: Field) -> "Transition":
        return cls(matrix, field.zeros((len(matrix) - 1, 0)), field.zeros((0, 0)))

    def then(self, after: "Transition", field: Field) -> "Transition":
        """One transition with the effect of both."""
        columns = np.concatenate([after.matrix[1:, 1:] @ self.columns, after.columns], axis=1)
        weights = block_diagonal(self.weights, after.weights, field)
        return Transition(after.matrix @ self.matrix, *field.factor_covariance(columns, weights))


def block_diagonal(first: Array, second: Array, field: Field) -> Array:
    size = first.shape[-1]
    joined = field.zeros((size + second.shape[-1],) * 2)
    joined[:size, :size], joined[size:, size:] = first, second
    return joined


class Conditioned(NamedTuple):
    affine: Array
    #: Of each observed form, given those before it.
    variances: Array
    #: Of the other forms, given the observed ones. It is a sum of squares, so nothing cancels in it.
    covariance: Array
    #: Entry (j, i): how much of observed form i was taken from form j.
    multipliers: Array


def orthogonalise(noise: Array, affine: Array, variances: Array, weights: Array, field: Field) -> Conditioned:
    """Condition affine forms on the leading ones, each of which is observed with its own variance.

    ``noise`` (..., forms, q) and ``affine`` (..., forms, any) hold the two parts of each form. This is also the
    Kalman update.
    """
    rank, q = variances.shape[-1], noise.shape[-1]
    own = field.zeros((*noise.shape[:-1], rank))
    own[..., :rank, :] = field.eye(rank)
    work = np.concatenate([own, noise, affine], axis=-1)

    def weighted(forms: Array) -> Array:
        shared = field.matmul(forms[..., rank : rank + q], weights)
        return np.concatenate([forms[..., :rank] * variances[..., None, :], shared], axis=-1).mT

    widened, multipliers = variances.copy(), own.copy()
    for i in range(rank):
        inner = work[..., i:, : rank + q] @ weighted(work[..., i : i + 1, :])
        widened[..., i] = inner[..., 0, 0]
        multipliers[..., i + 1 :, i : i + 1] = inner[..., 1:, :] * field.reciprocal(inner[..., :1, :])
        work[..., i + 1 :, :] -= multipliers[..., i + 1 :, i : i + 1] * work[..., i : i + 1, :]
    rest = work[..., rank:, :]
    covariance = symmetrised(field.matmul(rest[..., : rank + q], weighted(rest)))
    return Conditioned(work[..., rank + q :], widened, covariance, multipliers)


def step(block: Block, transition: Transition, field: Field) -> Block:
    """``E term(y)`` as a function of ``x``, for one transition or one for each term."""
    rank, grows = block.rank, block.growth.shape[1]
    forms = np.concatenate([block.rows, block.growth, block.features], axis=1)
    variances = 1 / block.weights
    noise = field.matmul(forms[..., 1:], transition.columns)
    forms, widened, Z, _ = orthogonalise(noise, forms @ transition.matrix, variances, transition.weights, field)
    rows = forms[:, :rank]
    growth = forms[:, rank : rank + grows]
    features = forms[:, rank + grows :]
    if grows:
        # E exp(g) p(z) = exp(E g + Var g / 2) E p(z + Cov(z, g))
        growth[:, 0, 0] += Z[:, 0, 0] / 2
        features[:, :, 0] += Z[:, 1:, 0]
    basis, coefficients = polynomials.heat(block.basis, block.coefficients, Z[:, grows:, grows:], field)
    weights = 1 / widened
    if field is FLOAT:  # The product of the roots may be in range where that of the ratios is not.
        root, radicand = np.sqrt(variances * weights).prod(axis=1) * np.sqrt(block.radicand), np.ones(len(block))
    else:
        root, radicand = field.split_root(block.radicand * (variances * weights).prod(axis=1))
    return Block(rows, weights, growth, features, coefficients * root[:, None], radicand, basis)


def propagate(block: Block, transitions: Sequence[Transition], field: Field, each: Array | None = None) -> Block:
    """Every term through the first transition, then every term through the second, and so on.

    With ``each``, term ``j`` goes through transition ``each[j]`` alone.
    """
    count, total = len(block), len(block) * (len(transitions) if each is None else 1)
    check_count(total, block.width, "shorten the horizon or use fewer cost terms")
    if len(transitions) == 1 and total * block.width < BATCH:
        return _checked_step(block, transitions[0], field)
    q = max(transition.columns.shape[1] for transition in transitions)
    matrices = np.stack([transition.matrix for transition in transitions])
    columns = field.zeros((len(transitions), block.dim, q))
    weights = field.zeros((len(transitions), q, q))
    for i, transition in enumerate(transitions):
        used = transition.columns.shape[1]
        columns[i, :, :used], weights[i, :used, :used] = transition.columns, transition.weights

    size = max(1, BATCH // (block.width + 3 * matrices[0].size))
    result = None
    for start in range(0, total, size):
        which, terms = np.divmod(np.arange(start, min(start + size, total)), count)
        which = which if each is None else each[terms]
        piece = _checked_step(block[terms], Transition(matrices[which], columns[which], weights[which]), field)
        if size >= total:
            return piece
        result = result or piece.map(lambda part: np.empty((total, *part.shape[1:]), part.dtype))
        for whole, part in zip(result.parts, piece.parts):
            whole[start : start + size] = part
    assert result is not None
    return result


def _checked_step(block: Block, transition: Transition, field: Field) -> Block:
    with np.errstate(all="ignore"):
        result = step(block, transition, field)
    check_finite(result)
    return result


def check_finite(block: Block) -> None:
    if block.rows.dtype == object:
        return
    for part in block.parts:
        if part.size and not np.isfinite(part).all():
            raise overflow()
    if not block.weights.all():
        raise overflow()


def overflow() -> IllPosedError:
    return IllPosedError(
        "The result overflows float64, as it does when an unstable plant runs for long. Stabilise the plant with "
        "a gain K in the passive policy, shorten the horizon, rescale the cost, or pass field='multiprecision'."
    )
