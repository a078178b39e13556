"""Terms that see the same few projections of the state, which are then computed once for all of them.

The terms that one time step adds to a value function are like that: their forms mix the same rows of ``A^t``.
"""

from dataclasses import dataclass

import numpy as np

from symlmg.algebra.terms import Block
from symlmg.codegen.ir.routine import Pattern, Routine
from symlmg.fields import FLOAT, Array
from symlmg.fields.linalg import symmetrised
from symlmg.fields.trace import Node

from .term_tables import Layout, flat_derivatives, traced_sum

#: Sharing must save at least this many multiplications for each term.
LEAST_SAVING = 3
#: The most by which mixing the projections may enlarge rounding errors.
LARGEST_LOSS = 30


@dataclass(frozen=True)
class SharedLayout:
    """Which slopes of the projections vary between groups, and the layout of the terms in those projections."""

    slopes: Pattern
    terms: Layout

    def routine(self, orders: tuple[int, ...]) -> Routine:
        """A routine of a point, a count of groups and the tables of ``Projected``."""
        routine, (size, dim) = Routine("projected_terms"), self.slopes.varying.shape
        point, count = routine.array("x", dim), routine.index("count")

        def group(index: Node) -> Array:
            slopes = self.slopes.fill(routine.row("slopes", int(self.slopes.varying.sum()), index))
            rows = routine.lookup("firsts", index), routine.lookup("ends", index), 1
            projections = slopes @ point
            sums = traced_sum(routine, "terms", self.terms, rows, lambda t: flat_derivatives(t, projections, orders))
            parts = np.split(sums, np.cumsum([size**order for order in orders]))
            return np.concatenate([_in_state(part, slopes, order) for part, order in zip(parts, orders)])

        return routine.returns(total=routine.graph.total("group", 0, count, 1, group))


def _in_state(derivative: Array, slopes: Array, order: int) -> Array:
    """The chain rule, from the projections to the state."""
    if order == 2:
        return symmetrised(slopes.T @ derivative.reshape(len(slopes), -1) @ slopes).ravel()
    return derivative @ slopes if order else derivative


@dataclass(frozen=True)
class Projected:
    """Groups of consecutive terms."""

    layout: SharedLayout
    #: The count of groups, the slopes of their projections, the first and the end of their terms, and those terms.
    arguments: tuple[object, ...]


def _mixing(slopes: Array, leaders: Array) -> tuple[Array, Array]:
    """Matrices with ``slopes = mixing @ leaders``, and whether each gives the slopes to within their rounding."""
    units = FLOAT.reciprocal(abs(leaders).max(axis=1, keepdims=True))
    slopes, leaders = slopes * units + np.where(units, 0, np.where(slopes, np.nan, 0)), leaders * units
    change = np.nan_to_num(slopes - leaders) @ np.linalg.pinv(leaders, rcond=1e-9)
    mixing = np.eye(slopes.shape[1]) + np.where(abs(change) > 8 * FLOAT.epsilon, change, 0)
    sizes = abs(mixing) @ abs(leaders)
    exact = (abs(mixing @ leaders - slopes) <= 64 * FLOAT.epsilon * sizes).all(axis=(1, 2))
    return mixing, exact & (sizes.sum(axis=2) <= LARGEST_LOSS * abs(slopes).sum(axis=2)).all(axis=1)


def projected(block: Block) -> Projected | None:
    """None unless the terms share enough to save work."""
    slopes = block.forms[..., 1:]
    direct = int(Pattern.of(slopes).varying.sum())
    if direct < LEAST_SAVING or slopes.shape[1] >= block.dim or len(block) < 4:
        return None
    with np.errstate(all="ignore"):
        leads = np.append(True, ~_mixing(slopes[1:], slopes[:-1])[1])
        leaders = np.flatnonzero(leads)[leads.cumsum() - 1]
        mixing, exact = _mixing(slopes, slopes[leaders])
    # A term that its neighbour explains but its leader does not stands alone, and the next one begins a new group.
    mixing[~exact] = np.eye(slopes.shape[1])
    shared = np.where(exact[:, None, None], slopes[leaders], slopes)
    firsts = np.flatnonzero(np.append(True, (shared[1:] != shared[:-1]).any(axis=(1, 2))))
    if Pattern.of(mixing).varying.sum() + direct * len(firsts) / len(block) > direct - LEAST_SAVING:
        return None
    terms = block.with_forms(np.concatenate([block.forms[..., :1], mixing], axis=2))
    layout = SharedLayout(Pattern.of(shared), Layout.of(terms))
    tables = shared[firsts][:, layout.slopes.varying], firsts, np.append(firsts[1:], len(block))
    return Projected(
        layout, (len(firsts), *map(np.ascontiguousarray, tables), np.ascontiguousarray(layout.terms.pack(terms)))
    )
