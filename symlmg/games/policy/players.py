"""What both players know, and the adversary, whose factor on the controller's density is ``exp(+Q)``."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from symlmg.algebra.canonical import merge
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.recipes import Recipe
from symlmg.algebra.terms import Blocks
from symlmg.fields import Array, Field, symbols_in
from symlmg.games.values.lazy_values import Solver
from symlmg.games.values.transitions import Dynamics
from symlmg.inputs.durations import read_step
from symlmg.inputs.points import read_pairs
from symlmg.inputs.types import Limits, Numbers, Seed
from symlmg.lq.any_horizon.timelines import StepFormulas
from symlmg.models.criteria import require_known_horizon
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Record, Timeline


def _action_terms(
    field: Field, value: Blocks, system: LinearSystem, passive: GaussianPolicy, discount: Array, t: int
) -> Blocks:
    blocks = Dynamics(system, passive, field).action_terms(value, t)
    return merge([block.scaled(field.array(discount)) for block in blocks], field)


@dataclass(frozen=True, eq=False, repr=False)
class Player(Record):
    solver: Solver

    def _shown(self) -> list[tuple[str, Any]]:
        return [("states", self.dim), ("controls", self.control_dim), ("steps", self.steps)]

    @property
    def steps(self) -> int | None:
        return self.solver.game.steps

    @property
    def dim(self) -> int:
        return self.solver.game.system.dim

    @property
    def control_dim(self) -> int:
        return self.solver.game.system.control_dim

    @property
    def free_symbols(self) -> frozenset[Any]:
        return self.solver.free_symbols

    def _action_value(self, t: int) -> GaussPoly:
        game = self.solver.game
        data = (game.system, game.passive, game.criterion.discount, t if game.dynamics_vary else 0)
        return GaussPoly(Recipe(_action_terms, self.dim + self.control_dim, (self.solver.following(t).recipe,), data))

    @cached_property
    def _action_values(self) -> Timeline[GaussPoly]:
        return Timeline(self._action_value, 1 if self.steps is None else self.steps, "action values")

    def action_value(self, t: int | None = None) -> GaussPoly:
        """``Q(x, u) = discount * E v(x+)``, as a function of the state followed by the control, at step ``t``."""
        if self.steps is not None and symbols_in(t, self.steps) and t is not None:
            return StepFormulas(None, self._action_value, self.steps - 1)[t]
        return self._action_values[self._step(t)]

    def _step(self, t: int | None) -> int:
        require_known_horizon(self.solver.game.criterion, "A policy at one state")
        return read_step(t, self.steps)


class Adversary(Player):
    """The optimal adversary undoes the controller's tilt, so the control that is applied is a passive one.

    Its methods take states ``x`` (..., n), and the step ``t`` if the horizon is finite. ``limits`` clip the controls.

    >>> import symlmg as sl
    >>> adversary = sl.solve_lmg(sl.LinearSystem(1, 1), 0, sl.FiniteHorizon(1, final=sl.quadratic(2))).adversary
    >>> print(adversary.log_factor(1.0, 2.0, 0), adversary(1.0, 0))
    9.0 [0.]
    """

    def log_factor(self, x: Numbers, u: Numbers, t: int | None = None) -> Array:
        """The log ``(...)`` of the factor by which the controller's density at ``u`` (..., m) is multiplied."""
        x, u, shape = read_pairs(x, u, self.dim, self.control_dim)
        return self.action_value(t)(np.hstack([x, u])).reshape(shape)[()]

    @cached_property
    def _passive(self) -> GaussianPolicy:
        passive = self.solver.game.passive
        K = np.zeros((self.control_dim, self.dim), int) if passive.K is None else passive.K
        return GaussianPolicy(passive.cov, K=K, k=passive.k, limits=passive.limits)

    def mode(self, x: Numbers, t: int | None = None, *, limits: Limits | None = None) -> Array:
        """The most probable applied control ``(..., m)``."""
        return self._passive.mode(x, t, limits=limits)

    __call__ = mode

    def mean(self, x: Numbers, t: int | None = None, *, limits: Limits | None = None) -> Array:
        """The mean applied control ``(..., m)``."""
        return self._passive.mean(x, t, limits=limits)

    def sample(self, x: Numbers, t: int | None = None, rng: Seed = None, *, limits: Limits | None = None) -> Array:
        """One applied control ``(..., m)`` for each state, drawn with ``rng``."""
        return self._passive.sample(x, t, rng, limits=limits)
