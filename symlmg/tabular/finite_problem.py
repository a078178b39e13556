"""A problem on a finite system or a grid, with its costs and its passive policy as tables."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from symlmg.errors import InputError, LimitError
from symlmg.fields import FLOAT, Array, Field, choose_field
from symlmg.fields.symbols import require_numbers, symbols_in
from symlmg.inputs.matrices import read_covariance
from symlmg.inputs.probabilities import read_distributions
from symlmg.inputs.reading import is_function, read_array, read_indices
from symlmg.models.costs import required_arguments
from symlmg.models.criteria import Criterion, FiniteHorizon, FirstExit, at_step, check_steps, read_criterion, varying
from symlmg.models.finite import Tabular, in_field
from symlmg.models.policies import GaussianPolicy
from symlmg.models.records import Model

from .grid import Grid
from .passive import gaussian_log_weights, spanning
from .time_limits import require_within_time_limit

MOST_EXACT_STATES = 200
MOST_VALUES = 1_000_000_000
WITH_FINAL = FiniteHorizon, FirstExit


def read_tabular(system: Any) -> Tabular:
    if not isinstance(system, Tabular):
        raise InputError(
            f"system is a {type(system).__name__}, and this needs finitely many states. Give a FiniteSystem, or put it "
            "on a grid: Grid(system, [(low, high, count), ...], controls)."
        )
    return system


def read_table(system: Tabular, value: Any, name: str, *, varying: bool = False, allow: str = "") -> Array:
    """One number for each state: from a number, a table, or a function of the states (on a grid, of its points)."""
    if varying and isinstance(value, list | tuple) and any(map(callable, value)):
        return np.stack([read_table(system, item, f"{name}[{t}]", allow=allow) for t, item in enumerate(value)])
    if is_function(value):
        if required_arguments(value) > 1:
            raise InputError(f"{name} takes several arguments; give a function of the states alone.")
        value = value(system.points if isinstance(system, Grid) else np.arange(system.size))
    array = read_array(0 if value is None else value, name, allow=allow)
    if allow and (array == -np.inf).any():
        raise InputError(f"{name} holds -inf. Costs are minimised, so bar a state by +inf, and negate rewards.")
    shape = getattr(system, "shape", (system.size,))
    if array.shape in (shape, (system.size,), (system.size, 1)):
        return array.ravel()
    if not array.ndim:
        return np.broadcast_to(array, system.size)
    if varying and array.shape[1:] in (shape, (system.size,)):
        return array.reshape(len(array), -1)
    raise InputError(f"{name} has shape {array.shape}; give one number for each of the {system.size:,} states.")


def tabulated(system: Tabular, criterion: Any, allow: str = "") -> Criterion:
    """The criterion with its final cost as a table, and its terminal states as a mask."""
    criterion = read_criterion(criterion)
    if isinstance(criterion, FiniteHorizon):
        if criterion.steps * system.size > MOST_VALUES:
            raise LimitError(f"The values would pass the limit of {MOST_VALUES:,} numbers; use Discounted instead.")
        return replace(criterion, final=read_table(system, criterion.final, "final", allow=allow))
    if not isinstance(criterion, FirstExit):
        return criterion
    listed, final = _terminal_states(system, criterion.terminal), criterion.final
    mask = np.isin(np.arange(system.size), listed)
    if not mask.any():
        raise InputError("terminal holds no state, so there is no exit to reach; give at least one.")
    if isinstance(final, np.ndarray) and final.shape == listed.shape:
        # One number for each terminal state, in their order.
        final = np.zeros(system.size, final.dtype)
        final[listed] = criterion.final
        if (final[listed] != criterion.final).any():
            raise InputError("terminal repeats a state, and final gives it two costs; list each state once.")
    final = read_table(system, final, "final", allow="inf")
    return FirstExit(mask, final=read_table(system, np.where(mask, final, 0), "final", allow=allow))


def _terminal_states(system: Tabular, terminal: Any) -> Array:
    """Indices, from indices, a mask or a function. So many zeros and ones that indices would repeat are a mask."""
    if (
        callable(terminal)
        or terminal.dtype == bool
        or (terminal.size == system.size > 2 and set(terminal.flat) <= {0, 1})
    ):
        return np.flatnonzero(read_table(system, terminal, "terminal") != 0)
    if terminal.ndim > 1 and terminal.size > len(terminal) and len(getattr(system, "shape", ())) > 1:
        raise InputError(
            f"terminal has shape {terminal.shape}, which may hold flat indices or an index for each axis. Give flat "
            "indices as a vector, or give a mask."
        )
    return read_indices(terminal, "terminal", system.size).ravel()


def terminal_mask(system: Tabular, criterion: Criterion) -> Array:
    """For a tabulated criterion."""
    return criterion.terminal if isinstance(criterion, FirstExit) else np.zeros(system.size, bool)


def final_costs(system: Tabular, criterion: Criterion, field: Field = FLOAT) -> Array:
    """For a tabulated criterion."""
    return field.array(criterion.final) if isinstance(criterion, WITH_FINAL) else field.zeros(system.size)


def read_passive(system: Tabular, passive: Any) -> tuple[Tabular, Any]:
    """The system, with controls if a grid had none, and the passive policy: Gaussian on a grid, or a table."""
    if isinstance(system, Grid) and (passive is None or isinstance(passive, GaussianPolicy)):
        m = getattr(system.system, "control_dim", None) if system.controls is None else system.controls.shape[1]
        passive = passive or GaussianPolicy(np.eye(m or 1))
        require_numbers("A Grid", passive)
        if passive.lengths or passive.control_dim != (m or passive.control_dim):
            raise InputError(f"passive must be constant in time, and have the Grid's {m} controls.")
        read_covariance(passive.cov, "passive.cov", definite=True)
        if system.controls is None:
            return system.remembered("spanning", passive, lambda: spanning(system, passive)), passive
        return system, passive
    if passive is None:
        return system, None
    if isinstance(passive, GaussianPolicy):
        raise InputError("passive is a GaussianPolicy, which needs a Grid; give a probability for each action.")
    passive = read_distributions(passive, "passive")
    if passive.shape[-2:] not in ((system.actions,), (system.size, system.actions)) or passive.ndim > 3:
        raise InputError(
            f"passive has shape {passive.shape}; give probabilities of shape ({system.size}, {system.actions})."
        )
    return system, passive


@dataclass(frozen=True, eq=False, repr=False)
class TabularGame(Model):
    system: Any
    cost: Any
    criterion: Any
    passive: Any

    def __post_init__(self) -> None:
        system, passive = read_passive(read_tabular(self.system), self.passive)
        cost = read_table(system, self.cost, "cost", varying=True, allow="inf")
        self._set(system=system, passive=passive, cost=cost, criterion=tabulated(system, self.criterion, allow="inf"))
        check_steps(self.criterion, varying(cost=(cost, 1), passive=(passive, 2)))
        if system.unavailable is not None:
            is_open = ~terminal_mask(system, self.criterion) & (cost != np.inf)
            used = is_open[..., None] & (True if passive is None else passive != 0)
            system.require_available(used, "give it no probability in passive")
        if system.time_limit is not None and not self.free_symbols:
            require_within_time_limit(system, self.criterion, self.chain)

    @cached_property
    def walls(self) -> Array:
        """The mask of the states that cost infinity at some time. A terminal state pays only its final cost."""
        running = np.atleast_2d(self.cost == np.inf).any(axis=0) & ~terminal_mask(self.system, self.criterion)
        return running | (getattr(self.criterion, "final", 0) == np.inf)

    @property
    def has_walls(self) -> bool:
        final = self.criterion.final if isinstance(self.criterion, WITH_FINAL) else None
        return bool((self.cost == np.inf).any() or (final is not None and (final == np.inf).any()))

    @property
    def steps(self) -> int | None:
        return getattr(self.criterion, "steps", None)

    @cached_property
    def conditions(self) -> tuple[Any, ...]:
        """Chances are not negative and a discount is below one. With no discount, no move may lose its chance."""
        if not self.free_symbols:
            return ()
        discount, moves = self.criterion.discount.item(), []
        found = [] if self.steps is not None else [discount >= 0, discount < 1]
        if self.steps is None and discount == 1 and symbols_in(self.system, self.passive):
            field, is_open = self.field(None), ~terminal_mask(self.system, self.criterion)
            chain = field.restore(self.chain(0, field))
            moves = list(chain[is_open[:, None] & ~np.eye(self.system.size, dtype=bool)])
        tables = [table for table in (getattr(self.system, "P", ()), self.passive) if symbols_in(table)]
        found += [chance > 0 for chance in moves]
        found += [chance >= 0 for table in tables for chance in np.ravel(table) if chance not in moves]
        return tuple(condition for condition in dict.fromkeys(found) if symbols_in(condition))

    def field(self, choice: Any) -> Field:
        field = choose_field(self, field=choice)
        if field is not FLOAT and (isinstance(self.system, Grid) or self.system.size > MOST_EXACT_STATES):
            raise LimitError(
                f"Only a FiniteSystem with up to {MOST_EXACT_STATES} states is solved beyond float64; give floats."
            )
        return field

    def probabilities(self, t: int, field: Field = FLOAT) -> Array:
        """The passive policy as (states, actions)."""
        system, passive = self.system, self.passive
        if isinstance(passive, GaussianPolicy):
            x = system.points[: 1 if passive.K is None else None]
            table = softmax(gaussian_log_weights(passive, system, x), axis=1)
        elif passive is None:
            table = field.ones(system.actions) / system.actions
        else:
            table = in_field(at_step(passive, t), field)
        return np.broadcast_to(table, (system.size, system.actions))

    def chain(self, t: int = 0, field: Field = FLOAT) -> Any:
        """The passive transitions. On a noisy grid they are ``Factored``."""
        varies = isinstance(self.passive, np.ndarray) and self.passive.ndim == 3
        key = (self.passive, t if varies else 0, field)
        return self.system.remembered("chain", key, lambda: self.system.operator(self.probabilities(t, field), field))

    def with_costs(self, change: Any, *others: "TabularGame") -> "TabularGame":
        """The game whose every cost is ``change`` of the matching costs of this game and the others."""
        games = (self, *others)
        criterion = self.criterion
        if isinstance(criterion, WITH_FINAL):
            criterion = replace(criterion, final=change(*(game.criterion.final for game in games)))
        return TabularGame(self.system, change(*(game.cost for game in games)), criterion, self.passive)
