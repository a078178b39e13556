"""Constraints in iLQR and DDP, against SciPy's sequential quadratic programming."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import sympy
from sympy import Eq

import symlmg as sl
from symlmg.planning.trajectories.constraints import read_constraints

from ...helpers import close

x, y, heading, speed, turn, u = sympy.symbols("x y heading speed turn u")
top, goal, unit, weight = sympy.symbols("top goal unit weight")
LINE = sl.NonlinearSystem([x + u], [x], [u])
both = pytest.mark.parametrize("solve", [sl.ilqr, sl.ddp])


@both
def test_a_car_rounds_a_post_and_parks(solve):
    steps, start = 12, [-2, 0.1, 0]
    car = [x + speed * sympy.cos(heading) / 2, y + speed * sympy.sin(heading) / 2, heading + turn / 2]
    step = sympy.lambdify([[x, y, heading], [speed, turn]], car, "math")

    def states(flat):
        path = [start]
        for control in flat.reshape(steps, 2):
            path.append(step(path[-1], control))
        return np.array(path)

    def margins(flat):
        v, w = flat.reshape(steps, 2).T
        return np.concatenate([(states(flat)[:, :2] ** 2).sum(axis=1) - 0.5, 0.25 - v * w, 0.25 + v * w])

    result = solve(
        sl.NonlinearSystem(car, [x, y, heading], [speed, turn]),
        speed**2 + turn**2,
        sl.FiniteHorizon(steps),
        start,
        limits=(-0.75, 0.75),
        constraints=[x**2 + y**2 >= 0.5, abs(speed * turn) <= 0.25],
        final_constraints=[Eq(x, 2), Eq(y, 0)],
    )
    found = result.controls.ravel()
    best = scipy.optimize.minimize(
        lambda flat: flat @ flat,
        found + 0.01,
        method="SLSQP",
        bounds=[(-0.75, 0.75)] * len(found),
        constraints=[{"type": "ineq", "fun": margins}, {"type": "eq", "fun": lambda f: states(f)[-1, :2] - [2, 0]}],
        tol=1e-12,
    )
    close(result.cost, best.fun, 1e-7)
    close(found, best.x, 1e-3)
    violation = max(-margins(found).min(), *abs(states(found)[-1, :2] - [2, 0]))
    assert violation <= 1e-8 and result.violation == pytest.approx(violation, abs=1e-13)


def capped(solve, **values):
    """From 0 to ``goal`` in four steps of at most ``top``, as late as can be."""
    return solve(
        sl.NonlinearSystem([x + u], [x], [u]),
        weight * (x + u**2 / 100),
        sl.FiniteHorizon(4),
        0,
        constraints=[unit * u <= unit * top, unit * x >= 0],
        final_constraints=Eq(unit * x, unit * goal, evaluate=False),
        parameters={"top": 1, "goal": 2.5, "unit": 1, "weight": 1} | values,
    )


@both
@pytest.mark.parametrize("change", [{}, {"unit": 1e-12}, {"unit": 1e12}, {"weight": 1e-20}, {"weight": 1e20}])
def test_any_units(solve, change):
    close(capped(solve, **change).controls.ravel(), [0, 0.5, 1, 1], 1e-7)


@both
def test_bounds_that_change_in_time_and_bounds_that_cannot_be_met(solve):
    close(capped(solve, top=[1, 1, 2, 0.25]).controls.ravel(), [0, 0.25, 2, 0.25], 1e-7)
    with pytest.raises(sl.IllPosedError, match=r"infeasible: .*unit.* at step \d"):
        capped(solve, goal=4.001)


def test_the_constraint_and_the_step_are_named():
    problem = LINE, u**2, sl.FiniteHorizon(3)
    with pytest.raises(sl.IllPosedError, match=r"x >= 4, in final_constraints, is still broken by 1 at step 3"):
        sl.ilqr(*problem, 0, limits=(-1, 1), final_constraints=[x >= 4])
    with pytest.raises(sl.IllPosedError, match=r"Abs\(x\) <= 1, in constraints, is still broken by 2 at step 0"):
        sl.ilqr(*problem, 3, constraints=[abs(x) <= 1])


def test_a_cost_that_only_its_constraints_bound():
    result = sl.ilqr(LINE, -(u**4), sl.FiniteHorizon(2, final=-x), 0, constraints=(u <= 2) & (u >= -1))
    close(result.cost, -36, 1e-7)


def test_kinks_in_the_cost_and_in_a_constraint():
    result = sl.ilqr(LINE, abs(x) + u**2, sl.FiniteHorizon(4), 1, final_constraints=(x >= 0.25) | (x <= -3))
    close(result.states.ravel(), [1, 0.25, 0, 0, 0.25], 1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"constraints": [x == 1]}, "Python's =="),
        ({"constraints": [x - 1]}, "no relation"),
        ({"constraints": [sympy.Ne(x, 1)]}, "sets no bound"),
        ({"constraints": [sympy.Abs(sympy.Symbol("x", real=True)) < -1]}, "never hold"),
        ({"constraints": [x < top]}, "top is unknown"),
        ({"final_constraints": [u <= 1]}, "depends on the control u"),
    ],
)
def test_malformed_constraints(options, words):
    with pytest.raises(sl.InputError, match=words):
        sl.ilqr(LINE, u**2, sl.FiniteHorizon(3), 0, **options)


def test_a_constraint_that_is_zero_but_for_rounding():
    """At rest at pi, the sine leaves a rate of 1e-16, which says nothing of the rate's true size."""
    pendulum = sl.NonlinearSystem([x + speed / 5, speed + (sympy.sin(x) + u) / 5], [x, speed], [u])
    result = sl.ilqr(pendulum, u**2, sl.FiniteHorizon(20), [np.pi, 0], final_constraints=[Eq(x, 0), Eq(speed, 0)])
    close(sl.simulate(pendulum, result.policy, [np.pi, 0], 20).states[-1], [0, 0], 1e-8)


