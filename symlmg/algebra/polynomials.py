"""Stacks of polynomials that share their monomials.

A monomial is the sorted tuple of its variables: ``(0, 0, 2)`` is ``z0**2 * z2``. Coefficients lie along the
last axis. Each operation is an index table, made once for a basis and applied to the whole stack.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

import numpy as np

from symlmg.errors import LimitError
from symlmg.fields import FLOAT, Array, Field

Monomial = tuple[int, ...]

MOST_MONOMIALS = 250_000
HIGHEST_DEGREE = 200


class Scatter:
    """Adds item ``i`` into slot ``targets[i]``."""

    def __init__(self, targets: Sequence[int], slots: int) -> None:
        self.order = np.argsort(targets, kind="stable")
        self.filled, self.starts = np.unique(np.asarray(targets, dtype=int)[self.order], return_index=True)
        self.slots = slots

    def __call__(self, items: Array, field: Field) -> Array:
        sums = items[..., self.order]
        if len(self.starts) < len(self.order):
            sums = np.add.reduceat(sums, self.starts, axis=-1)
        if len(self.starts) == self.slots:
            return sums
        result = field.zeros((*items.shape[:-1], self.slots))
        result[..., self.filled] = sums
        return result


class Basis:
    """Monomials in ``count`` variables, by rising degree. Make one with ``basis_of``."""

    def __init__(self, count: int, monomials: tuple[Monomial, ...]) -> None:
        self.count, self.monomials = count, monomials
        self.degree = len(monomials[-1])
        self.fingerprint = repr((count, monomials))
        self.index = {monomial: i for i, monomial in enumerate(monomials)}

    def __len__(self) -> int:
        return len(self.monomials)

    def __reduce__(self) -> tuple[object, ...]:
        return _interned, (self.count, self.monomials)

    def collect(self, monomials: Iterable[Monomial]) -> Scatter:
        """Adds coefficients of these monomials into this basis."""
        return Scatter([self.index[monomial] for monomial in monomials], len(self))

    @cached_property
    def horner(self) -> list[tuple[Array, Array, Scatter]]:
        """From the top degree down: each node's last variable, the coefficients one degree lower, and their sum.

        A node is a leading part of some monomial, so ``p = c + sum_i z_i (c_i + sum_j z_j (...))``.
        """
        levels, nodes = [], [m for m in self.monomials if len(m) == self.degree]
        for degree in reversed(range(self.degree)):
            own = [m for m in self.monomials if len(m) == degree]
            parents = {m: i for i, m in enumerate(sorted({*own, *(node[:-1] for node in nodes)}))}
            targets = [parents[m] for m in own] + [parents[node[:-1]] for node in nodes]
            variables = np.array([node[-1] for node in nodes])
            levels.append((variables, np.array([self.index[m] for m in own], int), Scatter(targets, len(parents))))
            nodes = list(parents)
        return levels

    @cached_property
    def top(self) -> slice:
        return slice(sum(len(m) < self.degree for m in self.monomials), None)

    @cached_property
    def powers(self) -> Array:
        """The highest power of each variable."""
        highest = np.zeros(self.count, int)
        for monomial in self.monomials:
            for variable, power in Counter(monomial).items():
                highest[variable] = max(highest[variable], power)
        return highest

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        """For monomials up to the second degree, their places in a quadratic form in ``[1, z]``."""
        i, j = np.array([(*(1 + v for v in monomial), 0, 0)[:2] for monomial in self.monomials]).T
        return i, j

    @cached_property
    def derivative(self) -> tuple["Basis", Array, Array, Array, Array]:
        """The lower basis; then source, variable, target and multiplier of each term of the gradient."""
        terms = [(i, a, _without(m, a), power) for i, m in enumerate(self.monomials) for a, power in Counter(m).items()]
        lower = basis_of(self.count, (term[2] for term in terms))
        table = np.array([(i, a, lower.index[m], power) for i, a, m, power in terms], int).reshape(-1, 4)
        return lower, table[:, 0], table[:, 1], table[:, 2], table[:, 3]

    @cached_property
    def laplacian(self) -> tuple["Basis", Array, Scatter]:
        """The lower basis; source, two variables and multiplier of each term of ``sum Z_ab d_a d_b / 2``."""
        terms = []
        for i, monomial in enumerate(self.monomials):
            for (a, p), (b, q) in itertools.combinations_with_replacement(Counter(monomial).items(), 2):
                if ways := p * (p - 1) // 2 if a == b else p * q:
                    terms.append(((i, a, b, ways), _without(_without(monomial, a), b)))
        lower = basis_of(self.count, (m for _, m in terms))
        return lower, np.array([row for row, _ in terms]).T, lower.collect(m for _, m in terms)


def _without(monomial: Monomial, variable: int) -> Monomial:
    at = monomial.index(variable)
    return monomial[:at] + monomial[at + 1 :]


@lru_cache(maxsize=2048)
def _interned(count: int, monomials: tuple[Monomial, ...]) -> Basis:
    return Basis(count, monomials)


def basis_of(count: int, monomials: Iterable[Monomial]) -> Basis:
    distinct = set(monomials) or {()}
    check_size(len(distinct), max(map(len, distinct)))
    return _interned(count, tuple(sorted(distinct, key=lambda monomial: (len(monomial), monomial))))


def check_size(monomials: int, degree: int) -> None:
    if degree > HIGHEST_DEGREE:
        raise LimitError(f"A polynomial has degree {degree:,}, past the limit of {HIGHEST_DEGREE}; lower it.")
    if monomials > MOST_MONOMIALS:
        raise LimitError(
            f"A polynomial would have {monomials:,} monomials, past the limit of {MOST_MONOMIALS:,}; "
            "lower its degree, or let it depend on fewer coordinates."
        )


@lru_cache(maxsize=256)
def full_basis(count: int, degree: int) -> Basis:
    check_size(math.comb(count + degree, degree), degree)
    pick = itertools.combinations_with_replacement
    return basis_of(count, (m for d in range(degree + 1) for m in pick(range(count), d)))


CONSTANT = full_basis(0, 0)


def evaluate(basis: Basis, coefficients: Array, z: Array, field: Field) -> Array:
    """Horner's rule. The leading axes of ``coefficients`` and ``z`` broadcast."""
    value = coefficients[..., basis.top]
    for variables, own, scatter in basis.horner:
        products = value * z[..., variables]
        constants = np.broadcast_to(coefficients[..., own], (*products.shape[:-1], len(own)))
        value = scatter(np.concatenate([constants, products], axis=-1), field)
    return value[..., 0]


