"""The game and its relatives on finite systems.

For the Renyi parameter ``alpha``, with ``tilt = alpha - 1``::

    v + c = cost + log(E exp(tilt * discount * v(next))) / tilt

The game is the linear limit ``alpha = 1``, and the LMDP is ``alpha = 0``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeAlias, TypeVar, overload

import numpy as np

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, Field, Kind, choose_field, kind_of
from symlmg.fields.symbols import require_numbers
from symlmg.inputs.durations import read_step
from symlmg.inputs.reading import read_float, read_scalar
from symlmg.inputs.types import Numbers, StateFunction, Values
from symlmg.models.composition import Composable, require_same_dynamics
from symlmg.models.criteria import AverageCost, Criterion, Discounted, FiniteHorizon, FirstExit, at_step
from symlmg.models.finite import FiniteSystem, Tabular
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Record
from symlmg.progress import progress

from .factored import multiplied, with_rows
from .finite_problem import TabularGame, final_costs, terminal_mask
from .graphs import require_exit, require_one_class, support
from .grid import Grid
from .infinite_costs import chain_walls, stand_ins
from .interpolation import GridFunction
from .linear_equations import policy_value
from .newton import Tilted, solve_tilted
from .policy_tables import PassivePolicy, TiltedPolicy, following_value
from .scales import CostUnits, discounted
from .tilting import soft_expectation, tilted

#: An array by state; on a grid, a function or one for each step.
Value = TypeVar("Value", covariant=True)
#: A number or a function for the states, or one for each step.
StateCost: TypeAlias = Numbers | StateFunction | Sequence[StateFunction]
Passive: TypeAlias = Numbers | GaussianPolicy | None


def presented(system: Any, values: Array, finite: bool, field: Field) -> Any:
    """Values (times, states) as users index them: functions on a grid, and otherwise vectors."""
    if isinstance(system, Grid):
        items = tuple(GridFunction(system.mesh, row.reshape(system.shape)) for row in values)
    elif field.exact:
        items = tuple(field.result(field.array(row)) for row in values)
    else:
        return values if finite else values[0]
    return items if finite else items[0]


@dataclass(frozen=True, eq=False, repr=False)
class TabularSolution(Record, Composable, Generic[Value]):
    """``value`` has one entry for each state, or is a function on a grid; for a finite horizon it is indexed by ``t``.

    Under ``AverageCost`` it sums to zero over the states, but for any whose values are so huge that they would round
    the others away.
    """

    game: TabularGame
    field: Field
    #: (times, states), as the user's kind of number.
    values: Array
    average_cost: Any = None
    alpha: float = 1.0
    #: The values less an offset, where that rounds away digits that the policy needs.
    reduced: Array | None = None

    def _shown(self) -> list[tuple[str, Any]]:
        value: Any = self.value
        first = ("value", value) if self.game.steps is None else ("value[0]", value[0])
        return [first, ("average_cost", self.average_cost)]

    @property
    def system(self) -> Tabular:
        return self.game.system

    @property
    def criterion(self) -> Criterion:
        return self.game.criterion

    @property
    def free_symbols(self) -> frozenset[Any]:
        return self.game.free_symbols

    @property
    def conditions(self) -> tuple[Any, ...]:
        """Inequalities on the symbols under which the formulas hold."""
        return self.game.conditions

    @property
    def kind(self) -> Kind:
        return kind_of(self.values)

    @cached_property
    def value(self) -> Value:
        return presented(self.system, self.values, self.game.steps is not None, self.field)

    @cached_property
    def policy(self) -> TiltedPolicy:
        return TiltedPolicy(self)

    @cached_property
    def adversary(self) -> PassivePolicy:
        """The optimal adversary's factor, and the distribution of the action once it is applied."""
        self._require_linear("an adversary that restores the passive policy")
        return PassivePolicy(self)

    def subs(self, values: Values) -> "TabularSolution[Value]":
        game = self.game.subs(values)
        return solve_game(game) if self.free_symbols else self

    def transitions(self, t: int | None = None) -> Any:
        """The controlled chain, as a matrix (state, next)."""
        t = read_step(t, self.game.steps)
        if self.alpha == 1:
            return self.system.chain(self.policy.probabilities(t=t)).copy()
        return multiplied(tilted(self.game.chain(t), following_value(self, t), -1.0)[1])

    def equivalent_cost(self) -> Array:
        """The state cost under which the game has this value and this average cost, and so this policy.

        With random dynamics the policies differ slightly, since the game cannot tilt the plant's own noise.
        """
        require_numbers("equivalent_cost", self.values)
        if self.game.has_walls:
            raise IllPosedError("The game has no equivalent of an infinite cost, since it cannot keep clear of a wall.")
        return cost_of_value(self.game, FLOAT.array(self.values), float(self.average_cost or 0))

    def _require_linear(self, what: str) -> None:
        if self.alpha != 1:
            raise InputError(f"Only the game (alpha = 1) has {what}; solve it on this solution's equivalent_cost().")

    def _combined(self, weights: tuple[Any, ...], others: tuple[Any, ...]) -> "TabularSolution[Value]":
        parts = (self, *others)
        for part in parts:
            part._require_linear("solutions that add and scale")
            require_same_dynamics(self.game, part.game)
        factors = [read_scalar(weight, "The factor") for weight in weights]
        field = choose_field(*factors, *(part.values for part in parts))

        def combine(*arrays: Any) -> Array:
            total = sum(field.array(array) * field.array(factor) for array, factor in zip(arrays, factors))
            return field.restore(total)

        game = self.game.with_costs(combine, *(part.game for part in others))
        average = None if self.average_cost is None else combine(*([part.average_cost] for part in parts))[0]
        return TabularSolution(game, field, combine(*(part.values for part in parts)), average)


