"""Rare runs that decide a clipped law's cost: an unstable plant escapes its limits, or noise carries it into a wall.

Plain sampling would miss them. Each gets the likeliest noise that causes it, and a sampler then draws runs about that.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from symlmg.algebra.numeric.bounds import heights, whitened
from symlmg.algebra.terms import Block
from symlmg.fields import FLOAT, Array

from .beliefs import AffineLaw, BeliefProblem
from .sampled_runs import FEWEST_RUNS, Runs, Sampler, Tilts, mean_and_covariance

#: Noise is measured by the length of all its standard normal numbers. Plain runs often reach the first of these
#: lengths in any one direction. One run in 1e12 reaches the second, and escapes count if any is within it.
#: They are then sought up to the third.
COMMON, REMOTE, FARTHEST = 2.0, 7.0, 10.0
#: A hazard counts if it adds this share of the cost's spread to the mean, and this many squares of it to the variance.
LEAST_MEAN, LEAST_VARIANCE = 1e-4, 30.0
#: The most hazards of a kind that are examined, and the most that are kept.
MOST_EXAMINED, MOST_KEPT = 256, 96
#: Scans along each direction, the lengths in one, and the turns between two that fit it to the clipping that it meets.
SCANS, LENGTHS, TURNS = 3, 20, 3
#: An escape is followed for as long as the plant takes to grow this many times.
GROWTH = 30
#: A wall is widened by this share of the state's covariance, so that it cannot lie between two lengths.
BLUR = 0.1
#: The width of a hard edge, as a share of its form.
SHARPEST = 1e-6
LARGEST_LOG = float(np.log(np.finfo(float).max))


class _Hazards(NamedTuple):
    """Each comes about when noise, up to its ``reach``, drives ``aim @ state`` up at its time."""

    times: Array
    aims: Array
    reach: Array
    #: A first guess of the controls that are not clipped on the way, with the axes (time, control, hazard).
    free: Array
    #: The logarithm of what each adds to the cost, given one run for each.
    harm: Callable[[Runs], Array]
    #: None of them counts unless one is within this length.
    remote: float = np.inf


def _log_size(values: Array) -> Array:
    return np.nan_to_num(np.log(abs(values)), nan=LARGEST_LOG, posinf=LARGEST_LOG, neginf=-np.inf)


def _steps_to_grow(A: Array) -> int:
    """By ``GROWTH``, without control; zero for a plant that does not. One that varies may, whatever its poles."""
    varies = (A[0] != A).any()
    rate = np.log(abs(np.linalg.eigvals(A if varies else A[:1])).max(axis=1)).clip(0).mean()
    return math.ceil(np.log(GROWTH) / max(rate, 1e-3)) if varies or rate > 1e-6 else 0


def _escapes(sampler: Sampler, law: AffineLaw, typical: float) -> Iterator[_Hazards]:
    """An escape begins when a control meets a limit and stays there. Early ones have the most time to grow."""
    limited = np.flatnonzero(np.isfinite([sampler.lower, sampler.upper]).any(axis=(0, 2)))
    if not (len(limited) and (span := _steps_to_grow(sampler.problem.A))):
        return
    (steps, _, m), count = sampler.problem.sizes, max(MOST_EXAMINED // (4 * len(limited)), 8)
    examined = np.union1d(np.arange(min(steps, count)), np.linspace(0, steps - 1, count).astype(int))
    onsets, controls, signs = (grid.ravel() for grid in np.meshgrid(examined, limited, [-1, 1]))
    yield _Hazards(
        times=np.minimum(onsets + span, steps),
        aims=signs[:, None] * law.K[onsets, controls],
        reach=np.full(len(onsets), FARTHEST),
        free=(np.arange(steps)[:, None, None] < onsets) | (np.arange(m)[:, None] != controls),
        harm=lambda runs: _log_size(runs.costs - typical),
        remote=REMOTE,
    )


def _ridges(block: Block) -> Iterator[Array]:
    """Rows that vanish where the terms are tall: at a Gaussian's centre, and on the edges and corners of a factor."""
    if block.rank:
        yield whitened(block)
    for factor in block.factors:
        widths = np.maximum(factor.widths(FLOAT), SHARPEST * np.linalg.norm(factor.forms, axis=-1))
        edges = factor.forms * FLOAT.reciprocal(widths)[..., None]
        yield from edges.swapaxes(0, 1)[:, :, None]
        if 1 < edges.shape[1] <= block.dim:
            yield edges


def _tall_terms(problem: BeliefProblem, least: float) -> Iterator[tuple[Array, Array, Array]]:
    """For each ridge of a term above a logarithmic height: the times when it is, its heights then, and its rows."""
    for cost, paid in problem.times.items():
        times = np.array(paid)
        for block in cost.blocks(FLOAT):
            for ridge in _ridges(block):
                for height, rows in zip(heights(block)[0], ridge):
                    logs = np.log(height * problem.discounts[times])
                    if (tall := logs > least).any():
                        yield times[tall], logs[tall], np.pad(rows, [(0, cost.dim - len(rows)), (0, 0)])


