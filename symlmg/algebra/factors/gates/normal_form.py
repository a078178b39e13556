"""The normal form of gates. Each rule gives simpler terms in place of ``term * gate``, or None if it does not apply."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from symlmg.algebra import polynomials
from symlmg.algebra.chances.partials import raised, without
from symlmg.algebra.terms import Block, times_forms
from symlmg.fields import Array, Field

from .layout import GateLayout, times_density

Rewritten = list[Block] | None


def simplified(gate: GateLayout, term: Block, field: Field) -> Rewritten:
    for rule in (_apart, _blurred_derivative, _constant, _on_its_edge, _intersected):
        if (found := rule(gate, term, field)) is not None:
            return found
    return None


def _where(chosen: Array, gate: GateLayout, term: Block, rewrite: Callable[[Any, Block], list[Block]]) -> Rewritten:
    """The chosen terms rewritten, and the others as they are."""
    if not chosen.any():
        return None
    if chosen.all():
        return rewrite(gate, term)
    return [*rewrite(gate[chosen], term[chosen]), term[~chosen].times_factor(gate[~chosen])]


def _apart(gate: GateLayout, term: Block, field: Field) -> Rewritten:
    """A form whose blur is independent of the others' is a gate of its own."""
    if gate.count == 1 or gate.variant.triangle:
        return None
    for i in range(gate.count):
        others = without(range(gate.count), i)

        def split(gate: GateLayout, term: Block, i: int = i, others: tuple[int, ...] = others) -> list[Block]:
            return [term.times_factor(gate.part([i]), gate.part(others))]

        if found := _where((gate.blur[:, i, others] == 0).all(axis=1), gate, term, split):
            return found
    return None


def _blurred_derivative(gate: GateLayout, term: Block, field: Field) -> Rewritten:
    """The derivative across a blurred edge is a Gaussian times a gate with one form fewer."""
    if not any(gate.orders):
        return None
    i = int(np.flatnonzero(gate.orders)[0])

    def lowered(gate: GateLayout, term: Block) -> list[Block]:
        edge, variances, order = gate.forms[:, i], gate.blur[:, i, i], gate.orders[i]
        rest, shares, *_ = gate.on_edge(i, edge, gate.nudges(field), field)
        if order == 1:
            return [rest.times_term(times_density(term, edge, variances, field))]
        lower, lowest = (
            replace(gate, variant=gate.variant._replace(orders=raised(gate.orders, i, -n))) for n in (1, 2)
        )
        pieces = [times_forms(term, -1 / variances, [edge], field).times_factor(lower)]
        pieces.append(term.scaled((2 - order) / variances).times_factor(lowest))
        for share, j in zip(shares.T, without(range(gate.count), i)):
            # Form j may come first, and is then lowered at once.
            pieces += [term.scaled(-sign * share).times_factor(higher) for sign, higher in lower.differentiated(j)]
        return pieces

    return _where(gate.blur[:, i, i] != 0, gate, term, lowered)


def _constant(gate: GateLayout, term: Block, field: Field) -> Rewritten:
    """A gate that does not depend on the state is a coefficient. Exact work keeps those that need a function."""
    chosen = (gate.forms[..., 1:] == 0).all(axis=(1, 2))
    if not chosen.any():
        return None
    if not field.exact:
        return _where(
            chosen, gate, term, lambda g, t: [t.scaled(g.derivatives(g.forms[..., :1].mT, 0, field)[0][:, 0])]
        )
    if gate.count > 1:
        return None

    def signs(gate: GateLayout) -> list[tuple[int, Array]]:
        return [(side, np.array([field.sign(value) for value in edge[:, 0]])) for side, edge in gate.steps(0)]

    def as_coefficient(gate: GateLayout, term: Block) -> list[Block]:
        steps = sum(side * (1 + found.astype(int)) for side, found in signs(gate))
        return [] if any(gate.orders) else [term.scaled(field.array(steps) / 2)]

    known = np.all([[sign is not None for sign in found] for _, found in signs(gate)], axis=0)
    return _where(chosen & known & (gate.blur[:, 0, 0] == 0), gate, term, as_coefficient)


