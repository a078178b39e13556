"""Naming the mode that makes a stationary problem unsolvable."""

import numpy as np

from ..errors import IllPosedError
from ..fields import FLOAT, Array

#: A mode this close to the unit circle cannot be told from one on it.
MARGINAL = 1 - 32 * FLOAT.epsilon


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


def require_stabilisable(A: Array, B: Array) -> None:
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
