"""``exp``, ``erf``, ``sin`` and their kin as inline LLVM arithmetic, faster than calls and fit for vector lanes."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from symlmg.codegen.ir.approximations import TAIL_CENTRE, circular_series, erf_series, exp_series, tail_series

INTEGER = ir.IntType(64)
#: Adding this rounds a number to an integer, and leaves that in the low bits.
ROUNDER = 1.5 * 2**52
#: Constants in parts so short that their products with the reduction's integer are exact.
LOG_TWO = (0.6931471803691238, 1.9082149292705877e-10)
HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)


def filled(kind: Any, value: float) -> Any:
    return kind([value] * kind.count) if isinstance(kind, ir.VectorType) else kind(value)


TWICE_EXP = [2 * coefficient for coefficient in exp_series(11)]
SINE, COSINE = circular_series(True), circular_series(False)


def _fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    a, b, c = (filled(a.type, value) if isinstance(value, float) else value for value in (a, b, c))
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def _polynomial(builder: Any, coefficients: list[float], x: Any) -> Any:
    value = filled(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = _fused(builder, value, x, coefficient)
    return value


def _reduced(builder: Any, x: Any, period: tuple[float, ...], bias: int) -> tuple[Any, Any]:
    """``x = n period + r``. Returns integers with ``n + bias`` in their low bits, and ``r``."""
    shifted = _fused(builder, x, 1 / sum(period), ROUNDER + bias)
    n = builder.fsub(shifted, filled(x.type, ROUNDER + bias))
    for part in period:
        x = _fused(builder, n, -part, x)
    integers = ir.VectorType(INTEGER, x.type.count) if isinstance(x.type, ir.VectorType) else INTEGER
    return builder.bitcast(shifted, integers), x


def _scaled_series(builder: Any, bits: Any, r: Any) -> Any:
    """``2^(n-1) * 2 exp(r)``, for ``n + 1022`` in the low bits."""
    scale = builder.bitcast(builder.shl(bits, filled(bits.type, 52)), r.type)
    return builder.fmul(_polynomial(builder, TWICE_EXP, r), scale)


def _beyond(builder: Any, x: Any, side: str, edge: float, value: float, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(side, x, filled(x.type, edge)), filled(x.type, value), otherwise)


def decay(builder: Any, x: Any) -> Any:
    """``exp`` for ``x <= 0``, with no branch. NaN is passed on, and subnormal results become zero."""
    return _beyond(builder, x, "<", -708.0, 0.0, _scaled_series(builder, *_reduced(builder, x, LOG_TWO, 1022)))


def exp(builder: Any, x: Any) -> Any:
    """Over the whole range, with no branch. A tiny result is scaled down last, so that it underflows gradually."""
    bits, r = _reduced(builder, x, LOG_TWO, 1022)
    tiny = builder.fcmp_ordered("<", x, filled(x.type, -700.0))
    result = _scaled_series(builder, builder.select(tiny, builder.add(bits, filled(bits.type, 64)), bits), r)
    result = _beyond(builder, x, ">", 709.79, math.inf, _beyond(builder, x, "<", -746.0, 0.0, result))
    return builder.fmul(result, builder.select(tiny, filled(x.type, 2.0**-64), filled(x.type, 1.0)))


def error_function(builder: Any, x: Any, complement: bool) -> Any:
    """``erf``, or ``erfc`` with all its digits in the tail, with no branch."""
    one, square = filled(x.type, 1.0), builder.fmul(x, x)
    is_negative = builder.fcmp_ordered("<", x, filled(x.type, 0.0))
    size = builder.select(is_negative, builder.fneg(x), x)
    inverse = builder.fdiv(one, _fused(builder, size, math.sqrt(2), TAIL_CENTRE))
    series = _polynomial(builder, [2 * c for c in tail_series()], _fused(builder, inverse, -2 * TAIL_CENTRE, 1.0))
    tail = builder.fmul(builder.fmul(series, inverse), exp(builder, builder.fneg(square)))
    near = builder.fmul(x, _polynomial(builder, erf_series(), square))
    if complement:
        near, far = builder.fsub(one, near), builder.select(is_negative, builder.fsub(filled(x.type, 2.0), tail), tail)
    else:
        far = builder.select(is_negative, builder.fsub(tail, one), builder.fsub(one, tail))
    return builder.select(builder.fcmp_ordered("<", square, one), near, far)


def sine(builder: Any, x: Any, cosine: bool, library: Callable[[], Any]) -> Any:
    """The sine or the cosine. Where the reduction would lose digits, the ``library``'s takes over."""
    bits, r = _reduced(builder, x, HALF_PI, 0)
    bits, square = builder.add(bits, filled(bits.type, int(cosine))), builder.fmul(r, r)
    odd = builder.icmp_unsigned("!=", builder.and_(bits, filled(bits.type, 1)), filled(bits.type, 0))
    cos, sin = _polynomial(builder, COSINE, square), builder.fmul(r, _polynomial(builder, SINE, square))
    size = builder.select(odd, cos, sin)
    sign = builder.shl(builder.and_(bits, filled(bits.type, 2)), filled(bits.type, 62))
    inline = builder.bitcast(builder.xor(builder.bitcast(size, bits.type), sign), x.type)
    large = builder.fcmp_ordered(">", builder.fmul(x, x), filled(x.type, 1e11))
    mask, before = builder.bitcast(large, ir.IntType(getattr(x.type, "count", 1))), builder.block
    with builder.if_then(builder.icmp_unsigned("!=", mask, mask.type(0)), likely=False):
        careful, inside = builder.select(large, library(), inline), builder.block
    result = builder.phi(x.type)
    result.add_incoming(inline, before)
    result.add_incoming(careful, inside)
    return result
