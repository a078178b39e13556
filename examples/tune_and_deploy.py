"""Plan a drone past an obstacle at a risk of 5%, export the controller as float32 C, and fly that C. Needs ``cc``."""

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
# An octagon about the circle of 0.5 m that the drone must keep out of.
angles = np.pi / 8 * np.arange(1, 16, 2)
corners = center + 0.5 / np.cos(np.pi / 8) * np.column_stack([np.cos(angles), np.sin(angles)])
obstacle = sl.polygon(corners, on=[0, 1], dim=4)

horizon = sl.FiniteHorizon(steps, final=50 * np.eye(4))
route = sl.plan(system, 0, horizon, start, R=0.05 * np.eye(2), limits=thrust, avoid=[obstacle], risk=0.05)
print(f"cost {route.cost:.2f}, at a risk of {route.risk:.1%}")

made = sl.export(route, "pilot.c", dtype="float32")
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
clear = (obstacle(flights) == 0).all(axis=0).mean()
print(f"in C, with fresh noise, {clear:.0%} of flights keep clear, and end {miss:.2f} m from the goal")
