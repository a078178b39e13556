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
from symlmg.fields.base import Array, elementwise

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
CONDITIONS = ("less", "at_most", "equal", "iless", "iequal", "and", "or", "not")
#: The kinds of traced number, as the types that they stand for.
Kind = type[float] | type[int] | type[bool]
#: Operations on integers. ``idiv`` and ``irem`` round towards zero, as C does.
ON_INTEGERS = ("iadd", "isub", "imul", "idiv", "irem", "iless", "iequal")
_ON_REALS = {"add", "sub", "mul", "div", "neg", "less", "at_most", "equal"}
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("index", "counter", "lookup", "integer", "iwhere", *ON_INTEGERS), int),
    **dict.fromkeys(CONDITIONS, bool),
}


class TraceError(TypeError):
    """A solver does something that a trace cannot hold. This is a fault of the library, never of its input."""


@dataclass(eq=False)
class TracedLoop:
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
    closed = False


class Node:
    """The result of ``op`` on ``args``. Its ``scope`` is the innermost loop in which it varies."""

    __slots__ = ("args", "data", "graph", "kind", "label", "number", "op", "scope")

    def __init__(self, graph: "Graph", op: str, args: tuple[Any, ...], data: Any, scope: Any, kind: Kind) -> None:
        self.graph = graph
        self.op = op
        self.args = args
        self.data = data
        self.scope = scope
        self.kind = kind
        self.number = len(graph.made)
        self.label: str | None = None

    def __bool__(self) -> bool:
        raise TraceError("A traced number has no truth value; use field.where, or make this function @staged.")

    def __neg__(self) -> Any:
        if self.kind is not float:
            return _subtract(0, self)
        return self.args[0] if self.op == "neg" else self.graph.node("neg", self)

    def __add__(self, other: Any) -> Any:
        if self.kind is not float and _is_whole(other):
            return _add(self, other)
        if type(other) is not Node:
            if not isinstance(other, int | float):
                return NotImplemented
            return self if other == 0 else self - -other if other < 0 else self._with("add", other)
        if other.op == "neg":
            return self - other.args[0]
        return other - self.args[0] if self.op == "neg" else self._with("add", other)

    def __sub__(self, other: Any) -> Any:
        if self.kind is not float and _is_whole(other):
            return _subtract(self, other)
        if type(other) is not Node:
            if not isinstance(other, int | float):
                return NotImplemented
            return self + -other if other <= 0 else self.graph.node("sub", self, float(other))
        return self + other.args[0] if other.op == "neg" else self.graph.node("sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        if self.kind is not float and _is_whole(other):
            return _subtract(other, self)
        return -self if other == 0 else self.graph.node("sub", float(other), self)

    def __mul__(self, other: Any) -> Any:
        if self.kind is not float and _is_whole(other):
            return _multiply(self, other)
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

    def __mod__(self, divisor: Any) -> Any:
        """For integers, and a positive divisor."""
        if not (_is_whole(self) and _is_whole(divisor)):
            return NotImplemented
        rest = self.graph.pinned("irem", convert(self, int), convert(divisor, int))
        return choose(rest < 0, rest + divisor, rest)

    def __floordiv__(self, divisor: Any) -> Any:
        return self.graph.pinned("idiv", self - self % divisor, convert(divisor, int))

    def __pow__(self, power: Any) -> Any:
        return self * self if type(power) is int and power == 2 else call("pow", self, power)

    def __rpow__(self, base: Any) -> Any:
        return call("pow", base, self)

    def __abs__(self) -> Any:
        return call("fabs", self) if self.kind is float else maximum(self, -self)

    def __lt__(self, other: Any) -> Any:
        return less(self, other) if is_scalar(other) else NotImplemented

    def __gt__(self, other: Any) -> Any:
        return less(other, self) if is_scalar(other) else NotImplemented

    def __le__(self, other: Any) -> Any:
        return at_most(self, other) if is_scalar(other) else NotImplemented

    def __ge__(self, other: Any) -> Any:
        return at_most(other, self) if is_scalar(other) else NotImplemented

    def __invert__(self) -> Any:
        return negate(self)

    def __and__(self, other: Any) -> Any:
        return self._with("and", other) if type(other) is Node else self if other else False

    def __or__(self, other: Any) -> Any:
        return self._with("or", other) if type(other) is Node else True if other else self

    __rand__, __ror__ = __and__, __or__


def is_scalar(value: Any) -> bool:
    return type(value) is Node or isinstance(value, int | float | np.number | np.bool_)


def is_zero(value: Any) -> bool:
    """Whether it is known to be zero while tracing."""
    return type(value) is not Node and value == 0


def kind_of(*values: Any) -> Kind:
    """The narrowest kind that holds all of these numbers."""
    kinds = {value.kind if type(value) is Node else _constant_kind(value) for value in values}
    return float if float in kinds else int if int in kinds else bool


def _constant_kind(value: Any) -> Kind:
    return bool if isinstance(value, bool | np.bool_) else int if isinstance(value, int | np.integer) else float


def _is_whole(value: Any) -> bool:
    return kind_of(value) is not float


def convert(value: Any, kind: Kind) -> Any:
    """As ``float``, ``int`` or ``bool`` does."""
    if type(value) is not Node:
        return kind(value)
    if value.kind is kind:
        return value
    if kind is bool:
        return negate(equal(value, 0))
    if value.kind is bool:
        return value.graph.node("where" if kind is float else "iwhere", value, kind(1), kind(0))
    return value.graph.node("real" if kind is float else "integer", value)


def _split(value: Any) -> tuple[Any, int]:
    """An integer as a node, or None, plus a constant. Kept apart, constants give ``a[i : i + 4]`` a fixed length."""
    value = convert(value, int)
    if type(value) is not Node:
        return None, value
    return value.args if value.op == "iadd" and type(value.args[1]) is int else (value, 0)


def _joined(node: Any, constant: int) -> Any:
    if node is None:
        return constant
    return node.graph.node("iadd", node, constant) if constant else node


def _add(left: Any, right: Any) -> Any:
    (a, i), (b, j) = _split(left), _split(right)
    return _joined(b if a is None else a if b is None else a._with("iadd", b), i + j)


def _subtract(left: Any, right: Any) -> Any:
    (a, i), (b, j) = _split(left), _split(right)
    if b is None or a is b:
        return _joined(None if a is b else a, i - j)
    return b.graph.node("isub", i - j, b) if a is None else _joined(a.graph.node("isub", a, b), i - j)


def _multiply(left: Node, right: Any) -> Any:
    if type(right) is Node:
        return convert(left, int)._with("imul", convert(right, int))
    (node, constant), factor = _split(left), int(right)
    return _joined(node if factor == 1 else node.graph.node("imul", node, factor), constant * factor) if factor else 0


def _on_integers(op: str, left: Any, right: Any) -> Node | None:
    traced = left if type(left) is Node else right
    if type(traced) is not Node or traced.kind is float or kind_of(left, right) is float:
        return None
    return traced.graph.node(op, convert(left, int), convert(right, int))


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
    whole = _on_integers("iless", left, right)
    return _apply("less", np.less, left, right) if whole is None else whole


def at_most(left: Any, right: Any) -> Any:
    whole = _on_integers("iless", right, left)
    return _apply("at_most", np.less_equal, left, right) if whole is None else negate(whole)


def equal(left: Any, right: Any) -> Any:
    whole = _on_integers("iequal", left, right)
    return _apply("equal", np.equal, left, right) if whole is None else whole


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
    if type(then) is Node or type(otherwise) is Node:
        return choose(condition, then, otherwise)
    return then if then == otherwise else choose(condition, float(then), float(otherwise))


def choose(condition: Any, then: Any, otherwise: Any) -> Any:
    """Unlike ``where``, this keeps a choice of two constant integers an integer."""
    if type(condition) is not Node:
        return then if condition else otherwise
    if then == otherwise:
        return then
    kind = kind_of(then, otherwise)
    if kind is bool:
        return (condition & then) | (negate(condition) & otherwise)
    op = "where" if kind is float else "iwhere"
    return condition.graph.node(op, condition, convert(then, kind), convert(otherwise, kind))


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
        self.made: list[Node] = []
        #: The loops and blocks that are being traced, outermost first.
        self.open: list[Any] = []
        #: Arithmetic moves out of loops where it can, but never out of this branch.
        self.branch: Any = None
        #: While statements are added to an earlier block, the numbers of the nodes that come after it.
        self.unborn = range(0)

    def node(self, op: str, *args: Any, data: Any = None, kind: Kind | None = None) -> Node:
        key = (op, args, data)
        node = self.nodes.get(key)
        if node is not None and (not (node.scope or self.unborn) or self.is_visible(node)):
            return node
        scope = self.branch
        for arg in args:
            if type(arg) is not Node:
                continue
            if arg.kind is not float and (op in _ON_REALS or op in FUNCTIONS):
                return self.node(op, *(convert(each, float) for each in args))
            if arg.scope and arg.scope.closed:
                raise TraceError("A number left a branch or a loop inside a list or an array; use field.buffer.")
            if arg.scope and (scope is None or arg.scope.depth > scope.depth):
                scope = arg.scope
        if len(self.made) >= MOST_NODES:
            raise LimitError(f"The code would pass the limit of {MOST_NODES:,} operations; use a smaller model.")
        node = self.nodes[key] = Node(self, op, args, data, scope, kind or _KINDS.get(op, float))
        self.made.append(node)
        return node

    def is_visible(self, node: Node) -> bool:
        return not (node.scope and node.scope.closed) and node.number not in self.unborn

    def pinned(self, op: str, *args: Any, data: Any = None, kind: Kind | None = None) -> Node:
        """A node that stays in the innermost loop, because it reads memory, has an effect, or may trap."""
        branch, self.branch = self.branch, self.open[-1] if self.open else None
        node = self.node(op, *args, data=data, kind=kind)
        self.branch = branch
        return node

    @property
    def depth(self) -> int:
        return self.open[-1].depth if self.open else 0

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

    def _enter(self, name: str, start: Any, stop: Any, most: int, *, adds: bool) -> TracedLoop:
        loop = TracedLoop(name, self.depth + 1, start, stop, most, adds)
        loop.counter = self._varying("counter", loop, 0)
        self.open.append(loop)
        return loop

    def _varying(self, op: str, loop: TracedLoop, index: int) -> Node:
        node = self.node(op, data=(loop, index))
        node.scope = loop
        return node

    def _leave(self, loop: TracedLoop) -> list[Node]:
        self.open.pop()
        node = self.node("loop", loop.start, loop.stop, loop.until, *loop.initial, *loop.results, data=loop)
        node.scope = self.open[-1] if self.open else None
        return [self.node("result", node, data=(loop, i)) for i in range(len(loop.results))]
