"""How a function was made.

A ``GaussPoly`` remembers its inputs and the operations on them, and derives its terms when they are asked
for, in whichever field is asked for. So a width typed as ``0.3`` is still exactly 3/10 when a symbol joins
later, and giving symbols values runs the operations on numbers instead of filling in a swollen formula.
"""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from symlmg.errors import IllPosedError, InputError
from symlmg.fields import FLOAT, Array, Field, Kind, choose_field, kind_of, symbols_in
from symlmg.fields.symbols import names_of
from symlmg.inputs.substitution import substitute
from symlmg.inputs.types import Values

from . import operations
from .canonical import add_alike, merge, tidy
from .numeric.conversion import DIGITS, convert, unbalanced
from .terms import Blocks, by_shape

#: Of a longer chain of operations, the older steps keep their inputs but not their terms, which bounds memory.
DEEPEST = 48

_POINTWISE = (operations.total, operations.scale, operations.divide)
LINEAR = (*_POINTWISE, operations.expectation)
_MULTIPLYING = (operations.scale, operations.divide, operations.product, operations.power)
_CANCELLING = (operations.product, operations.power, operations.state_derivative)


class TermSource:
    """An input of a recipe that holds terms of its own."""

    blocks: Blocks
    #: Whether its terms cancel where what the user typed does not, as those of ``sinh`` do.
    is_rewritten = False

    def written(self) -> "Recipe | None":
        """The same function as the sums and products that it was typed in, if it multiplies curved sums."""
        return None


