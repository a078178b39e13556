"""Terms that stand for a whole sum over steps, or that count only under a condition.

Such a term has a ``Placement`` as a factor. Whatever is linear in the function treats that as any other parameter, and
it becomes a ``Sum`` or a ``Piecewise`` when the function is written out.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import mpmath
import numpy as np
import sympy

from symlmg.errors import InputError, LimitError
from symlmg.fields import Array

from .root_arithmetic import atoms_of
from .step_ranges import MOST_STEPS, AtEachStep, StepSum

FEWEST_SUMMED = 256
#: From an array of steps to a number for each.
OfSteps = Callable[[Array], Array]


class Placement(sympy.Expr):
    """``Placement(k, first, last)`` sums over ``k``; ``Placement(condition)`` is one where that holds, else zero."""

    is_commutative = True
    is_real = True
    is_number = False

    def _eval_derivative(self, symbol: Any) -> Any:
        return sympy.S.Zero

    def around(self, term: Any) -> Any:
        if len(self.args) == 1:
            return sympy.Piecewise((term, self.args[0]), (0, True))
        index, first, last = self.args
        name = index_symbol("k", term.atoms(sympy.Symbol) | last.free_symbols)
        closed = {part: _geometric(sympy.factor_terms(part), index, first, last) for part in sympy.Add.make_args(term)}
        rest = sympy.Add(*(part for part, total in closed.items() if total is None)).xreplace({index: name})
        total = sympy.Add(*(total for total in closed.values() if total is not None))
        return total if rest == 0 else total + (InfiniteSum if last is sympy.oo else StepSum)(rest, (name, first, last))


def _geometric(term: Any, k: Any, first: Any, last: Any) -> Any:
    """The sum of a polynomial in ``k`` times a ``k``-th power. It is None for any other term."""
    ratio, start, polynomial, r = sympy.S.One, sympy.S.One, sympy.S.One, sympy.Dummy("r")
    for factor in sympy.Mul.make_args(term):
        base, exponent = factor.as_base_exp()
        if not factor.has(k):
            start *= factor
        elif not base.has(k) and exponent.is_polynomial(k) and not (slope := exponent.diff(k)).has(k):
            ratio, start = ratio * base**slope, start * base ** exponent.xreplace({k: 0})
        elif factor.is_polynomial(k):
            polynomial *= factor
        else:
            return None
    if last is sympy.oo and ratio == 1:
        return None
    end = last + 1
    total, each = sympy.S.Zero, (r**first - (0 if last is sympy.oo else r**end)) / (1 - r)
    for coefficient in reversed(sympy.Poly(polynomial, k).all_coeffs()):
        total += coefficient * each.xreplace({r: ratio}) if ratio != 1 else 0
        each = sympy.factor_terms(r * each.diff(r))
    if last is sympy.oo or (ratio - 1).is_nonzero or _is_never_one(ratio):
        return start * total
    at_one = sympy.factor(sympy.summation(polynomial, (k, first, r - 1))).xreplace({r: end})
    return start * sympy.Piecewise((at_one, sympy.Eq(ratio, 1)), (total, True))


def _is_never_one(ratio: Any) -> bool:
    return isinstance(ratio, sympy.exp) and bool(ratio.exp.is_nonzero)


class InfiniteSum(sympy.Sum):
    """A series. SymPy's own numerical value extrapolates from the first terms, which a distant bump has not reached."""

    def gauges(self) -> tuple[Any, Any]:
        """In the index: a bound on the term that has no bumps, and the size of the powers through which it varies."""
        (k,) = self.variables
        powers = {part for part in sympy.preorder_traversal(self.function) if _is_power(part, k)}
        rates = {_rate(part.exp, k) for part in self.function.atoms(sympy.exp)} - {0}
        powers = {part for part in powers if part.free_symbols <= {k, *self.free_symbols}}
        return _envelope(self.function, k), sympy.Add(
            *(sympy.Abs(part, evaluate=False) for part in powers), *map(sympy.exp, rates)
        )

    def _eval_evalf(self, prec: int) -> Any:
        if self.free_symbols:
            return None
        ((index, first, _),), digits = self.limits, prec // 3 + 10
        with mpmath.workdps(digits):
            parts = (np.frompyfunc(in_digits(part, index), 1, 1) for part in (self.function, *self.gauges()))
            total = series_total(*parts, first=int(first), rounding=mpmath.ldexp(1, -prec), most=MOST_STEPS)
        if total is None:
            raise LimitError(f"The series has not settled after {MOST_STEPS:,} steps; call subs on the solution.")
        return sympy.Float(total, precision=prec)


