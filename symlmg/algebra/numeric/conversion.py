"""Moving terms into a field that rounds, with no factor lost to underflow or overflow on the way."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.algebra.canonical import tidy
from symlmg.algebra.step import check_finite
from symlmg.algebra.terms import Block, Blocks, by_shape
from symlmg.fields import FLOAT, Array, Field, symbols_in

#: The logarithm of the largest coefficient, up or down, that may stand before an exponential that grows.
LARGEST_BALANCED = 50
#: The same for any other term.
LARGEST_HELD = 600
DIGITS = 30


def convert(blocks: Blocks, read: Callable[[Array], Array], field: Field) -> Blocks:
    """Terms in another field, with roots and constant exponents multiplied in where the field can."""
    converted = []
    for given in blocks:
        for block in _in_range(given) if field.overflows else [given]:
            block = block.map(read)
            root, radicand = field.split_root(block.radicand)
            block = replace(block, radicand=radicand).scaled(root)
            if not field.exact and _has_constant_growth(block) and not (field.overflows and _has_large_growth(block)):
                block = replace(block, growth=block.growth[:, :0]).scaled(field.exp(block.growth[:, 0, 0]))
            converted += tidy(block)
    for block in converted:
        check_finite(block)
    return by_shape(converted) if field is FLOAT else tuple(converted)


def _has_constant_growth(block: Block) -> bool:
    return bool(block.growth.shape[1]) and not (block.growth[..., 1:] != 0).any()


def _has_large_growth(block: Block) -> bool:
    return not all(isinstance(value, float) and abs(value) < LARGEST_HELD for value in block.growth[:, 0, 0])


def unbalanced(block: Block) -> Array:
    """Which terms hold numbers that float64 could lose, although it may hold their product."""
    try:
        parts = (block.coefficients, block.radicand, block.growth)
        coefficients, radicand, growth = (part.astype(float) for part in parts)
    except (TypeError, OverflowError):
        return np.ones(len(block), bool)
    with np.errstate(all="ignore"):
        factors = np.log([abs(coefficients).max(axis=1), radicand])
        size, offset = factors[0] + factors[1] / 2, growth[..., 0].sum(axis=1)
        fits = np.where(growth[..., 1:].any(axis=(1, 2)), abs(size) < LARGEST_BALANCED, abs(offset) < LARGEST_HELD)
        fits &= ~((abs(coefficients) < np.exp(-LARGEST_HELD)) & (block.coefficients != 0)).any(axis=1)
        return ~(fits & (abs(factors) < LARGEST_HELD).all(axis=0) & (abs(size + offset) < LARGEST_HELD + abs(offset)))


def _in_range(block: Block) -> list[Block]:
    if block.rows.dtype != object and not block.growth.shape[1]:
        return [block]
    if not (odd := unbalanced(block)).any():
        return [block]
    return [block[~odd], *(_balanced(block[i : i + 1]) for i in np.flatnonzero(odd))][int(odd.all()) :]


def _feature_units(term: Block, numbers: list[Any]) -> list[Any]:
    """Powers of two for the features to take over, if the coefficients are out of range without them and in it with."""
    import sympy

    sizes = np.array([float(sympy.log(abs(number))) for number in numbers if number])
    if not term.basis.degree or abs(sizes).max(initial=0) < LARGEST_HELD:
        return []
    monomials = itertools.compress(term.basis.monomials, numbers)
    powers = np.array([[monomial.count(v) for v in range(term.basis.count)] for monomial in monomials])
    units = np.linalg.lstsq(powers, sizes, rcond=None)[0]
    if max(abs(units).max(), abs(sizes - powers @ units).max()) >= LARGEST_HELD:
        return []
    return [sympy.Integer(2) ** round(unit / np.log(2)) for unit in units]


def _balanced(term: Block) -> Block:
    """One term, with its size moved between the coefficients and the exponent."""
    import sympy

    def numeric_part(value: Any) -> tuple[Any, Any]:
        number, rest = value.as_independent(*value.free_symbols, as_Add=False)
        return number.evalf(DIGITS), rest

    term = term.map(lambda part: np.vectorize(sympy.sympify, otypes=[object])(part))
    squared, radicand = numeric_part(term.radicand[0])
    pairs = [numeric_part(coefficient) for coefficient in term.coefficients[0]]
    if not all(number.is_Number for number, _ in [*pairs, (squared, radicand)]):
        return term
    if not term.growth.shape[1] and (units := _feature_units(term, [number for number, _ in pairs])):
        pairs = [(n / sympy.prod(units[v] for v in m), rest) for (n, rest), m in zip(pairs, term.basis.monomials)]
        coefficients = np.array([[number * rest for number, rest in pairs]])
        term = replace(term, features=term.features * np.array(units)[:, None], coefficients=coefficients)
    if not (largest := max(abs(number) for number, _ in pairs) * sympy.sqrt(abs(squared))):
        return term
    growth = term.growth.sum(axis=1, keepdims=True) + sympy.S.Zero
    size, offset = int(sympy.log(largest)), growth[0, 0, 0]
    if (growth[..., 1:] != 0).any() or symbols_in(offset):
        shift = size if abs(size) >= LARGEST_BALANCED else 0
    else:
        shift = size if abs(size + offset) >= LARGEST_HELD else -offset
    if not shift and abs(size) < LARGEST_BALANCED and abs(sympy.log(abs(squared))) < LARGEST_BALANCED:
        return term
    growth[0, 0, 0] += shift
    factor = sympy.sqrt(abs(squared)) * sympy.exp(-sympy.N(shift, DIGITS))
    coefficients = np.array([[number * factor * rest for number, rest in pairs]])
    growth = growth if (growth != 0).any() else growth[:, :0]
    return replace(term, growth=growth, coefficients=coefficients, radicand=np.array([sympy.sign(squared) * radicand]))
