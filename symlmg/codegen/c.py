"""Printing a program as C99 that needs no heap and only ``<math.h>``."""

import textwrap

import numpy as np

from ..fields import Array
from ..fields.trace import Loop, Node
from .c_numbers import TYPES, decay_function, literal
from .printing import CHOICE, UNARY, Printer, comment_text
from .program import Function, Program, Table
from .python import wrapped

#: Long sums keep this many partial sums, which lets a compiler vectorise them without reordering anything.
BLOCK = 8


def summed_tables(program: Program) -> set[str]:
    """The tables that long sums run over. They are stored column by column, with room for a last block."""
    loads = (node for f in program.functions for node in f.routine.nodes if node.op == "load")
    return {node.data[0].name for node in loads if node.scope and _blocked(node.scope)}


def _blocked(loop: Loop) -> bool:
    return loop.adds and loop.most >= BLOCK


class CPrinter(Printer):
    def __init__(self, function: Function, dtype: str, program: Program) -> None:
        super().__init__(function.routine, program.tables)
        self.dtype, self.real, self.by_column = dtype, TYPES[dtype], summed_tables(program)

    def number(self, value: float) -> str:
        return literal(value, self.dtype)

    def truth(self, value: bool) -> str:
        return str(int(value))

    def fetch(self, node: Node) -> str:
        port, column = node.data
        if port.name in self.by_column:
            return f"{port.name}[{column}][{self.get(node.args[0])}]"
        if node.op in ("load", "lookup"):
            return f"{port.name}[{self.get(node.args[0])}]" + f"[{column}]" * (node.op == "load")
        return f"{port.name}[{column}]" if port.shape else port.name

    def assign(self, name: str, text: str, *, condition: bool = False, variable: bool = False) -> None:
        self.write(f"{'const ' * (not variable)}{'int' if condition else self.real} {name} = {text};")

    def logic(self, op: str, args: list[str]) -> str:
        return f"!{args[0]}" if op == "not" else f" {'&&' if op == 'and' else '||'} ".join(args)

    def choice(self, condition: str, then: str, otherwise: str) -> tuple[str, int]:
        return f"{condition} ? {then} : {otherwise}", CHOICE

    def call(self, function: str, args: str) -> str:
        return f"{function}{'f' * (self.dtype == 'float32' and function != 'decay')}({args})"

    def blocked_sum(self, loop: Loop) -> None:
        counter, names = self.open_loop(loop)
        first, lane, stop = self.fresh("first"), self.fresh("lane"), self.bound(loop.stop)
        parts = [self.fresh(f"{name}_parts") for name in names]
        for part in parts:
            self.write(f"{self.real} {part}[{BLOCK}] = {{0}};")
        self.write(f"for (int {first} = {self.bound(loop.start)}; {first} < {stop}; {first} += {BLOCK}) {{")
        self.depth += 1
        self.write(f"const int {(left := self.fresh('left'))} = {stop} - {first};")
        self.write(
            f"const {self.real} *{(counts := self.fresh('counts'))} = IN_RANGE + ({left} < {BLOCK} ? {BLOCK} - "
            f"{left} : 0);"
        )
        self.write(f"for (int {lane} = 0; {lane} < {BLOCK}; ++{lane}) {{")
        self.depth += 1
        self.write(f"const int {counter} = {first} + {lane};")
        self.emit(loop)
        for part, result in zip(parts, loop.results):
            self.write(f"{part}[{lane}] += {counts}[{lane}] * {self.get(result, UNARY)};")
        for _ in range(2):
            self.depth -= 1
            self.write("}")
        for name, part in zip(names, parts):
            self.write(f"for (int {lane} = 0; {lane} < {BLOCK}; ++{lane}) {name} += {part}[{lane}];")

    def loop(self, loop: Loop) -> None:
        if _blocked(loop):
            return self.blocked_sum(loop)
        counter, names = self.open_loop(loop)
        self.write(
            f"for (int {counter} = {self.bound(loop.start)}; {counter} < {self.bound(loop.stop)}; ++{counter}) {{"
        )
        self.depth += 1
        self.emit(loop)
        if loop.adds:
            for name, result in zip(names, loop.results):
                self.write(f"{name} += {self.get(result)};")
        else:
            stop = None if loop.until is False else self.held(self.get(loop.until), "stop", names, condition=True)
            self.store(names, list(map(self.get, loop.results)), names)
            if stop:
                self.write(f"if ({stop}) break;")
        self.depth -= 1
        self.write("}")
        read = {
            node.data[1] for node in self.routine.nodes if node.op in ("result", "carried") and node.data[0] is loop
        }
        for i in sorted(set(range(len(names))) - read):
            self.write(f"(void){names[i]};")

    def held(self, text: str, stem: str, changing: list[str], *, condition: bool = False) -> str:
        """A name for a value as it is now, before anything in ``changing`` is overwritten."""
        if (text.isidentifier() and text not in changing) or (text.lstrip("-")[:1].isdigit() and " " not in text):
            return text
        self.assign(name := self.fresh(stem), text, condition=condition)
        return name

    def store(self, targets: list[str], texts: list[str], changing: list[str]) -> None:
        pairs = [(target, self.held(text, "next", changing)) for target, text in zip(targets, texts) if target != text]
        for target, text in pairs:
            self.write(f"{target} = {text};")


