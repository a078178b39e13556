"""The Riccati family under new units, orders, origins and costs that should change nothing."""

from dataclasses import dataclass, replace

import mpmath
import numpy as np
import pytest
import scipy.linalg

import symlmg as sl

from ..exporting.targets import TARGETS, TOLERANCE, build
from ..helpers import close, seeds

SEEDS = seeds(2)
N, M, STEPS = 3, 2, 6
CRITERIA = ("finite", "discounted", "average")


@dataclass(frozen=True)
class Problem:
    A: np.ndarray
    B: np.ndarray
    D: np.ndarray
    H: np.ndarray
    final: np.ndarray
    noise: np.ndarray
    drift: np.ndarray
    reference: np.ndarray

    @classmethod
    def drawn(cls, rng):
        """Half of the plants are sparse, since zeros are what balancing and pivoting trip on."""
        root, links = rng.normal(size=(N + M, N + M + 2)), rng.random((N, N)) < rng.choice([0.4, 1])
        A, B, D = rng.normal(size=(N, N)) * 0.6 * links, rng.normal(size=(N, M)), rng.normal(size=(N, 1))
        H = root @ root.T * (np.eye(N + M) if rng.random() < 0.5 else 1)
        return cls(A, B, D, H, np.diag(rng.random(N)), np.diag(rng.random(N)), *rng.normal(size=(2, N)))

    def changed(self, states, controls, cost=1.0):
        """In the variables ``states @ x`` and ``controls @ u``. Each matrix has one entry in each row."""
        back, undo = (np.divide(1, T, out=0 * T, where=T != 0).T for T in (states, controls))
        both = scipy.linalg.block_diag(back, undo)
        forms = (cost * both.T @ self.H @ both, cost * back.T @ self.final @ back, states @ self.noise @ states.T)
        moves = (states @ self.A @ back, states @ self.B @ undo, states @ self.D)
        return Problem(*moves, *((form + form.T) / 2 for form in forms), states @ self.drift, states @ self.reference)

    def arguments(self, name):
        n = len(self.A)
        criterion = {
            "finite": sl.FiniteHorizon(STEPS, final=self.final),
            "discounted": sl.Discounted(0.9),
            "average": sl.AverageCost(),
        }[name]
        system = sl.LinearSystem(self.A, self.B, noise=self.noise, drift=self.drift)
        return system, self.H[:n, :n], self.H[n:, n:], criterion

    def solved(self, name, gamma=None):
        terms = {"N": self.H[: len(self.A), len(self.A) :], "reference": self.reference}
        if gamma is None:
            return sl.lqr(*self.arguments(name), **terms)
        return sl.lq_game(*self.arguments(name), D=self.D, gamma=gamma, **terms)

    def threshold(self, name):
        return sl.smallest_gamma(*self.arguments(name), D=self.D, N=self.H[: len(self.A), len(self.A) :])

    def dare(self, **options):
        n = len(self.A)
        return sl.dare(self.A, self.B, self.H[:n, :n], self.H[n:, n:], N=self.H[:n, n:], **options)


def new_units(rng, size):
    return np.diag(10 ** rng.uniform(-8, 8, size))[rng.permutation(size)]


def first(solution):
    """The value function, the Hessian and the gain at the start."""
    parts = solution.value, solution.S, solution.K
    return parts if solution.problem.steps is None else tuple(part[0] for part in parts)


def unchanged(found, expected, states, controls, cost, x, tolerance=1e-9):
    (value, S, K), (right_value, right_S, right_K) = first(found), first(expected)
    close(states.T @ S @ states / cost, right_S, tolerance)
    close(np.linalg.solve(controls, K @ states), right_K, tolerance)
    close(value(states @ x) / cost, right_value(x), tolerance)
    close(np.linalg.solve(controls, found.policy(states @ x, 0)), expected.policy(x, 0), tolerance)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CRITERIA)
