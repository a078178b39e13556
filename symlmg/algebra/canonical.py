"""Normal forms of terms: they decide which terms are alike, and keep products from growing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.libraries import is_ratio

from . import polynomials
from .cancellation import LARGEST_LOSS, all_features, curvatures, dominant_directions, loss, product_loss
from .step import check_finite
from .terms import Block, Blocks, by_shape, centred, times_exponential

#: Past these counts, a factored polynomial is multiplied out even at the price of a few more digits.
MOST_FEATURES = 64
MOST_FACTORED = 500


def triangular(block: Block, field: Field) -> list[tuple[Array, Block]]:
    """The same terms with independent rows in echelon form, split by rank; each part with its indices.

    The form is unique. Rows are rotated in one at a time, by Givens rotations without square roots.
    """
    count, dim = len(block), block.dim
    if not block.rank:
        return [(np.arange(count), block)]
    # The constant column goes last, where it collects what the exponent has left at its peak.
    columns = [*(1 + np.flatnonzero((block.rows[..., 1:] != 0).any(axis=(0, 1)))), 0]
    size = len(columns)
    upper, weights = field.zeros((count, size, size)), field.zeros((count, size))
    for i in range(block.rank):
        row, weight = block.rows[:, i, columns], block.weights[:, i]
        for j in range(size):
            lead = row[:, j]
            gain = weight * lead * lead
            if not (moves := gain != 0).any():
                continue
            total = np.where(moves, weights[:, j] + gain, field.one)
            keep = np.where(moves, weights[:, j] / total, field.one)
            reduced = field.cancel(row, lead[:, None] * upper[:, j])
            if not field.exact:
                # A gap between two centres decides no rank, and counts however far away they are.
                reduced[:, -1] = row[:, -1] - lead * upper[:, j, -1]
            share = np.where(moves, gain / total / np.where(moves, lead, field.one), field.zero)
            upper[:, j] = field.cancel(keep[:, None] * upper[:, j], -share[:, None] * row)
            upper[:, j, j], reduced[:, j] = (np.where(weights[:, j] + gain != 0, field.one, field.zero), field.zero)
            weights[:, j] += gain
            row, weight = reduced, weight * keep
    rows = field.zeros((count, size - 1, 1 + dim))
    rows[..., columns] = upper[:, :-1]
    block = times_exponential(replace(block, rows=rows, weights=weights[:, :-1]), -weights[:, -1] / 2, field)
    return _without_idle_rows(block)


def _without_idle_rows(block: Block) -> list[tuple[Array, Block]]:
    active = block.weights != 0
    if (active == active[0]).all():
        groups = [np.arange(len(block))]
    else:
        labels = np.unique(active, axis=0, return_inverse=True)[1].ravel()
        groups = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    parts = [(terms, block[terms], active[terms[0]]) for terms in groups]
    return [(terms, replace(b, rows=b.rows[:, kept], weights=b.weights[:, kept])) for terms, b, kept in parts]


def fewest_rows(block: Block, field: Field) -> list[Block]:
    """Drop dependent rows. Independent ones stay as typed: they read better, and divide by no symbol."""
    if field.exact and field.rounds and _in_floats([block], field) is None:
        return [block]
    return [block[terms] if form.rank == block.rank else form for terms, form in triangular(block, field)]


def tidy(block: Block) -> list[Block]:
    """Drop zero terms, and the rows, monomials and features that have no effect."""
    alive = (block.coefficients != 0).any(axis=1)
    if not alive.all():
        block = block[alive]
    if not len(block):
        return []
    basis, coefficients = polynomials.prune(block.basis, block.coefficients)
    features, used = block.features, sorted({v for monomial in basis.monomials for v in monomial})
    if len(used) < basis.count:
        names = {old: new for new, old in enumerate(used)}
        basis = polynomials.basis_of(len(used), (tuple(names[v] for v in m) for m in basis.monomials))
        features = features[:, used]
    growth = block.growth if (block.growth != 0).any() else block.growth[:, :0]
    block = Block(block.rows, block.weights, growth, features, coefficients, block.radicand, basis, block.factors)
    return [block] if (block.weights != 0).all() else [part for _, part in _without_idle_rows(block)]


def _simplified(block: Block, field: Field) -> list[Block]:
    """The same terms, tidied, and with every factor in its normal form."""
    done = []
    for part in tidy(block):
        for factor in part.factors:
            if (simpler := factor.simplified(part.without(factor), field)) is not None:
                done += [found for piece in simpler for found in _simplified(piece, field)]
                break
        else:
            done.append(part)
    return done


def _merge_keys(form: Block, field: Field) -> Array:
    """For each term in echelon form, all that it holds besides its polynomial."""
    growth = form.growth.sum(axis=1) + field.zeros((1, 1))
    keys = [form.rows.reshape(len(form), -1), form.weights, growth, form.radicand]
    for factor in form.factors:
        keys += [factor.forms.reshape(len(form), -1), factor.numbers]
    if field is FLOAT:
        keys.append(_far_offsets(form.rows, np.sqrt(form.weights)))
        keys += [_far_offsets(factor.forms, FLOAT.reciprocal(factor.widths(field))) for factor in form.factors]
    return np.column_stack(keys)


def merge(blocks: Sequence[Block], field: Field) -> Blocks:
    """Add up the terms that have the same exponential and the same factors."""
    blocks = by_shape([part for block in by_shape(blocks) for part in _simplified(block, field)])
    if sum(map(len, blocks)) < 2:
        return blocks
    if not field.exact and all(block.is_polynomial for block in blocks):
        return tuple(_summed(blocks, field))
    by_kind: dict[tuple[Any, ...], list[tuple[Block, Array]]] = {}
    for block in blocks:
        for terms, form in triangular(block, field):
            as_typed = form.rank == block.rank or (field.exact and field.rounds)
            kind = (form.rank, *[factor.shape for factor in form.factors])
            by_kind.setdefault(kind, []).append((block[terms] if as_typed else form, _merge_keys(form, field)))
    merged = []
    for entries in by_kind.values():
        labels = field.group(np.concatenate([keys for _, keys in entries]))
        repeated = np.bincount(labels)[labels] > 1
        alike: dict[int, list[Block]] = {}
        start = 0
        for block, _ in entries:
            mine, many = labels[start : start + len(block)], repeated[start : start + len(block)]
            start += len(block)
            merged.append(block[~many] if many.any() else block)
            if many.any():
                order = np.flatnonzero(many)[np.argsort(mine[many], kind="stable")]
                for terms in np.split(order, np.flatnonzero(np.diff(mine[order])) + 1):
                    alike.setdefault(mine[terms[0]], []).append(block[terms])
        merged += [total for group in alike.values() for total in _summed(group, field)]
    return by_shape(merged)


def _summed(alike: Sequence[Block], field: Field) -> list[Block]:
    with np.errstate(over="ignore", invalid="ignore"):
        total = add_alike(alike, field)
    check_finite(total)
    return tidy(_as_one_feature(total, field))


def _far_offsets(forms: Array, per_width: Array) -> Array:
    """The last digits of centres that lie so many widths away that even a rounding error tells two bumps apart."""
    offsets = forms[..., 0]
    return np.where(abs(offsets) * per_width > 1e5, offsets.view(np.int64) % 1024, 0)


def add_alike(blocks: Sequence[Block], field: Field) -> Block:
    """The sum, as one term, of terms that share their exponential."""
    forms = all_features(blocks)
    keys = np.column_stack([forms, (forms[:, 0] + 0.0).view(np.int64) % 1024]) if field is FLOAT else forms
    _, firsts, names = np.unique(field.group(keys), return_index=True, return_inverse=True)
    if len(firsts) > len(coordinates_of(forms)) and (plain := _multiplied_out(blocks, len(firsts), field)):
        return plain
    renamed, monomials = iter(np.argsort(np.argsort(firsts))[names].tolist()), []
    for block in blocks:
        for _ in range(len(block)):
            name = [next(renamed) for _ in range(block.basis.count)]
            monomials += [tuple(sorted(name[v] for v in m)) for m in block.basis.monomials]
    return _collected(blocks, forms[None, np.sort(firsts)], monomials, field)


def _collected(blocks: Sequence[Block], features: Array, monomials: list[polynomials.Monomial], field: Field) -> Block:
    basis = polynomials.basis_of(features.shape[1], monomials)
    coefficients = basis.collect(monomials)(np.concatenate([block.coefficients.ravel() for block in blocks]), field)
    return replace(blocks[0][:1], features=features, coefficients=coefficients[None], basis=basis)


def _multiplied_out(blocks: Sequence[Block], count: int, field: Field) -> Block | None:
    """Like terms with ``count`` features as one polynomial in the fewest, unless that would lose digits."""
    used = coordinates_of(all_features(blocks))

    def total(parts: list[Block]) -> Block:
        return _collected(parts, parts[0].features[:1], [m for p in parts for m in p.basis.monomials * len(p)], field)

    def about(center: Array) -> Block:
        return total([in_coordinates(block, np.tile(center, (len(block), 1)), used, field) for block in blocks])

    if not field.rounds:
        return about(common_center(blocks, field))
    if (floats := _in_floats(blocks, field)) is None:
        return None
    center = common_center(floats, FLOAT)
    long = count > MOST_FEATURES or sum(block.coefficients.size for block in blocks) > MOST_FACTORED

    def is_safe(plain: Block) -> bool:
        rounded = _in_floats([plain], field)
        return rounded is not None and loss(floats, rounded[0], center) <= LARGEST_LOSS ** (1 + long)

    if is_safe(plain := about(field.array(center))):
        return plain
    if field is FLOAT and 2 < 2 * len(used) < count:
        directions, inverse = dominant_directions(blocks)
        if is_safe(plain := total([_in_directions(block, center, directions, inverse) for block in blocks])):
            return plain
    return None


def _in_floats(blocks: Sequence[Block], field: Field) -> Sequence[Block] | None:
    """None if the terms hold symbols, or numbers past the range of float64."""
    if field is FLOAT:
        return blocks
    try:
        floats = [block.map(lambda part: field.restore(part).astype(float)) for block in blocks]
    except (TypeError, OverflowError):
        return None
    return floats if all(np.isfinite(part).all() for block in floats for part in block.parts) else None


def _in_directions(block: Block, center: Array, directions: Array, inverse: Array) -> Block:
    """The same float terms, with polynomials in ``directions @ (x - center)``."""
    linear = block.features[..., 1:]
    mixing = linear @ inverse
    mixing[abs(mixing) <= 16 * FLOAT.epsilon * (abs(linear) @ abs(inverse))] = 0
    affine = np.concatenate([block.features[..., :1] + linear @ center[:, None], mixing], axis=-1)
    basis, coefficients = polynomials.compose(block.basis, block.coefficients, affine, FLOAT)
    features = np.tile(directions @ centred(center, FLOAT), (len(block), 1, 1))
    return replace(block, features=features, coefficients=coefficients, basis=basis)


def _as_one_feature(term: Block, field: Field) -> Block:
    """An affine polynomial such as ``x - c`` becomes a feature, so that its powers stay centred."""
    basis, coefficients = polynomials.prune(term.basis, term.coefficients)
    if basis.degree != 1 or len(basis) == 1:
        return term
    forms = np.concatenate([field.eye(1 + term.dim)[:1], term.features[0]])
    forms = forms[[1 + monomial[0] if monomial else 0 for monomial in basis.monomials]]
    feature = coefficients @ forms
    if field.epsilon:  # A slope that is only rounding would put the feature's centre far away.
        feature[:, 1:][abs(feature[:, 1:]) <= 16 * field.epsilon * (abs(coefficients) @ abs(forms[:, 1:]))] = field.zero
    if not (feature[:, 1:] != 0).any():
        return replace(term, features=term.features[:, :0], coefficients=feature[:, :1], basis=polynomials.CONSTANT)
    return replace(term, features=feature[None], coefficients=field.ones((1, 1)), basis=polynomials.basis_of(1, [(0,)]))


def coordinates_of(forms: Array) -> Array:
    """The coordinates that some affine forms depend on."""
    return np.flatnonzero((forms[..., 1:] != 0).any(axis=tuple(range(forms.ndim - 1))))


def in_coordinates(block: Block, centers: Array, used: Array, field: Field) -> Block:
    """The same terms, with polynomials in the coordinates ``used`` of ``x - center``."""
    linear = block.features[..., 1:]
    at_center = block.features[..., :1] + field.matmul(linear, centers[..., None])
    affine = np.concatenate([at_center, linear[..., used]], axis=-1)
    basis, coefficients = polynomials.compose(block.basis, block.coefficients, affine, field)
    return replace(block, features=centred(centers, field)[:, used], coefficients=coefficients, basis=basis)


def fewest_monomials(block: Block, field: Field) -> Block:
    """Multiply a factored polynomial out, once that is the shorter form and loses no digits."""
    used, basis = coordinates_of(block.features), block.basis
    if basis.count <= len(used) or len(basis) < math.comb(len(used) + basis.degree, basis.degree):
        return block
    terms = range(len(block))
    if not field.rounds:
        return in_coordinates(block, np.stack([common_center([block[i : i + 1]], field) for i in terms]), used, field)
    if (floats := _in_floats([block], field)) is None:
        return block
    singles = [floats[0][i : i + 1] for i in terms]
    centers = np.stack([common_center([single], FLOAT) for single in singles])
    plain = in_coordinates(block, field.array(centers), used, field)
    rounded, allowed = _in_floats([plain], field), LARGEST_LOSS ** (1 + (len(basis) > MOST_FACTORED))
    safe = rounded and all(product_loss(singles[i], rounded[0][i : i + 1], centers[i]) <= allowed for i in terms)
    return plain if safe else block


def common_center(blocks: Sequence[Block], field: Field) -> Array:
    """A point about which like terms can be multiplied out. Any point is right; a good one loses no digits."""
    first = blocks[0]
    forms = np.concatenate([first.rows[0], all_features(blocks)])
    center = field.zeros(first.dim)
    if not (forms[:, 0] != 0).any():
        return center
    if field.exact:
        return _exact_center(blocks, field)
    forms = forms.astype(float)
    with np.errstate(all="ignore"):
        if first.rank:
            lengths = np.linalg.norm(forms[:, 1:], axis=1)
            pulls = np.where(np.arange(len(forms)) < first.rank, 1, 1e-5) / np.where(lengths > 0, lengths, np.inf)
        else:
            pulls = np.sqrt(np.concatenate([curvatures(block).ravel() for block in blocks]))
        forms = forms * pulls[:, None]
    if not np.isfinite(forms).all():
        return center

    def nearest(count: int) -> Array:
        sizes = abs(forms[:count, 1:]).max(axis=0, initial=0)
        # Powers of two take the units out, and round nothing.
        units = np.ldexp(1.0, -np.frexp(sizes)[1].clip(-1000, 1000))
        return field.array(units * np.linalg.lstsq(forms[:count, 1:] * units, -forms[:count, 0], rcond=1e-12)[0])

    if not first.rank:
        # Over a recursion the joint fit alone can drift away without bound; the first term's own centre anchors it.
        candidates = [center, nearest(first.basis.count), nearest(len(forms))]
    elif (is_flat := (lengths > 0) & (lengths < 1e-8 * lengths.max()))[first.rank :].any():
        # A slope that may be only rounding has its zero far away.
        candidates = [nearest(len(forms))]
        forms[first.rank :][is_flat[first.rank :]] = 0
        candidates.append(nearest(len(forms)))
    else:
        return nearest(len(forms))
    with np.errstate(all="ignore"):
        sizes = _magnitudes(blocks, np.array(candidates), field)
    # The earlier candidates read better, so they are taken unless they are clearly worse.
    return next((point for point, size in zip(candidates, sizes) if size <= 2 * min(sizes)), center)


def _exact_center(blocks: Sequence[Block], field: Field) -> Array:
    """The Gaussian's centre where that is simple; else a symbolic or far one of the highest powers; else zero."""
    rows, features = blocks[0].rows[0], all_features(blocks)
    powers = np.concatenate([np.tile(block.basis.powers, len(block)) for block in blocks])
    center, shared = field.zeros(blocks[0].dim), field.zeros(blocks[0].dim)
    # A feature whose slope is symbolic has no centre where that slope is zero.
    ranked = [features[i] for i in np.argsort(-powers, kind="stable")[::-1] if not _atoms(features[i, 1:])]
    for point, forms in ((shared, ranked), (shared, rows), (center, rows)):
        for form in forms:
            if len(axes := coordinates_of(form)) == 1:
                point[axes[0]] = -form[0] / form[1 + axes[0]]
    if field.rounds:
        return shared

    def distance(point: Array, forms: Array) -> Any:
        offsets = forms[:, 0] + forms[:, 1:] @ point
        return math.inf if _atoms(offsets) else max(map(abs, offsets), default=0)

    for forms in (features, features[powers == powers.max(initial=0)]):
        near, far = distance(shared, forms), distance(center, forms)
        if near is not math.inf and (far is math.inf or far > 100 * (1 + near)):
            return shared
    # About one of several symbolic centres, the coefficients hold only the gaps between them.
    return shared if len(_atoms(features[:, 0])) > 1 else center


