"""``fit_cost``: the cost under which recorded behaviour is the controller's optimal policy."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.cluster.vq import kmeans
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from ..algebra.canonical import merge
from ..algebra.evaluation import Evaluator
from ..algebra.gausspoly import GaussPoly
from ..algebra.polynomials import full_basis
from ..algebra.recipes import stored
from ..algebra.shapes import coordinates, gaussian
from ..errors import InputError
from ..fields import FLOAT, Array
from ..fields.choice import require_numbers
from ..fields.matrices import read_covariance, read_matrix
from ..fields.reading import read_count, read_float
from ..models.criteria import AverageCost
from ..models.finite import FiniteSystem, read_indices
from ..models.linear import LinearSystem, read_linear
from ..models.records import Record
from ..tabular.games import TabularSolution, cost_of_value
from ..tabular.problem import TabularGame
from .dynamics import Dynamics
from .likelihood import Choices, Likelihood, loss, newton
from .policy import GamePolicy
from .problem import Game, read_cost
from .recordings import Columns, Pairs, read_recordings
from .values import KnownValue

#: Alternatives on each axis for one and two controls, and random ones for more.
LATTICE, SCATTERED = {1: 181, 2: 21}, 400
RIDGES = (1e-2, 1e-4, 1e-6, 1e-8)
MOST_FEATURES = 2000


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


class _Continuous:
    """The observed control is put among even or random alternatives. Either way the likelihood is exactly that of
    the choice given the alternatives, so their number affects precision but causes no bias."""

    def __init__(
        self, system: LinearSystem, pairs: Pairs, features: Any, passive: Any, rng: np.random.Generator
    ) -> None:
        self.game = game = Game(system, 0, AverageCost(), passive)
        require_numbers("fit_cost", game)
        self.dynamics = dynamics = Dynamics(system, game.passive, FLOAT)
        root = np.linalg.cholesky(FLOAT.array(read_covariance(dynamics.cov, "passive.cov", definite=True)))
        self.x, self.root, self.means = pairs.x, root, -pairs.x @ dynamics.K.T - dynamics.k
        pushed = pairs.following - system.step(pairs.x, self.means)
        # Among controls with the same effect, take the one that the passive policy finds likeliest.
        self.v = (
            pushed @ np.linalg.pinv(dynamics.B @ root).T
            if pairs.u is None
            else np.linalg.solve(root, (pairs.u - self.means).T).T
        )
        self.residual = float(np.sqrt(np.mean((pushed - self.v @ (dynamics.B @ root).T) ** 2)))
        self.passive_logs = -(self.v**2).sum(axis=1) / 2 - np.log(np.diagonal(root) * np.sqrt(2 * np.pi)).sum()
        if features is None or isinstance(features, int | np.integer):
            self.features = _placed(np.vstack([pairs.x, pairs.following]), len(pairs.x), features, rng)
        else:
            listed = [features] if isinstance(features, GaussPoly) else features
            self.features = tuple(read_cost(f, system.dim, f"features[{j}]") for j, f in enumerate(listed))
        self.count, self.seed, m = len(self.features), rng.integers(2**63), system.control_dim
        self.alternatives = LATTICE[m] ** m if m in LATTICE else SCATTERED
        actions = (tuple(dynamics.action_terms(f.blocks(FLOAT), 0)) for f in self.features)
        self.evaluators = [Evaluator(blocks, system.dim + m) for blocks in actions]

    def choices(self, pairs: Array) -> Choices:
        observed, m = self.v[pairs], self.v.shape[1]
        if m in LATTICE:
            low = np.minimum(self.v.min(axis=0) - 1, -4)
            high = np.maximum(self.v.max(axis=0) + 1, 4)
            spacing = (high - low) / LATTICE[m]
            v = (low + (observed - low) % spacing)[:, None] + spacing * np.indices((LATTICE[m],) * m).reshape(m, -1).T
            log_weights = -(v**2).sum(axis=-1) / 2
        else:
            v = np.random.default_rng([self.seed, pairs[0]]).standard_normal((len(pairs), SCATTERED, m))
            v[:, 0], log_weights = observed, np.zeros(v.shape[:2])
        u = self.means[pairs, None] + np.concatenate([v, observed[:, None]], axis=1) @ self.root.T
        points = np.concatenate([np.repeat(self.x[pairs, None], u.shape[1], axis=1), u], axis=-1)
        differences = np.empty((self.count, *log_weights.shape))
        for row, evaluator in zip(differences, self.evaluators):
            psi = evaluator.value(points)
            np.subtract(psi[:, :-1], psi[:, -1:], out=row)
        return Choices(differences, log_weights - logsumexp(log_weights, axis=1, keepdims=True))

    def result(self, weights: Array) -> tuple[Any, Any, Any]:
        blocks = merge([b.scaled(w) for f, w in zip(self.features, weights) for b in f.blocks(FLOAT)], FLOAT)
        origin = self.game.cost.recipe
        value, cost = (
            GaussPoly(stored(b, FLOAT, origin))
            for b in (blocks, self.dynamics.backup(blocks, blocks, np.array(-1.0), 0))
        )
        return value, cost, GamePolicy(KnownValue(dataclasses.replace(self.game, cost=cost), value))


def _placed(states: Array, pairs: int, count: Any, rng: np.random.Generator) -> tuple[GaussPoly, ...]:
    """Gaussians on k-means centres in standardised coordinates, each times all monomials up to degree two."""
    n = states.shape[1]
    monomials, scale = full_basis(n, 2).monomials, states.std(axis=0)
    scale = np.where(scale > 0, scale, 1)
    count = (
        int(np.clip(pairs // (5 * len(monomials)), 1, 20)) if count is None else read_count(count, "features", least=1)
    )
    _require_enough(pairs, count * len(monomials))
    centers = kmeans(rng.permutation(states)[:20_000] / scale, count, iter=5, seed=rng)[0]
    nearest = np.sort(cdist(centers, centers), axis=1)[:, 1:4]
    widths = 1.5 * nearest.mean(axis=1) if len(centers) > 1 else [3.0]
    features = []
    for center, width in zip(centers * scale, widths):
        local = [(x - at) / size for x, at, size in zip(coordinates(n), center, width * scale)]
        bump = gaussian(center, cov=(width * scale) ** 2)
        features += [math.prod((local[i] for i in monomial), start=bump) for monomial in monomials]
    return tuple(features)


class _Finite:
    def __init__(self, system: FiniteSystem, pairs: Pairs, features: Any, passive: Any) -> None:
        self.game = TabularGame(system, 0, AverageCost(), passive)
        read_count(system.size - 1 if features is None else 0, "The number of features", most=MOST_FEATURES)
        table = np.eye(system.size)[:, 1:] if features is None else read_matrix(features, "features", system.size)
        self.features = FLOAT.array(table)
        self.count = table.shape[1]
        self.alternatives = system.actions
        self.x, following = (
            read_indices(part[:, 0], "trajectories", system.size) for part in (pairs.x, pairs.following)
        )
        self.psi = (system.stacked @ self.features).reshape(system.actions, system.size, -1)
        chances = self.game.probabilities(0)[self.x]
        rows = self.x[:, None] + system.size * np.arange(system.actions)
        possible = (
            chances * np.asarray(system.stacked[rows.ravel(), np.repeat(following, system.actions)]).reshape(rows.shape)
            > 0
        )
        self.u = possible.argmax(axis=1) if pairs.u is None else read_indices(pairs.u[:, 0], "controls", system.actions)
        if not (explained := possible[np.arange(len(self.u)), self.u]).all():
            at = explained.argmin()
            raise InputError(
                f"trajectories go from state {self.x[at]} to {following[at]}, which the system and the passive "
                "policy rule out."
            )
        for action in range(system.actions) if pairs.u is None else ():
            rivals = np.flatnonzero(possible[:, action] & (self.u != action))
            if not np.allclose(self.psi[action, self.x[rivals]], self.psi[self.u[rivals], self.x[rivals]]):
                raise InputError(
                    "Several actions can explain some transitions, so the states alone are not enough; give controls=."
                )
        with np.errstate(divide="ignore"):
            self.log_weights = np.log(chances)
        self.residual, self.passive_logs = 0.0, self.log_weights[np.arange(len(self.u)), self.u]

    def choices(self, pairs: Array) -> Choices:
        differences = self.psi[:, self.x[pairs]] - self.psi[self.u[pairs], self.x[pairs]]
        return Choices(np.ascontiguousarray(differences.T), self.log_weights[pairs])

    def result(self, weights: Array) -> tuple[Any, Any, Any]:
        values = (self.features @ weights)[None]
        cost = cost_of_value(self.game, values)
        return (values[0], cost, TabularSolution(dataclasses.replace(self.game, cost=cost), FLOAT, values, 0.0).policy)


def _require_enough(pairs: int, features: int) -> None:
    read_count(features, "The number of features", least=1, most=MOST_FEATURES)
    if pairs < max(2 * features, 10):
        raise InputError(
            f"There is too little data: {pairs} pairs of consecutive states for {features} features. Give at least "
            f"{max(2 * features, 10)}, or use fewer features."
        )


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
    controls : in the form of ``trajectories``, or column names. By default they come from inverse dynamics
    states, trial, time : column names; the last two default to "trial" and "time"
    ridge : a penalty on the weights, relative to each feature's passive variance. By default it is negligible for
        your own features, and chosen on the held-out data for placed ones
    held_out : the share of trials, or of a lone trial's end, on which the fit is scored
    """
    rng = np.random.default_rng(rng)
    columns = Columns(states, controls, trial, time)
    finite = isinstance(system, FiniteSystem)
    system = system if finite else read_linear(system)
    n, m = (1, 1) if finite else (system.dim, system.control_dim)
    pairs = read_recordings(trajectories, n, m, columns)
    _require_enough(len(pairs.x), 1)
    if not 0 <= (held_out := read_float(held_out, "held_out")) <= 0.5:
        raise InputError(f"held_out is {held_out}; give a share from 0 to 0.5.")
    model = _Finite(system, pairs, features, passive) if finite else _Continuous(system, pairs, features, passive, rng)
    _require_enough(len(pairs.x), model.count)

    trials, index = np.unique(pairs.trial), np.arange(len(pairs.x))
    count = round(held_out * len(trials))
    aside = np.isin(pairs.trial, rng.permutation(trials)[:count]) if count else index >= (1 - held_out) * len(index)
    parts = [
        Likelihood(model.choices, index[mask], model.count * model.alternatives)
        for mask in (~aside, aside)
        if mask.any()
    ]
    weights = np.zeros(model.count)
    variances = np.diagonal(loss(parts, weights, 2)[2])
    identified = variances > 1e-28 * variances.max()
    variances = np.where(identified, variances, 1)
    placed = features is None or isinstance(features, int | np.integer)
    ridges = (
        [read_float(ridge, "ridge", above=0)]
        if ridge is not None
        else RIDGES
        if placed and len(parts) > 1
        else RIDGES[-1:]
    )
    ridge, score, passive_score = ridges[0], None, None
    if len(parts) > 1:
        passive_score = float(model.passive_logs[aside].mean())
        for candidate in ridges:
            fitted = newton(parts[:1], weights, candidate * variances)[0]
            if (found := passive_score - float(loss(parts[1:], fitted)[0])) < (-np.inf if score is None else score):
                break
            weights, ridge, score = fitted, candidate, found
    weights, hessian = newton(parts, weights, ridge * variances)
    scale = np.sqrt(np.diagonal(hessian))
    errors = np.sqrt(np.diagonal(np.linalg.inv(hessian / scale / scale[:, None])) / len(index)) / scale
    return CostFit(
        *model.result(weights),
        model.features,
        weights,
        np.where(identified, errors, np.inf),
        score,
        passive_score,
        model.residual,
        ridge,
    )
