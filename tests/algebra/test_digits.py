"""Nothing is multiplied out, completed or rounded where that loses the answer."""

import copy
import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose
from sympy import exp

import symlmg as sl
from symlmg.fields import choose_field

from ..exporting.targets import build

x, y, c, d = sympy.symbols("x y c d", real=True)
s = sympy.Symbol("s", positive=True)
read = sl.GaussPoly.from_sympy
(U,), (P, Q) = sl.coordinates(1), sl.coordinates(2)
FAR = 2.0**24

POLYNOMIALS = {
    "neighbours": lambda x, c, d: (x - c) ** 6 + 3 * (x - c + 2) ** 2,
    "two centres": lambda x, c, d: (x - c) ** 4 + (x - d) ** 4 + 1,
    "far wells": lambda x, c, d: (x - c) ** 2 * (x + d) ** 2 + 1,
    "product of sums": lambda x, c, d: ((x - c) ** 2 + 1) * ((x + d) ** 2 + 1) * (x**2 + 1),
    "gap as a weight": lambda x, c, d: (c - d) ** 4 * (x - c) ** 2 + (x - c) ** 2,
    "near cancellation": lambda x, c, d: (x - c) ** 3 - (x - d) ** 3,
}


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_far_polynomials(name, tmp_path):
    make, point, values = POLYNOMIALS[name], FAR + 0.5, (FAR, FAR + 1)
    expected = float(make(*map(Fraction, (point, *values))))
    found = [make(U, *values)(point), read(make(x, *map(int, values)), x)(point), read(make(x, *values), x)(point)]
    for f in (make(U, c, d), read(make(x, c, d), x)):
        found.append(f.lambdify([c, d])(point, *values))
        found.append(build(f, tmp_path, "numpy", parameters=[c, d])("value", [point], *values)[0])
    assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_derivatives_in_a_far_centre(name, tmp_path):
    make, at = POLYNOMIALS[name], {x: Fraction(FAR + 0.25), c: int(FAR), d: int(FAR) + 1}
    f = make(U, c, d).diff(c)
    exported = build(f, tmp_path, "numpy", parameters=[c, d])("value", [FAR + 0.25], FAR, FAR + 1)[0]
    found = [exported, f.subs({c: FAR, d: FAR + 1})(FAR + 0.25)]
    assert_allclose(found, float(make(x, c, d).diff(c).subs(at)), rtol=1e-12)


def test_a_shared_centre_stays_in_the_formula():
    formula = POLYNOMIALS["neighbours"](U, c, d).expect(x, s)
    assert sl.lambdify([x, c, s], formula)(FAR, FAR, 1) == 15 + 3 * 5


def test_wells_far_apart_in_the_plane():
    f = ((P - 1e6) ** 2 + (Q - 2e6) ** 2) * ((P + 1e6) ** 2 + (Q + 3e6) ** 2) * 1e-12 + 1
    assert_allclose(f([1e6, 2e6 + 0.5]), 1 + 0.25e-12 * (4e12 + (5e6 + 0.5) ** 2), rtol=1e-12)


def test_a_stiff_direction_leaves_the_soft_one_alone():
    cost = 1e18 * (P - Q) ** 2 + P**2 + Q**2
    assert_allclose(cost([3.0, 3.0]), 18, rtol=1e-14)
    system = sl.LinearSystem(np.eye(2) / 2, [[1], [1]])
    value = sl.solve_lmg(system, cost, sl.FiniteHorizon(150)).value[0]
    soft = sl.solve_lmg(system, P**2 + Q**2, sl.FiniteHorizon(150)).value[0]
    assert_allclose(value([3.0, 3.0]), soft([3.0, 3.0]), rtol=1e-10)
    assert sum(block.basis.count for block in value.blocks()) <= 4


def test_many_factors():
    f = np.prod([(U - i) ** 2 + 1 for i in range(14)])
    points = np.arange(-1.0, 15)
    assert_allclose(f(points), np.prod((points[:, None] - np.arange(14)) ** 2 + 1, axis=1), rtol=1e-9)


