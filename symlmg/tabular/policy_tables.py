"""Policies over finitely many actions. On a grid they take any state and return controls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import log_softmax, softmax

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, exact_field
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.durations import read_step
from symlmg.inputs.limits import read_limits
from symlmg.inputs.points import read_points
from symlmg.inputs.reading import read_indices, read_rng
from symlmg.inputs.types import Limits, Numbers, Seed
from symlmg.models.costs import Costs, state_cost
from symlmg.models.criteria import FiniteHorizon, FirstExit, at_step
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Record

from .grid import Grid
from .interpolation import GridFunction
from .passive import gaussian_log_density, gaussian_log_weights
from .scales import discounted, shared_and_rest
from .tilting import soft_expectation

if TYPE_CHECKING:
    import sympy

#: Action values within this share of each other are equal but for rounding.
TIE = 1e-12


def following_value(solution: Any, t: int, field: Field = FLOAT, *, relative: bool = True) -> Array:
    """The discounted value that the choice at step ``t`` looks ahead to; if ``relative``, up to a constant."""
    row = t + 1 if isinstance(solution.criterion, FiniteHorizon) else 0
    values = solution.reduced if relative and solution.reduced is not None else solution.values
    return discounted(field.array(values[row]), field.array(solution.criterion.discount))


@dataclass(frozen=True, eq=False, repr=False)
class ActionPolicy(Record, ABC):
    """The methods of every policy, from one score for each action: its log-probability, up to a constant.

    ``x`` holds indices of any shape, or on a grid points (..., n). ``t`` is the step of a finite horizon. On a grid,
    ``limits`` bars the controls outside them, and a result has a last axis for the controls.
    """

    solution: Any
    #: Whether a Gaussian passive policy scores a control by its density, and not by the volume that it stands for too.
    by_density: bool = False

    def _shown(self) -> list[tuple[str, Any]]:
        return [("system", self.system)]

    @property
    def system(self) -> Any:
        return self.solution.system

    @property
    def steps(self) -> int | None:
        return getattr(self.solution.criterion, "steps", None)

    @abstractmethod
    def scores(self, x: Array, t: int) -> Array: ...

    def lookahead(self, x: Array, t: int, tilt: float = 0.0, *, relative: bool = True) -> Array:
        """The discounted next value after each action."""
        require_numbers("A policy", self.solution.values)
        system, value = self.system, following_value(self.solution, t, relative=relative)
        if isinstance(system, Grid):
            rows = system.moves_from(x)
            if system.blur:
                value = system.remembered("blurred", (value, tilt), partial(system.blurred, value, tilt))
        elif len(x) > system.size:
            return self.lookahead(np.arange(system.size), t, tilt, relative=relative)[x]
        else:
            rows = system.stacked[(x[:, None] + system.size * np.arange(system.actions)).ravel()]
        return soft_expectation(rows, value, tilt).reshape(len(x), -1)

    def _barred(self, limits: Limits | None) -> Array:
        """Infinity for each action outside the limits, and zero for the others."""
        if limits is None:
            return np.zeros(self.system.actions)
        if not isinstance(self.system, Grid):
            raise InputError(
                "limits need numeric controls; on a FiniteSystem, give barred actions no passive probability."
            )
        controls = self.system.controls
        low, high = read_limits(limits, controls.shape[1])
        allowed = ((low <= controls) & (controls <= high)).all(axis=1)
        if not allowed.any():
            raise InputError("limits exclude every control of the Grid; widen them.")
        return np.where(allowed, 0, np.inf)

    def _scores_within(self, x: Array, t: int, barred: Array) -> Array:
        scores = self.scores(x, t) - barred
        if barred.any() and (stuck := (scores == -np.inf).all(axis=1)).any():
            raise InputError(f"limits leave no control that the policy can take at {x[stuck.argmax()]}; widen them.")
        return scores

    def _each(self, x: Numbers, t: int | None, limits: Limits | None, reduce: Callable[[Array], Array]) -> Array:
        """``reduce`` of each state's scores, in the shape of the batch."""
        t, system, barred = read_step(t, self.steps), self.system, self._barred(limits)
        if isinstance(system, Grid):
            rows, shape = read_points(x, len(system.shape), "x")
            require_numbers("A policy on a Grid", rows)
            pieces: Iterable[Array] = (FLOAT.array(rows[piece]) for piece in system.pieces(len(rows)))
        else:
            indices = read_indices(x, "x", system.size)
            shape, pieces = indices.shape, [indices.ravel()]
        parts = [reduce(self._scores_within(piece, t, barred)) for piece in pieces if len(piece)]
        result = np.concatenate(parts) if parts else reduce(np.zeros((0, system.actions)))
        return result.reshape(shape + result.shape[1:])[()]

    def _controls(self) -> Array:
        return self.system.controls if isinstance(self.system, Grid) else np.arange(self.system.actions)

    def probabilities(self, x: Numbers | None = None, t: int | None = None, *, limits: Limits | None = None) -> Array:
        """The probability of each action, along the last axis; by default at every state."""
        everywhere = self.system.points if isinstance(self.system, Grid) else np.arange(self.system.size)
        return self._each(everywhere if x is None else x, t, limits, self._normalised)

    def _normalised(self, scores: Array) -> Array:
        return softmax(scores, axis=1)

    def mode(self, x: Numbers, t: int | None = None, *, limits: Limits | None = None) -> Array:
        """The most probable action; on a grid, the control of highest density."""
        return replace(self, by_density=True)._each(
            x, t, limits, lambda scores: self._controls()[scores.argmax(axis=1)]
        )

    __call__ = mode

    def mean(self, x: Numbers, t: int | None = None, *, limits: Limits | None = None) -> Array:
        """The mean control."""
        return self._each(x, t, limits, lambda scores: self._normalised(scores) @ self._controls())

    def sample(self, x: Numbers, t: int | None = None, rng: Seed = None, *, limits: Limits | None = None) -> Array:
        """A random action or control for each state."""
        generator = read_rng(rng)
        return self._each(
            x, t, limits, lambda scores: self._controls()[draw_actions(self._normalised(scores), generator)]
        )

    def costs_with(self, running: Array, control: Any) -> Costs:
        system, criterion = self.system, self.solution.criterion

        def function(table: Any) -> Any:
            if isinstance(system, Grid):
                return GridFunction(system.mesh, FLOAT.array(table).reshape(system.shape))
            return partial(state_cost, table, t=0)

        state = partial(state_cost, tuple(map(function, running)) if running.ndim > 1 else function(running))
        final = function(criterion.final) if isinstance(criterion, FiniteHorizon | FirstExit) else None
        terminal = partial(_mostly, function(criterion.terminal)) if isinstance(criterion, FirstExit) else None
        return Costs(state, control, final, self.steps, criterion.discount, terminal)


