"""Covariances as sums of independent variables, and the two operations that a filter does to them.

A *form* is a row of coefficients on independent variables, whose variances are the *weights*. No variance is ever
subtracted from another, so only a coefficient can cancel. Each is compared with the terms that went into it, and is
made exactly zero if no more than their rounding is left. That rule knows no units: it keeps a variance of 1e-200
beside one of 1e17, and it drops what rounding leaves of a variance that is truly zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.base import elementwise
from symlmg.fields.linalg import back_substitute, symmetrised
from symlmg.fields.staging import staged
from symlmg.fields.trace import Traced, detached
from symlmg.fields.tracing.dense import is_large_buffer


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
    #: Whether a trace is to hold loops over rows in memory, as for large matrices, or to unroll them.
    looped: bool = False
    #: A variable whose variance is above this is as good as unknown, if there can be any.
    wide: Any = None

    @property
    def rules(self) -> tuple[Any, Any, Any]:
        return self.epsilon, self.tolerance, self.tiny

    def zeros(self, *shape: int) -> Array:
        return self.field.buffer(shape) if self.looped else self.field.zeros(shape)

    def held(self, values: Array) -> Array:
        """A copy that a loop may index and change."""
        if not self.looped:
            return values.copy()
        copy = self.zeros(*values.shape)
        copy[...] = values
        return copy

    def rows(self, count: int) -> Iterable[int]:
        return self.field.range(count) if self.looped else range(count)

    def after(self, row: int) -> slice:
        """The rows after this one. A loop's arrays keep their shapes, so it takes all, with the earlier ones zeroed."""
        return slice(None) if self.looped else slice(row + 1, None)

    @classmethod
    @lru_cache(maxsize=16)
    def of(cls, field: Field, epsilon: Any, *, noise_free: bool, tiny: Any = 0) -> "Arithmetic":
        """A noise-free sensor turns any residue into information, so then the rounding of many steps must go."""
        tolerance = epsilon**0.75 if noise_free else 8 * epsilon
        return cls(field, field.element(epsilon), field.element(tolerance), tiny)

    def size(self, values: Array) -> Array:
        if not self.epsilon:
            return np.zeros(values.shape)
        return abs(values)

    def cleaned(self, values: Array, sizes: Array) -> Array:
        if not self.epsilon:
            return values
        return self.field.where(self.field.less(self.size(values), sizes * self.tolerance), self.field.zero, values)

    def product(self, left: Array, right: Array) -> tuple[Array, Array]:
        """``left @ right``, and the sizes of its terms."""
        product = left @ right
        sizes = self.size(left) @ self.size(right) if self.epsilon else self.size(product)
        return self.cleaned(product, sizes), sizes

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
    if is_large_buffer(columns):
        return _with_diagonal(field, columns, weights)
    factor = np.where(_below_diagonal(len(weights)), columns, field.zero)
    np.fill_diagonal(factor, weights)
    return factor


def unpack(factor: Array, field: Field) -> tuple[Array, Array]:
    """The forms and the weights of a factor, or of each in a stack."""
    n, weights = factor.shape[-1], factor.diagonal(0, factor.ndim - 2, factor.ndim - 1)
    if is_large_buffer(factor):
        return _with_diagonal(field, factor, field.ones(n)), weights.copy()
    return np.where(_below_diagonal(n), factor, field.eye(n)), np.asarray(weights)


@lru_cache(maxsize=16)
def _below_diagonal(n: int) -> Array:
    return np.tri(n, k=-1, dtype=bool)


@staged
def _with_diagonal(field: Field, matrix: Any, diagonal: Array) -> Array:
    found, entries = matrix.copy(), field.buffer(len(diagonal))
    entries[...] = diagonal
    for i in field.range(len(diagonal)):
        found[i, i] = entries[i]
    return found


def covariance_of(forms: Array, weights: Array) -> Array:
    return symmetrised(forms * weights[..., None, :] @ forms.mT)


