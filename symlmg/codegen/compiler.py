"""Compiling loops around traced routines, and deciding when that is worth the wait."""

import hashlib
import inspect
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..fields import Field
from ..fields.trace import TRACE
from .routine import Routine

#: Estimated seconds of uncompiled work, over all calls, after which a kernel is compiled.
PATIENCE = 0.3
#: Longer straight-line code compiles too slowly to be of use, and stays with NumPy.
LONGEST_KERNEL = 40_000

_spent: defaultdict[Hashable, float] = defaultdict(float)


def repays(key: Hashable, seconds: float) -> bool:
    """Record work that takes about ``seconds`` uncompiled, and say whether its kernel is now worth compiling.

    Waiting until the work has cost about as much as compiling bounds the loss on either side.
    """
    _spent[key] += seconds
    return _spent[key] >= PATIENCE


@dataclass(frozen=True)
class Lanes:
    """A routine run on several lanes at once. The inputs named in ``wide`` differ between lanes."""

    routine: Routine
    count: int
    wide: Collection[str]


def compiled(loop: Callable[..., Any], **parts: Any) -> Any:
    """Compile the plain function ``loop`` with Numba, through the disk cache.

    ``parts`` replace the globals of those names, here and in the functions of its package that it calls:
    each is a ``Routine``, ``Lanes``, a plain function or a constant.
    """
    spelled = {name: _spell(part) for name, part in parts.items()}
    identity = (loop.__module__, loop.__qualname__, _sources(Path(inspect.getfile(loop)).parent), spelled)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    if key not in _kernels:
        from .cache import KernelCache

        kernel = _jit(loop, {name: _part(part) for name, part in parts.items()}, key, {})
        kernel._cache = KernelCache(key)
        _kernels[key] = kernel
    return _kernels[key]


_kernels: dict[str, Any] = {}


def _spell(part: Any) -> Any:
    if isinstance(part, Lanes):
        return part.routine.fingerprint, part.count, sorted(part.wide)
    return part.fingerprint if isinstance(part, Routine) else getattr(part, "__qualname__", part)


def _part(part: Any) -> Any:
    from .lowering import lower

    if isinstance(part, Lanes):
        return lower(part.routine, part.count, part.wide)
    return lower(part, 1, ()) if isinstance(part, Routine) else part


def _jit(function: Any, parts: dict[str, Any], key: str, done: dict[Any, Any]) -> Any:
    import numba

    if function not in done:
        scope = {**function.__globals__, **parts}
        for name in function.__code__.co_names:
            if isinstance(scope.get(name), types.FunctionType):
                scope[name] = _jit(scope[name], parts, key, done)
        copy = types.FunctionType(function.__code__, scope, function.__name__)
        # Machine code is linked by name, so each variant needs its own.
        copy.__qualname__ = f"{function.__name__}_{key[:16]}"
        done[function] = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})(copy)
    return done[function]


def traced(kernel: Callable[..., tuple[Any, ...]], shapes: Sequence[tuple[int, ...]]) -> Routine:
    """The routine of ``kernel(field, *arrays)``, which returns a tuple of arrays."""
    routine = Routine("step")
    results = kernel(TRACE, *(routine.array(f"in{i}", *shape) for i, shape in enumerate(shapes)))
    return routine.returns(**{f"out{i}": result for i, result in enumerate(results)})


def in_place(kernel: Callable[..., tuple[Any, ...]], field: Field, inputs: int) -> Callable[..., None]:
    """``kernel`` in a field, called as a compiled routine is: with its inputs, then arrays for its outputs."""

    def call(*arrays: Any) -> None:
        for target, result in zip(arrays[inputs:], kernel(field, *arrays[:inputs])):
            target[...] = result

    return call


def interpreted(loop: Callable[..., Any], **parts: Any) -> Callable[..., Any]:
    """The same loop as ``compiled`` gives, as plain Python; ``parts`` are functions and constants."""
    scope = {**loop.__globals__, **parts}
    for name, value in loop.__globals__.items():
        if name not in parts and isinstance(value, types.FunctionType) and value.__module__ == loop.__module__:
            scope[name] = types.FunctionType(value.__code__, scope, name)
    return scope[loop.__name__]


@cache
def _sources(package: Path) -> str:
    """A digest of the code that a kernel is made from, so that no stale kernel is ever loaded."""
    files = sorted({*package.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
