"""Minus the log-density of the controller's policy, traced as a function of a scaled control.

With ``u = passive mean + scale @ v``, it is ``J(v) = v' precision v / 2 + Q(x, u)`` less whatever does not vary with
``v``, so that no constant costs any digits.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from symlmg.algebra.numeric.term_tables import flat_derivatives, flat_size
from symlmg.algebra.terms import Block, derivatives
from symlmg.fields import FLOAT, Array
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import TRACE, less, negate, vector
from symlmg.inputs.matrices import float_definiteness
from symlmg.optimise.box_newton import clipped, descend

from .lower_bounds import eliminated
from .walls import Edge, Slab, held, penalty, pushed_into, share_of_step

#: ``terms(u, evaluate, size)`` sums ``evaluate`` over the terms of ``Q``, each a function of the move from ``u``.
Terms = Callable[[Array, Callable[[Block], Array], int], Array]
#: The share of the bowl's gentlest curvature that rounding may take.
STIFFEST = 0.02
#: Kinds of term that a sum may be confined to.
is_quadratic = attrgetter("is_quadratic")
is_local = attrgetter("is_local")
is_unbounded = attrgetter("is_unbounded")


def whitening(cov: Array) -> tuple[Array, Array]:
    """``scale`` and ``precision`` for a passive covariance.

    Each entry of ``v`` is one control, in its own deviations. A control that the others determine has a column of
    zeros, and its row says how it follows them.
    """
    deviations = np.sqrt(np.maximum(np.diagonal(cov), 0))
    safe = np.where(deviations > 0, deviations, 1)
    correlation = cov / safe / safe[:, None]
    scale = np.zeros(cov.shape)
    precision = np.eye(len(cov))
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


def has_convex_quadratics(blocks: Iterable[Block], m: int) -> bool:
    """Whether each quadratic term, in numbers, is convex in the last ``m`` coordinates."""
    for block in blocks:
        if block.is_quadratic and block.basis.degree == 2 and len(block):
            with np.errstate(all="ignore"):
                hessians = derivatives(block, np.zeros((1, block.dim)), 2, FLOAT, block.dim - m)[2][:, 0]
            units = np.sqrt(abs(np.diagonal(hessians, axis1=1, axis2=2))) + 1e-150
            scaled = hessians / units[:, None] / units[..., None]
            if not np.isfinite(scaled).all() or np.linalg.eigvalsh(scaled).min() < -16 * m * FLOAT.epsilon:
                return False
    return True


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


class Minimum(NamedTuple):
    point: Array
    value: Any
    #: One if the descent converged, and otherwise zero.
    converged: Any


@dataclass(frozen=True)
class Objective:
    terms: Terms
    #: The state, whose numbers are traced even if nothing else is.
    near: Any
    mean: Array
    scale: Array
    precision: Array
    lower: Array
    upper: Array
    #: Limits that are no box in ``v``. A stiff penalty holds a descent inside them.
    slabs: tuple[Slab, ...] = ()
    edges: tuple[Edge, ...] = ()
    epsilon: float = FLOAT.epsilon
    #: Whether the quadratic terms are known to be convex.
    convex: bool = False
    change: Callable[[Block, Array], Block] = lambda term, u: term

    def clipped(self, v: Array) -> Array:
        return clipped(v, self.lower, self.upper)

    def within(self, walls: Sequence[Slab], v: Array) -> Array:
        return self.clipped(pushed_into(walls, v))

    def is_within_margins(self, half: Array) -> Any:
        """Whether a box with these half sides is too small to tell one side of a hard edge from the other."""
        return bool(self.edges) and less(TRACE.largest(half), TRACE.largest(vector(edge.margin for edge in self.edges)))

    def altered(self, change: Callable[[Block, Array], Block]) -> "Objective":
        """The objective with ``change(term, u)`` for each term with factors, where that is seen from ``u``."""
        other = replace(self, change=change)
        vars(other).update(bowl=self.bowl, _kinds=self._kinds)
        return other

    def total(
        self, v: Array, evaluate: Callable[[Block], Array], size: int, wanted: Callable[[Block], bool] | None = None
    ) -> Array:
        """A sum over the ``wanted`` terms, by default those outside the bowl, as functions of the move from ``v``."""
        wanted = wanted or (lambda term: not term.is_quadratic)
        if not self.has(wanted):
            return TRACE.zeros(size)

        u = self.mean + self.scale @ v

        def each(term: Block) -> Array:
            if not (_varies(term) and wanted(term)):
                return TRACE.zeros(size)
            return evaluate(term.without_constant() if term.is_plain else self.change(term, u))

        return self.terms(u, each, size)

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
        return penalty(self.slabs, v, self.epsilon**-0.5)

    def value(self, v: Array, wanted: Callable[[Block], bool] | None = None) -> Any:
        (found,) = self.total(v, lambda term: flat_derivatives(term, TRACE.zeros(len(v)), (0,)), 1, wanted)
        return found + self.bowl.at(v)[0]

    def smooth_derivatives(self, v: Array, wanted: Callable[[Block], bool] | None = None) -> tuple[Any, Array, Array]:
        """The value, gradient and Hessian."""
        return _added(self._derivatives(v, wanted), (*self.bowl.at(v), self.bowl.hessian))

    def derivatives(self, v: Array, wanted: Callable[[Block], bool] | None = None) -> tuple[Any, Array, Array]:
        """The same, with the penalty."""
        return _added(self.smooth_derivatives(v, wanted), self.penalty(v))

    def cell_of(self, v: Array) -> tuple["Objective", tuple[Slab, ...]]:
        """The smooth objective that agrees with this one between the hard edges around a point, and all its walls."""
        if not self.edges:
            return self, self.slabs
        inside = pushed_into([edge.slab(edge.side(v)) for edge in self.edges], v)
        witness = self.mean + self.scale @ inside
        cell = self.altered(lambda term, u: held(term, self.scale, lambda form: form[0] + form[1:] @ (witness - u)))
        return cell, (*self.slabs, *(edge.slab(edge.side(inside)) for edge in self.edges))

    def descend(self, start: Array, radius: Any, iterations: int) -> Minimum:
        """A local minimum in the cell of the ``start``."""
        cell, walls = self.cell_of(self.clipped(start))

        def descent(walls: Sequence[Slab], start: Array) -> tuple[Array, Any, Any]:
            def objective(v: Array) -> tuple[Any, Array, Array]:
                return _added(cell.smooth_derivatives(v), penalty(walls, v, self.epsilon**-0.5))

            share = partial(share_of_step, walls, self.epsilon)
            limits = self.lower, self.upper
            return descend(
                objective, start, radius, *limits, iterations, self.epsilon, near=self.near, share=share, searches=True
            )

        def attempt(point: Array, converged: Any, shifts: Array) -> tuple[tuple[Any, ...], bool]:
            """The penalty lets a point sink into a wall, so for the next attempt that wall moves as far out."""
            moved = [Slab(normal, low - shift, high - shift) for (normal, low, high), shift in zip(walls, shifts)]
            point, _, converged = descent(moved, point)
            return (point, converged, vector(wall.excess(point) for wall in moved)), False

        if not walls:
            return Minimum(*descent(walls, start))
        state, names = (start, 0.0, TRACE.zeros(len(walls))), ("point", "converged", "shift")
        point, converged, _ = TRACE.iterate("attempt", 2, state, attempt, names=names, near=self.near, searches=True)
        point = self.within(walls, point)
        return Minimum(point, self.value(point) + self.penalty(point)[0], converged)


def _added(first: tuple[Any, Array, Array], second: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2]


def _varies(term: Block) -> bool:
    return bool((term.forms[..., 1:] != 0).any())
