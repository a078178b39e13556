"""The Gaussian step: ``E term(A x + b + w)`` is again one term of the same shape, or with factors a few.

Every affine form of a term has a noise part and an affine part. Each row of the exponent also gets a
noise of its own, with the variance ``d = 1 / weight``. Weighted Gram-Schmidt on the noise parts makes the
rows independent and conditions the features on them::

    noise parts  [ I  L C ]  with weights (d, W)        affine parts  [ L A   L b - r ]
                 [ 0  F C ]                                           [ F A   F b - f ]

New variances are at least the old ones, so no pivot is zero, and ``A``, ``L`` and ``W`` may have any rank.
The forms of any factors are conditioned with the features, and each factor then applies its own rule.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import symmetrised

from . import polynomials
from .terms import Block, Blocks, Factor, FormsLaw, Requirement, check_count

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


def step(block: Block, transition: Transition, field: Field, require: Requirement = lambda _: None) -> Blocks:
    """``E term(y)`` as a function of ``x``, for one transition or one for each term.

    It is the sum of the blocks, each of which has the given terms in their order.
    """
    rank, grows, forms = block.rank, block.growth.shape[1], block.forms
    variances = 1 / block.weights
    noise = field.matmul(forms[..., 1:], transition.columns)
    if block.factors and field.epsilon:
        # Noise that runs along an edge leaves it hard, though rounding may say otherwise.
        first = rank + grows + block.basis.count
        sizes = abs(forms[:, first:, 1:]) @ abs(transition.columns)
        noise[:, first:][abs(noise[:, first:]) < 4 * field.epsilon * sizes] = field.zero
    forms, widened, Z, _ = orthogonalise(noise, forms @ transition.matrix, variances, transition.weights, field)
    rows, means, weights = forms[:, :rank], forms[:, rank:], 1 / widened
    shrinkage, z = variances * weights, slice(grows, grows + block.basis.count)
    placed, end = [], z.stop
    for factor in block.factors:
        own, end = end + np.arange(factor.forms.shape[1]), end + factor.forms.shape[1]
        tilted, divisors = factor.tilt(FormsLaw(means, Z), own, require, field)
        placed.append((tilted, own))
        shrinkage = shrinkage if divisors is None else np.concatenate([shrinkage, 1 / divisors], axis=1)
    if grows:
        # E exp(g) f(z) = exp(E g + Var g / 2) E f(z + Cov(z, g))
        means[:, 0, 0] += Z[:, 0, 0] / 2
        means[:, 1:, 0] += Z[:, 1:, 0]
    basis, coefficients = polynomials.heat(block.basis, block.coefficients, Z[:, z, z], field)
    if field is FLOAT or (block.factors and not field.exact):
        # The product of the roots may be in range where that of the ratios is not, and no two signs cancel in it.
        root, radicand = field.sqrt(shrinkage).prod(axis=1) * field.sqrt(block.radicand), field.ones(len(block))
    else:
        root, radicand = field.split_root(block.radicand * shrinkage.prod(axis=1))
    pieces = [Block(rows, weights, means[:, :grows], means[:, z], coefficients * root[:, None], radicand, basis, ())]
    for factor, own in _independent(placed, Z, field) if placed else ():
        factor, spread = replace(factor, forms=means[:, own]), Z[:, own[:, None], own]
        earlier, pieces = pieces, []
        for piece in earlier:
            # Features that an earlier factor added hold no noise.
            shared = field.zeros((len(block), piece.basis.count, len(own)))
            shared[:, : basis.count] = Z[:, z, own]
            pieces += factor.averaged(piece, spread, shared, field)
    return tuple(pieces)


def _independent(placed: list[tuple[Factor, Array]], Z: Array, field: Field) -> list[tuple[Factor, Array]]:
    """Factors with the places of their forms, where any that the noise correlates have been joined."""
    for (i, (first, mine)), (j, (second, theirs)) in itertools.combinations(enumerate(placed), 2):
        cross = Z[:, mine[:, None], theirs]
        if field.epsilon:
            variances = Z[:, mine, mine][:, :, None] * Z[:, theirs, theirs][:, None]
            cross = cross * cross > (64 * field.epsilon) ** 2 * variances
        if (cross != 0).any():
            if (both := first.joined(second, field)) is None:
                raise InputError(
                    f"A term is a {first.name} times a {second.name}, and the noise correlates the two, so its "
                    "expectation has no closed form here. Put them on independent coordinates, or use a Grid."
                )
            others = [pair for k, pair in enumerate(placed) if k not in (i, j)]
            return _independent([(both, np.concatenate([mine, theirs])), *others], Z, field)
    return placed


def propagate(block: Block, transitions: Sequence[Transition], field: Field, each: Array | None = None) -> Blocks:
    """Every term through the first transition, then every term through the second, and so on.

    With ``each``, term ``j`` goes through transition ``each[j]`` alone.
    """
    count, total = len(block), len(block) * (len(transitions) if each is None else 1)
    check_count(total, block.width, "shorten the horizon or use fewer cost terms")
    if len(transitions) == 1 and total * block.width < BATCH:
        return checked_step(block, transitions[0], field)
    q = max(transition.columns.shape[1] for transition in transitions)
    matrices = np.stack([transition.matrix for transition in transitions])
    columns = field.zeros((len(transitions), block.dim, q))
    weights = field.zeros((len(transitions), q, q))
    for i, transition in enumerate(transitions):
        used = transition.columns.shape[1]
        columns[i, :, :used], weights[i, :used, :used] = transition.columns, transition.weights

    # How a factor splits a term may depend on the whole stack.
    size = total if block.factors else max(1, BATCH // (block.width + 3 * matrices[0].size))
    result = None
    for start in range(0, total, size):
        which, terms = np.divmod(np.arange(start, min(start + size, total)), count)
        which = which if each is None else each[terms]
        pieces = checked_step(block[terms], Transition(matrices[which], columns[which], weights[which]), field)
        if size >= total:
            return pieces
        (piece,) = pieces
        result = result or piece.map(lambda part: np.empty((total, *part.shape[1:]), part.dtype))
        for whole, part in zip(result.parts, piece.parts):
            whole[start : start + size] = part
    assert result is not None
    return (result,)


def checked_step(block: Block, transition: Transition, field: Field) -> Blocks:
    def require(pivots: Array) -> None:
        failed = [p for p in pivots if field.sign(p) in (0, -1)] if field.exact else pivots[pivots <= 0]
        if len(failed):
            is_gated = any(factor.is_bounded and not factor.oscillates for factor in block.factors)
            verdict = "is infinite, or has no closed form if a gate bounds it" if is_gated else "is infinite"
            raise IllPosedError(
                f"The expectation {verdict}: an exponent grows at least as fast as the Gaussian law decays. Its "
                f"curvature times the variance along it is {_spelled(1 - failed[0], field)}, and must be below 1. "
                "Flatten the exponent, or lower the variance, for example by a shorter horizon or a gain K."
            )

    with np.errstate(all="ignore"):
        pieces = step(block, transition, field, require)
    for piece in pieces:
        check_finite(piece)
    return pieces


def _spelled(value: object, field: Field) -> str:
    number = field.result(value)
    return str(number) if field.exact else f"{float(number):.6g}"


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
