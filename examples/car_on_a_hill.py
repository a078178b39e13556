"""A car swings between two targets in a valley: the game beside the LMDP, and the cost that makes them agree."""

import matplotlib.pyplot as plt
import numpy as np

import symlmg as sl

h = 0.05


def car(x, u):
    position, speed = x.T
    slope = position * np.exp(-(position**2) / 2)
    cosine = 1 / np.sqrt(1 + slope**2)
    speed = speed + h * (-9.8 * slope * cosine - 0.5 * speed)
    return np.column_stack([position + h * speed * cosine, speed + h * u[:, 0]])


cost = 10 * h * (1 - sl.gaussian([-2, 1], cov=0.25) - sl.gaussian([1, -2], cov=0.25))
passive = sl.GaussianPolicy(4 / h)
grid = sl.Grid(car, [(-3, 3, 400), (-8, 8, 400)])
game = sl.solve_lmg(grid, cost, sl.AverageCost(), passive=passive)
lmdp = sl.solve_lmdp(grid, cost, sl.AverageCost(), passive=passive)
converted = sl.solve_lmg(grid, lmdp.equivalent_cost(), sl.AverageCost(), passive=passive)

figure, panels = plt.subplots(2, 3, figsize=(14, 7.5), layout="constrained")
solutions = {"game": game, "LMDP": lmdp, "game, converted cost": converted}
for (above, below), (name, solution) in zip(panels.T, solutions.items()):
    runs = sl.simulate(car, solution.policy, [0, 0], 600, rollouts=100, sample=True, cost=cost, rng=0)
    print(
        f"{name}: average cost {solution.average_cost / h:.3f}, simulated state cost "
        f"{runs.state_cost.mean() / 30:.2f} per unit time"
    )
    sl.plot.value(solution, ax=above).set_title(name)
    sl.plot.policy(solution, statistic="mean", ax=below, cmap="coolwarm")
    sl.plot.trajectories(runs.states[:, 0], ax=below, color="black", linewidth=0.5).set(xlim=(-3, 3), ylim=(-8, 8))
for panel in panels.flat:
    panel.set(xlabel="position", ylabel="speed")
print(f"correlation of the two values: {np.corrcoef(np.ravel(game.value), np.ravel(lmdp.value))[0, 1]:.2f}")
print(f"converted game against LMDP, largest gap in value: {abs(converted.value.values - lmdp.value.values).max():.0e}")
figure.savefig("car_on_a_hill.png", dpi=100)
