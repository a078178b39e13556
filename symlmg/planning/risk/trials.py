"""Measuring a policy's cost and risk on sampled runs.

Touches are rare, so half of the runs are drawn about the likeliest noise for each near miss, and weighted to undo
that. The error is then a few percent of the risk, however small that is. The other half show what nothing foretold.
"""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from symlmg.fields import FLOAT, Array
from symlmg.fields.covariances import propagated
from symlmg.planning.feedback.beliefs import AffineLaw, Outcome
from symlmg.planning.feedback.sampled_runs import (
    MARGIN,
    Tilts,
    mean_and_covariance,
    square_roots,
    standard_error,
)
from symlmg.planning.trajectories.differentiable import model_of
from symlmg.planning.trajectories.rollout import Samples

from .clearance import clearance, head_start
from .estimators import Estimator
from .flights import FLY, Logbook, SensorLog
from .task import RiskTask

#: A batch holds about this many random numbers, and this range of runs.
BATCH_NUMBERS, FEWEST_RUNS, MOST_RUNS = 250_000, 128, 2048
#: The most near misses that runs are drawn about, and the least chance of one, as a share of the likeliest's.
MOST_TILTS, FAINTEST = 192, 1e-3
#: Slopes in the noise are taken over this many deviations.
NUDGE = 0.1
#: Below this risk, near misses that meet clipping are sought again this many times, on about this many runs in all.
RARE, TURNS, SEARCHING_RUNS = 3e-3, 3, 8000
#: Below that risk, other ways to fail are sought on this many runs, whose noise is so strong that a way with a tenth of
#: the risk lies this many deviations out. Those that touch are then weakened in this many trials.
SCOUTS, SCOUTED, BISECTIONS = 2048, 2.0, 6
#: The lengths that are tried along one direction of the noise.
LENGTHS = 128
#: A touch is foretold if its noise goes this share of the way to a likeliest one.
FORETOLD = 0.85
#: No noise is this long, in standard deviations.
FARTHEST = 12.0
#: The bound on a risk is this many standard errors above its estimate, which fails once in 4,000 looks.
CONFIDENCE = 3.5


class Autopilot(NamedTuple):
    """All that a run obeys; and the mean and covariance of the seen coordinates that the planner expects of it."""

    law: AffineLaw
    estimator: Estimator | None
    path: Array
    spreads: Array
    certainties: Array


class NearMisses(NamedTuple):
    steps: Array
    rows: Array
    #: (miss, end, 1 + seen): the mix of the gaps that is negative in a touch.
    forms: Array


class Flown(NamedTuple):
    states: Array
    wanted: Array
    costs: Array
    #: The standard normal numbers of the uncertain regions.
    shifts: Array


class Score(NamedTuple):
    cost: float
    risk: float
    #: The standard error of the risk.
    error: float

    @property
    def bound(self) -> float:
        return min(self.risk + CONFIDENCE * self.error, 1.0)


