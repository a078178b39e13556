"""Stationary solutions in symbols."""

from typing import Any

import numpy as np
import sympy

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import Array, symbols_in
from symlmg.fields.exact import EXACT
from symlmg.fields.linalg import definiteness
from symlmg.lq.conditions import Conditions, characteristic, joined, nonzero, positive, real_sign
from symlmg.lq.riccati import minimise, riccati_step, stage_form, without_idle_controls

from .bad_modes import is_stable, require_stabilisable
from .time_domains import CONTINUOUS


def scalar_solution(F: Array, H: Array, discount: Array, adversaries: int | None) -> tuple[Array, Array, Conditions]:
    """The stabilising ``S`` for one state, its gain, and the conditions on symbols under which it is that.

    The Riccati step is a Moebius map, so its fixed points solve a quadratic. At either root, the quadratic's slope is
    ``(1 - pole^2) det(R + B'SB)``, and that determinant has the sign of the map's trace. So the stabilising root is the
    one at which the slope has that sign. A saddle point needs ``(-1)^adversaries``; with None, either sign will do, and
    one that the symbols leave open is taken to be positive.
    """
    require_one_state(F)
    F, H = without_idle_controls(F, H, EXACT)
    growth = F[:, :1] ** 2 * discount
    if not (F[:, 1:] != 0).any() and not symbols_in(EXACT.restore(growth)) and not is_stable(growth, EXACT):
        pole = EXACT.restore(growth).astype(float) ** 0.5
        require_stabilisable(np.maximum(pole, 1), 0 * pole)
    a, b, c, trace = _fixed_point_equation(F, H, discount)
    sign = real_sign(EXACT.result(trace))
    definite = not adversaries and definiteness(H, EXACT) == (1, [])
    needed = [] if definite else open_discriminant(a, b, c)
    if definite:
        sign = 1
    elif sign is None or (sign and adversaries is not None):
        sign = (-1) ** (adversaries or 0)
        needed.append(sign * trace)
    if a == 0:
        # With no effective control the equation is linear, and b / (trace + b) is half of 1 - pole^2.
        needed.append(b * (trace + b))
    S, defined = rising_root(a, b, c, sign or 1, adversaries)
    gain = riccati_step(F, H, S * discount, EXACT)[0]
    if sign == 0:
        # Every gain costs the same, so nothing but the plant makes this one stabilise.
        needed += list((1 - discount * (F[:, :1] - F[:, 1:] @ gain) ** 2).flat)
    if sympy.false in (conditions := positive(needed)):
        raise _unsolvable(adversaries)
    return S, rationalised_gain(gain), joined(conditions, defined)


def continuous_scalar_solution(F: Array, H: Array) -> tuple[Array, Array, Conditions]:
    """The same in continuous time, where the residual is a quadratic in ``S`` whose slope is twice the pole."""
    require_one_state(F)
    F, H = without_idle_controls(F, H, EXACT)
    if not (F[:, 1:] != 0).any() and not symbols_in(pole := EXACT.restore(F[:, :1])):
        require_stabilisable(pole.astype(float), np.zeros((1, 1)), CONTINUOUS)
    unknown = sympy.Dummy("S")
    a, b, c = coefficients(-CONTINUOUS.step(F, H, EXACT.array([[unknown]]), EXACT)[1], unknown)
    S, defined = rising_root(a, b, c)
    definite = definiteness(H, EXACT) == (1, [])
    needed = [b] if a == 0 else [] if definite else open_discriminant(a, b, c)
    if sympy.false in (conditions := positive(needed)):
        raise _unsolvable(None)
    invertible = nonzero(EXACT.result(determinant(H[1:, 1:]).item()))
    return S, rationalised_gain(CONTINUOUS.step(F, H, S, EXACT)[0]), joined(invertible, conditions, defined)


def require_one_state(F: Array) -> None:
    if len(F) > 1:
        raise InputError(
            f"With {len(F)} states the stationary Riccati equation has no general solution in radicals. Give the "
            "symbols values and pass field='multiprecision' (or a number of digits), or use a FiniteHorizon."
        )


def rising_root(a: Any, b: Any, c: Any, sign: int = 1, adversaries: int | None = None) -> tuple[Array, Conditions]:
    """The root of ``a S^2 + b S + c`` at which its slope has this sign, and the conditions that it is not 0 / 0."""
    discriminant = EXACT.result(b) ** 2 - 4 * EXACT.result(a * c)
    if real_sign(discriminant) == -1:
        raise _unsolvable(adversaries)
    top, bottom = -c, b
    if a != 0:
        slope = sign * EXACT.element(sympy.sqrt(discriminant))
        # Either form is 0 / 0 somewhere: the first where a is zero, and the second where c is.
        conjugate = not real_sign(EXACT.result(a)) and real_sign(EXACT.result(c))
        top, bottom = (-2 * c, b + slope) if conjugate else (slope - b, 2 * a)
    if bottom == 0:
        raise _unsolvable(adversaries)
    return np.array([[top / bottom]], dtype=object), () if a == 0 else nonzero(EXACT.result(bottom))


def open_discriminant(a: Any, b: Any, c: Any) -> list[Any]:
    """The discriminant, if symbols decide whether there are two roots."""
    discriminant = b * b - 4 * a * c
    return [discriminant] if a != 0 and EXACT.result(discriminant).free_symbols else []


def coefficients(quadratic: Array, unknown: sympy.Symbol) -> tuple[Any, Any, Any]:
    """``a``, ``b`` and ``c`` of a 1 x 1 matrix that is ``a S^2 + b S + c`` in the ``unknown``."""
    S, slope = EXACT.array([[unknown]]), EXACT.derivative(quadratic, unknown)
    a = EXACT.derivative(slope, unknown) / 2
    b = slope - 2 * a * S
    return a.item(), b.item(), (quadratic - (a * S + b) * S).item()


def rationalised_gain(gain: Array) -> Array:
    if symbols_in(restored := EXACT.restore(gain)):
        return gain
    return EXACT.array([[sympy.radsimp(entry) for entry in row] for row in restored])


def _unsolvable(adversaries: int | None) -> IllPosedError:
    remedy = "Raise gamma, and check" if adversaries else "Check"
    return IllPosedError(
        f"The Riccati equation has no real solution that stabilises: the cost is unbounded. {remedy} Q and R."
    )


def _fixed_point_equation(F: Array, H: Array, discount: Array) -> tuple[Any, Any, Any, Any]:
    """``a``, ``b`` and ``c`` of ``(S - next S) det(R + B'SB) = a S^2 + b S + c``, and the trace of the Moebius map."""
    unknown = sympy.Dummy("S")
    S = EXACT.array([[unknown]])
    M = stage_form(F, H, S * discount, EXACT)
    try:
        following, curvature = minimise(M, len(M) - 1, EXACT)[1], determinant(M[1:, 1:])
    except np.linalg.LinAlgError:
        raise _unsolvable(None) from None
    a, b, c = coefficients((S - following) * curvature, unknown)
    return a, b, c, 2 * (curvature.item() - a * S.item()) - b


def determinant(matrix: Array) -> Array:
    return np.array([[(-1) ** len(matrix) * characteristic(matrix)[-1]]], dtype=object)
