"""Costs with waves, walls and growth, each beside a plain NumPy formula, and quadrature that knows their edges."""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.special
import sympy

import symlmg as sl

A, B = sympy.symbols("a b", real=True)
TURN = np.array([[0.8, -0.6], [0.6, 0.8]])
NODES, WEIGHTS = np.polynomial.legendre.leggauss(12)


def _rule(breaks):
    half = np.diff(breaks)[..., None] / 2
    nodes = breaks[..., :-1, None] + half * (1 + NODES)
    return nodes.reshape(*breaks.shape[:-1], -1), (half * WEIGHTS).reshape(*breaks.shape[:-1], -1)


class Case(NamedTuple):
    """One step from ``x`` to ``x + u`` in the plane, with a standard normal passive policy."""

    cost: object
    formula: object
    #: Rows ``(p, q, r)`` for the lines ``p a + q b = r``.
    lines: list

    def energy(self, x, u):
        return (u * u).sum(axis=-1) / 2 + self.formula(*np.moveaxis(x + u, -1, 0))

    def answers(self, x, panels=37):
        """The least energy at any node, the mean, the covariance and the log of the normaliser."""
        lines = np.reshape(self.lines, (-1, 3)).astype(float)
        normals, levels = lines[:, :2] @ TURN, lines[:, 2] - lines[:, :2] @ x
        pairs = [list(pair) for pair in itertools.combinations(range(len(lines)), 2)]
        meetings = [np.linalg.solve(normals[p], levels[p])[0] for p in pairs if abs(np.linalg.det(normals[p])) > 1e-13]
        even = np.linspace(-10, 10, panels)
        outer, outer_weights = _rule(np.unique(np.clip([*even, *meetings], -10, 10)))
        crossings = ((levels - outer[:, None] * normals[:, 0]) / normals[:, 1]).clip(-10, 10)
        inner, inner_weights = _rule(np.sort(np.hstack([crossings, np.tile(even, (len(outer), 1))])))
        u = np.stack(np.broadcast_arrays(outer[:, None], inner), axis=-1).reshape(-1, 2) @ TURN.T
        weights = (outer_weights[:, None] * inner_weights).ravel()
        u, weights = u[weights > 1e-24], weights[weights > 1e-24]
        energies = self.energy(x, u)
        log = scipy.special.logsumexp(-energies, b=weights)
        masses = np.exp(-energies - log) * weights
        return energies.min(), masses @ u, np.cov(u.T, aweights=masses, ddof=0), log - np.log(2 * np.pi)


def boxes(*parts):
    """Each part is a height and two corners."""

    def formula(a, b):
        return sum(h * ((low[0] < a) & (a < high[0]) & (low[1] < b) & (b < high[1])) for h, low, high in parts)

    lines = [(*np.eye(2)[i], corner[i]) for _, *corners in parts for corner in corners for i in (0, 1)]
    return Case(sum(h * sl.box(low, high) for h, low, high in parts), formula, lines)


def convex(height, vertices):
    """The vertices run anticlockwise."""
    vertices = np.array(vertices, float)
    normals = (np.roll(vertices, -1, axis=0) - vertices)[:, ::-1] * [-1, 1]
    lines = np.column_stack([normals, (normals * vertices).sum(axis=1)])

    def formula(a, b):
        return height * np.all([p * a + q * b > r for p, q, r in lines], axis=0)

    return Case(height * sl.polygon(vertices), formula, lines)


def typed(expression, *lines):
    return Case(
        sl.GaussPoly.from_sympy(expression, [A, B]), sympy.lambdify((A, B), expression, ["scipy", "numpy"]), list(lines)
    )


CASES = {
    "doorway": lambda: boxes((30, (-0.5, 0.7), (0.6, 9)), (30, (-0.5, -9), (0.6, 0.5)), (-4, (2, -1), (2.3, 1))),
    "tiny box": lambda: boxes((-16, (1.5, 1), (1.501, 1.001))),
    "obstacle": lambda: convex(8, [(-1, -1.2), (1.3, -0.9), (1.5, 0.8), (0, 1.4), (-1.1, 0.7)]),
    "kinks": lambda: typed(
        2 * abs(A - 2 * B - 0.3) + 300 * sympy.Max(A + B - 0.2, 0),
        (1, -2, 0.3),
        *((1, 1, 0.2 + k / 50) for k in range(6)),
    ),
    "waves and growth": lambda: typed(2 * sympy.cos(3 * A + B) + sympy.exp((A - B - 1) ** 2 / 8)),
}
