"""The inequalities that a plain SymPy result newly needs, and how it states them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import sympy

from symlmg.algebra.canonical import triangular
from symlmg.algebra.step import Transition, step
from symlmg.algebra.terms import Block, Blocks
from symlmg.fields import Array
from symlmg.fields.exact import EXACT

from .open_sums import at_its_steps


def _declared(expr: Any, known: Sequence[Any] = ()) -> Any:
    """The same in real symbols, which carry any sign that the ``known`` inequalities give them."""
    facts: dict[Any, dict[str, bool]] = {s: {"real": True} for s in expr.free_symbols if s.is_Symbol}
    for condition in known:
        if isinstance(condition, sympy.StrictGreaterThan | sympy.GreaterThan):
            number, symbol = (condition.lhs - condition.rhs).as_coeff_Mul()
            sign = "positive" if isinstance(condition, sympy.StrictGreaterThan) else "nonnegative"
            if number > 0 and symbol in facts and not symbol.is_nonpositive:
                facts[symbol][sign] = True
    return expr.xreplace({s: sympy.Dummy(**(s.assumptions0 | more)) for s, more in facts.items()})


def open_conditions(conditions: Iterable[Any], known: Sequence[Any] = ()) -> list[Any]:
    """Those that real values can break, although they meet the ``known`` ones."""
    return [c for c in dict.fromkeys(conditions) if c not in known and _declared(c, known) != sympy.true]


def decay_conditions(blocks: Blocks, known: Sequence[Any]) -> list[Any]:
    """Where terms that grow in no direction decay in all: each precision has a positive determinant."""

    def bases(value: Any) -> list[Any]:
        return [base for base, power in (f.as_base_exp() for f in EXACT.factors(value)[1:]) if power.is_positive]

    strict = [EXACT.element(c.lhs - c.rhs) for c in known if isinstance(c, sympy.StrictGreaterThan)]
    nonzero = {base for value in strict for base in bases(value)}
    found = []
    for block in blocks:
        for _, form in triangular(block, EXACT):
            for determinant in form.weights.prod(axis=1):
                if not all(base in nonzero or _declared(base, known).is_nonzero for base in bases(determinant)):
                    constant, *powers = EXACT.factors(determinant)
                    found.append(at_its_steps(sympy.Mul(sympy.sign(constant), *powers) > 0, block.coefficients.flat))
    return open_conditions(found, known)


def growth_conditions(blocks: Iterable[Block], transition: Transition) -> tuple[Any, ...]:
    """Where exact terms with growing exponents have a finite expectation. One that cannot hold is ``false``."""
    found: list[Any] = []

    def require(pivots: Array) -> None:
        for constant, *powers in map(EXACT.factors, pivots):
            # Without its divisions and its factors that are positive anyway, it is plainly true or false.
            pairs = (power.as_base_exp() if power.is_Pow and power.exp.is_Integer else (power, 1) for power in powers)
            kept = [base ** (2 - count % 2) for base, count in pairs if not _declared(base).is_positive]
            found.append(at_its_steps(sympy.sign(constant) * sympy.Mul(*kept) > 0, block.coefficients.flat))

    for block in blocks:
        if not all(factor.is_bounded for factor in block.factors):
            with suppress(ZeroDivisionError):
                step(block, transition, EXACT, require)
    return tuple(condition for condition in dict.fromkeys(found) if condition != sympy.true)


def provided(expr: Any, conditions: Sequence[Any]) -> Any:
    """A ``Piecewise`` that is undefined where a condition fails, as SymPy's own integrals are."""
    return sympy.Piecewise((expr, sympy.And(*conditions))) if conditions else expr
