"""Recognising other libraries' objects without importing those libraries: what is not loaded has made none."""

import sys
from abc import ABCMeta
from functools import cache
from inspect import get_annotations
from types import FunctionType
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    _ProtocolType = ABCMeta
else:
    _ProtocolType = type(Protocol)

#: The functions that Python itself puts into a protocol.
GIVEN = ("__init__", "__subclasshook__", "__annotate__", "__annotate_func__")


class Duck(_ProtocolType):
    """The metaclass of protocols that ``isinstance`` tests. Python 3.11 lists their members anew at each test."""

    def __instancecheck__(cls, value: Any) -> bool:
        return all(hasattr(value, name) for name in _members(cls))


@cache
def _members(protocol: type) -> tuple[str, ...]:
    """Its annotated attributes, and the properties and methods that were written in it."""
    own = [base for base in protocol.__mro__ if isinstance(base, Duck)]
    entries = [item for base in own for item in vars(base).items()]
    written = [name for name, part in entries if isinstance(part, property | FunctionType) and name not in GIVEN]
    return *written, *(name for base in own for name in get_annotations(base))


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
