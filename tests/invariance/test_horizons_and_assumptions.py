"""A symbolic horizon and stated inequalities change with units, origins and signs just as numbers do."""

import pytest
import sympy

import symlmg as sl

T = sympy.Symbol("T", integer=True, nonnegative=True)
a, unit, origin = sympy.symbols("a unit origin", real=True)


@pytest.mark.parametrize("size", [sympy.Rational(1, 10**12), -(10**12)])
def test_any_horizon_in_new_units_about_a_far_origin(size):
    plain = sl.lqr(sl.LinearSystem(1, 1), 1, 2, sl.FiniteHorizon(5, final=3))
    horizon = sl.FiniteHorizon(T, final=3 / unit**2)
    moved = sl.lqr(sl.LinearSystem(1, unit), 1 / unit**2, 2, horizon, reference=origin)
    S, K, k = (part[0][0].subs({T: 5, unit: size, origin: 10**15}) for part in (moved.S, moved.K, moved.k))
    assert [float(S * size**2), float(K * size)] == pytest.approx([plain.S[0].item(), plain.K[0].item()])
    assert float(k / K) == pytest.approx(-1e15)


@pytest.mark.parametrize("pole", [-3, sympy.Rational(-1, 2), sympy.Rational(1, 2), 3])
@pytest.mark.parametrize("scale", [sympy.Rational(1, 10**30), -(10**30)])
def test_an_assumption_in_any_units_removes_abs_and_keeps_the_value(pole, scale):
    sides = abs(scale * a), abs(scale)
    solution = sl.dare(a, 1, 0, 1, assume=sympy.Gt(*sides) if abs(pole) > 1 else sympy.Lt(*sides))
    assert not solution.S.has(sympy.Abs)
    assert solution.S[0].subs(a, pole) == max(pole**2 - 1, 0)
    with pytest.raises(sl.InputError, match="break"):
        solution.subs({a: 1 / sympy.S(pole)})
