"""A car through a doorway at 50 Hz, in gusts. Its controller plans one and a half seconds ahead at every step."""

import time

import matplotlib.pyplot as plt
import numpy as np
import sympy

import symlmg as sl

x, y, heading, speed, push, steer, goal_x, goal_y = sympy.symbols("x y heading speed push steer goal_x goal_y")
wheelbase, dt, steps = 0.3, 0.02, 200
rate = [speed * sympy.cos(heading), speed * sympy.sin(heading), speed * sympy.tan(steer) / wheelbase, push]
gusts = np.diag([0.001, 0.001, 0.01, 0.01])
car = sl.NonlinearSystem.from_continuous(rate, [x, y, heading, speed], [push, steer], dt, method="euler", noise=gusts)

# The car must stay in a funnel, whose neck is the doorway less a margin.
low, high, thickness, margin = 0.25, 0.85, 0.2, 0.1
walls = [sl.box((-thickness / 2, -1.5), (thickness / 2, low)), sl.box((-thickness / 2, high), (thickness / 2, 1.5))]
reach = (low + high) / 2 - low - margin
in_the_funnel = abs(y - (low + high) / 2) <= reach + x**2

distance = (x - goal_x) ** 2 + (y - goal_y) ** 2
controller = sl.mpc(
    car,
    distance + 0.2 * speed**2 + 0.05 * push**2 + 0.2 * steer**2,
    sl.FiniteHorizon(75, final=20 * distance),
    limits=([-3, -0.6], [3, 0.6]),
    constraints=[abs(speed) <= 1.5, in_the_funnel],
    parameters={goal_x: 2, goal_y: -0.3},
)

start, rng, waits = np.array([-2, -0.5, 0, 0]), np.random.default_rng(0), []
state = start
for _ in range(steps):
    begun = time.perf_counter()
    control = controller(state)
    waits.append(time.perf_counter() - begun)
    state = car.step(state, control, rng=rng)
print(f"a step takes {1e3 * np.median(waits):.2f} ms of its 20, and {1e3 * max(waits):.2f} ms at most")

runs = sl.simulate(car, controller, start, steps, rollouts=30, rng=1).states
touched = sum(wall(runs[..., :2]) for wall in walls).any(axis=0)
miss = np.linalg.norm(runs[-1, :, :2] - [2, -0.3], axis=1).mean()
print(f"runs that touch a wall: {touched.sum()} of 30; mean distance from the goal {miss:.2f} m")
print("wrote", *sl.export(controller, "pilot.c").files)

figure, panel = plt.subplots(figsize=(6.4, 4.6), layout="constrained")
sl.plot.trajectories(runs, ax=panel, color="C0", alpha=0.25, linewidth=0.7)
sl.plot.ellipses(runs.mean(axis=1), [np.cov(now.T) for now in runs], deviations=3, every=15, ax=panel, color="C1")
sl.plot.regions(walls, ax=panel).set(title="30 runs, and their spread at three deviations", aspect="equal")
figure.savefig("doorway.png", dpi=100)
