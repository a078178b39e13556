"""Products, derivatives, expectations and integrals of sums of terms."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array, Field

from . import polynomials
from .canonical import fewest_monomials, fewest_rows, merge
from .step import Transition, check_finite, propagate
from .terms import Block, Blocks, check_count, term

if TYPE_CHECKING:
    from symlmg.fields.exact import Exact

#: A double well that is narrower than this stays in plain powers, which a recursion handles faster.
FAR_ROOT = 30


def total(field: Field, *summands: Blocks) -> Blocks:
    return merge([block for blocks in summands for block in blocks], field)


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
    # A feature that both factors have is kept once.
    same = (b.features[:, :, None] == a.features[:, None]).all(axis=(0, 3))
    new = ~same.any(axis=1)
    names = [a.basis.count + int(new[:i].sum()) if new[i] else int(row.argmax()) for i, row in enumerate(same)]
    with np.errstate(over="ignore", invalid="ignore"):
        basis, coefficients = polynomials.multiply((a.basis, a.coefficients), (b.basis, b.coefficients), names, field)
    growth = np.concatenate([a.growth, b.growth], axis=1)
    squared = a.radicand == b.radicand
    block = Block(
        np.concatenate([a.rows, b.rows], axis=1),
        np.concatenate([a.weights, b.weights], axis=1),
        growth.sum(axis=1, keepdims=True) if growth.shape[1] else growth,
        np.concatenate([a.features, b.features[:, new]], axis=1),
        coefficients * np.where(squared, a.radicand, field.one)[:, None],
        np.where(squared, field.one, a.radicand * b.radicand),
        basis,
    )
    check_finite(block)
    parts = fewest_rows(block, field) if a.rank and b.rank else [block]
    return [fewest_monomials(part, field) for part in parts]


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
    if base.basis.monomials != ((), (0, 0)) or hasattr(scale := base.coefficients[0, 1], "ring"):
        return base
    with np.errstate(all="ignore"):
        square = -base.coefficients[0, 0] / scale
    if hasattr(square, "ring"):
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
    transition = Transition.of(field.array(A), field.array(b), field.eye(len(cov)), field.array(cov), field)
    return through(blocks, transition, field)


def through(blocks: Blocks, transition: Transition, field: Field) -> Blocks:
    return merge([propagate(block, [transition], field) for block in blocks], field)


def state_derivative(field: Field, blocks: Blocks, *, axis: int) -> Blocks:
    def moved(forms: Array) -> Array:
        change = field.zeros(forms.shape)
        change[..., 0] = forms[..., 1 + axis]
        return change

    changes = [
        replace(
            b.map(lambda part: field.zeros(part.shape)),
            rows=moved(b.rows),
            growth=moved(b.growth),
            features=moved(b.features),
        )
        for b in blocks
    ]
    return _chain_rule(blocks, changes, field)


def parameter_derivative(field: "Exact", blocks: Blocks, symbol: object) -> Blocks:
    return _chain_rule(blocks, [b.map(lambda part: field.derivative(part, symbol)) for b in blocks], field)


def _chain_rule(blocks: Blocks, changes: list[Block], field: Field) -> Blocks:
    """The derivative of terms, from the derivatives of their parts."""
    parts = []
    for block, change in zip(blocks, changes):

        def times(factor: Array, *forms: Array, base: Block = block) -> Block:
            """``base`` times a number and some affine forms, each given term by term."""
            for form in forms:
                if not (form[:, 1:] != 0).any():
                    factor = factor * form[:, 0]
                    continue
                factor = np.where((form != 0).any(axis=1), factor, field.zero)
                count = base.basis.count
                same = np.flatnonzero((base.features == form[:, None]).all(axis=(0, 2)))
                variable = polynomials.basis_of(1, [(0,)]), field.ones((len(base), 1))
                name = int(same[0]) if len(same) else count
                basis, coefficients = polynomials.multiply((base.basis, base.coefficients), variable, [name], field)
                features = np.concatenate([base.features, form[:, None]], axis=1)[:, : basis.count]
                base = replace(base, features=features, coefficients=coefficients, basis=basis)
            return base.scaled(factor)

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
    return merge(parts, field)


def _changing(changes: Array) -> Array:
    """Which of the forms of a stack of terms change at all."""
    return np.flatnonzero((changes != 0).any(axis=(0, 2))) if changes.size else np.zeros(0, int)
