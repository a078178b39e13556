"""Printing a routine as LLVM instructions, for Numba functions to call.

Going straight to instructions skips Numba's type inference, which is slow on long straight-line code,
and lets each number be a vector of several lanes, so vectorisation never depends on the optimiser.
"""

from collections.abc import Collection
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..fields.trace import Loop, Node
from .elementary import exp, filled, sine
from .routine import Routine

DOUBLE, INDEX, LANE = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
#: Functions that LLVM knows by itself. The others come from the C library.
BUILT_IN = ("sqrt", "fabs", "floor", "ceil", "sin", "cos", "log", "pow")


def lower(routine: Routine, lanes: int, wide: Collection[str]) -> Any:
    """A function of the routine's inputs and then its outputs, callable from compiled code.

    Arrays must be contiguous. The inputs named in ``wide``, and all outputs, have a last axis of ``lanes``.
    Outputs are written last, so they may share memory with inputs.
    """

    @intrinsic
    def call(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = [
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(arguments, cgutils.unpack_tuple(builder, packed[0]))
            ]
            _Lowering(routine, builder, lanes, wide, values).run()
            return context.get_dummy_value()

        arrays = [kind for kind in arguments if isinstance(kind, types.Array)]
        if len(arguments) == len(routine.ports) + len(routine.outputs) and all(a.layout == "C" for a in arrays):
            return types.void(types.StarArgTuple.from_types(arguments)), generate
        return None

    return call


class _Lowering:
    def __init__(self, routine: Routine, builder: Any, lanes: int, wide: Collection[str], given: list[Any]) -> None:
        self.routine, self.builder, self.lanes, self.wide = routine, builder, lanes, wide
        self.real = ir.VectorType(DOUBLE, lanes) if lanes > 1 else DOUBLE
        self.arguments = dict(zip(routine.ports, given))
        self.targets = given[len(routine.ports) :]
        self.values: dict[Any, Any] = {}

    def run(self) -> None:
        self.emit(None)
        results = [[self.spread(self.get(v)) for v in output.flat] for output in self.routine.outputs.values()]
        for target, values in zip(self.targets, results):
            for i, value in enumerate(values):
                self.builder.store(value, self.address(target, INDEX(i), self.real), align=8)

    def address(self, array: Any, index: Any, kind: Any) -> Any:
        """Counted in doubles, as LLVM would pad vectors whose length is no power of two."""
        offset = self.builder.mul(index, INDEX(getattr(kind, "count", 1)))
        return self.builder.bitcast(self.builder.gep(array, [offset]), kind.as_pointer())

    def emit(self, scope: Loop | None) -> None:
        for node in self.routine.scopes[scope]:
            if node.op == "loop":
                self.loop(node.data)
            elif node.op not in ("input", "load", "counter", "carried"):
                self.values[node] = self.instruction(node)

    def get(self, value: Any) -> Any:
        if type(value) is not Node:
            return ir.IntType(1)(value) if isinstance(value, bool) else DOUBLE(float(value))
        # Loading at each use keeps few values alive; the optimiser merges loads where that pays.
        return self.load(value) if value.op in ("input", "load") else self.values[value]

    def load(self, node: Node) -> Any:
        builder, (port, column) = self.builder, node.data
        source = self.arguments[port.name]
        if not isinstance(source.type, ir.PointerType):
            return source
        index = INDEX(column)
        if node.op == "load":
            index = builder.add(index, builder.mul(self.get(node.args[0]), INDEX(port.size)))
        return builder.load(self.address(source, index, self.real if port.name in self.wide else DOUBLE), align=8)

    def spread(self, value: Any) -> Any:
        """The same value in every lane."""
        if self.lanes == 1 or isinstance(value.type, ir.VectorType):
            return value
        kind = ir.VectorType(value.type, self.lanes)
        first = self.builder.insert_element(kind(ir.Undefined), value, LANE(0))
        return self.builder.shuffle_vector(first, kind(ir.Undefined), ir.VectorType(LANE, self.lanes)(None))

    def instruction(self, node: Node) -> Any:
        builder, op = self.builder, node.op
        if op == "index":
            return self.arguments[node.data[0].name]
        if op == "result":
            return self.values[node.data]
        args = [self.get(arg) for arg in node.args]
        if op == "lookup":
            return builder.load(builder.gep(self.arguments[node.data[0].name], args))
        if any(isinstance(arg.type, ir.VectorType) for arg in args):
            args = [self.spread(arg) for arg in args]
        if op in ARITHMETIC:
            return getattr(builder, ARITHMETIC[op])(*args, flags=["contract"])
        if op in ("less", "equal"):
            return builder.fcmp_ordered("<" if op == "less" else "==", *args)
        if op in ("and", "or"):
            return getattr(builder, op + "_")(*args)
        if op == "not":
            return builder.xor(args[0], filled(args[0].type, 1))
        if op == "neg":
            return builder.fneg(args[0])
        if op == "where":
            return builder.select(*args)
        if op in ("exp", "decay"):
            return exp(builder, args[0], may_overflow=op == "exp")
        if op in ("sin", "cos"):
            return sine(builder, args[0], op == "cos", lambda: self.function(op, args))
        return self.function(op, args)

    def function(self, name: str, args: list[Any]) -> Any:
        builder, kind = self.builder, args[0].type
        if name in BUILT_IN:
            name = f"llvm.{name}.{'f64' if kind == DOUBLE else f'v{self.lanes}f64'}"
        elif kind != DOUBLE:
            result = kind(ir.Undefined)
            for lane in map(LANE, range(self.lanes)):
                value = self.function(name, [builder.extract_element(arg, lane) for arg in args])
                result = builder.insert_element(result, value, lane)
            return result
        signature = ir.FunctionType(kind, [kind] * len(args))
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)

    def loop(self, loop: Loop) -> None:
        builder = self.builder
        start, stop = (self.get(b) if type(b) is Node else INDEX(b) for b in (loop.start, loop.stop))
        slots = [cgutils.alloca_once(builder, self.real) for _ in loop.results]
        for slot, value in zip(slots, [0.0] * len(slots) if loop.adds else loop.initial):
            builder.store(self.spread(self.get(value)), slot)
        with cgutils.for_range(builder, stop, start=start, intp=INDEX) as running:
            self.values[loop.counter] = running.index
            self.values.update((node, builder.load(slot)) for node, slot in zip(loop.carried, slots))
            self.emit(loop)
            for slot, value in zip(slots, [self.spread(self.get(result)) for result in loop.results]):
                builder.store(builder.fadd(builder.load(slot), value, flags=["contract"]) if loop.adds else value, slot)
            if loop.until is not False:
                mask = builder.bitcast(self.spread(self.get(loop.until)), ir.IntType(self.lanes))
                with builder.if_then(builder.icmp_signed("==", mask, mask.type(-1))):
                    running.do_break()
        self.values.update(((loop, i), builder.load(slot)) for i, slot in enumerate(slots))
