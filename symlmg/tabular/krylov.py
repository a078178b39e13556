"""BiCGSTAB with every vector updated in place. SciPy's spends as long on temporaries as a grid's product takes."""

from collections.abc import Callable

import numpy as np
from scipy.linalg.blas import daxpy, ddot

from ..fields import Array


def _dot(a: Array, b: Array) -> float:
    """From the same BLAS as ``daxpy``: NumPy's has threads of its own, which would compete."""
    return np.float64(ddot(a, b))


def bicgstab(apply: Callable[[Array, Array], None], right: Array, share: float, most: int) -> Array:
    """Solve ``A x = right`` until the residual's length falls to this ``share``, given ``apply(x, out)``.

    After a breakdown the iterate so far is returned, for the caller to restart from; after ``most`` iterations, NaN.
    """
    x, direction, image, bent = np.zeros((4, len(right)))
    residual, target = right.copy(), share**2 * _dot(right, right)
    overlap = step = weight = 1.0
    for _ in range(most):
        previous, overlap = overlap, _dot(right, residual)
        daxpy(image, direction, a=-weight)
        direction *= overlap / previous * step / weight
        direction += residual
        apply(direction, image)
        step = overlap / _dot(right, image)
        if not 0 < abs(step) < np.inf:
            return x
        daxpy(direction, x, a=step)
        daxpy(image, residual, a=-step)
        if _dot(residual, residual) <= target:
            return x
        apply(residual, bent)
        weight = _dot(bent, residual) / _dot(bent, bent)
        if not 0 < abs(weight) < np.inf:
            return x
        daxpy(residual, x, a=weight)
        daxpy(bent, residual, a=-weight)
        if _dot(residual, residual) <= target:
            return x
    return x * np.nan
