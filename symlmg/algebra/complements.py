"""``1 - f`` from terms of its own, where it would otherwise be what two numbers near one leave."""

from typing import Any

from . import operations
from .recipes import DEEPEST, Recipe


def unscaled(recipe: Recipe) -> tuple[Any, Recipe]:
    """A number, and the recipe that it multiplies."""
    scale: Any = 1
    while recipe.make is operations.scale and recipe.outside is None:
        scale, recipe = scale * recipe.data[0].item(), recipe.operands[0]
    return scale, recipe


def outside_of(recipe: Recipe) -> Recipe | None:
    """A point outside a product is outside the first factor, or inside that and outside the second."""
    if recipe.make is not operations.product or recipe.depth > DEEPEST // 2:
        return recipe.outside
    first, second = recipe.operands
    if (before := outside_of(first)) is None or (after := outside_of(second)) is None:
        return None
    return before.plus(Recipe(operations.product, recipe.dim, (first, after)))
