"""How many digits a polynomial would lose if it were multiplied out.

Rounding errors scale with the sum of the sizes of a polynomial's monomials. That sum is compared, before and after,
where the factored form is smallest: where features vanish, and along the direction in which they grow least.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from symlmg.fields import FLOAT, Array

from . import polynomials
from .terms import Block

#: The most by which multiplying out may let rounding errors grow.
LARGEST_LOSS = 1e3
#: Where the exponent is below minus half of this, a term has faded and its errors do not show.
FADED = 100
MOST_CORNERS = 500
#: With more features, a recursion has kept them apart for long, and only nearby losses stop it from joining them.
MOST_FOLLOWED = 16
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
    """The centre, the nearest point where each feature vanishes, and points along the softest direction."""
    forms, (slopes, units) = all_features(blocks), _weighted_slopes(blocks)
    normals = forms[:, 1:] * units**2
    gaps = (forms[:, 0] + forms[:, 1:] @ center) * FLOAT.reciprocal((normals * forms[:, 1:]).sum(axis=1))
    found = [center[None], center - gaps[:, None] * normals]
    if len(used := np.flatnonzero(units)) > 1:
        softest = np.zeros(len(center))
        softest[used] = np.linalg.svd(slopes[:, used], full_matrices=False)[2][-1] * units[used]
        found.append(center + np.outer([1, 1e4, 1e8, 1e12], softest))
    return np.concatenate(found)


def _corners(blocks: Sequence[Block], center: Array) -> Array:
    """Points where several features vanish together: for each choice of them, or else for neighbours and a sample."""
    forms = all_features(blocks)
    used = np.flatnonzero(forms[:, 1:].any(axis=0))
    count, size = len(forms), len(used)
    if size < 2:
        return center[None]
    if math.comb(count + size - 1, size) <= MOST_CORNERS:
        choices = np.array(list(itertools.combinations_with_replacement(range(count), size)))
    else:
        runs = [np.arange(count)[:, None] + np.arange(size) % length for length in {2, 3, size}]
        sample = np.random.default_rng(0).integers(count, size=(MOST_CORNERS * 9 // size**2, size))
        choices = np.concatenate([*runs, sample]) % count
    slopes = forms[:, 1 + used]
    units = 1 / abs(slopes).max(axis=0)
    lengths = FLOAT.reciprocal(abs(slopes * units).max(axis=1))
    slopes = slopes * units * lengths[:, None]
    inverses = np.linalg.pinv(slopes[choices], rcond=1e-12)
    # Fewer features vanish along a whole valley, which is followed outwards.
    outwards = _weighted_slopes(blocks)[1] * (2 + np.cos(np.arange(len(center))))
    starts = center + np.outer([0, 1e2, 1e4, 1e7] if count <= MOST_FOLLOWED else [0], outwards)
    gaps = (forms[:, 0] + starts @ forms[:, 1:].T) * lengths
    points = np.repeat(starts[:, None], len(choices), axis=1)
    points[..., used] -= units * (inverses @ gaps[:, choices, None])[..., 0]
    return points.reshape(-1, len(center))


def _own_center(block: Block, center: Array) -> Array:
    """The point nearest to ``center`` at which all features of the first term vanish."""
    forms = block.features[0]
    units = FLOAT.reciprocal(abs(forms[:, 1:]).max(axis=0, initial=0))
    return center - units * np.linalg.lstsq(forms[:, 1:] * units, forms[:, 0] + forms[:, 1:] @ center, rcond=None)[0]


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


def _is_rescaled(forms: Array, center: Array) -> bool:
    """Whether each feature is a multiple of one coordinate of ``x - center``, so that no monomial splits."""
    slopes = forms[:, 1:]
    return bool((slopes != 0).sum(axis=1).max() == 1 and not (forms[:, 0] + slopes @ center).any())


def _visible(block: Block, points: Array) -> Array:
    """``[1, x]`` for the points at which the Gaussian has not faded."""
    X = np.column_stack([np.ones(len(points)), points])
    return X if block.grows else X[(X @ block.rows[0].T) ** 2 @ block.weights[0] < FADED]


def _largest(ratios: Array) -> float:
    return float(ratios[~np.isnan(ratios)].max(initial=1))


def loss(blocks: Sequence[Block], plain: Block, center: Array) -> float:
    """The factor by which rounding errors grow if like float terms are replaced by ``plain``, their sum."""
    with np.errstate(all="ignore"):
        if not np.isfinite(plain.coefficients).all():
            return np.inf
        if _is_round_bowl(plain):
            return 1.0
        if any(map(_is_out_of_scale, blocks)):
            return np.inf
        if _is_rescaled(all_features(blocks), center):
            return 1.0
        try:
            full = [b for b in blocks if b.basis.count <= plain.basis.count and 2 * len(b.basis) > len(plain.basis)]
            X = _visible(plain, np.vstack([_probes(blocks, center), *(_own_center(b, center) for b in full)]))
            after = _sizes(plain, X)
            before = {block: _sizes(block, X) for block in blocks}
            # A large term that is multiplied out already, as in a recursion, leaves no valleys to look for.
            if any((LARGEST_LOSS * before[block] >= after).all() for block in full):
                return _largest(after / sum(before.values()))
            X = np.concatenate([X, _visible(plain, _corners(blocks, center))])
        except np.linalg.LinAlgError:
            return np.inf
        return _largest(_sizes(plain, X) / sum(_sizes(block, X) for block in blocks))


def cancellation(factored: Sequence[Block], plain: Sequence[Block], center: Array) -> float:
    """By what factor the monomials of ``plain`` can exceed their sum, about where ``factored`` terms are small."""
    with np.errstate(all="ignore"):
        points = _probes(factored, center)
        stretched = [center + stretch * (points - center) for stretch in STRETCHES]
        X = _visible(factored[0], np.concatenate([points, _corners(factored, center), *stretched]))
        parts = (polynomials.evaluate(b.basis, b.coefficients[:, None], X @ b.features.mT, FLOAT) for b in plain)
        sizes = np.sum([_sizes(block, X) for block in plain], axis=0)
        return _largest(sizes / abs(sum(part.sum(axis=0) for part in parts)))


def product_loss(term: Block, plain: Block, center: Array) -> float:
    """The loss for a product. Over many factors small losses pile up, so there the true values set the scale."""
    found = loss([term], plain, center)
    return found if term.basis.degree < MANY_FACTORS or found == np.inf else cancellation([term], [plain], center)
