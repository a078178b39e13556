"""Memory, branches, loops and calls within a C function."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

from symlmg.codegen.ir.routine import Routine
from symlmg.fields.tracing.flow import STATEMENTS, CodeBlock, Flow, Storage, blocks_of, memories_read
from symlmg.fields.tracing.nodes import Node

from .c_arithmetic import CPrinter, TableLayout, without_unread
from .escaping import identifier
from .statements import ATOM, SUM


class ControlPrinter(CPrinter):
    """An entry of memory is written where it is used, and gets a name only if it is overwritten before that."""

    def __init__(
        self, routine: Routine, dtype: str, taken: Iterable[str], layout: TableLayout | None, helpers: dict[Any, str]
    ) -> None:
        super().__init__(routine, dtype, taken, layout)
        self.helpers = helpers
        self.names: dict[Any, str] = {}
        self.declarations: list[str] = []
        self.loops: list[CodeBlock] = []
        self.labels: dict[Any, str] = {}
        #: How many uses of each node are still to be printed, and the memories that its text reads.
        self.waiting: Counter[Any] = Counter(arg for node in routine.nodes for arg in node.args)
        self.waiting.update(entry for output in routine.outputs.values() for entry in output.flat)
        self.reads: dict[Node, set[Storage]] = {}
        self.writes = cache(self._writes)

    def body(self) -> list[str]:
        return without_unread([*self.declarations, *self.lines])

    def fresh(self, stem: str) -> str:
        return super().fresh(identifier(stem))

    def type_of(self, kind: Any) -> str:
        return self.real if kind is float else "int"

    def variable(self, memory: Storage) -> str:
        if memory not in self.names and memory.is_parameter:
            return memory.name
        if memory not in self.names:
            name = self.names[memory] = self.fresh(memory.name)
            declared = f"{name} = 0" if memory.is_scalar else f"{name}[{memory.size or 1}] = {{0}}"
            self.declarations.append(f"    {self.type_of(memory.kind)} {declared};")
        return self.names[memory]

    def entry(self, memory: Storage, index: Any) -> str:
        return self.variable(memory) + ("" if memory.is_scalar else f"[{self.bound(index)}]")

    def address(self, memory: Storage, offset: Any) -> str:
        if memory.is_scalar:
            return f"&{self.variable(memory)}"
        return self.variable(memory) if offset == 0 else f"&{self.entry(memory, offset)}"

    def _writes(self, node: Node) -> set[Storage]:
        if node.op in ("store", "call"):
            return {node.data[0]} if node.op == "store" else set(memories_read(node))
        return {m for block in blocks_of(node) for inner in self.routine.scopes[block] for m in self.writes(inner)}

    def name(self, node: Node, stem: str) -> None:
        super().name(node, stem)
        self.reads.pop(node, None)

    def save_overwritten(self, statement: Node) -> None:
        """Any two parameters may be the same array."""
        written = self.writes(statement)
        shared = any(memory.is_parameter for memory in written)
        for node, memories in list(self.reads.items()):
            if self.waiting[node] <= 0:
                del self.reads[node]
            elif any(memory in written or (shared and memory.is_parameter) for memory in memories):
                self.name(node, f"{self.variable(node.data[0])}_now" if node.op == "read" else "v")

    def emit_node(self, node: Node) -> None:
        reads = {memory for arg in node.args for memory in self.reads.get(arg, ())}
        # The bounds of a loop are looked at in every pass.
        if node.op not in ("repeat", "loop"):
            self.waiting.subtract(node.args)
        if node.op in STATEMENTS:
            self.save_overwritten(node)
            _STATEMENTS[node.op](self, node)
        elif node.op == "inner":
            self.inner(node)
        elif node.op == "read":
            self.text[node] = self.entry(node.data[0], node.args[0]), ATOM
            self.reads[node] = reads | {node.data[0]}
        elif node.op != "argument":
            if reads and node.op != "loop":
                self.reads[node] = reads
            super().emit_node(node)
        if node.op in ("repeat", "loop"):
            self.waiting.subtract(node.args)

    def inner(self, node: Node) -> None:
        total, k = self.fresh(node.label or "inner"), self.fresh("k")
        factors = [f"{self.variable(m)}[{self.bound(first, SUM)} + {k}]" for m, first in zip(node.data, node.args)]
        self.assign(total, "0", variable=True)
        with self.counting(k, "0", str(node.data[2])):
            self.write(f"{total} += {' * '.join(factors)};")
        self.text[node] = total, ATOM

    def store_entry(self, node: Node) -> None:
        target, value = self.entry(node.data[0], node.args[0]), self.bound(node.args[1])
        if target != value:
            self.write(f"{target} = {value};")

    def contents(self, block: CodeBlock) -> None:
        self.emit(block)
        if block.jump and self.loops and block.jump[1] is self.loops[-1]:
            self.write(f"{block.jump[0]};")
        elif block.jump:
            if block.jump not in self.labels:
                self.labels[block.jump] = self.fresh("done")
            self.write(f"goto {self.labels[block.jump]};")

    def branch(self, node: Node) -> None:
        then, otherwise = node.data[0]
        with self.block(f"if ({self.get(node.args[0])}) {{"):
            self.contents(then)
        count = len(self.lines)
        with self.block("} else {"):
            self.contents(otherwise)
        if len(self.lines) == count + 1:
            self.lines.pop()
        self.write("}")

    def section(self, node: Node) -> None:
        with self.block("{"):
            self.contents(node.data[0])
        self.write("}")
        if label := self.labels.get(("break", node.data[0])):
            self.write(f"{label}:;")

    def repeat(self, node: Node) -> None:
        body, opening = node.data[0], "for (;;) {"
        if node.args:
            (start, stop), step, counter = node.args, body.span.step, self.fresh(body.name)
            self.text[body.counter] = counter, ATOM
            test = f"{counter} {'<' if step > 0 else '>'} {self.bound(stop, SUM)}"
            advance = {1: f"++{counter}", -1: f"--{counter}"}.get(step, f"{counter} += {step}")
            opening = f"for (int {counter} = {self.bound(start)}; {test}; {advance}) {{"
        self.loops.append(body)
        with self.block(opening):
            self.contents(body)
        self.loops.pop()
        self.write("}")

    def call_helper(self, node: Node) -> None:
        call = node.data[0]
        passed = [self.address(m, value) if m else self.bound(value) for value, m in zip(node.args, call.memories)]
        self.write(f"{self.helpers[call.callee]}({', '.join(passed)});")

    def declare(self, parameter: Storage | Node) -> str:
        """A procedure's parameter."""
        kind = self.type_of(parameter.kind)
        if isinstance(parameter, Node):
            self.text[parameter] = self.fresh(parameter.data), ATOM
            return f"{kind} {self.get(parameter)}"
        self.names[parameter] = self.fresh(parameter.name)
        return f"{'' if parameter.is_written else 'const '}{kind} *{self.names[parameter]}"


