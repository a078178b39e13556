"""Formulas in the horizon and the time, against the recursion on numbers."""

import pickle

import numpy as np
import pytest
import sympy
from sympy import diag, eye, oo

import symlmg as sl

T, t = sympy.symbols("T t", integer=True, nonnegative=True)
a, b, rho = sympy.symbols("a b rho", real=True)
q, r, f, w, beta = sympy.symbols("q r f w beta", positive=True)
VALUES = {a: -1.2, b: 0.7, rho: 0.5, q: 2.0, r: 0.3, f: 1.5, w: 0.4, beta: 0.9, T: 6}
System, Horizon, CHAIN = sl.LinearSystem, sl.FiniteHorizon, [[1, w], [0, 1]]
CLUMSY = sl.ScaledNoise(control=rho)

CLOSED = {
    "scalar": lambda: sl.lqr(System(a, b), q, r, Horizon(T, final=f, discount=beta)),
    "no running cost": lambda: sl.lqr(System(a, b, drift=1), 0, r, Horizon(T, final=f), reference=w),
    "equal roots": lambda: sl.lqr(System(2, 1), -1, 1, Horizon(T, final=f)),
    "free control": lambda: sl.lqr(System(a, b, noise=w), q, 0, Horizon(T, final=f)),
    "forced": lambda: sl.lqr(System(1, -1), q, r, Horizon(T, final=oo)),
    "forced chain": lambda: sl.lqr(System(CHAIN, [0, 1]), 0 * eye(2), r, Horizon(T, final=oo)),
    "exogenous": lambda: sl.lqr(System([[1 + r, 1], [0, rho]], [-1, 0]), 0 * eye(2), 1, Horizon(T, final=diag(oo, 0))),
    "fleeting": lambda: sl.lqr(System([[1, 1], [0, 0]], [1, 0]), diag(q, 0), r, Horizon(T)),
    "diagonalisable": lambda: sl.lqr(System([[2, 1], [1, 2]], [1, 0]), 0 * eye(2), r, Horizon(T, final=eye(2))),
    "dies by itself": lambda: sl.lqr(System(diag(0, rho), [0, 1]), diag(0, q), r, Horizon(T, final=oo)),
    "uncoupled": lambda: sl.lqr(System(diag(1, rho), eye(2)), diag(q, 0), eye(2), Horizon(T, final=eye(2))),
    "Brainard": lambda: sl.lqr(System(a, b, noise=w, scaled_noise=CLUMSY), q, 0, Horizon(T, final=f, discount=beta)),
    "game": lambda: sl.lq_game(System(1, 1), q, r, Horizon(T), D=1, gamma=9),
}
OTHERS = {
    "noise": lambda: sl.lqr(System(1, 1, noise=w), q, 1, Horizon(T, discount=beta)),
    "risk": lambda: sl.lqr(System(1, 1, noise=w), 0, r, Horizon(T, final=f), risk_aversion=-q),
    "scaled": lambda: sl.lqr(System(a, 1, drift=1, scaled_noise=CLUMSY), b, r, Horizon(T)),
    "coupled": lambda: sl.lqr(System(CHAIN, [0, 1], noise=eye(2)), diag(q, 1), r, Horizon(T)),
    "singular": lambda: sl.lqr(System([[a, 1], [0, 0]], [0, 1], drift=[1, 0]), eye(2), r, Horizon(T, final=oo)),
    "coupled game": lambda: sl.lq_game(System(CHAIN, [0, 1]), eye(2), r, Horizon(T), D=[1, 0], gamma=9),
}


@pytest.mark.parametrize("name", CLOSED | OTHERS)
def test_against_the_recursion(name):
    solution = (CLOSED | OTHERS)[name]()
    numeric, symbols = solution.subs(VALUES), list(VALUES)
    for part in ("S", "K", "k", "constant"):
        formula, expected = getattr(solution, part)[t], np.array(getattr(numeric, part), dtype=float)
        found = sl.lambdify([*symbols, t], formula)(*VALUES.values(), np.arange(len(expected)))
        finite = slice(None if part in "Kk" else numeric.first_infinite)
        assert found.reshape(expected.shape)[finite] == pytest.approx(expected[finite], abs=1e-9)
        assert name in OTHERS or not (formula.has(sympy.Sum) or "slope" in str(formula) or "iterate" in str(formula))
    assert all(
        condition.xreplace({symbol: sympy.S(value) for symbol, value in VALUES.items()})
        for condition in solution.conditions
    )
    assert sl.check(solution, VALUES).ok


