"""Running a routine as machine code in either precision, for searches, whose many passes NumPy takes too slowly."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from symlmg.fields import Array
from symlmg.fields.trace import Node

from .ir.program import Program
from .ir.routine import Routine
from .llvm import machine
from .llvm.lowering import DOUBLE, INDEX, Lowering


class _Single(Lowering):
    """Rounds each number to float32 as it is made."""

    fuses = False

    def _rounded(self, value: Any) -> Any:
        if value.type != DOUBLE:
            return value
        return self.builder.fpext(self.builder.fptrunc(value, ir.FloatType()), DOUBLE)

    def instruction(self, node: Node) -> Any:
        return self._rounded(super().instruction(node))

    def get(self, value: Any) -> Any:
        return super().get(value) if type(value) is Node else self._rounded(super().get(value))


def emulated(program: Program, routine: Routine, dtype: str) -> Callable[..., tuple[Array, ...]]:
    """A function of the routine's arguments. Each array has one row for each call, and so has each output."""
    ports = routine.ports.values()
    types = [INDEX if port.kind == "index" else machine.ARRAY for port in ports]
    types += [machine.ARRAY] * len(routine.outputs)

    def build(module: Any, symbol: str) -> None:
        builder, arguments = machine.define(module, symbol, ir.VoidType(), types)
        plain = [item if item.type == INDEX else machine.data_of(builder, item) for item in arguments]
        lowering = (_Single if dtype == "float32" else Lowering)(
            routine, builder, 1, (), dict(zip(routine.ports, plain))
        )
        for target, values in zip(plain[len(ports) :], lowering.run()):
            lowering.store(target, values)
        builder.ret_void()

    kernel = machine.function(machine.built(("emulated", routine.fingerprint, dtype), build), ir.VoidType(), types)

    def rounded(values: Array) -> Array:
        return values if values.dtype.kind == "i" else np.ascontiguousarray(values.astype(dtype), float)

    def call(*arguments: Any) -> tuple[Array, ...]:
        given = dict(zip((port.name for port in ports if port.name not in program.tables), arguments))
        count = max(len(given[port.name]) for port in ports if port.kind == "array")
        columns: list[Any] = []
        for port in ports:
            if port.kind == "array":
                columns.append(rounded(np.asarray(given[port.name], float).reshape(count, -1)))
            else:
                shared = int(given[port.name]) if port.kind == "index" else rounded(program.tables[port.name].values)
                columns.append([shared] * count)
        outputs = [np.empty((count, output.size)) for output in routine.outputs.values()]
        for row in zip(*columns, *outputs):
            kernel(*row)
        return tuple(found.reshape(count, *output.shape) for found, output in zip(outputs, routine.outputs.values()))

    return call
