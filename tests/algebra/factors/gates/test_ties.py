"""Noise that meets several edges at once, against quadrature and against the same function with fewer edges."""

import runpy

import numpy as np
import pytest
import sympy
from sympy import Heaviside, Max

import symlmg as sl

from .test_gates import NOTCHED, in_pieces

x, y = sympy.symbols("x y", real=True)
read = sl.GaussPoly.from_sympy
WEIGHT = read((1 + x + 2 * y) ** 2, [x, y])


def along_line(function, mean, direction, ends):
    """The average over ``mean + direction * N(0, 1)``, where the function is smooth between the ends."""
    steps, weights = in_pieces([-12, *ends, 12])
    return weights * np.exp(-(steps**2) / 2) @ function(mean + np.outer(steps, direction)) / np.sqrt(2 * np.pi)


@pytest.mark.parametrize(
    "function",
    [read(Max(x, 0) * Max(y, 0), [x, y]), read(Heaviside(x) * Heaviside(-y), [x, y]) * WEIGHT],
    ids=["hinges", "quadrant"],
)
def test_a_correlation_of_one_through_a_vertex(function):
    rng = np.random.default_rng(0)
    for direction, place in zip(rng.uniform(0.2, 2, (12, 2)), rng.normal(size=12)):
        expected = along_line(function, place * direction, direction, [-place])
        assert function.expect(place * direction, np.outer(direction, direction)) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("direction", [[1, 1], [1, -1], [2, 1]])
@pytest.mark.parametrize("unit", [1, 0.1])
def test_noise_along_a_diagonal_of_a_polygon(direction, unit):
    function = sl.polygon(NOTCHED) * WEIGHT
    rescaled, cov = function.affine(np.eye(2) / unit), np.outer(direction, direction) * unit**2
    for mean in np.array([[0.0, 0], [2, 1], [1, 1]]):
        expected = along_line(function, mean, direction, np.arange(-3, 3.5, 0.5))
        assert rescaled.expect(mean * unit, cov) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("vertex", [(0, 0), (0.1, 0.7)])
def test_three_edges_through_one_point(vertex):
    u, v = x - vertex[0], y - vertex[1]
    quadrant = Heaviside(u) * Heaviside(v) * (1 + u) ** 2 * (2 + v)
    two, three = read(quadrant, [x, y]), read(quadrant * Heaviside(u + 3 * v), [x, y])
    rng = np.random.default_rng(1)
    for root, point in zip(rng.normal(size=(4, 2, 2)), rng.normal(size=(4, 2))):
        found, expected = (f.propagate(cov=root @ root.T).derivatives(point, 2) for f in (three, two))
        for first, second in zip(found, expected):
            assert first == pytest.approx(second, abs=1e-6)


@pytest.mark.parametrize("edges", [2, 3])
def test_float32_exports_break_ties_too(edges, tmp_path):
    direction, quadrant = np.array([0.3, 0.7]), Heaviside(x) * Heaviside(y) * (1 + x) * (2 + y)
    if edges == 2:
        function = read(quadrant, [x, y]).propagate(cov=np.outer(direction, direction))
    else:
        function = read(quadrant * Heaviside(x + 3 * y), [x, y]).propagate(cov=[[0.7, 0.2], [0.2, 1.1]])
    points = np.outer(np.linspace(-2, 2, 41), direction)
    sl.export(function, tmp_path / "tied.py", dtype="float32")
    written = runpy.run_path(str(tmp_path / "tied.py"))
    assert written["value"](points) == pytest.approx(function(points), abs=1e-4)
    assert written["gradient"](points) == pytest.approx(function.gradient(points), abs=1e-4)
