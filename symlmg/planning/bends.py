"""Where the searches of ``plan`` start.

A linear-quadratic stand-in, which keeps the polynomial costs and pulls towards the wells, gives a direct route and
the natural ways of bending it.
"""

import numpy as np

from ..algebra.bounds import heights, whitened
from ..algebra.gausspoly import GaussPoly
from ..algebra.terms import derivatives
from ..fields import FLOAT, Array
from ..lq.recursion import Stages, backward


class Route:
    """The stand-in's optimum, for costs at each time, and ``[drift, A, B]`` and ``R`` at each step.

    Attributes
    ----------
    gains : on ``[1, x - x0]``
    curvatures : of the stand-in, in each step's control
    bends : matrices that turn standard normal vectors into kicks, which move the state by about one width of the terms
    spreads : the covariance of the state under those kicks, at each time
    """

    def __init__(self, costs: list[GaussPoly], matrices: Array, R: Array, discount: float, x0: Array) -> None:
        (steps, m, _), n = R.shape, len(x0)
        A, B = matrices[:, :, 1 : 1 + n], matrices[:, :, 1 + n :]
        forms = {cost: _stand_in(cost, x0) for cost in set(costs)}
        F, H = np.zeros((steps, 1 + n, 1 + n + m)), np.zeros((steps, 1 + n + m, 1 + n + m))
        F[:, 0, 0], F[:, 1:] = 1, matrices
        F[:, 1:, 0] += A @ x0 - x0
        H[:, : 1 + n, : 1 + n], H[:, 1 + n :, 1 + n :] = [forms[cost] for cost in costs[:-1]], R
        stages = Stages(F, H, np.zeros((1, n, n)), np.array(discount))
        self.gains, values, _ = backward(stages, forms[costs[-1]], steps, FLOAT)
        self.curvatures = R + discount * B.mT @ values[1:, 1:, 1:] @ B

        bends = np.linalg.cholesky(np.linalg.inv(self.curvatures))
        covs = np.zeros((steps + 1, n, n))
        for t, (closed, kick) in enumerate(zip(A - B @ self.gains[:, :, 1:], B @ bends)):
            covs[t + 1] = closed @ covs[t] @ closed.T + kick @ kick.T
        reach = _typical_reach(costs, covs)
        self.bends, self.spreads = bends / np.sqrt(reach), covs / reach

    def kicks(self, sizes: Array, rng: np.random.Generator) -> Array:
        """For each size, in widths of the terms, a random change of the controls (steps, m)."""
        normal = rng.standard_normal((len(sizes), *self.bends.shape[:2], 1))
        return sizes[:, None, None] * (self.bends @ normal)[..., 0]


def _stand_in(cost: GaussPoly, x0: Array) -> Array:
    """A convex form in ``[1, x - x0]``: the smooth terms' expansion, and a spring to each well."""
    form = np.zeros((1 + len(x0),) * 2)
    for block in cost.blocks(FLOAT):
        if block.rank:
            rows = whitened(block)
            rows[..., 0] += rows[..., 1:] @ x0
            depths = np.where(block.basis.degree == 0, np.maximum(-block.coefficients[:, 0], 0), 0)
            form += np.einsum("j,jab,jac->bc", depths, rows, rows)
        else:
            _, gradient, hessian = (part.sum(axis=(0, 1)) for part in derivatives(block, x0[None], 2, FLOAT))
            curvatures, axes = np.linalg.eigh(hessian)
            form[1:, 1:] += (axes * np.maximum(curvatures, 0)) @ axes.T
            form[0, 1:] += gradient
            form[1:, 0] += gradient
    return form


def _typical_reach(costs: list[GaussPoly], covs: Array) -> float:
    """The median, over the Gaussian terms, of the state's largest variance in units of the term's own."""
    reaches = [np.ones(0)]
    for block in (block for cost in dict.fromkeys(costs) for block in cost.blocks(FLOAT) if block.rank):
        slopes = whitened(block)[heights(block)[0] > 0, :, 1:]
        reaches.append(np.tensordot(slopes.mT @ slopes, covs, ([1, 2], [1, 2])).max(axis=1) / block.rank)
    reach = np.concatenate(reaches)
    return float(np.median(reach[reach > 0])) if (reach > 0).any() else 1.0
