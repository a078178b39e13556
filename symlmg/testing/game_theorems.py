"""The paper's theorems, as properties of one game."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp

from symlmg.algebra.hermite_rule import hermite_rule
from symlmg.algebra.numeric.function_programs import typical_points
from symlmg.checks.check import check
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.floats import square_root
from symlmg.fields.symbols import require_numbers
from symlmg.games.solution import GameSolution
from symlmg.games.solve import solve_lmg
from symlmg.inputs.reading import read_count, read_rng
from symlmg.models.criteria import at_step
from symlmg.models.finite import FiniteSystem
from symlmg.tabular.finite_games import TabularSolution, solve_lmdp
from symlmg.tabular.finite_problem import terminal_mask

from .minimax import lower_value, stage_cost, upper_value
from .reports import Finding, Report, agreement


def verify_game(solution: Any, *, states: int = 4, rng: Any = 0) -> Report:
    """Check the paper's theorems on a solution of ``solve_lmg``, at the first step and a few random states.

    On a linear system the controls are a quadrature rule for the passive policy, so the brute-force game is finite;
    those findings are left out where such a rule cannot resolve the cost.

    >>> import symlmg as sl
    >>> system = sl.FiniteSystem([[[1, 0], [1, 0]], [[0, 1], [0, 1]]])
    >>> sl.testing.verify_game(sl.solve_lmg(system, [0, 1], sl.Discounted(0.5))).ok
    True
    """
    finite = isinstance(solution, TabularSolution) and isinstance(solution.system, FiniteSystem) and solution.alpha == 1
    if not (finite or isinstance(solution, GameSolution)) or getattr(solution.criterion, "steps", 1) == 0:
        raise InputError(
            "solution must come from solve_lmg, on a FiniteSystem or a LinearSystem, with at least one step."
        )
    require_numbers("verify_game", solution)
    return Report(
        tuple((_finite if finite else _linear)(solution, read_count(states, "states", least=1), read_rng(rng)))
    )


def _stage_theorems(
    passive: Array,
    Q: Array,
    log_policy: Array,
    log_factor: Array,
    ahead: Array,
    scale: float,
    rng: np.random.Generator,
    slack: float = 0.0,
) -> Iterator[Finding]:
    """One row for each state. ``ahead`` is the claimed value less the state's cost."""
    scale = 1 + scale + abs(Q).max()
    yield agreement("theorem 1: brute-force min-max", list(map(upper_value, passive, Q)), ahead, 1e-5 + slack, scale)
    yield agreement("saddle point: max-min", list(map(lower_value, passive, Q, log_factor)), ahead, 1e-5 + slack, scale)
    sides = []
    for p, q, policy, claimed in zip(passive, Q, log_policy, ahead):
        p, q, policy = p[p > 0], q[p > 0], log_softmax(policy[p > 0])
        other, rival = log_softmax(np.log(p) + rng.standard_normal((2, len(p))), axis=1)
        soft, tilted = logsumexp(other + q), log_softmax(other + q)
        first = np.exp(rival) @ (q - rival + other), soft - np.exp(rival) @ (rival - tilted)
        second = p @ (np.log(p) - other) + soft, p @ q + p @ (np.log(p) - tilted)
        sides.append([first, second, (stage_cost(p, q, policy, rival), claimed - np.exp(rival) @ (rival - np.log(p)))])
    for name, pairs in zip(("lemma 1", "lemma 2", "guarantee against any adversary"), np.swapaxes(sides, 0, 1)):
        yield agreement(name, pairs[:, 0], pairs[:, 1], 1e-8 + slack, scale)


