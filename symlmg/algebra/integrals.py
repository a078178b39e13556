"""Integrals over all of space."""

from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import back_substitute

from .canonical import triangular
from .numeric.evaluation import accumulate
from .recipes import Recipe
from .step import Transition, checked_step, step
from .terms import Block, Blocks

#: A term that decays this much more slowly in one direction than in another may owe its decay there to rounding.
DOUBTFUL = 1e-10
SPARE_DIGITS = 40


def integral(recipe: Recipe, field: Field) -> Any:
    blocks = recipe.blocks(field)
    laws, finished = _as_expectations(blocks, field)
    terms = _averaged(laws, field)
    if field.exact:
        import sympy

        from .symbolic.new_conditions import decay_conditions, growth_conditions, provided
        from .symbolic.to_sympy import expression

        needed = decay_conditions(blocks, recipe.conditions) if recipe.free_symbols else []
        needed += [condition for rest, law in laws for condition in growth_conditions([rest], law)]
        parts = sympy.Add.make_args(expression(terms, (), field))
        total = sympy.Add(*(sympy.sqrt(2 * sympy.pi) ** recipe.dim * part for part in parts))
        return provided(total + expression(finished, (), field), needed)
    blocks = tuple(block for block in blocks if block.rank)
    if all(_independence(block.rows, block.weights) > DOUBTFUL for block in blocks):
        return field.result(_total(terms + finished, field))
    from symlmg.fields.multiprecision import with_digits

    # A real decay stays as digits are added, and one that rounding made does not.
    finer = [with_digits(field.bits // 3 + count * SPARE_DIGITS) for count in (1, 2)]
    first, second = (_integrated(recipe.blocks(fine), fine) for fine in finer)
    parallel = field is FLOAT and min(_independence(block.rows) for block in blocks) < 64 * FLOAT.epsilon
    if parallel or abs(first - second) > 1e-6 * abs(second):
        raise _infinite("is constant in some direction, up to rounding")
    return field.result(field.element(second))


def _independence(rows: Array, weights: Array | None = None) -> float:
    """The least singular value of any term's slopes, in units that make them all about one."""
    slopes = rows[..., 1:].astype(float)
    with np.errstate(all="ignore"):
        slopes = slopes if weights is None else slopes * np.sqrt(weights.astype(float))[..., None]
        for axis in (1, 2, 1, 2) if weights is None else (1,):
            slopes = slopes * FLOAT.reciprocal(abs(slopes).max(axis=axis, keepdims=True))
    return float(np.linalg.svd(slopes, compute_uv=False).min()) if np.isfinite(slopes).all() else 0.0


def _total(terms: Blocks, field: Field) -> Any:
    out = field.zeros((1, 1))
    for block in terms:
        accumulate(block, np.zeros((1, 0)), (0,), out, field)
    return out[0, 0]


def _infinite(cause: str) -> IllPosedError:
    return IllPosedError(
        f"The integral is infinite: a term {cause}. Multiply by a Gaussian in all coordinates, or use expect."
    )


def _integrated(blocks: Blocks, field: Field) -> Any:
    laws, finished = _as_expectations(blocks, field)
    return _total(_averaged(laws, field) + finished, field)


def _averaged(laws: list[tuple[Block, Transition]], field: Field) -> Blocks:
    return tuple(piece for rest, law in laws for piece in (checked_step if rest.factors else step)(rest, law, field))


def _as_expectations(blocks: Blocks, field: Field) -> tuple[list[tuple[Block, Transition]], Blocks]:
    """The integral over all of space as expectations under laws, and terms that their factors have integrated.

    In echelon form the rows are independent coordinates with unit Jacobian, in which the Gaussian is a density. Exact
    expectations leave out ``(2 pi)^(dim/2)``.
    """
    laws = []
    finished, pending = [], list(blocks)
    while pending:
        if not (block := pending.pop(0)).dim:
            finished.append(block)
            continue
        for _, form in triangular(block, field):
            count, dim = len(form), form.dim
            if form.rank < dim:
                pending += _by_its_factors(form, field)
                continue
            identity = np.broadcast_to(field.eye(dim), (count, dim, dim))
            solved = back_substitute(form.rows[..., 1:], np.concatenate([-form.rows[..., :1], identity], axis=-1))
            mean = np.concatenate([field.ones((count, 1, 1)), solved[..., :1]], axis=1)
            law = Transition(mean, solved[..., 1:], identity / form.weights[:, None])
            rest = replace(form, rows=form.rows[:, :0], weights=form.weights[:, :0])
            if field.exact:
                rest = replace(rest, radicand=form.radicand / form.weights.prod(axis=1))
            else:
                rest = _times_widths(rest, field.sqrt(2 * field.pi / form.weights), field)
            laws.append((rest, law))
    return laws, tuple(finished)


def _by_its_factors(block: Block, field: Field) -> list[Block]:
    for factor in block.factors:
        if (simpler := factor.integral(block.without(factor), field)) is not None:
            return simpler
    raise _infinite(f"decays in only {block.rank} of the {block.dim} directions")


def _times_widths(block: Block, widths: Array, field: Field) -> Block:
    """Each term times the product of its widths, in the exponent if floats might not hold that product."""
    if field.dtype is object or abs(np.log(widths)).sum(axis=1).max() < 100:
        return block.scaled(widths.prod(axis=1))
    sizes = abs(block.coefficients).max(axis=1)
    growth = block.growth.sum(axis=1, keepdims=True)
    growth[:, 0, 0] += np.log(widths).sum(axis=1) + np.log(sizes)
    return replace(block, growth=growth, coefficients=block.coefficients / sizes[:, None])
