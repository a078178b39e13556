"""The exact field in which a solver derives formulas for people to read."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import sympy

from symlmg.fields import Array, Field
from symlmg.fields.base import elementwise
from symlmg.fields.ratio import generator

from .facts import Facts
from .root_arithmetic import ROOTED, Rooted, atoms_of, has_roots, is_tractable, length, vanishes
from .shortening import Name, Shortener, groupings_in, size

#: A result with more terms, and with no names in it, is only factored.
LONGEST_SHORTENED = 80
#: Up to this size, a formula is tried again with its named parts multiplied out.
LARGEST_REOPENED = 400


class Assuming(Rooted):
    """Some inequalities hold, results are short, and a long part with roots in it can be named."""

    def __init__(self, inequalities: Sequence[Any] = (), groupings: Sequence[Any] = ()) -> None:
        self.groupings, self.facts = tuple(groupings), Facts(inequalities)
        self.shortened = Shortener(self.facts, groupings)
        self._meanings: dict[Any, Any] = {}
        self._names: dict[Any, Any] = {}
        #: The elements behind results, so that reading one back multiplies nothing out.
        self._sources: dict[Any, Any] = {}

    def __reduce__(self) -> Any:
        return Assuming, (self.facts.inequalities, self.groupings), {"_meanings": self._meanings}

    def _read(self, expr: Any) -> Any:
        if expr in self._sources:
            return self._sources[expr]
        if (expr.is_Add or expr.is_Pow) and not is_tractable(expr) and has_roots(expr) and not expr.has(sympy.Float):
            return self.name_for(expr)
        return super()._read(expr)

    def sign(self, value: Any) -> int | None:
        if self._has_names(value) and all(self.spelled(atom).is_number for atom in atoms_of(value)):
            return 0 if vanishes(number := self.to_sympy(value)) else self.facts.sign(number)
        return self.facts.sign(value)

    def _has_names(self, value: Any) -> bool:
        return bool(self._meanings) and any(atom.has(Name) for atom in atoms_of(value))

    def spelled(self, expr: Any) -> Any:
        """With each name replaced by what it stands for."""
        return expr.xreplace(self._meanings) if self._meanings else expr

    def to_sympy(self, value: Any, leading: Sequence[Any] = ()) -> Any:
        if not self._has_names(value):
            return super().to_sympy(value, leading)
        depth = 4 if length(value) <= LONGEST_SHORTENED else 1 if length(value) <= 4 * LONGEST_SHORTENED else 0
        self._sources[expr := self.spelled(self.shortened.written(value, depth))] = value
        return expr

    def short(self, value: Any, share: float = 0.65) -> Any:
        """A repeated part can be named in print, so it is given up only to leave this ``share`` of the size."""
        expr = self.to_sympy(value)
        if not self._has_names(value):
            return self.shortened(expr) if length(value) <= LONGEST_SHORTENED else expr
        if size(expr) <= LARGEST_REOPENED and size(reopened := self.shortened(expr)) < share * size(expr):
            self._sources[expr := reopened] = value
        return expr

    def result(self, values: Any) -> Any:
        if np.ndim(values) > 2:
            return tuple(map(self.result, values))
        short = elementwise(self.short, values)
        return sympy.ImmutableMatrix(short) if short.ndim else short[()]

    def root(self, radicand: Any) -> Any:
        return self.element(self.facts.root(radicand))

    def name_for(self, expr: Any, sign: int | None = None) -> Any:
        """An atom that stands for ``expr``."""
        if expr not in self._names:
            name = Name(str(size(expr)), real=True, **({"positive" if sign > 0 else "negative": True} if sign else {}))
            self._meanings[name], self._names[expr] = expr, generator(name)
        return self._names[expr]

    def named(self, value: Any, longest: int = 6) -> Any:
        """A longer element with roots in it becomes one atom, so that it is not multiplied out in what follows."""
        if length(value) <= longest or not (self._has_names(value) or any(map(has_roots, atoms_of(value)))):
            return value
        short = self.short(value, share=1)
        if (
            size(short) < 20
            and not short.has(sympy.Dummy)
            and (not has_roots(short) or 1 < longest >= length(ROOTED.element(short)))
        ):
            return ROOTED.element(short)
        return self.name_for(short, self.sign(value))

    def all_named(self, values: Array) -> Array:
        return elementwise(self.named, values)

    def still_open(self, conditions: Iterable[Any]) -> tuple[Any, ...]:
        """The stated inequalities, and then those conditions which they do not imply."""
        rest = [condition if size(condition) > 200 else self._stated(condition) for condition in conditions]
        signed = {_up_to_scale(part) for part in rest if isinstance(part, sympy.StrictGreaterThan)}
        rest = [part for part in rest if not isinstance(part, sympy.Ne) or _up_to_scale(part) not in signed]
        return tuple(dict.fromkeys([*self.facts.inequalities, *(part for part in rest if part is not sympy.true)]))

    def _stated(self, condition: Any) -> Any:
        """Shortening could bring a division or an imaginary root, so only a polynomial is shortened."""
        if self.facts.settles(condition):
            return sympy.true
        if not condition.is_Relational or has_roots(condition):
            return condition
        return condition.func(*map(self.shortened, condition.args), evaluate=False)


def _up_to_scale(relation: Any) -> frozenset[Any]:
    gap = (relation.lhs - relation.rhs).primitive()[1]
    return frozenset([gap, -gap])


def assuming(field: Field, inequalities: Sequence[Any], *inputs: Any) -> Assuming:
    """An exact ``field`` that also knows these inequalities, and the groupings in a problem's ``inputs``."""
    if isinstance(field, Assuming) and not inequalities:
        return field
    return Assuming(inequalities, groupings_in(*inputs, [side for part in inequalities for side in part.args]))