def _finite(solution: TabularSolution, count: int, rng: np.random.Generator) -> Iterator[Finding]:
    game, system, criterion = solution.game, solution.system, solution.criterion
    assert isinstance(system, FiniteSystem)
    values, cost = FLOAT.array(solution.values), FLOAT.array(game.cost)
    x = rng.permutation(np.flatnonzero(~terminal_mask(system, criterion)))[:count]
    following = float(criterion.discount) * values[min(1, len(values) - 1)]
    scale = float(abs(values).max() + abs(cost).max())
    Q = np.array([matrix.astype(float) @ following for matrix in system.P]).T[x]
    passive = game.probabilities(0)[x]
    if len(x):
        ahead = values[0, x] + float(solution.average_cost or 0) - at_step(cost, 0, 1)[x]
        log_policy = solution.policy.scores(x, 0)
        log_factor = solution.adversary.log_factor(x, 0)
        yield from _stage_theorems(passive, Q, log_policy, log_factor, ahead, scale, rng)

    def solved(cost: Array, alpha: float = 1, criterion: Any = criterion) -> Any:
        return solve_lmdp(system, cost, criterion, passive=game.passive, alpha=alpha)

    other = solved(rng.standard_normal(system.size) * abs(cost).max())
    combined = solution * 2.0 - other * 3.0
    direct = solved(combined.game.cost, criterion=combined.criterion)
    yield agreement("theorem 3: composition", combined.values, direct.values, scale=scale)
    # The relatives have finite values, in every formulation, when costs are small.
    gentle = (solution * (0.01 / (scale or 1))).game
    lmdp, near, linear = (solved(gentle.cost, alpha, gentle.criterion) for alpha in (0, 1 - 1e-6, 1))
    yield agreement("Renyi limit", near.values, linear.values, 1e-6, 0.01)
    converted = solved(lmdp.equivalent_cost(), 1, gentle.criterion)
    yield agreement("cost conversion", converted.values, lmdp.values, scale=0.01)

    def loss(weight: float) -> Array:
        return logsumexp(-weight * Q - (1 - weight) * shuffled, b=passive, axis=1)

    shuffled = rng.permuted(Q, axis=1)
    bulge = (loss(0.5) - (loss(0) + loss(1)) / 2).max(initial=0)
    yield Finding("convexity of inverse control", float(bulge / (1 + scale)), 1e-12)


def _linear(solution: GameSolution, count: int, rng: np.random.Generator) -> Iterator[Finding]:
    game, n, m = solution.solver.game, solution.system.dim, solution.system.control_dim
    outcome = check(solution)
    remark = " (unresolved)" if outcome.verdict.startswith("unresolved") else ""
    error = outcome.max_error / (outcome.scale or 1) if outcome.ok else np.inf
    yield Finding(f"theorem 1: numerical Bellman solve{remark}", error, 1e-3)

    x = typical_points([game.cost_at(0).recipe, game.final.recipe], count)
    value = solution.solver.value(0)
    cost = game.cost_at(0)
    cov, K, k = game.passive.at(0, FLOAT, n)
    root = square_root(cov)

    def stage(order: int) -> tuple[Array, Array]:
        nodes, passive = hermite_rule(order, root.shape[1])
        u = (-x @ K.T - k)[:, None] + nodes @ root.T
        return np.tile(passive, (count, 1)), solution.adversary.log_factor(x[:, None], u, 0)

    if m <= 4:
        order = (24, 8, 4, 3)[m - 1]
        scale = float(abs(value(x)).max())
        passive, Q = stage(order)
        ahead = value(x) + float(solution.average_cost or 0) - cost(x)
        # A rule too coarse for some narrow term defines another game, which says nothing about this one.
        means = [np.prod(stage(size), axis=0).sum(axis=1) for size in (order, 3 * order + 1, 4 * order)]
        if (slack := 2 * np.ptp(means, axis=0).max() / (1 + scale + abs(Q).max())) < 1e-6:
            yield from _stage_theorems(passive, Q, np.log(passive) - Q, Q, ahead, scale, rng, 1e-6 + slack)

    def solved(other: Any) -> Any:
        return solve_lmg(other.system, other.cost, other.criterion, passive=other.passive).solver.value(0)

    moved = game.with_costs(lambda f: f.affine(np.eye(n), np.ones(n) / 2))
    both = game.with_costs(lambda f, g: 2 * f - 3 * g, moved)
    parts = 2 * value(x), 3 * solved(moved)(x)
    scale = float(abs(parts[0]).max() + abs(parts[1]).max())
    yield agreement("theorem 3: composition", parts[0] - parts[1], solved(both)(x), 1e-7, scale)
    if solution.policy.is_gaussian and game.system.is_gaussian:
        A, B, _ = (at_step(matrix, 0) for matrix in game.system.matrices(FLOAT))
        closed, V = A - B @ K, solution.solver.following(0).hessian(x[0])
        expected = cost.hessian(x[0]) + float(game.criterion.discount) * closed.T @ V @ closed
        yield agreement("theorem 2: quadratic value", value.hessian(x[0]), expected, scale=float(abs(V).max()))
