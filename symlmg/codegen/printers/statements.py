"""Printing a routine as statements. A dialect supplies the spelling; the walk is the same for all."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from symlmg.codegen.ir.routine import Routine
from symlmg.fields.trace import Node, TracedLoop

from .escaping import RESERVED

#: An expression longer than this gets a name of its own.
LONGEST_INLINE = 56
CHOICE, LOGIC, COMPARISON, SUM, PRODUCT, UNARY, ATOM = range(7)
OPERATORS = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "less": ("<", COMPARISON),
    "at_most": ("<=", COMPARISON),
    "equal": ("==", COMPARISON),
    "iadd": ("+", SUM),
    "isub": ("-", SUM),
    "imul": ("*", PRODUCT),
    "idiv": ("/", PRODUCT),
    "irem": ("%", PRODUCT),
    "iless": ("<", COMPARISON),
    "iequal": ("==", COMPARISON),
}


class Printer(ABC):
    """Prints one routine. After ``run``, ``lines`` holds its statements and ``results`` its outputs."""

    def __init__(self, routine: Routine, taken: Iterable[str] = ()) -> None:
        self.routine = routine
        self.lines: list[str] = []
        self.depth = 1
        self.text: dict[Any, tuple[str, int]] = {}
        self.taken = {*taken, *routine.ports, *routine.outputs, *RESERVED}
        self.counts: Counter[str] = Counter()
        self.uses: Counter[Node] = Counter()
        for node in routine.nodes:
            for arg in node.args:
                if type(arg) is Node:
                    # What a loop only reads is computed before it, once.
                    self.uses[arg] += 1 if arg.scope is node.scope or self.closes(node, arg) else 2
        self.uses.update(v for output in routine.outputs.values() for v in output.flat if type(v) is Node)

    @staticmethod
    def closes(node: Node, arg: Node) -> bool:
        return node.op == "loop" and node.data.adds and arg.scope is node.data

    def run(self) -> "Printer":
        self.emit(None)
        self.results = {name: [self.get(v) for v in out.flat] for name, out in self.routine.outputs.items()}
        return self

    def write(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.write(opening)
        self.depth += 1
        yield
        self.depth -= 1

    def fresh(self, stem: str) -> str:
        while True:
            count = self.counts[stem]
            self.counts[stem] += 1
            name = f"{stem}{count}" if count or len(stem) == 1 else stem
            if name not in self.taken:
                self.taken.add(name)
                return name

    def get(self, value: Any, binding: int = CHOICE) -> str:
        """The text of a value, bracketed unless it binds at least this tightly."""
        if type(value) is Node:
            text, level = self.text[value]
        else:
            text = self.truth(value) if isinstance(value, bool) else self.number(float(value))
            level = UNARY if text.startswith("-") else ATOM
        return text if level >= binding else f"({text})"

    def bound(self, value: Any, binding: int = CHOICE) -> str:
        """As ``get``, where a constant integer stays one."""
        return (
            str(value) if isinstance(value, int | np.integer) and type(value) is not bool else self.get(value, binding)
        )

    def emit(self, scope: Any) -> None:
        for node in self.routine.scopes[scope]:
            self.emit_node(node)

    def emit_node(self, node: Node) -> None:
        if node.op == "loop":
            self.loop(node.data)
        elif node.op == "result":
            self.text[node] = self.text[node.data]
        elif node.op in ("input", "index", "load", "lookup"):
            self.text[node] = self.fetch(node), ATOM
        elif node.op not in ("counter", "carried"):
            text, _ = self.text[node] = self.expression(node)
            # A product with a matrix product is left for the sum over its rows to take whole.
            summed = node.op == "mul" and getattr(node.args[1], "op", None) == "dot"
            if (self.uses[node] > 1 or node.label or len(text) > LONGEST_INLINE) and not summed:
                self.name(node, node.label or "v")

    def name(self, node: Node, stem: str) -> None:
        name = self.fresh(stem)
        self.assign(name, self.text[node][0], condition=node.kind is not float)
        self.text[node] = name, ATOM

    def expression(self, node: Node) -> tuple[str, int]:
        op, args = node.op, node.args
        if op == "iadd" and type(args[1]) is int and args[1] < 0:
            return f"{self.get(args[0], SUM)} - {-args[1]}", SUM
        if op in OPERATORS:
            symbol, level = OPERATORS[op]
            if op in ("add", "mul") and type(args[0]) is Node and self.text[args[1]][1] == level:
                args = args[::-1]
            return f"{self.bound(args[0], max(level, SUM))} {symbol} {self.bound(args[1], level + 1)}", level
        if op == "iwhere":
            return self.choice(*(self.bound(arg, LOGIC) for arg in args))
        if op == "detached":
            return self.text[args[0]]
        if op == "neg":
            return f"-{self.get(args[0], ATOM)}", UNARY
        if op in ("and", "or", "not"):
            return self.logic(op, [self.get(arg, ATOM) for arg in args]), LOGIC
        if op == "where":
            return self.choice(*(self.get(arg, LOGIC) for arg in args))
        return self.call(op, ", ".join(self.get(arg) for arg in args)), ATOM

    def open_loop(self, loop: TracedLoop) -> tuple[str, list[str]]:
        """Name a loop's counter and running values, and give those their first values."""
        counter = self.fresh("j" if loop.adds else loop.name)
        self.text[loop.counter] = counter, ATOM
        names = []
        for i, result in enumerate(loop.results):
            label = getattr(result if loop.adds else loop.carried[i], "label", None)
            names.append(self.fresh(f"{label or loop.name}_sum" if loop.adds else label or "state"))
            self.assign(names[i], self.get(0.0 if loop.adds else loop.initial[i]), variable=True)
            self.text[loop, i] = names[i], ATOM
        self.text.update((node, (name, ATOM)) for node, name in zip(loop.carried, names))
        return counter, names

    @abstractmethod
    def number(self, value: float) -> str: ...

    @abstractmethod
    def truth(self, value: bool) -> str: ...

    @abstractmethod
    def fetch(self, node: Node) -> str: ...

    @abstractmethod
    def assign(self, name: str, text: str, *, condition: bool = False, variable: bool = False) -> None: ...

    @abstractmethod
    def logic(self, op: str, args: list[str]) -> str: ...

    @abstractmethod
    def choice(self, condition: str, then: str, otherwise: str) -> tuple[str, int]: ...

    @abstractmethod
    def call(self, function: str, args: str) -> str: ...

    @abstractmethod
    def loop(self, loop: TracedLoop) -> None: ...
