"""One standard normal variable: its density, its tail and the chance of a span.

Arguments are arrays that broadcast. All fields but the exact one are served; ``formulas.py`` serves that.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from symlmg.codegen.ir.approximations import TAIL_CENTRE, tail_series
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.base import elementwise
from symlmg.fields.trace import Traced

#: A span across which the density changes by less than this is integrated directly, as its two tails would cancel.
THIN = 0.03
#: The field of traces that will run in float32.
SINGLE_TRACE = Traced()


class Span(NamedTuple):
    """``low < Z < high``, where None is no bound. The width is known better than ``high - low`` is."""

    low: Any
    high: Any = None
    width: Any = None

    @property
    def ends(self) -> list[tuple[int, Any]]:
        """Each end, with the sign that the chance of exceeding it has in the chance of the span."""
        return [(1, self.low)] if self.high is None else [(1, self.low), (-1, self.high)]

    def moved(self, shift: Any, deviation: Any, field: Field) -> "Span":
        """The same span for ``(Z - shift) / deviation``."""
        low, high = (None if end is None else standardised(end - shift, deviation, field) for end in self[:2])
        return Span(low, high, None if self.width is None else standardised(self.width, deviation, field))


def furthest(field: Field) -> Any:
    """From this many deviations on, a tail is zero."""
    return 40.0 if field.overflows else field.element(10**9)


def epsilon_of(field: Field) -> Any:
    """The rounding of a field, or of the code that a trace becomes."""
    return float(np.finfo(np.float32).eps) if field is SINGLE_TRACE else field.epsilon or FLOAT.epsilon


def pi_of(field: Field) -> Any:
    return math.pi if field.overflows else field.pi


def minimum(first: Any, second: Any, field: Field) -> Array:
    """NaN in ``first`` is passed on."""
    return field.where(field.less(second, first), second, first)


def maximum(first: Any, second: Any, field: Field) -> Array:
    """NaN in ``first`` is passed on."""
    return field.where(field.less(first, second), second, first)


def negative(x: Any, field: Field) -> Array:
    """One where ``x < 0``, and zero elsewhere."""
    return field.where(field.less(x, field.zero), field.one, field.zero)


def side(x: Any, field: Field) -> Array:
    """Minus one where ``x < 0``, and one elsewhere."""
    return field.where(field.less(x, field.zero), -field.one, field.one)


def size(x: Any, field: Field) -> Array:
    """``abs(x)``, whose slope at zero is one, so that formulas in ``side`` and ``size`` can be differentiated there."""
    return field.where(field.less(x, field.zero), -x, x)


def clipped(x: Any, field: Field) -> Array:
    far = furthest(field)
    return maximum(minimum(x, far, field), -far, field)


def patched(condition: Any, function: Callable[..., Any], arguments: tuple[Any, ...], rest: Any, field: Field) -> Any:
    """``function(*arguments)`` where a condition holds, and ``rest`` elsewhere. Only a trace works out both."""
    if field.name == "trace":
        return field.where(condition, function(*arguments), rest)
    if not np.any(condition):
        return rest
    chosen, result, *whole = np.broadcast_arrays(condition, rest, *arguments)
    result = np.array(result, dtype=field.dtype)
    result[chosen] = function(*(argument[chosen] for argument in whole))
    return result


def deviation_of(variance: Any, field: Field) -> Array:
    """The root of a variance, which rounding may have made negative."""
    positive = field.less(field.zero, variance)
    return field.where(positive, field.sqrt(field.where(positive, variance, field.one)), field.zero)


def standardised(x: Any, deviation: Any, field: Field) -> Array:
    """``x / deviation``, no further than ``furthest``. With no deviation, zero stays zero, so an edge counts half."""
    positive = field.less(field.zero, deviation)
    far = furthest(field)
    limit = field.where(field.less(x, field.zero), -far, field.where(field.less(field.zero, x), far, x))
    return clipped(field.where(positive, x * (1 / field.where(positive, deviation, field.one)), limit), field)


def density(x: Any, field: Field) -> Array:
    """The standard normal density."""
    value = field.decay(x * x / -2) * (1 / field.sqrt(2 * pi_of(field)))
    return value if field.overflows else field.where(abs(x) < furthest(field), value, field.zero)


def small_tail(x: Any, field: Field) -> Array:
    """``P(Z > x)`` less the one that it is near for ``x < 0``, so that it is small on both sides."""
    distance = minimum(size(x, field), furthest(field), field)
    if not field.overflows:
        tail = elementwise(field.zero.context.ncdf, -distance)
        return side(x, field) * field.where(distance < furthest(field), tail, field.zero)
    inverse = 1 / (distance + TAIL_CENTRE)
    t = 1 - 2 * TAIL_CENTRE * inverse
    if field is FLOAT and t.size < 200:
        series = np.vander(t.ravel(), len(tail_series()), increasing=True).dot(tail_series()).reshape(t.shape)
    else:
        series = horner(tail_series(), t)
    tail = series * inverse * field.decay(distance * distance / -2)
    # A half at zero is exact, and its slope is that of the density.
    centre = 0.5 - distance * (1 / math.sqrt(2 * math.pi))
    return side(x, field) * field.where(field.less(1e-9, distance), tail, centre)


def horner(coefficients: list[Any], x: Any) -> Any:
    value = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def tail(x: Any, field: Field) -> Array:
    """``P(Z > x)``."""
    return negative(x, field) + small_tail(x, field)


def hard_chance(span: Span) -> Array:
    """Whether zero is in a span, in floats. An end counts half."""
    steps = [np.heaviside(-end, 0.5) for _, end in span.ends]
    return steps[0] if span.high is None else steps[0] - steps[1]


def span_chance(span: Span, field: Field) -> Array:
    """``P(low < Z < high)``."""
    low, high, width = span
    if high is None:
        return tail(low, field)
    chance = (negative(low, field) - negative(high, field)) + (small_tail(low, field) - small_tail(high, field))
    if not field.overflows:
        return chance

    def directly(low: Any, width: Any) -> Any:
        middle = low + width / 2
        square, thin = middle * middle, width * width
        bend = (square - 1) * (1 / 24) + thin * ((square - 6) * square + 3) * (1 / 1920)
        return width * density(middle, field) * (1 + thin * bend)

    return patched(field.less(width * (1 + size(low, field)), THIN), directly, (low, width), chance, field)
