"""Choosing among the searches, tuning the risk's weight on sampled runs, and confirming it on others."""

import math
from typing import NamedTuple

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import Array
from symlmg.planning.feedback.sampled_runs import MEASURED_RUNS
from symlmg.planning.trajectories.descent import INFEASIBLE
from symlmg.planning.trajectories.descent_run import Search
from symlmg.planning.trajectories.ilqr import infeasibility

from .candidates import THOROUGH, Candidate, starts_from, without_noise
from .estimators import sensor_noises
from .rounds import HEAVIEST
from .task import RiskTask
from .trials import Score, Tally, Trials

#: The most ways round the regions; and the kicks where only they make the problem hard, if they stand or if they move.
WAYS, FEW_KICKS, MORE_KICKS = 10, 3, 12
#: The runs on which searches are ranked, and on which a weight is tuned.
RANKED_RUNS, TUNED_RUNS = 256, 4096
#: At most this many searches are tuned, if they are within this share of the stake from the best.
FINALISTS, CLOSE = 3, 0.02
MOST_TUNINGS, MOST_CONFIRMATIONS = 8, 5
#: The plain runs of a confirmation would show this many touches at the allowed risk, within a limit on the runs.
PLAIN_TOUCHES, MOST_CONFIRMING_RUNS = 40, 200_000
#: The caution of a last attempt.
CAUTIOUS = 16.0


class Tuned(NamedTuple):
    candidate: Candidate
    score: Score


