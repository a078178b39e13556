"""Printing procedures, with their memory and control flow, as LLVM functions.

Each takes the call's ``CONTEXT`` first, and returns whether it was interrupted.
"""

import math
from functools import cache
from typing import Any

from llvmlite import ir

from symlmg.codegen.ir.routine import Routine, nodes_of
from symlmg.fields.tracing.flow import Call, CodeBlock, Flow, Storage, blocks_of
from symlmg.fields.tracing.nodes import Node, TraceError

from .inline_functions import filled
from .instructions import DOUBLE, INDEX, LANE, across_lanes, counting, entry_at, is_vector, like
from .lowering import Lowering
from .machine import OBJECT, define

TRUTH, BYTE = ir.IntType(1), ir.IntType(8)
KINDS = {float: DOUBLE, int: INDEX, bool: TRUTH}
STORED = {"float64": DOUBLE, "float32": ir.FloatType(), "int64": INDEX, "int32": LANE, "bool": BYTE}
#: The operations left until Ctrl-C is next looked for, the work space, Python's thread, and the function to ask.
CONTEXT = ir.LiteralStructType([INDEX, OBJECT, OBJECT, OBJECT]).as_pointer()
BUDGET, WORK_SPACE, THREAD, LISTENER = range(4)

#: A longer array is kept in the call's work space, and not on the stack.
LONGEST_ON_STACK = 256
#: A loop with a fixed count and fewer operations than this in all is never interrupted.
BRIEF = 1_000_000
#: If it holds a loop of unknown count, it must also have fewer passes than this.
FEW_PASSES = 100
#: Nor is an innermost loop with fewer operations than this in a pass.
LIGHT = 50
#: A routine with fewer nodes is copied into each caller.
SHORT = 60
#: And one with more never is, as compiling takes longer for one long function than for its parts.
LONG = 1500


def slot(builder: Any, context: Any, position: int) -> Any:
    return builder.gep(context, [LANE(0), LANE(position)])


