"""Cutting a simple polygon into triangles, exactly, so that no rounding decides which side a vertex is on."""

import itertools
from functools import cache
from typing import Any, NamedTuple

import sympy

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.exact import EXACT
from symlmg.fields.ratio import Ratio

Corners = tuple[int, int, int]
Vertex = Array | tuple[Any, ...]


class _UndecidedError(Exception):
    """Symbols leave a sign open."""


class Tiling(NamedTuple):
    """Triangles, by their vertices' indices, whose indicators add up to the polygon's, each with its weight."""

    triangles: list[Corners]
    #: None if the triangles do not overlap, and all run anticlockwise.
    weights: list[Any] | None = None
    conditions: tuple[Any, ...] = ()


def doubled_area(a: Vertex, b: Vertex, c: Vertex) -> Any:
    """Positive for a triangle that runs anticlockwise."""
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])


def _sign(value: Any) -> int:
    sign = EXACT.sign(value)
    if sign is None and isinstance(value, Ratio) and any(atom.has(sympy.sin, sympy.cos) for atom in value.atoms()):
        sign = EXACT.sign(EXACT.element(sympy.trigsimp(EXACT.to_sympy(value))))
    if sign is None:
        raise _UndecidedError
    return sign


def tiling(points: Array) -> Tiling:
    """For exact points (count, 2). A vertex may repeat the one before it, as the last often does the first."""
    ring = _distinct(points)
    if len(ring) < 3:
        raise InputError(f"vertices has {len(ring)} different points in a row; give at least three.")
    try:
        return Tiling(_Outline(points, ring).triangles())
    except _UndecidedError:
        return _signed_fan(points, ring)


def hull_and_pockets(points: Array) -> tuple[list[int], list[Corners]] | None:
    """A polygon's convex hull, anticlockwise, and triangles that fill it up; None if symbols decide them."""
    try:
        outline = _Outline(points, _distinct(points))
        pockets = outline.pockets()
    except _UndecidedError:
        return None
    return outline.ring, pockets


def _distinct(points: Array) -> list[int]:
    return [i for i in range(len(points)) if (points[i] != points[(i + 1) % len(points)]).any()]


class _Outline:
    def __init__(self, points: Array, ring: list[int]) -> None:
        self.points, self.ring = [tuple(point) for point in points], ring
        self.turn = cache(self._turn)

    def _turn(self, *corners: int) -> int:
        return _sign(doubled_area(*(self.points[i] for i in corners)))

    def corners(self, place: int) -> Corners:
        return self.ring[place - 1], self.ring[place], self.ring[(place + 1) % len(self.ring)]

    def is_between(self, a: int, b: int, c: int) -> bool:
        """Whether vertex ``b`` lies on the segment from ``a`` to ``c``."""
        p, q, r = (self.points[i] for i in (a, b, c))
        return not self.turn(a, c, b) and _sign((p[0] - q[0]) * (r[0] - q[0]) + (p[1] - q[1]) * (r[1] - q[1])) <= 0

    def check_simple(self) -> None:
        edges = list(zip(self.ring, [*self.ring[1:], self.ring[0]]))
        for (a, b), (c, d) in itertools.combinations(edges, 2):
            ends = [(a, c, b), (a, d, b), (c, a, d), (c, b, d)]
            touch = any(self.is_between(*triple) for triple in ends if len(set(triple)) == 3)
            if touch or (self.turn(a, b, c) * self.turn(a, b, d) < 0 and self.turn(c, d, a) * self.turn(c, d, b) < 0):
                raise InputError(
                    f"The polygon crosses or touches itself: the edges that start at vertices {a} and {c} meet. "
                    "List the vertices in order around the outline, or add up several polygons."
                )

    def straighten(self) -> None:
        self.ring = [self.ring[place] for place in range(len(self.ring)) if self.turn(*self.corners(place))]

    def turn_anticlockwise(self) -> None:
        self.straighten()
        first, *others = (self.points[i] for i in self.ring)
        if _sign(sum(doubled_area(first, b, c) for b, c in itertools.pairwise(others))) < 0:
            self.ring.reverse()

    def is_ear(self, a: int, b: int, c: int) -> bool:
        """Whether the triangle runs anticlockwise, and holds no other vertex."""
        others = (i for i in self.ring if i not in (a, b, c))
        inside = (min(self.turn(c, a, i), self.turn(a, b, i), self.turn(b, c, i)) >= 0 for i in others)
        return self.turn(a, b, c) > 0 and not any(inside)

    def pockets(self) -> list[Corners]:
        """Dents are filled until the ring is convex."""
        self.turn_anticlockwise()
        found: list[Corners] = []
        while True:
            dents = ((c, b, a) for a, b, c in map(self.corners, range(len(self.ring))))
            if (dent := next((dent for dent in dents if self.is_ear(*dent)), None)) is None:
                return found
            found.append(dent)
            self.ring.remove(dent[1])
            self.straighten()

    def triangles(self) -> list[Corners]:
        """Ears are cut off all the way round, which keeps the triangles from being needlessly thin."""
        self.check_simple()
        self.turn_anticlockwise()
        found, place = [], 0
        while len(self.ring) > 2:
            place %= len(self.ring)
            if self.is_ear(*self.corners(place)):
                found.append(self.corners(place))
                del self.ring[place]
            place += 1
        return found


def _signed_fan(points: Array, ring: list[int]) -> Tiling:
    """Where symbols decide the shape, triangles about one vertex count with the signs of their areas."""

    def area(*corners: int) -> Any:
        return EXACT.to_sympy(doubled_area(*points[list(corners)]))

    fan = [(ring[0], b, c) for b, c in itertools.pairwise(ring[1:]) if area(ring[0], b, c) != 0]
    whole = sympy.sign(sum(area(*corners) for corners in fan))
    weights = [EXACT.element(whole * sympy.sign(area(*corners)) if len(fan) > 1 else 1) for corners in fan]
    conditions = []
    for (a, b), (c, d) in itertools.combinations(zip(ring, [*ring[1:], ring[0]]), 2):
        if len({a, b, c, d}) == 4:
            conditions.append(sympy.Max(area(a, b, c) * area(a, b, d), area(c, d, a) * area(c, d, b)) >= 0)
    if sympy.false in conditions:
        raise InputError("The polygon crosses itself; list the vertices in order around the outline.")
    return Tiling(fan, weights, tuple(condition for condition in conditions if condition != sympy.true))
