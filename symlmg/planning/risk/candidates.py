"""Plans in the making: where their searches start, and the rounds that settle them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from symlmg.codegen.threads import stop_if_abandoned
from symlmg.fields import FLOAT, Array
from symlmg.planning.feedback.beliefs import AffineLaw
from symlmg.planning.trajectories.descent import BAD_DERIVATIVES, BAD_START, INFEASIBLE, UNBOUNDED, DescentOptions
from symlmg.planning.trajectories.descent_run import Search

from .averaged import RiskColumns
from .detours import detours
from .estimators import Estimator, estimator_along
from .rounds import BLEND, HEAVIEST, LIGHTEST, ONE_ROUND, SHARE
from .task import RiskTask
from .trials import Autopilot

FAILED = BAD_START, BAD_DERIVATIVES, UNBOUNDED, INFEASIBLE
#: For one of many rounds, and for a round that must hold the constraints.
BRIEF, THOROUGH = DescentOptions(10, 1e-4, False), DescentOptions(1000, 1e-9, False)
CONSTRAINT_TOLERANCE = 1e-8
#: Rounds end once the hazards are within this share of their target, and the path's cost moves by less than the second.
ON_TARGET, SETTLED = 0.03, 1e-3
#: The blur halves in each round, from the first of these shares of the path's extent to the second.
BLURS = 0.02, 3e-4
#: Missing a detour by the path's whole extent would cost this many stakes.
PULL = 1e4
#: Two paths are the same if they differ by less than this share of their ranges.
ALIKE = 0.1
MOST_ROUNDS = 25


@dataclass
class Candidate:
    task: RiskTask
    search: Search
    #: The data rows of ``Averaged``.
    data: Array
    has_sensors: bool
    estimator: Estimator | None = None
    hazards: float = np.inf

    @property
    def own(self) -> RiskColumns:
        return self.task.model.columns(self.data)

    @property
    def has_failed(self) -> bool:
        return self.search.status in FAILED or not np.isfinite([self.search.cost, self.hazards]).all()

    @property
    def is_slack(self) -> bool:
        """Whether the regions hardly hold it back."""
        return bool(self.own.weight[0, 0] <= LIGHTEST * self.own.scale[0, 0])

    @property
    def is_cornered(self) -> bool:
        return bool(self.own.weight[0, 0] >= HEAVIEST * self.own.scale[0, 0] > 0)

    def holds(self, share: float) -> bool:
        """Whether no constraint is broken by more than this share of its size."""
        _, t, index, amount = self.search.breach
        return self.search.duals is None or bool(amount <= share * self.search.duals[t, 2, index])

    def is_like(self, other: "Candidate") -> bool:
        states = self.search.states
        return bool((abs(states - other.search.states) <= ALIKE * np.ptp(states, axis=0)).all())

    def finished(self, *, exactly: bool = False) -> bool:
        """Descend until the constraints hold, or ``exactly`` until nothing changes. False if that fails."""
        for _ in range(MOST_ROUNDS if exactly else int(self.search.duals is not None)):
            gains = self.own.gain.copy()
            self.round(THOROUGH)
            if self.has_failed or (abs(gains - self.own.gain) <= 1e-6 * abs(gains).max(axis=0)).all():
                break
        return not self.has_failed and self.holds(1e-6)

    def copy(self) -> "Candidate":
        return replace(self, search=self.search.copy(), data=self.data.copy())

    def round(self, settings: DescentOptions, blend: float | None = None) -> None:
        blend = blend_for(self.own.target[0, 0] or self.hazards) if blend is None else blend
        stop_if_abandoned()
        search, model, numbers = self.search, self.task.model, self.task.numbers
        arguments = search.arguments(model, numbers._replace(data=self.data))
        ending, search.breach, self.hazards = ONE_ROUND(
            FLOAT, *arguments, settings, CONSTRAINT_TOLERANCE, blend, model=model
        )
        search.status, search.cost, iterations, search.stake, search.noise, _ = ending
        search.iterations += iterations
        if self.has_sensors and not self.has_failed:
            self.estimator = estimator_along(self.task.system, search.states, search.controls, self.own.noise)
            self.own.error[:-1] = self.estimator.errors

    def settle(self, rounds: int, settings: DescentOptions = BRIEF) -> None:
        own, before = self.own, np.inf
        for _ in range(rounds):
            own.blur[0] = max(own.blur[0, 0] / 2, BLURS[1])
            self.round(settings)
            share = self.hazards / own.target[0, 0] if own.target[0, 0] else 1.0
            is_held = abs(share - 1) < ON_TARGET or (self.is_slack and share < 1) or not self.task.obstacles.faces
            is_still = abs(self.search.cost - before) <= SETTLED * self.search.stake
            if self.has_failed or (is_held and is_still and own.blur[0, 0] == BLURS[1]):
                return
            before = self.search.cost

    @property
    def pilot(self) -> Autopilot:
        search, own = self.search, self.own
        law = AffineLaw.of(search.states[:-1].copy(), search.controls, own.gain[:-1])
        path = search.states[:, self.task.obstacles.seen]
        return Autopilot(law, self.estimator, path, own.spread.copy(), own.certainty[:, 0].copy())


def blend_for(hazards: float) -> float:
    """The smaller a chance, the more steeply it changes with a gain."""
    return min(BLEND, 3.2 / (1 - math.log(hazards))) if 0 < hazards < 1 else BLEND


def without_noise(task: RiskTask, first: Search, has_sensors: bool) -> Candidate:
    """The plan of ``ilqr``, which ignores the regions too."""
    certain = Candidate(task, first, task.numbers.data.copy(), has_sensors)
    certain.own.target[0] = 0
    certain.round(THOROUGH, -1.0)
    certain.own.gain[:-1] = first.gains[:, :, 1:]
    return certain


def _released(candidate: Candidate, stake: float) -> Candidate:
    """With the regions switched on, heavily enough that it does not jump through one."""
    own, target = candidate.own, candidate.task.risk
    scale = SHARE * stake / target
    own.scale[0], own.weight[:], own.target[0], own.pull[:], own.blur[0] = scale, 3 * scale, target, 0, 2 * BLURS[0]
    return candidate


def _kicks(free: Candidate, count: int, rng: np.random.Generator) -> Array:
    """Slow waves in the controls, which cost from a fraction of what is at stake to several times that."""
    (steps, m), own = free.search.controls.shape, free.own
    curvatures = np.median(own.stiffness[:-1], axis=0) / own.caution[0]
    sizes = np.sqrt(_stake(free) / steps * FLOAT.reciprocal(curvatures))
    waves = np.cos(np.outer(np.arange(steps) + 0.5, np.arange(6)) * np.pi / steps) / np.sqrt(3)
    return waves @ rng.standard_normal((count, 6, m)) * sizes * np.exp(rng.uniform(-1, 2, (count, 1, 1)))


def _stake(free: Candidate) -> float:
    own = free.own
    return float(free.search.stake + abs((own.later[:-1] * own.noise[1:]).sum()) / 2) or 1.0


def _drawn(start: Candidate, way: Array, free: Candidate, units: Array) -> Candidate:
    """With its seen coordinates pulled onto a path, and then released."""
    paths = np.vstack([way, free.search.states[:, free.task.obstacles.seen]])
    extents = units * (np.linalg.norm(np.ptp(paths, axis=0) / units) or 1.0)
    start.own.reference[:], start.own.pull[:] = way, PULL * _stake(free) / len(way) / extents**2
    start.round(BRIEF, 0.0)
    misses = start.search.states[:, free.task.obstacles.seen] - way
    pulled = (start.own.pull * misses**2).sum(axis=1) @ free.task.numbers.discount ** np.arange(len(way)) / 2
    # The dearer a way is, the more would be gained by jumping through a region.
    return _released(start, max(_stake(free), start.search.cost - pulled - free.search.cost))


def starts_from(
    free: Candidate, guess: Search | None, ways: int, kicks: int, rng: np.random.Generator
) -> Iterator[Candidate]:
    """A guess that is rolled out; a plan that ignores the regions; ways round them; staying put; and kicks."""
    obstacles, stake = free.task.obstacles, _stake(free)
    path = free.search.states[:, obstacles.seen]
    deviations = np.sqrt(np.diagonal(free.own.joint, axis1=1, axis2=2)[:, obstacles.seen].max(axis=0).clip(0))
    units = deviations if deviations.all() else np.ones(len(deviations))
    if guess is not None:
        guessed = replace(free.copy(), search=guess.copy())
        yield _drawn(guessed, guess.states[:, obstacles.seen], free, units)
    yield _released(free.copy(), stake)
    if (still := obstacles.steps < 0).any():
        for way in detours(obstacles.gaps[still, 0], path, deviations, ways, rng):
            yield _drawn(free.copy(), way, free, units)
    if obstacles.faces:
        yield _drawn(free.copy(), path[[0] * len(path)], free, units)
    for kick in _kicks(free, kicks, rng):
        kicked = free.copy()
        kicked.search.controls += kick
        yield _released(kicked, stake)
