"""The two receding-horizon problems that are timed on a desktop and measured on a microcontroller."""

from typing import Any

import numpy as np
import sympy

import symlmg as sl

STEPS = 30
#: A point in the plane, with limits on each axis's speed and thrust.
A, B = np.eye(4) + 0.1 * np.eye(4, k=2), np.vstack([0.005 * np.eye(2), 0.1 * np.eye(2)])
Q, R, SPEED, THRUST = np.diag([10.0, 10, 1, 1]), 0.1 * np.eye(2), 0.8, 1.0
POINT_START = np.array([3.0, -2, 0, 0.5])
#: A car among three posts, each a centre and a radius.
POSTS, TOP_SPEED, CAR_LIMIT = [(-1.2, 0.0, 0.5), (0.4, -0.5, 0.5), (1.6, 0.4, 0.4)], 1.5, 2.0
CAR_START = np.array([-3.0, 0.3, 0, 0])


def point(final: np.ndarray = 10 * Q) -> tuple[Any, sl.RecedingController]:
    x, system = sympy.symbols("x:4"), sl.LinearSystem(A, B)
    speeds = [abs(x[2]) <= SPEED, abs(x[3]) <= SPEED]
    horizon = sl.FiniteHorizon(STEPS, final=final)
    return system, sl.mpc(system, sl.quadratic(Q), horizon, R=R, limits=(-THRUST, THRUST), constraints=speeds, x=x)


def drive(x: Any, u: Any, lib: Any) -> list[Any]:
    return [x[0] + 0.1 * x[3] * lib.cos(x[2]), x[1] + 0.1 * x[3] * lib.sin(x[2]), x[2] + 0.1 * u[1], x[3] + 0.1 * u[0]]


def distance_cost(x: Any) -> Any:
    return (x[0] - 3) ** 2 + x[1] ** 2 + 0.1 * x[3] ** 2


def running_cost(x: Any, u: Any) -> Any:
    return distance_cost(x) + 0.1 * (u[0] ** 2 + u[1] ** 2)


def clearances(x: Any) -> list[Any]:
    return [(x[0] - a) ** 2 + (x[1] - b) ** 2 - radius**2 for a, b, radius in POSTS]


def car(**options: Any) -> tuple[Any, sl.RecedingController]:
    x, u = sympy.symbols("x:4"), sympy.symbols("u:2")
    system, horizon = sl.NonlinearSystem(drive(x, u, sympy), x, u), sl.FiniteHorizon(STEPS, final=10 * distance_cost(x))
    rules = [abs(x[3]) <= TOP_SPEED, *(clearance >= 0 for clearance in clearances(x))]
    return system, sl.mpc(
        system, running_cost(x, u), horizon, limits=(-CAR_LIMIT, CAR_LIMIT), constraints=rules, **options
    )


def visited(system: Any, controller: sl.RecedingController, start: np.ndarray, steps: int = 60) -> np.ndarray:
    """The states of a closed loop, which every solver is then given in turn."""
    return np.ascontiguousarray(sl.simulate(system, controller, start, steps).states[:-1])
