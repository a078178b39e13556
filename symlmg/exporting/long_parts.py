"""The parts of a formula whose work depends on a symbol, such as a sum up to ``T``. No trace holds them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import sympy

from symlmg.algebra.symbolic.open_sums import InfiniteSum, series_total
from symlmg.algebra.symbolic.step_ranges import MOST_STEPS
from symlmg.errors import LimitError
from symlmg.fields import FLOAT, Array
from symlmg.games.values.any_horizon.powers import PowerElement
from symlmg.lq.any_horizon.iterates import Iterate
from symlmg.lq.any_horizon.matrix_powers import PowerEntry

#: From rows of values for the symbols to one number for each row.
Part = Callable[[Array], Array]
POWERS = PowerEntry, PowerElement, Iterate


def _outermost(entries: Array, is_wanted: Callable[[Any], Any]) -> list[Any]:
    found, seen, pending = [], set(), list(entries.flat)
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        if is_wanted(expr):
            found.append(expr)
        elif not isinstance(expr, sympy.Sum | sympy.Product):
            pending += expr.args
    return found


def long_parts(entries: Array) -> list[Any]:
    return _outermost(entries, _is_long)


def _is_long(expr: Any) -> Any:
    return _has_open_range(expr) if isinstance(expr, sympy.Sum) else isinstance(expr, POWERS) and expr.free_symbols


def powers_of_counts(entries: Array) -> list[Any]:
    """The powers, such as ``a**T``, whose exponent is an integer that is not yet known."""
    return _outermost(entries, lambda expr: expr.is_Pow and not expr.exp.is_Number and expr.exp.is_integer)


def _has_open_range(total: Any) -> bool:
    _, first, last = total.limits[-1]
    is_finite = not (last - first).has(sympy.oo, -sympy.oo)
    return isinstance(total, InfiniteSum) or (is_finite and bool((last - first).free_symbols))


def numeric_part(expr: Any, symbols: Sequence[Any], compiled: Callable[[Any, Any], Any]) -> Part:
    """``compiled`` is ``lambdify``. A count of steps that is negative or not whole gives NaN."""
    if isinstance(expr, PowerEntry):
        return lambda rows: np.array([_entry_at(expr, symbols, row) for row in rows])
    if isinstance(expr, Iterate):
        return expr.in_floats(symbols, compiled)
    if isinstance(expr, PowerElement):
        matrix, count = (compiled(list(symbols), part) for part in expr.args[:2])
        return lambda rows: _powers(matrix(*rows.T), count(*rows.T))[:, int(expr.args[2]), int(expr.args[3])]
    *inner, (index, first, last) = expr.limits
    own = sympy.Dummy(integer=True)
    term = compiled([*symbols, own], (sympy.Sum(expr.function, *inner) if inner else expr.function).subs(index, own))
    if isinstance(expr, InfiniteSum):
        gauges = [compiled([*symbols, own], gauge.xreplace({index: own})) for gauge in expr.gauges()]
        return lambda rows: np.array([_series([term, *gauges], row, int(first)) for row in rows])
    ends = compiled(list(symbols), [first, last - first + 1])

    def total(row: Array) -> float:
        start, count = ends(*row)
        if count > 100 * MOST_STEPS:
            raise LimitError(f"A sum of {count:,.0f} terms passes the limit of {100 * MOST_STEPS:,}; use fewer steps.")
        return term(*row, start + np.arange(count)).sum() if count >= 0 and count % 1 == 0 else np.nan

    return lambda rows: np.array([total(row) for row in rows])


def _powers(matrices: Array, counts: Array) -> Array:
    """Each matrix to its own power, by squaring."""
    is_whole = (counts >= 0) & (counts % 1 == 0)
    left, powers = np.where(is_whole, counts, 0), np.where(is_whole[:, None, None], np.eye(matrices.shape[1]), np.nan)
    with np.errstate(all="ignore"):
        while left.any():
            powers = np.where(left[:, None, None] % 2 == 1, powers @ matrices, powers)
            matrices, left = matrices @ matrices, left // 2
    return powers


def _series(parts: Sequence[Callable[..., Array]], row: Array, first: int) -> float:
    """From the term and its gauges. NaN if it never settles."""
    at_row = (partial(part, *row) for part in parts)
    total = series_total(*at_row, first=first, rounding=8 * FLOAT.epsilon, most=10 * MOST_STEPS)
    return np.nan if total is None else total


def _entry_at(entry: PowerEntry, symbols: Sequence[Any], row: Array) -> float:
    if not np.isfinite(row).all():
        return np.nan
    number = entry.xreplace(dict(zip(symbols, map(sympy.Float, row)))).evalf(17)
    return float(number) if number.is_Number else np.nan
