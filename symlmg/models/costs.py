"""What a run costs. A policy that a solver returns carries these, so that ``simulate`` can report them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array
from symlmg.inputs.returned import checked_call, read_batch

from .criteria import at_step


@dataclass(frozen=True)
class Costs:
    """``state(x, t)``, ``control(x, u, t)`` and ``final(x)`` on batches; the last counts only after ``steps`` steps."""

    state: Callable[[Array, int], Array] | None = None
    control: Callable[[Array, Array, int], Array] | None = None
    final: Callable[[Array], Array] | None = None
    steps: int | None = None
    discount: Any = 1
    #: Whether each state ends the run.
    terminal: Callable[[Array], Array] | None = None


def required_arguments(function: Callable[..., Any]) -> int:
    """How many of ``(x, u, t)`` a user's cost takes. An argument with a default is a setting of its own."""
    return sum(parameter.default is parameter.empty for parameter in inspect.signature(function).parameters.values())


def state_cost(cost: Any, x: Array, t: int) -> Array:
    """For one function of the state or one for each step; on a finite system, for a table."""
    if isinstance(cost, np.ndarray):
        return FLOAT.array(at_step(cost, t, 1))[x]
    function = cost[t] if isinstance(cost, list | tuple) else cost
    return read_batch(function(x) if t else checked_call(function, "cost", x), "cost", len(x), 1)[:, 0]


def effort(R: Array, x: Array, u: Array, t: int) -> Array:
    return ((u @ FLOAT.array(at_step(R, t))) * u).sum(axis=-1) / 2
