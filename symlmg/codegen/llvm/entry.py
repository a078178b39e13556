"""The way from Python into a compiled procedure.

``entry(known, arguments, results)`` takes three tuples. It checks the arguments against the procedure's signature, so
that a call costs no more than that, and returns whether they match. ``known`` holds the Python objects that they are
compared with. The procedure runs without the interpreter lock, and takes it now and then to let Ctrl-C be heard.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import binding, ir

from symlmg.codegen.threads import stop_if_abandoned
from symlmg.fields.tracing.flow import Flow, Storage
from symlmg.fields.tracing.signatures import Constant, Group, Number, Numbers

from . import machine
from .instructions import DOUBLE, INDEX, LANE, declared, entry_at
from .machine import ARRAY, OBJECT, define, member
from .procedures import BUDGET, CONTEXT, LISTENER, STORED, THREAD, TRUTH, WORK_SPACE, Unit, slot

#: Ctrl-C is looked for after about this many operations.
OPERATIONS_UNHEARD = 100_000_000
#: NumPy's flags.
CONTIGUOUS, ALIGNED, WRITABLE = 0x1, 0x100, 0x400

_VOID = ir.VoidType()
#: The parts of Python's stable interface that an entry calls, with their results and arguments.
_PYTHON = {
    "PyTuple_Size": (INDEX, OBJECT),
    "PyTuple_GetItem": (OBJECT, OBJECT, INDEX),
    "PyType_IsSubtype": (LANE, OBJECT, OBJECT),
    "PyFloat_AsDouble": (DOUBLE, OBJECT),
    "PyLong_AsLongLong": (INDEX, OBJECT),
    "PyObject_IsTrue": (LANE, OBJECT),
    "PyObject_CallNoArgs": (OBJECT, OBJECT),
    "Py_DecRef": (_VOID, OBJECT),
    "PyErr_CheckSignals": (LANE,),
    "PyErr_Occurred": (OBJECT,),
    "PyErr_NoMemory": (OBJECT,),
    "PyEval_SaveThread": (OBJECT,),
    "PyEval_RestoreThread": (_VOID, OBJECT),
    "PyMem_Malloc": (OBJECT, INDEX),
    "PyMem_Free": (_VOID, OBJECT),
}
_SCALARS = {float: (float, np.float64), int: (int, np.int64), bool: (bool, np.bool_)}


def _python(builder: Any, name: str, *arguments: Any) -> Any:
    result, *types = _PYTHON[name]
    return builder.call(declared(builder, name, result, types), arguments)


@cache
def _link_python() -> None:
    for name in _PYTHON:
        binding.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)


def _known(signature: Any) -> Iterator[Any]:
    """In the order in which ``_Entry.unpack`` takes them."""
    if isinstance(signature, Group):
        yield signature.container
        for item in signature.items:
            yield from _known(item)
    elif isinstance(signature, Numbers):
        yield np.dtype(signature.dtype)
    else:
        yield from _SCALARS[signature.kind] if isinstance(signature, Number) else [signature.value]


def _listen(module: Any, name: str) -> Any:
    """A function that runs Python's signal handlers, and returns whether an exception is now set."""
    builder, (context,) = define(module, name, TRUTH, [CONTEXT])
    builder.function.linkage = "internal"
    builder.store(INDEX(OPERATIONS_UNHEARD), slot(builder, context, BUDGET))
    _python(builder, "PyEval_RestoreThread", builder.load(slot(builder, context, THREAD)))
    with builder.if_then(builder.icmp_signed("==", _python(builder, "PyErr_CheckSignals"), LANE(0))):
        answer = _python(builder, "PyObject_CallNoArgs", builder.load(slot(builder, context, LISTENER)))
        _python(builder, "Py_DecRef", answer)
    failed = builder.icmp_unsigned("!=", _python(builder, "PyErr_Occurred"), OBJECT(None))
    _python(builder, "PyEval_SaveThread")
    builder.ret(failed)
    return builder.function


def _type_of(builder: Any, value: Any) -> Any:
    """The type is the last word of an object's header."""
    place = builder.gep(value, [INDEX(object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p))])
    return builder.load(builder.bitcast(place, OBJECT.as_pointer()))


def _is_array(module: Any) -> Any:
    """A function that says whether an object is of this class, with this dtype, these flags and this many axes."""
    builder, (value, kind, dtype, flags, ndim) = define(module, "is_array", TRUTH, [*[OBJECT] * 3, LANE, LANE])
    builder.function.linkage = "internal"
    is_instance = _python(builder, "PyType_IsSubtype", _type_of(builder, value), kind)
    with builder.if_then(builder.icmp_unsigned("==", is_instance, LANE(0))):
        builder.ret(TRUTH(0))
    array = builder.bitcast(value, ARRAY)
    has_flags = builder.icmp_unsigned("==", builder.and_(member(builder, array, "flags"), flags), flags)
    has_dtype = builder.icmp_unsigned("==", member(builder, array, "dtype"), dtype)
    has_axes = builder.icmp_unsigned("==", member(builder, array, "ndim"), ndim)
    builder.ret(builder.and_(has_flags, builder.and_(has_dtype, has_axes)))
    return builder.function


