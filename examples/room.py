"""A room with hard walls and a doorway. The value is exact: each wall is one box, however sharp its corners are."""

import matplotlib.pyplot as plt
import numpy as np

import symlmg as sl

h, steps, goal = 0.25, 32, (2.8, 1.2)
system, passive = sl.LinearSystem(np.eye(2), h * np.eye(2)), sl.GaussianPolicy(0.25 * np.eye(2))
partition = [((-0.3, -2.5), (0.3, -0.2)), ((-0.3, 1.0), (0.3, 2.5))]
outside = 1 - sl.box((-4, -2.5), (4, 2.5))
walls = outside + sum(sl.box(low, high) for low, high in partition)
target = sl.quadratic(np.eye(2), center=goal)
solution = sl.solve_lmg(system, 10 * walls + 0.5 * target, sl.FiniteHorizon(steps, final=target), passive=passive)

starts = [(-3.3, 1.8), (-3.5, 0.5), (-3.3, -0.8), (-2.8, -1.8)]
paths = sl.simulate(system, solution.policy, starts, steps).states
print(
    f"steps in a wall: {int(walls(paths).sum())}, final distance {np.linalg.norm(paths[-1] - goal, axis=1).max():.2f}"
)
print(sl.check(solution))

figure, panel = plt.subplots(figsize=(8, 4.6), layout="constrained")
sl.plot.value(solution, [(-4.3, 4.3), (-2.8, 2.8)], ax=panel)
sl.plot.trajectories(paths, ax=panel, color="white").set(title="The value, and the most probable paths", aspect="equal")
for low, high in [((-4, -2.5), (4, 2.5)), *partition]:
    panel.add_patch(plt.Rectangle(low, *np.subtract(high, low), fill=False, color="C3"))
figure.savefig("room.png", dpi=100)
