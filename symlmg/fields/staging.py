"""Solvers as ordinary Python that a trace can hold whole, branches and loops included.

On numbers, a ``@staged`` function simply runs. Within a kernel's trace, its statements are walked instead:

- ``if``, ``while``, ``break``, ``continue`` and ``return`` become real jumps where they depend on traced numbers.
- ``range`` is unrolled if its bounds are constants, and is a loop otherwise. ``field.range`` is always a loop.
- A variable keeps its kind and shape through a loop, and must have a value before the loop to have one after it.
- An array variable that is rebound on a run-time path holds a read-only copy, and no longer a view.
- Only arguments and a ``field.buffer`` can change in place on a run-time path, or take a run-time index.
"""

import inspect
from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from .base import Field
from .tracing.flow import Flow, active_flow
from .tracing.signatures import built, call_procedure, give_back, parameter, passable, signature_of
from .tracing.walker import Walker

P = ParamSpec("P")
R = TypeVar("R")


def _flow_for(args: tuple[Any, ...]) -> Flow | None:
    """Work in another field is not traced, even in the middle of a trace."""
    flow = active_flow()
    return None if flow is None or any(isinstance(arg, Field) and arg.name != "trace" for arg in args) else flow


def staged(function: Callable[P, R]) -> Callable[P, R]:
    """A trace holds a copy of the function for each call."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        flow = _flow_for(args)
        return function(*args, **kwargs) if flow is None else Walker(flow, function, args, kwargs).result()

    return run


def subroutine(function: Callable[P, R]) -> Callable[P, R]:
    """A trace holds the function once, and calls it. Positional numbers are run-time, and keywords are constants."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        flow = _flow_for(args)
        return function(*args, **kwargs) if flow is None else traced_call(flow, function, args, kwargs)

    return run


def traced_call(
    flow: Flow,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    lengths: Collection[str] = (),
) -> Any:
    """Call a function from a trace. Within lanes, it is copied instead."""
    function = inspect.unwrap(function)
    if flow.lanes:
        return Walker(flow, function, args, kwargs).result()
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = passable(flow, bound.args)
    signatures = signatures_of(function, arguments, lengths)
    key = function, signatures, tuple(bound.kwargs.items())
    if key not in flow.library:
        flow.library[key] = traced_procedure(function, signatures, bound.kwargs, flow.library)
    return call_procedure(flow, flow.library[key], arguments)


def signatures_of(function: Callable[..., Any], args: tuple[Any, ...], lengths: Collection[str]) -> tuple[Any, ...]:
    return tuple(signature_of(*named, lengths) for named in zip(args, _argument_names(function, len(args))))


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first positional arguments."""
    code = inspect.unwrap(function).__code__
    named = code.co_varnames[: code.co_argcount]
    return [named[i] if i < len(named) else f"argument{i}" for i in range(count)]


def traced_procedure(
    function: Callable[..., Any], signatures: tuple[Any, ...], constants: dict[str, Any], library: dict[Any, Flow]
) -> Flow:
    """The trace of a function whose positional arguments have these signatures."""
    function = inspect.unwrap(function)
    flow = Flow(function.__name__.strip("_"), library=library)
    flow.arguments = dict(zip(_argument_names(function, len(signatures)), signatures))
    with flow.tracing():
        arguments = [built(signature, name, partial(parameter, flow)) for name, signature in flow.arguments.items()]
        give_back(flow, Walker(flow, function, arguments, constants).result())
    return flow
