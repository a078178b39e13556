"""The types of users' arguments. They are structural, so that naming one imports neither SymPy nor SciPy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, SupportsFloat, TypeAlias, runtime_checkable

import numpy as np

from symlmg.fields.base import Array, Field
from symlmg.libraries import Duck


@runtime_checkable
class Symbolic(Protocol, metaclass=Duck):
    """A SymPy expression, matrix or relation, or one of the library's objects that may hold symbols."""

    @property
    def free_symbols(self) -> object: ...


class Shaped(Protocol):
    """A NumPy, JAX, SymPy or sparse array, or a data frame."""

    @property
    def shape(self) -> tuple[int, ...]: ...


@runtime_checkable
class Bounds(Protocol, metaclass=Duck):
    """As ``scipy.optimize.Bounds``."""

    lb: Array
    ub: Array


#: Marks an attribute that is None only if the caller left it out, so that using it needs no check, as in typeshed.
MaybeNone: TypeAlias = Any
#: Likewise for a result that is of another kind only for a batch, for symbols, or for several formulas.
MaybeOther: TypeAlias = Any
#: An int, a float, a ``Fraction``, an mpmath number or a SymPy expression.
Scalar: TypeAlias = SupportsFloat
#: A scalar, an array of any library, or nested lists of those.
Numbers: TypeAlias = Scalar | Shaped | Sequence[Scalar | Shaped | Sequence[object] | None]
#: A symbol, or its name.
Key: TypeAlias = Symbolic | str
#: One symbol, a list of them, or a ``MatrixSymbol``.
Variables: TypeAlias = Symbolic | Sequence[Symbolic]
#: Values for symbols, keyed by symbol or by name. A mapping's keys are invariant, so no narrower type admits both.
Values: TypeAlias = Mapping[Any, Numbers]
#: One SymPy inequality, or several.
Inequalities: TypeAlias = Symbolic | bool | Sequence[Symbolic | bool] | None
#: ``(lower, upper)``, each a number, a vector or None.
Limits: TypeAlias = Bounds | Shaped | Sequence[Numbers | None]
#: A seed, a generator, or None for fresh randomness.
Seed: TypeAlias = int | Sequence[int] | np.random.Generator | np.random.SeedSequence | None
#: A kind of number by name, or a count of digits.
FieldChoice: TypeAlias = Literal["float64", "exact", "multiprecision"] | int | Field | None
#: A function of a batch of states ``(count, n)``, such as a ``GaussPoly``.
StateFunction: TypeAlias = Callable[[Array], Numbers]


@runtime_checkable
class TakesValues(Protocol, metaclass=Duck):
    """A model, a function or a formula."""

    def subs(self, values: Values, /) -> object: ...
