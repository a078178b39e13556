"""Find the lightest obstacle weight that keeps a drone clear, export it as float32 C, and fly that C. Needs ``cc``."""

import ctypes
import subprocess

import numpy as np

import symlmg as sl

# Position and velocity in a vertical plane. Thrust per unit mass fights gravity, and only position is measured.
system = sl.LinearSystem.from_continuous(
    np.eye(4, k=2),
    np.eye(4)[:, 2:],
    0.1,
    drift=[0, 0, 0, -9.81],
    noise=np.diag([0, 0, 0.02, 0.02]),
    C=np.eye(2, 4),
    sensor_noise=0.03**2 * np.eye(2),
)
center = np.array([-2.5, 0])
start = np.array([-5, 0.1, 0, 0])
steps = 40
thrust = ([-5, 0], [5, 15])
obstacle = sl.gaussian(center, cov=0.3**2, on=[0, 1], dim=4)


def controller(weight):
    horizon = sl.FiniteHorizon(steps, final=50 * np.eye(4))
    return sl.plan(system, weight * obstacle, horizon, start, R=0.05 * np.eye(2), limits=thrust, starts=8).controller


def share_clear(states):
    return (np.linalg.norm(states[..., :2] - center, axis=-1).min(axis=0) >= 0.5).mean()


low, high = 0.01, 100
while high > 1.02 * low:
    weight = (low * high) ** 0.5
    runs = sl.simulate(system, controller(weight), start, steps, rollouts=4000, rng=0)
    low, high = (low, weight) if share_clear(runs.states) >= 0.95 else (weight, high)
print(f"smallest weight that keeps 0.5 m in 95% of runs: {high:.3f}")

made = sl.export(controller(high), "pilot.c", dtype="float32")
print(made)
subprocess.run(["cc", "-O2", "-shared", "-fPIC", "pilot.c", "-o", "pilot.so", "-lm"], check=True)
pilot = ctypes.CDLL("./pilot.so")

rng, flights = np.random.default_rng(1), np.zeros((steps + 1, 1000, 4))
flights[0] = start
predicted, u = flights[0].astype(np.float32), np.zeros((1000, 2), np.float32)
for t in range(steps):
    y = (flights[t, :, :2] + rng.normal(0, 0.03, (1000, 2))).astype(np.float32)
    for i in range(1000):
        pilot.pilot_step(predicted[i].ctypes, y[i].ctypes, t, u[i].ctypes, predicted[i].ctypes)
    flights[t + 1] = system.step(flights[t], u, rng=rng)
miss = np.linalg.norm(flights[-1, :, :2], axis=1).mean()
print(f"in C, with fresh noise, {share_clear(flights):.0%} of flights keep clear, and end {miss:.2f} m from the goal")
