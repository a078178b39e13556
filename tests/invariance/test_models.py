"""Models, sampling and simulation: other units and origins, symbols, and every spelling of the same input."""

import pickle
import sys
import time

import mpmath
import numpy as np
import pytest
import scipy.optimize
import sympy

import symlmg as sl

from ..exporting.targets import build
from ..helpers import close

EYE = np.eye(2)


@pytest.mark.parametrize("seed", range(8))
def test_sampling_in_other_units(seed):
    rng = np.random.default_rng(seed)
    A, B, root = rng.normal(size=(3, 3)) * 3, rng.normal(size=(3, 2)), rng.normal(size=(3, 1))
    units = 10 ** rng.uniform(-8, 8, (3, 1))
    plain = sl.LinearSystem.from_continuous(A, B, 0.3, noise=root @ root.T)
    scaled = sl.LinearSystem.from_continuous(
        A * units / units.T, B * units, 0.3, noise=(units * root) @ (units * root).T
    )
    close(scaled.A / units * units.T, plain.A)
    close(scaled.B / units, plain.B)
    close(scaled.noise / units / units.T, plain.noise)


@pytest.mark.parametrize("first", [-2.0, -1e-12, 0, 0.5])
@pytest.mark.parametrize("form", ["triangular", "spring"])
def test_sampling_in_symbols_holds_where_its_formula_divides_by_zero(form, first):
    a = sympy.Symbol("a", real=True)

    def sampled(a):
        A = [[0, 1], [0, a]] if form == "triangular" else [[0, 1], [a, 0]]
        return sl.LinearSystem.from_continuous(A, [0, 1], sympy.S.Half, noise=[0, 1])

    found, expected = pickle.loads(pickle.dumps(sampled(a))).subs({a: first}), sampled(float(first))
    for name in ("A", "B", "noise"):
        close(getattr(found, name), getattr(expected, name), 1e-13)


def test_substituting_floats_keeps_their_digits():
    a, b = sympy.symbols("a b")
    system = sl.LinearSystem((sympy.exp(a) - 1) / a, 1 - 10 * b).subs({a: 1e-13, b: 0.1})
    assert float(system.A[0, 0]) == float(mpmath.expm1(1e-13) / 1e-13) and abs(system.B[0, 0]) < 1e-50


def test_a_key_is_never_mistaken_for_a_symbol():
    gain, count, twin = sympy.Symbol("gain"), sympy.Symbol("count", integer=True), sympy.Symbol("gain", positive=True)
    system = sl.LinearSystem(gain, count)
    assert system.subs({"gain": 2, count: 3.0, "spare": 1}).A[0, 0] == 2
    for values, cause in [({"gian": 2}, "gian"), ({count: 2.5}, "integer"), ({gain: 1, "gain": 2}, "both")]:
        with pytest.raises(sl.InputError, match=cause):
            system.subs(values)
    noisy = sl.LinearSystem(twin, 1, noise=sl.GaussianMixture([0.5, 0.5], [[gain], [0]], 1))
    assert noisy.subs({twin: 2}).noise.free_symbols == {gain}


def test_conditions_print():
    p, w = sympy.symbols("p w")
    system = sl.LinearSystem(1, 1, noise=sl.GaussianMixture([p, 1 - p], [[0], [1]], w))
    for values, holds in [
        ({p: 0.5, w: 1}, True),
        ({p: 2, w: 1}, False),
        ({p: -1, w: 1}, False),
        ({p: 0, w: -1}, False),
    ]:
        assert all(condition.subs(values) for condition in system.conditions) == holds
    assert all(str(c) in repr(system) and sympy.latex(c) in system._repr_latex_() for c in system.conditions)


