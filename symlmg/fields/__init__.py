"""The kinds of number that kernels run on: float64, exact, multiprecision and traced."""

from .base import Array, Field
from .choice import Kind, choose_field, exact_field, kind_of
from .floats import FLOAT
from .symbols import symbols_in

__all__ = ["FLOAT", "Array", "Field", "Kind", "choose_field", "exact_field", "kind_of", "symbols_in"]