def test_short_limits_and_indices():
    solution = pickle.loads(pickle.dumps(sl.lqr(System(1, 1), 0, r, Horizon(T, final=f))))
    assert solution.K[t][0] == f / (f * (T - t) + r) and solution.K[0][0] == f / (f * T + r)
    assert solution.S[T][0] == solution.S[-1][0] == f and solution.K[T - 1][0] == f / (f + r)
    assert "S[t]" in repr(solution) and "T - t" in sl.latex(solution)
    assert sl.lqr(System(1, 1), 0, r, Horizon(9, final=f)).K[t] == solution.K[t].subs(T, 9)
    assert sl.lqr(System(1, 1), 0, 1, Horizon(T, final=oo)).S[T][0] == oo
    with pytest.raises(IndexError):
        solution.K[T]
    for needs_a_number in (lambda: list(solution.S), lambda: solution.policy):
        with pytest.raises(sl.InputError, match="subs"):
            needs_a_number()


def test_a_sum_is_exact_although_its_first_terms_are_tiny():
    solution = sl.lqr(System(1, 1, noise=1), 0, 1, Horizon(T, final=1, discount=sympy.Rational(1, 10)))
    assert solution.constant[0].has(sympy.Sum)
    assert solution.constant[0].subs(T, 40) == solution.subs({T: 40}).constant[0]


def test_a_game_states_where_it_breaks_down():
    game = sl.lq_game(System(2, 1), 0, 1, Horizon(T, final=1), D=1, gamma=sympy.Rational(3, 2))
    assert game.value[t].subs({T: 1, t: 0})(1.0) == pytest.approx(game.subs({T: 1}).value[0](1.0))
    for call in (lambda: game.subs({T: 3}), lambda: game.value[t].subs({T: 3, t: 0})):
        with pytest.raises(sl.SymlmgError, match="break"):
            call()


def test_check_finds_a_wrong_value():
    solution = sl.lqr(System(0.9, 1, noise=1, scaled_noise=sl.ScaledNoise(control=0.5)), 1, 1, Horizon(4))
    assert sl.check(solution).ok and not sl.check(solution, value={1: solution.value[1] * 1.00001}).ok


def test_an_iterate_against_the_scalar_recursion():
    S, expected = sl.lqr(System(a, 1, scaled_noise=CLUMSY), q, r, Horizon(T)).S[0][0], [0]
    for _ in range(40):
        last = expected[-1]
        expected.append(2 + 1.44 * last - 1.44 * last**2 / (0.3 + 1.25 * last))
    for steps in (0, 2, 40):
        assert float(S.subs(VALUES | {T: steps})) == pytest.approx(expected[steps])
    assert S.subs(T, 1) == q and r"\mapsto" in sl.latex(S)
    assert "c_{1} &=" in sl.latex(S / (1 + S))
    with pytest.raises(sl.InputError, match="scaled_noise"):
        sl.lqr(System(a, 1, scaled_noise=CLUMSY), 1, 1, Horizon(T, final=oo))


def test_powers_that_overflow_leave_their_ratio():
    gain = sl.lqr(System(a, 1), 0, r, Horizon(T, final=f)).K[0][0]
    found = sl.lambdify([a, r, f, T], gain)([2, -2, 2, 1], 1, 1, [2000, 2001, 1, 2000])
    assert found == pytest.approx([1.5, -1.5, 1, np.nan], nan_ok=True)


def test_conditions_cover_the_cost_of_noise():
    solution = sl.lqr(System(a, 1, noise=w), q, 0, Horizon(T, final=q, discount=beta))
    assert sympy.Ne(beta - 1, 0) in solution.conditions and solution.constant[0].subs(beta, 1) is sympy.nan