@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_next_state_is_the_step(method, stage):
    x, v, u, k, h = sympy.symbols("x v u k h")
    free = sl.NonlinearSystem.from_continuous([v, u - k * sympy.sin(x)], [x, v], [u], h, method=method)
    system = free.subs({k: 1, h: 0.25}).subs({k: 3})
    expected = system.step([0.4, -1], [2])
    close(sl.NonlinearSystem(system.next_state, system.x, system.u).step([0.4, -1], [2]), expected)
    close([entry.subs({x: 0.4, k: 3, h: 0.25}) for entry in free.step([x, -1], [2])], expected)
    close(free.subs({h: 0.25}).subs({k: 3 * u / 2}).step([0.4, -1], [2]), expected)


def test_linear_steps_in_symbols_and_on_empty_batches():
    a, x = sympy.symbols("a x")
    assert sl.LinearSystem(a, 2, drift=1).step(x, 3).tolist() == [a * x + 7]
    assert sl.LinearSystem(EYE, [0, 1]).step(np.zeros((0, 2)), np.zeros((0, 1))).shape == (0, 2)
    with pytest.raises(sl.InputError, match="no controls"):
        sl.LinearSystem(0.5).step(1, 1)


def test_one_variance_serves_every_state():
    assert sl.LinearSystem(EYE, noise=0.1).noise.tolist() == (0.1 * EYE).tolist()
    assert sl.LinearSystem(EYE, C=EYE, sensor_noise=[1, 2]).sensor_noise.tolist() == [[1, 0], [0, 2]]
    assert sl.GaussianPolicy(3, K=EYE).cov.tolist() == (3 * EYE).tolist()
    with pytest.raises(sl.InputError, match="each component or for each state"):
        sl.GaussianMixture([0.5, 0.5], EYE, [1, 2])


def test_masks_and_large_integers_survive_lists():
    readings = np.ma.masked_equal([[1, 1], [-999, 2], [3, 3]], -999)
    system, prior = sl.LinearSystem(EYE, noise=1, C=EYE, sensor_noise=1), {"mean": [0, 0], "cov": 1}
    for y in (readings, list(readings), tuple(readings)):
        close(sl.kalman_filter(system, y, **prior).mean[:, 0], [0.5, 0.5, 16 / 7])
    assert sl.LinearSystem(EYE, [2**63 + 1, -1]).B[0, 0] - 2**63 == 1


@pytest.mark.parametrize(
    "limits",
    [[(-1, 1), (-1, 1)], [[-2, 2], [-1, 3]], np.array([[0, 5], [1, 10]]), ([-1, 1], [-1, 1]), [(-2, -1), (1, 2)]],
    ids=str,
)
def test_limits_that_may_be_a_range_for_each_control_are_refused(limits):
    with pytest.raises(sl.InputError, match="two readings"):
        sl.GaussianPolicy(EYE, limits=limits)


@pytest.mark.parametrize("solver", ["ilqr", "ddp", "cem", "plan", "simulate", "policy"])
@pytest.mark.parametrize(
    "limits", [([-1, 5], [1, 10]), scipy.optimize.Bounds([-1, 5], [1, 10])], ids=["pair", "bounds"]
)
def test_clear_limits_are_taken_everywhere(solver, limits):
    system, cost, start = sl.LinearSystem(EYE, EYE), sl.quadratic(EYE), [4, 0]
    horizon = sl.FiniteHorizon(1, final=cost)
    if solver == "policy":
        found = sl.solve_lmg(system, cost, horizon).policy(start, 0, limits=limits)
    elif solver == "simulate":
        found = sl.simulate(system, sl.lqr(system, EYE, EYE, horizon), start, 1, limits=limits).controls[0]
    else:
        seeded = {"rng": 0} if solver == "cem" else {}
        found = getattr(sl, solver)(system, cost, horizon, start, R=EYE, limits=limits, **seeded).policy(start, 0)
    close(found, [-1, 5], 1e-2)


@pytest.mark.parametrize("source", ["system", "policy", "adversary", "disturbance"])
def test_a_transposed_batch_is_refused(source):
    starts = np.arange(6.0).reshape(3, 2)
    parts = {"system": lambda x, u: x + u, "policy": lambda x, t: -x, source: lambda x, *rest: x.T}
    with pytest.raises(sl.InputError, match=f"{source} returned shape .* transposed"):
        sl.simulate(x0=starts, steps=1, **parts | ({"system": sl.LinearSystem(EYE, EYE)} if source != "system" else {}))


