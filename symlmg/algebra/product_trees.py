"""A function as the sums, products and powers that it was written in.

Terms hold a product of curved sums, such as ``(x^2 + y^2 - r^2)^2``, multiplied out, so its monomials cancel near its
zeros. Values, derivatives and formulas are therefore taken from its factors instead.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from symlmg.errors import SymlmgError
from symlmg.fields import FLOAT

from . import operations
from .recipes import Recipe, TermSource
from .terms import Blocks, term

#: A tree with more leaves than this, counting repeats, is not kept.
MOST_LEAVES = 64

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class ProductTree:
    """The sum or the product of some parts, to a power. A part that is a recipe is evaluated from its terms."""

    parts: tuple["ProductTree | Recipe", ...]
    adds: bool = False
    power: int = 1

    @property
    def leaves(self) -> list[Recipe]:
        return [leaf for part in self.parts for leaf in (part.leaves if isinstance(part, ProductTree) else [part])]

    def fold(
        self,
        leaf: Callable[[Recipe], Value],
        add: Callable[[Value, Value], Value],
        multiply: Callable[[Value, Value], Value],
    ) -> Value:
        base, *others = (p.fold(leaf, add, multiply) if isinstance(p, ProductTree) else leaf(p) for p in self.parts)
        for other in others:
            base = add(base, other) if self.adds else multiply(base, other)
        result = base
        for digit in f"{self.power:b}"[1:]:
            result = multiply(result, result)
            result = multiply(result, base) if digit == "1" else result
        return result


_trees: WeakKeyDictionary[Recipe, ProductTree | None] = WeakKeyDictionary()


def tree_of(recipe: Recipe) -> ProductTree | None:
    """None if the terms serve as well."""
    if not recipe.may_cancel:
        return None
    if recipe not in _trees:
        for part in recipe.lineage(lambda part: part.may_cancel and part not in _trees):
            if part not in _trees:
                _trees[part] = None
                with suppress(SymlmgError):  # A factor may be out of range though the product is not.
                    tree = _grown(part) if part.may_cancel else None
                    _trees[part] = tree if tree and len(tree.leaves) <= MOST_LEAVES else None
    return _trees[recipe]


def _grown(recipe: Recipe) -> ProductTree | None:
    """The tree of a recipe whose operands have theirs."""
    operation, parts = recipe.operation, tuple(_trees[operand] or operand for operand in recipe.operands)
    if not parts:
        written = next((item.written() for item in recipe.data if isinstance(item, TermSource)), None)
        return tree_of(written) if written else None
    trees = [part for part in parts if isinstance(part, ProductTree)]
    if operation is operations.power:
        power = recipe.make.keywords["exponent"]  # type: ignore[attr-defined]
        # A far double well is held as the product of its roots, which is better still.
        kept = trees or (power > 1 and _cancels(recipe.operands[0]) and not _is_one_monomial(recipe))
        return ProductTree(parts, power=power) if power and kept else None
    if operation is operations.product:
        return ProductTree(parts) if trees or all(map(_cancels, recipe.operands)) else None
    if not trees:
        return None
    if operation is operations.total:
        plain = tuple(part for part in parts if isinstance(part, Recipe))
        rest = [Recipe(operations.total, recipe.dim, plain)] if len(plain) > 1 else plain
        return ProductTree((*trees, *rest), adds=True)

    def applied(operand: Recipe) -> Recipe:
        return Recipe(recipe.make, recipe.dim, (operand,), recipe.data)

    if operation in (operations.scale, operations.divide):
        return ProductTree((trees[0], applied(_constant(1, recipe.dim))))
    if operation is operations.state_derivative:
        return _derivative(trees[0], applied)
    if operation is operations.expectation and not (recipe.data[2] != 0).any():
        return _mapped(trees[0], applied)
    return None


def _terms(recipe: Recipe) -> Blocks:
    if not recipe.free_symbols:
        return recipe.blocks(FLOAT)
    from symlmg.fields.exact import UNEXPANDED

    return recipe.blocks(UNEXPANDED)


def _is_one_monomial(power: Recipe) -> bool:
    is_polynomial = all(block.is_polynomial for block in _terms(power.operands[0]))
    return is_polynomial and sum(block.coefficients.size for block in _terms(power)) == 1


def _cancels(recipe: Recipe) -> bool:
    """Whether a factor has zeros at which its own parts cancel. One that grows is not kept apart, lest it overflow."""
    if not recipe.keeps_terms:  # It lies far back in a long chain, and would be derived anew.
        return False
    blocks = _terms(recipe)
    signs = {-1, 1} if recipe.free_symbols else {s for block in blocks for s in np.sign(block.coefficients).flat if s}
    if any(block.grows for block in blocks):
        return False
    if any(factor.oscillates for block in blocks for factor in block.factors):
        return True
    odd = any(monomial.count(v) % 2 for block in blocks for monomial in block.basis.monomials for v in monomial)
    return sum(block.coefficients.size for block in blocks) > 1 and (odd or len(signs) > 1)


def _number(field: Any, *, value: int, dim: int) -> Blocks:
    return (term(dim, field).scaled(field.array(value)),)


def _constant(value: int, dim: int) -> Recipe:
    return Recipe(partial(_number, value=value, dim=dim), dim)


def _mapped(tree: ProductTree, change: Callable[[Recipe], Recipe]) -> ProductTree:
    parts = tuple(_mapped(part, change) if isinstance(part, ProductTree) else change(part) for part in tree.parts)
    return ProductTree(parts, tree.adds, tree.power)


def _derivative(tree: ProductTree, of_leaf: Callable[[Recipe], Recipe]) -> ProductTree:
    slopes = [_derivative(part, of_leaf) if isinstance(part, ProductTree) else of_leaf(part) for part in tree.parts]
    if not tree.adds:
        slopes = [ProductTree((*tree.parts[:i], slope, *tree.parts[i + 1 :])) for i, slope in enumerate(slopes)]
    inner = ProductTree(tuple(slopes), adds=True)
    if tree.power == 1:
        return inner
    return ProductTree(
        (_constant(tree.power, tree.leaves[0].dim), ProductTree(tree.parts, tree.adds, tree.power - 1), inner)
    )
