"""The game and the LMDP on finite systems and grids."""

import pickle
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import sympy
from scipy import sparse
from scipy.special import logsumexp

import symlmg as sl
from symlmg.tabular.factored import Factored
from symlmg.tabular.krylov import bicgstab
from symlmg.tabular.sweeps import GaussSeidel, count_runs

from ..helpers import close, report

rng = np.random.default_rng(0)
P = rng.dirichlet(np.ones(5), (3, 5))
PASSIVE = rng.dirichlet(np.ones(3), 5)
COST = rng.uniform(0, 2, 5)
CHAIN = np.einsum("sa,asn->sn", PASSIVE, P)
FINAL = np.arange(5.0)
CRITERIA = [
    sl.FiniteHorizon(4, final=FINAL, discount=0.9),
    sl.FirstExit([3, 0], final=[3, 7]),
    sl.Discounted(0.9),
    sl.AverageCost(),
]


def by_iteration(criterion, alpha):
    """Plain backups, many times over: the first value, and the last increment."""
    value = FINAL if hasattr(criterion, "steps") else np.zeros(5)
    for _ in range(getattr(criterion, "steps", 600)):
        ahead, last = float(criterion.discount) * value, value
        value = COST + (CHAIN @ ahead if alpha == 1 else logsumexp((alpha - 1) * ahead, b=CHAIN, axis=1) / (alpha - 1))
        if isinstance(criterion, sl.FirstExit):
            value[[3, 0]] = 3, 7
    return value, (value - last)[0]


@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda c: type(c).__name__)
@pytest.mark.parametrize("alpha", [1, 0, -2, 0.9999, 1.1])
@pytest.mark.parametrize("form", [np.array, lambda P: list(map(sparse.csr_matrix, P))], ids=["dense", "sparse"])
def test_four_formulations(criterion, alpha, form):
    solution = sl.solve_lmdp(sl.FiniteSystem(form(P)), COST, criterion, passive=PASSIVE, alpha=alpha)
    expected, increment = by_iteration(criterion, alpha)
    if isinstance(criterion, sl.AverageCost):
        close(solution.average_cost, increment, 1e-8)
        expected -= expected.mean()
    close(solution.values[0], expected, 1e-8)
    assert sl.check(pickle.loads(pickle.dumps(solution))).ok
    assert not sl.check(solution, value=1.01 * solution.values).ok


@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda c: type(c).__name__)
def test_solutions_add_and_scale(criterion):
    first, second = (sl.solve_lmg(sl.FiniteSystem(P), cost, criterion, passive=PASSIVE) for cost in (COST, COST**2))
    total = 2 * first - second / 4
    assert sl.check(total).ok
    close(total.game.cost, 2 * COST - COST**2 / 4)
    with pytest.raises(sl.InputError, match="differ in their passive"):
        first + sl.solve_lmg(sl.FiniteSystem(P), COST, criterion)


def test_policies():
    solution = sl.solve_lmg(sl.FiniteSystem(P), COST, sl.Discounted(0.9), passive=PASSIVE)
    Q = 0.9 * (P @ solution.value).T
    expected = PASSIVE * np.exp(-Q) / (PASSIVE * np.exp(-Q)).sum(axis=1, keepdims=True)
    close(solution.policy.probabilities(), expected)
    close(solution.adversary.log_factor(range(5)), Q)
    close(solution.policy(range(5)), expected.argmax(axis=1))
    close(np.bincount(solution.policy.sample(np.full(20_000, 2), rng=0)) / 20_000, expected[2], 0.015)
    runs = sl.simulate(solution.system, solution.policy, 1, 120, rollouts=3000, adversary=solution.adversary, rng=0)
    assert abs(runs.state_cost.mean() - solution.value[1]) < 4 * runs.state_cost.std() / 3000**0.5


def test_the_converted_cost_reproduces_an_lmdp():
    system = sl.FiniteSystem([np.roll(np.eye(5), shift, axis=1) for shift in (-1, 0, 1)])
    for criterion in CRITERIA:
        lmdp = sl.solve_lmdp(system, COST, criterion, passive=PASSIVE)
        game = sl.solve_lmg(system, lmdp.equivalent_cost(), criterion, passive=PASSIVE)
        close(game.policy.probabilities(t=0), lmdp.policy.probabilities(t=0))
        close(game.transitions(0), lmdp.transitions(0).toarray())


