"""iLQR, DDP and CEM, against SciPy's optimisers and known optima."""

import gymnasium
import numpy as np
import pytest
import scipy.optimize
import sympy

import symlmg as sl
from symlmg.planning.trajectories.differentiable import model_of

from ...helpers import close, report

x, v, u, w, r = sympy.symbols("x v u w r")
INTEGRATOR = sl.NonlinearSystem([x + u], [x], [u])
both = pytest.mark.parametrize("solve", [sl.ilqr, sl.ddp])


@both
@pytest.mark.parametrize("limits", [None, ([-0.4, -1], [0.3, 0.1])])
def test_the_optimum_of_a_general_optimiser(solve, limits, stage):
    dynamics = [x + sympy.sin(v) / 2 + u, v + w * sympy.cos(x) / 2 + u / 3]
    cost, final = x**2 + (v - 1) ** 2 + u**2 + u * w + w**2, 3 * x**2
    step, stage, last = (sympy.lambdify([x, v, u, w], expr) for expr in (dynamics, cost, final))

    def total(controls):
        state, paid = [1, -0.5], 0
        for t, control in enumerate(controls.reshape(5, 2)):
            paid, state = paid + 0.9**t * stage(*state, *control), step(*state, *control)
        return paid + 0.9**5 * last(*state, 0, 0)

    system = sl.NonlinearSystem(dynamics, [x, v], [u, w])
    horizon = sl.FiniteHorizon(5, final=final, discount=0.9)
    result = solve(system, cost, horizon, [1, -0.5], limits=limits, tolerance=1e-13)
    best = scipy.optimize.minimize(total, np.zeros(10), bounds=limits and list(zip(*limits)) * 5, tol=1e-14)
    close([result.cost, total(result.controls)], [best.fun] * 2, 1e-9)
    close(result.controls.ravel(), best.x, 1e-4)
    close(sl.simulate(system, result.policy, [1, -0.5], 5).states, result.states)
    if solve is sl.ddp:
        moved = solve(system, cost, horizon, [1.0001, -0.5], limits=limits, controls=result, tolerance=1e-13)
        close(moved.controls[0], result.policy([1.0001, -0.5], 0), 1e-6)


@both
def test_stationary_points_that_are_not_minima(solve, stage):
    bump = solve(INTEGRATOR, 0, sl.FiniteHorizon(1, final=4 * sl.gaussian(0, cov=1)), 0, R=1)
    close(abs(bump.controls), [[np.sqrt(2 * np.log(4))]], 1e-5)
    # Here only the dynamics curve, so the Gauss-Newton model sees a minimum.
    curved = solve(sl.NonlinearSystem([x - u**2], [x], [u]), u**2, sl.FiniteHorizon(1, final=x**2), 3)
    close(curved.cost, 2.75, 1e-8)
    close(solve(INTEGRATOR, u**6 - u**4, sl.FiniteHorizon(1), 0).cost, -4 / 27, 1e-8)
    assert solve(INTEGRATOR, x**2, sl.FiniteHorizon(3), 1).cost == pytest.approx(1)


@both
def test_tracking_in_every_form_with_no_recompiling(solve):
    expected, reference = np.array([[12], [11], [8]]) / 13, np.arange(4)
    final = sl.FiniteHorizon(3, final=(x - 3) ** 2)
    close(solve(INTEGRATOR, [(x - k) ** 2 + u**2 for k in range(3)], final, 0).controls, expected)
    close(
        solve(sl.LinearSystem(1, 1), [sl.quadratic(2, center=k) for k in range(3)], final, 0, R=2, x=x, u=u).controls,
        expected,
    )
    system = sl.NonlinearSystem([x + w * u], [x], [u])
    close(
        solve(
            system, (x - r) ** 2 + u**2, sl.FiniteHorizon(3, final=(x - r) ** 2), 0, parameters={r: reference, w: 1}
        ).controls,
        expected,
    )
    misses = model_of.cache_info().misses
    solve(system.subs({w: 2}), (x - r) ** 2 + u**2, sl.FiniteHorizon(9, final=(x - r) ** 2), 0, parameters={r: 5})
    assert model_of.cache_info().misses == misses


def test_runge_kutta_and_receding_horizon():
    pendulum = sl.NonlinearSystem.from_continuous([v, u + sympy.sin(x)], [x, v], [u], 0.1)
    exact = scipy.integrate.solve_ivp(
        lambda t, s: [s[1], 0.3 + np.sin(s[0])], (0, 0.1), [1, 2], rtol=1e-12, atol=1e-12
    ).y[:, -1]
    close(pendulum.step([1, 2], 0.3), exact, 1e-6)
    close(sl.NonlinearSystem.from_continuous([v, u], [x, v], [u], 0.1, method="euler").step([1, 2], 3), [1.2, 2.3])
    problem = pendulum, x**2 + v**2 + u**2, sl.FiniteHorizon(60)
    first = sl.ilqr(*problem, [3, 0])
    assert sl.ilqr(*problem, first.states[1], controls=first.shifted()).iterations < first.iterations / 2