def series_total(term: OfSteps, bound: OfSteps, powers: OfSteps, *, first: int, rounding: Any, most: int) -> Any:
    """Twice as many terms each time, until the rest adds only rounding; None if that never happens.

    Small terms prove nothing, since the state may yet drift onto a bump. Either their ``bound`` must be small, or
    the ``powers`` must have died out, after which the state's law no longer changes.
    """
    total, size, count = 0, 0, FEWEST_SUMMED
    while first < most and size < np.inf:
        steps = np.arange(first, first + count)
        terms, later = term(steps), steps[count // 2 :: count // 16 + 1]
        total, size = total + terms.sum(), size + abs(terms).sum()
        if bound(later).max() <= rounding * size:
            return total
        # A term and its limit may differ by the rounding of the numbers that were put in.
        if abs(terms[count // 2 :]).max() <= rounding**0.5 * size and powers(later).max() <= rounding**3:
            return total
        first, count = first + count, first + count
    return None


def _is_power(expr: Any, k: Any) -> bool:
    """Of a number, or an entry of that of a matrix."""
    return (expr.is_Pow and expr.exp.has(k)) or (expr.has(k) and any(part.is_Matrix for part in expr.args))


def _rate(exponent: Any, k: Any) -> Any:
    """The part of an exponent that is a multiple of ``k``, as a discount ``exp(-r)`` gives."""
    return sympy.Add(*(part for part in sympy.Add.make_args(exponent) if part.as_independent(k)[1] == k))


def _envelope(term: Any, k: Any) -> Any:
    """No less than ``|term|``, with each Gaussian, wave and gate at its peak."""
    if not term.has(k):
        return abs(term)
    if term.is_Add or term.is_Mul:
        return term.func(*(_envelope(part, k) for part in term.args))
    if term.is_Pow and term.exp.is_Integer and term.exp > 0:
        return _envelope(term.base, k) ** term.exp
    if isinstance(term, sympy.exp):
        return sympy.exp(_rate(term.exp, k)) + term
    return sympy.S(2) if term.is_Function else sympy.Abs(term, evaluate=False)


def in_digits(expr: Any, index: Any) -> Callable[[int], Any]:
    """A formula in the step alone, as a function that works at mpmath's current precision."""
    known = sympy.Add, sympy.Mul, sympy.Pow, sympy.exp, sympy.cos, sympy.sin, sympy.erf, sympy.erfc, sympy.Abs
    if all(part.is_Atom or isinstance(part, known) for part in sympy.preorder_traversal(expr)):
        function = sympy.lambdify(index, expr, "mpmath")
        return lambda k: mpmath.mpf(function(mpmath.mpf(int(k))))
    rounded = expr.replace(lambda part: part.is_Matrix, lambda matrix: matrix.evalf(mpmath.mp.dps))
    return lambda k: mpmath.mpf(rounded.xreplace({index: sympy.S(k)}).evalf(mpmath.mp.dps))


def index_symbol(stem: str, taken: Iterable[Any]) -> Any:
    """A summation index that no other symbol is called like."""
    names = set(map(str, taken))
    candidates = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(1)))
    return sympy.Symbol(next(name for name in candidates if name not in names), integer=True, nonnegative=True)


def at_its_steps(condition: Any, coefficients: Iterable[Any]) -> Any:
    """A condition on a term with these exact ``coefficients``, for each step that the term stands for."""
    placements = {atom for c in coefficients for atom in atoms_of(c) if isinstance(atom, Placement)}
    for index, *ends in (placement.args for placement in sorted(placements, key=str)):
        if ends and condition.has(index):
            name = index_symbol("k", condition.atoms(sympy.Symbol) | ends[1].free_symbols)
            condition = AtEachStep(condition.xreplace({index: name}), (name, *ends))
    return condition


def _degree(expr: Any) -> float:
    """In the placements together."""
    if isinstance(expr, Placement) or not expr.has(Placement):
        return isinstance(expr, Placement)
    if isinstance(expr, sympy.Piecewise):
        return max(_degree(value) for value, _ in expr.args)
    return max(map(_degree, expr.args)) if expr.is_Add else sum(map(_degree, expr.args)) if expr.is_Mul else 2


def with_sums(expr: Any) -> Any:
    """The expression that one with placements stands for."""
    if not expr.has(Placement):
        return expr
    if _degree(expr) > 1:
        raise InputError("A product of sums over a symbolic number of steps has no formula here; use subs first.")
    roots = (part for part in expr.atoms(sympy.Pow) if part.exp == sympy.S.Half and part.base.is_Pow)
    expr = expr.xreplace({root: 1 / sympy.sqrt(root.base.base) for root in roots if root.base.exp == -1})
    groups: dict[Any, list[Any]] = defaultdict(list)
    plain = []
    for term in sympy.Add.make_args(expr):
        absent = dict.fromkeys(term.atoms(Placement), sympy.S.Zero)
        plain.append(rest := term.xreplace(absent))
        for placement in absent:
            own = term.xreplace(absent | {placement: sympy.S.One})
            groups[placement].append(own if rest == 0 else _coefficient(term, placement, absent))
    return sympy.Add(*plain, *(placement.around(sympy.Add(*terms)) for placement, terms in groups.items()))


def _coefficient(term: Any, placement: Any, absent: dict[Any, Any]) -> Any:
    weight = sympy.Dummy()
    return term.xreplace(absent | {placement: weight}).diff(weight)
