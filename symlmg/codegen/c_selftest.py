"""A C program that compares exported code with reference values."""

from ..fields import Array
from .c import returned
from .c_numbers import TYPES, literal
from .program import Function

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
            listed = ", ".join(str(v) if port.kind == "index" else literal(v, dtype) for v in value.ravel().tolist())
            if port.shape:
                body.append(f"const {real} in{i}[] = {{{listed}}};")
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
