"""The combinations of states that a cost ever sees, such as the differences in a cost on disagreement."""

from typing import NamedTuple

import numpy as np

from symlmg.fields import FLOAT, Array, Field, symbols_in

from .bad_modes import seen_states, spectral_radius, split_modes
from .time_domains import DISCRETE, Time
from .units import units_of

#: A mode this close to the edge of stability needs no stabilising.
NEUTRAL = 1e-7


class View(NamedTuple):
    """``y = into @ x``. Whatever depends on ``x`` only through ``y`` is the same at ``back @ y``."""

    into: Array
    back: Array

    @property
    def mixes(self) -> bool:
        """Whether the view is more than a choice among the states."""
        return bool((self.into != 0).sum() > len(self.into))

    def affine(self, field: Field) -> Array:
        """From ``[1, x]`` to ``[1, y]``."""
        return _joined(field, field.eye(1), self.into)

    def beside(self, controls: int, field: Field) -> Array:
        """From ``[1, y, u]`` to ``[1, x, u]``."""
        return _joined(field, field.eye(1), self.back, field.eye(controls))


def _joined(field: Field, *parts: Array) -> Array:
    return np.block([[a if a is b else field.zeros((len(a), b.shape[1])) for b in parts] for a in parts])


def prices_differences(Q: Array) -> bool:
    """Whether a quadratic form in floats may vanish on some combination of the states that it prices."""
    if np.count_nonzero(Q) == (priced := np.count_nonzero(np.diagonal(Q))):
        return False
    scaled = units_of(abs(np.diagonal(Q))).form(Q)
    return bool(np.linalg.matrix_rank(scaled, 1e-9, hermitian=True) < priced)


def narrow_view(rows: Array, moves: list[Array], field: Field) -> View | None:
    """The least view that holds these linear forms, and their images under each of the square ``moves``.

    It is None if that is the whole state, or nothing, or if it depends on symbols.
    """
    n, loose = rows.shape[1], field.epsilon**0.6 if field.epsilon else 0
    into, pending = field.zeros((0, n)), rows
    pivots: list[int] = []
    while len(pending := _outside(pending, into, pivots, loose, field)):
        pivot = field.pivot(pending[0])
        row = pending[:1] / pending[:1, pivot, None]
        if len(pivots) == n - 1 or symbols_in(field.restore(row)):
            return None
        into, pivots = np.vstack([difference(into, into[:, [pivot]], row, loose, field), row]), [*pivots, pivot]
        pending = np.vstack([pending, *(difference(0 * row, -row, move, loose, field) for move in moves)])
    if not pivots:
        return None
    # The search forgives more than rounding, so its result must pass a strict test.
    strict = 16 * n * field.epsilon
    images = (difference(0 * into, -into, move, strict, field) for move in moves)
    if len(_outside(np.vstack([rows, *images]), into, pivots, strict, field)):
        return None
    return View(into, field.eye(n)[:, pivots])


def neutral_view(A: Array, rows: Array, field: Field, time: Time = DISCRETE) -> View | None:
    """The view of these forms and of all growing modes, if it hides a mode that neither grows nor decays.

    Such modes are best left alone. In the whole state, rounding would give them a slight cost and a slight control.
    """
    if symbols_in(restored := field.restore(A)):
        return _neutral_by_zeros(restored, (rows != 0).any(axis=0), field, time)
    floats = restored.astype(float)
    if abs(time.modes(floats)[1] - 1).min() > 1e-4:
        return None
    view = narrow_view(rows, [A], field) if (rows != 0).any() else View(rows[:0], rows[:0].T)
    if view and field is FLOAT and _hidden_radius(floats, view, field, time) > 1 + NEUTRAL:
        growing = split_modes(floats.T, 1 + NEUTRAL, time)[0].T
        view = narrow_view(np.vstack([rows, growing * (abs(growing) > 1e-14)]), [A], field)
    return view if view and abs(_hidden_radius(floats, view, field, time) - 1) <= NEUTRAL else None


def _neutral_by_zeros(A: Array, is_priced: Array, field: Field, time: Time) -> View | None:
    """With symbols in ``A``, only states whose own dynamics are numbers can be hidden."""
    unseen = ~seen_states(A, is_priced)
    kept = seen_states(A, is_priced | np.array([bool(symbols_in(row[unseen])) for row in A]))
    if kept.all() or abs(spectral_radius(A[np.ix_(~kept, ~kept)], time) - 1) > NEUTRAL:
        return None
    return View(field.eye(len(A))[kept], field.eye(len(A))[:, kept])


def _hidden_radius(A: Array, view: View, field: Field, time: Time) -> float:
    into, back = (field.restore(part).astype(float) for part in view)
    free = ~back.any(axis=1)
    axes = (np.eye(len(A)) - back @ into)[:, free]
    return time.modes(A[free] @ axes, (abs(A[free]) @ abs(axes)).max() if view.mixes else 0)[1].max()


def _outside(rows: Array, into: Array, pivots: list[int], share: float, field: Field) -> Array:
    """What is left of the rows that the view does not hold."""
    rest = difference(rows, rows[:, pivots], into, share, field)
    return rest[(rest != 0).any(axis=1)]


def difference(whole: Array, left: Array, right: Array, share: float, field: Field) -> Array:
    """``whole - left @ right``, with zero for each entry that is under a ``share`` of its own parts, in any units."""
    rest = field.cancel(whole, field.matmul(left, right))
    if field.exact:
        return rest
    return np.where(abs(rest) <= share * (abs(whole) + abs(left) @ abs(right)), field.zero, rest)
