"""The policy's objective ``J`` and its search, as compiled functions of batches of states."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.trace import TRACE, vector, where
from symlmg.games.values.horizon import Segment
from symlmg.games.values.value_traces import segment_terms
from symlmg.optimise.box_newton import descend

from .branch_and_bound import BOXES_PER_START, Found, first_look, floor_of, region, search, usual_starts, widths_in
from .objective import Objective, has_convex_quadratics, is_smooth, scaled_box, slabs_of, whitening
from .term_peaks import Bumps, face_normals

ITERATIONS, USUAL_ITERATIONS = 100, 8
USUAL_BOXES = 50


@lru_cache(maxsize=16)
def _remembered_whitening(cov: bytes, size: int) -> tuple[Array, Array]:
    return whitening(np.frombuffer(cov).reshape(size, size))


class Kernels:
    """The routines for one set of tables.

    Each takes rows ``[x, mean, lower, upper, ...]``, then the scale, precision, limits, face normals and step.
    """

    def __init__(self, segments: list[Segment], n: int, m: int) -> None:
        self.segments, self.n, self.m = segments, n, m
        self.program, self.convex = Program(), has_convex_quadratics((block for block, _, _ in segments), m)
        self._runners: dict[tuple[Any, ...], Runner] = {}
        self._bumps: dict[int, tuple[Array, Bumps]] = {}
        self._normals: dict[tuple[int, bytes], Array | None] = {}

    def bumps(self, step: int, scale: Array) -> Iterator[Bumps]:
        """The Gaussian terms of one step. While the scale stays the same, all of them are surveyed just once."""
        for index, (block, starts, stops) in enumerate(self.segments):
            if block.rank and stops[step] > starts[step]:
                if index not in self._bumps:
                    self._bumps[index] = scale, Bumps.of(block, scale)
                (surveyed, whole), terms = self._bumps[index], slice(starts[step], stops[step])
                yield whole[terms] if (surveyed == scale).all() else Bumps.of(block[terms], scale)

    def normals(self, step: int, scale: Array) -> Array | None:
        key = step, scale.tobytes()
        if key not in self._normals:
            self._normals[key] = face_normals(list(self.bumps(step, scale)), self.m)
        return self._normals[key]

    def runner(self, name: str, extra: int, tied: tuple[int, ...], slanted: bool) -> Runner:
        """The routine of this name, whose rows end in ``extra`` numbers."""
        key = name, tied, slanted
        if key not in self._runners:
            n, m, routine = self.n, self.m, Routine(name)
            x, mean, lower, upper, rest = np.split(routine.array("row", n + 3 * m + extra), n + m * np.arange(4))
            scale, precision = routine.array("scale", m, m), routine.array("precision", m, m)
            limits, normals, t = routine.array("limits", 2, m), routine.array("normals", 2, m, m), routine.index("t")
            emitter = Emitter(self.program, routine)
            terms, slabs = segment_terms(emitter, self.segments, t, x), slabs_of(limits, mean, scale, tied)
            objective = Objective(terms, mean, scale, precision, lower, upper, slabs, convex=self.convex)
            _ = objective.bowl  # It is traced before any loop is.
            found = ROUTINES[name](emitter, objective, rest, normals if slanted else None)
            self._runners[key] = Runner(routine.returns(out=found), self.program.tables)
        return self._runners[key]


def _value(_: Emitter, objective: Objective, v: Array, normals: Any) -> Any:
    return objective.value(v)


def _curvature(_: Emitter, objective: Objective, v: Array, normals: Any) -> Array:
    return np.vstack(objective.derivatives(v)[1:])


def _bowl(_: Emitter, objective: Objective, nothing: Array, normals: Any) -> Array:
    bowl = objective.bowl
    return np.vstack([bowl.center, TRACE.where(bowl.convex, bowl.hessian, objective.precision)])


def _descent(_: Emitter, objective: Objective, start: Array, normals: Any) -> Array:
    limits = objective.lower, objective.upper
    point, value, _ = descend(objective.derivatives, start, 0.5, *limits, ITERATIONS, FLOAT.epsilon, searches=True)
    return vector([*point, value])


def _first_look(emitter: Emitter, objective: Objective, nothing: Array, normals: Any) -> Array:
    point, *rest = first_look(emitter, objective, normals, ITERATIONS)
    return vector([*point, *rest])


def _search(emitter: Emitter, objective: Objective, nothing: Array, normals: Any) -> Array:
    point, *rest = search(emitter, objective, normals, ITERATIONS, usual_starts(len(objective.mean)))
    return vector([*point, *rest])


def _region(emitter: Emitter, objective: Objective, given: Array, normals: Any) -> Array:
    return np.vstack(region(emitter, objective, given[:-2], given[-2], given[-1])[:2])


def _box(_: Emitter, objective: Objective, given: Array, normals: Any) -> Array:
    center, half = np.split(given, 2)
    edges = TRACE.eye(len(half)) * half
    floor, *_rest, outside = floor_of(objective, center, edges, TRACE.zeros(len(half)), False, False)
    return vector([where(outside, np.inf, floor), *widths_in(objective, center, edges)])


ROUTINES: dict[str, Any] = {
    f.__name__[1:]: f for f in (_value, _curvature, _bowl, _descent, _first_look, _search, _region, _box)
}


@dataclass(frozen=True)
class Landscape:
    """``J`` at one step, for a batch of states. Indexing it selects states."""

    kernels: Kernels
    step: int
    scale: Array
    precision: Array
    #: On ``u``, and the controls whose limits are no part of the box from ``lower`` to ``upper``.
    limits: Array
    tied: tuple[int, ...]
    x: Array
    mean: Array
    lower: Array
    upper: Array

    @classmethod
    def of(cls, kernels: Kernels, step: int, cov: Array, x: Array, mean: Array, limits: Array) -> "Landscape":
        scale, precision = _remembered_whitening(cov.tobytes(), len(cov))
        lower, upper, tied = scaled_box(FLOAT, limits, mean, scale, np.sign(scale))
        if (lower > upper + 1e-12 * (1 + abs(lower))).any():
            raise out_of_reach()
        return cls(kernels, step, scale, precision, limits, tied, x, mean, lower, upper)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, states: Any) -> "Landscape":
        shared = self.kernels, self.step, self.scale, self.precision, self.limits, self.tied
        return Landscape(*shared, self.x[states], self.mean[states], self.lower[states], self.upper[states])

    def replaced(self, **changes: Any) -> "Landscape":
        return replace(self, **changes)

    @property
    def has_smooth_terms(self) -> bool:
        return any(is_smooth(block) for block, _, _ in self.kernels.segments)

    def bumps(self) -> list[Bumps]:
        return list(self.kernels.bumps(self.step, self.scale))

    def controls(self, v: Array) -> Array:
        return self.mean + v @ self.scale.T

    def within(self, v: Array) -> Array:
        """Points ``v`` (states, count, m), moved into the box."""
        return np.minimum(np.maximum(v, self.lower[:, None]), self.upper[:, None])

    def excess(self, v: Array) -> Array:
        """By how many deviations points ``v`` (states, count, m) are outside the limits."""
        excess = abs(v - self.within(v)).max(axis=-1)
        for i in self.tied:
            u = self.mean[:, i, None] + v @ self.scale[i]
            excess = np.maximum(excess, abs(u - u.clip(*self.limits[:, i])) / np.linalg.norm(self.scale[i]))
        return excess

    def _run(self, name: str, given: Array, share: float = 1.0, normals: Array | None = None) -> Array:
        """For several rows of numbers (states, count, any) at each state."""
        runner = self.kernels.runner(name, given.shape[2], self.tied, normals is not None)
        shared = np.concatenate([self.x, self.mean, self.lower, self.upper], axis=1)
        rows = np.concatenate([shared[:, None].repeat(given.shape[1], axis=1), given], axis=2)
        normals = np.zeros((2, *self.scale.shape)) if normals is None else normals
        matrices = self.scale, self.precision, self.limits, normals
        found = runner(rows.reshape(-1, rows.shape[-1]), *matrices, self.step, share=share)
        return found.reshape(*given.shape[:2], *found.shape[1:])

    def value(self, v: Array) -> Array:
        return np.fmin(self._run("value", v), np.inf)  # NaN becomes infinity.

    def curvature(self, v: Array) -> tuple[Array, Array]:
        found = self._run("curvature", v)
        return found[:, :, 0], found[:, :, 1:]

    def bowl(self) -> tuple[Array, Array]:
        """The centre and Hessian of the quadratic part of ``J``; unless that is convex, of the passive policy's."""
        found = self._run("bowl", np.zeros((len(self), 1, 0)))[:, 0]
        return found[:, 0], found[:, 1:]

    def descend(self, starts: Array) -> tuple[Array, Array]:
        """Local minima and their values."""
        found = self._run("descent", starts, USUAL_ITERATIONS / ITERATIONS)
        return found[..., :-1], np.fmin(found[..., -1], np.inf)

    def _found(self, name: str, share: float) -> Found:
        found = self._run(name, np.zeros((len(self), 1, 0)), share, self.kernels.normals(self.step, self.scale))[:, 0]
        return Found(found[:, :-4], *found[:, -4:].T)

    def first_look(self) -> Found:
        return self._found("first_look", USUAL_ITERATIONS / ITERATIONS)

    def search(self) -> Found:
        slanted = self.kernels.normals(self.step, self.scale) is not None
        # NumPy takes the boxes one by one, so a search repays compiling at once.
        compiled = self.kernels.runner("search", 0, self.tied, slanted).kernel is not None
        boxes = USUAL_BOXES if compiled else 1e5 * USUAL_BOXES
        return self._found("search", boxes / (BOXES_PER_START * usual_starts(len(self.scale))))

    def region(self, best: Array, value: Array, margin: float | Array) -> tuple[Array, Array]:
        """The corners of a box that holds every point within ``margin`` of the best one's value."""
        found = self._run("region", np.column_stack([best, value, np.full(len(self), margin)])[:, None])[:, 0]
        return found[:, 0], found[:, 1]

    def box(self, center: Array, half: Array) -> tuple[Array, Array]:
        """For one box at each state: a lower bound on ``J``, and about how many of a term's widths each axis spans."""
        found = self._run("box", np.hstack([center, half])[:, None])[:, 0]
        return found[:, 0], found[:, 1:] ** (1 / 8)


def out_of_reach() -> InputError:
    return InputError(
        "limits exclude every control that the passive policy can give, as its covariance is singular; widen the "
        "limits or the covariance."
    )
