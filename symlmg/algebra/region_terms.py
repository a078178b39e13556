"""The terms of half-spaces, boxes and polygons, in any field."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array, Field, exact_field

from .canonical import merge
from .factors.gates.gate import Gate
from .step import check_finite
from .terms import Block, Blocks, ones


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


def halfspace_terms(
    field: Field, normal: Array, offset: Array, softness: Array, *, axes: Sequence[int], dim: int
) -> Blocks:
    slopes, variance = field.array(normal), _variance(softness, field)
    if not (slopes != 0).any():
        raise InputError("normal is zero, so it has no sides; give the direction that points into the half-space.")
    blur = variance * (slopes @ slopes) if variance[0] != 0 else variance
    forms = _forms(-field.array(offset.reshape(1, 1)), slopes, axes, dim, field)
    return _finished(Gate.of(forms, blur.reshape(1, 1, 1)).alone(field), field)


def box_terms(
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


def polygon_terms(field: Field, vertices: Array, softness: Array, *, axes: Sequence[int], dim: int) -> Blocks:
    from .triangulation import tiling

    points = exact_field().array(vertices)
    triangles, weights, _ = tiling(points)
    return _finished(_triangles(field, points[np.array(triangles)], weights, softness, axes, dim), field)


def overlay_terms(
    field: Field, softness: Array, *outlines: Array, signs: Sequence[int], axes: Sequence[int], dim: int
) -> Blocks:
    """A signed sum of polygons, with no terms where they cancel."""
    from .overlay import overlay

    exact = exact_field()
    corners, counts = overlay([exact.restore(exact.array(outline)) for outline in outlines], signs)
    if not counts:
        return ()
    triangles = _triangles(field, exact.array(corners), None, softness, axes, dim)
    return _finished(triangles.scaled(field.array(counts)), field)


def outside_terms(field: Field, vertices: Array, softness: Array, *, axes: Sequence[int], dim: int) -> Blocks:
    """The pockets, and wedges: a point outside the hull is beyond exactly one edge without being beyond the next."""
    from .triangulation import hull_and_pockets

    points = exact_field().array(vertices)
    if (found := hull_and_pockets(points)) is None:
        inside = polygon_terms(field, vertices, softness, axes=axes, dim=dim)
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
