"""Printing a program as C99 that needs no heap, and no library but ``<math.h>``."""

import numpy as np

from symlmg.codegen.ir.program import Function, Program, Table
from symlmg.codegen.ir.routine import callees
from symlmg.fields import Array

from .c_arithmetic import BLOCK, TableLayout
from .c_control import ControlPrinter, helper_definition
from .c_guards import preamble
from .c_numbers import TYPES, decay_function, literal
from .escaping import comment_text, identifier, listed_integers, wrapped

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


def returned(function: Function) -> str | None:
    """The output that a C function returns instead of storing: its status, or its only, scalar result."""
    outputs = function.routine.outputs
    if "status" in outputs or not outputs:
        return "status" if outputs else None
    name, first = next(iter(outputs.items()))
    return name if len(outputs) == 1 and not first.ndim else None


def _signature(function: Function, name: str, dtype: str, *, has_state: bool) -> str:
    real, result = TYPES[dtype], returned(function)
    arguments = [f"{name}_state *state"] if has_state else []
    arguments += [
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


def _structure(state: dict[str, Table], name: str, dtype: str) -> str:
    members = [
        f"    {TYPES[dtype]} {label}[{part.values.size}]; /* {part.summary}: {_sizes(part.values.shape)}. */"
        for label, part in state.items()
    ]
    return "\n".join([f"typedef struct {name}_state {{", *members, f"}} {name}_state;"])


def header(program: Program, name: str, dtype: str) -> str:
    guard = f"SYMLMG_{name}_H"
    conventions = "Matrices are stored row by row. An output may overwrite an input."
    conventions += " All memory is in the state." if program.state else " No function keeps any state."
    parts = [
        _comment([*program.heading, "", conventions]),
        f"#ifndef {guard}\n#define {guard}",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
    ]
    if program.state:
        parts.append(_structure(program.state, name, dtype))
    for function in program.functions:
        signature = _signature(function, name, dtype, has_state=bool(program.state))
        parts.append(f"{_comment(_description(function))}\n{signature};")
    return "\n\n".join([*parts, "#ifdef __cplusplus\n}\n#endif", "#endif"]) + "\n"


def source(program: Program, name: str, dtype: str, header_file: str) -> str:
    parts = [_comment(program.heading), *preamble(program, dtype, header_file, 2 * BLOCK)]
    layout = TableLayout(program)
    for label, table in program.used_tables().items():
        if label in layout.flat:
            table = Table(table.values.ravel(), table.summary)
        elif label in layout.by_column:
            padded = np.pad(table.values, [(0, BLOCK - 1), (0, 0)], mode="edge")
            table = Table(
                padded.T, table.summary.replace("row", "column") + " The last term is repeated, to fill a block."
            )
        parts.append(_table(label, table, dtype))
    if layout.blocked:
        mask = ", ".join(["1"] * BLOCK + ["0"] * BLOCK)
        note = _comment(["A window on this leaves out the terms past the end of a sum."])
        parts += [f"{note}\nstatic const {TYPES[dtype]} IN_RANGE[] = {{{mask}}};", _DISPATCH]
    if any(node.op == "decay" for node in program.nodes()):
        parts.append(decay_function(dtype))
    taken = {*program.tables, *(f"{name}_{function.routine.name}" for function in program.functions)}
    helpers = {}
    for callee in callees(program.own_nodes()):
        helpers[callee] = identifier(f"{name}_{callee.name}", taken)
        taken.add(helpers[callee])
        parts.append(helper_definition(callee, dtype, helpers))
    for function in program.functions:
        printer = ControlPrinter(
            function.routine, dtype, taken | ({"state"} if program.state else set()), layout, helpers
        )
        parts.append(_definition(function, name, printer, has_state=bool(program.state)))
    return "\n\n".join(parts) + "\n"


def _definition(function: Function, name: str, printer: ControlPrinter, *, has_state: bool) -> str:
    result = returned(function)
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
    signature = _signature(function, name, printer.dtype, has_state=has_state)
    if printer.layout and not printer.layout.blocked.isdisjoint(function.routine.scopes):
        signature = f"WITH_AVX2 {signature}"
    return "\n".join([signature, "{", *printer.body(), "}"])


def _rows(values: Array, dtype: str) -> str:
    spell = repr if dtype == "float64" and np.isfinite(values).all() else lambda value: literal(value, dtype)
    return "".join(f"    {{{_folded(list(map(spell, row)))}}},\n" for row in values.tolist())


def _folded(numbers: list[str]) -> str:
    return ",\n     ".join(", ".join(numbers[at : at + 5]) for at in range(0, len(numbers), 5))


def _table(name: str, table: Table, dtype: str) -> str:
    whole = table.values.dtype.kind == "i"
    kind = "int" if whole else TYPES[dtype]
    if table.values.ndim == 2 and not whole:
        rows = _rows(table.values, dtype)
    elif whole:
        rows = listed_integers(table.values) + "\n"
    else:
        rows = f"     {_folded([literal(value, dtype) for value in table.values.tolist()])}\n"
    declaration = f"static const {kind} {name}{_sizes(table.values.shape)}"
    return f"/* {comment_text(table.summary)} */\n{declaration} = {{\n{rows}}};"
