"""Derive a value function in symbols, solve an obstacle problem, evaluate it fast, and check it on a grid."""

import time

import numpy as np
import sympy

import symlmg as sl

# x+ = a x + u, with a well of depth w waiting two steps ahead.
a, w = sympy.symbols("a w", positive=True)
well = sl.FiniteHorizon(2, final=-w * sl.gaussian(0, cov=1))
print("v_0(x) =", sl.solve_lmg(sl.LinearSystem(a, 1), 0, well).value[0])

# A point in the plane heads for the origin, past three obstacles.
system = sl.LinearSystem(np.eye(2), 0.1 * np.eye(2))
target = -75 * sl.gaussian([0, 0], cov=4)
obstacles = sum(sl.gaussian(center, cov=0.16) for center in [(2, 0.6), (-1.2, 1.8), (-0.6, -2)])
solution = sl.solve_lmg(
    system,
    0.02 * target + 0.8 * obstacles,
    sl.FiniteHorizon(100, final=target),
    passive=sl.GaussianPolicy(0.4 * np.eye(2)),
)
value = solution.value[0]
print("control at (4, 1):", solution.policy([4, 1], 0))

points = np.random.default_rng(0).uniform(-4, 4, (1_000_000, 2))
for call in ("first", "second"):
    start = time.perf_counter()
    values = value(points)
    print(f"{value.term_count} terms at a million points, {call} call: {time.perf_counter() - start:.2f} s")

print(sl.check(solution))
