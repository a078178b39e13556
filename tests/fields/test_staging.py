"""A staged function does in a trace what it does in Python, or is refused."""

import runpy

import numpy as np
import pytest

from symlmg.codegen.kernel import Kernel
from symlmg.fields import FLOAT
from symlmg.fields.staging import staged
from symlmg.fields.tracing.nodes import TraceError

from ..codegen.test_kernel import both
from ..helpers import seeds
from . import programs


@pytest.mark.parametrize("seed", seeds(12))
def test_random_programs(seed, tmp_path):
    (file := tmp_path / "program.py").write_text(programs.source(seed))
    kernel = Kernel(runpy.run_path(str(file))["main"], lengths=["data"])
    rng = np.random.default_rng(seed)
    for n in [0, 1, 2, 3] * 6:
        # Numbers with few bits keep the arithmetic exact, and so the decisions the same.
        both(kernel, rng.integers(-8, 9, 4 + n) / 4, rng.integers(-4, 5, (11, 11)) / 4, n)


@staged
def changes_a_list_in_a_loop(field, x, n):
    sums = [x[0]]
    for _ in range(n):
        sums[0] = sums[0] + 1
    return sums[0]


@staged
def changes_a_list_in_a_branch(field, x, n):
    found = []
    if n > 0:
        found.append(1)
    return len(found)


@staged
def changes_an_array_in_a_branch(field, x, n):
    plain = field.zeros(2)
    if n > 0:
        plain[0] = 1.0
    return plain[0]


@staged
def changes_its_kind(field, x, n):
    total = 0
    for i in range(n):
        total = total + x[i]
    return total


@staged
def carries_between_lanes(field, x, n):
    total = 0.0
    for i in field.lanes(n):
        total += x[i]
    return total


@pytest.mark.parametrize(
    "function",
    [
        changes_a_list_in_a_loop,
        changes_a_list_in_a_branch,
        changes_an_array_in_a_branch,
        changes_its_kind,
        carries_between_lanes,
    ],
)
def test_what_a_trace_cannot_hold_is_refused(function):
    with pytest.raises(TraceError):
        Kernel(function)(FLOAT, np.ones(3), 2)
