"""Planning on exact expectations."""

import numpy as np
import pytest
import scipy.optimize
import sympy

import symlmg as sl

from ..helpers import close


def drone(noise=0.0):
    system = sl.LinearSystem.from_continuous(np.eye(4, k=2), np.eye(4)[:, 2:], 0.1, noise=np.diag([0, 0, noise, noise]))
    cost = 60 * sl.gaussian([-2.5, 0], cov=0.25, on=[0, 1], dim=4)
    return (
        system,
        cost,
        sl.FiniteHorizon(40, final=-50 * sl.gaussian([0, 0], cov=1, on=[0, 1], dim=4)),
        [-5, 0.2, 0, 0],
    )


R = 0.05 * np.eye(2)


def clearance(result):
    return np.linalg.norm(result.states[:, :2] - [-2.5, 0], axis=1).min()


def simulated(problem, policy):
    system, cost, criterion, x0 = problem
    runs = sl.simulate(system, policy, x0, 40, rollouts=20_000, cost=cost, R=R, rng=0)
    return runs, runs.cost + criterion.final(runs.states[-1])


def test_the_drone_arrives_and_clears_the_obstacle():
    result = sl.plan(*drone(), R=R)
    assert np.linalg.norm(result.states[-1, :2]) < 0.1 and clearance(result) > 0.5


def test_noise_widens_the_berth_and_the_cost_is_exact():
    problem = drone(0.5)
    calm, noisy = (sl.plan(*given, R=R) for given in (drone(), problem))
    runs, costs = simulated(problem, noisy.policy)
    assert abs(costs.mean() - noisy.cost) < 4 * costs.std() / 20_000**0.5
    close(np.cov(runs.states[20].T), noisy.covariances[20], 0.02)
    assert clearance(noisy) > clearance(calm)
    assert costs.mean() < simulated(problem, sl.ilqr(*problem, R=R, controls=calm).policy)[1].mean()


def test_limits_under_noise():
    problem = drone(0.03)
    result, bold = (sl.plan(*problem, R=R, limits=(-1, 1), headroom=headroom) for headroom in (True, False))
    runs, costs = simulated(problem, result.policy)
    assert abs(costs.mean() - result.cost) < 4 * np.hypot(costs.std() / 20_000**0.5, result.standard_error)
    assert abs(runs.controls).max() <= 1 and abs(bold.controls).max() <= 1 + 1e-12
    assert result.saturation < 0.05 < bold.saturation and bold.cost < result.cost < -20


@pytest.mark.parametrize("limit", [0.8, 1, 1.5])
@pytest.mark.parametrize(("noise", "headroom"), [(0, True), (0.03, True), (0.03, False)])
def test_tight_limits_do_not_hide_the_goal(limit, noise, headroom):
    result = sl.plan(*drone(noise), R=R, limits=(-limit, limit), headroom=headroom)
    assert np.linalg.norm(result.states[-1, :2]) < 1 and result.cost < -20


def test_gains_and_offsets_match_a_general_optimiser():
    cost = 2 * sl.gaussian(0.5, cov=0.3) + sl.quadratic(1)

    def expected(theta):
        mean, variance, total = 1.0, 0.2, 0
        for u, K in theta.reshape(3, 2):
            total += cost.expect(mean, variance) + (u**2 + K**2 * variance) / 4
            mean, variance = mean + u, (1 - K) ** 2 * variance + 0.1
        return total + cost.expect(mean, variance)

    result = sl.plan(sl.LinearSystem(1, 1, noise=0.1), cost, sl.FiniteHorizon(3, final=cost), 1, R=0.5, cov=0.2)
    best = min(scipy.optimize.minimize(expected, np.array([u, 0.5, 0, 0.5, 0, 0.5])).fun for u in (-1.5, 0.5))
    close([result.cost, expected(np.column_stack([result.controls, result.K[:, 0]]))], [best, best], 1e-7)


def test_quadratic_costs_give_lqr():
    system, criterion = drone(0.3)[0], sl.FiniteHorizon(20, final=np.eye(4), discount=0.95)
    result = sl.plan(system, sl.quadratic(np.eye(4)), criterion, np.ones(4), R=R)
    regulator = sl.lqr(system, np.eye(4), R, criterion)
    close(result.cost, regulator.value[0](np.ones(4)))
    close(result.K, regulator.K, 1e-7)


