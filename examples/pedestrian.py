"""A car goes through a doorway and past a pedestrian whose pace is uncertain, with under 1% of collisions."""

import matplotlib.pyplot as plt
import numpy as np
import sympy

import symlmg as sl

x, y, heading, speed, push, steer = sympy.symbols("x y heading speed push steer")
dt, steps, start = 0.05, 100, [-3, -0.8, 0, 0.5]
car = sl.NonlinearSystem.from_continuous(
    [speed * sympy.cos(heading), speed * sympy.sin(heading), speed * sympy.tan(steer) / 0.5, push],
    [x, y, heading, speed],
    [push, steer],
    dt,
    noise=np.diag([0.002, 0.002, 0.02, 0.02]),
)
plane = {"on": [0, 1], "dim": 4}
walls = [sl.box([-0.52, -2.5], [-0.48, 0.25], **plane), sl.box([-0.52, 0.75], [-0.48, 2.5], **plane)]

# The pedestrian walks up the room. The doubt about the place grows, as it does when the pace is not known.
place, doubt = sympy.symbols("place doubt", real=True)
pedestrian = sl.box([0.95, place - 0.25], [1.45, place + 0.25], softness=doubt, **plane)
times = dt * np.arange(steps + 1)
walk = {place: -1.6 + 0.6 * times, doubt: 0.03 + 0.03 * times}

horizon = sl.FiniteHorizon(steps, final=20 * ((x - 3) ** 2 + y**2) + 2 * speed**2)
options = {"R": np.diag([0.1, 0.3]), "limits": ([-3, -0.6], [3, 0.6])}
route = sl.plan(car, 0, horizon, start, avoid=[*walls, pedestrian], risk=0.01, parameters=walk, **options)
print(f"cost {route.cost:.2f}, risk {route.risk:.2%}, and below {route.risk_bound:.2%} with 99.9% confidence")

# A check of our own, on fresh runs: each step is cut into twenty, and each run has its own pedestrian.
runs, rng = sl.simulate(car, route, start, steps, rollouts=10_000, rng=1).states[..., :2], np.random.default_rng(2)
centers = np.column_stack([np.full(steps + 1, 1.2), walk[place]])
people = centers[:, None] + walk[doubt][:, None, None] * rng.standard_normal((10_000, 2))
collided = np.zeros(10_000, bool)
for share in np.linspace(0, 1, 21):
    at, other = (path[:-1] + share * np.diff(path, axis=0) for path in (runs, people))
    in_wall = (abs(at[..., 0] + 0.5) < 0.02) & (abs(at[..., 1] - 0.5) > 0.25)
    collided |= (in_wall | (abs(at - other) < 0.25).all(axis=-1)).any(axis=0)
print(f"{collided.mean():.2%} of {len(collided):,} fresh runs collide")

figure, ax = plt.subplots(figsize=(9, 5.2), layout="constrained")
sl.plot.trajectories(runs[:, :60], ax=ax, color="0.6", linewidth=0.3, label="sampled runs")
sl.plot.ellipses(route, deviations=3, every=4, ax=ax, label="three deviations")
sl.plot.regions(walls, ax=ax, label="walls")
nearest = np.linalg.norm(route.states[:, :2] - centers, axis=1).argmin()
for t in np.arange(nearest % 20, steps + 1, 20):
    shown = pedestrian.subs({place: walk[place][t], doubt: 0})
    look = {"alpha": 0.9, "label": "pedestrian, at the nearest"} if t == nearest else {"alpha": 0.2}
    sl.plot.regions(shown, ax=ax, color="C1", **look)
    ax.annotate(f"{times[t]:.1f} s", centers[t], ha="center", va="center", fontsize=8)
ax.plot(*route.states[nearest, :2], "o", color="C3", label="car, at that time")
ax.set(aspect="equal", xlabel="x (m)", ylabel="y (m)", ylim=(-1.9, 1.9), title=f"risk {route.risk:.2%}")
ax.legend(loc="upper left")
figure.savefig("pedestrian.png", dpi=100)
