"""Three correlated standard normals in an octant or a box.

As in the plane, the chance is one if the box holds the origin, plus the shadow of each face, with a sign. A section of
a shadow is the face, enlarged. Its chance is smooth in the logarithm of the distance whatever the correlations are,
so the trapezoidal rule sums the sections, and none is negative. A trace holds the planar chance in a loop over the
sections, within a loop over the faces.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.base import State, elementwise
from symlmg.fields.trace import TRACE, Node

from . import normal
from .normal import THIN, Span, maximum, minimum, negative, side, size
from .planar import Pair, box_chance, change_across, legendre

#: Sections lie ``scale * exp(u - exp(-u))`` behind a face, for ``u`` from ``FIRST`` in steps of ``STEP``.
FIRST, STEP, MOST_SECTIONS = -3.4, 0.15, 150
#: The sum ends where the squared distance has grown by this much.
REACH = 72.0
#: Sections that NumPy takes at once, and points.
SECTIONS, POINTS = 75, 64
#: Each face is moved by its own multiple of rounding, so that none holds the origin or lies in another.
NUDGES = (1.0, 2.3, 3.7)


def octant_chance(spans: Sequence[Span], rhos: Sequence[Any], field: Field) -> Array:
    """The chance that each of three standard normals is in its span, in floats or a trace.

    The correlations are those of (0, 1), (0, 2) and (1, 2).
    """
    far = normal.furthest(field)
    if all(span.high is None for span in spans):
        numbers = [span.low for span in spans]
    else:
        numbers = [x for span in spans for x in (span if span.high is not None else (span.low, far, far))]
    # Each variable gets the correlation of the other two, so that all turn together.
    numbers += list(rhos)[::-1]
    if field is not FLOAT:
        return elementwise(_traced, *numbers)
    table = np.stack(np.broadcast_arrays(*numbers))
    flat = table.reshape(len(numbers), -1, 1)
    pieces = [_chance(flat[:, first : first + POINTS], FLOAT) for first in range(0, flat.shape[1], POINTS)]
    return np.concatenate(pieces or [flat[0]]).reshape(table.shape[1:])


def _traced(*numbers: Any) -> Any:
    if not any(type(number) is Node for number in numbers):
        return _chance(np.reshape(numbers, (-1, 1, 1)), FLOAT).item()
    return np.asarray(_chance(np.array(numbers, dtype=object), TRACE)).item()


def _unpacked(numbers: Array) -> tuple[list[Span], Array]:
    each = len(numbers) // 3 - 1
    return [Span(*numbers[i * each : (i + 1) * each]) for i in range(3)], numbers[-3:]


def _packed(spans: Sequence[Span], rhos: Sequence[Any] | Array, field: Field) -> Array:
    entries = [*(x for span in spans for x in span if x is not None), *rhos]
    return np.stack([np.asarray(entry, dtype=field.dtype) for entry in entries])


def _turned(numbers: Array) -> Array:
    """The second variable comes first."""
    each = len(numbers) // 3 - 1
    return np.concatenate([np.roll(numbers[:-3], -each, axis=0), np.roll(numbers[-3:], -1, axis=0)])


def _mirrored(numbers: Array, field: Field) -> Array:
    """The first variable changes its sign."""
    (first, *others), rhos = _unpacked(numbers)
    return _packed([Span(-first.high, -first.low, first.width), *others], [rhos[0], -rhos[1], -rhos[2]], field)


def _repeated(name: str, count: int, state: State, body: Callable[..., Any], numbers: Array, field: Field) -> State:
    if field is FLOAT:
        return field.iterate(name, count, state, body)
    return TRACE.iterate(name, count, state, body, near=list(numbers))


def _chance(numbers: Array, field: Field) -> Any:
    spans, rhos = _unpacked(numbers)
    is_box, zero = spans[0].high is not None, field.zeros(numbers.shape[1:])
    spans = [_nudged(span, nudge, field) for span, nudge in zip(spans, NUDGES)]
    inside = math.prod(negative(span.low, field) - (negative(span.high, field) if is_box else 0) for span in spans)

    def face(total: Any, numbers: Array) -> tuple[State, bool]:
        total = total + _shadow(numbers, field)
        # After three faces, every variable has changed its sign, and the other three come.
        return (total, _turned(_mirrored(numbers, field) if is_box else numbers)), False

    total, _ = _repeated("face", 6 if is_box else 3, (zero, _packed(spans, rhos, field)), face, numbers, field)
    chance = minimum(maximum(inside + total, 0.0, field), 1.0, field)
    return _with_thin_side(chance, numbers, field) if is_box else chance


def _nudged(span: Span, nudge: float, field: Field) -> Span:
    low, high = (None if end is None else end + (size(end, field) * 4e-16 + 1e-18) * nudge for end in span[:2])
    return Span(low, high, span.width)


def _given_first(numbers: Array, field: Field) -> tuple[Pair, Pair, Pair]:
    """The first variable's pairs with the other two, and their own pair once it is known."""
    rhos = numbers[-3:]
    second, third = Pair.of(rhos[2], field), Pair.of(rhos[1], field)
    both = second.spare * third.spare
    return second, third, Pair.of((rhos[0] - second.rho * third.rho) * field.reciprocal(np.asarray(both)), field)


