"""The steps of regulators, games and filters in matrices equal those of the kernels, at every size."""

import pickle
import runpy

import numpy as np
import pytest
import sympy
from sympy import Rational

import symlmg as sl

from .symbols import (
    SIZES,
    SYMBOLS,
    A,
    B,
    C,
    D,
    E,
    K,
    L,
    N,
    P,
    Q,
    R,
    U,
    V,
    W,
    agree,
    b,
    d,
    evaluated,
    k,
    m,
    mu,
    n,
    p,
    q,
    r,
    u,
    values_at,
    x,
    y0,
    y1,
    y2,
    z,
)

HALF = Rational(1, 2)


def plant(v, **more):
    return sl.LinearSystem(v[A], v[B], noise=v[W], drift=v[b], **more)


def regulator(v, criterion, **options):
    terms = {"N": v[N], "q": v[q], "r": v[r], "reference": v[z], "control_reference": v[u]}
    if "gamma" in options:
        return sl.lq_game(plant(v), v[Q], v[R], criterion, D=v[D], **terms, **options)
    return sl.lqr(plant(v), v[Q], v[R], criterion, **terms, **options)


OPTIONS = [{}, {"gamma": 4}, {"risk_aversion": Rational(1, 5)}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_riccati_steps(options):
    found = regulator(SYMBOLS, sl.FiniteHorizon(2, final=V, discount=HALF), **options)
    formulas = [found.S[0], found.K[0], found.k[0], found.constant[1], found.value[1](x), found.policy(x, 1)]
    for v in map(values_at, SIZES):
        kernel, state = regulator(v, sl.FiniteHorizon(2, final=v[V], discount=0.5), **options), v[x].ravel()
        expected = kernel.S[0], kernel.K[0], kernel.k[0], kernel.constant[1], kernel.value[1](state)
        for formula, value in zip(formulas, [*expected, kernel.policy(state, 1)]):
            agree(formula, v, value)
        if "gamma" in options:
            agree(found.adversary(x, 1), v, kernel.adversary(state, 1))
    np.testing.assert_allclose(found.policy.subs(v).K, kernel.K)


def test_the_textbook_step():
    found = sl.lqr(sl.LinearSystem(A, B), Q, R, sl.FiniteHorizon(1, final=V))
    assert found.K[0] == (R + B.T * V * B).inv() * B.T * V * A
    assert found.S[0] == Q + A.T * V * A - A.T * V * B * found.K[0]
    assert "R + B.T*V*B is positive definite" in repr(found)
    weights = sl.positive_semidefinite("Q", n), sl.positive_definite("R", m)
    assert not sl.lqr(sl.LinearSystem(A, B), *weights, sl.FiniteHorizon(9)).conditions


def test_a_symbolic_step_is_in_terms_of_the_next():
    t, horizon = sympy.symbols("t H", integer=True, positive=True)
    found = sl.lqr(sl.LinearSystem(A, B), Q, R, sl.FiniteHorizon(horizon, final=V))
    following = sympy.MatrixSymbol("S_{t+1}", n, n)
    assert found.S[horizon] == V and found.K[t].xreplace({following: V}) == found.K[horizon - 1]
    v = values_at(SIZES[2])
    kernel = sl.lqr(sl.LinearSystem(v[A], v[B]), v[Q], v[R], sl.FiniteHorizon(30, final=v[V]))
    np.testing.assert_allclose(found.subs(v | {horizon: 30}).S, kernel.S)
    agree(found.equations[0].rhs, v | {following: kernel.S[4]}, kernel.S[3])


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_stationary_equations_hold(options):
    for criterion in (sl.AverageCost(), sl.Discounted(HALF))[: 1 if "risk_aversion" in options else 2]:
        found, v = regulator(SYMBOLS, criterion, **options), values_at(SIZES[2])
        kernel = regulator(v, criterion, **options)
        v |= {found.S: kernel.S, found.s: kernel.value.gradient(v[z].ravel())}
        for equation in found.equations:
            agree(equation.rhs, v, v[equation.lhs])
        agree(found.policy(x), v, kernel.policy(v[x].ravel()))
        agree(found.average_cost or found.value(x), v, kernel.average_cost or kernel.value(v[x].ravel()))
        assert sl.lambdify(list(v), found)(*v.values())["K"] == pytest.approx(kernel.K)


def test_algebraic_equations():
    for v in map(values_at, SIZES):
        for solver in (sl.dare, sl.care):
            found, kernel = solver(A, B, Q, R, N=N), solver(v[A], v[B], v[Q], v[R], N=v[N])
            agree(found.equation.lhs - found.equation.rhs, v | {found.S: kernel.S}, 0 * kernel.S)
            agree(found.K, v | {found.S: kernel.S}, kernel.K)
            np.testing.assert_allclose(found.subs(v).S, kernel.S)
        stable = v | {A: v[A] - 2 * np.eye(len(v[A]))}
        for found, given in ((sl.dlyap(A, Q), v), (sl.lyap(A, Q), stable)):
            left, right = found.equation.args
            (unknown,) = found.equation.free_symbols - {A, Q, n}
            agree(left - right, given | {unknown: evaluated(found, given)}, 0 * v[Q])
    assert sl.dlyap(A, Q).subs({A: sympy.Matrix([HALF]), Q: sympy.Matrix([3])}) == sympy.Matrix([4])


def game(v, cost, criterion):
    return sl.solve_lmg(plant(v), cost, criterion, passive=sl.GaussianPolicy(v[U], K=v[K], k=v[k]))


def test_a_game_with_gaussian_terms():
    def solved(v):
        final = sl.gaussian(v[z], cov=v[L]) * (sl.quadratic(v[V], center=v[mu]) + 1)
        return game(
            v, sl.gaussian(v[q], cov=v[L]) + sl.quadratic(v[Q]), sl.FiniteHorizon(3, final=final, discount=HALF)
        )

    found = solved(SYMBOLS)
    value, action_value = found.value[0](x), found.policy.action_value(1)(x, u)
    for v in map(values_at, SIZES):
        kernel = solved(v)
        agree(value, v, kernel.value[0](v[x].ravel()))
        agree(action_value, v, kernel.policy.action_value(1)(np.vstack([v[x], v[u]]).ravel()))
    v[U] = v[R]
    expected = solved(v).policy.log_density(v[x].ravel(), v[u].ravel(), 2, normalise=False)
    agree(found.policy.log_density(x, u, 2, normalise=False), v, expected)
    assert found.subs(v).value[0](v[x].ravel()) == pytest.approx(evaluated(value, v))


@pytest.mark.parametrize("criterion", [sl.FiniteHorizon(3), sl.Discounted(HALF), sl.AverageCost()], ids=str)
def test_a_quadratic_game(criterion):
    found = game(SYMBOLS, sl.quadratic(Q, center=z), criterion)
    t = 0 if isinstance(criterion, sl.FiniteHorizon) else None

    def parts(solution, state):
        policy = solution.policy
        value, *gains = (part if t is None else part[t] for part in (solution.value, policy.K, policy.k, policy.cov))
        level = value(0 * state) if isinstance(criterion, sl.AverageCost) else 0
        return value(state) - level, *gains, policy(state, t), solution.average_cost or 0

    formulas = parts(found, x)
    for v in map(values_at, SIZES):
        kernel = game(v, sl.quadratic(v[Q], center=v[z]), criterion)
        for formula, expected in zip(formulas, parts(kernel, v[x].ravel())):
            agree(formula, v, expected)


@pytest.mark.parametrize(("rank", "degree"), [(0, 2), (1, 0), (p, 1), (p, 2)])
def test_the_recurrence_is_one_step(rank, degree):
    found = game(SYMBOLS, 0, sl.FiniteHorizon(50, discount=HALF)).recurrence(rank=rank, degree=degree)
    v, rng = values_at(SIZES[2]), np.random.default_rng(0)
    for symbol in found.update:
        value = rng.standard_normal([SIZES[2].get(size, 1) for size in symbol.shape] if symbol.is_Matrix else ())
        v[symbol] = value @ value.T if str(symbol) in ("S", "Sigma") else value
    term = sl.GaussPoly.from_sympy(found.term, found.variables).subs({s: v[s] for s in found.update})
    kernel = game(v, 0, sl.FiniteHorizon(1, final=term, discount=0.5))
    agree(found.term, v | {s: evaluated(new, v) for s, new in found.update.items()}, kernel.value[0](v[x].ravel()))


def test_filters():
    system = plant(SYMBOLS, C=C, sensor_noise=E)
    solvers = sl.kalman_filter, sl.kalman_smoother
    results = [solver(system, [y0, None, y2], mean=mu, cov=P, controls=[u, r]) for solver in solvers]
    belief, steady = sl.kalman_belief(system, mean=mu, cov=P).update(y0).predict(u).update(y1), sl.steady_kalman(system)
    moments = system.moments(mu, P, u)
    for v in map(values_at, SIZES):
        sensed, prior = plant(v, C=v[C], sensor_noise=v[E]), {"mean": v[mu], "cov": v[P]}
        y, controls = np.hstack([v[y0], v[y1] * np.nan, v[y2]]).T, np.hstack([v[u], v[r]]).T
        pairs = [(found, solver(sensed, y, **prior, controls=controls)) for found, solver in zip(results, solvers)]
        for found, kernel in pairs:
            agree([*found.mean], v, kernel.mean)
            agree([*found.cov], v, kernel.cov)
            agree(found.innovation_cov[2], v, kernel.innovation_cov[2])
            agree(found.log_likelihood, v, kernel.log_likelihood)
        kernel = sl.kalman_belief(sensed, **prior).update(v[y0].ravel()).predict(v[u].ravel()).update(v[y1].ravel())
        for name in ("mean", "cov", "log_likelihood"):
            agree(getattr(belief, name), v, getattr(kernel, name))
        for formula, expected in zip(moments, sensed.moments(v[mu].ravel(), v[P], v[u].ravel())):
            agree(formula, v, expected)
        limit = sl.steady_kalman(sensed)
        known = v | {steady.predicted_cov: limit.predicted_cov}
        agree(steady.equation.rhs, known, limit.predicted_cov)
        for name in ("filter_gain", "predictor_gain", "cov"):
            agree(getattr(steady, name), known, getattr(limit, name))
    np.testing.assert_allclose(belief.subs(v).mean, kernel.mean)
    np.testing.assert_allclose(results[1].subs(v).mean, pairs[1][1].mean)


def test_results_pickle_and_print():
    system = plant(SYMBOLS, C=C, sensor_noise=E)
    played = game(SYMBOLS, Q, sl.FiniteHorizon(5))
    for found in (system, regulator(SYMBOLS, sl.FiniteHorizon(5)), played, played.policy, sl.steady_kalman(system)):
        assert repr(pickle.loads(pickle.dumps(found))) == repr(found) and "conditions" in repr(found)
        assert n not in found.subs({n: 2}).free_symbols


def test_export_at_a_given_size(tmp_path):
    gamma, v = sympy.Symbol("gamma"), values_at(SIZES[1])
    found = sl.lq_game(sl.LinearSystem(A, B), Q, R, sl.FiniteHorizon(1, final=V), D=D, gamma=gamma)
    order = [A, B, D, Q, R, V]
    sl.export(found.subs({n: 2, m: 3, d: 1}), tmp_path / "step.py", parameters=[*order, gamma])
    step = runpy.run_path(str(tmp_path / "step.py"))["value"]
    kernel = found.subs(v | {gamma: 2.0})
    for output, expected in zip(step(*(v[s] for s in order), 2.0), (kernel.S[0], kernel.K[0], kernel.adversary_K[0])):
        np.testing.assert_allclose(output, expected)
    assert np.isnan(step(*(v[s] for s in order), 1e-6)[0]).all()
    mean = sl.gaussian(z, cov=L).expect(mu, P)
    sl.export(mean.subs(n, 2), tmp_path / "mean.py")
    exported = runpy.run_path(str(tmp_path / "mean.py"))["value"]
    assert exported(v[L], v[P], v[mu], v[z]) == pytest.approx(evaluated(mean, v))
    assert len(sl.export(found.subs({n: 2, m: 1, d: 1}), tmp_path / "step.c", self_test=True).files) == 3
    for formula in (found, mean, sl.lambdify([z, L, mu, P], mean)):
        with pytest.raises(sl.InputError, match="whole numbers"):
            sl.export(formula, tmp_path / "none.c")


@pytest.mark.parametrize("solver", [sl.dlyap, sl.lyap])
def test_a_lyapunov_solution_exports(solver, tmp_path):
    sl.export(solver(A, Q).subs(n, 2), tmp_path / "total.py")
    total, stable = runpy.run_path(str(tmp_path / "total.py"))["value"], np.array([[-0.999, 3], [0, -1e-3]])
    np.testing.assert_allclose(total(stable, np.eye(2)), solver(stable, np.eye(2)))
    assert np.isnan(total(np.eye(2), np.eye(2))).all()


def test_known_sizes_leave_the_matrices_whole():
    found = sl.lqr(sl.LinearSystem(A, B), Q, R, sl.FiniteHorizon(1, final=V))
    assert found.subs({n: 2}).K[0] == found.K[0].subs(n, 2)


def test_a_value_keeps_the_conditions_of_its_steps():
    value = sl.lqr(sl.LinearSystem(A, B), Q, R, sl.FiniteHorizon(2, final=V)).value[0]
    given = {A: 1, B: 1, Q: 1, R: 1, V: 1}
    assert value.subs(given)(sympy.S.One) == Rational(4, 5)
    with pytest.raises(sl.InputError, match="positive definite"):
        value.subs(given | {Q: -5})


def test_check_takes_values_for_the_matrices():
    found = sl.solve_lmg(sl.LinearSystem(A, B), sl.gaussian(z, cov=L), sl.FiniteHorizon(2))
    assert sl.check(found, {A: 0.5, B: 1, z: 1, L: 2}).ok


SYSTEM = sl.LinearSystem(A, B, C=C)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sl.LinearSystem(A, K), "B has shape"),
        (lambda: sl.LinearSystem(A, scaled_noise=sl.ScaledNoise(state=1)), "scaled_noise"),
        (lambda: sl.LinearSystem.from_continuous(A, B, 0.1), "any size"),
        (lambda: sl.lqr(SYSTEM, Q, R, sl.FiniteHorizon(1), field="float64"), "field"),
        (lambda: sl.lqr(SYSTEM, Q, R, sl.FiniteHorizon(1, final=np.inf)), "forced"),
        (lambda: sl.lqr(SYSTEM, Q, R, sl.FiniteHorizon(40)).S[0], "one step"),
        (lambda: sl.lqr(SYSTEM, Q, R, sl.FiniteHorizon(1)).K[1], "t is 1"),
        (lambda: sl.lqr(SYSTEM, Q, R, sl.AverageCost()).poles, "poles has no formula"),
        (lambda: sl.lqg(SYSTEM, Q, R, sl.AverageCost()), "any size"),
        (lambda: sl.simulate(SYSTEM, lambda x, t: 0, [0], 3), "needs numbers"),
        (lambda: sl.solve_lmg(SYSTEM, sl.gaussian(z, cov=L), sl.AverageCost()), "quadratic"),
        (lambda: sl.solve_lmg(SYSTEM, sl.gaussian(z, cov=L), sl.FiniteHorizon(2)).policy.K[0], "not quadratic"),
        (lambda: sl.kalman_filter(SYSTEM, [z], mean=mu, cov=P), r"y\[0\] has shape"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(sl.InputError, match=words):
        call()
