"""Rectangular meshes, and multilinear interpolation on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ..algebra.evaluation import read_points
from ..errors import InputError, LimitError
from ..fields import FLOAT, Array
from ..fields.reading import read_count, read_float, read_vector
from ..models.records import Record

MOST_STATES = 20_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Mesh(Record):
    """The nodes on each axis, and each axis's period, which is zero where points are clamped to the ends."""

    axes: tuple[Array, ...]
    periods: Array

    @classmethod
    def read(cls, axes: Any, periodic: Any) -> "Mesh":
        if not hasattr(axes, "__len__") or not len(axes):
            raise InputError("axes must list one (low, high, count), or one array of nodes, for each state.")
        axes = [axes] if np.ndim(axes[0]) == 0 else list(axes)
        wraps = np.atleast_1d(periodic)
        wraps = np.flatnonzero(np.broadcast_to(wraps, len(axes))) if wraps.dtype == bool else wraps
        if not set(wraps.tolist()) <= set(range(len(axes))):
            raise InputError(f"periodic is {periodic}; list axes from 0 to {len(axes) - 1}.")
        ranges = [
            isinstance(axis, tuple | list) and len(axis) == 3 and (isinstance(axis, tuple) or type(axis[2]) is int)
            for axis in axes
        ]
        counts = [
            read_count(a[2], f"The count of axes[{i}]", least=2) if ranges[i] else np.size(a)
            for i, a in enumerate(axes)
        ]
        if (states := np.prod(counts, dtype=float)) > MOST_STATES:
            raise LimitError(f"The grid has {states:,.0f} states, too many for memory; the limit is {MOST_STATES:,}.")
        nodes, periods = [], np.zeros(len(axes))
        for i, axis in enumerate(axes):
            if ranges[i]:
                low, high = (read_float(end, f"An end of axes[{i}]") for end in axis[:2])
                periods[i] = (high - low) * (i in wraps)
                nodes.append(np.linspace(low, high, counts[i], endpoint=i not in wraps))
            elif i in wraps:
                raise InputError(
                    f"axes[{i}] is periodic; give it as (low, high, count), where high is the same as low."
                )
            else:
                nodes.append(FLOAT.array(read_vector(axis, f"axes[{i}]")))
            if counts[i] < 2 or (np.diff(nodes[i]) <= 0).any():
                raise InputError(f"axes[{i}] must rise through at least two nodes.")
        return cls(tuple(nodes), periods)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @cached_property
    def points(self) -> Array:
        points = np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1).reshape(-1, len(self.axes))
        points.flags.writeable = False
        return points

    def stencil(self, points: Array) -> tuple[Array, Array]:
        """For each point, the flat indices and the weights of the corners of its cell."""
        indices, weights = np.zeros((1, len(points)), np.int32), np.ones((1, len(points)))
        for nodes, period, x in zip(self.axes, self.periods, points.T):
            count = len(nodes)
            position = (x - nodes[0]) % period * (count / period) if period else np.interp(x, nodes, np.arange(count))
            low = np.minimum(np.nan_to_num(position).astype(np.int32), count - 1 if period else count - 2)
            share, high = position - low, np.where(low + 1 < count, low + 1, 0)
            indices = np.concatenate([indices * count + low, indices * count + high])
            weights = np.concatenate([weights * (1 - share), weights * share])
        return indices.T, weights.T

    def matrix(self, points: Array, shares: Array) -> Any:
        """Row ``i`` interpolates at ``points[i]`` (count, dim) and sums with ``shares[i]``."""
        indices, weights = self.stencil(points.reshape(-1, points.shape[-1]))
        weights = (weights * np.broadcast_to(shares, points.shape[:2]).reshape(-1, 1)).ravel()
        starts = np.arange(len(points) + 1, dtype=np.int32) * (len(weights) // len(points))
        rows = sparse.csr_array((weights, indices.ravel(), starts), shape=(len(points), len(self.points)))
        rows.sum_duplicates()
        rows.eliminate_zeros()
        return rows.copy()


@dataclass(frozen=True, eq=False, repr=False)
class GridFunction(Record):
    """``values`` at the nodes of a grid, in the grid's shape. Calling it interpolates."""

    mesh: Mesh
    values: Array

    def _shown(self) -> list[tuple[str, Any]]:
        return [("values", self.values)]

    def __call__(self, points: Any) -> Array:
        rows, shape = read_points(points, len(self.mesh.axes))
        result = np.empty(len(rows))
        for start in range(0, len(rows), 100_000):
            indices, weights = self.mesh.stencil(FLOAT.array(rows[start : start + 100_000]))
            result[start : start + 100_000] = (self.values.ravel()[indices] * weights).sum(axis=1)
        return result.reshape(shape)[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype, copy=copy)
