"""Deciding when NumPy's work becomes machine code. Every kernel is asked for here.

Code that is on disk is used at once, and so is code that one call repays. Other work stays with NumPy until it has cost
about as much as compiling would. Then another thread compiles it, so that no call in a loop waits for long.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from . import cache as disk
from .threads import taking_turns

#: About the seconds that compiling a short kernel takes.
PATIENCE = 0.1
#: The same for this many more operations.
OPERATIONS_PER_PATIENCE = 2000
#: Longer straight-line code compiles too slowly to be of use, and stays with NumPy.
LONGEST_KERNEL = 40_000
#: A call in the middle of a loop waits this many seconds at most for a compilation, which then goes on beside it.
LONGEST_WAIT = 0.25

#: Held while code is made, so that a fork never copies half of that work.
_busy = threading.RLock()
_jobs: dict[str, "_Job"] = {}


class _Job:
    """One piece of machine code, from the first call that could use it."""

    #: When a call last waited for another thread. One call may need several kernels, and waits only for the first.
    last_wait = -math.inf

    def __init__(self, identity: str) -> None:
        #: An empty entry under this key says that the code is on disk. Finding the code itself takes loading LLVM.
        self.key = disk.digest(identity, disk.sources(), disk.interpreter())
        self.was_on_disk = disk.load(self.key) is not None
        self.code: Any = None
        self.spent = 0.0
        self.last_call = -math.inf
        self.thread: threading.Thread | None = None

    def spend(self, seconds: float) -> None:
        """Estimates leave out what a call costs besides its work, which the gaps in a tight loop show."""
        now = time.perf_counter()
        gap, self.last_call = now - self.last_call, now
        self.spent += gap if seconds < gap < 10 * seconds else seconds

    def make(self, build: Callable[[], Any]) -> None:
        with _busy:
            if self.code is None:
                self.code = build()
                if not self.was_on_disk:
                    disk.save(self.key, b"")

    def make_aside(self, build: Callable[[], Any]) -> None:
        """If that fails, the next call tries again in its own thread, and so meets the error."""
        now = time.perf_counter()
        wait = LONGEST_WAIT if now > _Job.last_wait + LONGEST_WAIT else 0

        def attempt() -> None:
            with contextlib.suppress(Exception), taking_turns(after=now + wait):
                self.make(build)

        thread = threading.Thread(target=attempt, name="symlmg compiler")
        with contextlib.suppress(RuntimeError):  # A thread that cannot start has failed like any other.
            thread.start()
        self.thread = thread
        if wait and thread.is_alive():
            thread.join(wait)
            _Job.last_wait = time.perf_counter()


def machine_code(identity: Any, seconds: float, build: Callable[[], Any], operations: int = 0) -> Any:
    """What ``build`` gives, or None while NumPy should do the work, on which it spends about ``seconds`` a call.

    The ``repr`` of the identity must determine the code, in every process. ``operations`` is its length.
    """
    if operations > LONGEST_KERNEL:
        return None
    name = repr(identity)
    is_new = name not in _jobs
    job = _jobs.setdefault(name, _Job(name)) if is_new else _jobs[name]
    if job.code is not None:
        return job.code
    job.spend(seconds)
    patience = PATIENCE * (1 + operations / OPERATIONS_PER_PATIENCE)
    has_failed = job.thread is not None and not job.thread.is_alive()
    if job.was_on_disk or has_failed or seconds >= min(patience, LONGEST_WAIT):
        job.make(build)
    elif job.thread is None and job.spent >= patience:
        job.make_aside(build)
    return job.code


def _after_fork() -> None:
    global _busy
    _busy = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _busy.acquire(), after_in_parent=lambda: _busy.release(), after_in_child=_after_fork
    )
