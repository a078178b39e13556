"""In one dimension, sampled paths ride wells of low cost and then leave for a target at the origin."""

import matplotlib.pyplot as plt
import numpy as np

import symlmg as sl

h, steps = 0.1, 50
system = sl.LinearSystem.from_continuous(-0.1, 1, h)
wells = zip((-3.1, -1.7, 0.6, 1.9, 3.3), (0.35, 0.25, 0.3, 0.4, 0.3), (5, 4, 2, 5, 4))
cost = -h * sum(depth * sl.gaussian(center, cov=width**2) for center, width, depth in wells)
horizon = sl.FiniteHorizon(steps, final=-15 * sl.gaussian(0, cov=0.25))
solution = sl.solve_lmg(system, cost, horizon, passive=sl.GaussianPolicy(1 / h))

starts = np.linspace(-4, 4, 400)
runs = sl.simulate(system, solution.policy, starts, steps, sample=True, rng=0)
print(f"state cost: controlled {runs.state_cost.mean():.1f}, passive {solution.value[0](starts).mean():.1f}")
print(f"paths that end within 1 of the origin: {(abs(runs.states[-1]) < 1).mean():.0%}")
print(sl.check(solution))

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
for t in (0, 40, 48, 50):
    sl.plot.value(solution, [(-5, 5)], t=t, ax=left, label=f"t = {t}")
left.legend()
x = np.linspace(-5, 5, 300)
image = right.pcolormesh(range(steps + 1), x, np.transpose([value(x) for value in solution.value]))
figure.colorbar(image, label="value")
sl.plot.trajectories(runs.states[:, ::25], ax=right, color="white", linewidth=0.8).set(ylim=(-5, 5))
figure.savefig("mixture.png", dpi=100)
