"""Improving a law for the clipping that it meets, by descent on a fixed set of runs.

The slope of their mean cost comes from each run's costates. Its curvature is modelled step by step, as in policy
iteration, and limited-memory BFGS learns the coupling between steps that this leaves out.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from symlmg.fields import Array

from .beliefs import AffineLaw
from .hazards import watching
from .sampled_runs import RARE_EFFORT, Noise, Sampler, is_lopsided, mean_and_covariance, standard_error
from .starting_paths import convex_part, definite

#: The most laws that one descent tries, and the most moves that it remembers.
MOST_TRIALS, MEMORY = 40, 10
#: The model of the curvature is kept for this many moves.
RENEWAL = 4
#: The descent ends once three moves gain less than this share of the cost's standard error.
TOLERANCE = 0.05
#: Damping, as the share of the runs whose curvature is added in every direction: the first, and the least.
FIRST_DAMPING, LEAST_DAMPING = 0.04, 0.002
#: Laws are compared on this many runs, and one replaces another only if it is better by this many standard errors.
COMPARED_RUNS, EVIDENCE = 4096, 2
CAPPED_GAINS = 8
#: A descent moves the hazards, so they are sought anew for another, up to this many in all.
MOST_DESCENTS = 4


class _Fit:
    """A law on the fixed runs."""

    def __init__(self, sampler: Sampler, law: AffineLaw, noise: Noise) -> None:
        self.sampler, self.problem, self.law, self.noise = sampler, sampler.problem, law, noise
        self.runs = sampler.run(law, noise)
        self.cost = float(self.runs.costs.mean()) if np.isfinite(self.runs.costs).all() else np.inf

    def moved(self, change: Array) -> "_Fit":
        return _Fit(self.sampler, AffineLaw(self.law.centers, self.law.weights + change), self.noise)

    def dot(self, first: Array, second: Array) -> float:
        """Slopes are not discounted, so that those of late steps do not underflow. Their products are."""
        return self.problem.discounts[:-1] @ (first * second).sum(axis=(1, 2))

    @cached_property
    def free(self) -> Array:
        """One for each control that is not clipped."""
        return ((self.sampler.lower < self.runs.wanted) & (self.runs.wanted < self.sampler.upper)).astype(float)

    @cached_property
    def gaps(self) -> Array:
        return self.runs.estimates[:-1] - self.law.centers[..., None]

    @cached_property
    def slope(self) -> Array:
        """Of the mean cost, in the law's weights."""
        pulls = self.sampler.pulls(self.law, self.noise, self.runs)
        if self.noise.weights is not None:
            pulls *= self.noise.weights
        return np.concatenate([pulls.sum(axis=2, keepdims=True), pulls @ self.gaps.mT], axis=2) / pulls.shape[2]

    def control_curvatures(self) -> Array:
        """Of the cost to go, if clipping were independent of the state. A few runs give the costs' Hessians."""
        problem, n = self.problem, len(self.problem.x0)
        hessians, states = np.empty((len(problem.costs), n, n)), self.runs.states[..., :32]
        for cost, times in problem.times.items():
            hessians[times] = cost.hessian(states[times].mT).mean(axis=1)
        values = convex_part(hessians)
        curvatures = definite(problem.R, problem.B, values).copy()
        both_free = self.free @ self.free.mT / self.free.shape[2]
        for t in reversed(range(len(curvatures))):
            A, B, K, S = problem.A[t], problem.B[t], -self.law.weights[t, :, 1:], problem.discount * values[t + 1]
            curvatures[t] += B.T @ S @ B
            cross = A.T @ S @ (B * np.diagonal(both_free[t])) @ K
            values[t] += A.T @ S @ A - cross - cross.T + K.T @ (both_free[t] * curvatures[t]) @ K
        return curvatures


class _Curvature:
    """Of the mean cost in each step's weights, in coordinates in which it is about the identity if nothing clips."""

    def __init__(self, fit: _Fit) -> None:
        steps, n, m = fit.problem.sizes
        curvatures, self.basis = fit.control_curvatures(), _whitening(fit.gaps, fit.free.max(axis=1, keepdims=True))
        self.sizes = np.sqrt(np.diagonal(curvatures, axis1=1, axis2=2))[..., None]
        whitened = self.basis[:, :, 1:] @ fit.gaps + self.basis[:, :, :1]
        features = (fit.free[:, :, None] * whitened[:, None]).reshape(steps, m * (1 + n), -1)
        correlations = (curvatures / self.sizes / self.sizes.mT).repeat(1 + n, axis=1).repeat(1 + n, axis=2)
        self.matrices = correlations * (features @ features.mT) / features.shape[2]

    def solve(self, slope: Array, damping: float) -> Array:
        right = (slope @ self.basis.mT / self.sizes).reshape(len(slope), -1, 1)
        found = np.linalg.solve(self.matrices + damping * np.eye(right.shape[1]), right)
        return found.reshape(slope.shape) @ self.basis / self.sizes


