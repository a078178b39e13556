"""The signs that follow from the symbols' assumptions and from the inequalities that a user states.

Symbols stand for real numbers. A bound is used by a change of variable: under ``0 < beta < 1``, ``beta`` becomes
``p / (1 + p)`` with ``p`` positive, and a polynomial whose terms then share a sign has that sign. What this cannot
settle is left open, so the work is bounded and no answer is a guess.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import sympy
from sympy.core.relational import Relational

from symlmg.errors import InputError
from symlmg.fields.ratio import Ratio, generator

from .root_arithmetic import (
    ROOTED,
    atoms_of,
    coefficients_in,
    factorised,
    fraction,
    is_root,
    is_tractable,
    length,
    replaced,
    roots_in,
    split_at,
    square_of,
)

#: The signs that a quantity may have.
Signs = frozenset[int]
ANY, ZERO, POSITIVE, NONNEGATIVE, NONZERO = map(frozenset, ({-1, 0, 1}, {0}, {1}, {0, 1}, {-1, 1}))
_RELATIONS = {">": POSITIVE, ">=": NONNEGATIVE, "<": frozenset({-1}), "<=": frozenset({-1, 0}), "!=": NONZERO}
#: A polynomial with more terms is judged only by their signs.
LONGEST_STUDIED = 120
DEEPEST = 3


def read_inequalities(assume: Any, symbols: Iterable[Any] = ()) -> tuple[Any, ...]:
    """The argument ``assume``: one inequality in the ``symbols``, or several."""
    if assume is None or assume is True or assume is sympy.true:
        return ()
    if isinstance(assume, list | tuple | set | frozenset | sympy.And):
        parts = assume.args if isinstance(assume, sympy.And) else assume
        return tuple(dict.fromkeys(found for part in parts for found in read_inequalities(part, symbols)))
    if assume is False or assume is sympy.false:
        raise InputError("assume holds an inequality that the symbols' own assumptions make false; drop one of them.")
    if isinstance(assume, sympy.Eq):
        raise InputError(f"assume holds the equation {assume}; solve it for one symbol, and substitute that instead.")
    if not isinstance(assume, Relational):
        raise InputError(f"assume holds {assume!r}; give SymPy inequalities, such as [beta < 1, r > 0].")
    names = set(map(str, symbols))
    if namesakes := [symbol for symbol in assume.free_symbols if str(symbol) in names and symbol not in symbols]:
        raise InputError(f"assume has a symbol {namesakes[0]} with other assumptions than the problem's; use the same.")
    return (assume,)


def _times(left: Signs, right: Signs) -> Signs:
    return frozenset(a * b for a in left for b in right)


def _plus(left: Signs, right: Signs) -> Signs:
    return ANY if {-1, 1} <= left | right else frozenset(a or b for a in left for b in right)


def _to_the(signs: Signs, power: int) -> Signs:
    return frozenset(sign ** abs(power) for sign in signs if sign or power > 0)


def _negated(signs: Signs) -> Signs:
    return frozenset(-sign for sign in signs)


def _is_never_positive(value: Any) -> bool:
    return bool(ROOTED.to_sympy(value).is_nonpositive)


def _comparisons(inequality: Any) -> Iterator[tuple[Any, Signs]]:
    """Elements and their signs. ``|x| < c`` and ``x**2 < c**2`` each bound ``x`` on both sides.

    ``|x| > c`` gives ``x**2 > c**2``.
    """
    if (
        not isinstance(inequality, Relational)
        or inequality.rel_op not in _RELATIONS
        or not all(map(is_tractable, inequality.args))
    ):
        return
    gap, signs = ROOTED.element(inequality.lhs - inequality.rhs), _RELATIONS[inequality.rel_op]
    gap, signs = (gap, signs) if 1 in signs else (-gap, _negated(signs))
    yield gap, signs
    if -1 in signs or atoms_of(fraction(gap)[1]):
        return
    for atom in atoms_of(gap):
        rest, slope, *curved = coefficients_in(gap, atom)
        if isinstance(atom, sympy.Abs) and not curved and not atoms_of(slope) and slope < 0:
            yield from ((rest + side * slope * ROOTED.element(atom.args[0]), signs) for side in (1, -1))
        elif isinstance(atom, sympy.Abs) and not curved and not atoms_of(slope) and _is_never_positive(rest):
            yield (slope * ROOTED.element(atom.args[0])) ** 2 - rest**2, signs
        elif atoms_of(gap) == [atom] and slope == 0 and len(curved) == 1 and curved[0] < 0 < rest:
            bound = ROOTED.polynomial_root(-rest / curved[0])
            yield from ((bound + side * generator(atom), signs) for side in (1, -1) if bound is not None)


class Facts:
    """What is known of real symbols: their own assumptions, and some ``inequalities``."""

    def __init__(self, inequalities: Iterable[Any] = ()) -> None:
        self.inequalities = tuple(inequalities)
        self._stated: list[tuple[Any, Signs]] = []
        self._changes: list[tuple[Any, Any]] = []
        self._atoms: dict[Any, Signs] = {}
        self._found: dict[Any, Signs] = {}
        pending = [(*pair, given) for given in self.inequalities for pair in _comparisons(given)]
        pending.sort(key=lambda item: (len(atoms_of(item[0])), length(item[0])))
        # One inequality may settle a factor of another, so those that did not become bounds have more turns.
        for _ in range(3):
            pending = [item for item in pending if not self._learn(*item)]

    def _learn(self, value: Any, signs: Signs, given: Any) -> bool:
        if not (known := self.signs(value)) & signs:
            raise InputError(f"The inequality {given} cannot hold beside the other assumptions; correct assume.")
        constant, powers = factorised(value)
        sign, unsettled = 1 if constant > 0 else -1, []
        for base, power in powers:
            if power < 0 or 0 not in signs:
                self._state(base, NONZERO)
            if len(own := _to_the(self.signs(base), power)) == 1:
                sign *= min(own)
            else:
                unsettled.append((base, power))
        if len(unsettled) != 1 or unsettled[0][1] % 2 == 0 or signs == NONZERO:
            self._state(value, signs)
            return known <= signs
        base = sign * unsettled[0][0]
        is_strict = 0 not in signs or 0 not in self.signs(base)
        is_bound = self._bound(fraction(changed := self._changed(base))[0] * self._sign_below(changed), is_strict)
        self._state(base, POSITIVE if is_strict else NONNEGATIVE)
        return is_bound

    def _sign_below(self, value: Any) -> int:
        """The sign of a denominator, or zero if that is open."""
        signs = self._termwise(fraction(value)[1]) - ZERO
        return min(signs) if len(signs) == 1 else 0

    def _state(self, value: Any, signs: Signs) -> None:
        self._stated.append((value, signs))
        self._atoms.clear()
        self._found.clear()

    def _bound(self, polynomial: Any, is_strict: bool) -> bool:
        """Change one variable, so that the polynomial is plainly positive."""
        new = generator(sympy.Dummy(**{"positive" if is_strict else "nonnegative": True}))
        for atom in atoms_of(polynomial):
            if not atom.is_Symbol or len(parts := coefficients_in(polynomial, atom)) != 2:
                continue
            if len(rising := self._termwise(parts[1])) != 1:
                continue
            edge, own = -parts[0] / parts[1], self._of_atom(atom)
            beyond = _times(self._termwise(-parts[0]), rising)
            if own >= NONZERO or (rising == POSITIVE and beyond <= NONNEGATIVE):
                change = edge + min(rising) * new
            elif own == POSITIVE and beyond == POSITIVE:
                change = edge / (1 + new)
            elif own == NONNEGATIVE and beyond == POSITIVE:
                share = generator(sympy.Dummy(nonnegative=True))
                change = edge * share / (share + new)
            else:
                continue
            self._changes.append((atom, change))
            return True
        return False

    def _changed(self, value: Any) -> Any:
        for atom, change in self._changes:
            if length(value) <= 8 * LONGEST_STUDIED and _degree(value) <= 24:
                value = replaced(value, atom, change)
        return value

    def signs(self, value: Any, depth: int = DEEPEST) -> Signs:
        """The signs that an expression or an exact element may have, wherever it is defined."""
        if isinstance(value, sympy.Basic):
            if value.is_number and not value.is_Rational and (number := value.evalf(30)).is_Float and number._prec > 50:
                return frozenset({int(sympy.sign(number))})
            if len(plain := self._as_written(value)) == 1 or not is_tractable(value):
                return plain
            return plain & self.signs(ROOTED.element(value), depth) or ANY
        value = ROOTED.element(value)
        constant, powers = factorised(value) if length(value) <= LONGEST_STUDIED else (1, zip(fraction(value), (1, -1)))
        parts = (_to_the(self._of_polynomial(base, depth), power) for base, power in powers)
        return reduce(_times, parts, frozenset({(constant > 0) - (constant < 0)})) & self._as_stated(value) or ANY

    def _as_written(self, expr: Any) -> Signs:
        """A sum of squares shows its sign only until it is multiplied out."""
        if expr.is_Add or expr.is_Mul:
            return reduce(_plus if expr.is_Add else _times, map(self._as_written, expr.args))
        if expr.is_Pow and expr.exp.is_Rational and expr.exp.q <= 2:
            base = self._as_written(expr.base)
            if expr.exp.q == 2:
                return base if base <= NONNEGATIVE else ANY
            return _to_the(base, int(expr.exp)) or ANY
        if expr.is_Number:
            return frozenset({int(sympy.sign(expr))}) if expr.is_finite else ANY
        return self._of_atom(expr) if expr.is_Symbol else NONNEGATIVE if isinstance(expr, sympy.Abs) else ANY

    def sign(self, value: Any) -> int | None:
        """-1, 0 or 1; None where it is open."""
        return min(signs) if len(signs := self.signs(value)) == 1 else None

    def side(self, value: Any) -> int | None:
        """1 for what is never negative, and -1 for what is never positive."""
        return 1 if -1 not in (signs := self.signs(value)) else -1 if 1 not in signs else None

    def settles(self, condition: Any) -> bool | None:
        """Whether an inequality holds; None where that is open."""
        for gap, wanted in _comparisons(condition):
            return True if (signs := self.signs(gap)) <= wanted else None if signs & wanted else False
        return bool(condition) if condition in (sympy.true, sympy.false) else None

    def _as_stated(self, value: Any) -> Signs:
        signs = ANY
        for stated, known in self._stated:
            if (
                length(stated) == length(value)
                and not atoms_of(ratio := value / stated if stated != 0 else 0)
                and ratio
            ):
                signs &= known if ratio > 0 else _negated(known)
        return signs

    def _of_atom(self, atom: Any) -> Signs:
        if atom not in self._atoms:
            self._atoms[atom] = ANY  # An inequality may hold the very atom that it is asked about.
            if is_root(atom):
                inside = self.signs(atom.args[0], DEEPEST - 1)
                signs = ANY if atom.is_Pow and inside == {-1} else NONNEGATIVE if 0 in inside else POSITIVE
            elif atom.is_Pow and not atom.exp.is_Rational:
                signs = POSITIVE if self.sign(atom.base) == 1 else ANY
            elif atom.is_Symbol or isinstance(atom, sympy.exp) or atom.is_NumberSymbol:
                real = atom.xreplace(
                    {s: sympy.Dummy(real=True) for s in atom.free_symbols if s.is_Symbol and not s.is_real}
                )
                denied = {-1: real.is_negative, 0: real.is_zero, 1: real.is_positive}
                signs = frozenset(sign for sign, holds in denied.items() if holds is not False)
            else:
                signs = ANY
            self._atoms[atom] = signs & self._as_stated(generator(atom))
        return self._atoms[atom]

    def _termwise(self, polynomial: Any) -> Signs:
        if not isinstance(polynomial, Ratio):
            return frozenset({(polynomial > 0) - (polynomial < 0)})
        total, atoms = ZERO, polynomial.ring.atoms
        for powers, coefficient in polynomial.top.terms():
            parts = (_to_the(self._of_atom(atom), int(power)) for atom, power in zip(atoms, powers) if power)
            if (total := _plus(total, reduce(_times, parts, frozenset({1 if coefficient > 0 else -1})))) == ANY:
                break
        return total

    def _of_polynomial(self, polynomial: Any, depth: int) -> Signs:
        signs = self._termwise(polynomial) & self._as_stated(polynomial)
        if len(signs) == 1 or length(polynomial) > LONGEST_STUDIED:
            return signs
        if (key := (polynomial.ring, str(polynomial.top), depth)) not in self._found:
            for more in self._arguments(polynomial, depth):
                if len(signs := signs & more) <= 1:
                    break
            self._found[key] = signs
        return self._found[key]

    def _arguments(self, polynomial: Ratio, depth: int) -> Iterator[Signs]:
        """Each is true, from the cheapest on."""
        atoms = polynomial.atoms()
        if not any(atom.free_symbols for atom in atoms):
            number = ROOTED.to_sympy(polynomial).evalf(30)
            if number.is_Float and number._prec > 50:
                yield frozenset({int(sympy.sign(number))})
        if self._changes:
            top, bottom = map(self._termwise, fraction(self._changed(polynomial)))
            yield _times(top, bottom - ZERO)
        for stated, known in self._stated:
            if known <= NONNEGATIVE and length(stated) > 1 and not atoms_of(fraction(stated)[1]):
                yield _plus(known, self._termwise(polynomial - stated))
                yield _plus(_negated(known), self._termwise(polynomial + stated))
        if not depth:
            return
        if root := next((root for root in roots_in(polynomial) if root in atoms), None):
            if -1 in (size := self._of_atom(root)):
                return
            a, b = split_at(polynomial, root)
            first, second = self.signs(a, depth - 1), self.signs(b, depth - 1)
            yield _plus(first, _times(second, size))
            lead = self.signs(a * a - b * b * square_of(root), depth - 1)
            # The sum has the sign of its larger part.
            tie = (first & second) | (ZERO if (_negated(first) & second) or 0 in first else frozenset())
            yield frozenset().union(
                *({1: first, -1: second, 0: tie}[sign] - (ZERO if sign else set()) for sign in lead)
            )
            return
        for atom in atoms:
            if len(parts := coefficients_in(polynomial, atom)) == 3 and len(side := self._termwise(parts[2])) == 1:
                gap = self.signs(parts[1] * parts[1] - 4 * parts[0] * parts[2], 0)
                yield ANY if 1 in gap else side | (gap & ZERO)

    def root(self, radicand: Any) -> Any:
        """The square root as an expression, with squares taken out and with no ``Abs`` of what has a known sign."""
        constant, powers = factorised(ROOTED.element(radicand))
        outside, inside = sympy.S.One, []
        for base, power in powers:
            side = self.side(base)
            shown = ROOTED.to_sympy(base) * (side or 1)
            constant *= (side or 1) ** (power % 2)
            outside *= (shown if side or power // 2 % 2 == 0 else sympy.Abs(shown)) ** (power // 2)
            inside += [shown] * (power % 2)
        if isinstance(radicand, sympy.Expr) and outside == 1 and len(inside) == 1 and abs(constant) == 1:
            return sympy.sqrt(radicand)
        size = sympy.sqrt(ROOTED.to_sympy(abs(constant)))
        return size * outside * sympy.sqrt(sympy.Mul(-1 if constant < 0 else 1, *inside))


def _degree(value: Any) -> int:
    return int(max(value.top.total_degree(), value.bottom.total_degree())) if isinstance(value, Ratio) else 0
