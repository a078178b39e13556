"""Riccati equations."""

from typing import Any

import control
import jax
import jax.numpy as jnp
import numpy as np
import quantecon
import scipy.linalg
import slycot
import sympy
from sympy.polys.matrices import DomainMatrix

import symlmg as sl

from .harness import agree, compare, once, ours, report, single

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)


def random_plant(n: int, m: int) -> tuple[Any, ...]:
    A = rng.normal(size=(n, n))
    return 1.05 * A / abs(np.linalg.eigvals(A)).max(), rng.normal(size=(n, m)), np.eye(n), np.eye(m)


def stationary(n: int) -> None:
    A, B, Q, R = random_plant(n, max(n // 4, 2))
    mine = ours(lambda: sl.dare(A, B, Q, R).S)
    if n == 4:
        compare("dare, n=4", mine, "python-control, slycot", lambda: control.dare(A, B, Q, R)[0], 2)
        return
    compare(
        f"dare, n={n}",
        mine,
        "slycot sb02md",
        lambda: slycot.sb02md(n, A.copy(), B @ np.linalg.solve(R, B.T), Q.copy(), "D", sort="U")[0],
        2,
        1e-6,
    )
    compare(f"dare, n={n}", mine, "QuantEcon", lambda: quantecon.solve_discrete_riccati(A, B, Q, R), 2)


def continuous(n: int) -> None:
    A, B, Q, R = random_plant(n, max(n // 4, 2))
    mine = ours(lambda: sl.care(A, B, Q, R).S)

    def by_slycot() -> Any:
        return slycot.sb02md(n, A.copy(), B @ np.linalg.solve(R, B.T), Q.copy(), "C")[0]

    compare(f"care, n={n}", mine, "slycot sb02md", by_slycot, 2, 1e-6)
    compare(f"care, n={n}", mine, "SciPy", lambda: scipy.linalg.solve_continuous_are(A, B, Q, R), 2, 1e-6)


def finite(varying: bool) -> None:
    A, B, Q, R = random_plant(12, 4)
    As = A + 0.01 * rng.normal(size=(1000, 12, 12)) if varying else None

    @jax.jit
    def scan(A: Any, As: Any, B: Any, Q: Any, R: Any) -> Any:
        def step(S: Any, now: Any) -> Any:
            At, SB = A if now is None else now, S @ B
            K = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(R + B.T @ SB), SB.T @ At)
            S = Q + At.T @ S @ (At - B @ K)
            return (S + S.T) / 2, (S, K)

        return jax.lax.scan(step, Q, As, length=1000, reverse=True)[1]

    def solve() -> Any:
        solution = sl.lqr(system, Q, R, sl.FiniteHorizon(1000, final=Q))
        return solution.S[:-1], solution.K

    system = sl.LinearSystem(As if varying else A, B)
    given = jax.tree.map(jnp.asarray, (A, As, B, Q, R))
    compare(
        "lqr, n=12, m=4, T=1000" + ", varying" * varying,
        ours(solve),
        "JAX scan",
        lambda: jax.block_until_ready(scan(*given)),
        6,
    )


def symbolic() -> None:
    t, q, r = symbols = sympy.symbols("t q r")
    given = sympy.Matrix([[1, t], [0, 1]]), sympy.Matrix([t**2 / 2, t]), sympy.diag(q, 1), sympy.Matrix([r])

    def solve() -> Any:
        return sl.lqr(sl.LinearSystem(*given[:2]), *given[2:], sl.FiniteHorizon(10, final=given[2]))

    def theirs() -> Any:
        A, B, Q, R = (DomainMatrix.from_Matrix(M).convert_to(sympy.QQ.frac_field(*symbols)) for M in given)
        S = Q
        for _ in range(10):
            K = (R + B.transpose() * S * B).inv() * (B.transpose() * S * A)
            S = Q + A.transpose() * S * (A - B * K)
        return S

    # A symbolic solution computes nothing until it is read, so both sides are timed up to a SymPy matrix.
    mine, (S, seconds) = ours(lambda: solve().S[0]), once(theirs)
    expected, conversion = once(S.to_Matrix)
    numbers = {t: sympy.Rational(1, 3), q: 2, r: 5}
    agree(mine.answer.xreplace(numbers), expected.xreplace(numbers))
    report("symbolic Riccati, 10 steps", mine, "DomainMatrix", single(seconds + conversion), 100)


def run() -> None:
    for n in (4, 50, 200):
        stationary(n)
        continuous(n)
    for harder in (False, True):
        finite(harder)
    symbolic()