def test_the_plan_serves_as_a_passive_policy_and_exports(tmp_path):
    system, cost, criterion, x0 = problem = drone(0.1)
    result = sl.plan(*problem, R=R, limits=(-50, 50))
    effort = (
        0.05
        * (
            (result.controls**2).sum()
            + np.trace(result.K @ result.covariances[:-1] @ result.K.mT, axis1=1, axis2=2).sum()
        )
        / 2
    )
    close(
        sl.solve_lmg(system, cost, criterion, passive=result.exploring(np.zeros((2, 2)), clipped=False)).value[0](x0)
        + effort,
        result.cost,
    )
    game = sl.solve_lmg(system, cost, criterion, passive=result.exploring(0.1 * np.eye(2), clipped=False))
    assert np.linalg.norm(sl.simulate(system, game.policy, x0, 40, rng=0).states[-1, :2]) < 0.5
    assert sl.export(result, tmp_path / "plan.c").table_bytes == 40 * 10 * 8


def test_refusals():
    with pytest.raises(sl.IllPosedError, match="unbounded"):
        sl.plan(sl.LinearSystem(1, 1), -sl.quadratic(5), sl.FiniteHorizon(4), 1, R=1)
    with pytest.raises(sl.InputError, match="crossed"):
        sl.plan(*drone(), R=R, limits=(1, 0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"headroom": "no"}, sl.InputError, "headroom"),
        ({"rng": "seed"}, sl.InputError, "rng"),
        ({"starts": 0}, sl.InputError, "starts"),
        ({"R": sympy.Symbol("r", positive=True)}, sl.InputError, "free: r"),
        ({"R": np.ones((3, 1, 1))}, sl.InputError, "R has 3 time steps"),
        ({"cov": sympy.Symbol("s", positive=True)}, sl.InputError, "free: s"),
        ({"controls": sympy.Symbol("u")}, sl.InputError, "free: u"),
        ({"system": sl.LinearSystem(1)}, sl.InputError, "no B"),
        ({"system": sl.LinearSystem(1, 1, noise=1, C=np.ones((3, 1, 1)))}, sl.InputError, "C has 3 time steps"),
        ({"system": sl.LinearSystem(1, 1, scaled_noise=sl.ScaledNoise(state=1))}, sl.InputError, "Gaussian noise"),
        ({"system": sl.LinearSystem(np.eye(200), np.eye(200))}, sl.LimitError, "states and controls"),
        ({"criterion": sl.Discounted(0.9)}, sl.InputError, "FiniteHorizon"),
        ({"criterion": sl.FiniteHorizon(2_000_000)}, sl.LimitError, "steps"),
        ({"criterion": sl.FiniteHorizon(1_000_000), "starts": 10_000}, sl.LimitError, "numbers"),
        ({"criterion": sl.FiniteHorizon(1_000_000), "limits": (-1, 1)}, sl.LimitError, "numbers"),
        ({"system": sl.LinearSystem(1e60, 1, noise=1), "limits": (-1, 1)}, sl.IllPosedError, "overflows"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(change, error, message):
    given = {"system": sl.LinearSystem(1, 1, noise=1), "cost": sl.quadratic(1), "criterion": sl.FiniteHorizon(5)}
    with pytest.raises(error, match=message):
        sl.plan(**given | {"x0": 1, "R": 1} | change)


def test_a_warm_start_must_fit():
    result = sl.plan(sl.LinearSystem(1, 1), sl.quadratic(1), sl.FiniteHorizon(5), 1, R=1)
    close(result.shifted(2).controls, result.controls[[2, 3, 4, 4, 4]])
    for steps in (-1, 1.5):
        with pytest.raises(sl.InputError, match="steps"):
            result.shifted(steps)
    with pytest.raises(sl.InputError, match="another system"):
        sl.plan(*drone(), R=R, controls=result)


def test_a_search_that_stops_short_is_refused(monkeypatch):
    monkeypatch.setattr("symlmg.planning.feedback.linear_plan.FINAL_ITERATIONS", 0)
    problem = sl.LinearSystem(1, 1, noise=0.1), 2 * sl.gaussian(0.5, cov=0.3) + sl.quadratic(1), sl.FiniteHorizon(3), 1
    with pytest.raises(sl.ConvergenceError, match="stopped short") as caught:
        sl.plan(*problem, R=0.5)
    monkeypatch.undo()
    close(sl.plan(*problem, R=0.5, controls=caught.value.last).cost, caught.value.last.cost, 1e-3)
