"""The traced routines of the descent loop, for any way of expanding a stage."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.numeric.term_tables import Layout, traced_sum
from symlmg.algebra.terms import Block
from symlmg.codegen import compiler
from symlmg.codegen.ir.routine import Routine
from symlmg.fields import FLOAT, Array
from symlmg.fields.linalg import back_substitute, eliminate, symmetrised
from symlmg.fields.trace import TRACE, Node, call, equal, less, minimum, negate, vector, where
from symlmg.games.values.horizon import concatenated
from symlmg.lq.riccati import minimise, stage_form
from symlmg.optimise.box_newton import clipped, descend, held_by_limits

from . import descent_loop


class Numbers(NamedTuple):
    """What a compiled model runs on: one row of ``data`` for all times or one for each, and its tables of terms."""

    data: Array
    tables: tuple[Array, ...]
    discount: float


def _constant_mask(block: Block) -> Array:
    return np.array([block.is_polynomial and not monomial for monomial in block.basis.monomials])


def _without_constant(block: Block) -> Block:
    return replace(block, coefficients=np.where(_constant_mask(block), 0.0, block.coefficients))


def constant_cost(functions: list[Any], discount: float) -> float:
    """The discounted sum of the constants in one ``GaussPoly`` or None at each time."""
    constants = {
        function: sum(block.coefficients[:, _constant_mask(block)].sum() for block in function.blocks(FLOAT))
        for function in set(functions).difference([None])
    }
    return float(discount ** np.arange(len(functions)) @ [constants.get(function, 0.0) for function in functions])


def term_tables(functions: list[Any], *, constants: bool = True) -> tuple[tuple[Layout, ...], tuple[Array, ...]]:
    """Layouts, and for each its table, first rows and end rows, for one ``GaussPoly`` or None at each time.

    Without ``constants``, a search loses no digits to them, and ``constant_cost`` completes its cost.
    """
    distinct = {function: i for i, function in enumerate(dict.fromkeys(functions))}
    which = [distinct[function] for function in functions]
    blocks = [() if function is None else function.blocks(FLOAT) for function in distinct]
    segments = concatenated(blocks if constants else [tuple(map(_without_constant, own)) for own in blocks])
    layouts = tuple(Layout.of(block) for block, _, _ in segments)
    arrays = (
        (np.ascontiguousarray(layout.pack(block)), starts[which], stops[which])
        for layout, (block, starts, stops) in zip(layouts, segments)
    )
    return layouts, tuple(array for three in arrays for array in three)


def with_constant(value: Any, gradient: Array, hessian: Array) -> Array:
    """The form of a second-order expansion, in ``[1, change]``."""
    return np.block([[np.array([[2 * value]], dtype=object), gradient[None]], [gradient[:, None], hessian]])


class Stage:
    """One routine in the making: its data row, whose first entries are the limits, and its tables of terms."""

    def __init__(self, routine: Routine, model: "StageModel") -> None:
        self.routine, self.layouts, m = routine, model.layouts, model.m
        row, self.t = routine.array("data", model.width), routine.index("t")
        self.lower, self.upper, self.data = row[:m], row[m : 2 * m], row[2 * m :]
        self.ranges = []
        for i, layout in enumerate(self.layouts):
            routine.row(f"TERMS{i}", layout.width, self.t)
            self.ranges.append((routine.lookup(f"FIRST{i}", self.t), routine.lookup(f"END{i}", self.t), 10))

    def sum(self, evaluate: Any, size: int) -> Array:
        """The sum of ``evaluate(term)`` over this step's terms."""
        sums = (
            traced_sum(self.routine, f"TERMS{i}", layout, rows, evaluate)
            for i, (layout, rows) in enumerate(zip(self.layouts, self.ranges))
        )
        return sum(sums, TRACE.zeros(size))


