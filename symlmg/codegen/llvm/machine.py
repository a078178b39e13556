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

OBJECT = ir.IntType(8).as_pointer()
#: The head of NumPy's array object.
_MEMBERS = {
    "header": ir.ArrayType(ir.IntType(8), object.__basicsize__),
    "data": DOUBLE.as_pointer(),
    "ndim": ir.IntType(32),
    "shape": INDEX.as_pointer(),
    "strides": INDEX.as_pointer(),
    "base": OBJECT,
    "dtype": OBJECT,
    "flags": ir.IntType(32),
}
ARRAY = ir.LiteralStructType(list(_MEMBERS.values())).as_pointer()

#: For each symbol, the engine that owns its code.
_engines: dict[str, Any] = {}


def data_of(builder: Any, array: Any) -> Any:
    return member(builder, array, "data")


def length_of(builder: Any, array: Any) -> Any:
    return builder.load(member(builder, array, "shape"))


def member(builder: Any, array: Any, name: str) -> Any:
    return builder.load(builder.gep(array, [ir.IntType(32)(0), ir.IntType(32)(list(_MEMBERS).index(name))]))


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


def _tidy(module: Any, machine: Any) -> None:
    """The trace has done an optimiser's work already. All that is left is to bring variables into registers."""
    passes = binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sccp_pass()  # A variable in vector lanes stays in memory until its address is a constant.
    passes.add_sroa_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))


def built(identity: Any, build: Callable[[Any, str], object]) -> str:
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
            parsed = binding.parse_assembly(str(module), binding.create_context())
            _tidy(parsed, machine)
            code = machine.emit_object(parsed)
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
