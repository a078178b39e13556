"""Symbolic expectations, from a SymPy expression to a SymPy expression. Both sides start with SymPy's cache empty."""

from collections.abc import Callable
from typing import Any

import sympy
from sympy.core.cache import clear_cache

import symlmg as sl

from .harness import agree, once, ours, report, single

x, mu = sympy.symbols("x mu", real=True)
s, a, h = sympy.symbols("s a h", positive=True)


def cold(call: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        clear_cache()
        return call()

    return run


def run() -> None:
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
