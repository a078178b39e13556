"""How many digits a polynomial would lose if it were multiplied out.

Rounding errors scale with the sum of the sizes of a polynomial's monomials. That sum is compared, before and after,
where the factored form is smallest: where features vanish, and along the direction in which they grow least.
"""

from collections.abc import Sequence

import numpy as np

from ..fields import FLOAT, Array
from . import polynomials
from .terms import Block

#: The most by which multiplying out may let rounding errors grow.
LARGEST_LOSS = 1e3
#: Where the exponent is below minus half of this, a term has faded and its errors do not show.
FADED = 100
#: The degree from which a product may have been multiplied out many times.
MANY_FACTORS = 10
#: Features that were multiplied out earlier vanish at places that are no longer known, so the search goes wider.
STRETCHES = [sign * 1.9**power for power in range(1, 8) for sign in (1, -1)]


def curvatures(block: Block) -> Array:
    """Roughly how strongly each polynomial grows with each of its features."""
    _, source, variable, _, _ = block.basis.derivative
    sizes = abs(block.coefficients.astype(float))[:, source]
    sizes[:, source < sum(len(m) < 2 for m in block.basis.monomials)] *= 1e-12
    totals = np.zeros((block.basis.count, len(block)))
    np.add.at(totals, variable, sizes.T)
    return totals.T


def all_features(blocks: Sequence[Block]) -> Array:
    return np.concatenate([block.features.reshape(-1, 1 + block.dim) for block in blocks])


def _weighted_slopes(blocks: Sequence[Block]) -> tuple[Array, Array]:
    """The features' slopes, weighted by their pull, in units that give each coordinate the same; and those units."""
    pulls = np.sqrt(np.concatenate([curvatures(block).ravel() for block in blocks]))
    slopes = all_features(blocks)[:, 1:] * pulls[:, None]
    lengths = np.linalg.norm(slopes, axis=0)
    units = FLOAT.reciprocal(lengths)
    return slopes * units, units


def dominant_directions(blocks: Sequence[Block]) -> tuple[Array, Array]:
    """The slopes of the strongest independent features, and the matrix that writes any slope in them."""
    rest, units = _weighted_slopes(blocks)
    floors, chosen = 64 * FLOAT.epsilon * np.linalg.norm(rest, axis=1), []
    for _ in range(np.count_nonzero(units)):
        lengths = np.linalg.norm(rest, axis=1)
        best = int(np.argmax(np.where(lengths > floors, lengths, 0)))
        if not lengths[best] > floors[best]:
            break
        chosen.append(best)
        rest = rest - np.outer(rest @ rest[best], rest[best]) / lengths[best] ** 2
    directions = all_features(blocks)[chosen, 1:]
    lengths = np.linalg.norm(directions * units, axis=1)
    return directions, units[:, None] * np.linalg.pinv(directions * units / lengths[:, None]) / lengths


def _probes(blocks: Sequence[Block], center: Array) -> Array:
    """Points ``[1, x]`` where one feature vanishes, or several in a row do; and points along the softest direction."""
    forms, (slopes, units) = all_features(blocks), _weighted_slopes(blocks)
    used = np.flatnonzero(units)
    normals = forms[:, 1:] * units**2
    normals = normals * FLOAT.reciprocal((normals * forms[:, 1:]).sum(axis=1))[:, None]
    points, found = np.tile(center, (len(forms), 1)), [center[None]]
    for turn in range(len(used)):
        which = (np.arange(len(forms)) + turn) % len(forms)
        points = points - (forms[which, 0] + (forms[which, 1:] * points).sum(axis=1))[:, None] * normals[which]
        if turn < 3 or turn == len(used) - 1:
            found.append(points)
    if len(used) > 1:
        softest = np.zeros(len(center))
        softest[used] = np.linalg.svd(slopes[:, used], full_matrices=False)[2][-1] * units[used]
        found.append(center + np.outer([1, 1e4, 1e8, 1e12], softest))
    points = np.concatenate(found)
    return np.column_stack([np.ones(len(points)), points])


def _sizes(block: Block, X: Array) -> Array:
    z = abs(X @ block.features.mT) + 1e-13 * (abs(X) @ abs(block.features.mT))
    sizes = polynomials.evaluate(block.basis, abs(block.coefficients)[:, None], z, FLOAT)
    return np.broadcast_to(sizes, z.shape[:2]).sum(axis=0)


def _is_round_bowl(plain: Block) -> bool:
    """Whether a polynomial is a well-conditioned quadratic that does not dip far below its value at the centre."""
    if plain.basis.degree != 2:
        return False
    form = np.zeros((1 + plain.basis.count,) * 2)
    form[plain.basis.pairs] = plain.coefficients[0]
    form = (form + form.T) * np.sign(form[1, 1])
    form = form if form[0].any() else form[1:, 1:]
    if not (diagonal := np.diagonal(form)).min() > 0:
        return False
    scale = np.sqrt(diagonal)
    return bool(np.linalg.eigvalsh(form / scale / scale[:, None])[0] > 1 / LARGEST_LOSS)


def _is_out_of_scale(block: Block) -> bool:
    """Whether the powers of some feature's slope are past the range of floats."""
    slopes = abs(block.features[..., 1:]).max(axis=-1, initial=0)
    return bool(block.basis.degree * abs(np.log(slopes[slopes > 0])).max(initial=0) > 500)


def _visible_probes(blocks: Sequence[Block], center: Array, stretches: Sequence[float] = ()) -> Array:
    """The probes, also with their distances from the centre stretched, where the Gaussian has not faded."""
    X, first = _probes(blocks, center), blocks[0]
    X = np.concatenate([X, *(X[0] + stretch * (X - X[0]) for stretch in stretches)])
    return X if first.growth.shape[1] else X[(X @ first.rows[0].T) ** 2 @ first.weights[0] < FADED]


def loss(blocks: Sequence[Block], plain: Block, center: Array) -> float:
    """The factor by which rounding errors grow if like float terms are replaced by ``plain``, their sum."""
    with np.errstate(all="ignore"):
        if not np.isfinite(plain.coefficients).all():
            return np.inf
        if _is_round_bowl(plain):
            return 1.0
        if any(map(_is_out_of_scale, blocks)):
            return np.inf
        try:
            X = _visible_probes(blocks, center)
        except np.linalg.LinAlgError:
            return np.inf
        ratios = _sizes(plain, X) / sum(_sizes(block, X) for block in blocks)
        return float(ratios[~np.isnan(ratios)].max(initial=1))


def cancellation(factored: Sequence[Block], plain: Sequence[Block], center: Array) -> float:
    """By what factor the monomials of ``plain`` can exceed their sum, about where ``factored`` terms are small."""
    with np.errstate(all="ignore"):
        X = _visible_probes(factored, center, STRETCHES)
        parts = (polynomials.evaluate(b.basis, b.coefficients[:, None], X @ b.features.mT, FLOAT) for b in plain)
        ratios = np.sum([_sizes(block, X) for block in plain], axis=0) / abs(sum(part.sum(axis=0) for part in parts))
        return float(ratios[~np.isnan(ratios)].max(initial=1))


def product_loss(term: Block, plain: Block, center: Array) -> float:
    """The loss for a product. Over many factors small losses pile up, so there the true values set the scale."""
    found = loss([term], plain, center)
    return found if term.basis.degree < MANY_FACTORS or found == np.inf else cancellation([term], [plain], center)
