"""Kernels on disk are used at once, and only where they fit."""

import os
import sys

import llvmlite
import numpy as np
import pytest

from symlmg.codegen import cache
from symlmg.codegen.llvm import machine

from ..helpers import run_python

#: Small calls of each kind of kernel. It prints their results, and whether NumPy or the tracer did any work.
CALLS = """
import os, sys, numpy as np, sympy, symlmg as sl
from symlmg.codegen import compiler, kernel
if os.environ["AT_ONCE"]:
    compiler.PATIENCE = 0
traced, trace = [], kernel.Kernel.trace
kernel.Kernel.trace = lambda *arguments: traced.append(True) or trace(*arguments)
x = sympy.Symbol("x")
regulator = sl.lqr(sl.LinearSystem(1, 1), 1, 1, sl.FiniteHorizon(1, final=1))
print(sl.gaussian(0, cov=1)(0.0), regulator.S[0].item(), sl.lambdify(x, x**3)(2.0))
print(sum(job.code is not None for job in compiler._jobs.values()), len(traced))
"""


def run_calls(folder, at_once=True):
    """How many kernels were machine code, and how many solvers were traced."""
    results, counts = run_python(CALLS, SYMLMG_CACHE=str(folder), AT_ONCE="yes" * at_once).splitlines()
    assert results == "1.0 1.5 8.0"
    return tuple(map(int, counts.split()))


def test_a_filled_cache_is_used_at_once_and_a_damaged_one_is_mended(tmp_path):
    assert run_calls(tmp_path, at_once=False) == (0, 0) and not list(tmp_path.iterdir())
    assert run_calls(tmp_path) == (3, 1)
    assert run_calls(tmp_path, at_once=False) == (3, 0)
    for i, path in enumerate(sorted(tmp_path.iterdir())):
        stored = path.read_bytes()
        path.write_bytes(stored[: len(stored) // 2] if i % 2 else stored[:-1] + bytes([stored[-1] ^ 1]))
    assert run_calls(tmp_path) == (3, 1)
    assert run_calls(tmp_path, at_once=False) == (3, 0)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert run_calls(tmp_path / "file" / "below") == (3, 1)


def test_a_library_that_changed_after_its_import_shares_no_keys(tmp_path, monkeypatch):
    (tmp_path / "module.py").touch()
    written = (tmp_path / "module.py").stat().st_ctime
    monkeypatch.setattr(cache, "LIBRARY", str(tmp_path))
    digests = []
    for imported in (written + 1, written + 2, written - 1, written - 2):
        monkeypatch.setattr(cache, "_imported_at", imported)
        digests.append(cache.sources.__wrapped__())
    assert digests[0] == digests[1] and len(set(digests)) == 3


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    monkeypatch.setenv("SYMLMG_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "replace", refuse)
    cache.save("key", b"code")
    assert cache.load("key") is None and not list(tmp_path.iterdir())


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


def test_an_entry_under_another_name_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("SYMLMG_CACHE", str(tmp_path))
    cache.save("first", b"code")
    (tmp_path / "second.kernel").write_bytes((tmp_path / "first.kernel").read_bytes())
    assert cache.load("first") == b"code" and cache.load("second") is None
