"""Chances as SymPy expressions: ``erfc`` for one form, and the normal distribution functions for two and three."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy

from symlmg.codegen.ir.from_sympy import TraceableFunction
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.exact import EXACT
from symlmg.fields.multiprecision import with_digits
from symlmg.fields.trace import TRACE
from symlmg.libraries import has_binary_digits

from . import normal
from .chance import precise_chance, standard_chance
from .normal import Span

_MINUS_ROOT_HALF = -1 / sympy.sqrt(2)


def cdf(z: Any) -> Any:
    """``P(Z < z)``. SymPy would turn ``erfc(-z)`` into a difference, which has no digits left in the tail."""
    argument = z * _MINUS_ROOT_HALF
    return sympy.erfc(argument, evaluate=bool(argument.is_number)) / 2


def pdf(z: Any) -> Any:
    return sympy.exp(-(z**2) / 2) / sympy.sqrt(2 * sympy.pi)


class _NormalCDF(TraceableFunction):
    """The arguments are the upper ends, then the correlations of (1, 2), (1, 3) and (2, 3)."""

    is_real = is_nonnegative = True
    size: int

    @classmethod
    def in_field(cls, field: Field, *numbers: Any) -> Any:
        """The value on numbers of any field that rounds, traced ones included."""
        spans = [Span(normal.clipped(-end, field)) for end in numbers[: cls.size]]
        return (standard_chance if field.overflows else precise_chance)(spans, numbers[cls.size :], field)

    @classmethod
    def _imp_(cls, *numbers: Any) -> Any:
        return cls.in_field(FLOAT, *(np.asarray(number, float) for number in numbers))[()]

    def traced(self, *numbers: Any) -> Any:
        return self.in_field(TRACE, *(TRACE.array([number]) for number in numbers))[0]

    def _eval_evalf(self, prec: int) -> Any:
        if not all(argument.is_number for argument in self.args):
            return None
        field = with_digits(prec * 3 // 10 + 3)
        value = field.result(self.in_field(field, *map(field.element, self.args)))
        return sympy.Float(value, precision=prec)

    def correlations(self) -> Any:
        matrix = sympy.eye(self.size)
        for (i, j), rho in zip(itertools.combinations(range(self.size), 2), self.args[self.size :]):
            matrix[i, j] = matrix[j, i] = rho
        return matrix

    def fdiff(self, argindex: int = 1) -> Any:
        """The density of the variables that the argument concerns, times the chance of the rest given them."""
        groups = [(i,) for i in range(self.size)] + list(itertools.combinations(range(self.size), 2))
        gaps, matrix, value = sympy.Matrix(self.args[: self.size]), self.correlations(), sympy.S.One
        for i in groups[argindex - 1]:
            deviation, shares = sympy.sqrt(matrix[i, i]), matrix[:, i] / matrix[i, i]
            value *= pdf(gaps[i] / deviation) / deviation
            gaps, matrix = gaps - shares * gaps[i], matrix - shares * matrix[i, :]
        rest = [i for i in range(self.size) if i not in groups[argindex - 1]]
        return value * all_positive([gaps[i] for i in rest], matrix.extract(rest, rest))

    def _latex(self, printer: Any, exp: Any = None) -> str:
        ends, rhos = (", ".join(map(printer._print, part)) for part in (self.args[: self.size], self.args[self.size :]))
        power = "" if exp is None else f"^{{{exp}}}"
        return rf"\Phi_{self.size}{power}\left({ends}; {rhos}\right)"


class Phi2(_NormalCDF):
    """``P(X < a, Y < b)`` for standard normals with correlation ``rho``."""

    size = 2

    @classmethod
    def eval(cls, a: Any, b: Any, rho: Any) -> Any:
        if rho.is_zero:
            return cdf(a) * cdf(b)
        if a.is_zero and b.is_zero:
            return sympy.Rational(1, 4) + sympy.asin(rho) / (2 * sympy.pi)
        if (rho - 1).is_zero:
            return cdf(sympy.Min(a, b))
        return sympy.Heaviside(a + b) * (cdf(a) - cdf(-b)) if (rho + 1).is_zero else None


class Phi3(_NormalCDF):
    """``P(X < a, Y < b, Z < c)`` for standard normals with the correlations ``ab``, ``ac`` and ``bc``."""

    size = 3

    @classmethod
    def eval(cls, a: Any, b: Any, c: Any, ab: Any, ac: Any, bc: Any) -> Any:
        for end, ties, rest in ((a, (ab, ac), (b, c, bc)), (b, (ab, bc), (a, c, ac)), (c, (ac, bc), (a, b, ab))):
            if all(rho.is_zero for rho in ties):
                return cdf(end) * Phi2(*rest)
        if a.is_zero and b.is_zero and c.is_zero:
            return sympy.Rational(1, 8) + sum(map(sympy.asin, (ab, ac, bc))) / (4 * sympy.pi)
        return None


def all_positive(gaps: Sequence[Any], covariance: Any) -> Any:
    """``P(gaps + e > 0)`` for ``e ~ N(0, covariance)``."""
    soft = [i for i in range(len(gaps)) if not covariance[i, i].is_zero]
    hard = sympy.Mul(*(sympy.Heaviside(gap) for i, gap in enumerate(gaps) if i not in soft))
    deviations = {i: sympy.sqrt(covariance[i, i]) for i in soft}
    ends = [gaps[i] / deviations[i] for i in soft]
    rhos = [_correlation(covariance, i, j) for i, j in itertools.combinations(soft, 2)]
    return hard * (cdf, Phi2, Phi3)[len(soft) - 1](*ends, *rhos) if soft else hard


def _correlation(covariance: Any, i: int, j: int) -> Any:
    shared, both = covariance[i, j], covariance[i, i] * covariance[j, j]
    if shared.is_Float and both.is_Float and shared**2 / both > 1 - 2.0 ** (5 - shared._prec):
        return sympy.sign(shared)
    return shared / sympy.sqrt(covariance[i, i]) / sympy.sqrt(covariance[j, j])


def vertex_share(slopes: Array) -> Any:
    """The share of a full turn in which two forms with these slopes are both positive."""
    is_rounded = isinstance(slopes[0, 0], float) or has_binary_digits(slopes[0, 0])
    rows = sympy.Matrix(slopes.tolist() if is_rounded else EXACT.restore(slopes))
    share = all_positive([sympy.S.Zero] * 2, rows * rows.T)
    return share.evalf(max(v._prec for v in rows.atoms(sympy.Float)) * 3 // 10) if is_rounded else share


def with_error_functions(total: Any) -> Any:
    """A sum with ``erf`` in place of ``1 - erfc``, and of the difference between two opposite tails."""
    parts = dict.fromkeys(sympy.Add.make_args(total))
    tails = {}
    for part in parts:
        factors = sympy.Mul.make_args(part)
        for tail in (factor for factor in factors if isinstance(factor, sympy.erfc)):
            tails[sympy.Mul(*(factor for factor in factors if factor is not tail)), tail.args[0]] = part
    found = []
    for (scale, argument), part in tails.items():
        for other, times in ((tails.get((-scale, -argument)), 2), (-scale, 1)):
            if part in parts and other in parts:
                del parts[part], parts[other]
                found.append(-times * scale * sympy.erf(argument))
    return sympy.Add(*parts, *found) if found else total


def chance_formula(spans: Sequence[Span], covariance: Any, *, triangle: bool = False) -> Any:
    """``chance`` for SymPy expressions and a SymPy matrix."""
    if triangle and not covariance.is_zero_matrix:
        groups = [list(group) for count in range(3) for group in itertools.combinations(range(3), count)]
        return sum(
            (-1) ** len(group) * all_positive([-spans[i].low for i in group], covariance.extract(group, group))
            for group in groups
        )
    if len(spans) == 1 and spans[0].high is not None and covariance[0, 0] != 0 and not spans[0].low.is_number:
        low, high = (sympy.erf(end / sympy.sqrt(2 * covariance[0, 0])) for end in spans[0][:2])
        return (high - low) / 2
    # A span that is known to lie below the mean is mirrored, so that its two tails are small.
    signs = [-1 if span.high is not None and span.high.is_negative else 1 for span in spans]
    mirrored = sympy.diag(*signs) * covariance * sympy.diag(*signs) if -1 in signs else covariance
    ends = [
        [(1, -span.low)] if span.high is None else [(sign, -sign * span.low), (-sign, -sign * span.high)]
        for sign, span in zip(signs, spans)
    ]
    corners = (zip(*chosen) for chosen in itertools.product(*ends))
    return sum(math.prod(sides) * all_positive(gaps, mirrored) for sides, gaps in corners)
