"""Where the searches of ``plan`` start.

A linear-quadratic stand-in, which keeps the polynomial costs and pulls towards the wells, gives a direct route and
the natural ways of bending it.
"""

from collections.abc import Iterator

import numpy as np

from symlmg.algebra.gausspoly import GaussPoly
from symlmg.algebra.numeric.bounds import heights, whitened
from symlmg.algebra.terms import Block, Factor, derivatives
from symlmg.fields import FLOAT, Array
from symlmg.fields.covariances import propagated
from symlmg.inputs.matrices import float_definiteness
from symlmg.lq.regulators.lq_stages import Stages
from symlmg.lq.regulators.recursion import backward

from .beliefs import BeliefProblem

#: A bump is out of reach if the direct route misses it by this many widths more than twice the route's length.
REMOTE = 30
SLIGHT_EFFORT = 1e-2
#: An edge, however sharp, counts as at least this share of the route's length across it.
LEAST_WIDTH = 0.1


class Route:
    """The stand-in's optimum, for costs at each time, and ``[drift, A, B]`` and ``R`` at each step.

    Attributes
    ----------
    is_the_problem : whether the costs are convex and quadratic, so that there is one minimum
    gains : on ``[1, x - x0]``
    curvatures : of the stand-in, in each step's control
    bends : matrices that turn standard normal vectors into kicks, which move the state by about one width of the terms
    spreads : the covariance of the state under those kicks, at each time
    """

    def __init__(self, problem: BeliefProblem) -> None:
        (steps, n, m), costs, x0, discount = problem.sizes, problem.costs, problem.x0, problem.discount
        A, B, R, matrices = problem.A, problem.B, problem.R, problem.matrices
        forms = {cost: _stand_in(cost, x0) for cost in problem.times}
        R = definite(R, B, np.array([form[1:, 1:] for form in forms.values()]))
        self.is_the_problem = all(map(_is_convex_quadratic, forms))
        F, H = np.zeros((steps, 1 + n, 1 + n + m)), np.zeros((steps, 1 + n + m, 1 + n + m))
        F[:, 0, 0], F[:, 1:] = 1, matrices
        F[:, 1:, 0] += A @ x0 - x0
        H[:, : 1 + n, : 1 + n], H[:, 1 + n :, 1 + n :] = [forms[cost] for cost in costs[:-1]], R
        stages = Stages(F, H, np.zeros((1, n, n)), np.array(discount))
        self.gains, values = backward(stages, forms[costs[-1]], steps, FLOAT)[:2]
        self.curvatures = R + discount * B.mT @ values[1:, 1:, 1:] @ B

        bends = _unit_kicks(self.curvatures, R)
        path, covs = np.zeros((steps + 1, 1 + n)), np.zeros((steps + 1, n, n))
        path[:, 0] = 1
        loops = F[:, 1:, : 1 + n] - B @ self.gains
        for t, (closed, kick) in enumerate(zip(loops[:, :, 1:], B @ bends)):
            path[t + 1, 1:] = loops[t] @ path[t]
            covs[t + 1] = propagated(closed, covs[t], kick @ kick.T)
        path[:, 1:] += x0
        reach = _typical_reach(problem, path, covs, bends)
        self.bends, self.spreads = bends / np.sqrt(reach), covs / reach

    def kicks(self, sizes: Array, rng: np.random.Generator) -> Array:
        """For each size, in widths of the terms, a random change of the controls (steps, m)."""
        normal = rng.standard_normal((len(sizes), *self.bends.shape[:2], 1))
        return sizes[:, None, None] * (self.bends @ normal)[..., 0]


def definite(R: Array, B: Array, hessians: Array) -> Array:
    """A stand-in for a singular ``R``, in which each control also costs a little of what it moves."""
    if float_definiteness(R) > 0:
        return R
    effects = np.einsum("tam,a,tam->m", B, np.diagonal(hessians, axis1=1, axis2=2).max(axis=0), B) / len(B)
    sizes = effects + np.diagonal(R, axis1=1, axis2=2).max(axis=0)
    return R + SLIGHT_EFFORT * np.diag(np.where(sizes > 0, sizes, 1))


def _unit_kicks(curvatures: Array, R: Array) -> Array:
    """Roots of the inverse curvatures. Controls go by their influence, so that their given order changes no start."""
    influence = np.log(np.diagonal(curvatures, axis1=1, axis2=2) / np.diagonal(R, axis1=1, axis2=2)).mean(axis=0)
    order = np.argsort(influence.round(6), kind="stable")
    return np.linalg.cholesky(np.linalg.inv(curvatures[:, order][:, :, order]))[:, np.argsort(order)]


def _scales(hessians: Array) -> Array:
    """The size of each entry, in units that make the diagonal one."""
    sizes = np.sqrt(abs(np.diagonal(hessians, axis1=-2, axis2=-1)))
    sizes = np.where(sizes > 0, sizes, 1)
    return sizes[..., None] * sizes[..., None, :]


