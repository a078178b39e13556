"""Naming the mode that makes a stationary problem unsolvable."""

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import FLOAT, Array, Field, exact_field
from symlmg.lq.conditions import components, routh_pivots

from .units import balancing_units

#: A mode this close to the unit circle cannot be told from one on it.
MARGINAL = 1 - 32 * FLOAT.epsilon
#: Up to this size, exact arithmetic settles whether a matrix with such a mode is stable.
LARGEST_SETTLED = 20


class Unstabilisable(IllPosedError):
    eigenvalue: str


def spectral_radius(A: Array) -> float:
    matrix = A.astype(float)
    return float(abs(np.linalg.eigvals(matrix)).max()) if np.isfinite(matrix).all() else np.inf


def worst_mode(A: Array) -> tuple[float, str]:
    """The largest modulus of an eigenvalue, and that eigenvalue as text."""
    eigenvalues = np.linalg.eigvals(A.astype(float))
    worst = eigenvalues[abs(eigenvalues).argmax()]
    return abs(worst), f"{worst.real if abs(worst.imag) < 1e-7 * abs(worst) else worst:.6g}"


def is_stable(A: Array, field: Field) -> bool:
    """Whether all modes of a matrix of numbers lie inside the unit circle, as finely as the field can tell."""
    radius = spectral_radius(field.restore(A))
    if field is FLOAT or abs(radius - 1) > 1e-3 or len(A) > LARGEST_SETTLED:
        return radius < MARGINAL
    exact = exact_field()
    widened = exact.array(field.restore(A)) * exact.array(field.restore(np.array(field.one + 32 * field.epsilon)))
    pivots = (pivot for part in components(widened) for pivot in routh_pivots(widened[np.ix_(part, part)]))
    return all(exact.result(pivot).evalf(30) > 0 for pivot in pivots)


def seen_states(A: Array, seen: Array) -> Array:
    """The mask of the states that can ever reach those in ``seen``, by the zeros of ``A``."""
    links = A != 0
    while ((grown := seen | links[seen].any(axis=0)) != seen).any():
        seen = grown
    return seen


def require_stabilisable(A: Array, B: Array) -> None:
    """A mode counts as out of reach only if it is so both in the given units and in balanced ones."""
    apart = ~seen_states(A.T, np.count_nonzero(B, axis=1) > 0)
    if apart.any():
        # Zeros settle this beyond the doubt that rounding leaves.
        _require_reached(A[np.ix_(apart, apart)], B[apart])
    try:
        _require_reached(A, B)
    except Unstabilisable:
        F = np.hstack([A, B])
        F = balancing_units(F, np.zeros((F.shape[1],) * 2)).dynamics(F)
        _require_reached(*np.hsplit(F, [len(A)]))


def _require_reached(A: Array, B: Array) -> None:
    """Peel off the states that the controls reach, block by block; what is left must be stable."""
    import scipy.linalg

    A, (scales, _) = scipy.linalg.matrix_balance(A, permute=False, separate=True)
    B = B / scales[:, None]
    B, size = B / np.maximum(np.linalg.norm(B, axis=0), 1e-300), 1.0
    while len(A):
        axes, strengths, _ = np.linalg.svd(B)
        reached = int((strengths > 8 * len(scales) * FLOAT.epsilon * size).sum())
        if not reached:
            modulus, eigenvalue = worst_mode(A)
            if modulus >= MARGINAL:
                error = Unstabilisable(
                    f"The system is not stabilisable: no control reaches its mode with eigenvalue {eigenvalue}. Add "
                    "an input that does, discount the cost, or write a constant state as drift."
                )
                error.eigenvalue = eigenvalue
                raise error
            return
        A, size = axes.T @ A @ axes, float(np.linalg.norm(A))
        A, B = A[reached:, reached:], A[reached:, :reached]
