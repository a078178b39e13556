"""The Gauss-Hermite rule for a standard normal, on any number of axes."""

import numpy as np

from symlmg.fields import Array


def hermite_rule(order: int, axes: int = 1) -> tuple[Array, Array]:
    """Nodes (order**axes, axes) and weights that sum to one. It is exact below degree ``2 order`` on each axis."""
    line, weights = np.polynomial.hermite_e.hermegauss(order)
    picks = np.indices((order,) * axes).reshape(axes, order**axes).T
    return line[picks], (weights / weights.sum())[picks].prod(axis=1)
