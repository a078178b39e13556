"""NumPy and machine code give the same NaNs and make the same decisions."""

import numpy as np
import pytest
import sympy

import symlmg as sl
from symlmg.codegen.kernel import Kernel
from symlmg.fields import FLOAT
from symlmg.fields.staging import staged

x, y = sympy.symbols("x y")


@staged
def _residue(field, values):
    return values[0] * values[1] - values[2]


RESIDUE = Kernel(_residue, fused=False)
LONG_LIVED = sl.lambdify(x, x**3 + 7), sl.gaussian([0.5], cov=2)


@pytest.mark.parametrize("visit", ["first", "after every stage has run"])
def test_the_fixture_gives_its_stage(visit, stage, monkeypatch):
    formula, bump = LONG_LIVED
    used_numpy = []
    with monkeypatch.context() as patch:
        errstate = np.errstate
        formula(1.0), bump([0.5])
        patch.setattr(np, "errstate", lambda **kinds: used_numpy.append(True) or errstate(**kinds))
        for function, point, expected in ((formula, 2.0, 15), (bump, [0.5], 1)):
            used_numpy.clear()
            assert function(point) == expected and bool(used_numpy) == (stage == "numpy")
    assert (RESIDUE(FLOAT, np.ones(3), seconds=1e-6) == 0) and bool(RESIDUE.recent) == (stage == "compiled")


def test_an_unfused_kernel_rounds_as_python_does(stage):
    assert RESIDUE(FLOAT, np.array([0.1, 0.1, 0.1 * 0.1]), seconds=1e-6) == 0


def test_a_model_steps_to_the_same_bits(stage):
    system = sl.NonlinearSystem.from_continuous([x * y - x**2 / 3], [x], [y], 0.1, method="euler")
    states, controls = np.random.default_rng(0).random((2, 200, 1))
    rates = controls * states + -states * states / 3
    np.testing.assert_array_equal(system.step(states, controls), states + 0.1 * rates)
