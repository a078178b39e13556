"""A model with its kinks and jumps rounded off, each over a width that is data.

Every kink has a *gap*, which is zero on it: the argument of ``Abs``, the difference between the sides of a comparison,
a norm. Rounding replaces ``|gap|`` by ``sqrt(gap^2 + width^2)``, and a width of zero leaves the kink as it is.
Jumps become ramps only on request, because a ramp passes through values that the model never takes.
"""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.differentiation import gradient, moved_by
from symlmg.codegen.ir.routine import Routine
from symlmg.fields import Array
from symlmg.fields.trace import TRACE, Node, call, equal, is_finite, less, vector, where

from .differentiable import Differentiable, Formulas, replayed
from .stages import StageData


class _Rounder:
    """Rewrites the nodes between ``point`` and ``outputs``. It adds an input to the routine for each width."""

    def __init__(self, sharp: Formulas, point: Array, outputs: Array, ramps: Node) -> None:
        self.ramps, self.has_jumps, self.smooth = ramps, False, sharp.smooth
        self.routine, self.point, self.new = sharp.routine, point, {node: node for node in point}
        #: The width for each gap of the model as it was given.
        self.widths: dict[Node, Node] = {}
        for node in moved_by(point, outputs):
            self.new[node] = self._rounded(node, *map(self._now, node.args))
        self.outputs = vector(map(self._now, outputs))

    def _now(self, value: Any) -> Any:
        return self.new.get(value, value)

    def _width(self, gap: Node) -> Node:
        if gap not in self.widths:
            self.widths[gap] = self.routine.array(f"width{len(self.routine.ports)}").item()
        return self.widths[gap]

    def _rounded(self, node: Node, *args: Any) -> Any:
        op, given, a = None if node in self.smooth else node.op, node.args[0], args[0]
        if op == "where":
            return self._chosen(given, *args[1:])
        if op == "fabs":
            width = self._width(given)
            return where(equal(width, 0), call("fabs", a), call("sqrt", a * a + width * width))
        if op == "sqrt":
            return call("sqrt", a + self._width(node) * self._width(node))
        if op in ("asin", "acos"):
            width = self._width(call("sqrt", 1 - given * given))
            return call(op, a / (1 + width * width))
        if op == "pow" and given in self.new and (type(args[1]) is Node or 0 < args[1] < 1):
            return call("pow", a + self._width(given), args[1])
        return node.graph.node(node.op, *args, data=node.data)

    def _chosen(self, condition: Node, then: Any, otherwise: Any) -> Any:
        if condition not in self.new or condition.op == "equal" or any(map(_is_bookkeeping, condition.args)):
            return where(self._now(condition), then, otherwise)
        if condition.op == "not":
            return self._chosen(condition.args[0], otherwise, then)
        left, right = condition.args
        if condition.op == "less":
            return self._blended(self._now(left), self._now(right), self._width(right - left), then, otherwise)
        if condition.op == "and":
            return self._chosen(left, self._chosen(right, then, otherwise), otherwise)
        if {left.op, right.op} == {"less", "equal"} and set(left.args) == set(right.args):
            return self._chosen(left if left.op == "less" else right, then, otherwise)
        return self._chosen(left, then, self._chosen(right, then, otherwise))

    def _blended(self, left: Any, right: Any, width: Node, then: Any, otherwise: Any) -> Any:
        """The branches differ by a bend times the gap, which becomes a hyperbola, and a jump, which becomes a ramp."""
        gap, difference = right - left, then - otherwise
        if {then, otherwise} == {left, right}:
            bend, jump = 1.0 if then == right else -1.0, 0.0
        else:
            normal = gradient(gap, self.point)
            bend = gradient(difference, self.point) @ normal * TRACE.reciprocal(vector([normal @ normal]))[0]
            jump = difference - bend * gap
        root, half = call("sqrt", gap * gap + width * width), width * width / 2
        above = then + half / (root + gap) * (bend - jump / root)
        below = otherwise + half / (root - gap) * (bend + jump / root)
        # A guard's other branch may have no value on this side.
        blends = less(call("fabs", gap), 1e15 * width) & is_finite(difference + bend)
        if jump != 0:
            self.has_jumps = True
            blends &= less(0, self.ramps) | less(call("fabs", jump), call("fabs", bend) * root)
        return where(less(left, right), where(blends, above, then), where(blends, below, otherwise))


