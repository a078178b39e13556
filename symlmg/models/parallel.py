"""Independent jobs, run here or on any ``concurrent.futures`` executor, with the same seeded results."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any, TypeVar

import numpy as np

from ..errors import InputError
from ..progress import progress

T = TypeVar("T")


def sweep(
    function: Callable[..., T], values: Iterable[Any], *, executor: Executor | None = None, rng: Any = None
) -> list[T]:
    """``[function(value) for value in values]``, spread over an executor if one is given.

    With ``rng``, the call is ``function(value, generator)``, and each value gets a stream of its own, so that
    results do not depend on where or in what order jobs run. For Dask, pass ``client.get_executor()``.

    >>> import symlmg as sl
    >>> sl.sweep(lambda r: round(sl.dare(1, 1, 1, r).K.item(), 3), [1, 10])
    [0.618, 0.27]
    """
    jobs: list[tuple[Any, ...]] = [(value,) for value in values]
    if rng is not None:
        seeds = np.random.SeedSequence(np.random.default_rng(rng).integers(2**63, size=2)).spawn(len(jobs))
        jobs = [(*job, seed) for job, seed in zip(jobs, seeds)]
    if executor is None:
        return [_run(function, *job) for job in progress(jobs, "sweep", len(jobs))]
    if not hasattr(executor, "submit"):
        raise InputError(f"executor is a {type(executor).__name__}; give a concurrent.futures executor.")
    futures = [executor.submit(_run, function, *job) for job in jobs]
    try:
        return [future.result() for future in progress(futures, "sweep", len(futures))]
    except BaseException:
        for future in futures:
            future.cancel()
        raise


def _run(function: Callable[..., T], value: Any, *seed: np.random.SeedSequence) -> T:
    """The generator is made here, so a job that is run again after a worker's death draws the same numbers."""
    return function(value, *map(np.random.default_rng, seed))
