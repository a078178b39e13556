"""Terms multiplied out about one origin, so that NumPy evaluates them all with two matrix products.

Multiplying out cancels digits far from the origin, so it is done only where a bound shows that few are lost.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.canonical import coordinates_of, in_coordinates
from symlmg.algebra.polynomials import Basis
from symlmg.algebra.terms import Block
from symlmg.fields import FLOAT, Array

from .bounds import heights, norms, whitened

#: The most by which rounding errors may grow.
LARGEST_LOSS = 1e4
MOST_MONOMIALS = 500


class Expansion(NamedTuple):
    """Each term's exponent and polynomial in the coordinates ``axes`` of ``x - origin``."""

    origin: Array
    axes: Array
    exponent: tuple[Basis, Array]
    factor: tuple[Basis, Array]


def expansion(block: Block) -> Expansion | None:
    """None unless every term is a bump in all the coordinates it sees, and all lie close together."""
    rows = whitened(block)
    axes = coordinates_of(np.concatenate([block.rows, block.features], axis=1))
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
    return Expansion(origin[axes], axes, *parts)
