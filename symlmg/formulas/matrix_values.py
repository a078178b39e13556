"""Giving values to the matrices and sizes of a formula. With all of them given, the usual solver takes over."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import sympy

from symlmg.errors import InputError, LimitError
from symlmg.fields import symbols_in
from symlmg.inputs.any_size import InMatrices, require_sized
from symlmg.inputs.reading import read_count
from symlmg.inputs.substitution import read_values, substitute
from symlmg.inputs.types import Values
from symlmg.models.records import Model, Record, typeset

from .arithmetic import is_explicit, known_of, parts_of, plain, rebuilder, symbols_of
from .declarations import declared
from .matrix_scalars import written_out
from .operands import read_entries, read_operand, read_weight
from .requirements import REQUIREMENTS, Requirements, together

#: Each step repeats the one before it several times, and SymPy walks through every copy.
MOST_NODES = 20_000


class Bindable(InMatrices, ABC):
    free_symbols: frozenset[Any]
    conditions: Requirements

    @abstractmethod
    def formulas(self) -> dict[str, Any]:
        """What is shown, by name."""

    @abstractmethod
    def bound(self, binding: dict[Any, Any]) -> Self:
        """With values that have been read, and still in whole matrices."""

    @abstractmethod
    def in_entries(self) -> Any:
        """The usual object, once no symbol stands for a matrix or its size."""


class NoFormulaError(InputError, AttributeError):
    """The usual result offers this, and its counterpart in matrices does not."""


def no_formula(owner: object, usual: type, name: str) -> AttributeError:
    if name.startswith("_") or name not in dir(usual):
        return AttributeError(f"{type(owner).__name__} has no attribute {name!r}.")
    return NoFormulaError(f"{name} has no formula in matrices of any size; give the matrices values with subs first.")


def shown(expr: Any) -> Any:
    """A finished formula, in the user's own symbols."""
    if parts_of(expr)[expr] > MOST_NODES:
        raise LimitError(
            f"Written out over so many steps, this matrix formula has more than {MOST_NODES:,} parts. Derive one "
            "step, or give the matrices values with subs."
        )
    return plain(expr)


def has_entries(symbols: frozenset[Any]) -> bool:
    return not any(symbol.is_Matrix for symbol in symbols)


def remaining(conditions: Requirements, change: Callable[[Any], Any]) -> Requirements:
    """The conditions after a change of symbols, which must not break one."""
    changed = list(map(change, conditions))
    for old, new in zip(conditions, changed):
        if new is sympy.false:
            raise InputError(f"These values break the condition that {old}; choose values that meet it.")
    implied = {kind: known for known, kind in REQUIREMENTS.items()}
    return together(c for c in changed if type(c) not in implied or known_of(c.args[0]) < implied[type(c)])


def read_binding(values: Values, symbols: frozenset[Any]) -> dict[Any, Any]:
    """Values for matrices, sizes and scalars, keyed by symbol or name. A matrix's value settles its sizes."""
    try:
        pairs = dict(values).items()
    except (TypeError, ValueError):
        raise InputError(f"values is {values!r}; give a dictionary such as {{n: 2}}.") from None
    matrices = {symbol for symbol in symbols if symbol.is_Matrix}
    given, rest = {}, {}
    for key, value in pairs:
        is_exact = not isinstance(key, str) and key in symbols
        namesakes = [key] if is_exact else [symbol for symbol in symbols if str(symbol) == str(key)]
        if len(namesakes) > 1:
            raise InputError(f"Different symbols are all named {key}; use the symbols themselves as keys.")
        if namesakes and namesakes[0] in matrices:
            given[namesakes[0]] = value
        else:
            require_sized(value if namesakes else None, f"The value of {key}")
            rest[key] = value
    sizes = {size for matrix in matrices for size in matrix.shape if size.is_Symbol}
    bound = dict(read_values(rest, symbols - matrices, symbols - sizes - given.keys()))
    for size in sizes & bound.keys():
        if not bound[size].free_symbols:
            bound[size] = sympy.Integer(read_count(float(bound[size]), f"The size {size}", least=1))
    # A flat value is a row or a column, whichever fits, so those with two axes go first.
    for symbol in sorted(given, key=lambda symbol: len(getattr(given[symbol], "shape", ())) != 2):
        value, name = given[symbol], f"The value of {symbol}"
        shape = [size.xreplace(bound) for size in symbol.shape]
        matrix = value if isinstance(value, sympy.MatrixExpr) else read_entries(value, name, *shape)
        for size, found in zip(symbol.shape, matrix.shape):
            if size.is_Symbol:
                bound.setdefault(size, sympy.sympify(found))
        bound[symbol] = matrix
    for symbol in given:
        name, shape = f"The value of {symbol}", [size.xreplace(bound) for size in symbol.shape]
        bound[symbol] = read_operand(bound[symbol], name, *shape)
        if known := declared(symbol):
            read_weight(bound[symbol], name, shape[0], known)
    return bound


