"""The entries of a matrix's ``k``-th power, and their running sums, as real formulas."""

import itertools
import math
from collections import defaultdict
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.symbolic.assuming import Assuming
from symlmg.algebra.symbolic.root_arithmetic import (
    atoms_of,
    coefficients_in,
    factorised,
    fraction,
    polynomial_at,
    reduced,
    replaced,
)
from symlmg.algebra.symbolic.shortening import size
from symlmg.algebra.symbolic.step_ranges import is_whole
from symlmg.fields import Array
from symlmg.fields.exact import EXACT
from symlmg.fields.ratio import generator
from symlmg.lq.any_horizon.sequences import Mode, Modes, Sequences
from symlmg.lq.conditions import characteristic

UNIT = generator(sympy.I)
LARGEST_SHORTENED = 60


class PowerElement(sympy.Expr):
    """``PowerElement(A, k, i, j)`` is entry ``(i, j)`` of ``A**k``. It evaluates itself once ``k`` is known."""

    is_commutative = True
    is_real = True

    def __new__(cls, *args: Any) -> Any:
        A, k, i, j = map(sympy.sympify, args)
        return _power(A, int(k))[i, j] if is_whole(k) and k >= 0 else super().__new__(cls, A, k, i, j)

    def _eval_derivative(self, symbol: Any) -> Any:
        A, k, i, j = self.args
        if k.has(symbol):
            return None
        doubled = A.row_join(A.diff(symbol)).col_join((0 * A).row_join(A))
        return PowerElement(sympy.ImmutableMatrix(doubled), k, i, j + A.rows)

    def _sympystr(self, printer: Any) -> str:
        A, *others = self.args
        return "(Matrix({})**({}))[{}, {}]".format(A.tolist(), *map(printer._print, others))

    def _latex(self, printer: Any) -> str:
        return r"\left({}^{{{}}}\right)_{{{}, {}}}".format(*map(printer._print, self.args))


@lru_cache(maxsize=1024)
def _power(A: Any, k: int) -> Any:
    if A.has(sympy.Float) and not A.free_symbols:
        return A.pow(k, method="multiply")
    return EXACT.result(np.linalg.matrix_power(EXACT.array(np.array(A)), k) + EXACT.zero)


def _simplest(value: Any) -> Any:
    """With no squares of the imaginary unit, of roots, or of a sine beside its cosine."""
    atoms = atoms_of(value)
    cosines = {atom: sympy.cos(*atom.args) for atom in atoms if isinstance(atom, sympy.sin)}
    squares = {sympy.I: -EXACT.one} | {sine: 1 - EXACT.element(cosine) ** 2 for sine, cosine in cosines.items()}
    for atom, square in squares.items():
        parts = (coefficients_in(part, atom) for part in fraction(value))
        top, bottom = (polynomial_at(c[::2], square) + polynomial_at(c[1::2], square) * generator(atom) for c in parts)
        value = top / bottom
    return reduced(value)


def _real_and_imaginary(value: Any) -> tuple[Any, Any]:
    if sympy.I not in atoms_of(value):
        return _simplest(value), EXACT.zero
    top, bottom = fraction(_simplest(value))
    conjugate = replaced(bottom, sympy.I, -UNIT)
    real, imaginary, *_ = *coefficients_in(_simplest(top * conjugate), sympy.I), EXACT.zero
    return _simplest(real / _simplest(bottom * conjugate)), _simplest(imaginary / _simplest(bottom * conjugate))


