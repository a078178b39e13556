"""Recognising other libraries' objects without importing those libraries: what is not loaded has made none."""

import sys
from typing import Any


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Whether ``value`` is of one of these classes of a module."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name, ()) for name in names))


def is_sympy(value: Any) -> bool:
    """An expression, a relation or a matrix."""
    return is_instance(value, "sympy", "Basic", "MatrixBase")


def is_sparse(value: Any) -> bool:
    return is_instance(value, "scipy.sparse", "sparray", "spmatrix")


def has_binary_digits(value: Any) -> bool:
    """A number of any mpmath context, or a SymPy ``Float``, by mpmath's own protocol."""
    return hasattr(value, "_mpf_")


def is_ratio(value: Any) -> bool:
    """An element of the exact field that holds symbols or radicals."""
    return is_instance(value, "symlmg.fields.ratio", "Ratio")
