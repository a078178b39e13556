"""Sensors given as SymPy expressions of the state."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.algebra.cubature import whole_turns
from symlmg.algebra.symbolic.parsing import check_namesakes
from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import InputError
from symlmg.fields import Array, symbols_in
from symlmg.fields.symbols import names_of
from symlmg.inputs.reading import read_array, read_float, read_vector

from .angles import assumed_period, sensor_period, state_periods, unwrapped
from .other_symbols import other_symbols, sorted_symbols

#: The position of each sensor that is said to read an angle, alone or with the size of its whole turn.
Angles = tuple[int | tuple[int, float], ...]


class Sensing(NamedTuple):
    #: As typed, and without any explicit wrapping.
    formulas: tuple[Any, ...]
    smooth: tuple[Any, ...]
    #: Zero for a sensor that reads no angle.
    periods: tuple[Any, ...]
    x: tuple[Any, ...]
    parameters: tuple[Any, ...]

    @staticmethod
    @lru_cache(maxsize=32)
    def of(
        sensors: tuple[Any, ...],
        angles: Angles | None,
        law: tuple[Any, ...],
        x: tuple[Any, ...],
        *,
        is_rate: bool,
    ) -> "Sensing":
        formulas = tuple(map(sympy.sympify, sensors))
        of_states = state_periods([sympy.sympify(step) for step in law], x, formulas, is_rate=is_rate)
        periods = [sensor_period(formula, x, of_states) for formula in formulas]
        if angles is not None:
            said = dict((i, periods[i] or assumed_period(formulas[i])) if isinstance(i, int) else i for i in angles)
            periods = [sympy.sympify(said.get(i, 0)) for i in range(len(formulas))]
        smooth = [unwrapped(formula, x).formula if period else formula for formula, period in zip(formulas, periods)]
        return Sensing(formulas, tuple(smooth), tuple(periods), x, sorted_symbols(other_symbols([*formulas], x)))

    def traced(self, x: Array, known: dict[Any, Any]) -> Array:
        """The readings without noise, on traced numbers; ``known`` holds those of the parameters."""
        return Tracer(known | dict(zip(self.x, x)), "sensors").array(np.array(self.formulas))

    def innovation(self, y: Array, x: Array, known: dict[Any, Any]) -> Array:
        """``y`` less the readings at ``x``, with angles wrapped; likewise traced."""
        miss = y - self.traced(x, known)
        return miss - whole_turns(miss, Tracer(known).array(np.array(self.periods)))


@lru_cache(maxsize=32)
def innovator(sensing: Sensing) -> Runner:
    """The innovations from rows ``[x, y]`` and the parameters' values."""
    routine, n = Routine("innovations"), len(sensing.x)
    x, y = np.split(routine.array("row", n + len(sensing.formulas)), [n])
    known = dict(zip(sensing.parameters, routine.array("p", len(sensing.parameters))))
    return Runner(routine.returns(out=sensing.innovation(y, x, known)))


@lru_cache(maxsize=32)
def reader(sensing: Sensing) -> Runner:
    """The readings from rows of states and the parameters' values."""
    routine = Routine("readings")
    x = routine.array("x", len(sensing.x))
    known = dict(zip(sensing.parameters, routine.array("p", len(sensing.parameters))))
    return Runner(routine.returns(out=sensing.traced(x, known)))


def read_sensors(sensors: Any, x: tuple[Any, ...], u: tuple[Any, ...]) -> Array:
    sensors = read_array(sensors, "sensors")
    if not sensors.size:
        raise InputError("sensors is empty; give one expression in x for each sensor, or leave it out.")
    sensors = read_vector(sensors, "sensors", sensors.size)
    check_namesakes(symbols_in(sensors), x + u)
    if controls := {control for control in u if sympy.Tuple(*sensors).has(control)}:
        raise InputError(
            f"sensors holds the control {names_of(controls)}, but a reading comes before its step's control; keep the "
            "last control as one more state."
        )
    return sensors


def read_angles(angles: Any, count: int) -> Angles | None:
    if angles is None:
        return None
    places = [*angles] if isinstance(angles, Mapping) else np.atleast_1d(np.asarray(angles, dtype=object)).tolist()
    if not all(isinstance(i, int | np.integer) and not isinstance(i, bool) and 0 <= i < count for i in places):
        raise InputError(f"angles is {angles!r}; give the positions of sensors, from 0 to {count - 1}.")
    if isinstance(angles, Mapping):
        return tuple((int(i), read_float(angles[i], f"angles[{i}]", above=0)) for i in sorted(places))
    return tuple(sorted(set(map(int, places))))
