"""Printing a routine as LLVM instructions, for Numba functions to call.

Going straight to instructions skips Numba's type inference, which is slow on long straight-line code,
and lets each number be a vector of several lanes, so vectorisation never depends on the optimiser.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..fields.trace import Loop, Node
from .routine import Routine

DOUBLE, INDEX, LANE = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
#: Functions that LLVM knows by itself. The others come from the C library.
BUILT_IN = ("sqrt", "fabs", "floor", "ceil", "sin", "cos", "exp", "log", "pow")


def lower(routine: Routine, lanes: int, wide: Collection[str]) -> Any:
    """A function of the routine's inputs and then its outputs, callable from compiled code.

    Arrays must be contiguous. The inputs named in ``wide``, and all outputs, have a last axis of ``lanes``.
    Outputs are written last, so they may share memory with inputs.
    """

    @intrinsic
    def call(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(arguments, cgutils.unpack_tuple(builder, packed[0]))
            ]
            _Lowering(routine, builder, lanes, wide, values).run()
            return context.get_dummy_value()

        arrays = [kind for kind in arguments if isinstance(kind, types.Array)]
        if len(arguments) == len(routine.ports) + len(routine.outputs) and all(
            a.layout == "C" for a in arrays
        ):
            return types.void(types.StarArgTuple.from_types(arguments)), generate
        return None

    return call


class _Lowering:
    def __init__(
        self, routine: Routine, builder: Any, lanes: int, wide: Collection[str], given: list[Any]
    ) -> None:
        self.routine, self.builder, self.lanes, self.wide = routine, builder, lanes, wide
        self.real = ir.VectorType(DOUBLE, lanes) if lanes > 1 else DOUBLE
        self.arguments = dict(zip(routine.ports, given))
        self.targets = given[len(routine.ports) :]
        self.values: dict[Any, Any] = {}

    def run(self) -> None:
        self.emit(None)
        results = [
            [self.spread(self.get(v)) for v in output.flat] for output in self.routine.outputs.values()
        ]
        for target, values in zip(self.targets, results):
            target = self.builder.bitcast(target, self.real.as_pointer())
            for i, value in enumerate(values):
                self.builder.store(value, self.builder.gep(target, [INDEX(i)]), align=8)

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
        source = builder.bitcast(source, (self.real if port.name in self.wide else DOUBLE).as_pointer())
        if node.op == "load":
            source = builder.gep(source, [builder.mul(self.get(node.args[0]), INDEX(port.size))])
        return builder.load(builder.gep(source, [INDEX(column)]), align=8)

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
            return builder.xor(args[0], _filled(args[0].type, 1))
        if op == "neg":
            return builder.fneg(args[0])
        if op == "where":
            return builder.select(*args)
        if op == "exp" and args[0].type != DOUBLE:
            return self.exp(args[0])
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

    def exp(self, x: Any) -> Any:
        """``exp(x) = 2^n exp(r)`` with ``|r| <= log(2)/2``, with no branch. Subnormal results become zero."""
        builder, integers = self.builder, ir.VectorType(INDEX, self.lanes)

        def constant(value: float) -> Any:
            return _filled(self.real, value)

        def fused(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

        # Adding 1.5 * 2^52 rounds to an integer and leaves it in the low bits, here with the bias of 2^(n-1).
        shift = constant(1.5 * 2**52 + 1022)
        shifted = fused(x, constant(1 / math.log(2)), shift)
        n = builder.fsub(shifted, shift)
        r = fused(n, constant(-1.9082149292705877e-10), fused(n, constant(-0.6931471803691238), x))
        series = constant(2 * _EXP_SERIES[-1])
        for coefficient in reversed(_EXP_SERIES[:-1]):
            series = fused(series, r, constant(2 * coefficient))
        scale = builder.bitcast(
            builder.shl(builder.bitcast(shifted, integers), _filled(integers, 52)), self.real
        )
        underflows = builder.fcmp_ordered("<", x, constant(-708.0))
        result = builder.select(underflows, constant(0.0), builder.fmul(series, scale))
        return builder.select(builder.fcmp_ordered(">", x, constant(709.79)), constant(math.inf), result)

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
                builder.store(
                    builder.fadd(builder.load(slot), value, flags=["contract"]) if loop.adds else value, slot
                )
            if loop.until is not False:
                mask = builder.bitcast(self.spread(self.get(loop.until)), ir.IntType(self.lanes))
                with builder.if_then(builder.icmp_signed("==", mask, mask.type(-1))):
                    running.do_break()
        self.values.update(((loop, i), builder.load(slot)) for i, slot in enumerate(slots))


def _filled(kind: Any, value: float) -> Any:
    return kind([value] * kind.count) if isinstance(kind, ir.VectorType) else kind(value)


def _economised(degree: int, radius: float, term: Callable[[int], float]) -> list[float]:
    """A Taylor series shortened through Chebyshev polynomials, keeping the two lowest terms as they are."""
    from numpy.polynomial import Chebyshev, Polynomial

    tail = Polynomial([term(k) for k in range(2, degree + 6)])
    short = tail.convert(kind=Chebyshev, domain=[-radius, radius]).cutdeg(degree - 2)
    return [term(0), term(1), *short.convert(kind=Polynomial).coef.tolist()]


_EXP_SERIES = _economised(11, math.log(2) / 2, lambda k: 1 / math.factorial(k))
