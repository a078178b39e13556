"""Formulas in the horizon and the time, against plain loops and the kernels for a fixed horizon."""

import math
import pickle

import numpy as np
import pytest
import sympy
from sympy import Rational, Sum

import symlmg as sl

T, t = sympy.Symbol("T", integer=True, positive=True), sympy.Symbol("t", integer=True, nonnegative=True)
a, b, c, d = sympy.symbols("a b c d", real=True)
q, s, gamma = sympy.symbols("q s gamma", positive=True)
x, y = sympy.symbols("x y")
USUAL = {a: Rational(-3, 5), b: Rational(1, 2), c: Rational(1, 3), d: Rational(7, 10), q: Rational(1, 7), s: 2}
USUAL[gamma] = Rational(9, 10)
FLIPPED = USUAL | {a: Rational(11, 10), b: Rational(-1, 4), c: -2, d: -2}
TURN = sympy.Matrix([[sympy.cos(d), -sympy.sin(d)], [sympy.sin(d), sympy.cos(d)]])


def function(expr, dim=1):
    return sl.GaussPoly.from_sympy(expr, [x, y][:dim])


def floats(expr, values):
    return np.array(sympy.Matrix(expr).subs(values), dtype=float)


def at(formula, values):
    return float(formula.xreplace({key: sympy.S(value) for key, value in values.items()}).evalf())


@pytest.mark.parametrize(
    ("A", "is_closed"),
    [
        ([[a, 0], [0, c]], True),
        ([[1, d], [0, 1]], True),
        ([[a, 1], [0, a]], True),
        ([[0, 1], [0, 0]], True),
        ([[1, 1], [1, 0]], True),
        (a * TURN, True),
        ([[0, -1], [1, 0]], True),
        ([[Rational(1, 2), Rational(-1, 2)], [Rational(1, 4), Rational(1, 2)]], True),
        ([[a, b], [c, d]], False),
    ],
)
def test_quadratic_costs_follow_the_lyapunov_recursion(A, is_closed):
    system = sl.LinearSystem(A, [[0], [b]], drift=[0, 1], noise=[[q, 0], [0, 0]])
    criterion = sl.FiniteHorizon(T, final=sl.quadratic([[0, 0], [0, s]]), discount=gamma)
    formula = sl.solve_lmg(system, sl.quadratic([[1, 0], [0, 0]]), criterion).value[t].to_sympy([x, y])
    assert formula.has(Sum) != is_closed
    assert not formula.has(sympy.I)
    for values, left in ((USUAL, 0), (USUAL, 1), (USUAL, 5), (FLIPPED, 4)):
        step = np.block([[floats(A, values), np.array([[0], [1]])], [np.array([0, 0, 1])]])
        V, W = floats(sympy.diag(0, s, 0), values), floats(sympy.diag(q, b**2, 0), values)
        for _ in range(left):
            V = np.diag([1, 0, 0]) + float(values[gamma]) * (step.T @ V @ step + np.diag([0, 0, np.trace(V @ W)]))
        point = np.array([0.5, -2, 1])
        found = at(formula, values | {T: left + 2, t: 2, x: 0.5, y: -2})
        assert found == pytest.approx(point @ V @ point / 2, rel=1e-9)


SCALAR = sl.LinearSystem(a, b, drift=c)
CART = sl.LinearSystem([[1, d], [0, 1]], [[0], [b]])
GAMES = {
    "bump": (SCALAR, (x - c) ** 2 * sympy.exp(-(x**2) / s), {}),
    "quartic": (SCALAR, (x - d) ** 4, {"passive": sl.GaussianPolicy(s, K=d, k=1)}),
    "wave": (SCALAR, x * sympy.sin(d * x), {}),
    "geometric": (sl.LinearSystem(1, b), x**2 * sympy.cos(x) + sympy.exp(x), {}),
    "edges": (SCALAR, abs(x) + sympy.Heaviside(x - 1), {}),
    "forgetful": (sl.LinearSystem(0, b), sympy.exp(-(x**2)), {}),
    "late noise": (CART, sympy.Heaviside(x - 1), {}),
    "unblurred": (sl.LinearSystem([[a, 0], [0, a]], [[1], [1]]), sympy.Heaviside(x - y), {}),
    "cart": (CART, sympy.exp(-(x**2) - y**2), {}),
    "open": (sl.LinearSystem([[a, b], [c, d]], [[0], [1]]), sympy.exp(-(x**2)), {}),
    "scaled": (sl.LinearSystem(a, b, scaled_noise=sl.ScaledNoise(state=c)), x**2, {}),
    "mixture": (sl.LinearSystem(a, 1, noise=sl.GaussianMixture([0.75, 0.25], [0, c], [1, s])), x**3, {}),
}


