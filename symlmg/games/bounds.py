"""Rigorous bounds on Gaussian terms, and on the tails of their series."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial as P

from ..algebra.terms import Block, Blocks
from ..fields import Array


def _norms(matrices: Array) -> Array:
    return np.linalg.norm(matrices, 2, axis=(-2, -1)) if matrices.shape[-2] else np.zeros(len(matrices))


def _envelope(block: Block, offsets: Array, slopes: Array) -> Array:
    """Coefficients in ``y`` of ``sum |c| (offset + slope y)^degree``, which bounds ``|p(z)|`` if ``|z| <= offset + slope y``."""
    degrees = np.array(list(map(len, block.basis.monomials)))
    result = np.zeros((len(block), block.basis.degree + 1))
    for degree in np.unique(degrees):
        size = abs(block.coefficients[:, degrees == degree]).sum(axis=1)
        for j in range(degree + 1):
            result[:, j] += size * math.comb(degree, j) * offsets ** (degree - j) * slopes**j
    return result


def _whitened(block: Block) -> Array:
    return block.rows * np.sqrt(block.weights)[..., None]


def heights(block: Block) -> tuple[Array, Array]:
    """A bound on each term's size, and whether it holds: it does if the polynomial sees only what the Gaussian sees."""
    rows = _whitened(block)
    mixing = block.features[..., 1:] @ np.linalg.pinv(rows[..., 1:])
    rest = block.features - mixing @ rows
    envelope = _envelope(block, np.linalg.norm(rest[..., 0], axis=1), _norms(mixing))
    powers = np.arange(envelope.shape[1])
    # The largest value of r^j exp(-r^2 / 2) is (j / e)^(j / 2).
    return envelope @ (powers / np.e) ** (powers / 2), _norms(rest[..., 1:]) <= 1e-12 * _norms(
        block.features[..., 1:]
    )


def _total(parts: list[Array]) -> Array:
    total = np.zeros(1)
    for part in parts:
        total = P.polyadd(total, part.sum(axis=0))
    return total


def size_bound(blocks: Blocks, center: Array) -> Array:
    """Coefficients of a polynomial in ``|x - center|`` that bounds the sum of the terms' sizes."""
    parts = []
    for block in blocks:
        height, holds = heights(block)
        F = block.features
        parts.append(height[holds, None])
        parts.append(
            _envelope(block, np.linalg.norm(F[..., 0] + F[..., 1:] @ center, axis=1), _norms(F[..., 1:]))[
                ~holds
            ]
        )
    return _total(parts)


def slope_bound(blocks: Blocks, center: Array) -> Array:
    """The same for the length of the gradient: ``exp(-1/2) |L| p + |F| p'`` for each term."""
    parts = []
    for block in blocks:
        F = block.features
        envelope = _envelope(
            block, np.linalg.norm(F[..., 0] + F[..., 1:] @ center, axis=1), _norms(F[..., 1:])
        )
        parts += [
            math.exp(-0.5) * _norms(_whitened(block)[..., 1:])[:, None] * envelope,
            P.polyder(envelope, axis=1),
        ]
    return _total(parts)


@dataclass(frozen=True)
class MixingTail:
    """The tail of ``sum_k discount^k (E l(x_k) - c)`` from ``k = N``, for stable dynamics.

    A stationary copy of the process, driven by the same noise, differs from it by ``A^k (x - X)``. The mean value
    theorem, Cauchy-Schwarz and the moments of a Gaussian then give the bound.
    """

    center: Array
    spread: float  # the root of the stationary covariance's trace
    slope: Array
    decay: float  # discount^N |A^N| sum_j discount^j |A^j|
    reach: float  # |A^N| max_j |A^j|

    def __call__(self, distance: Array) -> Array:
        radii = (
            self.reach * distance + (1 + self.reach) * self.spread * math.sqrt(max(2 * j - 1, 0))
            for j in range(len(self.slope))
        )
        return (
            self.decay
            * np.hypot(distance, self.spread)
            * sum(a * radius**j for j, (a, radius) in enumerate(zip(self.slope, radii)))
        )


@dataclass(frozen=True)
class DiscountTail:
    """The tail of ``sum_k discount^k E l(x_k)`` for any dynamics, from ``|l(x)| <= C (1 + |x - center|)^degree``.

    Each run of ``k`` steps multiplies the ``degree``-norm of ``1 + |x - center|`` by at most a known factor.
    """

    center: Array
    factor: float
    degree: int

    def __call__(self, distance: Array) -> Array:
        return self.factor * (1 + distance) ** self.degree
