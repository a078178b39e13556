"""The mode search may take a term to keep its sign only if it does."""

import numpy as np
import pytest
import sympy

import symlmg as sl
from symlmg.algebra.terms import derivatives
from symlmg.fields import FLOAT
from symlmg.games.policy.term_peaks import bumps_of

x = sympy.Symbol("x")
SLOT = sl.box([-1], [1])


def read(expr):
    return sl.GaussPoly.from_sympy(expr, [x])


@pytest.mark.parametrize(
    "function", [SLOT, -SLOT, SLOT * read(sympy.cos(5 * x)), SLOT * read(x), read(sympy.sin(x)), read(sympy.exp(x**2))]
)
def test_signs_and_depths_hold_at_every_point(function):
    for block in function.blocks(FLOAT):
        values = derivatives(block, np.linspace(-2, 2, 401)[:, None], 0, FLOAT)[0]
        assert block.is_signed == (values * block.coefficients[:, :1] < 0).any()
        for bumps in bumps_of(block, np.eye(1)):
            assert bumps.is_edge or (bumps.depth >= -values.min(axis=1)).all()
