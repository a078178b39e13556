"""Receding-horizon controllers, against SciPy's sequential quadratic programming and by their statuses."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.optimize
import sympy

import symlmg as sl
from benchmarks import pilots
from symlmg.codegen import compiler

from ...helpers import close

p, v, a, goal, top, unit, weight, origin = sympy.symbols("p v a goal top unit weight origin")
CART = sl.NonlinearSystem([p + v / 4, v + a / 4], [p, v], [a])
STEPS = 8
SOLVED, UNFINISHED, INFEASIBLE, SHIFTED, SAFE = range(5)


def cart(**options):
    """One structure for all tests, so that it is compiled once."""
    cost = weight * ((p - origin - goal) ** 2 + v**2 / 10 + a**2 / 10)
    values = {goal: 0, top: 0.8, unit: 1, weight: 1, origin: 0} | options.pop("parameters", {})
    bounds = [unit * v <= unit * top, unit * v >= -unit * top]
    horizon = sl.FiniteHorizon(STEPS, final=5 * weight * (p - origin - goal) ** 2)
    return sl.mpc(CART, cost, horizon, limits=(-1, 1), constraints=bounds, parameters=values, **options)


def best(start, goals=0.0):
    """The optimal controls and their cost."""
    goals = np.broadcast_to(goals, STEPS + 1)

    def speeds(pushes):
        return start[1] + np.append(0, np.cumsum(pushes)) / 4

    def cost(pushes):
        gaps = start[0] + np.append(0, np.cumsum(speeds(pushes)[:-1])) / 4 - goals
        return gaps[:-1] @ gaps[:-1] + 5 * gaps[-1] ** 2 + (speeds(pushes)[:-1] ** 2 + pushes**2).sum() / 10

    margins = {"type": "ineq", "fun": lambda pushes: 0.64 - speeds(pushes)[1:] ** 2}
    options = {"method": "SLSQP", "jac": "3-point", "tol": 1e-13}
    found = scipy.optimize.minimize(cost, np.zeros(STEPS), bounds=[(-1, 1)] * STEPS, constraints=margins, **options)
    return found.x, found.fun


@pytest.mark.parametrize(
    "change", [{}, {unit: 1e-9}, {unit: 1e9}, {weight: 1e-15}, {weight: 1e15}, {origin: 5e6}], ids=str
)
def test_each_control_is_the_first_of_the_optimal_plan_in_any_units(change):
    controller, offset = cart(parameters=change), np.array([change.get(origin, 0), 0])
    state, rng = np.array([-2.0, 0.3]), np.random.default_rng(0)
    for _ in range(14):
        control, (controls, cost) = controller(state + offset), best(state)
        assert controller.status == controller.last.status == SOLVED
        np.testing.assert_allclose(control, controls[0], atol=1e-4)
        close(controller.last.cost / change.get(weight, 1), cost, 1e-5)
        state = CART.step(state, control) + rng.normal(0, 0.01, 2)


@pytest.mark.parametrize("rest", [0, 1e-9])
def test_references_change_without_compiling(rest, monkeypatch):
    controller = cart()
    monkeypatch.setattr(compiler, "machine_code", None)
    controller([rest, 0])
    ramp = np.linspace(0, -3, STEPS + 1)
    for given, goals in [(2, 2), (ramp, ramp), (lambda t: t / 3, np.arange(3, STEPS + 4) / 3)]:
        controller([0, 0], goal=given)
        np.testing.assert_allclose(controller.last.controls.ravel(), best([0, 0], goals)[0], atol=1e-4)
        assert controller.status == SOLVED


def test_a_failed_step_follows_the_last_plan_and_then_gives_the_safe_control():
    controller = cart(safe=0.25)
    assert controller.last is controller.status is None
    assert controller([np.inf, 0]) == 0.25 and controller.status == SAFE
    controller([-1, 0])
    for planned in controller.last.controls[1:]:
        assert controller([np.nan, 0]) == planned and controller.status == SHIFTED
    assert controller([1e200, 0]) == 0.25 and controller.status == SAFE
    assert controller([-1, 0], goal=np.nan) == 0.25 and controller.status == SAFE
    np.testing.assert_allclose(controller([-0.1, 0], {goal: 0}), best([-0.1, 0])[0][0], atol=1e-4)
    controller.reset()
    assert controller([np.nan, 0]) == 0.25


def test_a_state_past_its_constraints_is_brought_back():
    controller, state, statuses = cart(), np.array([-9, 1.5]), []
    for _ in range(5):
        state = CART.step(state, controller(state))
        statuses.append(controller.status)
    assert statuses == [INFEASIBLE, INFEASIBLE, SOLVED, SOLVED, SOLVED]
    close(state[1], 0.8, 1e-5)


@pytest.mark.parametrize("wild", [1e9, 1e20])
def test_a_wild_reading_leaves_no_trace(wild):
    controller = cart()
    controller([0, wild])
    close(controller([0.1, 0]), best([0.1, 0])[0][:1], 1e-5)
    assert controller.status == SOLVED


def test_bounds_on_a_control_hold_while_other_constraints_cannot():
    bounds = [abs(v) <= 0.8, a >= -top, 2 * a <= -1]
    controller = sl.mpc(CART, p**2 + a**2, sl.FiniteHorizon(STEPS), constraints=bounds)
    assert controller([np.nan, 0], top=1) == -0.5
    assert [controller([0, 3], top=most)[0] for most in (1, 2)] == [-1, -2] and controller.status == INFEASIBLE


def test_a_run_costs_what_its_steps_do():
    run = sl.simulate(CART, cart(parameters={goal: lambda t: t / 10, weight: 3}), [[0, 0], [1, 0]], 5)
    gaps, speeds = run.states[:-1, :, 0] - np.arange(5)[:, None] / 10, run.states[:-1, :, 1]
    close(run.state_cost, 3 * (gaps**2 + speeds**2 / 10).sum(axis=0))
    close(run.control_cost, 0.3 * (run.controls[..., 0] ** 2).sum(axis=0))


def test_constants_beside_gaussians_count():
    line, cost = sl.LinearSystem(1, 1), 3 - sl.gaussian(0, cov=1)
    run = sl.simulate(line, controller := sl.mpc(line, cost, sl.FiniteHorizon(4), R=1), 0, 5)
    close([controller.last[0].cost, run.cost], [8, 10])


def test_a_car_at_rest_before_a_post_does_not_turn_back():
    controller = pilots.car()[1]
    controller([-3, 0, 0, 0])
    assert controller.status == SOLVED and controller.last.states[:, 3].min() >= 0 and controller.last.cost < 710


def test_single_iterations_add_up():
    hasty = cart(max_iterations=1)
    hasty([-3, 0])
    assert hasty.status == UNFINISHED and hasty.last.iterations == 1
    runs = [sl.simulate(CART, controller, [-3, 0], 30).states for controller in (hasty, cart())]
    assert abs(runs[0] - runs[1]).max() < 0.3 and abs(runs[0][-1]).max() < 1e-2


def test_a_batch_is_its_runs_one_by_one():
    controller, starts = cart(parameters={goal: lambda t: np.sin(t / 5)}), [[-1, 0], [2, 0.5]]
    together = sl.simulate(CART, controller, starts, 6).states
    assert controller.status.shape == (2,) and len(controller.last) == 2
    for i, start in enumerate(starts):
        assert (sl.simulate(CART, controller, start, 6).states == together[:, i]).all()
    with ThreadPoolExecutor(2) as pool:
        many = sl.simulate(CART, controller, starts, 6, rollouts=600, executor=pool).states
    assert (many == together[:, None]).all()
    close(cart()(np.zeros((2, 2)), goal=[[0.1, -0.1]]).ravel(), best([0, 0], 0.1)[0][0] * np.array([1, -1]), 1e-5)


def test_a_pickled_controller_goes_on_from_its_plan():
    controller = cart()
    controller([-1, 0])
    copy = pickle.loads(pickle.dumps(controller))
    assert copy([np.nan, 0]) == controller([np.nan, 0]) and "SHIFTED" in repr(copy)


def test_matrices_give_the_regulator():
    system, Q, R = sl.LinearSystem([[1.2, 0.3], [0, 0.9]], [[0, 1], [1, 0.5]]), np.diag([2.0, 1]), np.diag([1, 0.5])
    horizon = sl.FiniteHorizon(6, final=3 * Q)
    close(sl.mpc(system, sl.quadratic(Q), horizon, R=R)([1, 2]), sl.lqr(system, Q, R, horizon).policy([1, 2], 0), 1e-9)


def test_an_unstable_plant_starts_under_feedback():
    controller = sl.mpc(sl.LinearSystem(3, 1), sl.quadratic(1), sl.FiniteHorizon(60), R=1, limits=(-5, 5))
    for _ in range(2):
        close(controller(1), -sl.dare(3, 1, 1, 1).K[0], 1e-9)
        assert controller.status == SOLVED and controller(9) == -5


def test_a_car_that_heads_straight_for_a_post_goes_round_it():
    x, y, heading, turn = sympy.symbols("x y heading turn")
    car = sl.NonlinearSystem(
        [x + sympy.cos(heading) / 5, y + sympy.sin(heading) / 5, heading + turn / 5], [x, y, heading], [turn]
    )
    controller = sl.mpc(car, y**2 + turn**2 / 10, sl.FiniteHorizon(15), limits=(-2, 2), constraints=x**2 + y**2 >= 0.25)
    states = sl.simulate(car, controller, [-2, 0, 0], 30).states
    assert np.hypot(*states.T[:2]).min() > 0.5 - 1e-6 and states[-1, 0] > 3 and abs(states[-1, 1]) < 0.02


def test_noise_that_pushes_a_car_past_its_constraint_leaves_the_plan_in_shape():
    car, controller = pilots.car()
    plain = sl.simulate(car, controller, pilots.CAR_START, 45).states
    rng = np.random.default_rng(0)
    starts = np.tile(pilots.CAR_START, (30, 1))
    runs = sl.simulate(car, controller, starts, 45, disturbance=lambda x, t: rng.normal(0, 0.005, x.shape)).states
    assert abs(runs - plain[:, None])[..., :2].max() < 0.15 and np.min(pilots.clearances(runs.T)) > -0.04


def test_thrust_that_is_paid_for_by_its_size():
    """Each control is the distance past the dead zone."""
    controller = sl.mpc(sl.NonlinearSystem([p + a], [p], [a]), abs(a), sl.FiniteHorizon(1, final=p**2))
    for state, expected in [(3, -2.5), (0.4, 0), (-0.2, 0), (-1, 0.5)]:
        np.testing.assert_allclose(controller(state), expected, atol=1e-4)
        assert controller.status == SOLVED
        close(controller.last.cost, abs(expected) + (state + expected) ** 2, 1e-4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: cart()([0, 0, 0]), "x has shape"),
        (lambda: cart()([0, 0], gaol=1), "names gaol"),
        (lambda: cart()([0, 0], goal=[1, 2]), "goal has shape"),
        (lambda: cart()(np.zeros((3, 2)), goal=[[1, 2]]), "batch of shape"),
        (lambda: cart(safe=2), "outside the limits"),
        (lambda: cart(max_iterations=0), "max_iterations"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(sl.InputError, match=words):
        call()
