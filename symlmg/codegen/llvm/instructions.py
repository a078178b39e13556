"""Types, loops and other short runs of LLVM instructions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

DOUBLE, INDEX, LANE = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
#: LLVM's time grows with the square of a block's length, so straight code is cut after this many instructions.
LONGEST_BLOCK = 1000


class CountedLoop:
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
    repeat = CountedLoop(builder, [start], stop)
    yield repeat.values[0]
    repeat.close(stride)


def entry_at(builder: Any, array: Any, index: Any) -> Any:
    """An entry's address. The first, as of every plain variable, takes no instruction."""
    return array if isinstance(index, ir.Constant) and index.constant == 0 else builder.gep(array, [index])


def is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def like(value: Any, kind: Any) -> Any:
    """A type with as many lanes as the value has."""
    return ir.VectorType(kind, value.type.count) if is_vector(value) else kind


def declared(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    return builder.module.globals.get(name) or ir.Function(builder.module, ir.FunctionType(result, arguments), name)


def across_lanes(builder: Any, vector: Any) -> Any:
    """The sum of the lanes."""
    reduce = declared(builder, f"llvm.vector.reduce.fadd.v{vector.type.count}f64", DOUBLE, [DOUBLE, vector.type])
    return builder.call(reduce, [DOUBLE(-0.0), vector], fastmath=["reassoc"])


def cut_long_block(builder: Any) -> None:
    """By a branch that is never taken, which LLVM cannot know."""
    if len(builder.block.instructions) < LONGEST_BLOCK:
        return
    if (never := builder.module.globals.get("never")) is None:
        never = ir.GlobalVariable(builder.module, LANE, "never")
        never.initializer = LANE(0)
    with builder.if_then(builder.icmp_unsigned("!=", builder.load(never), LANE(0)), likely=False):
        builder.call(declared(builder, "llvm.trap", ir.VoidType(), []), [])
        builder.unreachable()