def forward_substitute(lower: Array, right: Array) -> Array:
    """Solve for a unit lower triangle, whatever its diagonal holds."""
    return back_substitute(lower[..., ::-1, ::-1], right[..., ::-1, :])[..., ::-1, :]


@staged
def triangularised(arithmetic: Arithmetic, forms: Array, weights: Array, sizes: Array | None = None) -> Array:
    """The factor with the same covariance, by weighted Gram-Schmidt."""
    field, held, work = arithmetic.field, arithmetic.held, arithmetic.held(forms)
    sizes = held(arithmetic.size(forms) if sizes is None else sizes)
    factor = arithmetic.zeros(len(forms), len(forms))
    for i in arithmetic.rows(len(forms)):
        if arithmetic.wide is not None:
            work[i] = _without_spent_widths(arithmetic, work[i], sizes[i], weights, factor.diagonal())
        if arithmetic.tolerance > 16 * arithmetic.epsilon:
            row, size = _without_residue(arithmetic, work[i], sizes[i], weights)
        else:
            row = arithmetic.cleaned(work[i], sizes[i])
            size = arithmetic.size(row)
        row, size, later = held(row), held(size), arithmetic.after(i)
        weighted = held(row * weights)
        variance = weighted[None] @ row
        if arithmetic.looped:
            work[i] = 0.0
        if arithmetic.looped or i + 1 < len(forms):
            inner = work[later] @ weighted
            if arithmetic.epsilon:
                inner = arithmetic.cleaned(inner, sizes[later] @ arithmetic.size(weighted))
            multipliers = held(inner * arithmetic.reciprocal(variance))
            factor[later, i] = multipliers
            work[later] -= multipliers[:, None] * row
            if arithmetic.epsilon:
                sizes[later] += held(arithmetic.size(multipliers))[:, None] * size
        # An underflowed variance has taken nothing from the later forms, so it must not count beside them.
        factor[i, i] = field.where(arithmetic.has_variance(variance), variance, field.zero)[0]
    return factor


def _without_spent_widths(arithmetic: Arithmetic, row: Array, sizes: Array, weights: Array, pivots: Array) -> Array:
    """Once there are as many wide pivots as wide variables, whatever is left on those variables is rounding."""
    field, is_wide = arithmetic.field, arithmetic.field.less(arithmetic.wide, weights)
    left = field.where(is_wide, 1.0, 0.0).sum() - field.where(field.less(arithmetic.wide, pivots), 1.0, 0.0).sum()
    return field.where(is_wide & field.less(left, 0.5) & field.less(abs(row) * 1024, sizes), field.zero, row)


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
    variances, shares = _tail_sums(arithmetic, weighted * reading), _tail_sums(arithmetic, forms * weighted)
    inverses = arithmetic.reciprocal(variances)
    forms = forms.copy()
    if arithmetic.epsilon:
        sizes = sizes.copy()
        added = _tail_sums(arithmetic, arithmetic.size(forms[:, 1:]) * arithmetic.size(weighted[1:]))
        sizes[:, :-1] += added * inverses[1:] * arithmetic.size(reading[:-1])
    forms[:, :-1] = arithmetic.cleaned(forms[:, :-1] - shares[:, 1:] * inverses[1:] * reading[:-1], sizes[:, :-1])
    there = arithmetic.has_variance(variances)
    weights = field.where(there, weights * (np.append(variances[1:], field.zero) * inverses), weights)
    return forms, sizes, weights, shares[:, 0] * inverses[:1], field.where(there[:1], variances[:1], field.zero)


@staged
def _tail_sums(arithmetic: Arithmetic, terms: Array) -> Array:
    if not is_large_buffer(terms):
        return terms[..., ::-1].cumsum(axis=-1)[..., ::-1]
    sums = terms.copy()
    for column in arithmetic.field.range(terms.shape[-1] - 2, -1, -1):
        sums[..., column] += sums[..., column + 1]
    return sums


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
    if field.exact and not all(isinstance(value, int | type(field.zero)) for value in values):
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
