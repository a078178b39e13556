"""A progress bar for work that turns out to be long, on a terminal or in a notebook."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
QUIET_SECONDS = 1.0


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """Iterate over ``items``. The bar appears after a second, and never in a log file or a pipe."""
    start, remaining = time.monotonic(), iter(items)
    for done, item in enumerate(remaining, 1):
        yield item
        if time.monotonic() - start > QUIET_SECONDS and sys.stderr is not None:
            from tqdm.auto import tqdm

            hidden = False if "ipykernel" in sys.modules else None
            yield from tqdm(remaining, what, total, leave=False, initial=done, disable=hidden)
            return
