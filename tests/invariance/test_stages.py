"""NumPy, compiled routines and compiled loops give the same NaNs and make the same decisions."""

import numpy as np
import pytest
import sympy

import symlmg as sl
from symlmg.codegen import compiler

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