def test_units_order_and_the_scale_of_the_cost_change_nothing(name, seed, stage):
    rng = np.random.default_rng(seed)
    problem, x = Problem.drawn(rng), rng.normal(size=N)
    change = new_units(rng, N), new_units(rng, M), 10.0 ** rng.choice([0, 12, -12, 150, -150])
    other, root = problem.changed(*change), change[2] ** 0.5
    unchanged(other.solved(name), problem.solved(name), *change, x)
    least = problem.threshold(name)
    close(other.threshold(name) / root / least, 1, 1e-7)
    game = other.solved(name, 1.5 * least * root)
    unchanged(game, problem.solved(name, 1.5 * least), *change, x)
    close(game.smallest_gamma / root / least, 1, 1e-7)
    with pytest.raises(sl.IllPosedError, match="breaks down"):
        other.solved(name, 0.99 * least * root)


@pytest.mark.parametrize("seed", SEEDS)
def test_dare_and_dlyap_in_new_units(seed, stage):
    rng = np.random.default_rng(seed)
    problem, states, controls = Problem.drawn(rng), new_units(rng, N), new_units(rng, M)
    if seed % 2:
        problem = replace(problem, H=scipy.linalg.block_diag(problem.H[:N, :N], np.zeros((M, M))))
    H, other = problem.H, problem.changed(states, controls)
    expected = scipy.linalg.solve_discrete_are(problem.A, problem.B, H[:N, :N], H[N:, N:], s=H[:N, N:])
    for field in (None, 30):
        close(states.T @ other.dare(field=field).S @ states, expected, 1e-9)
    move = other.dare().derivative(A=other.A).S
    close(states.T @ move @ states, problem.dare().derivative(A=problem.A).S, 1e-8)
    shrink, back = 0.95 / max(abs(np.linalg.eigvals(problem.A)).max(), 0.95), np.linalg.inv(states)
    noise = np.diag(np.eye(N)[seed % N])
    found = sl.dlyap(shrink * other.A, states @ noise @ states.T)
    close(back @ found @ back.T, scipy.linalg.solve_discrete_lyapunov(shrink * problem.A, noise))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CRITERIA)
def test_a_huge_cost_on_a_separate_state_changes_nothing(name, seed):
    rng = np.random.default_rng(seed)
    problem, huge, join = Problem.drawn(rng), 10 ** rng.uniform(8, 40), scipy.linalg.block_diag
    order = np.r_[:N, N + M, N : N + M]
    B, D = (np.vstack([part, 0 * part[:1]]) for part in (problem.B, problem.D))
    forms = join(problem.H, huge)[np.ix_(order, order)], join(problem.final, huge), join(problem.noise, 0)
    wider = Problem(join(problem.A, 0.5), B, D, *forms, np.r_[problem.drift, 0], np.r_[problem.reference, 0])
    least = problem.threshold(name)
    close(wider.threshold(name) / least, 1, 1e-7)
    for gamma in (None, 1.2 * least):
        found, expected = wider.solved(name, gamma), problem.solved(name, gamma)
        unchanged(found, expected, np.eye(N + 1, N), np.eye(M), 1, rng.normal(size=N))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CRITERIA)
