"""Half-spaces, boxes and polygons: functions that are one inside and zero outside."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from symlmg.errors import InputError, LimitError
from symlmg.fields import Array, Field, Kind, exact_field, kind_of
from symlmg.inputs.reading import read_array, read_count, read_scalar, read_vector
from symlmg.inputs.types import Numbers, Scalar

from .canonical import merge
from .constructors import Axes, read_axes
from .factors.gates.gate import Gate
from .gausspoly import GaussPoly
from .recipes import Recipe
from .step import check_finite
from .terms import Block, Blocks, ones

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
    return _region(partial(_halfspace, axes=axes, dim=dim), dim, data)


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
    make = partial(_box, sides=sides, axes=axes, dim=dim)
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
    region = _region(partial(_polygon, axes=axes, dim=dim), dim, data, conditions)
    region.recipe.outside = Recipe(partial(_outside_polygon, axes=axes, dim=dim), dim, (), data, conditions)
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


def _variance(softness: Array, field: Field) -> Array:
    deviation = field.array(softness.reshape(1))
    if field.sign(deviation[0]) == -1:
        raise InputError(f"softness is {softness}; give a standard deviation, or zero for a hard edge.")
    return deviation * deviation


def _forms(constants: Array, slopes: Array, axes: Sequence[int], dim: int, field: Field) -> Array:
    forms = field.zeros((*constants.shape, 1 + dim))
    forms[..., 0], forms[..., [1 + axis for axis in axes]] = constants, slopes
    return forms


def _finished(block: Block, field: Field) -> Blocks:
    check_finite(block)
    return merge([block], field)


def _halfspace(field: Field, normal: Array, offset: Array, softness: Array, *, axes: Sequence[int], dim: int) -> Blocks:
    slopes, variance = field.array(normal), _variance(softness, field)
    if not (slopes != 0).any():
        raise InputError("normal is zero, so it has no sides; give the direction that points into the half-space.")
    blur = variance * (slopes @ slopes) if variance[0] != 0 else variance
    forms = _forms(-field.array(offset.reshape(1, 1)), slopes, axes, dim, field)
    return _finished(Gate.of(forms, blur.reshape(1, 1, 1)).alone(field), field)


def _box(
    field: Field, low: Array, high: Array, softness: Array, *, sides: Sequence[Any], axes: Sequence[int], dim: int
) -> Blocks:
    blur, gates, is_empty = _variance(softness, field).reshape(1, 1, 1), [], False
    for axis, (has_low, has_high), lower, upper in zip(axes, sides, field.array(low), field.array(high)):
        form = _forms(field.zeros((1, 1)), field.ones(1), [axis], dim, field)
        if has_low and has_high:
            if (order := field.sign(upper - lower)) == -1:
                raise InputError(f"low is above high in coordinate {axis}; give the lower corner first.")
            is_empty |= order == 0
            gates.append(Gate.of(form, blur, [np.array([[lower, upper]], dtype=field.dtype)]))
        elif has_low or has_high:
            form[..., 0] = -lower if has_low else -upper
            gates.append(Gate.of(form if has_low else -form, blur))
    return () if is_empty else _finished(ones(1, dim, field).times_factor(*gates), field)


def _polygon(field: Field, vertices: Array, softness: Array, *, axes: Sequence[int], dim: int) -> Blocks:
    from .triangulation import tiling

    points = exact_field().array(vertices)
    triangles, weights, _ = tiling(points)
    return _finished(_triangles(field, points[np.array(triangles)], weights, softness, axes, dim), field)


def _outside_polygon(field: Field, vertices: Array, softness: Array, *, axes: Sequence[int], dim: int) -> Blocks:
    """The pockets, and wedges: a point outside the hull is beyond exactly one edge without being beyond the next."""
    from .triangulation import hull_and_pockets

    points = exact_field().array(vertices)
    if (found := hull_and_pockets(points)) is None:
        inside = _polygon(field, vertices, softness, axes=axes, dim=dim)
        return (ones(1, dim, field), *(block.scaled(-field.one) for block in inside))
    hull, pockets = found
    slopes, constants = (np.stack([-part, np.roll(part, -1, axis=0)], axis=1) for part in _edges(points[hull]))
    slopes, constants = _rounded(slopes, field), _rounded(constants, field)
    wedges = Gate.of(_forms(constants, slopes, axes, dim, field), slopes @ slopes.mT * _variance(softness, field))
    filling = [_triangles(field, points[np.array(pockets)], None, softness, axes, dim)] if pockets else []
    return merge([wedges.alone(field), *filling], field)


def _edges(corners: Array) -> tuple[Array, Array]:
    """The slopes and constants of forms that are positive inside anticlockwise rings (..., count, 2)."""
    edges = np.roll(corners, -1, axis=-2) - corners
    slopes = np.stack([-edges[..., 1], edges[..., 0]], axis=-1)
    return slopes, -(slopes * corners).sum(axis=-1)


def _rounded(values: Array, field: Field) -> Array:
    return values if field is exact_field() else field.array(exact_field().restore(values))


def _triangles(
    field: Field, corners: Array, weights: list[Any] | None, softness: Array, axes: Sequence[int], dim: int
) -> Block:
    """Two triangles that share an edge have exactly opposite forms for it, so each point on it counts once."""
    from .triangulation import doubled_area

    (slopes, constants), sums = _edges(corners), doubled_area(*corners.transpose(1, 2, 0))
    if weights is not None:
        slopes, constants, sums = slopes / sums[:, None, None], constants / sums[:, None], exact_field().ones(len(sums))
    slopes, constants, sums = (_rounded(part, field) for part in (slopes, constants, sums))
    blur = slopes @ slopes.mT * _variance(softness, field)
    block = Gate.triangles(_forms(constants, slopes, axes, dim, field), blur, sums).alone(field)
    return block if weights is None else block.scaled(field.array(exact_field().restore(weights)))
