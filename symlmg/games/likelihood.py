"""The convex likelihood of inverse control.

Each observed control competes with alternatives, and is chosen with probability proportional to its passive
weight times ``exp(-theta' psi)``, where ``psi`` holds the features expected after it. The gradient is the sum of
``psi_observed - E psi``, and the Hessian the sum of ``Cov psi``.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from ..errors import ConvergenceError
from ..fields import Array
from ..progress import progress

#: Numbers made at a time, and the most that are kept from one pass to the next.
CHUNK, KEPT = 2_000_000, 150_000_000
NEWTON_STEPS = 200


class Choices(NamedTuple):
    """``psi`` of the alternatives minus that of the observed control (features, pairs, alternatives), and their
    log-weights.
    """

    differences: Array
    log_weights: Array


class Likelihood:
    def __init__(self, make: Callable[[Array], Choices], pairs: Array, numbers: int) -> None:
        """``make`` gives the choices of some pairs, each of which takes this many ``numbers``."""
        self.make, self.count = make, len(pairs)
        self.pieces = np.array_split(pairs, min(len(pairs), 1 + len(pairs) * numbers // CHUNK))
        self.kept = [make(piece) for piece in self.pieces[: KEPT // CHUNK // 2]]

    def __iter__(self) -> Iterator[Choices]:
        yield from self.kept
        yield from map(self.make, self.pieces[len(self.kept) :])


def loss(parts: list[Likelihood], theta: Array, order: int = 0) -> list[Array]:
    """Minus the mean log-likelihood relative to the passive policy, and its derivatives up to ``order``."""
    size = len(theta)
    totals = [np.zeros(()), np.zeros(size), np.zeros((size, size))][: order + 1]
    for differences, log_weights in (choices for part in parts for choices in part):
        flat = differences.reshape(size, -1)
        scores = log_weights - (theta @ flat).reshape(log_weights.shape)
        normalisers = logsumexp(scores, axis=1, keepdims=True)
        totals[0] += normalisers.sum()
        if order:
            # Alternatives with no chance to speak of add nothing, and are most of them once the fit is sharp.
            rows, places = np.nonzero(scores - normalisers > -36)
            roots = np.exp((scores - normalisers)[rows, places] / 2)
            weighted = flat.take(rows * scores.shape[1] + places, axis=1) * roots
            means = np.add.reduceat(weighted * roots, np.flatnonzero(np.diff(rows, prepend=-1)), axis=1)
            totals[1] -= means.sum(axis=1)
            if order == 2:
                totals[2] += weighted @ weighted.T - means @ means.T
    return [total / sum(part.count for part in parts) for total in totals]


def newton(parts: list[Likelihood], theta: Array, penalty: Array) -> tuple[Array, Array]:
    """Minimise the loss plus ``penalty @ theta**2 / 2``. Returns the weights and the Hessian there."""
    for _ in progress(range(NEWTON_STEPS), "Newton steps"):
        value, gradient, hessian = loss(parts, theta, 2)
        value = value + penalty @ theta**2 / 2
        gradient = gradient + penalty * theta
        hessian = hessian + np.diag(penalty)
        scale = np.sqrt(np.diagonal(hessian))
        step = -np.linalg.solve(hessian / scale / scale[:, None], gradient / scale) / scale
        if (gain := -gradient @ step) < 1e-9:
            return theta + step, hessian
        for length in 0.5 ** np.arange(40):
            trial = theta + length * step
            if loss(parts, trial)[0] + penalty @ trial**2 / 2 <= value - 0.1 * length * gain:
                theta = trial
                break
        else:
            break
    raise ConvergenceError("fit_cost did not converge: the data fit the features almost perfectly. Raise ridge.", theta)
