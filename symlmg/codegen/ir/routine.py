"""A traced function with named inputs and outputs: the one form from which all code is printed."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from symlmg.fields import Array
from symlmg.fields.trace import Node, TracedLoop
from symlmg.fields.tracing.buffers import Buffer, contiguous_strides
from symlmg.fields.tracing.flow import STATEMENTS, Call, CodeBlock, Flow, Storage, by_scope

#: Nodes that only fetch or name a number.
FREE = ("input", "index", "load", "lookup", "counter", "carried", "result", "loop", "detached")


@dataclass(frozen=True)
class Port:
    """An input: numbers of a fixed shape, an integer, or a table of either that is read by row."""

    name: str
    kind: Literal["array", "index", "table", "indices"]
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Pattern:
    """Which entries of a stack of arrays are always 0 or 1, so that code need not touch them."""

    constants: Array
    varying: Array

    @classmethod
    def of(cls, stack: Array) -> "Pattern":
        ones = (stack == 1).all(axis=0)
        return cls(ones.astype(float), (stack != 0).any(axis=0) & ~ones)

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return self.varying.shape, (self.constants + 2 * self.varying).astype(np.int8).tobytes()

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self.key == other.key

    def fill(self, values: Array) -> Array:
        """One array of the stack, from its varying entries."""
        filled = np.array(self.constants, dtype=object)
        filled[self.varying] = values
        return filled


class Routine:
    """Declare inputs, run a kernel on them, and name its results with ``returns``.

    Within ``with routine.graph.tracing():`` it may call staged functions and whole ``Kernel`` objects too.
    """

    def __init__(self, name: str, graph: Flow | None = None) -> None:
        self.name = name
        self.graph = graph or Flow(name)
        self.ports: dict[str, Port] = {}
        self.outputs: dict[str, Array] = {}

    def array(self, name: str, *shape: int) -> Array:
        port = self.ports[name] = Port(name, "array", shape)
        nodes = [self.graph.node("input", data=(port, i)) for i in range(port.size)]
        return np.array(nodes, dtype=object).reshape(shape)

    def index(self, name: str) -> Node:
        port = self.ports[name] = Port(name, "index")
        return self.graph.node("index", data=(port, 0))

    def row(self, name: str, width: int, index: Node) -> Array:
        """One row of the table ``name``."""
        port = self.ports.setdefault(name, Port(name, "table", (width,)))
        return np.array([self.graph.node("load", index, data=(port, i)) for i in range(width)], dtype=object)

    def dot(self, name: str, index: Node, values: Array) -> Node:
        """A table's row times a vector that is the same for all rows. Only NumPy prints this, as a matrix product."""
        port = self.ports.setdefault(name, Port(name, "table", (len(values),)))
        stacked = self.graph.node("stack", *values)
        stacked.label = "monomials"
        return self.graph.node("dot", index, stacked, data=(port, 0))

    def lookup(self, name: str, index: Node) -> Node:
        """One entry of the integer table ``name``."""
        port = self.ports.setdefault(name, Port(name, "indices"))
        return self.graph.node("lookup", index, data=(port, 0))

    def table(self, name: str, values: Array) -> Any:
        """The table ``name``, which is like ``values``, as a read-only buffer."""
        whole = values.dtype.kind == "i"
        self.ports.setdefault(name, Port(name, "indices") if whole else Port(name, "table", values.shape[1:]))
        memory = Storage(name, np.dtype(np.int64 if whole else float), is_parameter=True)
        self.graph.parameters.append(memory)
        return Buffer(self.graph, memory, 0, values.shape, contiguous_strides(values.shape), writable=False)

    def kept(self, name: str, shape: tuple[int, ...]) -> Any:
        """A member of the program's state, as a buffer."""
        memory = Storage(f"state->{name}", np.dtype(float), math.prod(shape), is_parameter=True)
        self.graph.parameters.append(memory)
        return Buffer(self.graph, memory, 0, shape, contiguous_strides(shape))

    @property
    def has_statements(self) -> bool:
        """Whether it uses memory or control flow, and so runs on one point at a time."""
        return any(node.op in (*STATEMENTS, "read", "inner") for node in self.nodes)

    def returns(self, **outputs: Any) -> "Routine":
        self.outputs = {name: np.asarray(value, dtype=object) for name, value in outputs.items()}
        return self

    @cached_property
    def nodes(self) -> list[Node]:
        """What the outputs depend on, each after its arguments."""
        values = (value for output in self.outputs.values() for value in output.flat)
        return self.graph.needed_for(values) if self.graph.epoch else needed(values)

    @cached_property
    def scopes(self) -> dict[Any, list[Node]]:
        """The nodes to compute outside all loops (None), and in each loop."""
        return by_scope(self.nodes)

    @cached_property
    def rounded_products(self) -> set[Node]:
        """The products that a compiler would fuse with a sum, and must not."""
        terms = (arg for node in self.nodes if node.op in ("add", "sub", "neg") for arg in node.args)
        return {term for term in terms if term in self.graph.unfused and term.op == "mul"}

    def operations(self, scope: TracedLoop | None = None) -> int:
        """Arithmetic operations and function calls in one run, with every loop at its longest."""
        count = 0
        for node in self.scopes[scope]:
            if node.op == "loop":
                loop = node.data
                count += loop.most * (self.operations(loop) + loop.adds * len(loop.results))
            count += 2 * node.data[0].size if node.op == "dot" else node.op not in FREE
        return count

    @cached_property
    def fingerprint(self) -> str:
        """Equal for routines that compile to the same code."""
        return _fingerprint(self.nodes, self.ports, [tuple(output.flat) for output in self.outputs.values()])


