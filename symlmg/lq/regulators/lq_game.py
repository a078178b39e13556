"""The zero-sum linear-quadratic game: ``x+ = A x + B u + D w`` and stage cost ``(x'Qx + u'Ru - gamma^2 w'w) / 2``."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, Unpack, overload

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Kind
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.any_size import in_any_size
from symlmg.inputs.matrices import float_definiteness
from symlmg.inputs.types import FieldChoice, Inequalities, Numbers, Scalar
from symlmg.lq.conditions import Conditions, read_assumed
from symlmg.lq.equations.bad_modes import Unstabilisable, require_stabilisable
from symlmg.lq.equations.stabilising import NoSolution
from symlmg.lq.results import Matrices
from symlmg.lq.riccati import Breakdown, Unbounded
from symlmg.models.criteria import AverageCost, Criterion, Discounted, FiniteHorizon, require_known_horizon
from symlmg.models.linear import LinearSystem, read_linear
from symlmg.models.policies import GaussianPolicy
from symlmg.models.protocols import ForeignSystem
from symlmg.models.records import Timeline

from .infinite_horizon import seen_through, view_of_differences
from .lq_problem import LQProblem, Terms, read_terms
from .lq_solution import LQSolution, Value
from .lq_stages import Stages
from .recursion import backward
from .saddles import has_saddle, lasting_saddle

#: How far back to look for the step at which an infinite game breaks down.
SEARCHED_STEPS = 2000


class LQGameSolution(LQSolution[Value]):
    """As for ``lqr``; the worst disturbance is ``w = -adversary_K x - adversary_k``."""

    _gain_names = ("K", "k", "adversary_K", "adversary_k")

    @classmethod
    def solve(cls, problem: LQProblem, choice: FieldChoice = None, assumed: Conditions = ()) -> Self:
        if problem.steps is not None or problem.kind == Kind.SYMBOLIC:
            return super().solve(problem, choice, assumed)
        stages = _seen_stages(problem)
        F, n = stages.F[0, 1:, 1:] * np.sqrt(stages.discount), stages.W.shape[1]
        require_stabilisable(F[:, :n], F[:, n + problem.adversaries :])
        with suppress(NoSolution, Unbounded, Unstabilisable):
            if _stationary_feasible(stages):
                return super().solve(problem, choice, assumed)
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

    def _further_conditions(self) -> Conditions:
        """Past a blow-up the equation has solutions again, but their control does not stabilise the plant alone."""
        if self.problem.steps is not None:
            return ()
        stages = self.problem.stages(self.field)
        F, H, S, gain = stages.F[0, 1:, 1:], stages.H[0, 1:, 1:], self.values[0, 1:, 1:], self.gains[0, :, 1:]
        return lasting_saddle(F, H, S, gain, stages.adversaries, stages.discount[()], self.field)

    @cached_property
    def adversary_K(self) -> Matrices:
        """The adversary's gain, (d, n) at each step."""
        return self._gain("adversary_K")

    @cached_property
    def adversary_k(self) -> Matrices:
        """The adversary's offset, (d,) at each step."""
        return self._gain("adversary_k")

    @cached_property
    def adversary(self) -> GaussianPolicy:
        """Call it as ``adversary(x, t)`` for the worst ``w``."""
        return self._policy("adversary_K", "adversary_k")

    @cached_property
    def smallest_gamma(self) -> float:
        """The threshold above which this game has a solution."""
        return _threshold(self.problem)


def _seen_stages(problem: LQProblem) -> Stages:
    stages = problem.stages(FLOAT)
    view = problem.steps is None and view_of_differences(stages, FLOAT)
    return seen_through(view, stages, FLOAT) if view else stages


