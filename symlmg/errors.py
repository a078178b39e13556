"""Every refusal of the library, under one base class."""

from typing import Any


class SymlmgError(Exception):
    """Base class of all errors that symlmg raises on purpose."""


class InputError(SymlmgError, ValueError):
    """An argument is malformed. The message names it, the cause and the remedy."""


class LimitError(InputError):
    """The job is larger than a documented limit."""


class IllPosedError(InputError):
    """The arguments are well formed, but the quantity asked for is infinite or undefined."""


class ConvergenceError(SymlmgError):
    """An iteration stopped short of its tolerance. ``last`` holds its best iterate."""

    def __init__(self, message: str, last: Any = None) -> None:
        super().__init__(message)
        self.last = last
