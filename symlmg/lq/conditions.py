"""The inequalities on symbols under which a formula holds.

Each is a product of polynomials with no division, so it is plainly true or false at any real values.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from symlmg.algebra.recipes import remaining_conditions
from symlmg.fields import Array, Field, Kind, choose_field, exact_field, kind_of, symbols_in
from symlmg.fields.linalg import definiteness
from symlmg.inputs.types import FieldChoice, Inequalities, Values
from symlmg.models.criteria import Criterion, Discounted
from symlmg.models.linear import LinearSystem

if TYPE_CHECKING:
    from symlmg.algebra.symbolic.assuming import Assuming
    from symlmg.algebra.symbolic.facts import Facts

Conditions = tuple[Any, ...]


def joined(*groups: Iterable[Any]) -> Conditions:
    """The distinct conditions, in order, without those that always hold."""
    return tuple(dict.fromkeys(condition for group in groups for condition in group if condition != True))  # noqa: E712


def knowing(field: Field | None) -> "Assuming":
    """An exact field as one that reasons about signs."""
    from symlmg.algebra.symbolic.assuming import Assuming

    return field if isinstance(field, Assuming) else Assuming()


def positive(quantities: Iterable[Any], field: Field | None = None) -> Conditions:
    """Inequalities that together say that these exact elements are all positive. ``false`` is one that cannot hold."""
    import sympy

    from symlmg.algebra.symbolic.root_arithmetic import over_and_under

    known, found = knowing(field), []
    signs: dict[Any, int | None] = {}
    for quantity in quantities:
        constant, *powers = exact_field().factors(quantity)
        sign, open_factors = int(sympy.sign(constant)), []
        for base, exponent in (_integer_power(power) for power in powers):
            if base not in signs:
                signs[base] = known.sign(known.element(base)) if base.has(sympy.Dummy) else known.facts.sign(base)
            if (own := signs[base]) is None:
                open_factors.append(base ** (2 - exponent % 2))
            else:
                sign *= own ** abs(exponent)
        if len(open_factors) == 1 and open_factors[0] in signs:
            signs[open_factors[0]] = sign
        product = sign * sympy.Mul(*open_factors)
        if (spelled := known.spelled(product)) != product:
            product = sympy.Mul(*over_and_under(spelled))
        found.append(sympy.Gt(_with_real_roots(product, known.facts), 0, evaluate=not product.free_symbols))
    return joined(found)


def is_convex(form: Array, field: Field) -> bool:
    """Whether an exact quadratic form is semidefinite for all values of its symbols."""
    sign, open_pivots = definiteness(form, field)
    diagonal = np.count_nonzero(form != 0) == np.count_nonzero(np.diagonal(form) != 0)
    # A pivot that can be zero may be divided by, unless the form is diagonal.
    return sign >= 0 and all(diagonal and knowing(field).facts.side(pivot) == 1 for pivot in open_pivots)


def nonzero(expr: Any, field: Field | None = None) -> Conditions:
    import sympy

    bases = (_integer_power(factor)[0] for factor in sympy.Mul.make_args(expr))
    bases = (-base if base.could_extract_minus_sign() else base for base in bases)
    facts = knowing(field).facts
    return joined(sympy.Ne(_with_real_roots(base, facts), 0) for base in bases if 0 in facts.signs(base))


def _integer_power(power: Any) -> tuple[Any, int]:
    return (power.base, int(power.exp)) if power.is_Pow and power.exp.is_Integer else (power, 1)


def _with_real_roots(expr: Any, facts: "Facts") -> Any:
    """Another condition keeps each radicand positive. Where that one fails, this one must still be true or false."""
    import sympy

    roots = (p for p in expr.atoms(sympy.Pow) if p.exp.is_Rational and p.exp.q == 2)
    open_roots = (root for root in roots if facts.side(root.base) != 1)
    return expr.xreplace({root: sympy.Abs(root.base, evaluate=False) ** root.exp for root in open_roots})


def model_conditions(system: LinearSystem, criterion: Criterion) -> Conditions:
    """What is checked when these are made from numbers: covariances, probabilities and the discount."""
    found = list(system.conditions)
    if kind_of(weights := getattr(system.noise, "weights", None)) == Kind.SYMBOLIC:
        found += [weight >= 0 for weight in np.asarray(weights) if kind_of(weight) == Kind.SYMBOLIC]
    if kind_of(discount := criterion.discount.item()) == Kind.SYMBOLIC:
        found += [discount >= 0, discount < 1 if isinstance(criterion, Discounted) else discount <= 1]
    return joined(found)


def components(matrix: Array) -> list[Array]:
    """The indices of the diagonal blocks that a permutation to block triangular form leaves."""
    from scipy.sparse.csgraph import connected_components

    count, labels = connected_components((matrix != 0).astype(bool), connection="strong")
    return [np.flatnonzero(labels == label) for label in range(count)]


def stability(matrix: Array, *, continuous: bool = False, discount: Any = 1, field: Field | None = None) -> Conditions:
    """Inequalities that hold just when all modes of an exact matrix decay, times the root of a ``discount``."""
    if discount == 1:
        return positive(stability_pivots(matrix, continuous), field)
    pivots = []
    for block in (matrix[np.ix_(part, part)] for part in components(matrix)):
        squared = block @ block * discount
        pivots += [1 - squared.item()] if len(block) == 1 else stability_pivots(squared, False)
    return positive(pivots, field)


def stability_pivots(matrix: Array, continuous: bool) -> list[Any]:
    """Quantities that are all positive just when an exact matrix is stable."""
    polynomials = [characteristic(matrix[np.ix_(part, part)]) for part in components(matrix)]
    return [pivot for p in polynomials for pivot in _routh_pivots(p if continuous else _on_half_plane(p))]


def _on_half_plane(coefficients: list[Any]) -> list[Any]:
    """The polynomial in ``s``, where ``z = (1 + s) / (1 - s)`` takes the left half plane to the unit disc."""
    n = len(coefficients) - 1
    polynomial = exact_field().zeros(n + 1)
    for k, coefficient in enumerate(coefficients):
        rising = np.array([math.comb(n - k, j) for j in range(n - k + 1)], dtype=object)
        falling = np.array([(-1) ** j * math.comb(k, j) for j in range(k + 1)], dtype=object)
        polynomial = polynomial + np.convolve(rising, falling) * np.array([coefficient], dtype=object)
    return list(polynomial)


def _routh_pivots(polynomial: list[Any]) -> list[Any]:
    field = exact_field()
    upper, lower = polynomial[::2], polynomial[1::2]
    pivots = [upper[0]]
    while lower:
        pivots.append(lower[0])
        if lower[0] == 0:
            break
        ratio = upper[0] / lower[0]
        upper, lower = lower, [a - ratio * b for a, b in zip(upper[1:], [*lower[1:], field.zero])]
    return pivots


def characteristic(matrix: Array) -> list[Any]:
    """The coefficients of ``det(z I - matrix)`` from the highest power down, by Faddeev and LeVerrier."""
    field = exact_field()
    coefficients, adjugate = [field.one], field.eye(len(matrix))
    for k in range(1, len(matrix) + 1):
        adjugate = matrix @ adjugate
        coefficients.append(-np.trace(adjugate) / k)
        adjugate[np.diag_indices(len(matrix))] += np.array(coefficients[-1:], dtype=object)
    return coefficients


def determinant(matrix: Array) -> Any:
    """Of an exact matrix."""
    work, product = matrix.copy(), exact_field().one
    for i in range(len(work)):
        if not len(rows := i + np.flatnonzero(work[i:, i] != 0)):
            return exact_field().zero
        work[[i, rows[0]]] = work[[rows[0], i]]
        product *= work[i, i] if rows[0] == i else -work[i, i]
        work[rows[1:], i:] -= work[rows[1:], i : i + 1] / work[i, i] * work[i, i:]
    return product


def field_for(choice: FieldChoice, stated: Conditions, *inputs: Any) -> Field:
    """The field for these ``inputs``. An exact one knows the ``stated`` inequalities, and gives short results."""
    field = choose_field(*inputs, field=choice)
    if not field.exact:
        return field
    from symlmg.algebra.symbolic.assuming import assuming

    return assuming(field, stated, *inputs)


def read_assumed(assume: Inequalities, *inputs: Any) -> Conditions:
    """The inequalities that a user states on the symbols of these ``inputs``."""
    if assume is None:
        return ()
    from symlmg.algebra.symbolic.facts import read_inequalities

    return read_inequalities(assume, symbols_in(*inputs))


def remaining(stated: Conditions, values: Values, *inputs: Any) -> Conditions:
    """What is left to assume of these ``inputs`` once ``values`` are in them. Values that break one are refused."""
    left = remaining_conditions(stated, values)
    return left if symbols_in(*inputs) else ()


def stated_by(field: Field) -> Conditions:
    return knowing(field).facts.inequalities if field.exact else ()


def still_open(conditions: Conditions, field: Field) -> Conditions:
    """The inequalities that the field assumes, and then those conditions which they do not imply, made short."""
    if not field.exact:
        return conditions
    return knowing(field).still_open(conditions)
