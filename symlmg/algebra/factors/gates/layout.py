"""What a gate holds, and the gates that are made of its parts.

A gate is ``P(lower_i < h_i + e_i < upper_i for all i)`` for affine forms ``h`` and a blur ``e ~ N(0, S)``. A form is
*closed* if it has both bounds, and otherwise must be positive. With no blur an edge is hard, and counts half. The
numbers are the upper triangle of ``S``, and the bounds of each closed form. Those never change in a step, so a thin
span keeps its width.
"""

import itertools
import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from symlmg.algebra.chances.normal import SINGLE_TRACE, Span, epsilon_of, minimum, size
from symlmg.algebra.chances.partials import Orders, given_one, is_positive, nudges_given, nudges_of, raised, without
from symlmg.algebra.terms import Block, Factor
from symlmg.fields import FLOAT, Array, Field

#: For one form, its lower and upper bounds (terms, 2); or none (terms, 0) if it only has to be positive.
SpanEnds = Array
#: Whether the float terms that are being derived will be evaluated in float32.
NUDGES_FOR_FLOAT32 = ContextVar("nudges_for_float32", default=False)


class GateVariant(NamedTuple):
    closed: tuple[bool, ...]
    #: How often it is differentiated in each form. That stays only on a hard edge, as a delta function.
    orders: Orders
    #: Whether its three forms enclose a triangle. Their constant sum is then its last number.
    triangle: bool = False
    #: Whether its trace will run in float32.
    single: bool = False


