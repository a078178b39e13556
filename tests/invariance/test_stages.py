"""NumPy, compiled routines and compiled loops give the same NaNs and make the same decisions."""

import sys

import llvmlite
import numpy as np
import pytest
import sympy

import symlmg as sl
from symlmg.codegen import cache, compiler, numba_loops
from symlmg.codegen.llvm import machine

from ..helpers import run_python

x, y = sympy.symbols("x y")


def _doubled(values):
    return 2 * values[0]


LONG_LIVED = sl.lambdify(x, x**3 + 7), sl.gaussian([0.5], cov=2), compiler.Loop(_doubled)


@pytest.mark.parametrize("visit", ["first", "after every stage has run"])
def test_the_fixture_gives_its_stage(visit, stage, monkeypatch):
    formula, bump, loop = LONG_LIVED
    used_numpy = []
    with monkeypatch.context() as patch:
        errstate = np.errstate
        formula(1.0), bump([0.5])
        patch.setattr(np, "errstate", lambda **kinds: used_numpy.append(True) or errstate(**kinds))
        for function, point, expected in ((formula, 2.0, 15), (bump, [0.5], 1)):
            used_numpy.clear()
            assert function(point) == expected and bool(used_numpy) == (stage == "numpy")
    assert hasattr(loop.suited_to(1e-6), "py_func") == (stage == "loops")


def _residue(values):
    return values[0] * values[1] - values[2]


def test_a_loop_rounds_as_python_does(stage):
    assert compiler.Loop(_residue).suited_to(1e-6)(np.array([0.1, 0.1, 0.1 * 0.1])) == 0


def test_a_model_steps_to_the_same_bits(stage):
    system = sl.NonlinearSystem.from_continuous([x * y - x**2 / 3], [x], [y], 0.1, method="euler")
    states, controls = np.random.default_rng(0).random((2, 200, 1))
    rates = controls * states + -states * states / 3
    np.testing.assert_array_equal(system.step(states, controls), states + 0.1 * rates)


WITHOUT_NUMBA = """
import numpy as np, sympy, symlmg as sl
from symlmg.codegen import compiler
compiler.PATIENCE = 0
x, u = sympy.symbols("x u")
plant, horizon = sl.LinearSystem(0.9, 1, noise=0.1, C=1, sensor_noise=1), sl.FiniteHorizon(8)
curved, cost = sl.NonlinearSystem([x + sympy.sin(u)], [x], [u]), x**2 + u**2
bump, readings = sl.quadratic(1) - sl.gaussian(1, cov=1), np.linspace(0, 1, 30)
grid = sl.Grid(sl.LinearSystem(0.9 * np.eye(2), 0.3 * np.eye(2)), [(-3, 3, 40)] * 2)
chain = sl.FiniteSystem([np.eye(2), np.eye(2)[::-1]])
for found in (
    sl.kalman_smoother(plant, readings, mean=0, cov=1).mean,
    sl.lqr(plant, 1, 1, horizon).K,
    sl.solve_lmg(plant, bump, horizon).policy([0.3], 0),
    sl.solve_lmg(grid, sl.gaussian([0, 0], cov=1), sl.Discounted(0.95)).value([0.5, 0.5]),
    sl.ilqr(curved, cost, horizon, [1.0]).cost,
    sl.cem(curved, cost, horizon, [1.0], samples=50, iterations=3, rng=0).cost,
    sl.plan(plant, bump, horizon, [1.0], R=1).cost,
    sl.mcts(chain, [[1, 0.5], [0, 1]], sl.Discounted(0.5), 0, simulations=50, rng=0).action,
):
    print(np.sum(found))
"""


def test_every_solver_works_with_numba_switched_off():
    expected = []
    exec(WITHOUT_NUMBA.replace("compiler.PATIENCE = 0", ""), {"print": expected.append})
    found = run_python(WITHOUT_NUMBA, NUMBA_DISABLE_JIT="1").split()
    np.testing.assert_allclose(np.array(found, float), expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("owner", "name", "other"),
    [
        (sys, "version", "3.14.0 free-threading build"),
        (sys, "abiflags", "td"),
        (sys, "gettotalrefcount", int),
        (np, "__version__", "9"),
        (llvmlite, "__version__", "9"),
        (machine.binding, "get_process_triple", lambda: "riscv64-unknown-linux-gnu"),
        (machine, "_processor", lambda: ("generic", "")),
        (cache, "object", type("Wider", (), {"__slots__": ("a", "b")})),
        (cache, "sources", lambda: "another release"),
    ],
)
def test_another_interpreter_or_processor_has_other_keys(owner, name, other, monkeypatch):
    own = machine.platform()
    assert machine.platform.__wrapped__() == own
    monkeypatch.setattr(owner, name, other, raising=False)
    assert machine.platform.__wrapped__() != own


def test_a_loop_is_kept_apart_for_each_setting_of_numba(tmp_path, monkeypatch):
    monkeypatch.setenv("SYMLMG_CACHE", str(tmp_path))
    for checks, entries in ((None, 1), (None, 1), (1, 2)):
        monkeypatch.setattr(numba_loops.numba.config, "BOUNDSCHECK", checks)
        monkeypatch.setattr(numba_loops, "_loops", {})
        assert numba_loops.compiled(_doubled)(np.ones(1)) == 2 and len(list(tmp_path.iterdir())) == entries


def test_an_entry_under_another_name_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("SYMLMG_CACHE", str(tmp_path))
    cache.save("first", b"code")
    (tmp_path / "second.kernel").write_bytes((tmp_path / "first.kernel").read_bytes())
    assert cache.load("first") == b"code" and cache.load("second") is None
