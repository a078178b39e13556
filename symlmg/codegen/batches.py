"""Running a routine on many points, several lanes at a time."""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ..fields import Array
from . import compiler
from .compiler import Lanes, compiled
from .program import Function, Program, Table
from .python import numpy_functions
from .routine import Routine
from .threads import in_pieces

# Bound for each kernel by `compiled`.
body: Any = None
LANES: Any = None
INPUTS: Any = None
OUTPUTS: Any = None


def _over_points(points: Array, out: Array, shared: tuple[Any, ...]) -> None:
    inputs, outputs = np.empty((INPUTS, LANES)), np.empty((OUTPUTS, LANES))
    for first in range(0, len(points), LANES):
        used = min(LANES, len(points) - first)
        for lane in range(LANES):
            for i in range(INPUTS):
                inputs[i, lane] = points[first + min(lane, used - 1), i]
        body(*((inputs,) + shared + (outputs,)))  # noqa: RUF005 (Numba cannot unpack into a tuple)
        for lane in range(used):
            for i in range(OUTPUTS):
                out[first + lane, i] += outputs[i, lane]


def _over_rows(point: Array, out: Array, table: Array) -> float:
    outputs = np.empty((OUTPUTS, LANES))
    body(point, len(table), table, outputs)
    for i in range(len(out)):
        out[i] += outputs[i].sum()
    return outputs[0].sum()


def over_points(routine: Routine, lanes: int) -> Callable[[Array, Array, tuple[Any, ...]], None]:
    """``kernel(points, out, shared)`` adds the routine's one output to ``out``, row by row.

    The first input takes a row of ``points``; ``shared`` holds the other inputs.
    """
    point, (output,) = next(iter(routine.ports.values())), routine.outputs.values()
    part = Lanes(routine, lanes, [point.name])
    return compiled(_over_points, body=part, LANES=lanes, INPUTS=point.size, OUTPUTS=output.size)


def over_rows(routine: Routine, lanes: int) -> Callable[[Array, Array, Array], float]:
    """``kernel(point, out, tiles)`` for a routine of a point, a count and a table that sums over its rows.

    The lanes take different rows. The sum is added to ``out``, which may be empty, and its first entry returned.
    """
    table, (output,) = list(routine.ports)[2], routine.outputs.values()
    return compiled(_over_rows, body=Lanes(routine, lanes, [table]), LANES=lanes, OUTPUTS=output.size)


def aligned(*shape: int) -> Array:
    """Zeros that start on a cache line."""
    raw = np.zeros(int(np.prod(shape)) + 8)
    skip = -raw.ctypes.data % 64 // 8
    return raw[skip : skip + len(raw) - 8].reshape(shape)


class Runner:
    """A routine with one output, run on rows of its first input: through NumPy, and compiled once that pays."""

    def __init__(self, routine: Routine, tables: dict[str, Table] | None = None) -> None:
        self.routine, self.tables = routine, {} if tables is None else tables
        (self.output,) = routine.outputs.values()
        self.operations = routine.operations()
        self.kernel: Any = None

    @cached_property
    def _numpy(self) -> Callable[..., Array]:
        program = Program([], [Function(self.routine, "", sys.maxsize)], self.tables)
        return numpy_functions(program)[self.routine.name]

    def __call__(self, rows: Array, *shared: Any, share: float = 1.0, eager: bool = False) -> Array:
        """``shared`` holds the other arrays and indices. A call does about this ``share`` of the most work it could."""
        work, length = share * self.operations * len(rows), len(self.routine.nodes)
        if self.kernel is None:
            seconds = 1e-4 + 1e-6 * length * (1 + 8 * (len(self.routine.scopes) > 2)) + 1e-9 * work
            if length > compiler.LONGEST_KERNEL or not (eager or compiler.repays(self.routine.fingerprint, seconds)):
                return self._numpy(rows, *shared).reshape(len(rows), *self.output.shape)
            self.kernel = over_points(self.routine, 16 if length < 400 else 8)
        given = (np.require(item, float, ["C", "A", "W"]) if isinstance(item, np.ndarray) else item for item in shared)
        arguments = tuple(
            self.tables[name].values if name in self.tables else next(given) for name in list(self.routine.ports)[1:]
        )
        rows, out = np.require(rows, float, ["C", "A", "W"]), np.zeros((len(rows), self.output.size))

        def work_on(start: int, stop: int) -> None:
            self.kernel(rows[start:stop], out[start:stop], arguments)

        in_pieces(work_on, len(rows), 5e-11 * work + 2e-9 * len(rows), multiple=16)
        return out.reshape(len(rows), *self.output.shape)
