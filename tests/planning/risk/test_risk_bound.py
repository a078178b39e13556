"""A plan's risk and cost, against a simulator of this file's own. The problems share shapes, so few kernels compile."""

import pickle

import numpy as np
import pytest
import sympy
from matplotlib.figure import Figure
from scipy.stats import norm

import symlmg as sl

x, y, heading, speed, push, turn, place = sympy.symbols("x y heading speed push turn place")
NOISE, START, STEPS, RUNS = np.array([2e-4, 2e-4, 2e-3, 2e-3]), np.array([-3, 0, 0, 0.5]), 30, 30_000
LAW = [x + speed * sympy.cos(heading) / 6, y + speed * sympy.sin(heading) / 6, heading + turn / 6, speed + push / 6]
CAR = sl.NonlinearSystem(LAW, [x, y, heading, speed], [push, turn], noise=np.diag(NOISE))
HORIZON = sl.FiniteHorizon(STEPS, final=10 * (x - 3) ** 2 + 10 * y**2)
DOOR = [([0, -20], [1e-6, 0.8]), ([0, 1.1], [1e-6, 20])]


def regions(boxes, **options):
    return [sl.box(low, high, on=[0, 1], dim=4, **options) for low, high in boxes]


def planned(boxes=DOOR, system=CAR, limit=3, **options):
    options = {"avoid": regions(boxes), "R": 0.2 * np.eye(2), "limits": (-limit, limit)} | options
    return sl.plan(system, 0, HORIZON, START, **options)


def driven(result):
    rng, states, controls = np.random.default_rng(7), [np.tile(START, (RUNS, 1))], []
    for K, k in zip(result.policy.K, result.policy.k):
        controls.append(u := np.clip(-states[-1] @ K.T - k, *result.limits))
        _, _, angle, v = states[-1].T
        rate = np.column_stack([v * np.cos(angle), v * np.sin(angle), u[:, 1], u[:, 0]])
        states.append(states[-1] + rate / 6 + np.sqrt(NOISE) * rng.standard_normal((RUNS, 4)))
    return np.array(states), np.array(controls)


def assert_true_to_runs(result, states, controls, boxes, shifts=0.0, risk=0.01):
    costs = 0.1 * (controls**2).sum(axis=(0, 2)) + 10 * ((states[-1, :, :2] - [3, 0]) ** 2).sum(axis=1)
    assert abs(costs.mean() - result.cost) < 4 * np.hypot(result.standard_error, costs.std() / np.sqrt(RUNS))
    places, hits = states[..., :2] - shifts, np.zeros(RUNS, bool)
    for box in boxes:
        times = np.sort([(corner - places[:-1]) / np.diff(places, axis=0) for corner in np.array(box)], axis=0)
        hits |= (times[0].max(axis=-1).clip(min=0) <= times[1].min(axis=-1).clip(max=1)).any(axis=0)
    assert 0.5 * risk < result.risk < result.risk_bound <= risk
    assert abs(hits.mean() - result.risk) < 4 * np.sqrt(risk / RUNS) + result.risk_bound - result.risk


@pytest.mark.parametrize("limit", [3, 0.6])
def test_a_doorway_in_a_thin_wall(limit):
    result = planned(limit=limit)
    assert_true_to_runs(result, *driven(result), DOOR)
    assert result.states[-1, 0] > 2.8
    assert (result.saturation > 0.05) == (limit < 1)


def test_a_plan_is_repeatable_and_carries_its_costs():
    result, again = planned(), pickle.loads(pickle.dumps(planned()))
    assert (result.K == again.K).all()
    costs = sl.simulate(CAR, again, START, STEPS, rollouts=4000, rng=0).cost
    assert abs(costs.mean() - result.cost) < 4 * costs.std() / np.sqrt(3000)
    ax = sl.plot.regions(regions(DOOR), ax=sl.plot.ellipses(result, every=10, ax=Figure().subplots()))
    assert (len(ax.patches), len(ax.lines)) == (2, 4)
    assert np.ptp(ax.lines[-1].get_xdata()) == pytest.approx(4 * np.sqrt(result.covariances[-1, 0, 0]), rel=0.01)


def test_a_moving_and_uncertain_region():
    walk, box = np.linspace(-2.5, 2.5, STEPS + 1), ([-0.3, -0.3], [0.3, 0.3])
    (symbolic,) = regions([([-0.3, place - 0.3], [0.3, place + 0.3])], softness=0.1)
    result = planned(avoid=[symbolic], parameters={place: walk})
    shifts = np.outer(walk, [0, 1])[:, None] + 0.1 * np.random.default_rng(0).standard_normal((RUNS, 2))
    assert_true_to_runs(result, *driven(result), [box], shifts)
    assert planned(avoid=[[symbolic.subs({place: at}) for at in walk]]).cost == pytest.approx(result.cost)


def test_the_estimator_counts():
    sensors = [sympy.sqrt(x**2 + (y - 3) ** 2), sympy.atan2(3 - y, -x) - heading, x]
    system = sl.NonlinearSystem(LAW, CAR.x, CAR.u, noise=CAR.noise, sensors=sensors, sensor_noise=1e-3 * np.eye(3))
    result = planned(system=system, risk=0.03)
    runs = sl.simulate(system, result, START, STEPS, rollouts=RUNS, rng=1)
    assert_true_to_runs(result, runs.states, runs.controls, DOOR, risk=0.03)
    assert result.cost > planned(risk=0.03).cost


