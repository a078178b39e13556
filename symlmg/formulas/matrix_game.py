"""What ``solve_lmg`` returns for matrices of symbolic size: the values, the policy and the recurrence of a term."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import sympy
from sympy import Identity, MatrixSymbol, ZeroMatrix

from symlmg.errors import InputError
from symlmg.games.policy.tilted import GamePolicy
from symlmg.games.solution import GameSolution
from symlmg.games.solve import solve_lmg
from symlmg.games.values.recurrence import Recurrence
from symlmg.inputs.reading import read_count, read_flag
from symlmg.inputs.types import Numbers
from symlmg.models.criteria import AverageCost, Criterion
from symlmg.models.policies import GaussianPolicy

from .arithmetic import Matrix, congruent, inverse, is_nil, known_of, minus, plain, plus, rebuilder, times, transposed
from .countdown import TIME, over_time, read_horizon, read_time, shown_step, subscripted
from .declarations import AssumedDefinite, AssumedSymmetric, Known
from .matrix_equations import LyapunovSum
from .matrix_function import MatrixGaussPoly, matrix_quadratic
from .matrix_models import MatrixPolicy, MatrixSystem, matrix_policy, read_controlled
from .matrix_scalars import MatrixDeterminant, inner, trace
from .matrix_terms import Bilinear, Bump, MatrixTerm, merged, quadratic_parts, quadratic_terms, slope as slope_of, state
from .matrix_values import MatrixRecord, Origin, shown
from .operands import fresh, read_number, read_operand, read_weight
from .requirements import HasPositiveEigenvalues, IsStable, Requirements, required, together
from .riccati_steps import ValueForm

#: The most steps over which a value is written out.
MOST_STEPS = 24


@dataclass(frozen=True, eq=False, repr=False)
class MatrixGame(MatrixRecord):
    """``value`` is a function of the state, or one for each step. At a symbolic step, it is in terms of the next."""

    system: MatrixSystem
    cost: MatrixGaussPoly
    final: MatrixGaussPoly
    criterion: Criterion
    passive: MatrixPolicy

    usual = GameSolution

    steps = property(lambda self: read_horizon(self.criterion)[0])
    discount = property(lambda self: read_horizon(self.criterion)[1])

    @cached_property
    def habit(self) -> tuple[Matrix, Matrix, Matrix]:
        """The passive policy's covariance, gain and offset."""
        (n, m), passive = self.system.B.shape, self.passive
        cov = read_weight(passive.cov, "passive.cov", m, Known.SEMIDEFINITE)[0]
        return cov, read_operand(passive.K, "passive.K", m, n), read_operand(passive.k, "passive.k", m, 1)

    @cached_property
    def transition(self) -> tuple[Matrix, Matrix, Matrix]:
        """``A``, ``b`` and ``W`` under the passive policy."""
        (A, B, b, W), (cov, K, k) = self.system.plant, self.habit
        return minus(A, times(B, K)), minus(b, times(B, k)), plus(W, congruent(B, cov))

    @cached_property
    def is_quadratic(self) -> bool:
        return all(not term.bumps and term.degree <= 2 for term in self.cost.terms + self.final.terms)

    def _form(self, function: MatrixGaussPoly) -> ValueForm:
        if (parts := quadratic_parts(function.terms, self.system.dim)) is None:
            raise InputError("The cost is not quadratic, so the policy has no gain; use log_density or action_value.")
        return ValueForm(*parts)

    def _function(self, form: ValueForm) -> MatrixGaussPoly:
        return MatrixGaussPoly(self.system.dim, quadratic_terms(*form, state(self.system.dim)))

    def _backed_up(self, following: MatrixGaussPoly) -> MatrixGaussPoly:
        return self.cost + self.discount * following.moved(*self.transition)

    def _unknown(self, t: Any) -> MatrixGaussPoly:
        """A quadratic value in symbols."""
        if not self.is_quadratic:
            raise InputError(
                "Unless the costs are quadratic, a value in matrices needs a whole number of steps to the end; "
                "recurrence() shows what each step does to a term."
            )
        n, taken = self.system.dim, self.free_symbols
        is_affine = not all(map(is_nil, (self.transition[1], self._form(self.cost).s, self._form(self.final).s)))
        v = fresh(subscripted("v", t), n, 1, taken) if is_affine else ZeroMatrix(n, 1)
        V, c = fresh(subscripted("V", t), n, n, taken, AssumedSymmetric), fresh(subscripted("c", t), 1, 1, taken)
        return self._function(ValueForm(V, v, sympy.Symbol(c.name)))

    @cached_property
    def _stationary(self) -> ValueForm:
        """Its constant is what one step adds."""
        (Q, q, c), (A, b, W), discount = self._form(self.cost), self.transition, self.discount
        V = LyapunovSum(transposed(A), Q, discount)
        echo = inverse(minus(Identity(A.rows), times(discount, transposed(A))))
        v = times(echo, plus(q, times(discount, transposed(A), V, b)))
        return ValueForm(V, v, c + discount * (inner(b, V, b) / 2 + inner(v, b) + trace(times(V, W)) / 2))

    def following(self, t: Any) -> MatrixGaussPoly:
        """The value after step ``t``."""
        if t is None:
            is_average = isinstance(self.criterion, AverageCost)
            return self._function(
                self._stationary._replace(c=0 if is_average else self._stationary.c / (1 - self.discount))
            )
        return self._value(t + 1) if (self.steps - t).is_Integer else self._unknown(t + 1)

    def _value(self, t: Any) -> MatrixGaussPoly:
        if t is None:
            return self.following(None)
        if not (left := self.steps - t).is_Integer:
            return self._backed_up(self.following(t))
        (A, b, W), n = self.transition, self.system.dim
        jump, total = (Identity(n), ZeroMatrix(n, 1), ZeroMatrix(n, n)), self.cost * 0
        for k in range(read_count(left, "The number of steps written out in matrices", most=MOST_STEPS)):
            total += self.discount**k * self.cost.moved(*jump)
            jump = times(jump[0], A), plus(jump[1], times(jump[0], b)), plus(jump[2], congruent(jump[0], W))
        return total + self.discount**left * self.final.moved(*jump)

    def _stated(self, t: Any) -> MatrixGaussPoly:
        return replace(self._value(t), conditions=self.conditions)

    @property
    def value(self) -> Any:
        return over_time(self._stated, self.steps, final=True)

    @property
    def average_cost(self) -> sympy.Expr | None:
        """The cost per step under ``AverageCost``, and otherwise None."""
        return plain(self._stationary.c) if isinstance(self.criterion, AverageCost) else None

    @cached_property
    def policy(self) -> "MatrixGamePolicy":
        """The controller's optimal policy."""
        origin = self.origin.of("policy")
        found = MatrixGamePolicy(self, origin=origin, conditions=())
        return replace(found, conditions=together(self.conditions, found.needs()))

    def _shown(self) -> list[tuple[str, Any]]:
        if self.steps is None:
            return [("value", self.value.to_sympy()), ("average_cost", self.average_cost)]
        if self.steps in (0, 1) or (not self.is_quadratic and self.steps in (2, 3)):
            return [("value[0]", self.value[0].to_sympy())]
        if not self.is_quadratic:
            return [("steps", self.steps), *self.recurrence(rank=1, degree=2)._shown()]
        V, v, c = map(plain, self._form(self._backed_up(self._unknown(TIME + 1))))
        linear = [] if is_nil(v) else [("v[t]", v)]
        return [("value[t]", self._unknown(TIME).to_sympy()), ("V[t]", V), *linear, ("c[t]", c)]

    def recurrence(self, *, rank: Any = 1, degree: int = 0) -> Recurrence:
        """How one step changes a term with a polynomial of ``degree`` up to two, times a Gaussian unless ``rank`` is 0.

        The term is ``exp(-e' Sigma^-1 e / 2) (z' S z / 2 + s)`` with ``e = L x - r`` and ``z = F x - f``. ``L`` has
        as many rows as ``x`` unless ``rank`` is a symbol, and neither it nor the dynamics need be invertible. The next
        term is ``term.xreplace(update)``.
        """
        n, (A, b, W), degree = self.system.dim, self.transition, read_count(degree, "degree", most=2)
        if not (isinstance(rank, sympy.Expr) and rank.free_symbols):
            rank = n if read_count(rank, "rank") else 0
        symbol = partial(fresh, taken=self.free_symbols)
        L, r, F, f = symbol("L", rank, n), symbol("r", rank, 1), symbol("F", n, n), symbol("f", n, 1)
        Sigma, S = symbol("Sigma", rank, rank, kind=AssumedDefinite), symbol("S", n, n, kind=AssumedSymmetric)
        g, s, x = symbol("g", n, 1), sympy.Symbol(symbol("s", 1, 1).name), state(n)
        z, bumps = minus(times(F, x), f), (Bump(minus(times(L, x), r), Sigma, ZeroMatrix(rank, rank)),) * (rank != 0)
        parts = [[], [(1, Bilinear(g, Identity(n), z))], [(sympy.S.Half, Bilinear(z, S, z))]][degree]
        term = MatrixGaussPoly(n, merged([MatrixTerm(s, bumps), *(MatrixTerm(c, bumps, (part,)) for c, part in parts)]))
        after = term.moved(A, b, W).terms
        scale = self.discount * sympy.Mul(*(bump.height for bump in after[0].bumps))
        update: dict[Any, Any] = {}
        for bump in after[0].bumps:
            update |= {**_affine_update(L, r, bump.residual), Sigma: plus(bump.width, bump.blur)}
        for factor in (factor for part in after for factor in part.factors):
            update |= _affine_update(F, f, factor.right) | (
                {S: times(scale, S)} if degree == 2 else {g: times(scale, g)}
            )
        update[s] = scale * sympy.Add(*(part.coefficient for part in after if not part.factors))
        variable = fresh("x", n, 1, self.free_symbols)
        return Recurrence((variable,), term.to_sympy(variable), {plain(k): plain(v) for k, v in update.items()})