@pytest.mark.parametrize(
    "spelling",
    [
        {u <= 1, u >= -1},
        [[u <= 1], np.array([u >= -1])],
        sympy.Contains(u, sympy.Interval(-1, 1)),
        sympy.Implies(sympy.Abs(u) > 1, sympy.false),
    ],
    ids=type,
)
def test_other_spellings(spelling):
    assert {constraint.excess for constraint in read_constraints(spelling, "constraints")} == {u - 1, -u - 1}


def test_the_printed_names_of_a_linear_system():
    x0, u0 = sympy.symbols("x0 u0")
    result = sl.ilqr(sl.LinearSystem(1, 1), (u0 - 1) ** 2, sl.FiniteHorizon(4), 0, constraints=x0 <= 2)
    close(result.controls, np.full((4, 1), 0.5), 1e-7)


def test_a_guess_between_two_ways_out_is_not_infeasible():
    result = sl.ilqr(LINE, u**2, sl.FiniteHorizon(3), 0, constraints=u**2 >= 1)
    close(abs(result.controls), np.ones((3, 1)), 1e-7)


@pytest.mark.parametrize(("growth", "steps"), [(1.5, 100), (3, 60)])
def test_an_unstable_plant_whose_constraints_are_slack_gets_its_regulator(growth, steps):
    plant = sl.NonlinearSystem([top * x + speed / 10, speed + u], [x, speed], [u])
    options = {"parameters": {top: growth}, "limits": (-100, 100), "constraints": abs(speed) <= 30}
    result = sl.ilqr(plant, x**2 + speed**2 + u**2, sl.FiniteHorizon(steps), start := [0.05, 0.2], **options)
    S = scipy.linalg.solve_discrete_are([[growth, 0.1], [0, 1]], [[0], [1]], np.eye(2), 1)
    close(result.cost, start @ S @ start, 1e-6)
