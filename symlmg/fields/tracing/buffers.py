"""Traced arrays that live in memory.

A buffer is a view, as a NumPy array is. Work on a small one reads it into an array of nodes, and so is unrolled. Work
on a large one becomes a loop in vector lanes, whose result is another buffer.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from symlmg.fields.base import Array, elementwise

from .flow import Flow, Storage, active_flow
from .nodes import Node, TraceError, convert, is_scalar, is_zero, kind_of

#: Work on more entries than this is a loop.
MOST_UNROLLED_ENTRIES = 100
#: So is a matrix product with more multiplications: of two buffers, and of operands that must first be stored.
MOST_UNROLLED_PRODUCTS = 125
MOST_UNROLLED_WITH_NODES = 700
#: A product is summed in registers, in tiles of this size.
TILE_ROWS, LANES = 4, 8


def contiguous_strides(shape: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_fixed(shape: tuple[Any, ...]) -> bool:
    return Node not in map(type, shape)


def is_small(shape: tuple[Any, ...]) -> bool:
    return is_fixed(shape) and math.prod(shape) <= MOST_UNROLLED_ENTRIES


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Any, Any, Any]:
    """The plain, the reflected and the in-place method."""

    def in_place(self: "Buffer", other: Any) -> "Buffer":
        self.fill(function, self, other)
        return self

    return (
        lambda self, other: mapped(function, self, other),
        lambda self, other: mapped(function, other, self),
        in_place,
    )


@dataclass(frozen=True, eq=False)
class Buffer:
    """The offset and the lengths may be traced integers. Strides are constants, and count entries."""

    flow: Flow
    memory: Storage
    offset: Any
    shape: tuple[Any, ...]
    strides: tuple[int, ...]
    writable: bool = True

    __array_priority__ = 100
    __add__, __radd__, __iadd__ = _operators(operator.add)
    __sub__, __rsub__, __isub__ = _operators(operator.sub)
    __mul__, __rmul__, __imul__ = _operators(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv)
    __and__, __rand__, __iand__ = _operators(operator.and_)
    __or__, __ror__, __ior__ = _operators(operator.or_)
    __pow__ = _operators(operator.pow)[0]
    __lt__, __gt__ = _operators(operator.lt)[:2]
    __le__, __ge__ = _operators(operator.le)[:2]

    @classmethod
    def empty(cls, flow: Flow, shape: int | tuple[int, ...], dtype: Any = float, name: str = "work") -> "Buffer":
        shape = shape if isinstance(shape, tuple) else (shape,)
        if not is_fixed(shape):
            raise TraceError("An array of run-time length cannot be made here; let the caller pass one in.")
        shape = tuple(map(int, shape))
        return cls(
            flow, flow.memory(name, dtype, math.prod(shape), scalar=not shape), 0, shape, contiguous_strides(shape)
        )

    @classmethod
    def holding(cls, flow: Flow, values: Any, dtype: Any = None, name: str = "work") -> "Buffer":
        """A contiguous copy."""
        if dtype is None:
            dtype = values.memory.dtype if isinstance(values, Buffer) else float
        buffer = cls.empty(flow, np.shape(values), dtype, name)
        buffer[...] = values
        return buffer

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(object)

    @property
    def T(self) -> "Buffer":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def mT(self) -> "Buffer":
        (*stack, rows, columns), (*outer, down, across) = self.shape, self.strides
        return replace(self, shape=(*stack, columns, rows), strides=(*outer, across, down))

    @property
    def is_contiguous(self) -> bool:
        wanted = contiguous_strides(self.shape) if is_fixed(self.shape[1:]) else None
        return wanted is not None and all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted))

    def is_same_view(self, other: Any) -> bool:
        return isinstance(other, Buffer) and all(
            getattr(self, part) == getattr(other, part) for part in ("memory", "offset", "shape", "strides")
        )

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
        if self.ndim != 2 or offset:
            return np.asarray(self).diagonal(offset, axis1, axis2)
        return replace(self, shape=(min(self.shape),), strides=(sum(self.strides),), writable=False)

    def reshape(self, *shape: Any, **_: Any) -> Any:
        source = self if self.is_contiguous else Buffer.holding(self.flow, self)
        fixed = np.empty(self.shape, bool).reshape(*shape).shape
        return replace(source, shape=fixed, strides=contiguous_strides(fixed))

    def ravel(self, *_: Any, **__: Any) -> Any:
        return self.reshape(-1)

    def copy(self) -> Any:
        return np.asarray(self) if is_small(self.shape) else Buffer.holding(self.flow, self)

    def sum(self, axis: Any = None, **options: Any) -> Any:
        if is_small(self.shape) or options.get("keepdims") or (axis is not None and self.ndim != 2):
            return np.asarray(self).sum(axis, **options)
        if axis is not None:
            return (self if axis % 2 else self.T) @ Buffer.holding(self.flow, np.broadcast_to(1.0, self.shape[axis]))
        total = Buffer.holding(self.flow, 0.0, name="total")
        with self.flow.counting("i", 0, self.shape[0]) as i:
            total[()] += self[i] if self.ndim == 1 else self[i].sum()
        return total[()]

    def __getattr__(self, name: str) -> Any:
        """Any other method of arrays that changes nothing works on the entries."""
        if name.startswith("_") or name in ("sort", "put") or name not in vars(np.ndarray):
            raise AttributeError(name)
        entries = np.asarray(self)
        entries.flags.writeable = False
        return getattr(entries, name)

    def __len__(self) -> int:
        if type(self.shape[0]) is Node:
            raise TraceError("This length is known only at run time; make the function that asks for it @staged.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __neg__(self) -> Any:
        return mapped(operator.neg, self)

    def __abs__(self) -> Any:
        return mapped(abs, self)

    def __invert__(self) -> Any:
        return mapped(operator.invert, self)

    def __matmul__(self, other: Any) -> Any:
        return product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return product(other, self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self._read(self._offsets())

    def _offsets(self) -> Array:
        if not is_fixed(self.shape):
            raise TraceError("An array of run-time length cannot be read whole; loop over it.")
        return np.tensordot(np.array(self.strides, int), np.indices(self.shape), 1)

    def _read(self, offsets: Array) -> Array:
        return elementwise(lambda offset: self.flow.read(self.memory, self.offset + offset), offsets)

    def _write(self, offsets: Array, values: Any) -> None:
        if not self.writable:
            raise TraceError(f"The array {self.memory.name!r} is a read-only copy here; store into a field.buffer.")
        for offset, value in zip(offsets.flat, np.broadcast_to(np.asarray(values, object), offsets.shape).flat):
            self.flow.store(self.memory, self.offset + int(offset), value)

    def _view(self, key: tuple[Any, ...]) -> "Buffer":
        used = sum(item is not None and item is not ... for item in key)
        if used > self.ndim:
            raise IndexError(f"{used} indices are too many for {self.ndim} axes")
        gap = next((i for i, item in enumerate(key) if item is ...), len(key))
        key = (*key[:gap], *[slice(None)] * (self.ndim - used), *key[gap + 1 :])
        axes, offset, kept = zip(self.shape, self.strides), self.offset, []
        for item in key:
            length, stride = (1, 0) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                start, count, step = _sliced(item or slice(None), length)
                kept.append((count, stride * step))
            else:
                start = _position(item, length)
            offset = offset + start * stride
        return replace(self, offset=offset, shape=tuple(n for n, _ in kept), strides=tuple(s for _, s in kept))

    def __getitem__(self, key: Any) -> Any:
        key = _unwrapped(key)
        if not _is_basic(key):
            return self._read(self._offsets()[key])
        view = self._view(key)
        return view if view.ndim else self.flow.read(self.memory, view.offset)

    def __setitem__(self, key: Any, values: Any) -> None:
        key = _unwrapped(key)
        if not _is_basic(key):
            self._write(self._offsets()[key], values)
        elif not (view := self._view(key)).is_same_view(values):
            view.fill(lambda value: value, values)

    def fill(self, function: Callable[..., Any], *operands: Any) -> None:
        """Store ``function`` of the broadcast operands' entries."""
        operands = tuple(_compacted(operand) for operand in operands)
        if not self.ndim and self.writable and all(map(is_scalar, operands)):
            return self.flow.store(self.memory, self.offset, function(*operands))
        is_spill = len(operands) == 1 and isinstance(operands[0], np.ndarray) and operands[0].size == self.size
        if is_spill or (is_fixed(self.shape) and self.size <= 2 * LANES):
            return self._spill(np.broadcast_to(elementwise(function, *operands), self.shape))
        sources = [self._source(operand) for operand in operands]
        self._fill_by_loops(function, sources)

    def _spill(self, entries: Array) -> None:
        """Entry by entry, but for many zeros, which take one loop."""
        written = ~elementwise(is_zero, entries).astype(bool)
        if entries.size - written.sum() <= 4 * LANES:
            return self._write(self._offsets(), entries)
        self[...] = 0
        self._write(self._offsets()[written], entries[written])

    def _source(self, operand: Any) -> Any:
        """An operand as a scalar, or a view of this shape that filling leaves alone."""
        if is_scalar(operand):
            return operand
        overlaps = isinstance(operand, Buffer) and operand.memory is self.memory and not self.is_same_view(operand)
        if overlaps or not isinstance(operand, Buffer):
            operand = Buffer.holding(self.flow, operand, None if overlaps else kind_of(*operand.flat))
        operand = operand[(None,) * (self.ndim - operand.ndim)]
        for have, wanted in zip(operand.shape, self.shape, strict=True):
            if is_fixed((have, wanted)) and have not in (1, wanted):
                raise ValueError(f"could not broadcast the shape {operand.shape} to {self.shape}")
        strides = tuple(0 if length == 1 else stride for length, stride in zip(operand.shape, operand.strides))
        return replace(operand, shape=self.shape, strides=strides)

    def _fill_by_loops(self, function: Callable[..., Any], sources: list[Any]) -> None:
        views = [self, *(source for source in sources if isinstance(source, Buffer))]
        if self.ndim > 1 and all(view.is_contiguous for view in views):
            self, *sources = (
                replace(part, shape=(self.size,), strides=(1,)) if isinstance(part, Buffer) else part
                for part in (self, *sources)
            )
        with self.flow.counting("i", 0, self.shape[0], lanes=LANES if self.ndim == 1 else 1) as i:
            parts = [source[i] if isinstance(source, Buffer) else source for source in sources]
            if self.ndim == 1:
                self[i] = function(*parts)
            else:
                self[i]._fill_by_loops(function, parts)


