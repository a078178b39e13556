"""Printing a program as C99 that needs no heap, and no library but ``<math.h>``."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from symlmg.codegen.ir.program import Function, Program, Table
from symlmg.fields import Array
from symlmg.fields.trace import Loop, Node

from .c_guards import preamble
from .c_numbers import TYPES, decay_function, literal
from .escaping import comment_text, listed_integers, wrapped
from .statements import CHOICE, UNARY, Printer

#: Long sums keep this many partial sums, which lets a compiler vectorise them without reordering anything.
BLOCK = 8

_DISPATCH = """\
/* On a desktop, GCC adds a version of each long sum for AVX2, and picks one when the program is loaded.
   Define WITH_AVX2 as nothing to turn that off. */
#ifndef WITH_AVX2
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12 && !defined(__AVX2__)
#define WITH_AVX2 __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define WITH_AVX2
#endif
#endif"""


def summed_tables(program: Program) -> set[str]:
    """The tables that long sums run over. They are stored column by column, with room for a last block."""
    loads = (node for node in program.nodes() if node.op == "load")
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

    def blocked_sum(self, loop: Loop) -> None:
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

    def loop(self, loop: Loop) -> None:
        if _blocked(loop):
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


def _without_unread(lines: list[str]) -> list[str]:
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


def returned(function: Function) -> str | None:
    """The output that a C function returns instead of storing: its status, or its only, scalar result."""
    outputs = function.routine.outputs
    if "status" in outputs:
        return "status"
    name, first = next(iter(outputs.items()))
    return name if len(outputs) == 1 and not first.ndim else None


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
    if len(folded) == 1:
        return f"/* {folded[0]} */"
    return "\n".join(["/*", *(f" * {line}".rstrip() for line in folded), " */"])


def _description(function: Function) -> list[str]:
    arrays = [(port.name, port.shape) for port in function.arguments]
    arrays += [(name, output.shape) for name, output in function.routine.outputs.items()]
    lines = [function.summary]
    if shapes := [name + _sizes(shape) for name, shape in arrays if shape]:
        lines.append(f"Shapes: {', '.join(shapes)}.")
    if function.steps:
        lines.append(f"A step outside 0 to {function.steps - 1} counts as the nearest one.")
    return lines


def _sizes(shape: tuple[int, ...]) -> str:
    return "".join(f"[{size}]" for size in shape)


def header(program: Program, name: str, dtype: str) -> str:
    guard = f"SYMLMG_{name}_H"
    conventions = "Matrices are stored row by row. An output may overwrite an input. No function keeps any state."
    parts = [
        _comment([*program.heading, "", conventions]),
        f"#ifndef {guard}\n#define {guard}",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
    ]
    for function in program.functions:
        parts.append(f"{_comment(_description(function))}\n{_signature(function, name, dtype)};")
    return "\n\n".join([*parts, "#ifdef __cplusplus\n}\n#endif", "#endif"]) + "\n"


def source(program: Program, name: str, dtype: str, header_file: str) -> str:
    parts = [_comment(program.heading), *preamble(program, dtype, header_file, 2 * BLOCK)]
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
        note = _comment(["A window on this leaves out the terms past the end of a sum."])
        parts += [f"{note}\nstatic const {TYPES[dtype]} IN_RANGE[] = {{{mask}}};", _DISPATCH]
    if any(node.op == "decay" for node in program.nodes()):
        parts.append(decay_function(dtype))
    return "\n\n".join([*parts, *(_definition(f, name, dtype, program) for f in program.functions)]) + "\n"


def _definition(function: Function, name: str, dtype: str, program: Program) -> str:
    printer, result = CPrinter(function, dtype, program), returned(function)
    used = {node.data[0].name for node in function.routine.nodes if node.op in ("input", "index")}
    for port in function.arguments:
        if port.name not in used:
            printer.write(f"(void){port.name};")
        elif port.kind == "index":
            t, last = port.name, function.steps - 1
            printer.write(f"{t} = {t} < 0 ? 0 : {t} > {last} ? {last} : {t};")
    for output in (name for name, array in function.routine.outputs.items() if not array.size):
        printer.write(f"(void){output};")
    results = dict(printer.run().results)
    final = results.pop(result)[0] if result else None
    if final and results:
        final = printer.held(final, "outcome", [])
    stores = {f"{output}[{i}]": text for output, texts in results.items() for i, text in enumerate(texts)}
    printer.store(list(stores), list(stores.values()), [])
    if final:
        printer.write(f"return (int){final};" if result == "status" else f"return {final};")
    signature = _signature(function, name, dtype)
    if any(loop and _blocked(loop) for loop in function.routine.scopes):
        signature = f"WITH_AVX2 {signature}"
    return "\n".join([signature, "{", *_without_unread(printer.lines), "}"])


def _rows(values: Array, dtype: str) -> str:
    spell = repr if dtype == "float64" and np.isfinite(values).all() else lambda value: literal(value, dtype)
    return "".join(f"    {{{_folded(list(map(spell, row)))}}},\n" for row in values.tolist())


def _folded(numbers: list[str]) -> str:
    return ",\n     ".join(", ".join(numbers[at : at + 5]) for at in range(0, len(numbers), 5))


def _table(name: str, table: Table, dtype: str) -> str:
    whole = table.values.dtype.kind == "i"
    kind, rows = ("int", listed_integers(table.values) + "\n") if whole else (TYPES[dtype], _rows(table.values, dtype))
    declaration = f"static const {kind} {name}{_sizes(table.values.shape)}"
    return f"/* {comment_text(table.summary)} */\n{declaration} = {{\n{rows}}};"
