"""Pieces of a line or a plane that no edge crosses: intervals, or trapezoids whose parallel sides are upright."""

from functools import cache
from typing import NamedTuple

import numpy as np

from symlmg.fields import FLOAT, Array


class Trapezoids(NamedTuple):
    """Each is the image of the cube ``|y| <= 1`` under a map that is linear in each coordinate."""

    #: The state that each belongs to.
    owns: Array
    #: (pieces, 2, m) or (pieces, 2, 2, m): one index for each axis, which says low or high.
    corners: Array

    @classmethod
    def between(cls, low: Array, high: Array) -> "Trapezoids":
        """One box for each state."""
        m = low.shape[1]
        corners = np.where(_signs(m) > 0, high[:, None], low[:, None])
        return cls(np.arange(len(low)), corners.reshape(len(low), *(2,) * m, m))

    @classmethod
    def joined(cls, parts: list["Trapezoids"]) -> "Trapezoids":
        return cls(*map(np.concatenate, zip(*parts)))

    def chosen(self, pieces: Array) -> "Trapezoids":
        return Trapezoids(self.owns[pieces], self.corners[pieces])

    @property
    def _listed(self) -> Array:
        m = self.corners.shape[-1]
        return self.corners.reshape(-1, 2**m, m)

    def _lengths(self, axis: int) -> Array:
        """How far each side that runs along an axis reaches on it."""
        return np.diff(self.corners[..., axis], axis=1 + axis).reshape(-1, 2 ** (self.corners.shape[-1] - 1))

    def parallelograms(self) -> tuple[Array, Array]:
        """The centres and the half sides, as columns, of a parallelogram around each."""
        corners, m = self._listed, self.corners.shape[-1]
        sides = np.tril(corners.mT @ _signs(m)) / 2**m
        for axis in range(m):
            sides[:, axis, axis] = self._lengths(axis).max(axis=1) / 2
        return corners.mean(axis=1), sides

    def mapped(self, nodes: Array) -> tuple[Array, Array]:
        """The images (pieces, count, m) of these ``nodes``, and the factor by which volumes grow there.

        The nodes are (count, m), or each piece has its own.
        """
        m, listed = nodes.shape[-1], self._listed
        weights = ((1 + nodes[..., None, :] * _signs(m)) / 2).prod(axis=-1)
        left, right = (self._lengths(m - 1)[:, end, None] for end in (0, -1))
        volumes = (left + (right - left) * (1 + nodes[..., 0]) / 2) * (self._lengths(0)[:, :1] / 4 if m == 2 else 0.5)
        return listed[:, :1] + weights @ (listed - listed[:, :1]), abs(volumes)

    def split(self, pieces: Array, axis: int, shares: Array | float = 0.5) -> "Trapezoids":
        """With each of these ``pieces`` in two, this share of the way along an axis."""
        low, high = np.moveaxis(self.corners[pieces], 1 + axis, 0)
        middle = low + shares * (high - low)
        halves = np.stack([low, middle], axis=1 + axis), np.stack([middle, high], axis=1 + axis)
        owns = np.concatenate([self.owns[~pieces], self.owns[pieces], self.owns[pieces]])
        return Trapezoids(owns, np.concatenate([self.corners[~pieces], *halves]))

    def halved(self, axes: Array) -> "Trapezoids":
        parts = [self.chosen(axes == axis) for axis in range(self.corners.shape[-1])]
        parts = [part.split(np.ones(len(part.owns), bool), axis) for axis, part in enumerate(parts)]
        return Trapezoids.joined(parts)

    def _levels(self, edge: Array) -> Array:
        """Its form (pieces, corners) at the corners, where rounding counts as zero."""
        offsets, terms = edge[self.owns, :1], self._listed * edge[self.owns, None, 1:]
        levels = offsets + terms.sum(axis=2)
        rounding = 64 * FLOAT.epsilon * (1 + abs(offsets) + abs(terms).sum(axis=2).max(axis=1, keepdims=True))
        return np.where(abs(levels) > rounding, levels, 0)

    def cut(self, edge: Array) -> "Trapezoids":
        """Along an ``edge``, which is one form in ``[1, v]`` for each state."""
        pieces, m = self, self.corners.shape[-1]
        # First upright, where the edge meets the bottom and the top. It then runs from side to side of what it crosses.
        for side in range(m):
            left, right = pieces._levels(edge)[:, side::m].T
            meets = left * right < 0
            pieces = pieces.split(meets, 0, _zero_between(left[meets], right[meets]).reshape(-1, *(1,) * m))
        if m == 1:
            return pieces
        levels = pieces._levels(edge).reshape(-1, 2, 2)
        crossed = levels.sum(axis=1).prod(axis=1) < 0
        return pieces.split(crossed, 1, _zero_between(levels[crossed, :, :1], levels[crossed, :, 1:]))


def _zero_between(first: Array, second: Array) -> Array:
    return (first * FLOAT.reciprocal(first - second)).clip(0, 1)


@cache
def _signs(m: int) -> Array:
    """The corners of the cube."""
    return 2.0 * np.indices((2,) * m).reshape(m, -1).T - 1