@pytest.mark.parametrize("name", GAMES)
def test_formulas_match_a_fixed_horizon(name):
    system, cost, options = GAMES[name]
    cost = function(cost, system.dim)
    solution = sl.solve_lmg(system, cost, sl.FiniteHorizon(T, final=2 * cost, discount=gamma), **options)
    formula = solution.value[t].to_sympy([x, y][: system.dim])
    assert formula.has(Sum) == (name in ("bump", "wave", "edges", "late noise", "unblurred", "cart", "open"))
    for values, left in ((USUAL, 0), (USUAL, 1), (FLIPPED, 2), (USUAL, 5)):
        fixed = solution.subs({key: float(value) for key, value in values.items()} | {T: left + 1}).value[1]
        expected = fixed([0.5, -2.0] if system.dim > 1 else 0.5)
        assert at(formula, values | {T: left + 1, t: 1, x: 0.5, y: -2}) == pytest.approx(expected, rel=1e-9)


def test_a_geometric_sum_reads_as_by_hand_and_has_its_limit():
    value = sl.solve_lmg(sl.LinearSystem(a, 0), sl.quadratic(2), sl.FiniteHorizon(T)).value[0]
    assert value.to_sympy(x) == x**2 * (1 - a ** (2 * T)) / (1 - a**2)
    assert value.conditions == (sympy.Ne(a**2, 1),)
    for ratio in (1, -1):
        assert (3 * value).subs({a: ratio}).to_sympy(x) == 3 * T * x**2
        assert value.subs({T: 4}).subs({a: ratio})(1.0) == value.subs({a: ratio}).subs({T: 4})(1.0) == 4
    assert sympy.expand(value.diff(a).subs({a: 1}).to_sympy(x) - T * (T - 1) * x**2) == 0
    assert value.diff(a).subs({a: 0}).subs({T: 3})(1.0) == 0
    assert value.diff(a, 2).subs({T: 3, a: 2})(1.0) == 2 + 12 * 4


def test_times_are_checked():
    values = sl.solve_lmg(SCALAR, sl.quadratic(q), sl.FiniteHorizon(T)).value
    assert values[T - 1].to_sympy(x) == values[-2].to_sympy(x) == q * x**2 / 2
    with pytest.raises(sl.InputError, match="past the horizon"):
        values[t].subs({T: 3}).subs({t: 4})
    with pytest.raises(sl.InputError, match="no derivative"):
        values[0].diff(T)
    with pytest.raises(sl.InputError, match="varies in time"):
        sl.solve_lmg(SCALAR, [1, sl.quadratic(q)], sl.FiniteHorizon(2)).value[t]
    assert sl.solve_lmg(sl.LinearSystem(1, 1), 2, sl.FiniteHorizon(10)).value[t].to_sympy() == 20 - 2 * t


def bump_mean(k, pole, start):
    """``E exp(-x_k^2 / 2)`` under unit noise."""
    spread = 1 + sum(pole ** (2 * j) for j in range(k))
    return math.exp(-((pole**k * start) ** 2) / (2 * spread)) / math.sqrt(spread)


@pytest.mark.parametrize("pole", [-0.9, 1.0, 1.01])
def test_lambdify_takes_the_horizon_and_the_time(pole):
    value = sl.solve_lmg(sl.LinearSystem(a, 1), sl.gaussian(0, cov=1), sl.FiniteHorizon(T, discount=gamma)).value[t]
    for discount in (1.0, 0.5):
        expected = [sum(discount**k * bump_mean(k, pole, 2) for k in range(left)) for left in (101, 3)]
        found = value.lambdify([a, gamma, T, t])(2.0, pole, discount, 103, np.array([2, 100]))
        assert found == pytest.approx(expected, rel=1e-12)


def test_a_million_steps_are_doubled():
    steps = 10**6
    walk = sl.solve_lmg(sl.LinearSystem(a, 1), sl.quadratic(2), sl.FiniteHorizon(T)).value[0]
    assert walk.lambdify([a, T])(3.0, 1, steps) == pytest.approx(9 * steps + steps * (steps - 1) / 2, rel=1e-12)
    shaky = sl.LinearSystem(0.5, 0, scaled_noise=sl.ScaledNoise(state=0.5))
    value = sl.solve_lmg(shaky, sl.quadratic(2) + 1, sl.FiniteHorizon(T, final=5)).value[0]
    assert value.subs({T: steps})(3.0) == pytest.approx(9 / (1 - 0.5) + steps + 5, rel=1e-12)