def _is_bookkeeping(side: Any) -> bool:
    """Whether a comparison with this only tests for infinity, or puts a remainder in its range."""
    return side.op == "fmod" if type(side) is Node else side == np.inf


class Rounded(Differentiable):
    """A data row ends in the widths: those of a step's kinks and of the final cost's; and in one for ramps, or zero."""

    def __init__(self, model: Differentiable) -> None:
        super().__init__(model.structure)
        self.unrounded, self.sharp = model, model.formulas
        sharp = self.sharp
        ramps = sharp.routine.array("ramps").item()
        self.running = _Rounder(sharp, np.concatenate([sharp.x, sharp.u]), sharp.step, ramps)
        self.ending = _Rounder(sharp, sharp.x, sharp.end, ramps)
        self.widths = [*self.running.widths.values(), *self.ending.widths.values()]
        self.width += len(self.widths) + 1
        data = vector([*sharp.data, *self.widths, ramps])
        self.formulas = Formulas(sharp.routine, sharp.x, sharp.u, data, self.running.outputs, self.ending.outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return rounded, (self.unrounded,)

    def with_limits(self) -> "Rounded":
        return rounded(self.unrounded.with_limits())

    @property
    def has_jumps(self) -> bool:
        """If not, it is continuous for certain."""
        return self.running.has_jumps or self.ending.has_jumps

    def widened(self, numbers: StageData, widths: Array, *, ramps: bool) -> StageData:
        """The numbers of the sharp model, as this one takes them."""
        data = numbers.data
        return numbers._replace(data=np.hstack([data, np.tile(np.append(widths, ramps), (len(data), 1))]))

    def _gaps_at(self, point: Array) -> Array:
        inputs = dict(zip([*self.sharp.x, *self.sharp.u, *self.sharp.data], point))
        return replayed(vector([*self.running.widths, *self.ending.widths]), inputs)

    @cached_property
    def gaps_of_step(self) -> Routine:
        routine = Routine("gaps")
        x, u, row = routine.array("x", self.n), routine.array("u", self.m), routine.array("row", self.width)
        return routine.returns(out=self._gaps_at(np.concatenate([x, u, row[2 * self.m :]])))

    @cached_property
    def _gaps_of_rows(self) -> Runner:
        routine = Routine("gaps")
        return Runner(routine.returns(out=self._gaps_at(routine.array("row", self.n + self.m + len(self.sharp.data)))))

    @cached_property
    def _fixed_at_first(self) -> list[int]:
        steered = {*self.sharp.u, *moved_by(self.sharp.u, self.running.widths)}
        return [i for i, gap in enumerate(self.running.widths) if gap not in steered]

    def gaps(self, states: Array, controls: Array, data: Array) -> Array:
        """Each kink's gap at each time; NaN where it has none, or no control can move it."""
        data = data[:, 2 * self.m :]
        rows = [states, np.vstack([controls, controls[-1]]), np.broadcast_to(data, (len(states), data.shape[1]))]
        gaps, count = self._gaps_of_rows(np.hstack(rows)), len(self.running.widths)
        gaps[0, self._fixed_at_first] = gaps[-1, :count] = gaps[:-1, count:] = np.nan
        return np.where(np.isfinite(gaps), gaps, np.nan)


@lru_cache(maxsize=64)
def rounded(model: Differentiable) -> Rounded:
    return Rounded(model)
