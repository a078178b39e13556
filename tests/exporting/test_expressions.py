"""SymPy expressions as code, without the traps that users of other tools report."""

import numpy as np
import pytest
import sympy
from sympy import E, Rational, exp, pi, sqrt

import symlmg as sl
from symlmg.codegen.differentiation import gradient, jacobian
from symlmg.codegen.expressions import Tracer
from symlmg.codegen.kernels import Step
from symlmg.codegen.routine import Routine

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


def test_every_function_in_process(both_paths):
    close(sl.lambdify([x, y], ALL)([0.3, 0.6], 0.7)[0], ALL.subs({x: 0.3, y: 0.7}).evalf(30), 1e-14)
    angles = np.concatenate([np.linspace(-1000, 1000, 100_001), [1e5, 1e9, -1e22, np.nan]])
    np.testing.assert_allclose(
        sl.lambdify(x, [sympy.sin(x), sympy.cos(x)])(angles).T, [np.sin(angles), np.cos(angles)], rtol=1e-15, atol=1e-22
    )


def test_traced_derivatives_match_sympy():
    routine, out = Routine("f"), np.empty((2, len(SMOOTH), 2))
    point = routine.array("point", 2)
    traced = Tracer({x: point[0], y: point[1]}).array(SMOOTH)
    routine.returns(out=[jacobian(traced, point), [gradient(entry, point) for entry in traced]])
    Step(routine).call(np.array([0.3, 0.7]), out)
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
    for found in (sl.lambdify(x, expr)(at), build(expr, tmp_path, "c")("value", at)):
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
        (x, sympy.I * x, "real"),
        (x, sympy.Function("sin")(x), "cannot be turned"),
        (x, sympy.expand(exp(-((x - 40) ** 2) / 2)), "unexpanded"),
    ]:
        with pytest.raises(sl.InputError, match=words):
            sl.lambdify(args, expr)
