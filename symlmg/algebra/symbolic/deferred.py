"""The derivative in a parameter of a function that sums over a symbolic number of steps."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from operator import methodcaller
from typing import Any

import mpmath
import numpy as np
import sympy

from symlmg.algebra.numeric.conversion import DIGITS, convert
from symlmg.algebra.operations import parameter_derivative
from symlmg.algebra.recipes import Recipe, remaining_conditions
from symlmg.algebra.terms import Block, Blocks, by_shape
from symlmg.errors import InputError, LimitError
from symlmg.fields import Array, Field, Kind
from symlmg.fields.base import elementwise
from symlmg.fields.exact import EXACT, rationalised
from symlmg.inputs.substitution import Matched
from symlmg.inputs.types import Values

from .open_sums import Placement, in_digits
from .root_arithmetic import atoms_of
from .step_ranges import MOST_STEPS

HIGHEST_POLE = 12


class DeferredDerivative(Recipe):
    """The derivative of ``function`` in ``symbol``, at ``point``. Once the steps are known, it is taken anew."""

    is_open = True

    def __init__(self, function: Recipe, symbol: Any, point: Any) -> None:
        super().__init__(_derivative, function.dim, (), (function, symbol, point))
        self.function, self.symbol, self.point = function, symbol, point
        self.free_symbols = (function.free_symbols - {symbol}) | point.free_symbols
        self.kind = Kind.SYMBOLIC if self.free_symbols else Kind.FLOAT
        self.conditions = remaining_conditions(function.conditions, {symbol: point})

    effort = property(lambda self: self.function.effort)
    variables = property(lambda self: self.function.variables)

    @property
    def series_length(self) -> int:  # type: ignore[override]
        return _length(self.function, self.symbol, self.point)

    @cached_property
    def formula_conditions(self) -> tuple[Any, ...]:
        parts = (entry for block in self.function.blocks(EXACT) for part in block.parts for entry in part.flat)
        bases = (base for atom in {a for entry in parts for a in atoms_of(entry)} for base in _bases(atom, self.symbol))
        needed = dict.fromkeys([*self.function.formula_conditions, *sorted({sympy.Ne(b, 0) for b in bases}, key=str)])
        moved = (condition.xreplace({self.symbol: self.point}) for condition in needed)
        return tuple(condition for condition in moved if condition.free_symbols)

    def rebuilt(self, values: Values, done: dict[int, Recipe]) -> Recipe:
        """The symbol is renamed first, since other symbols' values may contain it."""
        own, point = sympy.Dummy(**self.symbol.assumptions0), self.point.xreplace(values)
        function = self.function.subs(Matched({**values, self.symbol: own}))
        if function.has_open_sums:
            return DeferredDerivative(function, own, point)
        return function.diff(own).subs(Matched({own: point}))

    def deferred(self, function: Recipe, symbol: Any) -> Recipe:
        return DeferredDerivative(function, symbol, symbol)


def _derivative(field: Field, function: Recipe, symbol: Any, point: Any) -> Blocks:
    if not field.exact:
        exact, count = _derivative(EXACT, function, symbol, point), _length(function, symbol, point)
        terms = (block[i : i + 1].map(EXACT.restore) for block in exact for i in range(len(block)))
        return by_shape(convert(tuple(part for term in terms for part in _each(term, count)), field.array, field))
    blocks = parameter_derivative(EXACT, function.blocks(EXACT), symbol)
    if point == symbol:
        return blocks
    at_point = partial(_limit, symbol=symbol, point=rationalised(point))
    return tuple(block.map(lambda part: EXACT.array(elementwise(at_point, EXACT.restore(part)))) for block in blocks)


def _length(function: Recipe, symbol: Any, point: Any) -> int:
    count = max(part.series_length for part in function.subs(Matched({symbol: point})).lineage(sources=True))
    if count > MOST_STEPS:
        raise LimitError(f"This derivative needs {count:,} steps, past the limit of {MOST_STEPS:,}; discount more.")
    return count


def _each(term: Block, count: int) -> Iterator[Block]:
    """The terms in numbers that one in SymPy expressions stands for, up to step ``count``."""
    absent = {placement: sympy.S.Zero for c in term.coefficients.flat for placement in c.atoms(Placement)}
    plain = elementwise(lambda c: c.xreplace(absent), term.coefficients)
    if (plain != 0).any():
        yield _numbers(replace(term, coefficients=plain), sympy.Dummy(), range(1))
    for placement in absent:
        own = elementwise(methodcaller("xreplace", absent | {placement: sympy.S.One}), term.coefficients) - plain
        index, first, _ = placement.args
        yield _numbers(replace(term, coefficients=own), index, range(first, count))


def _numbers(term: Block, index: Any, steps: range) -> Block:
    def column(entry: Any) -> list[Any]:
        function = in_digits(entry, index)
        return list(map(function, steps)) if entry.has(index) else [function(0)] * len(steps)

    def stacked(part: Array) -> Array:
        return np.array(list(map(column, part.flat)), dtype=object).T.reshape(len(steps), *part.shape[1:])

    with mpmath.workdps(DIGITS):
        return term.map(stacked)


def _bases(expr: Any, symbol: Any) -> list[Any]:
    """What a derivative divides by, since it is raised to a power that counts steps."""
    return [power.base for power in expr.atoms(sympy.Pow) if power.exp.free_symbols and power.base.has(symbol)]


def _limit(expr: Any, symbol: Any, point: Any) -> Any:
    """By l'Hopital's rule, where a closed sum has a ratio of one."""
    if not (found := expr.xreplace({symbol: point})).has(sympy.nan, sympy.zoo):
        return found
    above, below = expr.as_numer_denom()
    is_smooth = all(base.xreplace({symbol: point}) != 0 for base in _bases(expr, symbol))
    for _ in range(HIGHEST_POLE if is_smooth else 0):
        top, bottom = (EXACT.element(part.xreplace({symbol: point})) for part in (above, below))
        if bottom != 0 and not (found := EXACT.to_sympy(top / bottom)).has(sympy.nan, sympy.zoo):
            return found
        if top != 0:
            break
        above, below = above.diff(symbol), below.diff(symbol)
    raise InputError(f"This derivative's formula divides by zero at {point}; give the horizon a number too.")
