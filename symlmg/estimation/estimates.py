"""What the results of all filters share: the conditions on their symbols, and values for them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from symlmg.fields import Array, Field, symbols_in
from symlmg.inputs.matrices import covariance_conditions
from symlmg.inputs.reading import Values, read_values, substitute
from symlmg.models.linear import LinearSystem
from symlmg.models.records import Record


class Call(NamedTuple):
    """``solver(*arguments, field)`` gave a result."""

    solver: Callable[..., Any]
    arguments: tuple[Any, ...]

    @classmethod
    def of(cls, field: Field, solver: Callable[..., Any], *arguments: Any) -> "Call | None":
        """Only a result with symbols needs to keep its inputs."""
        return cls(solver, arguments) if field.exact and symbols_in(*arguments) else None


@dataclass(frozen=True, eq=False, repr=False)
class Solved(Record):
    #: The inequalities on symbols under which the formulas hold.
    conditions: tuple[Any, ...] = dataclasses.field(default=(), kw_only=True, repr=False)
    call: Call | None = dataclasses.field(default=None, kw_only=True, repr=False)

    @property
    def free_symbols(self) -> frozenset[Any]:
        return symbols_in(self.call.arguments) if self.call else frozenset()

    def subs(self, values: Values) -> Self:
        """The result with values for its symbols. It is solved anew, so a variance may be set to zero."""
        matched = read_values(values, self.free_symbols)
        if not matched or self.call is None:
            return self
        arguments = (_substituted(argument, matched) for argument in self.call.arguments)
        return self.call.solver(*arguments, None)


def _substituted(argument: Any, values: Values) -> Any:
    """Readings keep their gaps."""
    if not isinstance(argument, np.ndarray) or (present := argument == argument).all() or argument.dtype.kind != "O":
        return substitute(argument, values)
    replaced = argument.copy()
    replaced[present] = substitute(argument[present], values)
    return replaced


def positive(variances: Array, field: Field) -> tuple[Any, ...]:
    """The formulas divide by these variances."""
    if not field.exact:
        return ()
    found = (field.result(variance) > 0 for variance in variances.flat if field.sign(variance) is None)
    return tuple(condition for condition in dict.fromkeys(found) if condition.free_symbols)


def conditions_for(system: LinearSystem, cov: Array | None, variances: Array, field: Field) -> tuple[Any, ...]:
    if not field.exact:
        return ()
    return tuple(dict.fromkeys(system.conditions + covariance_conditions(cov) + positive(variances, field)))