def _fingerprint(nodes: list[Node], *interface: Any) -> str:
    serials: dict[Any, int] = {}

    def spell(value: Any) -> Any:
        if type(value) is Node:
            return f"n{value.number}"
        if isinstance(value, tuple | list):
            return tuple(map(spell, value))
        if isinstance(value, TracedLoop):
            return value.name, value.depth, value.adds, len(value.initial), value.most if value.adds else 0
        if isinstance(value, CodeBlock):
            jump = value.jump and (value.jump[0], value.jump[1].depth)
            return serials.setdefault(value, len(serials)), spell(value.span), jump
        if isinstance(value, Storage):
            return serials.setdefault(value, len(serials)), value.name, value.dtype.name, value.size, bool(value.lanes)
        if isinstance(value, Call):
            callee = value.callee
            inner = callee.fingerprint if isinstance(callee, Routine) else _fingerprint(callee.live, callee.parameters)
            return inner, spell(value.memories)
        return value

    body = [(n.number, n.op, spell(n.args), spell(n.data), spell(n.scope), n in n.graph.unfused) for n in nodes]
    return hashlib.sha256(repr((spell(interface), body)).encode()).hexdigest()


def callees(nodes: Iterable[Node]) -> list[Any]:
    """The routines and procedures that these nodes call, directly or not, each after those that it calls."""
    found: dict[Any, None] = {}
    for callee in dict.fromkeys(node.data[0].callee for node in nodes if node.op == "call"):
        found |= dict.fromkeys([*callees(nodes_of(callee)), callee])
    return list(found)


def nodes_of(code: Routine | Flow) -> list[Node]:
    return code.nodes if isinstance(code, Routine) else code.live


def needed(values: Iterable[Any]) -> list[Node]:
    """The nodes that ``values`` depend on, each after its arguments."""
    pending = [value for value in values if type(value) is Node]
    found = set(pending)
    while pending:
        for arg in pending.pop().args:
            if type(arg) is Node and arg not in found:
                found.add(arg)
                pending.append(arg)
    return sorted(found, key=lambda node: node.number)
