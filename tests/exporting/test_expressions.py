"""SymPy expressions as code, without the traps that users of other tools report."""

import numpy as np
import pytest
import sympy
from sympy import E, I, Rational, exp, log, pi, sqrt
from sympy.codegen.cfunctions import exp2, expm1, hypot, log1p, log2, log10

import symlmg as sl
from symlmg.codegen.ir.differentiation import gradient, jacobian
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.codegen.kernel import run_routine
from symlmg.fields import FLOAT

from ..helpers import close, report
from .targets import TARGETS, TOLERANCE, build

x, y = sympy.symbols("x y", real=True)
SMOOTH = [
    f(x * y)
    for f in (
        sympy.sin,
        sympy.cos,
        sympy.tan,
        sympy.sinh,
        sympy.cosh,
        sympy.tanh,
        sympy.asin,
        sympy.acos,
        sympy.atan,
        sympy.asinh,
        sympy.atanh,
        sympy.erf,
        sympy.erfc,
        sympy.log,
        sympy.Abs,
        sympy.cot,
    )
]
SMOOTH += [
    sympy.acosh(1 + x),
    sympy.atan2(x, y),
    x**y,
    x ** Rational(-3, 2),
    x / (y - 2),
    sympy.Max(x, y, 0),
    sympy.Piecewise((x**2, (x < y) & (x >= 0)), (sqrt(x - y), True)),
]
ALL = sympy.Matrix(
    [
        *SMOOTH,
        sympy.floor(9 * x),
        sympy.sign(x - y),
        sympy.Mod(5 * x, y),
        sympy.Heaviside(x),
        sympy.sinc(x),
        pi * sqrt(2) * exp(-(x**2) / 2),
    ]
)


@pytest.mark.parametrize("target", TARGETS)
def test_every_function_in_every_target(target, tmp_path):
    close(
        build(ALL, tmp_path, target)("value", 0.3, 0.7),
        np.ravel(ALL.subs({x: 0.3, y: 0.7}).evalf(30)),
        TOLERANCE[target],
    )


def test_every_function_in_process(stage):
    close(sl.lambdify([x, y], ALL)([0.3, 0.6], 0.7)[0], ALL.subs({x: 0.3, y: 0.7}).evalf(30), 1e-14)
    angles = np.concatenate([np.linspace(-1000, 1000, 100_001), [1e5, 1e9, -1e22, np.nan]])
    np.testing.assert_allclose(
        sl.lambdify(x, [sympy.sin(x), sympy.cos(x)])(angles).T, [np.sin(angles), np.cos(angles)], rtol=1e-15, atol=1e-22
    )


def test_functions_without_an_instruction_of_their_own():
    k, z = sympy.Symbol("k", integer=True), sympy.Symbol("z")
    names = ["acot", "asec", "acsc", "csch", "acoth", "asech", "acsch", "frac", "arg"]
    formulas = [getattr(sympy, name)(z) for name in names] + [exp2(z), log2(z), log10(z), log1p(z), expm1(z)]
    formulas += [f(1 / (1 + I * z)) for f in (sympy.Abs, sympy.arg, sympy.re, sympy.im)]
    formulas += [sympy.Sum(z**k, (k, 0, 120)), sympy.Product(z + k, (k, 1, 3)), sympy.Subs(y**2, y, z)]
    formulas += [sympy.KroneckerDelta(z, 1), sympy.Piecewise((1, (z > 0) ^ (z > 1)), (0, True)), hypot(z, 2)]
    for point in map(Rational, ["-5/2", "-1/4", "1/1000000000000", "1/2", "1", "3"]):
        exact = np.array([complex(formula.subs(z, point).doit().rewrite(log).evalf(40)) for formula in formulas])
        expected = np.where(np.isfinite(exact) & (abs(exact.imag) < 1e-30), exact.real, np.nan)
        found = sl.lambdify(z, formulas)(point)
        np.testing.assert_allclose(np.where(np.isfinite(found), found, np.nan), expected, rtol=1e-13)
    assert sl.lambdify(z, [sympy.Abs(z).diff(z), sympy.Derivative(z**3, z)])(-2).tolist() == [-1, 12]
    assert sl.lambdify([x, y], hypot(x, y))([0, 3e200], [0, 4e200]) == pytest.approx([0, 5e200])


def test_matrix_expressions_match_numpy():
    M, N = sympy.MatrixSymbol("M", 6, 6), sympy.MatrixSymbol("N", 6, 6)
    m, n = np.random.default_rng(0).standard_normal((2, 6, 6))
    m[0, 0], inv = 0, np.linalg.inv
    for expr, expected in [
        (x * M.T * N + N**-2, 2 * m.T @ n + inv(n @ n)),
        (sympy.Trace(N * M.I) * M, np.trace(n @ inv(m)) * m),
        (sympy.BlockMatrix([[M.I, (N * M).applyfunc(sympy.sin)]]), np.hstack([inv(m), np.sin(n @ m)])),
        (sympy.Determinant((M * N)[:3, :3]), np.linalg.det((m @ n)[:3, :3])),
    ]:
        close(sl.lambdify([M, N, x], expr)(m, n, 2), expected, 1e-11)


