"""The runner of whole solvers: eagerly in any field, and in float64 as machine code once that pays."""

import dataclasses
import inspect
import linecache
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Field
from symlmg.fields.staging import signatures_of, staged, traced_call, traced_procedure
from symlmg.fields.trace import TRACE
from symlmg.fields.tracing.buffers import Buffer
from symlmg.fields.tracing.flow import Flow, current_flow
from symlmg.fields.tracing.nodes import convert, is_scalar
from symlmg.fields.tracing.signatures import Constant, Group, Number, Numbers, leaves, record_call
from symlmg.fields.tracing.variables import contents, plain

from . import cache as disk, compiler
from .ir.routine import Port, Routine, needed

#: Machine code for this many recent shapes is tried before the arguments are examined in Python.
RECENT = 4
#: And only for this many sets of constants, which may keep whole models alive.
MOST_REMEMBERED = 64


class Kernel:
    """Runs ``function(field, *arguments, **constants)``, which is ``@staged``.

    Arguments are arrays, numbers, None, and tuples of these. Code is made for the shapes of the arrays, but for the
    first axis of those named in ``lengths``, where ``"model.A"`` names one field of a tuple. Unless ``fused``, each
    product is rounded before it is added. In the field of traces a kernel is a subroutine, and so can be exported.
    """

    def __init__(self, function: Callable[..., Any], lengths: Collection[str] = (), *, fused: bool = True) -> None:
        self.function = function
        self.lengths = frozenset(lengths)
        self.rounding = "fused" if fused else "separate"
        self.recent: dict[Any, list[_Compiled]] = {}

    def __call__(self, field: Field, /, *arguments: Any, seconds: float = math.inf, **constants: Any) -> Any:
        """``seconds`` is about what this call would take without machine code. The default compiles at once."""
        if field is TRACE:
            return traced_call(current_flow(), self.function, (field, *arguments), constants, self.lengths)
        if field is not FLOAT:
            return self.function(field, *arguments, **constants)
        key = tuple(constants.items())
        for code in self.recent.get(key, ()):
            outputs = code.outputs()
            if code.entry(arguments, outputs):
                return code.result(outputs)
        signatures = signatures_of(self.function, (field, *arguments), self.lengths)[1:]
        identity = spelled((self.function, signatures, sorted(key), self.rounding))
        make = partial(_Compiled, self, identity, signatures, constants)
        if (code := compiler.machine_code(identity, seconds, make)) is None:
            with np.errstate(all="ignore"):
                return self.function(field, *map(_never_raising, arguments), **constants)
        if len(self.recent) >= MOST_REMEMBERED:
            self.recent = {}
        self.recent[key] = [code, *(other for other in self.recent.get(key, ()) if other is not code)][:RECENT]
        return code.run_on_copies(arguments)

    def trace(self, signatures: tuple[Any, ...], constants: dict[str, Any]) -> Flow:
        flow = traced_procedure(self.function, (Constant(TRACE), *signatures), constants, {})
        del flow.arguments[next(iter(flow.arguments))]
        return flow


def _never_raising(value: Any) -> Any:
    """Python's own floats raise errors where machine code gives infinity or NaN."""
    return np.float64(value) if type(value) is float else value


def _assembler(signature: Any) -> Callable[[Iterator[Any]], Any]:
    """What makes a result of this signature from the next outputs. All is decided here, not at each call."""
    if isinstance(signature, Group):
        parts = [_assembler(item) for item in signature.items]
        return lambda outputs: tuple.__new__(signature.container, [part(outputs) for part in parts])
    if isinstance(signature, Constant):
        return lambda outputs: signature.value
    if signature.shape:
        return next
    return (lambda outputs: next(outputs)[()]) if signature.dtype == "float64" else lambda outputs: next(outputs).item()


class _Compiled:
    """A kernel's machine code for one signature."""

    def __init__(self, kernel: Kernel, identity: str, signatures: tuple[Any, ...], constants: dict[str, Any]) -> None:
        from .llvm.entry import entry

        self.signatures = signatures
        trace = partial(kernel.trace, signatures, constants)
        self.entry, self.results = entry(identity, signatures, trace, kernel.rounding)
        self.layouts = [(leaf.shape, np.dtype(leaf.dtype)) for _, leaf in leaves(self.results, "")]  # type: ignore[union-attr]
        self.assembled = _assembler(self.results)

    def outputs(self) -> tuple[Any, ...]:
        return tuple([np.empty(shape, dtype) for shape, dtype in self.layouts])

    def result(self, outputs: tuple[Any, ...]) -> Any:
        return self.assembled(iter(outputs))

    def run_on_copies(self, arguments: tuple[Any, ...]) -> Any:
        """Arrays that machine code cannot take as they are go in as copies, and any changes are copied back."""
        copies: list[tuple[Any, Any]] = []

        def conformed(signature: Any, value: Any) -> Any:
            if isinstance(signature, Group):
                return tuple.__new__(signature.container, map(conformed, signature.items, value))
            if not isinstance(signature, Numbers):
                return signature.kind(value) if isinstance(signature, Number) else signature.value
            if value.flags.c_contiguous and value.flags.aligned and value.dtype.isnative:
                return value.view(signature.dtype)
            copies.append((value, np.array(value, signature.dtype, order="C").view(signature.dtype)))
            return copies[-1][1]

        outputs = self.outputs()
        if not self.entry(tuple(map(conformed, self.signatures, arguments)), outputs):
            raise ValueError("A kernel's destination is read-only.")
        for original, copy in copies:
            if not np.array_equal(original, copy, equal_nan=True):
                original[...] = copy
        return self.result(outputs)


