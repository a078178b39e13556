"""Telling a tree search's ordinary costs from those that are of another order, such as a wall's."""

from typing import NamedTuple

import numpy as np

from symlmg.fields import Array

#: A cost is of another order when the gap below it is this many times the span of all lower costs.
GAP = 1000
MOST_LEVELS = 3


class Ceiling(NamedTuple):
    """Running and final costs above these are outliers. A random move that meets one pays the stand-in instead."""

    running: float = np.inf
    final: float = np.inf
    running_stand_in: float = 0.0
    final_stand_in: float = 0.0


def _stand_in(costs: Array, least: float, span: float) -> float:
    """A little above the typical cost: enough to be shunned, and too little to drown the differences among them."""
    shares = (costs[costs <= least + 2 * span] - least) / span
    return least + span * (float(shares.mean()) + 0.25 if shares.size else 0.0)


def without_hopeless(cost: Array, going: Array, closing: Array, depth: int) -> Array:
    """``cost[state, action]``, with infinity for outliers that nothing in the next ``depth`` steps can make up for."""
    least = cost.min(axis=1, keepdims=True)
    # An episode that has ended pays nothing.
    rates = np.append(least[going], [] if going.all() else 0.0)
    if not rates.size:
        return cost
    with np.errstate(invalid="ignore"):
        excess = np.where(going[:, None], cost - least, 0.0)
    finite = excess[np.isfinite(excess)]
    if finite.max(initial=0) <= (bound := depth * np.ptp(rates) + np.ptp(closing)):
        return cost
    return np.where(excess > max(bound, ceilings(finite, rates, may_end=False)[0].running), np.inf, cost)


def ceilings(running: Array, final: Array, *, may_end: bool) -> list[Ceiling]:
    """One for each wide gap among the costs, lowest first; and last, one that admits every cost.

    Only differences count, except that an episode which ``may_end`` can save a whole running cost.
    """
    least = [float(costs.min()) if costs.size else 0.0 for costs in (running, final)]
    excesses = np.unique(np.concatenate([running - least[0], final - least[1], [0.0, may_end * abs(least[0])]]))
    spans = excesses[:-1]
    wide = (np.diff(excesses) > GAP * spans) & (spans > 1e-14 * max(map(abs, least)))
    found = []
    for span in spans[wide][:MOST_LEVELS].tolist():
        stand_ins = map(_stand_in, (running, final), least, (span, span))
        found.append(Ceiling(least[0] + 2 * span, least[1] + 2 * span, *stand_ins))
    return [*found, Ceiling()]
