"""Exact tests of equality.

Exponentials of different quadratics, times waves of different frequencies, are linearly independent over the
polynomials. So a ``GaussPoly`` is zero exactly when, for each of those, every coefficient of its polynomial is, and
those are free of the state.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
from sympy.core.evalf import PrecisionExhausted

from symlmg.algebra.canonical import in_coordinates
from symlmg.algebra.factors.gates.layout import GateLayout
from symlmg.algebra.factors.growing import Growing
from symlmg.algebra.factors.wave import Wave
from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.numeric.function_programs import typical_points
from symlmg.algebra.symbolic.to_sympy import state_symbols
from symlmg.algebra.terms import Block
from symlmg.errors import InputError, SymlmgError
from symlmg.fields import Array
from symlmg.fields.exact import EXACT, rationalised
from symlmg.models.other_symbols import sorted_symbols
from symlmg.models.records import Record

from .gate_identities import GateAtoms

#: Multiples of one angle are related up to this one.
MOST_TURNS = 64


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Record):
    """True if the functions are the same. If not, they differ by ``difference`` at ``point``, for ``values``."""

    same: bool
    point: tuple[Any, ...] | None = None
    values: dict[Any, Any] | None = None
    difference: Any = None

    def __bool__(self) -> bool:
        return self.same


def _split_logarithm(argument: Any) -> Any:
    constant, *powers = EXACT.factors(EXACT.element(argument))
    primes = sum(power * sympy.log(prime) for prime, power in sympy.factorrat(abs(constant)).items())
    return primes + sum(power * sympy.log(abs(base)) for base, power in (factor.as_base_exp() for factor in powers))


def _split_powers(expr: Any) -> Any:
    """With ``a**(2 T - 2)`` as ``a**(2 T) / a**2``, so that closed sums over different steps can cancel."""
    powers = (power for power in expr.atoms(sympy.Pow) if power.exp.free_symbols and power.exp.is_integer)
    named: dict[Any, Any] = {}
    split = {}
    for power in powers:
        parts = (part.as_coeff_Mul() for part in sympy.Add.make_args(power.exp))
        atoms = ((power.base if s == 1 else named.setdefault((power.base, s), sympy.Dummy()), n) for n, s in parts)
        split[power] = sympy.Mul(*(atom**count for atom, count in atoms))
    return expr.xreplace(split)


def _rational_root(value: Any) -> Any:
    """The positive square root, as an element, if there is one without radicals."""
    constant, *powers = EXACT.factors(value)
    pairs = [factor.as_base_exp() for factor in powers]
    if not sympy.sqrt(constant).is_Rational or any(power % 2 for _, power in pairs):
        return None
    return EXACT.element(sympy.sqrt(constant) * sympy.Mul(*((abs(b) if p % 4 else b) ** (p // 2) for b, p in pairs)))


def _rational_waves(expr: Any) -> Any:
    """Sines and cosines as rational functions of the tangents of half angles, which shows their identities."""
    waves = expr.atoms(sympy.sin, sympy.cos)
    angles = {wave: sympy.expand(rationalised(wave.args[0])).as_coefficients_dict() for wave in waves}
    parts = {part for angle in angles.values() for part in angle}
    units = {part: sympy.gcd_list([angle[part] for angle in angles.values() if part in angle]) for part in parts}
    tangents = {part: EXACT.element(sympy.Dummy(real=True)) for part in parts}
    found = {}
    for wave, angle in angles.items():
        cosine, sine = EXACT.one, EXACT.zero
        for part, share in angle.items():
            if abs(turns := int(share / units[part])) > MOST_TURNS:
                return expr
            t = tangents[part] if turns > 0 else -tangents[part]
            across, up = (1 - t * t) / (1 + t * t), 2 * t / (1 + t * t)
            for _ in range(abs(turns)):
                cosine, sine = cosine * across - sine * up, sine * across + cosine * up
        found[wave] = EXACT.to_sympy(sine if isinstance(wave, sympy.sin) else cosine)
    return expr.xreplace(found)


def is_zero(expr: Any) -> bool:
    """Whether an expression or a matrix is provably zero, for real symbols, where its roots and logarithms are real.

    It knows rational functions, square roots, exponentials, logarithms, sines and cosines. True is a proof.
    """
    if np.ndim(expr) or isinstance(expr, sympy.MatrixBase):
        return all(map(is_zero, np.array(expr, dtype=object).flat))
    expr = sympy.sympify(expr, strict=True)
    expr = expr.xreplace({s: sympy.Dummy(real=True) for s in expr.free_symbols if s.is_real is None})
    expr = expr.replace(sympy.erfc, lambda argument: 1 - sympy.erf(argument))
    if expr.has(sympy.sin, sympy.cos) and not (rational := _rational_waves(expr)).has(sympy.sin, sympy.cos):
        expr = expr if EXACT.element(expr) == 0 else rational
    if (element := EXACT.element(expr.replace(sympy.log, _split_logarithm))) == 0:
        return True
    classes: list[list[Any]] = []
    for term in sympy.Add.make_args(sympy.expand(sympy.numer(sympy.together(EXACT.to_sympy(element))), log=False)):
        coefficient, radicand, exponent = EXACT.one, EXACT.one, EXACT.zero
        for factor in sympy.Mul.make_args(term):
            base, power = factor.as_base_exp()
            if base is sympy.E:
                exponent += EXACT.element(power)
            elif isinstance(power, sympy.Rational) and power.q == 2:
                coefficient *= EXACT.element(base ** (power - sympy.S.Half))
                radicand *= EXACT.element(base)
            else:
                coefficient *= EXACT.element(factor)
        for known in classes:
            if known[0] == exponent and (ratio := _rational_root(radicand / known[1])) is not None:
                known[2] += coefficient * ratio
                break
        else:
            classes.append([exponent, radicand, coefficient])
    if all(EXACT.sign(total) == 0 for _, _, total in classes):
        return True
    return bool(expr.is_number and expr.is_algebraic and expr.equals(0))


def _same_form(first: Any, second: Any) -> bool:
    return all(gap == 0 or is_zero(EXACT.to_sympy(gap)) for gap in (first - second).flat)


def _exponents(block: Block) -> Array:
    """For each term, the symmetric matrix of its exponent in ``[1, x]``."""
    forms = -EXACT.matmul(block.rows.mT * block.weights[:, None], block.rows) / 2
    for factor in (factor for factor in block.factors if isinstance(factor, Growing)):
        forms += (factor.forms.mT * factor.numbers[:, None]) @ factor.forms / 2
    forms[:, 0] += block.growth.sum(axis=1) / EXACT.array(2)
    forms[:, :, 0] += block.growth.sum(axis=1) / EXACT.array(2)
    return forms


def _carriers(term: Block, X: Array, atoms: GateAtoms) -> list[tuple[Any, Any]]:
    """One term's other factors, as a sum of constants times functions of the state. No wave in it has an offset."""
    found = [(sympy.S.One, sympy.S.One)]
    for factor in term.factors:
        forms = EXACT.restore(factor.forms[0])
        if isinstance(factor, Wave):
            offset, angle = forms[0, 0] - factor.lag * sympy.pi / 2, forms[0, 1:] @ X[1:]
            parts = [(sympy.cos(offset), sympy.cos(angle)), (-sympy.sin(offset), sympy.sin(angle))]
        elif isinstance(factor, GateLayout) and not any(factor.orders):
            parts = [(sympy.S.One, atoms.written(factor))]
        elif not isinstance(factor, Growing):
            parts = [(sympy.S.One, factor.to_sympy(list(forms @ X), list(EXACT.restore(factor.numbers[0]))))]
        else:
            continue
        found = [(a * b, f * g) for a, f in found for b, g in parts]
    soft = set(atoms.names.values()).difference(atoms.edges)
    summands = ((constant, part) for constant, carrier in found for part in _summands(carrier, soft, atoms))
    pairs = ((constant, *part.as_independent(*X[1:], *soft, as_Add=False)) for constant, part in summands)
    return [(constant * scale, carrier) for constant, scale, carrier in pairs]


