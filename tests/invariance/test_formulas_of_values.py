"""Formulas in symbols of every sign hold just where their conditions do. SymPy puts the numbers in."""

import pickle

import numpy as np
import pytest
import sympy

import symlmg as sl

from ..helpers import close, seeds

SEEDS = seeds(2)
POINTS = 12
SIGNS = ({}, {"real": True}, {"positive": True}, {"negative": True}, {"nonnegative": True})


def drawn_symbols(names, rng):
    return [sympy.Symbol(name, **SIGNS[rng.integers(len(SIGNS))]) for name in names.split()]


def drawn_values(symbols, rng, zeros=0.1):
    """Rationals that the assumptions allow, a few of them zero."""
    values = {}
    for symbol in sorted(symbols, key=str):
        size = sympy.Rational(int(rng.integers(1, 1200 if symbol.name == "beta" else 2500)), 997)
        sign = -1 if symbol.is_negative else 1 if symbol.is_nonnegative else rng.choice([-1, 1, 1])
        values[symbol] = int(sign) * size * int(symbol.is_nonzero or rng.random() >= zeros)
    return values


def holds(result, values):
    """Each condition is true or false on its own, even where an earlier one fails."""
    return False not in [bool(condition.xreplace(values)) for condition in result.conditions]


def attempt(solve, *arguments):
    try:
        return solve(*arguments)
    except sl.SymlmgError:
        return None


def compare(solve, symbols, rng, parts, *, sharp=True):
    """Where the conditions hold the solver agrees with the formula, and where it refuses, ``subs`` does too."""
    formula = attempt(solve, *symbols)
    formulas = attempt(parts, formula) if formula is not None else None
    for _ in range(POINTS):
        values = drawn_values(symbols, rng)
        numbers = attempt(solve, *(float(values[symbol]) for symbol in symbols))
        if formulas is not None and holds(formula, values):
            assert numbers is not None, values
            for found, expected in zip(formulas, parts(numbers), strict=True):
                close(sympy.Matrix([found]).xreplace(values).evalf(30), np.atleast_2d(expected), 1e-8)
        elif numbers is not None:
            assert not (sharp and all(values.values())), values
        elif formula is not None:
            with pytest.raises(sl.SymlmgError):
                formula.subs(values)


def iterated(a, b, q, r, n, beta=1.0):
    """Value iteration from a cost so high that every policy near it stabilises."""
    S = 1e9
    for _ in range(20_000):
        S = q + beta * a * a * S - (beta * a * b * S + n) ** 2 / (r + beta * b * b * S)
    return S


@pytest.mark.parametrize("seed", range(8))
def test_dare(seed):
    rng = np.random.default_rng(seed)
    symbols = drawn_symbols("a b q r n", rng)
    compare(lambda a, b, q, r, n: sl.dare(a, b, q, r, N=n), symbols, rng, lambda s: (s.S, s.K), sharp=False)
    compare(sl.dare, symbols[:4], rng, lambda s: (s.S, s.K), sharp=False)


@pytest.mark.parametrize("values", [(-1.5, -1, 2, 1, 0), (0.5, 2, -0.01, 1, 0), (2, 1, 0, 1, 0), (0.9, 1, 1, 1, -0.7)])
def test_the_root_is_the_limit_of_value_iteration(values):
    a, b, q, r, n = symbols = sympy.symbols("a b q r n")
    at, beta = dict(zip(symbols, values)), sympy.Symbol("beta")
    solution = sl.lqr(sl.LinearSystem(a, b), q, r, sl.Discounted(beta), N=n)
    assert holds(solution, at | {beta: 0.9}) and "conditions" in repr(solution)
    close(solution.S.subs(at | {beta: 0.9}), iterated(*values, 0.9))
    close(sl.dare(a, b, q, r, N=n).subs(at).S, iterated(*values))


CRITERIA = {
    "finite": lambda beta: sl.FiniteHorizon(3, final=np.eye(1, dtype=int), discount=beta),
    "discounted": sl.Discounted,
    "average": lambda beta: sl.AverageCost(),
}


def regulator_parts(solution):
    parts = solution.S, solution.K, solution.k, solution.constant
    return parts if solution.problem.steps is None else [part[0] for part in parts]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CRITERIA)
def test_lqr(name, seed):
    rng = np.random.default_rng(seed)

    def solve(a, b, q, r, w, beta):
        return sl.lqr(sl.LinearSystem(a, b, noise=w, drift=1), q, r, CRITERIA[name](beta))

    compare(solve, drawn_symbols("a b q r w beta", rng), rng, regulator_parts)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.parametrize("adversaries", [1, 2])
