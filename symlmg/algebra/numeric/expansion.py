"""Sums of terms for exported NumPy, which is quick only where it can use matrix products.

Bumps that lie close together are multiplied out about one origin. That cancels digits far from it, so it is done only
where a bound shows that few are lost. Other terms keep their affine forms, each of which is one product.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.canonical import coordinates_of, in_coordinates
from symlmg.algebra.polynomials import Basis
from symlmg.algebra.terms import Block
from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine
from symlmg.fields import FLOAT, Array
from symlmg.fields.trace import TRACE, Node, vector

from .bounds import heights, norms, whitened
from .term_tables import Layout, flat_derivatives

#: The most by which rounding errors may grow.
LARGEST_LOSS = 1e4
MOST_MONOMIALS = 500


class ExpandedTerms(NamedTuple):
    """Each term's exponent and polynomial in the coordinates ``axes`` of ``x - origin``."""

    origin: Array
    axes: Array
    exponent: tuple[Basis, Array]
    factor: tuple[Basis, Array]


def expansion(block: Block) -> ExpandedTerms | None:
    """None unless every term is a bump in all the coordinates it sees, and all lie close together."""
    rows, axes = whitened(block), coordinates_of(block.forms)
    if len(block) < 4 or block.grows or block.factors or block.rank != len(axes):
        return None
    if not 0 < len(axes) ** max(block.basis.degree, 2) <= MOST_MONOMIALS:
        return None
    slopes = rows[..., 1 + axes]
    if not (np.linalg.cond(slopes) ** 2 < LARGEST_LOSS).all():
        return None
    centers = -np.linalg.solve(slopes, rows[..., :1])[..., 0]
    origin = np.zeros(block.dim)
    origin[axes] = centers.mean(axis=0)
    squares = polynomials.basis_of(block.rank, [(i, i) for i in range(block.rank)])
    exponents = replace(block, features=rows, coefficients=np.full(block.weights.shape, -0.5), basis=squares)
    # Beyond this reach a term has faded, and what is lost there does not show.
    reach = abs(centers - origin[axes]) + 2 * norms(np.linalg.inv(slopes))[:, None]
    parts = []
    for part, size in ((exponents, 1), (block, heights(block)[0])):
        plain = in_coordinates(part, np.tile(origin, (len(block), 1)), axes, FLOAT)
        if (polynomials.evaluate(plain.basis, abs(plain.coefficients), reach, FLOAT) > LARGEST_LOSS * size).any():
            return None
        parts.append((plain.basis, plain.coefficients))
    return ExpandedTerms(origin[axes], axes, *parts)


def _expanded_sum(program: Program, routine: Routine, plan: ExpandedTerms, point: Array) -> Array:
    offsets = TRACE.label(point[plan.axes] - plan.origin.astype(object), "offset")
    count = len(plan.factor[1])

    def polynomial(stem: str, basis: Basis, coefficients: Array, index: Node) -> Node:
        table = program.table(stem, coefficients, "For each term, its coefficients on the monomials of the offsets.")
        if basis.monomials == ((),):
            return routine.row(table, 1, index)[0]
        monomials = [TRACE.label(offsets[list(monomial)].prod(), "product") for monomial in basis.monomials]
        return routine.dot(table, index, vector(monomials))

    def body(index: Node) -> Array:
        bell = TRACE.decay(polynomial("EXPONENTS", *plan.exponent, index))[()]
        return vector([bell * polynomial("FACTORS", *plan.factor, index)])

    return routine.graph.total("term", 0, count, count, body)


def matrix_sum(program: Program, routine: Routine, block: Block, point: Array, orders: tuple[int, ...]) -> Array:
    """The traced derivatives of these orders of all terms together."""
    if orders == (0,) and (plan := expansion(block)):
        return _expanded_sum(program, routine, plan, point)
    # Rows with slopes of one are exact however far out the term lies. Others round anyway, and can take in the weights.
    scaled = block.rank and Layout.of(block).forms.varying[: block.rank, 1:].any(axis=1).all()
    if scaled:
        block = replace(block, rows=whitened(block), weights=np.ones(block.weights.shape))
    layout = Layout.of(block)
    terms = program.table("TERMS", layout.pack(block), f"One term in each row: {layout.describe()}.")
    lifted = vector([1.0, *point])

    def body(index: Node) -> Array:
        term = layout.unpack(routine.row(terms, layout.width, index))
        forms = term.forms
        for k, form in enumerate(forms[0]):
            if layout.forms.varying[k, 1:].any():
                seen = (block.forms[:, k] != 0).any(axis=0)
                table = program.table("FORMS", block.forms[:, k, seen], "For each term, one of its affine forms.")
                form[0] = routine.dot(table, index, lifted[seen])
            else:
                form[0] = form @ lifted
        term = replace(term, weights=TRACE.ones(term.weights.shape)) if scaled else term
        return flat_derivatives(term.with_forms(forms), TRACE.zeros(block.dim), orders)

    return routine.graph.total("term", 0, len(block), len(block), body)
