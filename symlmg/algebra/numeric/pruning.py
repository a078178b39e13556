"""Fewer terms, within a proven error."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.polynomials import evaluate
from symlmg.algebra.recipes import stored
from symlmg.algebra.terms import Block
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.inputs.matrices import read_matrix
from symlmg.inputs.reading import read_float
from symlmg.inputs.types import Numbers

from .bounds import heights, in_rows, norms, whitened


class Pruned(NamedTuple):
    function: GaussPoly
    error_bound: float


def prune(function: GaussPoly, tolerance: float, *, bounds: Numbers | None = None) -> Pruned:
    """Drop small terms and merge similar Gaussians, changing no value by more than ``tolerance``.

    The bound holds everywhere, or with ``bounds``, one ``(low, high)`` for each coordinate, inside that box, where
    far more can go. It is about values, not derivatives. The result holds the smaller ``function`` and its
    ``error_bound``.

    >>> import symlmg as sl
    >>> value = sl.solve_lmg(sl.LinearSystem(0.9, 0.3), sl.gaussian(1, cov=1), sl.FiniteHorizon(200)).value[0]
    >>> smaller, error = sl.prune(value, 1e-3, bounds=[(-3, 3)])
    >>> smaller.term_count < 60 and error <= 1e-3
    True
    """
    if not isinstance(function, GaussPoly):
        raise InputError(f"Only a GaussPoly can be pruned, not a {type(function).__name__}; give solution.value[t].")
    tolerance, box = read_float(tolerance, "tolerance", above=0), None
    if bounds is not None:
        low, high = FLOAT.array(read_matrix(bounds, "bounds", function.dim, 2)).T
        if (low > high).any():
            raise InputError("bounds are crossed; give (low, high) for each coordinate.")
        box = np.append(1, (low + high) / 2), np.append(0, (high - low) / 2)
    blocks = list(function.blocks(FLOAT))
    sizes = np.concatenate([np.zeros(0), *(_sizes(block, box) for block in blocks)])
    order = np.argsort(sizes, kind="stable")
    dropped = np.isin(np.arange(len(sizes)), order[sizes[order].cumsum() <= tolerance / 2])
    spent = float(sizes[dropped].sum())
    masks = np.split(~dropped, np.cumsum(list(map(len, blocks))))
    blocks = [block[kept] for block, kept in zip(blocks, masks) if kept.any()]
    for i, block in enumerate(blocks):
        while block.rank and not block.basis.degree and not block.grows and block.is_plain and len(block) > 1:
            fewer, cost = _merged(block, box, (tolerance - spent) / 3)
            if len(fewer) == len(block):
                break
            blocks[i], block, spent = fewer, fewer, spent + cost
    return Pruned(GaussPoly(stored(tuple(blocks), FLOAT, function.recipe)), spent)


Box = tuple[Array, Array] | None


def _sizes(block: Block, box: Box) -> Array:
    """A bound on each term's absolute value."""
    height, holds = heights(block)
    sizes = np.where(holds & (not block.grows), height, np.inf)
    if box is None:
        return sizes
    rows, (center, half) = whitened(block), box
    exponent = (block.growth @ center + abs(block.growth) @ half).sum(axis=1)
    exponent -= (np.maximum(abs(rows @ center) - abs(rows) @ half, 0) ** 2).sum(axis=1) / 2
    z = abs(block.features @ center) + abs(block.features) @ half
    with np.errstate(over="ignore", invalid="ignore"):
        local = np.exp(exponent) * evaluate(block.basis, abs(block.coefficients), z, FLOAT)
        for factor in block.factors:
            middle, reach = factor.forms @ center, abs(factor.forms) @ half
            local = local * factor.bounds(middle - reach, middle + reach, FLOAT)[0]
    return np.fmin(sizes, local)


def _gaps(rows: Array, mean: Array, box: Box) -> Array:
    """A bound on how far a unit Gaussian is from its first-order expansion about the ``mean`` rows.

    With ``g(e) = exp(-|e|^2 / 2)``, the curvature is at most ``max(1, |e|^2 - 1) g(e) <= 1``. Outside any box, the
    change of the rows must be ``M e + d``, and ``|e|^2`` times that curvature is at most ``1.3^2``.
    """
    change = rows - mean
    mixing, rest, holds = in_rows(change, mean, 1e-15)
    stretch = norms(mixing)
    holds &= stretch < 0.9
    stretch = stretch / (1 - np.minimum(stretch, 0.9))
    reach = np.where(holds, 1.3 * stretch + (1 + stretch) * np.linalg.norm(rest[..., 0], axis=1), np.inf)
    if box is not None:
        reach = np.minimum(reach, np.linalg.norm(abs(change @ box[0]) + abs(change) @ box[1], axis=1))
    return reach**2 / 2


def _merged(block: Block, box: Box, budget: float) -> tuple[Block, float]:
    """Replace the cheapest pairs of neighbours by their weighted mean, whose first-order errors cancel."""
    from scipy.spatial import KDTree

    rows, heights = whitened(block), block.coefficients[:, 0]
    places = rows if box is None else np.concatenate([(rows @ box[0])[..., None], rows * box[1]], axis=-1)
    places = np.column_stack([places.reshape(len(rows), -1), np.sign(heights) * 1e6])
    first, found = np.arange(len(rows)), KDTree(places).query(places, k=2, eps=0.5)[1]
    second = np.where(found[:, 1] == first, found[:, 0], found[:, 1])
    a, b = abs(heights), abs(heights[second])
    mean = rows + (b / (a + b))[:, None, None] * (rows[second] - rows)
    costs = a * _gaps(rows, mean, box) + b * _gaps(rows[second], mean, box)
    # Rounding moves a bump by a share of its distance from the origin.
    costs += (a + b) * 4 * FLOAT.epsilon * (1 + abs(mean[..., 0]).sum(axis=1))
    costs = np.where((np.sign(heights) == np.sign(heights[second])) & ~np.isnan(costs), costs, np.inf)
    touched = np.zeros(len(rows), bool)
    kept = np.ones(len(rows), bool)
    spent = 0.0
    totals, new_rows, weights = heights.copy(), block.rows.copy(), block.weights.copy()
    for i in np.argsort(costs, kind="stable"):
        if spent + costs[i] > budget:
            break
        if not (touched[i] or touched[j := second[i]]):
            touched[[i, j]], kept[j], spent = True, False, spent + float(costs[i])
            new_rows[i], weights[i], totals[i] = mean[i], 1, heights[i] + heights[j]
    return replace(block, rows=new_rows, weights=weights, coefficients=totals[:, None])[kept], spent
