"""A drone passes an obstacle. Planning on exact expectations keeps more distance in wind, and costs less there."""

import matplotlib.pyplot as plt
import numpy as np

import symlmg as sl


def drone(wind):
    return sl.LinearSystem.from_continuous(np.eye(4, k=2), np.eye(4)[:, 2:], 0.1, noise=np.diag([0, 0, wind, wind]))


obstacle = 60 * sl.gaussian([-2.5, 0], cov=0.25, on=[0, 1], dim=4)
goal = -50 * sl.gaussian([0, 0], cov=1, on=[0, 1], dim=4)
horizon, start, R = sl.FiniteHorizon(40, final=goal), [-5, 0.2, 0, 0], 0.05 * np.eye(2)

calm = sl.plan(drone(0), obstacle, horizon, start, R=R)
blind = sl.ilqr(drone(0), obstacle, horizon, start, R=R, controls=calm)
aware = sl.plan(drone(0.5), obstacle, horizon, start, R=R)
print(f"calm air: ends {np.linalg.norm(calm.states[-1, :2]):.3f} from the goal; exact cost in wind {aware.cost:.2f}")

figure, panels = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
for panel, (name, result) in zip(panels, {"noise-blind iLQR": blind, "plan": aware}.items()):
    runs = sl.simulate(drone(0.5), result.policy, start, 40, rollouts=20_000, cost=obstacle, R=R, rng=0)
    cost = runs.cost + goal(runs.states[-1])
    clearance = np.linalg.norm(result.states[:, :2] - [-2.5, 0], axis=1).min()
    print(
        f"{name}: clearance {clearance:.2f}, simulated cost in wind {cost.mean():.2f} +- {cost.std() / 20_000**0.5:.2f}"
    )
    sl.plot.value(obstacle + goal, [(-5.5, 1.5), (-1.5, 3.5)], ax=panel, cmap="coolwarm")
    sl.plot.trajectories(runs.states[:, :40], ax=panel, color="0.3", linewidth=0.4)
    sl.plot.trajectories(result, ax=panel, color="black", linewidth=2).set(title=name, aspect="equal")
figure.savefig("drone.png", dpi=100)
