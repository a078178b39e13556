"""Which states can reach which."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from symlmg.errors import IllPosedError
from symlmg.fields import Array

from .factored import Factored, factors_of, multiplied, product_of


def _links(chain: Any) -> Any:
    """A sparse matrix with an entry for each possible move. A factored chain has further states, after its own."""
    if isinstance(chain, Factored):
        return chain.cycle()
    return chain if sparse.issparse(chain) else sparse.csr_array((chain != 0).astype(float))


def steps_to(chain: Any, targets: Array) -> Array:
    """The fewest moves from each state to the mask ``targets``; infinite where there is no way."""
    moves = csgraph.dijkstra(_links(chain).T, indices=np.flatnonzero(targets), min_only=True, unweighted=True)
    return moves[: len(targets)]


def least_next(chain: Any, value: Array) -> Array:
    """For each state, the least value among the states that can follow it."""
    for rows in map(_links, reversed(factors_of(chain))):
        least = np.minimum.reduceat(np.append(value[rows.indices], np.inf), rows.indptr[:-1])
        value = np.where(np.diff(rows.indptr) > 0, least, np.inf)
    return value


def mean_change(chain: Any, value: Array) -> Array:
    """For each state, the expected size of the value's change in one move."""
    moves = sparse.coo_array(multiplied(chain))
    return np.bincount(moves.row, moves.data * abs(value[moves.col] - value[moves.row]), len(value))


def support(chain: Any) -> Any:
    """The chain's possible moves, without the weights that have underflowed to zero. Comparing sorts in place."""
    return product_of([factor.copy() > 0 for factor in factors_of(chain)])


def recurrent_classes(chain: Any) -> tuple[Array, Array]:
    """Each state's class, and the classes that are never left."""
    size = chain.shape[0]
    if isinstance(chain, np.ndarray) and (chain != 0).all():
        return np.zeros(size, int), np.zeros(1, int)
    graph = _links(chain)
    count, labels = csgraph.connected_components(graph, connection="strong")
    if count == 1:
        return labels[:size], np.zeros(1, int)
    sources = np.repeat(labels, np.diff(graph.indptr))
    is_left = np.zeros(count, bool)
    is_left[sources[sources != labels.take(graph.indices)]] = True
    return labels[:size], np.flatnonzero(~is_left)


def require_one_class(chain: Any, whose: str) -> Array:
    """The mask of the only recurrent class."""
    labels, closed = recurrent_classes(chain)
    if len(closed) > 1:
        first, second = (int(np.argmax(labels == label)) for label in closed[:2])
        raise IllPosedError(
            f"There are {len(closed)} recurrent classes {whose}: states {first} and {second} never reach each other, "
            "so the average cost depends on the start. Use Discounted, or connect them."
        )
    return labels == closed[0]


def require_exit(chain: Any, terminal: Array, whose: str) -> Array:
    """The fewest moves from each state to a terminal one."""
    steps = steps_to(chain, terminal)
    if np.isinf(steps).any():
        raise IllPosedError(
            f"No terminal state can be reached from state {int(np.isinf(steps).argmax())} {whose}, so its cost until "
            "exit is not finite. Make it terminal, or use Discounted."
        )
    return steps
