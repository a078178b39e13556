"""``jax.grad`` of exported code is finite and right wherever the function has a derivative."""

import runpy

import jax
import numpy as np
import pytest
import sympy
from sympy import Abs, Max, Piecewise, Rational, exp, log, sqrt

import symlmg as sl

from ..helpers import close
from .test_machines import PLANT, a, b, game

#: A formula, a point, and the gradient there.
SLOPES = [
    (Piecewise((sqrt(a), a > 0), (-a * b, True)), (-1, 2), (-2, 1)),
    (Piecewise((b * a * log(a), a > 0), (b, True)), (0, 2), (0, 1)),
    (Piecewise((b / a, sympy.Ne(a, 0)), (3 * b, True)), (0, 2), (0, 3)),
    (Piecewise((log(1 + exp(a)), a < 30), (a, True)), (1000, 0), (1, 0)),
    (Piecewise((sympy.asin(a) * sympy.cos(b * sqrt(1 - a)), Abs(a) < 1), (a * b, True)), (2, 3), (3, 2)),
    (Piecewise((a**b, a > 0), (b**2, True)), (-2, 0.5), (0, 1)),
    (sqrt(Max(a, 0)) + b, (-1, 0), (0, 1)),
    (a * sqrt(a**2 + b**2), (0, 0), (0, 0)),
    (Abs(a) ** Rational(3, 2) + b, (0, 0), (0, 1)),
    (1 / (1 + exp(-a)), (-1000, 0), (0, 0)),
    (sympy.sinc(a), (1e-9, 0), (-1e-9 / 3, 0)),
    (sympy.atan2(a, b), (0, -2), (-0.5, 0)),
    (sqrt(a) + b, (0, 0), (np.inf, 1)),
]


def loaded(obj, folder, **options):
    return runpy.run_path(str(sl.export(obj, folder / "made.py", backend="jax", **options).files[0]))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_branches_not_taken_and_other_outputs_spoil_no_gradient(dtype, tmp_path):
    formulas, points, expected = zip(*SLOPES)
    value = loaded(sl.lambdify([[a, b]], formulas), tmp_path, dtype=dtype)["value"]
    points, entries = np.array(points, dtype), np.arange(len(SLOPES))
    found = jax.jit(jax.vmap(jax.grad(lambda point, i: value(point)[i])))(points, entries)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_second_derivatives_and_empty_batches(tmp_path):
    value = loaded(Piecewise((sqrt(a), a > 0), (a**3, True)), tmp_path)["value"]
    close(jax.jit(jax.vmap(jax.hessian(value)))(np.array([-1.0, 4])), [-6, -1 / 32])
    assert value(np.zeros(0)).shape == (0,)


def differences(function, point, step=1e-5):
    return np.array(
        [(function(point + step * e) - function(point - step * e)) / (2 * step) for e in np.eye(len(point))]
    )


def test_gradients_through_recursions_filters_and_limits(tmp_path):
    regulator = sl.lqr(PLANT, [[1 + a**2, 0], [0, 0]], 1, sl.FiniteHorizon(6))
    control = loaded(regulator, tmp_path, limits=(-1, None))["control"]
    update = loaded(PLANT, tmp_path)["update"]
    value = loaded(game(a, sl.FiniteHorizon(5)), tmp_path)["value"]
    for function in (
        lambda p: control(p[:2], 2, p[2])[0] + control(100 * p[:2], 2, p[2])[0],
        lambda p: sum(part.sum() for part in update(p[:2], p[2] * np.eye(2), p[:1] ** 2)[:2]),
        lambda p: sum(part.sum() for part in update(p[:2], p[2] * np.eye(2), [np.nan])[:2]),
        lambda p: sum(part.sum() for part in update(p[:2], np.zeros((2, 2)), p[2:])[:2]),
        lambda p: value(p[:2], 1, p[2]),
    ):
        point = np.array([0.4, 0.3, 0.7])
        close(jax.jit(jax.grad(function))(point), differences(jax.jit(function), point), 1e-7)


def test_the_gradient_of_the_mode_is_that_of_the_minimiser(tmp_path):
    policy, limits = game(1, sl.FiniteHorizon(3)).policy, (-0.1, 0.5)
    mode = loaded(policy, tmp_path, limits=limits)["mode"]
    points = np.array([[0.4, 0.5], [-0.5, 0.2], [0.8, -0.1], [0, 0]])
    found = jax.jit(jax.vmap(jax.grad(lambda x: mode(x, 0)[0].sum())))(points)
    close(found, [differences(lambda x: policy(x, 0, limits=limits).sum(), point) for point in points], 1e-5)
