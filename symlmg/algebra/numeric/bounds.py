"""Rigorous bounds on the sizes and slopes of float terms."""

import math
from dataclasses import replace

import numpy as np
from numpy.polynomial import polynomial as P

from symlmg.algebra.factors.gates.gate import Gate
from symlmg.algebra.factors.growing import Growing
from symlmg.algebra.terms import Block, Blocks, Factor
from symlmg.fields import FLOAT, Array


def norms(matrices: Array) -> Array:
    return np.linalg.norm(matrices, 2, axis=(-2, -1)) if matrices.size else np.zeros(len(matrices))


def _envelope(block: Block, offsets: Array, slopes: Array) -> Array:
    """A polynomial in ``y`` that bounds ``|p(z)|`` wherever ``|z| <= offset + slope y``."""
    degrees = np.array(list(map(len, block.basis.monomials)))
    result = np.zeros((len(block), block.basis.degree + 1))
    for degree in np.unique(degrees):
        size = abs(block.coefficients[:, degrees == degree]).sum(axis=1)
        for j in range(degree + 1):
            result[:, j] += size * math.comb(degree, j) * offsets ** (degree - j) * slopes**j
    return result


def _envelope_about(block: Block, center: Array) -> Array:
    """The envelope in ``y = |x - center|``."""
    F = block.features
    return _envelope(block, np.linalg.norm(F[..., 0] + F[..., 1:] @ center, axis=1), norms(F[..., 1:]))


def whitened(block: Block) -> Array:
    return block.rows * np.sqrt(block.weights)[..., None]


def in_rows(forms: Array, rows: Array, floor: float = 0) -> tuple[Array, Array, Array]:
    """``forms = mixing @ rows + rest``, and whether each ``rest`` is constant up to rounding, in any units."""
    lengths = np.linalg.norm(rows[..., 1:], axis=1, keepdims=True)
    units = FLOAT.reciprocal(lengths)
    slopes, seen = forms[..., 1:] * units, rows[..., 1:] * units
    mixing = slopes @ np.linalg.pinv(seen)
    rest = forms - mixing @ rows
    sizes = np.linalg.norm(slopes, axis=-1)
    explained = np.linalg.norm(rest[..., 1:] * units, axis=-1) <= 1e-12 * sizes + floor
    unseen = (forms[..., 1:] != 0) & (lengths == 0)
    return mixing, rest, explained.all(axis=1) & ~unseen.any(axis=(1, 2))


def heights(block: Block) -> tuple[Array, Array]:
    """A bound on each term's size, and whether it holds: it does if the polynomial sees only what the Gaussian sees."""
    mixing, rest, holds = in_rows(block.features, whitened(block))
    holds &= all(factor.is_bounded for factor in block.factors)
    envelope = _envelope(block, np.linalg.norm(rest[..., 0], axis=1), norms(mixing))
    powers = np.arange(envelope.shape[1])
    # The largest value of r^j exp(-r^2 / 2) is (j / e)^(j / 2).
    return envelope @ (powers / np.e) ** (powers / 2) + ~holds * abs(block.coefficients).sum(axis=1), holds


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
        parts += [height[holds, None], _envelope_about(block, center)[~holds]]
        if block.grows:
            parts.append(np.full((1, 1), np.inf))
    return _total(parts)


def slope_bound(blocks: Blocks, center: Array) -> Array:
    """The same for the length of the gradient: ``exp(-1/2) |L| p + |F| p'`` for each term."""
    parts = []
    for block in blocks:
        envelope = _envelope_about(block, center)
        steepness = math.exp(-0.5) * norms(whitened(block)[..., 1:]) + sum(map(steepest, block.factors))
        steepness += np.inf if block.grows else 0
        parts += [np.where(envelope > 0, steepness[:, None], 0) * envelope, P.polyder(envelope, axis=1)]
    return _total(parts)


def without_growth(blocks: Blocks, center: Array) -> tuple[Blocks, float, float]:
    """Terms that do not grow, and ``a`` and ``b``, for the distance ``r`` from ``center``.

    Each given term is its new one times ``exp(q)``, with ``q <= a r + b r^2 / 2`` and a slope of at most ``a + b r``.
    """
    X, tame, rise, curve = np.append(1, center), [], 0.0, 0.0
    for block in blocks:
        growing = [factor for factor in block.factors if isinstance(factor, Growing)]
        level, slope = block.growth.sum(axis=1) @ X, block.growth.sum(axis=1)[:, 1:]
        for factor in growing:
            rows = factor.forms * np.sqrt(factor.numbers)[..., None]
            level = level + ((rows @ X) ** 2).sum(axis=1) / 2
            slope = slope + ((rows @ X)[:, None] @ rows[..., 1:])[:, 0]
            curve = max(curve, norms(rows[..., 1:]).max() ** 2)
        rise = max(rise, np.linalg.norm(slope, axis=1).max())
        tame.append(replace(block.without(*growing), growth=block.growth[:, :0]).scaled(np.exp(level)))
    return tuple(tame), rise, curve


def with_growth_capped(blocks: Blocks) -> Blocks:
    """Terms at least as large, with a constant for each exponential that hard gates bound, as in ``exp(-abs(x))``."""
    found = []
    for block in blocks:
        gates = [factor for factor in block.factors if isinstance(factor, Gate) and factor.orders == (0,)]
        if not gates or not block.grows:
            found.append(block)
            continue
        forms = np.concatenate([gate.forms for gate in gates], axis=1)
        rates, rest, holds = in_rows(block.growth.sum(axis=1, keepdims=True), forms)
        level = rest[:, 0, 0]
        for gate, rate in zip(gates, rates[:, 0].T):
            ends = np.where(gate.blur[:, 0] == 0, gate.intervals().get(0, [0, np.inf]), [-np.inf, np.inf])
            level = level + rate * np.where(rate > 0, ends[:, 1], np.where(rate < 0, ends[:, 0], 0))
        holds &= np.isfinite(level)
        bounded = replace(block, growth=block.growth[:, :0])[holds].scaled(np.exp(level[holds]))
        found += filter(len, (bounded, block[~holds]))
    return tuple(found)


def steepest(factor: Factor) -> Array:
    """For each term, a bound on the length of a factor's gradient anywhere."""
    anywhere, lengths = np.full(factor.forms.shape[:2], np.inf), np.linalg.norm(factor.forms[..., 1:], axis=-1)
    with np.errstate(all="ignore"):
        return np.where(lengths > 0, factor.bounds(-anywhere, anywhere, FLOAT)[1] * lengths, 0).sum(axis=1)