def _affine_update(slope: MatrixSymbol, offset: MatrixSymbol, column: Matrix) -> dict[Any, Any]:
    n = slope.cols
    return {slope: slope_of(column, n), offset: times(-1, rebuilder({state(n): ZeroMatrix(n, 1)})(column))}


@dataclass(frozen=True, eq=False, repr=False)
class MatrixGamePolicy(MatrixRecord):
    """The passive policy times ``exp(-action_value)``. Under quadratic costs it is ``N(-K x - k, cov)``."""

    game: MatrixGame

    usual = GamePolicy

    is_gaussian = property(lambda self: self.game.is_quadratic)
    cov = property(lambda self: over_time(partial(self._part, 0), self.game.steps))
    K = property(lambda self: over_time(partial(self._part, 1), self.game.steps))
    k = property(lambda self: over_time(partial(self._part, 2), self.game.steps))

    def _gaussian(self, t: Any) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        """``cov``, ``K``, ``k`` and the curvature that the value adds. Only a definite covariance is inverted."""
        game = self.game
        (A, B, b, _), (cov, K, k), (V, v, _) = game.system.plant, game.habit, game._form(game.following(t))
        pull = times(game.discount, transposed(B))
        curvature, gain, offset = times(pull, V, B), times(pull, V, A), times(pull, plus(times(V, b), v))
        if known_of(cov) == Known.DEFINITE:
            tilted = inverse(plus(inverse(cov), curvature))
            means = (times(tilted, plus(times(inverse(cov), own), new)) for own, new in ((K, gain), (k, offset)))
            return tilted, *means, curvature
        shrink = inverse(plus(Identity(B.cols), times(cov, curvature)))
        means = (times(shrink, plus(own, times(cov, new))) for own, new in ((K, gain), (k, offset)))
        return times(shrink, cov), *means, curvature

    def _part(self, index: int, t: Any) -> Matrix:
        return shown(self._gaussian(t)[index])

    def needs(self) -> Requirements:
        """For a Gaussian policy to be proper. Over several steps it is written for the value at step ``t + 1``."""
        game, cov = self.game, self.game.habit[0]
        if game.steps == 0 or not self.is_gaussian:
            return ()
        if min(known_of(game._form(cost).S) for cost in (game.cost, game.final)) >= Known.SEMIDEFINITE:
            return ()
        curvature = self._gaussian(shown_step(game.steps))[3]
        if known_of(cov) == Known.DEFINITE:
            return required(plus(inverse(cov), curvature), Known.DEFINITE)
        return (HasPositiveEigenvalues(plain(plus(Identity(cov.rows), times(cov, curvature)))),)

    def mode(self, x: Numbers, t: Any = None) -> Matrix:
        """Under quadratic costs, the most probable control for the column ``x`` at step ``t``, which is the mean."""
        _, K, k, _ = self._gaussian(read_time(t, self.game.steps))
        return shown(times(-1, plus(times(K, read_operand(x, "x", K.cols, 1)), k)))

    __call__ = mean = mode

    def _action_value(self, t: Any, x: Numbers, u: Numbers) -> sympy.Expr:
        game = self.game
        return game.discount * game.following(t).expect(game.system.step(x, u), game.system.plant.W)

    def action_value(self, t: Any = None) -> Any:
        """``Q(x, u) = discount * E v(x+)`` at step ``t``, as a function of the two columns."""
        return partial(self._action_value, read_time(t, self.game.steps))

    def log_density(self, x: Numbers, u: Numbers, t: Any = None, *, normalise: bool = True) -> sympy.Expr:
        """The log-density of ``u`` at ``x`` and step ``t``. Unless ``normalise``, the log-normaliser stays in it."""
        game, t = self.game, read_time(t, self.game.steps)
        x, u = read_operand(x, "x", game.system.dim, 1), read_operand(u, "u", game.system.control_dim, 1)
        if read_flag(normalise, "normalise") and not self.is_gaussian:
            raise InputError("The normaliser has a formula only for quadratic costs; pass normalise=False.")
        cov, K, k = self._gaussian(t)[:3] if normalise else game.habit
        gap = plus(u, times(K, x), k)
        found = inner(gap, inverse(cov), gap) + sympy.log(MatrixDeterminant(cov)) + cov.rows * sympy.log(2 * sympy.pi)
        return shown(-found / 2) - (0 if normalise else self._action_value(t, x, u))

    def _shown(self) -> list[tuple[str, Any]]:
        t, (n, m) = shown_step(self.game.steps), self.game.system.B.shape
        if self.game.steps == 0:
            return [("steps", 0)]
        if not self.is_gaussian:
            x, u = fresh("x", n, 1, self.free_symbols), fresh("u", m, 1, self.free_symbols)
            last = self.game.steps - (1 if self.game.final.terms or self.game.steps == 1 else 2)
            return [(f"action_value[{last}]", self.action_value(last)(x, u))]
        index = "" if t is None else f"[{t}]"
        parts = {name + index: self._part(i, t) for i, name in ((1, "K"), (2, "k"), (0, "cov"))}
        return [(name, part) for name, part in parts.items() if name[0] != "k" or not is_nil(part)]


