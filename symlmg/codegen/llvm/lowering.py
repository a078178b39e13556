"""Printing a routine as LLVM instructions.

Each number may be a vector of several lanes, so vectorisation never depends on an optimiser, and none is run: the
trace has already folded constants, shared repeated operations and moved invariant ones out of loops.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from symlmg.codegen.ir.routine import Routine
from symlmg.fields.trace import Loop, Node

from .elementary import decay, error_function, exp, filled, sine

DOUBLE, INDEX, LANE = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
#: Functions that LLVM knows by itself. The others come from the C library.
BUILT_IN = ("sqrt", "fabs", "floor", "ceil", "sin", "cos", "log", "pow")


class _Repeat:
    """A loop in the making: ``values`` change from pass to pass, and the first of them counts up to ``stop``."""

    def __init__(self, builder: Any, initial: Sequence[Any], stop: Any) -> None:
        self.builder, self.initial, self.stop, self.before = builder, initial, stop, builder.block
        self.body, self.after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", initial[0], stop), self.body, self.after)
        builder.position_at_end(self.body)
        self.values = [builder.phi(value.type) for value in initial]

    def close(self, stride: int, carried: Sequence[Any] = (), unless: Any = None) -> list[Any]:
        """End the pass with these new values, and return the final ones."""
        builder, last = self.builder, self.builder.block
        updated = [builder.add(self.values[0], INDEX(stride)), *carried]
        again = builder.icmp_signed("<", updated[0], self.stop)
        builder.cbranch(again if unless is None else builder.and_(again, builder.not_(unless)), self.body, self.after)
        builder.position_at_end(self.after)
        final = [builder.phi(value.type) for value in updated]
        for phis in (self.values, final):
            for phi, first, later in zip(phis, self.initial, updated):
                phi.add_incoming(first, self.before)
                phi.add_incoming(later, last)
        return final[1:]


@contextmanager
def counting(builder: Any, start: Any, stop: Any, stride: int = 1) -> Iterator[Any]:
    """``for index in range(start, stop, stride)``."""
    repeat = _Repeat(builder, [start], stop)
    yield repeat.values[0]
    repeat.close(stride)


def declared(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    return builder.module.globals.get(name) or ir.Function(builder.module, ir.FunctionType(result, arguments), name)


def across_lanes(builder: Any, vector: Any) -> Any:
    """The sum of the lanes."""
    reduce = declared(builder, f"llvm.vector.reduce.fadd.v{vector.type.count}f64", DOUBLE, [DOUBLE, vector.type])
    return builder.call(reduce, [DOUBLE(-0.0), vector], fastmath=["reassoc"])


class Lowering:
    """The inputs named in ``wide`` have a last axis of ``lanes``; the others are the same in every lane."""

    def __init__(
        self, routine: Routine, builder: Any, lanes: int, wide: Collection[str], inputs: Sequence[Any]
    ) -> None:
        self.routine, self.builder, self.lanes, self.wide = routine, builder, lanes, wide
        self.real = ir.VectorType(DOUBLE, lanes) if lanes > 1 else DOUBLE
        self.arguments = dict(zip(routine.ports, inputs))
        self.values: dict[Any, Any] = {}

    def run(self) -> list[list[Any]]:
        """The entries of each output."""
        self.emit(None)
        return [[self.spread(self.get(entry)) for entry in output.flat] for output in self.routine.outputs.values()]

    def store(self, target: Any, values: list[Any]) -> None:
        for i, value in enumerate(values):
            self.builder.store(value, self.address(target, INDEX(i), self.real), align=8)

    def address(self, array: Any, index: Any, kind: Any) -> Any:
        """Counted in doubles, as LLVM would pad vectors whose length is no power of two."""
        if kind == DOUBLE:
            return self.builder.gep(array, [index])
        offset = self.builder.mul(index, INDEX(kind.count))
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
        # Loading at each use keeps few values alive; LLVM merges loads where that pays.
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
            table = builder.bitcast(self.arguments[node.data[0].name], INDEX.as_pointer())
            return builder.load(builder.gep(table, args))
        if any(isinstance(arg.type, ir.VectorType) for arg in args):
            args = [self.spread(arg) for arg in args]
        if op in ARITHMETIC:
            return getattr(builder, ARITHMETIC[op])(
                *args, flags=[] if node in self.routine.graph.unfused else ["contract"]
            )
        if op == "detached":
            return args[0]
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
            return (exp if op == "exp" else decay)(builder, args[0])
        if op in ("erf", "erfc"):
            return error_function(builder, args[0], op == "erfc")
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
        return builder.call(declared(self.builder, name, kind, [kind] * len(args)), args)

    def loop(self, loop: Loop) -> None:
        builder = self.builder
        start, stop = (self.get(end) if type(end) is Node else INDEX(end) for end in (loop.start, loop.stop))
        initial = [0.0] * len(loop.results) if loop.adds else loop.initial
        repeat = _Repeat(builder, [start, *(self.spread(self.get(value)) for value in initial)], stop)
        self.values[loop.counter], *running = repeat.values
        self.values.update(zip(loop.carried, running))
        self.emit(loop)
        results = [self.spread(self.get(result)) for result in loop.results]
        if loop.adds:
            results = [builder.fadd(total, term, flags=["contract"]) for total, term in zip(running, results)]
        done = None
        if loop.until is not False:
            mask = builder.bitcast(self.spread(self.get(loop.until)), ir.IntType(self.lanes))
            done = builder.icmp_signed("==", mask, mask.type(-1))
        self.values.update(((loop, i), value) for i, value in enumerate(repeat.close(1, results, done)))
