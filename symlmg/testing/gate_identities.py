"""Gates as polynomials in a few unrelated functions, so that equal sums of gates cancel.

An edge's indicator is ``(1 + s) / 2`` for the sign ``s`` of its blurred form. The mean of one sign is an error
function, and that of two is made of Owen's ``T``. All are odd in each form, so each has one way to be written. Signs of
hard edges are related by geometry, and are tried in every cell that the edges leave.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy

from symlmg.algebra.factors.gates.layout import GateLayout
from symlmg.fields import Array
from symlmg.fields.exact import EXACT

#: Elimination keeps no more inequalities than this. With fewer, it only rules out fewer cells.
MOST_INEQUALITIES = 400


def _spelled(*values: Any) -> tuple[Any, ...]:
    written = map(EXACT.to_sympy, values)
    return tuple(value if value.is_Rational else sympy.cancel(value) for value in written)


class Blurred(NamedTuple):
    form: Array
    variance: Any

    @classmethod
    def of(cls, form: Array, variance: Any) -> "Blurred":
        """With related radicals, such as those of 2, 3 and 6, multiplied out."""
        entries = EXACT.array(_spelled(*form, variance))
        return cls(entries[:-1], entries[-1])

    @property
    def lead(self) -> Any:
        """The first slope that is not zero, or else the constant."""
        return next((entry for entry in self.form[1:] if entry != 0), self.form[0])

    @property
    def key(self) -> tuple[Any, ...]:
        return _spelled(*(entry / self.lead for entry in self.form), self.variance / self.lead / self.lead)

    @property
    def direction(self) -> Any:
        factors = sympy.Mul.make_args(sympy.factor_terms(EXACT.to_sympy(self.lead)))
        return sympy.sign(sympy.Mul(*(f for f in factors if not (f.is_Pow and f.exp.is_Rational and f.exp.q == 2))))


class GateAtoms:
    """Names each function by a symbol, when it is first met."""

    def __init__(self) -> None:
        self.names: dict[tuple[Any, ...], Any] = {}
        #: For the sign of each hard edge, its form.
        self.edges: dict[Any, Array] = {}

    def _name(self, *key: Any) -> Any:
        if key not in self.names:
            self.names[key] = sympy.Dummy("gate", real=True)
        return self.names[key]

    def _rank(self, edge: Blurred) -> int:
        return int(self._name(edge.key).dummy_index)

    def written(self, gate: GateLayout) -> Any:
        """The gate of one term."""
        blur, places = gate.blur[0], range(gate.count)
        if gate.variant.triangle:
            pairs = map(list, itertools.combinations(places, 2))
            return (1 + sum(self._mean(gate.forms[0, pair], blur[np.ix_(pair, pair)]) for pair in pairs)) / 4
        options = [[(side, i, edge[0]) for side, edge in gate.steps(i)] for i in places]
        options = [steps if len(steps) == 2 else [*steps, None] for steps in options]  # type: ignore[list-item]
        total = sympy.S.Zero
        for picks in itertools.product(*options):
            sides, chosen, forms = zip(*filter(None, picks)) if any(picks) else ((), (), ())
            total += math.prod(sides) * self._mean(forms, blur[np.ix_(chosen, chosen)])
        return total / 2**gate.count

    def _mean(self, forms: Sequence[Array] | Array, blur: Array) -> Any:
        """The mean of the product of the signs."""
        edges = [Blurred.of(form, variance) for form, variance in zip(forms, blur.diagonal())]
        for i, edge in enumerate(edges):
            others = [j for j in range(len(edges)) if j != i]
            if (blur[i, others] == 0).all():
                return self._sign(edge) * self._mean([forms[j] for j in others], blur[np.ix_(others, others)])
        if len(edges) == 2:
            shadows = (self._owen(own, _given(other, own, blur[0, 1])) for own, other in (edges, edges[::-1]))
            return self._hard(edges[0]) * self._hard(edges[1]) - sum(shadows)
        if not edges:
            return sympy.S.One
        if any(edge.lead == 0 for edge in edges):
            return self._name(*_spelled(*np.ravel(forms), *blur.flat))
        order = sorted(range(3), key=lambda i: self._rank(edges[i]))
        shared = [blur[i, j] / edges[i].lead / edges[j].lead for i, j in itertools.combinations(order, 2)]
        return math.prod(edge.direction for edge in edges) * self._name(
            *(edges[i].key for i in order), *_spelled(*shared)
        )

    def _hard(self, edge: Blurred) -> Any:
        return self._sign(Blurred(edge.form, EXACT.zero))

    def _sign(self, edge: Blurred) -> Any:
        if (edge.form[1:] == 0).all():
            gap, variance = EXACT.to_sympy(edge.form[0]), EXACT.to_sympy(edge.variance)
            return sympy.sign(gap) if variance == 0 else sympy.erf(gap / sympy.sqrt(2 * variance))
        name = self._name(edge.key)
        if edge.variance == 0:
            self.edges[name] = EXACT.array(edge.key[:-1])
        return edge.direction * name

    def _owen(self, height: Blurred, along: Blurred) -> Any:
        """``4 T(height, along / height)``. Exchanging the two gives the rest of a right-angled quadrant."""
        if height.lead == 0 or along.lead == 0:
            return sympy.S.Zero
        both = self._hard(height) * self._hard(along) - self._sign(height) * self._sign(along)
        if along.variance == 0:
            return both
        first, second = self._rank(height), self._rank(along)
        if first < second:
            return height.direction * along.direction * self._name(height.key, along.key)
        return both / 2 if first == second else both - self._owen(along, height)

    def cells(self, total: Any) -> Iterator[tuple[Any, Array | None]]:
        """What ``total`` is in each cell that may not be empty, with a point of the cell if that is known."""
        pending: list[tuple[Any, list[Array]]] = [(total, [])]
        while pending:
            rest, sides = pending.pop()
            if rest == 0 or not (found := _inside(sides))[0]:
                continue
            if names := sorted(rest.free_symbols.intersection(self.edges), key=lambda name: name.dummy_index):
                name, form = names[0], self.edges[names[0]]
                pending += [(rest.xreplace({name: sympy.Integer(side)}), [*sides, side * form]) for side in (1, -1)]
            else:
                yield rest, found[1]


def _given(other: Blurred, own: Blurred, shared: Any) -> Blurred:
    share = shared / own.variance
    return Blurred.of(other.form - own.form * np.array([share]), other.variance - share * shared)


def _inside(forms: list[Array]) -> tuple[bool, Array | None]:
    """Whether all forms may be positive at once, by Fourier's elimination, and such a point ``[1, x]`` if known."""
    if not forms:
        return True, None
    if len(forms[0]) == 1:
        return all(EXACT.sign(form[0]) not in (0, -1) for form in forms), EXACT.ones(1)
    lower, upper = ([form[:-1] / -form[-1:] for form in forms if EXACT.sign(form[-1]) == side] for side in (1, -1))
    left = [form[:-1] for form in forms if form[-1] == 0] + [high - low for low in lower for high in upper]
    left = list({_spelled(*form): form for form in left}.values())[:MOST_INEQUALITIES]
    is_possible, point = _inside(left) if left else (True, EXACT.eye(len(forms[0]) - 1)[0])
    if not is_possible or point is None:
        return is_possible, None
    lows, highs = ([EXACT.to_sympy(form @ point) for form in ends] for ends in (lower, upper))
    if not all(end.is_number for end in lows + highs):
        return True, None
    low = max(lows, default=min(highs, default=1) - 2)
    return True, np.append(point, EXACT.array([(low + min(highs, default=low + 2)) / sympy.Integer(2)]))
