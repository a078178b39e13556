"""Swing up a cart-pole with a limited force, then fly the plan's feedback on a heavier pole."""

import matplotlib.pyplot as plt
import numpy as np
import sympy

import symlmg as sl

position, angle, speed, spin, force, mass = sympy.symbols("position angle speed spin force mass")
sine, cosine = sympy.sin(angle), sympy.cos(angle)
push = (force + mass * sine * (0.5 * spin**2 - 9.81 * cosine)) / (1 + mass * sine**2)
state = [position, angle, speed, spin]
system = sl.NonlinearSystem.from_continuous(
    [speed, spin, push, (9.81 * sine - cosine * push) / 0.5], state, [force], 0.03
)

cost = (0.03 * (position**2 + angle**2) + 0.003 * (speed**2 + spin**2 + force**2)) / 2
horizon, hanging = sl.FiniteHorizon(100, final=100 * np.eye(4)), [0, np.pi, 0, 0]
result = sl.ddp(system.subs({mass: 0.1}), cost, horizon, hanging, limits=(-10, 10))
flown = sl.simulate(system.subs({mass: 0.11}), result.policy, hanging, 100)
print(f"cost {result.cost:.4f} after {result.iterations} iterations")
print(
    f"final angle from upright: planned {result.states[-1, 1]:.4f}, with a 10% heavier pole {flown.states[-1, 1]:.4f}"
)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
for t, (x, theta, _, _) in list(enumerate(result.states))[::2]:
    left.plot([x, x + 0.5 * np.sin(theta)], [0, 0.5 * np.cos(theta)], "-o", color=plt.cm.viridis(t / 100), markersize=3)
left.set(aspect="equal", xlabel="position", title="from dark to light")
right.plot(result.controls, label="planned")
right.plot(flown.controls, "--", label="heavier pole")
right.set(xlabel="step", ylabel="force")
right.legend()
figure.savefig("cart_pole.png", dpi=100)
