"""Timing, and one line of the report for each comparison."""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

#: Both sides get their first call, and then this many seconds of further calls.
WARM_UP = 1.0


@dataclass
class Timing:
    answer: Any
    first: float
    warm: float
    #: The longest of the calls in the warm-up, after the first.
    longest: float = 0
    peak: int = 0


def once(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    answer = call()
    return answer, time.perf_counter() - start


def measure(call: Callable[[], Any], *, warm_up: float = WARM_UP, seconds: float = 0.3) -> Timing:
    """The first call; then, after the warm-up, the best of five rounds that last ``seconds`` together."""
    answer, first = once(call)
    deadline, latest, longest = time.perf_counter() + warm_up, first, 0.0
    while not longest or time.perf_counter() + latest < deadline:
        answer, latest = once(call)
        longest = max(longest, latest)
    repeats = max(1, int(seconds / 5 / latest))

    def batch() -> None:
        for _ in range(repeats):
            call()

    rounds = [once(batch)[1] / repeats for _ in range(5 if latest < 0.5 else 1 if latest < 2 else 0)]
    return Timing(answer, first, min(rounds, default=latest), longest)


def ours(call: Callable[[], Any], *, warm_up: float = WARM_UP) -> Timing:
    """As ``measure``, and then the peak memory of one more call."""
    timing = measure(call, warm_up=warm_up)
    tracemalloc.start()
    call()
    timing.peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return timing


def single(seconds: float) -> Timing:
    """A call that is made only once."""
    return Timing(None, seconds, seconds)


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


def report(work: str, mine: Timing, peer: str, theirs: Timing, target: float) -> None:
    ratio = theirs.warm / mine.warm
    print(
        f"{work:<44} {duration(mine.warm):>9} | {peer:<22} {duration(theirs.warm):>9} | {ratio:7.1f}x, target "
        f"{target:g}x {'met' if ratio >= target else 'MISSED':<6} | first calls {duration(mine.first)} and "
        f"{duration(theirs.first)}; our longest after it {duration(mine.longest)}, peak {mine.peak / 1e6:.1f} MB",
        flush=True,
    )


def compare(
    work: str, mine: Timing, peer: str, call: Callable[[], Any], target: float, tolerance: float = 1e-9
) -> None:
    """Time the peer, check that the answers agree, and print the ratio."""
    theirs = measure(call)
    agree(mine.answer, theirs.answer, tolerance)
    report(work, mine, peer, theirs, target)
