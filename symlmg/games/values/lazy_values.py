"""Value functions that are derived when they are asked for, in the field that is asked for."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.recipes import Recipe, no_code
from symlmg.algebra.terms import Blocks
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Field, Kind, choose_field, exact_field, symbols_in
from symlmg.games.game_problem import Game
from symlmg.inputs.reading import read_count
from symlmg.inputs.substitution import substitute
from symlmg.inputs.types import Values
from symlmg.lq.conditions import Conditions, joined
from symlmg.lq.equations.lyapunov import FEW_STATES
from symlmg.models.criteria import AverageCost, FiniteHorizon, is_any_horizon

from .convergence import convergence_conditions
from .far_values import far_value
from .horizon import Horizon
from .stationary_values import stationary_engine

if TYPE_CHECKING:
    from .any_horizon.open_values import OpenValues

TOLERANCE = 1e-10
#: With more states, or a higher degree, a formula for any horizon is not derived just to be shown.
SHOWN_STATES, SHOWN_DEGREE = 3, 4


class Solver:
    """A game, with what has been derived for it so far. ``choice`` is the user's choice of field, if any."""

    def __init__(self, game: Game, choice: Any = None, tolerance: float = TOLERANCE) -> None:
        self.game, self.choice, self.tolerance = game, choice, tolerance
        self.field = choose_field(game, field=choice)
        if choice is None and game.kind == Kind.EXACT and self.is_series:
            self.field = FLOAT
        self._engines: dict[Field, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**{name: value for name, value in vars(self).items() if name != "formulas"}, "_engines": {}}

    @cached_property
    def formulas(self) -> "OpenValues":
        from .any_horizon.open_values import OpenValues

        return OpenValues(self.game)

    @cached_property
    def is_brief(self) -> bool:
        """Whether those formulas are quick to derive, and fit to be shown."""
        game = self.game
        is_small = game.system.dim <= SHOWN_STATES and max(game.cost.degree, game.final.degree) <= SHOWN_DEGREE
        return is_small and self.has_formulas

    @property
    def has_formulas(self) -> bool:
        game = self.game
        is_polynomial = all(block.is_polynomial for cost in (game.cost, game.final) for block in cost.blocks())
        return is_polynomial or (game.system.is_gaussian and game.passive.limits is None)

    @property
    def is_series(self) -> bool:
        game = self.game
        return game.steps is None and not all(block.is_polynomial for block in game.cost.blocks())

    @cached_property
    def may_cancel(self) -> bool:
        game = self.game
        return any(cost.recipe.may_cancel for cost in (game.costs if game.steps is None else (*game.costs, game.final)))

    @property
    def free_symbols(self) -> frozenset[Any]:
        return self.game.free_symbols

    @property
    def kind(self) -> Kind:
        if self.free_symbols or self.field is choose_field(self.game):
            return self.game.kind
        return {"exact": Kind.EXACT, "float64": Kind.FLOAT}.get(self.field.name, Kind.MULTIPRECISION)

    @cached_property
    def conditions(self) -> Conditions:
        return joined(self.game.conditions, convergence_conditions(self.game))

    def subs(self, values: Values) -> "Solver":
        solver = Solver(self.game.subs(values), self.choice, self.tolerance)
        solver.require_finite()
        return solver

    def require_finite(self) -> None:
        """Refuse an infinite stationary value at once, unless that depends on symbols that are still free."""
        game = self.game
        if game.steps is not None:
            return
        if not self.free_symbols:
            self.value(0).blocks()
        elif game.system.dim <= FEW_STATES and not self.is_series:
            convergence_conditions(game)

    def engine(self, field: Field) -> Any:
        if field.exact and self.is_series:
            # Either of these refuses a series that diverges.
            _ = self.conditions if self.free_symbols else self.engine(FLOAT)
            return self.formulas
        if field not in self._engines:
            game, finite = self.game, self.game.steps is not None
            self._engines[field] = Horizon(game, field) if finite else stationary_engine(game, field, self.tolerance)
        return self._engines[field]

    def value(self, t: Any) -> GaussPoly:
        """``t`` is a whole number, or a formula."""
        is_plain = isinstance(t, int) and not is_any_horizon(self.game.criterion)
        return GaussPoly(ValueRecipe(self, t) if is_plain else AnyTimeValue(self, t))

    def following(self, t: int) -> GaussPoly:
        """The value that the choice at step ``t`` looks ahead to."""
        return self.value(0 if self.game.steps is None else t + 1)

    @property
    def shares_terms(self) -> bool:
        """Whether one table serves all times."""
        return self.game.steps is not None and self.game.system.is_gaussian and self.engine(FLOAT).shares

    def average_cost(self) -> Any:
        if isinstance(self.game.criterion, AverageCost):
            return self.field.result(self.engine(self.field).average)
        return None

    def error_bound(self, points: Array) -> Array:
        return self.engine(FLOAT).error_bound(points) if self.is_series else np.zeros(len(points))


