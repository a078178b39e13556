"""Two correlated standard normals in a quadrant, a strip, a box or a triangle.

In coordinates that make them independent, a polygon's chance is one if it holds the origin, plus the shadow that each
edge casts away from the origin, with a sign. A shadow is a tail, if the edge passes the foot of its perpendicular, and
a part for each end that is no larger than the density there. The tails are counted before they are added, so nothing
much larger than the result is ever subtracted, unless the polygon is thin; then it is integrated directly.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.base import elementwise
from symlmg.fields.trace import call

from . import normal
from .normal import THIN, Span, clipped, maximum, minimum, negative, patched, side, size

#: An edge this many deviations inside a span does not change its chance.
UNSEEN = 9.0
#: A triangle across which the density changes by less than this is integrated directly.
SMALL = 0.2
#: In floats, a vertex within this squared radius is near.
NEAR = 6.0


class Rule(NamedTuple):
    """How shadows are summed to the precision of a field."""

    #: For the weight ``exp(-node / 2)``, where a node is how much the squared radius has grown.
    nodes: Array
    weights: Array
    #: Within this squared radius, a power series takes over.
    near: Any
    #: That of ``(1 - exp(-square / 2)) / square``.
    series: list[Any]


@cache
def legendre(count: int) -> tuple[Array, Array]:
    """Gauss's nodes and weights from zero to one."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


@cache
def _rule(field: Any) -> Rule:
    count = 30 if field.overflows else field.bits // 2
    series = [field.one * (-1) ** n / (2 ** (n + 1) * math.factorial(n + 1)) for n in range(count)]
    if field.overflows:
        short = Polynomial(series).convert(kind=Chebyshev, domain=(0, NEAR)).cutdeg(13).convert(kind=Polynomial)
        return Rule(*_rational_rule(11, 10.0), NEAR, short.coef.tolist())
    from mpmath.calculus.quadrature import GaussLegendre

    pairs = GaussLegendre(field.context).calc_nodes(math.ceil(math.log2(field.bits / 4)), field.bits)
    places, weights = field.array(pairs).T
    near, reach = field.bits // 10, 3 * field.bits // 2
    first, last = field.sqrt(field.array([near, near + 2 * reach]) / 2)
    along = first + (last - first) * (places + 1) / 2
    nodes = along * along - first * first
    return Rule(nodes, weights * along * field.decay(nodes / -2) * (last - first) / 2, near, series)


def _rational_rule(count: int, pole: float) -> tuple[Array, Array]:
    """Gauss's rule for polynomials in ``1 / (node + pole)``, which suit an integrand that falls like a power."""
    places, weights = legendre(200)
    radii = 10 * places
    values, basis = 1 / (radii**2 + pole), np.sqrt(weights * radii * np.exp(-(radii**2) / 2))[:, None]
    for _ in range(count):
        basis = np.linalg.qr(np.column_stack([basis, values * basis[:, -1]]))[0]
    roots, vectors = np.linalg.eigh(basis[:, :count].T @ (values[:, None] * basis[:, :count]))
    return 1 / roots - pole, vectors[0] ** 2


class Pair(NamedTuple):
    """The correlation of two standard normals, and the deviation of each given the other."""

    rho: Any
    spare: Any

    @classmethod
    def of(cls, rho: Any, field: Field) -> "Pair":
        """A correlation that is within rounding of one, or past it, is one."""
        gap = 1 - size(rho, field)
        parallel = field.less(gap, 8 * normal.epsilon_of(field))
        spare = field.sqrt(field.where(parallel, field.one, gap * (2 - gap)))
        return cls(field.where(parallel, side(rho, field), rho), field.where(parallel, field.zero, spare))

    def position(self, own: Any, other: Any, field: Field) -> Array:
        """Where on the line ``X = own`` the line ``Y = other`` crosses it, from the foot of its perpendicular."""
        sign = side(self.rho, field)
        return normal.standardised((other - sign * own) + own * (sign * self.gap(field)), self.spare, field)

    def gap(self, field: Field) -> Array:
        """``1 - abs(rho)``, with all its digits."""
        return self.spare * self.spare / (1 + size(self.rho, field))

    def given(self, own: Any, span: Span, field: Field) -> Span:
        """A span of ``Y``, as one of a standard normal once ``X = own``."""
        return span.moved(self.rho * own, self.spare, field)


class Quadrant(NamedTuple):
    """``P(X > a, Y > b) = whole + first small_tail(a) + second small_tail(b) + rest``, the first three in halves."""

    whole: Any
    first: Any
    second: Any
    rest: Any