@pytest.mark.parametrize("criterion", [sl.Discounted(gamma), sl.AverageCost()])
def test_a_series_is_a_sum(criterion):
    solution = sl.solve_lmg(sl.LinearSystem(a, 1), sl.gaussian(0, cov=1), criterion)
    formula, is_average = solution.value.to_sympy(x), isinstance(criterion, sl.AverageCost)

    def series(pole):
        limit = bump_mean(400, pole, 2) * is_average
        return sum((1 if is_average else 0.9**k) * (bump_mean(k, pole, 2) - limit) for k in range(400))

    assert formula.has(Sum)
    assert at(formula, USUAL | {x: 2}) == pytest.approx(series(-0.6), rel=1e-12)
    assert sl.lambdify([x, a, gamma], formula)(2, -0.6, 0.9) == pytest.approx(series(-0.6), rel=1e-10)
    slope = (series(-0.6 + 1e-5) - series(-0.6 - 1e-5)) / 2e-5
    assert solution.value.diff(a).subs(USUAL)(2.0) == pytest.approx(slope, rel=1e-7)
    if is_average:
        assert at(solution.average_cost, USUAL) == pytest.approx(bump_mean(400, -0.6, 2))
        assert not all(condition.subs(a, 2) for condition in solution.conditions)


def test_an_open_power_evaluates_and_differentiates():
    system = sl.LinearSystem([[a, b], [c, d]], [[0], [1]])
    value = sl.solve_lmg(system, sl.quadratic([[1, 0], [0, 0]]), sl.FiniteHorizon(T)).value[0]
    numbers, names = USUAL | {T: 6}, [a, b, c, d, T]
    for f in (value, value.diff(b)):
        found = sl.lambdify([x, y, *names], f.to_sympy([x, y]))(1, 2, *(float(numbers[name]) for name in names))
        assert found == pytest.approx(f.subs(numbers)([1.0, 2.0]), rel=1e-12)


def test_a_growing_cost_states_when_it_is_finite():
    value = sl.solve_lmg(sl.LinearSystem(1, 1), function(sympy.exp(q * x**2)), sl.FiniteHorizon(T)).value[0]
    (condition,) = value.conditions
    assert [bool(condition.subs({q: Rational(1, 7), T: steps})) for steps in (4, 5)] == [True, False]
    with pytest.raises(sl.SymlmgError):
        value.subs({q: Rational(1, 7), T: 5})(0.0)


def test_the_solution_checks_pickles_prints_and_acts():
    solution = sl.solve_lmg(SCALAR, sl.gaussian(0, cov=s), sl.FiniteHorizon(T))
    value, numbers = solution.value[t], USUAL | {T: 3}
    assert sl.check(solution, numbers, value=solution.value[0]).ok
    for f in (value, value.diff(a)):
        assert pickle.loads(pickle.dumps(f)).to_sympy() == pickle.loads(pickle.dumps(f.to_sympy()))
    assert "Sum(" in repr(pickle.loads(pickle.dumps(solution)))
    assert r"\sum_{k=0}^{T - t - 1}" in sl.latex(value)
    fixed = sl.solve_lmg(SCALAR.subs(USUAL), sl.gaussian(0, cov=2), sl.FiniteHorizon(3))
    assert solution.subs(numbers).policy(1.0, 0) == pytest.approx(fixed.policy(1.0, 0))
    with pytest.raises(sl.InputError, match="subs"):
        solution.policy(1.0, 0)
    with pytest.raises(sl.InputError, match="product of sums"):
        (value * value).to_sympy()
    assert (value * value).subs(numbers | {t: 0})(1.0) == pytest.approx(fixed.value[0](1.0) ** 2)


def test_the_gain_at_any_time():
    gain = sl.solve_lmg(sl.LinearSystem(1, 1), sl.quadratic(q), sl.FiniteHorizon(T)).policy.K[t][0]
    curvature = q * (T - t - 1)
    assert sympy.cancel(gain - curvature / (1 + curvature)) == 0


@pytest.mark.parametrize("steps", [1500, 10**5])
def test_a_discount_that_barely_beats_the_growth(steps):
    system = sl.LinearSystem([[1.41, 0], [0, 3]], [[0], [1]])
    value = sl.solve_lmg(system, sl.quadratic([[2, 0], [0, 0]]), sl.FiniteHorizon(T, discount=0.5)).value[0]
    ratio = 0.5 * 1.41**2
    assert value.subs({T: steps})([1.0, 0.0]) == pytest.approx((1 - ratio**steps) / (1 - ratio), rel=1e-11)


