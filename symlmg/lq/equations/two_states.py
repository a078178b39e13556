"""The stationary Riccati equation of two states, in real radicals.

The determinant of the optimality conditions is the closed loop's polynomial ``z^2 + c1 z + c2`` times its mirror image.
That quartic is symmetric, so nested square roots split it, and ``S`` and ``K`` then follow from linear equations.
"""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.algebra.symbolic.assuming import Assuming
from symlmg.algebra.symbolic.root_arithmetic import coefficients_in, reduced, vanishes
from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.fields.ratio import generator
from symlmg.lq.conditions import Conditions, determinant, is_convex, joined, nonzero, positive

from .closed_forms import DIGITS, ExactEquation, unsolvable

#: A part with more terms is not multiplied out any further.
LONGEST_KEPT = 150


class _Loop(NamedTuple):
    c1: Any
    c2: Any
    #: The determinant of the controls' curvature.
    curvature: Any
    conditions: Conditions


def two_state_solution(equation: ExactEquation) -> tuple[Array, Array, Conditions]:
    """The controls must reach both states."""
    now, following = pencil(equation)
    z = sympy.Dummy("z")
    quartic = [*coefficients_in(determinant(now - following * generator(z)), z), *equation.field.zeros(4)]
    loop = (_continuous_loop if equation.time.continuous else _discrete_loop)(quartic, equation)
    if sympy.false in loop.conditions:
        raise unsolvable(equation.adversaries)
    if equation.F.shape[1] == 3:
        S, K, divisor = _by_placing_poles(equation, loop)
    else:
        S, K, divisor = _by_recurrence(now, following, loop, equation.field)
    return S, K, joined(loop.conditions, nonzero(equation.field.result(divisor), equation.field))


def pencil(equation: ExactEquation) -> tuple[Array, Array]:
    """``now @ w = following @ w+`` for ``w = [x, S x, u]``, where ``w+`` is the next ``w``, or its rate."""
    F, H, field = equation.F, equation.H, equation.field
    n, size = len(F), len(F) + len(H)
    own, costate = np.r_[:n, 2 * n : size], slice(n, 2 * n)
    now, following = field.zeros((size, size)), field.zeros((size, size))
    now[:n, own], now[n:, own], following[:n, :n] = F, H, field.eye(n)
    if equation.time.continuous:
        now[n:, costate], following[costate, costate] = F.T, -field.eye(n)
    else:
        now[costate, costate], following[n:, costate] = -field.eye(n), -F.T * equation.discount
    return now, following


def _needed(radicands: list[Any], equation: ExactEquation) -> list[Any]:
    """A convex cost keeps these from being negative. One that is zero leaves a pole that the cost does not move."""
    if is_convex(equation.H, equation.field):
        return []
    return [radicand for radicand in radicands if equation.field.sign(radicand) != 0]


def _root(radicand: Any, equation: ExactEquation) -> Any:
    if equation.field.sign(radicand) == -1:
        raise unsolvable(equation.adversaries)
    return equation.field.root(radicand)


def _discrete_loop(quartic: list[Any], equation: ExactEquation) -> _Loop:
    """The quartic is ``g (z^2 + c1 z + c2) (1 + discount c1 z + discount^2 c2 z^2)``."""
    field, discount = equation.field, equation.discount.item()
    sign = (-1) ** (equation.adversaries or 0)
    if equation.adversaries is None:
        sign = field.sign(quartic[2] + 2 * discount * quartic[0]) or 1
    q0, q1, q2 = (sign * coefficient for coefficient in quartic[:3])
    middle = q2 + 2 * discount * q0
    if middle == 0:
        raise _degenerate() if q0 == q1 == 0 else unsolvable(equation.adversaries)
    if discount == 1:
        radicands = [middle + 2 * q1, middle - 2 * q1]
        mean = (_root(radicands[0], equation) + _root(radicands[1], equation)) / 2
        radicands.append(reduced(mean * mean - 4 * q0))
        total = mean * (mean + _root(radicands[-1], equation)) / 2
    else:
        radicands = [field.result(middle) ** 2 - 4 * field.result(discount) * field.result(q1) ** 2]
        square = field.named((middle + _root(radicands[0], equation)) / 2)
        radicands.append(square - 4 * discount * q0)
        total = (square + _root(square, equation) * _root(radicands[-1], equation)) / 2
    conditions = positive([middle, *map(field.element, _needed(radicands, equation))], field)
    total = field.named(total, longest=3)
    curvature = total - discount * q0
    return _Loop(q1 / total, q0 / curvature, sign * curvature, conditions)


def _continuous_loop(quartic: list[Any], equation: ExactEquation) -> _Loop:
    """The quartic is ``det R (z^2 + c1 z + c2) (z^2 - c1 z + c2)``."""
    field, square = equation.field, quartic[0] / quartic[4]
    c2 = _root(square, equation)
    spread = 2 * c2 - quartic[2] / quartic[4]
    conditions = joined(nonzero(field.result(quartic[4]), field), positive(_needed([square, spread], equation), field))
    return _Loop(field.named(_root(spread, equation)), field.named(c2), quartic[4], conditions)


def _by_placing_poles(equation: ExactEquation, loop: _Loop) -> tuple[Array, Array, Any]:
    """With one control, ``K`` is Ackermann's, and the equation itself gives ``S`` on the axes ``B`` and ``A B``."""
    F, H, field, discount = equation.F, equation.H, equation.field, equation.discount.item()
    A, B, Q, N, R, curvature = F[:, :2], F[:, 2], H[:2, :2], H[:2, 2], H[2, 2], loop.curvature
    axes = np.column_stack([B, A @ B])
    inverse = field.solve(axes, field.eye(2))
    K = inverse[1] @ (A @ A + A * loop.c1 + field.eye(2) * loop.c2)
    K = np.array([field.named(entry, LONGEST_KEPT) for entry in K])
    pull, spent = K * curvature - N, curvature * (K @ B) ** 2 - B @ Q @ B
    if equation.time.continuous:
        first, mixed = pull @ axes
        last = (K @ B) * curvature * (K @ A @ B) - B @ Q @ A @ B - pull @ A @ A @ B
    else:
        first, mixed = (curvature - R) / discount, pull @ B / discount
        last = (first + spent) / discount
    first, mixed, last = (field.named(entry, LONGEST_KEPT) for entry in (first, mixed, last))
    return inverse.T @ np.array([[first, mixed], [mixed, last]]) @ inverse, K[None], determinant(axes) * discount


def _by_recurrence(now: Array, following: Array, loop: _Loop, field: Assuming) -> tuple[Array, Array, Any]:
    """``w`` obeys the closed loop's polynomial, so two steps of the conditions fix it, with two to spare."""
    c1, c2 = loop.c1, loop.c2
    both = np.block([[now, -following], [following * c2, now + following * c1]])
    size = len(now)
    for spare in combinations(dict.fromkeys([size + 2, size + 3, size, size + 1, *range(2 * size)]), 2):
        rows = np.delete(both, spare, axis=0)
        if not vanishes(field.to_sympy(divisor := determinant(rows[:, 2:]))):
            w = -field.solve(rows[:, 2:], rows[:, :2])
            w[1, 0] = w[0, 1]
            return w[:2], -w[2 : size - 2], divisor
    raise _degenerate()


def _degenerate() -> InputError:
    return InputError(f"Some controls are free and leave the gain open, so it has no formula. {DIGITS}")