@pytest.mark.parametrize("target", ["numpy", "c"])
def test_an_inverse_keeps_its_digits_in_any_units(target, tmp_path):
    inverse = build(sympy.MatrixSymbol("M", 3, 3).I, tmp_path, target)
    gap, units = 2.0**-20, np.array([[1e-200], [1], [1e200]])
    exact = (np.eye(3) - 1 / (3 + gap)) / gap
    np.testing.assert_allclose(inverse("value", (1 + gap * np.eye(3)) * units), np.ravel(exact / units.T), rtol=1e-8)


def test_a_huge_odd_power_keeps_its_sign_in_float32(tmp_path):
    assert build(x ** (2**24 + 1), tmp_path, "c32")("value", -1) == -1


def test_traced_derivatives_match_sympy():
    routine = Routine("f")
    point = routine.array("point", 2)
    traced = Tracer({x: point[0], y: point[1]}).array(SMOOTH)
    routine.returns(out=[jacobian(traced, point), [gradient(entry, point) for entry in traced]])
    (out,) = run_routine(FLOAT, routine, [0.3, 0.7])
    close(out, [sympy.Matrix(SMOOTH).jacobian([x, y]).subs({x: 0.3, y: 0.7}).evalf()] * 2, 1e-13)


def test_shapes_broadcast():
    assert sl.lambdify(x, 2)([0, 1, 2]).tolist() == [2, 2, 2]
    assert (
        sl.lambdify([x, y], sympy.Matrix([[x, y], [x + y, y**2]]))([1] * 5, 10).tolist() == [[[1, 10], [11, 100]]] * 5
    )
    M = sympy.MatrixSymbol("M", 2, 2)
    close(
        sl.lambdify([M, [x, y]], M * sympy.Matrix([x, y]))([[1, 2], [3, 4]], [[1, 1], [0, 1], [1, 0]])[..., 0],
        [[3, 7], [2, 4], [1, 3]],
    )


TRAPS = {
    "lambdify-long-sum": (sympy.Add(*(x**k for k in range(1, 4001))), 0.5, 1),
    "lambdify-split-exponential": (exp(-((x - 40) ** 2) / 2), 40, 1),
    "lambdify-map-coordinates": (exp(-((x - 5000000) ** 2) / (2 * 0.01)), 5000000.1, 0.6065306619721362),
    "lambdify-15-digits": (0.9999999999999999 - x, 1, -(2.0**-53)),
    "lambdify-big-integer": (sqrt(10**40 + 1) * x, 1, 1e20),
    "lambdify-integer-grid": (x**4, np.int64(100000), 1e20),
    "export-big-integer": ((10**25 + 1) * x, 1, 1e25),
    "export-big-rational": (Rational(10**400 + 1, 3 * 10**400) * x, 1, 1 / 3),
}


@pytest.mark.parametrize("name", TRAPS)
def test_numbers_keep_their_digits(name, tmp_path):
    expr, at, expected = TRAPS[name]
    in_c = build(expr, tmp_path, "c", optimise="-O0" if "long" in name else "-O1")
    for found in (sl.lambdify(x, expr)(at), in_c("value", at)):
        np.testing.assert_allclose(found, expected, rtol=1e-13)


@pytest.mark.parametrize("name", TRAPS)
def test_those_values_are_the_reported_ones(name):
    np.testing.assert_allclose(TRAPS[name][2], report(name)[1]["value"], rtol=1e-15)


@pytest.mark.parametrize("target", ["numpy", "jax", "c"])
def test_any_name_is_safe(target, tmp_path):
    names = [
        "\\alpha",
        "\u03b8",
        "\u03d5",
        "\u03c6",
        "x[0]",
        "double",
        "y0",
        "exp",
        "I",
        "t",
        "pi",
        "e",
        "np",
        "lambda",
        "NAN",
        "TERMS",
        "rows",
        "v0",
        "out",
        "*/ #error",
        '"""\nraise 1',
        "??/",
        "1",
        "",
    ]
    symbols = [sympy.Symbol(name) for name in names]
    expr = sum(i * symbol for i, symbol in enumerate(symbols, 1)) * exp(symbols[0] - 1) + E + pi
    values = [1.0, *range(len(names) - 1)]
    expected = [np.dot(range(1, len(names) + 1), values) + np.e + np.pi]
    close(sl.lambdify(symbols, expr)(*values), expected[0])
    close(build(sl.lambdify(symbols, expr), tmp_path, target)("value", *values), expected)
    close(build(expr * sl.gaussian(0, cov=1), tmp_path, target, parameters=symbols)("value", [0.0], *values), expected)


def test_refusals():
    for args, expr, words in [
        (x, "x + 1", "text"),
        ("x", x, "not a symbol"),
        (x, y, "unknown symbol y"),
        (x, sympy.Symbol("x"), "both named"),
        (x, I * x, "real"),
        (x, sympy.floor(x).diff(x), "cannot be turned"),
        (x, sympy.Sum(x / y**2, (y, 1, sympy.oo)), "cannot be turned"),
        (x, sympy.MatrixSymbol("M", 2, 2) ** x, "whole powers"),
        (x, sympy.Trace(sympy.MatrixSymbol("M", x, x)), "whole numbers"),
        (x, sympy.Inverse(sympy.ImmutableMatrix([[0, 1], [0, x]])), "singular"),
        (x, sympy.Function("sin")(x), "cannot be turned"),
        (x, sympy.expand(exp(-((x - 40) ** 2) / 2)), "unexpanded"),
    ]:
        with pytest.raises(sl.InputError, match=words):
            sl.lambdify(args, expr)
