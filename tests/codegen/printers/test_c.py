"""Whole solvers as C, against the same functions in Python."""

import ctypes
import subprocess

import numpy as np
import pytest

from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine
from symlmg.codegen.printers import c, c_selftest
from symlmg.exporting import measurement
from symlmg.fields import FLOAT
from symlmg.fields.trace import TRACE
from tests.exporting.targets import STRICT

from .. import solvers

F, H, _, VALUES = solvers.sweep_arguments(13, 4, 5)
_, LABELS, _, _ = solvers.tally_arguments(3)
CONTROLS = np.random.default_rng(0).normal(size=(6, 11))


def _descent(field, x, table):
    path = solvers.Path(field.buffer((21, 2)), field.buffer(20))
    path.states[0] = x[:2]
    status, cost, rollouts = _run(solvers.DESCEND, field, path, field.buffer(20), 8, 1e-2)
    return {"u": path.controls, "found": [cost, rollouts], "status": status}


def _sweep(field, x, table):
    gains, values = field.buffer((5, 4, 13)), field.buffer((6, 13, 13))
    values[-1] = VALUES[-1] * x[0]
    status = _run(solvers.SWEEP, field, table("DYNAMICS", F), table("COSTS", H), gains, values)
    return {"gain": gains[0], "status": status}


def _tally(field, x, table):
    counts = field.buffer(2, int)
    seen, best, place, first, new, late = _run(solvers.TALLY, field, x, table("LABELS", LABELS), counts, x[1] > 0)
    return {"found": [*seen, *counts, best, place, first, *new, late]}


def _score(field, x, table):
    totals = field.buffer(11)
    _run(solvers.SCORE, field, x[:2], table("CONTROLS", CONTROLS), totals)
    return {"totals": totals}


def _run(kernel, field, *arguments):
    return (kernel.function if field is FLOAT else kernel)(field, *arguments)


SOLVERS = {"descent": _descent, "sweep": _sweep, "tally": _tally, "score": _score}


@pytest.fixture(scope="module")
def program():
    program = Program(["Solvers."], samples={"x": np.random.default_rng(1).normal(size=(8, 12)) / 2})
    for name, solver in SOLVERS.items():
        routine = Routine(name)

        def table(stem, values, routine=routine):
            return routine.table(program.table(stem, values, "Data."), values)

        with routine.graph.tracing():
            program.add(routine.returns(**solver(TRACE, routine.array("x", 12), table)), "A solver.")
    return program


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 2e-3)])
def test_c_agrees_with_python_and_passes_its_self_test(program, dtype, tolerance, tmp_path):
    cases = measurement.test_cases(program, measurement.run_samples(program, dtype), dtype)
    source = c.source(program, "made", dtype, "made.h")
    (tmp_path / "made.h").write_text(c.header(program, "made", dtype))
    (tmp_path / "made.c").write_text(source)
    (tmp_path / "test.c").write_text(c_selftest.self_test(cases, "made", dtype, "made.h"))
    subprocess.run(["gcc", *STRICT, "-O2", "-fPIC", "-shared", "made.c", "-o", "made.so"], check=True, cwd=tmp_path)
    subprocess.run(["gcc", *STRICT, "test.c", tmp_path / "made.so", "-o", "test", "-lm"], check=True, cwd=tmp_path)
    subprocess.run([tmp_path / "test"], check=True)
    assert source.count("static void made_rollout") == 1
    assert "alloc" not in source

    library = ctypes.CDLL(str(tmp_path / "made.so"))
    for name, solver in SOLVERS.items():
        for x in program.samples["x"].astype(dtype):
            expected = solver(FLOAT, x.astype(float), lambda _, values: values)
            status = expected.pop("status", None)
            outputs = [np.empty(np.shape(values), dtype) for values in expected.values()]
            returned = library[f"made_{name}"](x.ctypes, *(output.ctypes for output in outputs))
            assert status is None or returned == status
            for output, values in zip(outputs, expected.values()):
                np.testing.assert_allclose(output, values, rtol=tolerance, atol=tolerance)
