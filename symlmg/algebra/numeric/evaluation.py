"""Evaluating terms on float points: through NumPy at first, and compiled once that repays the wait."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from symlmg.algebra.terms import Block, Blocks, derivatives
from symlmg.codegen import compiler, threads
from symlmg.codegen.kernel import spelled
from symlmg.fields import FLOAT, Array, Field
from symlmg.inputs.points import read_points

from .projections import Projected, SharedLayout, projected
from .term_tables import Layout, flat_size, sum_runner

Orders = tuple[int, ...]

#: Numbers in each temporary array of the NumPy path, and points converted at a time for a kernel.
CHUNK = 60_000
#: A table with more numbers is packed piece by piece on each call, so that terms are not held twice.
LARGEST_KEPT_TABLE = 2_500_000
#: With fewer points than this, lanes take different terms instead of different points.
FEW_POINTS = 6
TERM_LANES = 8
#: After this many points, it pays to look for projections that the terms share.
MANY_POINTS = 20_000

_NOTHING = np.empty(0)
_kernels: dict[tuple[Any, ...], Any] = {}


def accumulate(block: Block, points: Array, orders: Orders, out: Array, field: Field) -> None:
    """Add the derivatives of these orders, laid end to end, to the rows of ``out``, through NumPy."""
    load = max(len(block.basis), 1 + block.dim, block.rank) * max(1, block.basis.count) ** (max(orders) > 0)
    pairs = max(1, CHUNK // max(load, block.dim ** max(orders)))
    terms = min(len(block), pairs)
    step = pairs // terms
    with np.errstate(all="ignore"):
        for first in range(0, len(block), terms):
            piece = block if terms == len(block) else block[first : first + terms]
            for start in range(0, len(points), step):
                chunk = field.array(points[start : start + step])
                found = derivatives(piece, chunk, max(orders), field)
                sums = [found[order].sum(axis=0).reshape(len(chunk), -1) for order in orders]
                out[start : start + step] += np.concatenate(sums, axis=1)


def _compiled(layout: Layout | SharedLayout, orders: Orders, lanes: int, few: bool) -> Any:
    from symlmg.codegen.llvm import kernels

    routine = layout.routine(orders)
    return kernels.over_rows(routine, lanes) if few else kernels.over_points(routine, lanes)


class _Table:
    """One block, with its packed forms."""

    def __init__(self, block: Block, layout: Layout) -> None:
        self.block, self.layout = block, layout
        self.kept = len(block) * self.layout.width <= LARGEST_KEPT_TABLE
        self.runners: dict[Orders, Callable[[Array], Array]] = {}
        self.points_seen = 0

    @cached_property
    def rows(self) -> Array:
        return np.ascontiguousarray(self.layout.pack(self.block))

    @cached_property
    def tiles(self) -> Array:
        return self.layout.tiles(self.block, TERM_LANES)

    @cached_property
    def projected(self) -> Projected | None:
        return projected(self.block) if self.kept else None

    def operations(self, orders: Orders) -> int:
        """About how many operations one term takes at one point."""
        order, dim = max(orders), self.block.dim
        factors = sum(factor.operations for factor in self.block.factors)
        return 20 + self.layout.width * (1, 2, 4 + self.block.basis.degree * dim // 2)[order] + dim**order + factors

    def kernel(self, layout: Layout | SharedLayout, orders: Orders, points: int, eager: bool) -> Any:
        """The compiled kernel for this many points, or None while NumPy should serve."""
        few = points < FEW_POINTS
        key = (layout, orders, few)
        if _kernels.get(key) is None:
            operations = self.operations(orders)
            # NumPy pays for each operation of a factor even at one point.
            factors = sum(factor.operations for factor in self.block.factors)
            overhead, length = 1e-4 + 1e-6 * factors, 2 * operations - factors
            seconds = np.inf if eager else overhead + 1.5e-9 * operations * len(self.block) * (points + 1)
            lanes = TERM_LANES if few else 32 if operations < 300 else 16 if operations < 1000 else 8
            build = partial(_compiled, layout, orders, lanes, few)
            _kernels[key] = compiler.machine_code((spelled(layout), orders, lanes, few), seconds, build, length)
        return _kernels[key]

    def add(self, points: Array, orders: Orders, out: Array, eager: bool) -> None:
        self.points_seen += len(points)
        shared = self.projected if len(points) >= FEW_POINTS and self.points_seen >= MANY_POINTS else None
        if shared and (kernel := self.kernel(shared.layout, orders, len(points), eager)):
            return self.over_points(kernel, shared.arguments, points, orders, out)
        # While the kernel for projections is being made, no second one is begun.
        kernel = (
            _kernels.get((self.layout, orders, False))
            if shared
            else self.kernel(self.layout, orders, len(points), eager)
        )
        if kernel is None:
            self.through_numpy(points, orders, out)
        elif self.kept:
            self.run(kernel, points, orders, out)
        else:
            size = 1 + 4 * CHUNK // self.layout.width
            for start in range(0, len(self.block), size):
                _Table(self.block[start : start + size], self.layout).run(kernel, points, orders, out)

    def through_numpy(self, points: Array, orders: Orders, out: Array) -> None:
        """Matrix products multiply infinity by zeros that a kernel skips, so such points follow the kernel's trace."""
        found = np.zeros(out.shape)
        accumulate(self.block, points, orders, found, FLOAT)
        with np.errstate(all="ignore"):
            if not np.isfinite(found).all():
                odd = ~np.isfinite(found).all(axis=1)
                if orders not in self.runners:
                    self.runners[orders] = sum_runner(self.block, self.layout, orders)
                found[odd] = self.runners[orders](FLOAT.array(points[odd]))
            out += found

    def run(self, kernel: Any, points: Array, orders: Orders, out: Array) -> None:
        if len(points) < FEW_POINTS:
            for point, row in zip(np.array(points, float, order="C"), out):
                kernel(point, row, self.tiles)
        else:
            self.over_points(kernel, (len(self.rows), self.rows), points, orders, out)

    def over_points(self, kernel: Any, tables: tuple[Any, ...], points: Array, orders: Orders, out: Array) -> None:
        def work(first: int, end: int) -> None:
            for start in range(first, end, CHUNK):
                stop = min(start + CHUNK, end)
                kernel(np.ascontiguousarray(points[start:stop], float), out[start:stop], *tables)

        seconds = len(points) * (2e-9 + 2e-11 * self.operations(orders) * len(self.block))
        threads.in_pieces(work, len(points), seconds, multiple=32)