@pytest.mark.parametrize("unit", [1e-40, 1e40])
def test_high_powers_in_extreme_units(unit):
    for f in ((U / unit) ** 10 + (U / unit - 1) ** 10, read((x / unit) ** 10 + (x / unit - 1) ** 10, x)):
        assert_allclose((f * sl.gaussian(0, cov=unit**2))(2 * unit), 1025 * np.exp(-2), rtol=1e-12)


def test_a_steep_polynomial_far_outside_its_gaussian():
    f = U**90 * sl.gaussian(0, cov=1)
    assert f(1e5) == f.gradient(1e5) == f.lambdify()(1e5) == 0


def test_a_ridge_typed_in_floats_or_roots():
    for slope in np.linspace(0.1, 1, 8):
        ridge = read(exp(sympy.expand(-((slope * x + 0.7 * y - 0.2) ** 2) / 0.9)), [x, y])
        assert_allclose(ridge([1.0, 1.0]), np.exp(-((slope + 0.5) ** 2) / 0.9), rtol=1e-13)
    twice = read(exp(-((x + sympy.sqrt(2) * y) ** 2) - (sympy.sqrt(2) * x + 2 * y) ** 2), [x, y])
    for f in (ridge, twice):
        with pytest.raises(sl.IllPosedError, match="only 1 of the 2"):
            f.integrate()


def test_a_solution_exports_at_a_weight_of_zero(tmp_path):
    solution = sl.solve_lmg(sl.LinearSystem(1, 1), read(exp(-c * x**2 + x), x), sl.FiniteHorizon(2))
    assert_allclose(build(solution.value[0], tmp_path, "numpy")("value", [0.5], 0.0), np.exp(0.5) + np.e)


def test_products_of_bumps_with_symbolic_centres(tmp_path):
    f = sl.gaussian(c, cov=1) * sl.gaussian(d, cov=2) * sl.gaussian(y, cov=s)
    found = build(f, tmp_path, "numpy", parameters=[c, d, y, s])("value", [1e9], 1e9 + 1, 1e9 - 2, 1e9 + 3, 3)
    assert_allclose(found, np.exp(-3), rtol=1e-12)


def test_narrow_bumps_a_few_roundings_apart_stay_apart():
    gap = 4 * np.spacing(1e9)
    first, second = sl.gaussian(1e9, cov=gap**2), sl.gaussian(1e9 + gap, cov=gap**2)
    assert_allclose([(first + second)(1e9), (first * second)(1e9)], [1 + np.exp(-0.5), np.exp(-0.5)], rtol=0.05)


@pytest.mark.parametrize("target", ["numpy", "c32"])
def test_solutions_with_a_symbolic_centre(target, tmp_path):
    center = 1e7 if target == "numpy" else 300.0
    cost = (U - c) ** 4 + (U - c - 1) ** 2 - sl.gaussian(c, cov=1)
    solution = sl.solve_lmg(sl.LinearSystem(1, 1), cost, sl.FiniteHorizon(3))
    found = build(solution.value[0], tmp_path, target)("value", [center + 0.5], center)
    assert_allclose(found, solution.subs({c: 0}).value[0](0.5), rtol=1e-4 if target == "c32" else 1e-9)


def test_a_stationary_solution_with_a_symbolic_centre(tmp_path):
    solution = sl.solve_lmg(sl.LinearSystem(1, 1), (U - c) ** 4 + (U - c - 1) ** 2, sl.Discounted(0.5))
    found = build(solution.value, tmp_path, "numpy")("value", [1e7 + 0.5], 1e7)
    assert_allclose(found, solution.subs({c: 0}).value(0.5), rtol=1e-9)


