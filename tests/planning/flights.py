"""Random problems for ``plan``, with a regulator, a filter and a simulator that share no code with the library."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize

import symlmg as sl


@dataclass(frozen=True)
class Task:
    """The cost is a bowl about ``goal``, a ``constant``, and ``bumps`` of (height, centre, covariance)."""

    A: Any
    B: Any
    W: Any
    Q: Any
    R: Any
    x0: Any
    cov: Any
    drift: Any
    goal: Any
    limits: Any = None
    C: Any = None
    V: Any = None
    bumps: list = field(default_factory=list)
    constant: float = 0.0
    discount: float = 1.0
    steps: int = 12

    @property
    def system(self):
        return sl.LinearSystem(self.A, self.B, noise=self.W, drift=self.drift, C=self.C, sensor_noise=self.V)

    def plan(self, **options):
        cost = sl.quadratic(self.Q, center=self.goal) + self.constant
        cost += sum(height * sl.gaussian(center, cov=cov) for height, center, cov in self.bumps)
        horizon = sl.FiniteHorizon(self.steps, final=cost, discount=self.discount)
        limits = None if self.limits is None else scipy.optimize.Bounds(*self.limits)
        return sl.plan(self.system, cost, horizon, self.x0, R=self.R, cov=self.cov, limits=limits, **options)

    def paid(self, x):
        total = ((x - self.goal) @ self.Q * (x - self.goal)).sum(axis=1) / 2 + self.constant
        for height, center, cov in self.bumps:
            total += height * np.exp(-((x - center) @ np.linalg.inv(cov) * (x - center)).sum(axis=1) / 2)
        return total

    def regulator(self, effort=1.0):
        """``K`` and ``k`` at each step for the bowl alone, with the control cost scaled."""
        S, s, gains = self.Q, -self.Q @ self.goal, []
        for _ in range(self.steps):
            S, s = self.discount * S, self.discount * (s + S @ self.drift)
            G = effort * self.R + self.B.T @ S @ self.B
            K, k = np.linalg.solve(G, self.B.T @ S @ self.A), np.linalg.solve(G, self.B.T @ s)
            closed = self.A - self.B @ K
            S, s = self.Q + self.A.T @ S @ closed, closed.T @ s - self.Q @ self.goal
            gains.insert(0, (K, k))
        return tuple(map(np.array, zip(*gains)))

    def fly(self, K, k, count=40_000):
        """Each run's cost, and the states and the controls before clipping, under ``u = -K estimate - k``."""
        rng, n = np.random.default_rng(99), len(self.x0)

        def draw(cov):
            variances, axes = np.linalg.eigh(cov)
            return rng.standard_normal((count, len(cov))) @ (axes * np.sqrt(variances.clip(0))).T

        x, estimate, P, costs = self.x0 + draw(self.cov), self.x0, self.cov, 0
        states, wanted = [x], []
        for t in range(self.steps):
            if self.C is None:
                estimate = x
            else:
                L = P @ self.C.T @ np.linalg.pinv(self.C @ P @ self.C.T + self.V, 1e-12)
                estimate = estimate + ((x - estimate) @ self.C.T + draw(self.V)) @ L.T
                P = self.A @ (np.eye(n) - L @ self.C) @ P @ self.A.T + self.W
            wanted.append(-estimate @ K[t].T - k[t])
            u = wanted[-1] if self.limits is None else np.clip(wanted[-1], *self.limits)
            costs = costs + self.discount**t * (self.paid(x) + (u @ self.R * u).sum(axis=1) / 2)
            push = u @ self.B.T + self.drift
            x, estimate = x @ self.A.T + push + draw(self.W), estimate @ self.A.T + push
            states.append(x)
        return costs + self.discount**self.steps * self.paid(x), np.array(states), np.array(wanted)

    def described_by(self, states, origin, controls, money=1.0):
        """The same task in the state ``states @ x + origin``, the control ``controls @ u`` and other units of cost."""
        back, undo = np.linalg.inv(states), np.linalg.inv(controls)
        A = states @ self.A @ back
        order, sizes = abs(controls).argmax(axis=1), controls.sum(axis=1)
        return replace(
            self,
            A=A,
            B=states @ self.B @ undo,
            W=states @ self.W @ states.T,
            Q=money * back.T @ self.Q @ back,
            R=money * undo.T @ self.R @ undo,
            x0=states @ self.x0 + origin,
            cov=states @ self.cov @ states.T,
            drift=states @ self.drift + origin - A @ origin,
            goal=states @ self.goal + origin,
            limits=None if self.limits is None else self.limits[:, order] * sizes,
            C=None if self.C is None else self.C @ back,
            bumps=[(money * h, states @ center + origin, states @ cov @ states.T) for h, center, cov in self.bumps],
            constant=money * self.constant,
        )

    def with_a_control_split(self):
        """Two copies of the first control, each with half of its range."""
        m = len(self.R)
        merge = np.eye(m)[:, [*range(m), 0]]
        difference = np.eye(m + 1)[0] - np.eye(m + 1)[m]
        R = merge.T @ self.R @ merge + self.R[0, 0] * np.outer(difference, difference)
        limits = None if self.limits is None else self.limits[:, [*range(m), 0]] / (1 + abs(difference))
        return replace(self, B=self.B @ merge, R=R, limits=limits)

    def with_a_sensor_repeated(self):
        again = [*range(len(self.C)), 0]
        return replace(self, C=self.C[again], V=self.V[np.ix_(again, again)])


def random_task(seed, *, n=2, m=2, noise=True, limits=False, sensors=False, bumps=False):
    """Odd seeds give an unstable plant. Limits are asymmetric, and one-sided for every third seed."""
    rng = np.random.default_rng(seed)

    def definite(size, rank=None):
        root = rng.normal(size=(size, rank or size + 2))
        return root @ root.T / root.shape[1]

    A = scipy.linalg.expm(rng.normal(size=(n, n)) / 3)
    bounds = np.array([-rng.uniform(0.2, 1, m), rng.uniform(0.2, 1, m)])
    bounds[1, 0] = bounds[1, 0] if seed % 3 else np.inf
    task = Task(
        A=A * (1.08 if seed % 2 else 0.95) / abs(np.linalg.eigvals(A)).max(),
        B=rng.normal(size=(n, m)),
        W=noise * 0.1 * definite(n, 1 + seed % n),
        Q=definite(n),
        R=0.1 * definite(m),
        x0=2 * rng.normal(size=n),
        cov=noise * 0.2 * definite(n),
        drift=0.1 * rng.normal(size=n),
        goal=0.3 * rng.normal(size=n),
        limits=bounds if limits else None,
        discount=0.9 if seed % 4 == 2 else 1.0,
    )
    obstacle = (rng.uniform(2, 8), task.goal + 0.4 * rng.normal(size=n), 0.3 * definite(n) + 0.05 * np.eye(n))
    task = replace(task, C=rng.normal(size=(1, n)), V=0.2 * definite(1)) if sensors else task
    return replace(task, bumps=[obstacle] * bumps)


def error_of(samples):
    return samples.std(axis=-1) / np.sqrt(samples.shape[-1])
