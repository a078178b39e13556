"""``plan`` under a risk bound, in rooms of boxes, against IPOPT with a tuned margin.

Both are judged by the simulator here, which shares no code with the library.
"""

import itertools
from functools import cache
from typing import Any, NamedTuple

import casadi
import numpy as np
import sympy

import symlmg as sl

from .harness import once, ours, report, single

STEPS, DT, LIMIT, RISK, BOXES = 50, 0.1, 3.0, 0.01, 6
NOISE, FINAL, GOAL, R = np.array([2e-4, 2e-4, 2e-3, 2e-3]), np.array([20.0, 20, 0, 4]), np.array([3.0, 0, 0, 0]), 0.2
MARGINS, WEIGHTS, BENDS = np.linspace(0.1, 0.475, 16), (0.2, 1, 5, 25, 125), (-1.8, -1, -0.3, 0.3, 1, 1.8)
SEEDS = range(100, 110)


class Room(NamedTuple):
    start: np.ndarray
    centers: np.ndarray
    halves: np.ndarray
    angles: np.ndarray

    @classmethod
    def drawn(cls, seed: int) -> "Room":
        rng = np.random.default_rng(seed)
        start = np.array([-3, rng.uniform(-0.5, 0.5), 0, 0.5])
        centers = np.column_stack([np.linspace(-1.7, 1.7, BOXES), rng.uniform(-1.1, 1.1, BOXES)])
        return cls(start, centers, rng.uniform(0.12, 0.45, (BOXES, 2)), rng.uniform(0, np.pi, BOXES))

    @property
    def axes(self) -> np.ndarray:
        """Each box's two directions, as rows."""
        cos, sin = np.cos(self.angles), np.sin(self.angles)
        return np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1)

    @property
    def outlines(self) -> np.ndarray:
        return self.centers[:, None] + (self.halves[:, None] * [[-1, -1], [1, -1], [1, 1], [-1, 1]]) @ self.axes


def unicycle(x: Any, u: Any, lib: Any) -> list[Any]:
    return [x[0] + DT * x[3] * lib.cos(x[2]), x[1] + DT * x[3] * lib.sin(x[2]), x[2] + DT * u[1], x[3] + DT * u[0]]


def judge(room: Room, K: np.ndarray, k: np.ndarray, runs: int, seed: int) -> tuple[float, float]:
    """The mean cost and the share of runs that collide, under ``u = clip(-K x - k)``."""
    rng, x = np.random.default_rng(seed), np.tile(room.start[:, None], runs)
    costs, collided = np.zeros(runs), np.zeros(runs, bool)
    for t in range(STEPS):
        u = np.clip(-K[t] @ x - k[t][:, None], -LIMIT, LIMIT)
        before, x = x, np.array(unicycle(x, u, np)) + np.sqrt(NOISE)[:, None] * rng.standard_normal((4, runs))
        costs += R * (u * u).sum(axis=0) / 2
        low, high = np.minimum(before[:2], x[:2]).min(axis=1), np.maximum(before[:2], x[:2]).max(axis=1)
        for center, half, axes, outline in zip(room.centers, room.halves, room.axes, room.outlines):
            if (outline.max(axis=0) < low).any() or (outline.min(axis=0) > high).any():
                continue
            # A segment misses a box if one of the box's axes, or its own normal, separates the two.
            middle, reach = axes @ ((before[:2] + x[:2]) / 2 - center[:, None]), axes @ (x[:2] - before[:2]) / 2
            beside = (abs(middle) > half[:, None] + abs(reach)).any(axis=0)
            collided |= ~beside & (abs(middle[0] * reach[1] - middle[1] * reach[0]) <= half[::-1] @ abs(reach))
    return float((costs + FINAL @ (x - GOAL[:, None]) ** 2 / 2).mean()), float(collided.mean())


@cache
def _program() -> Any:
    """The boxes are parameters, so one solver serves all rooms. Each state keeps a signed distance from each box."""
    x, u, boxes = casadi.SX.sym("x", 4, STEPS + 1), casadi.SX.sym("u", 2, STEPS), casadi.SX.sym("boxes", 6, BOXES)
    gaps = [x[:, t + 1] - casadi.vertcat(*unicycle(x[:, t], u[:, t], casadi)) for t in range(STEPS)]
    distances = []
    for t, b in itertools.product(range(1, STEPS + 1), range(BOXES)):
        (dx, dy), (cos, sin) = casadi.vertsplit(x[:2, t] - boxes[:2, b]), casadi.vertsplit(boxes[4:, b])
        past = casadi.fabs(casadi.vertcat(cos * dx + sin * dy, cos * dy - sin * dx)) - boxes[2:4, b]
        distances.append(casadi.sqrt(casadi.sumsqr(casadi.fmax(past, 0)) + 1e-12) + casadi.fmin(casadi.mmax(past), 0))
    program = {
        "x": casadi.vertcat(casadi.vec(x), casadi.vec(u)),
        "p": casadi.vec(boxes),
        "f": R * casadi.sumsqr(u) / 2 + casadi.dot(casadi.DM(FINAL), (x[:, -1] - casadi.DM(GOAL)) ** 2) / 2,
        "g": casadi.vertcat(*gaps, *distances),
    }
    options = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes", "max_iter": 300, "tol": 1e-6}}
    return casadi.nlpsol("rooms", "ipopt", program, options)


