"""The regulator over an infinite horizon, with its drift and its linear costs."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from symlmg.fields import Array, Field, symbols_in
from symlmg.fields.linalg import definiteness
from symlmg.lq.equations.bad_modes import Unstabilisable, is_stable, seen_states
from symlmg.lq.equations.riccati_solution import RiccatiSolution, solve_stationary
from symlmg.lq.equations.seen_subspace import View, narrow_view, neutral_view, prices_differences
from symlmg.lq.equations.units import solve_refined
from symlmg.lq.riccati import Unbounded, check_saddle, control_sizes, minimise_singular

from .recursion import Stages, noisy_form


class Solved(NamedTuple):
    """Field elements in the problem's own variables, with a leading axis for time even when stationary.

    Under ``AverageCost`` the value's constant is free, so the average cost takes its place.
    """

    gains: Array
    values: Array
    positive: list[Any]
    stationary: RiccatiSolution | None = None


def endless_solution(stages: Stages, average: bool, field: Field) -> Solved:
    """A mode that no control reaches need not settle, if the cost never sees it."""
    if not (view := view_of_differences(stages, field)):
        try:
            return _stationary(stages, average, field)
        except Unstabilisable:
            if not (view := _cost_view(stages, field)):
                raise
    gains, values, pivots, seen = _stationary(seen_through(view, stages, field), average, field)
    into = view.affine(field)
    gains, values = gains @ into, into.T @ values @ into
    S, K = field.result(values[0, 1:, 1:]), field.result(gains[0, :, 1:])
    F, H, discount = map(field.restore, (stages.F[0, 1:, 1:], stages.H[0, 1:, 1:], stages.discount))
    return Solved(gains, values, pivots, seen and replace(seen, S=S, K=K, problem=(F, H, discount)))


def view_of_differences(stages: Stages, field: Field) -> View | None:
    """The view of a cost on differences, if it hides modes on the unit circle."""
    x = slice(1, stages.F.shape[1])
    if field.exact or not prices_differences(stages.H[0, x, x].astype(float)):
        return None
    return neutral_view(stages.F[0, x, x] * field.sqrt(stages.discount), stages.H[0, :, x], field)


def _cost_view(stages: Stages, field: Field) -> View | None:
    x = slice(1, stages.F.shape[1])
    return narrow_view(stages.H[0, :, x], [stages.F[0, x, x]], field)


def seen_through(view: View, stages: Stages, field: Field) -> Stages:
    F, H, W = stages.F, stages.H, stages.W
    back = view.beside(F.shape[2] - F.shape[1], field)
    return replace(stages, F=view.affine(field) @ F @ back, H=back.T @ H @ back, W=view.into @ W @ view.into.T)


def _stationary(stages: Stages, average: bool, field: Field) -> Solved:
    (F, H, W), discount = stages.at(0), stages.discount
    riccati = solve_stationary(F[1:, 1:].copy(), H[1:, 1:].copy(), field, discount, stages.adversaries)
    n, m = len(W), F.shape[1] - len(F)
    V = field.zeros((1 + n, 1 + n))
    V[1:, 1:], K = field.array(riccati.S), field.array(riccati.K)
    M, sizes = noisy_form(F, H, W, V * discount, field), control_sizes(F, H, V * discount, field)
    pivots = check_saddle(M, m, stages.adversaries, sizes, field)
    if field.exact and (m == 1 or definiteness(H[1:, 1:], field) == (1, [])):
        pivots = []  # The conditions on the root say the same, with no radical.

    def step() -> tuple[Array, Array]:
        gain, value = minimise_singular(noisy_form(F, H, W, V * discount, field), m, sizes, field)
        gain[:, 1:] = K
        if field.exact or not gain[:, 0].any():
            return gain, value
        # Summed along the closed loop, the cost of a drift survives a cheap control that all but cancels it.
        loop = np.vstack([field.eye(1 + n), -gain])
        return gain, noisy_form(F @ loop, loop.T @ H @ loop, W, V * discount, field)

    gain, value = step()
    if (value[1:, 0] != 0).any():
        # The step is affine in the value's slope, and moves it by the closed loop's transpose.
        closed = (F[1:, 1 : 1 + n] - F[1:, 1 + n :] @ K) * discount
        V[0, 1:] = V[1:, 0] = _summed_slope(closed, value[1:, 0], field)
        gain, value = step()
    V[0, 0] = value[0, 0] if average else (value[0, :1] / (1 - discount))[0]
    return Solved(gain[None], V[None], pivots, riccati)


def _summed_slope(closed: Array, slope: Array, field: Field) -> Array:
    """``sum_k closed'^k slope``. Modes that the slope never sees need not settle."""
    seen = seen_states(closed, slope != 0)
    loop, total = closed[np.ix_(seen, seen)], field.zeros(len(slope))
    if not symbols_in(field.restore(loop)) and not is_stable(loop, field):
        raise Unbounded("a linear cost acts on a mode that never settles")
    total[seen] = solve_refined(field.eye(len(loop)) - loop.T, slope[seen], field)
    return total