_STATEMENTS = {
    "store": ControlPrinter.store_entry,
    "if": ControlPrinter.branch,
    "section": ControlPrinter.section,
    "repeat": ControlPrinter.repeat,
    "call": ControlPrinter.call_helper,
}


def helper_definition(callee: Routine | Flow, dtype: str, helpers: dict[Any, str]) -> str:
    """A function that only this file calls. Its results go to its last parameters."""
    routine = callee if isinstance(callee, Routine) else Routine(callee.name, callee)
    printer = ControlPrinter(routine, dtype, helpers.values(), None, helpers)
    parameters = list(map(printer.declare, callee.parameters)) if isinstance(callee, Flow) else []
    for port in routine.ports.values():
        kind = printer.type_of(int if port.kind in ("index", "indices") else float)
        by_value = port.kind in ("array", "index") and not port.shape
        parameters.append(f"{kind} {port.name}" if by_value else f"const {kind} *{port.name}")
    parameters += [f"{printer.real} *{output}" for output in routine.outputs]
    for output, texts in printer.run().results.items():
        for i, text in enumerate(texts):
            printer.write(f"{output}[{i}] = {text};")
    body = printer.body()
    used = set(re.findall(r"\w+", " ".join(body)))
    names = (re.split(r"[ *]", parameter)[-1] for parameter in parameters)
    unused = [f"    (void){name};" for name in names if name not in used]
    return "\n".join([f"static void {helpers[callee]}({', '.join(parameters) or 'void'})", "{", *unused, *body, "}"])
