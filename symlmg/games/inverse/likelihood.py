"""The likelihood of inverse control.

Each observed control competes with alternatives, and is chosen with probability proportional to its passive
weight times ``exp(-theta' psi)``, where ``psi`` holds the features expected after it. The gradient is the sum of
``psi_observed - E psi``, and the Hessian the sum of ``Cov psi``.

Where the plant's noise hides the control, the observed term is itself a sum over the controls that may have been
taken. It has the same form as the normaliser and the opposite sign, and the loss is then not always convex.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from symlmg.errors import ConvergenceError
from symlmg.fields import Array
from symlmg.inputs.matrices import float_definiteness
from symlmg.progress import progress

#: Numbers made at a time, the most that are kept from one pass to the next, and those that fit the processor's cache.
CHUNK, KEPT, CACHED = 2_000_000, 75_000_000, 100_000
NEWTON_STEPS = 200


class Choices(NamedTuple):
    #: ``psi`` of the alternatives minus that of the observed control: (features, pairs, alternatives).
    differences: Array
    log_weights: Array
    #: 1 for all that could have been chosen, and -1 for the controls that may have caused what was seen.
    sign: int = 1

    def shift(self, theta: Array) -> Array:
        """What these weights take from each alternative's log-weight."""
        return (theta @ self.differences.reshape(len(theta), -1)).reshape(self.log_weights.shape)

    def scores(self, theta: Array) -> Array:
        return self.log_weights - self.shift(theta)


