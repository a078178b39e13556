"""The linear Bellman equation ``v + c = cost + discount P v``, with its true residual checked."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from ..codegen.compiler import repays_loop
from ..errors import ConvergenceError, IllPosedError
from ..fields import FLOAT, Array, Field
from .factored import Factored, restricted
from .krylov import bicgstab
from .sweeps import GaussSeidel, count_runs

TOLERANCE = 1e-10
#: With no discount, rounding errors grow by the number of steps that a chain takes to mix or exit.
SLOWEST_MIXING = 1e11
SMALL = 250
MOST_ITERATIONS = 4000
#: Corrections by one method, each from the true residual.
ROUNDS = 8

#: Takes a residual and the share of it that may stay, and gives changes of ``v`` and ``c`` that remove it.
Corrector = Callable[[Array, float], tuple[Array, float]]


def solve_chain(
    chain: Any,
    cost: Array,
    discount: Any,
    field: Field = FLOAT,
    *,
    leaky: bool = False,
    start: Array | None = None,
    tolerance: float = TOLERANCE,
) -> tuple[Array, Any]:
    """``v`` and ``c``. With no discount, ``c`` is the average cost and ``v`` sums to zero; otherwise ``c`` is zero.

    A ``leaky`` chain has rows that sum to less than one, as when terminal states are cut out.
    """
    if field is not FLOAT:
        return _solve_densely(chain, cost, discount, field, average=not leaky and discount == 1)
    equation = _Equation(chain, cost, float(discount), leaky)
    value, error = np.zeros(len(cost)), np.inf
    for correct in _correctors(chain, equation.discount, leaky):
        with np.errstate(all="ignore"):
            value, offset, error = equation.refined(correct, start, tolerance)
        if not error:
            break
    value = value - value.mean() if equation.average and not error else value
    size = abs(cost).max() + (0 if start is None else FLOAT.epsilon * abs(start).max())
    if (error or discount == 1) and not abs(value).max() <= SLOWEST_MIXING * size:
        raise IllPosedError(
            f"The chain takes over {SLOWEST_MIXING:.0e} steps to mix or exit, so float64 cannot resolve the value. "
            "Use Discounted."
        )
    if error:
        message = f"The linear Bellman solve stopped at a residual of {error:.1e}; use more discount."
        raise ConvergenceError(message, value)
    return value, offset


def _solve_densely(chain: Array, cost: Array, discount: Any, field: Field, *, average: bool) -> tuple[Array, Any]:
    matrix = field.eye(len(cost)) - chain * discount
    if not average:
        return field.solve(matrix, cost), field.zero
    # Adding the mean of v to each equation makes that mean the average cost.
    value = field.solve(matrix + field.one / len(cost), cost)
    mean = value.sum(keepdims=True) / len(cost)
    return value - mean, mean[0]


@dataclass(frozen=True)
class _Equation:
    chain: Any
    cost: Array
    discount: float
    leaky: bool

    @property
    def average(self) -> bool:
        return self.discount == 1 and not self.leaky

    def refined(self, correct: Corrector, start: Array | None, tolerance: float) -> tuple[Array, float, float]:
        """``v``, ``c``, and the largest residual, which is given as zero once it is within the tolerance."""
        value, offset = np.zeros(len(self.cost)) if start is None else start.copy(), 0.0
        allowed, previous = tolerance * abs(self.cost).max(), np.inf
        for count in range(ROUNDS):
            untouched = start is None and not count
            residual = self.cost if untouched else self.cost - offset - value + self.discount * (self.chain @ value)
            error, rounding = abs(residual).max(), 64 * FLOAT.epsilon * abs(value).max()
            # A start is corrected at least once, unless only rounding is left.
            if error <= rounding + (allowed if count else 0) and error < np.inf:
                return value, offset, 0.0
            if not error < previous:
                break
            change, shift = correct(residual, allowed / error)
            value += change
            if self.average:
                offset += shift
            elif not self.leaky:
                # Under discounting, a constant in the equation is a constant in the value.
                value += shift / (1 - self.discount)
            previous = error if count else np.inf
        return value, offset, error


def _correctors(chain: Any, discount: float, leaky: bool) -> Iterator[Corrector]:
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
    elif (width := _bandwidth(chain)) > 12:
        yield from _for_wide_band(chain, discount, leaky, width)
    with suppress(RuntimeError):
        yield _direct(chain, discount, leaky)


def _for_wide_band(chain: Any, discount: float, leaky: bool, width: float) -> Iterator[Corrector]:
    """Gauss-Seidel is the fastest, once it is compiled. Until then, plain iteration or a direct solve serves."""
    size = chain.shape[0]
    direct_seconds, plain_seconds = 1e-9 * size * width * min(width, 200), 2e-7 * chain.nnz
    if not repays_loop("sweeps", min(direct_seconds, plain_seconds)):
        if plain_seconds < direct_seconds:
            yield _iterative(_Plain(chain, discount), size, leaky, 100)
        if not repays_loop("sweeps", direct_seconds):
            return
    if (runs := count_runs(chain)) < chain.nnz / 3:
        yield _iterative(GaussSeidel(chain, discount, runs), size, leaky, MOST_ITERATIONS, finest=1e-6)
    yield _iterative(GaussSeidel(chain, discount), size, leaky, MOST_ITERATIONS)


def _bandwidth(chain: Any) -> float:
    """How far from the diagonal the rows of a sample reach, leaving out the tenth that reach furthest."""
    if not chain.nnz:
        return 0.0
    rows = np.arange(0, chain.shape[0], 1 + chain.shape[0] // 1000)
    ends = np.clip([chain.indptr[rows], chain.indptr[rows + 1] - 1], 0, chain.nnz - 1)
    return float(np.percentile(abs(chain.indices[ends] - rows).max(axis=0), 90))


class _Plain:
    """No preconditioner: dense or noisy chains mix fast."""

    def __init__(self, chain: Any, discount: float) -> None:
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


def _direct(chain: Any, discount: float, leaky: bool) -> Corrector:
    """With no discount, the value of state 0 is held at zero, and its column serves for ``c``."""
    size, average = chain.shape[0], discount == 1 and not leaky
    if sparse.issparse(chain):
        matrix = sparse.csc_array(sparse.eye_array(size) - discount * chain)
        if average:
            matrix = sparse.hstack([np.ones((size, 1)), matrix[:, 1:]], format="csc")
        solve = splu(matrix).solve
    else:
        matrix = np.eye(size) - discount * chain
        if average:
            matrix[:, 0] = 1
        factors = linalg.lapack.dgetrf(matrix)[:2]

        def solve(right: Array) -> Array:
            return linalg.lapack.dgetrs(*factors, right)[0]

    def correct(residual: Array, share: float) -> tuple[Array, float]:
        change = solve(residual)
        if not average:
            return change, 0.0
        shift, change[0] = change[0], 0.0
        return change, shift

    return correct


def solve_until_exit(chain: Any, cost: Array, terminal: Array, final: Array, field: Field = FLOAT) -> Array:
    value, inside = np.where(terminal, final, field.zero), np.flatnonzero(~terminal)
    if len(inside):
        paid, chain = (cost + chain @ value)[inside], restricted(chain, inside)
        tolerance = _exit_tolerance(chain, paid) if field is FLOAT else 0.0
        value[inside] = solve_chain(chain, paid, 1, field, leaky=True, tolerance=tolerance)[0]
    return value


def _exit_tolerance(chain: Any, paid: Array) -> float:
    """A residual is paid at every step until the exit. That can dwarf a value to which most steps add nothing."""
    if paid.min() >= 0.01 * abs(paid).max():
        return TOLERANCE
    steps = solve_chain(chain, np.ones(len(paid)), 1, leaky=True, tolerance=0.1)[0].max()
    return min(TOLERANCE, 100 * TOLERANCE / steps)
