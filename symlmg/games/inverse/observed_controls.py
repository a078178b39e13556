"""Recorded pairs of states as choices among controls, on a linear system and on a finite one."""

import dataclasses
from typing import Any

import numpy as np
from scipy.special import logsumexp

from symlmg.algebra.canonical import merge
from symlmg.algebra.constructors import gaussian
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.numeric.evaluation import Evaluator
from symlmg.algebra.polynomials import basis_of, full_basis
from symlmg.algebra.recipes import stored
from symlmg.algebra.terms import centred
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.choice import require_numbers
from symlmg.games.game_problem import Game, read_cost
from symlmg.games.policy.tilted import GamePolicy
from symlmg.games.values.lazy_values import KnownValue
from symlmg.games.values.transitions import Dynamics
from symlmg.inputs.matrices import read_covariance, read_matrix
from symlmg.inputs.reading import read_count, read_indices
from symlmg.models.criteria import AverageCost
from symlmg.models.finite import FiniteSystem
from symlmg.models.linear import LinearSystem
from symlmg.tabular.finite_games import TabularSolution, cost_of_value
from symlmg.tabular.finite_problem import TabularGame

from .inverse_dynamics import inferred, recorded
from .likelihood import Choices
from .recordings import Pairs

#: Alternatives on each axis for one and two controls, and random ones for more.
LATTICE, SCATTERED = {1: 181, 2: 21}, 400
MOST_FEATURES = 2000


def is_placed(features: Any) -> bool:
    """Whether the library, and not the user, chooses the features."""
    return features is None or isinstance(features, int | np.integer)


class LinearChoices:
    """The observed control among even or random alternatives.

    Either way the likelihood is exactly that of the choice given the alternatives, so their number affects precision
    but causes no bias. A control that noise hides is integrated over, on as many nodes.
    """

    def __init__(
        self, system: LinearSystem, pairs: Pairs, features: Any, passive: Any, rng: np.random.Generator
    ) -> None:
        require_enough(len(pairs.x), 1)
        self.game = game = Game(system, 0, AverageCost(), passive)
        require_numbers("fit_cost", game)
        self.dynamics = dynamics = Dynamics(system, game.passive, FLOAT)
        root = np.linalg.cholesky(FLOAT.array(read_covariance(dynamics.cov, "passive.cov", definite=True)))
        self.x, self.root, self.means = pairs.x, root, -pairs.x @ dynamics.K.T - dynamics.k
        pushed = pairs.following - system.step(pairs.x, self.means)
        effect = dynamics.B @ root
        if pairs.u is None:
            seen = inferred(effect, pushed, system)
        else:
            seen = recorded(effect, pushed, np.linalg.solve(root, (pairs.u - self.means).T).T)
        self.v, self.doubt, self.residual = seen.v, seen.doubt, seen.residual
        self.passive_logs = seen.log_densities - np.log(np.diagonal(root)).sum()
        if is_placed(features):
            self.features = _placed(np.vstack([pairs.x, pairs.following]), len(pairs.x), features, rng)
        else:
            listed = features if np.iterable(features) else [features]
            self.features = tuple(read_cost(f, system.dim, f"features[{j}]") for j, f in enumerate(listed))
            require_numbers("features", self.features)
        self.count, self.seed, m = len(self.features), int(rng.integers(2**63)), system.control_dim
        self.alternatives = (LATTICE[m] ** m if m in LATTICE else SCATTERED) * (2 if self.doubt.size else 1)
        actions = (tuple(dynamics.action_terms(f.blocks(FLOAT), 0)) for f in self.features)
        self.evaluators = [Evaluator(blocks, system.dim + m) for blocks in actions]
        pairs_taken = np.hstack([self.x, self.means + self.v @ root.T])
        #: The size of each feature, against which its rounding is judged.
        self.magnitudes = np.array([abs(evaluator.value(pairs_taken)).mean() for evaluator in self.evaluators])

    def choices(self, pairs: Array) -> list[Choices]:
        observed, m = self.v[pairs], self.v.shape[1]
        if m in LATTICE:
            margin = 1 + 5 * np.linalg.norm(self.doubt, axis=1)
            low = np.minimum(self.v.min(axis=0) - margin, -4)
            high = np.maximum(self.v.max(axis=0) + margin, 4)
            spacing = (high - low) / LATTICE[m]
            v = (low + (observed - low) % spacing)[:, None] + spacing * np.indices((LATTICE[m],) * m).reshape(m, -1).T
            log_weights = -(v**2).sum(axis=-1) / 2
        else:
            v = np.random.default_rng([self.seed, pairs[0]]).standard_normal((len(pairs), SCATTERED, m))
            v[:, 0], log_weights = observed, np.zeros(v.shape[:2])
        offered = self._among(pairs, v, log_weights, 1)
        return [offered, self._possible_causes(pairs)] if self.doubt.size else [offered]

    def _possible_causes(self, pairs: Array) -> Choices:
        """Nodes for the passive policy's Gaussian, given the next state."""
        rank = self.doubt.shape[1]
        if rank in LATTICE:
            nodes = np.linspace(-5, 5, LATTICE[rank])[np.indices((LATTICE[rank],) * rank).reshape(rank, -1).T]
            log_weights = np.tile(-(nodes**2).sum(axis=-1) / 2, (len(pairs), 1))
        else:
            nodes = np.random.default_rng([self.seed, pairs[0], 1]).standard_normal((len(pairs), SCATTERED, rank))
            log_weights = np.zeros(nodes.shape[:2])
        return self._among(pairs, self.v[pairs, None] + nodes @ self.doubt.T, log_weights, -1)

    def _among(self, pairs: Array, v: Array, log_weights: Array, sign: int) -> Choices:
        u = self.means[pairs, None] + np.concatenate([v, self.v[pairs, None]], axis=1) @ self.root.T
        points = np.concatenate([np.repeat(self.x[pairs, None], u.shape[1], axis=1), u], axis=-1)
        differences = np.empty((self.count, *log_weights.shape))
        for row, evaluator in zip(differences, self.evaluators):
            psi = evaluator.value(points)
            np.subtract(psi[:, :-1], psi[:, -1:], out=row)
        return Choices(differences, log_weights - logsumexp(log_weights, axis=1, keepdims=True), sign)

    def result(self, weights: Array) -> tuple[Any, Any, Any]:
        blocks = merge([b.scaled(w) for f, w in zip(self.features, weights) for b in f.blocks(FLOAT)], FLOAT)
        origin = self.game.cost.recipe
        less_expected = self.dynamics.backup(blocks, blocks, np.array(-1.0), 0)
        value, cost = (GaussPoly(stored(terms, FLOAT, origin)) for terms in (blocks, less_expected))
        return value, cost, GamePolicy(KnownValue(dataclasses.replace(self.game, cost=cost), value))