def test_redundant_and_useless_controls_change_nothing(name, seed):
    rng = np.random.default_rng(seed)
    problem, x = Problem.drawn(rng), rng.normal(size=N)
    mixing = np.column_stack([np.zeros(M), np.eye(M), rng.normal(size=M)]) * 10 ** rng.uniform(-6, 6, M + 2)
    both = scipy.linalg.block_diag(np.eye(N), mixing)
    wider = replace(problem, B=problem.B @ mixing, H=both.T @ problem.H @ both)
    least = problem.threshold(name)
    close(wider.threshold(name) / least, 1, 1e-7)
    for gamma in (None, 1.5 * least):
        found, expected = wider.solved(name, gamma), problem.solved(name, gamma)
        close(first(found)[0](x), first(expected)[0](x), 1e-8)
        close(mixing @ found.policy(x, 0), expected.policy(x, 0), 1e-8)
    close(wider.dare().S, problem.dare().S, 1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_feeble_adversary_leaves_the_regulator_with_free_controls(seed):
    rng = np.random.default_rng(seed)
    A, B, D = rng.normal(size=(N, N)) * 0.6, rng.normal(size=(N, 1)), rng.normal(size=(N, 1))
    problem = sl.LinearSystem(A, B), np.diag([1, 0, 0]), 0, sl.AverageCost()
    S, least = sl.lqr(*problem).S, sl.smallest_gamma(*problem, D=D)
    assert 0.999 < least**2 / (D.T @ S @ D).item() < 1e6
    for gamma in (1e6, 1e9, 1e15, 1e40):
        close(sl.lq_game(*problem, D=D, gamma=gamma * least).S, S, 1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_more_free_controls_than_costs_still_stabilise(seed):
    rng = np.random.default_rng(seed)
    A, B, D, Q = rng.normal(size=(N, N)), rng.normal(size=(N, M)), rng.normal(size=(N, 1)), np.diag([1, 0, 0])
    solution = sl.dare(A, B, Q, np.zeros((M, M)))
    close(solution.S, Q)
    assert abs(solution.poles).max() < 1
    problem = sl.LinearSystem(A, B), Q, np.zeros((M, M)), sl.AverageCost()
    close(sl.smallest_gamma(*problem, D=D), abs(D[0, 0]), 1e-5)
    close(sl.lq_game(*problem, D=D, gamma=2 * abs(D[0, 0])).S, Q)


def test_a_mode_that_zeros_put_out_of_reach_is_named():
    poles, rng = np.linspace(-1.2, 1.1, 12), np.random.default_rng(0)
    with pytest.raises(sl.IllPosedError, match=r"not stabilisable.*eigenvalue 1\.1"):
        sl.dare(np.diag(poles), np.r_[rng.normal(size=11), 0], np.eye(12), 1)


@pytest.mark.parametrize("criterion", [sl.FiniteHorizon(100), sl.Discounted(0.9), sl.AverageCost()])
def test_with_no_effective_control_the_value_is_a_lyapunov_sum(criterion):
    A, D, discount = np.array([[0.5, 1], [0, -0.3]]), np.array([[0.0], [1]]), float(criterion.discount)
    problem = sl.LinearSystem(A, np.zeros((2, 2))), np.eye(2), np.zeros((2, 2)), criterion
    _, S, K = first(sl.lqr(*problem))
    close(S, scipy.linalg.solve_discrete_lyapunov(discount**0.5 * A.T, np.eye(2)))
    assert not K.any()
    circle = np.exp(1j * np.linspace(0, np.pi, 2001))[:, None, None] * np.eye(2) / discount**0.5
    peak = np.linalg.norm(np.linalg.solve(circle - A, D[None]), axis=(1, 2)).max()
    close(sl.smallest_gamma(*problem, D=D), peak, 1e-3)
    close(first(sl.lq_game(*problem, D=D, gamma=1e7))[1], S)
    with pytest.raises(sl.IllPosedError, match="unbounded"):
        sl.lqr(*problem, r=[0, 1e-12])


@pytest.mark.parametrize("criterion", [sl.FiniteHorizon(STEPS), sl.Discounted(0.9), sl.AverageCost()])
@pytest.mark.parametrize("Q", [np.eye(2), np.diag([0, 1])])
def test_a_far_origin_and_a_constant_offset_change_nothing(criterion, Q):
    cart = sl.LinearSystem([[1, 0.1], [0, 1]], [0.005, 0.1], drift=[0, 0.3])
    near, far = (sl.lq_game(cart, Q, 1, criterion, D=[0, 0.1], gamma=9, reference=[at, 0.3]) for at in (0, 2.0**40))
    close(first(far)[0]([2.0**40 + 0.5, 1]), first(near)[0]([0.5, 1]), 1e-12)
    tilted = sl.lq_game(cart, Q, 1, criterion, D=[0, 0.1], gamma=9, q=[0, 1e20], reference=[0, 1e20])
    close(tilted.smallest_gamma, near.smallest_gamma, 1e-8)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["finite", "average"])
def test_exported_controllers_in_new_units(name, target, tmp_path):
    rng = np.random.default_rng(0)
    problem, x, states, controls = Problem.drawn(rng), rng.normal(size=N), new_units(rng, N), new_units(rng, M)
    gamma, at = 2 * problem.threshold(name), [0] * (name == "finite")
    call = build(problem.changed(states, controls).solved(name, gamma), tmp_path, target)
    expected, tolerance = problem.solved(name, gamma), 100 * TOLERANCE[target]
    close(np.linalg.solve(controls, call("control", states @ x, *at)[:M]), expected.policy(x, 0), tolerance)
    close(call("value", states @ x, *at)[0], first(expected)[0](x), tolerance)


def by_many_digits(A, B, Q, R, final, steps):
    with mpmath.workdps(120):
        A, B, Q, R, S = (mpmath.matrix(part.tolist()) for part in (A, B, Q, R, final))
        for _ in range(steps):
            K = (R + B.T * S * B) ** -1 * (B.T * S * A)
            S = Q + A.T * S * (A - B * K)
        return np.array(S.tolist(), float), np.array(K.tolist(), float)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("where", ["final", "one final", "running"])
def test_a_huge_cost_that_stands_for_a_constraint_spoils_nothing(where, seed, stage):
    rng = np.random.default_rng(seed)
    A, B, huge = rng.normal(size=(N, N)) * 0.6, rng.normal(size=(N, M)), 10 ** rng.uniform(8, 30)
    Q = np.diag([huge if where == "running" else 1, 1, 1])
    final = np.diag([huge] * N if where == "final" else [huge, 1, 1])
    found = sl.lqr(sl.LinearSystem(A, B), Q, np.eye(M), sl.FiniteHorizon(STEPS, final=final))
    S, K = by_many_digits(A, B, Q, np.eye(M), final, STEPS)
    areas = np.sqrt(np.outer(np.diagonal(S), np.diagonal(S)))
    close(found.S[0] / areas, S / areas, 1e-8)
    close(found.K[0], K, 1e-8)
    S, K = by_many_digits(A, B, Q, np.eye(M), final, 200)
    found, areas = sl.dare(A, B, Q, np.eye(M)), np.sqrt(np.outer(np.diagonal(S), np.diagonal(S)))
    close(found.S / areas, S / areas, 1e-8)
    close(found.K, K, 1e-8)


@pytest.mark.parametrize("discount", [0.9, 1])
def test_a_long_horizon_under_a_constraint_settles(discount):
    system = sl.LinearSystem([[0.3, 0.7], [0.1, 0.5]], [0.3, 0], noise=np.diag([0, 1]))
    problem = system, np.diag([1e20, 1]), 1
    long = sl.lqr(*problem, sl.FiniteHorizon(20_000, discount=discount))
    steady = sl.lqr(*problem, sl.Discounted(discount) if discount < 1 else sl.AverageCost())
    close(long.S[0, 1, 1], steady.S[1, 1])
    if discount < 1:
        close(long.constant[0], steady.constant)
    else:
        close(long.constant[0] - long.constant[1000], 1000 * steady.average_cost)


@pytest.mark.parametrize("seed", SEEDS)
def test_free_controls_reach_the_target_at_no_cost(seed, stage):
    rng = np.random.default_rng(seed)
    system = sl.LinearSystem(rng.normal(size=(N, N)), rng.normal(size=(N, M)))
    solution = sl.lqr(system, np.zeros((N, N)), np.zeros((M, M)), sl.FiniteHorizon(STEPS, final=np.eye(N)))
    close(solution.S[0], np.zeros((N, N)))
    close(sl.simulate(system, solution.policy, np.ones(N), STEPS).states[-1], np.zeros(N), 1e-6)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda *problem: sl.lq_game(*problem, D=1, gamma=2, limits=(-1, 1)), "takes no argument limits"),
        (lambda *problem: sl.smallest_gamma(*problem, D=None), "needs D"),
        (lambda *problem: sl.dare(0.5, 0, 1, 0).derivative(A=1), "not unique"),
        (lambda *problem: sl.riccati_formula(0, 1), "at least 1"),
        (lambda *problem: sl.riccati_formula("n", 1), "whole number"),
    ],
)
def test_arguments_are_refused_by_name(call, words):
    with pytest.raises(sl.SymlmgError, match=words):
        call(sl.LinearSystem(0.5, 1), 1, 1, sl.AverageCost())