def test_flat_results_for_one_state_are_one_for_each_rollout():
    run = sl.simulate(
        sl.LinearSystem(1, 1), lambda x, t: -x[:, 0], [1, 2, 3], 2, disturbance=lambda x, t: 2 * x[:, 0], cost=abs
    )
    assert run.states[-1, :, 0].tolist() == [4, 8, 12] and run.cost.tolist() == [3, 6, 9]


def test_the_estimator_knows_the_limits():
    plant = sl.LinearSystem(1, 1)
    design = sl.LinearSystem(1, 1, noise=1e-4, C=1, sensor_noise=1)
    regulator = sl.lqg(design, 1, 1, sl.AverageCost())
    noiseless = sl.LinearSystem(1, 1, C=1)
    seen = sl.simulate(noiseless, regulator.controller, 10, 30, limits=(-1, 1)).states
    close(seen, sl.simulate(plant, regulator.policy, 10, 30, limits=(-1, 1)).states)


def test_wider_actuators_keep_a_policys_own_limits():
    policy = sl.GaussianPolicy(0, K=1, limits=(-1, 1))
    assert sl.simulate(sl.LinearSystem(1, 1), policy, 5, 1, limits=(-3, 3)).controls.item() == -1


@pytest.mark.parametrize("seed", range(4))
def test_noise_is_drawn_in_any_units(seed):
    rng = np.random.default_rng(seed)
    root, units = rng.normal(size=(3, 2)), 10 ** rng.uniform(-9, 9, 3)
    system = sl.LinearSystem(np.eye(3), noise=np.outer(units, units) * (root @ root.T))
    drawn = system.step(np.zeros((40_000, 3)), None, rng=rng) / units
    close(np.cov(drawn.T), root @ root.T, 0.04)
    close(drawn @ np.cross(*root.T), 0, 1e-6)


def test_long_work_needs_no_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    monkeypatch.setattr("symlmg.progress.QUIET_SECONDS", 0)
    assert sl.sweep(time.sleep, [0.01] * 3) == [None] * 3


def test_short_names_in_plots():
    from matplotlib.figure import Figure

    line = sl.plot.trajectories(np.zeros((5, 3)), on=np.array([2, 0]), ax=Figure().gca(), lw=3, c="k").lines[0]
    assert (line.get_linewidth(), line.get_color()) == (3, "k")


def test_a_discount_whose_assumptions_rule_it_out_is_refused():
    for gamma in (sympy.Symbol("g", negative=True), 1 + sympy.Symbol("r", nonnegative=True)):
        with pytest.raises(sl.InputError, match="from 0 to below 1"):
            sl.Discounted(gamma)


@pytest.mark.parametrize("criterion", [sl.AverageCost(), sl.FiniteHorizon(2)], ids=["stationary", "finite"])
def test_a_regulators_policy_keeps_its_conditions(criterion, tmp_path):
    q = sympy.Symbol("q", real=True)
    policy = sl.lqr(sl.LinearSystem(1, 1), q, 1, criterion).policy
    expected = sl.lqr(sl.LinearSystem(1, 1), 2.0, 1, criterion).policy(1.0, 0)
    close(policy.subs({q: 2})(1.0, 0), expected)
    assert "conditions" in repr(policy) and not policy.subs({q: 2}).conditions
    with pytest.raises(sl.InputError, match="break the condition"):
        policy.subs({q: -5})
    control, step = build(policy, tmp_path, "numpy", safe=0.25), [0] * (policy.steps is not None)
    close([control("control", [1.0], *step, weight) for weight in (2, -5)], [expected, [0.25]])


