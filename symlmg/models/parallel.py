"""Independent jobs, run here or on any ``concurrent.futures`` executor, with the same seeded results."""

import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any, Generic, TypeVar

import numpy as np

from symlmg.errors import InputError
from symlmg.inputs.reading import read_function, read_rng
from symlmg.inputs.types import Seed
from symlmg.progress import progress

from .protocols import Submitting

T = TypeVar("T")


def sweep(
    function: Callable[..., T], values: Iterable[object], *, executor: Executor | None = None, rng: Seed = None
) -> list[T]:
    """``[function(value) for value in values]``, spread over an ``executor`` if one is given.

    With ``rng``, the call is ``function(value, generator)``, and each value gets a stream of its own, so that
    results do not depend on where or in what order jobs run. For Dask, pass ``client.get_executor()``.

    >>> import symlmg as sl
    >>> sl.sweep(lambda r: round(sl.dare(1, 1, 1, r).K.item(), 3), [1, 10])
    [0.618, 0.27]
    """
    read_function(function, "function", "value", *["generator"] * (rng is not None))
    if not np.iterable(values):
        raise InputError(f"values is {values!r}; give a list of them.")
    arguments = list(values)
    seeds: list[Any] = [None] * len(arguments)
    if rng is not None:
        seeds = np.random.SeedSequence(read_rng(rng).integers(2**63, size=2)).spawn(len(arguments))
    jobs = [_Job(function, value, seed) for value, seed in zip(arguments, seeds)]
    if executor is None:
        return [job.run() for job in progress(jobs, "sweep", len(jobs))]
    if not isinstance(executor, Submitting):
        raise InputError(f"executor is a {type(executor).__name__}; give a concurrent.futures executor.")
    futures = [executor.submit(_run, job, uuid.uuid4().int) for job in jobs]
    try:
        return [future.result() for future in progress(futures, "sweep", len(futures))]
    except BaseException:
        for future in futures:
            future.cancel()
        raise


class _Job(Generic[T]):
    """One call. It hides the value from executors such as Dask's, which read tuples and text as instructions."""

    def __init__(self, function: Callable[..., T], value: Any, seed: np.random.SeedSequence | None) -> None:
        self.function, self.value, self.seed = function, value, seed

    def run(self) -> T:
        """The generator is made here, so a job that is run again after a worker's death draws the same numbers."""
        if self.seed is None:
            return self.function(self.value)
        return self.function(self.value, np.random.default_rng(self.seed))


def _run(job: _Job[T], ticket: int) -> T:
    """The ticket tells equal jobs apart, which Dask would otherwise run only once."""
    return job.run()
