"""Matrices of symbolic size have no entries to read, so calls that meet one are handed to ``symlmg.formulas``."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, ParamSpec, Self, TypeVar

from symlmg.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class InMatrices:
    """Marks a function, a model or a result that is written in whole matrices."""


def is_unsized(value: Any) -> bool:
    """Whether this is a SymPy matrix that cannot be written out, since a size within it is a symbol."""
    if getattr(value, "is_MatrixExpr", False) is not True:
        return False
    return any(size.free_symbols for part in (value, *value.free_symbols) if part.is_Matrix for size in _sizes(part))


def _sizes(matrix: Any) -> list[Any]:
    return [size for size in matrix.shape if not isinstance(size, int)]


def needs_formulas(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(needs_formulas, value))
    return isinstance(value, InMatrices) or is_unsized(value)


def require_sized(value: Any, name: str) -> None:
    if isinstance(value, InMatrices) or is_unsized(value):
        raise InputError(
            f"{name} is written in matrices of any size, for which this call has no formula. Give the matrices "
            "values with subs, or make them with whole numbers for sizes."
        )


def _formula_for(call: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return import_module("symlmg.formulas.dispatch").formula_for(call, arguments, options)


def in_any_size(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a call return matrix formulas. Arguments are searched only once refused, so numbers pay nothing."""

    @wraps(call)
    def dispatched(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return call(*arguments, **options)
        except InputError:
            if not needs_formulas((*arguments, *options.values())):
                raise
        return _formula_for(call, arguments, options)

    return dispatched


class MadeInAnySize:
    """A model whose constructor returns its counterpart in ``symlmg.formulas`` for matrices of symbolic size."""

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        if any(map(is_unsized, (*arguments, *options.values()))):
            return _formula_for(cls, arguments, options)
        return super().__new__(cls)
