"""A traced function with named inputs and outputs: the one form from which all code is printed."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from symlmg.fields import Array
from symlmg.fields.trace import Graph, Loop, Node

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
    """Declare inputs, run a kernel on them, and name its results with ``returns``."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.graph = Graph()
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

    def returns(self, **outputs: Any) -> "Routine":
        self.outputs = {name: np.asarray(value, dtype=object) for name, value in outputs.items()}
        return self

    @cached_property
    def nodes(self) -> list[Node]:
        """What the outputs depend on, each after its arguments."""
        return needed(value for output in self.outputs.values() for value in output.flat)

    @cached_property
    def scopes(self) -> dict[Loop | None, list[Node]]:
        """The nodes to compute outside all loops (None), and in each loop."""
        scopes = defaultdict(list)
        for node in self.nodes:
            scopes[node.scope].append(node)
        return scopes

    @cached_property
    def rounded_products(self) -> set[Node]:
        """The products that a compiler would fuse with a sum, and must not."""
        terms = (arg for node in self.nodes if node.op in ("add", "sub", "neg") for arg in node.args)
        return {term for term in terms if term in self.graph.unfused and term.op == "mul"}

    def operations(self, scope: Loop | None = None) -> int:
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

        def spell(value: Any) -> Any:
            if isinstance(value, Loop):
                return value.name, value.depth, value.adds, len(value.initial)
            if isinstance(value, tuple):
                return tuple(map(spell, value))
            return f"n{value.number}" if type(value) is Node else value

        unfused = self.graph.unfused
        body = [(node.number, node.op, spell(node.args), spell(node.data), node in unfused) for node in self.nodes]
        outputs = [spell(tuple(output.flat)) for output in self.outputs.values()]
        return hashlib.sha256(repr((self.ports, body, outputs)).encode()).hexdigest()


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
