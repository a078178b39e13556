"""Products, derivatives, expectations and integrals of sums of terms."""

import itertools
from dataclasses import replace
from fractions import Fraction
from numbers import Rational
from typing import TYPE_CHECKING, cast

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field
from symlmg.libraries import is_ratio

from . import polynomials
from .canonical import fewest_monomials, fewest_rows, merge
from .factors.gates.differences import without_differences
from .step import Transition, check_finite, propagate
from .terms import Block, Blocks, check_count, term, termwise, times_forms

if TYPE_CHECKING:
    from symlmg.fields.exact import Exact

#: A double well that is narrower than this stays in plain powers, which a recursion handles faster.
FAR_ROOT = 30
#: A covariance whose correlations have a smaller eigenvalue is factored exactly, if it has no more rows than this.
THIN, MOST_EXACT_PIVOTS = 1e-4, 16


def total(field: Field, *summands: Blocks) -> Blocks:
    return without_differences(merge([block for blocks in summands for block in blocks], field), field)


def scale(field: Field, blocks: Blocks, factor: Array) -> Blocks:
    element = field.array(factor)
    if element == 0:
        return ()
    with np.errstate(over="ignore"):
        scaled = tuple(block.scaled(element) for block in blocks)
    for block in scaled:
        check_finite(block)
    return scaled


def divide(field: Field, blocks: Blocks, divisor: Array) -> Blocks:
    if (element := field.array(divisor)) == 0:
        raise InputError("With these values the function divides by zero; choose others.")
    return scale(field, blocks, np.asarray(field.one / element, dtype=field.dtype))


def product(field: Field, first: Blocks, second: Blocks) -> Blocks:
    pairs = sum(map(len, first)) * sum(map(len, second))
    check_count(pairs, 20 * max((block.width for block in first + second), default=0), "multiply fewer terms")
    return merge([part for a in first for b in second for part in _block_product(a, b, field)], field)


def _block_product(first: Block, second: Block, field: Field) -> list[Block]:
    left, right = np.divmod(np.arange(len(first) * len(second)), len(second))
    a, b = first[left], second[right]
    block = termwise(a, b, field)
    check_finite(block)
    parts = _combined(block, field) if a.factors and b.factors else [block]
    parts = [form for part in parts for form in fewest_rows(part, field)] if a.rank and b.rank else parts
    return [fewest_monomials(part, field) for part in parts]


def _combined(block: Block, field: Field) -> list[Block]:
    """The same terms, with every two factors multiplied that do not stay side by side."""
    for first, second in itertools.combinations(block.factors, 2):
        if (pieces := first.times(second, field)) is not None:
            rest = block.without(first, second)
            return [part for piece in pieces for part in _combined(termwise(rest, piece, field), field)]
    return [block]


def power(field: Field, blocks: Blocks, *, exponent: int, dim: int) -> Blocks:
    polynomials.check_size(1, exponent * max((block.basis.degree for block in blocks), default=0))
    if exponent > 1 and field.rounds and len(blocks) == 1 and len(blocks[0]) == 1:
        blocks = (_by_its_roots(blocks[0], exponent, field),)
    result = blocks if exponent else (term(dim, field),)
    for _ in range(exponent - 1):
        result = product(field, result, blocks)
    return result


def _by_its_roots(base: Block, exponent: int, field: Field) -> Block:
    """``z^2 - r^2`` as ``(z - r)(z + r)``, if its power would otherwise cancel many digits at the roots."""
    if base.basis.monomials != ((), (0, 0)) or is_ratio(scale := base.coefficients[0, 1]):
        return base
    with np.errstate(all="ignore"):
        square = -base.coefficients[0, 0] / scale
    if is_ratio(square):
        root = cast("Exact", field).polynomial_root(square)
    else:
        is_far = exponent > 2 or square > FAR_ROOT**2
        root = field.sqrt(np.array([square]))[0] if is_far and square > 0 and square != np.inf else None
    if root is None:
        return base
    features = np.repeat(base.features, 2, axis=1)
    features[0, :, 0] += [-root, root]
    basis = polynomials.basis_of(2, [(0, 1)])
    return replace(base, features=features, coefficients=base.coefficients[:, 1:], basis=basis)


def expectation(field: Field, blocks: Blocks, A: Array, b: Array, cov: Array) -> Blocks:
    """``E f(A x + b + w)`` with ``w ~ N(0, cov)``."""
    return through(blocks, transition(field, A, b, cov), field)


