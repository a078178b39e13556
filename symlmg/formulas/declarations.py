"""``MatrixSymbol``s that are known to be symmetric, positive semidefinite or positive definite."""

from enum import IntEnum
from typing import Any, ClassVar

import sympy

from symlmg.errors import InputError
from symlmg.inputs.reading import read_count
from symlmg.inputs.types import Scalar


class Known(IntEnum):
    """What is known of a square matrix. Each implies those before it."""

    NOTHING = 0
    SYMMETRIC = 1
    SEMIDEFINITE = 2
    DEFINITE = 3


class SymmetricSymbol(sympy.MatrixSymbol):
    known: ClassVar[Known] = Known.SYMMETRIC
    #: Whether this stands for a user's plain symbol, while that plays the part of a weight or a covariance.
    is_assumed: ClassVar[bool] = False

    def _eval_transpose(self) -> "SymmetricSymbol":
        return self

    def _entry(self, i: Any, j: Any, **hints: Any) -> Any:
        return super()._entry(*sorted((i, j), key=sympy.default_sort_key))


class SemidefiniteSymbol(SymmetricSymbol):
    known = Known.SEMIDEFINITE


class DefiniteSymbol(SymmetricSymbol):
    known = Known.DEFINITE


class AssumedSymmetric(SymmetricSymbol):
    is_assumed = True


class AssumedSemidefinite(SemidefiniteSymbol):
    is_assumed = True


class AssumedDefinite(DefiniteSymbol):
    is_assumed = True


ASSUMED = {kind.known: kind for kind in (AssumedSymmetric, AssumedSemidefinite, AssumedDefinite)}


def declared(symbol: Any) -> Known:
    """By the symbol's own class, or in a block under ``sympy.assuming``."""
    facts = {sympy.Q.symmetric(symbol): Known.SYMMETRIC, sympy.Q.positive_definite(symbol): Known.DEFINITE}
    stated = [known for fact, known in facts.items() if fact in sympy.assumptions.global_assumptions]
    return max([symbol.known if isinstance(symbol, SymmetricSymbol) else Known.NOTHING, *stated])


def read_size(size: Any, name: str) -> Any:
    if isinstance(size, sympy.Expr) and size.free_symbols and False not in (size.is_integer, size.is_positive):
        return size
    return read_count(size, name, least=1)


def _symbol(kind: type[SymmetricSymbol], name: Any, size: Any) -> SymmetricSymbol:
    if not isinstance(name, str) or not name:
        raise InputError(f"name is {name!r}; give the matrix a name such as 'Q'.")
    return kind(name, *[read_size(size, "size")] * 2)


def symmetric(name: str, size: Scalar) -> sympy.MatrixSymbol:
    """A ``MatrixSymbol`` called ``name``, of shape ``(size, size)``, that is its own transpose.

    >>> import sympy, symlmg as sl
    >>> sl.symmetric("Q", sympy.Symbol("n")).T
    Q
    """
    return _symbol(SymmetricSymbol, name, size)


def positive_semidefinite(name: str, size: Scalar) -> sympy.MatrixSymbol:
    """A symmetric ``MatrixSymbol`` called ``name``, of shape ``(size, size)``, with no negative eigenvalue.

    >>> import sympy, symlmg as sl
    >>> W = sl.positive_semidefinite("W", sympy.Symbol("n"))
    >>> sl.LinearSystem(sympy.Identity(W.rows), noise=W).conditions
    ()
    """
    return _symbol(SemidefiniteSymbol, name, size)


def positive_definite(name: str, size: Scalar) -> sympy.MatrixSymbol:
    """A symmetric ``MatrixSymbol`` called ``name``, of shape ``(size, size)``, whose eigenvalues are all positive.

    >>> import sympy, symlmg as sl
    >>> sl.gaussian(0, cov=sl.positive_definite("L", sympy.Symbol("n")))
    exp(-x.T*L**(-1)*x/2)
    """
    return _symbol(DefiniteSymbol, name, size)
