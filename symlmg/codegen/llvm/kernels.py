"""A routine in vector lanes: over many points, or over the rows of a table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from symlmg.codegen.ir.routine import Port, Routine
from symlmg.fields.tracing.nodes import is_zero

from . import machine
from .instructions import DOUBLE, INDEX, across_lanes, counting
from .lowering import Lowering
from .machine import ARRAY, data_of, define, length_of

VOID = ir.VoidType()
#: More entries of a point are moved by a loop.
MOST_UNROLLED = 32


def _types(ports: Iterable[Port]) -> list[Any]:
    return [INDEX if p.kind == "index" else DOUBLE if p.kind == "array" and not p.shape else ARRAY for p in ports]


def _unwrapped(builder: Any, arguments: Sequence[Any]) -> list[Any]:
    return [data_of(builder, argument) if argument.type == ARRAY else argument for argument in arguments]


def _add_to(builder: Any, target: Any, index: Any, value: Any) -> None:
    place = builder.gep(target, [index])
    builder.store(builder.fadd(builder.load(place), value), place)


def _store(builder: Any, target: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.gep(target, [index]))


def _each(builder: Any, numbers: Sequence[int]) -> Iterator[tuple[Any, Any]]:
    """As ``enumerate``. For many numbers there is one pass, within a loop over a table of them."""
    if len(numbers) <= MOST_UNROLLED:
        yield from ((INDEX(i), INDEX(number)) for i, number in enumerate(numbers))
        return
    table = ir.GlobalVariable(builder.module, ir.ArrayType(INDEX, len(numbers)), builder.module.get_unique_name("at"))
    table.initializer, table.global_constant, table.linkage = table.value_type(list(numbers)), True, "internal"
    with counting(builder, INDEX(0), INDEX(len(numbers))) as i:
        yield i, builder.load(builder.gep(table, [INDEX(0), i]))


def over_points(routine: Routine, lanes: int, *, adds: bool = True) -> Callable[..., None]:
    """``kernel(points, out, *shared)`` adds the routine's one output to ``out``, or stores it there, row by row.

    The first input takes a row of ``points``, one in each lane; ``shared`` holds the other inputs. Entries that are
    always zero are left alone.
    """
    (point, *others), (output,) = routine.ports.values(), routine.outputs.values()
    types = [ARRAY, ARRAY, *_types(others)]
    wide = [point.name] if lanes > 1 else []

    def build(module: Any, symbol: str) -> None:
        builder, arguments = define(module, symbol, VOID, types)
        points, out, *shared = _unwrapped(builder, arguments)
        count = length_of(builder, arguments[0])
        entries = {i: entry for i, entry in enumerate(output.flat) if not is_zero(entry)}
        inputs, outputs = (builder.alloca(DOUBLE, size * lanes) for size in (point.size, len(entries)))
        inputs.align = outputs.align = 64

        def at(row: Any, width: int, column: Any) -> Any:
            return builder.add(builder.mul(row, INDEX(width)), column)

        def smaller(a: Any, b: Any) -> Any:
            return builder.select(builder.icmp_signed("<", a, b), a, b)

        with counting(builder, INDEX(0), count, lanes) as first:
            last = builder.sub(count, INDEX(1))
            with counting(builder, INDEX(0), INDEX(lanes)) as lane:
                # Spare lanes repeat the last point.
                row = smaller(builder.add(first, lane), last)
                for i, _ in _each(builder, range(point.size)):
                    value = builder.load(builder.gep(points, [at(row, point.size, i)]))
                    builder.store(value, builder.gep(inputs, [at(i, lanes, lane)]))
            lowering = Lowering(routine, builder, lanes, wide, dict(zip(routine.ports, [inputs, *shared])))
            lowering.run_into([outputs], [list(entries.values())])
            with counting(builder, INDEX(0), smaller(INDEX(lanes), builder.sub(count, first))) as lane:
                for i, column in _each(builder, list(entries)):
                    value = builder.load(builder.gep(outputs, [at(i, lanes, lane)]))
                    place = at(builder.add(first, lane), output.size, column)
                    (_add_to if adds else _store)(builder, out, place, value)
        builder.ret_void()

    return machine.function(machine.built(("points", routine.fingerprint, lanes, adds), build), VOID, types)


def over_rows(routine: Routine, lanes: int) -> Callable[..., float]:
    """``kernel(point, out, tiles)`` for a routine of a point, a count and a table that sums over its rows.

    The lanes take different rows. The sum is added to ``out`` unless that is empty, and its first entry is returned.
    """
    table, types = list(routine.ports)[2], [ARRAY] * 3

    def build(module: Any, symbol: str) -> None:
        builder, arguments = define(module, symbol, DOUBLE, types)
        point, out, tiles = _unwrapped(builder, arguments)
        inputs = point, length_of(builder, arguments[2]), tiles
        lowering = Lowering(routine, builder, lanes, [table], dict(zip(routine.ports, inputs)))
        sums = [across_lanes(builder, value) for value in lowering.run()[0]]
        with builder.if_then(builder.icmp_signed(">", length_of(builder, arguments[1]), INDEX(0))):
            for i, value in enumerate(sums):
                _add_to(builder, out, INDEX(i), value)
        builder.ret(sums[0])

    return machine.function(machine.built(("rows", routine.fingerprint, lanes), build), DOUBLE, types)