def test_constraints_hold_for_the_means():
    result = planned(constraints=[speed <= 1.45], final_constraints=[sympy.Eq(y, 0.5)])
    assert_true_to_runs(result, *driven(result), DOOR)
    assert result.states[:, 3].max() == pytest.approx(1.45, abs=1e-7)
    assert result.states[-1, 1] == pytest.approx(0.5, abs=1e-7)
    with pytest.raises(sl.IllPosedError, match="infeasible"):
        planned(constraints=[speed <= 1.45], final_constraints=[sympy.Eq(y, 0.5)], limit=0.01)


def test_a_wall_with_no_door_is_not_crossed():
    assert planned([([0, -99], [1e-9, 99])]).states[:, 0].max() < 0


def test_a_bound_that_cannot_be_met_is_refused_with_the_least_risk():
    """The first step is decided by the noise alone, and passes this box's side with a chance of 4%."""
    side = norm.isf(0.04) * np.sqrt(NOISE[1])
    with pytest.raises(sl.IllPosedError, match=r"least risk found is 0\.0[345]"):
        planned([([-9, side], [9, 9])], starts=2)


def point_plan(boxes, start=(-2, 0), **options):
    system, final = (
        sl.LinearSystem(np.eye(2), np.eye(2) / 5, noise=np.eye(2) / 1e4),
        sl.quadratic(200 * np.eye(2), center=[2, 0]),
    )
    avoid = [sl.box(low, high) for low, high in boxes]
    return sl.plan(system, 0, sl.FiniteHorizon(20, final=final), start, R=np.eye(2) / 5, avoid=avoid, **options)


def test_a_start_against_a_face_costs_about_as_much_as_one_near_it():
    against, near = (point_plan([([0, -0.5], [1, 0.5])], (-gap, 0)).cost for gap in (1e-4, 0.05))
    assert against == pytest.approx(near, rel=0.1)


def test_a_guess_decides_the_way_round():
    guess = np.column_stack([np.ones(20), np.repeat([1, -1], 10)])
    assert point_plan([([-0.5, -0.2], [0.5, 0.6])], controls=guess, starts=1).states[10, 1] > 0.6


def test_long_steps_wind_through_a_maze_or_stop_at_its_wall():
    walls = [
        ([at, -1 - 50 * side], [at + 0.05, 51 - 50 * side]) for at, side in [(-1.2, 1), (-0.4, 0), (0.4, 1), (1.2, 0)]
    ]
    assert point_plan(walls).states[-1, 0] > 1.9
    assert -0.1 < point_plan([([0, -np.inf], [0.01, np.inf])]).states[-1, 0] < 0


def test_a_rare_gust_that_no_slope_shows_is_counted():
    gusty = sl.NonlinearSystem([x + push + 20 * sympy.Max(0, y - 4.5), 0], [x, y], [push], noise=np.diag([1e-3, 1]))
    result = sl.plan(gusty, (x - 1) ** 2, sl.FiniteHorizon(2), [0, 0], R=1, avoid=[sl.halfspace([1, 0], 1)], risk=1e-6)
    true = norm.sf(4.5 + (1 - result.states[2, 0]) / 20)
    assert true < 1.05 * result.risk_bound < 1.05e-6
    assert result.risk == pytest.approx(true, rel=0.2)


def test_a_swing_up_does_no_worse_than_the_plan_without_noise():
    pendulum = sl.NonlinearSystem(
        [x + y / 20, y + (push - 9.81 * sympy.sin(x)) / 20], [x, y], [push], noise=np.diag([0, 0.005])
    )
    given = 1 + sympy.cos(x) + (push**2 + y**2) / 100, sl.FiniteHorizon(60, final=20 + 20 * sympy.cos(x) + y**2), [0, 0]
    costs = []
    for result in (sl.ilqr(pendulum, *given, limits=(-6, 6)), sl.plan(pendulum, *given, limits=(-6, 6), starts=4)):
        runs = sl.simulate(pendulum, result, [0, 0], 60, rollouts=4000, rng=0)
        angle, spin = runs.states.transpose(2, 0, 1)
        running = 1 + np.cos(angle[:-1]) + (runs.controls[..., 0] ** 2 + spin[:-1] ** 2) / 100
        costs.append((running.sum(axis=0) + 20 + 20 * np.cos(angle[-1]) + spin[-1] ** 2).mean())
    assert costs[1] < 1.002 * costs[0]
    assert result.cost == pytest.approx(costs[1], rel=0.01)


def test_a_receding_horizon_keeps_from_a_wall_that_moves():
    system, wall = sl.LinearSystem(1, 1, noise=0.01), sl.halfspace([1], place)
    controller = sl.mpc(system, sl.quadratic(1, center=5), sl.FiniteHorizon(5), R=1, avoid=[wall], risk=0.01)
    controller, state = pickle.loads(pickle.dumps(controller)), np.array([-2.0])
    for at in [0] * 12 + [1] * 12:
        state = state + controller(state, place=at)
        assert state[0] < at - 0.1 * norm.isf(0.01)
    assert controller.status.name == "SOLVED"
    assert state[0] > 0.6
    assert sl.simulate(system, controller, -2, 1, rng=0).state_cost == pytest.approx(24.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"avoid": None, "risk": 0.1}, "give avoid"),
        ({"risk": 0}, "risk is 0"),
        ({"risk": 5}, "risk is 5"),
        ({"avoid": [sl.box([0, 0], [1, 1])]}, "dim=4"),
        ({"avoid": [sl.gaussian(np.zeros(4), cov=1)]}, "no region"),
        ({"avoid": [regions(DOOR)[0] / 2]}, "no region"),
        ({"avoid": [regions(DOOR)]}, "31 times"),
        ({"avoid": regions([([0, 0], [0, 1])])}, "thickness"),
        ({"avoid": regions([([place, 0], [place + 1, 1])])}, "place"),
        ({"avoid": [x > 1]}, "halfspace"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(sl.InputError, match=message):
        planned(**options)
