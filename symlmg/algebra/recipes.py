"""How a function was made.

A ``GaussPoly`` remembers its inputs and the operations on them, and derives its terms when they are asked
for, in whichever field is asked for. So a width typed as ``0.3`` is still exactly 3/10 when a symbol joins
later, and giving symbols values runs the operations on numbers instead of filling in a swollen formula.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..errors import IllPosedError, InputError
from ..fields import Array, Field, Kind, choose_field, exact_field, kind_of, symbols_in
from ..fields.choice import names_of
from ..fields.reading import Values, substitute
from . import operations
from .canonical import tidy
from .step import check_finite
from .terms import Blocks

#: A longer chain of operations is cut short by keeping its terms alone, which bounds memory and recursion.
DEEPEST = 48


class Recipe:
    """Terms given by ``make(field, *terms of each operand, *data)``."""

    def __init__(
        self,
        make: Callable[..., Blocks],
        dim: int,
        operands: tuple["Recipe", ...] = (),
        data: tuple[Any, ...] = (),
        conditions: tuple[Any, ...] = (),
    ) -> None:
        self.make, self.dim, self.data = make, dim, data
        self.operands = tuple(operand.shallow() for operand in operands)
        self.kind: Kind = kind_of(*self.operands, *data)
        self.free_symbols: frozenset[Any] = symbols_in(*self.operands, *data)
        self.depth: int = 1 + max((operand.depth for operand in self.operands), default=0)
        self.conditions: tuple[Any, ...] = tuple(
            dict.fromkeys([*conditions, *(c for operand in operands for c in operand.conditions)])
        )
        self._blocks: dict[Field, Blocks] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_blocks": {}}

    @property
    def field(self) -> Field:
        return choose_field(self)

    @property
    def effort(self) -> float:
        """Roughly the longest chain of Gaussian steps behind the terms."""
        return max((operand.effort for operand in self.operands), default=0)

    def has_variable(self, symbol: Any) -> bool:
        """Whether some part was read from SymPy with ``symbol`` as a coordinate."""
        own = any(symbol in getattr(item, "variables", ()) for item in self.data)
        return own or any(operand.has_variable(symbol) for operand in dict.fromkeys(self.operands))

    def blocks(self, field: Field) -> Blocks:
        if field not in self._blocks:
            self._blocks[field] = self.make(field, *(op.blocks(field) for op in self.operands), *self.data)
        return self._blocks[field]

    def shallow(self) -> "Recipe":
        return self if self.depth < DEEPEST else stored(self.blocks(self.field), self.field, self)

    def subs(self, values: Values, done: dict[int, "Recipe"] | None = None) -> "Recipe":
        if self.free_symbols.isdisjoint(values):
            return self
        done = {} if done is None else done
        if id(self) not in done:
            conditions = remaining_conditions(self.conditions, values)
            done[id(self)] = self.rebuilt(values, done)
            done[id(self)].conditions = conditions
        return done[id(self)]

    def rebuilt(self, values: Values, done: dict[int, "Recipe"]) -> "Recipe":
        operands = tuple(operand.subs(values, done) for operand in self.operands)
        return Recipe(self.make, self.dim, operands, substitute(self.data, values))

    def diff(self, symbol: Any) -> "Recipe":
        if symbol not in self.free_symbols:
            return Recipe(operations.total, self.dim)
        if self.make in _LINEAR and symbol not in symbols_in(*self.data):
            operands = tuple(operand.diff(symbol) for operand in self.operands)
            return Recipe(self.make, self.dim, operands, self.data, self.conditions)
        field = exact_field()
        return stored(operations.parameter_derivative(self.blocks(field), symbol), field, self)

    def trace(self, emitter: Any, point: Array, orders: tuple[int, ...]) -> Array:
        """Traced derivatives at a point, laid end to end. Solved values in a sum keep their own recursion."""
        if self.effort and self.free_symbols and self.make in (operations.total, operations.scale):
            total = sum(operand.trace(emitter, point, orders) for operand in self.operands)
            return total * emitter.array(self.data).prod()
        return emitter.derivatives(self, point, orders)

    def plus(self, other: "Recipe") -> "Recipe":
        """The sum. A long sum stays flat, so that it merges once, on first use."""
        joined = Recipe(operations.total, self.dim, (self, other))
        sums = [r for r in joined.operands if r.make is operations.total and type(r) is Recipe]
        if sums:
            longer = max(sums, key=lambda recipe: len(recipe.operands))
            first, second = joined.operands
            joined.operands = (*first.operands, second) if longer is first else (first, *second.operands)
            joined.depth = max(longer.depth, 1 + (second if longer is first else first).depth)
        return joined


_LINEAR = (operations.total, operations.scale, operations.expectation)


def remaining_conditions(conditions: tuple[Any, ...], values: Values) -> tuple[Any, ...]:
    """Put values into inequalities, and refuse those that break one."""
    remaining = []
    for condition in conditions:
        try:
            holds = condition.xreplace(values)
        except TypeError:  # A pivot that divides by an earlier, zero one. The matrix is checked again.
            continue
        if holds.free_symbols:
            remaining.append(holds)
        elif not holds:
            raise InputError(
                f"These values of {names_of(condition.free_symbols)} break the condition {condition}; "
                "choose values that meet it."
            )
    return tuple(remaining)


@dataclass(frozen=True, eq=False)
class Stored:
    """Terms kept as the user's kind of number."""

    blocks: Blocks
    kind: Kind

    @property
    def free_symbols(self) -> frozenset[Any]:
        return symbols_in(*(block.parts for block in self.blocks))

    def subs(self, values: Values) -> "Stored":
        try:
            blocks = tuple(block.map(partial(substitute, values=values)) for block in self.blocks)
        except InputError:
            raise IllPosedError(
                f"The formula divides by zero at these values of {names_of(values)}; use nearby values."
            ) from None
        parts = [block.parts for block in blocks]
        return Stored(blocks, Kind.SYMBOLIC if symbols_in(parts) else max(Kind.EXACT, kind_of(*values.values())))


def stored(blocks: Blocks, field: Field, origin: Recipe) -> Recipe:
    """A recipe that holds these terms, with the dimension and conditions of ``origin``."""
    restored = tuple(block.map(field.restore) for block in blocks)
    kind = kind_of([block.parts for block in restored])
    recipe = Recipe(_convert, origin.dim, data=(Stored(restored, kind),), conditions=origin.conditions)
    recipe._blocks[field] = blocks
    return recipe


def _convert(field: Field, terms: Stored) -> Blocks:
    return convert(terms.blocks, field.array, field)


def convert(blocks: Blocks, read: Callable[[Array], Array], field: Field) -> Blocks:
    """Terms in another field, with roots and constant exponents multiplied in where the field can."""
    converted = []
    for block in blocks:
        block = block.map(read)
        root, radicand = field.split_root(block.radicand)
        block = replace(block, radicand=radicand).scaled(root)
        if not field.exact and block.growth.shape[1] and not (block.growth[..., 1:] != 0).any():
            exponents = block.growth[:, 0, 0]
            if field.name != "float64" or abs(exponents).max() < 600:
                block = replace(block, growth=block.growth[:, :0]).scaled(field.exp(exponents))
        converted += tidy(block)
    for block in converted:
        check_finite(block)
    return tuple(converted)