@both
def test_failures_name_their_cause(solve, stage):
    unstable = sl.NonlinearSystem([3 * x + u], [x], [u]), x**2 + u**2, sl.FiniteHorizon(400, final=x**2), 1
    for arguments, options, words in [
        ((INTEGRATOR, (x**2 + u**2 - 6 * x * u) / 2, sl.FiniteHorizon(2), 1), {}, "unbounded"),
        ((INTEGRATOR, u, sl.FiniteHorizon(2), 1), {}, "unbounded"),
        (unstable, {"controls": 0}, "first rollout"),
        ((INTEGRATOR, r * u**2, sl.FiniteHorizon(2), 1), {}, "symbol r is unknown"),
        ((INTEGRATOR, u**2, sl.FiniteHorizon(2), 1), {"limits": (1, -1)}, "crossed"),
        ((INTEGRATOR, u**2, sl.Discounted(0.9), 1), {}, "FiniteHorizon"),
    ]:
        with pytest.raises(sl.InputError, match=words):
            solve(*arguments, **options)
    close(solve(*unstable).cost, 9.109772228646444)
    close(solve(*unstable, controls=sl.GaussianPolicy(0, K=3)).cost, 9.109772228646444)
    with pytest.raises(sl.ConvergenceError, match="max_iterations") as error:
        solve(INTEGRATOR, (u - 5) ** 4, sl.FiniteHorizon(1), 0, max_iterations=2)
    assert error.value.last.cost < 625


@both
def test_reported_cases(solve):
    given, expected = report("ilqr-box-limits")
    final = sl.FiniteHorizon(2, final=10 * (x - 2.8) ** 2)
    result = solve(sl.NonlinearSystem([2 * x + u], [x], [u]), u**2, final, 0, limits=(given["u_min"], given["u_max"]))
    close([*result.controls.ravel(), result.cost], [*expected["u"], expected["cost"]])
    close(
        solve(INTEGRATOR, u**2 / 2, sl.FiniteHorizon(1, final=4 * sympy.exp(-(x**2) / 2)), 0).cost,
        report("ilqr-head-on-obstacle")[1]["cost"],
    )
    close(
        solve(INTEGRATOR, [(x - k) ** 2 + u**2 for k in range(3)], sl.FiniteHorizon(3, final=(x - 3) ** 2), 0).cost,
        report("ilqr-tracking")[1]["cost"],
    )


@both
def test_a_start_is_found_where_zero_controls_have_no_finite_cost(solve):
    runaway = sl.NonlinearSystem([x + v / 10, v + (x + x**3 + u) / 10], [x, v], [u]), x**2 + v**2 + u**2
    held = solve(*runaway, sl.FiniteHorizon(200), [0.5, 0], controls=sl.GaussianPolicy(0, K=[[4, 4]]))
    close(solve(*runaway, sl.FiniteHorizon(200), [0.5, 0]).cost, held.cost, 1e-8)
    # With logarithmic utility and output x^a, the last consumption is the share 1 / (1 + discount) of the output.
    horizon = sl.FiniteHorizon(10, final=-sympy.log(x), discount=0.9)
    growth = solve(sl.NonlinearSystem([x**0.3 - u], [x], [u]), -sympy.log(u), horizon, 1, limits=(0, None))
    close(growth.controls[-1], growth.states[-2] ** 0.3 / 1.9, 1e-4)


@both
@pytest.mark.parametrize("other", [0.9 * v, v + w])
def test_a_heavy_part_does_not_stop_a_light_one_early(solve, other):
    light, horizon = (x**4 + u**2) / 2, sl.FiniteHorizon(10)
    alone = solve(sl.NonlinearSystem([x + sympy.sin(u)], [x], [u]), light, horizon, 3)
    system = sl.NonlinearSystem([x + sympy.sin(u), other], [x, v], [u, w])
    close(solve(system, light + 1e8 * (v**2 + w**2), horizon, [3, 1]).controls[:, 0], alone.controls[:, 0], 2e-3)


def test_cem_on_symbols_and_on_functions():
    problem = (
        sl.NonlinearSystem([x + sympy.sin(u)], [x], [u]),
        x**2 + u**2,
        sl.FiniteHorizon(6, final=x**2, discount=0.9),
    )
    plain = (
        lambda x, u: x + np.sin(u),
        lambda x, u: x**2 + u**2,
        sl.FiniteHorizon(6, final=lambda x: x**2, discount=0.9),
    )
    best = sl.ilqr(*problem, 2, limits=(-0.6, 1))
    for given in (problem, plain):
        result = sl.cem(*given, 2, limits=(-0.6, 1), rng=0)
        close(result.cost, best.cost, 1e-6)
        close(result.states, best.states, 1e-2)
    with pytest.raises(sl.InputError, match="returned NaN"):
        sl.cem(lambda x, u: np.sqrt(u), *plain[1:], 2, rng=0)


def test_cem_holds_the_real_pendulum_up():
    env = gymnasium.make("Pendulum-v1")
    env.reset(seed=0, options={"x_init": 0.3, "y_init": 0.1})
    result = None
    for _ in range(12):
        result = sl.cem(
            env, None, sl.FiniteHorizon(8), None, controls=result and result.shifted(), samples=32, iterations=4, rng=0
        )
        env.step(result.controls[0])
        close(env.unwrapped.state, result.states[1])
    assert abs(env.unwrapped.state[0]) < 0.1


def test_a_repeated_call_reads_its_problem_once(monkeypatch):
    from symlmg.planning import problem_structure

    problem = sl.LinearSystem(1, 1), 0, sl.FiniteHorizon(2, final=sl.quadratic(1))
    first = sl.ilqr(*problem, 3, R=1)
    monkeypatch.setattr(problem_structure, "_bound", None)
    close(sl.ilqr(*problem, 6, R=1).states, 2 * first.states)
