"""What the results of all filters share: the conditions on their symbols, and values for them."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from symlmg.fields import Array, Field, symbols_in
from symlmg.inputs.matrices import covariance_conditions
from symlmg.inputs.substitution import read_values
from symlmg.inputs.types import Values
from symlmg.models.linear import LinearSystem
from symlmg.models.records import Record


@dataclass(frozen=True, eq=False, repr=False)
class FilterResult(Record, ABC):
    #: The inequalities on symbols under which the formulas hold.
    conditions: tuple[Any, ...] = dataclasses.field(default=(), kw_only=True, repr=False)
    #: What was solved: a model, or a problem that holds one.
    problem: Any = dataclasses.field(kw_only=True, repr=False)

    @property
    def free_symbols(self) -> frozenset[Any]:
        return symbols_in(self.problem)

    def subs(self, values: Values) -> Self:
        """The result with values for its symbols. It is solved anew, so a variance may be set to zero."""
        matched = read_values(values, self.free_symbols)
        return self.of(self.problem.subs(matched)) if matched else self

    @classmethod
    @abstractmethod
    def of(cls, problem: Any) -> Self: ...


def as_matrices(values: Array, axes: int) -> Any:
    """SymPy matrices for the last ``axes``, in nested tuples."""
    import sympy

    return sympy.ImmutableMatrix(values) if values.ndim == axes else tuple(as_matrices(part, axes) for part in values)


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
