"""The symbols of a model as the coordinates of a search, and its entries as jets: values, then derivatives."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy.matrices.expressions.matexpr import MatrixElement

from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.differentiation import jacobian
from symlmg.codegen.ir.from_sympy import Tracer
from symlmg.codegen.ir.routine import Routine
from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array

#: The parts that are covariances, and those on which the mean depends linearly.
COVARIANCES = frozenset({"noise", "sensor_noise", "cov"})
SHIFTS = frozenset({"B", "drift", "mean"})
#: A symbol that was declared positive is given this value in place of zero, so that ``subs`` takes it.
NEARLY_ZERO = 1e-300


class Parameter(NamedTuple):
    """A symbol and its coordinate.

    A deviation is searched by its square, a precision by its reciprocal, and a logarithm by its exponential. The
    likelihood then has a slope at a variance of zero, which tells whether to stay there.
    """

    symbol: Any
    #: Where it occurs.
    parts: frozenset[str]
    #: That of the coordinate; zero if it may have either.
    sign: int
    #: A variance is a multiple of this power of the coordinate; zero if none is.
    power: float = 0
    #: Unless this is zero, the coordinate is this power of the symbol's size.
    exponent: float = 0
    #: Unless this is zero, the coordinate is ``exp(rate * symbol)``.
    rate: float = 0

    def coordinate(self, value: float) -> float:
        if self.rate:
            return float(np.exp(self.rate * value))
        return float(np.abs(value) ** self.exponent) if self.exponent else value

    def value(self, coordinate: float) -> float:
        if self.rate:
            return math.log(coordinate or NEARLY_ZERO) / self.rate
        if self.exponent < 0 and not coordinate:
            return 1 / NEARLY_ZERO
        value = coordinate ** (1 / self.exponent) * (_declared_sign(self.symbol) or 1) if self.exponent else coordinate
        return value or NEARLY_ZERO * _declared_sign(self.symbol) * bool(self.symbol.is_nonzero)

    def deviation(self, coordinate: float, deviation: float) -> float:
        """The symbol's standard error, from the coordinate's."""
        if not (self.rate or self.exponent):
            return deviation
        if not coordinate:
            return deviation ** (1 / self.exponent) if self.exponent > 0 else math.inf
        return deviation / coordinate / abs(self.rate or self.exponent / self.value(coordinate))


def _unknowns(term: Any) -> set[Any]:
    """Each entry of a matrix symbol is an unknown of its own."""
    entries = term.atoms(MatrixElement, sympy.Indexed)
    return entries | term.xreplace({entry: sympy.Dummy() for entry in entries}).free_symbols & term.free_symbols


def _declared_sign(symbol: Any) -> int:
    return 1 if symbol.is_nonnegative else -1 if symbol.is_nonpositive else 0


class Use(NamedTuple):
    """A product of symbols, or any other formula, of which an entry holds a multiple."""

    term: Any
    part: str
    is_variance: bool
    #: If the multiple is a whole variance, its sign; otherwise zero.
    sign: int


def _parameter(symbol: Any, uses: list[Use]) -> tuple[Parameter, Any]:
    """The parameter, and the symbol as a formula in its coordinate."""
    if symbol.is_integer or symbol.is_real is False or symbol.is_Matrix:
        raise InputError(f"{symbol} is no real-valued symbol, so it cannot be fitted; give it a value with subs.")
    plain = Parameter(symbol, frozenset(use.part for use in uses), _declared_sign(symbol))
    alone = [use for use in uses if use.is_variance and _unknowns(use.term) == {symbol}]
    powers = [use.term.as_base_exp() for use in alone]
    if plain.parts <= COVARIANCES | {"cross_noise"} and alone:
        (base, exponent), stand_in = powers[0], sympy.Dummy(str(symbol), positive=True)
        if base == symbol and exponent.is_number:
            if exponent.is_even and all(use.term.xreplace({symbol: -symbol}) == use.term for use in uses):
                return plain._replace(sign=1, power=float(exponent) / 2, exponent=2), sympy.sqrt(stand_in)
            formula = stand_in ** (1 / exponent)
            is_plain = all(use.term.xreplace({symbol: formula}).is_polynomial(stand_in) for use in uses)
            if exponent < 1 and is_plain and (plain.sign > 0 or not exponent.is_integer):
                return plain._replace(sign=1, power=1, exponent=float(exponent)), formula
            plain = plain._replace(power=float(exponent))
        elif base.is_positive and base.is_number and (exponent / symbol).is_number and not plain.sign:
            rate = exponent / symbol * sympy.log(base)
            formula = sympy.log(stand_in) / rate
            if not any(use.term.xreplace({symbol: formula}).has(sympy.log) for use in uses):
                return plain._replace(sign=1, power=1, rate=float(rate)), formula
    implied = next((use.sign for use in alone if use.sign and use.term == symbol), 0)
    return plain._replace(sign=plain.sign or implied), symbol


@lru_cache(maxsize=16)
def _compiled(uses: tuple[Use, ...]) -> tuple[tuple[Parameter, ...], Runner]:
    """The parameters, and what gives the jets of the distinct terms from their coordinates."""
    terms = list(dict.fromkeys(use.term for use in uses))
    users: dict[Any, list[Use]] = {}
    for use in uses:
        for symbol in _unknowns(use.term):
            users.setdefault(symbol, []).append(use)
    symbols = sorted(users, key=sympy.default_sort_key)
    parameters, formulas = zip(*(_parameter(symbol, users[symbol]) for symbol in symbols))
    routine = Routine("terms")
    coordinates = routine.array("coordinates", len(symbols))
    tracer = Tracer({_unknowns(formula).pop(): node for formula, node in zip(formulas, coordinates)}, "system")
    values = tracer.array([term.xreplace(dict(zip(symbols, formulas))) for term in terms])
    return parameters, Runner(routine.returns(jets=np.vstack([values, jacobian(values, coordinates).T])))


class Entries:
    """Named arrays of formulas. Each entry is a sum of multiples of terms, so data in a model adds no code."""

    def __init__(self, parts: Mapping[str, Array]) -> None:
        constants, places, multiples, uses, size = [], [], [], [], 0
        self._layout = {}
        for name, array in parts.items():
            self._layout[name] = slice(size, size + array.size), array.shape
            numbers = np.array(array, array.dtype if array.dtype == object else float, order="C").ravel()
            for place in range(array.size if array.dtype == object else 0):
                if getattr(numbers[place], "free_symbols", None):
                    terms = numbers[place].as_coefficients_dict()
                    is_variance = name in COVARIANCES and place % array.shape[-1] ** 2 % (array.shape[-1] + 1) == 0
                    numbers[place] = sum(multiple * term for term, multiple in terms.items() if term.is_number)
                    for term, multiple in terms.items():
                        if not term.is_number:
                            places.append(size + place)
                            multiples.append(float(multiple))
                            sign = int(np.sign(multiples[-1])) * (is_variance and len(terms) == 1)
                            uses.append(Use(term, name, is_variance, sign))
            constants.append(FLOAT.array(numbers))
            size += array.size
        if not uses:
            raise InputError("system, mean and cov hold no symbols; write each unknown number as a SymPy symbol.")
        self.parameters, self._runner = _compiled(tuple(dict.fromkeys(uses)))
        columns = {term: i for i, term in enumerate(dict.fromkeys(use.term for use in uses))}
        self._columns, self._multiples = np.array([columns[use.term] for use in uses]), np.array(multiples)
        self._places, self._firsts = np.unique(places, return_index=True)
        self._constants = np.concatenate(constants)

    def holds_symbols(self, name: str) -> Array:
        """For each entry of a part."""
        (span, shape), found = self._layout[name], np.zeros(len(self._constants), bool)
        found[self._places] = True
        return found[span].reshape(shape)

    def jets(self, coordinates: Array) -> dict[str, Array]:
        terms = self._runner(coordinates[None])[0]
        flat = np.zeros((len(terms), len(self._constants)))
        flat[:, self._places] = np.add.reduceat(terms[:, self._columns] * self._multiples, self._firsts, axis=1)
        flat[0] += self._constants
        return {name: flat[:, span].reshape(len(flat), *shape) for name, (span, shape) in self._layout.items()}