def _unwrapped(key: Any) -> tuple[Any, ...]:
    items = key if isinstance(key, tuple) else (key,)
    return tuple(item[()] if isinstance(item, np.ndarray) and not item.ndim else item for item in items)


def _is_basic(key: tuple[Any, ...]) -> bool:
    return all(item is None or item is ... or isinstance(item, slice) or is_scalar(item) for item in key)


def _position(index: Any, length: Any) -> Any:
    if kind_of(index) is float:
        raise TraceError("An index must be an integer.")
    if type(index) is Node:
        return convert(index, int)
    if type(length) is not Node and not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for an axis of size {length}")
    return int(index) if index >= 0 else length + int(index)


def _sliced(item: slice, length: Any) -> tuple[Any, Any, int]:
    """The start, the count and the step. Traced bounds are not clipped."""
    if is_fixed((item.start, item.stop, length)):
        chosen = range(length)[item]
        return chosen.start, len(chosen), chosen.step
    if item.step not in (None, 1):
        raise TraceError("A slice with run-time bounds must have the step 1.")
    start, stop = (
        default if bound is None else bound if type(bound) is Node or bound >= 0 else length + bound
        for bound, default in ((item.start, 0), (item.stop, length))
    )
    return start, stop - start, 1


def _compacted(operand: Any) -> Any:
    """An array whose entries are all the same becomes a scalar."""
    if isinstance(operand, Buffer):
        return operand if operand.ndim else operand[()]
    if is_scalar(operand):
        return operand
    entries = np.asarray(operand, object)
    return entries.flat[0] if len(set(entries.flat)) == 1 else entries