@pytest.mark.parametrize(
    ("expr", "point", "values"),
    [
        (exp(-s * x**2 + 3 * x), 1.0, {s: 1e-12}),
        (exp(-(x**2) / s + x), 2.0, {s: 1e12}),
        (exp(-(x**2) + 2 * c * x), 1e-8, {c: 1e8}),
        (exp(-s * (x - c) ** 2 + x - c), 1e6 + 1, {c: 1e6, s: 1e-9}),
        (sympy.expand(exp(-((x - c) ** 2) / s)), 1e7 + 1, {c: 1e7, s: 2}),
        (s * exp(20 * (x - 70.0)), 70.0, {s: 2}),
        (exp(-20 * (x - 70.0)) * (x + s), 70.0, {s: 2}),
        (exp(20 * (x - c)) + exp(-20 * (x - c)), 70.0, {c: 70.0}),
        (s * sympy.expand(exp(-((x - 50) ** 2))), 50.5, {s: 2}),
        (s * sympy.expand(exp(-((x - 50.0) ** 2))), 50.5, {s: 2}),
        (s * exp(900) * exp(-(x**2)), 30.0, {s: 2}),
        (s * 10**400 * exp(-x), 900.0, {s: 2}),
    ],
    ids=lambda item: str(item)[:40],
)
def test_exponents_whose_parts_are_out_of_range(expr, point, values, tmp_path):
    at = {symbol: sympy.Rational(value) for symbol, value in {x: point, **values}.items()}
    for f, expected in ((read(expr, x), expr), *((read(expr, x).diff(p), expr.diff(p)) for p in values)):
        exported = build(f, tmp_path, "numpy", parameters=list(values))("value", [point], *values.values())[0]
        assert_allclose([f.subs(values)(point), exported], float(expected.subs(at).evalf(40)), rtol=1e-11, atol=1e-20)


def test_a_barrier_in_single_precision(tmp_path):
    assert_allclose(build(read(exp(10 * (x - 12.0)), x), tmp_path, "c32")("value", [12.0]), 1, rtol=1e-4)


def test_a_later_factor_brings_back_what_underflowed():
    overlap, rising = sl.gaussian(0, cov=1.0) * sl.gaussian(60, cov=1.0), read(exp(30 * x), x)
    found = [
        (overlap * rising)(30.0),
        (overlap * exp(900))(30.0),
        (overlap * 1e300)(30.0) * np.exp(900 - 300 * np.log(10)),
        (rising * exp(-900))(30.0),
        (rising * 1e-200 * 1e-200)(400 * np.log(10) / 30),
        (rising / 10**400)(400 * np.log(10) / 30),
    ]
    assert_allclose(found, 1, rtol=1e-11)


def test_integrals_in_many_dimensions():
    assert_allclose(sl.gaussian(np.zeros(60), cov=1e6).integrate(), (2e6 * np.pi) ** 30, rtol=1e-11)


def test_exact_stays_exact_at_any_depth():
    f = s * sl.gaussian(0, cov=1)
    for _ in range(1100):
        f = f.propagate(cov=1) * 3 / 3
    for g in (f, pickle.loads(pickle.dumps(f)), copy.deepcopy(f)):
        assert g.subs({s: 1}).expect(0, 1, field="exact") == 1 / sympy.sqrt(1102)
    assert f.diff(s).expect(0, 1) == 1 / sympy.sqrt(1102)


def test_decimals_stay_decimals_at_any_depth():
    f = sl.quadratic(2)
    for _ in range(150):
        f = (f + 0.1).affine(1)
    assert (s * f).to_sympy(x).expand() == s * x**2 + 15 * s


def test_a_long_chain_keeps_few_terms():
    f = sum(sl.gaussian(i / 7, cov=1.0) for i in range(300)).propagate(cov=1)
    tracemalloc.start()
    for _ in range(300):
        f = f.propagate(cov=0.1)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 150 * 8 * sum(block.width * len(block) for block in f.blocks())


def test_a_multiprecision_product_keeps_small_entries():
    field = choose_field(field=20)
    rows = field.array([[1e300, 1e-300, 1]] * 3)
    assert_allclose(field.matmul(rows, field.eye(3)).astype(float), rows.astype(float), rtol=1e-15)


def test_floats_of_many_digits():
    width = sympy.E.evalf(4500)
    f = sl.gaussian(0, cov=s * width)
    assert "long term" in repr(f)
    assert_allclose(f.subs({s: 1})(1.0), np.exp(-0.5 / np.e))
