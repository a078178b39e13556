"""The zero-sum linear-quadratic game: ``x+ = A x + B u + D w`` and stage cost ``(x'Qx + u'Ru - gamma^2 w'w) / 2``."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from symlmg.algebra.gausspoly import FieldName
from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, Kind
from symlmg.fields.choice import require_numbers
from symlmg.fields.linalg import definiteness
from symlmg.inputs.matrices import float_definiteness
from symlmg.lq.conditions import Conditions, positive
from symlmg.lq.equations.bad_modes import Unstabilisable, require_stabilisable, spectral_radius
from symlmg.lq.equations.doubling import lyapunov_sum
from symlmg.lq.equations.stabilising import NoSolution, float_guesses, nominal_prices
from symlmg.lq.equations.units import balancing_units, units_of
from symlmg.lq.riccati import (
    Breakdown,
    Unbounded,
    check_saddle,
    control_sizes,
    riccati_step,
    stage_form,
    without_idle_controls,
)
from symlmg.models.criteria import Criterion
from symlmg.models.policies import GaussianPolicy

from .infinite_horizon import seen_through, view_of_differences
from .lq_problem import LQProblem, read_terms
from .lqr import LQSolution
from .recursion import Stages, backward

#: How far back to look for the step at which an infinite game breaks down.
SEARCHED_STEPS = 2000
NEWTON_STEPS = 5


class LQGameSolution(LQSolution):
    """As for ``lqr``; the worst disturbance is ``w = -adversary_K x - adversary_k``."""

    _rules = (
        "gamma**2 I - discount D' S D positive definite",
        "the cost after the adversary's reply strictly convex in the control",
    )

    @classmethod
    def solve(cls, problem: LQProblem, choice: FieldName = None) -> Self:
        if problem.steps is not None or problem.kind == Kind.SYMBOLIC:
            return super().solve(problem, choice)
        stages = _seen_stages(problem)
        F, n = stages.F[0, 1:, 1:] * np.sqrt(stages.discount), stages.W.shape[1]
        require_stabilisable(F[:, :n], F[:, n + problem.adversaries :])
        with suppress(NoSolution, Unbounded, Unstabilisable):
            if _stationary_feasible(stages):
                return super().solve(problem, choice)
        try:
            backward(stages, np.zeros((1 + n, 1 + n)), SEARCHED_STEPS, FLOAT)
        except Unbounded as error:
            raise type(error)(
                f"An infinite horizon has no solution, and neither has one of {SEARCHED_STEPS} steps. {error}"
            ) from None
        except IllPosedError:
            pass
        raise Breakdown(
            "The game breaks down over an infinite horizon: the adversary's gain grows without bound. "
            "Raise gamma; smallest_gamma gives the threshold."
        )

    def _shown(self) -> list[tuple[str, Any]]:
        if self.problem.steps is None:
            return [*super()._shown(), ("adversary_K", self.adversary_K)]
        return super()._shown()

    def _further_conditions(self) -> Conditions:
        """Past a blow-up the equation has solutions again, but their control does not stabilise the plant alone."""
        if self.problem.steps is not None:
            return ()
        stages, field, d = self.problem.stages(self.field), self.field, self.problem.adversaries
        F, H = stages.F[0, 1:, 1:], stages.H[0, 1:, 1:]
        own = np.r_[0, 1 + d : len(H)]
        if definiteness(H[np.ix_(own, own)], field) == (1, []):
            return positive([self.values[0, 1, 1]])
        pole = F[:, :1] - F[:, 1 + d :] @ self.gains[0, d:, 1:]
        return positive((1 - stages.discount * pole * pole).flat)

    @cached_property
    def adversary_K(self) -> Any:
        return self.over_time(self.gains[:, : self.problem.adversaries, 1:])

    @cached_property
    def adversary_k(self) -> Any:
        return self.over_time(self._feedback(slice(self.problem.adversaries))[1])

    @cached_property
    def adversary(self) -> GaussianPolicy:
        """Call it as ``adversary(x, t)`` for the worst ``w``."""
        return self._policy(*self._feedback(slice(self.problem.adversaries)))

    @cached_property
    def smallest_gamma(self) -> float:
        return _threshold(self.problem)


def _seen_stages(problem: LQProblem) -> Stages:
    stages = problem.stages(FLOAT)
    view = problem.steps is None and view_of_differences(stages, FLOAT)
    return seen_through(view, stages, FLOAT) if view else stages


def _stationary_feasible(stages: Stages) -> bool:
    F, H = stages.F[0, 1:, 1:] * np.sqrt(stages.discount), stages.H[0, 1:, 1:]
    units = balancing_units(F, H)
    F, H = without_idle_controls(units.dynamics(F), units.form(H), FLOAT)
    prices = nominal_prices(F, H)
    # Free controls may leave the gain open, which a slight price settles.
    for cost in (H, H + 1e-10 * prices) if prices.any() else (H,):
        for S in float_guesses(F, cost):
            with suppress(Unbounded, np.linalg.LinAlgError), np.errstate(all="ignore"):
                if _is_saddle(F, cost, S, stages.adversaries):
                    return True
    return False


def _is_saddle(F: Array, H: Array, S: Array, adversaries: int) -> bool:
    """Whether Newton's method, from a guess, finds the game's value.

    Past a blow-up the equation has solutions again, but their control does not stabilise the plant alone.
    """
    n = len(F)
    for _ in range(NEWTON_STEPS):
        gain, value = riccati_step(F, H, S, FLOAT)
        both, alone = (F[:, :n] - F[:, n + first :] @ gain[first:] for first in (0, adversaries))
        sizes = control_sizes(F, H, S, FLOAT)
        # A state that costs next to nothing holds the rounding of what cancelled in it, and of the other states.
        parts = (sizes[:n] + sizes[n:] @ abs(gain)) ** 2
        units = units_of(np.maximum(abs(np.diagonal(S)), 1e-6 * np.maximum(parts, abs(S).max())))
        if abs(units.form(value - S)).max() <= 1e-8:
            check_saddle(stage_form(F, H, S, FLOAT), len(H) - n, adversaries, sizes, FLOAT)
            return max(spectral_radius(both), spectral_radius(alone)) <= 1 + 1e-9
        if (correction := lyapunov_sum(both, value - S, FLOAT)) is None:
            break
        S = S + correction
    return False


def _feasible(problem: LQProblem, gamma: float, *, mended: bool = True) -> bool:
    stages = _seen_stages(replace(problem, gamma=gamma))
    if problem.steps is None:
        return _stationary_feasible(stages)
    try:
        backward(stages, problem.final_form(FLOAT), problem.steps, FLOAT, mended=mended)
    except Breakdown:
        return False
    return True


def _threshold(problem: LQProblem) -> float:
    plain = replace(problem, D=None, gamma=None)
    require_numbers("smallest_gamma", plain, problem.D)
    solution = LQSolution.solve(plain, FLOAT)
    S = abs(solution.values[-(problem.steps or 1) :, 1:, 1:])
    D = abs(FLOAT.array(problem.D))
    size = np.sqrt((D * (S @ D)).sum(axis=-2).max(initial=0)) or 1.0
    low, high = size * 1e-15, size * 1e15
    if _feasible(problem, low):
        return 0.0
    if not _feasible(problem, high):
        raise Breakdown(
            "No gamma is large enough: the adversary drives a mode that the cost leaves on the unit circle."
        )
    low, high = _narrowed(partial(_feasible, problem), low, high, 1e-5)
    # Nearer than that, every step is all but singular, which would set off the mending for nothing.
    mended = _loses_digits(plain, solution.values)
    return float(_narrowed(partial(_feasible, problem, mended=mended), low, high, 1e-10)[1])


def _narrowed(is_above: Callable[[float], bool], low: float, high: float, share: float) -> tuple[float, float]:
    while high > low * (1 + share):
        middle = low**0.5 * high**0.5
        low, high = (low, middle) if is_above(middle) else (middle, high)
    return low, high


def _loses_digits(plain: LQProblem, values: Array) -> bool:
    """Whether, with no adversary, the recursion needs its mending, or has a control that costs nothing."""
    if plain.steps is None or float_definiteness(FLOAT.array(plain.R)) < 1:
        return True
    try:
        unmended = backward(plain.stages(FLOAT), plain.final_form(FLOAT), plain.steps, FLOAT)[1]
    except IllPosedError:
        return True
    found, exact = (np.diagonal(stack, axis1=1, axis2=2)[:, 1:] for stack in (unmended, values))
    return not np.allclose(found, exact, rtol=1e-12, atol=0)


def lq_game(
    system: Any, Q: Any, R: Any, criterion: Criterion, *, D: Any, gamma: Any, field: FieldName = None, **terms: Any
) -> LQGameSolution:
    """The saddle point of the game, in which the adversary sees the control before it moves.

    ``terms`` are the further cost terms of ``lqr``. The game needs ``gamma^2 I - discount D' S D > 0`` at each step.

    >>> import symlmg as sl
    >>> game = sl.lq_game(sl.LinearSystem(0.5, 1), 1, 1, sl.AverageCost(), D=1, gamma=2)
    >>> round(game.smallest_gamma, 6)
    1.118034
    """
    if D is None or gamma is None:
        raise InputError("lq_game needs both D and gamma; with no adversary, use lqr.")
    return LQGameSolution.solve(
        LQProblem(system, Q, R, criterion, D=D, gamma=gamma, **read_terms(terms, "lq_game")), field
    )


def smallest_gamma(system: Any, Q: Any, R: Any, criterion: Criterion, *, D: Any, N: Any = None) -> float:
    """The threshold above which ``lq_game`` has a solution, by bisection."""
    if D is None:
        raise InputError("smallest_gamma needs D, the matrix through which the adversary acts.")
    return _threshold(LQProblem(system, Q, R, criterion, D=D, gamma=1, N=N))
