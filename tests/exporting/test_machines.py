"""Exported C works or fails to compile, whatever the compiler, its flags, the target and the user's names."""

import re
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
import sympy

import symlmg as sl
from symlmg.codegen.printers.escaping import identifier

from .targets import STRICT

a, b = sympy.symbols("a b", real=True)
PLANT = sl.LinearSystem([[1, 0.1], [0, 0.9]], [0.05, 0.4], noise=0.01 * np.eye(2), C=[[1, 0]], sensor_noise=0.1)
WALK = sl.LinearSystem(np.eye(2), 0.1 * np.eye(2))
WELLS = sl.quadratic(0.1) - sum((5 + k) * sl.gaussian(1.5 * k - 2, cov=0.1) for k in range(4))
HEADERS = """
    assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign stdarg stdatomic
    stdbool stddef stdint stdio stdlib stdnoreturn string tgmath threads time uchar wchar wctype
"""
INCLUDES = "".join(f"#include <{name}.h>\n" for name in HEADERS.split())


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"needs {tool}")


each_compiler = pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=needs("clang"))])


def run(folder, *command, text=None):
    return subprocess.run(command, cwd=folder, input=text, capture_output=True, text=True, timeout=300, check=False)


def succeed(folder, *command, text=None):
    done = run(folder, *command, text=text)
    assert not done.returncode, (command, done.stdout[:2000], done.stderr[:2000])
    return done.stdout


def game(center, criterion):
    return sl.solve_lmg(WALK, 2 * sl.gaussian([center, 0], cov=0.2) - sl.gaussian([0, 0], cov=4), criterion)


KINDS = {
    "constant": lambda: sympy.Integer(3),
    "nothing": lambda: sl.lambdify(a, sympy.zeros(0, 2)),
    "formula": lambda: sl.lambdify([a, b, sympy.Symbol("idle")], [sympy.Max(a, b) ** 1.5, a > b, sympy.oo, a % b, 0]),
    "zero": lambda: 0 * sl.gaussian(0, cov=1),
    "quadratic": lambda: sl.quadratic(np.eye(2)),
    "bumps": lambda: sum(sl.gaussian([k, -k], cov=1 + k) * (1 + sl.coordinates(2)[0]) for k in range(11)),
    "symbolic value": lambda: game(a, sl.FiniteHorizon(12)),
    "mode": lambda: game(1, sl.FiniteHorizon(3)).policy,
    "mode among wells": lambda: sl.solve_lmg(sl.LinearSystem(1, 1), WELLS, sl.FiniteHorizon(3)).policy,
    "symbolic regulator": lambda: sl.lqr(PLANT, [[1 + a**2, 0], [0, 1]], 1, sl.FiniteHorizon(20)),
    "affine": lambda: sl.GaussianPolicy(1, K=np.zeros((3, 1, 2)), k=np.ones((3, 1))),
    "lqg": lambda: sl.lqg(PLANT, np.eye(2), 1, sl.FiniteHorizon(4), cov=np.eye(2)),
    "filter": lambda: PLANT,
    "riccati": lambda: sl.riccati_formula(2, 1),
}


@cache
def kind_named(name):
    return KINDS[name]()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_free_of_warnings(kind, dtype, tmp_path):
    made = sl.export(kind_named(kind), tmp_path / "made.c", dtype=dtype, self_test=kind != "nothing")
    sources = [file.name for file in made.files if file.suffix == ".c"]
    for compiler, for_cpp in (("gcc", "g++"), ("clang", "clang++")):
        if shutil.which(compiler):
            succeed(tmp_path, compiler, *STRICT, "-c", *sources)
            succeed(tmp_path, for_cpp, *STRICT[1:], "-fsyntax-only", "-I.", "-xc++", "-", text='#include "made.h"\n')
    if len(sources) > 1:
        succeed(tmp_path, "gcc", "made.o", "made_test.o", "-lm")
        succeed(tmp_path, "./a.out")


FAST_FLAGS = [
    "-O2",
    "-Ofast",
    "-O2 -ffast-math",
    "-O2 -ffinite-math-only",
    "-O2 -ffast-math -fno-finite-math-only -ffp-contract=on",
    "-O2 -fassociative-math -freciprocal-math -fno-signed-zeros -fno-trapping-math",
    "-Ofast -fno-fast-math -ffp-contract=on",
]
USES_BOTH = r"""
#include <math.h>
#include <stdio.h>
#include "steer.h"
#include "formula.h"
int main(void) {
    double predicted[2] = {0.1, 0.2}, y[1] = {NAN}, u[1], out[4];
    steer_step(predicted, y, 1, u, predicted);
    formula_value(0.7, 0.7, out);
    printf("%.17g %.17g %g %g %g %g", u[0], predicted[0], out[0], out[1], out[2], out[3]);
    predicted[0] = INFINITY;
    steer_step(predicted, y, 1, u, predicted);
    printf(" %g", u[0]);
}
"""