class RealSequences(Sequences):
    """Sequences whose bases may be conjugate pairs, which are written with sines and cosines.

    ``denominators`` gathers what the written formulas divide by.
    """

    def __init__(self, field: Assuming, k: sympy.Symbol, symbols: Any) -> None:
        self._polar: dict[int, tuple[Any, Any]] = {}
        self.denominators: list[Any] = []
        super().__init__(field, k, symbols)

    def _number(self, base: Any) -> int:
        return super()._number(_simplest(base))

    def _modulus_and_angle(self, number: int) -> tuple[Any, Any]:
        if sympy.I in atoms_of(self._bases[number]):
            return self._polar[number]
        base = self._bases[number]
        return min(self.field.spelled(EXACT.to_sympy(base)), self.field.result(base), key=size), sympy.S.Zero

    def product(self, one: Mode, two: Mode) -> list[tuple[Mode, Any]]:
        terms = super().product(one, two)
        if (number := terms[0][0][0]) not in self._polar and sympy.I in atoms_of(self._bases[number]):
            (first, early), (second, late) = self._modulus_and_angle(one[0]), self._modulus_and_angle(two[0])
            self._polar[number] = first * second, early + late
        return terms

    def _eigenvalues(self, block: Array) -> list[Any]:
        z, found = sympy.Dummy("z"), []
        polynomial = reduce(lambda total, c: total * generator(z) + c, characteristic(block))
        for factor, power in factorised(fraction(polynomial)[0])[1]:
            *lower, leading = coefficients_in(factor, z)
            lower = [c / leading for c in lower]
            if len(lower) == 2 and self.field.facts.side(lower[0] - lower[1] ** 2 / 4) == 1:
                found += self._pair(-lower[1] / 2, lower[0]) * power
            elif lower:
                companion = np.roll(self.field.eye(len(lower)), 1, axis=0)
                companion[:, -1] = [-c for c in lower]
                found += super()._eigenvalues(companion) * power
        return found

    def _pair(self, real: Any, square: Any) -> list[Any]:
        """The two eigenvalues with this real part and squared modulus."""
        field = self.field
        imaginary = field.polynomial_root(square - real**2) or field.root(square - real**2)
        modulus, angle = field.result(field.root(_simplest(square))), None
        for cosine in (atom for atom in atoms_of(real) if isinstance(atom, sympy.cos)):
            length, sine = real / generator(cosine), field.element(sympy.sin(*cosine.args))
            if (length * sine) ** 2 == imaginary**2:
                modulus, angle, imaginary = field.result(length), cosine.args[0], length * sine
        angle = _angle(field.result(imaginary), field.result(real)) if angle is None else angle
        values = [real + side * imaginary * UNIT for side in (1, -1)]
        for side, value in zip((1, -1), values):
            self._polar.setdefault(self._number(value), (modulus, side * angle))
        return values

    def _short(self, value: Any) -> Any:
        expr = self.field.spelled(_in_binomials(EXACT.to_sympy(value), self.k))
        if size(expr) < LARGEST_SHORTENED:
            expr = min(_in_binomials(self.field.result(value), self.k), expr, key=size)
        self.denominators += [base for base, power in expr.as_powers_dict().items() if power.is_negative]
        return expr

    def _by_power(self, sequence: Modes) -> dict[Any, Any]:
        """For each power or wave in ``k``, its factor, which is an element and a polynomial in ``k``."""
        k, factors = self.k, defaultdict(lambda: self.field.zero)  # type: ignore[var-annotated]
        for (number, degree), coefficient in sequence.terms.items():
            if (base := self._bases[number]) == 0:
                factors[sympy.KroneckerDelta(k, degree)] += coefficient
                continue
            count = math.prod((generator(k) - i) / (i + 1) for i in range(degree))
            real, imaginary = _real_and_imaginary(coefficient / base**degree)
            modulus, angle = self._modulus_and_angle(number)
            for wave, part in ((sympy.cos(angle * k), real), (-sympy.sin(angle * k), imaginary)):
                sign, wave = wave.as_coeff_Mul()
                factors[_raised(modulus, k) * wave] += part * count * int(sign)
        return {power: factor for power, given in factors.items() if (factor := _simplest(given)) != 0}

    def written(self, sequence: Modes) -> Any:
        """The term at step ``k``. Where that is shorter, it is made of geometric sums, which vanish at the start."""
        factors, one = self._by_power(sequence), sympy.S.One
        plain = sympy.Add(*(self._short(factor) * power for power, factor in factors.items()))
        if one not in factors:
            return plain
        steady, terms = factors.pop(one), []
        for power, factor in factors.items():
            if self.k in atoms_of(factor) or power.xreplace({self.k: sympy.S.Zero}) != 1:
                terms.append(self._short(factor) * power)
            else:
                steady += factor
                terms.append(self._times_rise(-factor, power))
        return min(
            sympy.Add(self._short(_simplest(steady)), *terms), plain, key=lambda expr: size(expr) + (expr is plain)
        )

    def _times_rise(self, factor: Any, power: Any) -> Any:
        """``factor (1 - power)``, with no minus sign in front."""
        number, rest = self._short(factor).as_coeff_Mul()
        return sympy.Mul(abs(number), rest, 1 - power if number > 0 else power - 1)


def _in_binomials(product: Any, k: Any) -> Any:
    """With ``1 - a**2`` in place of ``(a - 1) (a + 1)``, as a geometric sum is written."""
    sums = {base: power for base, power in product.as_powers_dict().items() if base.is_Add and power.is_Integer}
    sums = {base: power for base, power in sums.items() if not base.has(k)}
    if not sums or (not product.is_Mul and not product.is_Pow):
        return product
    rest = [part for part in sympy.Mul.make_args(product) if part.as_base_exp()[0] not in sums]
    for _ in range(len(sums)):
        for (one, p), (two, q) in itertools.combinations(sums.items(), 2):
            if p == q and size(one) + size(two) < 30 and len(sympy.Add.make_args(both := sympy.expand(one * two))) == 2:
                sums = {base: power for base, power in sums.items() if base not in (one, two)}
                sums[both] = sums.get(both, 0) + p
                break
    for base, power in sums.items():
        side = -1 if base.as_coeff_Add()[0] == -1 and len(base.args) == 2 else 1
        base, (root, exponent) = side * base, (1 - side * base).as_base_exp()
        is_sine = isinstance(root, sympy.cos) and exponent == 2
        rest += [sympy.S(side) ** power, (sympy.sin(*root.args) ** 2 if is_sine else base) ** power]
    return sympy.Mul(*rest)


def _angle(imaginary: Any, real: Any) -> Any:
    """As a fraction of a half turn, if it is one."""
    if not (angle := sympy.atan2(imaginary, real)).is_number:
        return angle
    turns = (angle / sympy.pi).evalf(80)
    simple = sympy.Rational(turns).limit_denominator(360)
    return simple * sympy.pi if abs(turns - simple) < 1e-70 else angle


def _raised(base: Any, k: Any) -> Any:
    """A whole power may be taken factor by factor."""
    number, rest = base.as_coeff_Mul()
    return number**k * sympy.Mul(*(b ** (e * k) for b, e in (part.as_base_exp() for part in sympy.Mul.make_args(rest))))