def _atoms(values: Array) -> set[Any]:
    return {atom for value in values if is_ratio(value) for atom in value.atoms()}


def _magnitudes(blocks: Sequence[Block], points: Array, field: Field) -> Array:
    """The sizes of the terms' values and slopes at each point, which is what rounding errors there scale with."""
    X, total = np.column_stack([field.ones(len(points)), points]), field.zeros(len(points))
    for block in blocks:
        z, coefficients = X @ block.features.mT, block.coefficients[:, None]
        lower, slopes = polynomials.differentiate(block.basis, coefficients, field)
        total += abs(polynomials.evaluate(block.basis, coefficients, z, field)).sum(axis=0)
        total += abs(polynomials.evaluate(lower, slopes, z[:, :, None], field)).sum(axis=(0, 2))
    return total


def separate_parts(block: Block) -> list[Block]:
    """One term as several, of which no two share a feature."""
    groups: list[set[int]] = []
    for monomial in block.basis.monomials:
        touched = [group for group in groups if not group.isdisjoint(monomial)]
        groups = [*(group for group in groups if group not in touched), set(monomial).union(*touched)]
    masks = [[set(m) <= group and bool(m) == bool(group) for m in block.basis.monomials] for group in groups]
    zero = 0 * block.coefficients
    return [
        part for mask in masks for part in tidy(replace(block, coefficients=np.where(mask, block.coefficients, zero)))
    ]


def quadratic_form(blocks: Sequence[Block], center: Array, field: Field) -> Array | None:
    """The symmetric ``V`` for which the terms sum to ``X' V X / 2`` with ``X = [1, x - center]``, if there is one."""
    form = field.zeros((1 + len(center),) * 2)
    for block in blocks:
        if not block.is_polynomial:
            return None
        plain = in_coordinates(block, np.tile(center, (len(block), 1)), np.arange(len(center)), field)
        if plain.basis.degree > 2:
            return None
        form[plain.basis.pairs] += (plain.coefficients * field.sqrt(plain.radicand)[:, None]).sum(axis=0)
    return form + form.T
