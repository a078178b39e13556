"""Triangles that follow the outlines of several polygons at once, found in whole numbers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from symlmg.fields import Array

from .triangulation import doubled_area

Point = tuple[Any, Any]
Segment = tuple[Point, Point]
Triangle = tuple[Point, Point, Point]


def overlay(outlines: Sequence[Array], signs: Sequence[int]) -> tuple[list[Any], list[int]]:
    """Anticlockwise triangles on which a signed sum of rational polygons is not zero, and its value on each."""
    rings = [[(Fraction(x), Fraction(y)) for x, y in outline] for outline in outlines]
    unit = math.lcm(*(value.denominator for ring in rings for point in ring for value in point))
    whole = [[(int(x * unit), int(y * unit)) for x, y in ring] for ring in rings]
    borders = [[(a, b) for a, b in itertools.pairwise([*ring, ring[0]]) if a != b] for ring in whole]
    edges = [edge for border in borders for edge in border]
    crossings = (_crossing(*pair) for pair in itertools.combinations(edges, 2) if _cross(*pair))
    points = sorted({*(a for a, _ in edges), *crossings})
    segments = [part for edge in edges for part in itertools.pairwise(p for p in points if _is_on(edge, p))]
    corners, counts = [], []
    for triangle in _triangles(points, segments):
        x, y = (Fraction(sum(values), 3) for values in zip(*triangle))
        if count := sum(sign * _holds(border, (x, y)) for sign, border in zip(signs, borders)):
            corners.append([[Fraction(value, unit) for value in corner] for corner in triangle])
            counts.append(count)
    return corners, counts


def _cross(first: Segment, second: Segment) -> bool:
    if max(first) <= min(second) or max(second) <= min(first):
        return False
    (a, b), (c, d) = first, second
    return bool(doubled_area(a, b, c) * doubled_area(a, b, d) < 0 and doubled_area(c, d, a) * doubled_area(c, d, b) < 0)


def _crossing(first: Segment, second: Segment) -> Point:
    (a, b), (before, after) = first, (doubled_area(*second, end) for end in first)
    share = Fraction(before, before - after)
    return a[0] + share * (b[0] - a[0]), a[1] + share * (b[1] - a[1])


def _is_on(edge: Segment, point: Point) -> bool:
    return min(edge) <= point <= max(edge) and not doubled_area(*edge, point)


def _holds(border: list[Segment], point: Point) -> int:
    """One if an odd number of edges pass below a point that is on none of them."""
    passing = (sorted(edge) for edge in border if min(edge)[0] <= point[0] < max(edge)[0])
    return sum(doubled_area(a, b, point) > 0 for a, b in passing) % 2


def _triangles(points: list[Point], segments: list[Segment]) -> Iterator[Triangle]:
    """The left of each segment gets the empty triangle with the widest apex, whose sides are segments in turn."""
    pending, done = [*segments, *((b, a) for a, b in segments)], set()

    def is_free(a: Point, b: Point, c: Point) -> bool:
        first, _, last = sorted((a, b, c))
        others = (p for p in points if first < p < last and p not in (a, b, c))
        if any(
            doubled_area(a, b, p) >= 0 and doubled_area(b, c, p) >= 0 and doubled_area(c, a, p) >= 0 for p in others
        ):
            return False
        return not any(_cross((b, c), segment) or _cross((c, a), segment) for segment in segments)

    while pending:
        a, b = edge = pending.pop()
        if edge in done:
            continue
        left = sorted((_cotangent(a, b, c), c) for c in points if doubled_area(a, b, c) > 0)
        if (c := next((c for _, c in left if is_free(a, b, c)), None)) is not None:
            yield a, b, c
            done |= {edge, (b, c), (c, a)}
            segments += [(b, c), (c, a)]
            pending += [(c, b), (a, c)]


def _cotangent(a: Point, b: Point, c: Point) -> Fraction:
    """That of the angle at ``c``."""
    return Fraction((a[0] - c[0]) * (b[0] - c[0]) + (a[1] - c[1]) * (b[1] - c[1]), doubled_area(a, b, c))
