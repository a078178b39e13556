"""Running a routine on many points, several lanes at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..fields import Array
from .compiler import Lanes, compiled
from .routine import Routine

# Bound for each kernel by `compiled`.
body: Callable[..., None]
LANES: int
INPUTS: int
OUTPUTS: int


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
