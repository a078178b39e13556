"""The problem as plain float arrays, and the points at which its value is worth checking."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.outlines import Outline, outlines
from symlmg.fields import FLOAT, Array
from symlmg.games.game_problem import Game
from symlmg.models.criteria import at_step

from .clipped_controls import binding, clipped_draws

#: A claim is compared with the solver's value at up to this many of its terms, and probed at this many.
MOST_CANDIDATES, SUSPECTS = 5000, 4


@dataclass(frozen=True)
class StepLaw:
    """With this probability, the next state is ``N(A x + b, W)``."""

    probability: float
    A: Array
    b: Array
    W: Array

    def root(self) -> Array:
        """A square root of ``W``, found in the units that make its diagonal one."""
        units = np.sqrt(np.where(np.diagonal(self.W) > 0, np.diagonal(self.W), 1))
        variances, axes = np.linalg.eigh(self.W / units / units[:, None])
        return units[:, None] * axes * np.sqrt(np.where(variances > 1e-15, variances, 0))


class CheckedProblem:
    """``v_t = costs[t] - offset + discount * E v_{t+1}``, with ``v = costs[-1]`` at the end.

    ``suspects`` are further states to probe at some times.
    """

    def __init__(
        self, game: Game, costs: list[GaussPoly], offset: float = 0.0, suspects: dict[int, Array] | None = None
    ) -> None:
        self.costs, self.offset, self.steps, self.suspects = costs, offset, len(costs) - 1, suspects or {}
        self.dim, self.discount = game.system.dim, float(game.criterion.discount)
        # A stationary problem ends with the claimed series, whose late terms can be as wide as they are faint.
        self.last_probed = self.steps - (game.steps is None)
        self.additive = game.system.scaled_noise is None
        degrees = (terms.degree for cost in set(costs) for terms in outlines(cost))
        degree = 0 if self.additive and game.passive.limits is None else max(degrees, default=0)
        if game.dynamics_vary:
            self.laws = [list(_laws(game, t, degree)) for t in range(self.steps)]
        else:
            self.laws = [list(_laws(game, 0, degree))] * self.steps

    def faintest(self) -> float:
        """About the height of the lowest Gaussian term of the costs; infinite if there is none."""
        costs = set(self.costs[: self.last_probed + 1])
        heights = [terms.heights for cost in costs for terms in outlines(cost) if not terms.is_polynomial]
        return min((float(part.min(initial=np.inf, where=part > 0)) for part in heights), default=np.inf)

    def moments(self, start: int) -> Iterator[StepLaw]:
        """The mean and covariance of the state at each time from ``start`` on, given the state at ``start``."""
        A, b, W = np.eye(self.dim), np.zeros(self.dim), np.zeros((self.dim, self.dim))
        yield StepLaw(1.0, A, b, W)
        for laws in self.laws[start:]:
            step, shift = (np.sum([law.probability * getattr(law, part) for law in laws], axis=0) for part in "Ab")
            spread = sum(law.probability * (law.W + np.outer(law.b - shift, law.b - shift)) for law in laws)
            A, b, W = step @ A, step @ b + shift, step @ W @ step.T + spread
            yield StepLaw(1.0, A, b, W)

    def probes(self, start: int, count: int, rng: np.random.Generator) -> Array:
        """States at time ``start`` that lie near the cost terms, or whose mean path leads there."""
        moments, last = list(self.moments(start)), max(self.last_probed, start)
        places = {cost: _places(outlines(cost), self.dim) for cost in self.costs[start : last + 1]}
        borders = {cost: [edges for terms in outlines(cost) for edges in terms.edges] for cost in places}
        pairs = [(s, i) for s in (start, last) for i in range(len(places[self.costs[s]][0]))]
        pairs = [pairs[i] for i in rng.permutation(len(pairs))[: 3 * count // 4]]
        for s in rng.integers(start, last + 1, 4 * count):
            if len(pairs) < count and (size := len(places[self.costs[s]][0])):
                pairs.append((s, int(rng.integers(size))))
        # Coordinates that a term ignores take the values at which other terms lie.
        centers, seen = (np.concatenate([place[part] for place in places.values()]) for part in (0, 2))
        home = np.linalg.lstsq(seen.sum(axis=0), np.einsum("jab,jb->a", seen, centers), rcond=1e-9)[0]
        points = []
        for s, i in pairs:
            center, spread, seen = (part[i] for part in places[self.costs[s]])
            point = center + spread @ rng.uniform(-1.5, 1.5, self.dim)
            point += (np.eye(self.dim) - seen) @ (home + rng.uniform(-0.5, 0.5, self.dim))
            law = moments[s - start]
            if len(edges := borders[self.costs[s]][i]):
                point = _beside_edges(point, edges, moments[min(max(s - start, 1), len(moments) - 1)].W, rng)
            left, sizes, right = np.linalg.svd(seen @ law.A)
            miss = left.T @ seen @ (point - law.A @ point - law.b)
            points.append(point + right.T @ np.where(sizes > 0.3, miss / np.maximum(sizes, 0.3), 0))
        return np.array([*(points or rng.uniform(-1, 1, (count, self.dim))), *self.suspects.get(start, ())])


def _beside_edges(point: Array, edges: Array, W: Array, rng: np.random.Generator) -> Array:
    """The point moved to within about a deviation of one edge, or of a corner."""
    chosen = rng.permutation(edges)[: rng.integers(1, 3)]
    normals, gaps = chosen[:, 1:], chosen[:, 0] + chosen[:, 1:] @ point
    deviations = np.sqrt(abs(np.diagonal(normals @ W @ normals.T)))
    wanted = np.where(deviations > 0, deviations, abs(gaps) + 1e-3) * rng.normal(size=len(gaps))
    return point + np.linalg.lstsq(normals, wanted - gaps)[0]


def disagreements(claim: GaussPoly, own: GaussPoly, dim: int) -> Array:
    """The few points near the claim's Gaussian terms where it differs most from the solver's own value."""
    centers, widths, _ = _places((terms for terms in outlines(claim) if not terms.is_polynomial), dim)
    rng = np.random.default_rng(0)
    points = rng.permutation(centers + widths @ rng.uniform(0.3, 1, dim))[:MOST_CANDIDATES]
    with np.errstate(all="ignore"):
        first, second = claim(points), own(points)
        gaps = abs(first - second) - 1e-13 * abs(second)
    return points[[i for i in np.argsort(-gaps)[:SUSPECTS] if gaps[i] > 1e-3 * gaps.max(where=gaps > 0, initial=0) > 0]]


def _places(stacks: Iterable[Outline], dim: int) -> tuple[Array, Array, Array]:
    """Each term's centre, a matrix of its widths, and the projection on the directions that it sees."""
    parts: list[Any] = [(np.zeros((0, dim)), np.zeros((0, dim, dim)), np.zeros((0, dim, dim)))]
    for terms in stacks:
        forms = np.concatenate([terms.falling, terms.rising, terms.phases], axis=1)
        if not forms.size:
            forms = np.concatenate([terms.variables, terms.edges], axis=1)
            lengths = np.linalg.norm(forms[..., 1:], axis=-1, keepdims=True)
            forms = forms / np.where(lengths > 0, lengths, np.inf)
        inverse = np.linalg.pinv(forms[..., 1:], rcond=1e-10)
        axes, sizes, _ = np.linalg.svd(np.concatenate([inverse, np.zeros((len(terms), dim, dim))], axis=-1))
        parts.append((-(inverse @ forms[..., :1])[..., 0], axes * sizes[:, None], inverse @ forms[..., 1:]))
    centers, widths, seen = map(np.concatenate, zip(*parts))
    return centers, widths, seen


