"""LQR and the LQ game, against dense optimisation over whole trajectories."""

import pickle

import control
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import sympy

import symlmg as sl

from ...helpers import close, report

A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])


def stationary_point(cost, size):
    """Of a quadratic function, from its values alone."""
    E, zero = np.eye(size), cost(np.zeros(size))
    H = np.array([[cost(a + b) - cost(a) - cost(b) + zero for a in E] for b in E])
    return np.linalg.solve(H, [(cost(-a) - cost(a)) / 2 for a in E])


def test_everything_varying_in_time(stage):
    rng, T, x0 = np.random.default_rng(0), 4, np.array([1.0, -2])
    As, Bs, N = rng.normal(size=(3, T, 2, 2)) * [[[[1]]], [[[1]]], [[[0.1]]]]
    drift, q, r, u_ref = rng.normal(size=(4, T, 2))
    reference = rng.normal(size=(T + 1, 2))
    Q = np.eye(2) * rng.uniform(1, 2, (T, 1, 1))
    R = np.diag([1, 2])

    def cost(controls):
        x, total = x0, 0
        for t, u in enumerate(controls.reshape(T, 2)):
            e, v = x - reference[t], u - u_ref[t]
            total += 0.9**t * ((e @ Q[t] @ e + v @ R @ v) / 2 + e @ N[t] @ v + q[t] @ x + r[t] @ u)
            x = As[t] @ x + Bs[t] @ u + drift[t]
        return total + 0.9**T * 1.5 * ((x - reference[T]) ** 2).sum()

    terms = {"N": N, "q": q, "r": r, "reference": reference, "control_reference": u_ref}
    best = stationary_point(cost, 2 * T)
    for final in (3 * np.eye(2), sl.quadratic(3 * np.eye(2), center=reference[T])):
        solution = sl.lqr(
            sl.LinearSystem(As, Bs, drift=drift), Q, R, sl.FiniteHorizon(T, final=final, discount=0.9), **terms
        )
        close(solution.policy(x0, 0), best[:2])
        close(solution.value[0](x0), cost(best))


def test_singular_r_and_idle_controls(stage):
    solution = sl.lqr(sl.LinearSystem(2, [1, 1, 0]), 1, np.zeros((3, 3)), sl.FiniteHorizon(3))
    close(solution.S.ravel(), [1, 1, 1, 0])
    close(solution.K[:, :2].sum(axis=1).ravel(), [2, 2, 0])


@pytest.mark.parametrize("criterion", [sl.Discounted(0.9), sl.AverageCost()])
def test_stationary_solutions_are_limits(criterion, stage):
    system = sl.LinearSystem(A, B, drift=[0, -1], noise=np.diag([0.1, 0.2]))
    terms = {"N": [0.1, 0], "q": [1, 0], "reference": [3, 0]}
    solution = sl.lqr(system, np.eye(2), 1, criterion, **terms)
    long = sl.lqr(system, np.eye(2), 1, sl.FiniteHorizon(600, discount=criterion.discount), **terms)
    for name in ("S", "K", "k"):
        close(getattr(solution, name), getattr(long, name)[0])
    if solution.average_cost is None:
        close(solution.value([1, 2]), long.value[0]([1, 2]))
    else:
        close(solution.average_cost, long.value[0]([1, 2]) - long.value[1]([1, 2]), 1e-9)


def test_conventions_are_python_controls():
    K, S, _ = control.dlqr(A, B, np.eye(2), 2, [[0.1], [0.2]])
    solution = sl.lqr(control.ss(A, B, np.eye(2), 0, 0.1), np.eye(2), 2, sl.AverageCost(), N=[0.1, 0.2])
    close(solution.S, S)
    close(solution.K, K)


def test_a_far_reference_keeps_its_digits():
    near, far = (
        sl.lqr(sl.LinearSystem(A, B), np.eye(2), 1, sl.FiniteHorizon(30), reference=[at, 0]) for at in (0, 5e6)
    )
    close(far.value[0]([5e6 + 0.125, 0]), near.value[0]([0.125, 0]), 1e-13)


def test_symbolic_steps_equal_the_matrix_formula():
    t, q, r = sympy.symbols("t q r")
    As, Bs, Q = sympy.Matrix([[1, t], [0, 1]]), sympy.Matrix([t**2 / 2, t]), sympy.diag(q, 1)
    solution = pickle.loads(pickle.dumps(sl.lqr(sl.LinearSystem(As, Bs), Q, r, sl.FiniteHorizon(2, final=Q))))
    f = sl.riccati_formula(2, 1)
    given = {f.A: As, f.B: Bs, f.Q: Q, f.R: sympy.Matrix([r]), f.S_next: solution.S[2]}
    given = {symbol: sympy.ImmutableMatrix(value) for symbol, value in given.items()}
    assert (f.S.xreplace(given).doit() - solution.S[1]).applyfunc(sympy.cancel).is_zero_matrix
    numbers = {t: 0.1, q: 2, r: 3}
    close(solution.K[0].subs(numbers), solution.subs(numbers).K[0])
    assert len(solution.conditions) == 2 and all(condition.subs(numbers) for condition in solution.conditions)


def test_the_game_is_a_saddle_point(stage):
    D, x0 = np.array([0.1, 0.05]), np.array([1.0, -1])

    def cost(moves):
        x, total = x0, 0
        for u, w in moves.reshape(3, 2):
            total += (x @ x + u * u - 0.25 * w * w) / 2
            x = A @ x + B[:, 0] * u + D * w
        return total + x @ x / 2

    game = sl.lq_game(sl.LinearSystem(A, B), np.eye(2), 1, sl.FiniteHorizon(3, final=np.eye(2)), D=D, gamma=0.5)
    saddle = stationary_point(cost, 6)
    close([game.policy(x0, 0)[0], game.adversary(x0, 0)[0], game.value[0](x0)], [*saddle[:2], cost(saddle)])


