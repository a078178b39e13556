"""The basic costs: bumps, quadratics and coordinates."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from symlmg.errors import InputError
from symlmg.fields import Array, Field, Kind, exact_field, kind_of, symbols_in
from symlmg.fields.linalg import definiteness, eliminate, symmetrised
from symlmg.inputs.any_size import in_any_size
from symlmg.inputs.matrices import read_covariance, read_symmetric
from symlmg.inputs.reading import read_array, read_count, read_vector
from symlmg.inputs.types import Numbers, Shaped
from symlmg.libraries import is_ratio

from .cancellation import LARGEST_LOSS
from .canonical import tidy
from .gausspoly import GaussPoly
from .polynomials import basis_of, full_basis
from .recipes import Recipe
from .step import block_diagonal, check_finite
from .terms import MOST_DIMENSIONS, Blocks, centred, term

#: Up to this size, squares are completed exactly, so that a direction that costs nothing gets no rounding error.
MOST_EXACT_SQUARES = 24

#: Which coordinates a function looks at.
Axes = Sequence[int] | Shaped | int | slice | None


@in_any_size
def gaussian(center: Numbers, *, cov: Numbers, on: Axes = None, dim: int | None = None) -> GaussPoly:
    """The bump ``exp(-(x - center)' cov^-1 (x - center) / 2)``, whose peak is one.

    Parameters
    ----------
    center : (k,) array
    cov : (k, k) array, or (k,) variances, or one variance for all directions
    on, dim : which ``k`` of ``dim`` coordinates the bump looks at; by default, all of ``k``

    Examples
    --------
    >>> import symlmg as sl
    >>> sl.gaussian([2, 0], cov=0.25, on=[0, 1], dim=4)
    exp(-2.0*x1**2 - 2.0*(x0 - 2.0)**2)
    """
    center = read_vector(center, "center")
    axes, dim = read_axes(on, dim, len(center))
    cov = read_array(cov, "cov")
    if cov.size == 1 or cov.shape == center.shape:
        cov = np.diag(np.broadcast_to(cov.ravel(), center.shape))
    cov = read_covariance(cov, "cov", len(center), definite=True)
    conditions: tuple[Any, ...] = ()
    if kind_of(cov) == Kind.SYMBOLIC:
        exact = exact_field()
        conditions = tuple(exact.to_sympy(pivot) > 0 for pivot in definiteness(exact.array(cov), exact)[1])
    return GaussPoly(Recipe(partial(_bump, axes=axes, dim=dim), dim, (), (center, cov), conditions))


@in_any_size
def quadratic(Q: Numbers, *, center: Numbers | None = None, on: Axes = None, dim: int | None = None) -> GaussPoly:
    """The function ``(x - center)' Q (x - center) / 2``.

    Parameters
    ----------
    Q : (k, k) symmetric array, of any rank and sign
    center : (k,) array; by default, zero
    on, dim : which ``k`` of ``dim`` coordinates it looks at; by default, all of ``k``

    Examples
    --------
    >>> import symlmg as sl
    >>> sl.quadratic([[2, 0], [0, 4]], center=[1, 0])
    2.0*x1**2 + (x0 - 1)**2
    """
    Q = read_symmetric(Q, "Q")
    center = np.zeros(len(Q), dtype=int) if center is None else read_vector(center, "center", len(Q))
    axes, dim = read_axes(on, dim, len(Q))
    return GaussPoly(Recipe(partial(_bowl, axes=axes, dim=dim), dim, (), (center, Q)))


def coordinates(dim: int) -> tuple[GaussPoly, ...]:
    """The ``dim`` functions ``x0, x1, ...``, from which to build any polynomial.

    >>> import symlmg as sl
    >>> x, v = sl.coordinates(2)
    >>> x**4 + x * v
    x0**4 + x0*x1
    """
    if symbols_in(dim):
        raise InputError(f"dim is {dim}; for a symbolic size, write a.T * x for a coordinate in GaussPoly.from_sympy.")
    dim = read_count(dim, "dim", least=1, most=MOST_DIMENSIONS)
    return tuple(GaussPoly(Recipe(partial(_coordinate, axis=axis, dim=dim), dim)) for axis in range(dim))


def read_axes(on: Axes, dim: int | None, size: int) -> tuple[tuple[int, ...], int]:
    if on is not None and dim is None:
        raise InputError("on is given without dim; say how many coordinates the state has.")
    dim = read_count(size if dim is None else dim, "dim", least=1, most=MOST_DIMENSIONS)
    if on is None and dim != size:
        raise InputError(f"dim is {dim} but there are {size} coordinates; say which they are with on=[...].")
    axes = range(dim) if on is None else range(dim)[on] if isinstance(on, slice) else read_vector(on, "on").tolist()
    chosen = tuple(read_count(axis, "An entry of on") for axis in axes)
    if len(chosen) != size or len(set(chosen)) != size or max(chosen) >= dim:
        raise InputError(f"on is {list(chosen)}; give {size} different coordinates from 0 to {dim - 1}.")
    return chosen, dim


def _forms(field: Field, center: Array, axes: tuple[int, ...], dim: int) -> Array:
    forms = field.zeros((len(axes), 1 + dim))
    forms[:, [0, *(1 + axis for axis in axes)]] = centred(field.array(center), field)
    return forms


def _bump(field: Field, center: Array, cov: Array, *, axes: tuple[int, ...], dim: int) -> Blocks:
    with np.errstate(all="ignore"):
        variances, _, rows = eliminate(field.array(cov), _forms(field, center, axes, dim))
        block = term(dim, field, rows=rows, weights=1 / variances)
    check_finite(block)
    return (block,)


def _bowl(field: Field, center: Array, Q: Array, *, axes: tuple[int, ...], dim: int) -> Blocks:
    features, form = _forms(field, center, axes, dim), field.array(Q)
    if _has_valleys(Q):
        work = exact_field() if field.exact or len(Q) <= MOST_EXACT_SQUARES else field
        rows, form = (field.array(work.restore(part)) for part in _squares(work.array(Q), work))
        features = rows @ features
    return quadratic_terms(field, features, block_diagonal(field.zeros((1, 1)), form, field))


def _has_valleys(Q: Array) -> bool:
    """Whether the monomials of ``x' Q x`` may nearly cancel along some direction, as those of ``(x0 - x1)^2`` do."""
    used = np.flatnonzero(Q.diagonal() != 0)
    if np.count_nonzero(Q != 0) == len(used) or len(used) < 2:
        return False
    try:
        form = Q[np.ix_(used, used)].astype(float)
    except (TypeError, OverflowError):  # Symbols, or numbers past the range of floats.
        return True
    with np.errstate(all="ignore"):
        scale = np.sqrt(abs(form.diagonal()))
        form = form / scale / scale[:, None]
    return bool(np.isfinite(form).all() and abs(np.linalg.eigvalsh(form)).min() < 1 / LARGEST_LOSS)


def _squares(Q: Array, field: Field) -> tuple[Array, Array]:
    """``rows`` and ``form`` with ``Q = rows' form rows``: every square that can safely be completed is."""
    rows, form, left = field.eye(len(Q)), Q.copy(), list(range(len(Q)))
    while (pivot := next((i for i in left if _is_safe_pivot(form, i)), None)) is not None:
        left.remove(pivot)
        rows[pivot, left] = form[pivot, left] / form[pivot, pivot : pivot + 1]
        rest = np.ix_(left, left)
        form[rest] = symmetrised(form[rest] - np.outer(form[pivot, left], rows[pivot, left]))
        form[pivot, left] = form[left, pivot] = field.zero
    return rows, form


def _is_safe_pivot(form: Array, i: int) -> bool:
    """Whether completing this square divides by no symbol, and leaves no entry much larger than it was."""
    if form[i, i] == 0:
        return False
    shares = form[i] / form[i, i : i + 1]
    if any(is_ratio(share) for share in shares):
        return False
    if is_ratio(form[i, i]):
        return True
    pairs = zip(shares * form[i], form.diagonal())
    return all(not taken or (not is_ratio(own) and abs(taken) <= 4 * abs(own)) for taken, own in pairs)


def quadratic_terms(field: Field, features: Array, form: Array) -> Blocks:
    """``Z' form Z / 2``, where ``Z`` is one followed by the affine ``features``."""
    i, j = np.triu_indices(len(form))
    coefficients = np.where(i == j, form[i, j] / 2, form[i, j])
    basis = full_basis(len(features), 2)
    return tuple(tidy(term(features.shape[1] - 1, field, basis, features=features, coefficients=coefficients)))


def quadratic_function(form: Array, center: Array) -> GaussPoly:
    """``X' form X / 2`` for ``X = [1, x - center]``, from arrays that need no checking."""
    return GaussPoly(Recipe(_centred_form, len(center), (), (form, center)))


def _centred_form(field: Field, form: Array, center: Array) -> Blocks:
    return quadratic_terms(field, centred(field.array(center), field), field.array(form))


def _coordinate(field: Field, *, axis: int, dim: int) -> Blocks:
    return (term(dim, field, basis_of(1, [(0,)]), features=field.eye(1 + dim)[None, 1 + axis]),)
