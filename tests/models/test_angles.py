"""Every usual spelling of an angle gives its whole turn, and what only looks like one gives none."""

import math

import pytest
import sympy
from sympy import Mod, Piecewise, acos, atan, atan2, cos, floor, pi, sign, sin, sqrt

import symlmg as sl

X, Y, H, U = sympy.symbols("x y h u")
BEARING, RANGE, TURN = atan2(Y, X), sqrt(X**2 + Y**2), 2 * math.pi


def period(sensor, east=X, heading=H + U, **options):
    system = sl.NonlinearSystem([east, Y, heading], [X, Y, H], [U], sensors=[sensor], **options)
    return float(system.sensing.periods[0])


@pytest.mark.parametrize(
    ("sensor", "expected"),
    [
        (sympy.arg(X + sympy.I * Y), TURN),
        (2 * atan(Y / (RANGE + X)), TURN),
        (atan(Y / X), TURN / 2),
        (sign(Y) * acos(X / RANGE), TURN),
        (Piecewise((BEARING + 2 * pi, BEARING < 0), (BEARING, True)), TURN),
        (H + Piecewise((360, H < 0), (0, True)), 360),
        (sympy.frac(BEARING / (2 * pi)), 1),
        (H - TURN * floor((H + math.pi) / TURN), TURN),
        (Mod(H, TURN) + BEARING, TURN),
        (atan(H / RANGE), 0),
        (atan(X), 0),
        (Piecewise((X + 1, X > 0), (X, True)), 0),
        (X + floor(Y), 0),
        (X + floor(X), 0),
    ],
    ids=str,
)
def test_spellings_of_a_sensor(sensor, expected):
    assert period(sensor) == pytest.approx(expected)


def test_a_heading_in_degrees_or_wrapped_by_hand():
    for degree in (pi / 180, math.pi / 180, 1 / 57.3):
        assert period(H, east=X + cos(H * degree)) == pytest.approx(TURN / float(degree))
    assert period(H, heading=H + U - 2 * pi * floor((H + U + pi) / (2 * pi))) == pytest.approx(TURN)
    assert period(H, heading=Piecewise((H - 2 * pi, pi < H), (H + 2 * pi, -pi > H), (H, True))) == pytest.approx(TURN)
    assert period(H, east=X + sin(H / 5)) == period(H, east=X + H * cos(H * pi / 180)) == 0


def test_the_turn_of_a_listed_sensor():
    assert period(H, angles=[0]) == pytest.approx(TURN)
    assert period(H * 180 / pi, angles=[0]) == period(H, angles={0: 360}) == 360
    with pytest.raises(sl.InputError, match=r"angles\[0\]"):
        period(H, angles={0: 0})
