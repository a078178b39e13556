"""Timing, and one line of the report for each comparison."""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

WARM_UP = 2.5


@dataclass
class Timing:
    answer: Any
    first: float
    warm: float
    peak: int = 0


def once(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    answer = call()
    return answer, time.perf_counter() - start


def measure(call: Callable[[], Any], *, seconds: float = 0.3, memory: bool = False) -> Timing:
    """The first call; then, after warming up for ``seconds``, the best of five rounds that last as long together."""
    answer, first = once(call)
    deadline, latest = time.perf_counter() + seconds, first
    while time.perf_counter() < deadline or latest == first:
        answer, latest = once(call)
    answer, latest = once(call) if latest < 1 else (answer, latest)
    repeats = max(1, int(seconds / 5 / latest))

    def batch() -> None:
        for _ in range(repeats):
            call()

    timing = Timing(answer, first, min([latest, *(once(batch)[1] / repeats for _ in range(5 if latest < 0.5 else 0))]))
    if memory:
        tracemalloc.start()
        call()
        timing.peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return timing


def ours(call: Callable[[], Any], *, warm_up: float = WARM_UP) -> Timing:
    """Time a call into symlmg, warming up for long enough that it has chosen to compile."""
    first = once(call)[1]
    deadline = time.perf_counter() + warm_up - first
    while time.perf_counter() < deadline:
        call()
    timing = measure(call, memory=True)
    timing.first = first
    return timing


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def agree(found: Any, expected: Any, tolerance: float = 1e-9) -> None:
    pairs = zip(found, expected) if isinstance(found, tuple) else [(found, expected)]
    for a, b in pairs:
        a, b = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
        error = abs(a - b.reshape(a.shape)).max() / max(abs(b).max(), 1e-300)
        if not error <= tolerance:
            raise SystemExit(f"The answers differ by {error:.1e}.")


def report(work: str, mine: Timing, peer: str, theirs: float, target: float) -> None:
    ratio = theirs / mine.warm
    print(
        f"{work:<44} {duration(mine.warm):>9} | {peer:<22} {duration(theirs):>9} | {ratio:7.1f}x, target {target:g}x "
        f"{'met' if ratio >= target else 'MISSED':<6} | first {duration(mine.first):>8}, peak {mine.peak / 1e6:.1f} MB",
        flush=True,
    )


def compare(
    work: str, mine: Timing, peer: str, call: Callable[[], Any], target: float, tolerance: float = 1e-9
) -> None:
    """Time the peer, check that the answers agree, and print the ratio."""
    theirs = measure(call)
    agree(mine.answer, theirs.answer, tolerance)
    report(work, mine, peer, theirs.warm, target)
