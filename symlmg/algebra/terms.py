"""Terms of one shape, stacked, and their values and derivatives.

With ``X = [1, x]``, a term is::

    sqrt(radicand) * exp(growth X - sum_i weights_i (rows_i X)^2 / 2) * p(features X)

It has any number of rows: none for a polynomial, one for a wall. The exponent and the polynomial are
written in affine forms of their own, which keeps both centred however far the term is from the origin.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from symlmg.errors import LimitError
from symlmg.fields import Array, Field
from symlmg.fields.linalg import symmetrised

from . import polynomials
from .polynomials import CONSTANT, Basis

PARTS = ("rows", "weights", "growth", "features", "coefficients", "radicand")
MOST_NUMBERS = 500_000_000
MOST_DIMENSIONS = 500
#: From this degree on a polynomial can overflow at ordinary points, so it is skipped where its Gaussian is zero.
STEEP_DEGREE = 7


@dataclass(frozen=True, eq=False)
class Block:
    rows: Array  # (terms, rank, 1 + dim)
    weights: Array  # (terms, rank)
    growth: Array  # (terms, 0 or 1, 1 + dim)
    features: Array  # (terms, basis.count, 1 + dim)
    coefficients: Array  # (terms, len(basis))
    radicand: Array  # (terms,); differs from one only in exact work
    basis: Basis

    def __len__(self) -> int:
        return len(self.radicand)

    def __getitem__(self, terms: Any) -> "Block":
        return self.map(lambda part: part[terms])

    def map(self, function: Callable[[Array], Array]) -> "Block":
        rows, weights, growth, features, coefficients, radicand = map(function, self.parts)
        return Block(rows, weights, growth, features, coefficients, radicand, self.basis)

    @property
    def parts(self) -> tuple[Array, ...]:
        return self.rows, self.weights, self.growth, self.features, self.coefficients, self.radicand

    @property
    def dim(self) -> int:
        return self.rows.shape[2] - 1

    @property
    def rank(self) -> int:
        return self.rows.shape[1]

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.rank, self.growth.shape[1], self.basis.count, self.basis.monomials

    @property
    def width(self) -> int:
        """How many numbers one term holds."""
        return sum(part.size for part in self.parts) // len(self)

    @property
    def is_polynomial(self) -> bool:
        return not self.rank and not self.growth.shape[1]

    def scaled(self, factor: Any) -> "Block":
        """Times one number, or one for each term."""
        return replace(self, coefficients=self.coefficients * np.asarray(factor)[..., None])


Blocks = tuple[Block, ...]


def term(dim: int, field: Field, basis: Basis = CONSTANT, **parts: Array) -> Block:
    """A block of one term. Parts that are left out are those of the constant one."""
    none = field.zeros((0, 1 + dim))
    defaults = (none, field.zeros(0), none, none, field.ones(1), field.ones(()))
    rows, weights, growth, features, coefficients, radicand = (
        parts.get(name, default)[None] for name, default in zip(PARTS, defaults)
    )
    return Block(rows, weights, growth, features, coefficients, radicand, basis)


def stack(blocks: Sequence[Block]) -> Block:
    """Join blocks of one shape."""
    if len(blocks) == 1:
        return blocks[0]
    rows, weights, growth, features, coefficients, radicand = map(np.concatenate, zip(*(b.parts for b in blocks)))
    return Block(rows, weights, growth, features, coefficients, radicand, blocks[0].basis)


def by_shape(blocks: Sequence[Block]) -> Blocks:
    groups: dict[Any, list[Block]] = {}
    for block in blocks:
        if len(block):
            groups.setdefault(block.shape, []).append(block)
    return tuple(map(stack, groups.values()))


def check_count(terms: int, width: int, remedy: str) -> None:
    if terms * width > MOST_NUMBERS:
        raise LimitError(
            f"The result would have {terms:,} terms of {width:,} numbers, past the limit of "
            f"{MOST_NUMBERS:,} numbers; {remedy}."
        )


def centred(center: Array, field: Field) -> Array:
    """The affine forms ``x - center``; leading axes are batched."""
    identity = np.broadcast_to(field.eye(center.shape[-1]), (*center.shape, center.shape[-1]))
    return np.concatenate([-center[..., None], identity], axis=-1)


def derivatives(block: Block, points: Array, order: int, field: Field, first: int = 0) -> list[Array]:
    """Each term's value, gradient and Hessian, up to ``order``, with leading axes (terms, points).

    Derivatives are in the coordinates from ``first`` on. With ``E`` the exponential, ``a`` the gradient of
    its exponent, ``P = L' diag(w) L`` and ``d = F' grad p``::

        gradient = E (p a + d)        Hessian = E (p (a a' - P) + a d' + d a' + F' (hess p) F)
    """
    X = np.concatenate([field.ones((len(points), 1)), points], axis=1)
    residuals = field.label(X @ block.rows.mT, "residual")
    pulls = residuals * block.weights[:, None]
    z = field.label(X @ block.features.mT, "feature")
    exponent = (X @ block.growth.mT).sum(axis=-1) + (pulls * residuals).sum(axis=-1) * (-field.one / 2)
    bell = field.label(
        (field.exp if block.growth.shape[1] else field.decay)(field.label(exponent, "exponent")), "gaussian"
    )
    if block.rank and block.basis.degree >= STEEP_DEGREE and field.overflows:
        z = field.where(field.less(exponent, -750.0)[..., None], 0.0, z)
    coefficients = block.coefficients[:, None]
    value = bell * field.label(polynomials.evaluate(block.basis, coefficients, z, field), "polynomial")
    if order == 0:
        return [value]

    L, G, F = (part[..., 1 + first :] for part in (block.rows, block.growth, block.features))
    slope = G.sum(axis=1)[:, None]
    lower, coefficients = polynomials.differentiate(block.basis, coefficients, field)
    d = (bell[..., None] * polynomials.evaluate(lower, coefficients, z[..., None, :], field)) @ F
    gradient = field.label(d + value[..., None] * slope - (value[..., None] * pulls) @ L, "slope")
    if order == 1:
        return [field.label(value, "term"), gradient]

    a = slope - pulls @ L
    precision = (L.mT * block.weights[:, None]) @ L
    hessian = a[..., :, None] * gradient[..., None, :] - value[..., None, None] * precision[:, None]
    if block.basis.degree:
        lowest, coefficients = polynomials.differentiate(lower, coefficients, field)
        curvature = symmetrised(polynomials.evaluate(lowest, coefficients, z[..., None, None, :], field))
        curvature = F.mT[:, None] @ (curvature @ F[:, None])
        hessian += d[..., :, None] * a[..., None, :] + bell[..., None, None] * curvature
    return [field.label(value, "term"), gradient, symmetrised(hessian)]
