"""The policy's objective ``J`` and its search, as compiled routines of a state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.numeric.function_programs import Emitter
from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.program import Program
from symlmg.codegen.ir.routine import Routine
from symlmg.fields import Array
from symlmg.fields.trace import TRACE, is_finite, less, negate, vector
from symlmg.games.values.horizon import Segment
from symlmg.games.values.value_traces import segment_terms
from symlmg.optimise.box_newton import clipped

from .box_bounds import Box, floor_of, region, widths_in
from .branch_and_bound import first_look, search, usual_starts
from .objective import Objective, has_convex_quadratics
from .walls import edges_at, scaled_box, slabs_of

ITERATIONS = 100


class Variant(NamedTuple):
    """What is part of the code, and not of its data."""

    #: Which lower and upper limits are finite, and the signs of the scale if any is.
    finite: tuple[bool, ...]
    signs: tuple[float, ...]
    slanted: bool
    edges: int


class Problem(NamedTuple):
    """The traced search at one state."""

    emitter: Emitter
    objective: Objective
    limits: Array
    normals: Array | None


class Routines:
    """The routines for one set of tables.

    Each takes rows of a state and some further numbers, then the ``packed`` numbers of a step, and that step.
    """

    def __init__(self, segments: list[Segment], n: int, m: int) -> None:
        self.segments, self.n, self.m = segments, n, m
        self.program = Program()
        self.convex = has_convex_quadratics((block for block, _, _ in segments), m)
        self._runners: dict[tuple[Any, ...], Runner] = {}

    def runner(self, body: Callable[[Problem, Array], Any], extra: int, variant: Variant, singly: bool) -> Runner:
        """The routine of ``body``, whose rows end in ``extra`` numbers.

        Vector lanes take several rows at once, or ``singly`` several terms of one row.
        """
        key = body, variant, singly
        if (runner := self._runners.get(key)) is None:
            routine = Routine(f"policy_{body.__name__}")
            x, rest = np.split(routine.array("row", self.n + extra), [self.n])
            routine.returns(out=body(self._problem(routine, x, variant), rest))
            repeats = body in (descent, quick_search, whole_search)
            runner = Runner(routine, self.program.tables, lanes=1 if singly else None, repeats=repeats)
            self._runners[key] = runner
        return runner

    def _problem(self, routine: Routine, x: Array, variant: Variant) -> Problem:
        n, m = self.n, self.m
        shapes = (m, 1 + n), (m, m), (m, m), (2, m), (2 * variant.slanted, m, m), (variant.edges, 1 + n + m)
        ends = np.cumsum([np.prod(shape) for shape in shapes])
        parts = np.split(routine.array("numbers", int(ends[-1])), ends)
        feedback, scale, precision, limits, normals, edges = map(np.reshape, parts, shapes)
        emitter = Emitter(self.program, routine)
        mean = feedback @ vector([1.0, *x])
        finite = np.reshape(variant.finite, (2, m))
        lower, upper, tied = scaled_box(TRACE, limits, finite, mean, scale, np.reshape(variant.signs, (m, -1)))
        objective = Objective(
            segment_terms(emitter, self.segments, routine.index("t"), x),
            x,
            mean,
            scale,
            precision,
            lower,
            upper,
            slabs=slabs_of(limits, mean, scale, tied),
            edges=edges_at(edges, x, mean, scale),
            convex=self.convex,
        )
        _ = objective.bowl  # It is traced before any loop is.
        return Problem(emitter, objective, limits, normals if variant.slanted else None)


def packed(
    feedback: Array, scale: Array, precision: Array, limits: Array, normals: Array | None, edges: Array
) -> Array:
    parts = feedback, scale, precision, limits, np.zeros(0) if normals is None else normals, edges
    return np.concatenate([np.ravel(part) for part in parts], dtype=float)


def value(problem: Problem, v: Array) -> Any:
    return problem.objective.value(v)


def curvature(problem: Problem, v: Array) -> Array:
    return np.vstack(problem.objective.smooth_derivatives(v)[1:])


def bowl(problem: Problem, nothing: Array) -> Array:
    found = problem.objective.bowl
    return np.vstack([found.center, TRACE.where(found.convex, found.hessian, problem.objective.precision)])


def descent(problem: Problem, start: Array) -> Array:
    point, level, _ = problem.objective.descend(start, 0.5, ITERATIONS)
    return vector([*point, level])


def quick_search(problem: Problem, nothing: Array) -> Array:
    """The control, which is NaN unless the first box settles it; then what was found."""
    objective = problem.objective
    point, *rest = found = first_look(problem.emitter, objective, problem.normals, ITERATIONS)
    settled = less(0.5, found.converged * found.proven) & is_finite(objective.near.sum()) & (not objective.slabs)
    for low, high in zip(objective.lower, objective.upper):
        settled = settled & negate(less(high, low))
    u = clipped(objective.mean + objective.scale @ point, *problem.limits)
    return vector([*TRACE.where(settled, u, np.nan), *point, *rest])


def whole_search(problem: Problem, nothing: Array) -> Array:
    starts = usual_starts(len(problem.objective.mean))
    point, *rest = search(problem.emitter, problem.objective, problem.normals, ITERATIONS, starts)
    return vector([*point, *rest])


def corners(problem: Problem, given: Array) -> Array:
    *best, level, margin = given
    return np.vstack(region(problem.emitter, problem.objective, vector(best), level, margin)[:2])


def box(problem: Problem, given: Array) -> Array:
    m = len(problem.objective.mean)
    center, sides = given[:m], np.tril(given[m:].reshape(m, m))
    floor = floor_of(
        problem.objective, Box(center, sides, TRACE.solve(sides, TRACE.eye(m)), TRACE.zeros(m), False, False)
    )
    return vector([floor.value, *widths_in(problem.objective, center, sides)])