def differentiate(basis: Basis, coefficients: Array, field: Field) -> tuple[Basis, Array]:
    """The partial derivatives, along a new axis before the last."""
    lower, source, variable, target, power = basis.derivative
    result = field.zeros((*coefficients.shape[:-1], basis.count, len(lower)))
    result[..., variable, target] = coefficients[..., source] * power.astype(field.dtype)
    return lower, result


@lru_cache(maxsize=1024)
def _union(bases: tuple[Basis, ...]) -> tuple[Basis, Scatter]:
    monomials = [monomial for basis in bases for monomial in basis.monomials]
    union = basis_of(bases[0].count, monomials)
    return union, union.collect(monomials)


def add(polynomials: Sequence[tuple[Basis, Array]], field: Field) -> tuple[Basis, Array]:
    union, scatter = _union(tuple(basis for basis, _ in polynomials))
    return union, scatter(np.concatenate([values for _, values in polynomials], axis=-1), field)


def heat(basis: Basis, coefficients: Array, covariance: Array, field: Field) -> tuple[Basis, Array]:
    """``E p(z + N(0, Z)) = sum_j D^j p / (2^j j!)``, where ``D = sum_ab Z_ab d_a d_b``."""
    series = [(basis, coefficients)]
    while basis.degree >= 2:
        basis, (source, a, b, ways), scatter = basis.laplacian
        weights = covariance[..., a, b] * ways.astype(field.dtype)
        coefficients = scatter(coefficients[..., source] * weights, field) / len(series)
        series.append((basis, coefficients))
    return add(series, field)


@lru_cache(maxsize=1024)
def _products(first: Basis, second: Basis, names: tuple[int, ...]) -> tuple[Basis, Scatter]:
    count, degree = max(first.count, max(names, default=-1) + 1), first.degree + second.degree
    pairs = len(first) * len(second)
    check_size(max(min(pairs, math.comb(count + degree, degree)) // 4, pairs // 40), degree)
    renamed = [tuple(names[v] for v in monomial) for monomial in second.monomials]
    monomials = [tuple(sorted(a + b)) for a in first.monomials for b in renamed]
    basis = basis_of(count, monomials)
    return basis, basis.collect(monomials)


def multiply(
    first: tuple[Basis, Array], second: tuple[Basis, Array], names: Iterable[int], field: Field
) -> tuple[Basis, Array]:
    """The product, in which variable ``i`` of the second factor is variable ``names[i]``."""
    basis, scatter = _products(first[0], second[0], tuple(names))
    pairs = first[1][..., :, None] * second[1][..., None, :]
    return basis, scatter(pairs.reshape(*pairs.shape[:-2], -1), field)


def prune(basis: Basis, coefficients: Array) -> tuple[Basis, Array]:
    """Drop the monomials that no polynomial of the stack uses."""
    used = (coefficients != 0).reshape(-1, len(basis)).any(axis=0)
    if used.all():
        return basis, coefficients
    kept = basis_of(basis.count, itertools.compress(basis.monomials, used))
    return kept, coefficients[..., used] if used.any() else coefficients[..., :1]


def compose(basis: Basis, coefficients: Array, affine: Array, field: Field) -> tuple[Basis, Array]:
    """Substitute ``z = affine @ [1, y]`` by Horner's rule, for stacks with one leading axis."""
    count = affine.shape[-1] - 1
    if basis.degree == 2 and field is FLOAT:
        return _composed_quadratic(basis, coefficients, affine)
    constant, linear = full_basis(count, 0), full_basis(count, 1)
    current, value = constant, coefficients[:, basis.top, None]
    for variables, own, scatter in basis.horner:
        current, products = multiply((current, value), (linear, affine[:, variables]), range(count), field)
        current, products = add([(current, products), (constant, field.zeros((*products.shape[:2], 1)))], field)
        constants = field.zeros((len(value), len(own), len(current)))
        constants[..., 0] = coefficients[:, own]
        current, value = prune(current, scatter(np.concatenate([constants, products], axis=1).mT, field).mT)
    return current, value[:, 0]


def _composed_quadratic(basis: Basis, coefficients: Array, affine: Array) -> tuple[Basis, Array]:
    """The same by two matrix products."""
    stack, size, width = affine.shape
    form, change = np.zeros((stack, 1 + size, 1 + size)), np.zeros((stack, 1 + size, width))
    form[(slice(None), *basis.pairs)] = coefficients
    change[:, 0, 0], change[:, 1:] = 1, affine
    form, full = change.mT @ form @ change, full_basis(width - 1, 2)
    i, j = full.pairs
    return prune(full, form[:, i, j] + np.where(i == j, 0, form[:, j, i]))
