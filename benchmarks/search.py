"""Decision processes, tree search, and ``plan``."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import casadi
import jax
import jax.numpy as jnp
import mctx
import numpy as np
from quantecon.markov import DiscreteDP
from scipy import sparse

import symlmg as sl

from .harness import compare, measure, once, ours

rng = np.random.default_rng(0)


def dense(n: int, m: int) -> tuple[Any, ...]:
    cost, P = rng.uniform(size=(n, m)), rng.dirichlet(np.full(n, 0.05), (m, n))
    return sl.FiniteSystem(P), cost, DiscreteDP(-cost, np.ascontiguousarray(P.swapaxes(0, 1)), 0.99)


def from_rows(rows: Any, cost: Any) -> tuple[Any, ...]:
    """``rows`` has one for each state and action, as QuantEcon takes them."""
    m = cost.shape[1]
    peer = DiscreteDP(-cost.ravel(), sparse.csr_matrix(rows), 0.99, *np.divmod(np.arange(cost.size), m))
    return sl.FiniteSystem([rows[a::m] for a in range(m)]), cost, peer


def scattered(n: int, m: int, branching: int) -> tuple[Any, ...]:
    cost, chances = rng.uniform(size=(n, m)), rng.dirichlet(np.ones(branching), n * m).ravel()
    places = np.repeat(np.arange(n * m), branching), rng.integers(n, size=n * m * branching)
    return from_rows(sparse.csr_matrix((chances, places), shape=(n * m, n)), cost)


def maze(side: int) -> tuple[Any, ...]:
    """A fifth of the cells are walls, and a fifth of the moves slip sideways."""
    n, generator = side**2, np.random.default_rng(1)
    states, goal = np.arange(n), n // 2 + side // 2
    walls = (generator.random(n) < 0.2) & (states != goal)
    cells = np.clip(np.stack(np.divmod(states, side), -1)[:, None] + [[1, 0], [0, 1], [-1, 0], [0, -1]], 0, side - 1)
    targets = np.where(walls[cells @ [side, 1]], states[:, None], cells @ [side, 1])
    outcomes = np.stack([np.roll(targets, shift, axis=1) for shift in (-1, 0, 1)], axis=-1)
    places = np.repeat(np.arange(4 * n), 3), outcomes.ravel()
    cost = np.tile(states != goal, (4, 1)).T + generator.uniform(0, 0.01, (n, 4))
    return from_rows(sparse.csr_matrix((np.tile([0.1, 0.8, 0.1], 4 * n), places), shape=(4 * n, n)), cost)


def processes(label: str, system: Any, cost: Any, peer: Any) -> None:
    """Each method meets its namesake, and the default also meets QuantEcon's fastest.

    Both sides stop once the span of a sweep's changes bounds the error by 1e-10 of the values' size.
    QuantEcon uses that rule in modified policy iteration, which with no extra sweeps is value iteration.
    """
    exact = peer.solve("modified_policy_iteration", epsilon=1e-9, max_iter=10_000).v
    by_span = {"method": "modified_policy_iteration", "epsilon": 2e-10 * abs(exact).max(), "max_iter": 10_000}
    rivals = {
        "value_iteration": {"VI": by_span | {"k": 0}},
        "policy_iteration": {"PI": {"method": "policy_iteration"}, "MPI": by_span},
    }
    for method, settings in rivals.items():
        mine = ours(lambda method=method: sl.solve_mdp(system, cost, sl.Discounted(0.99), method=method).value)
        for name, options in settings.items():
            compare(f"{label}, {method}", mine, f"QuantEcon {name}", lambda o=options: -peer.solve(**o).v, 2, 1e-8)


def tree_search() -> None:
    """mctx needs a value estimate, so both sides get the same noisy one. It is timed on one root and on a batch."""
    following, cost = rng.integers(500, size=(500, 4)), rng.uniform(size=(500, 4))
    system, criterion = sl.FiniteSystem(np.eye(500)[following.T]), sl.Discounted(0.9)
    exact = sl.solve_mdp(system, cost, criterion)
    estimate = exact.value + rng.normal(0, 0.05, 500)
    Q = np.sort(cost + 0.9 * exact.value[following])
    roots = np.argsort(Q[:, 0] - Q[:, 1])[:32]
    table = jnp.asarray(following)
    rewards = jnp.asarray(-cost, jnp.float32)
    values = jnp.asarray(-estimate, jnp.float32)

    def step(_: Any, key: Any, action: Any, state: Any) -> Any:
        after, ones = table[state, action], jnp.ones(len(state), jnp.float32)
        return mctx.RecurrentFnOutput(
            reward=rewards[state, action],
            discount=0.9 * ones,
            prior_logits=jnp.zeros((len(state), 4)),
            value=values[after],
        ), after

    @jax.jit
    def peer(states: Any) -> Any:
        root = mctx.RootFnOutput(prior_logits=jnp.zeros((len(states), 4)), value=values[states], embedding=states)
        found = mctx.muzero_policy((), jax.random.key(0), root, step, 1000, dirichlet_fraction=0.0, max_depth=66)
        return found.action_weights.argmax(axis=1)

    for states in (roots[:1], roots):
        mine = ours(
            lambda states=states: [
                1 + sl.mcts(system, cost, criterion, s, value=estimate, rng=0).action for s in states
            ]
        )
        compare(
            f"mcts, 1,000 simulations, {len(states)} roots",
            mine,
            "mctx",
            lambda states=states: 1 + np.asarray(peer(states)),
            2,
        )


def scene(seed: int, dim: int, count: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(seed)
    centers = np.column_stack([rng.uniform(-5, -1, count), rng.uniform(-2, 2, (count, dim - 1))])
    return centers, rng.uniform(0.25, 0.45, count), np.array([-6, *rng.uniform(-1, 1, dim - 1), *[0] * dim])


def planned(centers: Any, widths: Any, x0: Any, **options: Any) -> float:
    dim = centers.shape[1]
    system = sl.LinearSystem.from_continuous(np.eye(2 * dim, k=dim), np.eye(2 * dim)[:, dim:], 0.1)
    bumps = (
        60 * sl.gaussian(center, cov=width**2, on=range(dim), dim=2 * dim) for center, width in zip(centers, widths)
    )
    cost = sl.quadratic(0.05 * np.eye(2 * dim)) + sum(bumps)
    horizon = sl.FiniteHorizon(40, final=50 * np.eye(2 * dim))
    return sl.plan(system, cost, horizon, x0, R=0.05 * np.eye(dim), **options).cost


@partial(jax.jit, static_argnums=3)
def mppi(centers: Any, widths: Any, x0: Any, samples: int, rounds: int, deviation: float, heat: float) -> Any:
    """The best cost of annealed MPPI, with time-correlated noise and a temperature set by the spread of costs."""
    dim, lags = centers.shape[1], np.subtract.outer(np.arange(40), np.arange(40))
    colour = jnp.asarray(np.linalg.cholesky(0.9 ** abs(lags)), jnp.float32)

    def costs(controls: Any) -> Any:
        def step(state: Any, u: Any) -> Any:
            p, v = state
            bumps = 60 * jnp.exp(-((p - centers[..., None]) ** 2).sum(axis=1) / (2 * widths[:, None] ** 2)).sum(axis=0)
            return (p + 0.1 * v + 0.005 * u, v + 0.1 * u), bumps + 0.025 * (p * p + v * v + u * u).sum(axis=0)

        (p, v), paid = jax.lax.scan(step, tuple(jnp.tile(x0[:, None], samples).reshape(2, dim, -1)), controls)
        return paid.sum(axis=0) + 25 * (p * p + v * v).sum(axis=0)

    def one_round(i: Any, state: Any) -> Any:
        mean, best = state
        noise = jnp.tensordot(colour, jax.random.normal(jax.random.key(i), (40, dim, samples)), 1).at[..., 0].set(0)
        tried = mean[..., None] + deviation * 0.02 ** (i / rounds) * noise
        found = costs(tried)
        weights = jax.nn.softmax((found.min() - found) / (heat * (jnp.median(found) - found.min())))
        return tried @ weights, jnp.minimum(best, found.min())

    return jax.lax.fori_loop(0, rounds, one_round, (jnp.zeros((40, dim)), jnp.inf))[1]


def multistart(dim: int, count: int, starts: int) -> Callable[..., float]:
    """The least cost that fatrop finds for a scene, from paths bent at random."""
    x, u, obstacles = casadi.SX.sym("x", 2 * dim), casadi.SX.sym("u", dim), casadi.SX.sym("obstacles", dim + 1, count)
    distances = casadi.sum1((casadi.repmat(x[:dim], 1, count) - obstacles[:dim, :]) ** 2)
    bumps = 60 * casadi.sum2(casadi.exp(-distances / (2 * obstacles[dim, :] ** 2)))
    following = casadi.vertcat(x[:dim] + 0.1 * x[dim:] + 0.005 * u, x[dim:] + 0.1 * u)
    effort = 0.025 * (casadi.sumsqr(x) + casadi.sumsqr(u))
    stage = casadi.Function("stage", [x, u, obstacles], [following, bumps + effort])
    xs = [casadi.SX.sym(f"x{t}", 2 * dim) for t in range(41)]
    us = [casadi.SX.sym(f"u{t}", dim) for t in range(40)]
    stages = [stage(xs[t], us[t], obstacles) for t in range(40)]
    gaps = [xs[t + 1] - stages[t][0] for t in range(40)]
    program = {
        "x": casadi.vertcat(*(part for pair in zip(xs, us) for part in pair), xs[-1]),
        "p": casadi.vertcat(x, casadi.vec(obstacles)),
        "f": sum(cost for _, cost in stages) + 25 * casadi.sumsqr(xs[-1]),
        "g": casadi.vertcat(gaps[0], xs[0] - x, *gaps[1:]),
    }
    options = {"structure_detection": "auto", "equality": [True] * 82 * dim, "fatrop": {"print_level": 0}}
    solver = casadi.nlpsol("solver", "fatrop", program, options | {"print_time": False})

    def least(centers: Any, widths: Any, x0: Any) -> float:
        share, bends = np.linspace(0, 1, 41)[:, None], np.random.default_rng(0).normal(0, 1.5, (starts, 3, dim))
        numbers, costs = np.concatenate([x0, np.column_stack([centers, widths]).ravel()]), [np.inf]
        for bend in bends:
            path = (1 - share) * x0[:dim] + np.sin(np.pi * share * [1, 2, 3]) / [1, 2, 3] @ bend
            guess = np.hstack([path, np.gradient(path, 0.1, axis=0), 0 * path]).ravel()[:-dim]
            found = solver(x0=guess, p=numbers, lbg=0, ubg=0)
            if solver.stats()["success"]:
                costs.append(float(found["f"]))
        return min(costs)

    return least


def planning(dim: int, count: int) -> None:
    """``plan`` was developed on seeds below 100. MPPI is tuned here on three scenes, and gets ten times the time."""
    scenes = [scene(seed, dim, count) for seed in range(1000, 1020)]
    ours(lambda: planned(*scene(0, dim, count)))
    mine, seconds = zip(*(once(lambda s=s: planned(*s)) for s in scenes))
    rounds = int(10 * np.mean(seconds) / measure(lambda: float(mppi(*scenes[0], 512, 20, 2.0, 0.1))).warm * 20)
    settings = min(
        itertools.product((1.0, 3.0, 8.0), (0.01, 0.05, 0.2)),
        key=lambda s: sum(float(mppi(*scene(i, dim, count), 512, rounds, *s)) for i in range(3)),
    )
    theirs = np.array([float(mppi(*s, 512, rounds, *settings)) for s in scenes])
    by_fatrop = list(itertools.starmap(multistart(dim, count, 32), scenes))
    best = np.min([mine, theirs, by_fatrop, [planned(*s, starts=600, rng=1) for s in scenes]], axis=0)
    print(
        f"plan, {dim}-D, {count} obstacles: {np.mean(seconds) * 1e3:.0f} ms a scene, mean cost {np.mean(mine):.2f}, "
        f"within 5% of the best known in {np.mean(mine <= 1.05 * best):.0%}; fatrop from 32 starts "
        f"{np.mean(by_fatrop):.2f}; MPPI in {rounds} rounds "
        f"{theirs.mean():.2f}, and plan is lower in {np.mean(mine < theirs):.0%}"
    )


def run() -> None:
    processes("dense MDP, 500 x 20", *dense(500, 20))
    processes("sparse MDP, 3000 x 8", *scattered(3000, 8, 10))
    processes("maze, 150 x 150", *maze(150))
    tree_search()
    planning(2, 12)
    planning(3, 40)
