"""Descent to a minimum that may lie on kinks.

Derivatives on one side of a kink prove nothing, whether the search has stalled there or seems to have converged. It
then follows the minimum of the rounded model while the widths shrink, until rounding no longer changes the cost.
"""

from dataclasses import dataclass, replace

import numpy as np

from symlmg.fields import Array

from .descent import BAD_START, CONVERGED, INFEASIBLE, ROLLOUT, RUNNING, STALLED, UNBOUNDED, DescentOptions
from .descent_run import Search
from .differentiable import Differentiable
from .rounded_kinks import rounded
from .stages import StageData

#: Shares of a gap's largest size, below which a search is on the kink, or may be creeping along it.
TOUCHING, CREEPING = 1e-6, 1e-3
#: The first widths, in the same unit. The narrower is tried if the wider ends above the point where it began.
FIRST_WIDTHS = (1e-2, 1e-4)
#: The same for ramps that must be felt from inside a wall.
RAMPS = (0.1, 0.5)
SHRINKING, MOST_WIDTHS, MOST_FAILURES = 10, 20, 3
#: The iterations between looks at the gaps, and three times as many for one width.
PATIENCE = 50
#: One run of the solver under constraints has many descents in it.
ROUNDS = 8


def _least(values: Array) -> Array:
    return np.fmin.reduce(values, initial=np.inf)


def _largest(values: Array) -> Array:
    return np.fmax.reduce(abs(values), initial=0.0)


def _within(gaps: Array, distances: Array) -> Array:
    """For each kink, whether the trajectory comes this close to it, or crosses it."""
    return (_least(gaps) <= distances) & (_least(-gaps) <= distances)


