"""Discounted exponentials under a random walk, against sums of lognormal means."""

import numpy as np
import pytest
import sympy

import symlmg as sl

x, y = sympy.symbols("x y")
COSH = sl.GaussPoly.from_sympy(sympy.cosh(x), [x])


@pytest.mark.parametrize("A", [1.0, -1.0])
def test_a_finite_sum_is_geometric(A):
    solution, points = sl.solve_lmg(sl.LinearSystem(A, 0.5), COSH, sl.Discounted(0.8)), np.array([-2.0, 0.3])
    assert solution.value(points) == pytest.approx(np.cosh(points) / (1 - 0.8 * np.exp(0.125)), rel=1e-8)


def test_a_polynomial_and_a_state_that_forgets():
    A, B, point = np.array([[1, 0.2], [0, 0.5]]), np.array([[0.1], [0.4]]), np.array([0.5, -1])
    cost = sl.GaussPoly.from_sympy(x**2 * sympy.exp(x), [x, y])
    mean, cov, total = point, np.zeros((2, 2)), 0
    for k in range(300):
        m, v = mean[0], cov[0, 0]
        total += 0.7**k * np.exp(m + v / 2) * ((m + v) ** 2 + v)
        mean, cov = A @ mean, A @ cov @ A.T + B @ B.T
    assert sl.solve_lmg(sl.LinearSystem(A, B), cost, sl.Discounted(0.7)).value(point) == pytest.approx(total, rel=1e-8)


@pytest.mark.parametrize(("A", "discount"), [(1.0, 0.9), (1.001, 0.5)])
def test_an_infinite_sum_is_refused(A, discount):
    with pytest.raises(sl.IllPosedError):
        sl.solve_lmg(sl.LinearSystem(A, 0.5), COSH, sl.Discounted(discount))