@cache
def _places(count: int) -> tuple[Array, Array, Array]:
    """The rows and columns of an upper triangle, and where in it each entry of the symmetric matrix is."""
    rows, columns = np.triu_indices(count)
    places = np.zeros((count, count), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return rows, columns, places


class GateLayout(Factor):
    variant: GateVariant

    @classmethod
    def of(cls, forms: Array, blur: Array, bounds: Sequence[SpanEnds] = (), orders: Orders = ()) -> Self:
        """From forms (terms, k, 1 + dim) and a covariance (terms, k, k). By default no form is closed."""
        count = forms.shape[1]
        rows, columns, _ = _places(count)
        closed = tuple(bool(pair.shape[1]) for pair in bounds) or (False,) * count
        numbers = np.concatenate([blur[:, rows, columns], *bounds], axis=1)
        return cls(forms, numbers, GateVariant(closed, orders or (0,) * count))

    @classmethod
    def triangles(cls, forms: Array, blur: Array, sums: Array) -> Self:
        gate = cls.of(forms, blur)
        return cls(forms, np.column_stack([gate.numbers, sums]), gate.variant._replace(triangle=True))

    @property
    def count(self) -> int:
        return self.forms.shape[1]

    @property
    def orders(self) -> Orders:
        return self.variant.orders

    @property
    def blur(self) -> Array:
        return self.numbers[:, _places(self.count)[2]]

    @property
    def limits(self) -> list[SpanEnds]:
        ends = np.cumsum([len(_places(self.count)[0]), *(2 * closed for closed in self.variant.closed)])
        return [self.numbers[:, start:stop] for start, stop in itertools.pairwise(ends)]

    def __getitem__(self, terms: Any) -> Self:
        return replace(self, forms=self.forms[terms], numbers=self.numbers[terms])

    def blurred(self, more: Array) -> Self:
        rows, columns, _ = _places(self.count)
        numbers = self.numbers.copy()
        numbers[:, : len(rows)] += more[:, rows, columns]
        return replace(self, numbers=numbers)

    def part(self, chosen: Sequence[int]) -> Self:
        """The gate of some of its forms."""
        limits, orders, chosen = [self.limits[i] for i in chosen], tuple(self.orders[i] for i in chosen), list(chosen)
        return self.of(self.forms[:, chosen], self.blur[:, chosen][:, :, chosen], limits, orders)

    def spans(self, low: Array, high: Array | None = None) -> list[Span]:
        """Where the blur may lie if the forms are ``low`` (terms, points, k), or anything up to ``high``."""
        spans, top = [], low if high is None else high
        for i, pair in enumerate(self.limits):
            if pair.shape[1]:
                lower, upper = pair[:, :1], pair[:, 1:]
                width = upper - lower if high is None else (upper - lower) + (high[..., i] - low[..., i])
                spans.append(Span(lower - top[..., i], upper - low[..., i], width))
            elif self.variant.triangle:
                spans.append(Span(-top[..., i], None, self.numbers[:, -1:] if high is None else high.sum(axis=-1)))
            else:
                spans.append(Span(-top[..., i]))
        return spans

    def steps(self, i: int) -> list[tuple[int, Array]]:
        """The forms that are zero at the bounds of form ``i``. Its span is a step up in one, less one in the other."""
        edges = []
        for sign, bound in zip((1, -1), self.limits[i].T):
            edge = self.forms[:, i].copy()
            edge[:, 0] -= bound
            edges.append((sign, edge))
        return edges or [(1, self.forms[:, i])]

    def differentiated(self, i: int) -> list[tuple[int, Self]]:
        """Signs and gates whose sum is the derivative in form ``i``, one for each of its edges."""
        limits, found = self.limits, []
        limits[i] = limits[i][:, :0]
        for sign, edge in self.steps(i):
            forms = self.forms.copy()
            forms[:, i] = edge
            found.append((sign, self.of(forms, self.blur, limits, raised(self.orders, i))))
        return found

    def nudges(self, field: Field) -> Array:
        """The moves of its forms that break ties between their edges."""
        if field.exact or self.count == 1:
            return field.zeros((len(self.forms), self.count))
        places = ([size(edge[:, 0], field) for _, edge in self.steps(i)] for i in range(self.count))
        nearest = [reduce(partial(minimum, field=field), ends) for ends in places]
        epsilon = epsilon_of(SINGLE_TRACE if field is FLOAT and NUDGES_FOR_FLOAT32.get() else field)
        return nudges_of(self.blur, field, epsilon, np.stack(nearest, axis=1))

    def on_edge(self, i: int, edge: Array, nudges: Array, field: Field) -> "OnEdge":
        """What is left of the gate where the blur cancels ``edge``, which is one of form ``i``."""
        shares, blur, kept = given_one(self.blur, i, field)
        moves, nudges = nudges_given(nudges, i, shares, kept)
        before, taken = np.delete(self.forms, i, axis=1), shares[..., None] * edge[:, None]
        forms = before - taken
        if field.epsilon:  # Where three edges lie in a plane, what is left of the last one's slope is rounding.
            is_rounding = (abs(forms[..., 1:]) <= 1e4 * field.epsilon * abs(taken[..., 1:])).all(axis=-1)
            forms[..., 1:][is_rounding & (kept == 0)] = field.zero
        forms[..., 0] += moves
        rest = self.of(forms, blur, without(self.limits, i), without(self.orders, i))
        return OnEdge(rest, shares, kept, moves, nudges)

    def side(self, on_edge: "OnEdge", field: Field) -> Self:
        """On one edge of a triangle the other forms have a constant sum, so they are a single span."""
        others, sums = on_edge.rest, self.numbers[:, -1] + on_edge.moves.sum(axis=1)
        limits = np.column_stack([field.zeros(len(self.forms)), sums])
        return self.of(others.forms[:, :1], others.blur[:, :1, :1], [limits])

    def times_term(self, term: Block) -> Block:
        return term.times_factor(self) if self.count else term


class OnEdge(NamedTuple):
    """The gate of the other forms, and arrays (terms, k - 1) about them."""

    rest: GateLayout
    #: How much of the edge was taken from each, and one for each that still varies.
    shares: Array
    kept: Array
    #: The nudges that the others have had, and those that these have yet to have.
    moves: Array
    nudges: Array


def times_density(term: Block, form: Array, variances: Array, field: Field) -> Block:
    """Each term times the density of ``N(0, variance)`` at a form. A zero variance is read as one."""
    weights = 1 / field.where(is_positive(variances, field), variances, field.one)
    if field.exact:
        import sympy

        term = replace(term, radicand=term.radicand * weights / field.element(2 * sympy.pi))
    else:
        term = term.scaled(field.sqrt(weights / (2 * (math.pi if field.overflows else field.pi))))
    rows = np.concatenate([term.rows, form[:, None]], axis=1)
    return replace(term, rows=rows, weights=np.column_stack([term.weights, weights]))
