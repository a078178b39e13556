"""Differences of polygons, against their parts and against tails that are known."""

import math
import pickle

import numpy as np
import pytest
import sympy
from scipy.stats import norm

import symlmg as sl

SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
CORNER = [[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]


@pytest.mark.parametrize("scale", [1, -2.5])
def test_a_ring_keeps_its_tails_on_both_sides(scale):
    ring = pickle.loads(pickle.dumps(scale * sl.polygon(9 * SQUARE) - scale * sl.polygon(7 * SQUARE[::-1])))
    near, far = norm.sf(7), norm.sf(9)
    expected = [4 * (near - far) * (1 - near - far), (near - far) + (far - norm.sf(25)) * 2 * near]
    assert ring.expect([[0, 0], [16, 0]], 1) == pytest.approx(scale * np.array(expected), rel=1e-9, abs=0)


def test_polygons_that_cross_touch_and_coincide():
    rng = np.random.default_rng(0)
    points = np.vstack([rng.integers(-2, 7, (40, 2)) / 2, rng.normal(1, 1, (20, 2))])
    for shifts in rng.integers(-1, 2, (4, 2, 2)):
        outlines = CORNER, SQUARE + shifts[0], np.array([[0, 0], [3, 1], [1, 2]]) + shifts[1]
        a, b, c = map(sl.polygon, outlines)
        assert (a - b - c)(points) == pytest.approx(a(points) - b(points) - c(points), abs=1e-12)
    assert (a - sl.polygon(CORNER[::-1])).term_count == 0


def test_an_exact_vertex_counts_by_its_angle():
    found = sl.polygon(CORNER).expect(CORNER, 0, field="exact")
    assert [float(value) for value in found] == pytest.approx([0.25, 0.25, 0.25, 0.75, 0.25, 0.25])
    assert sl.polygon([[0, 0], [1, 0], [0, 1]]).expect([1, 0], 0, field="exact") == sympy.Rational(1, 8)


def test_a_constant_joins_factors_that_leave_the_range_of_floats():
    bump = sl.gaussian(0, cov=1)
    assert (0.5 * bump * 10**400 + 3)(43.0) == pytest.approx(3 + math.exp(400 * math.log(10) - 43**2 / 2) / 2)
    assert (1e308 - 1e308 * sl.polygon(SQUARE))([2.0, 0.5]) == 1e308
