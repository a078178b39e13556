"""Polynomials keep their digits along their valleys and in their wells, as numbers, as formulas and as code."""

from fractions import Fraction

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

import symlmg as sl

from ..exporting.targets import build

x, a, b, h = sympy.symbols("x a b h", real=True)
w = sympy.Symbol("w", positive=True)
(U,), (P, Q) = sl.coordinates(1), sl.coordinates(2)
FAR = 2.0**30


@pytest.mark.parametrize("size", [2, 3, 7])
def test_springs_far_from_the_origin(size, tmp_path):
    gaps = np.random.default_rng(size).integers(-5, 5, size) + np.arange(size) / 4
    energy = ((gaps[:, None] - gaps) ** 2).sum() / 4
    laplacian = size * np.eye(size, dtype=int) - 1
    springs, weighted = sl.quadratic(laplacian), sl.quadratic(w * laplacian)
    walk = sl.solve_lmg(sl.LinearSystem(np.eye(size), np.eye(size)), springs, sl.FiniteHorizon(4)).value[0]
    found = [
        springs(FAR + gaps),
        build(springs, tmp_path, "numpy")("value", FAR + gaps)[0],
        build(weighted, tmp_path, "numpy")("value", FAR + gaps, 1.0)[0],
        (walk(FAR + gaps) - 3 * np.trace(laplacian)) / 4,
    ]
    assert_allclose(found, energy, rtol=1e-6)


@pytest.mark.parametrize("size", [3, 6, 40])
@pytest.mark.parametrize("signs", [(1, 1), (1, -1)])
def test_quadratics_of_low_rank(size, signs):
    rng = np.random.default_rng(size)
    rows, points = rng.normal(size=(2, size)), rng.normal(size=(5, size))
    f = sl.quadratic(rows.T * signs @ rows)
    assert_allclose(f(points), (points @ rows.T) ** 2 @ signs / 2, rtol=1e-11)
    assert_allclose(f.hessian(points[0]), rows.T * signs @ rows, atol=1e-12)


@pytest.mark.parametrize(("root", "power", "point"), [(FAR, 2, FAR + 1), (1, 30, 0.99), (1e3, 3, -1e3 + 2.0**-20)])
def test_powers_of_a_double_well(root, power, point, tmp_path):
    expected = float((Fraction(point) ** 2 - Fraction(root) ** 2) ** power)
    typed = sl.GaussPoly.from_sympy((x**2 - int(root) ** 2) ** power, x)
    exported = build((U**2 - a**2) ** power, tmp_path, "numpy")("value", [point], root)[0]
    assert_allclose([((U**2 - root**2) ** power)(point), typed(point), exported], expected, rtol=1e-12)


def test_a_far_double_well_over_a_horizon():
    well = U * U - FAR**2
    value = sl.solve_lmg(sl.LinearSystem(1, 1), well * well, sl.FiniteHorizon(3)).value[0]
    at, square = int(FAR) + 1, int(FAR) ** 2
    expected = sum((at**2 - square) ** 2 + t * (6 * at**2 - 2 * square) + 3 * t**2 for t in range(3))
    assert_allclose(value(float(at)), float(expected), rtol=1e-13)


def drive(cost, final):
    return sl.solve_lmg(sl.LinearSystem([[1, h], [0, 1]], [[0], [1]]), cost, sl.FiniteHorizon(4, final=final)).value[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: (P - a) ** 2 + w * (P - b) ** 2,
        lambda: ((P - a) ** 4 + (P - b) ** 4).propagate(cov=w),
        lambda: (P - a) ** 4 + P / 2**20,
        lambda: drive((P - a) ** 2 + Q**2, (P - b) ** 2),
    ],
)
def test_formulas_with_several_symbolic_centres(make):
    f, variables = make(), sympy.symbols("p q")
    symbols, values = [*variables, a, b, h, w], [FAR + 0.5, 0.25, FAR, FAR + 1, 0.125, 0.75]
    formula = f.to_sympy(variables)
    exactly = formula.xreplace(dict(zip(symbols, map(sympy.Rational, values))))
    assert_allclose(sympy.lambdify(symbols, formula)(*values), float(exactly), rtol=1e-12)
    assert_allclose(f.lambdify(symbols[2:])(values[:2], *values[2:]), float(exactly), rtol=1e-12)


def test_a_symbolic_slope_is_not_divided_by():
    assert ((a * U - b) ** 4 + U).to_sympy([x]).subs(a, 0) == b**4 + x


@pytest.mark.parametrize("width", [-1e9, 1e-9])
def test_integrals_in_a_width_of_either_sign(width):
    found = [sl.gaussian(0, cov=a**2).integrate(), sl.gaussian(0, cov=1).affine(1 / a).integrate()]
    assert_allclose([float(f.subs(a, width)) for f in found], np.sqrt(2 * np.pi) * abs(width))
