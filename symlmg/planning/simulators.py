"""Step-by-step simulators, Gymnasium environments among them, behind one interface."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from symlmg.errors import InputError
from symlmg.inputs.reading import read_count, read_floats, read_indices
from symlmg.libraries import Duck
from symlmg.models.criteria import MOST_STEPS, Criterion, FiniteHorizon
from symlmg.models.linear import LinearSystem
from symlmg.models.nonlinear import NonlinearSystem
from symlmg.models.protocols import GymnasiumEnvironment

from .environments import Environment
from .functions import CostReader, dynamics_of, with_values
from .parameters import Parameters
from .problem_structure import symbols_of
from .trajectory import read_start


class Stepper(Protocol):
    """A user's simulator."""

    @property
    def step(self) -> Callable[..., object]: ...


@runtime_checkable
class _HasState(Protocol, metaclass=Duck):
    @property
    def state(self) -> object: ...


Simulated: TypeAlias = Stepper | GymnasiumEnvironment | Callable[..., object]
#: A count, a list, or a function of the state that gives either.
Actions: TypeAlias = int | Iterable[object] | Callable[..., int | Iterable[object]]


def read_cost(value: Any, source: str, state: Any, *, allow_infinity: bool = False) -> float:
    """The one number that a function has returned."""
    if not isinstance(value, float | int):
        array = read_floats(value, f"The cost from {source}", allow="nan inf")
        if array.size != 1:
            raise InputError(f"{source} returned a cost of shape {array.shape} in the state {state}; return a number.")
        value = array.item()
    if not math.isfinite(value) and not (allow_infinity and value == math.inf):
        raise InputError(f"{source} returned NaN or an infinite cost in the state {state}; correct it.")
    return float(value)


def read_index(state: Any, name: str, size: int) -> int:
    """One state of a finite system."""
    if (indices := read_indices(state, name, size)).size != 1:
        raise InputError(f"{name} has shape {indices.shape}; give the index of one state.")
    return int(indices.item())


def private(state: Any) -> Any:
    """A copy that a user's function may change."""
    return copy.deepcopy(state) if isinstance(state, np.ndarray) or not np.isscalar(state) else state


