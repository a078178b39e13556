"""Stationary solutions in symbols, against SciPy at numbers."""

import pickle

import numpy as np
import pytest
import scipy.linalg
import sympy
from sympy import Matrix, Rational, diag

import symlmg as sl

a, b, c, rho = sympy.symbols("a b c rho", real=True)
q, r, beta, gamma = sympy.symbols("q r beta gamma", positive=True)
VALUES = {a: 1.3, b: -0.7, c: 0.4, rho: -0.5, q: 2.0, r: 0.3, beta: 0.9, gamma: 8.0}
PLANTS = {
    "two states": (Matrix([[a, 1], [c, 0]]), Matrix([0, b]), diag(q, 1), Matrix([r])),
    "singular dynamics": (Matrix([[0, 1], [0, a]]), Matrix([0, 1]), diag(q, 0), Matrix([r])),
    "two controls": (Matrix([[1, 1], [0, 1]]), sympy.eye(2), diag(q, 0), r * sympy.eye(2)),
    "exogenous": (Matrix([[a, 1, 0], [0, rho, c], [0, -c, rho]]), Matrix([b, 0, 0]), diag(q, 0, 1), Matrix([r])),
    "uncoupled": (diag(a, c, Matrix([[1, 1], [0, 1]])), diag(b, 1, Matrix([0, 1])), diag(q, 1, 1, 0), diag(r, 1, r)),
    "hidden exogenous": (rho * sympy.eye(3), Matrix([1, b, 2]), diag(q, 1, 1), Matrix([r])),
}


def numbers(matrix, values=VALUES):
    return sl.lambdify(list(values), matrix)(*values.values())


def holds(solution, values=VALUES):
    return all(condition.xreplace(values) for condition in solution.conditions)


@pytest.mark.parametrize("name", PLANTS)
def test_discrete_and_continuous(name):
    A, B, Q, R = map(numbers, PLANTS[name])
    for solve, oracle in ((sl.dare, scipy.linalg.solve_discrete_are), (sl.care, scipy.linalg.solve_continuous_are)):
        found, S = solve(*PLANTS[name]), oracle(A, B, Q, R)
        K = np.linalg.solve(R + B.T @ S @ B, B.T @ S @ A) if solve is sl.dare else np.linalg.solve(R, B.T @ S)
        assert numbers(found.S) == pytest.approx(S, abs=1e-9) and numbers(found.K) == pytest.approx(K, abs=1e-9)
        assert holds(found)


@pytest.mark.parametrize("name", ["two states", "exogenous"])
def test_a_discount_leaks_no_root(name):
    A, B, Q, R = PLANTS[name]
    found = sl.lqr(sl.LinearSystem(A, B), Q, R, sl.Discounted(beta))
    expected = scipy.linalg.solve_discrete_are(*(numbers(M) * 0.9**0.5 for M in (A, B)), numbers(Q), numbers(R))
    assert numbers(found.S) == pytest.approx(expected) and holds(found)
    assert all(power.exp.is_Integer for power in found.S.atoms(sympy.Pow) if power.base == beta)


def test_the_conditions_of_a_game_say_where_it_breaks_down():
    game = sl.lq_game(sl.LinearSystem([[1, 1], [0, 1]], [0, 1]), diag(1, 0), 1, sl.AverageCost(), D=[1, 0], gamma=gamma)
    threshold = game.subs({gamma: 100.0}).smallest_gamma
    for share in (0.1, 0.5, 0.99, 1.01, 3):
        assert holds(game, {gamma: share * threshold}) == (share > 1)
    assert numbers(game.K) == pytest.approx(game.subs(VALUES).K) and sl.check(game, VALUES).ok


