"""Fit a cost to generated reaching movements, and see whether the fitted controller obeys Fitts' law."""

import matplotlib.pyplot as plt
import numpy as np

import symlmg as sl

h, rng = 0.01, np.random.default_rng(0)
system = sl.LinearSystem.from_continuous([[0, 1], [0, 0]], [0, 1], h)
distances = np.geomspace(2, 16, 15)
difficulty = np.log2(2 * distances)

movements, controls = [], []
for distance, duration in zip(distances, 0.1 * difficulty):
    r = np.minimum(np.arange(0, duration + 0.1, h) / duration, 1)  # Minimum jerk, and then rest.
    speed = distance * 30 * (r**2 - 2 * r**3 + r**4) / duration
    movements.append(np.column_stack([distance * (10 * r**3 - 15 * r**4 + 6 * r**5 - 1), speed]))
    controls.append(np.diff(speed) / h + rng.normal(0, 10, len(r) - 1))

fit = sl.fit_cost(system, movements, controls=controls, features=20, passive=sl.GaussianPolicy(300**2), rng=rng)
print(f"held-out log-likelihood {fit.held_out_log_likelihood:.2f}, passive {fit.passive_log_likelihood:.2f}")

starts = np.column_stack([-distances, np.zeros(15)])
paths = sl.simulate(system, fit.policy, starts, 100, rollouts=4, sample=True, rng=rng).states
arrived = (abs(paths[..., 0]) < 0.5) & (abs(paths[..., 1]) < 1)
ended = arrived.any(axis=0)
times, difficulties = h * arrived.argmax(axis=0)[ended], np.tile(difficulty, (4, 1))[ended]
slope, intercept = np.polyfit(difficulties, times, 1)
print(f"{ended.sum()} of {ended.size} movements end; time = a + b log2(2 d) with a = {intercept:.3f}, b = {slope:.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for movement in movements:
    sl.plot.trajectories(movement, ax=left, color="0.7")
sl.plot.trajectories(paths[:, 0], ax=left).set(
    xlabel="position", ylabel="speed", title="generated data, and the fitted controller"
)
right.plot(difficulties, times, "o", difficulty, intercept + slope * difficulty, "-")
right.set(xlabel="log2(2 distance)", ylabel="movement time")
figure.savefig("fitts_law.png", dpi=100)
