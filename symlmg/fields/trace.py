"""The field of traced numbers, and the operations on single ones that kernels use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .base import Array, Field, State
from .linalg import solve_pivoted
from .tracing import dense
from .tracing.buffers import Buffer, mapped, product
from .tracing.flow import TracedRange, current_flow
from .tracing.nodes import (
    CONDITIONS,
    FUNCTIONS,
    MOST_NODES,
    Graph,
    Node,
    TracedLoop,
    call,
    detached,
    equal,
    is_finite,
    is_nan,
    keep_unfused,
    less,
    maximum,
    minimum,
    negate,
    vector,
    where,
)

__all__ = [
    "CONDITIONS",
    "FUNCTIONS",
    "MOST_NODES",
    "TRACE",
    "Graph",
    "Node",
    "Traced",
    "TracedLoop",
    "call",
    "detached",
    "equal",
    "is_finite",
    "is_nan",
    "keep_unfused",
    "less",
    "maximum",
    "minimum",
    "negate",
    "vector",
    "where",
]


class Traced(Field):
    name = "trace"
    zero = 0.0
    one = 1.0

    def element(self, value: Any) -> Any:
        return value if type(value) is Node else float(value)

    def exp(self, values: Any) -> Array:
        return mapped(lambda value: call("exp", value), values)

    def decay(self, values: Any) -> Array:
        return mapped(lambda value: call("decay", value), values)

    def log(self, values: Any) -> Array:
        return mapped(lambda value: call("log", value), values)

    def sqrt(self, values: Any) -> Array:
        return mapped(lambda value: call("sqrt", value), values)

    def apply(self, name: str, values: Any) -> Array:
        return mapped(lambda value: call(name, value), values)

    def less(self, left: Any, right: Any) -> Array:
        return mapped(less, left, right)

    def where(self, condition: Any, then: Any, otherwise: Any) -> Array:
        return mapped(where, condition, then, otherwise)

    def minimum(self, left: Any, right: Any) -> Array:
        return mapped(minimum, left, right)

    def maximum(self, left: Any, right: Any) -> Array:
        return mapped(maximum, left, right)

    def is_nan(self, values: Any) -> Array:
        return mapped(is_nan, values)

    def is_finite(self, values: Any) -> Array:
        return mapped(is_finite, values)

    def array(self, values: Any) -> Array:
        return values if isinstance(values, Buffer) else super().array(values)  # type: ignore[return-value]

    def buffer(self, shape: int | tuple[int, ...], dtype: type = float) -> Array:
        buffer = Buffer.empty(current_flow(), shape, dtype)
        buffer[...] = 0
        return buffer  # type: ignore[return-value]

    def range(self, *bounds: Any) -> Any:
        return TracedRange.of(*bounds)

    def lanes(self, count: Any, width: int = 8) -> Any:
        return TracedRange(0, count, lanes=width)

    def matmul(self, left: Array, right: Array) -> Array:
        return product(left, right) if left.shape[-1] != 0 else super().matmul(left, right)

    def solve(self, matrix: Array, right: Array) -> Array:
        return dense.solve(matrix, right) if dense.is_large(matrix, right) else solve_pivoted(matrix, right, self)

    def reciprocal(self, values: Array) -> Array:
        return mapped(lambda value: 0.0 if value == 0 else where(equal(value, 0), 0.0, 1 / value), values)

    def largest(self, values: Array) -> Any:
        sizes = [call("fabs", value) for value in dict.fromkeys(values.flat)]
        while len(sizes) > 1:
            sizes = [*map(maximum, sizes[::2], sizes[1::2]), *sizes[len(sizes) // 2 * 2 :]]
        return sizes[0]

    def pivot(self, candidates: Array) -> int:
        return 0

    def iterate(
        self,
        name: str,
        count: int,
        state: State,
        body: Callable[..., tuple[State, Any]],
        *,
        start: Any = 0,
        names: Sequence[str] = (),
        near: Sequence[Any] = (),
        searches: bool = False,
    ) -> State:
        """``names`` label the parts of the state. If the state starts constant, ``near`` must hold a traced number."""
        shapes = [np.shape(part) for part in state]
        ends = np.cumsum([math.prod(shape) for shape in shapes])

        def flat(parts: State) -> Array:
            return np.concatenate([np.asarray(part, dtype=object).ravel() for part in parts])

        def shaped(values: Array) -> State:
            return tuple(part.reshape(shape)[()] for part, shape in zip(np.split(values, ends), shapes))

        def flat_body(_: Node, values: Array) -> tuple[Array, Any]:
            for part, label in zip(shaped(values), names):
                self.label(part, label)
            parts, done = body(*shaped(values))
            return flat(parts), np.asarray(done, dtype=object).item()

        initial = flat(state)
        graph = next(value.graph for value in (*initial, *near) if type(value) is Node)
        return shaped(graph.iterate(name, count, initial, flat_body, start, searches=searches))

    def label(self, values: Array, name: str) -> Array:
        for node in np.asarray(values, dtype=object).flat:
            if type(node) is Node and node.label is None:
                node.label = name
        return values


TRACE = Traced()
