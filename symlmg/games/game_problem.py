"""A game on a linear system, checked as a whole."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from symlmg.algebra.constructors import quadratic
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.errors import InputError
from symlmg.inputs.reading import read_array
from symlmg.inputs.types import Numbers
from symlmg.lq.conditions import joined, model_conditions
from symlmg.models.criteria import Criterion, FiniteHorizon, check_steps
from symlmg.models.linear import LinearSystem
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Model

#: A function of the state, a constant, a matrix ``Q`` for ``x' Q x / 2``, or None for no cost.
Cost: TypeAlias = GaussPoly | Numbers | None


def read_cost(cost: Any, dim: int, name: str) -> GaussPoly:
    """A ``GaussPoly`` of the state. A number is a constant, and a matrix ``Q`` means ``x' Q x / 2``."""
    if isinstance(cost, GaussPoly):
        if cost.dim != dim:
            raise InputError(
                f"{name} has {cost.dim} coordinates but the system has {dim} states; build it with dim={dim}."
            )
        return cost
    if callable(cost):
        raise InputError(
            f"{name} is a function, which has no closed form. Give a GaussPoly, or solve on a Grid of the system."
        )
    array = read_array(0 if cost is None else cost, name)
    if array.shape == (dim, dim):
        return quadratic(array)
    if array.ndim or getattr(array.item(), "free_symbols", None):
        raise InputError(
            f"{name} must be a GaussPoly; for a SymPy expression, use GaussPoly.from_sympy(expr, variables)."
        )
    return GaussPoly.constant(array, dim)


def read_costs(cost: Any, dim: int) -> GaussPoly | tuple[GaussPoly, ...]:
    """One cost, or one for each step."""
    if isinstance(cost, list | tuple) and all(
        callable(c) or c is None or read_array(c, "cost").ndim != 1 for c in cost
    ):
        return tuple(read_cost(item, dim, f"cost[{t}]") for t, item in enumerate(cost))
    return read_cost(cost, dim, "cost")


def read_passive(passive: Any, n: int, m: int) -> GaussianPolicy:
    if not m:
        raise InputError("system has no B; a game needs controls.")
    if passive is None:
        return GaussianPolicy(np.eye(m, dtype=int))
    if not isinstance(passive, GaussianPolicy):
        raise InputError(f"passive is a {type(passive).__name__}; give a GaussianPolicy(cov, K=..., k=...).")
    if passive.control_dim != m or (passive.K is not None and passive.K.shape[-1] != n):
        raise InputError(f"passive does not fit the system; give it a {m} x {m} cov and a {m} x {n} gain K.")
    return passive


@dataclass(frozen=True, eq=False, repr=False)
class Game(Model):
    system: LinearSystem
    cost: Any
    criterion: Criterion
    passive: GaussianPolicy

    def __post_init__(self) -> None:
        n = self.system.dim
        self._set(cost=read_costs(self.cost, n), passive=read_passive(self.passive, n, self.system.control_dim))
        if isinstance(self.criterion, FiniteHorizon):
            self._set(criterion=replace(self.criterion, final=read_cost(self.criterion.final, n, "final")))
        lengths = self.system.lengths | {f"passive.{name}": length for name, length in self.passive.lengths.items()}
        check_steps(self.criterion, lengths | ({"cost": len(self.cost)} if isinstance(self.cost, tuple) else {}))

    @property
    def steps(self) -> int | None:
        return self.criterion.steps if isinstance(self.criterion, FiniteHorizon) else None

    @property
    def final(self) -> GaussPoly:
        return getattr(self.criterion, "final", None) or GaussPoly.constant(0, self.system.dim)

    @property
    def costs(self) -> tuple[GaussPoly, ...]:
        """The distinct running costs."""
        return tuple(dict.fromkeys(self.cost)) if isinstance(self.cost, tuple) else (self.cost,)

    def cost_at(self, t: int) -> GaussPoly:
        """The running cost, or at the horizon the final one."""
        return self.final if t == self.steps else self.cost[t] if isinstance(self.cost, tuple) else self.cost

    @property
    def is_constant(self) -> bool:
        return not self.dynamics_vary and not isinstance(self.cost, tuple)

    @property
    def dynamics_vary(self) -> bool:
        return bool(self.system.lengths or self.passive.lengths)

    @cached_property
    def conditions(self) -> tuple[Any, ...]:
        parts: tuple[Any, ...] = (self.passive, *self.costs, self.final)
        return joined(model_conditions(self.system, self.criterion), *(part.conditions for part in parts))

    def with_costs(self, change: Any, *others: "Game") -> "Game":
        """The game whose every cost is ``change`` of the matching costs of this game and the others."""
        games = (self, *others)
        if any(isinstance(game.cost, tuple) for game in games):
            cost = tuple(change(*(game.cost_at(t) for game in games)) for t in range(self.steps or 0))
        else:
            cost = change(*(game.cost for game in games))
        criterion = self.criterion
        if isinstance(criterion, FiniteHorizon):
            criterion = replace(criterion, final=change(*(game.final for game in games)))
        return Game(self.system, cost, criterion, self.passive)
