"""The expectation of a polynomial times a gate.

Let ``D_i`` be the derivative of the polynomial along the covariance of its features with form ``i``, let ``d_i`` be
that of the gate in the form, and ``L = sum_i D_i d_i``. With the polynomial smoothed and the gate blurred::

    E p(z) G(h) = sum_n L^n [p G] / n!

One ``L`` takes a term onto the gate's edges. On each, the gate is a density times a gate with one form fewer, and ``L``
is an operator on the density plus the ``L`` of that gate. So the sum is one block for the gate and a few for each edge.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.algebra.chances.partials import is_positive
from symlmg.algebra.polynomials import Monomial, basis_of
from symlmg.algebra.terms import Block
from symlmg.fields import Array, Field

from .layout import GateLayout, times_density

#: Each monomial's coefficient in every term.
Polynomial = dict[Monomial, Array]


def polynomial_of(term: Block) -> Polynomial:
    return dict(zip(term.basis.monomials, term.coefficients.T))


def with_polynomial(term: Block, polynomial: Polynomial) -> Block:
    basis = basis_of(term.features.shape[1], polynomial)
    return replace(term, basis=basis, coefficients=np.stack([polynomial[m] for m in basis.monomials], axis=1))


def _add(total: Polynomial, monomial: Monomial, coefficient: Array) -> None:
    total[monomial] = total[monomial] + coefficient if monomial in total else coefficient


def _sum(*polynomials: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for polynomial in polynomials:
        for monomial, coefficient in polynomial.items():
            _add(total, monomial, coefficient)
    return total


def scaled(polynomial: Polynomial, factor: Any) -> Polynomial:
    return {monomial: coefficient * factor for monomial, coefficient in polynomial.items()}


def along(polynomial: Polynomial, direction: Array) -> Polynomial:
    """The derivative along a direction (terms, any) in the first features."""
    moving = set(np.flatnonzero((direction != 0).any(axis=0)).tolist())
    found: Polynomial = {}
    for monomial, coefficient in polynomial.items():
        for variable in sorted(moving.intersection(monomial)):
            at = monomial.index(variable)
            _add(
                found,
                monomial[:at] + monomial[at + 1 :],
                coefficient * direction[:, variable] * monomial.count(variable),
            )
    return found


def _across_density(polynomial: Polynomial, edge: int, weights: Array) -> Polynomial:
    """The derivative of the polynomial times a density in its last feature, over that density."""
    found = scaled({(*monomial, edge): coefficient for monomial, coefficient in polynomial.items()}, -weights)
    for monomial, coefficient in polynomial.items():
        if edge in monomial:
            _add(found, monomial[:-1], coefficient * monomial.count(edge))
    return found


def averaged(gate: GateLayout, term: Block, shared: Array, field: Field) -> list[Block]:
    """``shared`` (terms, features, k) is the covariance of the features with the forms, and the gate is blurred."""
    if not term.basis.degree:
        return [term.times_factor(gate)]
    polynomial = polynomial_of(term)
    if any(gate.orders):
        return _averaged_jump(gate, term, polynomial, shared, field)
    series = [scaled(polynomial, field.one / math.factorial(n)) for n in range(1 + term.basis.degree)]
    unit = with_polynomial(term, {(): field.ones(len(term))})
    return _summed(gate, unit, series, shared, gate.nudges(field), field)


def _summed(
    gate: GateLayout, unit: Block, series: list[Polynomial], shared: Array, nudges: Array, field: Field
) -> list[Block]:
    """``sum_n L^n [series[n] G]``, times terms whose polynomial is constant."""
    pieces = [gate.times_term(with_polynomial(unit, scaled(series[0], unit.coefficients[:, 0])))] if series[0] else []
    for i in range(gate.count):
        direction, variances = shared[..., i], gate.blur[:, i, i]
        lowered = [along(polynomial, direction) for polynomial in series[1:]]
        if not any(lowered):
            continue
        weights = 1 / field.where(is_positive(variances, field), variances, field.one)
        inner: list[Polynomial] = []
        for polynomial in reversed(lowered):
            own = [_across_density(along(part, direction), unit.basis.count, weights) for part in inner]
            inner = list(map(_sum, [polynomial, *inner], [*own, {}]))
        for sign, edge in gate.steps(i):
            rest, shares, kept, _, later = on_edge = gate.on_edge(i, edge, nudges, field)
            face = times_density(unit.scaled(sign * field.one), edge, variances, field)
            features = np.concatenate([face.features, edge[:, None]], axis=1)
            face = replace(face, features=features, basis=basis_of(features.shape[1], [()]))
            left = (np.delete(shared, i, axis=2) - direction[..., None] * shares[:, None]) * kept[:, None]
            if gate.variant.triangle:
                # Noise along one edge leaves that edge hard, and only its own form tells exactly what lies on it.
                apart = field.where(
                    ((gate.blur.diagonal(0, 1, 2) == 0) != (variances == 0)[:, None]).any(axis=1), field.one, field.zero
                )
                if (apart != 0).any():
                    pieces += _summed(rest, face.scaled(apart), inner, left, later, field)
                    face = face.scaled(1 - apart)
                rest, left, later = gate.side(on_edge, field), left[..., :1], later[:, :1]
            pieces += _summed(rest, face, inner, left, later, field)
    return pieces


def _averaged_jump(gate: GateLayout, term: Block, polynomial: Polynomial, shared: Array, field: Field) -> list[Block]:
    """A delta function may stay one, so the derivatives of the gate are left for its normal form to work out."""
    parts = [(polynomial, gate)]
    for i in range(gate.count):
        latest, order = parts, 1
        while latest := [
            (scaled(slope, sign * field.one / order), higher)
            for part, lower in latest
            if (slope := along(part, shared[..., i]))
            for sign, higher in lower.differentiated(i)
        ]:
            parts, order = parts + latest, order + 1
    return [with_polynomial(term, part).times_factor(factor) for part, factor in parts]
