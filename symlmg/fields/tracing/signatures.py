"""What a procedure's arguments and results are like, which is all that its code may depend on."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .buffers import Buffer, contiguous_strides
from .flow import Call, Flow, Storage
from .nodes import Node, convert, is_scalar, kind_of
from .variables import contents, is_numeric, kind_within, plain, rebuilt


class Number(NamedTuple):
    kind: Any


class Numbers(NamedTuple):
    """An array. A length of None is known only at run time."""

    dtype: str
    shape: tuple[int | None, ...]
    strides: tuple[int, ...]
    writable: bool = True

    @classmethod
    def contiguous(cls, dtype: Any, shape: tuple[Any, ...]) -> "Numbers":
        return cls(np.dtype(dtype).name, shape, contiguous_strides(shape))


class Group(NamedTuple):
    """A tuple of this class."""

    container: Any
    items: tuple[Any, ...]

    def names(self, name: str, separator: str = "_") -> list[str]:
        return [f"{name}{separator}{part}" for part in getattr(self.container, "_fields", range(len(self.items)))]


class Constant(NamedTuple):
    value: Any


def leaves(signature: Any, name: str) -> Iterator[tuple[str, Number | Numbers]]:
    if isinstance(signature, Group):
        for item, item_name in zip(signature.items, signature.names(name)):
            yield from leaves(item, item_name)
    elif not isinstance(signature, Constant):
        yield name, signature


def built(signature: Any, name: str, leaf: Callable[[str, Any], Any]) -> Any:
    """A value of this signature, whose numbers and arrays ``leaf`` makes."""
    if isinstance(signature, Group):
        items = [built(item, item_name, leaf) for item, item_name in zip(signature.items, signature.names(name))]
        return tuple.__new__(signature.container, items)
    return signature.value if isinstance(signature, Constant) else leaf(name, signature)


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from flattened(item)
    elif is_scalar(value) or isinstance(value, np.ndarray | Buffer):
        yield plain(value)


def parameter(flow: Flow, name: str, leaf: Number | Numbers) -> Any:
    """Add a parameter to a procedure. An array's run-time lengths follow it."""
    if isinstance(leaf, Number):
        flow.parameters.append(node := flow.node("argument", data=name, kind=leaf.kind))
        return node
    flow.parameters.append(memory := Storage(name, np.dtype(leaf.dtype), is_parameter=True))
    shape = [
        parameter(flow, f"{name}_length{axis or ''}", Number(int)) if length is None else length
        for axis, length in enumerate(leaf.shape)
    ]
    return Buffer(flow, memory, 0, tuple(shape), leaf.strides, leaf.writable)


def give_back(flow: Flow, result: Any) -> None:
    """End a procedure by storing its result in further parameters."""

    def stored(value: Any) -> Any:
        if isinstance(value, tuple):
            return Group(type(value), tuple(map(stored, value)))
        if is_numeric(value):
            return Numbers.contiguous(kind_within(plain(value)), np.shape(value))
        return Constant(value)

    flow.results = stored(result)
    for (name, leaf), value in zip(leaves(flow.results, "result"), flattened(result), strict=True):
        parameter(flow, name, leaf)[...] = value


def passable(flow: Flow, value: Any) -> Any:
    """The same value with its arrays in memory."""
    if isinstance(value, tuple):
        return rebuilt(value, (passable(flow, item) for item in value))
    if isinstance(value, np.ndarray) and value.ndim:
        return replace(Buffer.holding(flow, value, kind_within(value)), writable=False)
    return plain(value)


def signature_of(value: Any, name: str, lengths: Collection[str] = (), *, varies: bool = False) -> Any:
    """The first axis is of run-time length in all arrays under a name that is in ``lengths``."""
    varies = varies or name in lengths
    if isinstance(value, tuple):
        named = zip(value, Group(type(value), value).names(name, "."))
        return Group(type(value), tuple(signature_of(*item, lengths, varies=varies) for item in named))
    if not isinstance(value, np.ndarray | Buffer):
        return Number(kind_of(value)) if is_scalar(value) else Constant(value)
    shape = tuple(None if type(n) is Node or (varies and not axis) else n for axis, n in enumerate(value.shape))
    if isinstance(value, Buffer):
        return Numbers(value.memory.dtype.name, shape, value.strides, value.writable)
    return Numbers.contiguous(value.dtype, shape)


def call_procedure(flow: Flow, callee: Flow, arguments: tuple[Any, ...]) -> Any:
    """Record a call with passable arguments, and return its result."""
    results = built(callee.results, "result", lambda name, leaf: Buffer.empty(flow, leaf.shape, leaf.dtype, name))
    passed: list[Any] = []
    formals = leaves(Group(tuple, tuple(callee.arguments.values())), "")
    for value, (_, leaf) in zip(flattened(arguments), formals, strict=True):
        passed.append(value)
        if isinstance(leaf, Numbers):
            passed += [length for length, fixed in zip(value.shape, leaf.shape) if fixed is None]
    outputs = list(_buffers(results))
    for value, formal in zip(passed + outputs, callee.parameters, strict=True):
        if isinstance(formal, Storage):
            value.memory.is_written |= formal.is_written
    record_call(flow, callee, passed + outputs)
    remaining = iter(outputs)
    return built(callee.results, "result", lambda *_: contents(next(remaining)))


def _buffers(value: Any) -> Iterator[Buffer]:
    if isinstance(value, tuple):
        for item in value:
            yield from _buffers(item)
    elif isinstance(value, Buffer):
        yield value


def record_call(flow: Flow, callee: Any, passed: list[Any]) -> None:
    numbers = [value.offset if isinstance(value, Buffer) else convert(value, kind_of(value)) for value in passed]
    memories = [value.memory if isinstance(value, Buffer) else None for value in passed]
    flow.statement("call", *numbers, data=Call(callee, memories))
