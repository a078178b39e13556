"""What the search and the sampler need to know of a policy's Gaussian terms beforehand."""

from dataclasses import dataclass

import numpy as np

from symlmg.algebra.numeric.bounds import heights, whitened
from symlmg.algebra.terms import Block
from symlmg.fields import Array

#: The least sine between a face's normal and those chosen before it.
INDEPENDENT = 0.1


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

    @classmethod
    def of(cls, block: Block, scale: Array) -> "Bumps":
        degree, rows = block.basis.degree, whitened(block)
        slopes, peaks = rows[..., -len(scale) :] @ scale, block.coefficients[:, 0]
        _, sharpness, directions = np.linalg.svd(slopes, full_matrices=False)
        size = heights(block)[0] if degree else abs(peaks)
        return cls(degree, rows, slopes, directions, sharpness, size, size if degree else np.maximum(-peaks, 0))

    def __getitem__(self, terms: Array | slice) -> "Bumps":
        parts = self.rows, self.slopes, self.directions, self.sharpness, self.size, self.depth
        return Bumps(self.degree, *(part[terms] for part in parts))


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
