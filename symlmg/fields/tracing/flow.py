"""A trace with memory and control flow.

Its statements are nodes too. They run in the order in which they were made, each within its block:

    store(index, value)    data: the memory        if(condition)    data: two blocks
    repeat(start, stop)    data: the body          section()        data: a block that jumps may leave
    call(*numbers)         data: a ``Call``

``read(index)`` gives what a memory holds at that point, and ``inner(i, j)`` the inner product of two runs of entries.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from .nodes import Graph, Kind, Node, TraceError, convert

STATEMENTS = ("store", "if", "repeat", "section", "call")

_tracing = threading.local()


class TracedRange(NamedTuple):
    """A range with traced bounds. With no ``stop`` it has no end."""

    start: Any
    stop: Any
    step: int = 1
    lanes: int = 1

    @classmethod
    def of(cls, *bounds: Any) -> "TracedRange":
        return cls(0, *bounds) if len(bounds) == 1 else cls(*bounds)


@dataclass(eq=False)
class CodeBlock:
    """Statements that run one after another, and may end in a jump."""

    depth: int
    name: str = ""
    #: The body of a loop has these.
    span: TracedRange | None = None
    counter: Any = None
    jump: tuple[Literal["break", "continue"], "CodeBlock"] | None = None
    closed: bool = False
    dissolved: bool = False


@dataclass(eq=False)
class Storage:
    """A run of numbers: a parameter, or ``size`` entries of a procedure's own."""

    name: str
    dtype: np.dtype[Any]
    size: int | None = None
    #: The loop in which each lane has its own copy.
    lanes: CodeBlock | None = None
    is_parameter: bool = False
    is_written: bool = False
    #: It holds one number, and so can be a plain variable.
    is_scalar: bool = False
    #: Why it must not be read.
    fault: str = ""

    @property
    def kind(self) -> Kind:
        return {"f": float, "b": bool}.get(self.dtype.kind, int)


@dataclass(eq=False)
class Call:
    """The node's arguments match the callee's parameters. Those with a memory here are offsets into it."""

    callee: Any
    memories: list[Storage | None]


class Place(NamedTuple):
    """The end of a block, to which statements may be added later."""

    blocks: list[Any]
    number: int


