"""The linear Bellman equation ``v + c = cost + discount P v``, with its true residual checked."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, bicgstab, splu

from ..codegen.compiler import repays
from ..errors import ConvergenceError, IllPosedError
from ..fields import FLOAT, Array, Field
from .factored import Factored
from .sweeps import GaussSeidel

TOLERANCE = 1e-10
SMALL = 250
MOST_ITERATIONS = 4000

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
    average = not leaky and discount == 1
    if field is not FLOAT:
        matrix = field.eye(len(cost)) - chain * discount + (field.one / len(cost) if average else 0)
        value = field.solve(matrix, cost)
        mean = value.sum(keepdims=True) / len(cost) if average else field.zeros(1)
        return value - mean, mean[0]
    discount, value = float(discount), np.zeros(len(cost))
    for correct in _correctors(chain, discount, leaky):
        value = np.zeros(len(cost)) if start is None else start.copy()
        offset = 0.0
        previous = np.inf
        with np.errstate(all="ignore"):
            for count in range(8):
                residual = cost - offset - value + discount * (chain @ value) if count or start is not None else cost
                error = abs(residual).max()
                if (
                    error <= 64 * FLOAT.epsilon * abs(value).max() + tolerance * abs(cost).max() * bool(count)
                    and error < np.inf
                ):
                    return (value - value.mean(), offset) if average else (value, 0.0)
                if not error < previous:
                    break
                change, shift = correct(residual, tolerance * abs(cost).max() / error)
                # Under discounting, a constant in the equation is a constant in the value.
                value += change if average or leaky else change + shift / (1 - discount)
                offset, previous = offset + shift * average, error if count else np.inf
    if not np.isfinite(value).all() or abs(value).max() > 1e14 * abs(cost).max():
        raise IllPosedError(
            "The value is too large for float64: the chain almost never mixes or exits. Use Discounted."
        )
    raise ConvergenceError(f"The linear Bellman solve stopped at a residual of {error:.1e}; use more discount.", value)


def _correctors(chain: Any, discount: float, leaky: bool) -> Iterator[Corrector]:
    """The methods to try, the one likely to be fastest first."""
    if isinstance(chain, Factored):
        if chain.shape[0] > SMALL:
            yield _iterative(_Plain(chain, discount), chain.shape[0], leaky, 300)
        chain = chain.matrix
    size, is_sparse = chain.shape[0], sparse.issparse(chain)
    if is_sparse and size > SMALL:
        # A band fills in only within its width.
        first, last = (
            (chain.indices[np.clip(ends, 0, chain.nnz - 1)] for ends in (chain.indptr[:-1], chain.indptr[1:] - 1))
            if chain.nnz
            else (np.arange(size),) * 2
        )
        width = np.percentile(np.maximum(abs(first - np.arange(size)), abs(last - np.arange(size))), 90)
        if width > 12 and repays("sweeps", 1e-9 * size * width * min(width, 200)):
            yield _iterative(GaussSeidel(chain, discount), size, leaky, MOST_ITERATIONS)
    elif size > SMALL:
        yield _iterative(_Plain(chain, discount), size, leaky, size // 25)
    with suppress(RuntimeError):
        yield _direct(chain.toarray() if is_sparse and size <= SMALL else chain, discount, leaky)


class _Plain:
    """No preconditioner: dense or noisy chains mix fast."""

    def __init__(self, chain: Any, discount: float) -> None:
        self.apply = lambda vector, ones: vector - discount * (chain @ vector) + ones * vector.sum()
        self.right_side = self.solution = lambda vector: vector


def _iterative(method: Any, size: int, leaky: bool, most: int) -> Corrector:
    """BiCGSTAB. Solving for a constant as well takes out the slowest mode, which no discount leaves singular."""
    ones = method.right_side(np.ones(size))
    weight = 0.0 if leaky else 1 / ones.sum()
    shares = weight * ones
    operator = LinearOperator((size, size), lambda y: method.apply(y, shares), dtype=float)

    def correct(residual: Array, share: float) -> tuple[Array, float]:
        right = method.right_side(residual)
        scale = abs(right).max()
        y, unfinished = bicgstab(operator, right / scale, rtol=np.clip(share / 3, 1e-14, 0.01), maxiter=most)
        return method.solution(y) * scale if unfinished <= 0 else y * np.nan, weight * y.sum() * scale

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
        matrix[:, : int(average)] = 1
        factors = linalg.lapack.dgetrf(matrix)[:2]

        def solve(right: Array) -> Array:
            return linalg.lapack.dgetrs(*factors, right)[0]

    def correct(residual: Array, share: float) -> tuple[Array, float]:
        change = solve(residual)
        shift = change[0] * average
        change[0] -= shift
        return change, shift

    return correct


def solve_until_exit(chain: Any, cost: Array, terminal: Array, final: Array, field: Field = FLOAT) -> Array:
    value, inside = np.where(terminal, final, field.zero), np.flatnonzero(~terminal)
    if len(inside):
        rows = chain[inside]
        value[inside] = solve_chain(rows[:, inside], cost[inside] + rows @ value, 1, field, leaky=True)[0]
    return value
