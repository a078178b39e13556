"""What the search and the sampler need to know of a policy's local terms beforehand."""

from dataclasses import dataclass

import numpy as np

from symlmg.algebra.numeric.bounds import heights, whitened
from symlmg.algebra.terms import Block
from symlmg.fields import FLOAT, Array

#: The least sine between a face's normal and those chosen before it.
INDEPENDENT = 0.1
#: The width that stands for a hard edge, in deviations of the passive policy.
NARROWEST = 0.01


@dataclass(frozen=True)
class Bumps:
    """Terms of one shape. Indexing it selects terms."""

    degree: int
    #: Whitened, in ``[1, x, u]``; and their slopes in ``v``.
    rows: Array
    slopes: Array
    #: Each term's principal directions in ``v``, as rows, and one over its width along them.
    directions: Array
    sharpness: Array
    #: Bounds on each term's size, and on how far it falls below zero.
    size: Array
    depth: Array

    #: Whether the rows are edges, beside which the term may be lowest, and not the middle of a Gaussian.
    is_edge: bool = False

    @classmethod
    def of(cls, degree: int, rows: Array, scale: Array, size: Array, depth: Array, is_edge: bool = False) -> "Bumps":
        slopes = rows[..., -len(scale) :] @ scale
        _, sharpness, directions = np.linalg.svd(slopes, full_matrices=False)
        return cls(degree, rows, slopes, directions, sharpness, size, depth, is_edge)

    def __getitem__(self, terms: Array | slice) -> "Bumps":
        parts = self.rows, self.slopes, self.directions, self.sharpness, self.size, self.depth
        rows, slopes, directions, sharpness, size, depth = (part[terms] for part in parts)
        return Bumps(self.degree, rows, slopes, directions, sharpness, size, depth, self.is_edge)


def bumps_of(block: Block, scale: Array) -> list[Bumps]:
    """The Gaussians of these terms, then each edge and interval of their bounded factors as a ridge."""
    if not block.is_local:
        return []
    degree, peaks = block.basis.degree, block.coefficients[:, 0]
    size = heights(block.bare)[0] if degree else abs(peaks)
    fall = size if block.is_signed else np.maximum(-peaks, 0)
    depth = fall if block.is_plain else size
    found = [Bumps.of(degree, whitened(block), scale, size, depth)] if block.rank else []
    for factor in (factor for factor in block.factors if factor.is_bounded):
        forms, widths = factor.edges(FLOAT)
        lengths = np.linalg.norm(forms[..., -len(scale) :] @ scale, axis=-1)
        rows = forms * FLOAT.reciprocal(np.maximum(widths, NARROWEST * lengths))[..., None]
        for k in range(rows.shape[1]):
            found.append(Bumps.of(1, rows[:, k : k + 1], scale, size, size * (not factor.oscillates), is_edge=True))
        for k, ends in factor.intervals().items():
            middle = factor.forms[:, k].copy()
            middle[:, 0] -= ends.mean(axis=1)
            spread = np.hypot(np.diff(ends)[:, 0] / 2, factor.widths(FLOAT)[:, k])
            rows = (middle * FLOAT.reciprocal(spread)[:, None])[:, None]
            found.append(Bumps.of(1, rows, scale, size, fall))
    return found


def face_normals(bumps: list[Bumps], m: int) -> Array | None:
    """Normals for boxes that lie along the narrow ridges, as rows, and their inverse; or None if the axes will do.

    A ridge at a slant would need boxes as small as its width all along it.
    """
    ridges = []
    for group in bumps:
        broadest = group.sharpness[:, -1:] if group.sharpness.shape[1] == m else 0
        narrow = (group.sharpness > np.maximum(1.5, 3 * broadest)) & (group.size[:, None] > 1e-6)
        ranks = narrow.sum(axis=1)
        for term, k in zip(*np.nonzero(narrow)):
            ridges.append(((ranks[term], not group.degree, -group.sharpness[term, k]), group.directions[term, k]))
    normals, rest = [], np.eye(m)

    def choose(normal: Array) -> None:
        across = rest @ normal
        if across @ across > INDEPENDENT**2:
            normals.append(normal)
            rest[:] -= np.outer(across, across / (across @ across))

    for _, direction in sorted(ridges, key=lambda ridge: ridge[0]):
        choose(direction)
    if all(np.count_nonzero(abs(normal) > 1e-12) == 1 for normal in normals):
        return None
    while len(normals) < m:
        choose(np.eye(m)[rest.diagonal().argmax()])
    return np.stack([normals, np.linalg.inv(normals)])
