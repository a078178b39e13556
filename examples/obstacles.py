"""Obstacle avoidance at three weights. Two solves serve them all, because solutions add."""

import matplotlib.pyplot as plt
import numpy as np

import symlmg as sl

h, steps = 0.1, 100
system, passive = sl.LinearSystem(np.eye(2), h * np.eye(2)), sl.GaussianPolicy(0.4 * np.eye(2))
centers = np.array([(2, 0.6), (-1.2, 1.8), (-0.6, -2)])
starts = [(4, 1), (3.8, 1.5), (-2.2, 3.6), (-2.7, 3.3), (-1.4, -3.8), (-0.8, -4)]
target = -75 * sl.gaussian([0, 0], cov=4)
obstacles = sum(sl.gaussian(center, cov=0.16) for center in centers)
reach = sl.solve_lmg(system, 0.2 * h * target, sl.FiniteHorizon(steps, final=target), passive=passive)
avoid = sl.solve_lmg(system, h * obstacles, sl.FiniteHorizon(steps), passive=passive)

figure, panels = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
for panel, weight in zip(panels, (0.5, 8, 40)):
    solution = reach + weight * avoid
    paths = sl.simulate(system, solution.policy, starts, steps).states
    nearest = np.linalg.norm(paths[..., None, :] - centers, axis=-1).min(axis=(0, 2))
    miss = np.linalg.norm(paths[-1], axis=-1).max()
    print(f"weight {weight}: nearest approach {nearest.min():.2f} to {nearest.max():.2f}, final distance {miss:.3f}")
    sl.plot.value(solution, [(-4.5, 4.5)] * 2, ax=panel)
    sl.plot.trajectories(paths, ax=panel, color="white").set(title=f"obstacle weight {weight}", aspect="equal")
    for center in centers:
        panel.add_patch(plt.Circle(center, 0.4, fill=False, color="C3"))
figure.savefig("obstacles.png", dpi=100)
