"""Which formulas give angles, that is, numbers whose whole turns say nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
from sympy.functions.elementary.trigonometric import TrigonometricFunction

TURN = 2 * sympy.pi


class Unwrapped(NamedTuple):
    #: Equal to the formula up to whole periods, and without its explicit wrapping.
    formula: Any
    #: Zero if the formula is no angle.
    period: Any


def unwrapped(formula: Any, variables: Sequence[Any]) -> Unwrapped:
    """A sum is an angle if it holds a constant multiple of ``atan2`` or of ``Mod``."""
    formula = sympy.sympify(formula)
    if isinstance(formula, sympy.Mod) and not formula.args[1].has(*variables):
        return Unwrapped(unwrapped(formula.args[0], variables).formula, abs(formula.args[1]))
    if isinstance(formula, sympy.atan2):
        sine, cosine = formula.args
        for angle in (cosine.args[0], -cosine.args[0]) if cosine.func is sympy.cos else ():
            if sine == sympy.sin(angle):
                return Unwrapped(unwrapped(angle, variables).formula, TURN)
        return Unwrapped(formula, TURN if formula.has(*variables) else sympy.S.Zero)
    if formula.is_Mul:
        scale, moving = formula.as_independent(*variables, as_Add=False)
        if scale != 1 and (inner := unwrapped(moving, variables)).period:
            return Unwrapped(scale * inner.formula, abs(scale) * inner.period)
    if formula.is_Add:
        parts = [unwrapped(part, variables) for part in formula.args]
        if len(periods := {part.period for part in parts if part.period}) == 1:
            return Unwrapped(sympy.Add(*(part.formula for part in parts)), periods.pop())
    return Unwrapped(formula, sympy.S.Zero)


def _shift(formula: Any, variable: Any, period: Any) -> Any:
    change = formula.xreplace({variable: variable + period}) - formula
    return sympy.expand_mul(change) if change.is_polynomial(variable) else change


def _is_near(value: Any, number: Any) -> bool:
    return bool(value.is_number and abs(sympy.N(value - number)) < 1e-12)


def state_periods(law: Sequence[Any], x: Sequence[Any], sensors: Sequence[Any], *, is_rate: bool) -> list[Any]:
    """A state is an angle if its own step wraps it, or if it enters sines and a whole turn of it changes nothing."""
    steps = [unwrapped(formula, x) for formula in law]
    waves = sympy.Tuple(*law, *sensors).atoms(TrigonometricFunction)
    periods = []
    for i, state in enumerate(x):
        own = [TURN if j == i and not is_rate else 0 for j in range(len(x))]
        turns = any(wave.has(state) for wave in waves) and all(
            _is_near(_shift(step.formula, state, TURN), expected) for step, expected in zip(steps, own)
        )
        turns = turns and not any(_shift(unwrapped(sensor, x).formula, state, TURN).has(*x) for sensor in sensors)
        periods.append(steps[i].period if steps[i].period and not is_rate else TURN if turns else sympy.S.Zero)
    return periods


def sensor_period(sensor: Any, x: Sequence[Any], periods: Sequence[Any]) -> Any:
    """The period of a sensor that wraps, or that reads a multiple of one angle among the states."""
    formula, period = unwrapped(sensor, x)
    if period:
        return period
    angles = [(state, period) for state, period in zip(x, periods) if period and formula.has(state)]
    shifts = {abs(_shift(formula, state, period)) for state, period in angles}
    return shifts.pop() if len(shifts) == 1 and not sympy.Tuple(*shifts).has(*x) else sympy.S.Zero
