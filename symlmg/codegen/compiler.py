"""Deciding when compiling is worth the wait.

Work starts in NumPy. Its traced routines are the first to become machine code, which is quick. A loop around them
stays plain Python for longer, because Numba takes seconds. Each stage begins once the work so far has cost about as
much as compiling would, which bounds the loss on either side.
"""

import contextlib
import math
import os
import threading
import time
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.fields import Array, Field
from symlmg.fields.trace import TRACE, keep_unfused

from . import cache as disk
from .ir.routine import Routine

#: About the seconds that compiling a short routine takes.
PATIENCE = 0.1
#: The same for this many more operations.
OPERATIONS_PER_PATIENCE = 2000
#: A loop takes Numba this many times as long.
LOOP_EFFORT = 12
#: Longer straight-line code compiles too slowly to be of use, and stays with NumPy.
LONGEST_KERNEL = 40_000

_spent: defaultdict[Hashable, float] = defaultdict(float)


#: A call in the middle of a loop waits this many seconds at most for a compilation, which then goes on beside it.
LONGEST_WAIT = 0.3

#: Held while code is made, so that a fork never copies half of that work.
_busy = threading.RLock()
_jobs: dict[str, "_Job"] = {}


class _Job:
    """One piece of machine code, from the first call that could use it."""

    #: When a call last waited for another thread. One call may need several kernels, and waits only for the first.
    last_wait = -math.inf

    def __init__(self, key: str) -> None:
        self.key = key
        self.code: Any = None
        self.spent = 0.0
        self.thread: threading.Thread | None = None

    def make(self, build: Callable[[], Any]) -> None:
        with _busy:
            if self.code is None:
                self.code = build()
                if disk.load(self.key) is None:
                    disk.save(self.key, b"")

    def make_aside(self, build: Callable[[], Any]) -> None:
        """If that fails, the next call tries again in its own thread, and so meets the error."""

        def attempt() -> None:
            with contextlib.suppress(Exception):
                self.make(build)

        self.thread = threading.Thread(target=attempt, name="symlmg compiler")
        self.thread.start()
        if time.perf_counter() > _Job.last_wait + LONGEST_WAIT:
            self.thread.join(LONGEST_WAIT)
            _Job.last_wait = time.perf_counter()


def machine_code(identity: Any, seconds: float, build: Callable[[], Any]) -> Any:
    """What ``build`` gives, or None while NumPy should do the work, on which it spends about ``seconds`` a call.

    The ``repr`` of the identity must determine the code, in every process.
    """
    key = disk.digest(identity, disk.sources(), disk.interpreter())
    is_new = key not in _jobs
    job = _jobs.setdefault(key, _Job(key))
    if job.code is not None:
        return job.code
    job.spent += seconds
    has_failed = job.thread is not None and not job.thread.is_alive()
    if (
        has_failed
        or seconds >= min(LONGEST_WAIT, 6 * PATIENCE)
        or (is_new and (job.spent >= PATIENCE or disk.load(key) is not None))
    ):
        job.make(build)
    elif job.thread is None and job.spent >= PATIENCE:
        job.make_aside(build)
    return job.code


def _after_fork() -> None:
    global _busy
    _busy = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _busy.acquire(), after_in_parent=lambda: _busy.release(), after_in_child=_after_fork
    )


def _spend(key: Hashable, seconds: float, effort: float) -> bool:
    _spent[key] += seconds
    return _spent[key] >= PATIENCE * effort


def repays(key: Hashable, seconds: float, operations: int) -> bool:
    """Record work that takes about ``seconds`` in NumPy, and say whether a routine this long should now do it."""
    return operations <= LONGEST_KERNEL and _spend(key, seconds, 1 + operations / OPERATIONS_PER_PATIENCE)


def repays_loop(key: Hashable, seconds: float) -> bool:
    """The same for a loop, and Numba. Under ``NUMBA_DISABLE_JIT`` every loop stays in Python."""
    if not _spend(key, seconds, LOOP_EFFORT):
        return False
    from .numba_loops import is_enabled

    return is_enabled()


def step(routine: Routine, lanes: int = 1, wide: Collection[str] = ()) -> Any:
    """A ``kernels.Step``. Asking for one loads LLVM."""
    from .llvm.kernels import Step

    return Step(routine, lanes, wide)


class Loop:
    """A plain function whose globals named in ``parts`` are steps and constants. Steps take contiguous arrays."""

    def __init__(self, function: Callable[..., Any], **parts: Any) -> None:
        self.function, self.parts = function, parts

    @cached_property
    def _plain(self) -> Callable[..., Any]:
        return interpreted(self.function, **{name: getattr(part, "call", part) for name, part in self.parts.items()})

    def _checked(self, *arguments: Any) -> Any:
        if self.parts:
            _require_contiguous(arguments)
        with np.errstate(all="ignore"):
            return self._plain(*arguments)

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        from .numba_loops import compiled

        return compiled(self.function, **self.parts)

    @property
    def is_compiled(self) -> bool:
        return "compiled" in vars(self)

    def suited_to(self, seconds: float) -> Callable[..., Any]:
        """The loop for a job on which plain Python would spend about ``seconds``."""
        return self.compiled if self.is_compiled or repays_loop(self, seconds) else self._checked


def copy(source: Array, target: Array) -> None:
    """For loops: Numba is slow to compile an assignment to a slice, and slow to run it on small arrays."""
    for i in range(source.size):
        target.flat[i] = source.flat[i]


def _assign(source: Array, target: Array) -> None:
    target[...] = source


def _require_contiguous(value: Any) -> None:
    if isinstance(value, tuple):
        for item in value:
            _require_contiguous(item)
    elif isinstance(value, np.ndarray) and not (value.flags.c_contiguous and value.dtype in (float, np.int64, bool)):
        raise TypeError(f"Machine code cannot take a {value.dtype} array with the strides {value.strides}.")


def traced(kernel: Callable[..., tuple[Any, ...]], shapes: Sequence[tuple[int, ...]], *, fused: bool = True) -> Routine:
    """The routine of ``kernel(field, *arrays)``, which returns a tuple of arrays.

    Unless ``fused``, each product is rounded before it is added, on every processor.
    """
    routine = Routine("step")
    results = kernel(TRACE, *(routine.array(f"in{i}", *shape) for i, shape in enumerate(shapes)))
    if not fused:
        keep_unfused(routine.graph.nodes.values())
    return routine.returns(**{f"out{i}": result for i, result in enumerate(results)})


def in_place(kernel: Callable[..., tuple[Any, ...]], field: Field, inputs: int) -> Callable[..., None]:
    """``kernel`` in a field, called as a step is: with its inputs, then arrays for its outputs."""

    def call(*arrays: Any) -> None:
        for target, result in zip(arrays[inputs:], kernel(field, *arrays[:inputs])):
            target[...] = result

    return call


def interpreted(loop: Callable[..., Any], **parts: Any) -> Callable[..., Any]:
    """``loop`` with functions and constants in place of the globals of those names."""
    scope = {**loop.__globals__, "copy": _assign, **parts}
    for name, value in loop.__globals__.items():
        if name not in parts and isinstance(value, types.FunctionType) and value.__module__ == loop.__module__:
            scope[name] = types.FunctionType(value.__code__, scope, name)
    return scope[loop.__name__]
