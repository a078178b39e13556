"""Sampling under feedback.

Where a small early change grows, or has long to act, the good control sequences form a thin sliver that independent
samples cannot follow. Feedback towards a path undoes each change, which leaves every step to be judged by itself.
"""

from dataclasses import dataclass

import numpy as np

from symlmg.fields import FLOAT, Array
from symlmg.lq.riccati import stage_form

from .scoring import BatchScorer, Scorer, alone

#: Independent samples cope until a change grows by this factor while the time doubles.
GROWTH = 2.5
#: Past this factor they stall, and only seem to settle.
STALLING_GROWTH = 20.0
#: Shares of the cost that a search gains in its second half: past the first it has not settled, nor past the second
#: is it near doing so.
UNSETTLED, FAR = 1e-5, 5e-3
#: Fewer rounds than this are not meant to settle.
FEW_ROUNDS = 40
#: Differences are taken over this share of each variable's range.
NUDGE = 1e-3


def at_stake(least: Array) -> float:
    """The size of the cost that the controls move, from the ``least`` cost after each round of a search."""
    return float(min(abs(least[-1]), least[0] - least[-1]))


def needs_feedback(score: Scorer, least: Array, guess: Array, spread: Array, bounds: Array | None) -> bool:
    """Judged by the ``least`` cost after each round of a search, and by how a change to its ``guess`` grows."""
    gained = least[(len(least) - 1) // 2] - least[-1] if len(least) >= FEW_ROUNDS else 0.0
    if gained > FAR * at_stake(least):
        return True
    growth = GROWTH if gained > UNSETTLED * at_stake(least) else STALLING_GROWTH
    nudged = guess.copy()
    nudged[0] += 1e-6 * _inwards(guess[0], spread[0], bounds)
    before, after = (score(alone(controls), keep_states=True)[1] for controls in (guess, nudged))
    with np.errstate(all="ignore"):
        change = np.fmax.accumulate(abs(after - before))
    early, late = change[4 : (len(change) + 1) // 2], change[8::2]
    return bool(((late > growth * early) & (early > 0)).any())


def _inwards(control: Array, size: Array, bounds: Array | None) -> Array:
    return size if bounds is None else np.where(control - bounds[0] > bounds[1] - control, -size, size)


@dataclass
class Steadied(Scorer):
    """Scores sequences that are applied as ``control - gain (x - path)``, within the bounds."""

    plant: BatchScorer
    path: Array
    gains: Array
    bounds: Array | None

    def run(self, controls: Array) -> tuple[Array, Array, Array]:
        """Each sample's cost, and the first one's states and applied controls."""

        def applied(x: Array, t: int) -> Array:
            u = controls[t].T - (x - self.path[t]) @ self.gains[t].T
            return u if self.bounds is None else np.clip(u, *self.bounds)

        return self.plant.run(applied, len(controls), controls.shape[-1])

    def __call__(self, controls: Array, *, keep_states: bool = False) -> tuple[Array, Array]:
        return self.run(controls)[:2]


def steadied(plant: BatchScorer, path: Array, controls: Array, spread: Array, bounds: Array | None) -> Steadied:
    """With the gains of a linear-quadratic model, which differences along the path give."""
    (steps, m), n = controls.shape, path.shape[1]
    ranges = np.ptp(path, axis=0) + NUDGE * abs(path).max(axis=0)
    sizes = NUDGE * np.append(np.where(ranges > 0, ranges, 1), spread.max(axis=0))
    moves = np.vstack([np.diag(sizes), -np.diag(sizes), np.zeros(n + m)])

    def curvatures(costs: Array) -> Array:
        """Only upward ones, so that the model has a minimum. The variables are in units of their ``sizes``."""
        found = costs[: n + m] + costs[n + m : -1] - 2 * costs[-1]
        return np.diag(np.where(np.isfinite(found) & (found > 0), found, 0))

    gains = np.zeros((steps, m, n))
    with np.errstate(all="ignore"):
        value = curvatures(plant.final(path[-1] + moves[:, :n]))[:n, :n]
        for t in reversed(range(steps)):
            u = controls[t] if bounds is None else np.clip(controls[t], bounds[0] + sizes[n:], bounds[1] - sizes[n:])
            following, paid = plant.stage(path[t] + moves[:, :n], u + moves[:, n:], t)
            slopes = (following[: n + m] - following[n + m : -1]).T / (2 * sizes[:n, None])
            form = stage_form(slopes, curvatures(paid), plant.costs.discount * value, FLOAT)
            if not np.isfinite(form).all():
                break
            gain = np.linalg.lstsq(form[n:, n:], form[n:, :n])[0]
            value = form[:n, :n] - form[:n, n:] @ gain
            gains[t] = sizes[n:, None] * gain / sizes[:n]
    return Steadied(plant, path, gains, bounds)
