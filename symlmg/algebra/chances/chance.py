"""The chance that one, two or three jointly Gaussian forms each lie in a span, in any field that rounds."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.base import elementwise

from . import normal
from .normal import Span
from .planar import Pair, box_chance, triangle_chance, triangle_pairs
from .spatial import octant_chance

#: Multiprecision has no rule for thin spans, whose tails cancel. It carries this many more digits instead.
SPARE_DIGITS = 30


def chance(spans: Sequence[Span], covariance: Array, field: Field, *, triangle: bool = False) -> Array:
    """``P(low_i < e_i < high_i for all i)`` for ``e ~ N(0, covariance)``, whose last two axes are the matrix.

    A form with no variance counts half on its edge. With ``triangle``, the three forms have lower ends only and
    enclose a triangle, and each span's width is the form's value at the opposite vertex.
    """
    if not spans:
        return field.ones(covariance.shape[:-2])
    if field is FLOAT and not covariance.any():
        return math.prod(normal.hard_chance(span) for span in spans) * np.ones(covariance.shape[:-2])
    deviations = [normal.deviation_of(covariance[..., i, i], field) for i in range(len(spans))]
    spans = [span.moved(field.zero, deviation, field) for span, deviation in zip(spans, deviations)]
    inverses = [field.reciprocal(deviation) for deviation in deviations] if len(spans) > 1 else []
    rhos = [covariance[..., i, j] * inverses[i] * inverses[j] for i, j in itertools.combinations(range(len(spans)), 2)]
    if triangle and field.overflows:
        return triangle_chance(spans, triangle_pairs(rhos, deviations, field), field)
    if field.overflows:
        return standard_chance(spans, rhos, field, triangle=triangle)
    return precise_chance(spans, rhos, field, triangle=triangle)


def standard_chance(spans: Sequence[Span], rhos: Sequence[Any], field: Field, *, triangle: bool = False) -> Array:
    """The same for standard normals, with the correlations of (0, 1), (0, 2) and (1, 2)."""
    if len(spans) == 1:
        return normal.span_chance(spans[0], field)
    if len(spans) == 2:
        return box_chance(spans[0], spans[1], Pair.of(rhos[0], field), field)
    if triangle:
        return triangle_chance(spans, [Pair.of(rho, field) for rho in rhos], field)
    return octant_chance(spans, rhos, field)


def precise_chance(spans: Sequence[Span], rhos: Sequence[Any], field: Any, *, triangle: bool = False) -> Array:
    from symlmg.fields.multiprecision import with_digits

    from .precise import precise_octant_chance

    if len(spans) == 3 and not triangle:

        def one(*numbers: Any) -> Any:
            return precise_octant_chance([Span(*numbers[i : i + 2]) for i in (0, 2, 4)], numbers[6:], field)

        return elementwise(one, *(end for span in spans for end in span[:2]), *rhos)
    fine = with_digits(field.digits + SPARE_DIGITS)

    def finer(span: Span) -> Span:
        low = fine.array(span.low)
        if span.high is None:
            return Span(low)
        is_thin = np.less(span.width * (1 + abs(span.low)), 1)
        return Span(low, np.where(is_thin, low + fine.array(span.width), fine.array(span.high)))

    rhos = [fine.array(Pair.of(rho, field).rho) for rho in rhos]
    return field.array(standard_chance([finer(span) for span in spans], rhos, fine, triangle=triangle))
