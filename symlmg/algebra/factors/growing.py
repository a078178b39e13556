"""Growing exponents: ``exp(sum_i w_i h_i^2 / 2)``, whose numbers are the weights ``w``.

Such a factor reweights a Gaussian law into a wider one. For a form of mean ``h`` and variance ``Z``::

    E exp(w (h + e)^2 / 2) f(y) = exp(w' h^2 / 2) E' f(y) / sqrt(1 - w Z)        w' = w / (1 - w Z)

Under ``E'`` the mean of ``y`` has gained ``w' h Cov(y, e)``, and its covariance ``w' Cov(y, e) Cov(e, y)``. This is
finite exactly when the pivot ``1 - w Z`` is positive. Nothing divides by a weight, so a symbolic one may have any sign.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from symlmg.algebra.canonical import triangular
from symlmg.algebra.terms import Block, Factor, FormsLaw, Requirement, ones, termwise, times_exponential, times_forms
from symlmg.fields import Array, Field
from symlmg.fields.linalg import symmetrised

#: In rounded work, squares of both signs are not combined into one that is this much weaker than they are.
LEAST_REMAINDER = 1e-3
#: A larger constant stays in the exponent.
LARGEST_BALANCED = 50


class Growing(Factor):
    name = "growing_exponent"
    is_bounded = is_signed = False

    def exponent(self, h: Array, field: Field) -> Array:
        return (h * h * self.numbers[:, None]).sum(axis=-1) / 2

    def derivatives(self, h: Array, order: int, field: Field) -> list[Array]:
        pulls = h * self.numbers[:, None]
        found = [field.ones(h.shape[:-1]), pulls]
        if order > 1:
            found.append(pulls[..., None] * pulls[..., None, :] + self._diagonal(field)[:, None])
        return found[: order + 1]

    def _diagonal(self, field: Field) -> Array:
        return self.numbers[..., None] * field.eye(self.numbers.shape[1])

    def tilt(self, law: FormsLaw, own: Array, require: Requirement, field: Field) -> tuple[Self, Array]:
        means, Z = law
        pivots = field.ones(self.numbers.shape)
        for i, form in enumerate(own):
            pivots[:, i] = field.cancel(pivots[:, i], self.numbers[:, i] * Z[:, form, form])
            require(pivots[:, i])
            Z[:, form] = field.zero
            shared, Z[:, :, form] = Z[:, :, form, None].copy(), field.zero
            gains = shared * (self.numbers[:, i] / pivots[:, i])[:, None, None]
            means += gains * means[:, None, form]
            Z += symmetrised(gains * shared.mT)
        return replace(self, numbers=self.numbers / pivots), pivots

    def averaged(self, term: Block, own: Array, shared: Array, field: Field) -> list[Block]:
        return [term.times_factor(self)]

    def differential(self, change: Self, field: Field) -> list[Block]:
        whole, pieces = self.alone(field), []
        for i in range(self.forms.shape[1]):
            form = self.forms[:, i]
            pieces.append(times_forms(whole, self.numbers[:, i], [form, change.forms[:, i]], field))
            if (change.numbers[:, i] != 0).any():
                pieces.append(times_forms(whole, change.numbers[:, i] / 2, [form, form], field))
        return pieces

    def times(self, other: Factor, field: Field) -> list[Block] | None:
        if not isinstance(other, Growing):
            return None
        forms = np.concatenate([self.forms, other.forms], axis=1)
        return [Growing(forms, np.concatenate([self.numbers, other.numbers], axis=1)).alone(field)]

    def simplified(self, term: Block, field: Field) -> list[Block] | None:
        """The fewest squares, and none that grows if the term's Gaussian outweighs them."""
        if not term.rank and self.forms.shape[1] == 1 and (self.numbers != 0).all() and _vary(self.forms):
            return None
        singles = [replace(self, forms=self.forms[[i]], numbers=self.numbers[[i]]) for i in range(len(term))]
        found = [single._reduced(term[i : i + 1], field) for i, single in enumerate(singles)]
        if all(block is None for block in found):
            return None
        return [block or term[i : i + 1].times_factor(singles[i]) for i, block in enumerate(found)]

    def _reduced(self, term: Block, field: Field) -> Block | None:
        """One term times this factor, with fewer squares."""
        signs = np.array([field.sign(weight) for weight in self.numbers[0]])
        if (signs == 0).any():
            return _times_squares(term, self.forms[:, signs != 0], self.numbers[:, signs != 0], field)
        if (signs != 1).any() or not term.dim:
            return None
        for i, j in np.ndindex(len(signs), term.rank):
            if (cancelled := _without_pair(term, j, self.forms[:, i], self.numbers[:, i], field)) is not None:
                return _times_squares(cancelled, np.delete(self.forms, i, 1), np.delete(self.numbers, i, 1), field)
        if term.rank > 1:
            rows = np.concatenate([term.rows, self.forms], axis=1)
            whole = replace(term, rows=rows, weights=np.concatenate([term.weights, -self.numbers], axis=1))
            with suppress(ZeroDivisionError), np.errstate(all="ignore"):
                net, decaying = _echelon(whole, field), _echelon(term, field)
                pairs = zip(net.weights[0], decaying.weights[0])
                if net.rank == decaying.rank and all(_remains(left, given, field) for left, given in pairs):
                    return net
        # Squares that grow combine as those that decay do, and what they leave at their common floor changes sign.
        growth = field.zeros((1, 1, 1 + term.dim))
        own = _echelon(replace(self.alone(field).bare, rows=self.forms, weights=self.numbers, growth=growth), field)
        if own.rank < len(signs):
            return _times_squares(times_exponential(term, -own.growth[:, 0, 0], field), own.rows, own.weights, field)
        return None

    def bounds(self, low: Array, high: Array, field: Field) -> tuple[Array, Array, Array]:
        farthest, weights = _larger(-low, high, field), _larger(self.numbers, -self.numbers, field)
        size, pulls = self.extremes(low, high, field)[1], weights * farthest
        curvatures = pulls[..., None] * pulls[:, None] + replace(self, numbers=weights)._diagonal(field)
        return size, size[:, None] * pulls, size[:, None, None] * curvatures

    def extremes(self, low: Array, high: Array, field: Field) -> tuple[Array, Array]:
        nearest, farthest = _larger(_larger(low, -high, field), field.zero, field), _larger(-low, high, field)
        near, far = (self.numbers * h * h / 2 for h in (nearest, farthest))
        least, most = -_larger(-near, -far, field), _larger(near, far, field)
        return field.exp(least.sum(axis=1)), field.exp(most.sum(axis=1))

    def widths(self, field: Field) -> Array:
        return 1 / field.sqrt(_larger(self.numbers, -self.numbers, field))

    def to_sympy(self, forms: list[Any], numbers: list[Any]) -> Any:
        import sympy

        return sympy.exp(sympy.Add(*(w / 2 * form**2 for w, form in zip(numbers, forms))), evaluate=False)


