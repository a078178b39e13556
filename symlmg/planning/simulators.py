"""Step-by-step simulators, Gymnasium environments among them, behind one interface."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import InputError
from ..fields import FLOAT
from ..fields.reading import read_count
from ..models.criteria import MOST_STEPS, Criterion, FiniteHorizon


class Gymnasium:
    """A private copy of an environment that is put into any state before each step. Rewards become costs."""

    def __init__(self, env: Any) -> None:
        self.env = copy.deepcopy(env.unwrapped)
        self.env.render_mode = None
        self.attribute = next((name for name in ("state", "s") if getattr(self.env, name, None) is not None), None)
        if self.attribute is None:
            raise InputError(
                "The environment has no state or s attribute to set; call its reset() first, or wrap it in an "
                "object with step(state, action)."
            )
        self.state, space = copy.copy(getattr(self.env, self.attribute)), self.env.action_space
        self.actions = int(space.n) if hasattr(space, "n") else None
        self.limits = (space.low, space.high) if hasattr(space, "low") else None

    def step(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        setattr(self.env, str(self.attribute), copy.copy(state))
        self.env.np_random = rng
        if hasattr(self.env, "steps_beyond_terminated"):
            self.env.steps_beyond_terminated = None
        _, reward, ended, _, _ = self.env.step(action)
        return getattr(self.env, str(self.attribute)), -float(reward), bool(ended)


class Simulator:
    """``step(state, action)`` gives the next state, the cost and whether the episode has ended.

    The user's object has ``step(state, action)``, with an ``rng`` argument if it is random. That returns
    ``(next, cost)`` or ``(next, cost, done)``; or only the next state, when a function ``cost(state, action)`` is
    given.
    """

    def __init__(self, system: Any, cost: Any, actions: Any, rng: np.random.Generator) -> None:
        self.system = Gymnasium(system) if hasattr(system, "unwrapped") else system
        method = getattr(self.system, "step", self.system)
        if not callable(method) or not (cost is None or callable(cost)):
            raise InputError(
                "system must have step(state, action), and cost must be a function (state, action) or None."
            )
        self.method: Callable[..., Any] = method
        self.extra = {"rng": rng} if "rng" in inspect.signature(method).parameters else {}
        self.cost = cost
        self.listed = getattr(self.system, "actions", None) if actions is None else actions

    def start(self, state: Any) -> Any:
        if state is None and not hasattr(self.system, "state"):
            raise InputError("The first state is None; give one.")
        return self.system.state if state is None else state

    def actions(self, state: Any) -> Any:
        """The actions open in a state."""
        listed = self.listed(state) if callable(self.listed) else self.listed
        if listed is None:
            raise InputError("actions is missing; give a count, a list, or a function of the state.")
        return range(listed) if isinstance(listed, int | np.integer) else listed

    def step(self, state: Any, action: Any) -> tuple[Any, float, bool]:
        result = self.method(copy.copy(state), action, **self.extra)
        if self.cost is not None:
            following, _, ended = result if isinstance(self.system, Gymnasium) else (result, None, False)
            cost = self.cost(state, action)
        elif isinstance(result, tuple) and len(result) in (2, 3):
            following, cost, ended = (*result, False)[:3]
        else:
            raise InputError("With no cost given, step must return (next state, cost) or (next state, cost, done).")
        if not np.isfinite(cost) or (isinstance(following, np.ndarray | float) and np.any(following != following)):
            raise InputError(
                f"The simulator returned NaN or an infinite cost for the state {state} and the action {action}; "
                "correct it."
            )
        return following, float(np.reshape(cost, ())), bool(ended)


class Endings:
    """A criterion's terminal states and final cost, for a simulator's states."""

    def __init__(self, criterion: Criterion) -> None:
        self.terminal, self.final = getattr(criterion, "terminal", None), getattr(criterion, "final", None)
        self.listed = set()
        if isinstance(self.terminal, np.ndarray):
            self.listed = set(
                (np.flatnonzero(self.terminal) if self.terminal.dtype == bool else self.terminal).tolist()
            )

    def is_terminal(self, state: Any) -> bool:
        if callable(self.terminal):
            return bool(self.terminal(state))
        return bool(self.listed) and state in self.listed

    def final_cost(self, state: Any) -> float:
        if callable(self.final):
            return float(self.final(state))
        table = FLOAT.array(0 if self.final is None else self.final)
        return float(table[state] if table.ndim else table)


def steps_that_matter(criterion: Criterion, given: Any, name: str, *, negligible: float, otherwise: int) -> int:
    """The ``given`` count, within the horizon; by default the horizon, or until the discount is ``negligible``."""
    if given is not None:
        return min(read_count(given, name, least=1, most=MOST_STEPS), getattr(criterion, "steps", MOST_STEPS))
    if isinstance(criterion, FiniteHorizon):
        return criterion.steps
    discount = float(criterion.discount)
    return otherwise if discount == 1 else max(1, math.ceil(math.log(negligible) / math.log(max(discount, 1e-300))))