@each_compiler
def test_fast_math_works_or_does_not_compile(compiler, tmp_path):
    lqg, lost = kind_named("lqg"), sympy.Add(sympy.Add(a, 1e20, evaluate=False), -1e20, evaluate=False)
    sl.export(lqg, tmp_path / "steer.c")
    formulas = [sympy.sqrt(a**2 - b**2), sympy.Max(sympy.log(-a), 1), sympy.floor(70 * a / 49), lost]
    sl.export(sl.lambdify([a, b], formulas), tmp_path / "formula.c")
    u, following = lqg.controller.step([0.1, 0.2], [np.nan], 1)
    succeed(tmp_path, compiler, "-c", "-I.", "-xc", "-", "-o", "use.o", text=USES_BOTH)
    refused = []
    for flags in FAST_FLAGS + ["-O2 -fno-honor-nans", "-O2 -fno-honor-infinities"] * (compiler == "clang"):
        built = run(tmp_path, compiler, *flags.split(), "-march=native", "steer.c", "formula.c", "use.o", "-lm")
        if built.returncode:
            assert "-fno-fast-math" in built.stderr
            refused.append(flags)
        else:
            found = list(map(float, succeed(tmp_path, "./a.out").split()))
            np.testing.assert_allclose(found, [u[0], following[0], 0, np.nan, 1, 0, 0], rtol=1e-13, err_msg=flags)
    assert not {FAST_FLAGS[0], FAST_FLAGS[-1]}.intersection(refused)


ON_AVR = r"""
#include <avr/interrupt.h>
#include <avr/io.h>
#include <avr/sleep.h>
#include <stdlib.h>
#include "made.h"
int main(void) {
    char text[16];
    const float x[1] = {2.0f};
    UCSR0B = 1 << TXEN0;
    dtostrf(made_value(x), 9, 5, text);
    text[9] = '\n';
    for (int i = 0; i < 10; ++i) { loop_until_bit_is_set(UCSR0A, UDRE0); UDR0 = text[i]; }
    cli();
    sleep_mode();
}
"""


@needs("avr-gcc")
@needs("simavr")
def test_a_processor_with_16_bit_integers_and_32_bit_doubles(tmp_path):
    avr = ["avr-gcc", "-std=c99", "-Os", "-mmcu=atmega328p"]
    bumps = sum(sl.gaussian(k, cov=2) for k in range(9))
    sl.export(bumps, tmp_path / "made.c", dtype="float32")
    succeed(tmp_path, *avr, "-I.", "made.c", "-xc", "-", "-lm", text=ON_AVR)
    shown = run(tmp_path, "simavr", "-m", "atmega328p", "-f", "16000000", "a.out")
    (found,) = re.findall(r"\d\.\d{5}", shown.stdout + shown.stderr)
    assert float(found) == pytest.approx(np.exp(-((np.arange(9) - 2) ** 2) / 4).sum(), abs=2e-5)
    sl.export(sl.lqr(sl.LinearSystem(1, 1), 1, 1, sl.AverageCost()), tmp_path / "made.c", dtype="float32")
    succeed(tmp_path, *avr, *STRICT, "-c", "made.c")
    long = sl.lqr(sl.LinearSystem(1, 1), 1 + a**2, 1, sl.FiniteHorizon(40_000))
    for obj, dtype, words in ((bumps, "float64", "too few digits"), (long, "float32", "int cannot count")):
        sl.export(obj, tmp_path / "made.c", dtype=dtype)
        built = run(tmp_path, *avr, "-c", "made.c")
        assert built.returncode and words in built.stderr


@each_compiler
def test_no_name_collides_with_the_standard_headers(compiler, tmp_path):
    settings = [compiler, "-D_GNU_SOURCE", "-I.", "-xc", "-"]
    words = set(re.findall(r"\b[A-Za-z]\w*", succeed(tmp_path, *settings, "-E", "-dD", "-P", text=INCLUDES)))
    names = sorted({identifier(word) for word in words | {"class", "new", "not_eq", "typeof_unqual"}})
    declarations = "".join(f"double own_{i}(double {name}) {{ return {name}; }}\n" for i, name in enumerate(names))
    assert len(names) > 3000
    succeed(tmp_path, *settings, "-fsyntax-only", "-w", text=INCLUDES + declarations)
    succeed(tmp_path, compiler, "-xc++", "-", "-fsyntax-only", text=declarations)
    sl.export(sum(map(sympy.Symbol, ["I", "complex", "stdout", "PRId32", "si_pid"])), tmp_path / "si.c")
    succeed(tmp_path, *settings, "-fsyntax-only", text=INCLUDES + '#include "si.h"\n')


def damaged(tmp_path, obj, dtype, old, new):
    """How the self-test ends after the code is changed."""
    source = sl.export(obj, tmp_path / "made.c", dtype=dtype, self_test=True).files[0]
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))
    succeed(tmp_path, "gcc", "made.c", "made_test.c", "-lm")
    return run(tmp_path, "./a.out").returncode


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_self_test_notices_faults(dtype, tmp_path):
    beside_a_giant = sympy.Matrix([1e12 * a, 0.625 * a])
    assert damaged(tmp_path, beside_a_giant, dtype, "0.625", "0.626")
    assert damaged(tmp_path, sympy.Piecewise((a, a > 0), (0.625 * a, True)), dtype, "0.625", "0.626")
    assert damaged(tmp_path, 0.625 * sympy.sqrt(a - 50), dtype, "0.625", "0.626")
    assert damaged(tmp_path, sympy.Max(a, 1), dtype, "a == a", "1")
    assert not damaged(tmp_path, beside_a_giant, dtype, "0.625", "0.625")


def test_the_error_of_float32_is_that_of_the_worst_entry(tmp_path):
    def error(expr):
        return sl.export(expr, tmp_path / "made.c", dtype="float32").error

    assert error(sympy.Matrix([1e12 * a, sympy.sqrt(a**2 + 10**8) - 10**4])) > 0.1
    assert 0 < error(sympy.log(a - 50)) < 1e-5
    assert np.isnan(error(sympy.log(-1 - a**2)))
