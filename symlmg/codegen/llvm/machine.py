"""LLVM functions as machine code that Python can call.

Arrays are passed as they are, so they must be contiguous and of the expected type.
"""

import ctypes
import os
import pickle
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding, ir

from symlmg.codegen import cache as disk
from symlmg.codegen.threads import give_way
from symlmg.inputs.reading import read_choice

from .instructions import DOUBLE, INDEX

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


class Code(NamedTuple):
    """A loaded function, the engine that owns it, and what its builder said of it."""

    address: int
    engine: Any
    notes: Any


_loaded: dict[str, Code] = {}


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
    """Its name and features. LLVM ends the process on a name that it does not know, so few are let through."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name = os.environ.get("SYMLMG_CPU", "").strip() or "native"
    if read_choice(name, "SYMLMG_CPU", ("native", "generic")) == "generic":
        return name, ""
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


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


def _text(module: Any) -> str:
    """Each instruction keeps its own text, which can so be made a little at a time."""
    for block in (block for function in module.functions for block in function.blocks):
        for instruction in block.instructions:
            str(instruction)
        give_way()
    return str(module)


def _compiled(machine: Any, symbol: str, build: Callable[[Any, str], Any]) -> bytes:
    module = ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    notes = build(module, symbol)
    parsed = binding.parse_assembly(_text(module), binding.create_context())
    _tidy(parsed, machine)
    return pickle.dumps((machine.emit_object(parsed), notes))


def built(identity: Any, build: Callable[[Any, str], Any]) -> Code:
    """The function that ``build(module, symbol)`` writes, compiled unless it is on disk. It may return notes."""
    key = disk.digest(identity, platform())
    symbol = f"symlmg_{key}"
    if key not in _loaded:
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(*_processor(), opt=2, codemodel="jitdefault", jit=True)
        if (stored := disk.load(key)) is None:
            disk.save(key, stored := _compiled(machine, symbol, build))
        object_file, notes = pickle.loads(stored)
        engine = binding.create_mcjit_compiler(binding.parse_assembly("", binding.create_context()), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(object_file))
        engine.finalize_object()
        _loaded.setdefault(key, Code(engine.get_function_address(symbol), engine, notes))
    return _loaded[key]


def function(code: Code, result: Any, arguments: Sequence[Any]) -> Callable[..., Any]:
    """Built code, by its LLVM types. A call releases the interpreter lock."""
    types: dict[Any, Any] = {
        ARRAY: ctypes.py_object,
        INDEX: ctypes.c_int64,
        DOUBLE: ctypes.c_double,
        ir.VoidType(): None,
    }
    return ctypes.CFUNCTYPE(types[result], *(types[kind] for kind in arguments))(code.address)