class Simulator:
    """``step(state, action, t)`` gives the next state, the cost and whether the episode has ended.

    The user's object has ``step(state, action)``, with an ``rng`` argument if it is random. That returns
    ``(next, cost)`` or ``(next, cost, done)``; or only the next state, when a ``cost`` is given. Episodes are run
    one after another, each from ``start`` at time zero.
    """

    def __init__(
        self, system: Any, cost: Any, criterion: Criterion, state: Any, actions: Any, rng: np.random.Generator
    ) -> None:
        values = Parameters(None)
        self.environment = Environment(system, rng) if isinstance(system, GymnasiumEnvironment) else None
        self.system = self.environment or with_values(system, values)
        self.method = dynamics_of(self.system, criterion, rng)
        self.start = self._read_start(state)
        self.listed = self._read_actions(actions)
        continuous = isinstance(system, LinearSystem | NonlinearSystem)
        n = np.size(self.start) if isinstance(self.start, np.ndarray) or continuous else 1
        limits = None if self.environment is None else self.environment.limits
        m = system.control_dim if continuous else 1 if limits is None else limits.shape[1]
        reader = CostReader(criterion, *symbols_of(system, None, None, n, m), values)
        self.cost = None if cost is None else reader.running(cost)
        self.terminal, final = getattr(criterion, "terminal", None), getattr(criterion, "final", None)
        if isinstance(final, np.ndarray) and final.ndim == 1:
            self.final = self._final_table(final)
        else:
            is_number = isinstance(final, np.ndarray) and not final.ndim and final.dtype != object
            self.final = (lambda state: final) if is_number else reader.final()

    def _read_start(self, state: Any) -> Any:
        if state is None:
            if not isinstance(self.system, _HasState):
                raise InputError("The first state is None; give one.")
            return private(self.system.state)
        if isinstance(self.system, LinearSystem | NonlinearSystem):
            return read_start(state, self.system.dim)
        return state if self.environment is None else self.environment.read_state(state)

    def _read_actions(self, actions: Any) -> Any:
        listed = getattr(self.system, "actions", None) if actions is None else actions
        return listed if listed is None or callable(listed) else self._as_list(listed, actions is not None)

    def _as_list(self, listed: Any, from_user: bool) -> Any:
        if not np.iterable(listed):
            listed = range(read_count(listed, "actions", most=MOST_STEPS))
        elif not isinstance(listed, range | list | tuple | np.ndarray):
            listed = list(listed)
        if self.environment is not None and from_user:
            for action in listed:
                self.environment.read_action(action, bounded=True)
        return listed

    def _final_table(self, table: Any) -> Callable[[Any], Any]:
        if not isinstance(self.terminal, np.ndarray) or self.terminal.dtype == bool or len(table) != len(self.terminal):
            return lambda state: self.entry(table, state, "final")
        listed = self.terminal.tolist()
        return lambda state: table[listed.index(self.index(state, "final"))]

    def index(self, state: Any, name: str) -> int:
        """The row of a table that belongs to a state."""
        if not isinstance(state, int | np.integer):
            raise InputError(f"{name} is a table, but the state {state} is no whole number; give a function instead.")
        space = self.environment and getattr(self.environment.layers[-1], "observation_space", None)
        return int(state - getattr(space, "start", 0))

    def entry(self, table: Any, state: Any, name: str) -> Any:
        if not 0 <= (row := self.index(state, name)) < len(table):
            raise InputError(f"{name} has {len(table)} rows, and none for the state {state}; give one for each state.")
        return table[row]

    def actions(self, state: Any) -> Any:
        """The actions open in a state."""
        if self.listed is None:
            raise InputError("actions is missing; give a count, a list, or a function of the state.")
        return self._as_list(self.listed(state), True) if callable(self.listed) else self.listed

    def step(self, state: Any, action: Any, t: int) -> tuple[Any, float, bool]:
        result = self.method(private(state), private(action), t)
        if self.cost is not None:
            following, _, ended = result if self.environment else (result, None, False)
            if isinstance(result, tuple) and not self.environment and np.isscalar(state):
                raise InputError("step returns a cost of its own, so give cost=None; or return only the next state.")
            cost = self.cost(private(state), action, t)
        elif isinstance(result, tuple) and len(result) in (2, 3):
            following, cost, ended = (*result, False)[:3]
        else:
            raise InputError("With no cost given, step must return (next state, cost) or (next state, cost, done).")
        if isinstance(following, np.ndarray | float) and np.any(following != following):
            raise InputError(f"The simulator returned NaN for the state {state} and the action {action}; correct it.")
        if isinstance(self.system, LinearSystem | NonlinearSystem):
            if following.size != state.size:
                raise InputError(f"The action {action} is a batch; give one of {self.system.control_dim} numbers.")
            following = following.ravel()
        return following, read_cost(cost, "The simulator", state), bool(ended) or self.is_terminal(following)

    def is_terminal(self, state: Any) -> bool:
        if self.terminal is None:
            return False
        if callable(self.terminal):
            return bool(self.terminal(state))
        if self.terminal.dtype == bool:
            return bool(self.entry(self.terminal, state, "terminal"))
        return bool(self.terminal.size) and self.index(state, "terminal") in self.terminal

    def final_cost(self, state: Any) -> float:
        return read_cost(self.final(private(state)), "final", state)


def steps_that_matter(criterion: Criterion, given: Any, name: str, *, negligible: float, otherwise: int) -> int:
    """The ``given`` count, within the horizon; by default the horizon, or until the discount is ``negligible``."""
    if given is not None:
        return min(read_count(given, name, least=1, most=MOST_STEPS), getattr(criterion, "steps", MOST_STEPS))
    if isinstance(criterion, FiniteHorizon):
        return criterion.steps
    if (discount := float(criterion.discount)) == 1:
        return otherwise
    steps = math.ceil(math.log(negligible) / math.log(max(discount, 1e-300)))
    return read_count(max(1, steps), f"{name}, which follows from the discount,", most=MOST_STEPS)
