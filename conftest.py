"""Settings for the whole suite. HYPOTHESIS_PROFILE=long runs the properties far longer, on fresh examples."""

import math
import os

import pytest
from hypothesis import HealthCheck, settings

from symlmg.algebra.numeric import evaluation
from symlmg.codegen import batches, compiler, kernel

common = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=25, derandomize=True, **common)
settings.register_profile("long", max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "1000")), **common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
os.environ.setdefault("MPLBACKEND", "Agg")


def _hide(monkeypatch, owner, name, empty):
    """Make an attribute read as ``empty()`` on every instance, even on those that already hold compiled code."""
    hidden = property(lambda self: empty(), lambda self, value: vars(self).update({name: value}))
    monkeypatch.setattr(owner, name, hidden, raising=False)


@pytest.fixture(params=["numpy", "compiled"])
def stage(request, monkeypatch):
    """Run a test through NumPy and then as machine code, whatever earlier tests have compiled.

    What never runs in NumPy, as the trajectory planners do not, is compiled in both.
    """
    machine_code = compiler.machine_code

    def only_if_needed(identity, seconds, *how):
        return machine_code(identity, seconds, *how) if seconds == math.inf else None

    monkeypatch.setattr(compiler, "PATIENCE", 0)
    if request.param == "numpy":
        monkeypatch.setattr(compiler, "machine_code", only_if_needed)
        monkeypatch.setattr(evaluation, "_kernels", {})
        _hide(monkeypatch, kernel.Kernel, "recent", dict)
        _hide(monkeypatch, batches.Runner, "kernel", lambda: None)
        _hide(monkeypatch, evaluation.Evaluator, "direct", dict)
    return request.param
