"""``fit_cost``: the cost under which recorded behaviour is the controller's optimal policy."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import ConvergenceError, InputError
from symlmg.fields import Array
from symlmg.inputs.reading import read_float, read_rng
from symlmg.inputs.types import Numbers, Seed
from symlmg.models.finite import FiniteSystem
from symlmg.models.linear import LinearSystem, read_linear
from symlmg.models.policies import GaussianPolicy
from symlmg.models.protocols import ForeignSystem, Policy
from symlmg.models.records import Record
from symlmg.models.rollouts import Rollouts

from .episode_frames import Columns
from .likelihood import Likelihood, loss, newton, passive_variances
from .observed_controls import FiniteChoices, LinearChoices, is_placed, passive_like, require_enough
from .recordings import Pairs, read_recordings
from .replay import Replay

#: Tried in turn for features that the library has placed. The last one is negligible.
RIDGES = (1e-1, 1e-2, 1e-4, 1e-6, 1e-8)
#: Fits that are only scored stop at a Newton step that gains less log-likelihood than this, for each pair.
ROUGH_GAIN = 1e-3

Function = TypeVar("Function", GaussPoly, Array)
#: One column's name, or several.
Names = Hashable | Sequence[Hashable]


@dataclass(frozen=True, eq=False, repr=False)
class CostFit(Record, Generic[Function]):
    """``value = sum(weights * features)``, the ``cost = value - E value`` under ``passive``, and the ``policy``.

    Log-likelihoods and errors of replay are for the held-out pairs, from a fit to the others; the weights then use all
    data. ``residual`` is the root mean square of what the controls leave unexplained in the next states.
    """

    value: Function = dataclasses.field(repr=False)
    cost: Function = dataclasses.field(repr=False)
    policy: Policy = dataclasses.field(repr=False)
    features: tuple[GaussPoly, ...] | Array = dataclasses.field(repr=False)
    passive: GaussianPolicy | Array | None
    weights: Array
    standard_errors: Array
    held_out_log_likelihood: float | None
    passive_log_likelihood: float | None
    residual: float
    ridge: float
    replay: Replay | None = dataclasses.field(repr=False)

    @property
    def replay_error(self) -> Array | None:
        """Each state's root mean square error (n,), over up to ten steps of the policy from held-out states."""
        return None if self.replay is None else self.replay.error

    @property
    def baseline_error(self) -> Array | None:
        """The same at constant velocity: with no control, or with the last one held if that does better."""
        return None if self.replay is None else self.replay.baseline_error

    def _shown(self) -> list[tuple[str, object]]:
        return [*super()._shown(), ("replay_error", self.replay_error), ("baseline_error", self.baseline_error)]


def fit_cost(
    system: LinearSystem | ForeignSystem | FiniteSystem,
    trajectories: Numbers | Rollouts,
    *,
    features: Sequence[GaussPoly] | GaussPoly | Numbers | None = None,
    passive: GaussianPolicy | Numbers | None = None,
    controls: Numbers | Names | None = None,
    states: Names | None = None,
    trial: Hashable = None,
    time: Hashable = None,
    ridge: float | None = None,
    held_out: float = 0.2,
    rng: Seed = 0,
) -> CostFit[GaussPoly] | CostFit[Array]:
    """Fit a stationary value by maximum likelihood, to data from the controller *without* its adversary.

    Parameters
    ----------
    system : a ``LinearSystem`` or a ``FiniteSystem``
    trajectories : an array (steps, n), a list of them, what ``simulate`` returned, or data frames. NaN marks a gap
    features : a list of ``GaussPoly``, or a number of centres for k-means to place. On a finite system, a matrix
        (states, features); by default each state has its own value, and state 0 has zero
    passive : as for ``solve_lmg``. By default it has no mean, and the size of the recorded controls; with your own
        features, it is ``solve_lmg``'s default unless that fits clearly worse
    controls : in the form of ``trajectories``, or column names. By default they are inferred from the states,
        allowing for the system's noise
    states, trial, time : column names; the last two default to "trial" and "time"
    ridge : a penalty on the weights, relative to each feature's passive variance. By default it is negligible for
        your own features, and chosen on the held-out data for placed ones
    held_out : the share of trials, or of a lone trial's end, on which the fit is scored
    rng : a seed or a generator, for the held-out trials, the centres and the alternatives to each control

    Returns
    -------
    A ``CostFit``: the ``value``, ``cost`` and ``policy``, ``weights`` with ``standard_errors``, and held-out scores.

    >>> import symlmg as sl
    >>> system = sl.LinearSystem(1, 1)
    >>> runs = sl.simulate(system, sl.GaussianPolicy(0.5, K=0.5), 2, 20, rollouts=50, sample=True, rng=0)
    >>> sl.fit_cost(system, runs, features=[sl.quadratic(1)]).weights.round()
    array([1.])
    """
    rng, columns = read_rng(rng), Columns(states, controls, trial, time)
    if not 0 <= (held_out := read_float(held_out, "held_out")) <= 0.5:
        raise InputError(f"held_out is {held_out}; give a share from 0 to 0.5.")
    ridges: tuple[float, ...] = RIDGES if is_placed(features) else RIDGES[-1:]
    if ridge is not None:
        ridges = (read_float(ridge, "ridge", above=0),)
    if isinstance(system, FiniteSystem):
        pairs = read_recordings(trajectories, 1, 1, columns)
        finite = FiniteChoices(system, pairs, features, passive)
        return _fitted(finite, pairs, _set_aside(pairs.trial, held_out, rng), ridges)
    system = read_linear(system)
    pairs = read_recordings(trajectories, system.dim, system.control_dim, columns)
    model = LinearChoices(system, pairs, features, passive_like(system, pairs) if passive is None else passive, rng)
    aside = _set_aside(pairs.trial, held_out, rng)
    if passive is not None or is_placed(features):
        return _fitted(model, pairs, aside, ridges)
    return _likelier(LinearChoices(system, pairs, model.features, None, rng), model, pairs, aside, ridges)