def _on_its_edge(gate: GateLayout, term: Block, field: Field) -> Rewritten:
    """A delta function sees the polynomial only on its edge, so ``x delta(x)`` is zero. Its form rises."""
    if gate.orders != (1,) or not (gate.forms[:, 0, 1:] != 0).any(axis=1).all():
        return None
    terms, edge = np.arange(len(term)), gate.forms[:, 0]
    axes = 1 + (edge[:, 1:] != 0).argmax(axis=1)
    if (falls := field.looks_negative(edge[terms, axes])).any():
        return [term.times_factor(replace(gate, forms=np.where(falls[:, None], -edge, edge)[:, None]))]
    shares = term.features[terms, :, axes] / edge[terms, axes, None]
    if not (shares != 0).any():
        return None
    features = field.cancel(term.features, shares[..., None] * edge[:, None])
    features[terms, :, axes] = field.zero
    varies = np.where((features[..., 1:] != 0).any(axis=2), field.one, field.zero)
    constants = (features[..., 0] * (1 - varies))[..., None]
    change = np.concatenate([constants, varies[..., None] * field.eye(term.basis.count)], axis=2)
    basis, coefficients = polynomials.compose(term.basis, term.coefficients, change, field)
    return [replace(term, features=features, basis=basis, coefficients=coefficients).times_factor(gate)]


def _intersected(gate: GateLayout, term: Block, field: Field) -> Rewritten:
    """Two hard gates with parallel edges are one, if the order of their edges is known."""
    if gate.orders != (0,):
        return None
    for other in term.factors:
        if not isinstance(other, GateLayout) or other.orders != (0,):
            continue
        chosen = np.flatnonzero((gate.blur[:, 0, 0] == 0) & (other.blur[:, 0, 0] == 0))
        mine, theirs = gate.forms[chosen, 0, 1:], other.forms[chosen, 0, 1:]
        chosen = chosen[((mine != 0) == (theirs != 0)).all(axis=1) & (mine != 0).any(axis=1)]
        found = {i: both for i in chosen if (both := _overlap(gate[[i]], other[[i]], field)) is not None}
        if found:
            rest = term.without(other)
            pieces = [rest[[i]].times_factor(one) for i, both in found.items() for one in both]
            return [*pieces, term.times_factor(gate)[np.delete(np.arange(len(term)), list(found))]]
    return None


def _overlap(first: GateLayout, second: GateLayout, field: Field) -> list[GateLayout] | None:
    """The one gate, or none, that two hard gates of one term make; None if they do not make one."""
    slopes, others = first.forms[0, 0, 1:], second.forms[0, 0, 1:]
    axis = int((slopes != 0).argmax())
    ratio = others[axis] / slopes[axis]
    if (field.cancel(others, slopes * ratio) != 0).any() or (direction := field.sign(ratio)) is None:
        return None
    # The tightest bounds on slopes @ x from below (1) and above (-1), each with its edge as that was given.
    tightest: dict[int, tuple[Any, Array]] = {}
    for gate, scale, turn in ((first, field.one, 1), (second, ratio, direction)):
        for side, edge in gate.steps(0):
            bound, facing = -edge[0, 0] / scale, side * turn
            if (order := field.sign(bound - tightest[facing][0]) if facing in tightest else facing) is None:
                return None
            if order == facing:
                tightest[facing] = bound, side * edge
    if len(tightest) == 1:
        return [first.of(tightest[1][1][:, None], first.blur)]
    lower, upper = tightest[1][0], tightest[-1][0]
    if (order := field.sign(upper - lower)) != 1:
        return None if order is None else []
    form = first.forms.copy()
    form[..., 0] = field.zero
    return [first.of(form, first.blur, [np.array([[lower, upper]], dtype=field.dtype)])]
