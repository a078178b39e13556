"""Covariances as sums of independent variables, and the two operations that a filter does to them.

A *form* is a row of coefficients on independent variables, whose variances are the *weights*. No variance is ever
subtracted from another, so only a coefficient can cancel. Each is compared with the terms that went into it, and is
made exactly zero if no more than their rounding is left. That rule knows no units: it keeps a variance of 1e-200
beside one of 1e17, and it drops what rounding leaves of a variance that is truly zero.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.base import elementwise
from symlmg.fields.linalg import back_substitute, symmetrised
from symlmg.fields.trace import Traced, call, detached


@dataclass(frozen=True)
class Arithmetic:
    """A field, and what counts as zero in it."""

    field: Field
    #: The relative error of the model's numbers. It is zero where they are exact, or where rounding is harmless.
    epsilon: Any
    #: The share of its terms up to which a coefficient is rounding.
    tolerance: Any
    #: A variance up to this size has underflowed.
    tiny: Any = 0

    @classmethod
    @lru_cache(maxsize=16)
    def of(cls, field: Field, epsilon: Any, *, noise_free: bool, tiny: Any = 0) -> "Arithmetic":
        """A noise-free sensor turns any residue into information, so then the rounding of many steps must go."""
        tolerance = epsilon**0.75 if noise_free else 8 * epsilon
        return cls(field, field.element(epsilon), field.element(tolerance), tiny)

    def size(self, values: Array) -> Array:
        if not self.epsilon:
            return np.zeros(values.shape)
        if self.field is FLOAT or not isinstance(self.field, Traced):
            return abs(values)
        return elementwise(lambda value: call("fabs", value), values)

    def cleaned(self, values: Array, sizes: Array) -> Array:
        if not self.epsilon:
            return values
        return self.field.where(self.field.less(self.size(values), sizes * self.tolerance), self.field.zero, values)

    def product(self, left: Array, right: Array) -> tuple[Array, Array]:
        """``left @ right``, and the sizes of its terms."""
        sizes = self.size(left) @ self.size(right)
        return self.cleaned(left @ right, sizes), sizes

    def has_variance(self, variances: Array) -> Array:
        return variances != 0 if self.field.exact else self.field.less(self.tiny, variances)

    def reciprocal(self, variances: Array) -> Array:
        """Zero for no variance. Nothing is divided by zero on the way, which would spoil derivatives."""
        field, there = self.field, self.has_variance(variances)
        return field.where(there, field.one / field.where(there, variances, field.one), field.zero)

    def bounds(self, variances: Array) -> Array:
        """Deviations to compare with, of which no derivative is wanted."""
        sizes = self.size(variances)
        return self.field.sqrt(elementwise(detached, sizes) if isinstance(self.field, Traced) else sizes)

    def deviations(self, variances: Array) -> Array:
        """Units for variables of these variances, in which nothing underflows. An exact field needs none."""
        field = self.field
        return field.ones(len(variances)) if field.exact else field.sqrt(variances)


def packed(columns: Array, weights: Array, field: Field) -> Array:
    """A *factor* is a unit lower triangle of forms, whose weights take the diagonal's place."""
    factor = np.where(np.tri(len(weights), dtype=bool), columns, field.zero)
    np.fill_diagonal(factor, weights)
    return factor


def unpack(factor: Array, field: Field) -> tuple[Array, Array]:
    """The forms and the weights of a factor, or of each in a stack."""
    n = factor.shape[-1]
    return np.where(np.tri(n, k=-1, dtype=bool), factor, field.eye(n)), np.diagonal(factor, axis1=-2, axis2=-1)


def covariance_of(forms: Array, weights: Array) -> Array:
    return symmetrised(forms * weights[..., None, :] @ forms.mT)


def forward_substitute(lower: Array, right: Array) -> Array:
    """Solve for a unit lower triangle, whatever its diagonal holds."""
    return back_substitute(lower[..., ::-1, ::-1], right[..., ::-1, :])[..., ::-1, :]


