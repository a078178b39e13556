"""Answers must not change when only the description of a problem does. These fixtures vary how it is computed."""

import math
from collections import defaultdict

import pytest

from symlmg.algebra.numeric import evaluation
from symlmg.codegen import batches, compiler

#: The patience before routines are compiled, and whether Numba compiles the loops around them.
STAGES = {"numpy": (math.inf, False), "routines": (1e-30, False), "loops": (0, True)}


def _hide(monkeypatch, owner, name, empty):
    """Make an attribute read as ``empty()`` on every instance, even on those that already hold compiled code."""
    hidden = property(lambda self: empty(), lambda self, value: vars(self).update({name: value}))
    monkeypatch.setattr(owner, name, hidden, raising=False)


@pytest.fixture(params=STAGES)
def stage(request, monkeypatch):
    """Run a test in each stage of compiling, whatever earlier tests have compiled.

    Trajectory planners compile their routines at once, so for them the first two stages are the same.
    """
    patience, loops = STAGES[request.param]
    monkeypatch.setattr(compiler, "PATIENCE", patience)
    monkeypatch.setattr(compiler, "_spent", defaultdict(float))
    if not loops:
        monkeypatch.setattr(compiler, "LOOP_EFFORT", math.inf)
        monkeypatch.setattr(compiler.Loop, "is_compiled", False)
    if request.param == "numpy":
        monkeypatch.setattr(compiler, "repays", lambda *work: False)
        monkeypatch.setattr(evaluation, "_kernels", {})
        _hide(monkeypatch, batches.Runner, "kernel", lambda: None)
        _hide(monkeypatch, evaluation.Evaluator, "direct", dict)
    return request.param
