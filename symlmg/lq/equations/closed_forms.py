"""Stationary solutions in symbols."""

from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.algebra.symbolic.assuming import Assuming
from symlmg.errors import IllPosedError
from symlmg.fields import Array, symbols_in
from symlmg.fields.exact import EXACT
from symlmg.fields.linalg import definiteness
from symlmg.lq.conditions import Conditions, determinant, joined, nonzero, positive
from symlmg.lq.riccati import minimise, riccati_step, stage_form

from .bad_modes import is_stable, require_stabilisable
from .time_domains import CONTINUOUS, Time

DIGITS = "Give the symbols values and pass field='multiprecision' (or a number of digits), or use a FiniteHorizon."


class ExactEquation(NamedTuple):
    """A stationary problem in exact elements, with ``F = [A, B]`` and ``H = [[Q, N], [N', R]]``."""

    F: Array
    H: Array
    discount: Array
    #: How many of the first controls maximise. With None, the controls need only be stationary.
    adversaries: int | None
    time: Time
    field: Assuming

    def among(self, variables: Array) -> "ExactEquation":
        """The equation in some of ``[x, u]``, whose indices rise."""
        n, adversaries = len(self.F), self.adversaries
        if adversaries:
            adversaries = int(((n <= variables) & (variables < n + adversaries)).sum())
        F, H = self.F[np.ix_(variables[variables < n], variables)], self.H[np.ix_(variables, variables)]
        return self._replace(F=F, H=H, adversaries=adversaries)


def scalar_solution(equation: ExactEquation) -> tuple[Array, Array, Conditions]:
    """The stabilising ``S`` for one state, its gain, and the conditions on symbols under which it is that.

    The Riccati step is a Moebius map, so its fixed points solve a quadratic. At either root, the quadratic's slope is
    ``(1 - pole^2) det(R + B'SB)``, and that determinant has the sign of the map's trace. So the stabilising root is the
    one at which the slope has that sign. A saddle point needs ``(-1)^adversaries``; with None, either sign will do, and
    one that the symbols leave open is taken to be positive.
    """
    F, H, discount, adversaries, _, field = equation
    growth = F[:, :1] ** 2 * discount
    if not (F[:, 1:] != 0).any() and not symbols_in(EXACT.restore(growth)) and not is_stable(growth, EXACT):
        pole = EXACT.restore(growth).astype(float) ** 0.5
        require_stabilisable(np.maximum(pole, 1), 0 * pole)
    a, b, c, trace = fixed_point_equation(F, H, discount)
    sign = field.sign(trace)
    definite = not adversaries and definiteness(H, field) == (1, [])
    needed = [] if definite else open_discriminant(a, b, c)
    if definite:
        sign = 1
    elif sign is None or (sign and adversaries is not None):
        sign = (-1) ** (adversaries or 0)
        needed.append(sign * trace)
    if a == 0:
        # With no effective control the equation is linear, and b / (trace + b) is half of 1 - pole^2.
        needed.append(b * (trace + b))
    S, defined = rising_root(a, b, c, field, sign or 1, adversaries)
    gain = riccati_step(F, H, S * discount, field)[0]
    if sign == 0:
        # Every gain costs the same, so nothing but the plant makes this one stabilise.
        needed += list((1 - discount * (F[:, :1] - F[:, 1:] @ gain) ** 2).flat)
    if sympy.false in (conditions := positive(needed, field)):
        raise unsolvable(adversaries)
    return S, gain, joined(conditions, defined)


def continuous_scalar_solution(equation: ExactEquation) -> tuple[Array, Array, Conditions]:
    """The same in continuous time, where the residual is a quadratic in ``S`` whose slope is twice the pole."""
    F, H, field = equation.F, equation.H, equation.field
    if not (F[:, 1:] != 0).any() and not symbols_in(pole := EXACT.restore(F[:, :1])):
        require_stabilisable(pole.astype(float), np.zeros((1, 1)), CONTINUOUS)
    unknown = sympy.Dummy("S")
    a, b, c = coefficients(-CONTINUOUS.step(F, H, EXACT.array([[unknown]]), EXACT)[1], unknown)
    S, defined = rising_root(a, b, c, field)
    definite = definiteness(H, field) == (1, [])
    needed = [b] if a == 0 else [] if definite else open_discriminant(a, b, c)
    if sympy.false in (conditions := positive(needed, field)):
        raise unsolvable(None)
    invertible = nonzero(field.result(determinant(H[1:, 1:])), field)
    return S, CONTINUOUS.step(F, H, S, field)[0], joined(invertible, conditions, defined)


def rising_root(
    a: Any, b: Any, c: Any, field: Assuming, sign: int = 1, adversaries: int | None = None
) -> tuple[Array, Conditions]:
    """The root of ``a S^2 + b S + c`` at which its slope has this sign, and the conditions that it is not 0 / 0."""
    discriminant = field.result(b) ** 2 - 4 * field.result(a * c)
    if field.sign(discriminant) == -1:
        raise unsolvable(adversaries)
    top, bottom = -c, b
    if a != 0:
        slope = sign * field.root(discriminant)
        # Either form is 0 / 0 somewhere: the first where a is zero, and the second where c is.
        conjugate = 0 in field.facts.signs(a) and 0 not in field.facts.signs(c)
        top, bottom = (-2 * c, b + slope) if conjugate else (slope - b, 2 * a)
    if bottom == 0:
        raise unsolvable(adversaries)
    return np.array([[top / bottom]], dtype=object), () if a == 0 else nonzero(field.result(bottom), field)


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


def unsolvable(adversaries: int | None) -> IllPosedError:
    remedy = "Raise gamma, and check" if adversaries else "Check"
    return IllPosedError(
        f"The Riccati equation has no real solution that stabilises: the cost is unbounded. {remedy} Q and R."
    )


def fixed_point_equation(F: Array, H: Array, discount: Array) -> tuple[Any, Any, Any, Any]:
    """``a``, ``b`` and ``c`` of ``(S - next S) det(R + B'SB) = a S^2 + b S + c``, and the trace of the Moebius map."""
    unknown = sympy.Dummy("S")
    S = EXACT.array([[unknown]])
    M = stage_form(F, H, S * discount, EXACT)
    try:
        following, curvature = minimise(M, len(M) - 1, EXACT)[1], determinant(M[1:, 1:])
    except np.linalg.LinAlgError:
        raise unsolvable(None) from None
    a, b, c = coefficients((S - following) * curvature, unknown)
    return a, b, c, 2 * (curvature - a * S.item()) - b