def mapped(function: Callable[..., Any], *operands: Any) -> Any:
    """A scalar function across broadcast arrays and buffers."""
    buffer = next((operand for operand in operands if isinstance(operand, Buffer)), None)
    if buffer is None:
        return elementwise(function, *operands)
    shapes = [np.shape(operand) for operand in operands]
    if not all(map(is_fixed, shapes)):
        raise TraceError("Arithmetic on arrays of run-time length must be in place, or written as a loop.")
    shape = np.broadcast_shapes(*shapes)
    if is_small(shape) or not buffer.flow.takes_statements:
        entries = elementwise(function, *operands)
        return entries if shape else entries[()]
    firsts = [operand if is_scalar(operand) else operand[(0,) * np.ndim(operand)] for operand in operands]
    is_condition = type(first := function(*firsts)) is Node and first.kind is bool
    result = Buffer.empty(buffer.flow, shape, bool if is_condition else float)
    result.fill(function, *operands)
    return result


def _is_worth_a_loop(flow: Flow, left: Any, right: Any) -> bool:
    """Products with known zeros cost nothing when unrolled, so they are not counted."""
    if not flow.takes_statements or max(left.ndim, right.ndim) > 2:
        return False
    if isinstance(left, Buffer) and isinstance(right, Buffer):
        return left.size * right.size > MOST_UNROLLED_PRODUCTS * max(right.shape[0], 1)
    if any(type(entry) is Node and entry.graph is not flow for side in (left, right) for entry in _entries(side)):
        return False
    nonzero = [np.ones(side.shape) if isinstance(side, Buffer) else (side != 0).astype(float) for side in (left, right)]
    is_stored = any(isinstance(side, Buffer) and not is_small(side.shape) for side in (left, right))
    return np.sum(nonzero[0] @ nonzero[1]) > (2 * MOST_UNROLLED_PRODUCTS if is_stored else MOST_UNROLLED_WITH_NODES)


