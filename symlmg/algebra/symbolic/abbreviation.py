"""Naming the parts of formulas that repeat, or that are too wide for a line. Nothing is simplified."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import sympy

from symlmg.errors import LimitError

from .latex_printer import breadth

MOST_PARTS = 50_000
MOST_DIGITS = 4_000
#: A name pays for its line once it saves this many characters.
LEAST_SAVING = 8


def _children(expr: Any) -> Sequence[Any]:
    if isinstance(expr, sympy.MatrixBase):
        return list(expr)
    return () if isinstance(expr, sympy.MatrixSymbol | sympy.Identity | sympy.ZeroMatrix) else expr.args


def distinct_parts(exprs: Iterable[Any]) -> list[Any]:
    """Each part once, and after its own parts. A formula that shares its parts is never written out."""
    found: dict[Any, None] = {}

    def visit(expr: Any) -> None:
        if expr not in found:
            for child in _children(expr):
                visit(child)
            found[expr] = None
            if expr.is_Rational and breadth(expr) > MOST_DIGITS:
                raise LimitError(f"obj holds a number of over {MOST_DIGITS:,} digits, too many to print; use evalf.")
        if len(found) > MOST_PARTS:
            raise LimitError(
                f"obj has more than {MOST_PARTS:,} different parts, too many to print; derive fewer steps."
            )

    for expr in exprs:
        visit(expr)
    return list(found)


def _with_children(expr: Any, children: list[Any]) -> Any:
    if all(new is old for new, old in zip(children, _children(expr))) and len(children) == len(_children(expr)):
        return expr
    if isinstance(expr, sympy.MatrixBase):
        return sympy.ImmutableMatrix(*expr.shape, children)
    if expr.is_Relational:
        return expr.func(*children, evaluate=False)
    return children[0] if isinstance(expr, sympy.MatMul) and len(children) == 1 else expr.func(*children)


def _can_be_named(expr: Any) -> bool:
    if isinstance(expr, sympy.MatrixBase):
        return not all(entry.is_Number for entry in expr)
    return isinstance(expr, sympy.Expr) and bool(_children(expr))


def _is_wrapper(expr: Any) -> bool:
    """A power, a transpose or a multiple, of which the inside is the thing to name."""
    if expr.is_Mul:
        return len(expr.args) == 2 and expr.args[0].is_Number
    is_power = expr.is_Pow and expr.exp.is_Integer
    return is_power or isinstance(expr, sympy.Transpose | sympy.Inverse | sympy.Determinant)


class Abbreviator:
    """``definitions`` maps each name that has been given to its meaning."""

    def __init__(self, exprs: Sequence[Any], width: float, taken: Iterable[str] = ()) -> None:
        self.exprs, self.width, self.parts = exprs, width, distinct_parts(exprs)
        symbols = [part for part in self.parts if isinstance(part, sympy.Symbol | sympy.MatrixSymbol)]
        self.taken = {*taken, *map(sympy.latex, symbols)}
        self.definitions: dict[Any, Any] = {}
        self._names: dict[Any, Any] = {}
        #: The summation indices that a name or a part depends on.
        self._indices: dict[Any, frozenset[Any]] = {
            index: frozenset([index]) for part in self.parts for index in getattr(part, "bound_symbols", ())
        }

    def _name(self, expr: Any) -> Any:
        if expr not in self._names:
            stem = "c" if not expr.is_Matrix else "e" if expr.cols == 1 and expr.rows != 1 else "M"
            name = next(name for i in itertools.count(1) if (name := f"{stem}_{{{i}}}") not in self.taken)
            self.taken.add(name)
            indices = self._open_indices(expr)
            name += f"({', '.join(sorted(map(sympy.latex, indices)))})" if indices else ""
            self._names[expr] = symbol = self.symbol_for(expr, name)
            self.definitions[symbol], self._indices[symbol] = expr, indices
        return self._names[expr]

    def _open_indices(self, expr: Any) -> frozenset[Any]:
        """An index no longer counts outside the sum that binds it."""
        if expr not in self._indices:
            within = frozenset().union(*map(self._open_indices, _children(expr)))
            self._indices[expr] = within.difference(getattr(expr, "bound_symbols", ()))
        return self._indices[expr]

    @staticmethod
    def symbol_for(expr: Any, name: str) -> Any:
        return sympy.MatrixSymbol(name, *expr.shape) if expr.is_Matrix else sympy.Symbol(name)

    def without_repeats(self, labels: dict[Any, str]) -> list[Any]:
        """The formulas with names for what repeats. A formula that has a label is called by it within the others."""
        uses: Counter[Any] = Counter(self.exprs)
        for part in reversed(self.parts):
            is_shared = part in labels or (uses[part] > 1 and _can_be_named(part) and not _is_wrapper(part))
            for child in _children(part):
                uses[child] += 1 if is_shared else uses[part]
        products = {part.args: part for part in labels if isinstance(part, sympy.MatMul)}
        written: dict[Any, Any] = {}
        called: dict[Any, Any] = {}
        for part in self.parts:
            children = [called[child] for child in _children(part)]
            for factors, product in products.items() if isinstance(part, sympy.MatMul) else ():
                if part != product and part.args[-len(factors) :] == factors and len(children) == len(part.args):
                    children[-len(factors) :] = [self.symbol_for(product, labels[product])]
            called[part] = written[part] = short = _with_children(part, children)
            if part in labels and _can_be_named(part) and (part.is_Matrix or breadth(short) > LEAST_SAVING):
                called[part] = self.symbol_for(part, labels[part])
            elif uses[part] > 1 and _can_be_named(short) and not _is_wrapper(part):
                saving = min(uses[part] - 1, 3) * (breadth(short) - 3) * (2 if part.is_Matrix else 1)
                called[part] = self._name(short) if saving >= LEAST_SAVING else short
        return [written[expr] if expr in labels else called[expr] for expr in self.exprs]

    def narrowed(self, expr: Any) -> Any:
        """Name the widest brackets until the rest fits."""
        while breadth(expr) > self.width:
            parts = [part for part in distinct_parts(_children(expr)) if _can_be_named(part)]
            brackets = [part for part in parts if part.is_Add and breadth(part) > 6]
            if max(map(breadth, brackets), default=0) < min(breadth(expr) - self.width + 2, self.width / 4):
                brackets = []
            if not (parts := brackets or [part for part in parts if breadth(part) > 5]):
                break
            widest = max(parts, key=breadth)
            replaced = {widest: self._name(widest)}
            for part in distinct_parts([expr]):
                if part not in replaced:
                    replaced[part] = _with_children(part, [replaced[child] for child in _children(part)])
            expr = replaced[expr]
        return expr
