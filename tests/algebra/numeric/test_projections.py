"""Terms that share their projections of the state have the values and derivatives that they have on their own."""

import numpy as np
import pytest

import symlmg as sl
from symlmg.algebra.numeric import evaluation
from symlmg.algebra.numeric.projections import projected
from symlmg.fields import FLOAT

from ...helpers import close


@pytest.mark.parametrize("spread", [0, 6])
def test_obstacles_on_a_few_coordinates(spread, monkeypatch):
    rng, dim = np.random.default_rng(0), 7
    units = np.logspace(-spread, spread, dim)
    A = (np.eye(dim) + 0.1 * rng.standard_normal((dim, dim))) * units[:, None] / units
    system = sl.LinearSystem(A, units[:, None] * rng.standard_normal((dim, 2)) / 4)
    cost = sum(
        sl.gaussian(rng.standard_normal(2) * units[:2], cov=np.diag(units[:2] ** 2 * size), on=[0, 1], dim=dim)
        for size in rng.uniform(0.5, 2, 8)
    )
    value = sl.solve_lmg(system, cost, sl.FiniteHorizon(12)).value[0]
    assert any(map(projected, value.blocks(FLOAT)))
    points = rng.standard_normal((4000, dim)) * units
    expected = [derivative(points[:5]) for derivative in (value, value.gradient, value.hessian)]
    monkeypatch.setattr(evaluation, "MANY_POINTS", 0)
    monkeypatch.setattr("symlmg.codegen.compiler.PATIENCE", 0)
    for derivative, alone, scale in zip(
        (value, value.gradient, value.hessian), expected, (1, units, np.outer(units, units))
    ):
        close(derivative(points)[:5] * scale, alone * scale, 1e-11)