def _entries(side: Any) -> Any:
    return () if isinstance(side, Buffer) else side.flat


def product(left: Any, right: Any) -> Any:
    """``left @ right``, as loops if it is large."""
    flow = active_flow()
    if flow is None or not is_fixed((*left.shape, *right.shape)):
        return np.asarray(left) @ np.asarray(right)
    if left.ndim == right.ndim == 1 and _are_runs(left, right) and not flow.lanes and len(left) == len(right) >= 4:
        return flow.pinned("inner", left.offset, right.offset, data=(left.memory, right.memory, len(left), flow.epoch))
    traced = any(isinstance(side, Buffer) or Node in map(type, side.flat) for side in (left, right))
    if not (traced and _is_worth_a_loop(flow, left, right)):
        return np.asarray(left) @ np.asarray(right)
    if left.shape[-1] != right.shape[0]:
        raise ValueError(f"the shapes {left.shape} and {right.shape} do not match in a matrix product")
    left, right = (side if isinstance(side, Buffer) else Buffer.holding(flow, side) for side in (left, right))
    if right.ndim == 1 and left.strides[-1] == 1 and left.ndim == 2:
        right = right if right.is_contiguous else Buffer.holding(flow, right)
        result = Buffer.empty(flow, len(left), name="product")
        with flow.counting("i", 0, len(left)) as i:
            result[i] = left[i] @ right
        return result
    if right.ndim == 1:
        left, right = right, left.T
    result = _tiled_product(left[None] if left.ndim == 1 else left, right[:, None] if right.ndim == 1 else right)
    return result[0 if left.ndim == 1 else slice(None), 0 if right.ndim == 1 else slice(None)]


def _are_runs(*sides: Any) -> bool:
    return all(isinstance(side, Buffer) and side.strides == (1,) and side.memory.kind is float for side in sides)


def _tiled_product(left: Buffer, right: Buffer) -> Buffer:
    flow, (rows, inner), columns = left.flow, left.shape, right.shape[1]
    if right.strides[1] != 1:
        right = Buffer.holding(flow, right)
    result = Buffer.empty(flow, (rows, columns), name="product")

    def tile(first: Any, height: int) -> None:
        with flow.counting("j", 0, columns, lanes=LANES) as j:
            sums = Buffer.holding(flow, np.zeros(height), name="sums")
            with flow.counting("k", 0, inner) as k:
                sums[...] = sums + left[first : first + height, k] * right[k, j]
            result[first : first + height, j] = sums

    # A last tile of one row would wait on its own sums, so it joins the one before.
    rest = rows if rows <= TILE_ROWS + 1 else rows % TILE_ROWS + TILE_ROWS * (rows % TILE_ROWS == 1)
    if rows > rest:
        with flow.counting("i", 0, rows - rest, TILE_ROWS) as i:
            tile(i, TILE_ROWS)
    if rest:
        tile(rows - rest, rest)
    return result