def triangularised(arithmetic: Arithmetic, forms: Array, weights: Array, sizes: Array | None = None) -> Array:
    """The factor with the same covariance, by weighted Gram-Schmidt."""
    field, work = arithmetic.field, forms.copy()
    sizes = arithmetic.size(forms) if sizes is None else sizes.copy()
    factor = field.zeros((len(forms), len(forms)))
    for i in range(len(forms)):
        row = arithmetic.cleaned(work[i], sizes[i]) if i else work[i]
        size = arithmetic.size(row)
        if i and arithmetic.tolerance > 16 * arithmetic.epsilon:
            row, size = _without_residue(arithmetic, work[i], sizes[i], weights)
        weighted = row * weights
        factor[i : i + 1, i] = weighted[None] @ row
        if i + 1 < len(forms):
            inner = arithmetic.cleaned(work[i + 1 :] @ weighted, sizes[i + 1 :] @ arithmetic.size(weighted))
            factor[i + 1 :, i] = multipliers = inner * arithmetic.reciprocal(factor[i : i + 1, i])
            work[i + 1 :] -= multipliers[:, None] * row
            if arithmetic.epsilon:
                sizes[i + 1 :] += arithmetic.size(multipliers)[:, None] * size
    # An underflowed variance has taken nothing from the later forms, so it must not count beside them.
    variances = np.diagonal(factor)
    np.fill_diagonal(factor, field.where(arithmetic.has_variance(variances), variances, field.zero))
    return factor


def _without_residue(arithmetic: Arithmetic, row: Array, sizes: Array, weights: Array) -> tuple[Array, Array]:
    """The row, and sizes to pass on with it.

    A doubtful coefficient that is more than a few roundings, and adds next to nothing to the variance, may well be
    real. It stays, and so does the doubt.
    """
    field, cleaned = arithmetic.field, arithmetic.cleaned(row, sizes)
    certain, doubtful = (cleaned * weights)[None] @ cleaned, arithmetic.size(row - cleaned)
    harmless = field.less(doubtful * weights * doubtful, certain * (4 * arithmetic.tolerance))
    stays = harmless & field.less(sizes * (16 * arithmetic.epsilon), doubtful)
    return field.where(stays, row, cleaned), field.where(stays, sizes, arithmetic.size(cleaned))


