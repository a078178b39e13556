"""Three correlated standard normals to any number of digits, by Plackett's integral along the correlations."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from symlmg.errors import LimitError
from symlmg.fields.multiprecision import Multiprecision, with_digits

from . import normal
from .normal import Span
from .planar import Pair, box_chance

#: Digits that may be added to make up for cancellation.
MOST_SPARE_DIGITS = 320


def precise_octant_chance(spans: Sequence[Span], rhos: Sequence[Any], field: Multiprecision) -> Any:
    """One chance. The integral cancels in the tails, so it is worked again with more digits until enough are left."""
    rhos = [Pair.of(rho, field).rho[()] for rho in rhos]
    determinant = 1 + 2 * math.prod(rhos) - sum(rho * rho for rho in rhos)
    spare = 10
    while spare <= MOST_SPARE_DIGITS:
        fine = with_digits(field.digits + spare + 5)
        parts = [
            math.prod(signs) * part
            for signs, corner in (zip(*chosen) for chosen in itertools.product(*(span.ends for span in spans)))
            for part in _octant(list(fine.array(corner)), list(fine.array(rhos)), fine)
        ]
        if sum(parts) >= max(map(abs, parts)) / 10**spare:
            return field.element(sum(parts))
        if spare > field.digits and determinant < 1e9 * field.epsilon:
            return field.zero  # A flat law can miss the box altogether.
        spare *= 2
    raise LimitError(f"The chance of three gates cancels more than {MOST_SPARE_DIGITS} digits; work in float64.")


def _octant(ends: list[Any], rhos: list[Any], field: Multiprecision) -> list[Any]:
    """Parts whose sum is the chance of exceeding three ends: as if the first variable stood alone, and two changes."""
    context, (a, b, c), (ab, ac, bc) = field.context, ends, rhos
    alone = normal.tail(a, field) * box_chance(Span(b), Span(c), Pair.of(bc, field), field)

    def change(b: Any, c: Any, ab: Any, ac: Any) -> Any:
        if not ab or max(abs(a), abs(b)) >= normal.furthest(field):
            return field.zero
        least = min(a * a, b * b) / 2

        def slope(angle: Any) -> Any:
            cosine, rho = context.cos_sin(angle)
            third, square = ac * rho / ab, cosine * cosine
            gap = c * square - a * (third - rho * bc) - b * (bc - rho * third)
            variance = square * (square - third * third - bc * bc + 2 * rho * third * bc)
            beyond = context.ncdf(-gap / context.sqrt(variance)) if variance > 0 else (1 - context.sign(gap)) / 2
            return context.exp(least - (a * a + (b - rho * a) ** 2 / square) / 2) * beyond

        return context.quad(slope, [0, context.asin(ab)]) * context.exp(-least) / (2 * field.pi)

    return [alone, change(b, c, ab, ac), change(c, b, ac, ab)]