class Tuner:
    def __init__(self, task: RiskTask, x0: Array, rng: np.random.Generator) -> None:
        noises = sensor_noises(task.system, task.plain.steps)
        self.task, self.rng, self.has_sensors = task, rng, noises is not None and bool(task.noises.any())
        self.trials = Trials(task, x0, noises if self.has_sensors else None)
        half = rng.standard_normal((self.trials.size, RANKED_RUNS // 2))
        self.ranking_noise, self.tuning_seed = np.hstack([half, -half]), rng.integers(2**63)
        self.tuning_noise: list[Array] = []
        #: The least risk of any policy that was tried.
        self.least = 1.0

    def _rank(self, candidate: Candidate) -> tuple[bool, float]:
        """Whether it breaks a constraint, and about what it would cost with its hazards on target."""
        if candidate.has_failed:
            return True, np.inf
        cost, own = float(self.trials.fly(candidate.pilot, self.ranking_noise).costs.mean()), candidate.own
        if candidate.hazards > 0:
            cost += own.weight[0, 0] * candidate.hazards * max(math.log(candidate.hazards / own.target[0, 0]), -1)
        return not candidate.holds(1e-3), cost if cost < np.inf else np.inf

    def _kicks(self) -> int | None:
        """How many are worth trying; None for as many as are allowed."""
        model = self.task.plain.model
        variables = model.structure.x + model.structure.u
        is_quadratic = all(
            not (layout.rank or layout.grows or layout.factors) and layout.basis.degree <= 2 for layout in model.layouts
        ) and all(cost.is_polynomial(*variables) for cost in model.varying)
        if not is_quadratic:
            return None
        return MORE_KICKS if (self.task.obstacles.steps >= 0).any() or not self.task.obstacles.faces else FEW_KICKS

    def ranked(self, free: Candidate, starts: int) -> tuple[list[Candidate], int]:
        """The distinct results of the searches, the best first, and how many of them are close to that."""
        ways = min(WAYS, starts - 1)
        kicks = min(self._kicks() or starts, starts - 1 - (ways if self.task.obstacles.faces else 0))
        found = list(starts_from(free, ways, kicks, self.rng))
        for rounds, kept in ((4, 8), (12, 8)):
            for candidate in found:
                candidate.settle(rounds)
            ranks = sorted(((self._rank(candidate), i) for i, candidate in enumerate(found)))
            found = [found[i] for _, i in ranks]
            distinct = [i for i, own in enumerate(found) if not any(own.is_like(other) for other in found[:i])][:kept]
            found, costs = [found[i] for i in distinct], [ranks[i][0][1] for i in distinct]
        return found, sum(cost <= costs[0] + CLOSE * found[0].search.stake for cost in costs[:FINALISTS])

    def _measured(self, candidate: Candidate) -> Score:
        """On the same noise each time, so that differences are not luck."""
        tally, rng = Tally(self.trials, candidate.pilot, thorough=False), np.random.default_rng(self.tuning_seed)
        self.tuning_noise = self.tuning_noise or list(self.trials.noise(TUNED_RUNS, self.rng))
        for normal in self.tuning_noise:
            tally.add(normal.copy(), rng)
        self.least = min(self.least, (score := tally.score).risk)
        return score

    def _aim(self, score: Score) -> float:
        """The risk that leaves room for the errors of tuning, of confirming, and of a user's own 10,000 runs."""
        risk = self.task.risk
        room = max(2.4 * score.error / (score.risk or 1.0), min(0.017 / math.sqrt(risk), 0.17))
        return risk * max(1 - room, 0.6)

    def _retarget(self, candidate: Candidate, risk: float, aim: float) -> None:
        own = candidate.own
        if risk > 2 * max(candidate.hazards, aim) and self.task.plain.limits is not None:
            # Gaussian runs would keep under the hazards, so clipping is the likely cause.
            own.caution[:] *= 4
        hazards = min(candidate.hazards, own.target[0, 0]) if risk > aim else candidate.hazards
        own.target[0] = min(hazards * np.clip(aim / max(risk, 1e-300), 0.05, 8), 100.0)
        candidate.settle(15)

    def tuned(self, candidate: Candidate) -> Tuned | None:
        """The cheapest of its forms whose measured risk is allowed."""
        best = None
        for _ in range(MOST_TUNINGS):
            if not candidate.finished():
                break
            aim = self._aim(score := self._measured(candidate))
            is_allowed = score.risk <= aim + (self.task.risk - aim) / 4
            if is_allowed and (best is None or score.cost < best.score.cost):
                best = Tuned(candidate.copy(), score)
            if is_allowed and (score.risk > 0.9 * aim or candidate.is_slack or not self.trials.size):
                break
            if candidate.is_cornered and not is_allowed:
                break
            self._retarget(candidate, score.risk, aim)
        return best

    def scanned(self, candidate: Candidate) -> Tuned | None:
        """Where the hazards cannot be brought to their target, a heavier weight is not always safer."""
        own = candidate.own
        own.target[0], own.caution[:] = 0, np.maximum(own.caution, CAUTIOUS)
        for share in np.geomspace(0.1, HEAVIEST, 8):
            own.weight[:, 0] = share * own.scale[0] / self.task.plain.numbers.discount ** np.arange(len(own.weight))
            candidate.settle(6)
            if candidate.finished() and (score := self._measured(candidate)).risk <= self._aim(score):
                own.target[0] = candidate.hazards
                return Tuned(candidate, score)
        return None

    def confirmed(self, candidate: Candidate) -> Tally | None:
        """On runs that took no part in choosing the policy. Each failure makes it safer, and new runs are drawn."""
        risk = self.task.risk
        runs = int(np.clip(2 * PLAIN_TOUCHES / risk, MEASURED_RUNS, MOST_CONFIRMING_RUNS))
        for attempt in range(MOST_CONFIRMATIONS):
            tally = Tally(self.trials, candidate.pilot, thorough=True)
            for _ in range(3):
                for normal in self.trials.noise(runs, self.rng):
                    tally.add(normal, self.rng)
                aim = self._aim(score := tally.score)
                if not attempt and score.risk > (aim + risk) / 2:
                    break
                if score.bound <= risk:
                    return tally
                if score.risk + 2 * score.error > risk:
                    break
            self.least = min(self.least, score.risk)
            self._retarget(candidate, score.risk, aim * 0.95**attempt)
            if not candidate.finished():
                break
        return None

    def solve(self, first: Search, starts: int) -> tuple[Candidate, Tally]:
        certain = without_noise(self.task, first, self.has_sensors)
        if certain.search.status == INFEASIBLE:
            raise infeasibility(self.task.plain, certain.search)
        if certain.has_failed:
            raise certain.search.refusal(None, THOROUGH.iterations)
        (free := certain.copy()).round(THOROUGH, 1.0)
        found, close = self.ranked(certain if free.has_failed else free, starts)
        if not self.task.obstacles.faces:
            # Where the noise is too wide for the model, the plan that ignores it may do better.
            rivals = [own for own in found[:1] if own.finished(exactly=True)] + [certain]
            best = min(rivals, key=lambda own: self._measured(own).cost)
            tally = Tally(self.trials, best.pilot, thorough=True)
            for normal in self.trials.noise(MEASURED_RUNS, self.rng):
                tally.add(normal, self.rng)
            return best, tally
        spare = [candidate.copy() for candidate in found[:2] if not candidate.has_failed]
        finalists = filter(None, map(self.tuned, found[:close]))
        others = filter(None, map(self.tuned, found[close : close + FINALISTS]))
        for group in (
            sorted(finalists, key=lambda own: own.score.cost),
            others,
            filter(None, map(self.scanned, spare)),
        ):
            for candidate, _ in group:
                if tally := self.confirmed(candidate):
                    return candidate, tally
        raise IllPosedError(
            f"risk = {self.task.risk:g} cannot be met: the least risk found is {self.least:.3g}. Allow more, widen the "
            "limits or the way through, lengthen the horizon, or pass controls= that take a safer way."
        )
