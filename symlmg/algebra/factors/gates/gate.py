"""The gate as a factor of a term."""

import itertools
import math
from typing import Any, Self

import numpy as np

from symlmg.algebra.chances import normal
from symlmg.algebra.chances.chance import chance
from symlmg.algebra.chances.normal import Span, maximum, minimum
from symlmg.algebra.chances.partials import Partials, given_one, raised, without
from symlmg.algebra.chances.planar import Pair, arcsine
from symlmg.algebra.terms import Block, Factor, times_forms
from symlmg.errors import LimitError
from symlmg.fields import Array, Field

from . import averaging, integration, normal_form
from .layout import GateLayout

MOST_FORMS = 3


class Gate(GateLayout):
    name = "gate"

    @property
    def is_bounded(self) -> bool:  # type: ignore[override]
        return not any(self.orders)

    @property
    def is_signed(self) -> bool:
        return any(self.orders)

    @property
    def operations(self) -> int:
        ends = [1 + closed for closed in self.variant.closed]
        if self.count == 1:
            return 100 * ends[0]
        return 2000 if self.count == 3 else 600 * math.prod(ends)

    def derivatives(self, h: Array, order: int, field: Field) -> list[Array]:
        field = normal.SINGLE_TRACE if self.variant.single else field
        partials = Partials(self.spans(h), self.blur[:, None], field, triangle=self.variant.triangle)
        slopes = [raised(self.orders, i) for i in range(self.count)]
        found = [partials[self.orders]]
        if self.variant.triangle:
            found = [self._with_vertices(found[0], h, field)]
        if order > 0:
            found.append(np.stack([partials[orders] for orders in slopes], axis=-1))
        if order > 1:
            entries = [partials[raised(orders, j)] for orders in slopes for j in range(self.count)]
            found.append(np.stack(entries, axis=-1).reshape(*h.shape, self.count))
        return found

    def _with_vertices(self, value: Array, h: Array, field: Field) -> Array:
        """A hard vertex counts by its angle, so that the triangles that share it add up to no more than one."""
        variance = self.blur.diagonal(0, 1, 2).sum(axis=1)[:, None]
        if field.name != "trace" and (variance != 0).all():
            return value
        scale = normal.size(self.forms[..., 0], field).sum(axis=1) + self.numbers[:, -1]
        rounding = scale[:, None] * (16 * normal.epsilon_of(field))
        gram = self.forms[..., 1:] @ self.forms[..., 1:].mT
        shared, squares, sizes = field.zero, field.zero, normal.size(h, field)
        for i, j in itertools.combinations(range(3), 2):
            is_there = field.less(sizes[..., i] + sizes[..., j], rounding)
            shared = field.where(is_there, gram[:, i, j, None], shared)
            squares = field.where(is_there, (gram[:, i, i] * gram[:, j, j])[:, None], squares)
        squares = field.where(field.less(field.zero, variance), field.zero, squares)

        def share(shared: Array, squares: Array) -> Array:
            pair = Pair.of(shared * field.reciprocal(normal.deviation_of(squares, field)), field)
            return (1 + arcsine(pair, field) * (2 / normal.pi_of(field))) / 4

        return normal.patched(field.less(field.zero, squares), share, (shared, squares), value, field)

    def averaged(self, term: Block, own: Array, shared: Array, field: Field) -> list[Block]:
        return averaging.averaged(self.blurred(own), term, shared, field)

    def differential(self, change: Self, field: Field) -> list[Block]:
        """A change of the blur acts as half the second derivative, as in the heat equation."""
        pieces = []
        for i in range(self.count):
            for (sign, slope), (_, moved) in zip(self.differentiated(i), change.steps(i)):
                if (moved != 0).any():
                    pieces.append(times_forms(slope.alone(field), sign * field.ones(len(moved)), [moved], field))
                for j in np.flatnonzero((change.blur[:, i] != 0).any(axis=0)).tolist():
                    half = sign * change.blur[:, i, j] / 2
                    pieces += [bend.alone(field).scaled(side * half) for side, bend in slope.differentiated(j)]
        return pieces

    def times(self, other: Factor, field: Field) -> None:
        return None

    def joined(self, other: Factor, field: Field) -> Factor | None:
        if not isinstance(other, Gate):
            return None
        if (count := self.count + other.count) > MOST_FORMS:
            raise LimitError(
                f"A term multiplies gates in {count} or more directions that the noise correlates, past the limit of "
                f"{MOST_FORMS}. Write a region of the plane as one polygon, or use a Grid."
            )
        blur = field.zeros((len(self.forms), count, count))
        blur[:, : self.count, : self.count], blur[:, self.count :, self.count :] = self.blur, other.blur
        forms = np.concatenate([self.forms, other.forms], axis=1)
        return self.of(forms, blur, self.limits + other.limits, self.orders + other.orders)

    def simplified(self, term: Block, field: Field) -> list[Block] | None:
        return normal_form.simplified(self, term, field)

    def integral(self, term: Block, field: Field) -> list[Block]:
        return integration.onto_edges(term.times_factor(self), field)

    def widths(self, field: Field) -> Array:
        return normal.deviation_of(self.blur.diagonal(0, 1, 2), field)

    def edges(self, field: Field) -> tuple[Array, Array]:
        found = [(i, edge) for i in range(self.count) for _, edge in self.steps(i)]
        return np.stack([edge for _, edge in found], axis=1), self.widths(field)[:, [i for i, _ in found]]

    def intervals(self) -> dict[int, Array]:
        return {i: pair for i, pair in enumerate(self.limits) if pair.shape[1]}

    def extremes(self, low: Array, high: Array, field: Field) -> tuple[Array, Array]:
        """The chances of the spans that the blur must lie in for all of these forms, and for any of them."""
        if any(self.orders):
            return super().extremes(low, high, field)
        found = []
        for spans in (self.spans(high[:, None], low[:, None]), self.spans(low[:, None], high[:, None])):
            value = chance(spans, self.blur[:, None], field, triangle=self.variant.triangle)
            for width in (span.width for span in spans if span.width is not None):
                value = field.where(field.less(field.zero, width), value, field.zero)
            found.append(value[:, 0])
        return found[0], found[1]

    def bounds(self, low: Array, high: Array, field: Field) -> tuple[Array, Array, Array]:
        """From one form at a time: no derivative is larger than the densities that it holds."""
        count, infinite, deviations = self.count, field.element(math.inf), self.widths(field)
        value, slopes, curvatures = field.ones(len(low)), field.zeros(low.shape), field.zeros((*low.shape, count))
        if any(self.orders):
            return value + infinite, slopes + infinite, curvatures + infinite
        widest = self.spans(low[:, None], high[:, None])
        for i in range(count):
            deviation, inverse = deviations[:, i], field.reciprocal(deviations[:, i])
            value = minimum(value, chance(widest[i : i + 1], self.blur[:, None, i, i, None, None], field)[:, 0], field)
            for bound in self.limits[i].T if self.variant.closed[i] else [field.zero]:
                gap = maximum(maximum(low[:, i] - bound, bound - high[:, i], field), field.zero, field)
                z = normal.standardised(gap, deviation, field)
                steepest = maximum(z, field.one, field)
                jump = field.where(field.less(field.zero, gap + deviation), field.zero, infinite)
                slopes[:, i] += normal.density(z, field) * inverse + jump
                curvatures[:, i, i] += steepest * normal.density(steepest, field) * inverse * inverse + jump
            shares, blur, _ = given_one(self.blur, i, field)
            for place, j in enumerate(without(range(count), i)):
                spare = normal.deviation_of(blur[:, place, place], field)
                peak = (1 + self.variant.closed[j]) * normal.density(field.zeros(1), field)
                peak = field.where(field.less(field.zero, spare), peak * field.reciprocal(spare), infinite)
                curvatures[:, i, j] = _product(slopes[:, i], peak, field)
                curvatures[:, i, i] += _product(normal.size(shares[:, place], field), curvatures[:, i, j], field)
        for i, j in itertools.combinations(range(count), 2):
            curvatures[:, i, j] = curvatures[:, j, i] = minimum(curvatures[:, i, j], curvatures[:, j, i], field)
        return value, slopes, curvatures

    def to_sympy(self, forms: list[Any], numbers: list[Any]) -> Any:
        import sympy

        from symlmg.algebra.chances.formulas import chance_formula, vertex_share

        written = type(self)(self.forms, np.array([numbers], dtype=object), self.variant)
        spans = [
            Span(*(None if end is None else end.item() for end in span))
            for span in written.spans(np.array([[forms]], dtype=object))
        ]
        if any(self.orders):
            (form,), (order,) = forms, self.orders
            return sympy.DiracDelta(form, order - 1)
        if self.variant.triangle and not any(written.blur.flat):
            meeting = [i for i, form in enumerate(forms) if form.is_zero]
            if len(meeting) == 2 and (self.forms[0, meeting, 1:] != 0).any(axis=1).all():
                return vertex_share(self.forms[0, meeting, 1:])
        return chance_formula(spans, sympy.Matrix(written.blur[0]), triangle=self.variant.triangle)


def _product(first: Array, second: Array, field: Field) -> Array:
    """The product of bounds, in which zero times infinity is zero."""
    is_positive = field.less(field.zero, minimum(first, second, field))
    return field.where(is_positive, first, field.zero) * field.where(is_positive, second, field.zero)