class StageModel(ABC):
    """A problem's structure, without its numbers. The first ``n`` and ``m`` entries of a state and a control move."""

    n: int
    m: int
    state_size: int
    control_size: int
    width: int
    layouts: tuple[Layout, ...]
    limited: bool
    curves: bool

    @abstractmethod
    def advance(
        self, stage: Stage, state: Array, u: Array, old_control: Array, gain: Array, blend: Any
    ) -> tuple[Array, Array, Any]:
        """The whole control, the next state and the cost."""

    @abstractmethod
    def expand(self, stage: Stage, state: Array, control: Array, slope: Array | None) -> tuple[Array, Array]:
        """The dynamics' Jacobian and the cost's form. The next value's ``slope`` adds the dynamics' curvature."""

    @abstractmethod
    def expand_final(self, stage: Stage, state: Array) -> Array: ...

    def expand_cost(self, stage: Stage, state: Array, control: Array) -> Array:
        return self.expand(stage, state, control, None)[1]

    def proximal(self, control: Array) -> Array:
        """The change of the control that damping penalises, as forms in ``[1, dx, du]``."""
        return TRACE.eye(1 + self.n + self.m)[-self.m :]

    def extra_change(self, state: Array, control: Array, gain: Array, curvature: Array) -> Any:
        """The expected change of the cost that the form's corner does not hold."""
        return 0.0

    def extra_stake(self, state: Array, control: Array | None, form: Array) -> Any:
        """The part of a cost with this form that depends on the trajectory, but not through its slope."""
        return 0.0

    def _sizes(self, state: Array, control: Array | None, first_state: Array, form: Array) -> list[Any]:
        """The stake of one cost, and the size of what is rounded in it. There is no control in the final cost.

        The stake is each slope times the way to the minimum along it, or the way already gone if that is shorter.
        """
        u = [] if control is None else list(control[: self.m])
        stake, rounded = self.extra_stake(state, control, form), call("fabs", form[0, 0]) / 2
        for i, (value, origin) in enumerate(zip([*state[: self.n], *u], [*first_state[: self.n], *[0.0] * len(u)]), 1):
            slope, curvature, gone = (call("fabs", size) for size in (form[0, i], form[i, i], value - origin))
            stake = stake + 2 * slope * (2 * gone if curvature == 0 else minimum(2 * gone, slope / curvature))
            rounded = rounded + slope * call("fabs", value)
        return [stake, rounded]

    def _forward(self) -> Routine:
        routine, n, m = Routine("forward"), self.n, self.m
        state = routine.array("state", self.state_size)
        old_state = routine.array("old_state", self.state_size)
        old_control = routine.array("old_control", self.control_size)
        gain = routine.array("gain", m, 1 + n)
        length, blend = routine.array("moves", 2)
        stage = Stage(routine, self)
        u = old_control[:m] - gain @ np.concatenate([[length], state[:n] - old_state[:n]])
        if self.limited:
            u = clipped(u, stage.lower, stage.upper)
        control, following, cost = self.advance(stage, state, u, old_control, gain, blend)
        return routine.returns(control=control, following=following, cost=cost)

    def _final(self) -> Routine:
        routine = Routine("final")
        state = routine.array("state", self.state_size)
        first_state = routine.array("first_state", self.state_size)
        form = self.expand_final(Stage(routine, self), state)
        return routine.returns(form=form, sizes=self._sizes(state, None, first_state, form))

    def _measure(self) -> Routine:
        routine = Routine("measure")
        state = routine.array("state", self.state_size)
        control = routine.array("control", self.control_size)
        first_state = routine.array("first_state", self.state_size)
        form = self.expand_cost(Stage(routine, self), state, control)
        return routine.returns(sizes=self._sizes(state, control, first_state, form))

    def _backward(self, second_order: bool) -> Routine:
        routine, n, m = Routine("backward"), self.n, self.m
        state = routine.array("state", self.state_size)
        control = routine.array("control", self.control_size)
        V = symmetrised(routine.array("next_form", 1 + n, 1 + n))
        discount, ridge, *dampings = routine.array("settings", descent_loop.DAMPINGS + m)
        later_scales = routine.array("next_report", descent_loop.SCALES + m)[descent_loop.SCALES :]
        stage, V = Stage(routine, self), V * discount
        jacobian, H = self.expand(stage, state, control, V[0, 1:] if second_order else None)
        H[0, 0] = 0.0
        M = stage_form(np.block([[TRACE.eye(1 + n + m)[:1]], [TRACE.zeros((n, 1)), jacobian]]), H, V, TRACE)
        scales, proximal = _curvatures(M, H, m), self.proximal(control)
        weights = vector(damping + ridge * scale for damping, scale in zip(dampings, _ridges(M, H, scales)))
        M = symmetrised(M + proximal.T @ (proximal * weights[:, None]))
        if self.limited:
            gain, inner = _limited_gain(M, stage.lower - control[:m], stage.upper - control[:m])
            loop = np.vstack([TRACE.eye(1 + n), -gain])
            form = symmetrised(loop.T @ (M @ loop))
        else:
            (gain, form), inner = minimise(M, m, TRACE), M[-m:, -m:]
        pivot, scale, *direction = _first_bad_pivot(inner, scales)
        # A control that changes nothing at this step may need damping at others.
        scales = [
            own if _always_curves(H, i) else where(equal(own, 0), later_scales[i], own)
            for i, own in enumerate(scales, -m)
        ]
        report = [pivot, scale, self.extra_change(state, control, gain, M[-m:, -m:]), *scales]
        # Only an escape reads the direction, and it takes the most curved routine.
        return routine.returns(gain=gain, form=form, report=report + direction * (second_order or not self.curves))

    @cached_property
    def routines(self) -> dict[str, Routine]:
        backward = self._backward(False)
        return {
            "forward": self._forward(),
            "final": self._final(),
            "measure": self._measure(),
            "backward": backward,
            "curved": self._backward(True) if self.curves else backward,
        }

    @cached_property
    def operations(self) -> int:
        """About how many one iteration makes at each step."""
        return 2 * self.routines["forward"].operations() + self.routines["backward"].operations()

    @cached_property
    def loop(self) -> compiler.Loop:
        steps = {name: compiler.step(routine) for name, routine in self.routines.items()}
        return compiler.Loop(descent_loop.improve, SIZE=1 + self.n, **steps)


