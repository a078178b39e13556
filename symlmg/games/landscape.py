"""Minus the log-density of the controller's policy, as compiled functions of a scaled control.

With ``u = passive mean + scale @ v``, it is ``J(v) = v' precision v / 2 + Q(x, u)`` up to a constant. Where the
passive covariance allows, ``scale`` is diagonal, so limits on ``u`` are a box in ``v``.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ..algebra.bounds import heights, whitened
from ..algebra.programs import Emitter
from ..algebra.terms import Block, Blocks
from ..codegen.batches import Runner
from ..codegen.descent import Objective, descend
from ..codegen.program import Program
from ..codegen.routine import Routine
from ..errors import InputError
from ..fields import FLOAT, Array
from ..fields.floats import square_root
from ..fields.matrices import float_definiteness
from .horizon import Segment
from .tracing import traced_segments

ITERATIONS, USUAL_ITERATIONS = 100, 8


def whitening(cov: Array) -> tuple[Array, Array]:
    """``scale`` and ``precision`` for a passive covariance, which may be singular."""
    deviations = np.sqrt(np.maximum(np.diagonal(cov), 0))
    safe = np.where(deviations > 0, deviations, 1)
    correlation = cov / safe / safe[:, None] + np.diag(deviations == 0)
    if float_definiteness(correlation) > 0:
        return np.diag(deviations), np.linalg.inv(correlation)
    root = square_root(cov)
    return np.pad(root, [(0, 0), (0, len(cov) - root.shape[1])]), np.eye(len(cov))


@lru_cache(maxsize=16)
def _remembered_whitening(cov: bytes, size: int) -> tuple[Array, Array]:
    return whitening(np.frombuffer(cov).reshape(size, size))


def scaled_objective(action: Any, x: Array, mean: Array, scale: Array, precision: Array) -> Objective:
    """``J`` with its derivatives, from ``action(point, orders)``, which gives those of ``Q`` in ``u``."""
    m = len(mean)

    def objective(v: Array) -> tuple[Any, Array, Array]:
        found, pull = action(np.concatenate([x, mean + scale @ v]), (0, 1, 2)), precision @ v
        hessian = precision + scale.T @ found[1 + m :].reshape(m, m) @ scale
        return found[0] + pull @ v / 2, pull + scale.T @ found[1 : 1 + m], hessian

    return objective


@dataclass(frozen=True)
class Bumps:
    """What the search for modes needs to know of Gaussian terms. Indexing it selects terms."""

    degree: int
    #: Whether they have no polynomial and no growth.
    plain: bool
    #: Whitened, in ``[1, x, u]``; and their slopes in ``v``.
    rows: Array
    slopes: Array
    #: One over each term's width along each axis of ``v``.
    sharpness: Array
    #: Bounds on how far each term falls below zero, and, if they are plain, on its curvature in ``v``.
    depth: Array
    bend: Array

    @classmethod
    def of(cls, block: Block, scale: Array) -> "Bumps":
        degree, rows = block.basis.degree, whitened(block)
        slopes = rows[..., -len(scale) :] @ scale
        squares, peaks = (slopes**2).sum(axis=1), block.coefficients[:, 0]
        depth = heights(block)[0] if degree else np.maximum(-peaks, 0)
        plain = not degree and not block.growth.shape[1]
        return cls(
            degree, plain, rows, slopes, np.sqrt(squares * (1 + degree)), depth, abs(peaks) * squares.sum(axis=1)
        )

    def __getitem__(self, terms: Any) -> "Bumps":
        parts = self.rows, self.slopes, self.sharpness, self.depth, self.bend
        return Bumps(self.degree, self.plain, *(part[terms] for part in parts))


class Kernels:
    """The routines for one set of tables. Each takes rows ``[x, mean, v, ...]``, then the scale, precision and step."""

    def __init__(self, segments: list[Segment], n: int, m: int) -> None:
        self.segments, self.n, self.m = segments, n, m
        self.program = Program()
        self._bumps: dict[int, tuple[Array, Bumps]] = {}

    def bumps(self, index: int, terms: slice, scale: Array) -> Bumps:
        """Some terms of one segment. While the scale stays the same, all of them are surveyed just once."""
        block = self.segments[index][0]
        if index not in self._bumps:
            self._bumps[index] = scale, Bumps.of(block, scale)
        surveyed, whole = self._bumps[index]
        return whole[terms] if surveyed is scale or (surveyed == scale).all() else Bumps.of(block[terms], scale)

    def _trace(self, extra: int) -> tuple[Routine, Any, list[Array], Array, Array]:
        n, m, routine = self.n, self.m, Routine("search")
        row = routine.array("row", n + 2 * m + extra)
        scale, precision, t = routine.array("scale", m, m), routine.array("precision", m, m), routine.index("t")
        emitter = Emitter(self.program, routine)

        def action(point: Array, orders: tuple[int, ...]) -> Array:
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
    def of(cls, kernels: Kernels, step: int, cov: Array, x: Array, mean: Array, limits: Array | None) -> "Landscape":
        scale, precision = _remembered_whitening(cov.tobytes(), len(cov))
        lower, upper = np.full(mean.shape, -np.inf), np.full(mean.shape, np.inf)
        if limits is not None and np.isfinite(limits).any():
            deviations = np.diagonal(scale)
            if np.count_nonzero(scale) > np.count_nonzero(deviations):
                raise InputError(
                    "limits need a passive covariance that is definite or diagonal; change one or the other."
                )
            for scaled, bound in zip((lower, upper), limits):
                np.divide(bound - mean, abs(deviations), out=scaled, where=deviations != 0)
        return cls(kernels, step, scale, precision, x, mean, lower, upper)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, states: Any) -> "Landscape":
        parts = self.x, self.mean, self.lower, self.upper
        return Landscape(self.kernels, self.step, self.scale, self.precision, *(part[states] for part in parts))

    def _terms(self) -> Iterator[tuple[int, Block, slice]]:
        """The segments, and the ranges in them, that make up ``Q`` at this step."""
        for index, (block, starts, stops) in enumerate(self.kernels.segments):
            if stops[self.step] > starts[self.step]:
                yield index, block, slice(starts[self.step], stops[self.step])

    def bumps(self) -> list[Bumps]:
        return [self.kernels.bumps(index, terms, self.scale) for index, block, terms in self._terms() if block.rank]

    def smooth_blocks(self) -> Blocks:
        """The terms with no Gaussian."""
        return tuple(block[terms] for _, block, terms in self._terms() if not block.rank)

    def controls(self, v: Array) -> Array:
        return self.mean + v @ self.scale.T

    def within(self, v: Array) -> Array:
        return np.minimum(np.maximum(v, self.lower), self.upper)

    def _run(self, runner: Runner, v: Array, *extra: Array, share: float = 1.0) -> Array:
        """For points ``v`` (states, count, m)."""
        first = self.kernels.n + self.kernels.m
        shared = np.concatenate([self.x, self.mean, v[:, 0], *extra], axis=1)
        rows = shared[:, None].repeat(v.shape[1], axis=1)
        rows[..., first : first + v.shape[2]] = v
        found = runner(rows.reshape(-1, rows.shape[-1]), self.scale, self.precision, self.step, share=share)
        return found.reshape(*v.shape[:2], *found.shape[1:])

    def value(self, v: Array) -> Array:
        return np.fmin(self._run(self.kernels.value, v), np.inf)  # NaN becomes infinity.

    def curvature(self, v: Array) -> tuple[Array, Array]:
        found = self._run(self.kernels.curvature, v)
        return found[:, :, 0], found[:, :, 1:]

    def descend(self, start: Array, radius: float) -> tuple[Array, Array, Array]:
        """From one start for each state: the local minimum, its value, and whether the search converged."""
        settings = self.lower, self.upper, np.full((len(self), 1), radius)
        found = self._run(self.kernels.descent, start[:, None], *settings, share=USUAL_ITERATIONS / ITERATIONS)[:, 0]
        return found[:, :-2], found[:, -2], found[:, -1] > 0