def _read_cost(cost: Any, n: Any, name: str) -> MatrixGaussPoly:
    if isinstance(cost, sympy.MatrixExpr):
        return matrix_quadratic(read_operand(cost, name, n, n))
    if isinstance(cost, MatrixGaussPoly) and cost.dim == n:
        return cost
    is_number = cost is None or not (callable(cost) or isinstance(cost, list | tuple) or np.ndim(cost))
    if not is_number or (number := read_number(0 if cost is None else cost, name)).free_symbols:
        raise InputError(
            f"{name} must be one function of {n} coordinates, from gaussian, quadratic or GaussPoly.from_sympy; or a "
            "matrix, or a number."
        )
    return MatrixGaussPoly(n, merged([MatrixTerm(number)]))


def _read_passive(passive: Any, m: Any) -> MatrixPolicy:
    if isinstance(passive, GaussianPolicy) and passive.limits is None:
        cov = read_operand(passive.cov.item() if passive.cov.size == 1 else passive.cov, "passive.cov", m, m)
        return matrix_policy(cov, passive.K, passive.k)
    if passive is not None and not isinstance(passive, MatrixPolicy):
        raise InputError("For a matrix formula, passive must be a GaussianPolicy(cov, K=..., k=...) with no limits.")
    return matrix_policy(Identity(m)) if passive is None else passive


def matrix_game(system: Any, cost: Any, criterion: Any, passive: Any = None) -> MatrixGame:
    system, (steps, discount) = read_controlled(system), read_horizon(criterion)
    cost, passive = _read_cost(cost, system.dim, "cost"), _read_passive(passive, system.control_dim)
    final = _read_cost(None if steps is None else criterion.final, system.dim, "final")
    criterion = criterion if steps is None else replace(criterion, final=final)
    origin = Origin(
        matrix_game, solve_lmg, {"system": system, "cost": cost, "criterion": criterion, "passive": passive}
    )
    conditions = together(system.conditions, passive.conditions, cost.conditions, final.conditions)
    game = MatrixGame(system, cost, final, criterion, passive, origin=origin, conditions=conditions)
    A = game.transition[0]
    if steps is not None:
        return game
    if not game.is_quadratic:
        raise InputError("Over an infinite horizon only a quadratic cost has a matrix formula; use FiniteHorizon.")
    return replace(game, conditions=together(conditions, [IsStable(A, discount)]))