def cost_of_value(game: TabularGame, values: Array, average: float = 0.0) -> Array:
    discount = float(game.criterion.discount)
    if game.steps is None:
        return values[0] + average - discount * (game.chain() @ values[0])
    return np.array([values[t] - discount * (game.chain(t) @ values[t + 1]) for t in range(game.steps)])


def _backward(game: TabularGame, cost: Array, final: Array, tilt: float, field: Field) -> Array:
    steps, discount = game.criterion.steps, field.array(game.criterion.discount)
    values = field.zeros((steps + 1, game.system.size))
    values[steps] = final
    for t in progress(reversed(range(steps)), "backups", steps):
        following = discounted(values[t + 1], discount)
        values[t] = at_step(cost, t, 1) + soft_expectation(game.chain(t, field), following, tilt)
    return values


def _require_well_posed(chain: Any, criterion: Criterion, terminal: Array) -> Array | None:
    """For an average cost, the mask of the recurrent class."""
    if isinstance(criterion, FirstExit):
        require_exit(chain, terminal, "under the passive policy")
    return require_one_class(chain, "under the passive policy") if isinstance(criterion, AverageCost) else None


def _linear(game: TabularGame, cost: Array, final: Array, field: Field) -> tuple[Array, Any]:
    """The game's values (times, states), and its average cost or zero."""
    if game.steps is not None:
        return _backward(game, cost, final, 0.0, field), field.zero
    chain, terminal = game.chain(0, field), terminal_mask(game.system, game.criterion)
    _require_well_posed(chain, game.criterion, terminal)
    value, average = policy_value(chain, cost, field.array(game.criterion.discount), terminal, final, field=field)
    return value[None], average


def _nonlinear(game: TabularGame, cost: Array, final: Array, alpha: float, tilt: float) -> tuple[Array, float]:
    """The same for its relatives."""
    if game.steps is not None:
        return _backward(game, cost, final, tilt, FLOAT), 0.0
    chain, terminal = game.chain(), terminal_mask(game.system, game.criterion)
    walls = chain_walls(chain, game.walls, terminal)
    moves = chain
    if walls.any():
        source = stand_ins(walls)
        chain = with_rows(chain, source)
        cost = cost[source]
        terminal = terminal[source]
        final = final[source]
        moves = support(tilted(chain, np.where(walls, np.inf, 0.0), tilt)[1])
    recurrent = _require_well_posed(moves, game.criterion, terminal)
    problem = Tilted(chain, cost, tilt, float(game.criterion.discount), terminal, final, walls, recurrent)
    value, average = solve_tilted(problem, alpha)
    return np.where(walls, np.inf, value)[None], average


