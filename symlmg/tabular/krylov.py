"""BiCGSTAB with every vector updated in place. SciPy's spends a quarter of a grid's solve on temporaries."""

from collections.abc import Callable

import numpy as np
from scipy.linalg.blas import daxpy, ddot

from symlmg.fields import Array


def _dot(a: Array, b: Array) -> float:
    """From the same BLAS as ``daxpy``: NumPy's has threads of its own, which would compete."""
    return np.float64(ddot(a, b))


def bicgstab(apply: Callable[[Array, Array], None], right: Array, share: float, most: int) -> Array:
    """Solve ``A x = right`` until the residual's length falls to this ``share``, given ``apply(x, out)``.

    After a breakdown the iterate so far is returned, for the caller to restart from; after ``most`` iterations, NaN.
    """
    x, direction, image, bent = np.zeros((4, len(right)))
    residual, target = right.copy(), share**2 * _dot(right, right)

    def ends_with(length: float, move: Array, effect: Array) -> bool:
        """Take this half step, unless it has broken down. ``effect`` is ``A move``."""
        if not 0 < abs(length) < np.inf:
            return True
        daxpy(move, x, a=length)
        daxpy(effect, residual, a=-length)
        return _dot(residual, residual) <= target

    overlap = step = weight = 1.0
    for _ in range(most):
        previous, overlap = overlap, _dot(right, residual)
        daxpy(image, direction, a=-weight)
        direction *= overlap / previous * step / weight
        direction += residual
        apply(direction, image)
        step = overlap / _dot(right, image)
        if ends_with(step, direction, image):
            return x
        apply(residual, bent)
        weight = _dot(bent, residual) / _dot(bent, bent)
        if ends_with(weight, residual, bent):
            return x
    return x * np.nan