def _mostly(share: Callable[[Array], Array], x: Array) -> Array:
    return share(x) > 0.5


def draw_actions(probabilities: Array, rng: np.random.Generator) -> Array:
    running = probabilities.cumsum(axis=1)
    return (running <= rng.random((len(running), 1)) * running[:, -1:]).sum(axis=1)


class PassivePolicy(ActionPolicy):
    """The passive policy, which is also what the optimal adversary turns the controller's policy back into."""

    def scores(self, x: Array, t: int) -> Array:
        game, system = self.solution.game, self.system
        if isinstance(game.passive, GaussianPolicy):
            return (gaussian_log_density if self.by_density else gaussian_log_weights)(game.passive, system, x)
        table = game.probabilities(t)
        with np.errstate(divide="ignore"):
            return np.log(system.mesh.interpolate(table, x) if isinstance(system, Grid) else table[x])

    def log_factor(self, x: Numbers, t: int | None = None) -> Array:
        """The adversary multiplies each action's probability by the exponential of this."""
        t = read_step(t, self.steps)
        return _Factor(self.solution)._each(x, t, None, lambda scores: scores)


class _Factor(ActionPolicy):
    def scores(self, x: Array, t: int) -> Array:
        return self.lookahead(x, t, relative=False)


class TiltedPolicy(ActionPolicy):
    """The passive policy times ``exp(-E v(next))``; for the LMDP and its relatives, times ``E exp(-v(next))``."""

    def scores(self, x: Array, t: int) -> Array:
        tilt = 0.0 if self.solution.alpha == 1 else -1.0
        passive = PassivePolicy(self.solution, self.by_density).scores(x, t)
        ahead = np.where(passive > -np.inf, self.lookahead(x, t, tilt), np.inf)
        # Huge values would round the passive policy away. Where every action meets a wall, it is all that is left.
        least = ahead.min(axis=1, keepdims=True)
        return passive - np.subtract(ahead, least, where=least < np.inf, out=np.zeros(ahead.shape))

    def formula(self, t: int | None = None) -> "sympy.Matrix":
        """The game's probabilities (states, actions) as an exact SymPy matrix."""
        solution, t = self.solution, read_step(t, self.steps)
        field: Field = solution.game.field(exact_field())
        Q = self.system.action_values(following_value(solution, t, field), field)
        weights = solution.game.probabilities(t, field) * field.exp(Q[:, :1] - Q)
        return field.result(weights / weights.sum(axis=1, keepdims=True))

    def _divergence(self, x: Array, u: Array, t: int) -> Array:
        """``KL(passive || policy)`` in the game, and ``KL(policy || passive)`` for its relatives."""
        passive, own = (log_softmax(policy.scores(x, t), axis=1) for policy in (PassivePolicy(self.solution), self))
        first, second = (passive, own) if self.solution.alpha == 1 else (own, passive)
        allowed = first > -np.inf
        return (np.exp(first) * np.subtract(first, second, where=allowed, out=np.zeros(first.shape))).sum(axis=1)

    @property
    def costs(self) -> Costs:
        return self.costs_with(self.solution.game.cost, self._divergence)


class GreedyPolicy(ActionPolicy):
    """The best action of a decision process."""

    def scores(self, x: Array, t: int) -> Array:
        actions = at_step(self.solution.actions, t, 1)
        if not isinstance(self.system, Grid):
            return np.where(actions[x][:, None] == np.arange(self.system.actions), 0, -np.inf)
        scores = -shared_and_rest(self.solution.stage_cost(x, t), axis=1)[1] - self.lookahead(x, t)
        # A tie goes to the action of the nearest node. Another might circle at no cost, and never exit.
        corners, weights = self.system.mesh.stencil(x)
        rows = np.arange(len(x))
        best = scores.max(axis=1)
        solved = actions[corners[rows, weights.argmax(axis=1)]]
        tied = (scores[rows, solved] >= best - TIE * abs(best)) & (best > -np.inf)
        scores[rows[tied], solved[tied]] = np.nextafter(best[tied], np.inf)
        return scores

    def _normalised(self, scores: Array) -> Array:
        return (scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])).astype(float)

    def _paid(self, x: Array, u: Array, t: int) -> Array:
        if isinstance(self.system, Grid):
            u = abs(u[:, None] - self.system.controls).sum(axis=-1).argmin(axis=1)
        return self.solution.stage_cost(x, t)[np.arange(len(x)), u]

    @property
    def costs(self) -> Costs:
        return self.costs_with(np.zeros(self.system.size), self._paid)
