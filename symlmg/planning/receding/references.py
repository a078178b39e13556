"""The values of a controller's parameters, such as references and obstacles, which any step may change."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.symbols import names_of
from symlmg.inputs.reading import is_function, read_floats
from symlmg.inputs.types import Numbers
from symlmg.planning.problem_structure import Bound

from .memory import PlanMemory

#: One number, one for each time of the horizon from now on, or a function of an array of step numbers.
Reference: TypeAlias = Numbers | Callable[[Array], Numbers]


class References:
    def __init__(self, problem: Bound) -> None:
        self.symbols, self.steps, self.first = problem.model.parameters, problem.steps, 2 * problem.model.m
        names = list(map(str, self.symbols))
        self.places: dict[Any, int] = {name: i for i, name in enumerate(names) if names.count(name) == 1}
        self.places |= {symbol: i for i, symbol in enumerate(self.symbols)}
        self.values: list[Any] = [None] * len(self.symbols)
        #: Whether the next step must write them.
        self.is_new = True

    def copy(self) -> Self:
        other = copy.copy(self)
        other.values = list(self.values)
        return other

    def update(self, parameters: Mapping[Any, Reference] | None, named: dict[str, Reference]) -> None:
        """A refusal changes nothing."""
        if not isinstance(parameters, dict | Mapping | None):
            raise InputError(f"parameters is {parameters!r}; give a dictionary such as {{a: 1}}.")
        values = list(self.values)
        for key, value in (*(parameters or {}).items(), *named.items()):
            i = self.places.get(key)
            if i is None and (i := self.places.get(str(key))) is None:
                raise InputError(
                    f"parameters names {key}, which this controller does not read at run time. It reads "
                    f"{names_of(self.symbols) or 'none'}; for anything else, make a new one."
                )
            values[i] = value if isinstance(value, float) or is_function(value) else self._read(value, key)
        self.values, self.is_new = values, True

    def _read(self, value: Any, key: Any) -> Array:
        """With the times on the first axis, and a batch on any others."""
        array = read_floats(value, f"The value of {key}", allow="nan inf")
        if array.size == 1:
            return array.reshape(())
        if len(array) not in (1, self.steps, self.steps + 1):
            raise InputError(
                f"The value of {key} has shape {array.shape}; give one number, one for each of the {self.steps + 1} "
                "times from now on, or a function of the step numbers. A batch goes on further axes."
            )
        return array[np.minimum(np.arange(self.steps + 1), len(array) - 1)]

    def at(self, t: int) -> list[Any]:
        """Each parameter's numbers for the horizon that starts at step ``t``."""
        found = []
        for symbol, value in zip(self.symbols, self.values):
            if value is None:
                raise InputError(
                    f"The symbol {symbol} has no value yet. Give it one with parameters={{{symbol}: ...}}, here or to "
                    "mpc; or for a LinearSystem, name the symbols of the state and the control with x= and u=."
                )
            found.append(self._read(value(np.arange(t, t + self.steps + 1)), symbol) if callable(value) else value)
        return found

    def typical(self) -> list[Array]:
        """The numbers at the first step, with one or minus one for a parameter that has none yet."""
        filled = self.copy()
        for i, symbol in enumerate(self.symbols):
            if self.values[i] is None:
                filled.values[i] = -1.0 if symbol.is_nonpositive else 1.0
        return list(map(np.asarray, filled.at(0)))

    def write(self, memories: list[PlanMemory], batch: tuple[int, ...], t: int) -> None:
        for i, value in enumerate(self.at(t)):
            if isinstance(value, float) or value.ndim < 2:
                for memory in memories:
                    memory.work.numbers.data[:, self.first + i] = value
            elif value.shape[1:] == batch or value[0].size == len(memories) == 1:
                for memory, column in zip(memories, value.reshape(len(value), -1).T):
                    memory.work.numbers.data[:, self.first + i] = column
            else:
                raise InputError(
                    f"The value of {self.symbols[i]} is for a batch of shape {value.shape[1:]}, and x is one of shape "
                    f"{batch}; make them agree."
                )
        self.is_new = any(map(callable, self.values))