@dataclass(eq=False)
class Flow(Graph):
    """One procedure. It returns its results by storing them in its last parameters."""

    name: str
    parameters: list[Storage | Node] = field(default_factory=list)
    #: The subroutines that have been traced so far, shared by all procedures of one kernel.
    library: dict[Any, "Flow"] = field(default_factory=dict)
    #: What its arguments and results are like, as in ``signatures``.
    arguments: dict[str, Any] = field(default_factory=dict)
    results: Any = None

    def __post_init__(self) -> None:
        super().__init__()
        #: Reads are shared only while this stays the same.
        self.epoch = 0

    @contextmanager
    def tracing(self) -> Iterator[None]:
        outer, _tracing.flow = active_flow(), self
        try:
            yield
        finally:
            _tracing.flow = outer

    @property
    def lanes(self) -> CodeBlock | None:
        """The open loop whose passes run in vector lanes."""
        return next((b for b in self.open if isinstance(b, CodeBlock) and b.span and b.span.lanes > 1), None)

    @property
    def takes_statements(self) -> bool:
        return all(isinstance(block, CodeBlock) for block in self.open)

    def memory(self, name: str, dtype: Any, size: int, *, scalar: bool = False) -> Storage:
        return Storage(name, np.dtype(dtype), size, self.lanes, is_scalar=scalar)

    def read(self, memory: Storage, index: Any) -> Node:
        return self.pinned("read", index, data=(memory, self.epoch), kind=memory.kind)

    def store(self, memory: Storage, index: Any, value: Any) -> None:
        memory.is_written = True
        self.statement("store", index, convert(value, memory.kind), data=memory)

    def statement(self, op: str, *args: Any, data: Any) -> None:
        if not self.takes_statements:
            raise TraceError("The body of field.iterate must be plain arithmetic; write a for loop instead.")
        self.epoch += 1
        self.pinned(op, *args, data=(data, self.epoch))

    @contextmanager
    def block(self, name: str = "", span: TracedRange | None = None) -> Iterator[CodeBlock]:
        block, outer = CodeBlock(self.depth + 1, name, span), self.branch
        self.open.append(block)
        self.epoch += 1
        if span is None:
            self.branch = block
        yield block
        self.open.pop()
        self.epoch += 1
        self.branch = outer
        block.closed = True

    @contextmanager
    def loop(self, name: str, span: TracedRange) -> Iterator[CodeBlock]:
        """Lanes within lanes are a plain loop."""
        if type(span.step) is not int or not span.step:
            raise TraceError("The step of a range must be a constant.")
        bounds = [] if span.stop is None else [convert(span.start, int), convert(span.stop, int)]
        with self.block(name, span._replace(lanes=1) if self.lanes else span) as body:
            body.counter = self.pinned("counter", data=(body, 0))
            yield body
        self.statement("repeat", *bounds, data=body)

    @contextmanager
    def counting(self, name: str, start: Any, stop: Any, step: int = 1, lanes: int = 1) -> Iterator[Any]:
        with self.loop(name, TracedRange(start, stop, step, lanes)) as body:
            yield body.counter

    def dissolve(self, block: CodeBlock, first: int) -> None:
        """Make a block that has just closed part of the one around it. Its nodes begin at the number ``first``."""
        outer = self.open[-1] if self.open else None
        for node in self.made[first:]:
            if node.scope is block:
                node.scope = outer
        if block.jump and outer:
            outer.jump = block.jump
        block.dissolved = True

    def here(self) -> Place:
        return Place(list(self.open), len(self.made))

    @contextmanager
    def reopened(self, place: Place) -> Iterator[None]:
        """Go back to the end of a block. What has been computed since is out of reach there."""
        saved = self.open, self.branch, self.unborn
        self.open = [block for block in place.blocks if not block.dissolved]
        self.branch, self.unborn = self.open[-1], range(place.number, len(self.made))
        closed = [block for block in self.open if block.closed]
        for block in closed:
            block.closed = False
        self.epoch += 1
        yield
        self.epoch += 1
        for block in closed:
            block.closed = True
        self.open, self.branch, self.unborn = saved

    def needed_for(self, values: Iterable[Any]) -> list[Node]:
        """What these values and all effects depend on, in order. Stores that nothing reads are left out."""
        stores = defaultdict(list)
        pending = list(values)
        for node in self.made:
            if node.op == "store" and not node.data[0].is_parameter:
                stores[node.data[0]].append(node)
            elif node.op in STATEMENTS:
                pending.append(node)
        found = set()
        while pending:
            if type(node := pending.pop()) is not Node or node in found:
                continue
            found.add(node)
            pending += node.args
            for memory in memories_read(node):
                if memory.fault:
                    raise TraceError(memory.fault)
                pending += stores.pop(memory, [])
        return [node for node in self.made if node in found]

    @cached_property
    def live(self) -> list[Node]:
        return self.needed_for(())

    @cached_property
    def scopes(self) -> dict[Any, list[Node]]:
        return by_scope(self.live)


def by_scope(nodes: Iterable[Node]) -> dict[Any, list[Node]]:
    """The nodes to run outside all loops and blocks (None), and in each of them."""
    scopes = defaultdict(list)
    for node in nodes:
        scopes[node.scope].append(node)
    return scopes


def blocks_of(node: Node) -> tuple[CodeBlock, ...]:
    return node.data[0] if node.op == "if" else node.data[:1] if node.op in ("repeat", "section") else ()


def memories_read(node: Node) -> list[Storage]:
    if node.op == "call":
        return [memory for memory in node.data[0].memories if memory]
    return list(node.data[:2]) if node.op == "inner" else [node.data[0]] if node.op == "read" else []


def active_flow() -> Flow | None:
    """The procedure that this thread is tracing."""
    return getattr(_tracing, "flow", None)


def current_flow() -> Flow:
    if (flow := active_flow()) is None:
        raise TraceError("Memory and run-time control flow exist only within a Kernel.")
    return flow
