"""A 12-state quadrotor, linearised at hover, flies through 100 obstacles in gusts."""

import matplotlib.pyplot as plt
import numpy as np

import symlmg as sl

# Position, attitude, velocity and body rates. The controls are extra thrust and three torques.
A, B = np.eye(12, k=6), np.eye(12)[:, 8:]
A[6, 4], A[7, 3] = 9.81, -9.81
system = sl.LinearSystem.from_continuous(A, B, 0.1, noise=np.diag([0] * 6 + [0.005] * 3 + [0] * 3))

rng = np.random.default_rng(0)
centers = rng.uniform([-9, -3, -3], [-1, 3, 3], (100, 3))
obstacles = 60 * sum(sl.gaussian(center, cov=0.3**2, on=[0, 1, 2], dim=12) for center in centers)
cost = obstacles + sl.quadratic(np.diag([0.02] * 3 + [1] * 3 + [0.02] * 6))
final, R, start = sl.quadratic(50 * np.eye(12)), 0.05 * np.eye(4), -10 * np.eye(12)[0]

result = sl.plan(system, cost, sl.FiniteHorizon(50, final=final), start, R=R)
runs = sl.simulate(system, result.policy, start, 50, rollouts=4000, cost=cost, R=R, rng=0)
simulated = runs.cost + final(runs.states[-1])
nearest = np.linalg.norm(result.states[:, None, :3] - centers, axis=-1).min(axis=0)
print(f"exact expected cost {result.cost:.2f}, simulated {simulated.mean():.2f} +- {simulated.std() / 4000**0.5:.2f}")
print(f"nearest obstacle {nearest.min():.2f}, final distance {np.linalg.norm(result.states[-1, :3]):.3f}")

figure, panels = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
for panel, axis in zip(panels, (1, 2)):
    for center, distance in zip(centers, nearest):
        panel.add_patch(plt.Circle(center[[0, axis]], 0.3, color="C0", alpha=0.7 if distance < 1.3 else 0.1))
    sl.plot.trajectories(runs.states[:, :30], on=[0, axis], ax=panel, linewidth=0.4).set(aspect="equal")
figure.suptitle("From above and from the side; obstacles near the path are dark")
figure.savefig("forest.png", dpi=100)
