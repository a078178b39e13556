"""What the trajectory planners take and return."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.reading import read_count, read_floats, read_vector
from symlmg.inputs.types import Numbers
from symlmg.models.criteria import FiniteHorizon, require_known_horizon
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Record

MOST_STEPS = 1_000_000

#: A ``GaussPoly``, an expression or a matrix; or one for each step.
Cost: TypeAlias = GaussPoly | Numbers | Sequence[GaussPoly | Numbers] | None


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory(Record):
    """A planned run, and feedback about it.

    Attributes
    ----------
    states, controls : with the shapes (steps + 1, n) and (steps, m)
    cost : their total cost
    K : the feedback gains (steps, m, n)
    iterations : how many the solver made
    violation : the most by which any constraint is broken, in that constraint's own units

    Examples
    --------
    >>> import symlmg as sl
    >>> result = sl.ilqr(sl.LinearSystem(1, 1), 0, sl.FiniteHorizon(2, final=sl.quadratic(1)), 3, R=1)
    >>> result.states.ravel().round(6), result.shifted().states.ravel().round(6)
    (array([3., 2., 1.]), array([2., 2., 2.]))
    """

    states: Array
    controls: Array
    cost: float
    K: Array
    iterations: int
    limits: Array | None = dataclasses.field(repr=False)
    violation: float = dataclasses.field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        self._set(cost=float(self.cost), violation=float(self.violation))
        super().__post_init__()

    @cached_property
    def policy(self) -> GaussianPolicy:
        """``policy(x, t) = controls[t] - K[t] (x - states[t])``, within the limits."""
        k = -self.controls - (self.K @ self.states[:-1, :, None])[..., 0]
        return GaussianPolicy.computed(np.zeros((k.shape[1],) * 2), self.K, k, self.limits)

    def shifted(self, steps: int = 1) -> "Trajectory":
        """A warm start for later, to pass as ``controls``: the first steps are dropped, and the last is repeated."""
        steps = min(read_count(steps, "steps"), len(self.controls))
        later = np.minimum(np.arange(len(self.states)) + steps, len(self.controls) - 1)
        return Trajectory(self.states[later], self.controls[later[:-1]], np.nan, self.K[later[:-1]], 0, self.limits)


def read_horizon(criterion: object) -> int:
    require_known_horizon(criterion, "A planner")
    if not isinstance(criterion, FiniteHorizon) or not criterion.steps:
        raise InputError("criterion must be FiniteHorizon(steps), with at least one step: a plan is a finite sequence.")
    read_count(criterion.steps, "The number of steps of a planner", most=MOST_STEPS)
    if criterion.discount.dtype == object:
        require_numbers("A planner", criterion.discount)
    return criterion.steps


def read_start(x0: object, n: int | None) -> Array:
    start = read_vector(x0, "x0", n)
    if start.dtype == object:
        require_numbers("x0", start)
    return FLOAT.array(start)


def read_guess(controls: Numbers | Trajectory | None, steps: int, m: int) -> Array:
    """First controls (steps, m): zeros, one control for all steps, one for each, or an earlier result's."""
    guess = np.zeros((steps, m))
    if isinstance(controls, Trajectory):
        if controls.controls.shape[1:] != (m,):
            raise InputError(f"controls is a result for another system; give one with {m} controls at each step.")
        controls = controls.controls[np.minimum(np.arange(steps), len(controls.controls) - 1)]
    if controls is not None:
        array = read_floats(controls, "controls")
        if array.shape not in ((steps, m), (m,), ()) and not (m == 1 and array.shape == (steps,)):
            raise InputError(f"controls has shape {array.shape}; give ({steps}, {m}), or one control for all steps.")
        guess[:] = array.reshape(-1, m) if array.size > 1 else array.ravel()
    return guess
