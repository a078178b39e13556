"""Half-spaces, boxes and polygons: functions that are one inside and zero outside."""

import math
from functools import partial
from typing import Any

import numpy as np

from symlmg.errors import InputError, LimitError
from symlmg.fields import Array, Kind, exact_field, kind_of
from symlmg.inputs.reading import read_array, read_count, read_scalar, read_vector
from symlmg.inputs.types import Numbers, Scalar

from .constructors import Axes, read_axes
from .gausspoly import GaussPoly
from .recipes import Recipe
from .region_terms import box_terms, halfspace_terms, outside_terms, polygon_terms

MOST_VERTICES = 500


def halfspace(
    normal: Numbers, offset: Scalar = 0, *, softness: Scalar = 0, on: Axes = None, dim: int | None = None
) -> GaussPoly:
    """One where ``normal @ x > offset``, zero on the other side, and a half on the edge.

    Parameters
    ----------
    normal : (k,) array, of any length but zero
    offset : number
    softness : the standard deviation of a Gaussian blur of the edge, as a distance in ``x``
    on, dim : which ``k`` of ``dim`` coordinates the region looks at; by default, all of ``k``

    Examples
    --------
    >>> import symlmg as sl
    >>> print(f"{sl.halfspace([1, 0], 7).expect([0, 0], 1):.6e}")
    1.279813e-12
    """
    normal = read_vector(normal, "normal")
    axes, dim = read_axes(on, dim, len(normal))
    data = (normal, read_scalar(offset, "offset"), read_scalar(softness, "softness"))
    return _region(partial(halfspace_terms, axes=axes, dim=dim), dim, data)


def box(low: Numbers, high: Numbers, *, softness: Scalar = 0, on: Axes = None, dim: int | None = None) -> GaussPoly:
    """One where ``low < x < high`` in every coordinate, zero outside, and a half on a side.

    Parameters
    ----------
    low, high : (k,) arrays, or one number for all coordinates; a side may be infinite
    softness : the standard deviation of a Gaussian blur of the sides
    on, dim : which ``k`` of ``dim`` coordinates the region looks at; by default, all of ``k``

    Examples
    --------
    >>> import symlmg as sl
    >>> print(round(sl.box([0, 0], [1, 2]).expect([0, 0], [[1, 0.5], [0.5, 1]]), 6))
    0.198478
    """
    low, high = (_read_corner(corner, name) for corner, name in ((low, "low"), (high, "high")))
    if len(low) != len(high) and 1 not in (len(low), len(high)):
        raise InputError(f"low has {len(low)} entries and high has {len(high)}; give both one for each coordinate.")
    size = max(len(low), len(high))
    if size == 1 and dim is not None:
        every = range(read_count(dim, "dim", least=1))
        size = len(every if on is None else every[on] if isinstance(on, slice) else read_vector(on, "on"))
    axes, dim = read_axes(on, dim, size)
    low, high = (np.broadcast_to(corner, size) for corner in (low, high))
    if any(a == math.inf or b == -math.inf for a, b in zip(low, high)):
        raise InputError("low holds inf or high holds -inf, so the box is empty; give low <= high.")
    sides = tuple((bool(a != -math.inf), bool(b != math.inf)) for a, b in zip(low, high))
    low, high = (_finite(corner, [pair[end] for pair in sides]) for end, corner in enumerate((low, high)))
    conditions: tuple[Any, ...] = ()
    if kind_of(low, high) == Kind.SYMBOLIC:
        exact = exact_field()
        widths = [w for w, pair in zip(exact.array(high) - exact.array(low), sides) if all(pair)]
        conditions = tuple(exact.to_sympy(width) >= 0 for width in widths if exact.sign(width) is None)
    make = partial(box_terms, sides=sides, axes=axes, dim=dim)
    return _region(make, dim, (low, high, read_scalar(softness, "softness")), conditions)


def polygon(vertices: Numbers, *, softness: Scalar = 0, on: Axes = None, dim: int | None = None) -> GaussPoly:
    """One inside a simple polygon, convex or not, zero outside, and a half on an edge.

    Parameters
    ----------
    vertices : (count, 2) array, in order either way round; an outline that crosses itself is refused
    softness : the standard deviation of a Gaussian blur of the outline
    on, dim : which two of ``dim`` coordinates the region looks at

    Examples
    --------
    >>> import symlmg as sl
    >>> corner = sl.polygon([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]])
    >>> corner([[0.5, 0.5], [1.5, 1.5]])
    array([1., 0.])
    """
    from .triangulation import tiling

    vertices = read_array(vertices, "vertices")
    if vertices.ndim != 2 or vertices.shape[1] != 2:
        raise InputError(f"vertices has shape {vertices.shape}; give one row of two coordinates for each vertex.")
    if len(vertices) > MOST_VERTICES:
        raise LimitError(
            f"vertices has {len(vertices):,} rows, past the limit of {MOST_VERTICES}; add up several polygons."
        )
    axes, dim = read_axes(on, dim, 2)
    conditions = tiling(exact_field().array(vertices)).conditions if kind_of(vertices) == Kind.SYMBOLIC else ()
    data = (vertices, read_scalar(softness, "softness"))
    region = _region(partial(polygon_terms, axes=axes, dim=dim), dim, data, conditions)
    region.recipe.outside = Recipe(partial(outside_terms, axes=axes, dim=dim), dim, (), data, conditions)
    return region


def _read_corner(corner: Any, name: str) -> Array:
    entries = read_array(corner, name, allow="inf")
    if not entries.size or entries.size != max(entries.shape, default=1):
        raise InputError(f"{name} has shape {entries.shape}; give one number for each coordinate.")
    return entries.ravel()


def _finite(corner: Array, present: list[bool]) -> Array:
    """The corner with zeros for its infinite entries, which must not turn exact work into work in floats."""
    entries = [value if is_there else 0 for value, is_there in zip(corner.tolist(), present)]
    if not all(present):
        entries = [
            int(value) if isinstance(value, float) and abs(value) < 2**53 and value % 1 == 0 else value
            for value in entries
        ]
    return read_vector(entries, "A corner of the box")


def _region(make: Any, dim: int, data: tuple[Array, ...], conditions: tuple[Any, ...] = ()) -> GaussPoly:
    """The terms are derived now, so that a refusal comes from the line that caused it."""
    recipe = Recipe(make, dim, (), data, conditions)
    recipe.blocks(recipe.field)
    return GaussPoly(recipe)