@dataclass
class Descent:
    model: Differentiable
    numbers: StageData
    max_iterations: int
    tolerance: float
    second_order: bool
    constraint_tolerance: float
    spent: int = 0

    def run(self, search: Search) -> Search:
        if self.model.is_smooth or not rounded(self.model).widths:
            settings = DescentOptions(self.max_iterations, self.tolerance, self.second_order)
            search.improve(self.model, self.numbers, settings, self.constraint_tolerance)
            return search
        sizes = _largest(self._gaps(self._rolled_out(search)))
        while True:
            self._improve(search, self.model, self.numbers, self.tolerance, second_order=self.second_order)
            if search.status in (BAD_START, UNBOUNDED, INFEASIBLE) or self.spent >= self.max_iterations:
                break
            gaps = self._gaps(search)
            sizes = np.maximum(sizes, _largest(gaps))
            # A gap that is always tiny may be in small units, or may have been on its kink all along.
            assumed = np.where(sizes < TOUCHING, 1.0, sizes)
            near = {CONVERGED: TOUCHING, RUNNING: CREEPING}.get(search.status, np.inf)
            if (_least(abs(gaps)) <= near * assumed).any():
                search = self._settled(search, FIRST_WIDTHS[0] * assumed, FIRST_WIDTHS[1] * sizes)
                search = self._unguarded(search, FIRST_WIDTHS[0] * assumed)
                break
            if search.status != RUNNING:
                break
        if rounded(self.model).has_jumps and search.status in (CONVERGED, STALLED):
            search = self._off_plateaus(search, sizes)
        return replace(search, iterations=self.spent)

    def _off_plateaus(self, search: Search, sizes: Array) -> Search:
        """A wall's inside is flat, so a path through it is a local minimum. A wide ramp shows the way out."""
        for share in RAMPS:
            if self.spent >= self.max_iterations:
                break
            other = self._followed(search, share * sizes, ramps=True)
            if other.converged and (other.cost < search.cost - 1e3 * self._resolution(search) or not search.converged):
                return other
        return search

    def _gaps(self, search: Search) -> Array:
        return rounded(self.model).gaps(search.states, search.controls, self.numbers.data)

    def _improve(
        self, search: Search, model: Differentiable, numbers: StageData, tolerance: float, *, second_order: bool
    ) -> None:
        search.iterations = self.spent
        patience = PATIENCE * (1 if model is self.model else 3) * (ROUNDS if model.constraint_count else 1)
        settings = DescentOptions(min(patience, self.max_iterations - self.spent), tolerance, second_order)
        search.improve(model, numbers, settings, self.constraint_tolerance)
        self.spent = search.iterations

    def _rolled_out(self, search: Search) -> Search:
        """The search's feedback, run on the true model."""
        true = search.copy()
        true.improve(self.model, self.numbers, ROLLOUT, self.constraint_tolerance)
        return true

    def _resolution(self, search: Search) -> float:
        return self.tolerance * search.stake + search.noise

    def _settled(self, start: Search, wide: Array, narrow: Array) -> Search:
        """A minimum near the start, or else the lowest trajectory found, with the status that stopped it."""
        found, bar = [], start.cost + 1e3 * self._resolution(start)
        for widths, ramps in ((wide, False), (narrow, False), (wide, True)):
            found.append(self._followed(start, widths, ramps=ramps))
            if (found[-1].converged and found[-1].cost <= bar) or self.spent >= self.max_iterations:
                break
        best = min(found, key=lambda search: (not search.converged, search.cost))
        if best.status == UNBOUNDED:
            return best
        if start.converged and not best.cost < start.cost - self._resolution(start):
            return start
        return best if best.converged or best.cost < start.cost else replace(start, status=best.status)

    def _with_widths(self, widths: Array, *, ramps: bool) -> StageData:
        return rounded(self.model).widened(self.numbers, widths, ramps=ramps)

    def _unguarded(self, search: Search, widths: Array) -> Search:
        """A guard such as ``|w| < 1e-6`` hides the slope around it. Rounding shows one, as it divides by zero."""
        probe, nudged = search.copy(), search.copy()
        probe.improve(rounded(self.model), self._with_widths(widths, ramps=False), ROLLOUT, self.constraint_tolerance)
        if not search.converged or probe.status != BAD_START:
            return search
        sizes = _largest(search.controls)
        nudged.controls += FIRST_WIDTHS[0] * np.where(sizes > 0, sizes, 1.0)
        self._improve(nudged, self.model, self.numbers, self.tolerance, second_order=self.second_order)
        if not nudged.cost < search.cost - 1e3 * self._resolution(search):
            return search
        return nudged if nudged.converged else self.run(nudged)

    def _followed(self, start: Search, widths: Array, *, ramps: bool) -> Search:
        search, before, best, gaps = start.copy(), start, replace(start, status=STALLED), self._gaps(start)
        near, largest_effect, failures = np.zeros(len(widths), bool), 0.0, 0
        for count in range(MOST_WIDTHS):
            # A kink that is never approached stays sharp, so that the cost behind it is not felt.
            near |= _within(gaps, 3 * widths)
            numbers = self._with_widths(widths * near, ramps=ramps)
            # Over less than a width the rounded model is quadratic, so a looser tolerance could stop on a slope.
            tolerance = FIRST_WIDTHS[1] ** 1.5 / SHRINKING**count
            self._improve(search, rounded(self.model), numbers, tolerance, second_order=True)
            if search.status == BAD_START or (best.converged and not search.converged):
                break
            true = self._rolled_out(search)
            if search.status == UNBOUNDED:
                return replace(true, status=UNBOUNDED)
            effect, resolution = abs(true.cost - search.cost), self._resolution(search)
            largest_effect = max(largest_effect, effect if effect < np.inf else 0.0)
            holds = true.breach.violation <= max(search.breach.violation, self.constraint_tolerance)
            if (
                search.converged
                and holds
                and not failures
                and effect <= max(1e3 * resolution, self.tolerance * largest_effect)
            ):
                best = replace(true, status=CONVERGED)
                if effect <= max(resolution, 1e-3 * self.tolerance * largest_effect) and count:
                    break
            elif not best.converged and true.cost < best.cost:
                best = replace(true, status=STALLED)
            if self.spent >= self.max_iterations:
                return best if best.converged else replace(best, status=RUNNING)
            # A very narrow kink can hold a search that has lost the path, so only one that keeps to it is believed.
            failures = 0 if search.converged else failures + 1
            if failures == MOST_FAILURES:
                break
            gaps, widths, reached = self._gaps(search), widths / SHRINKING, search.copy()
            if before.converged and search.converged and count:
                # The minimum moves about in proportion to the width.
                search.states += (search.states - before.states) / SHRINKING
                search.controls += (search.controls - before.controls) / SHRINKING
            before = reached
        return best
