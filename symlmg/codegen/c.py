"""Printing a program as C99 that needs no heap and only ``<math.h>``."""

import math
import textwrap

import numpy as np

from ..fields import Array
from ..fields.trace import Loop, Node
from .printing import CHOICE, Printer, comment_text
from .program import Function, Program, Table
from .python import wrapped

TYPES = {"float64": "double", "float32": "float"}


def literal(value: float, dtype: str) -> str:
    """The shortest decimal that reads back as the same number."""
    if math.isnan(value):
        return f"({TYPES[dtype]})NAN"
    if math.isinf(value):
        return f"{'-' * (value < 0)}HUGE_VAL{'F' * (dtype == 'float32')}"
    return repr(value) if dtype == "float64" else f"{np.float32(value)!s}f"


class CPrinter(Printer):
    def __init__(self, function: Function, dtype: str, taken: list[str]) -> None:
        super().__init__(function.routine, taken)
        self.dtype, self.real = dtype, TYPES[dtype]

    def number(self, value: float) -> str:
        return literal(value, self.dtype)

    def truth(self, value: bool) -> str:
        return str(int(value))

    def fetch(self, node: Node) -> str:
        port, column = node.data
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
        return f"{function}{'f' * (self.dtype == 'float32')}({args})"

    def loop(self, loop: Loop) -> None:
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
            stop = (
                None
                if loop.until is False
                else self.held(self.get(loop.until), "stop", names, condition=True)
            )
            self.store(names, list(map(self.get, loop.results)), names)
            if stop:
                self.write(f"if ({stop}) break;")
        self.depth -= 1
        self.write("}")
        read = {
            node.data[1]
            for node in self.routine.nodes
            if node.op in ("result", "carried") and node.data[0] is loop
        }
        for i in sorted(set(range(len(names))) - read):
            self.write(f"(void){names[i]};")

    def held(self, text: str, stem: str, changing: list[str], *, condition: bool = False) -> str:
        """A name for a value as it is now, before anything in ``changing`` is overwritten."""
        if (
            (text.isidentifier() and text not in changing)
            or text.lstrip("-")[:1].isdigit()
            and " " not in text
        ):
            return text
        self.assign(name := self.fresh(stem), text, condition=condition)
        return name

    def store(self, targets: list[str], texts: list[str], changing: list[str]) -> None:
        pairs = [
            (target, self.held(text, "next", changing))
            for target, text in zip(targets, texts)
            if target != text
        ]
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
    conventions = (
        "Matrices are stored row by row. An output may overwrite an input. No function keeps any state."
    )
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
        notes = [f"Shapes: {shapes}."] * bool(shapes) + [
            "A step outside the range counts as the nearest one."
        ] * bool(function.steps)
        parts.append(f"{_comment([function.summary, *notes])}\n{_signature(function, name, dtype)};")
    return "\n\n".join([*parts, "#ifdef __cplusplus\n}\n#endif", "#endif"]) + "\n"


def source(program: Program, name: str, dtype: str, header_file: str) -> str:
    parts = [_comment(program.heading), f'#include "{header_file}"', "#include <math.h>"]
    parts += [_table(label, table, dtype) for label, table in program.used_tables().items()]
    return (
        "\n\n".join([*parts, *(_definition(f, name, dtype, list(program.tables)) for f in program.functions)])
        + "\n"
    )


def _definition(function: Function, name: str, dtype: str, taken: list[str]) -> str:
    printer, result = CPrinter(function, dtype, taken), returned(function)
    used = {node.data[0].name for node in function.routine.nodes if node.op in ("input", "index")}
    for port in function.arguments:
        if port.name not in used:
            printer.write(f"(void){port.name};")
        elif port.kind == "index":
            printer.write(
                f"{port.name} = {port.name} < 0 ? 0 : {port.name} > {function.steps - 1} ? {function.steps - 1} : {port.name};"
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
    return "".join(f"    {{{', '.join(map(spell, row))}}},\n" for row in values.tolist())


def _table(name: str, table: Table, dtype: str) -> str:
    sizes = "".join(f"[{size}]" for size in table.values.shape)
    if table.values.dtype.kind == "i":
        kind, rows = (
            "int",
            textwrap.fill(
                repr(table.values.tolist())[1:-1], 100, initial_indent="    ", subsequent_indent="    "
            )
            + "\n",
        )
    else:
        kind, rows = TYPES[dtype], _rows(table.values, dtype)
    return f"/* {comment_text(table.summary)} */\nstatic const {kind} {name}{sizes} = {{\n{rows}}};"


_SELF_TEST = """\
/* Compares {name} with reference values. Build it together with {name}'s source; it exits with 0 if all agree. */
#include "{header}"

#include <math.h>
#include <stdio.h>

static int failures = 0;

static void compare(const char *what, const {real} *found, const double *expected, int count, double tolerance)
{{
    for (int i = 0; i < count; ++i) {{
        if (!(fabs((double)found[i] - expected[i]) <= tolerance)) {{
            printf("%s[%d] is %.17g, expected %.17g\\n", what, i, (double)found[i], expected[i]);
            ++failures;
        }}
    }}
}}

int main(void)
{{
{cases}
    printf("%d failures\\n", failures);
    return failures != 0;
}}
"""

#: A function, its arguments, its outputs, and the tolerance of each output.
Case = tuple[Function, list[Array], list[Array], list[float]]


def self_test(cases: list[Case], name: str, dtype: str, header_file: str) -> str:
    real, lines = TYPES[dtype], []
    for function, arguments, outputs, tolerances in cases:
        passed, body, checks, target = [], [], [], ""
        for i, (port, value) in enumerate(zip(function.arguments, arguments)):
            listed = ", ".join(
                str(v) if port.kind == "index" else literal(v, dtype) for v in value.ravel().tolist()
            )
            body += [f"const {real} in{i}[] = {{{listed}}};"] * bool(port.shape)
            passed.append(f"in{i}" if port.shape else listed)
        for i, (label, expected, tolerance) in enumerate(zip(function.routine.outputs, outputs, tolerances)):
            body += [
                f"{real} out{i}[{expected.size}];",
                f"const double expected{i}[] = {{{', '.join(map(repr, expected.ravel().tolist()))}}};",
            ]
            checks.append(
                f'compare("{function.routine.name} {label}", out{i}, expected{i}, {expected.size}, {tolerance:.1e});'
            )
            if label == returned(function):
                target = f"out{i}[0] = ({real})"
            else:
                passed.append(f"out{i}")
        call = f"{target}{name}_{function.routine.name}({', '.join(passed)});"
        lines += ["    {", *(f"        {line}" for line in (*body, call, *checks)), "    }"]
    return _SELF_TEST.format(name=name, header=header_file, real=real, cases="\n".join(lines))
