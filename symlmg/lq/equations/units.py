"""Units in which a problem's numbers are of like size, so that a tolerance means the same for every state.

Units are powers of two, so changing to them and back rounds nothing.
"""

from typing import NamedTuple

import numpy as np

from symlmg.fields import Array, Field

#: Units within this many powers of two of the given ones gain nothing.
CLOSE_ENOUGH = 4


class Units(NamedTuple):
    """The size of one new unit of each state, and then of each control, in the given units."""

    sizes: Array

    def dynamics(self, F: Array) -> Array:
        return F * (self.sizes / self.sizes[: len(F), None])

    def form(self, H: Array) -> Array:
        """A quadratic form in the states, or in the states and the controls. Leading axes are batched."""
        sizes = self.sizes[: H.shape[-1]]
        return H * sizes * sizes[:, None]

    def gain(self, K: Array) -> Array:
        n = K.shape[1]
        return K * (self.sizes[:n] / self.sizes[n:, None])

    @property
    def inverse(self) -> "Units":
        return Units(1 / self.sizes)


def units_of(diagonal: Array) -> Units:
    """The units in which a quadratic form with this diagonal has entries near one."""
    return Units(np.ldexp(1.0, -(np.frexp(diagonal)[1] // 2)))


def balancing_units(F: Array, H: Array) -> Units:
    """The units that bring the entries closest to one, by least squares on their logarithms.

    Entries that stay far below one lose their say, since they may be rounding errors.
    """
    n, width = F.shape
    entries = np.zeros((2, width, width))
    entries[0, :n], entries[1] = abs(F), abs(H)
    np.fill_diagonal(entries[0], 0)
    logs = np.log2(np.where(entries > 0, entries, 1))
    weights = (entries > 0) * 1.0
    for _ in range(4):
        (links, costs), (link_logs, cost_logs) = weights, weights * logs
        coupling = costs + costs.T - links - links.T
        degrees = weights.sum(axis=(0, 1)) + weights.sum(axis=(0, 2))
        pulls = link_logs.sum(axis=1) - link_logs.sum(axis=0) - cost_logs.sum(axis=1) - cost_logs.sum(axis=0)
        powers = np.linalg.solve(coupling + np.diag(degrees + 1e-9), pulls)
        balanced = logs + np.stack([powers - powers[:, None], powers + powers[:, None]])
        weights = (entries > 0) / (1 + (np.minimum(balanced, 0) / 4) ** 2)
    # A control that is too dear to use must not shrink the states' cost, so the largest entries have the last word.
    logs[entries == 0] = -np.inf
    powers[:n] -= _finite((logs[1, :n, :n] + powers[:n] + powers[:n, None]).max()) / 2
    reaches = (logs[0, :n, n:] - powers[:n, None]).max(axis=0, initial=-np.inf)
    powers[n:] = -_finite(np.maximum(reaches, np.diagonal(logs[1])[n:] / 2))
    if abs(powers).max() <= CLOSE_ENOUGH:
        return Units(np.ones(width))
    return Units(np.ldexp(1.0, np.rint(powers.clip(-500, 500)).astype(int)))


def _finite(logs: Array) -> Array:
    return np.where(np.isfinite(logs), logs, 0)


def finer(field: Field) -> Field:
    """Multiprecision with forty digits to spare."""
    from symlmg.fields.multiprecision import Multiprecision, with_digits

    return with_digits((field.digits if isinstance(field, Multiprecision) else 20) + 40)


def solve_refined(matrix: Array, right: Array, field: Field) -> Array:
    """Solve a system whose rows differ widely in size. Refinement makes up for the pivots that those sizes mislead."""
    solution = field.solve(matrix, right)
    for _ in range(0 if field.exact else 2):
        residual = right - matrix @ solution
        if (abs(residual) <= 8 * field.epsilon * (abs(matrix) @ abs(solution))).all():
            break
        solution = solution + field.solve(matrix, residual)
    return solution
