"""Numbers in C: their types, their literals, and a fast exponential."""

import math

import numpy as np

from symlmg.codegen.ir.approximations import exp_series

TYPES = {"float64": "double", "float32": "float"}


def literal(value: float, dtype: str) -> str:
    """The shortest decimal that reads back as the same number."""
    if math.isnan(value):
        return f"({TYPES[dtype]})NAN"
    if abs(value) > float(np.finfo(dtype).max):
        huge = f"({TYPES[dtype]})INFINITY"
        return huge if value > 0 else f"-{huge}"
    return repr(value) if dtype == "float64" else f"{np.float32(value)!s}f"


_DECAY = """\
/* exp(x) for x <= 0, as 2^-n exp(r). It has no branch or call, so that loops around it can be vectorised. */
static inline {real} decay({real} x)
{{
    union {{ {real} real; {bits} bits; }} size, scale;
    size.real = x;
    size.bits &= {magnitude};
    /* Masks of all ones or all zeros. The first is zero if the result underflows. */
    const {bits} in_range = 0 - ((size.bits - {least}) >> {top});
    const {bits} not_number = 0 - (({infinity} - size.bits) >> {top});
    scale.bits = size.bits & in_range;
    size.bits &= in_range | not_number;
    const int n = (int)(scale.real * {inverse} + {half});
    const {real} r = (({real})n * {high} - size.real) + ({real})n * {low};
    const {real} r2 = r * r;
{series}
    scale.bits = (({bits})({bias} - n) << {fraction}) & in_range;
    return (even + r * odd) * scale.real;
}}"""


def decay_function(dtype: str) -> str:
    wide, real = dtype == "float64", TYPES[dtype]
    series, high = exp_series(11 if wide else 6), 0.6931471803691238 if wide else 0.693359375
    lines = []
    for name, coefficients in (("even", series[::2]), ("odd", series[1::2])):
        lines.append(f"    {real} {name} = {literal(coefficients[-1], dtype)};")
        lines += [f"    {name} = {name} * r2 + {literal(c, dtype)};" for c in reversed(coefficients[:-1])]
    numbers = {
        "inverse": 1 / math.log(2),
        "half": 0.5,
        "high": high,
        "low": 1.9082149292705877e-10 if wide else math.log(2) - high,
    }
    patterns = {"least": 708.0 if wide else 87.0, "infinity": math.inf}
    return _DECAY.format(
        real=real,
        bits="uint64_t" if wide else "uint32_t",
        magnitude="0x7fffffffffffffffULL" if wide else "0x7fffffffU",
        top=63 if wide else 31,
        bias=np.finfo(dtype).maxexp - 1,
        fraction=np.finfo(dtype).nmant,
        series="\n".join(lines),
        **{name: literal(value, dtype) for name, value in numbers.items()},
        **{
            name: f"{np.array(value, dtype).view('u8' if wide else 'u4'):#x}{'ULL' if wide else 'U'}"
            for name, value in patterns.items()
        },
    )