class WeightedSum(Solver):
    """Solved games added up, with no new solve."""

    def __init__(self, weights: tuple[Array, ...], parts: tuple[Solver, ...]) -> None:
        self.weights, self.parts = weights, parts
        super().__init__(parts[0].game.with_costs(self._sum, *(part.game for part in parts[1:])), parts[0].choice)

    def _sum(self, *items: Any) -> Any:
        return sum(item * weight[()] for item, weight in zip(items, self.weights))

    @cached_property
    def conditions(self) -> Conditions:
        return joined(*(part.conditions for part in self.parts))

    def subs(self, values: Values) -> "Solver":
        return WeightedSum(substitute(self.weights, values), substitute(self.parts, values))

    def value(self, t: int) -> GaussPoly:
        return self._sum(*(part.value(t) for part in self.parts))

    @property
    def shares_terms(self) -> bool:
        return False

    def average_cost(self) -> Any:
        costs = [part.average_cost() for part in self.parts]
        return None if costs[0] is None else self._sum(*costs)

    def error_bound(self, points: Array) -> Array:
        return sum(abs(float(w)) * part.error_bound(points) for w, part in zip(self.weights, self.parts))  # type: ignore[return-value]


class KnownValue(Solver):
    """A stationary game whose value is given, as it is after a fit."""

    def __init__(self, game: Game, known: GaussPoly) -> None:
        super().__init__(game)
        self.known = known

    def value(self, t: int) -> GaussPoly:
        return self.known


def _value_terms(field: Field, solver: Solver, t: int) -> Blocks:
    return solver.engine(field).value(t)


class ValueRecipe(Recipe):
    def __init__(self, solver: Solver, t: int) -> None:
        super().__init__(_value_terms, solver.game.system.dim, (), (solver, t))
        self.solver, self.t, self.may_cancel = solver, t, solver.may_cancel
        del self.conditions

    @cached_property
    def conditions(self) -> Conditions:  # type: ignore[override]
        self._oldest_first(lambda recipe: "conditions" in vars(recipe), lambda recipe: recipe.conditions)
        return self.solver.conditions

    @property
    def sources(self) -> tuple[Recipe, ...]:
        game = self.solver.game
        return tuple(cost.recipe for cost in (game.costs if game.steps is None else (*game.costs, game.final)))

    def _oldest_first(self, is_known: Callable[[Recipe], bool], ask: Callable[[Recipe], Any]) -> None:
        """A value may be the cost of the next game, over and over. Asking in this order keeps the stack shallow."""
        for recipe in self.lineage(lambda recipe: not is_known(recipe), sources=True)[:-1]:
            if isinstance(recipe, ValueRecipe):
                ask(recipe)

    def blocks(self, field: Field) -> Blocks:
        self._oldest_first(lambda recipe: field in recipe._blocks, lambda recipe: recipe.blocks(field))
        return super().blocks(field)

    def subs(self, values: Values, done: dict[int, Recipe] | None = None) -> Recipe:
        """A game checks its new numbers for itself, so conditions that are costly to derive can wait."""
        if self.solver.game.system.dim <= FEW_STATES or self.free_symbols.isdisjoint(values):
            return super().subs(values, done)
        return self.rebuilt(values, {})

    @property
    def field(self) -> Field:
        return self.solver.field

    @cached_property
    def variables(self) -> tuple[tuple[Any, ...], ...]:
        self._oldest_first(lambda recipe: "variables" in vars(recipe), lambda recipe: recipe.variables)
        return tuple(dict.fromkeys(names for cost in self.sources for names in cost.variables))

    @property
    def effort(self) -> float:
        steps = self.solver.game.steps
        if steps is not None:
            return steps - self.t
        return 0 if not self.solver.is_series else 1 if self.solver.is_brief else np.inf

    @property
    def is_open(self) -> bool:  # type: ignore[override]
        return self.field.exact and self.solver.is_series

    @property
    def series_length(self) -> int:  # type: ignore[override]
        if not self.solver.is_series:
            return 0
        discount = float(self.solver.game.criterion.discount)
        fading = int(-45 / np.log(discount)) if 0 < discount < 1 else 0
        return max(2 * self.solver.engine(FLOAT).series.steps, fading) + 32

    @property
    def formula_conditions(self) -> Conditions:
        game = self.solver.game
        if not (self.is_open and symbols_in(game.system, game.passive, game.criterion.discount)):
            return ()
        if not self.solver.has_formulas:
            return ()
        self.blocks(self.field)
        return self.solver.formulas.distinct_rates(self.solver.conditions)

    def rebuilt(self, values: Values, done: dict[int, Recipe]) -> Recipe:
        return ValueRecipe(self.solver.subs(values), self.t)

    def diff(self, symbol: Any) -> Recipe:
        game = self.solver.game
        if symbol in symbols_in(game.system, game.passive, game.criterion.discount):
            return super().diff(symbol)
        # Values are linear in the costs, so nothing needs deriving in symbols.
        changed = game.with_costs(lambda cost: GaussPoly(cost.recipe.diff(symbol)))
        return type(self)(Solver(changed, self.solver.choice, self.solver.tolerance), self.t)

    def deferred(self, function: Recipe, symbol: Any) -> Recipe:
        from symlmg.algebra.symbolic.deferred import DeferredDerivative

        return DeferredDerivative(function, symbol, symbol)

    def trace(self, emitter: Any, point: Array, orders: tuple[int, ...]) -> Array:
        from .value_traces import has_recursion, traced_recursion

        if not has_recursion(self.solver):
            return super().trace(emitter, point, orders)
        return traced_recursion(emitter, self.solver.game, self.t, point, orders)


