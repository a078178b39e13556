"""Compiled sparse backups, which skip actions, against dense policy iteration."""

import numpy as np
import pytest
from scipy import sparse

import symlmg as sl

SIZE, ACTIONS = 200, 10


def optimum(P, cost, discount):
    states, policy = np.arange(SIZE), cost.argmin(axis=1)
    while True:
        value = np.linalg.solve(np.eye(SIZE) - discount * P[policy, states], cost[states, policy])
        previous, policy = policy, (cost + discount * (P @ value).T).argmin(axis=1)
        if (policy == previous).all():
            return value, policy


@pytest.mark.parametrize("method", ["policy_iteration", "value_iteration"])
@pytest.mark.parametrize("width", [3, 20])
@pytest.mark.parametrize(
    ("unit", "offset", "unused"), [(1, 0, np.inf), (1e-150, 0, 1e100), (1, -1e4, 1e300), (1e150, 0, 1e160)]
)
def test_units_offsets_and_unused_costs_change_nothing(method, width, unit, offset, unused):
    rng = np.random.default_rng(width)
    P = (rng.random((ACTIONS, SIZE, SIZE)).argsort() < width) * rng.random((ACTIONS, SIZE, SIZE))
    P[0] = np.eye(SIZE)
    P /= P.sum(axis=-1, keepdims=True)
    cost = rng.normal(size=(SIZE, ACTIONS))
    barred = (rng.random(cost.shape) < 0.2) & (np.arange(ACTIONS) > 1)
    value, policy = optimum(P, np.where(barred, np.inf, cost), 0.98)
    system = sl.FiniteSystem(list(map(sparse.csr_array, P)))
    found = sl.solve_mdp(system, np.where(barred, unused, unit * cost + offset), sl.Discounted(0.98), method=method)
    assert (found.value - offset / (1 - 0.98)) / unit == pytest.approx(value, rel=1e-8)
    assert (found.actions == policy).all()
