"""The value ``k`` steps from the end, in closed form.

Take ``X``, a fixed point of the Riccati step on the controlled states, out of the value. What is left of the cost is
linear in those states, so the ``k`` steps join into one through linear recurrences alone::

    V = X + Q_k + discount^k A_k' D (I + G_k D)^-1 A_k,      D = final - X

With no cost left, ``A_k`` is the closed loop's power, and ``G_k`` sums ``discount^j A^j G A'^j`` over ``j < k``.
"""

import math
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.symbolic.root_arithmetic import coefficients_in, fraction, has_roots, length
from symlmg.errors import IllPosedError
from symlmg.fields import Array
from symlmg.fields.base import elementwise
from symlmg.fields.linalg import symmetrised
from symlmg.fields.ratio import generator
from symlmg.lq.conditions import Conditions, components, determinant, joined, nonzero, positive
from symlmg.lq.equations.closed_forms import ExactEquation, fixed_point_equation, rising_root
from symlmg.lq.equations.exact_structure import controlled_states, uncoupled_blocks
from symlmg.lq.riccati import minimise, stage_form

from .sequences import NotClosed, Sequences


def closed_values(equation: ExactEquation, final: Array, forced: Array, family: Sequences) -> tuple[Array, Conditions]:
    """The form in ``[1, x]`` at step ``family.k``. ``forced`` lists the coordinates that must end at zero."""
    try:
        X, others, conditions = _fixed_point(equation)
        return _from_fixed_point(equation, X, others, final, forced, family), conditions
    except (np.linalg.LinAlgError, IllPosedError):
        raise NotClosed from None


def _fixed_point(equation: ExactEquation) -> tuple[Array, dict[int, Any], Conditions]:
    """Zero where that will do, and otherwise the root of a single state's quadratic. Some have their other root."""
    field, size = equation.field, len(equation.F)
    own = np.flatnonzero(controlled_states(equation.F))
    core = equation.among(np.r_[own, size : len(equation.H)])
    X = field.zeros((size, size))
    others: dict[int, Any] = {}
    conditions: Conditions = ()
    for block in uncoupled_blocks(core.F, core.H):
        part = core.among(block)
        n, prices = len(part.F), part.H[len(part.F) :, len(part.F) :]
        if not n or (determinant(prices) != 0 and (minimise(part.H, len(prices), field)[1] == 0).all()):
            continue
        if n != 1:
            raise NotClosed
        state = own[block[0]]
        X[state, state], other, needed = _scalar_fixed_point(part)
        others |= {state: other} if has_roots(field.result(X[state, state])) else {}
        conditions = joined(conditions, needed)
    return X, others, conditions


def _scalar_fixed_point(equation: ExactEquation) -> tuple[Any, Any, Conditions]:
    """The formulas are shortest in the closed loop's pole alone, and next in the two roots."""
    F, H, discount, _, _, field = equation
    a, b, c, trace = fixed_point_equation(F, H, discount)
    if (spread := b * b - 4 * a * c) == 0 and a != 0:
        return -b / (2 * a), None, ()
    if a == 0:
        return rising_root(a, b, c, field)[0].item(), None, ()
    if (rational := field.polynomial_root(spread)) is not None:
        return (rational - b) / (2 * a), None, ()
    if field.sign(spread) == -1:
        raise NotClosed
    slope = (field.sign(trace) or field.sign(determinant(H[1:, 1:])) or 1) * field.root(
        field.result(b) ** 2 - 4 * field.result(a * c)
    )
    root, other = ((side * slope - b) / (2 * a) for side in (1, -1))
    conditions = joined(positive([spread], field), nonzero(field.result(a), field))

    def pole(X: Array) -> Any:
        return (F[:, :1] - F[:, 1:] @ minimise(stage_form(F, H, X * discount, field), len(H) - 1, field)[0]).item()

    unknown = sympy.Dummy("X")
    top, bottom = (coefficients_in(part, unknown) for part in fraction(pole(np.array([[generator(unknown)]]))))
    if len(top) == 1 and len(bottom) == 2 and 0 not in field.facts.signs(top[0] * bottom[1]):
        return (top[0] / field.named(pole(np.array([[root]])), longest=0) - bottom[0]) / bottom[1], None, conditions
    return field.named(root, longest=0), field.named(other, longest=0), conditions


def _from_fixed_point(
    equation: ExactEquation, X: Array, others: dict[int, Any], final: Array, forced: Array, family: Sequences
) -> Array:
    F, H, discount, _, _, field = equation
    size, own = len(F), controlled_states(F)
    M = stage_form(F, H, X * discount, field)
    gain, Q = minimise(M, len(M) - size, field)
    Q[np.ix_(own, own)] = field.zero
    A = F[:, :size] - F[:, size:] @ gain
    A[np.diag_indices(size)] = [field.named(pole, longest=1) for pole in np.diagonal(A)]
    G = F[:, size:] @ field.solve(M[size:, size:], F[:, size:].T) * discount
    for i, other in others.items():
        # This vanishes only where the two roots meet.
        family.safe.append(margin := 1 - discount.item() * A[i, i] ** 2)
        G[i, i] = G[i, i] if other is None else margin / (X[i, i] - other)
    steps = _joined_steps(A, G, Q, discount.item(), family)
    moved, reach, cost = (elementwise(family.element, part) for part in steps)
    D = final - X
    D[forced], D[:, forced] = field.zero, field.zero
    family.spend(
        _elimination_work(field.eye(size) + reach @ D, moved) + _elimination_work(reach[np.ix_(forced, forced)], moved)
    )
    solved = field.solve(field.eye(size) + reach @ D, np.hstack([moved, reach[:, forced]]))
    ends, spread = solved[:, :size], solved[forced, size:]
    last = moved.T @ D @ ends
    if len(forced):
        last = last + ends[forced].T @ field.solve(spread, ends[forced])
    return symmetrised(X + cost + last * family.element(family.basic(discount.item())))


def _elimination_work(matrix: Array, right: Array) -> int:
    """A bound on the terms of a determinant times one entry on the ``right``, for the largest coupled block."""
    if not matrix.size:
        return 0
    lengths = elementwise(length, matrix)
    largest = max(math.prod(lengths[np.ix_(part, part)].max(axis=1)) for part in components(matrix))
    return largest * max(map(length, right.flat)) // 4


def _joined_steps(A: Array, G: Array, Q: Array, discount: Any, family: Sequences) -> tuple[Array, Array, Array]:
    """``A_k``, ``G_k`` and ``Q_k``, as sequences."""
    power, always, size = family.powers(A), family.basic(family.field.one), range(len(A))
    fading = family.basic(discount)

    def summed(terms: Array) -> Array:
        return elementwise(lambda term: always.convolved(term * fading), terms)

    reach, plain = summed(power @ G @ power.T), summed(power.T @ Q @ power)
    pull = (plain @ G).T
    saved, steered, following = plain @ pull, power @ pull, power @ A
    sources = [(a, b) for a in size for b in size if saved[a, b].terms]
    moved, cost = power.copy(), plain.copy()
    for i in size:
        for j in size:
            moved[i, j] -= reduce(add, (steered[i, a].convolved(following[a, j]) for a in size))
            for a, b in sources:
                weight = following[a, i] * following[b, j] * fading * discount
                cost[i, j] -= weight.convolved(saved[a, b])
    return moved, reach, cost
