"""The regulator over an infinite horizon, with its drift and its linear costs."""

import numpy as np

from symlmg.fields import FLOAT, Array, Field, symbols_in
from symlmg.fields.linalg import definiteness
from symlmg.lq.conditions import knowing
from symlmg.lq.equations.bad_modes import Unstabilisable, is_stable, seen_states
from symlmg.lq.equations.riccati_solution import exact_root, solve_stationary
from symlmg.lq.equations.seen_subspace import View, narrow_view, neutral_view, prices_differences
from symlmg.lq.equations.units import solve_refined
from symlmg.lq.riccati import Unbounded, check_saddle, minimise_singular

from .lq_stages import Root, Solved, Stages
from .mending import fine_field, is_graded, is_stiff
from .noisy_equations import noisy_root


def endless_solution(stages: Stages, average: bool, field: Field) -> Solved:
    """A mode that no control reaches need not settle, if the cost never sees it."""
    if not (view := view_of_differences(stages, field)):
        try:
            return _held_well(stages, average, field)
        except Unstabilisable:
            if not (view := _cost_view(stages, field)):
                raise
    seen, into = _stationary(seen_through(view, stages, field), average, field), view.affine(field)
    return seen._replace(gains=seen.gains @ into, values=into.T @ seen.values @ into)


def _held_well(stages: Stages, average: bool, field: Field) -> Solved:
    """A value that float64 cannot hold is found in multiprecision."""
    solved = _stationary(stages, average, field)
    stage, value = stages.at(0), solved.values[0]
    if field is not FLOAT or not is_stiff(stage, value, value, is_graded(stage.H[1:, 1:])):
        return solved
    fine = fine_field(stages, value)
    precise = _stationary(stages.converted(fine), average, fine)
    gains, values = precise.gains.astype(float), precise.values.astype(float)
    return solved._replace(gains=gains, values=values, precise={0: precise.values[0]})


def view_of_differences(stages: Stages, field: Field) -> View | None:
    """The view of a cost on differences, if it hides modes on the unit circle."""
    x = slice(1, stages.F.shape[1])
    Q = stages.H[0, x, x]
    if field.exact or stages.scaled is not None or not prices_differences(Q.astype(float)):
        return None
    if field is FLOAT and is_graded(Q):
        return None
    return neutral_view(stages.F[0, x, x] * field.sqrt(stages.discount), stages.H[0, :, x], field)


def _cost_view(stages: Stages, field: Field) -> View | None:
    x = slice(1, stages.F.shape[1])
    moves = [stages.F[0], *(() if stages.scaled is None else stages.scaled[0])]
    return narrow_view(stages.H[0, :, x], [move[x, x] for move in moves], field)


def seen_through(view: View, stages: Stages, field: Field) -> Stages:
    F, H, W = stages.F, stages.H, stages.W
    back = view.beside(F.shape[2] - F.shape[1], field)
    into = view.affine(field)
    scaled = None if stages.scaled is None else into @ stages.scaled @ back
    return stages._replace(F=into @ F @ back, H=back.T @ H @ back, W=view.into @ W @ view.into.T, scaled=scaled)


def _stationary(stages: Stages, average: bool, field: Field) -> Solved:
    stage, discount = stages.at(0), stages.discount
    F, H = stage.F[1:, 1:], stage.H[1:, 1:]
    n, m = len(F), len(H) - len(F)
    plain = stage.scaled is None and stage.risk is None
    if plain and field.exact:
        S, K, conditions = exact_root(F, H, field, discount, stages.adversaries)
        root, K = Root(knowing(field).all_named(S), 0.0, conditions), knowing(field).all_named(K)
    elif plain:
        riccati = solve_stationary(F.copy(), H.copy(), field, discount, stages.adversaries)
        root, K = Root(field.array(riccati.S), riccati.error_estimate), field.array(riccati.K)
    else:
        root = noisy_root(stage, discount, field)
    V = field.zeros((1 + n, 1 + n))
    V[1:, 1:] = root.S
    (M, pivots), sizes = stage.checked_form(V * discount, field), stage.sizes(V * discount, field)
    curvatures = check_saddle(M, m, stages.adversaries, sizes, field)
    if field.exact and not (m == 1 and plain) and definiteness(H, field) != (1, []):
        pivots += curvatures  # Otherwise the conditions on the root say the same, with no radical.
    if not plain:
        K = minimise_singular(M, m, sizes, field)[0][:, 1:]

    def step() -> tuple[Array, Array]:
        gain, value = minimise_singular(stage.form(V * discount, field)[0], m, sizes, field)
        gain[:, 1:] = K
        if field.exact or not gain[:, 0].any():
            return gain, value
        # Summed along the closed loop, the cost of a drift survives a cheap control that all but cancels it.
        return gain, stage.of(np.vstack([field.eye(1 + n), -gain])).form(V * discount, field)[0]

    gain, value = step()
    if (value[1:, 0] != 0).any():
        # The step is affine in the value's slope, and moves it by the closed loop's transpose.
        closed = (F[:, :n] - F[:, n:] @ K) * discount
        if stage.risk is not None:
            closed = solve_refined(field.eye(n) - stage.W @ root.S * stage.risk, closed, field)
        named = knowing(field).all_named if field.exact else np.asarray
        V[0, 1:] = V[1:, 0] = named(_summed_slope(closed, value[1:, 0], field))
        gain, value = step()
    V[0, 0] = value[0, 0] if average else (value[0, :1] / (1 - discount))[0]
    return Solved(gain[None], V[None], pivots, root)


def _summed_slope(closed: Array, slope: Array, field: Field) -> Array:
    """``sum_k closed'^k slope``. Modes that the slope never sees need not settle."""
    seen = seen_states(closed, slope != 0)
    loop, total = closed[np.ix_(seen, seen)], field.zeros(len(slope))
    if not symbols_in(field.restore(loop)) and not is_stable(loop, field):
        raise Unbounded("a linear cost acts on a mode that never settles")
    total[seen] = solve_refined(field.eye(len(loop)) - loop.T, slope[seen], field)
    return total