def _source_digest(file: str) -> str:
    """Of a file or a notebook's cell. The library's own files are in every key already."""
    return "" if file.startswith(disk.LIBRARY) else disk.digest(linecache.getlines(file))


def spelled(value: Any) -> str:
    """A text that determines a constant, and is the same in every process."""
    if isinstance(fingerprint := getattr(value, "fingerprint", None), str):
        return fingerprint
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({','.join(map(spelled, value))})"
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, Field):
        return value.name
    if inspect.isfunction(value):
        function = inspect.unwrap(value)
        code, cells = function.__code__, [cell.cell_contents for cell in function.__closure__ or ()]
        place = function.__module__, function.__qualname__, code.co_firstlineno
        return spelled((place, _source_digest(code.co_filename), cells))
    if dataclasses.is_dataclass(value):
        return spelled([type(value), *(getattr(value, part.name) for part in dataclasses.fields(value))])
    if isinstance(value, np.ndarray) and value.dtype != object:
        return disk.digest(value.dtype.name, value.shape, value.tobytes())
    if value is None or is_scalar(value) or isinstance(value, str | bytes):
        return repr(value)
    raise TypeError(f"A kernel's constant of the type {type(value).__name__} needs a fingerprint.")


def run_routine(field: Field, routine: Routine, *inputs: Any) -> tuple[Any, ...]:
    """The outputs of a traced routine. However often a kernel runs it, the kernel holds its code once."""
    ports = routine.ports.values()
    if field is not TRACE:
        return _ONE_CALL(FLOAT, *_sorted_inputs(routine, inputs), routine=routine)
    flow = current_flow()
    passed = [_passed(flow, port, plain(value)) for port, value in zip(ports, inputs, strict=True)]
    outputs = [Buffer.empty(flow, output.shape, name=name) for name, output in routine.outputs.items()]
    record_call(flow, routine, passed + outputs)
    return tuple(map(contents, outputs))


def run_in_float32(routine: Routine, *inputs: Any) -> tuple[Any, ...]:
    """As ``run_routine`` on floats, with every number rounded to float32 as it is made."""
    rounded = (np.float32(value) if np.asarray(value).dtype == float else value for value in inputs)
    return _ONE_CALL_IN_FLOAT32(FLOAT, *_sorted_inputs(routine, rounded), routine=routine)


def _sorted_inputs(routine: Routine, inputs: Iterable[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Those of a fixed shape, and the tables."""
    fixed: list[Any] = []
    tables: list[Any] = []
    for port, value in zip(routine.ports.values(), inputs, strict=True):
        array = np.asarray(value, np.int64 if port.kind in ("index", "indices") else float, order="C")
        (fixed if port.kind in ("array", "index") else tables).append(array[()])
    return tuple(fixed), tuple(tables)


def _passed(flow: Flow, port: Port, value: Any) -> Any:
    if port.kind == "index":
        return convert(value, int)
    if port.kind == "array" and not port.shape:
        return convert(value, float)
    if port.kind == "array" and np.size(value) != port.size:
        raise ValueError(f"The input {port.name} has the shape {np.shape(value)}, and not {port.shape}.")
    dtype = np.int64 if port.kind == "indices" else float
    if isinstance(value, Buffer) and value.is_contiguous and value.memory.dtype == dtype:
        offset_reads = [node for node in needed([value.offset]) if node.op == "read" and node.data[0].lanes]
        if not (flow.lanes and (offset_reads or flow.lanes.counter in needed([value.offset]))):
            return value
    return Buffer.holding(flow, value, dtype, port.name)


@staged
def _one_call(field: Field, others: tuple[Any, ...], tables: tuple[Any, ...], *, routine: Routine) -> Any:
    plain_inputs, table_inputs = iter(others), iter(tables)
    kinds = [port.kind for port in routine.ports.values()]
    return run_routine(
        field, routine, *[next(plain_inputs if k in ("array", "index") else table_inputs) for k in kinds]
    )


_ONE_CALL = Kernel(_one_call, lengths=["tables"])
_ONE_CALL_IN_FLOAT32 = Kernel(_one_call, lengths=["tables"])
_ONE_CALL_IN_FLOAT32.rounding = "float32"
