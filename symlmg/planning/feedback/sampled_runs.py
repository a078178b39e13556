"""Sampled runs of a law whose controls are clipped. Clipping leaves no closed form for their cost.

Arrays of states and controls have the axes (time, coordinate, run).
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from symlmg.codegen.ir.routine import Pattern
from symlmg.fields import FLOAT, Array
from symlmg.fields.floats import square_root
from symlmg.planning.trajectories.rollout import Samples
from symlmg.planning.trajectories.stages import StageData

from .beliefs import AffineLaw, BeliefProblem, Outcome
from .run_kernels import BACKWARDS, FORWARDS, Records, sampled_model

#: A batch holds about this many states and controls, and this range of runs.
BATCH_NUMBERS, FEWEST_RUNS, MOST_RUNS = 300_000, 512, 4096
#: The number of runs on which a cost is measured.
MEASURED_RUNS = 16_384
#: A sample is lopsided if one run makes this share of its variance, as when an unstable plant escapes now and then.
LOPSIDED = 0.05
#: A lopsided sample grows, to at most this many times its size.
RARE_EFFORT = 8
#: A control counts as saturated once it is past a limit by this share of its largest mean.
MARGIN = 0.01


class Noise(NamedTuple):
    """At each time, the noise in the estimate and the estimate's error."""

    kicks: Array
    errors: Array | None
    #: What each run counts for. Their mean is one; None if all are.
    weights: Array | None = None


