"""Gaussians times polynomials of a vector of any size, and their expectations.

A term is ``coefficient * bumps * factors``. Each bump is ``exp(-e' P e / 2)`` and each factor ``u' M v``, where ``e``,
``u`` and ``v`` are matrix expressions that are affine in the state. Under ``x + w``, a bump tilts the law of ``w`` as a
reading does in a Kalman filter, and the factors are then averaged by pairing their ends (Isserlis' theorem). Only the
sum of a bump's own covariance and the noise is ever inverted.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
from sympy import Identity, MatrixSymbol, ZeroMatrix

from .arithmetic import (
    Matrix,
    congruent,
    inverse,
    is_nil,
    minus,
    parts_of,
    plus,
    rebuilder,
    split,
    summands,
    times,
    transposed,
)
from .matrix_scalars import MatrixDeterminant, inner, trace


class State(MatrixSymbol):
    """The argument of a function, which no symbol of a user's can equal."""


def state(dim: Any) -> State:
    return State("x", dim, 1)


def varies(expr: Any) -> bool:
    return any(isinstance(part, State) for part in parts_of(expr))


def slope(column: Matrix, dim: Any) -> Matrix:
    """The matrix by which an affine column multiplies the state."""
    return rebuilder({})(plus(ZeroMatrix(column.rows, dim), *(_slope(term, dim) for term in summands(column))))


def _slope(product: Matrix, dim: Any) -> Matrix:
    scalar, (*left, last) = split(product)
    if not varies(last):
        return ZeroMatrix(product.rows, dim)
    return times(scalar, *left, Identity(dim) if isinstance(last, State) else slope(last, dim))


class Bump(NamedTuple):
    """The average of ``exp(-r' P r / 2)`` over ``r ~ N(residual, blur)``. ``width`` is ``P``, or else its inverse."""

    residual: Matrix
    width: Matrix
    blur: Matrix
    is_precision: bool = False

    @property
    def spread(self) -> Matrix:
        own = self.width if self.is_precision else inverse(self.width)
        return plus(Identity(self.width.rows), times(self.blur, own))

    @property
    def precision(self) -> Matrix:
        return times(self.width, inverse(self.spread)) if self.is_precision else inverse(plus(self.width, self.blur))

    @property
    def height(self) -> Any:
        return MatrixDeterminant(self.spread) ** -sympy.S.Half

    @property
    def exponent(self) -> Any:
        return -inner(self.residual, self.precision, self.residual) / 2


class Bilinear(NamedTuple):
    left: Matrix
    middle: Matrix
    right: Matrix

    @property
    def value(self) -> Any:
        return inner(*self)


class MatrixTerm(NamedTuple):
    coefficient: Any
    bumps: tuple[Bump, ...] = ()
    factors: tuple[Bilinear, ...] = ()

    @property
    def degree(self) -> int:
        return sum(varies(end) for factor in self.factors for end in (factor.left, factor.right))

    def mapped(self, change: Callable[[Any], Any]) -> "MatrixTerm":
        bumps = tuple(Bump(*map(change, bump[:3]), bump.is_precision) for bump in self.bumps)  # type: ignore[call-arg]
        return MatrixTerm(change(self.coefficient), bumps, tuple(Bilinear(*map(change, f)) for f in self.factors))

    @property
    def expressions(self) -> list[Any]:
        return [self.coefficient, *(part for piece in (*self.bumps, *self.factors) for part in piece[:3])]


def merged(terms: Iterable[MatrixTerm]) -> tuple[MatrixTerm, ...]:
    """Constant factors join the coefficient, and like terms become one."""
    found: dict[Any, MatrixTerm] = {}
    for coefficient, bumps, factors in terms:
        kept = []
        for left, middle, right in factors:
            (a, left), (b, middle), (c, right) = ((n, times(*parts)) for n, parts in map(split, (left, middle, right)))
            factor, coefficient = Bilinear(left, middle, right), coefficient * a * b * c
            if varies(factor.value):
                kept.append(factor)
            else:
                coefficient *= factor.value
        key = bumps, sympy.Mul(*(factor.value for factor in kept))
        earlier = found.get(key, MatrixTerm(0, bumps, tuple(kept)))
        found[key] = earlier._replace(coefficient=earlier.coefficient + coefficient)
    return tuple(term for term in found.values() if term.coefficient != 0)


def formula(terms: Sequence[MatrixTerm]) -> Any:
    """One SymPy scalar, in which each Gaussian is written once."""
    polynomials: dict[tuple[Bump, ...], list[Any]] = {}
    for coefficient, bumps, factors in terms:
        polynomials.setdefault(bumps, []).append(sympy.Mul(coefficient, *(factor.value for factor in factors)))
    return sympy.Add(
        *(
            sympy.Mul(sympy.Add(*parts), sympy.exp(sum(b.exponent for b in bumps)), *(b.height for b in bumps))
            for bumps, parts in polynomials.items()
        )
    )


def gradient_of(term: MatrixTerm, dim: Any) -> Iterator[tuple[MatrixTerm, Matrix]]:
    """The gradient as a sum of terms times columns."""
    for bump in term.bumps:
        yield term, times(-1, transposed(slope(bump.residual, dim)), bump.precision, bump.residual)
    for i, (left, middle, right) in enumerate(term.factors):
        rest = term._replace(factors=term.factors[:i] + term.factors[i + 1 :])
        yield rest, times(transposed(slope(left, dim)), middle, right)
        yield rest, times(transposed(slope(right, dim)), transposed(middle), left)


