"""Routines together with their tables and their description: what one generated file holds."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from symlmg.fields import Array
from symlmg.fields.trace import Node
from symlmg.fields.tracing.flow import memories_read

from .routine import Port, Routine, callees, nodes_of


@dataclass(frozen=True)
class Function:
    routine: Routine
    summary: str
    #: An index argument lies in ``range(steps)``.
    steps: int = 0

    @property
    def arguments(self) -> list[Port]:
        return [port for port in self.routine.ports.values() if port.kind in ("array", "index")]


@dataclass(frozen=True)
class Table:
    values: Array
    summary: str


@dataclass
class Program:
    heading: list[str] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)
    tables: dict[str, Table] = field(default_factory=dict)
    #: Typical values of each array argument, one per row, for self-tests and error measurements.
    samples: dict[str, Array] = field(default_factory=dict)

    #: For C, arrays like these last from call to call, in a structure that is every function's first argument.
    state: dict[str, Table] = field(default_factory=dict)

    #: The constants are the user's own, so none may be rounded to zero.
    exact_constants: bool = False

    #: The target has fast matrix products, and the precision to multiply well-placed terms out.
    multiplies_out: bool = False

    #: Its tables of terms are only evaluated, and in float32.
    single_values: bool = False

    def add(self, routine: Routine, summary: str, steps: int | None = None) -> None:
        self.functions.append(Function(routine, summary, steps or 0))

    def table(self, stem: str, values: Array, summary: str) -> str:
        """Add a table unless an equal one is there, and return its name."""
        for name, table in self.tables.items():
            same = table.values.shape == values.shape and table.values.dtype == values.dtype
            if same and name.startswith(stem) and (table.values == values).all():
                return name
        count = sum(name.rstrip("0123456789") == stem for name in self.tables)
        name = f"{stem}{count + 1}" if count else stem
        self.tables[name] = Table(np.require(values, requirements=["C", "A", "W"]), summary)
        return name

    def own_nodes(self) -> Iterator[Node]:
        """Those of the exported functions. Only they see the tables; what they call is handed its own."""
        return (node for function in self.functions for node in function.routine.nodes)

    def nodes(self) -> Iterator[Node]:
        yield from self.own_nodes()
        for callee in callees(self.own_nodes()):
            yield from nodes_of(callee)

    def buffered_tables(self) -> set[str]:
        """The tables that are used as buffers."""
        memories = (memory for node in self.own_nodes() for memory in memories_read(node))
        return {memory.name for memory in memories if memory.is_parameter}.intersection(self.tables)

    def used_tables(self) -> dict[str, Table]:
        used = {node.data[0].name for node in self.own_nodes() if node.op in ("load", "lookup", "dot")}
        used |= self.buffered_tables()
        return {name: table for name, table in self.tables.items() if name in used}
