"""Terms as rows of a table, and the trace that sums them.

Which coordinates a term looks at is part of the code; every other number is data. So one kernel serves all
functions of a shape, and an obstacle on two of twelve coordinates costs no more than one in the plane.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.algebra.polynomials import Basis
from symlmg.algebra.terms import Block, Factor, derivatives
from symlmg.codegen.batches import Runner, aligned
from symlmg.codegen.ir.program import Table
from symlmg.codegen.ir.routine import Pattern, Routine
from symlmg.fields import Array
from symlmg.fields.trace import TRACE, Node


@dataclass(frozen=True)
class Layout:
    """A row holds the varying entries of a term's forms, its weights, its factors' numbers and its coefficients."""

    forms: Pattern
    rank: int
    grows: int
    basis: Basis
    #: The class of each factor, how many forms and numbers it has, and its variant.
    factors: tuple[tuple[type[Factor], int, int, Any], ...] = ()

    @classmethod
    def of(cls, block: Block) -> "Layout":
        parts = [Pattern.of(part) for part in (block.rows, block.growth, block.features)]
        parts += [Pattern.of(factor.forms) for factor in block.factors]
        forms = Pattern(np.concatenate([p.constants for p in parts]), np.concatenate([p.varying for p in parts]))
        forms.varying[:, 0], forms.constants[:, 0] = True, 0
        factors = tuple((type(f), f.forms.shape[1], f.numbers.shape[1], f.variant) for f in block.factors)
        return cls(forms, block.rank, block.growth.shape[1], block.basis, factors)

    @property
    def factor_numbers(self) -> int:
        return sum(numbers for _, _, numbers, _ in self.factors)

    @cached_property
    def width(self) -> int:
        return int(self.forms.varying.sum()) + self.rank + self.factor_numbers + len(self.basis)

    def pack(self, block: Block) -> Array:
        numbers = [factor.numbers for factor in block.factors]
        return np.concatenate([block.forms[:, self.forms.varying], block.weights, *numbers, block.coefficients], axis=1)

    def tiles(self, block: Block, lanes: int) -> Array:
        """The table with ``lanes`` rows side by side, filled up with terms that are zero."""
        rows = self.pack(block)
        filler = np.tile(rows[-1], (-len(rows) % lanes, 1))
        filler[:, -len(self.basis) :] = 0
        tiles = aligned((len(rows) + len(filler)) // lanes, self.width, lanes)
        tiles[...] = np.concatenate([rows, filler]).reshape(-1, lanes, self.width).mT
        return tiles

    def unpack(self, row: Array) -> Block:
        """The term in a traced row."""
        kinds, form_counts, number_counts, variants = zip(*self.factors) if self.factors else ((), (), (), ())
        sizes = [self.forms.varying.sum(), self.rank, *number_counts]
        entries, weights, *numbers, coefficients = np.split(row[None], np.cumsum(sizes), axis=1)
        sizes = [self.rank, self.grows, self.basis.count, *form_counts]
        rows, growth, features, *forms = np.split(self.forms.fill(entries[0])[None], np.cumsum(sizes[:-1]), axis=1)
        factors = tuple(kind(*parts) for kind, *parts in zip(kinds, forms, numbers, variants))
        return Block(rows, weights, growth, features, coefficients, TRACE.ones(1), self.basis, factors)

    @cached_property
    def fingerprint(self) -> str:
        factors = [(kind.__qualname__, *counts) for kind, *counts in self.factors]
        return repr((self.forms.key, self.rank, self.grows, self.basis.count, self.basis.monomials, factors))

    def routine(self, orders: tuple[int, ...]) -> Routine:
        """The sum of these derivatives, as a routine of a point, a count of terms and their table."""
        routine = Routine("terms")
        point, count = routine.array("x", self.forms.varying.shape[1] - 1), routine.index("count")
        total = traced_sum(routine, "terms", self, (0, count, 1), lambda term: flat_derivatives(term, point, orders))
        return routine.returns(total=total)

    def describe(self) -> str:
        counts = (
            (int(self.forms.varying.sum()), "entries of affine forms"),
            (self.rank, "precisions"),
            (self.factor_numbers, "numbers of the factors"),
            (len(self.basis), "polynomial coefficients"),
        )
        return ", ".join(f"{what} ({count})" for count, what in counts if count)


def traced_sum(
    routine: Routine, table: str, layout: Layout, rows: tuple[Any, Any, int], evaluate: Callable[[Block], Array]
) -> Array:
    """The sum of ``evaluate(term)`` over a table's ``rows``: the first, the end, and the most there can be."""

    def body(index: Node) -> Array:
        return evaluate(layout.unpack(routine.row(table, layout.width, index)))

    return routine.graph.total("term", *rows, body)


def flat_size(dim: int, orders: tuple[int, ...]) -> int:
    """How many numbers the derivatives of these orders hold."""
    return sum([dim**order for order in orders])


def flat_derivatives(block: Block, point: Array, orders: tuple[int, ...], first: int = 0) -> Array:
    """The traced derivatives of these orders of all terms together, laid end to end."""
    found = derivatives(block, point[None], max(orders), TRACE, first)
    return np.concatenate([found[order].sum(axis=0).ravel() for order in orders])


def sum_runner(block: Block, layout: Layout, orders: tuple[int, ...]) -> Runner:
    """The trace of these terms as a function of rows of points."""
    routine, count = Routine("terms"), len(block)
    point = routine.array("x", block.dim)
    total = traced_sum(routine, "TERMS", layout, (0, count, count), lambda term: flat_derivatives(term, point, orders))
    return Runner(routine.returns(total=total), {"TERMS": Table(np.ascontiguousarray(layout.pack(block)), "")})