def test_the_game(name, adversaries, seed):
    rng = np.random.default_rng(seed)

    def solve(a, b, q, gamma, beta):
        return sl.lq_game(sl.LinearSystem(a, b), q, 1, CRITERIA[name](beta), D=[[1] * adversaries], gamma=3 * gamma)

    compare(solve, drawn_symbols("a b q gamma beta", rng), rng, regulator_parts)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_dlyap(size, seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(-1, 2, (3, size, size)) * sympy.Rational(1, 1 + size)

    def solve(a, b):
        return sl.dlyap(a * weights[0] + b * weights[1] + weights[2] + np.eye(size, dtype=int) * a / 7, np.eye(size))

    compare(solve, drawn_symbols("a b", rng), rng, lambda X: [X])


def test_a_matrix_of_formulas_shows_its_conditions_and_is_otherwise_plain():
    a = sympy.Symbol("a")
    X = pickle.loads(pickle.dumps(sl.dlyap(np.diag([a, 3 * a]), np.diag([1, 0]))))
    assert X.conditions == (1 - a > 0, a + 1 > 0)
    assert "1 - a > 0" in repr(X) and "1 - a > 0" in X._repr_latex_()
    assert X == X.T == sympy.diag(X[0, 0], 0) and type(2 * X) is sympy.ImmutableMatrix
    assert X.subs(a, sympy.S.Half)[0, 0] == sympy.Rational(4, 3)


x, v = sl.coordinates(2)
GAMES = {
    "coupled": lambda a, b: (sl.LinearSystem([[a / 2, 1], [b / 4, 0]], [0, 1], drift=[0, 1]), x**3 + v**2),
    "product": lambda a, b: (sl.LinearSystem(np.diag([a, b]), [1, 1]), x * v),
    "unseen": lambda a, b: (sl.LinearSystem([[b, 1], [0, a]], [1, 1]), v**3),
    "scaled": lambda a, b: (
        sl.LinearSystem([[a / 2, 0], [1, 0]], [1, 0], scaled_noise=sl.ScaledNoise(state=[[0, b / 2], [0, 0]])),
        x**2,
    ),
    "mixture": lambda a, b: (
        sl.LinearSystem(np.diag([a, 0]), [1, 0], noise=sl.GaussianMixture([b / 2, 1 - b / 2], np.eye(2, dtype=int), 0)),
        x**2,
    ),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("name", ["discounted", "average"])
def test_stationary_values(name, game, seed):
    rng = np.random.default_rng(seed)

    def parts(solution):
        points = [[1, 2], [0, 0]]
        here, there = solution.value(np.array(points, object) * sympy.S.One if solution.free_symbols else points)
        return (here, there) if solution.average_cost is None else (here - there, solution.average_cost)

    symbols = drawn_symbols("a b beta", rng)
    compare(lambda a, b, beta: sl.solve_lmg(*GAMES[game](a, b), CRITERIA[name](beta)), symbols, rng, parts)


def test_conditions_go_with_values_sums_and_series():
    a, beta, w = sympy.symbols("a beta w", positive=True)
    system, (y,) = sl.LinearSystem(a, 1), sl.coordinates(1)
    square, fourth = (sl.solve_lmg(system, w * y**power, sl.Discounted(beta)) for power in (2, 4))
    between = {a: 1.04, beta: 0.9}
    assert holds(square, between) and not holds(square + fourth, between) and not holds(3 * fourth.value, between)
    assert "a**2*beta" in repr(square).partition("conditions")[2]
    for refused in (fourth, fourth.value, square + fourth, 2 * fourth.value + 1):
        with pytest.raises(sl.SymlmgError):
            refused.subs(between)
    series = sl.solve_lmg(system, sl.gaussian(0, cov=1), sl.AverageCost())
    assert holds(series, {a: 0.9}) and not holds(series, {a: 1})
    with pytest.raises(sl.InputError, match="break the condition"):
        sl.lqr(system, 1, beta - 1, sl.FiniteHorizon(2)).value[0].subs({a: 1, beta: 0.5})


def test_symbolic_results_pickle():
    q = sympy.Symbol("q", positive=True)
    K = sl.lqr(sl.LinearSystem(1, 1), q, 1, sl.FiniteHorizon(2)).K
    assert pickle.loads(pickle.dumps(K))[0][0] == q / (q + 1)
    assert pickle.loads(pickle.dumps(sl.dare(q, 1, 0, 1))).subs({q: 2}).S[0] == 3