def product(first: MatrixTerm, second: MatrixTerm, dim: Any) -> MatrixTerm:
    """Two bumps of one covariance along the same directions are one bump, halfway between them."""
    coefficient, bumps = first.coefficient * second.coefficient, list(first.bumps)
    for new in second.bumps:
        for i, old in enumerate(bumps):
            alike = is_nil(old.blur) and is_nil(new.blur) and old.is_precision == new.is_precision
            (a, shape), (b, other) = split(old.width), split(new.width)
            if alike and shape == other and slope(old.residual, dim) == slope(new.residual, dim):
                a, b = (a, b) if old.is_precision else (1 / a, 1 / b)
                scaled = [times(w if old.is_precision else 1 / w, *shape) for w in (a + b, a * b / (a + b))]
                middle = plus(times(a / (a + b), old.residual), times(b / (a + b), new.residual))
                gap = minus(old.residual, new.residual)
                if not varies(gap):
                    bumps[i] = old._replace(residual=middle, width=scaled[0])
                    coefficient *= sympy.exp(old._replace(residual=gap, width=scaled[1]).exponent)
                    break
        else:
            bumps.append(new)
    return MatrixTerm(coefficient, tuple(bumps), first.factors + second.factors)


def smoothed(term: MatrixTerm, cov: Matrix) -> Iterator[MatrixTerm]:
    """The terms of ``E term(x + w)`` for ``w ~ N(0, cov)``."""
    dim, bumps = cov.rows, []
    mean: Matrix = state(dim)
    for bump in term.bumps:
        rows, residual = slope(bump.residual, dim), rebuilder({state(dim): mean})(bump.residual)
        bumps.append(after := bump._replace(residual=residual, blur=plus(bump.blur, congruent(rows, cov))))
        gain = times(cov, transposed(rows), after.precision)
        mean, cov = minus(mean, times(gain, residual)), minus(cov, times(gain, rows, cov))
    ends = [end for factor in term.factors for end in (factor.left, factor.right)]
    slopes, means = [slope(end, dim) for end in ends], list(map(rebuilder({state(dim): mean}), ends))
    middles = [m for factor in term.factors for m in (factor.middle, transposed(factor.middle))]
    for partner in _pairings([i for i, end in enumerate(ends) if varies(end) and not is_nil(cov)]):
        links = {i: times(slopes[i], cov, transposed(slopes[j])) for i, j in partner.items()}
        coefficient, factors = _chains(partner, middles, links, means)
        yield MatrixTerm(term.coefficient * coefficient, tuple(bumps), factors)


def _pairings(ends: list[int]) -> Iterator[dict[int, int]]:
    """Every way to pair some of the ends."""
    if not ends:
        yield {}
        return
    first, *rest = ends
    yield from _pairings(rest)
    for other in rest:
        for pairs in _pairings([end for end in rest if end != other]):
            yield {first: other, other: first, **pairs}


def _chains(
    partner: dict[int, int], middles: list[Matrix], links: dict[int, Matrix], means: list[Matrix]
) -> tuple[Any, tuple[Bilinear, ...]]:
    """Paired ends join factors into chains: a closed one is a trace, and an open one a new factor.

    Ends ``2 k`` and ``2 k + 1`` belong to factor ``k``, and ``middles[i]`` leads from end ``i`` to the other.
    """
    coefficient, factors, seen = sympy.S.One, [], set()
    for start in sorted(range(len(means)), key=partner.__contains__):
        end, chain = start, []
        while end not in seen:
            seen |= {end, end ^ 1}
            chain.append(middles[end])
            if end ^ 1 not in partner:
                factors.append(Bilinear(means[start], times(*chain), means[end ^ 1]))
                break
            chain.append(links[end ^ 1])
            end = partner[end ^ 1]
        else:
            coefficient *= trace(times(*chain)) if chain else 1
    return coefficient, tuple(factors)


def quadratic_parts(terms: Sequence[MatrixTerm], dim: Any) -> tuple[Matrix, Matrix, Any] | None:
    """``V``, ``v`` and ``c`` of ``x' V x / 2 + v' x + c``, if the terms are that."""
    if any(term.bumps or term.degree > 2 for term in terms):
        return None
    at_zero = rebuilder({state(dim): ZeroMatrix(dim, 1)})
    V, v, c = ZeroMatrix(dim, dim), ZeroMatrix(dim, 1), sympy.S.Zero
    for coefficient, _, factors in terms:
        values = [inner(*map(at_zero, factor)) for factor in factors]
        gradients = []
        for left, middle, right in factors:
            F, G = transposed(slope(left, dim)), transposed(slope(right, dim))
            gradients.append(plus(times(F, middle, at_zero(right)), times(G, transposed(middle), at_zero(left))))
            half = times(coefficient, F, middle, transposed(G))
            V = plus(V, half, transposed(half))
        if len(factors) == 2:
            half = times(coefficient, gradients[0], transposed(gradients[1]))
            V = plus(V, half, transposed(half))
        for i, gradient in enumerate(gradients):
            v = plus(v, times(coefficient, *values[:i], *values[i + 1 :], gradient))
        c += sympy.Mul(coefficient, *values)
    return V, v, c


def quadratic_terms(V: Matrix, v: Matrix, c: Any, argument: Matrix) -> tuple[MatrixTerm, ...]:
    """``e' V e / 2 + v' e + c``, where ``e`` is the ``argument``."""
    square, line = Bilinear(argument, V, argument), Bilinear(v, Identity(v.rows), argument)
    return merged([MatrixTerm(sympy.S.Half, (), (square,)), MatrixTerm(1, (), (line,)), MatrixTerm(c)])
