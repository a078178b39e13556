"""The result of repeating a map some number of times, for a recursion that has no closed form."""

from functools import lru_cache
from typing import Any

import mpmath
import numpy as np
import sympy

from symlmg.algebra.symbolic.step_ranges import MOST_STEPS, is_whole
from symlmg.errors import LimitError
from symlmg.fields.exact import EXACT

#: Each step multiplies the length of an exact result, so with more steps it is left to ``evalf``.
MOST_WRITTEN_STEPS = 3


class Iterate(sympy.Expr):
    """``Iterate(variables, images, start, k, i)``: variable ``i`` after ``k`` steps. It writes out a few steps."""

    is_commutative = True
    is_real = True

    def __new__(cls, *args: Any) -> Any:
        variables, images, start, k, i = map(sympy.sympify, args)
        if not is_whole(k) or not 0 <= k <= MOST_WRITTEN_STEPS:
            return super().__new__(cls, variables, images, start, k, i)
        for _ in range(int(k)):
            start = images.xreplace(dict(zip(variables, start)))
        is_rational = start[i].is_rational_function() and not start[i].has(sympy.nan, sympy.zoo, sympy.Float)
        return EXACT.result(EXACT.element(start[i])) if is_rational else start[i]

    @property
    def bound_symbols(self) -> list[Any]:
        return list(self.args[0])

    @property
    def free_symbols(self) -> set[Any]:
        return set().union(*(part.free_symbols for part in self.args)) - set(self.args[0])

    @property
    def is_number(self) -> bool:
        return not self.free_symbols

    def _eval_evalf(self, prec: int) -> Any:
        variables, images, start, k, i = self.args
        if not self.is_number or not is_whole(k) or k < 0:
            return None
        digits = prec // 3 + 30
        orbit, step = _orbit(variables, images, start, digits)
        with mpmath.workdps(digits):
            try:
                while len(orbit) <= _within_limit(k):
                    orbit.append(step(*orbit[-1]))
            except ZeroDivisionError:
                return sympy.nan
            return sympy.Float(mpmath.mpf(orbit[int(k)][i]), precision=prec)

    def in_floats(self, symbols: Any, compiled: Any) -> Any:
        """As a function of rows of values for the ``symbols``. ``compiled`` is ``lambdify``."""
        variables, images, start, k, i = self.args
        step, first = compiled([*symbols, *variables], list(images)), compiled(list(symbols), [k, *start])

        def at(rows: Any) -> Any:
            counts, *state = first(*rows.T).T
            counts = np.where((counts >= 0) & (counts % 1 == 0), counts, -1)
            for done in range(_within_limit(counts.max(initial=0))):
                state = list(np.where(done < counts, step(*rows.T, *state).T, state))
            return np.where(counts < 0, np.nan, state[i])

        return at

    def _sympystr(self, printer: Any) -> str:
        variables, images, start = (printer._print(items if items[1:] else items[0]) for items in self.args[:3])
        call = f"iterate({variables} -> {images}, {start}, {printer._print(self.args[3])})"
        return f"{call}[{self.args[4]}]" if self.args[0][1:] else call

    def _latex(self, printer: Any) -> str:
        variables, images = (printer._print(items if items[1:] else items[0]) for items in self.args[:2])
        start, k = ", ".join(map(printer._print, self.args[2])), printer._print(self.args[3])
        call = rf"\left({variables} \mapsto {images}\right)^{{\circ ({k})}}\left({start}\right)"
        return f"{{{call}_{{{self.args[4]}}}}}" if self.args[0][1:] else f"{{{call}}}"


def _within_limit(steps: Any) -> int:
    if steps > MOST_STEPS:
        raise LimitError(f"{int(steps):,} steps pass the limit of {MOST_STEPS:,} for a formula; use subs first.")
    return int(steps)


@lru_cache(maxsize=16)
def _orbit(variables: Any, images: Any, start: Any, digits: int) -> tuple[list[Any], Any]:
    """The states so far, which a condition on each step shares, and the map."""
    with mpmath.workdps(digits):
        first = [mpmath.mpf(entry.evalf(digits)) for entry in start]
    return [first], sympy.lambdify(list(variables), list(images), "mpmath", dummify=True)