def _passive(game: Game, t: int) -> tuple[Array, Array, Array, Array, Array]:
    """The passive policy's mean, covariance, gain and limits, and the mask of the controls that meet them."""
    cov, K, k = game.passive.matrices(FLOAT, game.system.dim)
    mean, cov, K = -at_step(k, t, 1), at_step(cov, t), at_step(K, t)
    limits = np.full((2, len(mean)), [[-np.inf], [np.inf]]) if game.passive.limits is None else game.passive.limits
    return mean, cov, K, FLOAT.array(limits), binding(mean, cov, K, FLOAT.array(limits))


def is_checkable(game: Game) -> bool:
    """Clipped controls are averaged exactly only in polynomial costs, and if they depend on nothing else."""
    for t in range(0 if game.passive.limits is None else game.steps or 1):
        _, cov, K, _, clipped = _passive(game, t)
        if K[clipped].any() or (cov - np.diag(np.diagonal(cov)))[clipped].any():
            return False
        if cov[clipped].any():
            costs = {game.cost} if game.steps is None else {game.cost_at(s) for s in range(t + 1, game.steps + 1)}
            if not all(terms.is_polynomial for cost in costs for terms in outlines(cost)):
                return False
    return True


def _laws(game: Game, t: int, degree: int) -> Iterator[StepLaw]:
    """Given its scalars, scaled noise is one more linear plant; Gauss-Hermite nodes average those exactly."""
    n = game.system.dim
    A, B, drift = game.system.matrices(FLOAT)
    center, cov, K, limits, clipped = _passive(game, t)
    draws, cov = list(clipped_draws(center, cov, limits, clipped, degree // 2 + 1)), cov * ~clipped * ~clipped[:, None]
    plain = np.column_stack([at_step(drift, t, 1), at_step(A, t), at_step(B, t)])
    forms = game.system.scaled_forms(FLOAT)
    nodes, weights = np.polynomial.hermite_e.hermegauss(degree // 2 + 1)
    for picks in itertools.product(zip(nodes, weights / weights.sum()), repeat=len(forms)):
        matrix = plain + sum(node * form for (node, _), form in zip(picks, forms))
        gain = matrix[:, 1 + n :]
        for (probability, mean, noise), (chance, u) in itertools.product(game.system.noise_components(FLOAT), draws):
            yield StepLaw(
                probability * chance * np.prod([weight for _, weight in picks]),
                matrix[:, 1 : 1 + n] - gain @ K,
                matrix[:, 0] + mean + gain @ u,
                at_step(noise, t) + gain @ cov @ gain.T,
            )
