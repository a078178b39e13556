"""Pieces, touches and clearances, against points along each segment."""

import numpy as np
import pytest
from scipy.stats import norm

import symlmg as sl
from symlmg.fields import FLOAT
from symlmg.planning.risk.clearance import ROUNDED, clearance, hazard, touching
from symlmg.planning.risk.detours import detours
from symlmg.planning.risk.obstacles import Obstacles
from symlmg.planning.risk.pieces import convex_pieces

SQUARE, STRIP = sl.box([0, 0], [2, 2]), sl.box([1, -1], [3, 1])
HOOK = sl.polygon([[0, 0], [3, 0], [3, 3], [2, 3], [2, 1], [0, 1]])
REGIONS = {
    "hook": HOOK,
    "outside": 1 - HOOK,
    "product": SQUARE * sl.halfspace([1, 1], 2),
    "overlapping": SQUARE + STRIP,
    "inclusion and exclusion": SQUARE + STRIP - SQUARE * STRIP,
    "outside of two": 1 - SQUARE - STRIP,
    "ring": sl.box([-1, -1], [3, 3]) - SQUARE,
}


def gaps_at(gaps, points):
    return gaps[:, :1] + gaps[:, 1:] @ points.T


@pytest.mark.parametrize("name", REGIONS)
def test_pieces_cover_where_a_region_is_positive(name):
    points = np.random.default_rng(0).uniform(-2, 4, (2000, 2))
    inside = [(gaps_at(piece.gaps, points) < 0).all(axis=0) for piece in convex_pieces(REGIONS[name], name)]
    assert (np.any(inside, axis=0) == (REGIONS[name](points) > 0.5)).all()


def test_touches_and_clearances_of_segments():
    rng, cov = np.random.default_rng(1), np.array([[0.5, 0.2], [0.2, 0.3]])
    corners = np.array([[0, 0], [2, 0.3], [2.2, 1.5], [0.4, 1.1]])
    (piece,) = convex_pieces(region := sl.polygon(corners), "region")
    first, last = rng.uniform(-2, 4, (2, 300, 2))
    ends, slopes = (gaps_at(piece.gaps, first), gaps_at(piece.gaps, last)), piece.gaps[:, 1:]
    hit = region(np.linspace(first, last, 2000)).any(axis=0)
    assert (touching(*ends) == hit).all()

    found = clearance(*ends, (slopes @ cov @ slopes.T)[..., None], FLOAT).deviations
    white = np.linalg.cholesky(np.linalg.inv(cov))
    edge = np.linspace(corners, np.roll(corners, 1, axis=0), 100).reshape(-1, 2) @ white
    distances = np.array(
        [np.linalg.norm(np.linspace(a, b, 200)[:, None] @ white - edge, axis=2).min() for a, b in zip(first, last)]
    )
    assert (abs(found - distances)[~hit] < ROUNDED + 0.03).all()
    assert (found[hit] < ROUNDED).all()


def test_hazard_is_the_logarithm_of_the_chance_of_keeping_clear():
    z = np.array([-5, -1, 0, 2, 4.5, 9])
    value, fall, curvature = hazard(z, FLOAT)
    assert np.allclose(value, -norm.logcdf(z), rtol=1e-9, atol=0)
    assert np.allclose(fall, norm.pdf(z) / norm.cdf(z), rtol=1e-9, atol=0)
    assert np.allclose(curvature, (hazard(z - 1e-6, FLOAT)[1] - hazard(z + 1e-6, FLOAT)[1]) / 2e-6, rtol=1e-5, atol=0)


def test_a_region_that_jumps_past_a_point_touches_it():
    track = tuple(sl.box([-1, y], [1, y + 0.01]) for y in (-5, 5))
    points = np.array([[[0.0, 2.0], [0.0, 0.0]]] * 2)
    assert Obstacles({"avoid[0]": track}, 1, 2).touched(points, np.zeros((0, 2, 2))).tolist() == [True, False]


@pytest.mark.parametrize("angle", [0.2, 1.2])
def test_a_beam_that_turns_touches_all_that_it_sweeps(angle):
    beam, pivot = np.array([-0.001j, 3 - 0.001j, 3 + 0.001j, 0.001j]), 40 - 7j
    track = tuple(sl.polygon((pivot + beam * np.exp(1j * a)).view(float).reshape(4, 2)) for a in (0, angle))
    first, last = np.random.default_rng(0).uniform(0.2, 2, (2, 400, 2)).view(complex)[..., 0] - 1j
    bearings = np.angle(np.linspace(first, last, 200)) - np.linspace(0, angle, 200)[:, None]
    swept, is_plain = (
        bearings.min(axis=0) * bearings.max(axis=0),
        abs(np.array([bearings.min(0), bearings.max(0)])) > 0.01,
    )
    points = (pivot + np.array([first, last]))[..., None].view(float).swapaxes(1, 2)
    touched = Obstacles({"beam": track}, 1, 2).touched(points, np.zeros((0, 2, 400)))
    assert (touched == (swept < 0))[is_plain.all(axis=0)].all()


def test_a_trip_out_and_back_takes_the_doorway_twice():
    obstacles = Obstacles({"wall": (sl.box([0, -50], [0.1, 2]) + sl.box([0, 2.3], [0.1, 50]),)}, 80, 2)
    path = np.outer(3 - abs(np.linspace(-6, 6, 81)), [1, 0])
    way = detours(obstacles.gaps[:, 0], path, np.zeros(2), 4, np.random.default_rng(0))[0]
    assert np.allclose(way[[0, 40, 80]], path[[0, 40, 80]])
    assert (way[abs(way[:, 0]) < 0.2, 1] > 1.7).all()
