"""Minus the log-density of the controller's policy, traced as a function of a scaled control.

With ``u = passive mean + scale @ v``, it is ``J(v) = v' precision v / 2 + Q(x, u)`` less whatever does not vary with
``v``, so that no constant costs any digits.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.numeric.term_tables import flat_derivatives, flat_size
from symlmg.algebra.terms import Block
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import TRACE, less, maximum, minimum, negate, vector, where
from symlmg.inputs.matrices import float_definiteness

from .lower_bounds import eliminated

#: ``terms(u, evaluate, size)`` sums ``evaluate`` over the terms of ``Q``, each a function of the move from ``u``.
Terms = Callable[[Array, Callable[[Block], Array], int], Array]
#: The share of the bowl's gentlest curvature that rounding may take.
STIFFEST = 0.02


def whitening(cov: Array) -> tuple[Array, Array]:
    """``scale`` and ``precision`` for a passive covariance.

    Each entry of ``v`` is one control, in its own deviations. A control that the others determine has a column of
    zeros, and its row says how it follows them.
    """
    deviations = np.sqrt(np.maximum(np.diagonal(cov), 0))
    safe = np.where(deviations > 0, deviations, 1)
    correlation, scale, precision = cov / safe / safe[:, None], np.zeros(cov.shape), np.eye(len(cov))
    own = list(np.flatnonzero(deviations))
    if own and float_definiteness(correlation[np.ix_(own, own)]) < 1:
        own, rest = [], correlation
        while rest.diagonal().max() > 16 * len(cov) * FLOAT.epsilon:
            own.append(j := rest.diagonal().round(14).argmax())
            rest = rest - np.outer(rest[j], rest[j] / rest[j, j])
    precision[np.ix_(own, own)] = inverse = np.linalg.inv(correlation[np.ix_(own, own)])
    scale[:, own] = correlation[:, own] @ inverse
    scale[abs(scale) < 16 * len(cov) * FLOAT.epsilon] = 0
    scale[own] = np.eye(len(cov))[own]
    return deviations[:, None] * scale, precision


def scaled_box(
    field: Field, limits: Array, mean: Array, scale: Array, signs: Array
) -> tuple[Array, Array, tuple[int, ...]]:
    """Limits on ``u`` as lower and upper limits on ``v``, and the limited controls that follow several entries of it.

    ``signs`` has the signs of ``scale``, and NaN where they are not known.
    """
    lower, upper = (np.full(mean.shape, end, dtype=field.dtype) for end in (-np.inf, np.inf))
    tied = []
    if not np.isfinite(limits).any():
        return lower, upper, ()
    for i in np.flatnonzero(np.isfinite(limits).any(axis=0) & signs.any(axis=1)):
        j, *others = np.flatnonzero(signs[i])
        if others or np.isnan(signs[i, j]):
            tied.append(int(i))
            continue
        for box, side, limit in zip((lower, upper), (1, -1), limits[:: int(signs[i, j]), i].tolist()):
            if np.isfinite(limit):
                old, new = box[..., j], (limit - mean[..., i : i + 1])[..., 0] / scale[i, j]
                unset = np.all(old == -side * np.inf)
                box[..., j] = new if unset else field.where(field.less(side * old, side * new), new, old)
    return lower, upper, tuple(tied)


def is_quadratic(term: Block) -> bool:
    return term.is_polynomial and term.basis.degree <= 2


def is_smooth(term: Block) -> bool:
    """Whether the term is neither quadratic nor Gaussian."""
    return not term.rank and not is_quadratic(term)


def has_convex_quadratics(blocks: Iterable[Block], m: int) -> bool:
    """Whether each quadratic term, in numbers, is convex in the last ``m`` coordinates."""
    for block in blocks:
        if is_quadratic(block) and block.basis.degree == 2 and len(block):
            lower, partials = polynomials.differentiate(block.basis, block.coefficients, FLOAT)
            second, slopes = polynomials.differentiate(lower, partials, FLOAT)[1][..., 0], block.features[..., -m:]
            hessians = slopes.mT @ second @ slopes
            units = np.sqrt(abs(np.diagonal(hessians, axis1=1, axis2=2))) + 1e-150
            scaled = hessians / units[:, None] / units[..., None]
            if not np.isfinite(scaled).all() or np.linalg.eigvalsh(scaled).min() < -16 * m * FLOAT.epsilon:
                return False
    return True


def without_constant(block: Block) -> Block:
    if not block.is_polynomial or block.basis.monomials[0]:
        return block
    coefficients = block.coefficients.copy()
    coefficients[:, 0] = 0.0
    return replace(block, coefficients=coefficients)


def mapped(term: Block, change: Callable[[Array], Array]) -> Block:
    """The term with this change made to all of its affine forms."""
    return term.map_forms(change)


class Slab(NamedTuple):
    """``lower <= normal @ v <= upper``."""

    normal: Array
    lower: Any
    upper: Any


class Bowl(NamedTuple):
    """The quadratic part of ``J``, zero at the ``anchor``. If it is ``convex``, its bottom is the ``center``."""

    anchor: Array
    gradient: Array
    hessian: Array
    inverse: Array
    center: Array
    convex: Any
    #: Whether its gentlest curvature survives rounding beside its steepest.
    resolved: Any

    def at(self, v: Array) -> tuple[Any, Array]:
        move = v - self.anchor
        pull = self.hessian @ move
        return move @ (self.gradient + pull / 2), self.gradient + pull


@dataclass(frozen=True)
class Objective:
    terms: Terms
    mean: Array
    scale: Array
    precision: Array
    lower: Array
    upper: Array
    #: Limits that are no box in ``v``. A stiff penalty holds a descent inside them.
    slabs: tuple[Slab, ...] = ()
    epsilon: float = FLOAT.epsilon
    #: Whether the quadratic terms are known to be convex.
    convex: bool = False

    def clipped(self, v: Array) -> Array:
        return vector(minimum(maximum(entry, low), high) for entry, low, high in zip(v, self.lower, self.upper))

    def total(
        self, v: Array, evaluate: Callable[[Block], Array], size: int, wanted: Callable[[Block], bool] | None = None
    ) -> Array:
        """A sum over the ``wanted`` terms, by default those outside the bowl, as functions of the move from ``v``."""
        wanted = wanted or (lambda term: not is_quadratic(term))
        if not self.has(wanted):
            return TRACE.zeros(size)

        def each(term: Block) -> Array:
            return evaluate(without_constant(term)) if _varies(term) and wanted(term) else TRACE.zeros(size)

        return self.terms(self.mean + self.scale @ v, each, size)

    @cached_property
    def _kinds(self) -> list[Block]:
        kinds: list[Block] = []

        def record(term: Block) -> Array:
            kinds.append(term)
            return TRACE.zeros(1)

        self.terms(self.mean, record, 1)
        return list(filter(_varies, kinds))

    def has(self, wanted: Callable[[Block], bool]) -> bool:
        return any(map(wanted, self._kinds))

    def _derivatives(self, v: Array, wanted: Callable[[Block], bool] | None = None) -> tuple[Any, Array, Array]:
        m, orders = len(v), (0, 1, 2)
        found = self.total(v, lambda term: flat_derivatives(term, TRACE.zeros(m), orders), flat_size(m, orders), wanted)
        hessian = symmetrised(self.scale.T @ found[1 + m :].reshape(m, m) @ self.scale)
        return found[0], self.scale.T @ found[1 : 1 + m], hessian

    @cached_property
    def bowl(self) -> Bowl:
        origin = TRACE.zeros(len(self.mean))
        _, gradient, hessian = self._derivatives(origin, is_quadratic)
        hessian = hessian + symmetrised(self.precision)
        inverse, added, center, _ = eliminated(hessian, origin + 1e-9, gradient)
        convex = self.convex or not self.has(is_quadratic) or less(added.sum(), 1e-30)
        center = TRACE.label(TRACE.where(convex, center, 0.0), "bowl_center")
        if not self.has(is_quadratic):
            return Bowl(origin, gradient, hessian, inverse, center, convex, True)
        anchor, stiffness = self.clipped(center), np.diagonal(inverse) @ np.diagonal(hessian)
        if len(anchor) > 1:  # A steep direction's large slope at the origin has swamped the gentle ones'.
            gradient = self._derivatives(anchor, is_quadratic)[1] + self.precision @ anchor
        else:
            gradient = gradient + hessian @ anchor
        resolved = negate(convex) | less(stiffness, STIFFEST / self.epsilon)
        return Bowl(anchor, gradient, hessian, inverse, center, convex, resolved)

    def penalty(self, v: Array) -> tuple[Any, Array, Array]:
        """For leaving the slabs."""
        value, gradient, hessian = 0.0, TRACE.zeros(len(v)), TRACE.zeros((len(v), len(v)))
        stiffness = self.epsilon**-0.5
        for normal, lower, upper in self.slabs:
            excess = normal @ v - minimum(maximum(normal @ v, lower), upper)
            value, gradient = value + stiffness / 2 * excess * excess, gradient + normal * (stiffness * excess)
            hessian = hessian + np.outer(normal, normal) * where(less(0, excess * excess), stiffness, 0.0)
        return value, gradient, hessian

    def value(self, v: Array, wanted: Callable[[Block], bool] | None = None) -> Any:
        (found,) = self.total(v, lambda term: flat_derivatives(term, TRACE.zeros(len(v)), (0,)), 1, wanted)
        return found + self.bowl.at(v)[0]

    def derivatives(self, v: Array, wanted: Callable[[Block], bool] | None = None) -> tuple[Any, Array, Array]:
        """The value, gradient and Hessian, with the penalty."""
        parts = self._derivatives(v, wanted), (*self.bowl.at(v), self.bowl.hessian), self.penalty(v)
        value, gradient, hessian = (first + second + third for first, second, third in zip(*parts))
        return value, gradient, hessian


def _varies(term: Block) -> bool:
    return bool((term.forms[..., 1:] != 0).any())


def slabs_of(limits: Array, mean: Array, scale: Array, tied: tuple[int, ...]) -> tuple[Slab, ...]:
    """The limits of the ``tied`` controls, each with a normal of unit length."""
    slabs = []
    for i in tied:
        (shrink,) = TRACE.reciprocal(TRACE.sqrt(vector([scale[i] @ scale[i]])))
        lower, upper = (where(less(0, shrink), (limits[k, i] - mean[i]) * shrink, end) for k, end in _OPEN)
        slabs.append(Slab(scale[i] * shrink, lower, upper))
    return tuple(slabs)


_OPEN = (0, -np.inf), (1, np.inf)