class Recipe:
    """Terms given by ``make(field, *terms of each operand, *data)``. A chain of recipes may have any length."""

    #: Whether some float coefficient on the way here underflowed.
    faded = False
    keeps_terms = True
    #: Whether this very step brings in a sum of unknown length.
    is_open = False
    #: For a series, the steps after which its terms and their derivatives are below rounding.
    series_length = 0
    #: The parameter in which this is a derivative, and which it may no longer contain.
    varied: Any = None
    #: One less this function, where that has terms of its own that do not cancel.
    outside: "Recipe | None" = None
    _is_unbounded: bool | None = None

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
        #: False if it is plain without a look at the terms that nothing was multiplied out on the way here.
        self.may_cancel: bool = (
            self.operation in _CANCELLING
            or any(operand.may_cancel for operand in operands)
            or any(isinstance(item, TermSource) for item in data)
        )

    @property
    def operation(self) -> Callable[..., Blocks]:
        return self.make.func if isinstance(self.make, partial) else self.make

    def __getstate__(self) -> dict[str, Any]:
        return {**{name: value for name, value in vars(self).items() if name != "_bare"}, "_blocks": {}}

    @property
    def sources(self) -> tuple["Recipe", ...]:
        """The operands, and any recipes that ``make`` reads through the data."""
        return self.operands

    def lineage(self, follows: Callable[["Recipe"], Any] = bool, *, sources: bool = False) -> list["Recipe"]:
        """This recipe and those behind it, each after its operands or ``sources``, as far as ``follows`` holds."""
        ordered: list[Recipe] = []
        seen, pending = set(), [(self, False)]
        while pending:
            recipe, ready = pending.pop()
            if ready:
                ordered.append(recipe)
            elif recipe not in seen:
                seen.add(recipe)
                pending.append((recipe, True))
                if follows(recipe):
                    pending += [(part, False) for part in reversed(recipe.sources if sources else recipe.operands)]
        return ordered

    @property
    def field(self) -> Field:
        return choose_field(self)

    @property
    def effort(self) -> float:
        """Roughly the longest chain of Gaussian steps behind the terms."""
        return max((recipe.effort for recipe in self.lineage()[:-1] if not recipe.operands), default=0)

    @property
    def has_open_sums(self) -> bool:
        """Whether it sums over a number of steps that is a symbol, or over a series in symbols."""
        return any(recipe.is_open for recipe in self.lineage(sources=True))

    @property
    def formula_conditions(self) -> tuple[Any, ...]:
        """Where closed sums divide by no zero. ``subs`` need not meet these, since it derives the formula anew."""
        leaves = (recipe for recipe in self.lineage()[:-1] if not recipe.operands)
        return tuple(dict.fromkeys(condition for leaf in leaves for condition in leaf.formula_conditions))

    @property
    def has_growing_exponent(self) -> bool:
        """Whether an expectation could be infinite. It is read off the inputs, without deriving the terms."""
        for recipe in self.lineage(lambda recipe: recipe._is_unbounded is None, sources=True):
            if recipe._is_unbounded is None:
                blocks = (block for item in recipe.data if isinstance(item, TermSource) for block in item.blocks)
                own = any(not factor.is_bounded for block in blocks for factor in block.factors)
                recipe._is_unbounded = own or any(source._is_unbounded for source in recipe.sources)
        return bool(self._is_unbounded)

    @property
    def variables(self) -> tuple[tuple[Any, ...], ...]:
        """Each list of symbols in which some part was read from SymPy, if the state has kept its size since."""
        if not self.operands:
            return tuple(names for item in self.data for names in getattr(item, "namings", ()))
        parts = self.lineage(lambda recipe: recipe.dim == self.dim)
        return tuple(dict.fromkeys(v for r in parts if not r.operands and r.dim == self.dim for v in r.variables))

    def blocks(self, field: Field) -> Blocks:
        if field in self._blocks:
            return self._blocks[field]
        recipes = self.lineage(lambda recipe: field not in recipe._blocks)
        uses = Counter(operand for recipe in recipes for operand in recipe.operands)
        found: dict[Recipe, Blocks] = {}
        for recipe in recipes:
            if (blocks := recipe._blocks.get(field)) is None:
                blocks = recipe._derive(field, [found[operand] for operand in recipe.operands])
                for operand in recipe.operands:
                    uses[operand] -= 1
                    if not uses[operand]:
                        del found[operand]
                if recipe.keeps_terms:
                    recipe._blocks[field] = blocks
            found[recipe] = blocks
        return found[self]

    def _derive(self, field: Field, inputs: list[Blocks]) -> Blocks:
        """Where a later factor would bring back what floats have lost, the work is redone with unbounded exponents."""
        if field is FLOAT:
            self.faded = any(operand.faded for operand in self.operands)
        if field is not FLOAT or self.operation not in _MULTIPLYING:
            return self.make(field, *inputs, *self.data)
        factor = abs(self.data[0].item()) if self.data else 1
        extreme = getattr(factor, "is_number", True) and factor != 0 and not 1e-20 < factor < 1e20
        if extreme and not 1e-307 < factor < 1.7e308:
            return self._widely()
        grows = any(block.growth.shape[1] for blocks in inputs for block in blocks)
        try:
            with np.errstate(under="call", call=lambda *_: setattr(self, "faded", True)):
                blocks = self.make(field, *inputs, *self.data)
        except IllPosedError:
            if not grows and not self._raises_degree(inputs):
                raise
            return self._widely()
        if self.faded and (grows or extreme or self._raises_degree(inputs)):
            return self._widely()
        return convert(blocks, FLOAT.array, FLOAT) if grows and any(unbalanced(b).any() for b in blocks) else blocks

    def _raises_degree(self, inputs: list[Blocks]) -> bool:
        """Whether this multiplies plain polynomials, whose coefficients may leave the range as their values do not."""
        return not self.data and all(any(b.is_polynomial and b.basis.degree for b in blocks) for blocks in inputs)

    def _widely(self) -> Blocks:
        wide = choose_field(field=DIGITS)
        self.faded = False
        return convert(tuple(block.map(wide.restore) for block in self.blocks(wide)), FLOAT.array, FLOAT)

    def shallow(self) -> "Recipe":
        """The same recipe, with a bounded chain of kept terms behind it."""
        if self.depth < DEEPEST:
            return self
        if self.kind in (Kind.INTEGER, Kind.FLOAT):
            self.blocks(FLOAT)
        cut = copy.copy(self._bare)
        cut.keeps_terms, cut.faded, cut._blocks = True, self.faded, self._blocks
        vars(cut)["_bare"] = self._bare
        return cut

    @cached_property
    def _bare(self) -> "Recipe":
        """The same recipe, keeping no terms but those of its leaves."""
        if not self.operands or not self.keeps_terms:
            return self
        bare = copy.copy(self)
        bare.operands, bare.depth, bare.keeps_terms = tuple(operand._bare for operand in self.operands), 1, False
        return bare

    def subs(self, values: Values, done: dict[int, "Recipe"] | None = None) -> "Recipe":
        done = {} if done is None else done

        def changes(recipe: Recipe) -> bool:
            return id(recipe) not in done and not recipe.free_symbols.isdisjoint(values)

        # A broken condition is the cause, where an operand would only find that it divides by zero.
        remaining_conditions(self.conditions, values)
        for recipe in filter(changes, self.lineage(changes)):
            conditions = remaining_conditions(recipe.conditions, values)
            done[id(recipe)] = recipe.rebuilt(values, done)
            done[id(recipe)].conditions = conditions
        return done.get(id(self), self)

    def rebuilt(self, values: Values, done: dict[int, "Recipe"]) -> "Recipe":
        operands = tuple(done.get(id(operand), operand) for operand in self.operands)
        return Recipe(self.make, self.dim, operands, substitute(self.data, values))

    def diff(self, symbol: Any) -> "Recipe":
        def is_linear(recipe: Recipe) -> bool:
            return symbol in recipe.free_symbols and recipe.make in LINEAR and symbol not in symbols_in(*recipe.data)

        if symbol not in self.free_symbols:
            return Recipe(_convert, self.dim, data=(Stored((), Kind.INTEGER, self.variables),))
        if not is_linear(self) and self.has_open_sums:
            return next(part for part in self.lineage(sources=True) if part.is_open).deferred(self, symbol)
        if not is_linear(self):
            from symlmg.fields.exact import UNEXPANDED

            derivative = operations.parameter_derivative(UNEXPANDED, self.blocks(UNEXPANDED), symbol)
            return stored(derivative, UNEXPANDED, self)
        done: dict[Recipe, Recipe] = {}
        for recipe in self.lineage(is_linear):
            if is_linear(recipe):
                operands = tuple(done[operand] for operand in recipe.operands)
                done[recipe] = Recipe(recipe.make, recipe.dim, operands, recipe.data, recipe.conditions)
            else:
                done[recipe] = recipe.diff(symbol)
        return done[self]

    def deferred(self, function: "Recipe", symbol: Any) -> "Recipe":
        """Each recipe that ``is_open`` gives the derivative of a ``function`` that is made from it."""
        raise NotImplementedError

    def trace(self, emitter: Any, point: Array, orders: tuple[int, ...]) -> Array:
        """Traced derivatives at a point, laid end to end. Solved values in a sum keep their own recursion."""
        if self.free_symbols and self.has_open_sums:
            raise no_code()
        solved: set[Recipe] = set()
        for recipe in self.lineage() if self.free_symbols else ():
            if not solved.isdisjoint(recipe.operands) if recipe.operands else recipe.effort:
                solved.add(recipe)

        def splits(recipe: Recipe) -> bool:
            return recipe in solved and bool(recipe.free_symbols) and recipe.make in _POINTWISE

        if not splits(self):
            return emitter.derivatives(self, point, orders)
        done: dict[Recipe, Array] = {}
        for recipe in self.lineage(splits):
            if splits(recipe):
                factor = emitter.array([part.item() for part in recipe.data]).prod()
                total = sum(done[operand] for operand in recipe.operands)
                done[recipe] = total / factor if recipe.make is operations.divide else total * factor
            else:
                done[recipe] = recipe.trace(emitter, point, orders)
        return done[self]

    def plus(self, other: "Recipe") -> "Recipe":
        """The sum. A long sum stays flat, so that it merges once, on first use."""
        joined = Recipe(operations.total, self.dim, (self, other))
        sums = [r for r in joined.operands if r.make is operations.total and type(r) is Recipe]
        if sums := [r for r in sums if all(operand.keeps_terms for operand in r.operands[:2])]:
            longer = max(sums, key=lambda recipe: len(recipe.operands))
            first, second = joined.operands
            joined.operands = (*first.operands, second) if longer is first else (first, *second.operands)
            joined.depth = max(longer.depth, 1 + (second if longer is first else first).depth)
        return joined