def _paths(room: Room) -> list[tuple[float, np.ndarray, np.ndarray]]:
    """For each margin, the cheapest of six solves: its cost, states and controls."""
    solver, share, paths = _program(), np.linspace(0, 1, STEPS + 1), []
    boxes = np.column_stack([room.centers, room.halves, room.axes[:, 0]]).ravel()
    free, limits = np.full(4 * STEPS, np.inf), np.full(2 * STEPS, LIMIT)
    for margin in MARGINS:
        found = []
        for bend in BENDS:
            line = room.start[:2] + share[:, None] * (GOAL[:2] - room.start[:2])
            line[:, 1] += bend * np.sin(np.pi * share)
            moves = np.gradient(line, DT, axis=0)
            guess = np.column_stack([line, np.arctan2(*moves.T[::-1]), np.hypot(*moves.T)])
            result = solver(
                x0=np.append(guess, np.zeros(2 * STEPS)),
                p=boxes,
                lbx=np.concatenate([room.start, -free, -limits]),
                ubx=np.concatenate([room.start, free, limits]),
                lbg=np.repeat([0, margin], [4 * STEPS, BOXES * STEPS]),
                ubg=np.repeat([0, np.inf], [4 * STEPS, BOXES * STEPS]),
            )
            if solver.stats()["success"]:
                states, controls = np.split(result["x"].full().ravel(), [4 * STEPS + 4])
                found.append((float(result["f"]), states.reshape(-1, 4), controls.reshape(-1, 2)))
        paths += sorted(found, key=lambda path: path[0])[:1]
    return paths


def _tracker(states: np.ndarray, controls: np.ndarray, weight: float) -> tuple[np.ndarray, np.ndarray]:
    S, K, B = np.diag(FINAL), np.zeros((STEPS, 2, 4)), DT * np.eye(4)[:, [3, 2]]
    for t in reversed(range(STEPS)):
        A, (_, _, heading, speed) = np.eye(4), states[t]
        A[:2, 2:] = (
            DT * np.array([[-np.sin(heading), np.cos(heading)], [np.cos(heading), np.sin(heading)]]) * [speed, 1]
        )
        K[t] = np.linalg.solve(R * np.eye(2) + B.T @ S @ B, B.T @ S @ A)
        S = weight * np.diag([1, 1, 0.1, 0.1]) + A.T @ S @ (A - B @ K[t])
    return K, -controls - np.einsum("tmn,tn->tm", K, states[:-1])


def baseline(room: Room) -> tuple[tuple[np.ndarray, np.ndarray], float]:
    """The cheapest pair of a margin and a weight whose simulated risk is allowed. Only IPOPT's time counts."""
    _program()
    paths, seconds = once(lambda: _paths(room))
    best, least = None, np.inf
    for (nominal, states, controls), weight in itertools.product(paths, WEIGHTS):
        if nominal < least:
            law = _tracker(states, controls, weight)
            cost, risk = judge(room, *law, 4000, seed=0)
            if risk <= RISK and cost < least:
                best, least = law, cost
    return best, seconds


@cache
def _robot() -> tuple[Any, ...]:
    x, u = sympy.symbols("x:4"), sympy.symbols("u:2")
    system = sl.NonlinearSystem(unicycle(x, u, sympy), x, u, noise=np.diag(NOISE))
    return system, 0, sl.FiniteHorizon(STEPS, final=sl.quadratic(np.diag(FINAL), center=GOAL))


def planned(room: Room) -> Any:
    boxes = [sl.polygon(outline, on=[0, 1], dim=4) for outline in room.outlines]
    return sl.plan(*_robot(), room.start, R=R * np.eye(2), limits=(-LIMIT, LIMIT), avoid=boxes, risk=RISK)


def run() -> None:
    ratios, risks, seconds = [], [], np.zeros(2)
    mine = ours(lambda: planned(Room.drawn(0)))
    for seed in SEEDS:
        room = Room.drawn(seed)
        (result, own), (law, theirs) = once(lambda room=room: planned(room)), baseline(room)
        cost, risk = judge(room, result.policy.K, result.policy.k, 100_000, seed=1)
        rival, rival_risk = judge(room, *law, 100_000, seed=1)
        print(f"room {seed}: cost {cost:.3f} at {risk:.2%}, against {rival:.3f} at {rival_risk:.2%}", flush=True)
        ratios.append(cost / rival)
        risks.append(risk)
        seconds += own, theirs
    mine.warm, theirs = seconds / len(SEEDS)
    report("plan under a risk bound, in a room", mine, "IPOPT, tuned margin", single(theirs), 10)
    cheaper, saving = sum(ratio < 1 for ratio in ratios), 1 - np.mean(ratios)
    met = max(risks) <= RISK and cheaper >= 0.9 * len(SEEDS) and saving >= 0.04
    print(
        f"largest risk {max(risks):.2%}; cheaper in {cheaper} of {len(SEEDS)} rooms, by {saving:.1%} on average; "
        f"targets 1%, nine in ten and 4% {'met' if met else 'MISSED'}"
    )