def test_a_series_needs_only_the_differences_that_it_sees_to_settle():
    system = sl.LinearSystem([[1, 0], [d, 1 - d]], [[0], [1]])
    solution = sl.solve_lmg(system, function(sympy.exp(-((x - y) ** 2)), 2), sl.AverageCost())
    expected = solution.subs({d: 0.7}).value([0.5, -2.0])
    assert at(solution.value.to_sympy([x, y]), USUAL | {x: 0.5, y: -2}) == pytest.approx(expected, rel=1e-8)
    for system, height in ((sl.LinearSystem(2, 1), q), (sl.LinearSystem(1, 1), 1)):
        with pytest.raises(sl.IllPosedError):
            sl.solve_lmg(system, height * sl.gaussian(0, cov=1), sl.AverageCost(), field="exact").value.to_sympy()


def test_the_expectation_of_a_sum_states_its_condition_for_each_step():
    value = sl.solve_lmg(sl.LinearSystem(1, 1), function(sympy.exp(q * x**2)), sl.FiniteHorizon(T)).value[0]
    mean = value.expect(0, s)
    assert mean.free_symbols == {q, s, T}
    assert at(mean, {q: Rational(1, 10), s: 1, T: 2}) == pytest.approx(0.8**-0.5 + 0.6**-0.5)
    with pytest.raises(sl.InputError, match="known number of steps"):
        _ = (2 * value).lambdify([q, T]).source


def test_a_policy_prints():
    assert "K[0]" in repr(sl.solve_lmg(SCALAR, sl.quadratic(q), sl.FiniteHorizon(T)).policy)
    assert "steps=T" in repr(sl.solve_lmg(SCALAR, sl.gaussian(0, cov=s), sl.FiniteHorizon(T)).policy)


def test_the_bellman_equation_is_proved_at_any_time():
    cost = sl.quadratic(q)
    values = sl.solve_lmg(SCALAR, cost, sl.FiniteHorizon(T, discount=gamma)).value
    assert sl.testing.same_function(values[t], cost + gamma * values[t + 1].propagate(a, c, b**2)).same
    bumps = sl.solve_lmg(SCALAR, sl.gaussian(0, cov=1), sl.FiniteHorizon(T)).value
    assert not sl.testing.same_function(bumps[0], bumps[1]).same


def test_a_series_runs_on_to_a_late_bump():
    (x, z), rate, steps = sympy.symbols("x z", real=True), sympy.Symbol("rate", positive=True), np.arange(2000.0)
    bumps = sl.gaussian(0, cov=1) + sl.gaussian(z, cov=1)
    drifting = sl.solve_lmg(sl.LinearSystem(1, 0, drift=1), bumps, sl.Discounted(rate)).value
    fading = sl.solve_lmg(sl.LinearSystem(rate, 0), sl.gaussian(z, cov=1), sl.AverageCost()).value
    for value, values, terms in (
        (drifting, {x: 0, z: 300, rate: 0.96}, 0.96**steps * np.exp(-((steps - [[0], [300]]) ** 2) / 2)),
        (fading, {x: 1e8, z: 100, rate: 0.96}, np.exp(-((1e8 * 0.96**steps - 100) ** 2) / 2)),
    ):
        series = value.to_sympy([x])
        assert sl.lambdify(list(values), series)(*values.values()) == pytest.approx(terms.sum(), rel=1e-9)
        assert float(series.subs(values)) == pytest.approx(terms.sum(), rel=1e-9)


@pytest.mark.parametrize("most_work", [200_000, 400])
def test_many_poles_stay_short_or_give_a_sum(most_work, monkeypatch):
    monkeypatch.setattr("symlmg.lq.any_horizon.sequences.MOST_WORK", most_work)
    steps, poles = sympy.Symbol("steps", integer=True, positive=True), sympy.symbols("a:12", positive=True)
    system, x = sl.LinearSystem(sympy.diag(*poles), sympy.eye(12)), sympy.symbols("x:12")
    formula = sl.solve_lmg(system, sl.quadratic(sympy.eye(12)), sl.FiniteHorizon(steps)).value[0].to_sympy(x)
    assert len(str(formula)) < 3000 and formula.has(sympy.Sum) == (most_work == 400)
    numbers = np.arange(1, 13) / 7.5
    expected = sum((numbers ** (2 * k) + sum(numbers ** (2 * j) for j in range(k))).sum() / 2 for k in range(3))
    found = formula.subs({steps: 3}).doit().subs(dict(zip(poles, numbers)) | dict.fromkeys(x, 1))
    assert float(found) == pytest.approx(expected)