def _shadow(height: Any, start: Any, square: Any, field: Field) -> Any:
    """``2 pi`` times the chance behind the part of a line past ``start``, with the signs of both arguments.

    This is Owen's ``T`` less its limit. Exchanging the arguments gives the rest of a right-angled quadrant, so the
    quadrature only ever starts from the larger. Their squares add up to ``square``.
    """
    rule, is_folded = _rule(field), field.less(size(start, field), size(height, field))
    short, long = field.where(is_folded, start, height), field.where(is_folded, height, start)
    radii = np.asarray(square)[..., None] + rule.nodes
    total = (rule.weights / (radii * field.sqrt(np.asarray(long * long)[..., None] + rule.nodes))).sum(axis=-1)
    direct = side(long, field) * short * total * field.decay(square / -2)
    if not field.overflows:
        direct = field.where(abs(long) < normal.furthest(field), direct, field.zero)
    both = normal.small_tail(height, field) * normal.small_tail(start, field) * (2 * normal.pi_of(field))
    return field.where(is_folded, both - direct, direct)


def _wedge(height: Any, length: Any, square: Any, field: Field) -> Any:
    """``2 pi`` times the chance of the right triangle with these legs, whose far vertex is at this squared radius.

    Along the far leg, the mean of ``radius^2n`` is ``(square^n + 2 n height^2 (the one before)) / (2 n + 1)``.
    """
    leg, inner, total = height * height, field.zero, field.zero
    for coefficient, ratio in _wedge_series(field):
        inner = inner * leg + coefficient
        total = total * (square * ratio) + inner
    return height * length * total


@cache
def _wedge_series(field: Any) -> list[tuple[Any, Any]]:
    """The constants of that recurrence, from the highest power down."""
    found, scale = [], field.one
    for n, coefficient in enumerate(_rule(field).series):
        found.append((coefficient * scale, field.one * (2 * n + 1) / (2 * n + 2)))
        scale = scale * (2 * n + 2) / (2 * n + 3)
    return found[::-1]


def arcsine(pair: Pair, field: Field) -> Any:
    """The arcsine of the correlation."""
    if field is FLOAT:
        return np.arctan2(*pair)
    return elementwise(partial(call, "atan2") if field.overflows else field.zero.context.atan2, *pair)


def quadrant(a: Any, b: Any, pair: Pair, field: Field) -> Quadrant:
    along_a, along_b = pair.position(a, b, field), pair.position(b, a, field)
    # Parallel edges have no vertex, and a position that was clipped does not say how far that is.
    square = maximum(a * a + along_a * along_a, b * b + along_b * along_b, field)
    is_near = field.less(square, _rule(field).near)
    is_far = field.less(field.where(is_near, field.one, field.zero), field.one)

    def far(a: Any, b: Any, along_a: Any, along_b: Any, square: Any) -> Any:
        return _shadow(a, along_a, square, field) + _shadow(b, along_b, square, field)

    def near(a: Any, b: Any, along_a: Any, along_b: Any, square: Any, *both: Any) -> Any:
        return arcsine(Pair(*both), field) + (_wedge(a, along_a, square, field) + _wedge(b, along_b, square, field))

    # A trace works out both, so the series gets harmless numbers where it is not wanted.
    corner = (a, b, along_a, along_b, square)
    angle = patched(is_far, far, corner, field.zero, field)
    angle = patched(is_near, near, (*(field.where(is_near, x, field.zero) for x in corner), *pair), angle, field)
    half, holds_a, holds_b = field.one / 2, negative(a, field), negative(b, field)
    return Quadrant(
        field.where(is_near, (holds_a + holds_b - half) / 2, holds_a * holds_b),
        field.where(is_near, half, negative(along_a, field)),
        field.where(is_near, half, negative(along_b, field)),
        angle * (1 / (2 * normal.pi_of(field))),
    )


def _total(whole: Any, counts: Sequence[Any], ends: Sequence[Any], rest: Any, field: Field) -> Array:
    tails = sum(count * normal.small_tail(end, field) for count, end in zip(counts, ends))
    return minimum(maximum(whole + (tails + rest), field.zero, field), field.one, field)


