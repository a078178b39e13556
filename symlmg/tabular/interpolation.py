"""Rectangular meshes, and multilinear interpolation on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from symlmg.errors import InputError, LimitError
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.points import read_points
from symlmg.inputs.reading import read_array, read_count, read_float, read_floats, read_vector
from symlmg.inputs.types import Numbers
from symlmg.models.records import Record

from .factored import check_entries

MOST_STATES = 20_000_000
#: Corners of cells handled at a time.
CHUNK = 400_000
#: A count below this might as well be a last node.
FEW_NODES = 10


def _is_range(axis: Any, name: str) -> bool:
    """Whether this is ``(low, high, count)``. A list of three numbers is one only if it ends in a count."""
    if not isinstance(axis, tuple | list) or len(axis) != 3:
        return False
    if isinstance(axis, tuple):
        return True
    if not isinstance(axis[2], int | np.integer) or axis[2] < 2:
        return False
    if axis[2] < FEW_NODES and (np.diff(read_floats(axis, name)) > 0).all():
        raise InputError(
            f"{name} is {axis}, which may be (low, high, count) or three nodes. Give a tuple for the first, and a "
            "NumPy array for the second."
        )
    return True


def _count(axis: Any, name: str) -> int:
    return (
        read_count(axis[2], f"The count of {name}", least=2) if _is_range(axis, name) else read_array(axis, name).size
    )


def _read_axis(axis: Any, name: str, *, wraps: bool) -> tuple[Array, float]:
    """The nodes and the period."""
    if _is_range(axis, name):
        low, high = (read_float(end, f"An end of {name}") for end in axis[:2])
        nodes = np.linspace(low, high, _count(axis, name), endpoint=not wraps)
        period = high - low if wraps else 0.0
    elif wraps:
        raise InputError(f"{name} is periodic; give it as (low, high, count), where high is the same as low.")
    else:
        nodes, period = read_vector(read_floats(axis, name), name), 0.0
    if len(np.unique(nodes)) < 2:
        raise InputError(f"{name} must have at least two different nodes.")
    return nodes, period


@dataclass(frozen=True, eq=False, repr=False)
class Mesh(Record):
    """The nodes on each axis, and each axis's period, which is zero where points are clamped to the ends."""

    axes: tuple[Array, ...]
    periods: Array

    @classmethod
    def read(cls, axes: Any, periodic: Any) -> "Mesh":
        if (
            not isinstance(axes, Sequence | np.ndarray)
            or isinstance(axes, str)
            or not np.iterable(axes)
            or not len(axes)
        ):
            raise InputError("axes must list one (low, high, count), or one array of nodes, for each state.")
        axes = [axes] if np.ndim(axes[0]) == 0 else list(axes)
        wraps = np.atleast_1d(read_array(sorted(periodic) if isinstance(periodic, set) else periodic, "periodic"))
        wraps = wraps != 0 if np.asarray(periodic).dtype == bool else wraps
        if wraps.dtype == bool and wraps.shape in ((1,), (len(axes),)):
            wraps = np.flatnonzero(np.broadcast_to(wraps, len(axes)))
        if wraps.dtype == bool or wraps.ndim > 1 or not all(axis in range(len(axes)) for axis in wraps.tolist()):
            raise InputError(f"periodic is {periodic}; list axes from 0 to {len(axes) - 1}.")
        if len(set(wraps.tolist())) < len(wraps):
            raise InputError(f"periodic is {periodic}; list each axis once, or give True or False for every axis.")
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

    @cached_property
    def rising(self) -> list[tuple[Array, Array]]:
        """For each axis, its different nodes in rising order, and where each first stands."""
        return [np.unique(nodes, return_index=True) for nodes in self.axes]

    def padded(self, reaches: Array, most: int) -> "Mesh":
        """With more nodes up to these distances past the ends of each axis that does not wrap."""
        axes = []
        for nodes, (rising, _), period, reach in zip(self.axes, self.rising, self.periods, reaches):
            count = 0 if period else min(math.ceil(reach / min(np.diff(rising)[[0, -1]])), most)
            beyond = np.linspace(0, reach, count + 1)[1:]
            axes.append(np.concatenate([rising[0] - beyond[::-1], nodes, rising[-1] + beyond]))
        return Mesh(tuple(axes), self.periods)

    @cached_property
    def _rounding(self) -> list[float]:
        """For each axis, the share of a cell by which rounding may move a point."""
        return [min(16 * FLOAT.epsilon * abs(x).max() / np.diff(x).min(), 1e-9) for x, _ in self.rising]

    def _cells(self, axis: int, x: Array) -> tuple[Array, Array, Array]:
        """The indices of the nodes on either side of each number, and the share of the way between them."""
        if period := self.periods[axis]:
            count = len(self.axes[axis])
            position = (x - self.axes[axis][0]) % period * (count / period)
            low = np.minimum(np.nan_to_num(position).astype(np.int32), count - 1)
            return low, np.where(low + 1 < count, low + 1, 0), position - low
        nodes, places = self.rising[axis]
        position = np.interp(x, nodes, np.arange(len(nodes)))
        low = np.minimum(np.nan_to_num(position).astype(np.int32), len(nodes) - 2)
        if (np.diff(places) == 1).all():
            return low, low + 1, position - low
        return places[low].astype(np.int32), places[low + 1].astype(np.int32), position - low

    def stencil(self, points: Array) -> tuple[Array, Array]:
        """For each point, the flat indices and the weights of the corners of its cell."""
        indices, weights = np.zeros((1, len(points)), np.int32), np.ones((1, len(points)))
        for axis, count in enumerate(self.shape):
            low, high, share = self._cells(axis, points[:, axis])
            # A point that is a node but for rounding must take nothing from a huge value at the next one.
            share[share < self._rounding[axis]], share[share > 1 - self._rounding[axis]] = 0, 1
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

    def __call__(self, points: Numbers) -> Array:
        """Values (...) at points (..., n)."""
        rows, shape = read_points(points, len(self.mesh.axes))
        require_numbers("A function on a Grid", rows)
        result = np.empty(len(rows))
        size = 1 + CHUNK // 2 ** len(self.mesh.axes)
        for start in range(0, len(rows), size):
            result[start : start + size] = self.mesh.interpolate(self.values.ravel(), rows[start : start + size])
        return result.reshape(shape)[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype, copy=copy)