class Trials:
    """A run's standard normal numbers are a column: the state's noise, then the sensors', then the regions'."""

    def __init__(self, task: RiskTask, x0: Array, sensor_noise: Array | None) -> None:
        self.task, self.x0, self.steps = task, x0, task.plain.steps
        structure, self.numbers = task.plain.model.structure.without_constraints(), task.plain.numbers
        self.model, self.obstacles = model_of(structure), task.obstacles
        self.roots = square_roots(task.noises)
        self.sensor_roots = square_roots(np.zeros((self.steps, 1, 1)) if sensor_noise is None else sensor_noise)
        shifts = len(self.obstacles.uncertain) * len(self.obstacles.seen)
        self.ends = np.cumsum([self.roots[:, 0].size, self.sensor_roots[:, 0].size, shifts])
        self.size = int(self.ends[-1])
        self.batch = int(np.clip(BATCH_NUMBERS // max(self.size, 1) // 16 * 16, FEWEST_RUNS, MOST_RUNS))

    def fly(self, pilot: Autopilot, normal: Array) -> Flown:
        count, steps, estimator, readings = normal.shape[1], self.steps, pilot.estimator, None
        kicks, errors, shifts = np.split(normal, self.ends[:-1])
        states = self.roots @ kicks.reshape(steps + 1, self.roots.shape[2], count)
        wanted, costs = np.empty((steps, self.model.m, count)), np.empty(count)
        if estimator:
            noise, predicted = (
                self.sensor_roots @ errors.reshape(steps, self.sensor_roots.shape[2], count),
                np.empty(states.shape),
            )
            predicted[0] = self.x0[:, None]
            readings = SensorLog(estimator.rows, Samples.of(noise), Samples.of(predicted))
        log, correction = Logbook(Samples.of(states), Samples.of(wanted), readings), estimator and estimator.correction
        FLY(FLOAT, self.numbers, pilot.law, self.x0, log, costs, model=self.model, correction=correction)
        return Flown(
            states, wanted, costs, shifts.reshape(len(self.obstacles.uncertain), len(self.obstacles.seen), count)
        )

    def _near_misses(self, pilot: Autopilot, path: Array, shifts: Array | None = None) -> NearMisses:
        """Of a path in the seen coordinates, the nearest first. ``shifts`` are its regions' standard normal numbers."""
        times, rows = self.obstacles.meetings
        gaps, ends = self.obstacles.gaps[rows], path[times[:, None] + [0, 1]]
        if shifts is not None and len(shifts):
            ends -= (self.obstacles.roots[rows] @ shifts[self.obstacles.draws[rows], None, :, None])[..., 0]
        values = gaps[..., 0] + (gaps[..., 1:] @ ends[..., None])[..., 0]
        covs = propagated(gaps[:, 0, :, 1:], pilot.spreads[times] + self.obstacles.shifts[rows].mean(axis=1))
        own, total = (
            part.trace(axis1=1, axis2=2) for part in (propagated(gaps[:, 0, :, 1:], pilot.spreads[times]), covs)
        )
        leads = head_start(values[:, 0].T, own, total, pilot.certainties[times], FLOAT)
        found = clearance(values[:, 0].T * leads, values[:, 1].T, covs.transpose(1, 2, 0), FLOAT)
        squares = np.nan_to_num(found.deviations, nan=np.inf).clip(0) ** 2
        near = np.argsort(squares)[: 2 * MOST_TILTS]
        near = near[squares[near] <= 2 * squares.min() - 4 * np.log(FAINTEST)]
        shares = np.stack([(1 - found.share) * leads, found.share], axis=1)[near, :, None]
        return NearMisses(times[near], rows[near], shares * (found.mix.T[near, None, None] @ gaps[near])[:, :, 0])

    def _likeliest(self, pilot: Autopilot, misses: NearMisses, about: Array) -> Array:
        """For each near miss, the shortest noise that would make it touch if runs were linear about this noise.

        Its slopes come from runs that each have one number of the noise changed.
        """
        (times, rows, forms), values = misses, []
        for first in range(-1, self.size, self.batch):
            changes = np.eye(self.size, min(self.batch, self.size - first), k=-first)
            flown = self.fly(pilot, about[:, None] + NUDGE * changes)
            places = flown.states[:, self.obstacles.seen][times[:, None] + [0, 1]]
            if len(flown.shifts):
                places -= self.obstacles.roots[rows] @ flown.shifts[self.obstacles.draws[rows], None]
            values.append(forms[..., :1].sum(axis=1) + np.einsum("hek,hekr->hr", forms[..., 1:], places))
        gaps, others = np.split(np.hstack(values), [1], axis=1)
        falls = (gaps - others) / NUDGE
        return falls * (gaps + falls @ about[:, None]).clip(0) / (falls * falls).sum(axis=1, keepdims=True)

    def _are_clipped(self, pilot: Autopilot, centers: Array) -> Array:
        if (limits := self.task.plain.limits) is None:
            return np.zeros(len(centers), bool)
        wanted = self.fly(pilot, np.ascontiguousarray(centers.T)).wanted
        return abs(wanted - wanted.clip(*limits[..., None])).max(axis=(0, 1)) > 0

    def _surprises(self, pilot: Autopilot) -> Array:
        """Noises (run, number) that only just make a run touch, those that needed the least strengthening first."""
        normal = np.random.default_rng(0).standard_normal((self.size, min(SCOUTS, 4 * self.batch)))
        normal *= -NormalDist().inv_cdf(self.task.risk / 10) / SCOUTED
        normal = normal[:, self.touched(self.fly(pilot, normal))][:, : self.batch]
        shares = np.ones(normal.shape[1])
        for step in 0.5 ** np.arange(1, 1 + BISECTIONS) if len(shares) else ():
            shares -= step * self.touched(self.fly(pilot, np.ascontiguousarray(normal * (shares - step))))
        return (normal * shares).T[np.argsort(shares)]

    def _followed(self, pilot: Autopilot, miss: NearMisses, noise: Array) -> Array:
        """The likeliest noise for one near miss, sought again and again from where the last search ended."""
        found = [noise[None]]
        for _ in range(TURNS):
            found.append(self._likeliest(pilot, miss, found[-1][0]))
        return np.vstack(found[1:])

    def _shortened(self, pilot: Autopilot, noise: Array) -> Array | None:
        """From a noise that makes a run touch, about the shortest one nearby that still does."""
        shortest, least, lengths = None, np.inf, np.linspace(0, FARTHEST, LENGTHS)
        for _ in range(2 * TURNS):
            flown = self.fly(pilot, noise[:, None].copy())
            misses = self._near_misses(pilot, flown.states[:, self.obstacles.seen, 0], flown.shifts[..., 0])
            if not len(misses.rows):
                break
            (noise,) = self._likeliest(pilot, NearMisses(*(part[:1] for part in misses)), noise)
            if not np.isfinite(way := noise / np.linalg.norm(noise)).all():
                break
            if length := lengths[self.touched(self.fly(pilot, np.outer(way, lengths))).argmax()]:
                if length >= least:
                    break
                shortest, noise, least = length * way, length * way, length
        return shortest

    def _with_surprises(self, pilot: Autopilot, centers: Array, count: int) -> Array:
        """Also the likeliest noises for touches that are like no near miss, as dead zones and lost control cause."""
        noises = self._surprises(pilot)
        for _ in range(count):
            noises = noises[~(noises @ centers.T > FORETOLD * (centers**2).sum(axis=1)).any(axis=1)]
            if not len(noises):
                break
            if (center := self._shortened(pilot, noises[0])) is not None:
                centers = np.vstack([centers, center])
            noises = noises[1:]
        return centers

    def tilts(self, pilot: Autopilot) -> Tilts | None:
        """Clipping opens shorter ways to a rare touch, so where it acts they are sought again from there."""
        if not (self.size and len(self.obstacles.steps)):
            return None
        misses = self._near_misses(pilot, pilot.path)
        centers = self._likeliest(pilot, misses, np.zeros(self.size))
        order = np.argsort((centers**2).sum(axis=1))[:MOST_TILTS]
        order = order[np.isfinite(centers[order]).all(axis=1)]
        found = [centers[order]]
        if self.task.risk < RARE:
            clipped = order[self._are_clipped(pilot, centers[order])] if len(order) else order
            most = min(max(SEARCHING_RUNS // (TURNS * self.size), 2), MOST_TILTS // 8)
            for i in clipped[np.unique(np.geomspace(1, len(clipped) or 1, min(len(clipped), most)).astype(int)) - 1]:
                found.append(self._followed(pilot, NearMisses(*(part[i : i + 1] for part in misses)), centers[i]))
            # A centre near which no run touches would crowd out the true ones, and hide their surprises.
            centers = np.vstack([np.zeros(self.size), *found])
            centers = centers[self.touched(self.fly(pilot, np.ascontiguousarray(centers.T) / FORETOLD))]
            centers = self._with_surprises(pilot, centers, 2 * most)
            found = [centers] if len(centers) else found
        centers = np.vstack(found)
        squares = (centers**2).sum(axis=1)
        chances = np.where(squares < FARTHEST**2, np.exp(-squares / 2), 0)
        if not (kept := chances > FAINTEST * chances.max(initial=0)).any():
            return None
        shares = chances[kept] + 0.2 * chances[kept].mean()
        return Tilts(centers[kept].T[None], shares / shares.sum())

    def touched(self, flown: Flown) -> Array:
        lost = ~np.isfinite(flown.costs)
        if not len(self.obstacles.steps):
            return np.zeros(len(lost), bool)
        return lost | self.obstacles.touched(flown.states[:, self.obstacles.seen], flown.shifts)

    def noise(self, runs: int, rng: np.random.Generator) -> Iterator[Array]:
        for _ in range(math.ceil(runs / self.batch) if self.size else 1):
            yield rng.standard_normal((self.size, self.batch if self.size else 2))


class Tally:
    """What a pilot's runs have shown so far. Moments are kept only if it is ``thorough``."""

    def __init__(self, trials: Trials, pilot: Autopilot, *, thorough: bool) -> None:
        self.trials, self.pilot, self.tilts, self.thorough = trials, pilot, trials.tilts(pilot), thorough
        self.samples = np.zeros((3, 0))
        self.moments: list[tuple[Array, ...]] = []

    def add(self, normal: Array, rng: np.random.Generator) -> None:
        """The numbers are changed."""
        weights = np.ones(normal.shape[1]) if self.tilts is None else self.tilts.apply(normal[None], rng)
        flown = self.trials.fly(self.pilot, normal)
        self.samples = np.hstack([self.samples, [weights, flown.costs, self.trials.touched(flown)]])
        if self.thorough:
            plain = slice(None if self.tilts is None else len(weights) // 2)
            limits, wanted = self.trials.task.plain.limits, flown.wanted[..., plain]
            controls = wanted if limits is None else wanted.clip(*limits[..., None])
            means = controls.mean(axis=2)
            saturated = (abs(wanted - controls) > MARGIN * abs(means).max(axis=0)[:, None]).mean(axis=2)
            self.moments.append((*mean_and_covariance(flown.states[..., plain]), means, saturated))

    @property
    def runs(self) -> int:
        return self.samples.shape[1]

    @property
    def score(self) -> Score:
        weights, costs, touches = self.samples
        risks = weights * touches
        # Without a tilt, runs that never touch still leave some doubt.
        doubt = 2.3 / self.runs if self.tilts is None and self.trials.size and risks.any() else 0.0
        cost = float(np.average(costs, weights=weights))
        return Score(cost if cost < np.inf else np.inf, min(float(risks.mean()), 1.0), standard_error(risks) + doubt)

    def outcome(self) -> Outcome:
        (weights, costs, _), cost = self.samples, self.score.cost
        means, covs, controls, saturated = (np.stack(parts, axis=-1) for parts in zip(*self.moments))
        states, between = mean_and_covariance(means)
        error, saturation = standard_error(weights * (costs - cost)), float(saturated.mean(axis=-1).max())
        covs = covs.mean(axis=-1) + between
        return Outcome(self.pilot.law, states, controls.mean(axis=-1), covs, cost, error, saturation)
