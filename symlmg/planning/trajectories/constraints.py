"""Constraints: SymPy relations, read as formulas that must be zero or at most zero."""

from collections.abc import Iterator, Sequence, Set
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy
from sympy.logic.boolalg import Boolean

from symlmg.codegen.ir.from_sympy import described
from symlmg.errors import InputError
from symlmg.inputs.types import Symbolic

#: One SymPy relation, or a list of them.
Relations: TypeAlias = Symbolic | Sequence[Symbolic] | None
EXAMPLES = "give SymPy relations such as abs(v) <= 1 or sympy.Eq(x, 2)"


class Constraint(NamedTuple):
    #: The difference between the relation's sides, in its own units.
    excess: sympy.Expr
    is_equality: bool
    #: The relation as it was given.
    relation: Boolean


def read_constraints(given: Relations, name: str) -> tuple[Constraint, ...]:
    """One constraint for each smooth piece: ``abs(v) <= 1`` gives two."""
    relations = () if given is None else tuple(_flattened(given))
    for relation in relations:
        if isinstance(relation, bool):
            raise InputError(f"{name} holds {relation}, as Python's == gives; {EXAMPLES}.")
        if not isinstance(relation, Boolean) or relation.is_Symbol:
            raise InputError(f"{name} holds {relation!r}, which is no relation; {EXAMPLES}.")
    return _constraints(relations, name)


def _flattened(given: object) -> Iterator[Any]:
    if isinstance(given, list | tuple | Set | np.ndarray | sympy.Tuple):
        items = (
            given.flat if isinstance(given, np.ndarray) else sympy.ordered(given) if isinstance(given, Set) else given
        )
        for item in items:
            yield from _flattened(item)
    else:
        yield given


@lru_cache(maxsize=64)
def _constraints(relations: tuple[Boolean, ...], name: str) -> tuple[Constraint, ...]:
    found = (Constraint(*piece, relation) for relation in relations for piece in _pieces(relation, name))
    return tuple({constraint[:2]: constraint for constraint in found}.values())


def _pieces(relation: Boolean, name: str) -> Iterator[tuple[sympy.Expr, bool]]:
    if relation is sympy.true:
        return
    if isinstance(relation, sympy.Contains) and isinstance(relation.args[1], sympy.Interval | sympy.Union):
        relation = relation.args[1].as_relational(relation.args[0])
    if isinstance(relation, sympy.Not | sympy.Implies):
        relation = relation.to_nnf(simplify=False)
    if isinstance(relation, sympy.And):
        for part in relation.args:
            yield from _pieces(part, name)
    elif isinstance(relation, sympy.Or):
        yield sympy.Min(*(_excess(part, name) for part in relation.args)), False
    elif isinstance(relation, sympy.Eq) and all(isinstance(side, sympy.Tuple) for side in relation.args):
        yield from _pieces(sympy.Eq(*map(sympy.Matrix, relation.args)), name)
    elif isinstance(relation, sympy.Eq):
        difference = relation.lhs - relation.rhs
        for entry in difference.as_explicit() if difference.is_Matrix else [difference]:
            yield entry, True
    elif isinstance(relation, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt):
        if relation.gts != sympy.oo and relation.lts != -sympy.oo:
            yield from ((branch, False) for branch in _branches(relation.lts - relation.gts))
    else:
        cause = "SymPy finds that it can never hold" if relation is sympy.false else "it sets no bound"
        raise InputError(f"{name} holds {described(relation)}, and {cause}; {EXAMPLES}.")


def _excess(relation: Boolean, name: str) -> sympy.Expr:
    """One formula that is at most zero where the relation holds."""
    pieces = _pieces(relation, name)
    return sympy.Max(*(sympy.Abs(excess) if is_equality else excess for excess, is_equality in pieces))


def _branches(excess: sympy.Expr, most: int = 64) -> list[sympy.Expr]:
    """Formulas whose maximum this is, with the kinks that a bound on that maximum does not need taken out."""
    terms = sympy.Add.make_args(excess)
    for i, term in enumerate(terms):
        weight, kink = term.as_independent(sympy.Abs, sympy.Max, sympy.Min, as_Add=False)
        is_convex = weight.is_negative if isinstance(kink, sympy.Min) else weight.is_positive
        if is_convex and isinstance(kink, sympy.Abs | sympy.Max | sympy.Min):
            sides = (kink.args[0], -kink.args[0]) if isinstance(kink, sympy.Abs) else kink.args
            if len(sides) <= most:
                rest = sympy.Add(*terms[:i], *terms[i + 1 :])
                return [branch for side in sides for branch in _branches(rest + weight * side, most // len(sides))]
    return [excess]