class Likelihood:
    def __init__(self, make: Callable[[Array], list[Choices]], pairs: Array, numbers: int) -> None:
        """``make`` gives the choices of some pairs, each of which takes this many ``numbers``."""
        self.make = make
        self.pieces = np.array_split(pairs, min(len(pairs), 1 + len(pairs) * numbers // CHUNK))
        self.kept = [make(piece) for piece in self.pieces[: KEPT // CHUNK]]

    def __iter__(self) -> Iterator[Choices]:
        for made in chain(self.kept, map(self.make, self.pieces[len(self.kept) :])):
            yield from made


def _choices(parts: list[Likelihood]) -> Iterator[Choices]:
    return (choices for part in parts for choices in part)


def _normalised(scores: Array) -> tuple[float, Array]:
    """The sum of the rows' log-normalisers, and their probabilities. Those of no account are exactly zero."""
    peaks = scores.max(axis=1, keepdims=True)
    gaps = scores - peaks
    chances = np.exp(np.maximum(gaps, -100.0)) * (gaps > -100.0)
    sums = chances.sum(axis=1, keepdims=True)
    return float((peaks + np.log(sums)).sum()), chances / sums


def _second_moment(differences: Array, chances: Array) -> Array:
    size, pairs, alternatives = differences.shape
    roots = np.sqrt(chances)
    total = np.zeros((size, size))
    step = 1 + max(CACHED // size, 8 * size) // alternatives
    for first in range(0, pairs, step):
        weighted = (differences[:, first : first + step] * roots[first : first + step]).reshape(size, -1)
        total += weighted @ weighted.T
    return total


def loss(parts: list[Likelihood], theta: Array, order: int = 0) -> list[Array]:
    """Minus the mean log-likelihood relative to the passive policy, and its derivatives up to ``order``."""
    return _loss(((choices, choices.scores(theta)) for choices in _choices(parts)), len(theta), order)


def spread(parts: list[Likelihood], theta: Array) -> Array:
    """The mean covariance of the features under the policy: the Hessian, had every control been seen."""
    offered = (choices for choices in _choices(parts) if choices.sign > 0)
    return _loss(((choices, choices.scores(theta)) for choices in offered), len(theta), 2)[2]


def passive_variances(parts: list[Likelihood]) -> Array:
    """The diagonal of ``spread`` at zero weights."""
    total, count = np.zeros(()), 0
    for differences, log_weights, sign in _choices(parts):
        if sign > 0:
            weighted = differences * _normalised(log_weights)[1]
            total = total + np.einsum("fpa,fpa->f", weighted, differences) - (weighted.sum(axis=2) ** 2).sum(axis=1)
            count += len(log_weights)
    return total / count


def _loss(scored: Iterable[tuple[Choices, Array]], size: int, order: int) -> list[Array]:
    count, totals = 0, [np.zeros(()), np.zeros(size), np.zeros((size, size))][: order + 1]
    for (differences, _, sign), scores in scored:
        normaliser, chances = _normalised(scores)
        count += len(scores) * (sign > 0)
        totals[0] += sign * normaliser
        if order >= 1:
            means = (differences.swapaxes(0, 1) @ chances[..., None])[..., 0]
            totals[1] -= sign * means.sum(axis=0)
        if order == 2:
            totals[2] += sign * (_second_moment(differences, chances) - means.T @ means)
    return [total / count for total in totals]


def _best_length(lines: list[tuple[Array, Array, int]], slope: float, curvature: float, gain: float) -> float:
    """The minimum along a step, by Newton's method in a bracket.

    ``lines`` hold scores, their shifts by the step, and their signs. ``slope`` and ``curvature`` are the penalty's.
    """
    count, low, high, length = sum(len(scores) for scores, _, sign in lines if sign > 0), 0.0, np.inf, 1.0
    for _ in range(40):
        first, second = slope + length * curvature, curvature
        for scores, shift, sign in lines:
            weighted = _normalised(scores - length * shift)[1] * shift
            means = weighted.sum(axis=1)
            first -= sign * means.sum() / count
            second += sign * (np.vdot(weighted, shift) - means @ means) / count
        if abs(first) < 0.02 * gain:
            return length
        low, high = (length, high) if first < 0 else (low, length)
        guess = min(length - first / second, 4 * length) if second > 0 else low
        length = guess if low < guess < high else (low + min(high, 4 * length)) / 2
    return low


def _definite(hessian: Array, metric: Array) -> Array:
    """The Hessian with its negative curvatures turned over, as measured against a definite matrix."""
    from scipy.linalg import eigh

    scale = np.sqrt(np.outer(np.diagonal(metric), np.diagonal(metric)))
    curvatures, axes = eigh(hessian / scale, metric / scale)
    duals = (metric / scale) @ axes
    return (duals * np.maximum(abs(curvatures), 1e-6)) @ duals.T * scale


def newton(parts: list[Likelihood], theta: Array, penalty: Array, least_gain: float = 1e-9) -> tuple[Array, Array]:
    """Minimise the loss plus ``penalty @ theta**2 / 2``. Returns the weights and the Hessian there.

    The scores are linear in the weights, so a step's best length is found without touching the features.
    """
    scores, signs = zip(*((choices.scores(theta), choices.sign) for choices in _choices(parts)))
    for _ in progress(range(NEWTON_STEPS), "Newton steps"):
        _, gradient, hessian = _loss(zip(_choices(parts), scores), len(theta), 2)
        gradient, hessian = gradient + penalty * theta, hessian + np.diag(penalty)
        if min(signs) < 0 and float_definiteness(hessian) < 1:
            hessian = _definite(hessian, spread(parts, theta) + np.diag(penalty))
        scale = np.sqrt(np.diagonal(hessian))
        step = -np.linalg.solve(hessian / scale / scale[:, None], gradient / scale) / scale
        if (gain := -gradient @ step) < least_gain:
            return theta + step, hessian
        lines = list(zip(scores, (choices.shift(step) for choices in _choices(parts)), signs))
        if not (length := _best_length(lines, penalty @ (theta * step), penalty @ step**2, gain)):
            break
        theta = theta + length * step
        scores = tuple(piece - length * shift for piece, shift, _ in lines)
    raise ConvergenceError("fit_cost did not converge: the data fit the features almost perfectly. Raise ridge.", theta)
