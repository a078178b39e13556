"""Waits: the first call of a fresh process and the longest after it, on an empty kernel cache and then a filled one."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import symlmg as sl

from .harness import duration, once
from .interfaces import CALLS, I2, I4, RNG, START, Call, drone

#: By how many seconds a call after the first may exceed a warm one.
TARGETS = {"empty": 0.5, "filled": 0.05}
#: How long the loop runs.
SECONDS = {"empty": 4, "filled": 1.5}
#: Calls of ``interfaces``, and their sizes.
LOOPED = {
    "ilqr": 100,
    "ddp": 100,
    "cem": 20,
    "plan": 5,
    "simulate": 1,
    "lqg": 100,
    "kalman_belief": 5,
    "lqr": 1000,
    "dare": 4,
    "kalman_filter": 1000,
    "kalman_smoother": 1000,
    "information_filter": 1000,
    "value": 1000,
    "hessian": 100,
    "policy": 1,
    "policy.mean": 1,
    "policy.sample": 1,
    "lambdify": 1000,
    "mcts": 100,
    "solve_mdp": 1000,
    "solve_lmg, grid": 1000,
}


def dense_ilqr(n: int) -> Call:
    import sympy

    x, u = sympy.symbols(f"x:{n}"), sympy.symbols(f"u:{n // 4}")
    A, B = RNG.normal(size=(n, n)) / (10 * n**0.5), RNG.normal(size=(n, len(u))) / 10
    system = sl.NonlinearSystem(x + A @ [sympy.sin(v) for v in x] + B @ u, x, u)
    squares = sum(v**2 for v in x)
    return partial(sl.ilqr, system, squares + sum(v**2 for v in u), sl.FiniteHorizon(50, final=squares), np.ones(n))


def jacobian(n: int) -> Call:
    import sympy

    x = sympy.symbols(f"x:{n}")
    chain = sympy.Matrix([sympy.sin(x[i - 1] - x[i]) * x[(i + 1) % n] for i in range(n)])
    return partial(sl.lambdify(x, chain.jacobian(x)), *RNG.random((n, 100)))


def regulated(steps: int) -> Call:
    policy = sl.lqr(drone(), I4, I2, sl.AverageCost()).policy
    return partial(sl.simulate, drone(), policy, START, steps, rng=0)


JOBS: dict[str, Callable[[], Call]] = {name: partial(CALLS[name][3], size) for name, size in LOOPED.items()} | {
    "ilqr, 40 dense states": partial(dense_ilqr, 40),
    "lqr, 5 steps": partial(CALLS["lqr"][3], 5),
    "kalman_filter, 5 steps": partial(CALLS["kalman_filter"][3], 5),
    "simulate, affine feedback": partial(regulated, 100),
    "lambdify, 70 x 70 Jacobian": partial(jacobian, 70),
}


def time_one(name: str, cache: str) -> None:
    call = JOBS[name]()
    first = once(call)[1]
    waits, start = [], time.perf_counter()
    while time.perf_counter() < start + SECONDS[cache]:
        waits.append(once(call)[1])
    warm = float(np.median(waits[-5:]))
    after_a_second = np.median(waits[np.searchsorted(np.cumsum(waits[:-1]), 1) :][:5])
    verdict = "met" if max(waits) - warm <= TARGETS[cache] else "MISSED"
    print(
        f"{name:<28} {cache:<6} cache: first {duration(first):>8}, after a second {duration(after_a_second):>8}, "
        f"at the end {duration(warm):>8}, longest {duration(max(waits)):>8} {verdict}",
        flush=True,
    )


def run(names: tuple[str, ...] = tuple(JOBS)) -> None:
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for cache in TARGETS:
                command = [sys.executable, "-c", f"import sys, {__name__} as this; this.time_one(*sys.argv[1:])"]
                subprocess.run([*command, name, cache], env=os.environ | {"SYMLMG_CACHE": folder}, check=True)
