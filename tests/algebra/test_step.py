"""The Gaussian step against quadrature and against its own definition."""

import numpy as np
import sympy

import symlmg as sl
from symlmg.algebra.step import orthogonalise
from symlmg.fields import FLOAT

from ..helpers import close, gauss_hermite

A, B = np.array([[0.7, 0.3], [-0.2, 0.5]]), np.array([[0.3, -0.1], [0.2, 0.4]])
DRIFT, NOISE = np.array([0.2, -0.3]), np.array([[0.06, 0.02], [0.02, 0.05]])
POINT = np.array([0.4, -0.7])


def dense_cost():
    x, y = sl.coordinates(2)
    bump = sl.gaussian([0.3, -0.2], cov=[[1.5, 0.4], [0.4, 2]]) * (1 + x**4 * y**2 - 2 * x**3 * y + y)
    return bump + sl.gaussian(0.5, cov=2, on=[1], dim=2) + 0.5 * sl.gaussian(-1, cov=3, on=[0], dim=2) + x**2 * y - y


def test_the_gaussian_step():
    x, y = variables = sympy.symbols("x y")
    growing = [sl.GaussPoly.from_sympy(sympy.exp(e) * (x**2 * y + y + 1), variables) for e in (y / 2 - x**2, x - y / 3)]
    for function in (dense_cost(), *growing):
        close(function.propagate(A, DRIFT, NOISE)(POINT), gauss_hermite(function, A @ POINT + DRIFT, NOISE))


def test_the_gaussian_step_factors_the_covariance():
    forms, variances = np.vstack([A, B]), np.array([0.5, 2, 1])
    found = orthogonalise(forms, np.eye(4), variances, NOISE, FLOAT)
    joint, L = forms @ NOISE @ forms.T + np.diag([*variances, 0]), found.multipliers
    close(L * found.variances @ L.T + np.diag([0, 0, 0, found.covariance.item()]), joint)


def test_the_gaussian_step_in_symbols():
    (x,), s = sl.coordinates(1), sympy.Symbol("s", positive=True)
    once = (sl.gaussian(0, cov=1) * x**2).propagate(cov=s)
    assert sympy.simplify(once.expect(0, s) - 2 * s / (1 + 2 * s) ** sympy.Rational(3, 2)) == 0
