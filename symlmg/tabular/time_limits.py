"""A system's time limit, which no table of values by state can express unless it never binds."""

from collections.abc import Callable

import numpy as np

from symlmg.errors import InputError
from symlmg.models.criteria import Criterion, FiniteHorizon, FirstExit
from symlmg.models.finite import FiniteSystem, Tabular

from .factored import Chain

#: A limit binds where a run outlasts it with this discounted chance.
BINDING = 1e-6


def require_within_time_limit(system: Tabular, criterion: Criterion, chain: Callable[[int], Chain]) -> None:
    """``chain(t)`` gives the solution's transitions. An episode is over in a state that no action leaves."""
    if (limit := system.time_limit) is None or not isinstance(system, FiniteSystem):
        return
    if isinstance(criterion, FiniteHorizon) and criterion.steps <= limit:
        return
    varies = isinstance(criterion, FiniteHorizon)
    moves = chain(0)
    going = (
        ~criterion.terminal
        if isinstance(criterion, FirstExit)
        else np.any([P.diagonal() != 1 for P in system.P], axis=0)
    )
    running = going * 1.0
    for t in reversed(range(limit)):
        running = going * float(criterion.discount) * ((chain(t) if varies else moves) @ running)
        if running.max() <= BINDING:
            return
    raise InputError(
        f"The system's time limit of {limit} steps cuts off runs from state {running.argmax()}, and the criterion "
        f"looks past it. Use FiniteHorizon({limit}) to count the limit, or env.unwrapped to do without it."
    )