def test_a_second_value_for_the_step_reaches_the_noise():
    x, u, dt = sympy.symbols("x u dt", real=True)
    system = sl.NonlinearSystem.from_continuous([u - x], x, u, dt, noise=3).subs({dt: 1})
    assert pickle.loads(pickle.dumps(system)).subs({dt: 2}).noise.item() == 6


@pytest.mark.parametrize("declared", [{}, {"real": True}, {"positive": True}], ids=str)
def test_sampling_a_spring_that_may_or_may_not_oscillate(declared):
    k, c = sympy.symbols("k c", **declared)

    def sampled(k, c):
        return sl.LinearSystem.from_continuous([[0, 1], [-k, -c]], [1, 2], sympy.S.Half, noise=[[2, 1], [1, 3]])

    system = sampled(k, c)
    for values in [(4.0, 1.0), (1.0, 3.0), *[(-2.0, -1.0)] * ("positive" not in declared)]:
        for name in ("A", "B", "noise"):
            formula, expected = sympy.Matrix(getattr(system, name)), getattr(sampled(*values), name)
            close(formula.subs(dict(zip((k, c), values))), expected)
            close(sl.lambdify([k, c], formula)(*values), expected)


def test_an_undamped_spring_reads_as_in_a_textbook():
    w, h = sympy.symbols("w h")
    assert sl.LinearSystem.from_continuous([[0, 1], [-(w**2), 0]], [0, 1], h).A[0].tolist() == [
        sympy.cos(h * w),
        sympy.sin(h * w) / w,
    ]


SQUARE = sl.LinearSystem([[1, 0.1], [0, 1]], [0, 0.1])
GAIN = np.array([[1.0, 2.0]])
TWO_STARTS = [[1.0, 0.0], [3.0, -1.0]]


@pytest.mark.parametrize(
    "policy",
    [
        lambda x, t: -GAIN @ x,
        lambda x, t: -GAIN @ (x - 1),
        lambda x, t: -np.dot(GAIN, x),
        lambda x, t: -GAIN.dot(x),
        lambda x, t: -x[0] - 2 * x[1],
    ],
)
def test_a_policy_of_one_state_is_refused_on_a_square_batch(policy):
    with pytest.raises(sl.InputError, match="one state"):
        sl.simulate(SQUARE, policy, TWO_STARTS, 3)


@pytest.mark.parametrize(
    "policy",
    [lambda x, t: -x @ GAIN.T, lambda x, t: -x.T[0] - 2 * x.T[1], lambda x, t: [-GAIN @ row for row in x]],
)
def test_a_policy_of_batches_runs_on_a_square_batch(policy):
    expected = sl.simulate(SQUARE, sl.GaussianPolicy(0, K=GAIN), TWO_STARTS, 3).states
    np.testing.assert_allclose(sl.simulate(SQUARE, policy, TWO_STARTS, 3).states, expected)


def test_a_plain_policy_of_batches_is_called_once_for_each_step():
    seen = []

    def policy(x, t):
        seen.append(t)
        return -x @ GAIN.T - x[:, :1]

    sl.simulate(SQUARE, policy, TWO_STARTS, 3)
    assert seen == [0, 1, 2]


def test_a_huge_variance_hides_no_negative_one():
    with pytest.raises(sl.InputError, match="negative variance"):
        sl.LinearSystem(np.eye(2), noise=np.diag([1e20, -1e-3]))
    assert sl.LinearSystem(np.eye(2), noise=np.diag([1, -1e-17])).dim == 2


def test_a_sampled_system_states_what_it_divides_by():
    a = sympy.Symbol("a")
    system = sl.LinearSystem.from_continuous(a, 1, 1)
    assert system.conditions == (sympy.Ne(a, 0),)
    assert system.subs({a: 0}).B[0, 0] == 1
    regulator = sl.lqr(system, 1, 1, sl.FiniteHorizon(2, final=1))
    assert regulator.subs({a: 0}).K[0][0, 0] == sympy.Rational(3, 5)
    assert sl.LinearSystem.from_continuous(sympy.Symbol("a", negative=True), 1, 1).conditions == ()