def symbols_within(value: Any) -> frozenset[Any]:
    """The symbols of an argument, those of its sizes included."""
    if isinstance(value, list | tuple):
        return frozenset().union(*map(symbols_within, value))
    if isinstance(value, Model):
        return symbols_within([part for _, part in value._items()])
    return symbols_of(value) if isinstance(value, sympy.Basic) else symbols_in(value)


def replaced(model: Any, **fields: Any) -> Any:
    """As ``dataclasses.replace``, but matrix symbols of known size are not written out in entries."""
    whole = {
        name: value for name, value in fields.items() if isinstance(value, sympy.MatrixExpr) and not is_explicit(value)
    }
    made = dataclasses.replace(model, **fields | dict.fromkeys(whole))
    made._set(**whole)
    return made


def _within(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_within(part, change) for part in value]
    if isinstance(value, Model):
        return replaced(value, **{name: _within(part, change) for name, part in value._items()})
    return change(value)


def bound(value: Any, binding: dict[Any, Any]) -> Any:
    def change(part: Any) -> Any:
        if isinstance(part, Bindable):
            return part.bound(binding)
        if isinstance(part, np.ndarray):
            return substitute(part, binding)
        return rebuilder(binding)(part) if isinstance(part, sympy.Basic) else part

    return _within(value, change)


def in_entries(value: Any) -> Any:
    def change(part: Any) -> Any:
        if isinstance(part, Bindable):
            return part.in_entries()
        return written_out(part) if isinstance(part, sympy.MatrixExpr) else part

    return _within(value, change)


@dataclass(frozen=True)
class Origin:
    """``derive(**arguments)`` made an object, and ``usual(**arguments)`` does the same for matrices with entries."""

    derive: Callable[..., Any]
    usual: Callable[..., Any]
    arguments: dict[str, Any]

    def of(self, name: str) -> "Origin":
        """The origin of one attribute of that object."""
        return Origin(partial(_attribute, name, self.derive), partial(_attribute, name, self.usual), self.arguments)


def _attribute(name: str, make: Callable[..., Any], /, **arguments: Any) -> Any:
    return getattr(make(**arguments), name)


@dataclass(frozen=True, eq=False, repr=False)
class MatrixRecord(Record, Bindable):
    """A model or a result in whole matrices."""

    origin: Origin = dataclasses.field(kw_only=True, repr=False)
    #: What the formulas assume of their matrices.
    conditions: Requirements = dataclasses.field(kw_only=True, repr=False)
    #: The class of the same object in numbers.
    usual: ClassVar[type] = object

    @cached_property
    def free_symbols(self) -> frozenset[Any]:  # type: ignore[override]
        return symbols_within(list(self.origin.arguments.values()))

    def _repr_latex_(self) -> str:
        return rf"$\displaystyle {typeset(self)}$"

    def formulas(self) -> dict[str, Any]:
        return {name: value for name, value in self._shown() if isinstance(value, sympy.Expr)}

    def bound(self, binding: dict[Any, Any]) -> Self:
        return self.origin.derive(**{name: bound(value, binding) for name, value in self.origin.arguments.items()})

    def in_entries(self) -> Any:
        return self.origin.usual(**{name: in_entries(value) for name, value in self.origin.arguments.items()})

    def subs(self, values: Values) -> Any:
        """With ``values`` for matrices, sizes or scalars. Once each matrix has one, the usual call takes over."""
        binding = read_binding(values, self.free_symbols)
        arguments = {name: bound(value, binding) for name, value in self.origin.arguments.items()}
        if has_entries(symbols_within(list(arguments.values()))):
            return self.origin.usual(**{name: in_entries(value) for name, value in arguments.items()})
        return self.origin.derive(**arguments)

    def __getattr__(self, name: str) -> Any:
        raise no_formula(self, self.usual, name)