def _walls(problem: BeliefProblem, plain: Runs, log_spread: float) -> Iterator[_Hazards]:
    """Terms that are far taller than the cost's spread. Deep wells count too."""
    terms = list(_tall_terms(problem, log_spread + np.log(LEAST_VARIANCE) / 2 + COMMON**2 / 4))
    if not terms:
        return
    times, logs = (np.concatenate([term[i] for term in terms]) for i in (0, 1))
    rows = np.concatenate([np.broadcast_to(rows, (len(own), *rows.shape)) for own, _, rows in terms])
    means, covs = mean_and_covariance(plain.states)
    slopes, identity = rows[..., 1:], np.eye(rows.shape[1])
    gaps, seen = rows[..., :1] + slopes @ means[times, :, None], np.nan_to_num(slopes @ covs[times] @ slopes.mT)
    # A ridge keeps the identity from being rounded away beside a singular covariance.
    seen += 1e-12 * seen * identity
    pulls = np.linalg.solve(identity + seen, gaps)
    near = np.argsort((gaps * pulls).sum(axis=(1, 2)) / 2 - logs)[: MOST_EXAMINED // 4]
    # The controls may be clipped for the last few steps of the way there, or for many.
    spans = np.append(0, 2 ** np.arange(int(times.max()).bit_length() + 1))
    near, spans = (grid.ravel() for grid in np.meshgrid(near, spans))
    times, logs, rows, slopes, widths = times[near], logs[near], rows[near], slopes[near], identity + BLUR * seen[near]

    def harm(runs: Runs) -> Array:
        gaps = rows[..., :1] + slopes @ runs.states[times, :, np.arange(len(times)), None]
        return logs - (gaps * np.linalg.solve(widths, gaps)).sum(axis=(1, 2)) / 2

    reach = np.sqrt(2 * np.minimum(logs - log_spread - np.log(LEAST_MEAN), LARGEST_LOG))
    free = np.arange(len(plain.controls))[:, None, None] < times - spans
    yield _Hazards(times, -(slopes.mT @ pulls[near])[..., 0], reach, free, harm)


def _steepest(sampler: Sampler, law: AffineLaw, hazards: _Hazards, free: Array) -> Array:
    """For each hazard, the unit noise that serves its aim best while just these controls are not clipped."""
    problem, K = sampler.problem, law.K
    aims = np.zeros((len(K) + 1, *hazards.aims.T.shape))
    aims[hazards.times, :, np.arange(len(hazards.times))] = hazards.aims
    costates = aims.copy()
    for t in reversed(range(hazards.times.max())):
        costates[t] += problem.A[t].T @ costates[t + 1] - K[t].T @ (free[t] * (problem.B[t].T @ costates[t + 1]))
    slopes = np.concatenate([sampler.kick_roots.mT @ costates, sampler.error_roots.mT @ aims], axis=1)
    slopes /= abs(slopes).max(axis=(0, 1))
    return np.nan_to_num(slopes / np.linalg.norm(slopes, axis=(0, 1)))


def _likeliest(sampler: Sampler, law: AffineLaw, hazards: _Hazards, log_spread: float) -> tuple[Array, Array]:
    """The noise of each hazard that counts, and the logarithm of about what that adds to the mean cost."""
    columns, tried = np.arange(len(hazards.times)), np.linspace(COMMON, hazards.reach, LENGTHS)
    directions = _steepest(sampler, law, hazards, hazards.free)
    centers, largest = np.zeros(directions.shape), np.full(len(columns), -np.inf)
    for scan in range(SCANS):
        for _ in range(TURNS if scan else 0):
            lengths = np.where(largest > -np.inf, np.linalg.norm(centers, axis=(0, 1)), hazards.reach)
            runs = sampler.run(law, sampler.scaled(directions * lengths))
            directions = _steepest(sampler, law, hazards, runs.wanted == runs.controls)
        harms = np.array([hazards.harm(sampler.run(law, sampler.scaled(directions * length))) for length in tried])
        means = harms - tried**2 / 2
        counts = (means > log_spread + np.log(LEAST_MEAN)) & (means + harms > 2 * log_spread + np.log(LEAST_VARIANCE))
        means[~counts] = -np.inf
        centers = np.where(means.max(axis=0) > largest, directions * tried[means.argmax(axis=0), columns], centers)
        largest = np.maximum(largest, means.max(axis=0))
    return centers[..., largest > -np.inf], largest[largest > -np.inf]


def _tilts_for(sampler: Sampler, law: AffineLaw) -> Iterator[Tilts]:
    normal = np.random.default_rng(0).standard_normal((*sampler.shape, FEWEST_RUNS))
    plain = sampler.run(law, sampler.scaled(normal))
    low, typical, high = np.quantile(plain.costs, [0.25, 0.5, 0.75], method="lower")
    if not np.isfinite(high - low):
        return
    log_spread = np.log(max(high - low, 1e-12 * abs(typical), 1e-300))
    for hazards in (*_escapes(sampler, law, typical), *_walls(sampler.problem, plain, log_spread)):
        centers, means = _likeliest(sampler, law, hazards, log_spread)
        if (np.linalg.norm(centers, axis=(0, 1)) < hazards.remote).any():
            kept = np.argsort(-means)[:MOST_KEPT]
            # The sizes are rough, so they are evened out.
            shares = np.exp((means[kept] - means.max()) / 2) + 0.1 / len(kept)
            yield Tilts(centers[..., kept], shares / shares.sum())


def watching(sampler: Sampler, laws: list[AffineLaw]) -> Sampler:
    """A sampler that seeks out the hazards of these laws, if they have any."""
    found = [tilts for law in laws for tilts in _tilts_for(sampler, law)]
    if not found:
        return sampler.tilted(None)
    centers, shares = (np.concatenate(parts, axis=-1) for parts in zip(*found))
    return sampler.tilted(Tilts(centers, shares / shares.sum()))
