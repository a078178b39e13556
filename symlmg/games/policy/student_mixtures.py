"""The density of a mixture of bumps, each a product of Student's t distributions with four degrees of freedom."""

from functools import cache

import numpy as np

from symlmg.codegen.batches import Runner
from symlmg.codegen.ir.program import Table
from symlmg.codegen.ir.routine import Routine
from symlmg.fields import Array
from symlmg.fields.trace import Node, call, vector

#: A mixture with more bumps than this repays a traced loop over them.
FEW_BUMPS = 48
MOST_BUMPS = 2**14


def student_quantiles(uniform: Array) -> Array:
    root = np.sqrt(np.maximum(4 * uniform * (1 - uniform), 1e-30))
    return np.copysign(2 * np.sqrt(np.maximum(np.cos(np.arccos(root) / 3) / root - 1, 0)), uniform - 0.5)


def mixture_density(masses: Array, centers: Array, whiteners: Array, points: Array) -> Array:
    """For one mixture at each state, and points (states, count, m). ``masses`` include each whitener's determinant."""
    m = points.shape[2]
    peaks, total = masses * 0.375**m, np.full(points.shape[:2], 1e-300)
    if peaks.shape[1] > FEW_BUMPS and points.shape[1] > 1000:
        tables = np.concatenate([peaks[..., None], centers, whiteners.reshape(*peaks.shape, m * m)], axis=2)
        for state, table in enumerate(tables):
            runner = Runner(_routine(m), {"BUMPS": Table(np.ascontiguousarray(table), "The bumps of a mixture.")})
            total[state] += runner(points[state], len(table), share=len(table) / MOST_BUMPS)[:, 0]
        return total
    columns = np.ascontiguousarray(points.mT)
    with np.errstate(over="ignore"):
        for j in np.flatnonzero(peaks.any(axis=0)):
            z = whiteners[:, j].mT @ (columns - centers[:, j, :, None])
            tails = (1 + z * z / 4).prod(axis=1)
            total += peaks[:, j, None] / (tails * tails * np.sqrt(tails))
    return total


@cache
def _routine(m: int) -> Routine:
    routine = Routine("mixture")
    point, count = routine.array("point", m), routine.index("count")

    def bump(index: Node) -> Array:
        row = routine.row("BUMPS", 1 + m + m * m, index)
        z = (point - row[1 : 1 + m]) @ row[1 + m :].reshape(m, m)
        tails = (1 + z * z * 0.25).prod()
        return vector([row[0] / (tails * tails * call("sqrt", tails))])

    return routine.returns(out=routine.graph.total("bump", 0, count, MOST_BUMPS, bump))
