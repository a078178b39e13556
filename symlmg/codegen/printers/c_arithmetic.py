"""The arithmetic and the sums within a C function."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine
from symlmg.fields.trace import Node, TracedLoop

from .c_numbers import TYPES, literal
from .statements import ATOM, CHOICE, PRODUCT, UNARY, Printer

#: Long sums keep this many partial sums, which lets a compiler vectorise them without reordering anything.
BLOCK = 8


class TableLayout:
    """How a program's tables are stored, and which of its sums run in blocks."""

    def __init__(self, program: Program) -> None:
        #: Tables that serve as buffers are one long row.
        self.flat = program.buffered_tables()
        nodes = list(program.own_nodes())
        self.blocked = {node.data for node in nodes if node.op == "loop" and node.data.adds and node.data.most >= BLOCK}
        loads = [node for node in nodes if node.op == "load"]
        self.blocked -= {node.scope for node in nodes if node.op == "read"}
        self.blocked -= {node.scope for node in loads if node.data[0].name in self.flat}
        #: Those that blocks run over are stored column by column, with room for a last block.
        self.by_column = {node.data[0].name for node in loads if node.scope in self.blocked}


class CPrinter(Printer):
    """With no ``layout``, the routine is handed its tables, each as one long row."""

    def __init__(self, routine: Routine, dtype: str, taken: Iterable[str], layout: TableLayout | None) -> None:
        super().__init__(routine, taken)
        self.dtype = dtype
        self.real = TYPES[dtype]
        self.layout = layout

    def expression(self, node: Node) -> tuple[str, int]:
        if node.op in ("real", "integer"):
            return f"({self.real if node.op == 'real' else 'int'}){self.get(node.args[0], ATOM)}", UNARY
        return super().expression(node)

    def number(self, value: float) -> str:
        return literal(value, self.dtype)

    def truth(self, value: bool) -> str:
        return str(int(value))

    def fetch(self, node: Node) -> str:
        port, column = node.data
        if node.op == "load" and (self.layout is None or port.name in self.layout.flat):
            return f"{port.name}[{self.get(node.args[0], PRODUCT)} * {port.size} + {column}]"
        if self.layout and port.name in self.layout.by_column:
            return f"{port.name}[{column}][{self.get(node.args[0])}]"
        if node.op == "load":
            return f"{port.name}[{self.get(node.args[0])}][{column}]"
        if node.op == "lookup":
            return f"{port.name}[{self.get(node.args[0])}]"
        return f"{port.name}[{column}]" if port.shape else port.name

    def assign(self, name: str, text: str, *, condition: bool = False, variable: bool = False) -> None:
        kind = "int" if condition else self.real
        self.write(f"{kind} {name} = {text};" if variable else f"const {kind} {name} = {text};")

    def logic(self, op: str, args: list[str]) -> str:
        return f"!{args[0]}" if op == "not" else f" {'&&' if op == 'and' else '||'} ".join(args)

    def choice(self, condition: str, then: str, otherwise: str) -> tuple[str, int]:
        return f"{condition} ? {then} : {otherwise}", CHOICE

    def call(self, function: str, args: str) -> str:
        suffix = "f" if self.dtype == "float32" and function != "decay" else ""
        return f"{function}{suffix}({args})"

    @contextmanager
    def counting(self, counter: str, start: str, stop: str, stride: int = 1) -> Iterator[None]:
        advance = f"++{counter}" if stride == 1 else f"{counter} += {stride}"
        with self.block(f"for (int {counter} = {start}; {counter} < {stop}; {advance}) {{"):
            yield
        self.write("}")

    def blocked_sum(self, loop: TracedLoop) -> None:
        counter, names = self.open_loop(loop)
        first, lane, stop = self.fresh("first"), self.fresh("lane"), self.bound(loop.stop)
        parts = [self.fresh(f"{name}_parts") for name in names]
        for part in parts:
            self.write(f"{self.real} {part}[{BLOCK}] = {{0}};")
        left, counts = self.fresh("left"), self.fresh("counts")
        with self.counting(first, self.bound(loop.start), stop, BLOCK):
            self.write(f"const int {left} = {stop} - {first};")
            self.write(f"const {self.real} *{counts} = IN_RANGE + ({left} < {BLOCK} ? {BLOCK} - {left} : 0);")
            with self.counting(lane, "0", str(BLOCK)):
                self.write(f"const int {counter} = {first} + {lane};")
                self.emit(loop)
                # A term past the end may have overflowed if it grows, and zero times infinity is NaN.
                grows = any(node.op == "exp" for node in self.routine.scopes[loop])
                masked = "{}[{}] > 0 ? {} : 0" if grows else "{}[{}] * {}"
                for part, result in zip(parts, loop.results):
                    self.write(f"{part}[{lane}] += {masked.format(counts, lane, self.get(result, UNARY))};")
        for name, part in zip(names, parts):
            self.write(f"for (int {lane} = 0; {lane} < {BLOCK}; ++{lane}) {name} += {part}[{lane}];")

    def loop(self, loop: TracedLoop) -> None:
        if self.layout and loop in self.layout.blocked:
            return self.blocked_sum(loop)
        counter, names = self.open_loop(loop)
        with self.counting(counter, self.bound(loop.start), self.bound(loop.stop)):
            self.emit(loop)
            if loop.adds:
                for name, result in zip(names, loop.results):
                    self.write(f"{name} += {self.get(result)};")
            else:
                stop = None if loop.until is False else self.held(self.get(loop.until), "stop", names, condition=True)
                self.store(names, list(map(self.get, loop.results)), names)
                if stop:
                    self.write(f"if ({stop}) break;")

    def held(self, text: str, stem: str, changing: list[str], *, condition: bool = False) -> str:
        """A name for a value as it is now, before anything in ``changing`` is overwritten."""
        if (text.isidentifier() and text not in changing) or re.fullmatch(r"-?\d[\w.+-]*", text):
            return text
        self.assign(name := self.fresh(stem), text, condition=condition)
        return name

    def store(self, targets: list[str], texts: list[str], changing: list[str]) -> None:
        pairs = [(target, self.held(text, "next", changing)) for target, text in zip(targets, texts) if target != text]
        for target, text in pairs:
            self.write(f"{target} = {text};")


def without_unread(lines: list[str]) -> list[str]:
    """Mark the variables that are only ever written, such as a loop's state that nothing needs, as meant to be so."""
    sides = [
        re.fullmatch(r"( *)(?:for \(.*\) )?((?:const )?(?:double|float|int) )?(\w+) \+?= (.*)", line) for line in lines
    ]
    read = set(re.findall(r"\w+", " ".join(parts[4] if parts else line for parts, line in zip(sides, lines))))
    marked = []
    for line, parts in zip(lines, sides):
        marked.append(line)
        if parts and parts[2] and parts[3] not in read:
            marked.append(f"{parts[1]}(void){parts[3]};")
    return marked
