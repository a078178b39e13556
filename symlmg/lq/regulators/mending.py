"""Working again, with more digits, the steps of a recursion in which float64 loses its own."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.floats import square_root
from symlmg.inputs.matrices import float_definiteness
from symlmg.lq.riccati import CANCELLED, Breakdown, Unbounded

from .lq_stages import Stage, Stages

#: Costs that differ by more than this may leave a value whose soft directions are lost in the rounding of its stiff.
STIFF = 1e9


def least_eigenvalues(forms: Array) -> Array:
    """Of each form in a stack, over the variables that it prices, in the units that make its diagonal one."""
    roots = FLOAT.reciprocal(np.sqrt(abs(np.diagonal(forms, axis1=-2, axis2=-1))))
    scaled = forms * roots[..., None] * roots[..., None, :] + np.eye(forms.shape[-1]) * (roots == 0)[..., None]
    return abs(np.linalg.eigvalsh(scaled)).min(axis=-1)


def is_graded(forms: Array) -> bool:
    """Whether a form in floats holds a small cost that is only just more than the rounding of a huge one."""
    if np.count_nonzero(forms) == np.count_nonzero(np.diagonal(forms, axis1=-2, axis2=-1)):
        return False
    with suppress(np.linalg.LinAlgError):
        least = least_eigenvalues(forms)
        return bool(((least > 2 * FLOAT.epsilon) & (least < 1 / STIFF)).any())
    return False


def is_stiff(stage: Stage, V: Array, value: Array, graded: bool) -> bool:
    """Whether rounding the entries of ``value`` may drown what a cheap control or a graded cost adds to it."""
    prices, sizes = abs(np.diagonal(stage.H))[len(V) :], stage.sizes(V, FLOAT)[len(V) :]
    cheap = ((prices > 0) & (STIFF * prices < sizes * sizes)).any()
    return bool((cheap or graded) and least_eigenvalues(value[1:, 1:]) < CANCELLED)


def fine_field(stages: Stages, final: Array) -> Field:
    """Multiprecision with digits to spare beyond the spread of the costs."""
    from symlmg.fields.multiprecision import with_digits

    costs = abs(np.concatenate([np.diagonal(stages.H, 0, 1, 2).ravel(), np.diagonal(final)]))
    decades = np.ptp(np.log10(costs[costs > 0])) if costs.any() else 0
    return with_digits(20 * (3 + int(decades) // 20))


class Mender:
    """Mends the steps at which the controls all but cancel a cost, as they do one that stands for a constraint.

    If every control has a price, what is left is real, and multiprecision finds it. Otherwise it is rounding.
    """

    def __init__(self, stages: Stages, gains: Array, values: Array, field: Field) -> None:
        self.stages, self.gains, self.values, self.field = stages, gains, values, field
        self.graded = field is FLOAT and is_graded(stages.H[:, 1:, 1:])
        #: The values that float64 cannot hold, by step.
        self.precise: dict[int, Array] = {}
        self.has_mended = False
        #: What each step adds to the value, once the reworked steps of a constant problem repeat.
        self.steady_cost: Any = None
        #: The earliest step whose value is known to more digits, and that value.
        self.held: tuple[int, Any] = (2 * len(values) + values.shape[1], None)
        if field is FLOAT and is_graded(values[-1, 1:, 1:]):
            self.precise[len(gains)] = self.fine.array(values[-1])

    @cached_property
    def fine(self) -> Field:
        return fine_field(self.stages, self.values[-1])

    @cached_property
    def is_convex(self) -> bool:
        size, H = self.values.shape[1], self.stages.H.astype(float)
        own = np.r_[1:size, size + self.stages.adversaries : H.shape[1]]
        return min(map(float_definiteness, (H[:, own[:, None], own], self.values[-1, 1:, 1:].astype(float)))) >= 0

    def step(self, t: int) -> None:
        if self.steady_cost is not None:
            return self._repeat(t)
        stage, V = self.stages.at(t), self.values[t + 1] * self.stages.discount
        if t + 1 in self.precise and self._redone(stage, t, stiff=True):
            return None
        try:
            self.gains[t], self.values[t], _ = stage.solved(V, self.stages.adversaries, self.field)
        except Unbounded as error:
            if isinstance(error, Breakdown) or self.field is not FLOAT or not self.is_convex:
                raise
            # The value of a convex cost is convex, so any negative curvature in it is rounding.
            self.has_mended, root = True, square_root(self.values[t + 1, 1:, 1:])
            self.values[t + 1, 1:, 1:] = root @ root.T
            V = self.values[t + 1] * self.stages.discount
            self.gains[t], self.values[t], _ = stage.solved(V, self.stages.adversaries, self.field)
        return self._mend(stage, V, t)

    def _mend(self, stage: Stage, V: Array, t: int) -> None:
        field, size, value = self.field, len(V), self.values[t]
        sizes = stage.sizes(V, field)
        M = stage._replace(risk=None).form(V, field)[0] / sizes / sizes[:, None]
        left = abs(value / sizes[:size] / sizes[:size, None])
        lost = (np.diagonal(left) < CANCELLED * abs(np.diagonal(M)[:size]))[1:].any()
        if field is FLOAT:
            stiff = is_stiff(stage, V, value, self.graded)
            if (stiff or lost or _nearly_singular(M[size:, size:])) and self._redone(stage, t, stiff=stiff):
                return
        if lost:
            reach = 1 + sizes[size:] @ abs(self.gains[t]) / sizes[:size]
            residue = left <= 16 * len(M) * field.epsilon * reach * reach[:, None]
            spent = np.diagonal(residue) & (np.arange(size) > 0)
            self.has_mended, value[residue & (spent | spent[:, None])] = True, field.zero

    def _redone(self, stage: Stage, t: int, *, stiff: bool) -> bool:
        """A huge cost swamps the rest of the value for up to one step per state before it cancels, so start there."""
        fine, stages, size = self.fine, self.stages, self.values.shape[1]
        if not _is_priced(stage.H[size:, size:]):
            return False
        start = min(t + size, len(self.gains))
        start, value = self.held if self.held[0] <= start else (start, fine.array(self.values[start]))
        discount = fine.array(stages.discount)
        try:
            for s in reversed(range(t, start)):
                following = value
                gain, value, _ = stages.at(s).converted(fine).solved(following * discount, stages.adversaries, fine)
                self.keep(s, gain, value, stiff=stiff)
        except Unbounded:
            if t + 1 in self.precise:
                raise
            return False
        if t + 1 < len(self.gains) and stages.is_constant and self._has_settled(t, value, following):
            self.steady_cost = value[0, 0] - discount * following[0, 0]
        return True

    def keep(self, t: int, gain: Array, value: Array, *, stiff: bool) -> None:
        self.gains[t], self.values[t] = gain, value
        self.held, self.has_mended = (t, value), True
        if stiff and least_eigenvalues(self.values[t, 1:, 1:]) < CANCELLED:
            self.precise[t] = value

    def _has_settled(self, t: int, value: Array, following: Array) -> bool:
        if t in self.precise:
            return bool((abs(value - following) <= 1e25 * self.fine.epsilon * abs(value))[1:].all())
        return bool((self.values[t, 1:] == self.values[t + 1, 1:]).all() and (self.gains[t] == self.gains[t + 1]).all())

    def _repeat(self, t: int) -> None:
        self.gains[t], self.values[t] = self.gains[t + 1], self.values[t + 1]
        self.values[t, 0, 0] = float(self.steady_cost) + self.stages.discount * self.values[t + 1, 0, 0]
        if t + 1 in self.precise:
            value = self.precise[t] = self.precise[t + 1].copy()
            value[0, 0] = self.steady_cost + value[0, 0] * float(self.stages.discount)

    def needs_care(self, t: int) -> bool:
        """Whether step ``t`` must come here, whatever a quick look at it says."""
        return self.steady_cost is not None or t + 1 in self.precise or self.graded


def _is_priced(R: Array) -> bool:
    roots = abs(np.diagonal(R)) ** 0.5
    return bool(roots.all()) and not _nearly_singular(R / roots / roots[:, None])


def _nearly_singular(matrix: Array) -> bool:
    return bool(abs(np.linalg.eigvalsh(matrix)).min() < CANCELLED)