def returned(function: Function) -> str | None:
    """The output that a C function returns instead of storing: its status, or its only, scalar result."""
    outputs = function.routine.outputs
    return (
        "status"
        if "status" in outputs
        else next(iter(outputs))
        if len(outputs) == 1 and not next(iter(outputs.values())).ndim
        else None
    )


def _signature(function: Function, name: str, dtype: str) -> str:
    real, result = TYPES[dtype], returned(function)
    arguments = [
        f"int {p.name}" if p.kind == "index" else f"const {real} *{p.name}" if p.shape else f"{real} {p.name}"
        for p in function.arguments
    ]
    arguments += [f"{real} *{output}" for output in function.routine.outputs if output != result]
    kind = "void" if result is None else "int" if result == "status" else real
    return f"{kind} {name}_{function.routine.name}({', '.join(arguments) or 'void'})"


def _comment(lines: list[str]) -> str:
    folded = wrapped(lines, 96)
    return (
        f"/* {folded[0]} */"
        if len(folded) == 1
        else "\n".join(["/*", *(f" * {line}".rstrip() for line in folded), " */"])
    )


def header(program: Program, name: str, dtype: str) -> str:
    guard = f"SYMLMG_{name}_H"
    conventions = "Matrices are stored row by row. An output may overwrite an input. No function keeps any state."
    parts = [
        _comment([*program.heading, "", conventions]),
        f"#ifndef {guard}\n#define {guard}",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
    ]
    for function in program.functions:
        arrays = [(p.name, p.shape) for p in function.arguments] + [
            (n, out.shape) for n, out in function.routine.outputs.items()
        ]
        shapes = ", ".join(array + "".join(f"[{size}]" for size in shape) for array, shape in arrays if shape)
        notes = [f"Shapes: {shapes}."] * bool(shapes) + ["A step outside the range counts as the nearest one."] * bool(
            function.steps
        )
        parts.append(f"{_comment([function.summary, *notes])}\n{_signature(function, name, dtype)};")
    return "\n\n".join([*parts, "#ifdef __cplusplus\n}\n#endif", "#endif"]) + "\n"


def source(program: Program, name: str, dtype: str, header_file: str) -> str:
    parts = [_comment(program.heading), f'#include "{header_file}"', "#include <math.h>"]
    by_column = summed_tables(program)
    for label, table in program.used_tables().items():
        if label in by_column:
            padded = np.pad(table.values, [(0, BLOCK - 1), (0, 0)], mode="edge")
            table = Table(
                padded.T, table.summary.replace("row", "column") + " The last term is repeated, to fill a block."
            )
        parts.append(_table(label, table, dtype))
    if by_column:
        mask = ", ".join(["1"] * BLOCK + ["0"] * BLOCK)
        parts.append(
            f"/* A window on this leaves out the terms past the end of a sum. */\nstatic const {TYPES[dtype]} "
            f"IN_RANGE[] = {{{mask}}};"
        )
    if any(node.op == "decay" for function in program.functions for node in function.routine.nodes):
        parts.append(decay_function(dtype))
    return "\n\n".join([*parts, *(_definition(f, name, dtype, program) for f in program.functions)]) + "\n"


def _definition(function: Function, name: str, dtype: str, program: Program) -> str:
    printer, result = CPrinter(function, dtype, program), returned(function)
    used = {node.data[0].name for node in function.routine.nodes if node.op in ("input", "index")}
    for port in function.arguments:
        if port.name not in used:
            printer.write(f"(void){port.name};")
        elif port.kind == "index":
            printer.write(
                f"{port.name} = {port.name} < 0 ? 0 : {port.name} > {function.steps - 1} ? {function.steps - 1} : "
                f"{port.name};"
            )
    results = dict(printer.run().results)
    final = results.pop(result)[0] if result else None
    if final and results:
        final = printer.held(final, "outcome", [])
    printer.store(
        [f"{n}[{i}]" for n, texts in results.items() for i in range(len(texts))],
        [t for texts in results.values() for t in texts],
        [],
    )
    if final:
        printer.write(f"return (int){final};" if result == "status" else f"return {final};")
    return "\n".join([_signature(function, name, dtype), "{", *printer.lines, "}"])


def _rows(values: Array, dtype: str) -> str:
    spell = repr if dtype == "float64" and np.isfinite(values).all() else lambda value: literal(value, dtype)
    return "".join(f"    {{{_folded(list(map(spell, row)))}}},\n" for row in values.tolist())


def _folded(numbers: list[str]) -> str:
    return ",\n     ".join(", ".join(numbers[at : at + 5]) for at in range(0, len(numbers), 5))


def _table(name: str, table: Table, dtype: str) -> str:
    sizes = "".join(f"[{size}]" for size in table.values.shape)
    if table.values.dtype.kind == "i":
        kind = "int"
        rows = (
            textwrap.fill(repr(table.values.tolist())[1:-1], 100, initial_indent="    ", subsequent_indent="    ")
            + "\n"
        )
    else:
        kind, rows = TYPES[dtype], _rows(table.values, dtype)
    return f"/* {comment_text(table.summary)} */\nstatic const {kind} {name}{sizes} = {{\n{rows}}};"
