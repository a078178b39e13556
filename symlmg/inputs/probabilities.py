"""Rows of probabilities, and a finite system's transitions."""

from typing import Any

import numpy as np
from scipy import sparse

from symlmg.errors import InputError
from symlmg.fields import FLOAT, Array, Kind, exact_field, kind_of
from symlmg.fields.symbols import require_numbers

from .matrices import ROUNDING
from .reading import read_array


def _check_distributions(sums: Array, least: Any, name: str, *, may_be_empty: bool = False) -> None:
    """Refuse rows, whose ``sums`` are given, that are not probabilities."""
    if kind_of(sums) == Kind.SYMBOLIC:
        wrong = exact_field().array(sums) != 1
    else:
        wrong = ~(abs(FLOAT.array(sums) - 1) <= ROUNDING)
    if may_be_empty:
        wrong = wrong & (sums != 0)
    if wrong.any():
        index = np.argwhere(wrong)[0].tolist()
        raise InputError(f"Row {index} of {name} sums to {sums[tuple(index)]}; each row must sum to one.")
    if least < -(ROUNDING**2):
        raise InputError(f"{name} holds the negative probability {least}; correct it.")


def read_distributions(value: Any, name: str, *, may_be_empty: bool = False) -> Array:
    """An array whose last axis holds probabilities. Rounding in floats is normalised away."""
    array = read_array(value, name)
    if not array.ndim or not array.size:
        raise InputError(f"{name} has shape {array.shape}; give rows of probabilities.")
    numbers = array if array.dtype != object else [p for p in array.flat if not getattr(p, "free_symbols", None)]
    sums = np.asarray(array.sum(axis=-1))
    _check_distributions(sums, np.min(numbers, initial=0), name, may_be_empty=may_be_empty)
    if array.dtype == float and (abs(sums - 1).max() > 1e-14 or array.min() < 0):
        array = np.maximum(array, 0) / np.where(sums, sums, 1)[..., None]
    return array


def read_transitions(given: Any) -> Array | tuple[sparse.csr_array, ...]:
    P = [given] if sparse.issparse(given) else given
    if isinstance(P, list | tuple) and any(map(sparse.issparse, P)):
        P = tuple(_read_sparse(matrix, f"P[{action}]") for action, matrix in enumerate(P))
        shapes = {matrix.shape for matrix in P}
    else:
        P = read_distributions(_in_order(read_array(P, "P", copy=False)), "P", may_be_empty=True)
        P = P[None] if P.ndim == 2 else P
        shapes = {P.shape[1:]}
    if len(shapes) > 1 or len(shape := next(iter(shapes))) != 2 or shape[0] != shape[1]:
        raise InputError(f"P holds matrices of shape {sorted(shapes)}; give a square P[action][state, next].")
    return P


def _in_order(P: Array) -> Array:
    """Refuse an array that has the shape of another library's order."""
    if P.ndim == 3 and P.shape[1] != P.shape[2] and P.shape[0] in P.shape[1:]:
        order, remedy = ("state, action, next", "swapaxes(0, 1)")
        if P.shape[0] == P.shape[1]:
            order, remedy = "state, next, action", "transpose(2, 0, 1)"
        raise InputError(
            f"P has shape {P.shape}; give a square P[action][state, next]. If this is P[{order}], give P.{remedy}."
        )
    return P


def _read_sparse(matrix: Any, name: str) -> Any:
    if not sparse.issparse(matrix):
        matrix = read_array(matrix, name)
        require_numbers("A list of sparse matrices", matrix)
    if matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise InputError(f"{name} is not a real matrix; give a square P[action][state, next].")
    matrix = sparse.csr_array(matrix.astype(float), copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    sums = matrix.sum(axis=1)
    _check_distributions(sums, matrix.data.min(initial=0), name, may_be_empty=True)
    matrix.data = np.maximum(matrix.data, 0) / np.repeat(np.where(sums, sums, 1), np.diff(matrix.indptr))
    matrix.eliminate_zeros()
    return matrix