def box_chance(first: Span, second: Span, pair: Pair, field: Field) -> Array:
    """The chance that each of two standard normals is in its span."""
    rows, columns = first.ends, second.ends
    whole, rest, counts = field.zero, field.zero, [field.zero] * (len(rows) + len(columns))
    for (i, (row_sign, a)), (j, (column_sign, b)) in itertools.product(enumerate(rows), enumerate(columns, len(rows))):
        part = Quadrant(*(row_sign * column_sign * x for x in quadrant(a, b, pair, field)))
        whole, rest = whole + part.whole, rest + part.rest
        counts[i], counts[j] = counts[i] + part.first, counts[j] + part.second
    chance = _total(whole, counts, [end for _, end in rows + columns], rest, field)
    return _with_thin_side(chance, first, second, pair, field) if field.overflows and len(counts) > 2 else chance


def change_across(span: Span, others: Sequence[tuple[Span, Pair]], field: Field) -> Any:
    """About how much the density, times the chance of the other spans, changes across a span, relative to itself."""
    change = span.width * (1 + size(span.low, field))
    for other, pair in others:
        for sign, end in other.ends:
            low, high = (maximum(sign * pair.position(own, end, field), -UNSEEN, field) for own in span[:2])
            change = change + size(high - low, field) * (1 + maximum(low, 0.0, field))
    return change


def _with_thin_side(chance: Any, first: Span, second: Span, pair: Pair, field: Field) -> Any:
    if first.high is None:
        first, second = second, first
    change = change_across(first, [(second, pair)], field)
    if second.high is not None:
        other = change_across(second, [(first, pair)], field)
        swap, change = field.less(other, change), minimum(change, other, field)
        first, second = (
            Span(*(field.where(swap, y, x) for x, y in zip(*both))) for both in ((first, second), (second, first))
        )

    def directly(low: Any, width: Any, rho: Any, spare: Any, *ends: Any) -> Any:
        total = 0.0
        for node, weight in zip(*legendre(3)):
            x = low + width * node
            inner = normal.span_chance(Pair(rho, spare).given(x, Span(*ends), field), field)
            total = total + normal.density(x, field) * inner * weight
        return width * total

    ends = second[:1] if second.high is None else second
    return patched(field.less(change, THIN), directly, (first.low, first.width, *pair, *ends), chance, field)


def triangle_pairs(rhos: Sequence[Any], deviations: Sequence[Any], field: Field) -> list[Pair]:
    """The pairs of three forms with a constant sum. A sharp angle takes its sine from the law of sines."""
    pairs = [Pair.of(rho, field) for rho in rhos]
    widest = maximum(maximum(pairs[0].spare, pairs[1].spare, field), pairs[2].spare, field)
    scale = widest * field.reciprocal(maximum(maximum(deviations[0], deviations[1], field), deviations[2], field))
    found = []
    for (rho, spare), opposite in zip(pairs, deviations[::-1]):
        sine = field.where(field.less(1e-13, opposite * scale), opposite * scale, 0.0)
        found.append(Pair(rho, field.where(field.less(spare, 0.01), sine, spare)))
    return found


def triangle_chance(spans: Sequence[Span], pairs: Sequence[Pair], field: Field) -> Array:
    """The chance of being above three edges that enclose a triangle. Each span's width is the height over its edge.

    The pairs are of edges (0, 1), (0, 2) and (1, 2). No point is below all three edges, which gives the sum.
    """
    ends = [span.low for span in spans]
    whole, rest, counts = 1 - sum(negative(end, field) for end in ends), field.zero, [-field.one] * 3
    for (i, j), pair in zip(itertools.combinations(range(3), 2), pairs):
        part = quadrant(ends[i], ends[j], pair, field)
        whole, rest = whole + part.whole, rest + part.rest
        counts[i], counts[j] = counts[i] + part.first, counts[j] + part.second
    chance = _total(whole, counts, ends, rest, field)
    if not field.overflows:
        return chance

    def directly(a: Any, b: Any, height_a: Any, height_b: Any, rho: Any, spare: Any) -> Any:
        total, inverse = 0.0, 1 / maximum(spare, 1e-9, field)
        for (u, u_weight), (v, v_weight) in itertools.product(zip(*legendre(4)), repeat=2):
            x = a + height_a * u
            y = clipped((b + height_b * ((1 - u) * v) - rho * x) * inverse, field)
            total = total + field.decay((x * x + y * y) / -2) * (u_weight * v_weight * (1 - u))
        return total * height_a * height_b * inverse * (1 / (2 * math.pi))

    radius = size(ends[0], field) + size(pairs[0].position(ends[0], ends[1], field), field)
    is_small = field.less((spans[0].width + spans[1].width) * (1 + radius), SMALL * pairs[0].spare)
    return patched(is_small, directly, (*ends[:2], spans[0].width, spans[1].width, *pairs[0]), chance, field)
