"""Printing a routine as LLVM instructions.

Each number may be a vector of several lanes, so vectorisation never depends on an optimiser, and none is run: the
trace has already folded constants, shared repeated operations and moved invariant ones out of loops.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from llvmlite import ir

from symlmg.codegen.threads import give_way
from symlmg.fields.tracing.nodes import ON_INTEGERS, Node, TracedLoop, is_zero, kind_of

from .inline_functions import decay, error_function, exp, filled, sine
from .instructions import (
    DOUBLE,
    INDEX,
    LANE,
    CountedLoop,
    across_lanes,
    counting,
    cut_long_block,
    declared,
    entry_at,
    is_vector,
    like,
)

ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
WHOLE_ARITHMETIC = {"iadd": "add", "isub": "sub", "imul": "mul", "idiv": "sdiv", "irem": "srem"}
COMPARISONS = {"less": "<", "at_most": "<=", "equal": "==", "iless": "<", "iequal": "=="}
#: A long sum at a single point takes this many terms at once.
SUM_LANES = 4
#: Functions that LLVM knows by itself. The others come from the C library.
BUILT_IN = ("sqrt", "fabs", "floor", "ceil", "sin", "cos", "log", "pow")
#: Functions that are written out as arithmetic. A routine with more calls of them shares one copy of each.
ELEMENTARY, MOST_WRITTEN_OUT = ("exp", "decay", "erf", "erfc", "sin", "cos"), 24
#: More zeros than this are stored in one go.
FEW_ZEROS = 32


class Lowering:
    """The inputs named in ``wide`` have a last axis of ``lanes``; the others are the same in every lane."""

    #: Whether a product may be fused with a sum, where the trace does not forbid it.
    fuses = True
    #: Whether each number is rounded to float32 as it is made, to measure what exported code loses.
    single = False

    def __init__(self, routine: Any, builder: Any, lanes: int, wide: Collection[str], inputs: dict[str, Any]) -> None:
        self.routine = routine
        self.builder = builder
        self.lanes = lanes
        self.wide = wide
        self.arguments = inputs
        self.values: dict[Any, Any] = {}
        #: For an integer that rises evenly from lane to lane, by how much. Its value is that of the first lane.
        self.slopes: dict[Node, int] = {}
        #: Where each output goes, as an array and an index.
        self.destinations: dict[Node, list[tuple[Any, int]]] = defaultdict(list)

    @property
    def real(self) -> Any:
        return self.widened(DOUBLE)

    def widened(self, kind: Any) -> Any:
        return ir.VectorType(kind, self.lanes) if self.lanes > 1 else kind

    def run(self) -> list[list[Any]]:
        """The entries of each output."""
        self.emit(None)
        return [list(map(self.as_real, output.flat)) for output in self.routine.outputs.values()]

    def run_into(self, targets: Sequence[Any], outputs: Sequence[Sequence[Any]]) -> None:
        """Each entry is stored as soon as it is known, so that few numbers are alive at a time."""
        for target, entries in zip(targets, outputs, strict=True):
            is_sparse = sum(map(is_zero, entries)) > FEW_ZEROS
            if is_sparse:
                with counting(self.builder, INDEX(0), INDEX(len(entries))) as i:
                    self.builder.store(self.as_real(0.0), self.address(target, i, self.real), align=8)
            for i, entry in enumerate(entries):
                if not (is_sparse and is_zero(entry)):
                    self.destinations[entry].append((target, i))
        self.emit(None)
        for entry in list(self.destinations):
            self.deliver(entry)

    def deliver(self, entry: Any) -> None:
        for target, i in self.destinations.pop(entry):
            self.builder.store(self.as_real(entry), self.address(target, INDEX(i), self.real), align=8)
            cut_long_block(self.builder)

    def as_real(self, entry: Any) -> Any:
        value = self.spread(self.get(entry))
        kind = kind_of(entry) if isinstance(entry, Node | bool) else float
        cast = self.builder.uitofp if kind is bool else self.builder.sitofp
        return value if kind is float else cast(value, self.real)

    def address(self, array: Any, index: Any, kind: Any) -> Any:
        """Counted in scalars, as LLVM would pad vectors whose length is no power of two."""
        if not isinstance(kind, ir.VectorType):
            return entry_at(self.builder, array, index)
        is_known = isinstance(index, ir.Constant)
        offset = INDEX(index.constant * kind.count) if is_known else self.builder.mul(index, INDEX(kind.count))
        return self.builder.bitcast(entry_at(self.builder, array, offset), kind.as_pointer())

    def emit(self, scope: Any) -> None:
        for node in self.routine.scopes[scope]:
            if node.op == "loop":
                self.loop(node.data)
            elif node.op not in ("input", "load", "counter", "carried"):
                self.values[node] = self.rounded(self.instruction(node))
                if node in self.destinations:
                    self.deliver(node)
                cut_long_block(self.builder)
                give_way()

    def get(self, value: Any) -> Any:
        if type(value) is not Node:
            return ir.IntType(1)(value) if isinstance(value, bool) else self.rounded(DOUBLE(float(value)))
        if slope := self.slopes.get(value):
            rises = self.widened(INDEX)([slope * lane for lane in range(self.lanes)])
            return self.builder.add(self.spread(self.values[value]), rises)
        if value.op not in ("input", "load"):
            return self.values[value]
        # Loading anew in each block keeps few values alive.
        if (key := (value, self.builder.block)) not in self.values:
            self.values[key] = self.load(value)
        return self.values[key]

    def rounded(self, value: Any) -> Any:
        if not self.single or value is None or value.type != like(value, DOUBLE):
            return value
        return self.builder.fpext(self.builder.fptrunc(value, like(value, ir.FloatType())), value.type)

    def whole(self, value: Any) -> Any:
        """As ``get``, where a constant integer stays one."""
        return INDEX(value) if type(value) is int else self.get(value)

    def position(self, index: Any) -> tuple[Any, int]:
        """An index as its value in the first lane and its slope, or else as a vector."""
        return (self.values[index], self.slopes.get(index, 0)) if type(index) is Node else (INDEX(index), 0)

    def places(self, array: Any, index: Any, slope: int) -> list[Any]:
        """The address for each lane."""
        builder = self.builder
        if is_vector(index):
            return [builder.gep(array, [builder.extract_element(index, LANE(lane))]) for lane in range(self.lanes)]
        first = builder.gep(array, [index])
        return [builder.gep(first, [INDEX(slope * lane)]) for lane in range(self.lanes)]

    def fetch(self, array: Any, index: Any, slope: int) -> Any:
        builder, kind = self.builder, self.widened(array.type.pointee)
        if not slope and not is_vector(index):
            return builder.load(entry_at(builder, array, index))
        if slope == 1:
            return builder.load(builder.bitcast(entry_at(builder, array, index), kind.as_pointer()), align=1)
        vector = kind(ir.Undefined)
        for lane, place in enumerate(self.places(array, index, slope)):
            vector = builder.insert_element(vector, builder.load(place), LANE(lane))
        return vector

    def load(self, node: Node) -> Any:
        builder, (port, column) = self.builder, node.data
        source = self.arguments[port.name]
        if not isinstance(source.type, ir.PointerType):
            return source
        index, slope = INDEX(column), 0
        if node.op == "load":
            row, slope = self.position(node.args[0])
            if (key := (row, port.size, builder.block)) not in self.values:
                self.values[key] = builder.mul(row, filled(row.type, port.size))
            index = builder.add(filled(row.type, column), self.values[key])
        if port.name in self.wide:
            return builder.load(self.address(source, index, self.real), align=8)
        return self.fetch(source, index, slope * port.size)

    def spread(self, value: Any) -> Any:
        """The same value in every lane."""
        if self.lanes == 1 or is_vector(value):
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
        if op == "lookup":
            table = builder.bitcast(self.arguments[node.data[0].name], INDEX.as_pointer())
            return self.fetch(table, *self.position(node.args[0]))
        if op in ("iadd", "isub", "imul") and (value := self.evenly_rising(node)) is not None:
            return value
        args = list(map(self.whole if op in (*ON_INTEGERS, "iwhere") else self.get, node.args))
        if any(map(is_vector, args)):
            args = [self.spread(arg) for arg in args]
        if op in ARITHMETIC:
            fuses = self.fuses and node not in node.graph.unfused
            return getattr(builder, ARITHMETIC[op])(*args, flags=["contract"] * fuses)
        if op in WHOLE_ARITHMETIC:
            return getattr(builder, WHOLE_ARITHMETIC[op])(*args)
        if op == "real":
            return builder.sitofp(args[0], like(args[0], DOUBLE))
        if op == "integer":
            return builder.fptosi(args[0], like(args[0], INDEX))
        if op == "detached":
            return args[0]
        if op in COMPARISONS:
            return (builder.icmp_signed if op in ON_INTEGERS else builder.fcmp_ordered)(COMPARISONS[op], *args)
        if op in ("and", "or"):
            return getattr(builder, op + "_")(*args)
        if op == "not":
            return builder.xor(args[0], filled(args[0].type, 1))
        if op == "neg":
            return builder.fneg(args[0])
        if op in ("where", "iwhere"):
            return builder.select(*args)
        if op in ELEMENTARY:
            return (self.shared_elementary if self.shares_elementary else self.elementary)(op, args[0])
        return self.function(op, args)

    @cached_property
    def shares_elementary(self) -> bool:
        counts = Counter(node.op for nodes in self.routine.scopes.values() for node in nodes)
        return sum(counts[op] for op in ELEMENTARY) > MOST_WRITTEN_OUT

    def elementary(self, op: str, x: Any) -> Any:
        if op in ("exp", "decay"):
            return (exp if op == "exp" else decay)(self.builder, x)
        if op in ("erf", "erfc"):
            return error_function(self.builder, x, op == "erfc")
        return sine(self.builder, x, op == "cos", lambda: self.function(op, [x]))

    def shared_elementary(self, op: str, x: Any) -> Any:
        function = declared(self.builder, f"own_{op}_{getattr(x.type, 'count', 1)}", x.type, [x.type])
        if function.is_declaration:
            function.linkage = "internal"
            caller, self.builder = self.builder, ir.IRBuilder(function.append_basic_block())
            self.builder.ret(self.elementary(op, function.args[0]))
            self.builder = caller
        return self.builder.call(function, [x])

    def evenly_rising(self, node: Node) -> Any:
        """Index arithmetic that keeps a slope is done for the first lane alone."""
        (left, a), (right, b) = map(self.position, node.args)
        self.slopes.pop(node, None)
        if is_vector(left) or is_vector(right) or (node.op == "imul" and (a or b) and type(node.args[1]) is Node):
            return None
        if a or b:
            self.slopes[node] = a * node.args[1] if node.op == "imul" else a + b if node.op == "iadd" else a - b
        return getattr(self.builder, WHOLE_ARITHMETIC[node.op])(left, right)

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

    @contextmanager
    def in_lanes(self, lanes: int, counter: Node, first: Any) -> Iterator[None]:
        """Within this, the lanes take consecutive values of a loop's counter."""
        self.lanes = lanes
        self.values[counter] = first
        self.slopes = {counter: 1} if lanes > 1 else {}
        yield
        self.lanes = 1
        self.slopes = {}

    def sum_in_lanes(self, loop: TracedLoop, start: Any, stop: Any) -> tuple[Any, list[Any]]:
        """Sum as many whole groups of terms as there are. Returns where that ends, and the sums."""
        builder, kind = self.builder, ir.VectorType(DOUBLE, SUM_LANES)
        limit = builder.sub(stop, INDEX(SUM_LANES - 1))
        repeat = CountedLoop(builder, [start, start, *(filled(kind, 0.0) for _ in loop.results)], limit)
        first, _, *running = repeat.values
        with self.in_lanes(SUM_LANES, loop.counter, first):
            self.emit(loop)
            terms = [self.spread(self.get(result)) for result in loop.results]
        totals = [builder.fadd(total, term, flags=["contract"]) for total, term in zip(running, terms)]
        end, *totals = repeat.close(SUM_LANES, [builder.add(first, INDEX(SUM_LANES)), *totals])
        return end, [across_lanes(builder, total) for total in totals]

    def loop(self, loop: TracedLoop) -> None:
        builder = self.builder
        start, stop = (self.get(end) if type(end) is Node else INDEX(end) for end in (loop.start, loop.stop))
        initial = [0.0] * len(loop.results) if loop.adds else loop.initial
        initial = [self.spread(self.get(value)) for value in initial]
        is_long_sum = loop.adds and loop.most >= 2 * SUM_LANES and self.lanes == 1
        if is_long_sum and self.fuses and all(node.op != "loop" for node in self.routine.scopes[loop]):
            start, initial = self.sum_in_lanes(loop, start, stop)
        repeat = CountedLoop(builder, [start, *initial], stop)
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
