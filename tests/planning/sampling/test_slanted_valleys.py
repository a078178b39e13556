"""``cem`` in valleys that lie at a slant to the controls, against the Riccati recursion and a linear program."""

import numpy as np
import pytest
from scipy.optimize import linprog

import symlmg as sl


@pytest.mark.parametrize(
    ("coupling", "units", "size", "offset", "error"),
    [(0.99, [1, 1], 1, 0, 1e-3), (0.9999, [1, 1], 1, 0, 1e-6), (0.99, [1e4, 1e-3], 1e-9, 1e3, 1e-6)],
)
def test_cem_follows_a_narrow_valley(coupling, units, size, offset, error):
    """The first search seems to close in by itself, and is left within a thousandth."""
    Q, x0, effort = np.array([[1, coupling], [coupling, 1]]), np.array([1, -2]), (1 - coupling) / 10

    def cost(x, u):
        return size * (offset + (x @ Q * x).sum(axis=1) + effort * ((u / units) ** 2).sum(axis=1))

    found = sl.cem(lambda x, u: x + u / units, cost, sl.FiniteHorizon(6), x0, controls=np.zeros((6, 2)), rng=0)
    value = np.zeros((2, 2))
    for _ in range(6):
        value = Q + value - value @ np.linalg.solve(effort * np.eye(2) + value, value)
    assert found.cost / size - 6 * offset == pytest.approx(x0 @ value @ x0, rel=error)


@pytest.mark.parametrize("limit", [0.5, 100])
def test_cem_does_not_stop_on_a_kink(limit):
    A, B, x0, steps = np.array([[1, 0.5], [0, 1]]), np.array([[0], [0.5]]), np.array([2, 1]), 6

    def cost(x, u):
        return abs(np.hstack([x, u])).max(axis=1)

    found = sl.cem(lambda x, u: x @ A.T + u @ B.T, cost, sl.FiniteHorizon(steps), x0, limits=(-limit, limit), rng=0)
    # The unknowns are the controls, then each step's cost.
    free, forced, rows, sides = x0, np.zeros((2, steps)), [], []
    for unit in np.eye(steps):
        for slope, level in zip([*forced, unit], [*free, 0]):
            rows += [[*slope, *-unit], [*-slope, *-unit]]
            sides += [-level, level]
        free, forced = A @ free, A @ forced + B * unit
    best = linprog(np.repeat([0, 1], steps), rows, sides, bounds=[(-limit, limit)] * steps + [(0, None)] * steps)
    assert found.cost == pytest.approx(best.fun, rel=1e-6)
