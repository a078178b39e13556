"""Spreading kernels that release the interpreter lock over the machine's cores."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, wait
from contextlib import contextmanager
from functools import cache

from symlmg.errors import InputError

#: Work is cut into pieces of about this many seconds at most, so Ctrl-C is heard between them.
LONGEST_PIECE = 0.05
#: Waking another thread costs about this many seconds.
SHORTEST_PIECE = 4e-5
#: A thread that compiles beside a program works for this many seconds, and then rests as long.
TURN = 0.02
#: The second is what process pools such as joblib's set in their workers.
SETTINGS = ("SYMLMG_THREADS", "NUMBA_NUM_THREADS")


class _ThisThread(threading.local):
    #: Set once the caller that this thread helps has been interrupted.
    abandoned: threading.Event | None = None
    end_of_turn: float | None = None


_this_thread = _ThisThread()


@cache
def thread_count() -> int:
    """The user's setting, or else the cores that this process may use."""
    for name in SETTINGS:
        if setting := os.environ.get(name, "").strip():
            if not (setting.isdecimal() and int(setting)):
                raise InputError(f"{name} is {setting!r}; set it to a positive whole number, or unset it.")
            return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool() -> Executor:
    from concurrent.futures import ThreadPoolExecutor  # Even this fails once the main thread has ended.

    return ThreadPoolExecutor(max(thread_count() - 1, 1), thread_name_prefix="symlmg")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _helpers(assist: Callable[[], None], count: int) -> list[Future[None]]:
    """Pools close when the main thread ends. Other threads and exit handlers go on, and then work alone."""
    helpers = []
    try:
        for _ in range(count):
            helpers.append(_pool().submit(assist))
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
    return helpers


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
        _this_thread.abandoned = abandoned
        drain()

    helpers = _helpers(assist, threads - 1)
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
    if _this_thread.abandoned and _this_thread.abandoned.is_set():
        raise CancelledError


@contextmanager
def taking_turns(after: float) -> Iterator[None]:
    """Within this, and from that time on, ``give_way`` leaves half of the time to other threads.

    Python alone would not: each NumPy operation gives up the interpreter lock, and waits 5 ms to have it back.
    """
    _this_thread.end_of_turn = after
    try:
        yield
    finally:
        _this_thread.end_of_turn = None


def give_way() -> None:
    """Long work in Python calls this often."""
    if (
        (end := _this_thread.end_of_turn) is not None
        and time.perf_counter() > end
        and threading.main_thread().is_alive()
    ):
        time.sleep(TURN)
        _this_thread.end_of_turn = time.perf_counter() + TURN
