"""Which symbol is which, and the conditions under which a formula holds."""

import pickle

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose
from sympy import exp, pi, sqrt

import symlmg as sl

from ...exporting.targets import build

x, x0, x1, p, q, a, b = sympy.symbols("x x0 x1 p q a b")
r = sympy.Symbol("r", real=True)
read = sl.GaussPoly.from_sympy
LINE = a * sl.gaussian(1, cov=2) + sl.quadratic(a)
PLANE = read(a * p**2 * exp(-((p - q) ** 2)) + q, [p, q])


def same(found, expected):
    found = found.to_sympy() if isinstance(found, sl.GaussPoly) else found
    assert sympy.simplify(found - expected) == 0


@pytest.mark.parametrize("arguments", [(x,), (x, 2), ((x, 3),), (x, a), (a, x, 2), (x, 0), (b,)], ids=str)
def test_diff_is_sympys(arguments):
    same(sympy.diff(LINE, *arguments), LINE.to_sympy().diff(*arguments))


def test_coordinates_answer_to_every_name_they_have():
    for key in (x1, "x1", q, "q", sympy.Symbol("q", real=True), sympy.Symbol("x1", positive=True)):
        same(PLANE.diff(key), PLANE.to_sympy().diff(x1))
    derived = (2 * PLANE).propagate(cov=1).diff(a).diff(b) + PLANE.subs({a: 2}).diff(p)
    same(derived.diff(q), PLANE.to_sympy().subs(a, 2).diff(x0, x1))
    moving = sympy.Function("z")(b)
    same(read(moving**3, [moving]).diff(moving), 3 * x**2)


@pytest.mark.parametrize("values", [{x: 0}, {x: b + 1}, {x: a, a: 2}, {x: sympy.Rational(1, 3), a: x}], ids=str)
def test_subs_is_sympys(values):
    same(LINE.subs(values), LINE.to_sympy().xreplace(values))


def test_subs_in_some_coordinates():
    same(PLANE.subs({p: 1}), a * exp(-((1 - q) ** 2)) + q)
    same(PLANE.subs("x0", 1), a * exp(-((1 - x1) ** 2)) + x1)
    same(PLANE.subs({x0: x1, x1: x0}), a * x1**2 * exp(-((x0 - x1) ** 2)) + x0)
    assert_allclose(float(sl.gaussian(1e9, cov=1.0).subs({"x": 1e9 + 1})), np.exp(-0.5), rtol=1e-14)


def test_a_parameter_may_be_called_x():
    f, y = x * sl.quadratic(2), sympy.Symbol("y")
    assert str(f) == "x*y**2" and f.diff(x)(3.0) == f.diff("x")(3.0) == 9
    assert f.diff(y).to_sympy() == 2 * x * y and f.subs({x: 2, y: 3}) == 18


def test_a_dummy_is_only_itself():
    own, other = sympy.Dummy("a"), sympy.Dummy("a")
    f = own * sl.quadratic(2)
    assert f.diff(own)(3.0) == 9 and f.diff(other)(3.0) == f.diff(sympy.Dummy("x"))(3.0) == f.diff(a)(3.0) == 0
    for call in (lambda: f.subs({other: 1}), lambda: f.lambdify([other])):
        with pytest.raises(sl.InputError):
            call()


