"""Rectangular meshes, and multilinear interpolation on them."""

import math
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
from .factored import check_entries

MOST_STATES = 20_000_000
#: Corners of cells handled at a time.
CHUNK = 400_000


def _is_range(axis: Any) -> bool:
    """Whether this is ``(low, high, count)``. A list of three numbers is one only if it ends in an integer."""
    return isinstance(axis, tuple | list) and len(axis) == 3 and (isinstance(axis, tuple) or type(axis[2]) is int)


def _count(axis: Any, name: str) -> int:
    return read_count(axis[2], f"The count of {name}", least=2) if _is_range(axis) else np.size(axis)


def _read_axis(axis: Any, name: str, *, wraps: bool) -> tuple[Array, float]:
    """The nodes and the period."""
    if _is_range(axis):
        low, high = (read_float(end, f"An end of {name}") for end in axis[:2])
        nodes, period = np.linspace(low, high, _count(axis, name), endpoint=not wraps), high - low if wraps else 0.0
    elif wraps:
        raise InputError(f"{name} is periodic; give it as (low, high, count), where high is the same as low.")
    else:
        nodes, period = FLOAT.array(read_vector(axis, name)), 0.0
    if len(nodes) < 2 or (np.diff(nodes) <= 0).any():
        raise InputError(f"{name} must rise through at least two nodes.")
    return nodes, period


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
        counts = [_count(axis, f"axes[{i}]") for i, axis in enumerate(axes)]
        if (states := np.prod(counts, dtype=float)) > MOST_STATES:
            raise LimitError(f"The grid has {states:,.0f} states, too many for memory; the limit is {MOST_STATES:,}.")
        nodes, periods = zip(*(_read_axis(axis, f"axes[{i}]", wraps=i in wraps) for i, axis in enumerate(axes)))
        return cls(nodes, np.array(periods))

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

    def interpolate(self, table: Array, points: Array) -> Array:
        """A table with a row for each node, at these points. A corner with no weight may hold infinity."""
        indices, weights = self.stencil(FLOAT.array(points))
        weights = weights.reshape(weights.shape + (1,) * (table.ndim - 1))
        return (np.where(weights != 0, table[indices], 0) * weights).sum(axis=1)

    def matrix(self, points: Array, shares: Array) -> Any:
        """Row ``i`` interpolates at ``points[i]`` (count, dim) and sums with ``shares[i]``."""
        indices, weights = self.stencil(points.reshape(-1, points.shape[-1]))
        weights = (weights * np.broadcast_to(shares, points.shape[:2]).reshape(-1, 1)).ravel()
        starts = np.arange(len(points) + 1, dtype=np.int32) * (len(weights) // len(points))
        rows = sparse.csr_array((weights, indices.ravel(), starts), shape=(len(points), len(self.points)))
        rows.sum_duplicates()
        rows.eliminate_zeros()
        return rows.copy()

    def shifts(self, offsets: Array, chances: Array) -> Any:
        """The transitions from each node by one of the ``offsets`` (count, dim), which have these chances."""
        moving = np.flatnonzero(offsets.any(axis=0))
        first, end = moving[0], moving[-1] + 1
        # Along the other axes nothing changes, so the matrix is a Kronecker product with identities.
        inner = Mesh(self.axes[first:end], self.periods[first:end])
        check_entries(len(self.points) * len(offsets) * 2 ** len(moving))
        pieces = np.array_split(inner.points, 1 + len(inner.points) * len(offsets) * 2 ** len(inner.axes) // CHUNK)
        core = sparse.vstack([inner.matrix(piece[:, None] + offsets[:, first:end], chances) for piece in pieces])
        before, after = (sparse.eye_array(math.prod(part)) for part in (self.shape[:first], self.shape[end:]))
        return sparse.kron(before, sparse.kron(core, after, format="coo"), format="csr")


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
        size = 1 + CHUNK // 2 ** len(self.mesh.axes)
        for start in range(0, len(rows), size):
            result[start : start + size] = self.mesh.interpolate(self.values.ravel(), rows[start : start + size])
        return result.reshape(shape)[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype, copy=copy)