def test_filters():
    A, C = Matrix([[a, 1], [0, c]]), Matrix([[1, 0]])
    steady = sl.steady_kalman(sl.LinearSystem(A, noise=diag(0, q), C=C, sensor_noise=r), assume=a > 1)
    given = numbers(A).T, numbers(C).T, np.diag([0, 2.0]), 0.3
    P = scipy.linalg.solve_discrete_are(*given)
    assert numbers(steady.filter_gain) == pytest.approx(P[:, :1] / (P[0, 0] + 0.3))
    bucy = sl.kalman_bucy(A, C, noise=diag(0, q), sensor_noise=r)
    assert numbers(bucy.cov) == pytest.approx(scipy.linalg.solve_continuous_are(*given))
    with pytest.raises(sl.InputError, match="a > 1"):
        steady.subs({a: 0})


def test_inequalities_pick_the_branch():
    def gain(assume):
        return sl.lqr(sl.LinearSystem(1 + r, -1), 0, 1, sl.Discounted(beta), assume=assume).K[0]

    growth = beta * (1 + r) ** 2
    assert gain(None).has(sympy.Abs) and gain(growth < 1) == 0
    assert gain(growth > 1).has(growth) and sympy.cancel(gain(growth > 1) + (growth - 1) / (beta * (1 + r))) == 0
    plain = sympy.Symbol("r")
    assert str(sl.lqr(sl.LinearSystem(1 + plain, -1), 0, 1, sl.Discounted(1 / (1 + plain))).K[0]) == "-r"


def test_assumptions_survive_pickling_and_subs():
    found = pickle.loads(pickle.dumps(sl.dare(a, 1, 0, r, assume=[a > 1 + r])))
    assert Matrix([r * (a**2 - 1)]) == found.S and found.conditions == (a > 1 + r,)
    assert not found.subs({r: Rational(1, 2)}).S.has(sympy.Abs)
    with pytest.raises(sl.InputError, match="break the condition"):
        found.subs({a: 1, r: 1})


def test_beyond_radicals_offers_digits():
    chain = sl.LinearSystem([[a, 1, 0], [0, 1, 1], [0, 0, 1]], [0, 0, 1], noise=np.eye(3), C=[1, 0, 0], sensor_noise=1)
    for call in (lambda: sl.lqr(chain, np.eye(3), 1, sl.AverageCost()), lambda: sl.steady_kalman(chain)):
        with pytest.raises(sl.InputError, match=r"3 coupled states.*number of digits"):
            call()
    with pytest.raises(sl.IllPosedError, match="not stabilisable"):
        sl.dare([[a, 1], [0, 2]], [1, 0], np.eye(2), 1)


def test_a_neutral_mode_that_the_cost_never_sees_is_left_alone():
    a, q = sympy.Symbol("a", real=True), sympy.Symbol("q", positive=True)
    assert list(sl.care(sympy.diag(a, 0), [1, 0], sympy.diag(q, 0), 1).K) == [a + sympy.sqrt(a**2 + q), 0]
    assert list(sl.dare([[a, 0], [1, 1]], [1, 0], sympy.diag(q, 0), 1).K) == [sl.dare(a, 1, q, 1).K[0], 0]
    for pole, price in ((0, 1), (1, 0)):
        with pytest.raises(sl.IllPosedError, match="stabilisable"):
            sl.care(sympy.diag(a, pole), [1, 0], sympy.diag(q, price), 1)


def test_a_bound_from_below_on_a_modulus_picks_the_branch():
    a = sympy.Symbol("a", real=True)
    assert sl.dare(a, 1, 0, 1, assume=abs(a) > 1).S[0] == a**2 - 1
    assert sl.shorten(abs(a**2 - 4), assume=abs(a) > 1).has(sympy.Abs)


def test_offsets_are_printed_unless_they_vanish():
    f, r = sympy.symbols("f r", positive=True)
    earner, idler = (sl.lqr(sl.LinearSystem(1 + r, -1, drift=y), 0, 1, sl.Discounted(1 / (1 + r))) for y in (f, 0))
    assert "k &= - f" in sl.latex(earner) and "k=" not in repr(idler)
    assert "g &= - f" in sl.latex(earner.k[0])
