"""The types of results, which follow the kind of number that a problem is worked in."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from symlmg.fields import Array

if TYPE_CHECKING:
    import sympy

#: A NumPy array of floats or of mpmath numbers, or in exact work a SymPy matrix.
Matrix: TypeAlias = "Array | sympy.ImmutableMatrix"
#: One matrix over an infinite horizon, and otherwise one for each step.
Matrices: TypeAlias = "Array | sympy.ImmutableMatrix | Sequence[sympy.ImmutableMatrix]"
Number: TypeAlias = "float | sympy.Expr"
