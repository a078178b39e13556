"""What the next states say of the controls: ``pushed = effect @ v + noise``, where passively ``v ~ N(0, I)``."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import orth, qr, solve_triangular

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.floats import square_root
from symlmg.models.linear import LinearSystem

#: A control that is known to this share of its passive variance counts as seen.
CERTAIN = 1e-10


class Seen(NamedTuple):
    """Passively, and given its next state, each pair's control is ``v + doubt @ N(0, I)``."""

    v: Array
    doubt: Array
    #: The passive log-density of each control as it appears, and the size of what it leaves unexplained.
    log_densities: Array
    residual: float


def recorded(effect: Array, pushed: Array, v: Array, blur: Array | None = None) -> Seen:
    """Controls that are known, or that appear with the extra noise ``blur @ N(0, I)``."""
    m = v.shape[1]
    root = np.linalg.cholesky(np.eye(m) + (0 if blur is None else blur @ blur.T))
    squares = (solve_triangular(root, v.T, lower=True) ** 2).sum(axis=0)
    log_densities = -squares / 2 - np.log(np.diagonal(root) * np.sqrt(2 * np.pi)).sum()
    return Seen(v, np.zeros((m, 0)), log_densities, float(np.sqrt(np.mean((pushed - v @ effect.T) ** 2))))


def inferred(effect: Array, pushed: Array, system: LinearSystem) -> Seen:
    """Among controls with the same effect, this takes the one that the passive policy finds likeliest."""
    m, noise = effect.shape[1], square_root(system.noise_moments(FLOAT)[1])
    apparent = recorded(effect, pushed, shortest(effect, pushed), shortest(effect, noise.T).T)
    causes = np.hstack([effect, noise])
    variances, axes = np.linalg.eigh(shortest(effect, effect.T) - shortest(causes, effect.T)[:, :m])
    doubt = (axes * np.sqrt(abs(variances)))[:, variances > CERTAIN]
    if system.scaled_noise or (doubt.size and not system.is_gaussian):
        raise InputError("The system's noise hides the controls, and is not one Gaussian; give controls=.")
    return apparent._replace(v=shortest(causes, pushed)[:, :m], doubt=doubt)


def shortest(effect: Array, pushed: Array) -> Array:
    """The shortest rows ``v`` for which ``effect @ v`` is nearest each row of ``pushed``, in states of any units."""
    sizes = np.linalg.norm(effect, axis=1)
    largest_first = np.argsort(-sizes)[: np.count_nonzero(sizes)]
    if not len(largest_first) or not len(pushed):
        return np.zeros((len(pushed), effect.shape[1]))
    effect, pushed = effect[largest_first], pushed[:, largest_first]
    directions = orth((effect / sizes[largest_first, None]).T)
    q, r, order = qr(effect @ directions, mode="economic", pivoting=True)
    return solve_triangular(r, (pushed @ q).T).T @ directions[:, order].T