def transition(field: Field, A: Array, b: Array, cov: Array) -> Transition:
    law = Transition.of(field.array(A), field.array(b), field.eye(len(cov)), field.array(cov), field)
    if field is not FLOAT or not 1 < len(cov) <= MOST_EXACT_PIVOTS:
        return law
    # Each column's share of the variances that it touches is an eigenvalue of the correlations.
    shares = FLOAT.reciprocal(variances := field.array(cov).diagonal()) @ law.columns**2
    if len(shares) == np.count_nonzero(variances) and shares.min(initial=1) > THIN:
        return law
    return replace(law, columns=(columns := _exact_root(cov)), weights=np.eye(columns.shape[1]))


def _exact_root(cov: Array) -> Array:
    """A Cholesky factor with its pivots worked in fractions, which keeps a variance far thinner than the entries."""
    rest = np.array([[Fraction(v if isinstance(v, Rational) else float(v)) for v in row] for row in cov.tolist()])
    given, columns = rest.diagonal().copy(), [np.zeros((len(cov), 0))]
    while max(shares := [left / whole if whole > 0 else 0 for left, whole in zip(rest.diagonal(), given)]) > 0:
        i = shares.index(max(shares))
        # What rounding left indefinite correlates with nothing.
        row = np.where((rest[i] ** 2 <= rest[i, i] * rest.diagonal()) | (shares[i] > 1e-13), rest[i], 0)
        multipliers, deviation = row / rest[i, i], float(rest[i, i]) ** 0.5
        columns.append(multipliers.astype(float)[:, None] * deviation)
        rest = rest - np.outer(multipliers, row)
        rest[i] = rest[:, i] = Fraction(0)
    return np.hstack(columns)


def through(blocks: Blocks, law: Transition, field: Field) -> Blocks:
    return merge([piece for block in blocks for piece in propagate(block, [law], field)], field)


def state_derivative(field: Field, blocks: Blocks, *, axis: int) -> Blocks:
    def moved(forms: Array) -> Array:
        change = field.zeros(forms.shape)
        change[..., 0] = forms[..., 1 + axis]
        return change

    def change(block: Block) -> Block:
        shifted = block.map_forms(moved)
        factors = tuple(replace(factor, numbers=field.zeros(factor.numbers.shape)) for factor in shifted.factors)
        zero = block.map(lambda part: field.zeros(part.shape))
        return replace(
            shifted, factors=factors, weights=zero.weights, coefficients=zero.coefficients, radicand=zero.radicand
        )

    changes = list(map(change, blocks))
    return _chain_rule(blocks, changes, field)


def parameter_derivative(field: "Exact", blocks: Blocks, symbol: object) -> Blocks:
    return _chain_rule(blocks, [b.map(lambda part: field.derivative(part, symbol)) for b in blocks], field)


def _chain_rule(blocks: Blocks, changes: list[Block], field: Field) -> Blocks:
    """The derivative of terms, from the derivatives of their parts."""
    parts = []
    for block, change in zip(blocks, changes):

        def times(factor: Array, *forms: Array, base: Block = block) -> Block:
            return times_forms(base, factor, forms, field)

        ones = field.ones(len(block))
        if (change.coefficients != 0).any():
            parts.append(replace(block, coefficients=change.coefficients))
        if (change.radicand != 0).any():
            parts.append(times(change.radicand / block.radicand / 2))
        parts += [times(ones, change.growth[:, i]) for i in _changing(change.growth)]
        parts += [times(-block.weights[:, i], block.rows[:, i], change.rows[:, i]) for i in _changing(change.rows)]
        for i in _changing(change.weights[..., None]):
            parts.append(times(-change.weights[:, i] / 2, block.rows[:, i], block.rows[:, i]))
        if len(moving := _changing(change.features)):
            lower, slopes = polynomials.differentiate(block.basis, block.coefficients, field)
            for i in moving:
                slope = replace(block, coefficients=slopes[:, i], basis=lower)
                parts.append(times(ones, change.features[:, i], base=slope))
        for factor, moved in zip(block.factors, change.factors):
            if (moved.forms != 0).any() or (moved.numbers != 0).any():
                parts += [termwise(block.without(factor), piece, field) for piece in factor.differential(moved, field)]
    return merge(parts, field)


def _changing(changes: Array) -> Array:
    """Which of the forms of a stack of terms change at all."""
    return np.flatnonzero((changes != 0).any(axis=(0, 2))) if changes.size else np.zeros(0, int)