def _whitening(gaps: Array, used: Array) -> Array:
    """Forms in ``[1, gap]`` that are orthonormal over the ``used`` runs, and zero where those do not differ.

    So a gain is left as it is in a direction that the noise does not reach.
    """
    steps, n, _ = gaps.shape
    shares = used.mean(axis=2, keepdims=True)
    shares[shares == 0] = 1
    first = np.take_along_axis(gaps, used.argmax(axis=2)[..., None], axis=2)
    mean, cov = mean_and_covariance(np.concatenate([np.zeros((steps, n, 1)), (gaps - first) * used], axis=2))
    mean = mean[..., None]
    cov = (cov + mean @ mean.mT * (1 - 1 / shares)) / shares
    deviations = np.sqrt(np.diagonal(cov, axis1=1, axis2=2).clip(0))[:, None]
    units = 1 / np.where(deviations > 0, deviations, np.inf)
    variances, axes = np.linalg.eigh(cov * units * units.mT)
    basis = np.zeros((steps, 1 + n, 1 + n))
    basis[:, 1:, 1:] = axes.mT * units / np.sqrt(np.where(variances > 1e-10, variances, np.inf))[..., None]
    basis[:, 0, 0], basis[:, 1:, :1] = 1, -basis[:, 1:, 1:] @ (first + mean / shares)
    return basis


def _direction(
    slope: Array,
    solve: Callable[[Array], Array],
    memory: Sequence[tuple[Array, Array]],
    dot: Callable[[Array, Array], float],
) -> Array:
    """The two loops of limited-memory BFGS. ``memory`` holds moves, each with its change of the slope."""
    shares, scale = [], 1.0
    for move, change in reversed(memory):
        shares.append(dot(move, slope) / dot(move, change))
        slope = slope - shares[-1] * change
    if memory:
        move, change = memory[-1]
        scale = min(scale, dot(move, change) / dot(change, solve(change)))
    step = scale * solve(slope)
    for (move, change), share in zip(memory, reversed(shares)):
        step += move * (share - dot(change, step) / dot(move, change))
    return -step


def _descended(fit: _Fit) -> AffineLaw:
    memory: deque[tuple[Array, Array]] = deque(maxlen=MEMORY)
    costs, curvature, damping, length = [fit.cost], _Curvature(fit), FIRST_DAMPING, 1.0
    for _ in range(MOST_TRIALS):
        move = length * _direction(fit.slope, partial(curvature.solve, damping=damping), memory, fit.dot)
        if fit.noise.weights is not None:
            # The model of the curvature knows nothing of hazards, so it may promise more than there is to gain.
            move *= min(1.0, length * abs(fit.runs.costs - fit.cost).mean() / abs(fit.dot(move, fit.slope)))
        trial = fit.moved(move)
        if not trial.cost < fit.cost:
            damping, length = 4 * damping, length / 3
            if length < 1e-3:
                break
            continue
        if fit.dot(move, change := trial.slope - fit.slope) > 0:
            memory.append((move, change))
        fit, damping, length = trial, max(damping / 3, LEAST_DAMPING), 1.0
        costs.append(fit.cost)
        if len(costs) > 3 and costs[-4] - fit.cost < TOLERANCE * standard_error(fit.runs.costs):
            break
        if len(costs) % RENEWAL == 0:
            curvature = _Curvature(fit)
    return fit.law


def _are_plain(gains: Array) -> bool:
    """Whether the mean gain is positive beyond doubt. One vast gain adds more doubt than mean, so some are capped."""
    capped = np.minimum(gains, np.sort(gains)[-CAPPED_GAINS])
    return any(sample.mean() > EVIDENCE * standard_error(sample) for sample in (gains, capped))


def _winner(sampler: Sampler, laws: list[AffineLaw]) -> AffineLaw:
    """On fresh runs. A law gives way only to a later one that is plainly better."""
    batches: list[list[Array]] = []
    for noise in sampler.fresh_noise(COMPARED_RUNS, lambda: is_lopsided(np.hstack(batches)[-1])):
        batches.append([sampler.run(law, noise).costs for law in laws])
    costs, best = np.hstack(batches), 0
    for i in np.flatnonzero(np.isfinite(costs).all(axis=1)):
        gains = costs[best] - costs[i]
        if not np.isfinite(gains).all() or _are_plain(gains):
            best = int(i)
    return laws[best]


def _best_fit(sampler: Sampler, laws: list[AffineLaw]) -> _Fit:
    noise = sampler.noise(sampler.batch, balanced=True)
    best = min((_Fit(sampler, law, noise) for law in laws), key=lambda fit: fit.cost)
    if best.cost < np.inf and is_lopsided(best.runs.costs):
        return _Fit(sampler, best.law, sampler.noise(sampler.batch * RARE_EFFORT // 2, balanced=True))
    return best


def best_law(sampler: Sampler, laws: list[AffineLaw]) -> AffineLaw:
    """The best of these laws, improved; or the first of them, if that is not plainly worse."""
    sampler = watching(sampler, laws)
    start = _best_fit(sampler, laws)
    rivals = [laws[0]] if start.law is laws[0] else [laws[0], start.law]
    if start.cost == np.inf:
        return _winner(sampler, rivals)
    for _ in range(MOST_DESCENTS):
        rivals.append(_descended(start))
        sampler = watching(sampler, rivals[-2:])
        if sampler.tilts is None:
            break
        start = _best_fit(sampler, rivals[-2:])
    return _winner(watching(sampler, rivals), rivals)
