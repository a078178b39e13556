"""The cost until an exit, however rare, by removing states from the chain (Grassmann, Taksar and Heyman).

The chance of leaving a state is the sum of its moves, never one less the chance of staying, so no digit cancels.
"""

import numpy as np
from scipy import sparse

from symlmg.fields import Array

from .factored import Chain, multiplied


def _unlinked(moves: sparse.csr_array, candidates: Array) -> Array:
    """The mask of some candidates with no move between any two. Those with few links come first, to limit the fill."""
    links = sparse.coo_array(moves + moves.T)
    scattered = np.arange(len(candidates)) * 0.618034 % 1
    rank = np.where(candidates, np.bincount(links.row, minlength=len(candidates)) + scattered, np.inf)
    chosen = candidates.copy()
    chosen[links.row[rank[links.col] < rank[links.row]]] = False
    return chosen


def eliminated(chain: Chain, cost: Array, terminal: Array, final: Array) -> Array:
    """The values. They are not finite where the chance of an exit underflows."""
    moves = sparse.diags_array(~terminal * 1.0) @ sparse.csr_array(multiplied(chain))
    remaining, rounds = ~terminal, []
    with np.errstate(all="ignore"):
        while remaining.any():
            moves = moves - sparse.diags_array(moves.diagonal())
            leaving = np.where(remaining, moves.sum(axis=1), 1)
            moves.data /= np.repeat(leaving, np.diff(moves.indptr))
            cost = cost / leaving
            removed = _unlinked(moves, remaining)
            remaining = remaining & ~removed
            onward = moves[np.flatnonzero(removed)]
            rounds.append((removed, onward, cost[removed]))
            moves = sparse.diags_array(remaining * 1.0) @ moves
            entering = moves[:, np.flatnonzero(removed)]
            cost = cost + entering @ cost[removed]
            moves = moves @ sparse.diags_array(~removed * 1.0) + entering @ onward
        value = np.where(terminal, final, 0.0)
        for removed, onward, paid in reversed(rounds):
            value[removed] = paid + onward @ value
    return value
