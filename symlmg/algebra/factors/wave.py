"""Waves: the cosine or the sine of an affine phase ``h``.

With ``s`` the covariance of the features with the phase, and ``p`` smoothed already::

    E exp(i h) p(z) = exp(i h - Var h / 2) p(z + i s)

The real and the imaginary part of ``p(z + i s)`` are kept as two terms, so all work stays real.
"""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.terms import Block, Factor, times_exponential, times_forms
from symlmg.fields import Array, Field


class Wave(Factor):
    """``cos(h - lag pi / 2)``."""

    name = "wave"
    is_bounded = oscillates = True
    lag: ClassVar[int]
    function: ClassVar[str]

    @classmethod
    def of(cls, phases: Array, field: Field) -> Self:
        return cls(phases[:, None], field.zeros((len(phases), 0)))

    @property
    def phases(self) -> Array:
        return self.forms[:, 0]

    def derivatives(self, h: Array, order: int, field: Field) -> list[Array]:
        found = [field.apply(self.function, h[..., 0])]
        if order > 0:
            found.append(field.apply("cos", h) if self.lag else -field.apply("sin", h))
        if order > 1:
            found.append(-found[0][..., None, None])
        return found

    def averaged(self, term: Block, own: Array, shared: Array, field: Field) -> list[Block]:
        term = times_exponential(term, -own[:, 0, 0] / 2, field)
        basis, coefficients = term.basis, term.coefficients
        even, odd = series = [(basis, coefficients)], list[tuple[polynomials.Basis, Array]]()
        for order in range(1, 1 + basis.degree) if (shared != 0).any() else ():
            basis, partials = polynomials.differentiate(basis, coefficients, field)
            coefficients = (partials * shared).sum(axis=1) / (order if order % 2 else -order)
            series[order % 2].append((basis, coefficients))
        pieces = []
        for turns, parts in enumerate([even, odd] if odd else [even]):
            basis, coefficients = polynomials.add(parts, field)
            part = replace(term, basis=basis, coefficients=coefficients)
            pieces.append(_times_wave(part, self.phases, self.lag - turns, field))
        return pieces

    def differential(self, change: Self, field: Field) -> list[Block]:
        slope = _times_wave(self.alone(field).bare, self.phases, self.lag - 1, field)
        return [times_forms(slope, field.ones(len(slope)), [change.phases], field)]

    def times(self, other: Factor, field: Field) -> list[Block] | None:
        if not isinstance(other, Wave):
            return None
        half = self.alone(field).bare.scaled(field.one / 2)
        return [
            _times_wave(half, _difference(self.phases, other.phases, field), self.lag - other.lag, field),
            _times_wave(half, _difference(self.phases, -other.phases, field), self.lag + other.lag, field),
        ]

    def simplified(self, term: Block, field: Field) -> list[Block] | None:
        """A constant wave is a coefficient, and any other has a phase that rises with the first state that it sees."""
        slopes = self.phases[:, 1:]
        if not (varies := (slopes != 0).any(axis=1)).all():
            constant = term[~varies].scaled(field.apply(self.function, self.phases[~varies, 0]))
            return [constant, term.times_factor(self)[varies]]
        leading = slopes[np.arange(len(slopes)), (slopes != 0).argmax(axis=1)]
        if not (falls := field.looks_negative(leading)).any():
            return None
        signs = np.where(falls, -field.one, field.one)
        turned = term.times_factor(self.of(self.phases * signs[:, None], field))
        return [turned.scaled(signs) if self.lag else turned]

    def bounds(self, low: Array, high: Array, field: Field) -> tuple[Array, Array, Array]:
        return field.ones(len(low)), field.ones((len(low), 1)), field.ones((len(low), 1, 1))

    def widths(self, field: Field) -> Array:
        return field.ones((len(self.forms), 1))

    def to_sympy(self, forms: list[Any], numbers: list[Any]) -> Any:
        import sympy

        return getattr(sympy, self.function)(forms[0])


class Cosine(Wave):
    lag, function = 0, "cos"


class Sine(Wave):
    lag, function = 1, "sin"


def _times_wave(term: Block, phases: Array, lag: int, field: Field) -> Block:
    """Each term times ``cos(phase - lag pi / 2)``."""
    term = term.times_factor((Sine if lag % 2 else Cosine).of(phases, field))
    return term if lag % 4 < 2 else term.scaled(-field.one)


def _difference(first: Array, second: Array, field: Field) -> Array:
    """Frequencies that differ only by rounding cancel, and offsets never do."""
    return np.concatenate([first[:, :1] - second[:, :1], field.cancel(first[:, 1:], second[:, 1:])], axis=1)
