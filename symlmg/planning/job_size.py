"""Refusing jobs that are too large to hold."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from symlmg.errors import LimitError
from symlmg.lq.regulators.recursion import MOST_NUMBERS

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def require_room(numbers: int, what: str) -> None:
    if numbers > MOST_NUMBERS:
        raise LimitError(f"{what} would pass the limit of {MOST_NUMBERS:,} numbers; make the job smaller.")


def within_memory(solver: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The solver, with ``LimitError`` for a job that is within the limits but past this process's memory."""

    @wraps(solver)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return solver(*arguments, **options)
        except MemoryError as error:
            raise LimitError(f"{solver.__name__} needs more memory than there is; make the job smaller.") from error

    return guarded
