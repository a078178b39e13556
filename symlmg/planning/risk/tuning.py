"""Choosing among the searches, tuning the risk's weight on sampled runs, and confirming it on others."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import Array
from symlmg.planning.feedback.sampled_runs import MEASURED_RUNS
from symlmg.planning.trajectories.descent import INFEASIBLE, ROLLOUT
from symlmg.planning.trajectories.descent_run import Search
from symlmg.planning.trajectories.ilqr import NO_START, first_search, infeasibility, solve_bound

from .candidates import CONSTRAINT_TOLERANCE, THOROUGH, Candidate, starts_from, without_noise
from .estimators import sensor_noises
from .rounds import HEAVIEST
from .task import RiskTask
from .trials import Score, Tally, Trials

#: The most ways round the regions; and the kicks where only they make the problem hard, if they stand or if they move.
WAYS, FEW_KICKS, MORE_KICKS = 10, 3, 12
#: The runs on which searches are ranked, and on which a weight is tuned.
RANKED_RUNS, TUNED_RUNS = 256, 4096
#: A measured risk is in doubt if its error is above this share of it.
DOUBT = 0.06
#: At most this many searches are tuned. Costs within this share of the stake are close.
FINALISTS, CLOSE = 5, 0.02
MOST_TUNINGS, MOST_CONFIRMATIONS = 8, 8
#: The plain runs of a confirmation would show this many touches at the allowed risk, within a limit on the runs.
PLAIN_TOUCHES, MOST_CONFIRMING_RUNS = 40, 200_000
#: The most caution that clipping calls for.
CAUTIOUS = 16.0
#: The first, the last and the number of the widenings that are tried where nothing else is safe.
WIDENINGS = 0.5, 4096, 14


class Tuned(NamedTuple):
    candidate: Candidate
    cost: float


class Tuner:
    def __init__(self, task: RiskTask, x0: Array, rng: np.random.Generator) -> None:
        noises = sensor_noises(task.system, task.plain.steps)
        self.task, self.rng, self.has_sensors = task, rng, noises is not None and bool(task.noises.any())
        self.trials = Trials(task, x0, noises if self.has_sensors else None)
        half = rng.standard_normal((self.trials.size, RANKED_RUNS // 2))
        self.ranking_noise, self.tuning_seed = np.hstack([half, -half]), rng.integers(2**63)
        self.tuning_noise: list[Array] = []
        #: The policy with the least risk in tuning; and the lowest bound that was confirmed.
        self.safest: tuple[float, list[Tuned]] = np.inf, []
        self.least = Score(np.inf, 1.0, 0.0)

    def _rough_cost(self, candidate: Candidate) -> float:
        return float(self.trials.fly(candidate.pilot, self.ranking_noise).costs.mean())

    def _rank(self, candidate: Candidate) -> tuple[bool, float]:
        """Whether it breaks a constraint, and about what it would cost with its hazards on target."""
        if candidate.has_failed:
            return True, np.inf
        cost, own = self._rough_cost(candidate), candidate.own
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

    def ranked(self, free: Candidate, guess: Search | None, starts: int) -> list[Tuned]:
        """The distinct results of the searches, the best first, with about what each would cost."""
        ways = min(WAYS, starts - 1) if (self.task.obstacles.steps < 0).any() else 0
        kicks = min(self._kicks() or starts, starts - 1 - ways)
        found = list(itertools.islice(starts_from(free, guess, ways, kicks, self.rng), starts))
        for rounds, kept in ((4, 8), (12, 8)):
            for candidate in found:
                candidate.settle(rounds)
            ranks = sorted(((self._rank(candidate), i) for i, candidate in enumerate(found)))
            found = [found[i] for _, i in ranks]
            distinct = [i for i, own in enumerate(found) if not any(own.is_like(other) for other in found[:i])][:kept]
            found, costs = [found[i] for i in distinct], [ranks[i][0][1] for i in distinct]
        return list(map(Tuned, found, costs))

    def _measured(self, candidate: Candidate) -> Score:
        """On the same noise each time, so that differences are not luck; and on more while that leaves much doubt."""
        tally, rng = Tally(self.trials, candidate.pilot, thorough=False), np.random.default_rng(self.tuning_seed)
        self.tuning_noise = self.tuning_noise or list(self.trials.noise(TUNED_RUNS, self.rng))
        for normal in self.tuning_noise:
            tally.add(normal.copy(), rng)
        _, risk, error = tally.score
        if error > DOUBT * risk and 0.3 < risk / self.task.risk < 1.2:
            for normal in self.trials.noise(3 * TUNED_RUNS, rng):
                tally.add(normal, rng)
        if (score := tally.score).bound < self.safest[0]:
            self.safest = score.bound, [Tuned(candidate.copy(), score.cost)]
        return score

    def _aim(self, score: Score) -> float:
        """The risk that leaves room for the errors of tuning, of confirming, and of a user's own 10,000 runs."""
        risk = self.task.risk
        room = max(2.4 * score.error / (score.risk or 1.0), min(0.017 / math.sqrt(risk), 0.17))
        return risk * max(1 - room, 0.6)

    def _retarget(self, candidate: Candidate, risk: float, aim: float) -> None:
        own, is_limited = candidate.own, self.task.plain.limits is not None
        if is_limited and risk > 2 * max(candidate.hazards, aim) and own.caution[0, 0] < CAUTIOUS:
            # Gaussian runs would keep under the hazards, so clipping is the likely cause.
            own.caution[:] *= 4
        else:
            hazards = min(candidate.hazards, own.target[0, 0]) if risk > aim else candidate.hazards
            own.target[0] = np.clip(hazards * np.clip(aim / max(risk, 1e-300), 0.05, 8), 1e-100, 100.0)
        candidate.settle(20)

    def tuned(self, candidate: Candidate) -> list[Tuned]:
        """Those of its forms whose measured risk is allowed."""
        forms = []
        for _ in range(MOST_TUNINGS):
            if not candidate.finished():
                break
            aim = self._aim(score := self._measured(candidate))
            if is_allowed := score.risk <= aim + (self.task.risk - aim) / 4:
                forms.append(Tuned(candidate.copy(), score.cost))
            if is_allowed and (score.risk > 0.9 * aim or candidate.is_slack or not self.trials.size):
                break
            if candidate.is_cornered and not is_allowed:
                break
            self._retarget(candidate, score.risk, aim)
        return forms

    def scanned(self, candidate: Candidate) -> list[Tuned]:
        """Where the hazards cannot be brought to their target, a heavier weight is not always safer."""
        own = candidate.own
        own.target[0], own.caution[:] = 0, np.maximum(own.caution, CAUTIOUS)
        for share in np.geomspace(0.1, HEAVIEST, 8):
            own.weight[:, 0] = share * own.scale[0] / self.task.plain.numbers.discount ** np.arange(len(own.weight))
            candidate.settle(6)
            if candidate.finished() and (score := self._measured(candidate)).risk <= self._aim(score):
                own.target[0] = candidate.hazards
                return [Tuned(candidate, score.cost)]
        return []

    def widened(self, candidate: Candidate) -> list[Tuned]:
        """Where runs stray further than Gaussian ones would, the plan is made for a wider spread."""
        candidate.own.caution[:] = np.maximum(candidate.own.caution, CAUTIOUS)
        for widening in np.geomspace(*WIDENINGS):
            candidate.own.widening[0] = widening
            candidate.settle(8)
            if candidate.finished() and (score := self._measured(candidate)).risk <= self._aim(score):
                return [Tuned(candidate, score.cost)]
        return []

    def _last_resorts(self, spare: list[Candidate]) -> Iterator[list[Tuned]]:
        yield [form for own in spare for form in self.scanned(own.copy())]
        yield [form for own in spare for form in self.widened(own)]
        yield self.safest[1]

    def _tested(self, candidate: Candidate) -> Tally:
        """On runs that took no part in choosing the policy. More are added while they may yet confirm the bound."""
        tally, risk = Tally(self.trials, candidate.pilot, thorough=True), self.task.risk
        runs = np.clip(2 * PLAIN_TOUCHES / risk, MEASURED_RUNS, MOST_CONFIRMING_RUNS)
        for _ in range(3):
            for normal in self.trials.noise(int(runs), self.rng):
                tally.add(normal, self.rng)
            if not (score := tally.score).risk + 2 * score.error < risk < score.bound:
                break
        return tally

    def confirmed(self, forms: list[Tuned]) -> tuple[Candidate, Tally] | None:
        """The cheapest that passes. One that fails, or passes narrowly, is made safer and joins the others again."""
        risk, passed = self.task.risk, None
        for attempt in range(MOST_CONFIRMATIONS):
            forms.sort(key=lambda form: form.cost)
            if not forms or (passed and forms[0].cost > passed[1].score.cost + CLOSE * passed[0].search.stake):
                break
            candidate = forms.pop(0).candidate
            aim = self._aim(score := (tally := self._tested(candidate)).score)
            self.least = min(self.least, score, key=lambda own: own.bound)
            if score.bound <= risk:
                if passed or score.risk <= (aim + risk) / 2:
                    return candidate, tally
                passed = candidate, tally
            self._retarget(safer := candidate.copy(), score.risk, min(aim, 0.95 * score.risk) * 0.95**attempt)
            if safer.finished():
                # A change on the same noise is known far better than a cost is.
                before, after = (self._rough_cost(own) for own in (candidate, safer))
                forms.append(Tuned(safer, score.cost + after - before))
        return passed

    def _rolled_out(self, first: Search) -> Search | None:
        guess = Candidate(self.task, first.copy(), self.task.numbers.data.copy(), has_sensors=False)
        guess.round(ROLLOUT, -1.0)
        return None if guess.has_failed else guess.search

    def solve(self, first: Search, starts: int, *, is_guessed: bool) -> tuple[Candidate, Tally]:
        # The plan that ignores the regions forgets which way round them a guess went.
        guess = self._rolled_out(first) if is_guessed and self.task.obstacles.faces else None
        certain = without_noise(self.task, first, self.has_sensors)
        if certain.search.status in NO_START:
            # An unstable plant needs the other starts that ``ilqr`` has.
            tolerances, x0 = (THOROUGH.tolerance, CONSTRAINT_TOLERANCE), self.trials.x0
            steadied = solve_bound(self.task.plain, x0, None, tolerances, THOROUGH.iterations, second_order=False)
            first = first_search(steadied, x0, *steadied.controls.shape)
            certain = without_noise(self.task, first, self.has_sensors)
        if certain.search.status == INFEASIBLE:
            raise infeasibility(self.task.plain, certain.search)
        if certain.has_failed or not certain.holds(1e-6):
            raise certain.search.refusal(None, THOROUGH.iterations)
        (free := certain.copy()).round(THOROUGH, 1.0)
        found = self.ranked(certain if free.has_failed else free, guess, starts)
        if not self.task.obstacles.faces:
            # Where the noise is too wide for the model, the plan that ignores it may do better.
            rivals = [own for own, _ in found[:1] if own.finished(exactly=True)] + [certain]
            best = min(rivals, key=lambda own: self._measured(own).cost)
            tally = Tally(self.trials, best.pilot, thorough=True)
            for normal in self.trials.noise(MEASURED_RUNS, self.rng):
                tally.add(normal, self.rng)
            return best, tally
        spare = [own.copy() for own, _ in found[:2] if not own.has_failed]
        forms: list[Tuned] = []
        for candidate, cost in found[:FINALISTS]:
            # Clipping may make the first search dearer than it looked, and then the next is worth tuning.
            cheapest = min((self._rough_cost(form.candidate) for form in forms), default=np.inf)
            if cost < cheapest + CLOSE / 4 * candidate.search.stake:
                forms += self.tuned(candidate)
        for offered in itertools.chain([forms], self._last_resorts(spare)):
            if passed := self.confirmed(offered):
                return passed
        least = self.least.risk if self.least.risk > self.task.risk else self.least.bound
        raise IllPosedError(
            f"risk = {self.task.risk:g} cannot be met: the least risk found is {least:.3g}. Allow more, widen the "
            "way, the limits or the constraints, lengthen the horizon, or pass controls= that take a safer way."
        )
