"""``fit_cost``: the cost under which recorded behaviour is the controller's optimal policy."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array
from symlmg.inputs.reading import read_float, read_rng
from symlmg.models.finite import FiniteSystem
from symlmg.models.linear import read_linear
from symlmg.models.records import Record

from .frames import Columns
from .likelihood import Likelihood, loss, newton, spread
from .observed_controls import FiniteChoices, LinearChoices, is_placed, require_enough
from .recordings import read_recordings

#: Tried in turn for features that the library has placed. The last one is negligible.
RIDGES = (1e-2, 1e-4, 1e-6, 1e-8)


@dataclass(frozen=True, eq=False, repr=False)
class CostFit(Record):
    """The fitted ``value = sum(weights * features)``, the ``cost = value - E value``, and the ``policy``.

    Log-likelihoods are means over the held-out pairs, from a fit to the others; the weights then use all data.
    ``residual`` is the root mean square of what the controls leave unexplained in the next states.
    """

    value: Any = dataclasses.field(repr=False)
    cost: Any = dataclasses.field(repr=False)
    policy: Any = dataclasses.field(repr=False)
    features: Any = dataclasses.field(repr=False)
    weights: Array
    standard_errors: Array
    held_out_log_likelihood: float | None
    passive_log_likelihood: float | None
    residual: float
    ridge: float


def fit_cost(
    system: Any,
    trajectories: Any,
    *,
    features: Any = None,
    passive: Any = None,
    controls: Any = None,
    states: Any = None,
    trial: Any = None,
    time: Any = None,
    ridge: float | None = None,
    held_out: float = 0.2,
    rng: Any = 0,
) -> CostFit:
    """Fit a stationary value by maximum likelihood, to data from the controller *without* its adversary.

    Parameters
    ----------
    system : a ``LinearSystem`` or a ``FiniteSystem``
    trajectories : an array (steps, n), a list of them, what ``simulate`` returned, or data frames. NaN marks a gap
    features : a list of ``GaussPoly``, or a number of centres for k-means to place. On a finite system, a matrix
        (states, features); by default each state has its own value, and state 0 has zero
    passive : as for ``solve_lmg``. It should be wide enough to cover the recorded controls
    controls : in the form of ``trajectories``, or column names. By default they are inferred from the states,
        allowing for the system's noise
    states, trial, time : column names; the last two default to "trial" and "time"
    ridge : a penalty on the weights, relative to each feature's passive variance. By default it is negligible for
        your own features, and chosen on the held-out data for placed ones
    held_out : the share of trials, or of a lone trial's end, on which the fit is scored
    """
    rng, columns = read_rng(rng), Columns(states, controls, trial, time)
    if not 0 <= (held_out := read_float(held_out, "held_out")) <= 0.5:
        raise InputError(f"held_out is {held_out}; give a share from 0 to 0.5.")
    model: FiniteChoices | LinearChoices
    if isinstance(system, FiniteSystem):
        pairs = read_recordings(trajectories, 1, 1, columns)
        model = FiniteChoices(system, pairs, features, passive)
    else:
        system = read_linear(system)
        pairs = read_recordings(trajectories, system.dim, system.control_dim, columns)
        model = LinearChoices(system, pairs, features, passive, rng)
    require_enough(len(pairs.x), model.count)

    aside = _set_aside(pairs.trial, held_out, rng)
    groups = [np.flatnonzero(mask) for mask in (~aside, aside) if mask.any()]
    parts = [Likelihood(model.choices, group, model.count * model.alternatives) for group in groups]
    weights = np.zeros(model.count)
    variances = np.diagonal(spread(parts, weights))
    identified = variances > (1e-14 * model.magnitudes) ** 2
    variances = np.where(identified, variances, 1)

    ridges: tuple[float, ...] = RIDGES if is_placed(features) else RIDGES[-1:]
    if ridge is not None:
        ridges = (read_float(ridge, "ridge", above=0),)
    ridge, score, passive_score = ridges[-1], None, None
    if aside.any():
        weights, ridge, held_loss = _best_ridge(parts, ridges, variances)
        passive_score = float(model.passive_logs[aside].mean())
        score = passive_score - held_loss
    weights, hessian = newton(parts, weights, ridge * variances)
    errors = np.where(identified, _standard_errors(hessian, len(pairs.x)), np.inf)
    value, cost, policy = model.result(weights)
    return CostFit(value, cost, policy, model.features, weights, errors, score, passive_score, model.residual, ridge)


def _set_aside(trials: Array, share: float, rng: np.random.Generator) -> Array:
    """A mask of the pairs: whole trials, or if there are too few of those, the last pairs."""
    names = np.unique(trials)
    if count := round(share * len(names)):
        return np.isin(trials, rng.permutation(names)[:count])
    return np.arange(len(trials)) >= (1 - share) * len(trials)


def _best_ridge(parts: list[Likelihood], ridges: tuple[float, ...], variances: Array) -> tuple[Array, float, float]:
    """Fit to the first part with ever less penalty, while the loss on the second falls. Returns the best of each."""
    weights, best, least = np.zeros(len(variances)), ridges[0], np.inf
    for ridge in ridges:
        fitted = newton(parts[:1], weights, ridge * variances)[0]
        if (found := float(loss(parts[1:], fitted)[0])) > least:
            break
        weights, best, least = fitted, ridge, found
    return weights, best, least


def _standard_errors(hessian: Array, pairs: int) -> Array:
    scale = np.sqrt(np.diagonal(hessian))
    return np.sqrt(np.diagonal(np.linalg.inv(hessian / scale / scale[:, None])) / pairs) / scale
