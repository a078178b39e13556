"""Answers must not change when only the description of a problem does. These fixtures vary how it is computed."""

import math

import pytest

from symlmg.codegen import compiler

#: The patience before routines are compiled, and whether Numba compiles the loops around them.
STAGES = {"numpy": (math.inf, False), "routines": (1e-30, False), "loops": (0, True)}


@pytest.fixture(params=STAGES)
def stage(request, monkeypatch):
    """Run a test in each stage of compiling, whatever earlier tests have compiled."""
    patience, loops = STAGES[request.param]
    monkeypatch.setattr(compiler, "PATIENCE", patience)
    if not loops:
        monkeypatch.setattr(compiler, "LOOP_EFFORT", math.inf)
        monkeypatch.setattr(compiler.Loop, "is_compiled", False)
    return request.param