def _always_curves(H: Array, i: int) -> bool:
    return type(H[i, i]) is not Node and H[i, i] != 0


def _curvatures(M: Array, H: Array, m: int) -> list[Any]:
    """For each control, the size of its curvature. If it has none, the rest of its row stands in, with a minus."""
    sizes = {i: call("fabs", M[i, i]) for i in range(-m, 0)}
    return [
        size if _always_curves(H, i) else where(equal(size, 0), -sum(call("fabs", entry) for entry in M[i]), size)
        for i, size in sizes.items()
    ]


def _ridges(M: Array, H: Array, scales: list[Any]) -> list[Any]:
    """What the ridge is a share of. Any number serves for a control that changes nothing, and none for a slope."""
    return [
        scale if _always_curves(H, i) else where(equal(scale, 0), 1.0, call("fabs", M[i, i]))
        for i, scale in enumerate(scales, -len(scales))
    ]


def _first_bad_pivot(curvature: Array, scales: list[Any]) -> Array:
    """The first pivot that is not positive beyond rounding, or else the last; its scale; and its direction."""
    pivots, upper, _ = eliminate(curvature, curvature[:, :0])
    pivots[1:] -= descent_loop.ROUNDING * np.diagonal(curvature)[1:]
    rows = np.column_stack([pivots, vector(scales), back_substitute(upper, TRACE.eye(len(pivots))).T])
    found = rows[-1]
    for earlier in rows[-2::-1]:
        found = TRACE.where(less(0, earlier[0]), found, earlier)
    return found


def _limited_step(slope: Array, curvature: Array, lower: Array, upper: Array) -> Array:
    """The minimum of a quadratic in a box."""
    m = len(lower)
    if m == 1:
        return clipped(TRACE.where(less(0, curvature[0, 0]), -slope / curvature[0], 0.0), lower, upper)
    units = 1 / TRACE.sqrt(vector(call("fabs", entry) + 1e-300 for entry in np.diagonal(curvature)))
    g, G = slope * units, curvature * units * units[:, None]
    size = TRACE.largest(g) + 1e-150
    g, units = g / size, units * size
    low, high = lower / units, upper / units

    def objective(v: Array) -> tuple[Any, Array, Array]:
        return v @ (g + G @ v / 2), g + G @ v, G

    found = descend(objective, TRACE.zeros(m), 1e12, low, high, 10 + 10 * m, FLOAT.epsilon, escapes=False)[0]
    # Scaling back must not move a control off its limit.
    return TRACE.where(TRACE.less(low, found), TRACE.where(TRACE.less(found, high), found * units, upper), lower)


def _limited_gain(M: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """The best gain within the limits, and the curvature among the free controls. The others get no feedback."""
    m = len(lower)
    slope, curvature = M[-m:, 0], M[-m:, -m:]
    step = _limited_step(slope, curvature, lower, upper)
    free = vector(map(negate, held_by_limits(step, slope + curvature @ step, lower, upper)))
    inner = TRACE.where(free[:, None] & free, curvature, TRACE.eye(m))
    feedback = TRACE.solve(inner, TRACE.where(free[:, None], M[-m:, 1:-m], 0.0))
    return np.column_stack([-step, feedback]), inner
