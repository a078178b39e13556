"""Which states can reach which."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ..errors import IllPosedError
from ..fields import Array


def links(chain: Any) -> Any:
    """A sparse matrix with an entry for each possible transition."""
    return chain if sparse.issparse(chain) else sparse.csr_array((chain != 0).astype(float))


def steps_to(chain: Any, targets: Array) -> Array:
    """The fewest steps from each state to the mask ``targets``; infinite where there is no way."""
    return csgraph.dijkstra(links(chain).T, indices=np.flatnonzero(targets), min_only=True, unweighted=True)


def recurrent_classes(chain: Any) -> tuple[Array, Array]:
    """Each state's class, and the classes that are never left."""
    if not sparse.issparse(chain) and (everywhere := (chain != 0).all(axis=0)).all():
        return np.zeros(len(everywhere), int), np.zeros(1, int)
    graph = links(chain)
    count, labels = csgraph.connected_components(graph, connection="strong")
    if count == 1:
        return labels, np.zeros(1, int)
    reached, starts = labels[graph.indices], graph.indptr[:-1]
    leaves = (np.minimum.reduceat(reached, starts) != labels) | (np.maximum.reduceat(reached, starts) != labels)
    return labels, np.flatnonzero(np.bincount(labels[leaves], minlength=count) == 0)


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
    """The fewest steps from each state to a terminal one."""
    steps = steps_to(chain, terminal)
    if np.isinf(steps).any():
        raise IllPosedError(
            f"No terminal state can be reached from state {int(np.isinf(steps).argmax())} {whose}, so its cost until "
            "exit is not finite. Make it terminal, or use Discounted."
        )
    return steps