def test_symbols_and_rationals():
    p, c = sympy.symbols("p c")
    system = sl.FiniteSystem([[1 - p, p], [Fraction(1, 2), Fraction(1, 2)]])
    assert sl.solve_lmg(system, [c, 0], sl.FirstExit([1])).value[0] == c / p
    average = sl.solve_lmg(system, [c, 0], sl.AverageCost())
    assert average.average_cost == c / (2 * p + 1) and average.subs({p: 1, c: 1}).average_cost == Fraction(1, 3)
    moves = sl.solve_lmg(sl.FiniteSystem([[[1, 0], [0, 1]], [[0, 1], [0, 1]]]), [c, 0], sl.FirstExit([1]))
    assert moves.policy.formula()[0, 0] == 1 / (sympy.exp(2 * c) + 1)


@pytest.mark.parametrize(
    "criterion", [sl.Discounted(0.999), sl.AverageCost(), sl.FirstExit([0, 7])], ids=lambda c: type(c).__name__
)
@pytest.mark.parametrize("dense", [False, True])
def test_iterative_solves_match_a_direct_one(criterion, dense, stage):
    n = 600
    links = sparse.random_array((n, n), density=0.01, rng=1) + sparse.eye_array(n, k=1) + sparse.eye_array(n, k=1 - n)
    chain = (links / links.sum(axis=1)[:, None]).toarray()
    cost = np.cos(np.arange(n))
    solution = sl.solve_lmg(sl.FiniteSystem(chain if dense else sparse.csr_array(chain)), cost, criterion)
    matrix = np.eye(n) - float(criterion.discount) * chain + isinstance(criterion, sl.AverageCost) / n
    if isinstance(criterion, sl.FirstExit):
        matrix[[0, 7]], cost[[0, 7]] = np.eye(n)[[0, 7]], 0
    close(solution.value + (solution.average_cost or 0), np.linalg.solve(matrix, cost), 1e-8)


