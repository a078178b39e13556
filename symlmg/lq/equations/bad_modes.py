"""Naming the mode that makes a stationary problem unsolvable."""

import numpy as np

from symlmg.errors import IllPosedError
from symlmg.fields import FLOAT, Array, Field, exact_field
from symlmg.lq.conditions import stability_pivots

from .time_domains import DISCRETE, Time
from .units import balancing_units

#: A mode this close to the unit circle cannot be told from one on it.
MARGINAL = 1 - 32 * FLOAT.epsilon
#: Up to this size, exact arithmetic settles whether a matrix with such a mode is stable.
LARGEST_SETTLED = 20


class Unstabilisable(IllPosedError):
    eigenvalue: str

    def undetectable(self) -> IllPosedError:
        """The same, said of the filter whose dual this is."""
        return IllPosedError(
            f"The system is not detectable: no sensor sees its mode with eigenvalue {self.eigenvalue}. Add one to C."
        )


def spectral_radius(A: Array, time: Time = DISCRETE) -> float:
    """Below one if all modes decay, in either kind of time."""
    matrix = A.astype(float)
    return float(time.modes(matrix)[1].max()) if np.isfinite(matrix).all() else np.inf


def worst_mode(A: Array, time: Time = DISCRETE, size: float = 0) -> tuple[float, str]:
    """The largest modulus of an eigenvalue, and that eigenvalue as text."""
    eigenvalues, moduli = time.modes(A.astype(float), size)
    worst = eigenvalues[moduli.argmax()]
    return moduli.max(), f"{worst.real if abs(worst.imag) <= 1e-7 * abs(worst) else worst:.6g}"


def is_stable(A: Array, field: Field, time: Time = DISCRETE) -> bool:
    """Whether all modes of a matrix of numbers decay, as finely as the field can tell."""
    radius = spectral_radius(field.restore(A), time)
    # In continuous time, floats can hold a rate of decay that is far below the rounding of the eigenvalues.
    doubt = 1e-3 if field is not FLOAT else 1e-12 * time.continuous
    if abs(radius - 1) >= doubt or len(A) > LARGEST_SETTLED:
        return radius < MARGINAL
    margin = 32 * field.epsilon
    widened = A + np.diag(abs(np.diagonal(A))) * margin if time.continuous and margin else A * (field.one + margin)
    exact = exact_field()
    pivots = stability_pivots(exact.array(field.restore(widened)), time.continuous)
    return all(exact.result(pivot).evalf(30) > 0 for pivot in pivots)


def split_modes(A: Array, modulus: float, time: Time) -> tuple[Array, Array]:
    """Orthonormal axes for the modes of at least this modulus, and for all that is perpendicular to them."""
    from scipy.linalg import schur

    eigenvalues, moduli = time.modes(A)
    _, axes, count = schur(A, sort=lambda re, im: moduli[abs(eigenvalues - complex(re, im)).argmin()] >= modulus)
    return axes[:, :count], axes[:, count:]


def seen_states(A: Array, seen: Array) -> Array:
    """The mask of the states that can ever reach those in ``seen``, by the zeros of ``A``."""
    links = A != 0
    while ((grown := seen | links[seen].any(axis=0)) != seen).any():
        seen = grown
    return seen


def require_stabilisable(A: Array, B: Array, time: Time = DISCRETE) -> None:
    """A mode counts as out of reach only if it is so both in the given units and in balanced ones."""
    apart = ~seen_states(A.T, np.count_nonzero(B, axis=1) > 0)
    if apart.any():
        # Zeros settle this beyond the doubt that rounding leaves.
        _require_reached(A[np.ix_(apart, apart)], B[apart], time)
    try:
        _require_reached(A, B, time)
    except Unstabilisable:
        F = np.hstack([A, B])
        F = balancing_units(F, np.zeros((F.shape[1],) * 2)).dynamics(F)
        _require_reached(F[:, : len(A)], F[:, len(A) :], time)


def _require_reached(A: Array, B: Array, time: Time) -> None:
    """Peel off the states that the controls reach, block by block; what is left must be stable."""
    import scipy.linalg

    A, (scales, _) = scipy.linalg.matrix_balance(A, permute=False, separate=True)
    B = B / scales[:, None]
    B, size = B / np.maximum(np.linalg.norm(B, axis=0), 1e-300), 1.0
    rotated = 0.0
    while len(A):
        axes, strengths, _ = np.linalg.svd(B)
        reached = int((strengths > 8 * len(scales) * FLOAT.epsilon * size).sum())
        if not reached:
            modulus, eigenvalue = worst_mode(A, time, rotated)
            if modulus >= MARGINAL:
                error = Unstabilisable(
                    f"The system is not stabilisable: no control reaches its mode with eigenvalue {eigenvalue}. Add "
                    "an input that does, discount the cost, or write a constant state as drift."
                )
                error.eigenvalue = eigenvalue
                raise error
            return
        A, size = axes.T @ A @ axes, float(np.linalg.norm(A))
        rotated = max(rotated, size)
        A, B = A[reached:, reached:], A[reached:, :reached]
