"""Each public call at a small, a usual and a ten times larger size: the first, second and warm calls, and memory.

Each runs in a fresh process with an empty kernel cache, so the first small call includes imports, and the first
large one any compiling. Names on the command line select calls.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

import symlmg as sl

from .harness import duration, measure, once, ours

Call = Callable[[], Any]
RNG = np.random.default_rng(7)
I2, I4, START = np.eye(2), np.eye(4), [-3, 0.3, 0, 0]


def drone() -> Any:
    noise = np.diag([0, 0, 0.05, 0.05])
    return sl.LinearSystem.from_continuous(np.eye(4, k=2), I4[:, 2:], 0.1, noise=noise, C=I4[:2], sensor_noise=I2)


def bumps(count: int, dim: int = 4) -> Any:
    return sum(sl.gaussian(RNG.uniform(-3, 3, 2), cov=0.3, on=[0, 1], dim=dim) for _ in range(count))


def game(steps: int = 30) -> Any:
    return sl.solve_lmg(drone(), bumps(5), sl.FiniteHorizon(steps, final=sl.quadratic(I4)))


def plane(size: int) -> Any:
    side = int(size**0.5)
    return sl.Grid(sl.LinearSystem(0.9 * I2, [0, 0.3], noise=0.02 * I2), [(-3, 3, side)] * 2, [-1, 0, 1])


def process(size: int) -> tuple[Any, Any]:
    from scipy import sparse

    moves = [
        sparse.csr_array(
            (np.full(4 * size, 0.25), RNG.integers(size, size=4 * size), np.arange(0, 4 * size + 1, 4)), (size, size)
        )
        for _ in range(3)
    ]
    return sl.FiniteSystem(moves), RNG.random((size, 3))


def swing(planner: str, steps: int) -> Call:
    import sympy

    angle, rate, u = sympy.symbols("angle rate u")
    system = sl.NonlinearSystem.from_continuous([rate, sympy.sin(angle) + u], [angle, rate], [u], 3 / steps)
    return partial(
        getattr(sl, planner), system, u**2 / steps, sl.FiniteHorizon(steps, final=angle**2 + rate**2), [2, 0]
    )


def fit(trials: int) -> Call:
    system = sl.LinearSystem(0.9, 0.5)
    policy = sl.solve_lmg(system, sl.quadratic(1), sl.Discounted(0.9)).policy
    return partial(sl.fit_cost, system, sl.simulate(system, policy, 2, 20, rollouts=trials, sample=True, rng=0).states)


def function(points: int) -> Call:
    import sympy

    x, y = sympy.symbols("x y")
    return partial(sl.lambdify([x, y], sympy.sin(x) * sympy.exp(-(y**2)) + x**3), *RNG.random((2, points)))


def estimate(name: str, steps: int) -> Call:
    prior = {} if name == "information_filter" else {"mean": START, "cov": I4}
    return partial(getattr(sl, name), drone(), RNG.normal(size=(steps, 2)), **prior)


def online(steps: int) -> Call:
    system, readings = drone(), RNG.normal(size=(steps, 2))
    prior = sl.kalman_belief(system, mean=START, cov=I4)
    return lambda: reduce(lambda belief, y: belief.update(y).predict(), readings, prior)


def observed(n: int) -> Any:
    return sl.LinearSystem(stable(n), np.eye(n), noise=np.eye(n), C=np.eye(n), sensor_noise=np.eye(n))


def in_symbols(task: str, terms: int) -> Call:
    import sympy

    a, x = sympy.symbols("a x", positive=True)

    def formula() -> Any:
        return sum(sl.gaussian(i, cov=a) for i in range(terms))

    def cold(call: Call) -> Any:
        sympy.core.cache.clear_cache()
        return call()

    expr = sum(sympy.exp(-((x - i) ** 2) / a) for i in range(terms))
    calls: dict[str, Call] = {
        "from_sympy": lambda: sl.GaussPoly.from_sympy(expr, x).term_count,
        "to_sympy": lambda: formula().to_sympy(),
        "diff": lambda: formula().diff(a).term_count,
        "lambdify": lambda: formula().lambdify([a])(0.5, 2.0),
        "same_function": lambda: sl.testing.same_function(formula(), formula()),
    }
    return partial(cold, calls[task])


def drawn(terms: int) -> Call:
    from matplotlib.figure import Figure

    return lambda: sl.plot.value(bumps(terms, 2), [(-3, 3)] * 2, ax=Figure().subplots())


def car() -> Any:
    import sympy

    state = x, y, heading, speed = sympy.symbols("x y heading speed")
    push, turn = sympy.symbols("push turn")
    rate = [speed * sympy.cos(heading), speed * sympy.sin(heading), turn, push]
    sensors = {"sensors": [sympy.sqrt(x**2 + (y - 5) ** 2), sympy.atan2(y - 5, x)], "sensor_noise": 1e-3}
    return sl.NonlinearSystem.from_continuous(rate, state, [push, turn], 0.1, method="euler", noise=2e-3, **sensors)


def track(name: str, steps: int) -> Call:
    system, controls = car(), np.zeros((steps, 2))
    y = system.readings(np.tile(START, (steps, 1)), rng=0)
    if name != "kalman_belief":
        return partial(getattr(sl, name), system, y, mean=START, cov=0.01, controls=controls)
    prior = sl.kalman_belief(system, mean=START, cov=0.01)
    return lambda: reduce(lambda belief, reading: belief.update(reading).predict(controls[0]), y, prior)


def posts(count: int) -> list[Any]:
    corners = RNG.uniform(-2, 2, (count, 2))
    return [sl.box(corner, corner + 0.5 / count**0.5, on=[0, 1], dim=4) for corner in corners]


def drive(planner: str, steps: int, obstacles: int = 0) -> Call:
    system = car()
    goal = sl.FiniteHorizon(steps, final=10 * sl.quadratic(I4, center=[3, 0, 0, 0]))
    options = {"R": I2 / 5, "limits": (-3, 3)}
    if obstacles:
        return partial(sl.plan, system, 0, goal, START, avoid=posts(obstacles), risk=0.01, **options)
    options["constraints"] = [abs(system.x[3]) <= 0.8]
    if planner == "ilqr":
        return partial(sl.ilqr, system, 0, goal, START, **options)
    return partial(sl.mpc(system, 0, goal, **options), START)


def local_level(steps: int) -> Call:
    import sympy

    q, r = sympy.symbols("q r", positive=True)
    y = RNG.normal(size=steps).cumsum() + RNG.normal(size=steps)
    return partial(sl.fit_system, sl.LinearSystem(1, noise=q, C=1, sensor_noise=r), y, mean=0, cov=np.inf)


def star(corners: int) -> Call:
    turns = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    outline = (2 + np.arange(corners) % 2)[:, None] * np.column_stack([np.cos(turns), np.sin(turns)])
    return lambda: sl.polygon(outline).expect([1, 0], [[1, 0.5], [0.5, 2]])


def any_horizon(solver: str, n: int) -> Call:
    import sympy

    T, poles = sympy.Symbol("T", integer=True, positive=True), sympy.symbols(f"a:{n}", positive=True)
    system, eye = sl.LinearSystem(sympy.diag(*poles), sympy.eye(n)), sympy.eye(n)
    if solver == "lqr":
        return lambda: sl.lqr(system, eye, eye, sl.FiniteHorizon(T)).K[0]
    return lambda: sl.solve_lmg(system, sl.quadratic(eye), sl.FiniteHorizon(T)).value[0].to_sympy()


def any_size(steps: int) -> Call:
    import sympy

    n = sympy.Symbol("n", integer=True, positive=True)
    A, B, Q = sympy.MatrixSymbol("A", n, n), sympy.MatrixSymbol("B", n, n), sl.positive_definite("Q", n)
    return lambda: sl.latex(sl.lqr(sl.LinearSystem(A, B), Q, 1, sl.FiniteHorizon(steps)))


def stable(n: int) -> Any:
    return RNG.normal(size=(n, n)) / (2 * n**0.5)


def states(count: int) -> Any:
    return RNG.uniform(-3, 3, (count, 4))


#: For each call: what its size counts, the small and the usual size, and how to prepare it.
CALLS: dict[str, tuple[str, int, int, Callable[[int], Call]]] = {
    "gaussian, +": ("terms", 2, 100, lambda n: lambda: bumps(n).term_count),
    "expect": ("terms", 2, 100, lambda n: partial(bumps(n).expect, START, I4)),
    "integrate": ("terms", 2, 100, lambda n: bumps(n, 2).integrate),
    "propagate": ("terms", 2, 100, lambda n: partial(lambda f: f.propagate(I4, START, I4).term_count, bumps(n))),
    "from_sympy": ("terms", 2, 10, partial(in_symbols, "from_sympy")),
    "to_sympy": ("terms", 2, 10, partial(in_symbols, "to_sympy")),
    "diff": ("terms", 2, 10, partial(in_symbols, "diff")),
    "GaussPoly.lambdify": ("terms", 2, 10, partial(in_symbols, "lambdify")),
    "from_continuous": ("states", 2, 20, lambda n: partial(sl.LinearSystem.from_continuous, stable(n), np.eye(n), 0.1)),
    "solve_lmg": ("steps", 5, 200, lambda n: partial(game, n)),
    "solve_lmg, discounted": ("terms", 1, 10, lambda n: partial(sl.solve_lmg, drone(), bumps(n), sl.Discounted(0.9))),
    "value": ("points", 1, 50_000, lambda n: partial(game().value[0], states(n))),
    "hessian": ("points", 1, 10_000, lambda n: partial(game().value[0].hessian, states(n))),
    "policy": ("states", 1, 300, lambda n: partial(game().policy, states(n), 0)),
    "policy.mean": ("states", 1, 10, lambda n: partial(game().policy.mean, states(n), 0)),
    "policy.sample": ("states", 1, 300, lambda n: partial(game().policy.sample, states(n), 0, rng=0)),
    "check": ("steps", 2, 10, lambda n: partial(sl.check, game(n))),
    "simulate": ("rollouts", 1, 10, lambda n: partial(sl.simulate, drone(), game().policy, START, 30, rollouts=n)),
    "prune": ("steps", 5, 100, lambda n: partial(sl.prune, game(n).value[0], 0.01)),
    "export": ("steps", 5, 100, lambda n: partial(sl.export, game(n).policy, "steer.c")),
    "latex": ("terms", 1, 10, lambda n: partial(sl.latex, bumps(n))),
    "lambdify": ("points", 1, 100_000, function),
    "fit_cost": ("trials", 10, 20, fit),
    "dare": ("states", 2, 20, lambda n: partial(sl.dare, stable(n), np.eye(n), np.eye(n), np.eye(n))),
    "dlyap": ("states", 2, 20, lambda n: partial(sl.dlyap, stable(n), np.eye(n))),
    "riccati_formula": ("states", 2, 20, lambda n: partial(sl.riccati_formula, n, n)),
    "lqr": ("steps", 5, 1000, lambda n: partial(sl.lqr, drone(), I4, I2, sl.FiniteHorizon(n))),
    "lq_game": ("steps", 5, 1000, lambda n: partial(sl.lq_game, drone(), I4, I2, sl.FiniteHorizon(n), D=I4, gamma=99)),
    "smallest_gamma": (
        "steps",
        5,
        100,
        lambda n: partial(sl.smallest_gamma, drone(), I4, I2, sl.FiniteHorizon(n), D=I4),
    ),
    "lqg": (
        "steps",
        5,
        1000,
        lambda n: lambda: sl.lqg(drone(), I4, I2, sl.FiniteHorizon(n), cov=I4).expected_cost(START),
    ),
    "kalman_filter": ("steps", 5, 10_000, partial(estimate, "kalman_filter")),
    "kalman_smoother": ("steps", 5, 10_000, partial(estimate, "kalman_smoother")),
    "information_filter": ("steps", 5, 1000, partial(estimate, "information_filter")),
    "kalman_belief": ("steps", 5, 100, online),
    "steady_kalman": ("states", 2, 20, lambda n: partial(sl.steady_kalman, observed(n))),
    "kalman_dual": ("states", 2, 20, lambda n: partial(sl.kalman_dual, observed(n))),
    "resampled": ("rows", 5, 10_000, lambda n: partial(sl.resampled, RNG.permutation(n), RNG.random(n), 0.5)),
    "solve_lmg, grid": ("nodes", 100, 4000, lambda n: lambda: sl.solve_lmg(plane(n), bumps(3, 2), sl.Discounted(0.95))),
    "solve_lmdp": ("nodes", 100, 1000, lambda n: lambda: sl.solve_lmdp(plane(n), bumps(3, 2), sl.Discounted(0.95))),
    "solve_mdp": ("states", 10, 10_000, lambda n: partial(sl.solve_mdp, *process(n), sl.Discounted(0.95))),
    "fitted_value_iteration": (
        "states",
        10,
        1000,
        lambda n: partial(sl.fitted_value_iteration, *process(n), sl.Discounted(0.9), np.eye(5)[np.arange(n) % 5]),
    ),
    "mcts": ("simulations", 10, 1000, lambda n: partial(sl.mcts, *process(100), sl.Discounted(0.9), 0, simulations=n)),
    "evaluate_policy": (
        "episodes",
        10,
        1000,
        lambda n: partial(sl.evaluate_policy, *process(100), sl.Discounted(0.9), [0] * 100, 0, episodes=n),
    ),
    "ilqr": ("steps", 10, 100, partial(swing, "ilqr")),
    "ddp": ("steps", 10, 100, partial(swing, "ddp")),
    "cem": ("steps", 5, 20, partial(swing, "cem")),
    "plan": (
        "obstacles",
        1,
        10,
        lambda n: partial(sl.plan, drone(), bumps(n), sl.FiniteHorizon(30, final=I4), START, R=I2),
    ),
    "polygon": ("corners", 4, 20, star),
    "box": ("means", 1, 10_000, lambda n: partial(sl.box([0, 0], [1, 2]).expect, states(n)[:, :2], I2 + 0.5)),
    "moments": ("means", 1, 10_000, lambda n: partial(car().moments, states(n), I4, [0, 0])),
    "linearize": ("steps", 1, 1000, lambda n: partial(car().linearize, states(n), [0, 0])),
    "kalman_filter, nonlinear": ("steps", 5, 10_000, partial(track, "kalman_filter")),
    "kalman_smoother, nonlinear": ("steps", 5, 10_000, partial(track, "kalman_smoother")),
    "kalman_belief, nonlinear": ("steps", 5, 100, partial(track, "kalman_belief")),
    "fit_system": ("steps", 30, 10_000, local_level),
    "time_steps": ("stamps", 5, 100_000, lambda n: partial(sl.time_steps, np.arange(n).astype("datetime64[s]"))),
    "care": ("states", 2, 20, lambda n: partial(sl.care, stable(n), np.eye(n), np.eye(n), np.eye(n))),
    "lyap": ("states", 2, 20, lambda n: partial(sl.lyap, stable(n) - np.eye(n), np.eye(n))),
    "kalman_bucy": ("states", 2, 20, lambda n: partial(sl.kalman_bucy, stable(n), np.eye(n), noise=1, sensor_noise=1)),
    "lqr, any horizon": ("states", 1, 2, partial(any_horizon, "lqr")),
    "solve_lmg, any horizon": ("states", 1, 2, partial(any_horizon, "solve_lmg")),
    "lqr, any size": ("steps", 1, 10, any_size),
    "ilqr, constrained": ("steps", 10, 100, partial(drive, "ilqr")),
    "mpc, one step": ("steps", 10, 100, partial(drive, "mpc")),
    "plan, with a risk": ("obstacles", 1, 3, partial(drive, "plan", 50)),
    "sweep": ("values", 2, 100, lambda n: partial(sl.sweep, lambda r: sl.dare(1, 1, 1, r), range(1, n + 1))),
    "plot.value": ("terms", 2, 100, drawn),
    "same_function": ("terms", 2, 10, partial(in_symbols, "same_function")),
    "verify_game": ("steps", 2, 10, lambda n: partial(sl.testing.verify_game, game(n))),
    "verify_lq": ("steps", 2, 5, lambda n: partial(sl.testing.verify_lq, drone(), I4, I2, steps=n)),
}


def time_one(name: str) -> None:
    unit, small, usual, prepare = CALLS[name]
    rows = []
    for size in (small, usual, 10 * usual):
        call = prepare(size)
        rows.append((size, call, once(call)[1], once(call)[1]))
    peak = ours(call).peak
    cells = [
        f"{size:,}: {' / '.join(map(duration, (first, second, measure(call, warm_up=0.1, seconds=0.1).warm)))}"
        for size, call, first, second in rows
    ]
    print(f"| `{name}` | {unit} | {' | '.join(cells)} | {peak / 1e6:.1f} |", flush=True)


def run() -> None:
    for name in CALLS:
        with tempfile.TemporaryDirectory() as folder:
            settings = os.environ | {"SYMLMG_CACHE": folder, "PYTHONPATH": os.getcwd()}
            subprocess.run([sys.executable, "-m", __name__, name], env=settings, cwd=folder, check=True)


if __name__ == "__main__":
    for chosen in sys.argv[1:]:
        time_one(chosen)
