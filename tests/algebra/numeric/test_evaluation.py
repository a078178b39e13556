"""The NumPy path, the compiled path, and the cache between them."""

import tracemalloc

import numpy as np
import pytest
import sympy

import symlmg as sl
from symlmg.algebra.numeric import evaluation

from ...helpers import close, run_python

x, y, a = sympy.symbols("x y a")
EXPR = (x**3 - y + 2) * sympy.exp(-((x - y) ** 2) / 3) + x * y + sympy.exp(x / 2 - y**2) + 3


@pytest.mark.parametrize("count", [1, 5, 33, 5000])
def test_compiled_derivatives_match_sympy(count):
    g = sl.GaussPoly.from_sympy(EXPR, [x, y]).lambdify()
    points = np.random.default_rng(0).normal(size=(count, 2))
    for found, expr in (
        (g, EXPR),
        (g.gradient, [EXPR.diff(x), EXPR.diff(y)]),
        (g.hessian, sympy.hessian(EXPR, [x, y])),
    ):
        close(found(points), np.moveaxis(sympy.lambdify([x, y], expr)(*points.T), -1, 0), 1e-13)
        close(found(points[0]), found(points)[0], 1e-14)


def test_the_compiled_exponential():
    g = sl.GaussPoly.from_sympy(sympy.exp(x), x).lambdify()
    points = np.linspace(-707, 709.7, 200_001)
    np.testing.assert_allclose(g(points), np.exp(points), rtol=5e-16)
    np.testing.assert_array_equal(g([-750, -1e300, -np.inf, 710, 1e300, np.nan]), [0, 0, 0, np.inf, np.inf, np.nan])


@pytest.mark.parametrize("compiled", [False, True])
def test_points_as_people_hold_them(compiled):
    f = sl.gaussian([1, 2], cov=4) + sl.quadratic(np.eye(2))
    f = f.lambdify() if compiled else f
    clean = np.arange(48.0).reshape(4, 6, 2) // 9
    frozen = np.broadcast_to(clean, clean.shape)
    for points in (
        clean.tolist(),
        clean.astype("uint8"),
        clean.astype("float32"),
        np.asfortranarray(clean),
        frozen,
        clean.astype(">f8"),
    ):
        close(f(points), f(clean), 1e-15)
    for point in ([1, 2], (1.0, 2.0), np.array([1.0, 0.0, 2.0])[::2], np.array([[1.0], [2.0]])):
        assert f(point) == f(point) == 3.5
    assert f(np.empty((0, 2))).shape == (0,) and f.hessian(clean).shape == (4, 6, 2, 2)


def test_one_coordinate_takes_scalars_and_flat_arrays():
    f = sl.quadratic(2)
    assert f(3) == f(3.0) == f([3]) == 9
    assert f([1, 2, 3]).tolist() == f([[1], [2], [3]]).tolist() == [1, 4, 9]


def test_parameters_are_arguments():
    g = sl.GaussPoly.from_sympy(a * sympy.exp(-((x - a) ** 2)), x).lambdify([a])
    close(g([0.0, 1.0, 3.0], 2), 2 * np.exp([-4, -1, -1]))
    close(g(1.0, [[1, 2], [1, 0]]), [[1, 2 / np.e], [1, 0]])
    scope = {}
    exec(g.source, scope)
    close(scope["gradient"]([0.0, 1.0], 2), g.gradient([0.0, 1.0], 2))
    with pytest.raises(sl.InputError, match="one for each"):
        g(1.0)
    with pytest.raises(sl.InputError, match="leaves out a"):
        (a * sl.quadratic(1)).lambdify()


def test_large_tables_are_packed_in_pieces(monkeypatch):
    f, points = sum(sl.gaussian([i / 9, 0], cov=1) for i in range(100)), np.ones((20, 2))
    expected = f(points)
    monkeypatch.setattr(evaluation, "LARGEST_KEPT_TABLE", 10)
    monkeypatch.setattr(evaluation, "CHUNK", 16)
    close(f.lambdify()(points), expected)
    close(f.lambdify()(points[0]), expected[0])


def test_points_are_converted_in_pieces():
    g, points = sl.gaussian([0, 0], cov=1).lambdify(), np.ones((2_000_000, 2), dtype="float32")
    g(points[:100])
    tracemalloc.start()
    values = g(points)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * values.nbytes


def test_small_work_loads_no_heavy_library():
    code = """
import sys, symlmg as sl
sl.solve_lmg(sl.LinearSystem(1, 1), sl.gaussian(0, cov=1), sl.FiniteHorizon(5)).value[0]([1, 2])
sl.dare(1, 1, 1, 1)
print([name for name in ("sympy", "scipy", "numba") if name in sys.modules])"""
    assert run_python(code) == "[]"