def _shadow(numbers: Array, field: Field) -> Any:
    """The chance behind the lower face of the first variable, negative if the origin is on its inner side."""
    (first, *others), _ = _unpacked(numbers)
    *pairs, rest = _given_first(numbers, field)
    height = size(first.low, field)
    scale = maximum(height * 0.01, 1e-7, field)
    count = SECTIONS if field is FLOAT else 1

    def sections(total: Any, start: Any) -> tuple[State, Any]:
        u = start + STEP * np.arange(count)
        fade = field.exp(-u)
        depth = scale * field.exp(u - fade)
        growth, enlarged = 1 + depth / height, []
        for span, pair in zip(others, pairs):
            offsets = [end - pair.rho * first.low for end in span[:2] if end is not None]
            parts = offsets if span.high is None else [*offsets, span.width]
            enlarged.append(Span(*(normal.standardised(part * growth, pair.spare, field) for part in parts)))
        wanted = field.less(depth * (depth + 2 * height), REACH)
        weights = field.where(wanted, normal.density(height + depth, field) * depth * (1 + fade) * STEP, 0.0)
        found = (weights * box_chance(enlarged[0], enlarged[1], rest, field)).sum(axis=-1, keepdims=field is FLOAT)
        return (total + found, start + STEP * count), field.less(REACH, depth * (depth + 2 * height))[..., -1]

    state = (field.zeros(numbers.shape[1:]), FIRST)
    return side(first.low, field) * _repeated("section", MOST_SECTIONS // count, state, sections, numbers, field)[0]


def _with_thin_side(chance: Any, numbers: Array, field: Field) -> Any:
    """Opposite faces that are close would cancel, so the sections between them are summed instead."""
    least, thinnest = None, numbers
    for _ in range(3):
        (first, *others), _ = _unpacked(numbers)
        change = change_across(first, list(zip(others, _given_first(numbers, field))), field)
        thinnest = numbers if least is None else field.where(field.less(change, least), numbers, thinnest)
        least, numbers = change if least is None else minimum(least, change, field), _turned(numbers)
    is_thin = field.less(least, THIN)
    if field is FLOAT and not is_thin.any():
        return chance
    (first, second, third), _ = _unpacked(thinnest)
    with_second, with_third, rest = _given_first(thinnest, field)

    def section(total: Any, nodes: Array, weights: Array) -> tuple[State, bool]:
        x = first.low + first.width * nodes[0]
        inner = box_chance(with_second.given(x, second, field), with_third.given(x, third, field), rest, field)
        return (total + normal.density(x, field) * inner * weights[0], np.roll(nodes, 1), np.roll(weights, 1)), False

    total = _repeated("section", 3, (field.zeros(numbers.shape[1:]), *legendre(3)), section, numbers, field)[0]
    return field.where(is_thin, first.width * total, chance)
