"""iLQR, DDP and CEM."""

from functools import partial
from typing import Any

import casadi
import crocoddyl
import jax
import jax.numpy as jnp
import numpy as np
import sympy

import symlmg as sl

from .harness import compare, duration, ours

jax.config.update("jax_enable_x64", True)


def unicycle(x: Any, u: Any, lib: Any) -> Any:
    return [x[0] + 0.1 * u[0] * lib.cos(x[2]), x[1] + 0.1 * u[0] * lib.sin(x[2]), x[2] + 0.1 * u[1]]


def cart_pole(x: Any, u: Any, lib: Any) -> Any:
    sine, cosine = lib.sin(x[1]), lib.cos(x[1])
    push = (u[0] + 0.1 * sine * (0.5 * x[3] ** 2 - 9.81 * cosine)) / (1 + 0.1 * sine**2)
    speed, spin = x[2] + 0.03 * push, x[3] + 0.03 * (9.81 * sine - cosine * push) / 0.5
    return [x[0] + 0.03 * speed, x[1] + 0.03 * spin, speed, spin]


def squares(values: Any, weights: Any) -> Any:
    return sum(weight * values[i] ** 2 for i, weight in enumerate(weights)) / 2


def problem(dynamics: Any, Q: Any, R: Any, steps: int = 100) -> tuple[Any, ...]:
    x, u = sympy.symbols(f"x:{len(Q)}"), sympy.symbols(f"u:{len(R)}")
    horizon = sl.FiniteHorizon(steps, final=squares(x, [100] * len(Q)))
    return sl.NonlinearSystem(dynamics(x, u, sympy), x, u), squares(x, Q) + squares(u, R), horizon


def against_crocoddyl() -> None:
    given, x0 = problem(unicycle, [100] * 3, [1, 1]), np.array([-1.0, -1, 1])
    model = crocoddyl.ActionModelUnicycle()
    solver = crocoddyl.SolverFDDP(crocoddyl.ShootingProblem(x0, [model] * 100, model))
    controls = crocoddyl.StdVec_VectorXs()
    controls.extend([np.zeros(2)] * 100)
    states = solver.problem.rollout(controls)

    def peer() -> Any:
        solver.solve(states, controls, 100, True)
        return solver.cost

    compare("ilqr, unicycle", ours(lambda: sl.ilqr(*given, x0).cost), "crocoddyl", peer, 10, 1e-8)


def against_fatrop() -> None:
    """Each stage is a function of its own, so that the peer's code is short enough to compile under -O3."""
    Q, R, x0 = [0.03, 0.03, 0.003, 0.003], [0.003], np.array([0, np.pi, 0, 0])
    given = problem(cart_pole, Q, R)
    x, u = casadi.SX.sym("x", 4), casadi.SX.sym("u")
    stage = casadi.Function("stage", [x, u], [casadi.vertcat(*cart_pole(x, u, casadi)), squares(x, Q) + squares(u, R)])
    variables = casadi.MX.sym("variables", 504)
    pairs = casadi.reshape(variables[:500], 5, 100)
    following, costs = stage.map(100)(pairs[:4, :], pairs[4, :])
    gaps = casadi.vec(casadi.horzcat(pairs[:4, 1:], variables[500:]) - following)
    program = {
        "x": variables,
        "f": casadi.sum2(costs) + squares(variables[500:], [100] * 4),
        "g": casadi.vertcat(gaps[:4], variables[:4] - x0, gaps[4:]),
    }
    options = {
        "structure_detection": "auto",
        "equality": [True] * 404,
        "print_time": False,
        "fatrop": {"print_level": 0},
        "jit": True,
        "compiler": "shell",
        "jit_options": {"flags": ["-O3", "-march=native"]},
    }
    solver = casadi.nlpsol("solver", "fatrop", program, options)
    guess = np.tile([*x0, 0], 101)[:-1]
    for solve in (sl.ilqr, sl.ddp):
        mine = ours(lambda solve=solve: solve(*given, x0).cost)
        compare(
            f"{solve.__name__}, cart-pole", mine, "CasADi, fatrop", lambda: solver(x0=guess, lbg=0, ubg=0)["f"], 5, 1e-7
        )


@partial(jax.jit, static_argnums=1)
def jax_cem(key: Any, steps: int) -> Any:
    """The same algorithm: 512 samples, the best tenth, 100 rounds, and windows of one pool of normal numbers."""
    pool_key, key = jax.random.split(key)
    pool = jax.random.normal(pool_key, (16_384,))
    windows = jax.vmap(lambda start: jax.lax.dynamic_slice(pool, (start,), (512,)))

    def costs(controls: Any) -> Any:
        def step(x: Any, u: Any) -> Any:
            return jnp.stack(unicycle(x, u, jnp)), 50 * (x * x).sum(axis=0) + (u * u).sum(axis=0) / 2

        last, paid = jax.lax.scan(step, jnp.tile(jnp.array([[-1.0], [-1], [1]]), controls.shape[-1]), controls)
        return paid.sum(axis=0) + 50 * (last * last).sum(axis=0)

    def one_round(state: Any, starts: Any) -> Any:
        mean, spread = state
        tried = mean + spread * windows(starts).reshape(steps, 2, 512)
        least, order = jax.lax.top_k(-costs(tried), 51)
        gaps = tried[..., order] - mean
        return (mean + gaps.mean(-1, keepdims=True), jnp.sqrt((gaps**2).mean(-1, keepdims=True))), -least[0]

    starts = jax.random.randint(key, (100, 2 * steps), 0, len(pool) - 512)
    _, least = jax.lax.scan(one_round, (jnp.zeros((steps, 2, 1)), jnp.ones((steps, 2, 1))), starts)
    return least.min()


def against_jax_cem() -> None:
    given = problem(unicycle, [100] * 3, [1, 1], 20)
    compare(
        "cem, unicycle, T=20",
        ours(lambda: sl.cem(*given, [-1, -1, 1], rng=0).cost),
        "JAX, jitted",
        lambda: float(jax_cem(jax.random.key(0), 20)),
        2,
        1e-2,
    )


def quadrotor(method: str) -> None:
    x, u = sympy.symbols("x:12"), sympy.symbols("u:4")
    (sr, sp, sy), (cr, cp, cy), (p, q, r) = map(sympy.sin, x[3:6]), map(sympy.cos, x[3:6]), x[9:]
    lift, turn = 9.81 + u[0], q * sr + r * cr
    rate = [*x[6:9], p + turn * sp / cp, q * cr - r * sr, turn / cp]
    rate += [lift * (cr * sp * cy + sr * sy), lift * (cr * sp * sy - sr * cy), lift * cr * cp - 9.81]
    rate += [u[1] - 0.8 * q * r, u[2] + 0.8 * p * r, u[3]]
    system = sl.NonlinearSystem.from_continuous(rate, x, u, 0.05, method=method)
    given = (system, squares(x, [1] * 12) + squares(u, [0.1] * 4), sl.FiniteHorizon(100, final=squares(x, [100] * 12)))
    mine = ours(lambda: sl.ilqr(*given, [2, -1, 1] + [0] * 9))
    print(
        f"ilqr, 12-state quadrotor, {method}: first call {duration(mine.first)}, then {duration(mine.warm)} for "
        f"{mine.answer.iterations} iterations"
    )


def run() -> None:
    against_crocoddyl()
    against_fatrop()
    against_jax_cem()
    quadrotor("euler")
    quadrotor("rk4")
