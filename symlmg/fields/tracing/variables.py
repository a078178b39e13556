"""Python's variables across run-time control flow: a value that depends on the path taken passes through memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .buffers import Buffer, is_fixed, is_small
from .flow import Flow, Place
from .nodes import Node, is_scalar, kind_of

#: Stands for a variable that has no value, or none that all paths agree on.
MISSING = object()


def plain(value: Any) -> Any:
    """An array without axes becomes its number."""
    return value[()] if isinstance(value, np.ndarray | Buffer) and not value.ndim else value


def is_numeric(value: Any) -> bool:
    """Whether it is a number, or an array of a fixed shape."""
    return is_scalar(value) or (isinstance(value, np.ndarray | Buffer) and is_fixed(value.shape))


def kind_within(*values: Any) -> Any:
    """The narrowest kind for these numbers and arrays. Constant integers in an array of objects stand for floats."""
    kinds = []
    for value in values:
        if isinstance(value, Buffer):
            kinds.append(value.memory.kind)
        elif isinstance(value, np.ndarray) and value.dtype == object:
            kinds += [float if type(entry) is int else kind_of(entry) for entry in value.flat]
        else:
            kinds.append(kind_of(*np.ravel(value)))
    return kind_of(*(kind() for kind in kinds))


def rebuilt(example: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of the same class."""
    return tuple.__new__(type(example), items)


def contents(buffer: Buffer) -> Any:
    """What a variable's memory holds now."""
    return plain(np.asarray(buffer)) if is_small(buffer.shape) else replace(buffer, writable=False)


def snapshot(value: Any) -> Any:
    if isinstance(value, tuple):
        return rebuilt(value, map(snapshot, value))
    return plain(value.copy() if isinstance(value, np.ndarray) else value)


def arrays_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from arrays_in(value)
        elif isinstance(value, np.ndarray):
            yield value


class LoopVariables:
    """The variables that a loop assigns, and that had values before it."""

    def __init__(self, flow: Flow, values: dict[str, Any]) -> None:
        self.flow = flow
        self.buffers: list[Buffer] = []
        self.cells = {name: self._cell(name, value) for name, value in values.items()}

    def _cell(self, name: str, value: Any) -> Any:
        value = plain(value)
        if isinstance(value, tuple):
            return rebuilt(value, (self._cell(name, item) for item in value))
        if not is_numeric(value):
            return [value]
        self.buffers.append(Buffer.holding(self.flow, value, kind_within(value), name))
        return self.buffers[-1]

    def forbid(self, reason: str) -> None:
        for buffer in self.buffers:
            buffer.memory.fault = f"The variable {buffer.memory.name!r} {reason}."

    def read(self) -> dict[str, Any]:
        def content(cell: Any) -> Any:
            if isinstance(cell, tuple):
                return rebuilt(cell, map(content, cell))
            return cell[0] if isinstance(cell, list) else contents(cell)

        return {name: content(cell) for name, cell in self.cells.items()}

    def write(self, scope: dict[str, Any]) -> list[str]:
        """Store all at once. Returns the names of those that changed in a way that no memory can hold."""
        pairs: list[tuple[Buffer, Any]] = []
        lost = [name for name, cell in self.cells.items() if not _pair(cell, scope.get(name, MISSING), pairs)]
        own = {cell.memory for cell, _ in pairs}
        pairs = [(cell, value) for cell, value in pairs if not cell.is_same_view(value)]
        pairs = [(cell, v.copy() if isinstance(v, Buffer) and v.memory in own else v) for cell, v in pairs]
        for cell, value in pairs:
            cell[...] = value
        return lost


def _pair(cell: Any, value: Any, pairs: list[tuple[Buffer, Any]]) -> bool:
    """A name may be reused for something else, as long as its old value is then never read."""
    value = plain(value)
    if isinstance(cell, list):
        return cell[0] is value
    if isinstance(cell, tuple):
        items = value if isinstance(value, tuple) and len(value) == len(cell) else [MISSING] * len(cell)
        return sum(not _pair(part, item, pairs) for part, item in zip(cell, items)) == 0
    kind = cell.memory.kind
    if is_numeric(value) and np.shape(value) == cell.shape and kind_of(kind(), kind_within(value)()) is kind:
        pairs.append((cell, value))
    else:
        cell.memory.fault = (
            f"The variable {cell.memory.name!r} enters a loop as {kind.__name__} of shape {cell.shape}, and changes "
            "its kind or shape there. Start a float at 0.0."
        )
    return True


def merged(flow: Flow, name: str, places: Sequence[Place], values: Sequence[Any]) -> Any:
    """The value after paths meet, where each path ends at one of the places with one of the values."""
    first = values[0]
    if all(isinstance(value, tuple) for value in values) and len(set(map(len, values))) == 1:
        items = [merged(flow, name, places, column) for column in zip(*values)]
        return MISSING if any(item is MISSING for item in items) else rebuilt(first, items)
    if all(map(is_scalar, values)):
        if len(set(values)) == 1 and (type(first) is not Node or flow.is_visible(first)):
            return first
    elif all(isinstance(value, Buffer) and _alike(value, first) for value in values):
        offset, *shape = merged(flow, f"{name}_at", places, [(value.offset, *value.shape) for value in values])
        return replace(first, offset=offset, shape=tuple(shape))
    elif not all(is_numeric(value) and np.shape(value) == np.shape(first) for value in values):
        return first if all(value is first for value in values) else MISSING
    elif all(isinstance(value, np.ndarray) for value in values):
        return _merged_entries(flow, name, places, values)
    cell = Buffer.empty(flow, np.shape(first), kind_within(*values), name)
    for place, value in zip(places, values):
        with flow.reopened(place):
            cell[...] = value
    return contents(cell)


def _alike(one: Buffer, other: Any) -> bool:
    return isinstance(other, Buffer) and one.memory is other.memory and one.strides == other.strides


def _merged_entries(flow: Flow, name: str, places: Sequence[Place], arrays: Sequence[Any]) -> Any:
    """Entry by entry, so that zeros stay known."""
    if all(array.dtype != object and np.array_equal(array, arrays[0]) for array in arrays):
        return arrays[0]
    entries = np.empty(arrays[0].size, object)
    entries[:] = [merged(flow, name, places, column) for column in zip(*(array.flat for array in arrays))]
    return entries.reshape(arrays[0].shape)