def _solve_in_floats(game: TabularGame, alpha: float) -> TabularSolution[Any]:
    criterion, terminal = game.criterion, terminal_mask(game.system, game.criterion)
    cost, final = FLOAT.array(game.cost), final_costs(game.system, criterion)
    cost = np.where(terminal, 0.0, cost) if terminal.any() else cost
    units = CostUnits.of(cost, terminal, final)
    cost, final = units.cost(cost), units.final_cost(final)
    if alpha == 1:
        values, average = _linear(game, cost, final, FLOAT)
    else:
        values, average = _nonlinear(game, cost, final, alpha, (alpha - 1) / units.factor)
    values, reduced = units.values(values, criterion, average)
    average_cost = units.average(average) if isinstance(criterion, AverageCost) else None
    return TabularSolution(game, FLOAT, values, average_cost, alpha, reduced)


def _require_no_walls(game: TabularGame) -> None:
    if game.has_walls:
        raise InputError(
            "cost or final is infinite at some state, and so is the value wherever the passive policy can reach it. "
            "Give a finite cost, or use solve_mdp or solve_lmdp with alpha below 1, whose controllers keep clear of it."
        )


def solve_game(game: TabularGame, choice: Any = None) -> TabularSolution[Any]:
    _require_no_walls(game)
    if (field := game.field(choice)) is FLOAT:
        return _solve_in_floats(game, 1.0)
    values, average = _linear(game, field.array(game.cost), final_costs(game.system, game.criterion, field), field)
    average = field.result(average) if isinstance(game.criterion, AverageCost) else None
    return TabularSolution(game, field, field.restore(values), average)


@overload
def solve_lmdp(
    system: Grid, cost: StateCost, criterion: FiniteHorizon, *, passive: Passive = None, alpha: float = 0
) -> TabularSolution[tuple[GridFunction, ...]]: ...


@overload
def solve_lmdp(
    system: Grid,
    cost: StateCost,
    criterion: Discounted | AverageCost | FirstExit,
    *,
    passive: Passive = None,
    alpha: float = 0,
) -> TabularSolution[GridFunction]: ...


@overload
def solve_lmdp(
    system: FiniteSystem, cost: StateCost, criterion: Criterion, *, passive: Passive = None, alpha: float = 0
) -> TabularSolution[Array]: ...


def solve_lmdp(
    system: Tabular, cost: StateCost, criterion: Criterion, *, passive: Passive = None, alpha: float = 0
) -> TabularSolution[Any]:
    """The linearly solvable MDP (``alpha = 0``) or another member of its Renyi family, on a finite system or a grid.

    The controller reweights the passive *transitions*, by ``exp(-v(next))`` for every ``alpha``; see
    ``.transitions()``. Work is in logarithms, so large costs do not underflow. With ``alpha`` below one, a state of
    infinite cost is a wall that is never entered, and the value is infinite where there is no keeping clear of walls.

    Parameters
    ----------
    system : a ``FiniteSystem`` or a ``Grid``
    cost : one number for each state, or a function of the states. A list gives one for each step
    criterion : any of the four
    passive : probabilities (states, actions), by default uniform; on a grid, also a ``GaussianPolicy``
    alpha : the order of the divergence. At one this is ``solve_lmg``

    Returns
    -------
    A solution with ``value``, ``policy`` and ``average_cost``.

    Examples
    --------
    >>> import symlmg as sl
    >>> chain = sl.FiniteSystem([[0.5, 0.5], [0, 1]])
    >>> sl.solve_lmdp(chain, [800, 0], sl.FirstExit([1])).value
    array([800.69314718,   0.        ])
    """
    game = TabularGame(system, cost, criterion, passive)
    alpha = read_float(alpha, "alpha")
    if alpha == 1:
        return solve_game(game)
    require_numbers("solve_lmdp", game)
    if alpha > 1:
        _require_no_walls(game)
    return _solve_in_floats(game, alpha)
