"""From a CSV of positions with gaps: smooth, fit a cost, and replay the fitted controller on held-out trials."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import symlmg as sl

h, steps = 0.02, 60
plant = sl.LinearSystem.from_continuous([[0, 1], [0, 0]], [0, 1], h)


def generate(path):
    """Generated data, not measurements: noisy reaches to the origin, with a tenth of the rows lost."""
    rng = np.random.default_rng(0)
    starts = np.column_stack([rng.uniform(-1.5, 1.5, 50), np.zeros(50)])
    runs = sl.simulate(plant, sl.GaussianPolicy(2.7**2, K=[30, 9]), starts, steps, sample=True, rng=rng)
    time, trial = np.indices((steps + 1, 50)).reshape(2, -1)
    position = runs.states[..., 0].ravel() + rng.normal(0, 2e-4, len(time))
    rows = pd.DataFrame({"trial": trial, "time": h * time, "position": position})
    rows.sample(frac=0.9, random_state=0).to_csv(path, index=False)
    return path


recorded = pd.read_csv(sys.argv[1] if sys.argv[1:] else generate("generated_trials.csv"))

# For smoothing, the unknown accelerations are noise that enters where the control does.
observed = sl.LinearSystem(plant.A, noise=10**2 * plant.B @ plant.B.T, C=[1, 0], sensor_noise=2e-4**2)
trials = []
for _, rows in recorded.groupby("trial"):
    positions = sl.resampled(rows["time"], rows["position"], h)
    trials.append(sl.kalman_smoother(observed, positions, mean=[0, 0], cov=1e12 * np.eye(2)).mean)
training, held_out = trials[:-10], trials[-10:]

position, speed = sl.coordinates(2)
fit = sl.fit_cost(plant, training, features=[position * speed, speed**2], passive=sl.GaussianPolicy(3**2))
print(fit, "\nfitted gain:", fit.policy.K)

errors = {"fitted": [], "passive": []}
for trial in held_out:
    for name, policy in {"fitted": fit.policy, "passive": lambda x, t: 0}.items():
        replay = sl.simulate(plant, policy, trial[0], len(trial) - 1).states
        errors[name].extend(replay[:, 0] - trial[:, 0])
    sl.plot.trajectories(trial, on=[0], color="0.6")
    sl.plot.trajectories(sl.simulate(plant, fit.policy, trial[0], len(trial) - 1), on=[0], linestyle="--")
source = "recorded" if sys.argv[1:] else "generated"
plt.gca().set(title=f"held-out {source} trials, and the fitted controller (dashed)", ylabel="position")
plt.savefig("learn_from_recordings.png", dpi=100)
report = ", ".join(f"{name} {np.sqrt(np.mean(np.square(e))):.3f}" for name, e in errors.items())
print(f"position error on held-out trials: {report}")