def _stationary_feasible(stages: Stages) -> bool:
    return has_saddle(stages.F[0, 1:, 1:] * np.sqrt(stages.discount), stages.H[0, 1:, 1:], stages.adversaries)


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
    require_known_horizon(problem.criterion, "smallest_gamma")
    plain = replace(problem, D=None, gamma=None)
    require_numbers("smallest_gamma", plain, problem.D)
    solution: LQSolution[Any] = LQSolution.solve(plain, FLOAT)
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
    mended = solution.has_mended or float_definiteness(FLOAT.array(plain.R)) < 1
    return float(_narrowed(partial(_feasible, problem, mended=mended), low, high, 1e-10)[1])


def _narrowed(is_above: Callable[[float], bool], low: float, high: float, share: float) -> tuple[float, float]:
    while high > low * (1 + share):
        middle = low**0.5 * high**0.5
        low, high = (low, middle) if is_above(middle) else (middle, high)
    return low, high


@overload
def lq_game(
    system: LinearSystem | ForeignSystem,
    Q: Numbers,
    R: Numbers,
    criterion: FiniteHorizon,
    *,
    D: Numbers,
    gamma: Scalar,
    assume: Inequalities = None,
    field: FieldChoice = None,
    **terms: Unpack[Terms],
) -> LQGameSolution[Timeline[GaussPoly]]: ...


@overload
def lq_game(
    system: LinearSystem | ForeignSystem,
    Q: Numbers,
    R: Numbers,
    criterion: Discounted | AverageCost,
    *,
    D: Numbers,
    gamma: Scalar,
    assume: Inequalities = None,
    field: FieldChoice = None,
    **terms: Unpack[Terms],
) -> LQGameSolution[GaussPoly]: ...


@overload
def lq_game(
    system: LinearSystem | ForeignSystem,
    Q: Numbers,
    R: Numbers,
    criterion: Criterion,
    *,
    D: Numbers,
    gamma: Scalar,
    assume: Inequalities = None,
    field: FieldChoice = None,
    **terms: Unpack[Terms],
) -> LQGameSolution[Any]: ...


@in_any_size
def lq_game(
    system: LinearSystem | ForeignSystem,
    Q: Numbers,
    R: Numbers,
    criterion: Criterion,
    *,
    D: Numbers,
    gamma: Scalar,
    assume: Inequalities = None,
    field: FieldChoice = None,
    **terms: Unpack[Terms],
) -> LQGameSolution[Any]:
    """The saddle point of the game, in which the adversary sees the control before it moves.

    The disturbance enters through ``D`` (n, d), at the price ``gamma``. ``system``, ``Q``, ``R``, ``criterion``,
    ``assume``, ``field`` and the further cost ``terms`` are as for ``lqr``, and so is the result, which also has the
    adversary's gains. The game needs ``gamma^2 I - discount D' S D > 0`` at each step.

    >>> import symlmg as sl
    >>> game = sl.lq_game(sl.LinearSystem(0.5, 1), 1, 1, sl.AverageCost(), D=1, gamma=2)
    >>> round(game.smallest_gamma, 6)
    1.118034
    """
    if D is None or gamma is None:
        raise InputError("lq_game needs both D and gamma; with no adversary, use lqr.")
    problem = LQProblem(read_linear(system), Q, R, criterion, D=D, gamma=gamma, **read_terms(terms, "lq_game"))
    return LQGameSolution.solve(problem, field, read_assumed(assume, problem))


def smallest_gamma(
    system: LinearSystem | ForeignSystem,
    Q: Numbers,
    R: Numbers,
    criterion: Criterion,
    *,
    D: Numbers,
    N: Numbers | None = None,
) -> float:
    """The threshold above which ``lq_game`` has a solution, by bisection.

    ``system``, ``Q``, ``R``, ``criterion``, ``D`` and ``N`` are those of that game, in numbers.

    >>> import symlmg as sl
    >>> round(sl.smallest_gamma(sl.LinearSystem(0.5, 1), 1, 1, sl.AverageCost(), D=1), 6)
    1.118034
    """
    if D is None:
        raise InputError("smallest_gamma needs D, the matrix through which the adversary acts.")
    return _threshold(LQProblem(read_linear(system), Q, R, criterion, D=D, gamma=1, N=N))
