"""Routines together with their tables and their description: what one generated file holds."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from symlmg.fields import Array
from symlmg.fields.trace import Node

from .routine import Port, Routine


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

    #: The constants are the user's own, so none may be rounded to zero.
    exact_constants: bool = False

    #: The target has fast matrix products, and the precision to multiply well-placed terms out.
    multiplies_out: bool = False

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

    def nodes(self) -> Iterator[Node]:
        return (node for function in self.functions for node in function.routine.nodes)

    def used_tables(self) -> dict[str, Table]:
        fetched = (n for n in self.nodes() if n.op in ("load", "lookup", "dot"))
        used = {node.data[0].name for node in fetched}
        return {name: table for name, table in self.tables.items() if name in used}
