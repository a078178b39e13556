"""Every kind of object in every target, against the library's multiprecision or in-process results."""

import runpy
import shutil
import subprocess
from functools import cache

import jax
import mpmath
import numpy as np
import pytest
import sympy
from hypothesis import given, settings

import symlmg as sl
from symlmg.testing import gauss_polys

from ..helpers import close
from .targets import STRICT, TARGETS, TOLERANCE, build

each_target = pytest.mark.parametrize("target", TARGETS)
a, w = sympy.symbols("a w", positive=True)
A, B, POINT = np.array([[1, 0.1], [0, 0.9]]), np.array([0.05, 0.4]), np.array([0.4, -0.3])
SYSTEM = sl.LinearSystem(
    A, B, drift=[0, 0.1], noise=0.01 * np.eye(2), C=[[1, 0], [1, 1]], sensor_noise=np.diag([0.1, 0.3])
)


@each_target
@settings(max_examples=settings().max_examples // 5)
@given(f=gauss_polys(2, exact=True, growth=True, degree=3))
def test_generated_functions(target, tmp_path_factory, f):
    call, precise = build(f, tmp_path_factory.mktemp("f"), target), [mpmath.mpf(v) for v in POINT]
    for name, expected in zip(("value", "gradient", "hessian"), f.derivatives(precise, 2)):
        close(call(name, POINT), np.ravel(expected), TOLERANCE[target])


@pytest.mark.parametrize(("spacing", "one_product"), [(0.5, True), (1e6, False)])
def test_numpy_multiplies_terms_out_only_where_no_digits_are_lost(spacing, one_product, tmp_path):
    centers = 1e7 + spacing * np.arange(12).reshape(6, 2)
    f = sum(sl.gaussian(c, cov=0.5) * (1 + sl.quadratic(np.eye(2), center=c)) for c in centers)
    (file,) = sl.export(f, tmp_path / "made.py").files
    assert ("EXPONENTS" in file.read_text()) == one_product
    points = centers + POINT
    squares = ((points[:, None] - centers) ** 2).sum(axis=-1)
    close(runpy.run_path(str(file))["value"](points), (np.exp(-squares) * (1 + squares / 2)).sum(axis=1), 1e-8)


def test_limits_are_refused_where_they_would_do_nothing(tmp_path):
    for obj in (a**2, sl.gaussian(0, cov=1), SYSTEM):
        with pytest.raises(sl.InputError, match="limits apply to controllers"):
            sl.export(obj, tmp_path / "made.c", limits=(-1, 1))


@pytest.mark.parametrize("dtype", ["float", None, "int32"])
def test_an_unclear_dtype_is_refused(dtype, tmp_path):
    with pytest.raises(sl.InputError, match="give 'float64' or 'float32'"):
        sl.export(a**2, tmp_path / "made.c", dtype=dtype)


@cache
def game(kind):
    bump = sl.gaussian([a if "symbolic" in kind else 0.7], cov=0.3, on=[0], dim=2) * (w if "symbolic" in kind else 2)
    system = sl.LinearSystem(A + np.linspace(0, 0.1, 4)[:, None, None], B) if "varying" in kind else SYSTEM
    cost = bump + sl.gaussian([0, 1], cov=1) + sl.quadratic(np.eye(2))
    passive = sl.GaussianPolicy(2, K=[0.1, 0.2])
    return sl.solve_lmg(system, cost, sl.FiniteHorizon(4, final=3 * cost, discount=0.9), passive=passive)


@each_target
@pytest.mark.parametrize("kind", ["constant", "varying", "symbolic", "symbolic varying"])
def test_a_game_over_all_steps(target, kind, tmp_path):
    solution, values = game(kind), (0.7, 2.0) * ("symbolic" in kind)
    numbers = solution.subs({a: 0.7, w: 2})
    value = build(solution, tmp_path, target)
    for t in (0, 3, 4):
        close(value("value", POINT, t, *values), [numbers.value[t](POINT)], TOLERANCE[target])
    close(value("gradient", POINT, 1, *values), numbers.value[1].gradient(POINT), TOLERANCE[target])
    mode = build(solution.policy, tmp_path, target, limits=(-0.3, 5), safe=[0.25])
    for x, t in ((POINT, 0), (-POINT, 3), (POINT + 2, 1)):
        close(mode("mode", x, t, *values), [*numbers.policy(x, t, limits=(-0.3, 5)), 0], max(1e-7, TOLERANCE[target]))
    close(mode("mode", [np.nan, 0], 0, *values), [0.25, 2])


@each_target
def test_the_exported_mode_leaves_a_maximum(target, tmp_path):
    policy = sl.solve_lmg(sl.LinearSystem(1, 1), 0, sl.FiniteHorizon(1, final=4 * sl.gaussian(0, cov=1))).policy
    close(abs(build(policy, tmp_path, target, starts=1)("mode", [0.0], 0)), [np.sqrt(2 * np.log(4)), 0], 1e-4)
    assert build(policy, tmp_path, target, starts=1, iterations=2)("mode", [0.0], 0)[1] == 1


@each_target
def test_linear_controllers_and_filters(target, tmp_path):
    tolerance, y = TOLERANCE[target], np.array([0.3, np.nan])
    for Q, criterion in (
        (np.eye(2), sl.FiniteHorizon(5)),
        (np.eye(2), sl.Discounted(0.9)),
        ([[w, 0], [0, 1]], sl.FiniteHorizon(60, final=np.eye(2))),
    ):
        solution = sl.lqr(SYSTEM, Q, 1, criterion, reference=[1, 0])
        numbers = solution.subs({w: 2.0})
        extra = (*[2][: hasattr(criterion, "steps")], *[2.0] * len(solution.free_symbols))
        call = build(solution, tmp_path, target)
        close(call("control", POINT, *extra), numbers.policy(POINT, 2), tolerance)
        close(call("value", POINT, *extra), [numbers.value_at(2 * hasattr(criterion, "steps"))(POINT)], tolerance)
    lqg = sl.lqg(SYSTEM, np.eye(2), 1, sl.FiniteHorizon(5), cov=np.eye(2))
    close(build(lqg, tmp_path, target)("step", POINT, y, 1), np.hstack(lqg.controller.step(POINT, y, 1)), tolerance)
    call = build(SYSTEM, tmp_path, target)
    belief = sl.kalman_belief(SYSTEM, mean=POINT, cov=np.eye(2))
    for found, expected in (
        (call("update", POINT, np.eye(2), y), belief.update(y)),
        (call("predict", POINT, np.eye(2), [2]), belief.predict(2)),
    ):
        close(found, [*expected.mean, *expected.cov.ravel()], tolerance)
    step = sl.lqr(sl.LinearSystem(A, B), np.eye(2), 2, sl.FiniteHorizon(1, final=3 * np.eye(2)))
    found = build(sl.riccati_formula(2, 1), tmp_path, target)("update", A, B[:, None], np.eye(2), [[2]], 3 * np.eye(2))
    close(found, [*step.K[0].ravel(), *step.S[0].ravel()], tolerance)


def test_jax_transformations(tmp_path):
    for solution, values in ((game("constant"), ()), (game("symbolic"), (0.7, 2.0))):
        sl.export(solution, tmp_path / "made.py", backend="jax")
        value = runpy.run_path(str(tmp_path / "made.py"))["value"]
        points = np.array([POINT, 2 * POINT])
        slopes = jax.jit(jax.vmap(jax.grad(lambda x, t, value=value, values=values: value(x, t, *values))))(
            points, np.array([0, 2])
        )
        close(slopes, [game("constant").value[t].gradient(x) for x, t in zip(points, (0, 2))])


def test_parameters_export_the_recursion(tmp_path):
    sizes = []
    for steps in (10, 1000):
        solution = sl.solve_lmg(SYSTEM, w * sl.gaussian([a, 0], cov=1), sl.FiniteHorizon(steps))
        sizes.append(sl.export(2 * solution.value[0], tmp_path / "made.c").files[0].stat().st_size)
    assert sizes[1] < 1.05 * sizes[0]
    close(
        build(2 * solution.value[0], tmp_path, "c")("value", POINT, 1, 3),
        [2 * solution.subs({a: 1, w: 3}).value[0](POINT)],
    )


def test_the_header_works_from_cpp_and_bytes_repeat(tmp_path):
    first, second = (sl.export(game("constant").policy, tmp_path / folder / "made.c") for folder in "ab")
    assert [file.read_bytes() for file in first.files] == [file.read_bytes() for file in second.files]
    assert first.table_bytes > 0 and first.operations["mode"] > 0
    (tmp_path / "a/use.cpp").write_text(
        '#include "made.h"\nint main() { double x[2] = {0, 0}, u[1]; return made_mode(x, 0, u); }\n'
    )
    subprocess.run(
        "gcc -c made.c && g++ -Wall -Werror use.cpp made.o && ./a.out", shell=True, cwd=tmp_path / "a", check=True
    )


@pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="needs gcc-arm-none-eabi")
def test_cortex_m4(tmp_path):
    made = sl.export(game("constant").policy, tmp_path / "made.c", dtype="float32", limits=(-1, 1))
    flags = ["-Os", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
    subprocess.run(["arm-none-eabi-gcc", *STRICT, *flags, "-c", "made.c"], cwd=tmp_path, check=True)
    needs = subprocess.run(
        ["arm-none-eabi-nm", "-uj", "made.o"], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    assert set(needs.stdout.split()) <= {"expf", "fabsf", "floorf", "sqrtf"} and made.error < 1e-4


@pytest.mark.parametrize("bounds", [None, [(-2, 2), (-1, 1)]])
@pytest.mark.parametrize("tolerance", [1e-4, 0.3])
def test_pruning_keeps_its_bound(bounds, tolerance):
    cost = (
        sl.gaussian([1, 0], cov=0.5)
        - sl.gaussian([-1, 0], cov=1) * (1 + sl.coordinates(2)[0])
        + sl.gaussian([9, 0], cov=1)
    )
    value = sl.solve_lmg(sl.LinearSystem(np.eye(2), 0.1 * np.eye(2)), cost, sl.FiniteHorizon(300, discount=0.95)).value[
        0
    ]
    smaller, bound = sl.prune(value, tolerance, bounds=bounds)
    points = np.random.default_rng(0).uniform(*np.transpose(bounds or [(-12, 12)] * 2), (20_000, 2))
    assert (
        abs(smaller(points) - value(points)).max() <= bound <= tolerance and smaller.term_count < 0.8 * value.term_count
    )


def test_a_failed_export_leaves_earlier_files(tmp_path):
    f = sl.gaussian(0, cov=1)
    before = [file.read_bytes() for file in sl.export(f, tmp_path / "made.c").files]
    (tmp_path / "made_test.c").mkdir()
    for obj, options, words in [
        (2 * f, {"self_test": True}, "cannot be written"),
        (f, {"name": "no good"}, "name is"),
        (1e60 * f, {"dtype": "float32"}, "float32"),
        (a / 10**60, {"dtype": "float32"}, "float32"),
        (sl.gaussian(5000000.2, cov=0.01), {"dtype": "float32"}, "float32"),
        (sympy.besselj(0, a), {}, "besselj"),
        ("a + 1", {}, "text"),
        (f, {"dtype": "int8"}, "dtype"),
    ]:
        with pytest.raises(sl.InputError, match=words):
            sl.export(obj, tmp_path / "made.c", **options)
    assert [(tmp_path / name).read_bytes() for name in ("made.c", "made.h")] == before and len(
        list(tmp_path.iterdir())
    ) == 3
