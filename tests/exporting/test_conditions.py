"""Exported code gives no answer for parameters that the library would refuse."""

import numpy as np
import pytest
import sympy

import symlmg as sl

from ..helpers import close
from .targets import TARGETS, TOLERANCE, build

b, q = sympy.symbols("b q", real=True)
gamma, w = sympy.symbols("gamma w", positive=True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_divergent_value_is_nan(target, tmp_path):
    solution = sl.solve_lmg(sl.LinearSystem(2 * b, 1), sl.quadratic(1), sl.Discounted(sympy.Rational(9, 10)))
    call = build(solution, tmp_path, target)
    close(call("gradient", [1.0], -0.25), [1 / (1 - 0.9 * 0.25)], TOLERANCE[target])
    assert all(np.isnan(call(name, [1.0], 0.7)).all() for name in ("value", "gradient", "hessian"))


@pytest.mark.parametrize("target", ["numpy", "c32"])
def test_a_regulator_without_an_optimum_gives_its_safe_control(target, tmp_path):
    call = build(sl.lqr(sl.LinearSystem(b, 1), q, 1, sl.AverageCost()), tmp_path, target, safe=7)
    close(call("control", [1.0], 1, 1), [(1 - 5**0.5) / 2], TOLERANCE[target])
    assert call("control", [1.0], 0.5, -5) == 7
    assert np.isnan(call("value", [1.0], 0.5, -5))


@pytest.mark.parametrize("target", ["numpy", "c"])
def test_a_game_below_its_threshold_gives_its_safe_control(target, tmp_path):
    def solved(level):
        return sl.lq_game(sl.LinearSystem(1, 1), 1, 1, sl.FiniteHorizon(30), D=1, gamma=level)

    call = build(solved(gamma), tmp_path, target, safe=7)
    close(call("control", [1.0], 0, 1.5), np.ravel(solved(1.5).policy(1.0, 0)))
    with pytest.raises(sl.IllPosedError):
        solved(1.3)
    assert call("control", [1.0], 0, 1.3) == 7
    assert np.isnan(call("value", [1.0], 0, 1.3))


def test_a_declared_sign_is_a_condition_whose_boundary_is_allowed(tmp_path):
    solution = sl.solve_lmg(sl.LinearSystem(1, 1), w * sl.gaussian(0, cov=1), sl.FiniteHorizon(2))
    mode = build(solution.policy, tmp_path, "numpy", safe=7)
    assert mode("mode", [1.0], 0, 0.0).tolist() == [0, 0]
    assert mode("mode", [1.0], 0, -1.0).tolist() == [7, 2]
    assert "w >= 0" in (tmp_path / "made.py").read_text()


def test_rounding_breaks_no_condition(tmp_path):
    system = sl.LinearSystem(np.eye(2), np.eye(2), noise=[[1, b], [b, q]], C=[[1, 0]], sensor_noise=1)
    call = build(system, tmp_path, "c")
    belief = np.zeros(2), np.eye(2), np.zeros(2)
    assert 0.1**2 > 0.01
    close(call("predict", *belief, 0.1, 0.01), [0, 0, 2, 0.1, 0.1, 1.01])
    assert np.isnan(call("predict", *belief, 0.1, 0.009)).all()


def test_the_huge_integers_of_an_exact_quotient_fit_in_float32(tmp_path):
    system = sl.LinearSystem([[b, 0.1234567], [0.37, 0.9]], [[0], [0.1]])
    solution = sl.solve_lmg(system, sl.quadratic(np.eye(2)), sl.Discounted(0.987654))
    close(build(solution, tmp_path, "c32")("value", [1, 1], 0.3), [solution.subs({b: 0.3}).value([1, 1])], 1e-5)


def test_exported_python_refuses_complex_numbers(tmp_path):
    with pytest.raises(ValueError, match="complex"):
        build(b**2, tmp_path, "numpy")("value", np.array([1j]))
