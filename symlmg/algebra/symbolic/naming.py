"""Which parameter or coordinate of a function a symbol or a name stands for."""

import re
from typing import Any

import sympy
from sympy.core.function import AppliedUndef
from sympy.matrices.expressions.matexpr import MatrixElement

from symlmg.algebra.recipes import Recipe
from symlmg.errors import InputError
from symlmg.fields.symbols import names_of
from symlmg.inputs.reading import read_count
from symlmg.inputs.substitution import Matched, read_values

from .parsing import read_expression
from .to_sympy import state_symbols


def _is_called(symbol: Any, key: Any) -> bool:
    """A ``Dummy`` is only ever itself; any other symbol also answers to its name."""
    if isinstance(key, str):
        return key in (str(symbol), getattr(symbol, "name", None))
    return str(symbol) == str(key) and not isinstance(key, sympy.Dummy) and not isinstance(symbol, sympy.Dummy)


def coordinate_names(recipe: Recipe) -> list[tuple[Any, ...]]:
    """The variables that a function prints in, and those that it was typed in."""
    return [state_symbols(recipe.dim, recipe.free_symbols), *recipe.variables]


def meaning(recipe: Recipe, key: Any) -> Any:
    """A parameter, the index of a coordinate, or None. The symbol itself counts before any namesake."""
    if not isinstance(key, str) and not getattr(key, "_diff_wrt", False):
        raise InputError(f"{key!r} is neither a symbol nor a name; make symbols with sympy.symbols.")
    if key in recipe.free_symbols:
        return key
    axes = [pair for names in coordinate_names(recipe) for pair in enumerate(names)]
    found: set[Any] = {axis for axis, symbol in axes if _is_called(symbol, key) or symbol == key}
    if not any(symbol == key for _, symbol in axes):
        found |= {symbol for symbol in recipe.free_symbols if _is_called(symbol, key)}
    if not found and isinstance(key, AppliedUndef | MatrixElement) and key.free_symbols & recipe.free_symbols:
        raise InputError(f"{key} is no parameter of its own; write a plain symbol in its place to vary it.")
    varied = (part.varied for part in recipe.lineage(sources=True) if part.varied is not None)
    if any(isinstance(f, int) for f in found) and any(_is_called(symbol, key) for symbol in varied):
        raise InputError(
            f"{key} could be a coordinate, or the parameter that a derivative took out of this function. For the "
            "coordinate, use partial(axis) or to_sympy(variables); for the parameter, give it another name."
        )
    if len(found) > 1:
        readings = sorted(f"coordinate {f}" if isinstance(f, int) else f"the parameter {sympy.srepr(f)}" for f in found)
        raise InputError(
            f"{key} could be {' or '.join(readings)}. Pass a parameter's own symbol; for a coordinate, use "
            "partial(axis) or to_sympy(variables)."
        )
    return found.pop() if found else None


def _unknown(recipe: Recipe, key: Any) -> InputError:
    known = names_of({*recipe.free_symbols, *(symbol for names in coordinate_names(recipe) for symbol in names)})
    return InputError(f"The function contains nothing named {key}; its symbols are {known}.")


def read_derivatives(recipe: Recipe, arguments: tuple[Any, ...], most: int) -> list[Any]:
    """The meaning of each derivative in ``x, y``, ``x, 2`` or ``(x, 2)``, as SymPy reads them."""
    if not arguments:
        raise InputError("diff needs a symbol: a parameter, or a variable that the function prints in.")
    flat = [item for argument in arguments for item in (argument if isinstance(argument, tuple) else [argument])]
    steps: list[Any] = []
    counted = True
    for item in flat:
        if not counted and isinstance(item, int | sympy.Integer):
            steps[-1:], counted = steps[-1:] * read_count(item, "The order of a derivative", most=most), True
            continue
        steps, counted = [*steps, meaning(recipe, item)], False
        if getattr(steps[-1], "is_Matrix", False):
            raise InputError(f"{item} is a matrix; write plain symbols for its entries, and vary one of those.")
        if steps[-1] is None and isinstance(item, str):
            raise _unknown(recipe, item)
    return steps


def read_substitution(recipe: Recipe, values: Any) -> tuple[Matched, list[Any] | None]:
    """The parameters' values; and if a coordinate has one, a value or a variable for each coordinate."""
    if isinstance(values, Matched):
        return values.among(recipe.free_symbols), None
    try:
        pairs = dict(values).items()
    except (TypeError, ValueError):
        raise InputError(f"values is {values!r}; give a dictionary such as {{a: 1}}.") from None
    given: dict[Any, Any] = {}
    spare = []
    for key, value in pairs:
        if (meant := meaning(recipe, key)) is None:
            spare.append(key)
        elif given.setdefault(meant, value) is not value and given[meant] != value:
            raise InputError(f"values gives {key} both {given[meant]} and {value}; give it one value.")
    point = {axis: given.pop(axis) for axis in range(recipe.dim) if axis in given}
    # One dictionary may serve several functions, so a spare key passes unless it could be meant for something here.
    for key in spare:
        unfinished = len(given) < len(recipe.free_symbols) or 0 < len(point) < recipe.dim
        if unfinished or (not given and not point and (isinstance(key, str) or re.fullmatch(r"_?x_?\d*", str(key)))):
            raise _unknown(recipe, key)
    matched = read_values(given, frozenset(given))
    if not point:
        return matched, None
    keys = [key for key, _ in pairs]
    names = max(
        coordinate_names(recipe), key=lambda names: sum(s == k or _is_called(s, k) for s in names for k in keys)
    )
    return matched, [read_expression(point[i], f"The value of {s}") if i in point else s for i, s in enumerate(names)]
