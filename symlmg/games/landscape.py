"""Minus the log-density of the controller's policy, as compiled functions of a scaled control.

With ``u = passive mean + scale @ v``, it is ``J(v) = v' precision v / 2 + Q(x, u)`` up to a constant. Where the
passive covariance allows, ``scale`` is diagonal, so limits on ``u`` are a box in ``v``.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..algebra.programs import Emitter
from ..algebra.terms import Blocks
from ..codegen.batches import Runner
from ..codegen.descent import Objective, descend
from ..codegen.program import Program
from ..codegen.routine import Routine
from ..errors import InputError
from ..fields import FLOAT, Array
from ..fields.floats import square_root
from ..fields.matrices import float_definiteness
from ..fields.trace import Node
from .horizon import Segment
from .tracing import traced_segments

ITERATIONS = 100


def whitening(cov: Array) -> tuple[Array, Array]:
    """``scale`` and ``precision`` for a passive covariance, which may be singular."""
    deviations = np.sqrt(np.maximum(np.diagonal(cov), 0))
    safe = np.where(deviations > 0, deviations, 1)
    correlation = cov / safe / safe[:, None] + np.diag(deviations == 0)
    if float_definiteness(correlation) > 0:
        return np.diag(deviations), np.linalg.inv(correlation)
    root = square_root(cov)
    return np.pad(root, [(0, 0), (0, len(cov) - root.shape[1])]), np.eye(len(cov))


def scaled_objective(action: Any, x: Array, mean: Array, scale: Array, precision: Array) -> Objective:
    """``J`` with its derivatives, from ``action(point, orders)``, which gives those of ``Q`` in ``u``."""
    m = len(mean)

    def objective(v: Array) -> tuple[Any, Array, Array]:
        found, pull = action(np.concatenate([x, mean + scale @ v]), (0, 1, 2)), precision @ v
        hessian = precision + scale.T @ found[1 + m :].reshape(m, m) @ scale
        return found[0] + pull @ v / 2, pull + scale.T @ found[1 : 1 + m], hessian

    return objective


class Kernels:
    """The routines for one set of tables. Each takes rows ``[x, mean, v, ...]``, then the scale, precision and step."""

    def __init__(self, segments: list[Segment], n: int, m: int) -> None:
        self.segments, self.n, self.m = segments, n, m
        self.program = Program()

    def _trace(self, extra: int) -> tuple[Routine, Any, list[Array], Array, Array]:
        n, m, routine = self.n, self.m, Routine("search")
        row = routine.array("row", n + 2 * m + extra)
        scale = routine.array("scale", m, m)
        precision = routine.array("precision", m, m)
        t = routine.index("t")
        emitter = Emitter(self.program, routine)

        def action(point: Array, orders: tuple[int, ...], t: Node = t) -> Array:
            return traced_segments(emitter, self.segments, t, point, orders, n)

        return routine, action, np.split(row, n + m * np.arange(5)), scale, precision

    @cached_property
    def value(self) -> Runner:
        routine, action, (x, mean, v, *_), scale, precision = self._trace(0)
        value = action(np.concatenate([x, mean + scale @ v]), (0,))[0] + v @ precision @ v / 2
        return Runner(routine.returns(out=value), self.program.tables)

    @cached_property
    def curvature(self) -> Runner:
        routine, action, (x, mean, v, *_), scale, precision = self._trace(0)
        _, gradient, hessian = scaled_objective(action, x, mean, scale, precision)(v)
        return Runner(routine.returns(out=np.vstack([gradient, hessian])), self.program.tables)

    @cached_property
    def descent(self) -> Runner:
        routine, action, (x, mean, v, lower, upper, radius), scale, precision = self._trace(2 * self.m + 1)
        objective = scaled_objective(action, x, mean, scale, precision)
        point, value, done = descend(objective, v, radius[0], lower, upper, ITERATIONS, FLOAT.epsilon)
        return Runner(routine.returns(out=np.array([*point, value, done])), self.program.tables)


@dataclass(frozen=True)
class Landscape:
    """``J`` at one step, for a batch of states. Indexing it selects states."""

    kernels: Kernels
    step: int
    scale: Array
    precision: Array
    x: Array
    mean: Array
    lower: Array
    upper: Array

    @classmethod
    def of(cls, kernels: Kernels, step: int, cov: Array, x: Array, mean: Array, limits: Array) -> "Landscape":
        scale, precision = whitening(cov)
        deviations = np.diagonal(scale)
        if np.count_nonzero(scale) > np.count_nonzero(deviations) and np.isfinite(limits).any():
            raise InputError("limits need a passive covariance that is definite or diagonal; change one or the other.")
        with np.errstate(divide="ignore", invalid="ignore"):
            lower, upper = ((bound - mean) / abs(deviations) for bound in limits)
        return cls(
            kernels,
            step,
            scale,
            precision,
            x,
            mean,
            np.where(deviations != 0, lower, -np.inf),
            np.where(deviations != 0, upper, np.inf),
        )

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, states: Any) -> "Landscape":
        return replace(
            self, x=self.x[states], mean=self.mean[states], lower=self.lower[states], upper=self.upper[states]
        )

    @property
    def blocks(self) -> Blocks:
        """The terms of ``Q`` at this step."""
        t = self.step
        return tuple(
            block[starts[t] : stops[t]] for block, starts, stops in self.kernels.segments if stops[t] > starts[t]
        )

    def controls(self, v: Array) -> Array:
        return self.mean + v @ self.scale.T

    def _run(self, runner: Runner, v: Array, *extra: Array, share: float = 1.0) -> Array:
        """For points ``v`` (states, count, m)."""
        parts = [np.broadcast_to(part[:, None], (*v.shape[:2], part.shape[1])) for part in (self.x, self.mean, *extra)]
        rows = np.concatenate([*parts[:2], v, *parts[2:]], axis=-1)
        found = runner(rows.reshape(-1, rows.shape[-1]), self.scale, self.precision, self.step, share=share)
        return found.reshape(*v.shape[:2], *found.shape[1:])

    def value(self, v: Array) -> Array:
        found = self._run(self.kernels.value, v)
        return np.where(np.isnan(found), np.inf, found)

    def curvature(self, v: Array) -> tuple[Array, Array]:
        found = self._run(self.kernels.curvature, v)
        return found[:, :, 0], found[:, :, 1:]

    def descend(self, start: Array, radius: Array) -> tuple[Array, Array, Array]:
        """From one start for each state: the local minimum, its value, and whether the search converged."""
        found = self._run(self.kernels.descent, start[:, None], self.lower, self.upper, radius[:, None], share=0.08)[
            :, 0
        ]
        return found[:, :-2], found[:, -2], found[:, -1] > 0