def _larger(first: Any, second: Any, field: Field) -> Array:
    return field.where(field.less(first, second), second, first)


def _vary(forms: Array) -> bool:
    return bool((forms[..., 1:] != 0).any(axis=-1).all())


def _echelon(term: Block, field: Field) -> Block:
    return triangular(term, field)[0][1]


def _remains(left: Any, given: Any, field: Field) -> bool:
    """Whether a weight is positive, and in rounded work not mostly cancelled."""
    return field.sign(left if field.exact else left - LEAST_REMAINDER * given) == 1


def _times_squares(term: Block, forms: Array, weights: Array, field: Field) -> Block:
    """One term times these squares, which join any that it has."""
    for own in (factor for factor in term.factors if isinstance(factor, Growing)):
        forms, weights = np.concatenate([own.forms, forms], axis=1), np.concatenate([own.numbers, weights], axis=1)
        term = term.without(own)
    return term.times_factor(Growing(forms, weights)) if weights.shape[1] else term


def _without_pair(term: Block, j: int, form: Array, weight: Array, field: Field) -> Block | None:
    """One term times ``exp(weight form^2 / 2)``, with one square for that and row ``j``, if the two are parallel."""
    row, lead = term.rows[:, j], 1 + int((term.rows[0, j, 1:] != 0).argmax())
    if row[0, lead] == 0 or form[0, lead] == 0:
        return None
    scale = form[:, lead] / row[:, lead]
    if (field.cancel(form[:, 1:], scale * row[:, 1:]) != 0).any():
        return None
    # The exponent is (up (row + gap)^2 - down row^2) / 2.
    up, down, gap = weight * scale * scale, term.weights[:, j], form[:, 0] / scale - row[:, 0]
    net, middle = field.cancel(up, down), row.copy()
    rest = replace(term, rows=np.delete(term.rows, j, 1), weights=np.delete(term.weights, j, 1))
    if net[0] == 0:
        middle[:, 0] += gap / 2
        return termwise(rest, replace(ones(1, term.dim, field), growth=(up * gap * middle)[:, None]), field)
    middle[:, 0] += up * gap / net
    constant = -up * down * gap * gap / net / 2
    if field.sign(net[0]) is None or not (field.exact or gap[0] == 0 or abs(net[0]) > LEAST_REMAINDER * up[0]):
        return None
    square = ones(1, term.dim, field)
    if not field.exact and abs(constant[0]) > LARGEST_BALANCED:  # It may be out of range without the square.
        square = replace(square, growth=field.zeros((1, 1, 1 + term.dim)))
    square = times_exponential(square, constant, field)
    if field.sign(net[0]) == 1:
        return termwise(rest, square.times_factor(Growing(middle[:, None], net[:, None])), field)
    return termwise(rest, replace(square, rows=middle[:, None], weights=-net[:, None]), field)