@pytest.mark.parametrize("bridge", [0.01, 1e-9])
@pytest.mark.parametrize("criterion", [sl.Discounted(1 - 1e-9), sl.AverageCost()], ids=["discounted", "average"])
def test_rounded_blocks_leave_no_trace_in_the_solution(criterion, bridge, stage):
    """Two rings with rows in runs, as on a grid. The weaker bridge between them is below float32's rounding."""
    n, rng = 600, np.random.default_rng(0)
    chain, states = np.zeros((n, n)), np.arange(n)[:, None]
    chain[states, states // 300 * 300 + (7 * states + np.arange(11)) % 300] = rng.random((n, 11))
    chain *= (1 - bridge) / chain.sum(axis=1, keepdims=True)
    chain[states, (states + 300) % n] += bridge
    cost = rng.random(n)
    solution = sl.solve_lmg(sl.FiniteSystem(sparse.csr_array(chain)), cost, criterion)
    value, average = solution.value, solution.average_cost or 0
    residual = cost - average + float(criterion.discount) * chain @ value - value
    assert abs(residual).max() <= 1e-10 + 1e-13 * abs(value).max()


@pytest.mark.parametrize(
    "noise", [{"noise": 0.2}, {"noise": sl.GaussianMixture([0.5, 0.5], [-1, 0.5], [0.1, 0.2])}, {}]
)
def test_a_grid_agrees_with_the_closed_form(noise):
    system, passive = sl.LinearSystem(0.7, 0.5, drift=0.2, **noise), sl.GaussianPolicy(1, K=0.2)
    problem = (sl.gaussian(1, cov=0.5), sl.FiniteHorizon(4))
    x = np.linspace(-2, 2, 9)
    exact, grid = (
        sl.solve_lmg(model, *problem, passive=passive) for model in (system, sl.Grid(system, [(-8, 8, 801)]))
    )
    close(grid.value[0](x), exact.value[0](x), 2e-3)
    close(grid.policy.mean(x, 1), exact.policy.mean(x, 1), 2e-3)
    assert grid.policy.mode(x, 1, limits=(1, 2)).min() >= 1


def test_periodic_axes_and_first_exit():
    angle, u = sympy.symbols("angle u")
    for system in (sl.NonlinearSystem([angle + u], [angle], [u]), lambda x, u: x + u):
        grid = sl.Grid(system, [(0, 10, 10)], [-1, 1], periodic=[0])
        solution = sl.solve_lmg(grid, 1, sl.FirstExit(lambda x: x[:, 0] == 0))
        close(solution.value([3, 13, -7, 9.5]), [21, 21, 21, 4.5])


def test_large_costs_do_not_underflow():
    line = sl.FiniteSystem([np.eye(40)[np.clip(np.arange(40) + step, 0, 39)] for step in (-1, 1)])
    close(sl.solve_lmdp(line, 800, sl.FirstExit([0])).value, np.arange(40) * (800 + np.log(2)))
    assert sl.check(sl.solve_lmdp(line, 800 * np.cos(np.arange(40)), sl.AverageCost())).ok


STUCK = sl.FiniteSystem(np.eye(2))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sl.FiniteSystem([[0.5, 0.4], [0, 1]]), r"Row \[0\] of P sums to 0.9"),
        (lambda: sl.FiniteSystem([sparse.csr_array([[1.5, -0.5], [0, 1]])]), "negative"),
        (lambda: sl.solve_lmg(STUCK, 1, sl.FirstExit([1])), "reached from state 0"),
        (lambda: sl.solve_lmg(STUCK, 1, sl.AverageCost()), "2 recurrent classes"),
        (lambda: sl.solve_lmg(STUCK, [np.inf, 0], sl.Discounted(0.5)), "infinite"),
        (lambda: sl.solve_lmg(STUCK, [1, 2, 3], sl.Discounted(0.5)), "cost has shape"),
        (lambda: sl.solve_lmdp(sl.FiniteSystem([[0.5, 0.5], [0, 1]]), -1, sl.FirstExit([1])), "not finite"),
        (lambda: sl.solve_lmdp(sl.FiniteSystem([[0.5, 0.5], [0, 1]]), 1, sl.FirstExit([1]), alpha=2), "not finite"),
        (lambda: sl.solve_lmg(sl.LinearSystem(1, 1), 1, sl.FirstExit([0])), r"Grid\(system"),
        (lambda: sl.Grid(lambda x, u: x, [(0, 1, 1000)] * 4), "memory"),
        (lambda: sl.solve_lmg(sl.Grid(lambda x, u: x * np.nan, [(0, 1, 5)]), 1, sl.Discounted(0.5)), "NaN"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(sl.SymlmgError, match=words):
        call()


def test_reported_cases():
    given, expected = report("mdp-lmdp-underflow")
    problem = sl.FiniteSystem(given["P"]), given["cost"], sl.FirstExit(given["terminal"])
    close(sl.solve_lmdp(*problem).value, expected["V_lmdp"], 1e-14)
    close(sl.solve_lmg(*problem).value, expected["V_lmg"], 1e-14)
    given, expected = report("mdp-periodic-average-cost")
    for solve in (sl.solve_lmg, sl.solve_mdp):
        solution = solve(sl.FiniteSystem(given["P"]), given["cost"], sl.AverageCost())
        close([solution.average_cost, solution.value[0] - solution.value[1]], list(expected.values()))
    for name in ("3.2", "4.1"):
        given, expected = report(f"mdp-sutton-barto-{name}")
        criterion = sl.FirstExit(given["terminal"]) if given["terminal"] else sl.Discounted(given["discount"])
        close(-sl.solve_lmg(sl.FiniteSystem(given["P"]), -np.ravel(given["R"]), criterion).value, expected["V"])


NOISES = {
    "tilted": [[0.5, 0.1], [0.1, 0.5]],
    "mixed": sl.GaussianMixture([0.7, 0.3], [[0.3, 0], [-0.5, 0.2]], [0.4 * np.eye(2), np.diag([0.6, 0])]),
}
NOISY_CRITERIA = [sl.FiniteHorizon(3), sl.Discounted(0.95), sl.AverageCost(), sl.FirstExit(range(40), final=1)]


@pytest.mark.parametrize("criterion", NOISY_CRITERIA, ids=lambda c: type(c).__name__)
@pytest.mark.parametrize("noise", NOISES)
def test_a_noisy_grid_solves_without_multiplying_its_noise_out(criterion, noise, monkeypatch):
    """The oracle is the same problem with dense transition matrices."""
    system = sl.LinearSystem(0.8 * np.eye(2), [0, 0.3], noise=NOISES[noise])
    grid = sl.Grid(system, [(-3, 3, 20)] * 2, [-1, 0, 1])
    dense = sl.FiniteSystem([grid.chain(np.tile(action, (grid.size, 1))).toarray() for action in np.eye(3)])
    cost, uniform = 0.1 + sl.gaussian([1, 0], cov=1)(grid.points), np.ones(3) / 3
    monkeypatch.setattr(Factored, "matrix", None)
    for solve in (sl.solve_lmg, sl.solve_lmdp):
        found, expected = (solve(model, cost, criterion, passive=uniform) for model in (grid, dense))
        close(found.values, expected.values, 1e-8)
        close(found.policy.probabilities(t=0), expected.policy.probabilities(t=0), 1e-7)
        assert sl.check(found).ok
    for method in ("policy_iteration", "value_iteration"):
        found, expected = (
            sl.solve_mdp(model, cost[:, None] + [0.02, 0, 0.02], criterion, method=method) for model in (grid, dense)
        )
        close(found.values, expected.values, 1e-8)


def test_noise_along_one_axis_leaves_the_other_in_classes():
    system = sl.LinearSystem(np.eye(2), [0, 1], noise=np.diag([0, 1]))
    with pytest.raises(sl.IllPosedError, match="5 recurrent classes"):
        sl.solve_lmg(sl.Grid(system, [(-2, 2, 5)] * 2, [-1, 1]), 1, sl.AverageCost())


@pytest.mark.parametrize("alpha", [0, 1])
def test_changing_the_transitions_leaves_the_system_alone(alpha):
    system = sl.FiniteSystem(sparse.csr_array(CHAIN))
    before = sl.solve_lmdp(system, COST, sl.Discounted(0.9), alpha=alpha)
    matrix = before.transitions()
    matrix.data[::2] = 0
    matrix.eliminate_zeros()
    close(sl.solve_lmdp(system, COST, sl.Discounted(0.9), alpha=alpha).value, before.value, 1e-14)


def pocket(leak):
    """State 0 is terminal. States 1 to 299 exit fast; the others mix among themselves, and seldom get out."""
    n, rng = 600, np.random.default_rng(0)
    chain, states = np.zeros((n, n)), np.arange(n)[:, None]
    np.add.at(chain, (states, states // 300 * 300 + rng.integers(300, size=(n, 8))), 1 / 8)
    exits = np.where(states < 300, 0.5, leak)
    return sl.FiniteSystem(sparse.csr_array((1 - exits) * chain + exits * np.eye(n)[0]))


def test_a_rare_exit_is_resolved_or_refused(stage):
    close(sl.solve_lmg(pocket(2e-11), 0, sl.FirstExit([0], final=1)).value, np.ones(600), 1e-3)
    for cost in (0, 1):
        with pytest.raises(sl.IllPosedError, match="steps to mix or exit"):
            sl.solve_lmg(pocket(1e-17), cost, sl.FirstExit([0], final=1))


@pytest.mark.parametrize("n", [15, 200])
def test_an_lmdp_finds_the_exit_that_its_passive_chain_almost_never_would(n):
    left, right = (np.eye(n)[np.clip(np.arange(n) + side, 0, n - 1)] for side in (-1, 1))
    chain = 0.1 * left + 0.9 * right
    value = sl.solve_lmdp(sl.FiniteSystem(chain), 0.5, sl.FirstExit([0])).value
    # The desirability exp(-value) is linear, and its ratios between neighbours obey a continued fraction.
    ratios = [0.1 / (np.exp(0.5) - 0.9)]
    for _ in range(n - 2):
        ratios.insert(0, 0.1 / (np.exp(0.5) - 0.9 * ratios[0]))
    close(value[1:], -np.log(ratios).cumsum())


@pytest.mark.parametrize(("wide", "tolerance"), [(False, 1e-11), (True, 1e-6)], ids=["float64", "float32 blocks"])
def test_sweeps_and_bicgstab_with_no_direct_solve_behind_them(wide, tolerance):
    n, rng = 300, np.random.default_rng(0)
    chain, states, cost = np.zeros((n, n)), np.arange(n)[:, None], rng.random(n)
    chain[states, (7 * states + np.arange(11)) % n] = rng.dirichlet(np.ones(11), n)
    rows = sparse.csr_array(chain)
    method = GaussSeidel(rows, 0.9, count_runs(rows) if wide else None)
    found = bicgstab(partial(method.apply, np.zeros(n)), method.right_side(cost), 1e-13, 100)
    close(method.solution(found), np.linalg.solve(np.eye(n) - 0.9 * chain, cost), tolerance)