def _placed(states: Array, pairs: int, count: Any, rng: np.random.Generator) -> tuple[GaussPoly, ...]:
    """Gaussians on k-means centres in standardised coordinates, each times all monomials up to degree two."""
    from scipy.cluster.vq import kmeans

    n = states.shape[1]
    monomials, scale = full_basis(n, 2).monomials, states.std(axis=0)
    scale = np.where(scale > 0, scale, 1)
    default = int(np.clip(pairs // (5 * len(monomials)), 1, 20))
    count = read_count(default if count is None else count, "features", least=1)
    require_enough(pairs, count * len(monomials))
    centers = kmeans(rng.permutation(states)[:20_000] / scale, count, iter=5, seed=rng)[0]
    nearest = np.sort(np.linalg.norm(centers - centers[:, None], axis=-1), axis=1)[:, 1:4]
    widths = 1.5 * nearest.mean(axis=1) if len(centers) > 1 else [3.0]
    features = []
    for center, width in zip(centers * scale, widths):
        bump, local = gaussian(center, cov=(width * scale) ** 2), centred(center, FLOAT) / (width * scale)[:, None]
        (block,) = bump.blocks(FLOAT)
        for monomial in monomials:
            term = dataclasses.replace(block, features=local[None], basis=basis_of(n, [monomial]))
            features.append(GaussPoly(stored((term,), FLOAT, bump.recipe)))
    return tuple(features)


class FiniteChoices:
    def __init__(self, system: FiniteSystem, pairs: Pairs, features: Any, passive: Any) -> None:
        require_enough(len(pairs.x), 1)
        self.game = TabularGame(system, 0, AverageCost(), passive)
        read_count(system.size - 1 if features is None else 0, "The number of features", most=MOST_FEATURES)
        table = np.eye(system.size)[:, 1:] if features is None else read_matrix(features, "features", system.size)
        require_numbers("fit_cost", self.game, table)
        self.features, self.count, self.alternatives = FLOAT.array(table), table.shape[1], system.actions
        self.x = read_indices(pairs.x[:, 0], "trajectories", system.size)
        self.psi = (system.stacked @ self.features).reshape(system.actions, system.size, -1)
        self.magnitudes = abs(self.psi[:, self.x]).mean(axis=(0, 1))
        chances = self.game.probabilities(0)[self.x]
        self.u = self._actions(pairs, chances)
        with np.errstate(divide="ignore"):
            self.log_weights = np.log(chances)
        self.residual, self.passive_logs = 0.0, self.log_weights[np.arange(len(self.u)), self.u]

    def _actions(self, pairs: Pairs, chances: Array) -> Array:
        """The recorded actions, or the ones that explain the transitions."""
        system, x = self.game.system, self.x
        following = read_indices(pairs.following[:, 0], "trajectories", system.size)
        rows = x[:, None] + system.size * np.arange(system.actions)
        arrivals = np.asarray(system.stacked[rows.ravel(), np.repeat(following, system.actions)])
        possible = chances * arrivals.reshape(rows.shape) > 0
        u = possible.argmax(axis=1) if pairs.u is None else read_indices(pairs.u[:, 0], "controls", system.actions)
        if not (explained := possible[np.arange(len(u)), u]).all():
            at = explained.argmin()
            raise InputError(
                f"trajectories go from state {x[at]} to {following[at]}, which the system and the passive "
                "policy rule out."
            )
        pair, rival = np.nonzero(possible & (np.arange(system.actions) != u[:, None]))
        differences = abs(self.psi[rival, x[pair]] - self.psi[u[pair], x[pair]])
        if pairs.u is None and (differences > 1e-14 * self.magnitudes).any():
            raise InputError(
                "Several actions can explain some transitions, so the states alone are not enough; give controls=."
            )
        return u

    def choices(self, pairs: Array) -> list[Choices]:
        differences = self.psi[:, self.x[pairs]] - self.psi[self.u[pairs], self.x[pairs]]
        return [Choices(np.ascontiguousarray(differences.T), self.log_weights[pairs])]

    def result(self, weights: Array) -> tuple[Any, Any, Any]:
        values = (self.features @ weights)[None]
        cost = cost_of_value(self.game, values)
        solution = TabularSolution(dataclasses.replace(self.game, cost=cost), FLOAT, values, average_cost=0.0)
        return values[0], cost, solution.policy


def require_enough(pairs: int, features: int) -> None:
    read_count(features, "The number of features", least=1, most=MOST_FEATURES)
    if pairs < max(2 * features, 10):
        raise InputError(
            f"There is too little data: {pairs} pairs of consecutive states for {features} features. Give at least "
            f"{max(2 * features, 10)}, or use fewer features."
        )