def convex_part(hessians: Array) -> Array:
    """Without the directions of negative curvature."""
    scales = _scales(hessians)
    curvatures, axes = np.linalg.eigh(hessians / scales)
    return (axes * np.maximum(curvatures, 0)[..., None, :]) @ axes.mT * scales


def _stand_in(cost: GaussPoly, x0: Array) -> Array:
    """A convex form in ``[1, x - x0]``: the smooth terms' expansion, and a spring to each well."""
    form = np.zeros((1 + len(x0),) * 2)
    for block in cost.blocks(FLOAT):
        if block.rank:
            rows = whitened(block)
            rows[..., 0] += rows[..., 1:] @ x0
            depths = np.where(block.basis.degree == 0, np.maximum(-block.coefficients[:, 0], 0), 0)
            form += np.einsum("j,jab,jac->bc", depths, rows, rows)
        elif block.is_plain:
            _, gradient, hessian = (part.sum(axis=(0, 1)) for part in derivatives(block, x0[None], 2, FLOAT))
            form[1:, 1:] += convex_part(hessian)
            form[0, 1:] += gradient
            form[1:, 0] += gradient
    return form


def _is_convex_quadratic(cost: GaussPoly) -> bool:
    blocks = cost.blocks(FLOAT)
    if not all(block.is_polynomial and block.basis.degree <= 2 for block in blocks):
        return False
    origin = np.zeros((1, cost.dim))
    hessian = sum((derivatives(block, origin, 2, FLOAT)[2].sum(axis=(0, 1)) for block in blocks), origin.T @ origin)
    return bool((abs(convex_part(hessian) - hessian) <= 1e-12 * _scales(hessian)).all())


def _typical_reach(problem: BeliefProblem, path: Array, covs: Array, bends: Array) -> float:
    """The variance that kicks give, in units of the problem's own widths.

    Those of any Gaussians, waves and gates serve, or else those of the other terms, or else of the limits.
    """
    blocks = [(block, times) for cost, times in problem.times.items() for block in cost.blocks(FLOAT)]

    def choices() -> Iterator[list[Array]]:
        gaussians = [_gaussian_reaches(block, path, covs) for block, _ in blocks if block.rank]
        yield gaussians + [_factor_reaches(factor, path, covs) for block, _ in blocks for factor in block.factors]
        yield [_polynomial_reaches(block, covs[times]) for block, times in blocks if block.basis.degree > 2]
        if problem.limits is not None:
            yield [(bends * bends).sum(axis=2).max(axis=0) / np.ptp(problem.limits / 4, axis=0) ** 2]

    for reaches in choices():
        found = np.concatenate([np.ones(0), *reaches])
        if len(found := found[(found > 0) & (found < np.inf)]):
            return float(np.median(found))
    return 1.0


def _gaussian_reaches(block: Block, path: Array, covs: Array) -> Array:
    """The state's largest variance in units of each term's own, leaving out bumps that no bend comes near."""
    rows = whitened(block)
    residuals = rows @ path[:: 1 + len(path) // 64].T
    distances, travels = (
        np.linalg.norm(residuals, axis=1).min(axis=1),
        np.linalg.norm(np.ptp(residuals, axis=2), axis=1),
    )
    remote = (distances > REMOTE + 2 * travels) & (block.coefficients[:, 0] > 0) & (block.basis.degree == 0)
    slopes = rows[(heights(block)[0] > 0) & ~remote, :, 1:]
    return np.tensordot(slopes.mT @ slopes, covs, ([1, 2], [1, 2])).max(axis=1) / block.rank


def _factor_reaches(factor: Factor, path: Array, covs: Array) -> Array:
    slopes = factor.forms[..., 1:]
    travel = np.linalg.norm(slopes, axis=-1) * np.linalg.norm(np.ptp(path[:, 1:] * slopes.any(axis=(0, 1)), axis=0))
    widths = np.maximum(factor.widths(FLOAT), LEAST_WIDTH * travel)
    return (np.einsum("jka,tab,jkb->tjk", slopes, covs, slopes).max(axis=0) / widths**2).ravel()


def _polynomial_reaches(block: Block, covs: Array) -> Array:
    """For each monomial above degree two, the width is that at which it costs as much as the kicks do."""
    slopes = block.features[..., 1:]
    deviations = np.sqrt(abs(np.einsum("jfa,tab,jfb->tjf", slopes, covs, slopes)).max(axis=0))
    reaches = [
        (2 * abs(coefficients) * deviations[:, list(monomial)].prod(axis=1)) ** (2 / (len(monomial) - 2))
        for monomial, coefficients in zip(block.basis.monomials, block.coefficients.T)
        if len(monomial) > 2
    ]
    return np.ravel(reaches)