def _summands(carrier: Any, soft: set[Any], atoms: GateAtoms) -> tuple[Any, ...]:
    """Multiplied out in the gates, in which a hard sign's square is one."""
    if carrier.free_symbols.isdisjoint({*soft, *atoms.edges}):
        return (carrier,)
    frozen = {call: sympy.Dummy() for call in carrier.atoms(sympy.Function)}
    expanded = sympy.expand(carrier.xreplace(frozen), power_base=False, power_exp=False, log=False)
    squares = {power: power.base ** (power.exp % 2) for power in expanded.atoms(sympy.Pow) if power.base in atoms.edges}
    thawed = {name: call for call, name in frozen.items()}
    return tuple(part.xreplace(thawed) for part in sympy.Add.make_args(expanded.xreplace(squares)))


def _surviving_terms(function: GaussPoly, x: tuple[Any, ...]) -> list[tuple[Any, Array | None]]:
    """The terms, multiplied out, that are not provably zero. One with hard edges has a point where it may not be."""
    n, X, atoms = function.dim, np.array([1, *x], dtype=object), GateAtoms()
    groups: list[tuple[Any, dict[Any, Any]]] = []
    for block in function.blocks(EXACT):
        plain = in_coordinates(block, EXACT.zeros((len(block), n)), np.arange(n), EXACT)
        polynomials, radicands = EXACT.restore(plain.coefficients), EXACT.restore(block.radicand)
        for i, (form, coefficients, radicand) in enumerate(zip(_exponents(block), polynomials, radicands)):
            factor = sympy.sqrt(radicand) * sympy.exp(EXACT.to_sympy(form[0, 0]))
            form[0, 0] = EXACT.zero
            sums = next((sums for other, sums in groups if _same_form(form, other)), None)
            if sums is None:
                groups.append((form, sums := {}))
            for constant, carrier in _carriers(block[i : i + 1], X, atoms):
                for monomial, coefficient in zip(plain.basis.monomials, coefficients):
                    sums[monomial, carrier] = sums.get((monomial, carrier), 0) + factor * constant * coefficient
    surviving = []
    for form, sums in groups:
        for (monomial, carrier), total in sums.items():
            for rest, point in itertools.islice((cell for cell in atoms.cells(total) if not is_zero(cell[0])), 1):
                exponential = sympy.exp(X @ EXACT.restore(form) @ X, evaluate=False)
                surviving.append((rest * carrier * sympy.Mul(*(x[i] for i in monomial)) * exponential, point))
    return surviving


