"""Reading functions that switch at an edge, hard or blurred.

An expression is split at its innermost switch into the two expressions that it equals on either side, until none is
left. So switches nest freely, also inside exponentials and waves, and the pieces never overlap.
"""

from typing import Any

import numpy as np
import sympy

from symlmg.algebra import operations
from symlmg.algebra.canonical import merge
from symlmg.algebra.chances.formulas import Phi2, Phi3
from symlmg.algebra.factors.gates.gate import Gate
from symlmg.algebra.terms import Block, Blocks, term
from symlmg.errors import LimitError
from symlmg.fields import Array

from .reader import SWITCHES, Functions, Reader

#: The most pieces that one nest of switches may have.
MOST_PIECES = 512
#: A sum of up to this many switches is also tried as one.
MOST_JOINED = 3


def _form(reader: Reader, argument: Any, call: Any) -> Array:
    form = reader.affine(argument)
    if form is None and (form := reader.affine(sympy.expand(argument))) is None:
        raise reader.refuse(call, f"switches on {argument}, and that is not affine in the state")
    return form


def _gate(reader: Reader, forms: list[Array], blur: Any, order: int = 0) -> Blocks:
    field = reader.field
    gate = Gate.of(np.array([forms]), field.array(blur)[None], orders=(order,) * len(forms))
    return merge([gate.alone(field)], field)


def _innermost(reader: Reader, expr: Any) -> Any:
    """A switch or a comparison that holds no other; None if there is none."""
    if not reader.varies(expr):
        return None
    parts = [pair.cond for pair in expr.args] if expr.is_Piecewise else expr.args
    for part in parts:
        if (found := _innermost(reader, part)) is not None:
            return found
    return expr if isinstance(expr, (*SWITCHES, sympy.Rel)) else None


def _sides(reader: Reader, switch: Any) -> tuple[Any, Any, Any]:
    """What the switch depends on, and what it is where that is positive and where it is negative."""
    first = switch.args[0]
    if isinstance(switch, sympy.Max | sympy.Min):
        first, second, *rest = sorted(switch.args, key=lambda argument: not reader.varies(argument))
        gap = first - second if isinstance(switch, sympy.Max) else second - first
        return gap, switch.func(first, *rest), switch.func(second, *rest)
    if isinstance(switch, sympy.Eq | sympy.Ne):
        raise reader.refuse(switch, "holds on an edge only, and no average sees that")
    if switch.is_Relational:
        return switch.gts - switch.lts, sympy.true, sympy.false
    if isinstance(switch, sympy.Abs):
        return first, first, -first
    return first, sympy.S.One, -sympy.S.One if isinstance(switch, sympy.sign) else sympy.S.Zero


def _without_exponentials(reader: Reader, gap: Any) -> Any:
    """For a gap such as ``S exp(x) - K``, one with the same sign in which the logarithms are compared instead."""
    if not any(map(reader.varies, gap.atoms(sympy.exp, sympy.Pow))) or reader.affine(gap) is not None:
        return gap
    scales: dict[Any, Any] = {}
    for part in sympy.Add.make_args(sympy.expand_mul(gap)):
        scale, rest = part.as_independent(*reader.variables, as_Add=False)
        exponent = reader.logarithm(rest)
        scales[exponent] = scales.get(exponent, 0) + scale
    if len(scales) != 2 or None in scales:
        return gap
    (falling, below), (rising, above) = sorted(scales.items(), key=lambda item: not _is_negative(item[1]))
    if not _is_negative(below) or _is_negative(above):
        return gap
    reader.conditions += [scale > 0 for scale in (above, -below) if not scale.is_positive]
    return rising - falling + sympy.expand_log(sympy.log(above) - sympy.log(-below))


def _is_negative(scale: Any) -> bool:
    """Where symbols leave it open, as it is written."""
    return bool(scale.is_negative or (not scale.is_positive and scale.could_extract_minus_sign()))


def _branches(reader: Reader, switch: Any, expr: Any) -> list[tuple[Blocks, Any]]:
    """Indicators that add up to one, each with what the expression is there."""
    field = reader.field
    if switch.is_Piecewise:  # Its conditions are on parameters alone.
        branches = []
        for chosen, pair in enumerate(switch.args):
            indicator = sympy.Piecewise(*((int(i == chosen), other.cond) for i, other in enumerate(switch.args)))
            branches.append((reader.read(indicator), expr.xreplace({switch: pair.expr})))
        return branches
    gap, above, below = _sides(reader, switch)
    form = _form(reader, _without_exponentials(reader, gap), switch)
    sides = ((form, above), (-form, below))
    return [(_gate(reader, [edge], field.zeros((1, 1))), expr.xreplace({switch: value})) for edge, value in sides]


def _switched(reader: Reader, call: Any) -> Blocks:
    field, count = reader.field, 0
    pieces: list[Block] = []
    pending: list[tuple[Blocks, Any]] = [((term(reader.dim, field),), call)]
    while pending:
        region, expr = pending.pop()
        if expr.has(sympy.nan, sympy.oo, -sympy.oo, sympy.zoo) and _innermost(reader, expr) is None:
            raise reader.refuse(call, "has no finite value in part of the space; end a Piecewise with (value, True)")
        if (switch := _innermost(reader, expr)) is None:
            pieces += operations.product(field, region, reader.read(expr))
            if (count := count + 1) > MOST_PIECES:
                raise LimitError(f"expr nests switches into more than the limit of {MOST_PIECES} pieces; use fewer.")
            continue
        for side, value in _branches(reader, switch, expr):
            if smaller := operations.product(field, region, side):
                pending.append((smaller, value))
    return merge(pieces, field)


def _sum(reader: Reader, expr: Any) -> Blocks:
    """Parts that cancel on one side of an edge, as in ``abs(x) + x``, are read together to keep their tails."""
    apart = operations.total(reader.field, *map(reader.read, expr.args))
    switches = list(filter(reader.varies, expr.atoms(*SWITCHES)))
    if not 0 < len(switches) <= MOST_JOINED or any(len(block.factors) > 1 for block in apart):
        return apart
    together = _switched(reader, expr)
    is_shorter = sum(map(len, together)) < sum(map(len, apart))
    return together if is_shorter and all(len(block.factors) < 2 for block in together) else apart


def _error_function(reader: Reader, call: Any) -> Blocks:
    field, form = reader.field, _form(reader, call.args[0], call)
    is_erf = isinstance(call, sympy.erf)
    twice = [block.scaled(2 * field.one) for block in _gate(reader, [form if is_erf else -form], [[sympy.S.Half]])]
    return merge([*twice, term(reader.dim, field).scaled(-field.one)] if is_erf else twice, field)


def _distribution(reader: Reader, call: Any) -> Blocks:
    if reader.varies(correlations := call.correlations()):
        raise reader.refuse(call, "has a correlation that depends on the state")
    return _gate(reader, [_form(reader, end, call) for end in call.args[: call.size]], correlations.tolist())


def _delta(reader: Reader, call: Any) -> Blocks:
    order = 1 + (int(call.args[1]) if len(call.args) > 1 else 0)
    return _gate(reader, [_form(reader, call.args[0], call)], [[0]], order)


FUNCTIONS: Functions = {
    **dict.fromkeys(SWITCHES, _switched),
    **dict.fromkeys((sympy.erf, sympy.erfc), _error_function),
    **dict.fromkeys((Phi2, Phi3), _distribution),
    sympy.DiracDelta: _delta,
    sympy.Add: _sum,
}