def test_a_symbol_counts_before_its_namesake():
    positive = sympy.Symbol("a", positive=True)
    f = a * sl.quadratic(2) + positive
    assert f.diff(a)(3.0) == 9 and f.diff(positive)(3.0) == 1
    assert (a * sl.quadratic(2)).lambdify([positive, a])(1.0, 5, 7) == 7
    for key in ("a", sympy.Symbol("a", real=True)):
        with pytest.raises(sl.InputError, match="could be"):
            f.diff(key)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: LINE.diff("z"), "nothing named z"),
        (lambda: LINE.diff(x**2), "neither a symbol"),
        (lambda: LINE.diff(), "needs a symbol"),
        (lambda: LINE.subs({"aa": 1}), "nothing named aa"),
        (lambda: PLANE.subs({a: 1, x0: 1, "x_1": 2}), "nothing named x_1"),
        (lambda: sl.quadratic(1).subs({x0: 1}), "nothing named x0"),
        (lambda: PLANE.subs({p: 1, x0: 2}), "one value"),
        (lambda: read(x0 * x1**2, [x1, x0]).diff(x0), "coordinate 0 or coordinate 1"),
        (lambda: (PLANE + read(p, [q, p])).diff(p), "coordinate 0 or coordinate 1"),
        (lambda: LINE.to_sympy(sympy.Symbol("a", real=True)), "names a parameter"),
        (lambda: LINE.lambdify([x, a]), "a coordinate"),
        (lambda: sl.gaussian(0, cov=r**2).subs({r: 0}), "condition"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(sl.InputError, match=words):
        call()


def test_conditions_print():
    f = sl.gaussian(0, cov=a).propagate(cov=b)
    assert str(f).endswith("if b >= 0 and a > 0")
    assert all(r"b \geq 0" in text and "a > 0" in text for text in (f._repr_latex_(), sl.latex(f)))


def test_latex_shows_the_conditions_of_a_matrix():
    assert r"\text{if}" in sl.latex(sl.dlyap(r, 1))


def test_an_integral_states_what_it_newly_needs():
    found = read(exp(-a * x**2), x).integrate()
    assert found.subs(a, 4) == sqrt(pi) / 2 and found.subs(a, 0) is found.subs(a, -1) is sympy.nan
    scaled = sl.gaussian(0, cov=1).affine(r).integrate()
    assert scaled.subs(r, -2) == sqrt(2 * pi) / 2 and scaled.subs(r, 0) is sympy.nan
    for f in (sl.gaussian(0, cov=r**2), sl.gaussian(0, cov=a) * sl.gaussian(1, cov=b)):
        assert not f.integrate().has(sympy.Piecewise)
    assert sl.gaussian(0, cov=r**2).integrate().subs(r, -3) == 3 * sqrt(2 * pi)


def test_an_expectation_states_what_it_newly_needs():
    found = sl.gaussian(0, cov=1).expect(0, a)
    assert found.subs(a, 3) == sympy.S.Half and found.subs(a, -2) is sympy.nan
    assert not sl.gaussian(0, cov=a).expect(0, a).has(sympy.Piecewise)
    assert sl.quadratic(2).expect(0, a) == a


def test_a_formula_holds_on_the_edge_of_its_condition():
    assert read(exp(-a * x**2 + x), x).expect(0, 2).subs(a, 0) == sympy.E


def test_the_derivative_of_an_absolute_value():
    assert (abs(a) * sl.quadratic(2)).diff(a).subs({a: -2})(3.0) == -9


def test_factors_with_long_coefficients():
    first, second = 10**20 * a + b, 3 * 10**21 * a + 2 * b + 1
    assert (sl.quadratic(2) * first * second).expect(0, 1) == first * second


def test_exact_terms_pickle():
    (block,) = sl.gaussian(a, cov=b / (1 + sqrt(2) * a)).blocks()
    assert pickle.loads(pickle.dumps(block)).weights == block.weights


def test_latex_of_a_matrix_formula():
    for formula in (sl.riccati_formula(), sl.riccati_formula(3, 2, cross_term=True)):
        assert "^{-1}" in sl.latex(formula.K) and "^{-1}" in sl.latex(formula.S, width=20)
    text = sl.latex(sl.riccati_formula(2, 1).S)
    assert "^{-1}" in text and "A^{T} S A" in text


def test_a_parameter_that_a_derivative_removes_is_not_taken_for_the_state():
    weighted = x * sl.quadratic(2)
    assert weighted.diff(x, 2).term_count == 0
    for call in (lambda f: f.diff(x), lambda f: f.subs({x: 3})):
        with pytest.raises(sl.InputError, match="could be a coordinate"):
            call(weighted.diff(x))


def test_parts_of_a_parameter_are_not_varied():
    M, curve = sympy.MatrixSymbol("M", 2, 2), sympy.Function("curve")(a)
    f = sl.quadratic(2) * M[0, 0] * curve
    assert f.diff(a).to_sympy() == x**2 * M[0, 0] * curve.diff(a)
    for key in (M, M[0, 0], curve):
        with pytest.raises(sl.InputError, match="plain symbol"):
            f.diff(key)


def test_a_conditional_average_is_read_back():
    f = read(sl.gaussian(0, cov=1).expect(x, b), x)
    assert_allclose(f.subs({b: 3})(2.0), np.exp(-0.5) / 2)
    with pytest.raises(sl.InputError, match="b >= 0"):
        f.subs({b: -0.5})


def test_a_solved_value_times_a_symbol_is_exported(tmp_path):
    value = sl.solve_lmg(sl.LinearSystem(0.5, 1), sl.quadratic(2), sl.FiniteHorizon(2)).value[0]
    assert_allclose(build(a * value + 6 * value / a, tmp_path, "numpy")("value", [2.0], 3.0)[0], 5 * (4 + 1 + 1))


def test_a_factor_with_no_value_is_refused():
    with pytest.raises(sl.InputError, match="not a real number"):
        (sl.quadratic(1) * sympy.Function("curve")(2))(1.0)