@pytest.mark.parametrize("criterion", [sl.FiniteHorizon(20), sl.Discounted(0.9), sl.AverageCost()])
def test_the_smallest_gamma_is_the_threshold(criterion):
    problem = sl.LinearSystem(A, B), np.eye(2), 1, criterion
    least = sl.smallest_gamma(*problem, D=[0.1, 0])
    game = sl.lq_game(*problem, D=[0.1, 0], gamma=1.01 * least)
    if game.problem.steps is None:
        long = sl.lq_game(
            *problem[:3], sl.FiniteHorizon(3000, discount=criterion.discount), D=[0.1, 0], gamma=1.01 * least
        )
        close(game.S, long.S[0], 1e-8)
    with pytest.raises(sl.IllPosedError, match=r"breaks down at step \d+"):
        sl.lq_game(*problem, D=[0.1, 0], gamma=0.99 * least)


def test_continuous_time():
    stiff, W = np.array([[-50, 1], [1, -0.1]]), np.array([[1, 0.2], [0.2, 2]])
    system = sl.LinearSystem.from_continuous(stiff, [0, 1], 1, noise=W, drift=[1, 0])
    flow, steady = scipy.linalg.expm(stiff), scipy.linalg.solve_continuous_lyapunov(stiff, -W)
    close(system.A, flow, 1e-14)
    close(system.noise, steady - flow @ steady @ flow.T, 1e-13)
    close(np.column_stack([system.drift, system.B]), np.linalg.solve(stiff, flow - np.eye(2)), 1e-13)
    very = sl.LinearSystem.from_continuous(np.diag([-1e12, -1, -30]), [1, 1, 1], 1)
    np.testing.assert_allclose(np.diagonal(very.A), np.exp([-1e12, -1, -30]), rtol=1e-12)
    for other in (
        control.ss([[0, 1], [0, 0]], [[0], [1]], [[1, 0]], 0),
        scipy.signal.StateSpace([[0, 1], [0, 0]], [[0], [1]], [[1, 0]], 0),
    ):
        close(sl.LinearSystem.from_system(other, 0.1).B, B)
        with pytest.raises(sl.InputError, match="continuous time"):
            sl.lqr(other, np.eye(2), 1, sl.AverageCost())
    h, a = sympy.symbols("h a", positive=True)
    assert sl.LinearSystem.from_continuous([[0, 1], [0, 0]], [0, 1], h, noise=[[0, 0], [0, 1]]).noise[0, 0] == h**3 / 3
    close(sl.LinearSystem.from_continuous(-a, 1, h, noise=1).subs({a: 2, h: 1}).noise, [[(1 - np.exp(-4)) / 4]])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sl.lqr(sl.LinearSystem(1, 1), 1, 1, sl.FiniteHorizon(2), N=-3), "unbounded below at step 0"),
        (lambda: sl.lqr(sl.LinearSystem(1, 0), 1, 0, sl.FiniteHorizon(2), r=1), "unbounded"),
        (lambda: sl.lqr(sl.LinearSystem(0.5, 1), -5, 1, sl.AverageCost()), "unbounded"),
        (lambda: sl.lqr(sl.LinearSystem(3, 0), 1, 1, sl.FiniteHorizon(1000)), "overflows"),
        (lambda: sl.lqr(sl.LinearSystem(2, 0), 1, 1, sl.Discounted(0.5)), "stabilisable"),
        (lambda: sl.lqr(sl.LinearSystem(1, 1), 1, 1, sl.FiniteHorizon(2), reference=[1, 2]), "one more"),
        (lambda: sl.lqr(sl.LinearSystem(1, 1), 1, 1, sl.FiniteHorizon(2, final=sl.gaussian(0, cov=1))), "quadratic"),
        (lambda: sl.lqr(sl.LinearSystem(1, 1), 1, 1, sl.FiniteHorizon(2)).policy(1), "t is missing"),
    ],
)
def test_bad_input(call, words, stage):
    with pytest.raises(sl.SymlmgError, match=words):
        call()


def test_reported_problems():
    given, expected = report("lqr-quantecon-one-step")
    system = sl.LinearSystem(given["A"], given["B"], noise=given["noise_cov"])
    solution = sl.lqr(system, 1, 1, sl.FiniteHorizon(1, final=given["Qf"], discount=given["discount"]))
    close(
        [solution.K[0].item(), 2 * solution.constant[0], 2 * solution.value[0](2)],
        [expected["K0"][0][0], expected["constant"], expected["value"]],
    )
    given, expected = report("lqr-noise-no-discount")
    close(
        2 * sl.lqr(sl.LinearSystem(given["A"], 1, noise=1), 1, 1, sl.AverageCost()).average_cost,
        expected["average_cost_per_step"],
    )
    given, expected = report("lqr-robust-monopolist")
    problem = (sl.LinearSystem(given["A"], given["B"]), given["Q"], given["R"], sl.Discounted(given["discount"]))
    game = sl.lq_game(*problem, D=given["C"], gamma=np.sqrt(given["discount"] * given["theta"]))
    for found, key in ((game.S, "P"), (game.K, "K (u = -Kx)"), (-game.adversary_K, "W (w = Wx)")):
        close(found, expected[key])
    given, expected = report("lqr-robust-breakdown")
    problem = sl.LinearSystem(given["A"], 1), 1, 1, sl.AverageCost()
    close(sl.lq_game(*problem, D=1, gamma=2**0.5).S, expected["theta_2"]["P"])
    with pytest.raises(sl.IllPosedError, match="breaks down"):
        sl.lq_game(*problem, D=1, gamma=1)
