"""The search for the affine law with the least exact expected cost, for as long as nothing is clipped.

Searches start from random bends of a direct route. They descend a smoothed cost and then the true one, and the best
results are bent again.
"""

import itertools

import numpy as np

from symlmg.codegen.ir.routine import Pattern
from symlmg.codegen.threads import in_pieces
from symlmg.fields import Array
from symlmg.planning.trajectories.descent import BAD_START, UNBOUNDED, DescentOptions
from symlmg.planning.trajectories.descent_run import Search
from symlmg.planning.trajectories.stages import StageData

from .beliefs import AffineLaw, BeliefProblem, Outcome
from .expected_cost import moments_of
from .starting_paths import Route

#: The spread, in widths of the terms, of the smoothing.
SMOOTHING = 0.7
#: The range of the bends' sizes, in the same unit.
BENDS = (1.0, 8.0)
ROUNDS, ELITE = 3, 4
#: The weight of a control's excess over its limits, relative to its other curvature, while searching.
PENALTY = 30.0
FINAL_ITERATIONS = 3000
#: For the first legs of a search, and for its last.
ROUGH, FINE = DescentOptions(25, 1e-3, False), DescentOptions(60, 1e-4, False)


class Planner:
    """Mean controls obey the problem's limits, and a penalty keeps the feedback about them from passing those."""

    def __init__(self, problem: BeliefProblem) -> None:
        self.problem, self.route = problem, Route(problem)
        self.steps, self.n, self.m = steps, n, m = problem.sizes
        rows = np.hstack([part.reshape(steps, -1) for part in (problem.matrices, problem.scatter[1:], problem.R)])
        pattern = Pattern(np.zeros(rows.shape[1]), (rows != 0).any(axis=0))
        layouts, self.tables = problem.tables
        self.model = moments_of(n, m, pattern, layouts, problem.limits is not None, problem.noisy)
        self.rows = np.vstack([rows, rows[-1:]])[:, pattern.varying]
        self.stiffness = np.diagonal(self.route.curvatures, axis1=1, axis2=2).max(axis=0)

    def start(self, kicks: Array, parent: Search | None = None) -> Search:
        """The direct route or an earlier result, to be bent by kicks to the controls under the route's feedback."""
        n, m, model, gains = self.n, self.m, self.model, self.route.gains
        states, controls = np.zeros((self.steps + 1, model.state_size)), np.zeros((self.steps, model.control_size))
        states[:, :n] = self.problem.x0 if parent is None else parent.states[:, :n]
        controls[:, :m] = kicks + (-gains[:, :, 0] if parent is None else parent.controls[:, :m])
        if model.noisy:
            states[0, n:], controls[:, m:] = self.problem.scatter[0].ravel(), gains[:, :, 1:].reshape(self.steps, -1)
        return Search(states, controls, gains.copy())

    def start_at(self, guess: Array) -> Search:
        search = self.start(np.zeros(guess.shape))
        search.controls[:, : self.m], search.gains[:] = guess, 0
        return search

    def numbers(self, penalty: float | None, smoothing: float = 0) -> StageData:
        """With no ``penalty``, not even the mean controls are limited."""
        problem, limits = self.problem, self.problem.limits
        bounds = np.repeat([-np.inf, np.inf], self.m) if penalty is None or limits is None else limits.ravel()
        bounds, weights = (np.tile(row, (self.steps + 1, 1)) for row in (bounds, (penalty or 0) * self.stiffness))
        blur = (problem.errors + smoothing**2 * self.route.spreads).reshape(self.steps + 1, -1)
        return StageData(
            np.ascontiguousarray(np.hstack([bounds, self.rows, weights, blur])), self.tables, problem.discount
        )

    def _explore(self, searches: list[Search], penalty: float | None) -> None:
        """Every other search begins on the smoothed cost."""
        smoothed, true = self.numbers(penalty, SMOOTHING), self.numbers(penalty)
        unlimited = [] if penalty is None else [self.numbers(None, smoothing) for smoothing in (SMOOTHING, 0)]
        model = self.model
        if not searches:
            return

        def work(first: int, end: int) -> None:
            for i in range(first, end):
                if unlimited and i % 4 < 2:
                    # Tight limits can clip a start until it never feels the wells, so half set out without them.
                    searches[i].improve(model, unlimited[i % 2], ROUGH)
                if i % 2 == 0:
                    searches[i].improve(model, smoothed, ROUGH)
                searches[i].improve(model, true, FINE)

        # The first search may have to compile, which one thread does best.
        work(0, 1)
        seconds = 2e-7 * len(searches) * self.steps * self.n**3
        in_pieces(lambda first, end: work(1 + first, 1 + end), len(searches) - 1, seconds * (len(searches) > 1))

    def best_of(self, starts: int, guess: Array, rng: np.random.Generator, penalty: float | None) -> Search:
        """Half of the starts bend the direct route, and the others the best results of the rounds before."""
        if self.route.is_the_problem:
            return self.continued(self.start(np.zeros(guess.shape)), penalty, 60, 1e-4)
        done: list[Search] = []
        ends = [starts // 2 + starts * k // (2 * ROUNDS - 2) for k in range(ROUNDS - 1)]
        for indices in np.array_split(np.arange(starts), ends):
            sizes = BENDS[0] * (BENDS[1] / BENDS[0]) ** rng.random(len(indices))
            kicks = self.route.kicks(np.where(indices == 0, 0, sizes), rng)
            if done:
                searches = [self.start(kick / 2, done[i % len(done)]) for i, kick in enumerate(kicks)]
            else:
                # One search starts from the guess, or from doing nothing, in case the wells are not worth the trip.
                searches = [*map(self.start, kicks), self.start_at(guess)]
            self._explore(searches, penalty)
            done = _distinct(sorted(done + searches, key=lambda search: search.cost))[:ELITE]
        return done[0]

    def continued(self, search: Search, penalty: float | None, iterations: int, tolerance: float) -> Search:
        """A copy that has descended further, unless the search has failed."""
        search = search.copy()
        if search.status not in (BAD_START, UNBOUNDED):
            search.improve(self.model, self.numbers(penalty), DescentOptions(iterations, float(tolerance), False))
        return search

    def outcome(self, search: Search) -> Outcome:
        """What happens if nothing is clipped, for a search with no penalty."""
        n, m, noisy = self.n, self.m, self.model.noisy
        states, controls = search.states[:, :n], search.controls[:, :m]
        K = search.controls[:, m:].reshape(-1, m, n) if noisy else search.gains[:, :, 1:]
        covariances = self.problem.errors + (search.states[:, n:].reshape(-1, n, n) if noisy else 0)
        return Outcome(AffineLaw.of(states[:-1], controls, K), states, controls, covariances, search.cost, 0.0, 0.0)


def _distinct(ranked: list[Search]) -> list[Search]:
    """Without those that ended at about the cost of the one before."""
    later = [b for a, b in itertools.pairwise(ranked) if b.cost > a.cost + 1e-3 * a.stake]
    return ranked[:1] + later
