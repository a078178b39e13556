"""Which formulas give angles, that is, numbers whose whole turns say nothing."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sympy
from sympy.functions.elementary.trigonometric import TrigonometricFunction

TURN = 2 * sympy.pi
#: How closely a typed number must match: by rounding alone, and with a short constant such as 3.14 or 57.3.
ROUNDED, ROUGHLY = 1e-12, 1e-3


class Unwrapped(NamedTuple):
    #: Equal to the formula up to whole periods, and without its explicit wrapping.
    formula: Any
    #: Zero if the formula is no angle.
    period: Any


def _is_near(value: Any, number: Any, share: float = ROUNDED) -> bool:
    if value == number:
        return True
    both = sympy.Tuple(value, number)
    return all(part.is_number and part.is_real for part in both) and math.isclose(*both, rel_tol=share, abs_tol=ROUNDED)


def _shared(periods: Iterable[Any]) -> Any:
    """Zero unless all that are not zero agree."""
    first, *others = [period for period in periods if period] or [sympy.S.Zero]
    return first if all(_is_near(other, first, ROUGHLY) for other in others) else sympy.S.Zero


def unwrapped(formula: Any, variables: Sequence[Any]) -> Unwrapped:
    """A sum is an angle if it holds a constant multiple of a direction, or of something that is wrapped."""
    formula = sympy.sympify(formula)
    if not formula.has(*variables):
        return Unwrapped(formula, sympy.S.Zero)
    if isinstance(formula, sympy.Mod) and not formula.args[1].has(*variables):
        return Unwrapped(unwrapped(formula.args[0], variables).formula, abs(formula.args[1]))
    if isinstance(formula, sympy.frac):
        return Unwrapped(unwrapped(formula.args[0], variables).formula, sympy.S.One)
    if isinstance(formula, sympy.Piecewise):
        return _without_cases(formula, variables)
    if isinstance(formula, sympy.atan2):
        sine, cosine = formula.args
        for angle in (cosine.args[0], -cosine.args[0]) if cosine.func is sympy.cos else ():
            if sine == sympy.sin(angle):
                return Unwrapped(unwrapped(angle, variables).formula, TURN)
    if formula.is_Mul:
        scale, moving = formula.as_independent(*variables, as_Add=False)
        if scale != 1 and (inner := unwrapped(moving, variables)).period:
            return Unwrapped(scale * inner.formula, abs(scale) * inner.period)
    if formula.is_Add:
        if floored := _without_floor(formula, variables):
            return floored
        parts = [unwrapped(part, variables) for part in formula.args]
        if period := _shared(part.period for part in parts):
            return Unwrapped(sympy.Add(*(part.formula for part in parts)), period)
    return Unwrapped(formula, _period_of_direction(formula, variables))


def _period_of_direction(formula: Any, variables: Sequence[Any]) -> Any:
    if isinstance(formula, sympy.atan2 | sympy.arg):
        return TURN
    if formula.is_Mul and sorted(part.func.__name__ for part in formula.args) == ["acos", "sign"]:
        return TURN
    if isinstance(formula, sympy.atan):
        run = sympy.denom(formula.args[0])
        if run.has(*variables) and not run.xreplace({x: sympy.Dummy(real=True) for x in variables}).is_nonnegative:
            return sympy.pi
    return sympy.S.Zero


def _without_cases(formula: Any, variables: Sequence[Any]) -> Unwrapped:
    """Cases that differ by one turn, in radians or degrees, wrap an angle."""
    last, period = unwrapped(formula.args[-1].expr, variables)
    jumps = [abs(sympy.expand_mul(unwrapped(case.expr, variables).formula - last)) for case in formula.args]
    jump = _shared(jumps)
    if jump and formula.args[-1].cond == sympy.true and any(_is_near(jump, t, ROUGHLY) for t in (period, TURN, 360)):
        return Unwrapped(last, jump)
    return Unwrapped(formula, sympy.S.Zero)


def _without_floor(formula: Any, variables: Sequence[Any]) -> Unwrapped | None:
    """As in ``angle - turn * floor(angle / turn + 1/2)``."""
    for term in formula.args:
        scale, whole = term.as_independent(*variables, as_Add=False)
        if isinstance(whole, sympy.floor | sympy.ceiling):
            rest, counted = formula - term, sympy.expand_mul(-scale * whole.args[0])
            ours, theirs = (part.as_coefficients_dict(*variables) for part in (sympy.expand_mul(rest), counted))
            if all(_is_near(ours[part], share) for part, share in theirs.items() if part.has(*variables)):
                return Unwrapped(unwrapped(rest, variables).formula, abs(scale))
    return None


def _slope(formula: Any, variable: Any) -> Any:
    """Zero unless it is a number."""
    slope = formula.diff(variable) if formula.is_polynomial(variable) else sympy.S.Zero
    return slope if slope.is_number else sympy.S.Zero


def _shift(formula: Any, variable: Any, period: Any) -> Any:
    """The change as a variable goes round once. A wave whose phase moves by one turn stays as it is."""
    moved = {variable: variable + period}
    for wave in formula.atoms(TrigonometricFunction):
        if _is_near(abs(_slope(wave.args[0], variable) * period), TURN):
            moved[wave] = wave
    change = formula.xreplace(moved) - formula
    return sympy.expand_mul(change) if change.is_polynomial(variable) else change


def state_periods(law: Sequence[Any], x: Sequence[Any], sensors: Sequence[Any], *, is_rate: bool) -> list[Any]:
    """A state is an angle if its own step wraps it, or if it enters sines and a whole turn of it changes nothing."""
    steps = [unwrapped(formula, x) for formula in law]
    waves = sympy.Tuple(*law, *sensors).atoms(TrigonometricFunction)
    periods = []
    for i, state in enumerate(x):
        slopes = [abs(_slope(wave.args[0], state)) for wave in waves if wave.has(state)]
        in_degrees = [TURN / slope for slope in slopes if _is_near(360 * slope, TURN, ROUGHLY)]
        turn = min(in_degrees, default=TURN)
        own = [turn if j == i and not is_rate else 0 for j in range(len(x))]
        turns = bool(slopes) and all(
            _is_near(_shift(step.formula, state, turn), expected) for step, expected in zip(steps, own)
        )
        turns = turns and not any(_shift(unwrapped(sensor, x).formula, state, turn).has(*x) for sensor in sensors)
        periods.append(steps[i].period if steps[i].period and not is_rate else turn if turns else sympy.S.Zero)
    return periods


def sensor_period(sensor: Any, x: Sequence[Any], periods: Sequence[Any]) -> Any:
    """The period of a sensor that wraps, or that reads a multiple of one angle among the states."""
    formula, period = unwrapped(sensor, x)
    if period:
        return period
    shifts = [abs(_shift(formula, state, period)) for state, period in zip(x, periods) if period and formula.has(state)]
    return sympy.S.Zero if sympy.Tuple(*shifts).has(*x) else _shared(shifts)


def assumed_period(sensor: Any) -> Any:
    """For a sensor that is said to read an angle: radians, unless its formula turns them into degrees."""
    scales = [abs(sympy.Mul(*(c for c in term.args if c.is_number))) for term in sensor.atoms(sympy.Mul)]
    return sympy.Integer(360) if any(_is_near(scale * TURN, 360, ROUGHLY) for scale in scales) else TURN
