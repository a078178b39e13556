"""Risk bounds on a line, where the true risk is known: in any units, and far into the tails."""

import numpy as np
import pytest
from scipy.stats import norm

import symlmg as sl


@pytest.mark.parametrize("risk", [0.2, 1e-3, 1e-9])
@pytest.mark.parametrize(("unit", "origin", "price"), [(1, 0, 1), (1e-5, 3, 1e9), (-1e4, 0, 1e-7)])
def test_one_step_to_a_wall_in_any_units(risk, unit, origin, price):
    system, goal = sl.LinearSystem(1, unit, noise=unit**2), sl.quadratic(price / unit**2, center=origin + 5 * unit)
    horizon, wall = sl.FiniteHorizon(1, final=goal + 1e8 * price), sl.halfspace([1 / unit], origin / unit)
    result = sl.plan(system, 0, horizon, origin - 12 * unit, R=1e-3 * price, avoid=wall, risk=risk)
    push = result.policy(origin - 12 * unit, 0)[0]
    assert 0.6 * risk < norm.sf(12 - push) <= risk
    assert result.risk == pytest.approx(norm.sf(12 - push), rel=0.1)
    assert result.cost / price - 1e8 == pytest.approx(((push - 17) ** 2 + 1 + 1e-3 * push**2) / 2, rel=0.03)


@pytest.mark.parametrize("risk", [1e-2, 1e-5])
def test_escapes_that_only_clipping_allows(risk):
    """The density of the runs that have kept clear is carried forward on a grid."""
    system, inside = sl.LinearSystem(1.1, 1, noise=0.01), sl.box([-0.7], [0.7])
    result = sl.plan(system, 0, sl.FiniteHorizon(30), 0, R=1, limits=(-0.22, 0.22), avoid=[1 - inside], risk=risk)
    edges = np.linspace(-0.7, 0.7, 282)
    points, mass = (edges[1:] + edges[:-1])[:, None] / 2, np.eye(281)[140]
    for t in range(30):
        mass = mass @ np.diff(norm.cdf(edges, 1.1 * points + result.policy(points, t), 0.1))
    assert 1 - mass.sum() <= result.risk_bound <= risk
    assert result.risk == pytest.approx(1 - mass.sum(), rel=0.15)
