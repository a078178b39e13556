"""The linear Bellman equation ``v + c = cost + discount P v``, with its true residual checked."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from symlmg.errors import ConvergenceError, IllPosedError
from symlmg.fields import FLOAT, Array, Field

from .factored import Chain, Factored, restricted
from .krylov import bicgstab
from .refinement import Corrector, Equation, polished
from .scales import MOST_ROUNDED, NEGLIGIBLE
from .sweeps import GaussSeidel, count_runs
from .tilting import soft_rise

TOLERANCE = 1e-10
#: With no discount, rounding errors grow by the number of steps that a chain takes to mix or exit.
SLOWEST_MIXING = 1e11
#: Past this many steps, that growth is undone by corrections that are worked out from differences of values.
SLOW = 2e7
SMALL = 250
#: A sparse system with this many entries is worth compiling for.
MANY_ENTRIES = 5000
MOST_ITERATIONS = 4000
#: The steps over which costs are summed to tell calm states from those near a huge cost.
FAR_AHEAD = 1e6


class SlowChainError(IllPosedError):
    """The value is finite, but float64 cannot resolve it."""


def solve_chain(
    chain: Chain,
    cost: Array,
    discount: Any,
    field: Field = FLOAT,
    *,
    leaky: bool = False,
    start: Array | None = None,
    tolerance: float = TOLERANCE,
    slack: Any = 0.0,
) -> tuple[Array, Any]:
    """``v`` and ``c``. With no discount, ``c`` is the average cost and ``v`` is fixed only up to a constant.

    A ``leaky`` chain has rows that sum to less than one, as when terminal states are cut out. Each state's residual
    is small next to that state's own numbers, or else within its ``slack``.
    """
    if field is not FLOAT:
        return _solve_densely(chain, cost, discount, field, average=not leaky and discount == 1)
    equation = Equation(chain, cost, float(discount), leaky, tolerance, slack)
    value, offset = _solved(equation, start)
    if equation.average and abs(value).max() > MOST_ROUNDED * abs(offset):
        # Some values dwarf the average cost, so the constant is fixed where the least cost lies ahead.
        ahead = solve_chain(chain, abs(cost), 1 - 1 / FAR_AHEAD, tolerance=1e-6)[0]
        value, offset = _solved(replace(equation, anchor=int(ahead.argmin())), value)
        require_mixing(value, (ahead + ahead.min()) / FAR_AHEAD + abs(offset) + NEGLIGIBLE)
    if leaky or tolerance > TOLERANCE or equation.largest_slack:
        return value, offset
    if is_slow(value, cost) if equation.average else SLOW * (1 - equation.discount) < 1:
        return _polished(chain, cost, equation.discount, value, offset)
    return value, offset


def is_slow(value: Array, cost: Array) -> bool:
    """Whether the values sum the costs of so many steps that a tiny residual makes a large error."""
    return bool(abs(value).max() / SLOW > abs(cost).max())


def solve_change(chain: Chain, residual: Array, discount: float, terminal: Array | None) -> tuple[Array, float]:
    """Rough changes of ``v`` and ``c`` that remove a residual."""
    if terminal is None or not terminal.any():
        return solve_chain(chain, residual, discount, tolerance=1e-6)
    change, inside = np.zeros(len(residual)), np.flatnonzero(~terminal)
    change[inside] = solve_chain(restricted(chain, inside), residual[inside], 1, leaky=True, tolerance=1e-6)[0]
    return change, 0.0


def _polished(
    chain: Chain, cost: Array, discount: float, value: Array, offset: float, terminal: Array | None = None
) -> tuple[Array, float]:
    """The residual is summed from the change of value along each move. So it holds neither the rounding of the
    values' common size, nor that of a chance near one, which would pass for a small chance of leaving.
    """

    def correction(value: Array, offset: float) -> tuple[Array, float]:
        residual = cost - offset - (1 - discount) * value + discount * soft_rise(chain, value)
        return solve_change(chain, residual, discount, terminal)

    return polished(value, offset, correction, 100 * abs(value).max() + NEGLIGIBLE, np.inf)


def _solved(equation: Equation, start: Array | None) -> tuple[Array, float]:
    value, error = np.zeros(len(equation.cost)), np.inf
    for correct in _correctors(equation.chain, equation.discount, equation.leaky):
        with np.errstate(all="ignore"):
            value, offset, error = equation.refined(correct, start)
        if not error:
            break
    if error or equation.discount == 1:
        require_mixing(value, abs(equation.cost).max() + (0 if start is None else FLOAT.epsilon * abs(start).max()))
    if error:
        message = f"The linear Bellman solve stopped at a residual of {error:.1e}; use more discount."
        raise ConvergenceError(message, value)
    return value, offset


def require_mixing(value: Array, cost_size: Any) -> None:
    if not (abs(value) / SLOWEST_MIXING <= cost_size).all():
        raise SlowChainError(
            f"The chain takes over {SLOWEST_MIXING:.0e} steps to mix or exit, so float64 cannot resolve the value. "
            "Use Discounted."
        )


def _solve_densely(chain: Array, cost: Array, discount: Any, field: Field, *, average: bool) -> tuple[Array, Any]:
    matrix = field.eye(len(cost)) - chain * discount
    if not average:
        return field.solve(matrix, cost), field.zero
    # Adding the mean of v to each equation makes that mean the average cost.
    value = field.solve(matrix + field.one / len(cost), cost)
    mean = value.sum(keepdims=True) / len(cost)
    return value - mean, mean[0]


def _correctors(chain: Chain, discount: float, leaky: bool) -> Iterator[Corrector]:
    """The methods to try, the one likely to be fastest first."""
    size = chain.shape[0]
    if isinstance(chain, Factored):
        if size > SMALL:
            yield _iterative(_Plain(chain, discount), size, leaky, MOST_ITERATIONS if chain.saves_work else 100)
        chain = chain.matrix
    if size <= SMALL:
        chain = chain.toarray() if sparse.issparse(chain) else chain
    elif not sparse.issparse(chain):
        yield _iterative(_Plain(chain, discount), size, leaky, size // 25)
    elif _bandwidth(chain) > 12:
        yield from _for_wide_band(chain, discount, leaky)
    with suppress(RuntimeError):
        yield _direct(chain, discount, leaky)


def _for_wide_band(chain: Chain, discount: float, leaky: bool) -> Iterator[Corrector]:
    """Gauss-Seidel is the fastest, but a small chain does not wait for it to compile."""
    size = chain.shape[0]
    if chain.nnz < MANY_ENTRIES:
        return
    if (runs := count_runs(chain)) < chain.nnz / 3:
        yield _iterative(GaussSeidel(chain, discount, runs), size, leaky, MOST_ITERATIONS, finest=1e-6)
    yield _iterative(GaussSeidel(chain, discount), size, leaky, MOST_ITERATIONS)


def _bandwidth(chain: Chain) -> float:
    """How far from the diagonal the rows of a sample reach, leaving out the tenth that reach furthest."""
    if not chain.nnz:
        return 0.0
    rows = np.arange(0, chain.shape[0], 1 + chain.shape[0] // 1000)
    ends = np.clip([chain.indptr[rows], chain.indptr[rows + 1] - 1], 0, chain.nnz - 1)
    return float(np.percentile(abs(chain.indices[ends] - rows).max(axis=0), 90))


class _Plain:
    """No preconditioner: dense or noisy chains mix fast."""

    def __init__(self, chain: Chain, discount: float) -> None:
        self.chain, self.discount = chain, discount
        self.right_side = self.solution = lambda vector: vector

    def apply(self, ones: Array, vector: Array, out: Array) -> None:
        np.multiply(self.chain @ vector, -self.discount, out=out)
        out += vector
        out += ones * vector.sum()


def _iterative(method: Any, size: int, leaky: bool, most: int, finest: float = 1e-14) -> Corrector:
    """BiCGSTAB. Solving for a constant as well takes out the slowest mode, which no discount leaves singular."""
    ones = method.right_side(np.ones(size))
    weight = 0.0 if leaky else 1 / ones.sum()
    apply = partial(method.apply, weight * ones)

    def correct(residual: Array, share: float) -> tuple[Array, float]:
        right = method.right_side(residual)
        scale = abs(right).max()
        y = bicgstab(apply, right / scale, min(max(share / 30, finest), 0.01), most) * scale
        return method.solution(y), weight * y.sum()

    return correct


def _direct(chain: Chain, discount: float, leaky: bool) -> Corrector:
    """With no discount, the value of state 0 is held at zero, and its column serves for ``c``.

    Otherwise the transpose is factored. Its columns are diagonally dominant, so no rows are exchanged, and a state's
    value takes no rounding from states that it cannot reach.
    """
    size, average = chain.shape[0], discount == 1 and not leaky
    if sparse.issparse(chain):
        matrix = sparse.csc_array(sparse.eye_array(size) - discount * chain)
        if average:
            matrix = sparse.hstack([np.ones((size, 1)), matrix[:, 1:]], format="csc")
        solve = splu(matrix).solve if average else partial(splu(sparse.csc_array(matrix.T)).solve, trans="T")
    else:
        matrix = -discount * chain
        matrix.flat[:: size + 1] += 1
        if average:
            matrix[:, 0] = 1
        factors = linalg.lapack.dgetrf(matrix if average else matrix.T)[:2]

        def solve(right: Array) -> Array:
            return linalg.lapack.dgetrs(*factors, right, trans=int(not average))[0]

    def correct(residual: Array, share: float) -> tuple[Array, float]:
        change = solve(residual)
        if not average:
            return change, 0.0
        shift, change[0] = change[0], 0.0
        return change, shift

    return correct


def solve_until_exit(
    chain: Chain,
    cost: Array,
    terminal: Array,
    final: Array,
    field: Field = FLOAT,
    *,
    tolerance: float = TOLERANCE,
    slack: Any = 0.0,
) -> Array:
    value, inside = np.where(terminal, final, field.zero), np.flatnonzero(~terminal)
    if not len(inside):
        return value
    paid, staying = (cost + chain @ value)[inside], restricted(chain, inside)
    # A residual is paid at every step until the exit. That can dwarf a value to which most steps add nothing.
    steps = _steps_that_cost_little(staying, paid) if field is FLOAT else 1.0
    tolerance = min(tolerance, TOLERANCE, 100 * TOLERANCE / steps)
    slack = np.broadcast_to(slack, len(value))[inside]
    value[inside] = solve_chain(staying, paid, 1, field, leaky=True, tolerance=tolerance, slack=slack)[0]
    if field is not FLOAT or slack.any() or not (steps > SLOW or is_slow(value[inside], paid)):
        return value
    return _polished(chain, cost, 1.0, value, 0.0, terminal)[0]


def policy_value(
    chain: Chain, cost: Array, discount: Any, terminal: Array, final: Array, *, field: Field = FLOAT
) -> tuple[Array, Any]:
    """The value of a chain under any stationary criterion, and its average cost or zero."""
    if terminal.any():
        return solve_until_exit(chain, cost, terminal, final, field), field.zero
    return solve_chain(chain, cost, discount, field)


def _steps_that_cost_little(chain: Chain, paid: Array) -> float:
    """The most steps until an exit; or one, if every step adds its share to the value."""
    if paid.min() > 0.01 * abs(paid).max():
        return 1.0
    return float(solve_chain(chain, np.ones(len(paid)), 1, leaky=True, tolerance=0.1)[0].max())
