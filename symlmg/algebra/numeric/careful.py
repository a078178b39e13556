"""Float evaluation of functions whose terms may cancel: from their factors, or else again with more digits.

Rounding errors act as small random changes of the coefficients. So the same terms with random multiples of their
coefficients show how large the errors are at each point, at the speed of the function itself.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.algebra import operations
from symlmg.algebra.product_trees import ProductTree, tree_of
from symlmg.algebra.recipes import LINEAR, Recipe, TermSource
from symlmg.algebra.terms import Blocks, product_rule
from symlmg.errors import SymlmgError
from symlmg.fields import FLOAT, Array, choose_field
from symlmg.inputs.points import read_points

from .evaluation import Evaluator, Orders, accumulate, split
from .term_tables import flat_size

#: For each order, by how much the errors may exceed one rounding of the result. Slopes vanish at every optimum.
LARGEST_LOSSES = (1e4, 1e7, 1e7)
#: From this many derivatives on, the monomials before a Gaussian cancel; half as many do under an average.
MANY_DERIVATIVES = 6
TRIED_DIGITS = (50, 100, 200, 400)


def evaluator_of(recipe: Recipe, *, eager: bool = False) -> "Evaluator | FactorEvaluator | Rechecked":
    if (tree := tree_of(recipe)) is not None:
        with suppress(SymlmgError):
            return FactorEvaluator(recipe, tree, eager)
    if recipe.may_cancel and _is_doubtful(recipe):
        return Rechecked(recipe, eager)
    return Evaluator(recipe.blocks(FLOAT), recipe.dim, eager=eager)


def _is_doubtful(recipe: Recipe) -> bool:
    parts = recipe.lineage(lambda part: part.may_cancel, sources=True)
    done = [part.operation for part in parts]
    if done.count(operations.state_derivative) * (1 + (operations.expectation in done)) >= MANY_DERIVATIVES:
        return True
    if any(item.is_rewritten for part in parts for item in part.data if isinstance(item, TermSource)):
        return True
    # Waves are of size one wherever they are, so an average of their product loses nothing that shows.
    leaves = (leaf for tree in filter(None, map(tree_of, parts)) for leaf in tree.leaves)
    return any(not leaf.free_symbols and _is_plain_sum(leaf.blocks(FLOAT)) for leaf in leaves)


def _is_plain_sum(blocks: Blocks) -> bool:
    return all(block.is_plain for block in blocks) and sum(block.coefficients.size for block in blocks) > 1


def added(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return [a + b for a, b in zip(first, second)]


class FactorEvaluator:
    """Evaluates each factor from its own terms, and combines their values and derivatives."""

    def __init__(self, recipe: Recipe, tree: ProductTree, eager: bool) -> None:
        self.recipe, self.tree, self.eager = recipe, tree, eager
        self.leaves = {leaf: evaluator_of(leaf, eager=eager) for leaf in tree.leaves}

    @cached_property
    def whole(self) -> Evaluator:
        return Evaluator(self.recipe.blocks(FLOAT), self.recipe.dim, eager=self.eager)

    def value(self, points: Any) -> Any:
        return self.derivatives(points, (0,))[0]

    def derivatives(self, points: Any, orders: Orders) -> list[Any]:
        needed = tuple(range(1 + max(orders)))
        found = {leaf: evaluator.derivatives(points, needed) for leaf, evaluator in self.leaves.items()}
        with np.errstate(all="ignore"):
            results = self.tree.fold(found.__getitem__, added, product_rule)
            results = [results[order] for order in orders]
            if all(np.isfinite(result).all() for result in results):
                return results
        # Far out, one factor may overflow where another has faded.
        return [np.where(np.isnan(a), b, a)[()] for a, b in zip(results, self.whole.derivatives(points, orders))]


class Rechecked:
    """Evaluates the terms, and works the points at which they cancel again in multiprecision."""

    def __init__(self, recipe: Recipe, eager: bool) -> None:
        self.recipe, self.whole = recipe, Evaluator(recipe.blocks(FLOAT), recipe.dim, eager=eager)
        # One set of random multiples may cancel by chance.
        self.errors = [Evaluator(_jittered(recipe, seed), recipe.dim, eager=eager) for seed in range(2)]

    def value(self, points: Any) -> Any:
        return self.derivatives(points, (0,))[0]

    def derivatives(self, points: Any, orders: Orders) -> list[Any]:
        dim, needed = self.recipe.dim, tuple(sorted({0, *orders}))
        rows, shape = read_points(points, dim)
        found = self.whole.derivatives(rows, needed)
        errors = np.maximum(*(_sizes(evaluator.derivatives(rows, needed)) for evaluator in self.errors))
        allowed = np.array(LARGEST_LOSSES)[list(needed), None]

        def doubtful(share: float) -> Array:
            with np.errstate(all="ignore"):
                return np.flatnonzero(((errors * share / allowed > _sizes(found)) & np.isfinite(errors)).any(axis=0))

        pending = doubtful(1)
        for digits in TRIED_DIGITS:
            if not len(pending):
                break
            for old, new in zip(found, self._widely(FLOAT.array(rows[pending]), needed, digits)):
                old[pending] = new
            pending = np.intersect1d(pending, doubtful(10.0 ** (16 - digits)))
        return [found[needed.index(order)].reshape(shape + (dim,) * order)[()] for order in orders]

    def _widely(self, rows: Array, orders: Orders, digits: int) -> list[Array]:
        field, dim = choose_field(field=digits), self.recipe.dim
        out = field.zeros((len(rows), flat_size(dim, orders)))
        for block in self.recipe.blocks(field):
            accumulate(block, rows, orders, out, field)
        return split(out.astype(float), (len(rows),), dim, orders)


def _sizes(derivatives: Sequence[Array]) -> Array:
    """For each order and point, the largest entry."""
    return np.array([abs(part).max(axis=tuple(range(1, part.ndim))) for part in derivatives])


def _jittered(recipe: Recipe, seed: int) -> Blocks:
    """Random multiples go in before any sum or average, in which whole coefficients can cancel."""
    rng = np.random.default_rng(seed)

    def is_linear(part: Recipe) -> bool:
        return part.may_cancel and part.make in LINEAR

    done: dict[Recipe, Blocks] = {}
    for part in recipe.lineage(is_linear):
        if is_linear(part):
            done[part] = part.make(FLOAT, *(done[operand] for operand in part.operands), *part.data)
        else:
            multiples = ((block, rng.uniform(-1, 1, block.coefficients.shape)) for block in part.blocks(FLOAT))
            done[part] = tuple(replace(block, coefficients=block.coefficients * m) for block, m in multiples)
    return done[recipe]
