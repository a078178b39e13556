"""Values and gradients of sums of Gaussians times quadratics, through the plain call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import symengine
import sympy

import symlmg as sl

from .harness import compare, once, ours, report, single

jax.config.update("jax_enable_x64", True)


def dense(n: int, count: int, rng: np.random.Generator) -> tuple[sl.GaussPoly, tuple[Any, ...]]:
    """Terms ``exp(-d' P d / 2) (d' Q d / 2 + q' d + c)`` with ``d = x - center``."""
    centers, q, c = rng.normal(size=(count, n)), rng.normal(size=(count, n)), rng.normal(size=count)
    roots, Q = rng.normal(size=(2, count, n, n))
    covs, Q, x = roots @ roots.mT + np.eye(n), Q + Q.mT, sl.coordinates(n)
    f = sum(
        sl.gaussian(m, cov=S) * (sl.quadratic(H, center=m) + sum(g * (v - at) for g, v, at in zip(slope, x, m)) + k)
        for m, S, H, slope, k in zip(centers, covs, Q, q, c)
    )
    return f, (centers, np.linalg.inv(covs), Q, q, c)


def mapped(data: tuple[Any, ...]) -> Callable[[Any], Any]:
    def term(x: Any, center: Any, P: Any, Q: Any, q: Any, c: Any) -> Any:
        d = x - center
        return jnp.exp(-d @ P @ d / 2) * (d @ Q @ d / 2 + q @ d + c)

    return lambda x: jax.vmap(term, (None, 0, 0, 0, 0, 0))(x, *data).sum()


def one_gemm(exponents: Any, factors: Any, points: Any) -> Callable[[], Any]:
    """JAX at its best: quadratic forms in ``[1, x]`` become one matrix product with the monomials.

    Monomials that no term uses are dropped, and the fastest of several batch sizes is taken.
    """
    count = len(exponents)
    forms = exponents if factors.ndim == 1 else np.concatenate([exponents, factors])
    i, j = np.triu_indices(forms.shape[-1])
    table = forms[:, i, j] * np.where(i == j, 1, 2)
    used = table.any(axis=0)
    table, i, j = jnp.asarray(table[:, used].T), i[used], j[used]

    def values(x: Any) -> Any:
        X = jnp.concatenate([jnp.ones((len(x), 1)), x], axis=1)
        both = (X[:, i] * X[:, j]) @ table
        return jnp.exp(both) @ factors if factors.ndim == 1 else (jnp.exp(both[:, :count]) * both[:, count:]).sum(1)

    x, calls = jnp.asarray(points), []
    for size in {size for size in (250, 1000, 10_000) if size <= len(points)}:
        jitted = jax.jit(lambda x, size=size: jax.lax.map(values, x.reshape(-1, size, x.shape[1])).ravel())
        calls.append(lambda jitted=jitted: jitted(x).block_until_ready())
        calls[-1]()
    return min(calls, key=lambda call: min(once(call)[1] for _ in range(1 if len(points) > 1e4 else 20)))


def by_residuals(rows: Any, factors: Any, points: Any) -> Callable[[], Any]:
    """JAX on low-rank terms: one matrix product gives the whitened residuals (terms, rank) of 500 points at a time."""
    count, rank, _ = rows.shape
    table, x = jnp.asarray(rows.transpose(2, 1, 0).reshape(-1, rank * count)), jnp.asarray(points)

    def values(x: Any) -> Any:
        residuals = table[0] + x @ table[1:]
        squares = sum(residuals[:, i * count : (i + 1) * count] ** 2 for i in range(rank))
        return jnp.exp(-squares / 2) @ factors

    jitted = jax.jit(lambda x: jax.lax.map(values, x.reshape(-1, 500, x.shape[1])).ravel())
    return lambda: jitted(x).block_until_ready()


def homogeneous(centers: Any, H: Any, g: Any, c: Any) -> Any:
    """``d' H d / 2 + g' d + c`` as a symmetric form in ``[1, x]``."""
    inner = np.block([[c[:, None, None], g[:, None] / 2], [g[..., None] / 2, H / 2]])
    shift = np.tile(np.eye(inner.shape[-1]), (len(c), 1, 1))
    shift[:, 1:, 0] = -centers
    return shift.mT @ inner @ shift


def against_lambdify(f: sl.GaussPoly, label: str, rng: np.random.Generator) -> None:
    x, points = sympy.symbols(f"x:{f.dim}"), rng.normal(size=(1000, f.dim))
    first = once(lambda: f(points[0]))[1]
    expr = f.to_sympy(x)
    peer, build = once(lambda: sympy.lambdify(x, expr, cse=True))
    report(f"{label}, first answer", single(first), "sympy.lambdify build", single(build), 100)
    for batch in (points, rng.normal(size=(100_000, f.dim))):
        columns = np.ascontiguousarray(batch.T)
        compare(
            f"{label}, {len(batch):,} points",
            ours(lambda b=batch: f(b)),
            "sympy.lambdify",
            lambda c=columns: peer(*c),
            10,
        )
    llvm, point = symengine.Lambdify(x, [expr], backend="llvm", cse=True), points[0]
    compare(f"{label}, one point", ours(lambda: f(point)), "symengine LLVM", lambda: llvm(point), 2)
    if f.dim == 2:
        both = sympy.lambdify(x, [expr, *(expr.diff(v) for v in x)], cse=True)

        def peer_gradient() -> Any:
            value, *gradient = both(*points.T)
            return value, np.transpose(gradient)

        compare(f"{label}, with gradient", ours(lambda: f.derivatives(points)), "sympy.lambdify", peer_gradient, 10)


def against_jax(f: sl.GaussPoly, data: tuple[Any, ...], label: str, points: Any) -> None:
    centers, P, Q, q, c = data
    mine, x = ours(lambda: f(points)), jnp.asarray(points)
    tuned = one_gemm(homogeneous(centers, -P, 0 * q, 0 * c), homogeneous(centers, Q, q, c), points)
    compare(label, mine, "JAX, one GEMM", tuned, 2 if f.dim == 2 else 1)
    if len(points) <= 1000:
        value = jax.jit(jax.vmap(mapped(data)))
        both = jax.jit(jax.vmap(jax.value_and_grad(mapped(data))))
        compare(label, mine, "JAX vmap", lambda: value(x).block_until_ready(), 5)
        mine = ours(lambda: f.derivatives(points))
        compare(f"{label}, with gradient", mine, "JAX vmap", lambda: jax.block_until_ready(both(x)), 5)


def value_function(seen: int, rng: np.random.Generator) -> None:
    """Twenty obstacles for 25 steps, on a 12-state chain of integrators. The peer's terms come from the moments."""
    A, B = np.eye(12) + 0.1 * np.eye(12, k=3), np.eye(12)[:, 9:]
    centers, points = 2 * rng.normal(size=(20, seen)), rng.normal(size=(100_000, 12))
    cost = sum(sl.gaussian(center, cov=0.25, on=range(seen), dim=12) for center in centers)
    value = sl.solve_lmg(sl.LinearSystem(A, B), cost, sl.FiniteHorizon(25)).value[0]
    flow, spread, whitened, factors = np.eye(12), np.zeros((12, 12)), [], []
    for _ in range(25):
        S = 0.25 * np.eye(seen) + spread[:seen, :seen]
        for center in centers:
            whitened.append(np.linalg.solve(np.linalg.cholesky(S), np.column_stack([-center, flow[:seen]])))
            factors.append(np.sqrt(0.25**seen / np.linalg.det(S)))
        flow, spread = A @ flow, A @ spread @ A.T + B @ B.T
    rows, weights = np.array(whitened), np.array(factors)
    label, mine = f"value function, {seen} of 12 coordinates", ours(lambda: value(points))
    compare(label, mine, "JAX, one GEMM", one_gemm(-rows.mT @ rows / 2, weights, points), 2)
    compare(label, mine, "JAX, low-rank residuals", by_residuals(rows, weights, points), 3.5 if seen == 3 else 2)


def run() -> None:
    rng = np.random.default_rng(0)
    for n in (2, 6, 12):
        for count in (50, 500):
            f, data = dense(n, count, rng)
            if count == 50 or n == 2:
                against_lambdify(f, f"n={n}, {count} terms", rng)
            for size in (1000, 1_000_000 if count == 50 else 100_000):
                against_jax(f, data, f"n={n}, {count} terms, {size:,} points", rng.normal(size=(size, n)))
    for seen in (2, 3):
        value_function(seen, rng)
