"""Finding the units of the controls, so that sampling starts at a useful size."""

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array

from .scoring import LANES, Scorer

#: Sampling itself adapts to a size that is within this factor.
CLOSE = 30
#: The trials reach this many powers of ten below the first size and below one.
DECADES = 14
#: Moves that still pay at this many times the first size are chasing a cost with no minimum.
RUNAWAY = 1e50


class _Trials:
    """The best controls so far, and moves of one control from them."""

    def __init__(self, score: Scorer, guess: Array, bounds: Array | None) -> None:
        self.score, self.bounds, self.best = score, bounds, guess
        shapes = np.random.default_rng(0).standard_normal((len(guess), LANES // 4))
        shapes[:, 0] = 1
        self.shapes = np.hstack([shapes, -shapes])

    def _tried(self, control: int, sizes: Array) -> tuple[Array, Array]:
        tried = np.repeat(self.best[..., None], len(sizes) * self.shapes.shape[1], axis=-1)
        tried[:, control] += (sizes[:, None] * self.shapes[:, None]).reshape(len(tried), -1)
        if self.bounds is not None:
            np.clip(tried, *self.bounds[..., None], out=tried)
        costs = self.score(tried)[0]
        return tried, np.where(np.isfinite(costs), costs, np.inf)

    def size_for(self, control: int, size: float) -> float:
        """The size of move that lowers the cost most, if that is far from the one given."""
        lowest = max(int(np.log10(max(size, 1))), 0) + DECADES
        # An even number of sizes fills the lanes. The first is no move, and the second the given one.
        powers = np.concatenate([[-np.inf, 0, 1, 2], -np.arange(1, min(lowest, 60) // 2 * 2 + 1)])
        found, least = size, np.inf
        while found < RUNAWAY * size:
            tried, costs = self._tried(control, size * 10.0**powers)
            if not costs[index := costs.argmin()] < least:
                break
            least, self.best = costs[index], tried[..., index]
            power = powers[index // self.shapes.shape[1]]
            found = size * 10.0**power if power > -np.inf else size
            if power < powers.max():
                break
            powers = power + np.array([1.0, 2.0])
        return size if size / CLOSE < found < size * CLOSE else 3 * found


def calibrated(score: Scorer, guess: Array, spread: Array, bounds: Array | None) -> Array:
    """The spread of each control: as given, unless moves of a very different size do better."""
    trials, found = _Trials(score, guess, bounds), spread.copy()
    try:
        # One control may act only once another has moved.
        for _ in range(min(2, len(spread))):
            start = trials.best
            for control in np.flatnonzero((found == spread) & (spread > 0)).tolist():
                found[control] = trials.size_for(control, spread[control])
            if (found == spread).all() or trials.best is start:
                break
    except InputError:
        # A model may be undefined at the sizes tried. If it is at fault, sampling will say so.
        return spread
    return found