class Tilts(NamedTuple):
    """Half of the runs draw their standard normal numbers about these centres (time, number, tilt), in these shares."""

    centers: Array
    shares: Array

    def apply(self, normal: Array, rng: np.random.Generator) -> Array:
        """Shift the later runs in place, and return the weights that undo this in a mean."""
        count = normal.shape[2]
        normal[..., count // 2 :] += self.centers[..., rng.choice(len(self.shares), -(-count // 2), p=self.shares)]
        logs = np.tensordot(normal, self.centers, ([0, 1], [0, 1])) - (self.centers**2).sum(axis=(0, 1)) / 2
        weights = 1 / (1 + np.exp(logs) @ self.shares)
        return weights / weights.mean()


class Runs(NamedTuple):
    estimates: Array
    errors: Array | None
    #: The controls before clipping.
    wanted: Array
    controls: Array
    #: Under weights, numbers whose plain mean and standard error are those of the weighted costs.
    costs: Array

    @property
    def states(self) -> Array:
        return self.estimates if self.errors is None else self.estimates + self.errors


class Sampler:
    def __init__(self, problem: BeliefProblem, limits: Array, rng: np.random.Generator) -> None:
        steps, n, m = problem.sizes
        self.problem, self.rng = problem, rng
        self.lower, self.upper = limits[..., None]
        self.batch = int(np.clip(BATCH_NUMBERS // (steps * (n + m)), FEWEST_RUNS, MOST_RUNS))
        self.kick_roots, self.error_roots = square_roots(problem.scatter), square_roots(problem.errors)
        #: Of the standard normal numbers of one run.
        self.shape = steps + 1, self.kick_roots.shape[2] + self.error_roots.shape[2]
        self.tilts: Tilts | None = None
        rows = np.hstack([problem.matrices.reshape(steps, -1), problem.R.reshape(steps, -1)])
        pattern, (layouts, tables) = Pattern(np.zeros(rows.shape[1]), abs(rows).max(axis=0) > 0), problem.tables
        self.model = sampled_model(n, m, pattern, layouts, self.error_roots.size > 0)
        data = np.hstack([np.tile(limits.ravel(), (steps, 1)), rows[:, pattern.varying]])
        self.numbers = StageData(np.ascontiguousarray(data), tables, problem.discount)

    def tilted(self, tilts: Tilts | None) -> "Sampler":
        sampler = copy.copy(self)
        sampler.tilts = tilts
        return sampler

    def scaled(self, normal: Array, weights: Array | None = None) -> Noise:
        """Costs add up over time, so their mean does not depend on how the errors are correlated in time."""
        kicks = self.kick_roots.shape[2]
        errors = _product(self.error_roots, normal[:, kicks:]) if self.error_roots.size else None
        return Noise(_product(self.kick_roots, normal[:, :kicks]), errors, weights)

    def noise(self, count: int, *, balanced: bool = False) -> Noise:
        normal = self.rng.standard_normal((*self.shape, count))
        if balanced:
            _balance(normal.reshape(-1, count))
        return self.scaled(normal, None if self.tilts is None else self.tilts.apply(normal, self.rng))

    def fresh_noise(self, runs: int, is_lopsided: Callable[[], bool]) -> Iterator[Noise]:
        """Batches that hold this many runs, and as many again for as long as the sample is lopsided."""
        for _ in range(RARE_EFFORT):
            yield from (self.noise(self.batch) for _ in range(math.ceil(runs / self.batch)))
            if not is_lopsided():
                return

    def run(self, law: AffineLaw, noise: Noise) -> Runs:
        count = noise.kicks.shape[2]
        wanted, controls = np.empty((2, *law.weights.shape[:2], count))
        runs = Runs(np.empty(noise.kicks.shape), noise.errors, wanted, controls, totals := np.empty(count))
        FORWARDS(FLOAT, self.numbers, law, self.problem.x0, _records(noise, runs), totals, model=self.model)
        if noise.weights is not None:
            mean = np.average(totals, weights=noise.weights)
            totals = mean + noise.weights * (totals - mean)
        return runs._replace(costs=totals)

    def pulls(self, law: AffineLaw, noise: Noise, runs: Runs) -> Array:
        """The slope of each run's remaining cost in each control before clipping."""
        pulls = np.empty(runs.controls.shape)
        BACKWARDS(FLOAT, self.numbers, law, _records(noise, runs), Samples.of(pulls), model=self.model)
        return pulls

    def clips_hazards(self, law: AffineLaw) -> bool:
        """Whether a control is clipped at the centre of a tilt, or somewhat beyond it."""
        if self.tilts is None:
            return False
        runs = self.run(law, self.scaled(np.concatenate([self.tilts.centers, 1.5 * self.tilts.centers], axis=2)))
        return bool((runs.wanted != runs.controls).any())

    def outcome(self, law: AffineLaw) -> Outcome:
        """Means over fresh runs, which took no part in choosing the law."""
        costs: list[Array] = []
        steps, n, m = self.problem.sizes
        means, covariances = [], np.zeros((steps + 1, n, n))
        controls, saturated = np.zeros((2, steps, m))
        for noise in self.fresh_noise(MEASURED_RUNS, lambda: is_lopsided(np.concatenate(costs))):
            runs = self.run(law, noise)
            mean, cov = mean_and_covariance(runs.estimates, noise.weights)
            costs.append(runs.costs)
            means.append(mean)
            covariances += cov
            controls += np.average(runs.controls, axis=2, weights=noise.weights)
            margins = MARGIN * np.abs(controls).max(axis=0) / len(means)
            saturated += np.average(abs(runs.wanted - runs.controls) > margins[:, None], axis=2, weights=noise.weights)
        totals, batches = np.concatenate(costs), len(means)
        states, between = mean_and_covariance(np.stack(means, axis=-1))
        return Outcome(
            law,
            states,
            np.clip(controls / batches, self.lower.T, self.upper.T),
            covariances / batches + between + self.problem.errors,
            float(totals.mean()),
            standard_error(totals),
            float(saturated.max()) / batches,
        )


def _records(noise: Noise, runs: Runs) -> Records:
    errors = None if noise.errors is None else Samples.of(noise.errors)
    return Records(Samples.of(noise.kicks), errors, *map(Samples.of, (runs.estimates, runs.wanted, runs.controls)))


def standard_error(samples: Array) -> float:
    size = abs(samples).max() or 1.0
    return float(size * (samples / size).std(ddof=1) / np.sqrt(len(samples)))


def is_lopsided(samples: Array) -> bool:
    return bool(abs(samples - samples.mean()).max() > np.sqrt(LOPSIDED) * len(samples) * standard_error(samples))


def mean_and_covariance(points: Array, weights: Array | None = None) -> tuple[Array, Array]:
    """Over the last axis. A coordinate that is the same throughout gets no variance from rounding."""
    gaps = points - points[..., :1]
    shift = np.average(gaps, axis=-1, weights=weights, keepdims=True)
    gaps -= shift
    if weights is not None:
        gaps *= np.sqrt(weights)
    return (points[..., :1] + shift)[..., 0], gaps @ gaps.mT / points.shape[-1]


def _product(matrices: Array, columns: Array) -> Array:
    """NumPy's matrix product is slow when the shared axis has one entry."""
    return matrices * columns if matrices.shape[-1] == 1 else matrices @ columns


def square_roots(covariances: Array) -> Array:
    """Square roots, with no more columns than the largest rank."""
    roots = np.zeros(covariances.shape)
    for t, cov in enumerate(covariances):
        if not (t and np.array_equal(cov, covariances[t - 1])):
            root = square_root(cov)
        roots[t, :, : root.shape[1]] = root
    return roots[:, :, roots.any(axis=(0, 1))]


def _balance(rows: Array) -> None:
    """Make the means and nearby covariances of standard normal rows exact, so that a fit has less chance to exploit."""
    count = rows.shape[1]
    rows -= rows.mean(axis=1, keepdims=True)
    for group in np.array_split(rows, math.ceil(len(rows) / min(count // 8, 128))):
        group[:] = np.linalg.inv(np.linalg.cholesky(group @ group.T / count)) @ group