class AnyTimeValue(ValueRecipe):
    """A value whose horizon or time is a formula, or was one before ``subs``."""

    def __init__(self, solver: Solver, t: Any) -> None:
        steps: Any = solver.game.steps
        if symbols_in(t):
            from symlmg.fields.exact import rationalised

            t = rationalised(t)
        else:
            t = read_count(t if isinstance(t, int) else float(t), "t")
        super().__init__(solver, t)
        self.make = _any_time_terms
        self.left: Any = steps - t
        if not symbols_in(self.left):
            self.left = int(self.left)
        if (self.left < 0) == True:  # noqa: E712
            raise InputError(f"t is {t}, past the horizon; give a step from 0 to {steps}.")
        if symbols_in(t) and not solver.game.is_constant:
            raise InputError(f"t is {t}, but the problem varies in time, so it has no formula in t; give a number.")
        self.data = solver, t, self.left

    @cached_property
    def conditions(self) -> Conditions:  # type: ignore[override]
        return joined(self.solver.conditions, [self.t >= 0, self.t <= self.t + self.left])

    @property
    def is_open(self) -> bool:  # type: ignore[override]
        return not isinstance(self.left, int)

    @property
    def field(self) -> Field:
        return exact_field() if symbols_in(self.t) else self.solver.field

    @property
    def effort(self) -> float:
        return self.left if not self.is_open else 1 if self.solver.is_brief else np.inf

    def subs(self, values: Values, done: dict[int, Recipe] | None = None) -> Recipe:
        return self if self.free_symbols.isdisjoint(values) else self.rebuilt(values, {})

    def rebuilt(self, values: Values, done: dict[int, Recipe]) -> Recipe:
        solver = self.solver if self.solver.free_symbols.isdisjoint(values) else self.solver.subs(values)
        return AnyTimeValue(solver, self.t if isinstance(self.t, int) else self.t.xreplace(values))

    def diff(self, symbol: Any) -> Recipe:
        if symbol in symbols_in(self.t, self.solver.game.steps):
            raise InputError(f"{symbol} counts whole steps, so it has no derivative; subtract two values instead.")
        return super().diff(symbol)

    def trace(self, emitter: Any, point: Array, orders: tuple[int, ...]) -> Array:
        if symbols_in(self.t, self.solver.game.steps):
            raise no_code()
        return super().trace(emitter, point, orders)


def _any_time_terms(field: Field, solver: Solver, t: Any, left: Any) -> Blocks:
    game = solver.game
    if not isinstance(left, int):
        return solver.formulas.over(left)
    if not field.exact and game.is_constant and (blocks := far_value(game, left, field)) is not None:
        return blocks
    if symbols_in(t, game.steps):
        return Horizon(
            replace(game, criterion=FiniteHorizon(left, final=game.final, discount=game.criterion.discount)), field
        ).value(0)
    return solver.engine(field).value(t)
