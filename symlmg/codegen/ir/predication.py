"""Staged functions within a routine, for targets that run many points in step: vector lanes, NumPy and JAX.

The function is traced with its branches and exits, and then replayed without them. Both sides of a branch are
computed, a variable changes only where its statement is active, and a loop ends once no point is left in it.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from symlmg.fields import Array
from symlmg.fields.trace import FUNCTIONS, Node, TracedLoop, call, equal, less, negate, vector, where
from symlmg.fields.tracing.flow import CodeBlock, Flow, Storage
from symlmg.fields.tracing.nodes import TraceError, at_most, convert

from .routine import Routine

#: A variable's entry, or the jump to the end of a block.
Place = tuple[Storage, int] | tuple[str, CodeBlock]

_FOLDING: dict[str, Callable[..., Any]] = {
    **{name: partial(call, name) for name in FUNCTIONS},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": lambda above, below: above / below if type(below) is Node or below else above * float("inf"),
    "and": operator.and_,
    "or": operator.or_,
    "not": negate,
    "less": less,
    "at_most": at_most,
    "equal": equal,
    "where": where,
}


def predicated(routine: Routine, function: Callable[[], Iterable[Any]]) -> Array:
    """The traced numbers that ``function`` returns, as plain arithmetic of the routine.

    Its loops must have fixed counts and leave their counters unused. Nothing is differentiated through them.
    """
    flow = routine.graph
    first = len(flow.made)
    with flow.tracing():
        results = function()
    traced = flow.made[first:]
    replay = _Replay(flow, traced)
    replay.run(None, True)
    for node in traced:
        if node.op in ("store", "if", "repeat", "section"):
            node.op = "replayed"  # It is no longer an effect that the routine must have.
    return vector(map(replay.get, results))


class _Replay:
    def __init__(self, flow: Flow, nodes: list[Node]) -> None:
        self.flow = flow
        self.scopes = defaultdict(list)
        for node in nodes:
            self.scopes[node.scope].append(node)
        self.values: dict[Any, Any] = {}
        #: What each variable holds, and whether each jump has been taken.
        self.state: dict[Place, Any] = {}

    def get(self, value: Any) -> Any:
        return self.values.get(value, value) if type(value) is Node else value

    def run(self, scope: CodeBlock | TracedLoop | None, active: Any) -> Any:
        """Returns where control reaches the end of the scope."""
        for node in self.scopes[scope]:
            if node.op == "if":
                condition, (then, otherwise) = self.get(node.args[0]), node.data[0]
                active = self.run(then, active & condition) | self.run(otherwise, active & negate(condition))
            elif node.op == "section":
                active = self.run(node.data[0], active) | self.state.pop(("break", node.data[0]), False)
            elif node.op == "repeat":
                active = self.repeat(node.data[0], active)
            elif node.op == "store":
                place, value = (node.data[0], node.args[0]), self.get(node.args[1])
                self.state[place] = self.chosen(active, value, self.state.get(place, value), node.data[0].kind)
            elif node.op == "loop":
                self.loop(node.data, active)
            elif node.op not in ("counter", "carried"):
                self.values[node] = self.value(node)
        if isinstance(scope, CodeBlock) and scope.jump:
            self.state[scope.jump] = self.state.get(scope.jump, False) | active
            return False
        return active

    @staticmethod
    def chosen(active: Any, new: Any, old: Any, kind: type) -> Any:
        if kind is int:
            raise TraceError("A predicated function keeps its counts in floats.")
        return (active & new) | (negate(active) & old) if kind is bool else where(active, new, old)

    def value(self, node: Node) -> Any:
        if node.op == "read":
            return self.state[node.data[0], node.args[0]]
        if node.op == "result":
            return self.values[node.data]
        args = tuple(map(self.get, node.args))
        if all(map(operator.is_, args, node.args)) and node.scope is None:
            return node
        found = _FOLDING[node.op](*args) if node.op in _FOLDING else self.flow.node(node.op, *args, data=node.data)
        if type(found) is Node:
            found.label = found.label or node.label
            if node in self.flow.unfused:
                self.flow.unfused.add(found)
        return found

    def loop(self, loop: TracedLoop, active: Any) -> None:
        """A loop of plain arithmetic ends at once where it is not active."""

        def body(counter: Node, carried: Any = ()) -> Array:
            self.values[loop.counter] = counter
            for old, new in zip(loop.carried, carried):
                self.values[old], new.label = new, old.label
            self.run(loop, active)
            return vector(map(self.get, loop.results))

        def until_done(counter: Node, carried: Array) -> tuple[Array, Any]:
            return body(counter, carried), loop.until is not False and self.get(loop.until) | negate(active)

        start = self.get(loop.start)
        if loop.adds:
            results = self.flow.total(loop.name, start, self.get(loop.stop), loop.most, body)
        else:
            initial = vector(map(self.get, loop.initial))
            results = self.flow.iterate(loop.name, loop.most, initial, until_done, start, searches=loop.searches)
        self.values.update(((loop, i), result) for i, result in enumerate(results))

    def changed(self, block: CodeBlock) -> Iterator[Place]:
        """The variables and the jumps that a block and those within it can set."""
        if block.jump:
            yield block.jump
        for node in self.scopes[block]:
            if node.op == "store":
                yield node.data[0], node.args[0]
            elif node.op in ("if", "section", "repeat"):
                for inner in node.data[0] if node.op == "if" else node.data[:1]:
                    yield from self.changed(inner)

    def repeat(self, body: CodeBlock, active: Any) -> Any:
        """Returns where control goes on after the loop, and not by a jump to a block around it."""
        places = [place for place in dict.fromkeys(self.changed(body)) if self.outlives(place, body)]
        kinds = [bool if isinstance(owner, str) else owner.kind for owner, _ in places]
        before = self.state

        def unpacked(numbers: Array) -> dict[Place, Any]:
            values = (less(0.5, number) if kind is bool else number for number, kind in zip(numbers, kinds))
            return before | dict(zip(places, values))

        def packed(*flags: Any) -> Array:
            return vector(convert(value, float) for value in (*flags, *(self.state.get(p, False) for p in places)))

        def one_pass(counter: Node, numbers: Array) -> tuple[Array, Any]:
            numbers[0].label, numbers[1].label = "running", "goes_on"
            for number, (owner, _) in zip(numbers[2:], places):
                number.label = "jumps" if isinstance(owner, str) else owner.name
            self.state = unpacked(numbers[2:])
            running = self.run(body, less(0.5, numbers[0])) | self.state.pop(("continue", body), False)
            broke = less(0.5, numbers[1]) | self.state.pop(("break", body), False)
            return packed(running, broke), negate(running)

        assert body.span is not None
        count = len(range(body.span.start, body.span.stop, body.span.step))
        numbers = self.flow.iterate(body.name, count, packed(active, False), one_pass, searches=True)
        self.state = unpacked(numbers[2:])
        return less(0.5, numbers[0] + numbers[1])

    def outlives(self, place: Place, body: CodeBlock) -> bool:
        """Whether something that is set in a loop matters after one pass."""
        target = place[1]
        if isinstance(target, CodeBlock):
            return target.depth < body.depth
        return place in self.state or any(self.jumps_out(body))

    def jumps_out(self, body: CodeBlock) -> Iterator[bool]:
        return (isinstance(target, CodeBlock) and target.depth < body.depth for _, target in self.changed(body))
