"""LLVM functions as machine code that Python can call.

This goes through llvmlite, Numba's own back end, which has a short routine ready in a small fraction of the time that
Numba takes to start. Arrays are passed as they are, so they must be contiguous and of the expected type.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding, ir

from symlmg.codegen import cache as disk

from .lowering import DOUBLE, INDEX

#: The head of NumPy's array object: Python's own header, the data, the number of axes and their lengths.
ARRAY = ir.LiteralStructType(
    [ir.ArrayType(ir.IntType(8), object.__basicsize__), DOUBLE.as_pointer(), ir.IntType(32), INDEX.as_pointer()]
).as_pointer()

#: For each symbol, the engine that owns its code.
_engines: dict[str, Any] = {}


def data_of(builder: Any, array: Any) -> Any:
    return _member(builder, array, 1)


def length_of(builder: Any, array: Any) -> Any:
    return builder.load(_member(builder, array, 3))


def _member(builder: Any, array: Any, position: int) -> Any:
    return builder.load(builder.gep(array, [ir.IntType(32)(0), ir.IntType(32)(position)]))


def define(module: Any, name: str, result: Any, arguments: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """A builder at the start of a new function, and that function's arguments."""
    function = ir.Function(module, ir.FunctionType(result, arguments), name)
    return ir.IRBuilder(function.append_basic_block()), function.args


@cache
def _processor() -> tuple[str, str]:
    """Numba's settings for another processor apply here too."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if name:
        return name, features or ""
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten() if features is None else features


@cache
def platform() -> str:
    """A digest of all that machine code depends on, besides its routine."""
    compiler = llvmlite.__version__, binding.llvm_version_info, binding.get_process_triple()
    return disk.digest(disk.sources(), disk.interpreter(), compiler, _processor())


def built(identity: Any, build: Callable[[Any, str], None]) -> str:
    """Load the code that ``build(module, symbol)`` writes, compiling it unless it is on disk. Returns its symbol."""
    name, features = _processor()
    key = disk.digest(identity, platform())
    symbol = f"symlmg_{key}"
    if symbol not in _engines:
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(name, features, opt=2, codemodel="jitdefault", jit=True)
        if (code := disk.load(key)) is None:
            module = ir.Module()
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            build(module, symbol)
            code = machine.emit_object(binding.parse_assembly(str(module), binding.create_context()))
            disk.save(key, code)
        engine = binding.create_mcjit_compiler(binding.parse_assembly("", binding.create_context()), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.setdefault(symbol, engine)
    return symbol


def address(symbol: str, suffix: str = "") -> int:
    return _engines[symbol].get_function_address(symbol + suffix)


def function(symbol: str, result: Any, arguments: Sequence[Any]) -> Callable[..., Any]:
    """Built code, by its LLVM types. A call releases the interpreter lock."""
    types: dict[Any, Any] = {
        ARRAY: ctypes.py_object,
        INDEX: ctypes.c_int64,
        DOUBLE: ctypes.c_double,
        ir.VoidType(): None,
    }
    return ctypes.CFUNCTYPE(types[result], *(types[kind] for kind in arguments))(address(symbol))
