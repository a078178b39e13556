"""Integrals of terms that only their gates confine.

Along a direction in which the Gaussian is flat, the rest of the term has an antiderivative of the same kind, so by
parts the integral moves onto the edges. A blurred edge is one more Gaussian row. So is a hard one, once the term has
been projected onto it.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.algebra.canonical import merge
from symlmg.algebra.factors.wave import Wave
from symlmg.algebra.terms import Block, Factor, termwise, times_forms
from symlmg.errors import IllPosedError, InputError
from symlmg.fields import Array, Field

from .averaging import along, polynomial_of, with_polynomial
from .layout import GateLayout, times_density


def onto_edges(block: Block, field: Field) -> list[Block]:
    """Terms with the same integral that decay in more directions. The rows are in echelon form."""
    return [piece for i in range(len(block)) for piece in merge(_one_term(block[i : i + 1], field), field)]


def _flat_direction(rows: Array, field: Field) -> Array:
    """``[0, d]`` for a ``d`` along which no row changes."""
    leads = [1 + int((row[1:] != 0).argmax()) for row in rows]
    direction = field.zeros(rows.shape[1])
    direction[min(set(range(1, len(direction))).difference(leads))] = field.one
    for lead, row in reversed(list(zip(leads, rows))):
        direction[lead] = -(row @ direction) / row[lead]
    return direction


def _rates(forms: Array, direction: Array, field: Field) -> Array:
    """How fast forms change along the direction; zero where that is only rounding."""
    last = np.flatnonzero(direction != 0)[-1]
    return field.cancel(forms[..., last] * direction[last], -field.matmul(forms[..., :last], direction[:last]))


def _changed(factor: Factor, direction: Array, field: Field) -> list[Block]:
    forms = field.zeros(factor.forms.shape)
    forms[..., 0] = _rates(factor.forms, direction, field)
    return factor.differential(replace(factor, forms=forms, numbers=field.zeros(factor.numbers.shape)), field)


def _one_term(term: Block, field: Field) -> list[Block]:
    direction = _flat_direction(term.rows[0], field)
    moving = [factor for factor in term.factors if (_rates(factor.forms, direction, field) != 0).any()]
    gates = [factor for factor in moving if isinstance(factor, GateLayout)]
    for gate in gates:
        if gate.orders == (1,):
            return [_projected(term.without(gate), gate.forms[:, 0], direction, field)]
    waves = [factor for factor in moving if isinstance(factor, Wave)]
    if len(gates) + len(waves) < len(moving) or any(any(gate.orders) for gate in gates):
        raise InputError(
            "A term is a gate times a growing exponent or the slope of a delta function, and its integral has no "
            "closed form here. Multiply by a Gaussian in all coordinates, or use quadrature."
        )
    growth = _rates(term.growth, direction, field).sum() + field.zero
    _check_confined(gates, growth, direction, field)
    rates = _rates(gates[0].forms, direction, field)[0]
    first = int((rates != 0).argmax())
    position = gates[0].steps(first)[0][1] / rates[first]
    pieces = []
    for piece in _antiderivative(term.without(*gates), waves, growth, position, direction, field):
        for gate in gates:
            rest = piece.scaled(-field.one).times_factor(*(other for other in gates if other is not gate))
            pieces += [termwise(rest, slope, field) for slope in _changed(gate, direction, field)]
    return pieces


def _check_confined(gates: list[GateLayout], growth: Any, direction: Array, field: Field) -> None:
    """Each way along the direction, a gate must close or the exponential must fall."""
    signs = {field.sign(growth)}
    for gate in gates:
        for rate, closed in zip(_rates(gate.forms, direction, field)[0], gate.variant.closed):
            signs |= {1, -1} if rate != 0 and (closed or gate.variant.triangle) else {field.sign(rate)}
    if {1, -1} <= signs:
        return
    if None in signs:
        raise InputError(
            "Whether the integral is finite depends on the sign of a rate or a slope; declare the signs of its "
            "symbols, as in Symbol('a', positive=True)."
        )
    raise IllPosedError(
        "The integral of a term is infinite: in some direction it does not decay, and no edge bounds it. Multiply by a "
        "bounded region such as box(low, high), or use expect."
    )


def _antiderivative(
    term: Block, waves: list[Wave], growth: Any, position: Array, direction: Array, field: Field
) -> list[Block]:
    """By parts, ``sum_n (-1)^n D^n p I^(n + 1)``, where ``I^n`` is the rest of the term, integrated ``n`` times."""
    slopes = _rates(term.features, direction, field)
    frequency = _rates(waves[0].forms, direction, field)[0, 0] if waves else field.zero
    size = growth * growth + frequency * frequency
    polynomial, pieces, count = polynomial_of(term), [], 0
    # I^n is own times the rest, plus turned times the same with its wave differentiated.
    own, turned = field.one, field.zero
    while polynomial:
        part = with_polynomial(term, polynomial).scaled((-field.one) ** count)
        polynomial, count = along(polynomial, slopes), count + 1
        if size == 0:
            pieces.append(times_forms(part, field.ones(1) / math.factorial(count), [position] * count, field))
            continue
        own, turned = (own * growth + turned * frequency * frequency) / size, (turned * growth - own) / size
        pieces.append(part.scaled(own))
        for wave in waves:
            pieces += [termwise(part.without(wave).scaled(turned), w, field) for w in _changed(wave, direction, field)]
    return pieces


def _projected(term: Block, edge: Array, direction: Array, field: Field) -> Block:
    """The term on the edge, spread along the direction by a density, whose integral is that of a delta function."""
    unit = edge / _rates(edge, direction, field)[:, None]
    flat = term.map_forms(lambda forms: field.cancel(forms, _rates(forms, direction, field)[..., None] * unit[:, None]))
    return times_density(flat, edge, field.ones(1), field)
