"""``1 - f`` and differences of polygons from terms of their own, not from what two numbers near one leave."""

import sys
from functools import partial
from numbers import Rational
from typing import Any, cast

from symlmg.fields import Array
from symlmg.inputs.reading import read_array

from . import operations
from .recipes import DEEPEST, Recipe
from .region_terms import overlay_terms, polygon_terms

#: Polygons with more vertices than this between them are added term by term.
MOST_OVERLAID = 200


def unscaled(recipe: Recipe) -> tuple[Any, Recipe]:
    """A number, and the recipe that it multiplies. Factors that would leave the range of floats stay in the recipe."""
    scale: Any = 1
    while recipe.make is operations.scale and recipe.outside is None:
        try:
            product = scale * recipe.data[0].item()
        except OverflowError:
            break
        if isinstance(product, float) and not sys.float_info.min <= abs(product) <= sys.float_info.max:
            break
        scale, recipe = product, recipe.operands[0]
    return scale, recipe


def outside_of(recipe: Recipe) -> Recipe | None:
    """A point outside a product is outside the first factor, or inside that and outside the second."""
    if recipe.make is not operations.product or recipe.depth > DEEPEST // 2:
        return recipe.outside
    first, second = recipe.operands
    if (before := outside_of(first)) is None or (after := outside_of(second)) is None:
        return None
    return before.plus(Recipe(operations.product, recipe.dim, (first, after)))


def sum_of(first: Recipe, second: Recipe) -> Recipe:
    """The sum. Where one polygon is taken from another, only what is left of each has terms."""
    (scale, one), (other_scale, other) = unscaled(first), unscaled(second)
    if not {one.operation, other.operation} <= {polygon_terms, overlay_terms} or other_scale not in (scale, -scale):
        return first.plus(second)
    (softness, outlines, signs, axes), (other_softness, more, more_signs, other_axes) = _polygons(one), _polygons(other)
    outlines, signs = (*outlines, *more), (*signs, *(sign if other_scale == scale else -sign for sign in more_signs))
    is_alike = axes == other_axes and softness == other_softness
    is_rational = all(isinstance(value, Rational | float) for outline in outlines for value in outline.flat)
    if not is_alike or not is_rational or len(set(signs)) == 1 or sum(map(len, outlines)) > MOST_OVERLAID:
        return first.plus(second)
    make = partial(overlay_terms, signs=signs, axes=axes, dim=one.dim)
    overlaid = Recipe(make, one.dim, (), (softness, *outlines))
    if type(scale) is not int or scale != 1:
        overlaid = Recipe(operations.scale, one.dim, (overlaid,), (read_array(scale, "The factor"),))
    overlaid.kind = max(first.kind, second.kind)
    return overlaid


def _polygons(recipe: Recipe) -> tuple[Array, tuple[Array, ...], tuple[int, ...], tuple[int, ...]]:
    """The softness, the outlines, their signs, and the coordinates that they look at."""
    options = cast("partial[Any]", recipe.make).keywords
    softness, *outlines = recipe.data if recipe.operation is overlay_terms else recipe.data[::-1]
    return softness, tuple(outlines), options.get("signs", (1,)), tuple(options["axes"])