class Unit:
    """The functions of one module. No procedure calls itself, so each array has a fixed place in the work space."""

    def __init__(self, module: Any, listen: Any, rounding: str) -> None:
        self.module = module
        self.listen = listen
        self.rounding = rounding
        self.work_space = 0
        self.functions: dict[Any, Any] = {}
        self.cost = cache(self._cost)

    def reserve(self, size: int) -> int:
        start = self.work_space
        self.work_space += -(-size // 64) * 64
        return start

    def function(self, code: Any, types: list[Any], lanes: int = 1, wide: tuple[str, ...] = ()) -> Any:
        """The function for a procedure or a routine. One that is short, or has one caller, is copied into it."""
        key = code, lanes, wide, tuple(map(str, types))
        if key not in self.functions:
            builder, arguments = define(self.module, f"part{len(self.functions)}", TRUTH, [CONTEXT, *types])
            builder.function.linkage = "internal"
            self.functions[key] = builder.function
            _Procedure(self, code, builder, lanes, wide).finish(arguments[1:])
            builder.function.attributes.add("alwaysinline")
        elif len(nodes_of(code)) >= SHORT:
            self.functions[key].attributes.discard("alwaysinline")
        if len(nodes_of(code)) > LONG:
            self.functions[key].attributes.discard("alwaysinline")
        return self.functions[key]

    def _cost(self, flow: Flow | Routine, scope: Any) -> int:
        """About the operations in one pass of a block. A loop that keeps its own count is taken once."""
        total = 0
        for node in flow.scopes[scope]:
            total += 1
            if node.op == "loop":
                total += node.data.most * self.cost(flow, node.data)
            elif node.op == "call":
                total += self.cost(node.data[0].callee, None)
            elif node.op == "if":
                total += sum(self.cost(flow, block) for block in node.data[0])
            elif node.op in ("repeat", "section"):
                total += min(BRIEF, self.cost(flow, node.data[0]) * (fixed_count(node.data[0]) or 1))
        return total


def fixed_count(body: CodeBlock) -> int | None:
    span = body.span
    if span is None or span.stop is None or Node in (type(span.start), type(span.stop)):
        return None
    return len(range(span.start, span.stop, span.step))


def holds_open_loop(code: Flow | Routine, scope: Any) -> bool:
    """Whether a block, or anything that it calls, has a loop whose count is known only at run time."""
    return any(
        (node.op == "repeat" and fixed_count(node.data[0]) is None)
        or (node.op == "call" and holds_open_loop(node.data[0].callee, None))
        or any(holds_open_loop(code, block) for block in blocks_of(node))
        for node in code.scopes[scope]
    )


class _Procedure(Lowering):
    def __init__(self, unit: Unit, code: Flow | Routine, builder: Any, lanes: int, wide: tuple[str, ...]) -> None:
        super().__init__(code, builder, lanes, wide, {})
        self.unit = unit
        self.fuses = unit.rounding == "fused"
        self.single = unit.rounding == "float32"
        self.context = builder.function.args[0]
        #: Parameters, and the addresses of memories. One with a copy in each lane is found by itself and the lanes.
        self.given: dict[Any, Any] = {}
        #: Where the jumps out of each open block lead.
        self.targets: dict[tuple[str, CodeBlock], Any] = {}
        self.entry = ir.IRBuilder(builder.block)
        builder.position_at_end(builder.append_basic_block())
        self.first = builder.block
        self.interrupted = builder.append_basic_block()
        ir.IRBuilder(self.interrupted).ret(TRUTH(1))

    def finish(self, arguments: Any) -> None:
        code = self.routine
        if isinstance(code, Flow):
            self.given = dict(zip(code.parameters, arguments))
            self.emit(None)
        else:
            self.arguments = dict(zip(code.ports, arguments))
            self.given = {table: self.arguments[table.name] for table in code.graph.parameters}
            self.run_into(arguments[len(code.ports) :], [list(output.flat) for output in code.outputs.values()])
        self.builder.ret(TRUTH(0))
        self.entry.branch(self.first)

    def pointer(self, memory: Storage) -> Any:
        lanes = self.lanes if memory.lanes else 1
        key = memory if memory.is_parameter else (memory, lanes)
        if key not in self.given:
            entry, kind, size = self.entry, STORED[memory.dtype.name], max(memory.size or 0, 1) * lanes
            if size <= LONGEST_ON_STACK * lanes:
                place = entry.alloca(ir.ArrayType(kind, size) if size > 1 else kind)
                place.align = 32
            else:
                start = INDEX(self.unit.reserve(size * memory.dtype.itemsize))
                place = entry.gep(entry.load(slot(entry, self.context, WORK_SPACE)), [start])
            self.given[key] = entry.bitcast(place, kind.as_pointer())
        return self.given[key]

    def uniform(self, value: Any, what: str) -> Any:
        if is_vector(found := self.whole(value)):
            raise TraceError(f"{what} in {self.routine.name} differs between lanes; use 'a if c else b' instead.")
        return found

    def instruction(self, node: Node) -> Any:
        if node.op == "argument":
            return self.given[node]
        method = _STATEMENTS.get(node.op)
        return super().instruction(node) if method is None else method(self, node)

    def converted(self, value: Any, kind: Any) -> Any:
        """Between a number's type in memory and its type in registers."""
        builder, have = self.builder, getattr(value.type, "element", value.type)
        if have == kind:
            return value
        if not isinstance(kind, ir.IntType):
            cast = builder.fpext if kind == DOUBLE else builder.fptrunc
        else:
            cast = builder.trunc if kind.width < have.width else builder.zext if have == TRUTH else builder.sext
        return cast(value, like(value, kind))

    def own_place(self, memory: Storage, index: Any) -> Any:
        """An entry of a memory that has a copy in each lane."""
        kind = self.widened(STORED[memory.dtype.name])
        return self.address(self.pointer(memory), self.uniform(index, "An index"), kind)

    def read(self, node: Node) -> Any:
        memory, (index,) = node.data[0], node.args
        if memory.lanes:
            value = self.builder.load(self.own_place(memory, index), align=1)
        else:
            value = self.fetch(self.pointer(memory), *self.position(index))
        return self.converted(value, KINDS[memory.kind])

    def write(self, node: Node) -> None:
        builder, memory, (index, value) = self.builder, node.data[0], node.args
        value = self.converted(self.spread(self.whole(value)), STORED[memory.dtype.name])
        array, (first, slope) = self.pointer(memory), self.position(index)
        if memory.lanes:
            builder.store(value, self.own_place(memory, index), align=1)
        elif self.lanes == 1 or slope == 1:
            builder.store(value, builder.bitcast(entry_at(builder, array, first), value.type.as_pointer()), align=1)
        elif slope or is_vector(first):
            for lane, place in enumerate(self.places(array, first, slope)):
                builder.store(builder.extract_element(value, LANE(lane)), place)
        else:
            raise TraceError(f"All lanes store into one entry of {memory.name!r}; give each lane its own.")

    def inner(self, node: Node) -> Any:
        builder, (*memories, length, _) = self.builder, node.data
        runs = []
        for memory, index in zip(memories, node.args):
            kind = ir.VectorType(STORED[memory.dtype.name], length)
            first = builder.gep(self.pointer(memory), [self.whole(index)])
            runs.append(self.converted(builder.load(builder.bitcast(first, kind.as_pointer()), align=1), DOUBLE))
        return across_lanes(builder, builder.fmul(*runs, flags=["contract"] * self.fuses))

    def block(self, block: CodeBlock, following: Any) -> None:
        self.emit(block)
        self.builder.branch(self.targets[block.jump] if block.jump else following)

    def branch(self, node: Node) -> None:
        builder = self.builder
        *sides, after = (builder.append_basic_block() for _ in range(3))
        builder.cbranch(self.uniform(node.args[0], "A condition"), *sides)
        for side, block in zip(sides, node.data[0]):
            builder.position_at_end(side)
            self.block(block, after)
        builder.position_at_end(after)

    def section(self, node: Node) -> None:
        after = self.targets["break", node.data[0]] = self.builder.append_basic_block()
        self.block(node.data[0], after)
        self.builder.position_at_end(after)

    def repeat(self, node: Node) -> None:
        builder, body = self.builder, node.data[0]
        start, stop = [self.uniform(bound, "A loop's bound") for bound in node.args] or (INDEX(0), None)
        count, cost = fixed_count(body), self.unit.cost(self.routine, body)
        is_innermost = not holds_open_loop(self.routine, body)
        is_brief = count is not None and count * cost < BRIEF and (is_innermost or count < FEW_PASSES)
        is_light = cost < LIGHT and stop is not None and is_innermost
        charge = 0 if is_brief or is_light else cost
        if body.span.lanes > 1:
            self.lanes_loop(body, start, stop, charge)
        else:
            self.plain_loop(body, start, stop, charge)
        if is_light and not is_brief:
            passes = builder.sub(stop, start) if body.span.step > 0 else builder.sub(start, stop)
            passes = builder.select(builder.icmp_signed(">", passes, INDEX(0)), passes, INDEX(0))
            self.spend(builder.mul(passes, INDEX(cost)))

    def plain_loop(self, body: CodeBlock, start: Any, stop: Any, charge: int) -> None:
        builder, before, step = self.builder, self.builder.block, body.span.step  # type: ignore[union-attr]
        head, end, after = (builder.append_basic_block() for _ in range(3))

        def go_on(counter: Any) -> None:
            more = TRUTH(1) if stop is None else builder.icmp_signed("<" if step > 0 else ">", counter, stop)
            builder.cbranch(more, head, after)

        go_on(start)
        builder.position_at_end(head)
        counter = self.values[body.counter] = builder.phi(INDEX)
        self.targets |= {("break", body): after, ("continue", body): end}
        self.block(body, end)
        builder.position_at_end(end)
        self.listen(charge)
        following = builder.add(counter, INDEX(step), flags=["nsw"])
        counter.add_incoming(start, before)
        counter.add_incoming(following, builder.block)
        go_on(following)
        builder.position_at_end(after)

    def lanes_loop(self, body: CodeBlock, start: Any, stop: Any, charge: int) -> None:
        """What is left after the whole groups takes one narrower group, or single passes if its count is unknown."""
        builder, count, width = self.builder, fixed_count(body), body.span.lanes  # type: ignore[union-attr]

        def groups(first: Any, last: Any, lanes: int) -> None:
            with counting(builder, first, last, lanes) as index, self.in_lanes(lanes, body.counter, index):
                end = self.targets["continue", body] = builder.append_basic_block()
                self.block(body, end)
                builder.position_at_end(end)
                self.listen(charge * math.ceil(lanes / 4))

        if count is None:
            rest = builder.srem(builder.sub(stop, start), INDEX(width))
            middle = builder.select(builder.icmp_signed("<", start, stop), builder.sub(stop, rest), start)
        else:
            middle = INDEX(stop.constant - count % width)
        if count is None or count >= width:
            groups(start, middle, width)
        if count is None or count % width:
            groups(middle, stop, 1 if count is None else count % width)

    def spend(self, operations: Any) -> Any:
        budget = slot(self.builder, self.context, BUDGET)
        left = self.builder.sub(self.builder.load(budget), operations)
        self.builder.store(left, budget)
        return left

    def listen(self, operations: int) -> None:
        builder = self.builder
        if operations:
            with builder.if_then(builder.icmp_signed("<", self.spend(INDEX(operations)), INDEX(0)), likely=False):
                self.leave_if(builder.call(self.unit.listen, [self.context]))

    def leave_if(self, interrupted: Any) -> None:
        after = self.builder.append_basic_block()
        self.builder.cbranch(interrupted, self.interrupted, after).set_weights([1, 999])
        self.builder.position_at_end(after)

    def call(self, node: Node) -> None:
        call: Call = node.data[0]
        arguments = []
        for value, memory in zip(node.args, call.memories):
            if memory is None:
                arguments.append(self.whole(value))
            else:
                offset = self.uniform(value, "An array")
                offset = self.builder.mul(offset, filled(INDEX, self.lanes)) if memory.lanes else offset
                arguments.append(entry_at(self.builder, self.pointer(memory), offset))
        ports = call.callee.ports if isinstance(call.callee, Routine) else ()
        wide = tuple(name for name, memory in zip(ports, call.memories) if memory and memory.lanes)
        function = self.unit.function(call.callee, [argument.type for argument in arguments], self.lanes, wide)
        self.leave_if(self.builder.call(function, [self.context, *arguments]))


_STATEMENTS = {
    "read": _Procedure.read,
    "store": _Procedure.write,
    "inner": _Procedure.inner,
    "if": _Procedure.branch,
    "section": _Procedure.section,
    "repeat": _Procedure.repeat,
    "call": _Procedure.call,
}