def _settings(function: GaussPoly) -> Iterator[tuple[dict[Any, Any], GaussPoly]]:
    """Rational values of the parameters that meet their assumptions and the function's conditions."""
    rng, symbols = np.random.default_rng(0), sorted_symbols(function.free_symbols)
    for count in range(60 if symbols else 1):
        values = {}
        for symbol in symbols:
            negative = symbol.is_nonpositive or (count % 2 and not symbol.is_nonnegative and rng.random() < 0.5)
            above = int(rng.integers(1, 5 + count))
            below = 1 if symbol.is_integer else int(rng.integers(1, 4 + count))
            values[symbol] = sympy.Rational(-above if negative else above, below)
        with suppress(InputError):
            yield values, function.subs(values)


def same_function(first: Any, second: Any, variables: Any = None) -> Comparison:
    """Whether two ``GaussPoly``s, or SymPy expressions in ``variables``, are equal everywhere.

    Floats count as their decimals, and values on a hard edge do not count.

    >>> import sympy, symlmg as sl
    >>> from symlmg.testing import same_function
    >>> x = sympy.Symbol("x")
    >>> same_function(sl.gaussian(1, cov=1), sympy.exp(x - x**2 / 2) / sympy.sqrt(sympy.E), [x]).same
    True
    >>> same_function(x**2, x**3, [x]).point
    (-1,)
    """
    if variables is None and not (isinstance(first, GaussPoly) and isinstance(second, GaussPoly)):
        raise InputError("variables is missing; list the symbols of the state, or give two GaussPolys.")
    first, second = (f if isinstance(f, GaussPoly) else GaussPoly.from_sympy(f, variables) for f in (first, second))
    gap = first - second
    x = state_symbols(gap.dim, gap.free_symbols)
    if not (terms := [term for term, _ in _surviving_terms(gap, x)]):
        return Comparison(True)
    has_gates = any(isinstance(factor, GateLayout) for block in gap.blocks(EXACT) for factor in block.factors)
    is_open = gap.recipe.has_open_sums
    formula = gap.to_sympy(x, field="exact") if has_gates or is_open else sympy.Add(*terms)
    if is_open and not formula.has(sympy.Sum) and EXACT.element(_split_powers(formula)) == 0:
        return Comparison(True)
    simple = list(itertools.islice(itertools.product((0, 1, -1), repeat=gap.dim), 9))
    for values, bound in _settings(gap):
        near = [
            [sympy.Rational(f"{v:.9g}" if abs(v) > 99 else f"{v:.3f}") for v in point]
            for point in typical_points([bound.recipe], 8)
        ]
        cells = [point for _, point in _surviving_terms(bound, x) if point is not None] if has_gates else []
        found = []
        points: list[Any] = [*(EXACT.restore(point[1:]) for point in cells[:8]), *simple, *near]
        for point in points:
            with suppress(PrecisionExhausted):
                exact = formula.xreplace({**values, **dict(zip(x, map(sympy.sympify, point)))})
                if (difference := exact.evalf(15, strict=True, maxn=500)).is_real and difference != 0:
                    found.append(Comparison(False, tuple(point), values or None, difference))
                    if abs(difference) > 1e-3:
                        return found[-1]
        if found:
            return max(found, key=lambda comparison: abs(comparison.difference))
    raise SymlmgError(
        f"Undecided: no point differs, but {terms[0]} could not be proved zero. Declare the symbols positive, or "
        "simplify them."
    )