def conditioned(
    arithmetic: Arithmetic, reading: Array, forms: Array, sizes: Array, weights: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Condition forms on the value of one more, by Bierman's method, which keeps a triangle triangular.

    Returns the forms, their sizes and the weights that are left, then the gain and the reading's variance. Unless the
    reading has no variance, exactly one weight becomes zero: no tolerance decides the rank.
    """
    field, weighted = arithmetic.field, reading * weights
    variances, shares = _tail_sums(weighted * reading), _tail_sums(forms * weighted)
    inverses = arithmetic.reciprocal(variances)
    forms = forms.copy()
    if arithmetic.epsilon:
        sizes = sizes.copy()
        added = _tail_sums(arithmetic.size(forms[:, 1:]) * arithmetic.size(weighted[1:]))
        sizes[:, :-1] += added * inverses[1:] * arithmetic.size(reading[:-1])
    forms[:, :-1] = arithmetic.cleaned(forms[:, :-1] - shares[:, 1:] * inverses[1:] * reading[:-1], sizes[:, :-1])
    there = arithmetic.has_variance(variances)
    weights = field.where(there, weights * (np.append(variances[1:], field.zero) * inverses), weights)
    return forms, sizes, weights, shares[:, 0] * inverses[:1], field.where(there[:1], variances[:1], field.zero)


def _tail_sums(terms: Array) -> Array:
    return terms[..., ::-1].cumsum(axis=-1)[..., ::-1]


def factored(arithmetic: Arithmetic, cov: Array) -> Array:
    """The factor of a covariance, with no pivoting, for symbols and traced numbers."""
    field, work = arithmetic.field, symmetrised(cov)
    factor, inverse = field.zeros(cov.shape), field.eye(len(cov))
    for i in range(len(cov)):
        pivot = work[i : i + 1, i]
        if arithmetic.epsilon:
            bound = arithmetic.size(inverse[i : i + 1]) @ arithmetic.bounds(np.diagonal(cov))
            pivot = field.where(field.less(bound * bound * (4 * arithmetic.epsilon), pivot), pivot, field.zero)
        multipliers = work[i, i + 1 :] * arithmetic.reciprocal(pivot)
        factor[i:, i] = np.concatenate([pivot, multipliers])
        work[i + 1 :, i + 1 :] -= multipliers[:, None] * work[i, i + 1 :]
        inverse[i + 1 :] -= multipliers[:, None] * inverse[i]
    return factor


def roots(arithmetic: Arithmetic, covs: Array) -> Array:
    """For each covariance in a stack, its *root*: ``n`` forms, and their weights as one more row."""
    field, n = arithmetic.field, covs.shape[-1]
    if not arithmetic.epsilon or isinstance(field, Traced):
        return np.array([np.vstack(_positive(*unpack(factored(arithmetic, cov), field), field)) for cov in covs])
    if field is FLOAT and len(covs) == 1 and n <= 32:
        return _float_root(covs.tobytes(), n).copy()
    return _pivoted_roots(covs, arithmetic.epsilon, field)


def _positive(forms: Array, weights: Array, field: Field) -> tuple[Array, Array]:
    """A covariance that was typed in floats may have a negative pivot at the level of their rounding."""
    negative = [field.exact and field.sign(weight) == -1 for weight in weights]
    return forms, np.where(negative, field.zero, weights)


@lru_cache(maxsize=16)
def _float_root(data: bytes, n: int) -> Array:
    """An online filter asks for the same roots at every step."""
    return _pivoted_roots(np.frombuffer(data).reshape(1, n, n), FLOAT.epsilon, FLOAT)


def _pivoted_roots(covs: Array, epsilon: Any, field: Field) -> Array:
    """Each pivot is the largest variance among those of which a good share is still unexplained."""
    count, n, _ = covs.shape
    given, each = np.diagonal(covs, axis1=1, axis2=2), np.arange(count)
    found = field.zeros((count, n + 1, n))
    if np.count_nonzero(covs != 0) == np.count_nonzero(given > 0):
        found[:, :n], found[:, n] = field.eye(n), given
        return found
    work, scales = covs.copy(), np.where(given > 0, given, field.one)
    for k in range(n):
        left = np.diagonal(work, axis1=1, axis2=2)
        shares = left / scales
        usable = (shares > 4 * (n + 4) * epsilon) & (2 * shares >= shares.max(axis=1, keepdims=True))
        if not usable.any():
            break
        j = np.where(usable, left, field.zero).argmax(axis=1)
        there, row = usable[each, j, None], work[each, j]
        column = np.where(there, row / np.where(there, left[each, j, None], field.one), field.zero)
        found[:, :n, -1 - k], found[:, n, -1 - k] = column, np.where(there[:, 0], left[each, j], field.zero)
        sizes = abs(work)
        work = work - column[:, :, None] * row[:, None]
        work = np.where(abs(work) <= 4 * epsilon * sizes, field.zero, work)
        work[each, j], work[each, :, j] = field.zero, field.zero
    return found


def precision(field: Field, *arrays: Array) -> Any:
    """The relative error of numbers in a field: that of float64 if any of them is a rounded float."""
    if field is FLOAT:
        return FLOAT.epsilon
    values = [value for array in arrays for value in array.flat]
    if field.exact and not all(hasattr(value, "denominator") or hasattr(value, "q") for value in values):
        return 0
    return max(field.epsilon, FLOAT.epsilon) if any(_is_rounded(value, field) for value in values) else field.epsilon


def _is_rounded(value: Any, field: Field) -> bool:
    """An exact field reads a float as the decimal that it prints as, and multiprecision as its bits."""
    if not 10**-300 < abs(value if not field.exact else _approximate(value)) < 10**300:
        return False
    number = float(value)
    short = float(f"{number:.12g}") == number if field.exact else (np.frexp(number)[0] * 2**24).is_integer()
    return bool(not short and not number.is_integer() and field.element(number) == value)


def _approximate(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return np.inf
