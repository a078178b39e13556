"""Linear Bellman solves on the car's grid, the policy's mode, and inverse control."""

from typing import Any

import numpy as np
import pyamg
import scipy.optimize
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, bicgstab, spsolve

import symlmg as sl
from symlmg.games.inverse import fit_cost as inverse, likelihood

from .harness import agree, compare, measure, once, ours, report, single


def car(x: Any, u: Any) -> Any:
    position, speed = x.T
    slope = position * np.exp(-(position**2) / 2)
    cosine = 1 / np.sqrt(1 + slope**2)
    speed = speed + 0.05 * (-9.8 * slope * cosine - 0.5 * speed)
    return np.column_stack([position + 0.05 * speed * cosine, speed + 0.05 * u[:, 0]])


def grids(deviation: float, actions: int) -> None:
    grid = sl.Grid(car, [(-3, 3, 400), (-8, 8, 400)], np.linspace(-3, 3, actions) * deviation)
    weights = np.exp(-((grid.controls[:, 0] / deviation) ** 2) / 2)
    P, size = grid.chain(np.tile(weights / weights.sum(), (grid.size, 1))), grid.size
    cost = 0.5 * (1 - sl.gaussian([-2, 1], cov=0.25) - sl.gaussian([1, -2], cov=0.25))(grid.points)
    system = sl.FiniteSystem(P)
    for discount in (0.99, 0.999, 1):
        matrix, average = sparse.csr_matrix(sparse.eye_array(size) - discount * P), discount == 1
        criterion = sl.AverageCost() if average else sl.Discounted(discount)

        def smoothed(residual: Any, matrix: Any = matrix) -> Any:
            x = np.zeros(size)
            pyamg.relaxation.relaxation.gauss_seidel(matrix, x, residual, sweep="symmetric")
            return x

        operator = (
            LinearOperator(matrix.shape, lambda v, A=matrix: A @ v + v.mean(), dtype=float) if average else matrix
        )

        def solved(rtol: float, operator: Any = operator, smoothed: Any = smoothed) -> Any:
            return bicgstab(operator, cost, rtol=rtol, M=LinearOperator(P.shape, smoothed, dtype=float))[0]

        # Both sides bring the largest residual to 1e-10 of the largest cost; the peer gets the loosest setting
        # that does.
        rtol = next(
            r for r in 10 ** np.arange(-9, -14, -0.5) if abs(operator @ solved(r) - cost).max() <= 1e-10 * cost.max()
        )

        def peer(solved: Any = solved, rtol: float = rtol, average: bool = average) -> Any:
            value = solved(rtol)
            return value - value.mean() * average

        mine = ours(lambda c=criterion: sl.solve_lmg(system, cost, c).value)
        label = f"grid, {P.nnz // size} a row, discount {discount}"
        compare(label, mine, "pyamg GS + BiCGSTAB", peer, 2, 1e-6)
        if discount == 0.99 and actions < 10:  # On the denser grid it takes minutes.
            answer, seconds = once(lambda matrix=matrix: spsolve(matrix.tocsc(), cost))
            agree(mine.answer, answer, 1e-7)
            report(label, mine, "spsolve", single(seconds), 10)


def modes() -> None:
    """The peer gets the same compiled function, with its gradient. From one start it finds only a local mode."""
    target = -75 * sl.gaussian([0, 0], cov=4)
    cost = 0.02 * target + 0.8 * sum(sl.gaussian(center, cov=0.16) for center in [(2, 0.6), (-1.2, 1.8), (-0.6, -2)])
    system = sl.LinearSystem(np.eye(2), 0.1 * np.eye(2))
    passive = sl.GaussianPolicy(0.4 * np.eye(2))
    policy = sl.solve_lmg(system, cost, sl.FiniteHorizon(100, final=target), passive=passive).policy
    Q, states = policy.action_value(0), np.random.default_rng(0).uniform(-4, 4, (300, 2))

    def best(x: Any, starts: Any) -> Any:
        def objective(u: Any) -> Any:
            value, gradient = Q.derivatives(np.concatenate([x, u]))
            return value + u @ u / 0.8, gradient[2:] + u / 0.4

        return min(
            (scipy.optimize.minimize(objective, u, jac=True, method="BFGS", tol=1e-6) for u in starts),
            key=lambda r: r.fun,
        ).x

    for batch in (states, states[:1]):
        mine = ours(lambda b=batch: policy(b, 0))
        for starts in (np.zeros((1, 2)), 4.0 * np.indices((3, 3)).reshape(2, -1).T - 4):
            compare(
                f"policy mode, {len(batch)} states",
                mine,
                f"SciPy BFGS, {len(starts)} starts",
                lambda b=batch, s=starts: [best(x, s) for x in b],
                10,
                1e-5,
            )


def fitting() -> None:
    """The peer is ``fit_cost`` itself with SciPy's optimisers in place of its Newton iteration."""
    system, passive = sl.LinearSystem([[0.9, 0.3], [0, 0.8]], [0, 1]), sl.GaussianPolicy(1)
    truth = sl.solve_lmg(system, sl.gaussian([0, 0.5], cov=0.5) + sl.quadratic(0.1 * np.eye(2)), sl.AverageCost())
    runs = sl.simulate(system, truth.policy, np.random.default_rng(0).normal(size=(30, 2)), 25, sample=True, rng=0)

    def fit() -> Any:
        return sl.fit_cost(system, runs, features=10, passive=passive, ridge=1e-6, held_out=0).value(runs.states[0])

    mine = ours(fit)
    for method in ("L-BFGS-B", "trust-exact"):

        def optimiser(parts: Any, theta: Any, penalty: Any, *_: Any, method: str = method) -> Any:
            scale, order = np.sqrt(penalty * 1e6), 2 if method == "trust-exact" else 1
            last = {}

            def objective(z: Any) -> Any:
                value, gradient, *rest = likelihood.loss(parts, z / scale, order)
                last["hessian"] = rest and rest[0] / scale / scale[:, None] + 1e-6 * np.eye(len(z))
                return value + 1e-6 * z @ z / 2, gradient / scale + 1e-6 * z

            options = (
                {"hess": lambda z: last["hessian"], "tol": 1e-7}
                if order == 2
                else {"options": {"ftol": 1e-14, "gtol": 1e-7, "maxcor": 50}}
            )
            theta = scipy.optimize.minimize(objective, theta, jac=True, method=method, **options).x / scale
            return theta, likelihood.loss(parts, theta, 2)[2] + np.diag(penalty)

        inverse.newton = optimiser
        theirs = measure(fit)
        inverse.newton = likelihood.newton
        agree(mine.answer, theirs.answer, 2e-2)
        report("fit_cost, 750 pairs, 60 features", mine, f"SciPy {method}", theirs, 2)


def default_features() -> None:
    system = sl.LinearSystem.from_continuous(np.eye(4, k=2), np.eye(4)[:, 2:], 0.4)
    walker = sl.GaussianPolicy(0.02, K=np.kron([0.05, 0.3], np.eye(2)))
    runs = sl.simulate(
        system, walker, np.random.default_rng(0).normal(0, [4, 4, 1, 1], (120, 4)), 30, sample=True, rng=0
    )
    seconds = once(lambda: sl.fit_cost(system, runs))[1]
    report("fit_cost, 3,600 pairs, default features", single(seconds), "five seconds", single(5), 1)


def run() -> None:
    modes()
    default_features()
    fitting()
    grids(0.6, 5)
    grids(2.6, 21)
