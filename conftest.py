"""Settings for the whole suite. HYPOTHESIS_PROFILE=long runs the properties far longer, on fresh examples."""

import os

import pytest
from hypothesis import HealthCheck, settings

from symlmg.codegen import compiler

common = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=25, derandomize=True, **common)
settings.register_profile("long", max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "1000")), **common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(params=[0, float("inf")], ids=["compiled", "numpy"])
def both_paths(request, monkeypatch):
    """Run a test with kernels compiled at once, and with none compiled anew."""
    monkeypatch.setattr(compiler, "PATIENCE", request.param)
