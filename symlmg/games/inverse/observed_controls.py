"""Recorded pairs of states as choices among controls, on a linear system and on a finite one."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np
from scipy.special import log_softmax

from symlmg.algebra.canonical import merge
from symlmg.algebra.constructors import gaussian
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.numeric.evaluation import Evaluator
from symlmg.algebra.polynomials import basis_of, full_basis
from symlmg.algebra.recipes import stored
from symlmg.algebra.terms import Blocks, centred
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import require_numbers
from symlmg.games.game_problem import Game, read_cost
from symlmg.games.policy.tilted import GamePolicy
from symlmg.games.values.lazy_values import KnownValue
from symlmg.games.values.transitions import Dynamics
from symlmg.inputs.matrices import float_definiteness, read_covariance, read_matrix
from symlmg.inputs.reading import read_count, read_indices
from symlmg.models.criteria import AverageCost
from symlmg.models.finite import FiniteSystem
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy
from symlmg.tabular.finite_games import TabularSolution, cost_of_value
from symlmg.tabular.finite_problem import TabularGame

from .alternatives import FewAlternatives, ManyAlternatives, Nodes
from .inverse_dynamics import inferred, recorded, shortest
from .likelihood import Choices, Likelihood, loss
from .recordings import Pairs

MOST_FEATURES = 2000
#: A fit with many alternatives may hold this many numbers. Past it, as many are drawn as fill the second figure.
AMPLE, THRIFTY = 40_000_000, 13_000_000
FEWEST_DRAWS = 12
#: With fewer features than this, many alternatives are always affordable.
FEWEST_FEATURES = 12


def is_placed(features: Any) -> bool:
    """Whether the library, and not the user, chooses the features."""
    return features is None or isinstance(features, int | np.integer)


class LinearChoices:
    """The observed control among its alternatives, each with the features expected after it."""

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
        self.seen, self.residual = seen, seen.residual
        self.passive_logs = seen.log_densities - np.log(np.diagonal(root)).sum()
        if is_placed(features):
            self.features = _placed(np.vstack([pairs.x, pairs.following]), len(pairs.x), features, rng)
        else:
            listed = features if np.iterable(features) else [features]
            self.features = tuple(read_cost(f, system.dim, f"features[{j}]") for j, f in enumerate(listed))
            require_numbers("features", self.features)
        self.count, seed = len(self.features), int(rng.integers(2**63))
        self.many = ManyAlternatives(seen, seed)
        self.rivals: ManyAlternatives | FewAlternatives = self.many
        if (numbers := self.count * len(self.x)) * self.many.count > AMPLE and self.count >= FEWEST_FEATURES:
            self.rivals = FewAlternatives(seen, self.x, max(FEWEST_DRAWS, THRIFTY // numbers), seed)
        self.alternatives = self.rivals.count
        self.evaluators = [self._expected(feature.blocks(FLOAT)) for feature in self.features]
        pairs_taken = np.hstack([self.x, self.means + seen.v @ root.T])
        #: The size of each feature, against which its rounding is judged.
        self.magnitudes = np.array([abs(evaluator.value(pairs_taken)).mean() for evaluator in self.evaluators])

    def _expected(self, blocks: Blocks) -> Evaluator:
        """The mean of these terms at the next state, as a function of the state and the control."""
        return Evaluator(tuple(self.dynamics.action_terms(blocks, 0)), self.x.shape[1] + len(self.root))

    def _value(self, weights: Array) -> Blocks:
        return merge([b.scaled(w) for f, w in zip(self.features, weights) for b in f.blocks(FLOAT)], FLOAT)

    def choices(self, pairs: Array) -> list[Choices]:
        return self._choices(self.rivals, self.evaluators, pairs)

    def exact_loss(self, weights: Array, pairs: Array) -> float:
        """The loss among many alternatives, which costs little once the features are summed."""
        choices = partial(self._choices, self.many, [self._expected(self._value(weights))])
        return float(loss([Likelihood(choices, pairs, 8 * self.many.count)], np.ones(1))[0])

    def _choices(
        self, rivals: ManyAlternatives | FewAlternatives, evaluators: list[Evaluator], pairs: Array
    ) -> list[Choices]:
        def among(nodes: Nodes, sign: int) -> Choices:
            u = self.means[pairs, None] + np.concatenate([nodes.v, self.seen.v[pairs, None]], axis=1) @ self.root.T
            points = np.concatenate([np.repeat(self.x[pairs, None], u.shape[1], axis=1), u], axis=-1)
            differences = np.empty((len(evaluators), *nodes.log_weights.shape))
            for row, evaluator in zip(differences, evaluators):
                psi = evaluator.value(points)
                np.subtract(psi[:, :-1], psi[:, -1:], out=row)
            return Choices(differences, log_softmax(nodes.log_weights, axis=1), sign)

        offered = among(rivals.offered(pairs), 1)
        return [offered, among(rivals.causes(pairs), -1)] if self.seen.doubt.size else [offered]

    def result(self, weights: Array) -> tuple[GaussPoly, GaussPoly, GamePolicy]:
        blocks = self._value(weights)
        origin = self.game.cost.recipe
        less_expected = self.dynamics.backup(blocks, blocks, np.array(-1.0), 0)
        value, cost = (GaussPoly(stored(terms, FLOAT, origin)) for terms in (blocks, less_expected))
        return value, cost, GamePolicy(KnownValue(dataclasses.replace(self.game, cost=cost), value))


def passive_like(system: LinearSystem, pairs: Pairs) -> GaussianPolicy:
    """No control on average, and the size and the correlations of the recorded controls."""
    require_enough(len(pairs.x), 1)
    require_numbers("fit_cost", system)
    u = pairs.u
    if u is None:
        coasting = system.step(pairs.x, np.zeros(system.control_dim))
        u = shortest(system.matrices(FLOAT)[1], pairs.following - coasting)
    moment = u.T @ u / len(u)
    if float_definiteness(moment) < 1:
        moment += np.diag(np.where(np.diagonal(moment) > 0, np.diagonal(moment), 1))
    return GaussianPolicy(moment)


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
        bump = gaussian(center, cov=(width * scale) ** 2)
        local = centred(center, FLOAT) / (width * scale)[:, None]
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
        self.features = FLOAT.array(table)
        self.count = table.shape[1]
        self.alternatives = system.actions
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

    def exact_loss(self, weights: Array, pairs: Array) -> float:
        return float(loss([Likelihood(self.choices, pairs, self.count * self.alternatives)], weights)[0])

    def result(self, weights: Array) -> tuple[Array, Array, Any]:
        values = (self.features @ weights)[None]
        cost = cost_of_value(self.game, values)
        game = dataclasses.replace(self.game, cost=cost)
        solution: TabularSolution[Array] = TabularSolution(game, FLOAT, values, average_cost=0.0)
        return values[0], cost, solution.policy


def require_enough(pairs: int, features: int) -> None:
    read_count(features, "The number of features", least=1, most=MOST_FEATURES)
    if pairs < max(2 * features, 10):
        raise InputError(
            f"There is too little data: {pairs} pairs of consecutive states for {features} features. Give at least "
            f"{max(2 * features, 10)}, or use fewer features."
        )
