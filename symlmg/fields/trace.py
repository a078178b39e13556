"""Numbers that record what is done to them.

Running a kernel on traced numbers gives a graph, from which compiled kernels and exported code are
printed. Constants stay plain floats and fold as they meet; a repeated operation gives the same node.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.errors import LimitError

from .base import Array, Field, State, elementwise

MOST_NODES = 3_000_000

#: Functions that a trace may call, with their values on constants.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in ["exp", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil"]
    },
    **{name: getattr(np, "arc" + name[1:]) for name in ["asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2"]},
    "decay": np.exp,
    "fabs": np.fabs,
    "fmod": np.fmod,
    "pow": np.float_power,
    "erf": math.erf,
    "erfc": math.erfc,
}
CONDITIONS = ("less", "equal", "and", "or", "not")


@dataclass(eq=False)
class Loop:
    """``for counter in range(start, stop)``, carrying numbers from one pass to the next.

    A loop that ``adds`` has no carried values: its results are summed, in any order. Nothing is differentiated through
    one that ``searches``, so JAX too may leave it early.
    """

    name: str
    depth: int
    start: Any
    stop: Any
    most: int
    adds: bool
    counter: Any = None
    carried: Sequence["Node"] = ()
    initial: Sequence[Any] = ()
    results: Sequence[Any] = ()
    until: Any = False
    searches: bool = False


class Node:
    """The result of ``op`` on ``args``. Its ``scope`` is the innermost loop in which it varies."""

    __slots__ = ("args", "data", "graph", "label", "number", "op", "scope")

    def __init__(self, graph: "Graph", op: str, args: tuple[Any, ...], data: Any, scope: Loop | None) -> None:
        self.graph, self.op, self.args, self.data, self.scope = graph, op, args, data, scope
        self.number = len(graph.nodes)
        self.label: str | None = None

    def __bool__(self) -> bool:
        raise TypeError("A traced number has no truth value; branch with field.where.")

    def __neg__(self) -> Any:
        return self.args[0] if self.op == "neg" else self.graph.node("neg", self)

    def __add__(self, other: Any) -> Any:
        if type(other) is not Node:
            if not isinstance(other, int | float):
                return NotImplemented
            return self if other == 0 else self - -other if other < 0 else self._with("add", other)
        if other.op == "neg":
            return self - other.args[0]
        return other - self.args[0] if self.op == "neg" else self._with("add", other)

    def __sub__(self, other: Any) -> Any:
        if type(other) is not Node:
            if not isinstance(other, int | float):
                return NotImplemented
            return self + -other if other <= 0 else self.graph.node("sub", self, float(other))
        return self + other.args[0] if other.op == "neg" else self.graph.node("sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        return -self if other == 0 else self.graph.node("sub", float(other), self)

    def __mul__(self, other: Any) -> Any:
        if type(other) is not Node:
            if not isinstance(other, int | float):
                return NotImplemented
            if other in (0, 1, -1):
                return 0.0 if other == 0 else self if other == 1 else -self
            if self.op == "neg":
                return self.args[0] * -other
            if self.op == "mul" and type(self.args[0]) is float and self.args[0] * other == 1:
                return self.args[1]
        elif self.op == "neg" or other.op == "neg":
            return -(-self * other) if self.op == "neg" else -(self * -other)
        return self._with("mul", other)

    def _with(self, op: str, other: Any) -> "Node":
        """A commutative operation, with its arguments in one fixed order."""
        if type(other) is not Node:
            return self.graph.node(op, float(other), self)
        return self.graph.node(op, *((self, other) if self.number < other.number else (other, self)))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Any:
        if type(other) is Node:
            return self.graph.node("div", self, other)
        if not isinstance(other, int | float):
            return NotImplemented
        power_of_two = abs(math.frexp(other)[0]) == 0.5 and 1e-30 < abs(other) < 1e30
        return self * (1 / other) if power_of_two else self.graph.node("div", self, float(other))

    def __rtruediv__(self, other: Any) -> Any:
        return 0.0 if other == 0 else self.graph.node("div", float(other), self)

    def __and__(self, other: Any) -> Any:
        return self._with("and", other) if type(other) is Node else self if other else False

    def __or__(self, other: Any) -> Any:
        return self._with("or", other) if type(other) is Node else True if other else self

    __rand__, __ror__ = __and__, __or__


def _apply(op: str, fold: Callable[..., Any], *args: Any) -> Any:
    for arg in args:
        if type(arg) is Node:
            return arg.graph.node(op, *(a if type(a) is Node else float(a) for a in args))
    with np.errstate(all="ignore"):
        return np.asarray(fold(*args)).item()


def vector(values: Iterable[Any]) -> Array:
    return np.array(list(values), dtype=object)


def call(name: str, *args: Any) -> Any:
    return _apply(name, FUNCTIONS[name], *args)


def less(left: Any, right: Any) -> Any:
    return _apply("less", np.less, left, right)


def equal(left: Any, right: Any) -> Any:
    return _apply("equal", np.equal, left, right)


def negate(condition: Any) -> Any:
    if type(condition) is Node and condition.op == "not":
        return condition.args[0]
    return _apply("not", np.logical_not, condition)


def is_nan(value: Any) -> Any:
    return negate(equal(value, value))


def is_finite(value: Any) -> Any:
    return less(call("fabs", value), math.inf)


def detached(value: Any) -> Any:
    """The same number, which JAX treats as a constant when it differentiates."""
    return _apply("detached", float, value)


def keep_unfused(values: Iterable[Any]) -> None:
    """Compiled code will round these as NumPy does: no product that leads to them is fused with a sum."""
    pending = list(values)
    while pending:
        if type(node := pending.pop()) is Node and node not in node.graph.unfused:
            node.graph.unfused.add(node)
            pending += node.args if node.op != "loop" else ()


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    if type(condition) is not Node:
        return then if condition else otherwise
    return then if then == otherwise else _apply("where", np.where, condition, then, otherwise)


def minimum(left: Any, right: Any) -> Any:
    """NaN in ``left`` is passed on."""
    return where(less(right, left), right, left)


def maximum(left: Any, right: Any) -> Any:
    """NaN in ``left`` is passed on."""
    return where(less(left, right), right, left)


class Graph:
    """The nodes of one trace, in the order they were made."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[Any, ...], Node] = {}
        self.unfused: set[Node] = set()
        self._open: list[Loop] = []

    def node(self, op: str, *args: Any, data: Any = None) -> Node:
        key = (op, args, data)
        node = self.nodes.get(key)
        if node is None:
            scope = None
            for arg in args:
                if type(arg) is Node and arg.scope and (scope is None or arg.scope.depth > scope.depth):
                    scope = arg.scope
            if len(self.nodes) >= MOST_NODES:
                raise LimitError(f"The code would pass the limit of {MOST_NODES:,} operations; use a smaller model.")
            node = self.nodes[key] = Node(self, op, args, data, scope)
        return node

    def total(self, name: str, start: Any, stop: Any, most: int, body: Callable[[Node], Array]) -> Array:
        """The sum of ``body(counter)`` over a range of at most ``most`` integers."""
        loop = self._enter(name, start, stop, most, adds=True)
        terms = body(loop.counter)
        loop.results = list(dict.fromkeys(term for term in terms.flat if term != 0))
        sums = dict(zip(loop.results, self._leave(loop)))
        return elementwise(lambda term: sums.get(term, 0.0), terms)

    def iterate(
        self,
        name: str,
        count: int,
        initial: Array,
        body: Callable[[Node, Array], tuple[Array, Any]],
        start: Any = 0,
        *,
        searches: bool = False,
    ) -> Array:
        """Apply ``state, done = body(counter, state)``, for each counter in ``range(start, count)``.

        A printer may leave the loop once ``done`` holds, or may go on, so such a state must stay as it is.
        """
        loop = self._enter(name, start, count, count, adds=False)
        loop.initial, loop.searches = list(initial), searches
        loop.carried = [self._varying("carried", loop, i) for i in range(len(initial))]
        results, loop.until = body(loop.counter, np.array(loop.carried, dtype=object))
        loop.results = list(results)
        return np.array(self._leave(loop), dtype=object)

    def _enter(self, name: str, start: Any, stop: Any, most: int, *, adds: bool) -> Loop:
        loop = Loop(name, len(self._open) + 1, start, stop, most, adds)
        loop.counter = self._varying("counter", loop, 0)
        self._open.append(loop)
        return loop

    def _varying(self, op: str, loop: Loop, index: int) -> Node:
        node = self.node(op, data=(loop, index))
        node.scope = loop
        return node

    def _leave(self, loop: Loop) -> list[Node]:
        self._open.pop()
        node = self.node("loop", loop.start, loop.stop, loop.until, *loop.initial, *loop.results, data=loop)
        node.scope = self._open[-1] if self._open else None
        return [self.node("result", node, data=(loop, i)) for i in range(len(loop.results))]


class Traced(Field):
    name = "trace"
    zero = 0.0
    one = 1.0

    def element(self, value: Any) -> Any:
        return value if type(value) is Node else float(value)

    def exp(self, values: Any) -> Array:
        return elementwise(lambda value: call("exp", value), values)

    def decay(self, values: Any) -> Array:
        return elementwise(lambda value: call("decay", value), values)

    def log(self, values: Any) -> Array:
        return elementwise(lambda value: call("log", value), values)

    def sqrt(self, values: Any) -> Array:
        return elementwise(lambda value: call("sqrt", value), values)

    def apply(self, name: str, values: Any) -> Array:
        return elementwise(lambda value: call(name, value), values)

    def less(self, left: Any, right: Any) -> Array:
        return elementwise(less, left, right)

    def where(self, condition: Any, then: Any, otherwise: Any) -> Array:
        return elementwise(where, condition, then, otherwise)

    def reciprocal(self, values: Array) -> Array:
        return elementwise(lambda value: 0.0 if value == 0 else where(equal(value, 0), 0.0, 1 / value), values)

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
