"""Value functions that are derived when they are asked for, in the field that is asked for."""

from typing import Any

from ..algebra.gausspoly import GaussPoly
from ..algebra.recipes import Recipe
from ..algebra.terms import Blocks
from ..fields import Field, Kind, choose_field, symbols_in
from ..fields.reading import Values
from .horizon import Horizon
from .problem import Game


class Solver:
    """A game, with what has been derived for it so far. ``choice`` is the user's choice of field, if any."""

    def __init__(self, game: Game, choice: Any = None) -> None:
        self.game, self.choice = game, choice
        self.field = choose_field(game, field=choice)
        self._engines: dict[Field, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Solver, (self.game, self.choice)

    @property
    def free_symbols(self) -> frozenset[Any]:
        return self.game.free_symbols

    @property
    def kind(self) -> Kind:
        if self.free_symbols or self.field is choose_field(self.game):
            return self.game.kind
        return {"exact": Kind.EXACT, "float64": Kind.FLOAT}.get(self.field.name, Kind.MULTIPRECISION)

    def subs(self, values: Values) -> "Solver":
        return Solver(self.game.subs(values), self.choice)

    def engine(self, field: Field) -> Any:
        if field not in self._engines:
            self._engines[field] = Horizon(self.game, field)
        return self._engines[field]

    def value(self, t: int) -> GaussPoly:
        return GaussPoly(ValueRecipe(self, t))


def _value_terms(field: Field, solver: Solver, t: int) -> Blocks:
    return solver.engine(field).value(t)


class ValueRecipe(Recipe):
    def __init__(self, solver: Solver, t: int) -> None:
        super().__init__(_value_terms, solver.game.system.dim, (), (solver, t), solver.game.conditions)
        self.solver, self.t = solver, t

    @property
    def field(self) -> Field:
        return self.solver.field

    @property
    def effort(self) -> int:
        return (self.solver.game.steps or 0) - self.t

    def rebuilt(self, values: Values, done: dict[int, Recipe]) -> Recipe:
        return ValueRecipe(self.solver.subs(values), self.t)

    def diff(self, symbol: Any) -> Recipe:
        game = self.solver.game
        if symbol in symbols_in(game.system, game.passive, game.criterion.discount):
            return super().diff(symbol)
        # Values are linear in the costs, so nothing needs deriving in symbols.
        changed = game.with_costs(lambda cost: GaussPoly(cost.recipe.diff(symbol)))
        return ValueRecipe(Solver(changed, self.solver.choice), self.t)