def _likelier(
    default: LinearChoices, estimated: LinearChoices, pairs: Pairs, aside: Array, ridges: tuple[float, ...]
) -> CostFit[GaussPoly]:
    """The fit under the default passive policy, unless the estimated one earns its parameters (by Schwarz's rule)."""
    count, m = estimated.means.shape
    fits, failure = [], None
    for model, parameters in ((default, 0), (estimated, m * (m + 1) / 2)):
        try:
            fit = _fitted(model, pairs, aside, ridges)
        except ConvergenceError as error:
            failure = error
            continue
        log_likelihood = model.passive_logs.mean() - model.exact_loss(fit.weights, np.arange(count))
        fits.append((log_likelihood - parameters * np.log(count) / count, fit))
    if failure and not fits:
        raise failure
    return max(fits, key=lambda scored: scored[0])[1]


def _fitted(
    model: FiniteChoices | LinearChoices, pairs: Pairs, aside: Array, ridges: tuple[float, ...]
) -> CostFit[Any]:
    require_enough(len(pairs.x), model.count)
    groups = [np.flatnonzero(mask) for mask in (~aside, aside) if mask.any()]
    parts = [Likelihood(model.choices, group, model.count * model.alternatives) for group in groups]
    weights = np.zeros(model.count)
    variances = passive_variances(parts)
    identified = variances > (1e-14 * model.magnitudes) ** 2
    variances = np.where(identified, variances, 1)

    ridge, score, passive_score, replay = ridges[-1], None, None, None
    if aside.any():
        weights, ridge = _best_ridge(parts, ridges, variances)
        passive_score = float(model.passive_logs[aside].mean())
        score = passive_score - model.exact_loss(weights, groups[-1])
        if isinstance(model, LinearChoices):
            replay = Replay.of(model.game.system, model.result(weights)[2], pairs, aside)
    weights, hessian = newton(parts, weights, ridge * variances)
    value, cost, policy = model.result(weights)
    return CostFit(
        value,
        cost,
        policy,
        model.features,
        model.game.passive,
        weights,
        standard_errors=np.where(identified, _standard_errors(hessian, len(pairs.x)), np.inf),
        held_out_log_likelihood=score,
        passive_log_likelihood=passive_score,
        residual=model.residual,
        ridge=ridge,
        replay=replay,
    )


def _set_aside(trials: Array, share: float, rng: np.random.Generator) -> Array:
    """A mask of the pairs: whole trials, or if there are too few of those, the last pairs."""
    names = np.unique(trials)
    if count := round(share * len(names)):
        return np.isin(trials, rng.permutation(names)[:count])
    return np.arange(len(trials)) >= (1 - share) * len(trials)


def _best_ridge(parts: list[Likelihood], ridges: tuple[float, ...], variances: Array) -> tuple[Array, float]:
    """Fit to the first part with ever less penalty, while the loss on the second falls. Returns weights and ridge."""
    weights, best, least = np.zeros(len(variances)), ridges[0], np.inf
    for ridge in ridges:
        fitted = newton(parts[:1], weights, ridge * variances, ROUGH_GAIN)[0]
        if (found := float(loss(parts[1:], fitted)[0])) > least:
            break
        weights, best, least = fitted, ridge, found
    return weights, best


def _standard_errors(hessian: Array, pairs: int) -> Array:
    scale = np.sqrt(np.diagonal(hessian))
    return np.sqrt(np.diagonal(np.linalg.inv(hessian / scale / scale[:, None])) / pairs) / scale