def no_code() -> InputError:
    return InputError(
        "Printed code needs a known number of steps; give numbers to the horizon and t, or to a series' symbols, "
        "with subs."
    )


def from_lineage(make: Callable[..., Any], lineage: Sequence[Recipe], *arguments: Any) -> Any:
    """For pickling: with operands listed first, no chain is too deep."""
    return make(lineage[-1], *arguments)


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
class Stored(TermSource):
    """Terms kept as the user's kind of number."""

    blocks: Blocks
    kind: Kind
    #: The symbols in which the function that they come from was typed, if any.
    namings: tuple[tuple[Any, ...], ...] = ()

    @property
    def free_symbols(self) -> frozenset[Any]:
        return symbols_in(*(block.parts for block in self.blocks))

    def subs(self, values: Values) -> "Stored":
        try:
            blocks = tuple(block.map(partial(substitute, values=values)) for block in self.blocks)
        except InputError:
            raise IllPosedError(
                f"The formula divides by zero or is not real at these values of {names_of(values)}; use others."
            ) from None
        parts = [block.parts for block in blocks]
        kind = Kind.SYMBOLIC if symbols_in(parts) else max(Kind.EXACT, kind_of(*values.values()))
        return Stored(blocks, kind, self.namings)


def stored(blocks: Blocks, field: Field, origin: Recipe) -> Recipe:
    """A recipe that holds these terms, with the dimension and conditions of ``origin``."""
    restored = tuple(block.map(field.restore) for block in blocks)
    kind = kind_of([block.parts for block in restored])
    recipe = Recipe(
        _convert, origin.dim, data=(Stored(restored, kind, origin.variables),), conditions=origin.conditions
    )
    recipe._blocks[field] = blocks
    return recipe


def _convert(field: Field, terms: Stored) -> Blocks:
    blocks = convert(terms.blocks, field.array, field)
    if field.rounds:
        return blocks
    singles = [add_alike([block[i : i + 1]], field) for block in merge(blocks, field) for i in range(len(block))]
    return by_shape([part for single in singles for part in tidy(single)])