class _Entry:
    def __init__(self, module: Any, symbol: str, flow: Flow, rounding: str) -> None:
        unit = Unit(module, _listen(module, "listen"), rounding)
        self.builder, (self.known, arguments, results) = define(module, symbol, LANE, [OBJECT] * 3)
        builder = self.builder
        context = builder.alloca(CONTEXT.pointee)
        self.mismatch = builder.append_basic_block()
        ir.IRBuilder(self.mismatch).ret(LANE(0))
        self.taken = 0
        self.parameters = flow.parameters
        self.values: list[Any] = []
        builder.store(self.next_known(), slot(builder, context, LISTENER))
        self.is_array, self.array_type = _is_array(module), self.next_known()
        self.unpack(Group(tuple, tuple(flow.arguments.values())), arguments)
        self.require(_python(builder, "PyErr_Occurred"), OBJECT(None))
        for i, memory in enumerate(flow.parameters[len(self.values) :]):
            self.values.append(self.data(builder.bitcast(self.item(results, i), ARRAY), memory))
        procedure = unit.function(flow, [value.type for value in self.values])
        procedure.attributes.discard("alwaysinline")
        space = self.allocate(unit.work_space, context)
        builder.store(INDEX(OPERATIONS_UNHEARD), slot(builder, context, BUDGET))
        thread = _python(builder, "PyEval_SaveThread")
        builder.store(thread, slot(builder, context, THREAD))
        builder.call(procedure, [context, *self.values])
        _python(builder, "PyEval_RestoreThread", thread)
        _python(builder, "PyMem_Free", space)
        builder.ret(LANE(1))

    def allocate(self, size: int, context: Any) -> Any:
        """A work space that starts on a cache line."""
        builder = self.builder
        if not size:
            return OBJECT(None)
        space = _python(builder, "PyMem_Malloc", INDEX(size + 64))
        with builder.if_then(builder.icmp_unsigned("==", space, OBJECT(None)), likely=False):
            _python(builder, "PyErr_NoMemory")
            builder.ret(LANE(0))
        skip = builder.and_(builder.neg(builder.ptrtoint(space, INDEX)), INDEX(63))
        builder.store(builder.gep(space, [skip]), slot(builder, context, WORK_SPACE))
        return space

    def item(self, items: Any, position: int) -> Any:
        return _python(self.builder, "PyTuple_GetItem", items, INDEX(position))

    def next_known(self) -> Any:
        self.taken += 1
        return self.item(self.known, self.taken - 1)

    def require(self, found: Any, expected: Any) -> None:
        following = self.builder.append_basic_block()
        self.builder.cbranch(self.builder.icmp_unsigned("==", found, expected), following, self.mismatch)
        self.builder.position_at_end(following)

    def data(self, array: Any, memory: Any) -> Any:
        return self.builder.bitcast(member(self.builder, array, "data"), STORED[memory.dtype.name].as_pointer())

    def unpack(self, signature: Any, value: Any) -> None:
        builder = self.builder
        if isinstance(signature, Constant):
            self.require(value, self.next_known())
        elif isinstance(signature, Group):
            self.require(_type_of(builder, value), self.next_known())
            self.require(_python(builder, "PyTuple_Size", value), INDEX(len(signature.items)))
            for i, item in enumerate(signature.items):
                self.unpack(item, self.item(value, i))
        elif isinstance(signature, Numbers):
            self.unpack_array(signature, value)
        else:
            kind = _type_of(builder, value)
            either = [builder.icmp_unsigned("==", kind, self.next_known()) for _ in range(2)]
            self.require(builder.or_(*either), TRUTH(1))
            reader = {float: "PyFloat_AsDouble", int: "PyLong_AsLongLong", bool: "PyObject_IsTrue"}[signature.kind]
            number = _python(builder, reader, value)
            self.values.append(builder.trunc(number, TRUTH) if signature.kind is bool else number)

    def unpack_array(self, signature: Numbers, value: Any) -> None:
        builder, memory = self.builder, self.parameters[len(self.values)]
        flags = LANE(CONTIGUOUS | ALIGNED | WRITABLE * (isinstance(memory, Storage) and memory.is_written))
        wanted = self.array_type, self.next_known(), flags, LANE(len(signature.shape))
        self.require(builder.call(self.is_array, [value, *wanted]), TRUTH(1))
        array = builder.bitcast(value, ARRAY)
        self.values.append(self.data(array, memory))
        shape = member(builder, array, "shape")
        for axis, expected in enumerate(signature.shape):
            length = builder.load(entry_at(builder, shape, INDEX(axis)))
            if expected is None:
                self.values.append(length)
            else:
                self.require(length, INDEX(expected))


def entry(
    identity: Any, signatures: Iterable[Any], trace: Callable[[], Flow], rounding: str
) -> tuple[Callable[[tuple[Any, ...], tuple[Any, ...]], int], Any]:
    """The procedure as a function of its arguments and of arrays for its results, and the signature of those results.

    It is traced only if it is not on disk.
    """

    def build(module: Any, symbol: str) -> Any:
        _Entry(module, symbol, flow := trace(), rounding)
        return flow.results

    _link_python()
    code = machine.built(identity, build)
    function = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.py_object] * 3)(code.address)
    return partial(function, (stop_if_abandoned, np.ndarray, *_known(Group(tuple, tuple(signatures))))), code.notes
