"""Spreading kernels that release the interpreter lock over the machine's cores."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import cache

from symlmg.errors import InputError

#: Work is cut into pieces of about this many seconds at most, so Ctrl-C is heard between them.
LONGEST_PIECE = 0.05
#: Waking another thread costs about this many seconds.
SHORTEST_PIECE = 4e-5

_helper = threading.local()


@cache
def thread_count() -> int:
    """Numba's setting, or else the cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    setting = os.environ.get("NUMBA_NUM_THREADS", "").strip()
    if setting and not (setting.isdecimal() and int(setting)):
        raise InputError(f"NUMBA_NUM_THREADS is {setting!r}; set it to a positive whole number, or unset it.")
    return int(setting or cores or 1)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(thread_count() - 1, 1), thread_name_prefix="symlmg")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def in_pieces(
    work: Callable[[int, int], None], count: int, seconds: float, *, multiple: int = 1, threaded: bool = True
) -> None:
    """Call ``work(start, stop)`` on ranges that cover ``range(count)``, which takes about ``seconds`` in all.

    Unless ``threaded``, the ranges come in order.
    """
    threads = min(thread_count(), int(seconds / SHORTEST_PIECE) or 1) if threaded else 1
    pieces = threads * (1 + int(seconds / threads / LONGEST_PIECE))
    if pieces == 1:
        return work(0, count)
    size = -(-count // (pieces * multiple)) * multiple
    starts, abandoned = deque(range(0, count, size)), threading.Event()

    def drain() -> None:
        while not abandoned.is_set():
            try:
                start = starts.popleft()
            except IndexError:
                return
            work(start, min(start + size, count))

    def assist() -> None:
        _helper.abandoned = abandoned
        drain()

    helpers = [_pool().submit(assist) for _ in range(threads - 1)]
    try:
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    except BaseException:
        abandoned.set()
        wait([helper for helper in helpers if not helper.cancel()])
        raise


def stop_if_abandoned() -> None:
    """Ctrl-C reaches only the main thread, so a long piece of work calls this now and then."""
    if hasattr(_helper, "abandoned") and _helper.abandoned.is_set():
        raise CancelledError
