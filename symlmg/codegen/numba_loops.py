"""Python loops compiled by Numba. They call their routines' machine code, and go through the disk cache."""

import pickle
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import caching, cgutils, compiler, serialize
from numba.extending import intrinsic

from . import cache as disk
from .compiler import interpreted
from .llvm import machine
from .llvm.kernels import RAW, Step
from .llvm.lowering import DOUBLE, across_lanes

_loops: dict[str, Any] = {}


@dataclass(frozen=True)
class Dot:
    """``dot(a, i, b, j)`` is ``a[i : i + width] @ b[j : j + width]`` in float64, as vector instructions."""

    width: int

    def call(self, a: Any, i: int, b: Any, j: int) -> Any:
        return a[i : i + self.width] @ b[j : j + self.width]


def is_enabled() -> bool:
    return not vars(numba.config)["DISABLE_JIT"]


def compiled(loop: Callable[..., Any], **parts: Any) -> Any:
    """``parts``, which are steps, dots and constants, replace those globals in ``loop`` and in what it calls."""
    if not is_enabled():
        return interpreted(loop, **{name: getattr(part, "call", part) for name, part in parts.items()})
    spelled = {name: part.symbol if isinstance(part, Step) else part for name, part in parts.items()}
    key = disk.digest(loop.__module__, loop.__qualname__, spelled, machine.platform())
    if key not in _loops:
        bound = {name: _bound(part) for name, part in parts.items()}
        # A loop rounds as Python does, and so decides as Python does. Only sums of dots may be fused.
        flags = {"contract"} if any(isinstance(part, Dot) for part in parts.values()) else set()
        dispatcher = _jit(loop, bound, key, flags, {})
        dispatcher._cache = _Cache(key)
        _loops[key] = dispatcher
    return _loops[key]


def _bound(part: Any) -> Any:
    if isinstance(part, Step):
        return _callable(part)
    return _inline_dot(part.width) if isinstance(part, Dot) else part


def _jit(function: Any, parts: dict[str, Any], key: str, flags: set[str], done: dict[Any, Any]) -> Any:
    if function not in done:
        scope = {**function.__globals__, **parts}
        for name in function.__code__.co_names:
            if isinstance(scope.get(name), types.FunctionType):
                scope[name] = _jit(scope[name], parts, key, flags, done)
        copy = types.FunctionType(function.__code__, scope, function.__name__)
        # Machine code is linked by name, so each variant needs its own.
        copy.__qualname__ = f"{function.__name__}_{key[:16]}"
        done[function] = numba.njit(nogil=True, error_model="numpy", fastmath=flags)(copy)
    return done[function]


def _callable(step: Step) -> Any:
    binding.add_symbol(step.symbol + RAW, machine.address(step.symbol, RAW))

    @intrinsic
    def call(typing_context: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            arguments = [
                builder.bitcast(context.make_array(kind)(context, builder, value).data, expected)
                if isinstance(kind, numba.types.Array)
                else value
                for kind, value, expected in zip(kinds, cgutils.unpack_tuple(builder, packed[0]), step.raw_type.args)
            ]
            builder.call(cgutils.get_or_insert_function(builder.module, step.raw_type, step.symbol + RAW), arguments)
            return context.get_dummy_value()

        if len(kinds) == len(step.raw_type.args) and all(getattr(kind, "layout", "C") == "C" for kind in kinds):
            return numba.types.void(numba.types.StarArgTuple.from_types(kinds)), generate
        return None

    return call


def _inline_dot(width: int) -> Any:
    vector = ir.VectorType(DOUBLE, width)

    @intrinsic
    def dot(typing_context: Any, a: Any, i: Any, b: Any, j: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def load(kind: Any, array: Any, index: Any) -> Any:
                first = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
                stored = ir.VectorType(context.get_data_type(kind.dtype), width)
                values = builder.load(builder.bitcast(first, stored.as_pointer()), align=4)
                return values if stored == vector else builder.fpext(values, vector)

            products = builder.fmul(load(a, *arguments[:2]), load(b, *arguments[2:]), flags=["contract"])
            return across_lanes(builder, products)

        return numba.float64(a, numba.int64, b, numba.int64), generate

    return dot


def _settings() -> list[tuple[str, Any]]:
    """Numba's settings, such as its bounds checks and level of optimisation. Threads do not change the code."""
    settings = vars(numba.config).items()
    return sorted((name, value) for name, value in settings if name.isupper() and "THREAD" not in name)


class _Cache(caching.NullCache):
    """Stands in for Numba's own cache, which needs a source file and fails on damaged entries."""

    def __init__(self, key: str) -> None:
        self.key = key

    def _entry(self, signature: Any, codegen: Any) -> str:
        return disk.digest(self.key, str(signature), codegen.magic_tuple(), numba.__version__, _settings())

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        stored = disk.load(self._entry(signature, context.codegen()))
        return None if stored is None else compiler.CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            disk.save(self._entry(signature, result.codegen), serialize.dumps(result._reduce()))
