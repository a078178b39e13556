"""Expectations. Symbolic ones go from one SymPy expression to another, and start with SymPy's cache empty."""

import itertools
import math
import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import sympy
from sympy.core.cache import clear_cache

import symlmg as sl

from .harness import agree, compare, duration, once, ours, report, single

x, mu = sympy.symbols("x mu", real=True)
s, a, h = sympy.symbols("s a h", positive=True)
MEANS, COV = np.random.default_rng(0).normal(size=(2000, 2)), np.array([[1, 0.6], [0.6, 0.8]])
#: The seconds that ``sympy.integrate`` gets.
PATIENCE = 60


def cold(call: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        clear_cache()
        return call()

    return run


def gaussians() -> None:
    density = sympy.exp(-((x - mu) ** 2) / (2 * s**2)) / (s * sympy.sqrt(2 * sympy.pi))
    times = {}
    for degree in (2, 4, 6):
        f = x**degree * sympy.exp(-(x**2) / 2)
        mine = ours(cold(lambda f=f: sl.GaussPoly.from_sympy(f, [x]).expect([mu], s**2)))
        integrate = cold(lambda f=f: sympy.integrate(f * density, (x, -sympy.oo, sympy.oo), conds="none"))
        theirs, times[degree] = once(integrate)
        agree(*(result.subs({mu: 0.7, s: 1.3}).evalf() for result in (mine.answer, theirs)))
        report(f"expectation, n=1, degree {degree}", mine, "sympy.integrate", single(times[degree]), 100)

    y = sympy.symbols("y:3")
    cost = (y[0] ** 2 * y[1] ** 2 * y[2] ** 2 + y[0] ** 6 + 1) * sympy.exp(-sum((v - 1) ** 2 for v in y) / 2)

    def derive() -> Any:
        system = sl.LinearSystem([[1, h, 0], [0, 1, h], [0, 0, a]], [0, 0, s])
        solution = sl.solve_lmg(system, 0, sl.FiniteHorizon(10, final=sl.GaussPoly.from_sympy(cost, y)))
        return solution.value[0].to_sympy(y)

    mine = ours(cold(derive))
    report("n=3, degree 6, 10 steps, 3 symbols", mine, "sympy n=1, degree 2", single(times[2]), 1)


def integrated(integrand: Any, start: Any) -> tuple[Any, float]:
    """A new process first loads the integrator on another problem."""
    sympy.integrate(x * sympy.exp(-a * x**2 + x), (x, 0, sympy.oo), conds="none")
    return once(cold(lambda: sympy.integrate(integrand, (x, start, sympy.oo), conds="none")))


def by_sympy() -> None:
    """Each integrand is over the range where it is not zero, which is the form that ``integrate`` handles best."""
    density = sympy.exp(-((x - mu) ** 2) / (2 * s**2)) / (s * sympy.sqrt(2 * sympy.pi))
    cases = {
        "a wave": (sympy.cos(x), sympy.cos(x), -sympy.oo),
        "a wave times x": (x * sympy.cos(a * x), x * sympy.cos(a * x), -sympy.oo),
        "a hinge": (sympy.Max(x, 0), x, 0),
        "a squared hinge": (sympy.Max(x, 0) ** 2, x**2, 0),
    }
    for name, (f, inside, start) in cases.items():
        mine = ours(cold(lambda f=f: sl.GaussPoly.from_sympy(f, [x]).expect([mu], s**2)))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            attempt = pool.apply_async(integrated, (inside * density, start))
            attempt.wait(PATIENCE)
            theirs, seconds = attempt.get() if attempt.ready() else (None, PATIENCE)
        if theirs is None or theirs.has(sympy.Integral):
            print(f"expectation of {name}: {duration(mine.warm)}; sympy has no answer after {duration(seconds)}")
            continue
        agree(*(complex(result.subs({mu: 0.7, s: 1.3, a: 0.9})).real for result in (mine.answer, theirs)))
        report(f"expectation of {name}", mine, "sympy.integrate", single(seconds), 100)


def chance_of_a_box() -> None:
    from scipy.stats import multivariate_normal

    low, high, region = np.array([-0.5, 0]), np.array([1, 1.5]), sl.box([-0.5, 0], [1, 1.5])
    covs = itertools.cycle([COV, np.nextafter(COV, 2)])
    for work, cov in (("one covariance", lambda: COV), ("a new covariance", lambda: next(covs))):
        mine = ours(lambda cov=cov: region.expect(MEANS, cov()))
        peer = partial(multivariate_normal.cdf, high - MEANS, cov=COV, lower_limit=low - MEANS)
        compare(f"box, 2,000 means, {work}", mine, "scipy cdf", peer, 20)


def by_quadrature() -> None:
    """To 1e-10. Gauss-Hermite takes the fewest nodes that reach that, and cannot on a kink, where ``quad`` is used."""
    import jax
    from scipy.integrate import quad

    jax.config.update("jax_enable_x64", True)
    y = sympy.Symbol("y", real=True)
    smooth = {"a wave": x * y * sympy.cos(2 * x - y), "a soft gate": y**2 * sympy.erf(x + y - 1)}
    for name, expr in smooth.items():
        f, integrand = (
            sl.GaussPoly.from_sympy(expr, [x, y]),
            sympy.lambdify([x, y], expr, [{"erf": jax.lax.erf}, "jax"]),
        )
        mine = ours(partial(f.expect, MEANS, COV))
        rules = (gauss_hermite(integrand, count) for count in range(10, 200, 2))
        peer = next(rule for rule in rules if abs(rule() - mine.answer).max() < 1e-10 * abs(mine.answer).max())
        compare(f"{name}, 2,000 means in the plane", mine, "Gauss-Hermite in JAX", peer, 20, 1e-10)

    def hinge(mean: float) -> float:
        return quad(lambda v: v * v * math.exp(-((v - mean) ** 2) / 2), 0, 14, epsabs=1e-10)[0] / math.tau**0.5

    means = MEANS[:, 0].copy()
    mine = ours(partial(sl.GaussPoly.from_sympy(sympy.Max(x, 0) ** 2, [x]).expect, means, 1.0))
    compare("a squared hinge, 2,000 means", mine, "scipy quad", lambda: list(map(hinge, means.tolist())), 20, 1e-10)


def gauss_hermite(integrand: Callable[..., Any], count: int) -> Callable[[], Any]:
    import jax

    line, weights = np.polynomial.hermite_e.hermegauss(count)
    weights = np.outer(weights, weights).ravel() / math.tau
    kept = weights > 1e-15
    u, v = (np.array(list(itertools.product(line, line)))[kept] @ np.linalg.cholesky(COV).T).T
    average = jax.jit(lambda means: integrand(means[:, :1] + u, means[:, 1:] + v) @ weights[kept])
    return lambda: np.asarray(average(MEANS))


def run() -> None:
    gaussians()
    by_sympy()
    chance_of_a_box()
    by_quadrature()