class Evaluator:
    """Float terms, ready to be called. An ``eager`` one compiles at its first call."""

    def __init__(self, blocks: Blocks, dim: int, *, eager: bool = False) -> None:
        self.tables = [_Table(block, Layout.of(block)) for block in blocks]
        self.dim, self.eager = dim, eager
        self.point_shape = (dim,)
        #: For each set of orders whose kernels are compiled, what to call for one point.
        self.direct: dict[Orders, list[tuple[Callable[..., float], Array]]] = {}

    def value(self, points: Any) -> Any:
        direct = self.direct.get((0,))
        if direct is None or (point := self.single(points)) is None:
            return self.derivatives(points, (0,))[0]
        total = 0.0
        for kernel, tiles in direct:
            total += kernel(point, _NOTHING, tiles)
        return np.float64(total) if total == total else self.derivatives(points, (0,))[0]

    def single(self, points: Any) -> Array | None:
        """``points`` as a kernel takes it, if that is plainly one point."""
        if type(points) is not np.ndarray:
            if type(points) not in (list, tuple) or len(points) != self.dim or set(map(type, points)) != {float}:
                return np.array([points]) if isinstance(points, float) and self.dim == 1 else None
            return np.array(points)
        if points.shape == self.point_shape and points.dtype == _NOTHING.dtype:
            return points.copy()
        return None

    def derivatives(self, points: Any, orders: Orders) -> list[Any]:
        width = flat_size(self.dim, orders)
        if (direct := self.direct.get(orders)) is not None and (point := self.single(points)) is not None:
            out = np.zeros(width)
            for kernel, tiles in direct:
                kernel(point, out, tiles)
            if not math.isnan(sum(out.tolist())):
                return split(out, (), self.dim, orders)
        rows, shape = read_points(points, self.dim)
        out = np.zeros((len(rows), width))
        for table in self.tables if len(rows) else ():
            table.add(rows, orders, out, self.eager)
        if len(rows) < FEW_POINTS and math.isnan(sum(out.ravel().tolist())):
            # The zero terms that fill a tile turn an infinite value into NaN.
            out[:] = 0
            for table in self.tables:
                table.through_numpy(rows, orders, out)
        if len(rows) == 1 and all(t.kept and _kernels.get((t.layout, orders, True)) for t in self.tables):
            self.direct[orders] = [(_kernels[t.layout, orders, True], t.tiles) for t in self.tables]
        return split(out, shape, self.dim, orders)


def split(out: Array, shape: tuple[int, ...], dim: int, orders: Orders) -> list[Any]:
    """Derivatives that were laid end to end, each in its own shape."""
    parts, start = [], 0
    for order in orders:
        parts.append(out[..., start : start + dim**order].reshape(shape + (dim,) * order)[()])
        start += dim**order
    return parts
