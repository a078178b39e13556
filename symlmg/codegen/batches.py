"""Running a routine on many points: through NumPy, and compiled once that pays."""

import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array
from symlmg.fields.trace import Node, keep_unfused

from . import compiler
from .ir.program import Function, Program, Table
from .ir.routine import Routine
from .kernel import run_in_float32, run_routine
from .printers.python import numpy_functions
from .threads import in_pieces


def aligned(*shape: int) -> Array:
    """Zeros that start on a cache line."""
    raw = np.zeros(int(np.prod(shape)) + 8)
    skip = -raw.ctypes.data % 64 // 8
    return raw[skip : skip + len(raw) - 8].reshape(shape)


class Runner:
    """A routine with one output, run on rows of its first input."""

    def __init__(
        self,
        routine: Routine,
        tables: dict[str, Table] | None = None,
        *,
        lanes: int | None = None,
        repeats: bool = False,
    ) -> None:
        """One that ``repeats`` its code many times in a call is worth compiling, however long it is."""
        self.routine, self.tables = routine, {} if tables is None else tables
        (self.output,) = routine.outputs.values()
        if routine.graph.unfused and len(routine.scopes) == 1:
            keep_unfused(self.output.flat)  # What is built on a user's formula is rounded as that is.
        self.operations = routine.operations()
        self.lanes = lanes or (16 if len(routine.nodes) < 400 else 8)
        constants = sum(type(entry) is not Node and entry != 0 for entry in self.output.flat)
        self.length = min(len(routine.nodes) + constants, compiler.LONGEST_KERNEL if repeats else sys.maxsize)
        self.kernel: Any = None

    @cached_property
    def _numpy(self) -> Callable[..., Array]:
        program = Program([], [Function(self.routine, "", sys.maxsize)], self.tables)
        return numpy_functions(program)[self.routine.name]

    def _compiled(self) -> Callable[..., None]:
        from .llvm.kernels import over_points

        return over_points(self.routine, self.lanes, adds=False)

    def _numpy_seconds(self, work: float) -> float:
        passes = 9 if len(self.routine.scopes) > 2 else 1
        return 1e-4 + 1e-6 * self.length * passes + 1e-9 * work

    def __call__(self, rows: Array, *shared: Any, share: float = 1.0) -> Array:
        """``shared`` holds the other arrays and indices. A call does about this ``share`` of the most work it could."""
        work = share * self.operations * len(rows)
        if self.kernel is None:
            identity = self.routine.fingerprint, self.lanes
            self.kernel = compiler.machine_code(identity, self._numpy_seconds(work), self._compiled, self.length)
        if self.kernel is None:
            return self._numpy(rows, *shared).reshape(len(rows), *self.output.shape)
        given = (np.ascontiguousarray(item, float) if isinstance(item, np.ndarray) else item for item in shared)
        ports = list(self.routine.ports)[1:]
        arguments = [self.tables[name].values if name in self.tables else next(given) for name in ports]
        rows, out = np.ascontiguousarray(rows, float), np.zeros((len(rows), self.output.size))

        def work_on(start: int, stop: int) -> None:
            self.kernel(rows[start:stop], out[start:stop], *arguments)

        in_pieces(work_on, len(rows), 5e-11 * work + 2e-9 * len(rows), multiple=16)
        return out.reshape(len(rows), *self.output.shape)


def emulated(program: Program, routine: Routine, dtype: str) -> Callable[..., tuple[Array, ...]]:
    """An exported function as machine code of either precision. Its arrays have one row for each call."""
    run = partial(run_routine, FLOAT, routine) if dtype == "float64" else partial(run_in_float32, routine)
    arguments = Function(routine, "").arguments

    def call(*values: Any) -> tuple[Array, ...]:
        count = max(len(value) for port, value in zip(arguments, values) if port.kind == "array")
        columns = {name: [table.values] * count for name, table in program.tables.items()}
        for port, value in zip(arguments, values):
            is_index = port.kind == "index"
            columns[port.name] = [value] * count if is_index else list(FLOAT.array(value).reshape(count, *port.shape))
        rows = [run(*inputs) for inputs in zip(*(columns[name] for name in routine.ports))]
        return tuple(map(np.array, zip(*rows)))

    return call
