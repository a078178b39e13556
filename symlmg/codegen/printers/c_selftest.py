"""A C program that compares exported code with reference values."""

from symlmg.codegen.ir.program import Function
from symlmg.fields import Array

from .c import returned
from .c_guards import STRICT_MATH
from .c_numbers import TYPES, literal

_SELF_TEST = """\
/* Compares {name} with reference values. Build it together with {name}'s source; it exits with 0 if all agree. */
{strict}

#include "{header}"

#include <math.h>
#include <stdio.h>

static int failures = 0;

static void compare(const char *what, const {real} *found, const {real} *expected, const {real} *tolerance, int count)
{{
    for (int i = 0; i < count; ++i) {{
        const {real} error = found[i] < expected[i] ? expected[i] - found[i] : found[i] - expected[i];
        const int both_nan = found[i] != found[i] && expected[i] != expected[i];
        if (!(found[i] == expected[i] || error <= tolerance[i] || both_nan)) {{
            printf("%s[%d] is %.17g, expected %.17g\\n", what, i, (double)found[i], (double)expected[i]);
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

#: A function, its arguments, its outputs, and the tolerance of each entry of those.
Case = tuple[Function, list[Array], list[Array], list[Array]]


def _listed(values: Array, dtype: str) -> str:
    """C has no empty arrays."""
    return ", ".join(literal(value, dtype) for value in values.ravel().tolist() or [0.0])


def _statements(case: Case, name: str, dtype: str, first: list[str]) -> list[str]:
    function, arguments, outputs, tolerances = case
    real, passed, body, checks, target = TYPES[dtype], list(first), [], [], ""
    for i, (port, value) in enumerate(zip(function.arguments, arguments)):
        listed = str(value) if port.kind == "index" else _listed(value, dtype)
        if port.shape:
            body.append(f"const {real} in{i}[] = {{{listed}}};")
        passed.append(f"in{i}" if port.shape else listed)
    for i, (label, expected, tolerance) in enumerate(zip(function.routine.outputs, outputs, tolerances)):
        body += [
            f"{real} out{i}[{expected.size or 1}] = {{0}};",
            f"const {real} expected{i}[] = {{{_listed(expected, dtype)}}};",
            f"const {real} tolerance{i}[] = {{{_listed(tolerance, dtype)}}};",
        ]
        what = f"{function.routine.name} {label}"
        checks.append(f'compare("{what}", out{i}, expected{i}, tolerance{i}, {expected.size});')
        if label == returned(function):
            target = f"out{i}[0] = ({real})"
        else:
            passed.append(f"out{i}")
    return [*body, f"{target}{name}_{function.routine.name}({', '.join(passed)});", *checks]


def self_test(cases: list[Case], name: str, dtype: str, header_file: str, *, has_state: bool = False) -> str:
    lines, first = ([f"    static {name}_state state;"], ["&state"]) if has_state else ([], [])
    for case in cases:
        lines += ["    {", *(f"        {line}" for line in _statements(case, name, dtype, first)), "    }"]
    parts = {"name": name, "header": header_file, "real": TYPES[dtype], "strict": STRICT_MATH}
    return _SELF_TEST.format(**parts, cases="\n".join(lines))
