"""Exported receding-horizon controllers, against the controllers that they were made from."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
import sympy

import symlmg as sl
from benchmarks.cortex import emulated
from tests.planning.receding.test_mpc import CART, SAFE, SHIFTED, STEPS, cart, goal, origin, top, unit, weight

from .targets import STRICT


def loaded(controller, folder, dtype, compiler="gcc", **options):
    """``step(x, *parameters)``, which gives the control and the status, after the self-test has passed."""
    made = sl.export(controller, folder / "pilot.c", dtype=dtype, self_test=True, **options)
    subprocess.run([compiler, *STRICT, "-fPIC", "-shared", "pilot.c", "-o", "pilot.so", "-lm"], cwd=folder, check=True)
    subprocess.run([compiler, *STRICT, "pilot_test.c", folder / "pilot.so", "-o", "test"], cwd=folder, check=True)
    subprocess.run([folder / "test"], check=True)
    library, state = ctypes.CDLL(str(folder / "pilot.so")), np.full(20_000, np.nan, dtype)
    library.pilot_init(state.ctypes)

    def step(*arguments):
        arrays, u = [np.array(value, dtype) for value in arguments], np.full(3, np.nan, dtype)
        passed = [array.ctypes if array.ndim else np.ctypeslib.as_ctypes(array) for array in arrays]
        status = library.pilot_step(state.ctypes, *passed, u.ctypes)
        return u[~np.isnan(u)], status

    return step, made


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-3)])
def test_c_follows_a_moving_goal_and_survives_bad_inputs(dtype, tolerance, tmp_path):
    controller, state = cart(safe=0.25, parameters={goal: np.zeros(STEPS + 1)}), np.array([-2, 1.2])
    step, made = loaded(controller, tmp_path, dtype, parameters=[top, goal, unit, weight, origin])
    assert "alloc" not in made.files[0].read_text() and made.operations["step"] < 1e10
    for t in range(30):
        goals = np.sin((t + np.arange(STEPS + 1)) / 9)
        (u, status), expected = step(state, 0.8, goals, 1, 1, 0), controller(state, goal=goals)
        np.testing.assert_allclose(u, expected, atol=tolerance)
        assert status == controller.status
        state = CART.step(state, expected)
    for planned in controller.last.controls[1:]:
        assert step(state, np.nan, goals, 1, 1, 0) == (pytest.approx(planned, abs=tolerance), SHIFTED)
    assert step([np.inf, 0], 0.8, goals, 1, 1, 0) == (0.25, SAFE)


def test_tables_three_controls_and_options_of_the_export(tmp_path):
    system = sl.LinearSystem([[1, 0.2], [0, 1]], [[0.1, 0, 0], [0.1, 0.2, 0]])
    problem = system, sl.quadratic(np.eye(2)) + sl.gaussian([1, 0], cov=0.5), sl.FiniteHorizon(6)
    compiler, R = "clang" if shutil.which("clang") else "gcc", np.diag([0.1, 0.1, 0])
    step, _ = loaded(sl.mpc(*problem, R=R), tmp_path, "float32", compiler, limits=(-1, 0.5), safe=0.5, iterations=50)
    for state in ([2, 0], [0.3, -0.1]):
        np.testing.assert_allclose(
            step(state)[0], sl.ilqr(*problem, state, R=R, limits=(-1, 0.5)).controls[0], atol=2e-3
        )
    for _ in range(6):
        u, status = step([np.nan, 0])
    assert (u == 0.5).all() and status == SAFE


@pytest.mark.skipif(not all(map(shutil.which, ["arm-none-eabi-gcc", "qemu-system-arm"])), reason="needs an emulator")
def test_the_self_test_passes_on_a_cortex_m4_and_sees_a_fault(tmp_path):
    source = sl.export(cart(), tmp_path / "pilot.c", dtype="float32", self_test=True).files[0]
    assert emulated(tmp_path, ["pilot.c", "pilot_test.c"], "-O0").strip() == "0 failures"
    source.write_text(source.read_text().replace("0.25f", "0.26f"))
    with pytest.raises(subprocess.CalledProcessError) as failure:
        emulated(tmp_path, ["pilot.c", "pilot_test.c"], "-O0")
    assert b"expected" in failure.value.stdout


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("pilot.py", {}, "only as C"),
        ("pilot.c", {"starts": 2}, "leave out starts"),
        ("pilot.c", {"parameters": [sympy.Symbol("goal")]}, "leaves out"),
    ],
)
def test_refusals(name, options, words, tmp_path):
    with pytest.raises(sl.InputError, match=words):
        sl.export(cart(), tmp_path / name, **options)
