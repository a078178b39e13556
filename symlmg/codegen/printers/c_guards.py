"""The lines at the top of a C file that make it either work or fail to compile, whatever the flags and the target."""

from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine, callees
from symlmg.fields.tracing.flow import memories_read

# Pragmas serve only for the flags that no macro reveals: under -Ofast, GCC drops tests for infinity in spite of them.
STRICT_MATH = """\
/* This code tests for NaN and relies on the order of its operations, so fast math is switched off or refused. */
#if defined(__clang__)
__attribute__((used)) static void symlmg_check_flags(float x)
{
    if (__builtin_constant_p(x != x) || __builtin_constant_p(__builtin_isinf(x)))
        __asm__(".error \\"This code needs NaN and infinity. Add -fno-fast-math for this file.\\"");
}
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wunknown-pragmas"
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma float_control(precise, on)
#if __clang_major__ >= 13
#pragma clang fp reassociate(off)
#endif
#pragma clang diagnostic pop
#elif defined(__GCC_IEC_559) && __GCC_IEC_559 == 0
#pragma GCC optimize("no-unsafe-math-optimizations", "no-associative-math", "no-reciprocal-math")
#endif
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) \\
    || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(_M_FP_FAST)
#error "Fast math would break this code. Add -fno-fast-math, or /fp:precise, for this file."
#endif"""

_UNFUSED = """\
/* Each product is rounded before it is added, so that x * x - y * y is zero when x equals y. */
#if defined(_MSC_VER) && !defined(__clang__)
#pragma fp_contract(off)
#elif defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif"""

_WIDE_DOUBLE = """\
#if DBL_MANT_DIG < 53
#error "double has too few digits on this target. Export with dtype float32."
#endif"""

_NARROW_DOUBLE = """\
/* Where double is float, as on an AVR, fabsf may be another name for fabs, and promoting costs nothing. */
#if defined(__SIZEOF_DOUBLE__) && __SIZEOF_DOUBLE__ == __SIZEOF_FLOAT__
#pragma GCC diagnostic ignored "-Wdouble-promotion"
#endif"""

_WIDE_INT = """\
#if INT_MAX < {largest}
#error "int cannot count this code's steps and terms on this target. Export a smaller problem."
#endif"""

#: The least value of INT_MAX that C allows.
SMALLEST_INT_MAX = 32767


def _largest_count(program: Program) -> int:
    counts = [function.steps for function in program.functions]
    counts += [node.data.most for node in program.nodes() if node.op == "loop"]
    counts += [abs(arg) for node in program.nodes() for arg in node.args if type(arg) is int]
    counts += [memory.size or 0 for node in program.nodes() for memory in memories_read(node)]
    counts += [program.tables[name].values.size for name in program.buffered_tables()]
    for table in program.used_tables().values():
        counts += [len(table.values), int(table.values.max(initial=0)) if table.values.dtype.kind == "i" else 0]
    return max(counts)


def preamble(program: Program, dtype: str, header_file: str, overrun: int) -> list[str]:
    """Pragmas, includes and checks. A counter may pass the end of its loop by ``overrun``."""
    pragmas, headers, checks = [STRICT_MATH], ["math"], []
    routines = [*(function.routine for function in program.functions), *callees(program.own_nodes())]
    if any(isinstance(routine, Routine) and routine.rounded_products for routine in routines):
        pragmas.append(_UNFUSED)
    if dtype == "float64":
        headers.append("float")
        checks.append(_WIDE_DOUBLE)
    else:
        pragmas.append(_NARROW_DOUBLE)
    if (largest := _largest_count(program) + overrun) > SMALLEST_INT_MAX:
        headers.append("limits")
        checks.append(_WIDE_INT.format(largest=largest))
    if any(node.op == "decay" for node in program.nodes()):
        headers.append("stdint")
    includes = "\n".join(f"#include <{name}.h>" for name in sorted(headers))
    return [*pragmas, f'#include "{header_file}"', includes, *checks]
