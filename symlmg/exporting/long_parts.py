"""The parts of a formula whose work depends on a symbol, such as a sum up to ``T``. No trace holds them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.symbolic.step_ranges import MOST_STEPS
from symlmg.errors import LimitError
from symlmg.fields import Array
from symlmg.lq.any_horizon.matrix_powers import PowerEntry

#: From rows of values for the symbols to one number for each row.
Part = Callable[[Array], Array]


def long_parts(entries: Array) -> list[Any]:
    """The outermost ones."""
    found, seen, pending = [], set(), list(entries.flat)
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        if _has_open_range(expr) if isinstance(expr, sympy.Sum) else isinstance(expr, PowerEntry) and expr.free_symbols:
            found.append(expr)
        elif not isinstance(expr, sympy.Sum | sympy.Product):
            pending += expr.args
    return found


def _has_open_range(total: Any) -> bool:
    _, first, last = total.limits[-1]
    return bool((last - first).free_symbols) and not (last - first).has(sympy.oo, -sympy.oo)


def numeric_part(expr: Any, symbols: Sequence[Any], compiled: Callable[[Any, Any], Any]) -> Part:
    """``compiled`` is ``lambdify``. A count of steps that is negative or not whole gives NaN."""
    if isinstance(expr, PowerEntry):
        return lambda rows: np.array([_entry_at(expr, symbols, row) for row in rows])
    *inner, (index, first, last) = expr.limits
    own = sympy.Dummy(integer=True)
    term = compiled([*symbols, own], (sympy.Sum(expr.function, *inner) if inner else expr.function).subs(index, own))
    ends = compiled(list(symbols), [first, last - first + 1])

    def total(row: Array) -> float:
        start, count = ends(*row)
        if count > 100 * MOST_STEPS:
            raise LimitError(f"A sum of {count:,.0f} terms passes the limit of {100 * MOST_STEPS:,}; use fewer steps.")
        return term(*row, start + np.arange(count)).sum() if count >= 0 and count % 1 == 0 else np.nan

    return lambda rows: np.array([total(row) for row in rows])


def _entry_at(entry: PowerEntry, symbols: Sequence[Any], row: Array) -> float:
    if not np.isfinite(row).all():
        return np.nan
    number = entry.xreplace(dict(zip(symbols, map(sympy.Float, row)))).evalf(17)
    return float(number) if number.is_Number else np.nan
