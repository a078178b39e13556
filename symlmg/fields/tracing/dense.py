"""Elimination on large traced matrices, as loops. Like the unrolled forms in ``linalg``, it exchanges no rows."""

from typing import Any, TypeGuard

import numpy as np

from .buffers import LANES, Buffer, is_small
from .flow import active_flow, current_flow
from .nodes import Node

#: An elimination with more multiplications than this is a loop.
MOST_UNROLLED = 700


def is_large(matrix: Any, carried: Any) -> bool:
    flow = active_flow()
    if flow is None or not flow.takes_statements or matrix.ndim != 2:
        return False
    ours = isinstance(matrix, Buffer) or any(type(entry) is Node and entry.graph is flow for entry in matrix.flat)
    return ours and len(matrix) * (matrix.size // 3 + carried.size) > MOST_UNROLLED


def _subtract_row(work: Buffer, target: Any, factor: Any, source: Any, first: int) -> None:
    with work.flow.counting("k", first, work.shape[1], lanes=LANES) as k:
        work[target, k] -= factor * work[source, k]


def _side_by_side(matrix: Any, carried: Any) -> Buffer:
    size = len(matrix)
    work = Buffer.empty(current_flow(), (size, size + carried.shape[1]), name="rows")
    work[:, :size] = matrix
    work[:, size:] = carried
    return work


def solve(matrix: Any, right: Any) -> Any:
    size = len(matrix)
    work = _side_by_side(matrix, right if right.ndim == 2 else right[:, None])
    flow = work.flow
    with flow.counting("i", 0, size) as i:
        work[i] *= 1 / work[i, i]
        with flow.counting("j", i + 1, size) as j:
            _subtract_row(work, j, work[j, i], i, 0)
    with flow.counting("i", size - 1, 0, -1) as i, flow.counting("j", 0, i) as j:
        _subtract_row(work, j, work[j, i], i, size)
    return work[:, size:] if right.ndim == 2 else work[:, size]


def eliminate(matrix: Any, carried: Any) -> tuple[Any, Any, Any]:
    """As ``linalg.eliminate``. Only the upper triangle of the matrix decides the result."""
    size = len(matrix)
    work = _side_by_side(matrix, carried)
    flow = work.flow
    upper = Buffer.holding(flow, np.zeros((size, size)), name="upper")
    pivots = Buffer.empty(flow, size, name="pivots")
    with flow.counting("i", 0, size) as i:
        pivots[i] = work[i, i]
        upper[i, i] = 1.0
        reciprocal = 1 / pivots[i]
        with flow.counting("j", i + 1, size) as j:
            upper[i, j] = multiplier = work[i, j] * reciprocal
            _subtract_row(work, j, multiplier, i, 0)
    return pivots, upper, work[:, size:]


def back_substitute(upper: Any, right: Any) -> Any:
    flow = current_flow()
    upper = upper if isinstance(upper, Buffer) else Buffer.holding(flow, upper)
    solution = Buffer.holding(flow, right, name="solution")
    with flow.counting("i", len(upper) - 1, 0, -1) as i, flow.counting("j", 0, i) as j:
        _subtract_row(solution, j, upper[j, i], i, 0)
    return solution


def is_large_buffer(matrix: Any) -> TypeGuard[Buffer]:
    return isinstance(matrix, Buffer) and matrix.ndim == 2 and not is_small(matrix.shape)


def symmetrised(matrix: Buffer) -> Any:
    flow = matrix.flow
    result = Buffer.holding(flow, matrix, name="symmetric")
    with flow.counting("i", 1, len(matrix)) as i, flow.counting("j", 0, i) as j:
        result[i, j] = matrix[j, i]
    return result
